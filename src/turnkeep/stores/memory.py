"""An in-memory store, whose contents last as long as the process."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
lazy import heapq

from msgspec import Struct
from msgspec.structs import replace

from turnkeep._internal.forks import register_child_reset
from turnkeep.errors import ClaimLost, ConversationBusy, ConversationNotFound, UsageError
from turnkeep.journal.chain import Entry
from turnkeep.stores.base import (
    Claim,
    Commit,
    CommitReceipt,
    Key,
    Mailbox,
    Spend,
    Summary,
    add_listing_fields,
    build_duplicate_grant_error,
)
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.reports import BackupReport
from turnkeep.stores.retention.store import Deletion, RetentionStore
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.stores.search.query import ConversationQuery, build_predicate, compute_rank
lazy from turnkeep.stores.wake_index import WakeIndex


class _StoredConversation(Struct):
    """One conversation's data. `number` gives the order of creation, and is its listing cursor."""

    number: int
    entries: list[Entry] = []
    summary: Summary | None = None
    mailbox: Mailbox = {}
    posted_message_ids: set[str] = set()
    idempotency_keys: set[str] = set()
    holder: Claim | None = None

    def get_listed_summary(self) -> Summary:
        """Return the stored summary with its listing fields set."""
        assert self.summary
        is_held = self.holder is not None
        return add_listing_fields(self.summary, self.number, self.mailbox, is_held=is_held)

    def get_wake_time(self) -> float | None:
        """Return the Unix time from which a runner is needed, or None if none will be."""
        if self.summary is None or self.summary.status not in ("running", "paused"):
            return None
        is_due = self.summary.status == "running" or self.mailbox
        return -math.inf if is_due else self.summary.wake_at


