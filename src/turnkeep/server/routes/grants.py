"""The routes for grants, and for the passkeys that sign them."""

import time
from datetime import timedelta
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from turnkeep.dispatch.passkeys import (
    Enrolment,
    attach_proof,
    compute_grant_challenge,
    verify_proof,
)
from turnkeep.errors import VerificationError
from turnkeep.patterns import Pattern
from turnkeep.policy.capabilities import parse_capabilities
from turnkeep.policy.grants import Grant
from turnkeep.server.passkey_registry import CEREMONY_TIMEOUT_SECONDS, PasskeyRegistry
from turnkeep.server.responses import ApiError, build_json_response
from turnkeep.server.routes.turns import StrictBody
from turnkeep.server.routing import (
    ApiRequest,
    BeforeQuery,
    LimitQuery,
    OperationRegistry,
    OwnerQuery,
    parse_json,
)
from turnkeep.server.views import Page
from turnkeep.stores.retention.documents import record_passkey_owner

routes = OperationRegistry()

MAX_GRANT_DAYS = 365


class GrantRequest(StrictBody):
    """The tool, argument patterns and limits of a grant to draft."""

    tool: str
    where: dict[str, Pattern]
    capabilities: list[Literal["egress", "external-write"]] = msgspec.field(
        default_factory=lambda: ["egress", "external-write"]
    )
    owner: str | None = None
    days: Annotated[float, Meta(gt=0, le=MAX_GRANT_DAYS)] = 30
    max_uses: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None


# msgspec names an OpenAPI schema after its class, and generated clients depend on this name.
GrantRequest.__name__ = "WantedGrant"


class Draft(Struct):
    """A grant's canonical terms, and the options for `navigator.credentials.get` to sign them."""

    terms: str
    options: dict[str, Any]


class SignedGrant(StrictBody):
    """The unchanged `terms` of a draft, with the passkey's `assertion` for them."""

    terms: str
    assertion: dict[str, Any]


class GrantView(Struct):
    """A grant and its state. For an `unproven` grant, `fault` is why the service ignores it."""

    grant: Grant
    state: Literal["live", "revoked", "expired", "used up", "unproven"]
    fault: str = ""


class Passkey(Struct):
    """An enrolled passkey. `site` is the WebAuthn relying party id."""

    id: str
    label: str
    site: str
    created_at: float

    @classmethod
    def from_enrolment(cls, enrolment: Enrolment) -> Passkey:
        return cls(enrolment.id, enrolment.label, enrolment.site, enrolment.created_at)


class Ceremony(Struct):
    """Options for `navigator.credentials`. Send `expires_at` back with the credential."""

    options: dict[str, Any]
    expires_at: int


class NewPasskey(StrictBody):
    """A passkey to enrol. Unless it is the first, an enrolled one must consent in `assertion`."""

    credential: dict[str, Any]
    expires_at: Annotated[int, Meta(ge=0, le=2**53)]
    label: Annotated[str, Meta(max_length=80)] = "Passkey"
    assertion: dict[str, Any] = {}


async def _load_passkey_registry(request: ApiRequest) -> PasskeyRegistry:
    """Load the principal's passkeys, for a ceremony at the origin of `request`."""
    headers = request.headers  # `SecurityMiddleware` has checked Origin and Host
    origin = headers.get("origin") or f"{request.url.scheme}://{headers['host']}"
    return await PasskeyRegistry.load_from_store(
        request.agent.store, request.backend.signing_key, request.principal.name, origin
    )


def _build_grant_view(request: ApiRequest, grant: Grant) -> GrantView:
    """Return `grant` without its proof, together with its current state."""
    public_grant = msgspec.structs.replace(grant, proof=None)
    now = time.time()
    if grant.revoked:
        return GrantView(public_grant, "revoked")
    try:
        verify_proof(grant, request.backend.signing_key.public_key)
    except VerificationError as error:
        return GrantView(public_grant, "unproven", str(error))
    if grant.is_live(now):
        return GrantView(public_grant, "live")
    return GrantView(public_grant, "expired" if now >= grant.expires_at else "used up")


async def _load_readable_grants(request: ApiRequest, requested_owner: str | None) -> list[Grant]:
    """Return the grants of `requested_owner`, or of all owners that the principal may read."""
    store = request.agent.store
    if (owners := request.resolve_readable_owners(requested_owner)) is None:
        return await store.grants()
    grants = [grant for owner in sorted(owners) for grant in await store.grants(owner=owner)]
    return sorted(grants, key=lambda grant: grant.created_at)


@routes.add_operation("GET", "/grants", {200: Page[GrantView]})
async def list_grants(
    request: ApiRequest,
    owner: OwnerQuery = None,
    limit: LimitQuery = 50,
    before: BeforeQuery = None,
) -> Response:
    """List grants, newest first."""
    older_grants = (await _load_readable_grants(request, owner))[:before]
    views = [_build_grant_view(request, grant) for grant in reversed(older_grants[-limit:])]
    return build_json_response(Page(views, len(older_grants) - len(views) or None))


