"""The fold: how each record changes a conversation's state."""

from collections.abc import Callable
from typing import Any

from turnkeep.journal import records as r
from turnkeep.journal.fold import calls, inputs, replacement, reviews, turns
from turnkeep.journal.state import Branch, State

type RecordHandler = Callable[[State, Branch, Any], None]

RECORD_HANDLERS: frozendict[type[r.Record], RecordHandler] = frozendict(
    {
        r.Opened: turns.apply_opened,
        r.Forked: turns.apply_forked,
        r.BranchOpened: turns.apply_branch_opened,
        r.TurnStarted: turns.apply_turn_started,
        r.PickedUp: turns.apply_picked_up,
        r.Resumed: turns.apply_resumed,
        r.Configured: turns.apply_configured,
        r.MessageAdded: turns.apply_message_added,
        r.Reminded: turns.apply_reminded,
        r.Compacted: turns.apply_compacted,
        r.Spent: turns.apply_spent,
        r.ModelRequested: turns.apply_model_requested,
        r.WebSearched: inputs.apply_web_searched,
        r.ModelResponded: turns.apply_model_responded,
        r.ReviewStarted: reviews.apply_review_started,
        r.ReviewGiven: reviews.apply_review_given,
        r.Asked: calls.apply_asked,
        r.Decided: calls.apply_decided,
        r.PlanMade: calls.apply_plan_made,
        r.ToolStarted: calls.apply_tool_started,
        r.StartWithdrawn: calls.apply_start_withdrawn,
        r.ResultDelivered: calls.apply_result_delivered,
        r.FormAnswered: calls.apply_form_answered,
        r.DeliveryRefused: calls.apply_delivery_refused,
        r.ToolStateChanged: calls.apply_tool_state_changed,
        r.ToolFinished: calls.apply_tool_finished,
        r.SentBack: reviews.apply_sent_back,
        r.AnswerAccepted: reviews.apply_answer_accepted,
        r.AnswerRefused: reviews.apply_answer_refused,
        r.Closing: turns.apply_closing,
        r.AgentChanged: turns.apply_agent_changed,
        r.Paused: turns.apply_paused,
        r.Notified: turns.apply_notified,
        r.TurnEnded: turns.apply_turn_ended,
        r.TakenBack: turns.apply_taken_back,
        r.TurnsReplaced: replacement.apply_turns_replaced,
        r.TaintCleared: turns.apply_taint_cleared,
        r.SourceVouched: turns.apply_source_vouched,
        r.ApprovalRevoked: calls.apply_approval_revoked,
        r.Restored: turns.apply_restored,
        r.Noted: turns.apply_noted,
        r.Sealed: turns.apply_sealed,
    }
)
"""The handler of every record type. Folding a type that is missing here raises `KeyError`."""

# These can be appended while no run is in progress, so they do not advance the turn's clock.
_UNTIMED_RECORD_TYPES = frozenset(
    {
        r.MessageAdded,
        r.Decided,
        r.TaintCleared,
        r.SourceVouched,
        r.ApprovalRevoked,
        r.Restored,
        r.ResultDelivered,
        r.DeliveryRefused,
        r.Noted,
        r.Sealed,
    }
)


def fold_record(state: State, record: r.Record) -> None:
    """Update `state` in place with `record`, the next record of its journal."""
    turn = state.root.turn
    # Only the time between the records of one run counts, which excludes pauses and downtime.
    if turn and type(record) not in _UNTIMED_RECORD_TYPES:
        if turn.is_active and type(record) not in (r.PickedUp, r.Resumed):
            turn.seconds += max(0.0, record.at - turn.last_record_at)
        turn.last_record_at = record.at
    state.updated_at = record.at
    RECORD_HANDLERS[type(record)](state, state.branches.get(record.branch, state.root), record)
