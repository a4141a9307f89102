"""The first half of a model turn: build the request, call the model, and record the response.

This module is the only layer that retries the request or falls back to another model.
"""

import asyncio
import re
from functools import partial

from msgspec.structs import replace

from turnkeep import events, telemetry
from turnkeep._internal import secret_registry
from turnkeep.errors import ModelError
from turnkeep.journal import phases, records
from turnkeep.journal.result_types import Failure
from turnkeep.messages import Message, ModelResponse, Part, ToolCall, WebSearchCall, WebSearchResult
from turnkeep.models.base import ModelRequest, Provider
from turnkeep.prompt.builder import ContextView
from turnkeep.turn import stop_hooks
from turnkeep.turn.context import HaltTurn, TurnContext
from turnkeep.turn.known_refusals import is_refused, share_refusals
from turnkeep.turn.limit_checks import charge_usage, fail_if_cost_limited
from turnkeep.turn.tool_selection import select_tool_definitions
lazy from turnkeep.turn.attachments import enforce_media_limits
lazy from turnkeep.turn.overflow_recovery import OverflowRecovery
lazy from turnkeep.turn.partial_output import PartialOutputEmitter
lazy from turnkeep.turn.refusal_recovery import remove_refused_input, remove_refused_media
lazy from turnkeep.turn.web_search import (
    prompt_after_pause,
    record_searches,
    require_search_permission,
)

# It excludes the ids of the planner's calls, which must not depend on other branches.
PORTABLE_CALL_ID_PATTERN = re.compile(r"(?!plan\d+_)[A-Za-z0-9_-]{1,40}")
# The stop categories of a response that the context window ended, rather than `max_tokens`.
_CONTEXT_WINDOW_STOP_CATEGORIES = ("model_context_window_exceeded", "model_length")
_SEARCH_PART_TYPES = frozenset({WebSearchCall, WebSearchResult})
_SEARCH_EVENT_TYPES = (events.WebSearchStarted, events.WebSearchFinished)
_NON_PORTABLE_CHAR_PATTERN = re.compile(r"[^A-Za-z0-9_-]")


async def call_model_with_retries(ctx: TurnContext) -> None:
    """Call the agent's models until one responds. Raises `HaltTurn` if all attempts fail.

    An attempt tries the models in order, with no delay, beginning with the current one. The next
    attempt follows a delay, and keeps the models whose error was retryable. A context overflow
    compacts the window and repeats the call, as does the removal of an input that was refused. A
    `blocked` error ends all attempts, because another model would continue what the provider
    stopped. Files are removed for a model that refused them only once no other model remains.
    """
    models = ctx.spec.models
    current_index = models.index(ctx.provider)
    untried_models = [*models[current_index + 1 :], *models[:current_index]]
    retry_candidates: list[tuple[float, Provider]] = []
    attempt = 1
    recovery = None
    last_errors: dict[int, str] = {}  # By the `id` of a model, which need not be hashable.
    refusals: list[tuple[Provider, ModelError, list[Message]]] = []  # With the refused window.
    unconfirmed_index = len(ctx.cache.refusals)
    while True:
        emitted_text: list[str] = []
        try:
            await call_model(ctx, emitted_text)
        except ModelError as failure:
            error = failure
        else:
            if len(ctx.cache.refusals) > unconfirmed_index:
                share_refusals(ctx, unconfirmed_index)
            return
        known_count = len(ctx.cache.refusals)
        delay = 0.0
        message = secret_registry.redact_registered_secrets(str(error))
        failed_model = ctx.provider
        last_errors[id(failed_model)] = f"{failed_model.name}: {message:.500}"
        has_other_models = bool(untried_models or retry_candidates)
        if error.kind == "bad_request" and await remove_refused_input(
            ctx, error, has_other_models=has_other_models
        ):
            untried_models.insert(0, ctx.provider)
        elif error.kind == "blocked":
            untried_models, retry_candidates, refusals, last_errors = [], [], [], {}
        elif error.kind == "context_overflow":
            recovery = recovery or OverflowRecovery(ctx)
            if await recovery.shrink_window(error, has_other_models=has_other_models):
                untried_models.insert(0, ctx.provider)
        elif (retry_delay := ctx.spec.retries.delay(attempt, error)) is not None:
            retry_candidates.append((retry_delay, ctx.provider))
        if len(ctx.cache.refusals) == known_count:  # The inputs removed so far may be valid.
            unconfirmed_index = known_count
        is_refusal = error.kind in ("bad_request", "context_overflow")
        if is_refusal and has_other_models and failed_model not in untried_models:
            refusals.append((failed_model, error, [*ctx.branch.window]))
        while refusals and not (untried_models or retry_candidates):
            ctx.agent.provider, refusal, refused_window = refusals.pop(0)
            # If the window has changed, the cause may be gone, so the model is called first.
            if refused_window != [*ctx.branch.window] or await (
                recovery.shrink_window(refusal, has_other_models=False)
                if recovery and refusal.kind == "context_overflow"
                else remove_refused_media(ctx, refusal)
            ):
                untried_models.append(ctx.provider)
        if not untried_models:
            if not retry_candidates:
                ctx.agent.provider = failed_model
                partial_text = "".join(emitted_text)
                raise HaltTurn(
                    phases.Failed(
                        Failure(
                            error.kind,
                            message + _format_other_errors(last_errors, failed_model),
                            error.status,
                            error.retry_after,
                            partial_text,
                            error.request_id,
                        )
                    )
                )
            delay = max(retry_delay for retry_delay, _ in retry_candidates)
            untried_models = [model for _, model in retry_candidates]
            retry_candidates = []
            attempt += 1
        ctx.agent.provider = untried_models.pop(0)
        discard_chars = sum(map(len, emitted_text))
        ctx.emit(
            events.RetryScheduled(
                attempt=attempt,
                delay=delay,
                kind=error.kind,
                message=message,
                model=ctx.model,
                discard=discard_chars,
            )
        )
        await asyncio.sleep(delay)


