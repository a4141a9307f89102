"""The fingerprint that distinguishes agents without a `name` from each other.

Fingerprints are stored in journals, so the computation is a fixed format: an unchanged agent must
get the same value in every process and in every later release. Unset options are left out of the
hash, so that adding an option does not change existing fingerprints.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType
from typing import Any

from msgspec import to_builtins

from turnkeep._internal.json_codec import encode_json, to_json_value
from turnkeep.agent_options import AnyAgent, Review
from turnkeep.gate.hooks import Hook
from turnkeep.gate.rules import Rule, Rules
from turnkeep.policy.capabilities import ALL_CAPABILITIES
from turnkeep.runtime.bound_values import describe_bound_values
from turnkeep.tools.definition import Tool
from turnkeep.tools.toolset import Toolset
from turnkeep.turn.spec import AgentSpec
lazy from turnkeep.patterns import Glob, OneOf, coerce_to_pattern


def compute_fingerprint(agent: AnyAgent) -> str:
    """Return a hash of the options that determine what `agent` does and what it may do.

    Operational settings are excluded: limits, retries, timeouts, budget amounts, fallback models
    and `on_pause`. So are `signing_key` and `trusts_grant`, which a service sets on its own copy
    of the agent.
    """
    options = agent.options
    capabilities = options["capabilities"]
    description: dict[str, Any] = {
        "model": agent.models[0].name,
        "output_schema": agent.output.schema,
        "validators": _describe_all(agent.output.validators),
        "require_tools": sorted(agent.output.require_tools),
        "capabilities": None if capabilities == ALL_CAPABILITIES else str(sorted(capabilities)),
        "planner": bool(options.get("planner")),
        "budget": options["budget"].name if "budget" in options else None,
    }
    for name in ("tools", "hooks", "steps", "delegates", "handoffs"):
        description[name] = _describe_all(options.get(name, ()))
    for name in (
        "instructions",
        "rules",
        "decider",
        "redact",
        "deps_factory",
        "turn_review",
        "terminal_review",
    ):
        description[name] = _describe_option(options.get(name))
    configured = {name: description[name] for name in sorted(description) if description[name]}
    return sha256(encode_json(to_json_value(configured))).hexdigest()[:32]


def _describe_all(values: Iterable[object]) -> list[Any]:
    """Describe each of `values`, in an order that does not depend on theirs."""
    return sorted(map(_describe_option, values), key=repr)


def _describe_option(value: Any) -> Any:
    """Return a JSON description of an option's value that is the same in every process."""
    match value:
        case None | str() | bool():
            return value
        case Tool():
            needs = sorted(value.needs) if value.declares_needs else None
            approval = _describe_option(value.approval)
            if value.approval_count > 1:
                approval = [approval, value.approval_count]
            # A boolean in a body is a switch, as for logging, and names no tenant or account.
            bound_values = describe_bound_values(value.function, include_booleans=False)
            return [value.name, value.effect, approval, value.untrusted, needs, *bound_values]
        case Rules():
            rule_lists = (value.deny, value.ask, value.allow)
            return [_describe_all(rule_list.rules) for rule_list in rule_lists]
        case Rule():
            where = {name: _describe_pattern(item) for name, item in value.declared_where.items()}
            return [value.tool, value.subject, dict(sorted(where.items()))]
        case Hook():
            return [
                value.event,
                getattr(value, "command", None) or _describe_option(value.function),
                *sorted(value.tool_names),
            ]
        case Review():
            return _describe_all(value.reviewers)
        case _ if callable(value):
            bound_values = describe_bound_values(value)
            description = _describe_function(value)
            return [description, *bound_values] if bound_values else description
        case Toolset():
            toolset_name = _describe_option(getattr(value, "name", None))
            return [type(value).__qualname__, toolset_name, *describe_bound_values(value)]
        case _ if isinstance(spec := getattr(value, "spec", None), AgentSpec):
            return [spec.name, spec.fingerprint]
    name = getattr(value, "name", None)
    return name if isinstance(name, str) else type(value).__qualname__


def _describe_pattern(value: Any) -> Any:
    """Describe a value of a rule's `where`. A mapping is described as one JSON value."""
    if isinstance(value, Mapping):
        return [repr(to_builtins(dict(value), str_keys=True, enc_hook=dict))]
    pattern = Glob(value) if isinstance(value, str) else coerce_to_pattern(value)
    return sorted(map(repr, pattern.values)) if type(pattern) is OneOf else repr(pattern)


def _describe_function(function: Callable[..., Any]) -> Any:
    """Identify `function` by its qualified name or, if it is a lambda, by its code.

    The module is left out, because a script is `__main__` in one process and imported in another.
    """
    if isinstance(function, partial):
        return _describe_function(function.func)
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        return _describe_code(function.__code__)
    return getattr(function, "__qualname__", type(function).__qualname__)


def _describe_code(code: object) -> Any:
    """Describe a code object, or one of its constants, without file names or line numbers."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, [*map(_describe_code, code.co_consts)]]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
