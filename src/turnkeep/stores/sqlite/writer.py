"""Acquires claims, and writes the commits of many conversations in a few statements.

The statement count matters: each statement releases the GIL and must reacquire it from a busy
event loop, which costs both threads more than the statement itself.
"""

import asyncio
import os
import time
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from msgspec import Struct

from turnkeep._internal import json_codec
from turnkeep.errors import ConversationBusy
from turnkeep.stores import process_lock
from turnkeep.stores.base import Claim, Commit, CommitReceipt, Key
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.search_columns import SearchColumns, build_search_columns
from turnkeep.stores.sql import EntryRange
from turnkeep.stores.sqlite import queries
from turnkeep.stores.sqlite.schema import RECORD_ID_STRIDE
from turnkeep.stores.sqlite.worker import SqliteWorker

_ROWS_PER_INSERT = 64

# Returns a row only for a conversation that this process no longer holds, or that has mail.
_CHECK_HOLDERS = f"""
SELECT value, holder IS ? FROM json_each(?) LEFT JOIN conversations ON number = value
WHERE holder IS NOT ? OR {queries.HAS_MAIL}
"""
_INSERT_RECORDS = "INSERT OR FAIL INTO records VALUES {}"  # OR FAIL needs no statement journal.
_SUMMARY_COLUMNS = ("status", "wake_at", "records", "unsettled", "summary", *SearchColumns._fields)
# The rows always exist. An upsert is the multi-row update that every SQLite version supports.
# An unindexed row stays so, because the keys of its earlier turns are missing from `turn_keys`.
_UPDATE_SUMMARIES = f"""
INSERT INTO conversations (number, owner, id, {", ".join(_SUMMARY_COLUMNS)}) VALUES {{}}
ON CONFLICT (number) DO UPDATE SET
indexed_records = CASE indexed_records WHEN records THEN excluded.records ELSE -1 END,
{", ".join(f"{name} = excluded.{name}" for name in _SUMMARY_COLUMNS)}
"""
_INSERT_KEYS = "INSERT OR IGNORE INTO turn_keys VALUES {}"
_ADD_SPEND = """
INSERT INTO budgets VALUES {} ON CONFLICT (name) DO UPDATE
SET tokens = tokens + excluded.tokens, cost = cost + excluded.cost
"""
_USE_GRANT = """
UPDATE grants SET uses = uses + 1 WHERE id = ? AND NOT revoked
AND ? < json_extract(CAST(body AS TEXT), '$.expires_at')
AND uses < coalesce(json_extract(CAST(body AS TEXT), '$.max_uses'), uses + 1)
"""
# The row stays, so that its id cannot be posted again.
_MARK_MESSAGE_READ = "UPDATE mail SET letter = NULL WHERE conversation = ? AND id = ?"


class Session:
    """One process's worker thread and claims for the store at `path`.

    The thread stops on `close`, or when neither the store nor a claim references the session.
    """

    def __init__(self, path: Path) -> None:
        self.writer = Writer(path)
        self.worker = SqliteWorker(path, self.writer)
        self.close = weakref.finalize(self, self.worker.close)


class SqliteClaim(Claim):
    """A claim that keeps `session` open. `Writer.acquire_claim` sets its `number` and contents."""

    def __init__(self, key: Key, session: Session) -> None:
        super().__init__(key, "", [], {})
        self.number = 0
        self._session = session

    def commit(self, commit: Commit) -> UncancellableFuture[CommitReceipt]:
        if self._session.worker.pid != os.getpid():  # The claim stays with the parent of a fork.
            raise self.build_lost_error()
        return self._session.worker.submit_commit(CommitRequest(self, commit))

    def release(self) -> UncancellableFuture[None]:
        session = self._session
        released: UncancellableFuture[None] = UncancellableFuture()

        def finish_release(write_future: asyncio.Future[None]) -> None:
            # If the write failed, the row still names this process, which treats it as unclaimed.
            write_future.exception()
            session.writer.unregister_claim(self)
            released.set_result(None)

        if session.close.alive and session.worker.pid == os.getpid():
            write_future = session.worker.submit_write(
                lambda db: session.writer.release_claims(db, [self])
            )
            write_future.add_done_callback(finish_release)
        else:
            released.set_result(None)
        return released


