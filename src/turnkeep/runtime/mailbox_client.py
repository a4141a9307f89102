"""Post decisions, cancellations and messages to a mailbox, which requires no claim."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from turnkeep._internal import json_codec
from turnkeep._internal.identifiers import generate_id
from turnkeep.decisions import Approve, Decision, Decisions, Deny, Fail, PendingApproval, Resolve
from turnkeep.errors import (
    ConversationBusy,
    ConversationMoved,
    ConversationNotFound,
    DecisionError,
    UsageError,
)
from turnkeep.journal.mailbox_messages import (
    MOVED_MARKER_ID,
    Cancel,
    MailboxMessage,
    decode_mailbox_message,
)
from turnkeep.journal.records import ApprovalRevoked, Decided, MessageAdded
from turnkeep.journal.state import State, Turn
from turnkeep.messages import Message
from turnkeep.runtime.journal_cache import JournalCacheEntry
from turnkeep.stores.base import Mailbox
from turnkeep.turn import decision_validation, lifecycle
from turnkeep.turn.interrupt_scope import cancel_starting_turn
from turnkeep.turn.lifecycle_hooks import run_prompt_hooks_outside_run
from turnkeep.turn.spec import AgentSpec
lazy from turnkeep.journal import votes
lazy from turnkeep.runtime import delivery_client
lazy from turnkeep.turn.edit_validation import validate_edit

_CANCEL_TIMEOUT_SECONDS = 10.0
_CANCEL_POLL_SECONDS = 0.02


async def post_message(
    entry: JournalCacheEntry, message: MailboxMessage, message_id: str = ""
) -> bool:
    """Post `message` durably. Return False if `message_id` was posted before."""
    message_id = message_id or generate_id("letter")
    is_new = await entry.store.post(entry.key, message_id, json_codec.encode_json(message))
    # Checked after posting, so that a move cannot happen between the check and the post.
    if MOVED_MARKER_ID in await entry.store.mail(entry.key):
        raise ConversationMoved(entry.key.id)
    return is_new


async def post_decisions(
    entry: JournalCacheEntry, spec: AgentSpec, decisions: Decisions, deps: Any = None
) -> None:
    """Validate all of `decisions`, then post those that are new. Raises `DecisionError`.

    `deps` are for the hooks and predicates that check an edit.
    """
    if not isinstance(decisions, Iterable):
        decisions = [decisions]
    normalized = [decision_validation.normalize_decision(decision) for decision in decisions]
    if not normalized:
        return
    now = time.time()
    # The mailbox is read first, so that a decision that a runner consumes meanwhile is not missed.
    mailbox = await entry.store.mail(entry.key)
    async with entry.open_reader() as journal:
        state = journal.state
        vote_ids = {decision.id for decision in normalized if _needs_several(state, decision.id)}
        _validate_no_conflicts([item for item in normalized if item.id not in vote_ids], mailbox)
        new_decisions = [
            decision
            for decision in normalized
            if not isinstance(decision, Resolve | Fail)
            if decision_validation.validate_decision(state, decision, now)
        ]
        deliveries = [
            delivery_client.convert_decision(state, decision)
            for decision in normalized
            if isinstance(decision, Resolve | Fail)
        ]
        for delivery in deliveries:
            delivery_client.validate_against_mailbox(state, mailbox, delivery)
        for decision in new_decisions:
            if isinstance(decision, Approve) and decision.args is not None:
                if decision.id not in mailbox:
                    await validate_edit(journal, spec, decision, deps)
    denied_ids = {decision.id for decision in new_decisions if isinstance(decision, Deny)}
    for decision in new_decisions:
        if decision.id in vote_ids:
            await _post_vote(entry, Decided(decision, now), is_denied=decision.id in denied_ids)
        elif not await post_message(entry, Decided(decision, now), decision.id):
            await _validate_against_first_decision(entry, decision)
    for delivery in deliveries:
        await delivery_client.post_delivery(entry, spec, delivery)


def _needs_several(state: State, question_id: str) -> bool:
    """Return whether the question `question_id` needs more than one approver."""
    question_state = state.question_states.get(question_id)
    question = question_state and question_state.question
    return isinstance(question, PendingApproval) and question.approval_count > 1


async def _post_vote(entry: JournalCacheEntry, message: Decided, *, is_denied: bool) -> None:
    """Post a decision on a question that needs several approvers, unless it is a repeat.

    With `is_denied`, a denial in the same list closes the question, so no approval may.
    """
    decision = message.decision
    is_approval = isinstance(decision, Approve)
    # Each pass either finishes, or sees the decision that won the race in the previous pass.
    while True:
        mailbox = await entry.store.mail(entry.key)
        async with entry.open_reader() as journal:
            state = journal.state
            if not decision_validation.validate_decision(state, decision, message.decided_at):
                return
            question = state.question_states[decision.id].question
        assert isinstance(question, PendingApproval)
        question = votes.add_posted_votes(question, mailbox)
        message_id = votes.get_message_id(question, decision)
        is_overruled = is_denied and is_approval and message_id == question.id
        if is_overruled or not decision_validation.validate_vote(question, decision):
            return
        _validate_no_conflicts([decision], mailbox)
        if question.id in mailbox or await post_message(entry, message, message_id):
            return


def _validate_no_conflicts(decisions: list[Decision], mailbox: Mailbox) -> None:
    """Raise `DecisionError` if two of `decisions` conflict, or one conflicts with `mailbox`."""
    first_decisions: dict[str, Decision] = {}
    for decision in decisions:
        body = mailbox.get(decision.id)
        if body and isinstance(message := decode_mailbox_message(body), Decided):
            first_decisions[decision.id] = message.decision
        first = first_decisions.setdefault(decision.id, decision)
        decision_validation.validate_repeated_decision(first, decision)


async def _validate_against_first_decision(entry: JournalCacheEntry, decision: Decision) -> None:
    """Raise `DecisionError` if `decision` conflicts with the one already posted under its id."""
    mailbox = await entry.store.mail(entry.key)
    _validate_no_conflicts([decision], mailbox)
    if decision.id not in mailbox:
        async with entry.open_reader() as journal:
            decision_validation.validate_decision(journal.state, decision, time.time())


async def apply_prompt_hooks(
    entry: JournalCacheEntry, spec: AgentSpec, message: Message, deps: Any
) -> tuple[Message, list[str]]:
    """Return `message` as the last turn's prompt hooks replace it, and their notes."""
    if not (spec.handoffs or spec.policy.hooks):
        return message, []
    chain = [spec]
    started = None
    with suppress(ConversationNotFound):
        async with entry.open_reader() as journal:
            root = journal.state.root
            chain = spec.resolve_handoff_chain(root)
            started = root.turn.started if root.turn else None
    return await run_prompt_hooks_outside_run(chain, entry.key, message, deps, started)