def _format_other_errors(last_errors: dict[int, str], failed_model: Provider) -> str:
    """Return lines to append for the errors of the models other than `failed_model`, or `""`."""
    lines = [f"\n{line}" for key, line in last_errors.items() if key != id(failed_model)]
    return f"\nBefore {failed_model.name}, these models failed:{''.join(lines)}" if lines else ""


def _is_tool_use_disabled(ctx: TurnContext) -> bool:
    return ctx.turn.tools_off or bool(ctx.turn.closing_reason)


def record_request_config(ctx: TurnContext) -> None:
    """Record the next request's model, instructions, tools and output schema, if they changed."""
    model = ctx.provider.name
    output = ctx.agent.output
    parts = filter(None, [ctx.agent.instructions, ctx.branch.system_text, output.instructions])
    instructions = ctx.spec.builder.instructions_for(model, "\n\n".join(parts))
    omits_tools = _is_tool_use_disabled(ctx) and not ctx.provider.can_forbid_tools
    is_schema_refused = output.schema and is_refused(ctx, output.schema)
    config = (
        model,
        instructions,
        () if omits_tools else select_tool_definitions(ctx),
        None if is_schema_refused else output.schema,
    )
    last_config = ctx.branch.config
    if last_config is None or config != (
        last_config.model,
        last_config.instructions,
        last_config.tools,
        last_config.output_schema,
    ):
        ctx.writer.append_record(records.Configured(*config))
    elif not omits_tools:
        # Reuse the recorded definitions, so that later comparisons succeed by identity.
        ctx.agent.offered_tools = last_config.tools


def build_request(ctx: TurnContext) -> ModelRequest:
    """Return the request that the agent's context builder makes from the branch's state."""
    return ctx.spec.builder.build(ContextView.of(ctx.state, ctx.branch, ctx.cache.request_memo))


