"""Looks up tools by name, among those that are offered and those that are not advertised."""

import re
from collections.abc import Iterable

lazy from rapidfuzz.fuzz import ratio, token_set_ratio

from turnkeep.gate.types import AnyTool, GateContext, Refuse

MAX_MATCHES = 5
_MIN_SCORE = 50
_MAX_LISTED_NAMES = 50


def _normalize_words(text: str) -> str:
    """Split the identifiers in `text` into lowercase words, separated by spaces."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W\d_]+", text)).lower()


def list_hidden_tools(ctx: GateContext) -> list[AnyTool]:
    """Return the permitted tools that the model can have revealed.

    They are not advertised, or they exceeded the provider's limit on the number of tools.
    """
    config = ctx.branch.config
    offered_names = {definition.name for definition in config.tools} if config else set()
    return [
        tool
        for name, tool in ctx.tools.items()
        if name not in offered_names
        and tool.definition.hosted_options is None
        and (
            name not in ctx.branch.revealed_tools
            if not tool.advertised
            else offered_names and not name.startswith("__")
        )
        and ctx.permits(name)
    ]


def find_closest_tools(query: str, tools: Iterable[AnyTool]) -> tuple[str, ...]:
    """Return the names of the `tools` whose names or descriptions best match `query`."""
    normalized_query = _normalize_words(query[:500])
    terms = set(normalized_query.split())
    scored = []
    for tool in tools:
        name = _normalize_words(tool.name)
        shared_terms = terms & set(f"{name} {_normalize_words(tool.description)}".split())
        score = max(
            token_set_ratio(normalized_query, name), 100 * len(shared_terms) / max(len(terms), 1)
        )
        if score >= _MIN_SCORE:
            scored.append((-score, -ratio(normalized_query, name), tool.name))
    return tuple(name for *_, name in sorted(scored)[:MAX_MATCHES])


def resolve_tool(ctx: GateContext, name: str) -> AnyTool | Refuse:
    """Return the tool that the model called as `name`, or the refusal to record.

    A tool whose definition the model has not seen never runs. A tool that the turn does not permit
    is returned, so that the later checks deny it with their own message.
    """
    tool = ctx.tools.get(name)
    if tool is None:
        matches = [
            tool for tool_name, tool in ctx.tools.items() if tool_name.lower() == name.lower()
        ]
        tool = matches[0] if len(matches) == 1 else None
    config = ctx.branch.config
    offered_names = [definition.name for definition in config.tools] if config else []
    if tool and (tool.name in offered_names or not ctx.permits(tool.name)):
        return tool
    if name in offered_names:
        return Refuse("unknown_tool", f"Not run: {name} is no longer available.", "not_started")
    if tool and tool.name in ctx.branch.revealed_tools:
        # An earlier call of the same response revealed it, so the model has not seen it yet.
        message = f"Not run: {tool.name} is now available. Read its definition and call again."
        return Refuse("unknown_tool", message, "not_started")
    if not ctx.turn.escape_hatch_fired and (hidden_tools := list_hidden_tools(ctx)):
        if closest_names := find_closest_tools(name, hidden_tools):
            message = (
                f"Not run: {name} was not on offer. These tools are now available: "
                f"{', '.join(closest_names)}. Read their definitions and call again."
            )
            return Refuse("escape_hatch", message, "not_started", revealed_tools=closest_names)
    tool_list = ", ".join(offered_names[:_MAX_LISTED_NAMES]) or "none"
    tool_list += ", and more" if len(offered_names) > _MAX_LISTED_NAMES else ""
    return Refuse("unknown_tool", f"There is no tool {name}. The tools are: {tool_list}.", "failed")