async def post_steering_message(
    entry: JournalCacheEntry, spec: AgentSpec, message: Message, deps: Any, by: str
) -> Message:
    """Post `message` to the open turn, as the prompt hooks replace it, and return what was sent."""
    summary = await entry.store.summary(entry.key)
    if summary is None or summary.status not in ("running", "paused"):
        raise UsageError(f"Conversation {entry.key.id!r} has no turn to steer. Use run().")
    if spec.workflow:
        raise UsageError(f"Workflow {spec.name} has no model to steer. Cancel the turn instead.")
    message, notes = await apply_prompt_hooks(entry, spec, message, deps)
    for note in notes:
        await post_message(entry, MessageAdded(Message.user(note), "note"))
    await post_message(entry, MessageAdded(message, "steer", by=by))
    return message


async def revoke_remembered_approval(
    entry: JournalCacheEntry, spec: AgentSpec, revocation: ApprovalRevoked
) -> None:
    """Post `revocation`, and record it now unless a runner holds the claim and will do so.

    Raises `DecisionError` if its question was not approved with `remember=`.
    """
    question_id = revocation.question_id
    posted = (await entry.store.mail(entry.key)).get(question_id)
    async with entry.open_reader() as journal:
        question_state = journal.state.question_states.get(question_id)
    decision = question_state.decision if question_state else None
    if not decision and posted and isinstance(message := decode_mailbox_message(posted), Decided):
        decision = message.decision
    if not (isinstance(decision, Approve) and decision.remember):
        raise DecisionError(
            f"question_id {question_id!r} was not approved with remember= in conversation "
            f"{entry.key.id!r}. Pass the id of a question from remembered_approvals()."
        )
    await post_message(entry, revocation, f"revoke_{question_id}")
    with suppress(ConversationBusy):
        async with entry.open_writer(spec) as journal:
            lifecycle.process_mailbox(journal)


async def cancel_open_turn(entry: JournalCacheEntry, spec: AgentSpec) -> bool:
    """Ask the runner to cancel the open turn, or cancel it here if it has no runner.

    Return False if there is no open turn, or if it ended for another reason first.
    """
    deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
    turn = await _read_last_turn(entry)
    if cancel_starting_turn(entry.store, entry.key):
        previous_id = turn and turn.started.id
        while (turn := await _read_last_turn(entry)) is None or turn.started.id == previous_id:
            if time.monotonic() >= deadline:
                return True
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
        if turn.is_final:
            return turn.phase.status == "cancelled"
    if turn is None or turn.is_final:
        return False
    message_id = f"cancel_{turn.started.id}"
    await post_message(entry, Cancel(turn.started.id), message_id)
    while time.monotonic() < deadline:
        with suppress(ConversationBusy):
            async with entry.open_writer(spec) as journal:
                lifecycle.process_mailbox(journal)
        if message_id not in (mailbox := await entry.store.mail(entry.key)):
            if mailbox:  # A result may have been delivered just before the cancellation.
                await delivery_client.flush_late_deliveries(entry, spec)
            break
        await asyncio.sleep(_CANCEL_POLL_SECONDS)
    async with entry.open_reader() as journal:  # The turn may have ended for another reason.
        summary = next(
            summary
            for summary in reversed(journal.state.turns)
            if summary.started.id == turn.started.id
        )
        return not summary.is_final or summary.phase.status == "cancelled"


async def _read_last_turn(entry: JournalCacheEntry) -> Turn | None:
    """Return the root branch's latest turn, or None if the conversation is new or has none."""
    with suppress(ConversationNotFound):
        async with entry.open_reader() as journal:
            return journal.state.root.turn
    return None