class CommitRequest(Struct, gc=False):
    """A queued commit, with the claim under which it is made."""

    claim: SqliteClaim
    commit: Commit


class Writer:
    """Acquires and releases the claims on the store at `path`, and writes their commits.

    Attributes:
        claims: This process's live claim on each conversation, by number. The `holder` column
            names only a process, so this tells its current claim from an earlier one.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock_directory = path.with_name(f"{path.name}-claims")
        self.claims: dict[int, weakref.ref[SqliteClaim]] = {}
        self._claims_to_restore: dict[int, weakref.ref[SqliteClaim] | None] = {}
        self._process_lock: process_lock.ProcessLock | None = None

    def get_held_claim(self, number: int) -> SqliteClaim | None:
        """Return this process's live claim on conversation `number`, or None."""
        reference = self.claims.get(number)
        return reference() if reference else None

    def unregister_claim(self, claim: SqliteClaim) -> None:
        """Remove `claim` from `claims`, unless a later claim has replaced it."""
        if self.get_held_claim(claim.number) is claim:
            self.claims.pop(claim.number, None)

    def _save_claim_for_rollback(self, number: int) -> None:
        """Remember the value that `claims[number]` had before the current transaction."""
        self._claims_to_restore.setdefault(number, self.claims.get(number))

    def end_transaction(self, *, committed: bool) -> None:
        """Keep the transaction's changes to `claims` if it `committed`, or else undo them."""
        if not committed:
            for number, reference in self._claims_to_restore.items():
                if reference:
                    self.claims[number] = reference
                else:
                    self.claims.pop(number, None)
        self._claims_to_restore.clear()

    def build_holder_check(self) -> Callable[[int, str | None], bool]:
        """Return a function that says whether a holder's claim on a conversation is live.

        It takes the conversation's number and its holder, and probes each process only once.
        """
        is_running = cache(
            partial(process_lock.is_running, self._lock_directory, database_path=self._path)
        )

        def is_held(number: int, holder: str | None) -> bool:
            if self._process_lock and holder == self._process_lock.token:
                return self.get_held_claim(number) is not None
            return holder is not None and is_running(holder)

        return is_held

    def has_exited(self, token: str) -> bool:
        """Return whether the process `token` is proven to have exited."""
        return process_lock.has_exited(self._lock_directory, token, self._path)

    def acquire_claim(self, db: Connection, claim: SqliteClaim, create: bool, after: int) -> Claim:
        """Make `claim` its conversation's holder, load it, and return it.

        `create`, `after` and the errors are those of `Store.claim`.
        """
        key = claim.key
        number, holder, record_count = queries.find_conversation(db, key, must_exist=not create)
        if holder and self.build_holder_check()(number, holder):
            raise ConversationBusy(key.id)
        if record_count:
            claim.entries = queries.select_entries(db, EntryRange(key, number, after, record_count))
            claim.mail = queries.select_mailbox(db, number)
        self._process_lock = self._process_lock or process_lock.ProcessLock(
            self._lock_directory, partial(bool, self.claims), self._path
        )
        token = self._process_lock.token
        if number:
            db.execute("UPDATE conversations SET holder = ? WHERE number = ?", (token, number))
        else:
            insert = "INSERT INTO conversations (owner, id, holder) VALUES (?, ?, ?)"
            number = db.execute(insert, (*key, token)).lastrowid or 0
        claim.number = number
        claim.process = token
        self._save_claim_for_rollback(number)
        self.claims[number] = weakref.ref(claim)
        return claim

    def commit_batch(
        self, db: Connection, requests: list[CommitRequest]
    ) -> list[CommitReceipt | Exception]:
        """Write the commits in `requests`, and return a receipt or a `ClaimLost` for each."""
        token = requests[0].claim.process
        numbers = [request.claim.number for request in requests]
        # True: held, and has mail. False: no longer held. Absent: held, with an empty mailbox.
        holder_checks = dict(db.execute(_CHECK_HOLDERS, (token, str(numbers), token)))
        record_values: list[Any] = []
        summary_values: list[Any] = []
        key_values: list[Any] = []
        spend_values: list[Any] = []
        released_claims: list[SqliteClaim] = []
        outcomes: list[CommitReceipt | Exception] = []
        for number, request in zip(numbers, requests, strict=True):
            claim = request.claim
            commit = request.commit
            if not holder_checks.get(number, True) or self.get_held_claim(number) is not claim:
                outcomes.append(claim.build_lost_error())
                continue
            for position, digest, body in commit.entries:
                record_values += number * RECORD_ID_STRIDE + position, digest, body
            if summary := commit.summary:
                summary_values += number, *claim.key, summary.status, summary.wake_at
                summary_values += summary.records, bool(summary.unsettled)
                summary_values += json_codec.encode_json(summary), *build_search_columns(summary)
                for key in commit.idempotency_keys:
                    key_values += number, key
            for name, spend in commit.spend:
                spend_values += name, *spend
            for message_id in commit.read_mail:
                db.execute(_MARK_MESSAGE_READ, (number, message_id))
            if commit.release:
                self._save_claim_for_rollback(number)
                self.unregister_claim(claim)
                released_claims.append(claim)
            refused_indexes = [
                index
                for index, grant_id in enumerate(commit.grants)
                if not _use_grant(db, grant_id)
            ]
            mailbox = queries.select_mailbox(db, number) if number in holder_checks else {}
            outcomes.append(CommitReceipt(mailbox, refused_indexes))
        _insert_rows(db, _INSERT_RECORDS, record_values, column_count=3)
        if summary_values:
            column_count = 3 + len(_SUMMARY_COLUMNS)
            _insert_rows(db, _UPDATE_SUMMARIES, summary_values, column_count=column_count)
            _insert_rows(db, _INSERT_KEYS, key_values, column_count=2)
        if spend_values:
            _insert_rows(db, _ADD_SPEND, spend_values, column_count=3)
        if released_claims:
            self.release_claims(db, released_claims)
        return outcomes

    def release_claims(self, db: Connection, claims: list[SqliteClaim]) -> None:
        """Release `claims`, and delete the rows of their conversations that have no records."""
        for claim in claims:
            self._save_claim_for_rollback(claim.number)
            self.unregister_claim(claim)
        if numbers := [claim.number for claim in claims if claim.number not in self.claims]:
            values = str(numbers), claims[0].process
            where = "WHERE number IN (SELECT value FROM json_each(?)) AND holder = ?"
            db.execute(f"DELETE FROM conversations {where} AND records = 0", values)
            db.execute(f"UPDATE conversations SET holder = NULL {where}", values)

    def delete_conversation(self, db: Connection, key: Key) -> None:
        """Delete all rows of conversation `key`. Raises `ConversationBusy` if it is claimed."""
        number, holder, _ = queries.find_conversation(db, key)
        if holder and self.build_holder_check()(number, holder):
            raise ConversationBusy(key.id)
        queries.delete_conversation_rows(db, number)

    def deliver_mail(self, db: Connection) -> None:
        """Call `on_mail` on each live claim whose conversation has unread messages."""
        # Scanning all unread mail would not scale: each moved conversation keeps its marker unread.
        select = (
            "SELECT value FROM json_each(?) WHERE EXISTS"
            " (SELECT 1 FROM mail WHERE conversation = value AND letter IS NOT NULL)"
        )
        for (number,) in db.execute(select, (str(list(self.claims)),)).fetchall():
            if claim := self.get_held_claim(number):
                claim.on_mail(queries.select_mailbox(db, number))


def _insert_rows(db: Connection, statement: str, values: list[Any], *, column_count: int) -> None:
    """Execute `statement` in chunks, with placeholders for `values` in place of its `{}`.

    `values` is a flat list of consecutive rows of `column_count` columns each.
    """
    row_placeholder = f"({','.join('?' * column_count)})"
    chunk_size = column_count * _ROWS_PER_INSERT
    for start in range(0, len(values), chunk_size):
        chunk = values[start : start + chunk_size]
        placeholders = ",".join([row_placeholder] * (len(chunk) // column_count))
        db.execute(statement.format(placeholders), chunk)


def _use_grant(db: Connection, grant_id: str) -> bool:
    """Count one use of grant `grant_id`. Return False if it is unknown or not live."""
    return db.execute(_USE_GRANT, (grant_id, time.time())).rowcount == 1
