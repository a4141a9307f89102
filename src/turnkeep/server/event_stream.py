"""Event streams: a conversation's journal from a given position, and the progress of one turn."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from itertools import product, starmap
from typing import Any, Self

from msgspec import Struct

from turnkeep._internal.lru_cache import LruCache
from turnkeep.decisions import Approve, Decision, PendingApproval, Question
from turnkeep.dispatch.base import AnyConversation, get_conversation_key
from turnkeep.events import Event, ToolCallDelta
from turnkeep.journal import chain
from turnkeep.journal.chain import Entry
from turnkeep.journal.mailbox_messages import Delivery, decode_mailbox_message
from turnkeep.journal.reader import JournalReader
from turnkeep.journal.records import AnyRecord
from turnkeep.messages import Message, Usage
from turnkeep.results import TurnResult
from turnkeep.server import views
from turnkeep.server.responses import KEEP_ALIVE, ApiError, encode_event, encode_events
from turnkeep.server.secret_masking import mask_edit, mask_events, mask_messages
from turnkeep.stores.base import Key
from turnkeep.stores.pubsub import JournalAppended, RunEnded, Subscription

# Ending the stream makes the client reconnect, so revoked access takes effect within this time.
MAX_STREAM_SECONDS = 600.0
_RECORDS_PER_CHUNK = 100
_MAX_CHECKPOINTS = 1000
_MAX_CHECKPOINT_BYTES = 32_000_000


class Recorded(Struct, tag=True, omit_defaults=True):
    """A journal record, with the state of the conversation after it.

    `messages` are those that the record added to the transcript. `usage` is the turn's usage so
    far, and `total` is the conversation's. `explanation` is set on the record that pauses or ends
    a turn.
    """

    position: int
    record: AnyRecord | views.Withheld
    status: str
    phase: str
    model_turn: int
    usage: Usage
    total: Usage
    messages: list[Message] = []
    explanation: str = ""


class StreamCheckpoint(JournalReader):
    """The folded state where a stream stopped, so that a reconnection skips the history."""

    def reset_state(self) -> None:
        super().reset_state()
        self.earlier_turns_usage = Usage()


class StreamCheckpointCache(LruCache[Key, StreamCheckpoint]):
    """At most one checkpoint per conversation. A stream removes its checkpoint while using it."""

    def __init__(self) -> None:
        super().__init__(max_count=_MAX_CHECKPOINTS, max_bytes=_MAX_CHECKPOINT_BYTES)

    def pop_checkpoint(self, key: Key, after: int) -> StreamCheckpoint:
        """Remove and return the checkpoint of `key`, or a new one if it is past `after`."""
        checkpoint = self.peek_value(key)
        if checkpoint is None or checkpoint.position > after:
            return StreamCheckpoint()
        self.remove_value(key)
        return checkpoint


class JournalStream:
    """Folds a growing journal, and encodes the records past position `after` as `Recorded` events.

    Use it as a context manager: on exit it returns its checkpoint to `checkpoints`.
    """

    def __init__(
        self,
        conversation: AnyConversation,
        after: int,
        include_internals: bool,
        checkpoints: StreamCheckpointCache,
    ) -> None:
        self._spec = conversation.agent.spec
        self._store = conversation.agent.store
        self._key = get_conversation_key(conversation)
        self._after = after
        self._include_internals = include_internals
        self._checkpoints = checkpoints
        self._checkpoint = checkpoints.pop_checkpoint(self._key, after)
        self._unsent_entries: deque[Entry] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):  # an exception may leave a record partly folded
            self._checkpoints.put_value(self._key, self._checkpoint)

    async def stream_chunks(self, updates: Subscription, *, follow: bool) -> AsyncIterator[bytes]:
        """Yield the stored records and then, if `follow`, the records and events in `updates`."""
        await self._read_from_checkpoint()
        if self._after > self._last_read_position:
            message = (
                f"Cannot stream after position {self._after}: the journal ends at position "
                f"{self._last_read_position}."
            )
            raise ApiError(409, "position", message)
        yield KEEP_ALIVE
        async for chunk in self._stream_buffered_records(None):
            yield chunk
        if not follow:
            return
        deadline = time.monotonic() + MAX_STREAM_SECONDS
        announced_position = self._checkpoint.position
        async for update in updates:
            if isinstance(update, JournalAppended):
                if update.position is None or update.position > self._last_read_position:
                    await self._read_new_entries()
                async for chunk in self._stream_buffered_records(update.position):
                    yield chunk
                announced_position = update.position or self._checkpoint.position
                if time.monotonic() > deadline:
                    return
                if update.position is None:
                    yield KEEP_ALIVE
            elif isinstance(update, RunEnded):
                if update.error:
                    raise build_stalled_error(update, self._include_internals)
            # A live event is dropped if records that follow it have already been sent.
            elif (
                announced_position >= self._checkpoint.position
                and self._checkpoint.state.status == "running"
            ):
                live_events = mask_events(
                    self._spec, self._checkpoint.state, [update, *updates.drain_events()]
                )
                if visible_events := views.filter_events(live_events, self._include_internals):
                    yield encode_events(visible_events)

    @property
    def _last_read_position(self) -> int:
        return self._checkpoint.position + len(self._unsent_entries)

    async def _read_from_checkpoint(self) -> None:
        """Buffer the entries past the checkpoint, or all of them if the journal was replaced."""
        entries = await self._store.read(self._key, self._checkpoint.overlap_position)
        if (new_entries := self._checkpoint.strip_overlap(entries)) is None:
            await self._read_new_entries()
        else:
            self._verify_and_buffer(new_entries)

    async def _read_new_entries(self) -> None:
        self._verify_and_buffer(await self._store.read(self._key, self._last_read_position))

    def _verify_and_buffer(self, entries: list[Entry]) -> None:
        """Verify that `entries` continue the hash chain, and queue them for sending."""
        head = self._unsent_entries[-1].hash if self._unsent_entries else self._checkpoint.head
        self._unsent_entries += list(
            chain.iterate_verified_entries(entries, self._last_read_position, head)
        )

    async def _stream_buffered_records(self, end_position: int | None) -> AsyncIterator[bytes]:
        """Fold and yield the buffered entries up to `end_position`, or all if that is None."""
        end_position = min(end_position or self._last_read_position, self._last_read_position)
        while self._checkpoint.position < end_position:
            entry_count = min(end_position - self._checkpoint.position, _RECORDS_PER_CHUNK)
            if chunk := b"".join(
                [self._fold_and_encode(self._unsent_entries.popleft()) for _ in range(entry_count)]
            ):
                yield chunk
            if self._checkpoint.position < end_position:
                await asyncio.sleep(0)  # a long journal must not block other requests

    def _fold_and_encode(self, entry: Entry) -> bytes:
        """Fold `entry`, and return its `Recorded` event, or nothing if it is not past `after`."""
        checkpoint = self._checkpoint
        state = checkpoint.state
        root = state.root
        previous_turn = root.turn
        previous_status = state.status
        previous_message_count = len(root.messages)
        record = checkpoint.fold_verified_entry(entry)
        turn = root.turn
        if previous_turn and turn is not previous_turn:
            checkpoint.earlier_turns_usage += previous_turn.summary.usage
        if entry.position <= self._after:
            return b""
        usage = turn.summary.usage if turn else Usage()
        if not self._include_internals:
            record = mask_edit(self._spec, state, record)
        new_messages = mask_messages(self._spec, state, root.messages[previous_message_count:])
        recorded = Recorded(
            position=entry.position,
            record=views.filter_record(record, self._include_internals),
            status=state.status,
            phase=type(turn.phase).__name__ if turn else "",
            model_turn=turn.model_turn_number if turn else 0,
            usage=usage,
            total=checkpoint.earlier_turns_usage + usage,
            messages=views.filter_messages(new_messages, self._include_internals),
        )
        if turn and not turn.is_active and state.status != previous_status:
            recorded.explanation = views.explain_result(
                TurnResult(state, turn.summary, lambda text, _: text), self._include_internals
            )
        return encode_event(recorded, entry.position)


def build_stalled_error(run_ended: RunEnded, include_internals: bool) -> ApiError:
    """Return the error for a run that failed. Its cause is shown only with `include_internals`."""
    cause = run_ended.error if include_internals else "See the service's log for the cause."
    return ApiError(503, "stalled", f"The turn is recorded, but cannot continue now. {cause}")


def _is_decision_pending(question: Question, decision: Decision) -> bool:
    """Return whether `decision` is for the open `question`, and is not among its recorded votes."""
    if isinstance(question, PendingApproval) and isinstance(decision, Approve):
        if decision.args is None and question.is_approved_by(decision.by):
            return False
    return question.id == decision.id


async def _is_due(conversation: AnyConversation, result: TurnResult[Any]) -> bool:
    """Return whether the paused turn of `result` has a decision or a delivery to act on."""
    async with conversation.cache_entry.open_reader() as journal:
        if journal.state.root_turn.has_new_decision:
            return True
    call_ids = {question.call_id for question in result.questions}
    mailbox = await conversation.agent.store.mail(get_conversation_key(conversation))
    return any(
        isinstance(message, Delivery) and message.call_id in call_ids
        for message in map(decode_mailbox_message, mailbox.values())
    )


async def get_stopped_turn_result(
    conversation: AnyConversation, turn_id: str | None, decisions: Collection[Decision]
) -> TurnResult[Any] | None:
    """Return the result of turn `turn_id` if it has paused or ended, and None if it is running.

    A paused turn that has yet to act on `decisions`, another decision or a delivery is about to
    continue, so it gives None.
    """
    result = await conversation.result(turn_id=turn_id)
    if result and result.status == "paused":
        if await _is_due(conversation, result):
            return None
        result = await conversation.result(turn_id=turn_id)  # a runner may have just continued it
    if result is None:
        return None
    pairs = product(result.questions, decisions)
    return None if any(starmap(_is_decision_pending, pairs)) else result


async def stream_turn_progress(
    conversation: AnyConversation,
    updates: Subscription,
    include_internals: bool,
    turn_id: str | None,
    decisions: Collection[Decision] = (),
) -> AsyncGenerator[list[Event] | TurnResult[Any] | None]:
    """Yield the live events of turn `turn_id` in batches, and finally its result.

    None is yielded when no event has arrived for a while, so that the caller can send a keep-alive.
    """
    async for update in updates:
        if isinstance(update, Event):
            live_events = [update, *updates.drain_events()]
            if any(type(event) is ToolCallDelta for event in live_events):
                async with conversation.cache_entry.open_reader() as journal:
                    live_events = mask_events(conversation.agent.spec, journal.state, live_events)
            if visible_events := views.filter_events(live_events, include_internals):
                yield visible_events
        elif isinstance(update, RunEnded) or update.position is None:
            if result := await get_stopped_turn_result(conversation, turn_id, decisions):
                yield result
                return
            if isinstance(update, RunEnded) and update.error:
                raise build_stalled_error(update, include_internals)
            yield None
    raise ApiError(503, "stopping", "The service is shutting down. The turn resumes on restart.")
