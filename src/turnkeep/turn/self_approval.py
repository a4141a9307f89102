"""Enforce `allow_self_approval=False`: the requester of a turn cannot authorize its calls."""

from turnkeep._internal.person_names import contains_name
from turnkeep.decisions import Approve, Decision, PendingApproval, RunAgain
from turnkeep.errors import DecisionError
from turnkeep.journal.state import AnyQuestionState


def get_excluded_approvers(question_state: AnyQuestionState) -> tuple[str, ...]:
    """Return who may neither approve the question's call nor allow it to run again."""
    question = question_state.question
    if isinstance(question, PendingApproval):
        return question.excluded_approvers
    approval = question_state.call_state and question_state.call_state.approval
    return approval.question.excluded_approvers if approval else ()


def validate_approver(question_state: AnyQuestionState, decision: Decision) -> None:
    """Raise `DecisionError` if `decision` lets a call run, and its author may be the requester."""
    excluded_approvers = get_excluded_approvers(question_state)
    if not (excluded_approvers and isinstance(decision, Approve | RunAgain)):
        return
    tool = question_state.question.tool
    if "" in excluded_approvers:
        raise DecisionError(
            f"Nobody can approve this call of {tool}: its turn has no recorded requester. Cancel "
            "the turn, and make the request again."
        )
    if not decision.by.strip() or (isinstance(decision, Approve) and decision.remember):
        raise DecisionError(
            f"The requester may not approve {tool}, so an approval must have a name in by= and "
            "cannot have remember=."
        )
    if contains_name(excluded_approvers, decision.by):
        raise DecisionError(
            f"{decision.by!r} made this request, so someone else must approve {tool}."
        )