class MemoryStore(RetentionStore):
    """A `Store` in this process's memory, which is the default. Nothing survives a restart."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        register_child_reset(self, MemoryStore._replace_lock)
        self._conversations: dict[Key, _StoredConversation] = {}
        self._wake_index = WakeIndex()
        self._numbers = itertools.count(1)
        self._grants: dict[str, Grant] = {}
        self._budgets: dict[str, Spend] = {}
        self._documents: dict[str, dict[str, bytes]] = {}

    def _replace_lock(self) -> None:
        """In a forked child, replace the lock, which a thread of the parent may have held."""
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return "MemoryStore()"

    def forget(self, key: Key) -> None:
        """Drop a conversation that is no longer referenced. It is safe to call in a finalizer.

        Args:
            key: The conversation to drop. Unlike `delete`, this ignores an unknown key or a claim.
        """
        self._conversations.pop(key, None)
        self._wake_index.remove_key(key)

    def _run_locked[T](self, operation: Callable[[], T]) -> UncancellableFuture[T]:
        """Run `operation` under the lock, and return its outcome as a completed future."""
        future: UncancellableFuture[T] = UncancellableFuture()
        try:
            with self._lock:
                future.set_result(operation())
        except (ClaimLost, ConversationBusy, ConversationNotFound) as error:
            future.set_exception(error)
        return future

    def _get_existing(self, key: Key) -> _StoredConversation:
        """Return conversation `key`, or raise `ConversationNotFound` if it has no entries."""
        conversation = self._conversations.get(key)
        if conversation is None or not conversation.entries:
            raise ConversationNotFound(key.id)
        return conversation

    def claim(self, key: Key, *, create: bool, after: int = 0) -> UncancellableFuture[Claim]:
        def acquire_claim() -> Claim:
            if create and key not in self._conversations:
                self._conversations[key] = _StoredConversation(next(self._numbers))
            conversation = self._conversations[key] if create else self._get_existing(key)
            if conversation.holder:
                raise ConversationBusy(key.id)
            conversation.holder = _MemoryClaim(
                key, conversation, after, self._submit_commit, self._submit_release
            )
            return conversation.holder

        return self._run_locked(acquire_claim)

    async def read(self, key: Key, after: int = 0) -> list[Entry]:
        return self._get_existing(key).entries[after:]

    async def post(self, key: Key, letter_id: str, letter: bytes) -> bool:
        with self._lock:
            conversation = self._get_existing(key)
            if letter_id in conversation.posted_message_ids:
                return False
            conversation.posted_message_ids.add(letter_id)
            conversation.mailbox[letter_id] = letter
            self._wake_index.set_wake_time(key, conversation.get_wake_time())
            if conversation.holder:
                conversation.holder.on_mail(dict(conversation.mailbox))
            return True

    async def mail(self, key: Key) -> Mailbox:
        conversation = self._conversations.get(key)
        return dict(conversation.mailbox) if conversation else {}

    async def summary(self, key: Key) -> Summary | None:
        conversation = self._conversations.get(key)
        return conversation.get_listed_summary() if conversation and conversation.summary else None

    async def summaries(
        self,
        *,
        owner: str | None = None,
        status: str | None = None,
        asking: bool = False,
        limit: int = 100,
        before: int | None = None,
    ) -> list[Summary]:
        matches = (
            conversation.get_listed_summary()
            for conversation in reversed(self._conversations.copy().values())
            if (summary := conversation.summary)
            and owner in (None, summary.owner)
            and status in (None, summary.status)
            and (not asking or summary.status == "paused" or summary.unsettled)
            and (before is None or conversation.number < before)
        )
        return list(itertools.islice(matches, limit))

    async def search_summaries(self, query: ConversationQuery) -> list[Summary]:
        is_match = build_predicate(query)
        ranked_matches = (
            (compute_rank(query, summary.updated_at, conversation.number), conversation)
            for conversation in reversed(self._conversations.copy().values())
            if query.key is None or query.key in conversation.idempotency_keys
            if (summary := conversation.summary) and is_match(summary, conversation.number)
        )
        if query.sort == "newest":
            page = list(itertools.islice(ranked_matches, query.limit))
        else:
            page = heapq.nsmallest(query.limit, ranked_matches)
        return [conversation.get_listed_summary() for _, conversation in page]

    async def needing_a_runner(self, now: float) -> list[Summary]:
        with self._lock:
            keys = self._wake_index.list_due_keys(now)
            conversations = filter(None, map(self._conversations.get, keys))
            summaries = [conversation.get_listed_summary() for conversation in conversations]
        return sorted(summaries, key=lambda summary: summary.cursor)

    async def delete(self, key: Key) -> None:
        with self._lock:
            if self._get_existing(key).holder:
                raise ConversationBusy(key.id)
            self.forget(key)

    async def has_exited(self, process: str) -> bool:
        return False

    async def add_grant(self, grant: Grant) -> None:
        with self._lock:
            if grant.id in self._grants:
                raise build_duplicate_grant_error(grant)
            self._grants[grant.id] = grant

    async def grants(self, *, owner: str | None = None, tool: str | None = None) -> list[Grant]:
        return [
            grant
            for grant in self._grants.copy().values()
            if owner in (None, grant.owner) and tool in (None, grant.tool)
        ]

    async def revoke_grant(self, grant_id: str, *, owner: str | None = None) -> bool:
        with self._lock:
            grant = self._grants.get(grant_id)
            if grant is None or owner not in (None, grant.owner):
                return False
            self._grants[grant_id] = replace(grant, revoked=True)
            return True

    async def spent(self, budget: str) -> Spend:
        return self._budgets.get(budget, Spend())

    async def budgets(self) -> dict[str, Spend]:
        return dict(self._budgets)

    async def document_kinds(self) -> set[str]:
        return set(self._documents)

    async def put_document(self, kind: str, name: str, body: bytes, *, replace: bool) -> bool:
        with self._lock:
            documents = self._documents.setdefault(kind, {})
            if name in documents and not replace:
                return False
            documents[name] = body
            return True

    async def documents(self, kind: str) -> dict[str, bytes]:
        return dict(self._documents.get(kind, {}))

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        raise UsageError(
            "A MemoryStore has no file to back up. Use a SQLite store, or move its conversations "
            "to one with turnkeep.stores.copying.copy_store()."
        )

    async def _delete_conversations(self, deletions: list[Deletion]) -> set[Key]:
        deleted_keys = set()
        with self._lock:
            for deletion in deletions:
                stored = self._conversations.get(deletion.key)
                if not stored or stored.holder or stored.number != deletion.number:
                    continue
                if deletion.matches_version(len(stored.entries), set(stored.mailbox)):
                    self.forget(deletion.key)
                    deleted_keys.add(deletion.key)
                    for kind, name, body in deletion.tombstones:
                        self._documents.setdefault(kind, {})[name] = body
        return deleted_keys

    async def _delete_documents(self, addresses: Sequence[tuple[str, str]]) -> None:
        with self._lock:
            for kind, name in addresses:
                documents = self._documents.get(kind, {})
                documents.pop(name, None)
                if not documents:
                    self._documents.pop(kind, None)

    async def _delete_owner_rows(self, owner: str) -> str | None:
        with self._lock:
            for grant in [grant for grant in self._grants.values() if grant.owner == owner]:
                del self._grants[grant.id]
            return next((key.id for key in self._conversations.copy() if key.owner == owner), None)

    async def _reclaim_space(self, *, is_erasure: bool) -> None:
        """Do nothing: the garbage collector frees deleted conversations."""

    def get_location_id(self) -> Hashable:
        return id(self)

    async def aclose(self) -> None:
        """Do nothing: there are no resources to release, and the conversations are kept."""

    def _submit_commit(
        self, claim: _MemoryClaim, commit: Commit
    ) -> UncancellableFuture[CommitReceipt]:
        """Apply `commit` for `claim` under the lock, and return a completed future."""
        return self._run_locked(lambda: self._apply_commit(claim, commit))

    def _submit_release(self, claim: _MemoryClaim) -> UncancellableFuture[None]:
        """Release `claim` under the lock, and return a completed future."""
        return self._run_locked(lambda: self._release_claim(claim))

    def _apply_commit(self, claim: _MemoryClaim, commit: Commit) -> CommitReceipt:
        """Write `commit`, or raise `ClaimLost` if `claim` is no longer the holder."""
        conversation = claim.conversation
        if conversation.holder is not claim:
            raise claim.build_lost_error()
        conversation.entries += commit.entries
        conversation.summary = commit.summary or conversation.summary
        for message_id in commit.read_mail:
            conversation.mailbox.pop(message_id, None)
        if commit.summary or commit.read_mail:
            conversation.idempotency_keys.update(commit.idempotency_keys)
            self._wake_index.set_wake_time(claim.key, conversation.get_wake_time())
        for name, spend in commit.spend:
            total = self._budgets.get(name, Spend())
            self._budgets[name] = Spend(total.tokens + spend.tokens, total.cost + spend.cost)
        refused_indexes = [
            index for index, grant_id in enumerate(commit.grants) if not self._use_grant(grant_id)
        ]
        if commit.release:
            self._release_claim(claim)
        return CommitReceipt(dict(conversation.mailbox), refused_indexes)

    def _release_claim(self, claim: _MemoryClaim) -> None:
        """Release `claim` if it is the holder, and drop its conversation if that is empty."""
        if claim.conversation.holder is claim:
            claim.conversation.holder = None
            if not claim.conversation.entries:
                self.forget(claim.key)

    def _use_grant(self, grant_id: str) -> bool:
        """Count one use of grant `grant_id`. Return False if it is unknown or not live."""
        grant = self._grants.get(grant_id)
        if grant is None or not grant.is_live(time.time()):
            return False
        self._grants[grant_id] = replace(grant, uses=grant.uses + 1)
        return True


class _MemoryClaim(Claim):
    """A claim on `conversation`, which writes through the two callbacks of its `MemoryStore`."""

    def __init__(
        self,
        key: Key,
        conversation: _StoredConversation,
        after: int,
        submit_commit: Callable[[_MemoryClaim, Commit], UncancellableFuture[CommitReceipt]],
        submit_release: Callable[[_MemoryClaim], UncancellableFuture[None]],
    ) -> None:
        super().__init__(key, "memory", conversation.entries[after:], dict(conversation.mailbox))
        self.conversation = conversation
        self._submit_commit = submit_commit
        self._submit_release = submit_release

    def commit(self, commit: Commit) -> UncancellableFuture[CommitReceipt]:
        return self._submit_commit(self, commit)

    def release(self) -> UncancellableFuture[None]:
        return self._submit_release(self)
