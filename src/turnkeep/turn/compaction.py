"""Keep a branch's window of messages within the model's context window.

Old tool results are replaced with stubs first. If that frees too little, old messages are
summarized, and as a last resort the newest results are truncated. A `capacity` is the number of
message characters that would fill the context window.
"""

import logging

from turnkeep import events
from turnkeep._internal import secret_registry
from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME
from turnkeep.errors import ModelError
from turnkeep.journal import records
from turnkeep.journal.state import Branch
from turnkeep.messages import Media, Message, Text, ToolResult
from turnkeep.prompt.delimiters import truncate_middle
from turnkeep.turn.context import TurnContext, TurnStep
from turnkeep.turn.limit_checks import find_exceeded_limit
from turnkeep.turn.token_estimator import MEDIA_CHARS, compute_length_cap, measure_message
lazy from turnkeep.turn import summarization

log = logging.getLogger("turnkeep")

# Fractions of the capacity.
_TRIGGER_RATIO = 0.8
_TAIL_RATIO = 0.25  # The newest messages are kept verbatim.
_STUBS_ONLY_RATIO = 0.5  # No summary is needed if stubbing shrinks the window to this.
_SUMMARY_INPUT_RATIO = 0.6
_MIN_SUMMARY_SAVING_RATIO = 0.1
_TRUNCATION_TARGET_RATIO = 0.7
_RETRY_GROWTH_RATIO = 0.05

# The capacity after each consecutive overflow, as a fraction of the rejected window. The excess
# is not known, so each attempt compacts further.
_OVERFLOW_CAPACITY_RATIOS = (0.7, 0.35, 0.15)
_MIN_STUBBED_CHARS = 400
_MIN_TRUNCATED_CHARS = 60
_MARKER_CHARS = 120


class CompactionStep(TurnStep):
    """Compacts the window before a model request once it exceeds `_TRIGGER_RATIO`."""

    async def before_model(self, ctx: TurnContext) -> None:
        # The length is checked first, because a hosted model's `context_window` comes from a
        # catalog that loads during the first model call.
        if len(ctx.branch.window) < 2 or not (context_window := ctx.provider.context_window):
            return
        estimator = ctx.cache.token_estimator
        token_count = estimator.estimate_tokens(ctx.branch)
        if token_count <= _TRIGGER_RATIO * context_window:
            ctx.cache.compaction_retry_tokens = 0
        elif token_count > ctx.cache.compaction_retry_tokens:
            limit = find_exceeded_limit(ctx, "model_turns")
            # No request follows an exceeded token or cost limit, so compaction would be wasted.
            if not (limit and limit[0] in ("tokens", "cost")):
                capacity = _estimate_capacity_chars(ctx, context_window)
                await _compact_window(ctx, capacity, with_retries=False)
                # If the window is still full, do not request a summary on every model turn.
                min_growth = int(_RETRY_GROWTH_RATIO * context_window)
                token_count = estimator.estimate_tokens(ctx.branch)
                ctx.cache.compaction_retry_tokens = token_count + min_growth


def is_enabled(ctx: TurnContext) -> bool:
    """Return whether the active agent's window may be shortened automatically."""
    return CompactionStep in map(type, ctx.spec.steps)


async def compact_after_overflow(ctx: TurnContext) -> bool:
    """Compact a window that the provider rejected as too long, and return whether it shrank.

    The rejection overrides the estimate.
    """
    model_turn = (ctx.turn.started.id, ctx.turn.model_turn_number)
    cache = ctx.cache
    is_repeat = cache.overflow_model_turn == model_turn
    cache.overflow_repeat_count = cache.overflow_repeat_count + 1 if is_repeat else 0
    cache.overflow_model_turn = model_turn
    ratio_index = min(cache.overflow_repeat_count, len(_OVERFLOW_CAPACITY_RATIOS) - 1)
    rejected_chars = sum(map(measure_message, ctx.branch.window))
    capacity = int(_OVERFLOW_CAPACITY_RATIOS[ratio_index] * rejected_chars)
    if context_window := ctx.provider.context_window:
        capacity = min(capacity, _estimate_capacity_chars(ctx, context_window))
    return await _compact_window(ctx, capacity, with_retries=True)


