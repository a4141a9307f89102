"""An open journal: a conversation's folded state, its mailbox, and its uncommitted records."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from turnkeep._internal import json_codec
from turnkeep._internal.event_loops import is_running_loop
from turnkeep.errors import (
    ConversationMoved,
    ConversationNotFound,
    IllegalTransition,
    StoreDamaged,
    VerificationError,
)
from turnkeep.journal import chain
from turnkeep.journal.chain import Entry
from turnkeep.journal.mailbox_messages import (
    MOVED_MARKER_ID,
    MailboxMessage,
    decode_mailbox_message,
)
from turnkeep.journal.reader import JournalReader
from turnkeep.journal.records import Record, ToolStarted
from turnkeep.stores.base import Claim, Commit, CommitReceipt, Key, Mailbox, Spend, Store, Summary
from turnkeep.stores.futures import UncancellableFuture
lazy from turnkeep.journal.seals import SigningKey


class _InFlightCommit(Struct):
    """A commit that was submitted to the store, and whose receipt has not been processed.

    Attributes:
        receipt: The future of the commit's result.
        granted_call_ids: The id of the tool call that uses each item of `Commit.grants`.
        end_position: The position of the commit's last entry, or 0 if it has no entries.
    """

    receipt: UncancellableFuture[CommitReceipt]
    granted_call_ids: list[str]
    end_position: int


class Journal(JournalReader):
    """Reads and appends to the journal of conversation `key` in `store`.

    `append_record` updates `state` immediately, and `flush` makes the record durable. Perform a
    side effect only after `flush`. A journal can be reused across claims, and then reads only
    the entries that were added in between.

    Attributes:
        claim: The claim, while this journal is the conversation's writer.
        mailbox_messages: The received messages that have not been consumed, by id.
        on_mailbox_message: Called on the writer's event loop when there are such messages.
        refused_grant_call_ids: The tool calls whose grant the store found not to be live.
        requires_pause_notification: Whether a paused turn is due until `on_pause` has run.
        signing_key: The key that seals each commit after which no turn is running.
    """

    def __init__(self, store: Store, key: Key) -> None:
        super().__init__()
        self.store = store
        self.key = key
        self.claim: Claim | None = None
        self.mailbox_messages: dict[str, MailboxMessage] = {}
        self.on_mailbox_message: Callable[[], None] | None = None
        self.refused_grant_call_ids: set[str] = set()
        self.requires_pause_notification = False
        self.signing_key: SigningKey | None = None
        self._clock_offset = 0.0

    def reset_state(self) -> None:
        """Discard the folded state, everything derived from it, and all uncommitted changes."""
        super().reset_state()
        self._caches: dict[type, Any] = {}
        self._next_commit = Commit()
        self._granted_call_ids: list[str] = []
        self._in_flight_commit: _InFlightCommit | None = None
        self._consumed_message_ids: set[str] = set()
        self._stored_summary_version: object = None
        self._stored_turn_count = 0

    def get_cache[T](self, cache_type: type[T]) -> T:
        """Return this journal's instance of `cache_type`, which is discarded with its state."""
        cache: T | None = self._caches.get(cache_type)
        if cache is None:
            cache = self._caches[cache_type] = cache_type()
        return cache

    async def read_new_entries(self) -> None:
        """Fold the entries that the store has after `position`. This needs no claim."""
        if not self._try_fold_overlapping(await self.store.read(self.key, self.overlap_position)):
            await self.read_new_entries()

    async def acquire_claim(self, *, create: bool) -> None:
        """Become the conversation's writer, and load its new entries and its mailbox.

        `create` allows a conversation that does not exist yet. Call `release_claim` afterwards,
        even if this method raises.
        """
        claim_future = self.store.claim(self.key, create=create, after=self.overlap_position)
        try:
            claim = await claim_future
        finally:
            # A task that was cancelled meanwhile has still acquired the claim, and must release it.
            if claim_future.done() and not claim_future.exception():
                self.claim = claim_future.result()
        if MOVED_MARKER_ID in claim.mail:
            raise ConversationMoved(self.key.id)
        entries = claim.entries
        claim.entries = []
        if not self._try_fold_overlapping(entries):
            with suppress(ConversationNotFound):
                await self.read_new_entries()
        # Timestamps follow the monotonic clock, so a wall clock jump cannot exhaust a time limit.
        self._clock_offset = time.time() - time.monotonic()
        self.mailbox_messages.clear()
        self._consumed_message_ids.clear()
        self._receive_mail(claim.mail)
        loop = asyncio.get_running_loop()

        def on_mail(mailbox: Mailbox) -> None:
            if is_running_loop(loop):
                self._receive_mail(mailbox)
            else:
                with suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(self._receive_mail, mailbox)

        claim.on_mail = on_mail

    def _try_fold_overlapping(self, entries: list[Entry]) -> bool:
        """Fold `entries`, which were read after `overlap_position`.

        Returns False, with the state reset, if the conversation was deleted or replaced.
        """
        if (new_entries := self.strip_overlap(entries)) is None:
            return False
        self.fold_entries(new_entries)
        self._stored_summary_version = self._summary_version if self.position else None
        self._stored_turn_count = len(self.state.turns)
        if self.position and Key(self.state.owner, self.state.id) != self.key:
            recorded_id = self.state.id
            self.reset_state()
            raise StoreDamaged(
                f"Conversation {self.key.id!r} holds the records of {recorded_id!r}."
            )
        return True

    def fold_entries(self, entries: Iterable[Entry]) -> None:
        """Verify and fold `entries`. If one is invalid, reset and raise `StoreDamaged`."""
        try:
            super().fold_entries(entries)
        except (VerificationError, IllegalTransition, AssertionError, LookupError) as error:
            self.reset_state()
            raise StoreDamaged(f"Conversation {self.key.id!r} is damaged. {error}") from error

    def import_entries(self, entries: list[Entry]) -> None:
        """Start this journal with another's `entries`, byte for byte, so their seals stay valid."""
        self.fold_entries(entries)
        self._next_commit.entries += entries

    def append_record(self, record: Record) -> None:
        """Timestamp `record`, fold it into `state`, and add it to the next commit."""
        # Milliseconds keep the JSON short. `round(seconds, 3)` is several times slower than this.
        record.at = round((self._clock_offset + time.monotonic()) * 1000) / 1000
        entry = chain.build_entry(record, self.position + 1, self.head)
        self._apply_record(record, entry)
        self._next_commit.entries.append(entry)
        if type(record) is ToolStarted and record.grant:
            self._next_commit.grants.append(record.grant.grant_id)
            self._granted_call_ids.append(record.call_id)

    def add_budget_spend(self, budget: str, spend: Spend) -> None:
        """Charge `spend` to the budget named `budget`, as part of the next commit."""
        self._next_commit.spend.append((budget, spend))

    async def flush(self, *, release: bool = False) -> None:
        """Wait until every record appended so far is durable. Concurrent callers share a commit.

        With `release`, the same commit releases the claim.
        """
        required_commit = self._next_commit
        while self._in_flight_commit or self._next_commit is required_commit:
            if self._in_flight_commit is None:
                if not (required_commit.entries or required_commit.read_mail or release):
                    return
                self._start_commit(release)
            assert self._in_flight_commit
            in_flight = self._in_flight_commit
            # A failed commit stays in flight and fails every later flush, because `state` is
            # then ahead of the store.
            receipt = await in_flight.receipt
            if self._in_flight_commit is in_flight:
                self._in_flight_commit = None
                for index in receipt.refused_grants:
                    self.refused_grant_call_ids.add(in_flight.granted_call_ids[index])
                if in_flight.end_position:
                    self.store.news.publish_append(self.key, in_flight.end_position)
                self._receive_mail(receipt.mail)
        if release:
            self.claim = None

    def _start_commit(self, release: bool) -> None:
        """Submit the next commit, with a seal and a summary where due, and with `release`."""
        assert self.claim, "A commit requires the conversation's claim."
        is_running = self.state.status == "running"
        if self.signing_key and self._next_commit.entries and not is_running:
            self.append_record(self.signing_key.seal(self.position, self.head))
        commit = self._next_commit
        self._next_commit = Commit()
        commit.release = release
        end_position = self.position if commit.entries else 0
        if commit.entries and (
            not is_running or self._summary_version != self._stored_summary_version
        ):
            commit.summary = self.build_summary()
            self._stored_summary_version = self._summary_version
            if self.state.turns_by_key:
                commit.idempotency_keys = self._list_new_keys()
            self._stored_turn_count = len(self.state.turns)
        receipt = self.claim.commit(commit)
        self._in_flight_commit = _InFlightCommit(receipt, self._granted_call_ids, end_position)
        self._granted_call_ids = []

    def _list_new_keys(self) -> list[str]:
        """Return the idempotency keys of the turns that no commit has included yet."""
        keys = (turn.started.key for turn in self.state.turns[self._stored_turn_count :])
        return [key for key in keys if key is not None and key in self.state.turns_by_key]

    async def release_claim(self) -> None:
        """Release the claim without committing anything, if it is still held."""
        if claim := self.claim:
            self.claim = None
            await claim.release()

    @property
    def _summary_version(self) -> object:
        """While a turn is running, its summary is rewritten only when this value changes."""
        state = self.state
        turn = state.root.turn
        identity = turn and (turn.summary.started.id, turn.summary.agent_fingerprint)
        return state.status, identity, len(state.question_states), state.decision_count

    def build_summary(self) -> Summary:
        """Return the summary of the current `state`, including uncommitted records."""
        state = self.state
        turn = state.root.turn
        is_paused = state.status == "paused"
        blocking_questions = state.blocking_questions if is_paused else ()
        waiting = tuple(question.deep_copy() for question in blocking_questions)
        waiting_ids = {question.id for question in waiting}
        unsettled = tuple(
            question.deep_copy()
            for question in state.unsettled_outcomes
            if question.id not in waiting_ids
        )
        wake_times = [question.deadline for question in waiting if question.deadline is not None]
        if turn and is_paused:
            if turn.has_new_decision or (
                self.requires_pause_notification and not turn.is_pause_notified
            ):
                wake_times.append(0.0)  # The turn is due immediately.
        return Summary(
            id=state.id,
            owner=state.owner,
            status=state.status,
            agent=turn.started.agent if turn else "",
            title=state.title,
            created_at=state.created_at,
            updated_at=state.updated_at,
            records=self.position,
            waiting=waiting,
            wake_at=min(wake_times, default=None),
            unsettled=unsettled,
            tools=tuple(state.tool_names),
            idempotency_key=next(iter(state.turns_by_key), None),
        )

    def _receive_mail(self, mailbox: Mailbox) -> None:
        """Decode the new messages in `mailbox`, and call `on_mailbox_message` if any are unread."""
        for message_id, body in mailbox.items():
            if (
                message_id not in self.mailbox_messages
                and message_id not in self._consumed_message_ids
            ):
                self.mailbox_messages[message_id] = decode_mailbox_message(body)
        if self.mailbox_messages and self.on_mailbox_message:
            self.on_mailbox_message()

    async def post_message(self, message_id: str, message: MailboxMessage) -> None:
        """Post `message` under `message_id` through the store, then reload the mailbox.

        The writer posts like any other process, so the first decision wins even against its own.
        """
        await self.store.post(self.key, message_id, json_codec.encode_json(message))
        self._receive_mail(await self.store.mail(self.key))

    def consume_message(self, message_id: str) -> MailboxMessage:
        """Remove and return the received message `message_id`.

        It leaves the stored mailbox with the next commit, which also records its effect.
        """
        self._consumed_message_ids.add(message_id)
        self._next_commit.read_mail.append(message_id)
        return self.mailbox_messages.pop(message_id)