@routes.add_operation("POST", "/grants/drafts", {200: Draft}, request_type=GrantRequest)
async def draft_grant(request: ApiRequest) -> Response:
    """Build the terms of a grant for a passkey to sign. Nothing is stored."""
    body = await request.body()
    grant_request = parse_json(body, GrantRequest)
    owner = request.authorize_owner("grant", grant_request.owner)
    for name, raw_pattern in parse_json(body, dict[str, Any])["where"].items():
        # Decoding ignores a pattern's unknown fields, so a misspelt bound would widen the grant.
        known_fields = {"type", *grant_request.where[name].__struct_fields__}
        if unknown_fields := raw_pattern.keys() - known_fields:
            message = f"The pattern for {name!r} has the unknown field {min(unknown_fields)!r}."
            raise ApiError(422, "invalid", message)
    specs = list(request.agent.spec.list_reachable_agents())
    if not any(grant_request.tool in spec.tools or spec.toolsets for spec in specs):
        raise ApiError(422, "invalid", f"The agent has no tool {grant_request.tool!r:.100}.")
    terms = Grant.new(
        grant_request.tool,
        where=grant_request.where,
        capabilities=grant_request.capabilities,
        owner=owner,
        expires_in=timedelta(days=grant_request.days),
        max_uses=grant_request.max_uses,
        by=request.principal.name,
    ).terms()
    registry = await _load_passkey_registry(request)
    options = registry.build_request_options(compute_grant_challenge(terms))
    return build_json_response(Draft(terms.decode(), options))


@routes.add_operation("POST", "/grants", {201: GrantView}, request_type=SignedGrant)
async def add_grant(request: ApiRequest) -> Response:
    """Store a draft that the principal's passkey has signed with user verification."""
    signed_grant = await request.parse_body(SignedGrant)
    terms = signed_grant.terms.encode()
    now = time.time()
    max_lifetime = timedelta(days=MAX_GRANT_DAYS, seconds=CEREMONY_TIMEOUT_SECONDS)
    grant = parse_json(terms, Grant)
    request.authorize_owner("grant", grant.owner)
    parse_capabilities(grant.capabilities)
    if (
        grant.terms() != terms
        or grant.created_by != request.principal.name
        or abs(now - grant.created_at) > CEREMONY_TIMEOUT_SECONDS
        or grant.expires_at > now + max_lifetime.total_seconds()
    ):
        message = "`terms` does not match a recent draft by this principal. Request a new draft."
        raise ApiError(422, "invalid", message)
    registry = await _load_passkey_registry(request)
    enrolment = registry.verify_assertion(signed_grant.assertion, compute_grant_challenge(terms))
    proven_grant = attach_proof(
        grant, enrolment, signed_grant.assertion, [registry.origin], request.backend.signing_key
    )
    await request.agent.store.add_grant(proven_grant)
    return build_json_response(_build_grant_view(request, proven_grant), 201)


@routes.add_operation("DELETE", "/grants/{id}", {200: GrantView})
async def revoke_grant(request: ApiRequest, id: str) -> Response:
    """Revoke a grant. This requires no passkey, because it only removes a permission."""
    store = request.agent.store
    for grant in await _load_readable_grants(request, None):
        if grant.id == id:
            await store.revoke_grant(id, owner=request.authorize_owner("revoke", grant.owner))
            revoked_grant = msgspec.structs.replace(grant, revoked=True)
            return build_json_response(_build_grant_view(request, revoked_grant))
    raise ApiError(404, "not_found", f"There is no grant {id!r:.100}.")


@routes.add_operation("GET", "/passkeys", {200: list[Passkey]})
async def list_passkeys(request: ApiRequest) -> Response:
    """List the principal's own passkeys."""
    registry = await _load_passkey_registry(request)
    passkeys = [Passkey.from_enrolment(enrolment) for enrolment in registry.enrolments]
    return build_json_response(passkeys)


@routes.add_operation("POST", "/passkeys/options", {200: Ceremony})
async def begin_enrolment(request: ApiRequest) -> Response:
    """Return the options for creating a new passkey with `navigator.credentials.create`."""
    expires_at = int(time.time()) + CEREMONY_TIMEOUT_SECONDS
    registry = await _load_passkey_registry(request)
    return build_json_response(Ceremony(registry.build_creation_options(expires_at), expires_at))


@routes.add_operation("POST", "/passkeys/consent", {200: Ceremony}, request_type=NewPasskey)
async def ask_consent(request: ApiRequest) -> Response:
    """Return the options with which an enrolled passkey signs its consent to a new one."""
    body = await request.parse_body(NewPasskey)
    registry = await _load_passkey_registry(request)
    new_enrolment = registry.verify_registration(body.credential, body.expires_at, body.label)
    options = registry.build_request_options(
        registry.compute_consent_challenge(new_enrolment, body.expires_at)
    )
    return build_json_response(Ceremony(options, body.expires_at))


@routes.add_operation("POST", "/passkeys", {201: Passkey}, request_type=NewPasskey)
async def enrol_passkey(request: ApiRequest) -> Response:
    """Verify and store a new passkey for the principal."""
    body = await request.parse_body(NewPasskey)
    registry = await _load_passkey_registry(request)
    new_enrolment = registry.verify_registration(body.credential, body.expires_at, body.label)
    principal = request.principal
    await record_passkey_owner(request.agent.store, principal.name, principal.tenant)
    await registry.add_enrolment(new_enrolment, body.expires_at, body.assertion)
    return build_json_response(Passkey.from_enrolment(new_enrolment), 201)
