"""Checks the rules and hooks of a policy against the tools that they are meant to guard.

A name that selects no tool is not always a mistake: rules are shared between agents, and toolsets
vary. It is refused if it misspells a name that exists, and logged otherwise.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from turnkeep._internal.spelling import find_intended_name
from turnkeep.errors import UsageError
from turnkeep.gate.hooks import Hook
from turnkeep.gate.hosted_tools import find_unenforceable_guardrail
from turnkeep.gate.rule_validation import WORKSPACE_SUBJECT_KINDS, is_workspace_tool, validate_rule
from turnkeep.gate.rules import Rules
from turnkeep.gate.tool_patterns import compile_tool_pattern
from turnkeep.gate.types import AnyTool

log = logging.getLogger("turnkeep")

# Settings written for Claude Code name its tools, and an agent that lacks them has nothing to deny.
_CLAUDE_CODE_TOOL_NAMES = frozenset({
    "Agent", "AskUserQuestion", "Bash", "Edit", "ExitPlanMode", "Glob", "Grep", "LS", "MultiEdit",
    "NotebookEdit", "NotebookRead", "PowerShell", "Read", "Skill", "Task", "TodoWrite", "WebFetch",
    "WebSearch", "Write",
})  # fmt: skip
_MCP_TOOL_NAME = re.compile(r"(mcp__.+?)__(.+?)(_[0-9a-f]{8})?")


def validate_guardrails(
    rule_sets: Iterable[Rules],
    hooks: Iterable[Hook],
    tools: Iterable[AnyTool],
    *,
    checks_names: bool,
    has_all_tools: bool,
) -> None:
    """Raise `UsageError` if one of the rules or `hooks` cannot take effect on `tools`.

    Args:
        rule_sets: The rules to check.
        hooks: The hooks to check.
        tools: The known tools of every agent that the rules and hooks apply to.
        checks_names: Whether misspelled names are refused. It is false until the agent's own
            toolsets are listed.
        has_all_tools: Whether no toolset can add to `tools`, so that an unmatched name is logged.
    """
    tools_by_name: dict[str, list[AnyTool]] = {}
    for tool in tools:
        if tool.definition.hosted_options is not None:
            _reject_guardrail_on_hosted_tool(tool.name, rule_sets, hooks)
        kinds = WORKSPACE_SUBJECT_KINDS[tool.name] if is_workspace_tool(tool) else ()
        for name in (tool.name, *kinds):
            tools_by_name.setdefault(name, []).append(tool)
    tool_names = [tool.name for group in tools_by_name.values() for tool in group]
    unmatched = [
        ("A deny or ask rule", name, "list it in known_names of the rules")
        for rules in rule_sets
        for name in _validate_rules(rules, tools_by_name, checks_globs=has_all_tools)
    ] + [
        (f"A {hook.event} hook", name, "remove it from the hooks of this agent")
        for hook in hooks
        for name in _list_unmatched_hook_names(hook, tool_names)
    ]
    spellings = _build_spellings(tool_names)
    for declaration, name, remedy in unmatched if checks_names else ():
        problem = f"{declaration} names {name!r}, which matches no tool of the agent."
        advice = f"If the name is correct, {remedy}."
        if suggestion := _suggest_name(name, spellings):
            raise UsageError(f"{problem} Did you mean {suggestion!r}? {advice}")
        if has_all_tools and name not in _CLAUDE_CODE_TOOL_NAMES:
            _log_once(f"{problem} {advice}")


def _reject_guardrail_on_hosted_tool(
    name: str, rule_sets: Iterable[Rules], hooks: Iterable[Hook]
) -> None:
    """Raise `UsageError` if a rule or a hook selects the calls of the hosted tool `name`."""
    if guardrail := find_unenforceable_guardrail(rule_sets, hooks):
        raise UsageError(
            f"{guardrail} selects {name}, whose calls the provider runs without asking. Limit it "
            "to the other tools, or replace WebSearch() with a search tool of your own."
        )


def _list_unmatched_hook_names(hook: Hook, tool_names: Collection[str]) -> list[str]:
    """Return the names by which `hook` selects none of `tool_names`."""
    if hook.event not in ("before_tool", "after_tool"):
        return []
    watched_names = {name for name in tool_names if hook.watches(name)}
    # A command hook also selects a workspace tool by its protocol name, which is its first kind.
    watched_names |= {WORKSPACE_SUBJECT_KINDS.get(name, [name])[0] for name in watched_names}
    return [
        name for name in hook.tool_names if not any(map(compile_tool_pattern(name), watched_names))
    ]


def _validate_rules(
    rules: Rules, tools_by_name: Mapping[str, list[AnyTool]], *, checks_globs: bool
) -> list[str]:
    """Validate each of `rules`, and return the names in deny and ask rules that select no tool."""
    unmatched_names = []
    for rule_list in (rules.deny, rules.ask, rules.allow):
        is_restriction = rule_list is not rules.allow
        for rule in rule_list.rules:
            tools = [
                tool
                for name, group in tools_by_name.items()
                if rule.matches_name(name)
                for tool in group
            ]
            if tools:
                if checks_globs or "*" not in rule.tool:
                    validate_rule(rule, tools, is_restriction=is_restriction)
            elif is_restriction and not rules.is_known_name(rule.tool):
                _reject_agent_name(rule.tool, rule.subject, tools_by_name)
                unmatched_names.append(rule.tool)
    return unmatched_names


def _reject_agent_name(
    name: str, subject: str | None, tools_by_name: Mapping[str, list[AnyTool]]
) -> None:
    """Raise `UsageError` if a rule names another agent, as `NAME` or `Agent(NAME)`."""
    agent_name = subject or "*" if name in ("Agent", "Task") else name
    for tool_name, (tool, *_) in tools_by_name.items():
        if tool_name.startswith("__"):
            targets = tool.parameters.schema.get("properties", {}).get("target", {}).get("enum", ())
            if any(map(compile_tool_pattern(agent_name), targets)) and "*" not in name:
                raise UsageError(
                    f"A deny or ask rule names {name!r}, which is not a tool. "
                    f"To restrict an agent, write {tool_name}(target:{agent_name})."
                )


def _build_spellings(tool_names: Collection[str]) -> frozendict[str, str]:
    """Map each name by which an author may know a tool to the name that selects it."""
    spellings = {name: name for name in tool_names}
    for name in tool_names:
        if name in WORKSPACE_SUBJECT_KINDS:
            spellings.setdefault(WORKSPACE_SUBJECT_KINDS[name][0], name)
        elif match := _MCP_TOOL_NAME.fullmatch(name):
            server, short_name, _ = match.groups()
            spellings.setdefault(server, f"{server}__*")
            spellings.setdefault(short_name, name)
            spellings.setdefault(f"{server}__{short_name}", name)
            spellings.setdefault(f"{server.removeprefix('mcp__')}__{short_name}", name)
    return frozendict(spellings)


@lru_cache(maxsize=1024)
def _suggest_name(name: str, spellings: frozendict[str, str]) -> str | None:
    """Return what to write instead of `name`, if it misspells one of `spellings`."""
    intended = find_intended_name(name, spellings)
    return intended and spellings[intended]


@lru_cache(maxsize=1024)
def _log_once(message: str) -> None:
    log.warning("%s", message)