async def summarize_history(ctx: TurnContext) -> bool:
    """Summarize all but the newest messages, however full the window is.

    Returns whether a summary was recorded, and raises `ModelError` if the summary request fails.
    """
    total_chars = sum(map(measure_message, ctx.branch.window))
    context_window = ctx.provider.context_window
    capacity = _estimate_capacity_chars(ctx, context_window) if context_window else 4 * total_chars
    record = records.Compacted()
    tail_start = _find_tail_start(ctx.branch, min(capacity, total_chars))
    await _add_summary(
        ctx, record, tail_start, capacity, min_chars=_MIN_STUBBED_CHARS, with_retries=True
    )
    return record_compaction(ctx, record)


def _estimate_capacity_chars(ctx: TurnContext, context_window: int) -> int:
    """Return how many characters of messages would fill `context_window` tokens."""
    return ctx.cache.token_estimator.estimate_capacity_chars(ctx.branch, context_window)


async def _compact_window(ctx: TurnContext, capacity: int, *, with_retries: bool) -> bool:
    """Shrink the window to fit `capacity` characters, and return whether it changed.

    A summary request that fails is retried only if `with_retries` is true, and ends in a notice,
    not an exception.
    """
    branch = ctx.branch
    window = branch.window
    tail_start = _find_tail_start(branch, capacity)
    record = records.Compacted()
    remaining_chars = sum(map(measure_message, window))
    for result in _collect_tool_results(window[:tail_start]):
        if result.call_id in branch.results and _measure_result(result) >= _MIN_STUBBED_CHARS:
            stub = (
                "[Removed to save space. "
                f"{READ_RESULT_TOOL_NAME} with call_id {result.call_id} has it.]"
            )
            record.stubs[result.call_id] = stub
            remaining_chars -= _measure_result(result) - len(stub)
    if remaining_chars > _STUBS_ONLY_RATIO * capacity:
        try:
            min_chars = _MIN_SUMMARY_SAVING_RATIO * capacity
            await _add_summary(
                ctx, record, tail_start, capacity, min_chars=min_chars, with_retries=with_retries
            )
        except ModelError as error:
            reason = secret_registry.redact_registered_secrets(str(error))
            notice = f"The conversation could not be summarized: {reason}"
            log.warning(notice)
            ctx.emit(events.Notice(notice))
    if record.cut:
        record.stubs = {}
        kept_messages = [*(window[index] for index in record.keep), *window[tail_start:]]
        remaining_chars = len(record.summary) + sum(map(measure_message, kept_messages))
    if remaining_chars > _TRIGGER_RATIO * capacity:
        newest_results = _collect_tool_results(window[tail_start:])
        other_chars = remaining_chars - sum(map(_measure_result, newest_results))
        available_chars = _TRUNCATION_TARGET_RATIO * capacity - other_chars
        record.stubs |= _truncate_results(
            branch, newest_results, int(max(available_chars, _TAIL_RATIO * capacity))
        )
    return record_compaction(ctx, record)


async def _add_summary(
    ctx: TurnContext,
    record: records.Compacted,
    tail_start: int,
    capacity: int,
    *,
    min_chars: float,
    with_retries: bool,
) -> None:
    """Add a summary of the unpinned messages before index `tail_start` to `record`.

    No summary is requested unless those messages exceed `min_chars`, and one that is not shorter
    than they are is discarded.
    """
    old_messages = ctx.branch.window[:tail_start]
    pinned_indexes = tuple(
        index for index, message in enumerate(old_messages) if _is_pinned(ctx.branch, message)
    )
    dropped_messages = [
        message for index, message in enumerate(old_messages) if index not in pinned_indexes
    ]
    if (dropped_chars := sum(map(measure_message, dropped_messages))) > min_chars:
        max_input_chars = int(_SUMMARY_INPUT_RATIO * capacity)
        summary = await summarization.summarize_messages(
            ctx, dropped_messages, max_input_chars, with_retries=with_retries
        )
        if summary and len(summary) < dropped_chars:
            record.cut = tail_start
            record.keep = pinned_indexes
            record.summary = summary


