"""Convert a tool's return value or exception to its recorded result."""

import inspect
import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from turnkeep._internal import json_codec, secret_registry
from turnkeep._internal.json_codec import to_json_value
from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME
from turnkeep.errors import OutcomeUnknown, ToolError
from turnkeep.gate.hooks import HookFailed, HookInput, run_hooks, select_hooks
from turnkeep.gate.policy import WITHHELD_TEXT, Policy
from turnkeep.gate.types import ResolvedCall
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import CallState
from turnkeep.messages import Media
from turnkeep.prompt.delimiters import truncate_middle, wrap_in_tag
from turnkeep.tools.deferred import Deferred, Sleep
from turnkeep.tools.error_classification import is_outcome_unknown
from turnkeep.tools.return_values import complete_return_value
from turnkeep.tools.types import ToolOutput
from turnkeep.turn.branch_writer import build_unknown_result
from turnkeep.turn.context import TurnContext
lazy from turnkeep.policy.source_names import abbreviate_source
lazy from turnkeep.turn.deferral import record_deferral
lazy from turnkeep.turn.step_values import store_return_value

log = logging.getLogger("turnkeep")


async def record_return_value(
    ctx: TurnContext,
    call_state: CallState,
    call: ResolvedCall,
    value: Any,
    *,
    is_complete: bool = True,
) -> None:
    """Record `value` as the result of `call`. The call has run even if `value` has no text form.

    `is_complete` says that `value` comes from `complete_return_value`, as a body's result does.
    """
    result = ToolFinished(call_state.call.id, "ran", "")
    try:
        if not is_complete:
            value = complete_return_value(value)
            value = await value if inspect.isawaitable(value) else value
        if isinstance(value, Deferred | Sleep):
            record_deferral(ctx, call_state, value)
            return
        _populate_result(result, value)
        if ctx.is_workflow and (workflow := ctx.spec.workflow):
            store_return_value(workflow, call.tool, result, value)
    except Exception as error:
        log.warning(
            "The result of tool %s cannot be converted to text.", call.tool.name, exc_info=True
        )
        result.content = f"It ran, but its result cannot be shown ({type(error).__name__})."
    await filter_and_record_result(ctx, call_state, call, result)


def _populate_result(result: ToolFinished, value: str | ToolOutput) -> None:
    """Set the content, media and `ToolOutput` fields of `result` from the completed `value`."""
    if isinstance(value, ToolOutput):
        result.outcome = "failed" if value.failed else "ran"
        result.taint = (str(value.untrusted),) if value.untrusted else ()
        result.edited = tuple(map(str, value.edited))
        result.media = tuple(item for item in value.media if isinstance(item, Media))
        try:
            result.data = to_json_value(value.data)
        except TypeError as error:
            log.warning("The ToolOutput.data of call %s is omitted: %s.", result.call_id, error)
    content = value.content if isinstance(value, ToolOutput) else value
    result.content = str(content) or ("See the attachment." if result.media else "(no output)")


async def record_tool_error(
    ctx: TurnContext, call_state: CallState, call: ResolvedCall, error: BaseException
) -> None:
    """Record the outcome of `call`, whose body raised `error`.

    A write that raised anything but `ToolError` gets a question, so that repeating it needs a
    person. If its outcome is unknown, it gets no result until that question is decided.
    """
    if isinstance(error, ToolError):
        result = ToolFinished(call_state.call.id, "failed", f"Error: {error}")
        return await filter_and_record_result(ctx, call_state, call, result)
    effect = call_state.starts[-1].effect
    error_type = type(error).__name__
    # The exception's message may contain anything, so the model receives only its type.
    detail = ctx.redacted("".join(traceback.format_exception(error)))
    log.warning("Tool %s failed.\n%s", call.tool.name, detail)
    reason = "It timed out." if isinstance(error, TimeoutError) else f"It raised {error_type}."
    if isinstance(error, OutcomeUnknown) and str(error):  # The tool wrote this for the approver.
        reason = f"Its outcome is unknown: {ctx.redacted(str(error)):.2000}"
    is_unknown = is_outcome_unknown(error)
    if effect == "write" or (effect == "idempotent" and is_unknown and ctx.is_workflow):
        ctx.writer.record_unknown_outcome(call_state, reason, detail=detail if is_unknown else "")
        if is_unknown:
            return None
    if effect != "read" and is_unknown:
        result = build_unknown_result(call_state, reason)
    else:
        caveat = "" if effect == "read" else " It may have been done in part."
        result = ToolFinished(
            call_state.call.id, "failed", f"Error: the tool failed. {reason}{caveat}"
        )
    result.detail = detail
    return await filter_and_record_result(ctx, call_state, call, result)


