"""Acquires claims and writes commits, in idempotent batches."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import psycopg

from turnkeep._internal import json_codec
from turnkeep.errors import ConversationBusy, ConversationNotFound, TurnkeepError
from turnkeep.stores.base import Claim, Commit, CommitReceipt, Key
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.postgres import queries, schema
from turnkeep.stores.postgres.lease import ProcessLease
from turnkeep.stores.postgres.schema import Connection
from turnkeep.stores.search_columns import build_search_columns
from turnkeep.stores.sql import EntryRange, encode_text

_RETRY_SECONDS = 0.25

_RELEASE_ORPHANED_CLAIMS = """
UPDATE turnkeep.conversations SET holder = NULL WHERE number IN (
    SELECT number FROM turnkeep.conversations WHERE holder = %s AND number <> ALL (%s::bigint[])
    FOR UPDATE SKIP LOCKED)
"""


class PostgresClaim(Claim):
    """A claim that commits through `submit_commit`, which keeps the store's lease renewed.

    Attributes:
        number: The conversation's primary key, or 0 until the claim is acquired.
        epoch: The fencing token that each commit must present, or 0 until the claim is acquired.
        commit_count: The number of commits that were started under this claim.
        is_held: Whether the claim was acquired and has not been released.
    """

    def __init__(
        self,
        key: Key,
        submit_commit: Callable[[CommitRequest], UncancellableFuture[CommitReceipt]],
    ) -> None:
        super().__init__(key, "", [], {})
        self.number = 0
        self.epoch = 0
        self.commit_count = 0
        self.is_held = False
        self._submit_commit = submit_commit

    def commit(self, commit: Commit) -> UncancellableFuture[CommitReceipt]:
        self.commit_count += 1
        return self._submit_commit(CommitRequest(self, self.commit_count, commit))

    def release(self) -> UncancellableFuture[None]:
        released: UncancellableFuture[None] = UncancellableFuture()

        def finish_release(commit_future: asyncio.Future[CommitReceipt] | None = None) -> None:
            if commit_future:
                # If the commit failed, `Writer.maintain_lease` releases the claim later.
                commit_future.exception()
            self.is_held = False
            released.set_result(None)

        if self.is_held:
            self.commit(Commit(release=True)).add_done_callback(finish_release)
        else:
            finish_release()
        return released


class ClaimRequest(NamedTuple):
    """A queued `claim` to acquire. `create` and `after` are those of `Store.claim`."""

    claim: PostgresClaim
    create: bool
    after: int


class CommitRequest(msgspec.Struct):
    """A queued commit. Its `serial` within the claim lets the database recognize a retry."""

    claim: PostgresClaim
    serial: int
    commit: Commit
    attempt_count: int = 0


class _ClaimRow(NamedTuple):
    """One result of the SQL function `turnkeep.claim`.

    If `epoch` is None the claim was refused: `holder` has it, or else there is no conversation.
    """

    number: int
    epoch: int | None
    record_count: int
    holder: str | None


class Writer:
    """Acquires this process's claims under `lease`, and writes their commits.

    `acquire_claims` and `maintain_lease` run on one thread, and `commit_batch` on another.
    """

    def __init__(self, lease: ProcessLease) -> None:
        self.lease = lease
        self._claims: dict[Key, weakref.ref[PostgresClaim]] = {}
        self._needs_maintenance = False

    def get_held_claim(self, key: Key) -> PostgresClaim | None:
        """Return this process's live claim on conversation `key`, or None."""
        claim = (reference := self._claims.get(key)) and reference()
        return claim if claim and claim.is_held else None

    def get_held_claims(self) -> dict[int, PostgresClaim]:
        """Return this process's live claims, by conversation number."""
        return {
            claim.number: claim
            for key in self._claims.copy()
            if (claim := self.get_held_claim(key))
        }

    def acquire_claims(
        self, db: Connection, requests: list[ClaimRequest]
    ) -> list[Claim | TurnkeepError]:
        """Acquire and load the claims in `requests`. Return the claim or an error for each."""
        self.lease.register_process(db)
        self._needs_maintenance = True
        # The database cannot tell this process's claims apart, so conflicts are decided here.
        first_index_by_key: dict[Key, int] = {}
        for index, request in enumerate(requests):
            if not self.get_held_claim(request.claim.key):
                first_index_by_key.setdefault(request.claim.key, index)
        rows = self._execute_claims(db, requests, list(first_index_by_key.values()))
        if holders := {index: row.holder for index, row in rows.items() if row.holder}:
            exited_tokens = self.lease.record_exited_local_processes(db)
            retry_indexes = [index for index, holder in holders.items() if holder in exited_tokens]
            rows |= self._execute_claims(db, requests, retry_indexes)
        entry_ranges = [
            EntryRange(requests[index].claim.key, number, requests[index].after, record_count)
            for index, (number, epoch, record_count, _) in rows.items()
            if epoch and record_count
        ]
        entries_by_number = queries.select_entries(db, entry_ranges)
        mailboxes = queries.select_mailboxes(db, list(entries_by_number))
        local_conflict = _ClaimRow(0, None, 0, self.lease.token)
        outcomes: list[Claim | TurnkeepError] = []
        for index, (claim, _, _) in enumerate(requests):
            row = rows.get(index, local_conflict)
            entries = entries_by_number.get(row.number, [])
            if not row.epoch:
                error_type = ConversationBusy if row.holder else ConversationNotFound
                outcomes.append(error_type(claim.key.id))
            elif isinstance(entries, TurnkeepError):
                outcomes.append(entries)
            else:
                claim.number = row.number
                claim.epoch = row.epoch
                claim.process = self.lease.token
                claim.entries = entries
                claim.mail = mailboxes.get(row.number, {})
                claim.is_held = True
                self._claims[claim.key] = weakref.ref(claim)
                outcomes.append(claim)
        return outcomes

    def _execute_claims(
        self, db: Connection, requests: list[ClaimRequest], indexes: list[int]
    ) -> dict[int, _ClaimRow]:
        """Call `turnkeep.claim` for the `requests` at `indexes`, and return its rows by index."""
        if not indexes:
            return {}
        batch = []
        for index in indexes:
            request = requests[index]
            owner, conversation_id = map(schema.escape_name, request.claim.key)
            batch.append(
                {"item": index, "owner": owner, "id": conversation_id, "make": request.create}
            )
        values = (self.lease.token, self.lease.duration, json_codec.encode_json_text(batch))
        cursor = db.execute("SELECT * FROM turnkeep.claim(%s, %s, %s::jsonb)", values, binary=True)
        return {index: _ClaimRow(*fields) for index, *fields in cursor.fetchall()}

    def maintain_lease(self, get_connection: Callable[[], Connection]) -> float | None:
        """When due, renew the lease and release claims that were dropped or failed to release.

        Returns the seconds until the next call is needed, or None if this process has no claims.
        """
        if not self._needs_maintenance:
            return None
        if self.lease.seconds_to_renewal:
            return self.lease.seconds_to_renewal
        held_claims = self.get_held_claims()
        self._claims = {claim.key: weakref.ref(claim) for claim in held_claims.values()}
        with suppress(psycopg.Error, TurnkeepError):
            db = get_connection()
            db.execute(_RELEASE_ORPHANED_CLAIMS, (self.lease.token, list(held_claims)))
            self.lease.extend_expiry(db)
            self.lease.record_exited_local_processes(db)
            self.deliver_mail(db)  # A notification may have been missed.
            self._needs_maintenance = bool(held_claims)
        return self.lease.seconds_to_renewal or _RETRY_SECONDS

    def deliver_mail(self, db: Connection) -> None:
        """Call `on_mail` on each live claim whose conversation has unread messages."""
        held_claims = self.get_held_claims()
        for number, mailbox in queries.select_mailboxes(db, list(held_claims)).items():
            held_claims[number].on_mail(mailbox)

    def commit_batch(
        self, db: Connection, requests: list[CommitRequest]
    ) -> list[CommitReceipt | TurnkeepError]:
        """Write the commits in `requests`, and return a receipt or a `ClaimLost` for each."""
        blob = bytearray()
        batch = [
            _encode_commit(request, blob) | {"item": index}
            for index, request in enumerate(requests)
        ]
        for request in requests:
            request.attempt_count += 1
        values = (self.lease.token, json_codec.encode_json_text(batch), blob)
        select = "SELECT * FROM turnkeep.commit(%s, %s::jsonb, %b)"
        rows = db.execute(select, values, binary=True).fetchall()
        mailboxes = queries.select_mailboxes(
            db, [requests[index].claim.number for index, _, has_mail in rows if has_mail]
        )
        outcomes: list[CommitReceipt | TurnkeepError] = []
        for request, (_, refused_grants, _) in zip(requests, rows, strict=True):
            claim = request.claim
            if refused_grants is None and not _was_final_commit_applied(db, request):
                outcomes.append(claim.build_lost_error())
            else:
                mailbox = mailboxes.get(claim.number, {})
                outcomes.append(CommitReceipt(mailbox, refused_grants or []))
                claim.is_held &= not request.commit.release
        return outcomes