def record_compaction(ctx: TurnContext, record: records.Compacted) -> bool:
    """Append `record` and emit `ContextCompacted`. Returns False if `record` changes nothing.

    If the summary replaced the message that carried the turn's reminder, the reminder is recorded
    again.
    """
    if not (record.stubs or record.part_stubs or record.cut):
        return False
    estimator = ctx.cache.token_estimator
    tokens_before = estimator.estimate_tokens(ctx.branch)
    ctx.writer.append_record(record)
    turn = ctx.branch.turn
    if record.cut and turn and turn.reminder and not turn.is_final:
        if not any(Text(turn.reminder) in message.parts for message in ctx.branch.window):
            ctx.writer.append_record(records.Reminded(turn.reminder))
    ctx.emit(events.ContextCompacted(tokens_before, estimator.estimate_tokens(ctx.branch)))
    return True


def _find_tail_start(branch: Branch, capacity: int) -> int:
    """Return the index of the first message that is kept verbatim.

    The tail is the newest messages that fit `_TAIL_RATIO` of `capacity`, and never separates a call
    from its result. It includes the last response even if that does not fit, so that the model sees
    its results, unless that response's own text and arguments fill the window.
    """
    window = branch.window
    tail_chars = 0
    tail_start = len(window)
    has_response = False
    for index in reversed(range(len(window))):
        message = window[index]
        tail_chars += measure_message(message)
        if message.role == "tool":
            continue
        if tail_chars > _TAIL_RATIO * capacity:
            is_last_response = message.role == "assistant" and not has_response
            if is_last_response and measure_message(message) <= _STUBS_ONLY_RATIO * capacity:
                return index
            if not _is_pinned(branch, message):
                break
        tail_start = index
        has_response = has_response or message.role == "assistant"
    return tail_start


def _is_pinned(branch: Branch, message: Message) -> bool:
    """Return whether `message` is the first prompt, this turn's prompt or the newest prompt."""
    prompts = (
        branch.first_prompt,
        branch.turn.started.prompt if branch.turn else None,
        branch.latest_prompt,
    )
    return any(is_copy_of_prompt(message, prompt) for prompt in prompts)


def is_copy_of_prompt(message: Message, prompt: Message | None) -> bool:
    """Return whether the window's `message` is `prompt`, possibly with a reminder or stubs.

    Such a copy shares its text with the original. Media is compared only if there is no text.
    """
    if prompt is None:
        return False
    index = next((index for index, part in enumerate(prompt.parts) if type(part) is not Media), 0)
    return index < len(message.parts) and message.parts[index] is prompt.parts[index]


def _collect_tool_results(messages: list[Message]) -> list[ToolResult]:
    return [result for message in messages for result in message.tool_results]


def _measure_result(result: ToolResult) -> int:
    """Return the size of `result` in characters, including an allowance for its media."""
    return len(result.content) + MEDIA_CHARS * len(result.media)


def _truncate_results(branch: Branch, results: list[ToolResult], capacity: int) -> dict[str, str]:
    """Return, by call ID, truncated contents with which `results` fit in `capacity` characters.

    The model has not read these results yet, so each keeps its start and its end.
    """
    max_chars = max(
        compute_length_cap(map(_measure_result, results), capacity) - _MARKER_CHARS,
        _MIN_TRUNCATED_CHARS,
    )
    truncated_contents = {}
    for result in results:
        full_result = branch.results.get(result.call_id)
        hint = (
            f"{READ_RESULT_TOOL_NAME} with call_id {result.call_id} has them."
            if full_result
            else ""
        )
        text = truncate_middle((full_result or result).content, max_chars, hint)
        if result.media:
            text += f"\n[Its attachments were removed to save space. {hint}]"
        if _measure_result(result) > max(max_chars + _MARKER_CHARS, len(text)):
            truncated_contents[result.call_id] = text
    return truncated_contents
