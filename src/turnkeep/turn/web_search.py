"""Decide whether a request offers the provider's web search, and record its use as taint."""

from itertools import takewhile

from turnkeep import events
from turnkeep._internal.json_codec import encode_json_text
from turnkeep.errors import ModelError
from turnkeep.gate.hosted_tools import WEB_SEARCH_NAMES, find_unenforceable_guardrail
from turnkeep.journal.records import WebSearched
from turnkeep.journal.state import Branch
from turnkeep.messages import (
    WEB_SEARCH_TOOL_NAME,
    Message,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.policy.source_names import abbreviate_source
from turnkeep.turn.context import TurnContext

_MAX_CONTINUATIONS = 5
_TAINT_SOURCE = f"the result of {WEB_SEARCH_TOOL_NAME}"


def may_search(ctx: TurnContext) -> bool:
    """Return whether the policy and the taint of `ctx` let its next request offer web search."""
    return _is_allowed_by_policy(ctx) and (not ctx.branch.taint or _is_continuing_search(ctx))


def require_search_permission(ctx: TurnContext) -> None:
    """Raise `ModelError` unless `ctx` may call its model, whose search cannot be withheld.

    The taint of the model's own searches is no obstacle, or it could answer only one message.
    """
    branch = ctx.branch
    if not _is_allowed_by_policy(ctx):
        cause = "the agent's capabilities, rules or hooks do not allow that"
    elif not all(map(_is_search_source, (*branch.taint, *branch.older_taint))):
        cause = "the conversation has other untrusted content, which could direct the search"
    else:
        return
    raise ModelError(
        f"{ctx.model} was not called, because it always searches the web, and {cause}. "
        "Add a fallback model that does not search.",
        "bad_request",
    )


def _is_search_source(source: str) -> bool:
    """Return whether `record_searches` wrote the taint `source`, with or without queries."""
    return source == _TAINT_SOURCE or source.startswith(f"{_TAINT_SOURCE} [")


def _is_allowed_by_policy(ctx: TurnContext) -> bool:
    """Return whether the capabilities, rules and hooks of `ctx` allow web search."""
    policy = ctx.policy
    return (
        "egress" in policy.capabilities
        and not any(rules.hides(name) for rules in policy.rules for name in WEB_SEARCH_NAMES)
        and not find_unenforceable_guardrail(policy.rules, policy.hooks)
    )


def has_offered_search(branch: Branch) -> bool:
    """Return whether the recorded request configuration of `branch` includes web search."""
    tools = branch.config.tools if branch.config else ()
    return any(tool.hosted_options is not None for tool in tools)


def _is_continuing_search(ctx: TurnContext) -> bool:
    """Return whether the next request only completes a response that was allowed to search.

    Anthropic interrupts a response in two cases. In neither does the model learn anything that it
    could not have read within one response:

    - With `pause_turn`. The response is sent back with nothing added.
    - For tool calls beside a search, which it runs afterwards. The search continues only if no
      search has returned a result, and no result of those calls is untrusted.
    """
    branch = ctx.branch
    tool_messages = list(takewhile(lambda item: item.role == "tool", reversed(branch.window)))
    earlier = reversed(branch.window[: len(branch.window) - len(tool_messages)])
    responses = list(takewhile(lambda item: item.role == "assistant", earlier))
    if not (has_offered_search(branch) and responses and responses[0].model == ctx.model):
        return False
    if not tool_messages:
        ends_in_search = isinstance(responses[0].parts[-1], WebSearchCall | WebSearchResult)
        return ends_in_search and 0 < ctx.turn.repair_counts["pause"] <= _MAX_CONTINUATIONS
    part_types = {type(part) for message in responses for part in message.parts}
    return (
        WebSearchCall in part_types
        and WebSearchResult not in part_types
        and all(_is_trusted_result(branch, message) for message in tool_messages)
    )


def _is_trusted_result(branch: Branch, message: Message) -> bool:
    """Return whether the tool `message` is a recorded result without taint or a reminder."""
    finished = branch.results.get(message.tool_results[0].call_id)
    return len(message.parts) == 1 and finished is not None and not finished.taint


def prompt_after_pause(ctx: TurnContext) -> None:
    """Ask for the rest of a paused response if the next request cannot continue it."""
    if ctx.branch.window[-1].role == "assistant" and not _is_continuing_search(ctx):
        ctx.tell_model("Your response was interrupted. Continue with what you have found.")


def record_searches(
    ctx: TurnContext, search_events: list[events.Event], message: Message | None
) -> None:
    """Taint the branch for one model call that used a hosted tool.

    `message` is its response, or None if it failed. Then `search_events` say what is known.
    """
    queries: list[str] = []
    urls: list[str] = []
    for item in message.parts if message else search_events:
        if isinstance(item, WebSearchCall | events.WebSearchFinished):
            queries += item.queries
        if isinstance(item, WebSearchResult | events.WebSearchFinished):
            urls += [source.url for source in item.sources]
    subject = f" {abbreviate_source(encode_json_text(queries))}" if queries else ""
    source = ctx.redacted(_TAINT_SOURCE + subject)
    ctx.writer.append_record(WebSearched(source, tuple(queries), tuple(dict.fromkeys(urls))))
