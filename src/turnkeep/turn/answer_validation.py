"""Check a response without tool calls against the output contract."""

from turnkeep import events
from turnkeep.journal import phases, records
from turnkeep.journal.result_types import TerminalRequirementFailure
from turnkeep.messages import ModelResponse
from turnkeep.prompt.delimiters import truncate_middle, wrap_in_tag
from turnkeep.turn.context import TurnContext

_MAX_DIAGNOSIS_CHARS = 4000
_BREVITY_REMEDY = "It was cut off. Be briefer."
_DEFAULT_INCOMPLETE_REMEDY = "It ended before it was complete."
_REMEDIES_BY_STOP_CATEGORY = frozendict(
    MALFORMED_FUNCTION_CALL="Its tool call could not be parsed, and did not run. "
    "Make the call again, with valid JSON arguments.",
    UNEXPECTED_TOOL_CALL="It called a tool that is not available now, and the call did not run.",
    TOO_MANY_TOOL_CALLS="It made too many tool calls. Make fewer at a time.",
    CONTINUATION=_BREVITY_REMEDY,
    schema_enforcement_failed="It did not match its schema.",
    reasoning_deadline_exceeded="Its reasoning took too long. Reason less.",
)


async def validate_answer(ctx: TurnContext) -> None:
    """Record whether the turn's response is accepted, sent back to the model, or refused.

    The response is sent back if a steering message is waiting, if the provider paused it, if it
    violates the output contract and repairs remain, or if a step's `before_answer` returns text.
    """
    turn = ctx.turn
    output = ctx.agent.output
    response = turn.response
    review = ctx.spec.reviews.get("terminal")
    assert response
    may_show = review is None
    if any(queued_message.kind == "steer" for queued_message in ctx.branch.inbox):
        return ctx.writer.append_record(records.SentBack("steer", shown=may_show))
    if response.is_paused:
        return ctx.writer.append_record(records.SentBack("pause", shown=may_show))
    if response.stop_reason == "length" and may_show and not output.schema and response.text:
        return ctx.writer.end_turn(phases.Stopped("length"), shown=True)
    if violation := await _find_contract_violation(ctx, response):
        return _request_repair_or_refuse(ctx, response, *violation)
    for step in ctx.spec.steps:
        if message := await step.before_answer(ctx):
            return ctx.writer.append_record(records.SentBack("step", message, shown=may_show))
        if type(turn.phase) is phases.Completed:  # The step called `finish`.
            return None
        if not turn.is_active or turn.closing_reason:
            discard_chars = 0 if ctx.holds_text else len(response.text)
            return ctx.emit(events.AnswerSentBack("A step stopped the turn.", discard_chars))
    defaults = ctx.parsed_answer.defaults if ctx.parsed_answer else ()
    return ctx.writer.append_record(
        records.AnswerAccepted(tuple(review.reviewers) if review else (), defaults)
    )


async def _find_contract_violation(
    ctx: TurnContext, response: ModelResponse
) -> tuple[TerminalRequirementFailure, str] | None:
    """Return the first way in which `response` violates the output contract, or None.

    A violation is a failure for the result, which contains no generated text, and a diagnosis for
    the model.
    """
    output = ctx.agent.output
    if response.stop_reason == "refusal":
        message = f"The model refused to answer{_format_stop_category(response)}."
        explained_message = f"{message} {response.stop_explanation or ''}".strip()
        return TerminalRequirementFailure("refusal", ctx.redacted(explained_message)), ""
    if response.stop_reason == "length":
        return TerminalRequirementFailure("truncated", "The answer was cut off."), _BREVITY_REMEDY
    if response.stop_reason == "incomplete":
        message = f"The answer was cut off{_format_stop_category(response)}."
        remedy = _REMEDIES_BY_STOP_CATEGORY.get(
            response.stop_category or "", _DEFAULT_INCOMPLETE_REMEDY
        )
        # The explanation can quote the model's output, so it is not part of the failure.
        diagnosis = f"{remedy} {response.stop_explanation or ''}".strip()
        return TerminalRequirementFailure("truncated", message), diagnosis
    if not response.text.strip():
        failure = TerminalRequirementFailure("empty", "The answer was empty.")
        return failure, "It was empty. Answer the user now, in text."
    missing_tools = [name for name in output.require_tools if name not in ctx.turn.succeeded_tools]
    if missing_tools:
        message = f"The answer came before a successful call of {', '.join(missing_tools)}."
        failure = TerminalRequirementFailure("tool_required", message)
        return failure, f"{message} Make that call first."
    try:
        ctx.parsed_answer = output.parser.parse_answer(response.text) if output.parser else None
    except ValueError as error:
        failure = TerminalRequirementFailure("invalid", "The answer did not fit its schema.")
        return failure, str(error)
    value = ctx.parsed_answer.value if ctx.parsed_answer else response.text
    for validator in output.validator_callbacks:
        await ctx.flush()
        try:
            verdict = await validator.invoke(value, deps=ctx.deps, timeout=output.validator_timeout)
            if verdict is False:
                raise ValueError("A check on it failed.")
        except ValueError as error:
            name = getattr(validator.function, "__name__", "a validator")
            failure = TerminalRequirementFailure("validator", f"The answer did not pass {name}.")
            return failure, str(error)
    return None


def _format_stop_category(response: ModelResponse) -> str:
    """Return the provider's stop category in parentheses, or "" if it adds no information."""
    category = response.stop_category
    return f" ({category})" if category and category != response.stop_reason else ""


def _request_repair_or_refuse(
    ctx: TurnContext, response: ModelResponse, failure: TerminalRequirementFailure, diagnosis: str
) -> None:
    """Send `diagnosis` to the model for a repair, or record `failure` if no repair remains."""
    output = ctx.agent.output
    has_required_calls = ctx.turn.succeeded_tools.issuperset(output.require_tools)
    # After an empty answer, the model is called with tool use disabled; for plain text, only once.
    needs_closing_call = failure.kind == "empty" and has_required_calls
    max_repairs = output.max_repairs
    if needs_closing_call and not output.schema:
        max_repairs = min(max_repairs, 1)
    if failure.kind == "refusal" or ctx.turn.repair_counts["contract"] >= max_repairs:
        return ctx.writer.append_record(records.AnswerRefused(failure))
    diagnosis = ctx.redacted(truncate_middle(diagnosis, _MAX_DIAGNOSIS_CHARS))
    message = (
        f"Your answer was not accepted.\n{wrap_in_tag('diagnosis', diagnosis)}\n"
        "Answer again. Do not repeat calls that succeeded, and do not invent values."
    )
    ctx.emit(events.AnswerSentBack(diagnosis, 0 if ctx.holds_text else len(response.text)))
    return ctx.writer.append_record(
        records.SentBack("contract", message, tools_off=needs_closing_call)
    )