async def filter_and_record_result(
    ctx: TurnContext, call_state: CallState, call: ResolvedCall, result: ToolFinished
) -> None:
    """Apply taint, redaction, `after_tool` hooks and truncation to `result`, then record it."""
    tool = call.tool
    if tool.untrusted and not result.taint:
        arguments = abbreviate_source(json_codec.encode_json_text(call.args))
        result.taint = (f"the result of {tool.name} {arguments}",)
    if call.nested_runs:
        result.taint += call.nested_runs.collect_taint()
    build_input = partial(ctx.hook_input, call_id=call_state.call.id, args=call.args)
    try:
        await filter_result(ctx.policy, tool.name, build_input, ctx.deps, result, call.notes)
    finally:  # The result is recorded even if the turn is interrupted during a hook.
        truncate_result(ctx, result)
        ctx.writer.record_result(call_state, result)


async def filter_result(
    policy: Policy,
    tool_name: str,
    build_input: Callable[..., HookInput],
    deps: Any,
    result: ToolFinished,
    notes: Sequence[str] = (),
) -> None:
    """Apply redaction and the `after_tool` hooks of `policy` to `result`, and append `notes`.

    Neither the journal nor an event ever contains what redaction or a hook removes: the result is
    withheld if a hook fails or is interrupted.
    """
    redact = policy.redact_text
    content = redact(result.content)
    value_format = result.value_format
    result.data = secret_registry.map_json_strings(result.data, redact)
    result.taint = tuple(map(redact, result.taint))
    try:
        if policy.hooks and (hooks := select_hooks(policy.hooks, "after_tool", tool_name)):
            hook_input = build_input("after_tool", tool=tool_name, text=content)
            media = result.media
            data = result.data
            content = WITHHELD_TEXT
            result.media = ()
            result.data = None
            hook_result = await run_hooks(hooks, hook_input, deps)
            if hook_result.block:
                reason = wrap_in_tag("reason", redact(hook_result.block))
                content = f"[A hook withheld the result.]\n{reason}"
                value_format = ""
            elif hook_result.text is None:
                content = hook_input.text
                result.media = media
                result.data = data
            else:  # `data` and `media` may hold what the hook removed from the text.
                content = redact(hook_result.text)
                result.data = _extract_file_version(data)
            if hook_result.context:
                notes = [*notes, wrap_in_tag("hook-context", hook_result.context)]
    except HookFailed:
        pass
    finally:
        # The content of a workflow's step is its value, which notes for a model would corrupt.
        result.value_format = value_format = "" if content == WITHHELD_TEXT else value_format
        result.content = content if value_format else "\n".join([content, *map(redact, notes)])


def _extract_file_version(data: Any) -> Any:
    """Return only the file version in the `data` of a workspace tool, or None for other data.

    The rest may repeat text that a hook replaced. The version detects stale edits.
    """
    match data:
        case {"path": str(), "seen": [int(), int()] as version}:
            return {"seen": version}
    return None


def get_result_char_limit(ctx: TurnContext) -> int:
    """Return the result limit in characters: `max_result_chars`, or `context_window` if smaller.

    At four characters per token, the latter is 25% of the window.
    """
    return min(ctx.spec.max_result_chars, ctx.provider.context_window or ctx.spec.max_result_chars)


def truncate_result(ctx: TurnContext, result: ToolFinished) -> None:
    """Set `result.shown`, which the model receives, if the content exceeds the result limit."""
    if len(result.content) > (max_chars := get_result_char_limit(ctx)) and not ctx.is_workflow:
        hint = f"{READ_RESULT_TOOL_NAME} with call_id {result.call_id} has them."
        result.shown = truncate_middle(result.content, max_chars, hint)
