"""Reads the journal and mailbox of a conversation, to determine what its deletion would lose."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import batched

from msgspec import Struct

from turnkeep.errors import (
    ConversationNotFound,
    IllegalTransition,
    StoreDamaged,
    StoreTooNew,
    VerificationError,
)
from turnkeep.journal import chain
from turnkeep.journal.chain import Entry
from turnkeep.journal.mailbox_messages import Cancel, decode_mailbox_message
from turnkeep.journal.reader import JournalReader
from turnkeep.journal.records import Forked, TurnStarted
from turnkeep.journal.state import State
from turnkeep.stores.base import Mailbox, Store, Summary
from turnkeep.stores.reports import KeepReason

# These bound the time for which one batch occupies the event loop and the store's write lock.
_READ_CONCURRENCY = 25
_MAX_BATCH_CONVERSATIONS = 250
_MAX_BATCH_BYTES = 2_000_000


class Inspection(Struct):
    """The facts about one version of a conversation that retention needs.

    Attributes:
        summary: The summary under which the conversation was listed.
        keep_reason: Why the conversation is not finished, or None if it is.
        record_count: The number of records that were read, or None if the journal is unreadable.
        mail_ids: The ids of the unread messages.
        size: The total size of the records, in bytes.
        updated_at: The Unix time of the last record.
        turn_ids: The ids of the turns that it ran itself, which excludes those that a fork copied.
        fingerprints_by_key: For each idempotency key, the agent fingerprint of its turn.
    """

    summary: Summary
    keep_reason: KeepReason | None = None
    record_count: int | None = None
    mail_ids: frozenset[str] = frozenset()
    size: int = 0
    updated_at: float = 0.0
    turn_ids: list[str] = []
    fingerprints_by_key: dict[str, str] = {}


async def inspect_in_batches(
    store: Store, summaries: Sequence[Summary]
) -> AsyncIterator[tuple[list[Inspection], int]]:
    """Yield batches of inspections, each with the number of `summaries` that are read so far.

    A conversation that no longer exists is omitted.
    """
    batch: list[Inspection] = []
    read_count = 0
    for chunk in batched(summaries, _READ_CONCURRENCY, strict=False):
        inspections = await asyncio.gather(*(_inspect(store, summary) for summary in chunk))
        batch += filter(None, inspections)
        read_count += len(chunk)
        if (
            read_count == len(summaries)
            or len(batch) >= _MAX_BATCH_CONVERSATIONS
            or sum(inspection.size for inspection in batch) >= _MAX_BATCH_BYTES
        ):
            yield batch, read_count
            batch = []


async def _inspect(store: Store, summary: Summary) -> Inspection | None:
    """Return the inspection of the conversation `summary`, or None if it no longer exists."""
    inspection = Inspection(summary, updated_at=summary.updated_at)
    try:
        entries, mailbox = await asyncio.gather(store.read(summary.key), store.mail(summary.key))
        state = _fold_entries(entries, inspection)
    except ConversationNotFound:
        return None
    except (
        StoreDamaged,
        StoreTooNew,
        VerificationError,
        IllegalTransition,
        AssertionError,
        LookupError,
    ):
        inspection.keep_reason = "unreadable"
        return inspection
    inspection.record_count = len(entries)
    inspection.mail_ids = frozenset(mailbox)
    inspection.updated_at = state.updated_at
    inspection.fingerprints_by_key = {
        key: turn.agent_fingerprint for key, turn in state.turns_by_key.items()
    }
    if summary.status != "moved":  # The other store has the open work of a moved conversation.
        inspection.keep_reason = _find_keep_reason(summary, state, mailbox)
    return inspection


def _fold_entries(entries: list[Entry], inspection: Inspection) -> State:
    """Verify and fold `entries`, and set the `turn_ids` and `size` of `inspection`."""
    reader = JournalReader()
    for entry in chain.iterate_verified_entries(entries):
        record = reader.fold_verified_entry(entry)
        if type(record) is TurnStarted:
            inspection.turn_ids.append(record.id)
        elif type(record) is Forked:
            inspection.turn_ids.clear()
    inspection.size = reader.size
    return reader.state


def _find_keep_reason(summary: Summary, state: State, mailbox: Mailbox) -> KeepReason | None:
    """Return the strongest reason to keep the conversation, or None if it is finished."""
    turn = state.root.turn
    if state.unsettled_outcomes:
        return "unsettled_write"
    if state.blocking_questions:
        return "open_question"
    if state.status in ("running", "paused") or summary.status == "arriving":
        return "open_turn"
    if _has_write_without_result(state):
        return "unsettled_write"
    if not all(map(_is_cancellation, mailbox.values())):
        return "unread_mail"
    return "resumable" if turn and not turn.is_final else None


def _has_write_without_result(state: State) -> bool:
    """Return whether a write was started in a turn that failed before it recorded the outcome."""
    return any(
        call_state.starts[-1].effect == "write"
        for branch in state.root.iterate_subtree()
        if branch.turn
        for call_id, call_state in branch.turn.calls.items()
        if call_state.starts and not call_state.result and call_id not in branch.children
    )


def _is_cancellation(message_body: bytes) -> bool:
    """Return whether `message_body` is a cancellation, which a deletion makes redundant."""
    with suppress(ValueError):  # A move's marker, or a message from a newer version.
        return isinstance(decode_mailbox_message(message_body), Cancel)
    return False
