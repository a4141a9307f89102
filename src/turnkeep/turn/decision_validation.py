"""Validate decisions against the questions that they answer."""

import msgspec

from turnkeep._internal import json_codec
from turnkeep._internal.json_codec import canonicalize_json, to_json_value
from turnkeep.decisions import Approve, Decision, PendingApproval, Settle
from turnkeep.errors import DecisionError
from turnkeep.journal.state import State
from turnkeep.turn.self_approval import validate_approver
lazy from turnkeep.journal import votes


def validate_decision(state: State, decision: Decision, decided_at: float) -> bool:
    """Return True if `decision` answers an open question, or False if it repeats its decision.

    `decided_at` is the Unix time of the decision, which is compared with the question's deadline.

    Raises:
        DecisionError: The question is unknown, void or expired, does not accept this kind of
            decision, or already has a different one.
    """
    question_state = state.question_states.get(decision.id)
    if question_state is None:
        raise DecisionError(f"Conversation {state.id!r} has no question {decision.id!r}.")
    question = question_state.question
    if not isinstance(decision, question.accepted_decisions):
        expected = " or ".join(
            str(decision_type.__struct_config__.tag)
            for decision_type in question.accepted_decisions
        )
        raise DecisionError(
            f"Question {decision.id!r} on tool {question.tool!r} takes {expected}, "
            f"got {decision.__struct_config__.tag}."
        )
    if question_state.decision:
        validate_repeated_decision(question_state.decision, decision)
        return False
    if not question_state.is_open:
        raise DecisionError(
            f"Question {decision.id!r} is void: its call was closed or got its result."
        )
    if question.deadline is not None and decided_at >= question.deadline:
        raise DecisionError(f"Question {decision.id!r} on tool {question.tool!r} has expired.")
    validate_approver(question_state, decision)
    if isinstance(question, PendingApproval):
        validate_vouched_sources(question, decision)
        return question.approval_count == 1 or validate_vote(question, decision)
    return True


def validate_vouched_sources(question: PendingApproval, decision: Decision) -> None:
    """Raise `DecisionError` if `decision` vouches for a source that `question` did not show."""
    for source in decision.vouch_for if isinstance(decision, Approve) else ():
        if source not in question.taint:
            raise DecisionError(
                f"vouch_for names {source!r:.300}, which is not in the taint of question "
                f"{question.id!r}: {list(question.taint)}."
            )


def validate_vote(question: PendingApproval, decision: Decision) -> bool:
    """Return whether `decision` is new to `question`, which is open and needs several approvers.

    Raises `DecisionError` for an approval that is anonymous, or that extends to later calls.
    """
    if isinstance(decision, Approve) and (
        decision.remember or decision.vouch_for or not decision.by.strip()
    ):
        raise DecisionError(
            f"Tool {question.tool!r} needs {question.approval_count} approvers for each call, so "
            "an approval must have a name in by= and cannot have remember= or vouch_for=."
        )
    return not (votes.is_vote(question, decision) and question.is_approved_by(decision.by))


def normalize_decision[DecisionT: Decision](decision: DecisionT, *, by: str = "") -> DecisionT:
    """Return a copy of `decision` that contains only JSON, attributed to `by` if it is anonymous.

    Raises `DecisionError` if `decision` is not a decision or cannot be stored.
    """
    if not isinstance(decision, Decision):
        raise DecisionError(
            "A decision must come from a question's approve(), deny(), settle(), retry(), "
            "resolve() or fail(), "
            f"got {decision!r:.100}."
        )
    try:
        json_value = to_json_value(decision)
        canonicalize_json(json_value)
        return msgspec.convert(json_value | {"by": decision.by or by}, type(decision))
    except (TypeError, ValueError) as error:
        raise DecisionError(
            f"The decision on question {decision.id!r} is not valid: {error}."
        ) from None


def validate_repeated_decision(first: Decision, second: Decision) -> None:
    """Raise `DecisionError` unless `second` has the same kind, arguments and result as `first`."""

    def get_comparison_key(decision: Decision) -> tuple[object, ...]:
        values = (getattr(decision, name, None) for name in ("args", "result", "message"))
        return type(decision), *values

    if get_comparison_key(first) != get_comparison_key(second):
        author = f", recorded by {first.by!r}" if first.by else ""
        raise DecisionError(
            f"Cannot record {second.__struct_config__.tag!r} for question {first.id!r}: "
            f"it conflicts with an earlier {first.__struct_config__.tag!r}{author}."
        )


def format_settled_result(decision: Settle) -> str:
    """Return the result in `decision` as text: a string as is, and anything else as JSON."""
    return (
        decision.result
        if isinstance(decision.result, str)
        else json_codec.encode_json_text(decision.result)
    )
