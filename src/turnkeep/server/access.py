"""Authentication and authorization: principals, their roles, and bearer tokens."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from hashlib import sha256
from typing import Any, Literal, get_args

from msgspec import Struct
from starlette.requests import Request

from turnkeep._internal import secret_registry
from turnkeep._internal.callbacks import MaybeAsync
from turnkeep._internal.validation import validate_flag, validate_name
from turnkeep.errors import UsageError

Role = Literal["reader", "approver", "admin", "deliverer"]
"""A role that gives a `Principal` access to the conversations and grants of other owners."""

# "inspect" is reading internals, such as instructions. "administer" is erasing and pruning.
type Action = Literal[
    "read", "inspect", "decide", "deliver", "grant", "revoke", "send", "administer"
]

MIN_TOKEN_LENGTH = 12

ROLES_BY_ACTION: frozendict[Action, tuple[Role, ...]] = frozendict(
    {
        "read": ("reader", "approver", "admin"),
        "inspect": ("reader", "approver", "admin"),
        "decide": ("approver", "admin"),
        "deliver": ("deliverer", "approver", "admin"),
        "grant": ("approver", "admin"),
        "revoke": ("approver", "admin"),
        "send": ("admin",),
        "administer": ("admin",),
    }
)
_ROLE_ONLY_ACTIONS = ("inspect", "administer")
_DECISION_ACTIONS = ("decide", "deliver")
_ALL_OWNERS = "*"


class Permission(Struct, frozen=True):
    """The owners for whom an action is allowed: `owners`, or all if null, but no excluded one."""

    owners: frozenset[str] | None
    excluded_owners: frozenset[str]

    def includes(self, owner: str) -> bool:
        return (self.owners is None or owner in self.owners) and owner not in self.excluded_owners


@dataclass(frozen=True)
class Principal:
    """An authenticated caller of a `Service`.

    A principal without a role can access only the conversations and grants of its `owner`, and
    sees no instructions, tracebacks, reviews or withheld responses.

    Attributes:
        name: The name that is recorded with this principal's decisions, and that its passkeys are
            enrolled under.
        owner: The tenant that it belongs to. None means `name`, and "" means the conversations
            that have no owner.
        roles: Its roles. A `reader` can read, an `approver` can also decide
            and make or revoke grants, and an `admin` can also send messages, resume and cancel.
            A `deliverer` can only deliver results by task token. In a list, each role applies to
            all owners. A mapping gives each role's owners, or "*" for all of them, as in
            `{"reader": "*", "approver": ["acme"]}`.
        decides_own: Whether it may decide the questions of its own `owner`, and deliver results
            for that owner. False holds whatever its roles, and also forbids making grants for
            any owner for which it may send messages. Set it for customers, who can still answer
            a deferred call's prompt.
        context: A JSON value that is stored with each turn that this principal starts, and passed
            to the agent's `deps_factory`.
    """

    name: str
    _: KW_ONLY
    owner: str | None = None
    roles: Collection[Role] | Mapping[Role, Collection[str]] = ()
    decides_own: bool = True
    context: Any = None

    def __post_init__(self) -> None:
        validate_name("Principal.name", self.name)
        if self.owner is not None and self.owner != "":
            validate_name("Principal.owner", self.owner)
        validate_flag("Principal.decides_own", self.decides_own)
        is_collection = isinstance(self.roles, Collection) and not isinstance(self.roles, str)
        if not is_collection or not set(self.roles) <= set(get_args(Role)):
            known_roles = ", ".join(map(repr, get_args(Role)))
            raise UsageError(
                f"Principal.roles must be a list of roles from {known_roles}, got {self.roles!r}."
            )
        for role, owners in self.roles.items() if isinstance(self.roles, Mapping) else ():
            _validate_role_owners(role, owners)

    @property
    def tenant(self) -> str:
        """The effective owner: `owner`, or `name` if that is None."""
        return self.name if self.owner is None else self.owner

    def get_permission(self, action: Action) -> Permission:
        """Return the owners on whose data this principal may perform `action`."""
        is_own_excluded = action in _DECISION_ACTIONS and not self.decides_own
        excluded_owners = frozenset([self.tenant] if is_own_excluded else [])
        if action == "grant" and not self.decides_own:
            # A grant covers every turn of its owner, including those that its creator requests.
            if (send_owners := self.get_permission("send").owners) is None:
                return Permission(frozenset(), excluded_owners)
            excluded_owners = send_owners
        owners = set() if action in _ROLE_ONLY_ACTIONS else {self.tenant}
        for role in ROLES_BY_ACTION[action]:
            if role in self.roles:
                role_owners = self.roles[role] if isinstance(self.roles, Mapping) else _ALL_OWNERS
                if role_owners == _ALL_OWNERS:
                    return Permission(None, excluded_owners)
                owners.update(role_owners)
        return Permission(frozenset(owners) - excluded_owners, excluded_owners)

    def is_allowed(self, action: Action, owner: str) -> bool:
        """Return whether this principal may perform `action` on the data of `owner`."""
        return self.get_permission(action).includes(owner)


def _validate_role_owners(role: str, owners: Collection[str]) -> None:
    """Raise `UsageError` unless `owners` is "*" or a collection of owner names."""
    if owners == _ALL_OWNERS:
        return
    if isinstance(owners, str) or not isinstance(owners, Collection) or _ALL_OWNERS in owners:
        raise UsageError(
            f'Principal.roles[{role!r}] must be a list of owners, or the string "*" for all '
            f"owners, got {owners!r}."
        )
    for owner in owners:
        if owner != "" and "*" in validate_name(f"An owner in Principal.roles[{role!r}]", owner):
            raise UsageError(
                f"Principal.roles[{role!r}] has {owner!r}, but patterns are not supported. List "
                "each owner."
            )


Authenticator = Callable[[Request], MaybeAsync[Principal | None]]
"""A sync or async function that returns a request's `Principal`, or None to reject the request."""

OPERATOR = Principal("operator", owner="", roles=frozenset({"admin"}))


def bearer_tokens(principals: Mapping[str, Principal]) -> Authenticator:
    """Build an authenticator that identifies callers by their `Authorization: Bearer` token.

    The tokens are registered as secrets, so they are redacted from tool results.

    Args:
        principals: A mapping from each token to its principal. A token must have at least 12
            printable ASCII characters. Surrounding whitespace is ignored.

    Returns:
        A function to pass as `Service(authenticate=...)`.

    Raises:
        UsageError: A token is too short, or contains other characters, or a value is not a
            `Principal`.
    """
    # Tokens are looked up by digest, so the duration of a lookup reveals nothing about them.
    principals_by_digest = {}
    for raw_token, principal in principals.items():
        # The message names only types, because a mapping in reverse has tokens as its values.
        if not (isinstance(raw_token, str) and isinstance(principal, Principal)):
            raise UsageError(
                'principals must map each token to a Principal, as in {token: Principal("bob")}, '
                f"got an item of types {type(raw_token).__name__}: {type(principal).__name__}."
            )
        token = raw_token.strip()
        if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
            raise UsageError(
                f"A bearer token must have at least {MIN_TOKEN_LENGTH} characters, all of them "
                "printable ASCII. Generate one with secrets.token_urlsafe()."
            )
        # An agent that could read a token could approve its own calls.
        secret_registry.register_secret(token)
        principals_by_digest[sha256(token.encode()).digest()] = principal

    async def authenticate(request: Request) -> Principal | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        return principals_by_digest.get(sha256(token.strip().encode()).digest())

    return authenticate
