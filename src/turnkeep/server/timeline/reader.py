"""The timeline of one conversation, kept up to date with its journal, and a cache of those."""

import asyncio
import logging
from itertools import batched

from turnkeep._internal.lru_cache import LruCache
from turnkeep.errors import ConversationNotFound, StoreTooNew, VerificationError
from turnkeep.journal import chain
from turnkeep.journal.chain import Entry
from turnkeep.journal.reader import JournalReader
from turnkeep.journal.records import AnyRecord
from turnkeep.server.timeline.builder import (
    FullTimelineBuilder,
    TimelineBuilder,
    TranscriptTimelineBuilder,
)
from turnkeep.stores.base import Key, Store
from turnkeep.stores.sql import JournalTruncated

log = logging.getLogger("turnkeep")

RECORDS_PER_SLICE = 500
"""How many records are folded before other tasks get the event loop."""

_MAX_CACHED_TIMELINES = 200
_MAX_CACHED_BYTES = 64_000_000


class TimelineReader(JournalReader):
    """Folds a journal into a timeline, as far as its records are intact.

    Attributes:
        records: The folded records, in order.
        builder: The builder of the tree.
        damage: Why the records past `position` cannot be read, or `""`.
    """

    def __init__(self, include_internals: bool) -> None:
        self.include_internals = include_internals
        self._lock = asyncio.Lock()
        super().__init__()

    def reset_state(self) -> None:
        super().reset_state()
        builder_type = FullTimelineBuilder if self.include_internals else TranscriptTimelineBuilder
        self.builder: TimelineBuilder = builder_type(self.state)
        self.records: list[AnyRecord] = []
        self.damage = ""

    async def read_new_entries(self, store: Store, key: Key) -> None:
        """Fold the entries that `store` has gained. A damaged journal is read from its start.

        Another task may change the reader as soon as the caller awaits something else.
        """
        async with self._lock:
            try:
                await self._read_and_fold(store, key)
            except ConversationNotFound:
                self.reset_state()  # The text of an erased conversation must not stay in memory.
                raise

    async def _read_and_fold(self, store: Store, key: Key) -> None:
        if self.damage:
            self.reset_state()
        entries = None
        while entries is None:
            try:
                stored_entries, damage = await store.read(key, self.overlap_position), ""
            except JournalTruncated as error:
                stored_entries, damage = error.entries, str(error)
            entries = self.strip_overlap(stored_entries)
        for entry_slice in batched(entries, RECORDS_PER_SLICE, strict=False):
            if not self._fold_slice(entry_slice):
                return
            if len(entry_slice) == RECORDS_PER_SLICE:
                await asyncio.sleep(0)
        self.damage = damage

    def _fold_slice(self, entries: tuple[Entry, ...]) -> bool:
        """Fold `entries` into the state and the tree. Return False at the first damaged one."""
        try:
            for entry in chain.iterate_verified_entries(entries, self.position, self.head):
                record = self.fold_verified_entry(entry)
                self.builder.add_record(record, entry.position)
                self.records.append(record)
        except (VerificationError, StoreTooNew) as error:
            self.damage = str(error)
        except Exception:  # A forger can recompute the hashes of records that no run would write.
            position = len(self.records) + 1
            log.warning("Cannot fold record %d of %r.", position, self.state.id, exc_info=True)
            self.damage = f"Record {position} does not fit the preceding records."
        return not self.damage


class TimelineCache:
    """The recently used timelines. Those with and without internals never share an object."""

    def __init__(self) -> None:
        self._readers = LruCache[tuple[Key, bool], TimelineReader](
            max_count=_MAX_CACHED_TIMELINES, max_bytes=_MAX_CACHED_BYTES
        )

    def get_reader(self, key: Key, include_internals: bool) -> TimelineReader:
        """Return the reader of conversation `key`, which may be behind its journal."""
        cache_key = (key, include_internals)
        reader = self._readers.peek_value(cache_key) or TimelineReader(include_internals)
        self._readers.put_value(cache_key, reader)
        return reader
