"""Finds the rules and hooks that cannot apply to a tool that the provider runs."""

from collections.abc import Iterable

from turnkeep.gate.hooks import Hook
from turnkeep.gate.rules import Rules
from turnkeep.messages import WEB_SEARCH_TOOL_NAME

WEB_SEARCH_NAMES = (WEB_SEARCH_TOOL_NAME, "WebSearch")  # The second is Claude Code's name.


def find_unenforceable_guardrail(rule_sets: Iterable[Rules], hooks: Iterable[Hook]) -> str | None:
    """Describe a rule or a hook that would have to see each web search, or return None."""
    for name in WEB_SEARCH_NAMES:
        for rules in rule_sets:
            for rule in (*rules.deny.select_by_name(name), *rules.ask.select_by_name(name)):
                if not rules.hides(name):
                    return f"The rule {rule}"
        for hook in hooks:
            if hook.event in ("before_tool", "after_tool") and hook.watches(name):
                return f"A {hook.event} hook"
    return None
