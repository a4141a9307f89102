"""Deliver results to deferred calls: by task token, by decision, or as the user's next message."""

import asyncio
from contextlib import suppress
from typing import Any

from turnkeep._internal.json_codec import encode_json
from turnkeep.decisions import DeferredCall, Fail, Resolve
from turnkeep.errors import (
    ConversationBusy,
    ConversationMoved,
    ConversationNotFound,
    DecisionError,
    UsageError,
)
from turnkeep.journal.mailbox_messages import MOVED_MARKER_ID, Delivery, decode_mailbox_message
from turnkeep.journal.records import MessageAdded
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Media, Message
from turnkeep.runtime.journal_cache import JournalCacheEntry
from turnkeep.runtime.turn_ownership import require_same_name
from turnkeep.stores.base import Key, Mailbox
from turnkeep.stores.journal import Journal
from turnkeep.stores.task_tokens import hash_task_token, parse_conversation_key
from turnkeep.tools.arguments import parse_lenient_json
from turnkeep.turn import lifecycle
from turnkeep.turn.deliveries import record_late_deliveries
from turnkeep.turn.delivery_validation import (
    build_conflict_error,
    build_delivery,
    build_form_delivery,
    get_delivery_message_id,
    has_form,
    validate_delivery,
)
from turnkeep.turn.lifecycle_hooks import run_prompt_hooks_outside_run
from turnkeep.turn.spec import AgentSpec, TurnOptions

# No error quotes the token, or tells a malformed one from one that is merely wrong.
_UNKNOWN_TOKEN_MESSAGE = "task_token identifies no call in this store."
_CLAIM_RETRY_DELAYS = (0.01, 0.05, 0.2)


def get_token_conversation(task_token: str) -> Key:
    """Return the conversation that `task_token` names. Raises `DecisionError` if malformed."""
    if (key := parse_conversation_key(task_token)) is None:
        raise DecisionError(_UNKNOWN_TOKEN_MESSAGE)
    return key


async def find_token_call_id(entry: JournalCacheEntry, task_token: str) -> str:
    """Return the id of the call of `entry` that has `task_token`, or raise `DecisionError`."""
    call_id = None
    with suppress(ConversationNotFound):
        async with entry.open_reader() as journal:
            call_id = journal.state.task_token_calls.get(hash_task_token(task_token))
    if call_id is None:
        raise DecisionError(_UNKNOWN_TOKEN_MESSAGE)
    return call_id


async def deliver_by_token(
    entry: JournalCacheEntry, spec: AgentSpec, task_token: str, result: Any, is_error: bool
) -> None:
    """Durably deliver `result` to the call of `entry` that `task_token` identifies."""
    call_id = await find_token_call_id(entry, task_token)
    await post_delivery(entry, spec, build_delivery(call_id, result, is_error=is_error))


def convert_decision(state: State, decision: Resolve | Fail) -> Delivery:
    """Return the delivery that `decision` stands for. Raises `DecisionError` if it has none."""
    question_state = state.question_states.get(decision.id)
    if question_state is None:
        raise DecisionError(f"Conversation {state.id!r} has no question {decision.id!r}.")
    question = question_state.question
    if not isinstance(question, DeferredCall):
        raise DecisionError(
            f"Question {decision.id!r} is not a deferred call, so it takes neither resolve nor "
            f"fail: {question.tool} {question.status_text}."
        )
    if has_form(state, question):
        answer = None if isinstance(decision, Fail) else decision.result
        return build_form_delivery(question, answer, by=decision.by)
    if isinstance(decision, Fail):
        return build_delivery(question.call_id, decision.message, is_error=True, by=decision.by)
    return build_delivery(question.call_id, decision.result, by=decision.by)


def validate_against_mailbox(state: State, mailbox: Mailbox, delivery: Delivery) -> bool:
    """Like `validate_delivery`, but a result that is still in `mailbox` also counts."""
    if not validate_delivery(state, delivery):
        return False
    body = mailbox.get(get_delivery_message_id(state, delivery.call_id))
    if body and isinstance(posted := decode_mailbox_message(body), Delivery):
        if posted.digest != delivery.digest:
            raise build_conflict_error(delivery.call_id)
        return False
    return True


async def post_delivery(entry: JournalCacheEntry, spec: AgentSpec, delivery: Delivery) -> None:
    """Post `delivery` unless it repeats the call's result. Raises `DecisionError` if invalid."""
    store = entry.store
    # Each pass either finishes, or sees the delivery that won the race in the previous pass.
    while True:
        mailbox = await store.mail(entry.key)
        if MOVED_MARKER_ID in mailbox:
            raise ConversationMoved(entry.key.id)
        async with entry.open_reader() as journal:
            state = journal.state
            is_new = validate_against_mailbox(state, mailbox, delivery)
            message_id = get_delivery_message_id(state, delivery.call_id)
            is_late = state.find_open_call(delivery.call_id) is None
        if not is_new:
            break
        await store.post(entry.key, message_id, encode_json(delivery))
    if is_late and message_id in mailbox:
        await flush_late_deliveries(entry, spec)


