"""Folds a conversation's journal for chat streams, in step with its live events."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnkeep._internal.lru_cache import LruCache
from turnkeep.errors import ConversationNotFound
from turnkeep.journal import chain
from turnkeep.journal.chain import Entry
from turnkeep.journal.reader import JournalReader
from turnkeep.journal.records import AnyRecord
from turnkeep.stores.base import Key, Store

_MAX_READERS = 1000
_MAX_READER_BYTES = 32_000_000


class ChatReader(JournalReader):
    """The fold of conversation `key`, which can stop at a position before the journal's end.

    Attributes:
        delivered_turn_ids: By principal name, the last turn that this process has sent to its end
            and that never paused.
    """

    def __init__(self, store: Store, key: Key) -> None:
        self._store = store
        self._key = key
        super().__init__()

    def reset_state(self) -> None:
        super().reset_state()
        self.delivered_turn_ids: dict[str, str] = {}
        self._unfolded_entries: deque[Entry] = deque()

    async def refresh_state(self) -> None:
        """Fold the journal to its end, starting again if the conversation was replaced."""
        self._unfolded_entries.clear()
        try:
            entries = self.strip_overlap(await self._store.read(self._key, self.overlap_position))
            self.fold_entries(await self._store.read(self._key) if entries is None else entries)
        except ConversationNotFound:
            self.reset_state()

    async def fold_until(self, end_position: int | None) -> list[AnyRecord]:
        """Fold and return the records up to `end_position`, or all of them if that is None."""
        entries = self._unfolded_entries
        read_position = self.position + len(entries)
        if end_position is None or end_position > read_position:
            head = entries[-1].hash if entries else self.head
            new_entries = await self._store.read(self._key, read_position)
            entries += chain.iterate_verified_entries(new_entries, read_position, head)
        records = []
        while entries and (end_position is None or self.position < end_position):
            records.append(self.fold_verified_entry(entries.popleft()))
        return records


class ChatReaderCache(LruCache[Key, ChatReader]):
    """At most one idle reader per conversation, so that a request folds only the new records."""

    def __init__(self) -> None:
        super().__init__(max_count=_MAX_READERS, max_bytes=_MAX_READER_BYTES)

    @asynccontextmanager
    async def open_reader(self, store: Store, key: Key) -> AsyncIterator[ChatReader]:
        """Yield an up-to-date reader for the exclusive use of the block."""
        reader = self.peek_value(key) or ChatReader(store, key)
        self.remove_value(key)
        await reader.refresh_state()
        try:
            yield reader
        except Exception:  # It may have left a record partly folded.
            reader.reset_state()
            raise
        finally:
            if reader.position:
                self.put_value(key, reader)
