"""The status of a conversation's latest turn, including whether any process is running it."""

from msgspec import Struct

from turnkeep.journal import phases
from turnkeep.journal.record_labels import format_detail
from turnkeep.messages import Usage
from turnkeep.server.timeline.reader import TimelineReader
from turnkeep.server.timeline.text import MAX_MESSAGE_CHARS, truncate_text
from turnkeep.server.timeline.tree import ROOT_ID
from turnkeep.server.views import filter_summary
from turnkeep.stores.base import Summary

_EXPLANATIONS_BY_STOP_REASON = frozendict(
    budget="Its budget is spent. Resume it once the budget has been raised or renewed.",
    model_turns="It reached its limit of model turns.",
    tool_calls="It reached its limit of tool calls.",
    tokens="It reached its token limit.",
    cost="It reached its cost limit.",
    seconds="It reached its time limit.",
    length="The model's answer was cut off at its maximum length.",
    loop_guard="The model kept repeating a call.",
)


class TimelineStatus(Struct):
    """The state of a conversation.

    `status` is that of the latest turn, or `queued` while that turn waits for a runner, `stalled`
    if it should run and does not, and `damaged` if the timeline is only the journal's intact
    start. `usage` and `problem_count` cover all turns.
    """

    status: str
    explanation: str
    can_resume: bool
    can_cancel: bool
    usage: Usage
    problem_count: int
    summary: Summary | None


def build_status(
    reader: TimelineReader, summary: Summary | None, run_error: str, is_overdue: bool
) -> TimelineStatus:
    """Return the status of the conversation in `reader`.

    Args:
        run_error: Why the last run could not continue the turn, or `""` if that is not known.
        is_overdue: Whether the turn has needed a runner for longer than one takes to start.
    """
    state, tree = reader.state, reader.builder.tree
    turn = state.root.turn
    status, explanation = state.status, ""
    is_unclaimed = status == "running" and bool(summary and summary.unclaimed)
    if reader.damage:
        status = "damaged"
        explanation = f"{reader.damage} Only the {len(reader.records):,} records before are shown."
    elif (is_unclaimed or status == "paused") and (run_error or is_overdue):
        status = "stalled"
        explanation = "No process is running this turn. " + (
            f"The last attempt failed: {run_error}"
            if run_error and reader.include_internals
            else "It failed to start, was interrupted, or waits for a free runner. The service's "
            "log has the cause."
        )
    elif is_unclaimed:
        status = "queued"
    elif turn:
        explanation = _explain_phase(turn.phase, reader.include_internals)
    is_open = bool(turn and not turn.is_final and not reader.damage)
    return TimelineStatus(
        status=status,
        explanation=truncate_text(explanation, MAX_MESSAGE_CHARS),
        can_resume=is_open and status in ("stalled", "failed", "stopped"),
        can_cancel=is_open,
        usage=tree.compute_total_usage(),
        problem_count=tree.nodes[ROOT_ID].problem_count,
        summary=summary and filter_summary(summary, reader.include_internals),
    )


def _explain_phase(phase: phases.Phase, include_internals: bool) -> str:
    """Return why a turn in `phase` did not complete, or `""`. Causes need `include_internals`."""
    if phase.status not in ("failed", "stopped", "rejected", "handoff"):
        return ""
    match phase if include_internals else None:
        case phases.Failed(failure):
            return f"The turn failed ({failure.kind}): {failure.message}"
        case phases.Stopped(reason):
            cause = _EXPLANATIONS_BY_STOP_REASON.get(reason, f"The reason is {reason}.")
            return f"The turn stopped early. {cause}"
        case phases.HandedOff(request):
            return f"The turn was handed off to {request.target}, which the application routes."
        case phases.TerminalRequirementFailed(failure):
            return f"The answer was rejected. {failure.message}"
        case phases.TurnReviewRejected() | phases.TerminalReviewRejected() as rejected:
            return f"A reviewer rejected the turn: {rejected.reason}"
        case phases.TurnReviewExhausted() | phases.TerminalReviewExhausted() as exhausted:
            feedback = format_detail(exhausted.feedback)
            return f"A reviewer asked for more repairs than are allowed: {feedback}"
    return f"The turn ended as {phase.status}."