async def call_model(ctx: TurnContext, emitted_text: list[str]) -> None:
    """Call the current model once, and record its response.

    Each text delta that is emitted is also appended to `emitted_text`, so that the caller can
    report how much to discard after an error.
    """
    turn = ctx.turn
    emit = ctx.emit
    if ctx.branch.has_media:
        await enforce_media_limits(ctx)
    if "pause" in turn.repair_counts:
        prompt_after_pause(ctx)
    record_request_config(ctx)
    if type(turn.phase) is phases.ReadyForTurn:
        ctx.writer.append_record(records.ModelRequested(_is_tool_use_disabled(ctx)))
    await ctx.flush()
    ctx.checkpoint()
    if ctx.provider.always_searches:
        require_search_permission(ctx)

    withholds_text = ctx.holds_text
    hooks = stop_hooks.select_replacing_hooks(ctx) if ctx.policy.hooks else None
    partial_output = None
    parser = ctx.agent.output.parser
    if parser and not withholds_text and emit is not events.discard_event:
        partial_output = PartialOutputEmitter(emit, parser.wrapper_property)
        emit = partial_output.forward_event
    search_events: list[events.Event] = []
    on_event = (
        partial(_forward_notices_only, emit, search_events)
        if withholds_text or hooks
        else partial(_forward_event, emit, emitted_text, search_events)
    )
    request = build_request(ctx)
    with telemetry.start_model_span(ctx, request) as span:
        try:
            response = await ctx.provider.respond(request, on_event)
        except BaseException:
            if search_events:
                record_searches(ctx, search_events, None)
            raise
        if search_events or not _SEARCH_PART_TYPES.isdisjoint(map(type, response.message.parts)):
            record_searches(ctx, search_events, response.message)
        # A span must not hold text that a hook may replace.
        span.set_outcome(
            replace(response, message=Message("assistant", (), response.message.model))
            if hooks
            else response
        )
    if response.stop_category in _CONTEXT_WINDOW_STOP_CATEGORIES:
        ctx.writer.append_record(records.Spent(response.usage))
        charge_usage(ctx, response)
        raise ModelError(
            f"The response filled the context window of {ctx.model}.",
            "context_overflow",
            request_id=response.request_id,
        )
    response = _normalize_tool_calls(ctx, response)
    stop_hook_block = None
    if hooks:
        response, stop_hook_block = await stop_hooks.run_replacing_hooks(ctx, hooks, response)
    review = ctx.spec.reviews.get("turn")
    needs_review = (
        review and not turn.closing_reason and (review.every_response or response.tool_calls)
    )
    reviewers = (*review.reviewers,) if review and needs_review else ()
    hides_text = (
        withholds_text
        and not review
        and "terminal" in ctx.spec.reviews
        and bool(response.tool_calls)
    )
    ctx.writer.append_record(
        records.ModelResponded(response, reviewers, hides_text, stop_hook_block)
    )
    if not (withholds_text or emitted_text) and response.text:  # It was not streamed.
        emit(events.TextDelta(response.text))
    if partial_output and not response.tool_calls:
        partial_output.emit_value(response.text)
    charge_usage(ctx, response)
    if response.usage.cost is None:
        fail_if_cost_limited(ctx)


def _forward_event(
    emit: events.Emit,
    emitted_text: list[str],
    search_events: list[events.Event],
    event: events.Event,
) -> None:
    """Emit `event`, and collect it in `emitted_text` or `search_events` if it belongs there."""
    if type(event) is events.TextDelta:
        emitted_text.append(event.text)
    elif type(event) in _SEARCH_EVENT_TYPES:
        search_events.append(event)
    emit(event)


def _forward_notices_only(
    emit: events.Emit, search_events: list[events.Event], event: events.Event
) -> None:
    """Emit `event` only if it is a notice, which withholds model output until it is reviewed."""
    if type(event) is events.Notice:
        emit(event)
    elif type(event) in _SEARCH_EVENT_TYPES:
        search_events.append(event)


def sanitize_tool_name(name: str) -> str:
    """Return `name` in the form that every provider accepts: 1 to 64 of `A-Za-z0-9_-`."""
    return _NON_PORTABLE_CHAR_PATTERN.sub("_", name)[:64] or "unnamed"


def _normalize_tool_calls(ctx: TurnContext, response: ModelResponse) -> ModelResponse:
    """Return `response` with its model name set, and with calls that any provider accepts.

    Each call gets a sanitized name, and a portable ID that is unique in the conversation.
    """
    parts: list[Part] = []
    used_ids: set[str] = set()
    for index, part in enumerate(response.message.parts):
        if type(part) is ToolCall:
            call_id = part.id
            name = sanitize_tool_name(part.name)
            if is_planner := ctx.branch.role == "planner":
                call_id = (
                    f"plan{ctx.state.inputs.request_count}_{ctx.turn.model_turn_number}_{index}"
                )
            if (
                call_id in used_ids
                or call_id in ctx.state.call_ids
                or not (is_planner or PORTABLE_CALL_ID_PATTERN.fullmatch(call_id))
            ):
                call_id = f"call_{ctx.journal.head.hex()[:16]}_{index}"
            used_ids.add(call_id)
            parts.append(replace(part, id=call_id, name=name))
        else:
            parts.append(part)
    message = response.message
    model = message.model or ctx.provider.name
    return replace(response, message=replace(message, parts=tuple(parts), model=model))