def _encode_commit(request: CommitRequest, blob: bytearray) -> dict[str, Any]:
    """Return `request` as a batch item for `turnkeep.commit`, appending its bytes to `blob`."""

    def append_to_blob(data: bytes, *extra_fields: object) -> tuple[object, ...]:
        blob.extend(data)
        return len(blob) - len(data), len(data), *extra_fields

    claim = request.claim
    commit = request.commit
    item: dict[str, Any] = {"number": claim.number, "epoch": claim.epoch, "serial": request.serial}
    if commit.entries:
        item["entries"] = [
            append_to_blob(entry.hash + entry.body, entry.position) for entry in commit.entries
        ]
        item["last"] = commit.entries[-1].position
    if summary := commit.summary:
        item["summary"] = append_to_blob(json_codec.encode_json(summary))
        item["status"] = schema.escape_name(summary.status)
        item["wake_at"] = summary.wake_at
        item["unsettled"] = bool(summary.unsettled)
        item["search"] = [
            append_to_blob(value) if isinstance(value, bytes) else value
            for value in build_search_columns(summary)
        ]
        if commit.idempotency_keys:
            item["keys"] = [schema.escape_name(key) for key in commit.idempotency_keys]
    if commit.read_mail:
        item["read_mail"] = [schema.escape_name(message_id) for message_id in commit.read_mail]
    if commit.grants:
        item["grants"] = [schema.escape_name(grant_id) for grant_id in commit.grants]
    if commit.spend:
        item["spend"] = [
            append_to_blob(encode_text(name), schema.escape_name(name), *spend)
            for name, spend in commit.spend
        ]
    item["release"] = commit.release
    return item


def _was_final_commit_applied(db: Connection, request: CommitRequest) -> bool:
    """Return whether an earlier attempt applied `request`, whose retry was just fenced out.

    This happens when a commit released the claim, its response was lost, and another writer
    claimed the conversation before the retry.
    """
    commit = request.commit
    if request.attempt_count == 1 or not commit.release or not commit.entries:
        return request.attempt_count > 1 and commit == Commit(release=True)
    last_entry = commit.entries[-1]
    select = "SELECT FROM turnkeep.records WHERE conversation = %s AND position = %s AND hash = %s"
    values = request.claim.number, last_entry.position, last_entry.hash
    return bool(db.execute(select, values).rowcount)
