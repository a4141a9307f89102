"""`turnkeep grants`: list, add and revoke remembered permissions."""

import re
import time
from typing import Any

from cyclopts import App

from turnkeep import patterns
from turnkeep._internal.background_loop import wait
from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.assistant import current_user
from turnkeep.cli import formatting
from turnkeep.cli.loaders import import_agent, load_store
from turnkeep.cli.options import DEFAULT_COMMON_OPTIONS, CommonOptions
from turnkeep.cli.output import print_json, print_stderr, print_stdout
from turnkeep.cli.target import closing_store
from turnkeep.cli.values import parse_duration, parse_json_or_text, split_assignment
from turnkeep.errors import UsageError
from turnkeep.policy.capabilities import REVOKED_BY_TAINT
from turnkeep.policy.grants import Grant
lazy from turnkeep.tools.schema_fields import resolve_field
lazy from turnkeep.turn.spec import AgentSpec

app = App(name="grants", help="A grant restores capabilities of one tool that taint revoked.")


@app.default
@app.command(name="list")
def list_grants(*, all: bool = False, options: CommonOptions = DEFAULT_COMMON_OPTIONS) -> None:
    """List the live grants.

    Args:
        all: Include grants that are expired, used up or revoked.
    """
    with closing_store(load_store(options.store, options.agent)) as store:
        stored_grants = wait(store.grants(owner=options.owner))
    now = time.time()
    grants = [grant for grant in stored_grants if all or grant.is_live(now)]
    if options.json:
        print_json(grants)
    elif grants:
        headings = ["ID", "OWNER", "TOOL", "USES", "EXPIRES", "ENDED", "RESTORES", "WHERE"]
        rows = [[*map(escape_to_single_line, _format_grant_row(grant, now))] for grant in grants]
        print_stdout(formatting.format_table([headings, *rows]))
    else:
        print_stderr("No grants.")


def _format_grant_row(grant: Grant, now: float) -> list[str]:
    """Return the cells of the `grants list` table for `grant` at the time `now`."""
    end_reason = "revoked" if grant.revoked else "expired" if now >= grant.expires_at else "used up"
    return [
        grant.id,
        grant.owner,
        grant.tool,
        f"{grant.uses}/{grant.max_uses}" if grant.max_uses else str(grant.uses),
        formatting.format_timestamp(grant.expires_at),
        "" if grant.is_live(now) else end_reason,
        ",".join(grant.capabilities),
        "; ".join(f"{name} {_describe_pattern(pattern)}" for name, pattern in grant.where.items())
        or "anything",
    ]


def _describe_pattern(pattern: patterns.Pattern) -> str:
    match pattern:
        case patterns.OneOf(values):
            return f"is {' or '.join(map(formatting.format_value, values))}"
        case patterns.Glob(glob):
            return f"matches {glob}"
        case patterns.Host(host):
            return f"is on {host}"
        case patterns.EmailDomain(domain):
            return f"is at @{domain}"
        case patterns.Between(low, high):
            return f"is in {'' if low is None else low}..{'' if high is None else high}"
        case patterns.Anything():
            return "is anything"
        case _:
            return repr(pattern)


