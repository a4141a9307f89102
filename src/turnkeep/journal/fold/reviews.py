"""Handlers for the records of reviews and of the output contract."""

from turnkeep.journal import phases
from turnkeep.journal import records as r
from turnkeep.journal.fold import inputs, transcript
from turnkeep.journal.fold.transitions import READY, close_child_branch, get_turn, transition_phase
from turnkeep.journal.phases import Phase
from turnkeep.journal.state import Branch, State


def apply_review_started(state: State, branch: Branch, record: r.ReviewStarted) -> None:
    """Enter the in-flight phase of the review's stage."""
    turn = get_turn(branch)
    assert turn.response
    phase: Phase
    if record.stage == "turn":
        phase = phases.TurnReviewInFlight(turn.response, turn.model_turn_number)
    else:
        phase = phases.TerminalReviewInFlight(turn.response, turn.repair_counts["terminal"] + 1)
    transition_phase(state, branch, phase)


def apply_review_given(state: State, branch: Branch, record: r.ReviewGiven) -> None:
    """Enter the phase that the verdict leads to, unless it approves and reviewers remain."""
    turn = get_turn(branch)
    response = turn.response
    assert response
    detail = record.detail
    repair_count = turn.repair_counts[record.stage]
    state.root_turn.recovery_count = 0
    for child_id in list(branch.children):
        close_child_branch(state, branch, child_id)
    inputs.add_taint(branch, record.taint)
    transcript.add_note(branch, record.message)
    turn.pending_reviewers = tuple(
        name for name in turn.pending_reviewers if name != record.reviewer
    )
    phase: Phase
    match record.verdict, record.stage:
        case "approve", _ if turn.pending_reviewers:
            return
        case "approve", "turn":
            phase = phases.TurnReviewApproved(response, turn.model_turn_number)
            if turn.calls:
                transcript.release_response(branch, turn)
        case "approve", _:
            is_steered = any(added.kind == "steer" for added in branch.inbox)
            phase = READY if is_steered else phases.Completed(response)
            transcript.release_response(branch, turn)
        case "repair", _:
            phase = READY
            turn.repair_counts[record.stage] += 1
        case "reject", "turn":
            phase = phases.TurnReviewRejected(
                response, turn.model_turn_number, detail, repair_count
            )
        case "reject", _:
            phase = phases.TerminalReviewRejected(response, detail, repair_count)
        case _, "turn":
            phase = phases.TurnReviewExhausted(
                response, turn.model_turn_number, detail, repair_count
            )
        case _:
            phase = phases.TerminalReviewExhausted(response, detail, repair_count)
    transition_phase(state, branch, phase)


def apply_sent_back(state: State, branch: Branch, record: r.SentBack) -> None:
    """Count a repair, add its explanation to the window, and prepare for another model turn."""
    turn = get_turn(branch)
    turn.repair_counts[record.why] += 1
    turn.tools_off = record.tools_off
    if record.shown:
        transcript.release_response(branch, turn)
    transcript.add_note(branch, record.message)
    transition_phase(state, branch, READY)


def apply_answer_accepted(state: State, branch: Branch, record: r.AnswerAccepted) -> None:
    """Queue the answer for terminal review, or complete the turn if there are no reviewers."""
    turn = get_turn(branch)
    assert turn.response
    turn.summary.answer_defaults = record.defaults
    turn.pending_reviewers = record.reviewers
    if record.reviewers:
        attempt = turn.repair_counts["terminal"] + 1
        transition_phase(state, branch, phases.TerminalReviewReady(turn.response, attempt))
    else:
        transcript.release_response(branch, turn)
        transition_phase(state, branch, phases.Completed(turn.response))


def apply_answer_refused(state: State, branch: Branch, record: r.AnswerRefused) -> None:
    """End the turn as rejected."""
    repair_count = get_turn(branch).repair_counts["contract"]
    transition_phase(state, branch, phases.TerminalRequirementFailed(record.failure, repair_count))