async def flush_late_deliveries(entry: JournalCacheEntry, spec: AgentSpec) -> None:
    """Record the deliveries for finished turns, for which no runner is due.

    They stay in the mailbox for the next run if the claim is held, or if their hooks need deps.
    """
    for delay in _CLAIM_RETRY_DELAYS:
        try:
            async with entry.open_writer(spec) as journal:
                lifecycle.process_mailbox(journal)
                with suppress(UsageError):
                    require_same_name(spec, journal.state)
                    await record_late_deliveries(journal, spec, None)
            return
        except ConversationBusy:
            await asyncio.sleep(delay)


async def post_user_reply(
    journal: Journal, spec: AgentSpec, message: Message, options: TurnOptions
) -> TurnSummary | None:
    """Deliver `message` as the answer to the oldest open prompt, and return the turn that asked.

    Returns None if `message` is not an answer. A repeated idempotency key returns the turn that
    the key answered.
    """
    state = journal.state
    lifecycle.process_mailbox(journal)
    posted = [item for item in journal.mailbox_messages.values() if isinstance(item, Delivery)]
    if options.key is not None:
        if options.key in state.turns_by_key:
            return None
        if answered_turn := await find_reply_by_key(journal, spec, message, options):
            return answered_turn
    answered_ids = {delivery.call_id for delivery in posted}
    prompts = [
        question
        for question in state.blocking_questions
        if isinstance(question, DeferredCall) and question.prompt
        if question.call_id not in answered_ids
    ]
    if not prompts or options.supersede or options.unattended:
        return None
    require_same_name(spec, state)
    turn = state.root_turn
    message, notes = await run_prompt_hooks_outside_run(
        spec.resolve_handoff_chain(state.root), journal.key, message, options.deps, turn.started
    )
    delivery = _build_reply(state, prompts[0], message, options)
    message_id = get_delivery_message_id(state, delivery.call_id)
    await journal.post_message(message_id, delivery)
    if journal.mailbox_messages.get(message_id) != delivery:
        raise build_conflict_error(delivery.call_id)
    for note in notes:
        journal.append_record(MessageAdded(Message.user(note), "note"))
    return turn.summary


async def find_reply_by_key(
    journal: Journal, spec: AgentSpec, message: Message, options: TurnOptions
) -> TurnSummary | None:
    """Return the turn that a reply with `options.key` answered, or None.

    Raises `UsageError` if that reply differs from `message`, as the prompt hooks replace it.
    """
    state = journal.state
    assert options.key is not None
    if options.key in state.replies_by_key:
        turn, question, digest = state.replies_by_key[options.key]
    else:
        for posted in journal.mailbox_messages.values():
            if isinstance(posted, Delivery) and posted.key == options.key:
                turn, digest = state.turns[-1], posted.digest
                question = state.deferred_calls[posted.call_id]
                break
        else:
            return None

    def is_same_reply(text: str) -> bool:
        call_id = question.call_id
        if has_form(state, question):
            return build_form_delivery(question, text).digest == digest
        if build_delivery(call_id, text).digest == digest:
            return True
        try:
            return build_delivery(call_id, parse_lenient_json(text)).digest == digest
        except ValueError, DecisionError:
            return False

    if not is_same_reply(message.text):
        message, _ = await run_prompt_hooks_outside_run(
            spec.resolve_handoff_chain(state.root), journal.key, message, options.deps, turn.started
        )
        if not is_same_reply(message.text):
            raise UsageError(
                f"key={options.key!r} belongs to a reply with another text. "
                "Pass the original text, or a new key."
            )
    return turn


def _build_reply(
    state: State, question: DeferredCall, message: Message, options: TurnOptions
) -> Delivery:
    """Return the delivery of `message` to `question`: its text, or the JSON value in that text.

    Raises `DecisionError` if neither matches the question's schema.
    """

    author = options.by or "user"
    if has_form(state, question):
        # An answer goes to the server without passing the gate, so taint could not restrict it.
        if options.untrusted or any(isinstance(part, Media) for part in message.parts):
            raise DecisionError(
                f"The form of {question.tool} takes neither an untrusted message nor an "
                "attachment, so the call keeps waiting."
            )
        delivery = build_form_delivery(question, message.text, by=author, key=options.key)
        validate_delivery(state, delivery)
        return delivery

    def build_valid_delivery(result: Any) -> Delivery:
        delivery = build_delivery(
            question.call_id,
            result,
            by=author,
            key=options.key,
            media=tuple(part for part in message.parts if isinstance(part, Media)),
            untrusted=lifecycle.get_taint_source(options.untrusted),
        )
        validate_delivery(state, delivery)
        return delivery

    try:
        return build_valid_delivery(message.text)
    except DecisionError as text_error:
        try:
            value = parse_lenient_json(message.text)
        except ValueError:
            raise text_error from None
    return build_valid_delivery(value)