@app.command(name="add")
def add_grant(
    tool: str,
    /,
    *,
    where: list[str] | None = None,
    glob: list[str] | None = None,
    host: list[str] | None = None,
    domain: list[str] | None = None,
    between: list[str] | None = None,
    any: list[str] | None = None,
    unconstrained: bool = False,
    capability: list[str] | None = None,
    expires: str = "30d",
    uses: int | None = None,
    options: CommonOptions = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Add a grant and print its id.

    Args:
        tool: The tool's name.
        where: NAME=VALUE: the argument must equal VALUE. Repeat it to allow several values.
        glob: NAME=PATTERN: the argument must match PATTERN, in which * matches any text.
        host: NAME=HOST: the argument must be a URL on HOST.
        domain: NAME=DOMAIN: the argument must be an email address at DOMAIN.
        between: NAME=LOW..HIGH: the argument must be a number in this range. Either bound can be
            omitted.
        any: NAME: this optional argument can have any value.
        unconstrained: Allow a grant that constrains no argument.
        capability: A capability to restore. Defaults to egress and external-write.
        expires: The grant's lifetime, such as 90m, 12h or 30d.
        uses: The maximum number of calls. Defaults to no limit.
    """
    constraints: list[tuple[str, patterns.Pattern]] = [
        *_parse_exact_constraints(where or []).items()
    ]
    constraints += [(name, patterns.Glob(text)) for name, text in _split_assignments(glob)]
    constraints += [
        (name, patterns.Host(_validate_host_name("--host", text)))
        for name, text in _split_assignments(host)
    ]
    for name, text in _split_assignments(domain):
        constraints.append(
            (name, patterns.EmailDomain(_validate_host_name("--domain", text.removeprefix("@"))))
        )
    constraints += [(name, _parse_range(text)) for name, text in _split_assignments(between)]
    if not (constraints or unconstrained):
        raise UsageError(
            f"This grant would cover every call of {tool}, including injected ones. Constrain it "
            "with --where, --host, --domain, --glob or --between, or pass --unconstrained."
        )
    constraints += [(name, patterns.Anything()) for name in any or []]
    if len(dict(constraints)) < len(constraints):
        raise UsageError(
            "An argument has more than one constraint, and only --where can be repeated for "
            "the same name. Add a separate grant for each constraint."
        )
    grant = Grant.new(
        tool,
        where=dict(constraints),
        capabilities=capability or REVOKED_BY_TAINT,
        owner=options.owner,
        expires_in=parse_duration("--expires", expires),
        max_uses=uses,
        by=current_user.get_user_name(),
    )
    if options.agent:
        _validate_grant_names(grant, import_agent(options.agent).spec)
    with closing_store(load_store(options.store, options.agent, create=True)) as store:
        wait(store.add_grant(grant))
    if options.json:
        print_json(grant)
    else:
        print_stdout(grant.id)


def _validate_grant_names(grant: Grant, spec: AgentSpec) -> None:
    """Raise `UsageError` if `grant` names a tool or an argument that the agent `spec` lacks."""
    specs = spec.list_reachable_agents()
    schemas = [
        item.tools[grant.tool].parameters.schema for item in specs if grant.tool in item.tools
    ]
    if not (schemas or any(item.toolsets for item in specs)):
        names = sorted({name for item in specs for name in item.tools if name[:2] != "__"})
        raise UsageError(f"The agent has no tool {grant.tool!r}. It has: {', '.join(names)}.")
    for path in grant.where if schemas else ():
        fields = [resolve_field(path, schema, schema) for schema in schemas]
        if not any(field_schemas for field_schemas, _ in fields):
            raise UsageError(
                f"{grant.tool} has no argument {path!r}. It has: {', '.join(fields[0][1])}."
            )


def _split_assignments(assignments: list[str] | None) -> list[tuple[str, str]]:
    return [split_assignment(assignment) for assignment in assignments or []]


def _parse_exact_constraints(assignments: list[str]) -> dict[str, patterns.Pattern]:
    """Return a `OneOf` pattern for each argument name in the `--where` `assignments`.

    `id=17` does not say whether the tool takes a number or a string, so it matches both.
    """
    values: dict[str, list[Any]] = {}
    for name, text in _split_assignments(assignments):
        parsed = parse_json_or_text(text)
        values.setdefault(name, []).extend([parsed] if type(parsed) is str else [text, parsed])
    return {name: patterns.OneOf(tuple(allowed_values)) for name, allowed_values in values.items()}


def _validate_host_name(flag: str, name: str) -> str:
    """Return `name`, the value of `flag`, if it has no scheme, port or path."""
    if not re.fullmatch(r"[A-Za-z0-9.*-]+", name):
        raise UsageError(f"{flag} must be a host name, such as example.com, got {name!r}.")
    return name


def _parse_range(text: str) -> patterns.Between:
    """Parse `LOW..HIGH`, in which either bound can be omitted."""
    bounds = [parse_json_or_text(bound) if bound.strip() else None for bound in text.split("..")]
    if len(bounds) != 2 or not all(
        bound is None or type(bound) in (int, float) for bound in bounds
    ):
        raise UsageError(f"--between must be NAME=LOW..HIGH, such as cents=0..5000, got {text!r}.")
    return patterns.Between(*bounds)


@app.command(name="revoke")
def revoke_grant(grant: str, /, *, options: CommonOptions = DEFAULT_COMMON_OPTIONS) -> None:
    """Revoke a grant, so that it authorizes no further calls.

    Args:
        grant: The grant's id.
    """
    with closing_store(load_store(options.store, options.agent)) as store:
        if not wait(store.revoke_grant(grant, owner=options.owner)):
            raise UsageError(f"There is no grant {grant!r} in this store.")
    if options.json:
        print_json({"id": grant, "revoked": True})
    else:
        print_stdout(f"Revoked {grant}.")
