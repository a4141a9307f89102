"""The SQLite implementation of `Store`."""

import asyncio
import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from turnkeep._internal import json_codec
from turnkeep._internal.forks import create_fork_safe_lock
from turnkeep.errors import UsageError
from turnkeep.journal.chain import Entry
from turnkeep.stores.base import Claim, Key, Mailbox, Spend, Summary, build_duplicate_grant_error
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.reports import BackupReport
from turnkeep.stores.retention.store import Deletion, RetentionStore
from turnkeep.stores.sql import ASKING_CONDITION, EntryRange, build_where_clause
from turnkeep.stores.sqlite import queries
from turnkeep.stores.sqlite.schema import decode_text
from turnkeep.stores.sqlite.writer import Session, SqliteClaim
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.stores.search.query import ConversationQuery, is_plain_listing
lazy from turnkeep.stores.sqlite import deletion, search
lazy from turnkeep.stores.sqlite.backup import back_up_store

# Each subquery reads one index. The unary plus keeps the planner from scanning all paused rows.
_NEEDS_RUNNER_CONDITION = """
number IN (
    SELECT number FROM conversations WHERE status = 'running'
    UNION ALL SELECT number FROM conversations WHERE wake_at <= ?
    UNION ALL SELECT conversation FROM mail WHERE letter IS NOT NULL)
AND +status IN ('running', 'paused') ORDER BY number
"""


class SqliteStore(RetentionStore):
    """A `Store` in one SQLite file, which the processes of one machine can share.

    Args:
        path: The database file, which is created or migrated on first use.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._lock = create_fork_safe_lock()
        self._current_session: Session | None = None

    def __repr__(self) -> str:
        return f"SqliteStore({str(self.path)!r})"

    def _get_session(self) -> Session:
        """Return this process's session, starting one on first use and after a fork or close."""
        with self._lock:
            if self._current_session is None or self._current_session.worker.pid != os.getpid():
                self._current_session = Session(self.path)
            return self._current_session

    def _submit_read[T](self, operation: Callable[[Connection], T]) -> UncancellableFuture[T]:
        """Run `operation` on the worker thread, in a read transaction."""
        return self._get_session().worker.submit_read(operation)

    def _submit_write[T](self, operation: Callable[[Connection], T]) -> UncancellableFuture[T]:
        """Run `operation` on the worker thread, in a write transaction."""
        return self._get_session().worker.submit_write(operation)

    def _submit_maintenance[T](
        self, operation: Callable[[Connection], T]
    ) -> UncancellableFuture[T]:
        """Run `operation` on the worker thread, outside any transaction."""
        return self._get_session().worker.submit_maintenance(operation)

    def claim(self, key: Key, *, create: bool, after: int = 0) -> UncancellableFuture[Claim]:
        session = self._get_session()
        claim = SqliteClaim(key, session)
        return session.worker.submit_write(
            lambda db: session.writer.acquire_claim(db, claim, create, after)
        )

    async def read(self, key: Key, after: int = 0) -> list[Entry]:
        def load_entries(db: Connection) -> list[Entry]:
            number, _, record_count = queries.find_conversation(db, key)
            return queries.select_entries(db, EntryRange(key, number, after, record_count))

        return await self._submit_read(load_entries)

    async def post(self, key: Key, letter_id: str, letter: bytes) -> bool:
        def insert_message(db: Connection) -> tuple[bool, int, Mailbox]:
            number = queries.find_conversation(db, key)[0]
            insert = "INSERT OR IGNORE INTO mail VALUES (?, ?, ?)"
            is_new = db.execute(insert, (number, letter_id, letter)).rowcount == 1
            return is_new, number, queries.select_mailbox(db, number)

        is_new, number, mailbox = await self._submit_write(insert_message)
        if claim := self._get_session().writer.get_held_claim(number):
            claim.on_mail(mailbox)
        return is_new

    async def mail(self, key: Key) -> Mailbox:
        def load_mailbox(db: Connection) -> Mailbox:
            number = queries.find_conversation(db, key, must_exist=False)[0]
            return queries.select_mailbox(db, number)

        return await self._submit_read(load_mailbox)

    def _select_summaries(self, where: str, *values: Any) -> UncancellableFuture[list[Summary]]:
        """Load the summaries that match the SQL `where`, whose parameters are `values`."""
        writer = self._get_session().writer
        return self._submit_read(
            lambda db: queries.select_summaries(db, writer.build_holder_check(), where, *values)
        )

    async def summary(self, key: Key) -> Summary | None:
        summaries = await self._select_summaries(queries.BY_KEY, *key)
        return summaries[0] if summaries else None

    async def summaries(
        self,
        *,
        owner: str | None = None,
        status: str | None = None,
        asking: bool = False,
        limit: int = 100,
        before: int | None = None,
    ) -> list[Summary]:
        where, values = build_where_clause(
            {"owner = ?": owner, "status = ?": status, "number < ?": before}
        )
        where += f" AND {ASKING_CONDITION}" if asking else ""
        return await self._select_summaries(f"{where} ORDER BY number DESC LIMIT ?", *values, limit)

    async def search_summaries(self, query: ConversationQuery) -> list[Summary]:
        if is_plain_listing(query):
            return await super().search_summaries(query)
        while updates := await self._submit_read(search.read_index_updates):
            if not os.access(self.path, os.W_OK):
                return await super().search_summaries(query)
            await self._submit_write(partial(search.write_index_updates, updates=updates))
        writer = self._get_session().writer
        return await self._submit_read(
            lambda db: search.search_summaries(db, writer.build_holder_check(), query)
        )

    async def needing_a_runner(self, now: float) -> list[Summary]:
        return await self._select_summaries(_NEEDS_RUNNER_CONDITION, now)

    async def delete(self, key: Key) -> None:
        session = self._get_session()
        await session.worker.submit_write(lambda db: session.writer.delete_conversation(db, key))
        await session.worker.submit_scrub()

    async def has_exited(self, process: str) -> bool:
        writer = self._get_session().writer
        return await self._submit_read(lambda db: writer.has_exited(process))

    async def add_grant(self, grant: Grant) -> None:
        insert = "INSERT OR IGNORE INTO grants VALUES (?, ?, ?, ?, ?, ?)"
        body = json_codec.encode_json(grant)
        row = grant.id, grant.owner, grant.tool, body, grant.uses, grant.revoked
        if not await self._submit_write(lambda db: db.execute(insert, row).rowcount):
            raise build_duplicate_grant_error(grant)

    async def grants(self, *, owner: str | None = None, tool: str | None = None) -> list[Grant]:
        where, values = build_where_clause({"owner = ?": owner, "tool = ?": tool})
        return await self._submit_read(lambda db: queries.select_grants(db, where, *values))

    async def revoke_grant(self, grant_id: str, *, owner: str | None = None) -> bool:
        where, values = build_where_clause({"id = ?": grant_id, "owner = ?": owner})
        update = f"UPDATE grants SET revoked = 1 WHERE {where}"
        return await self._submit_write(lambda db: db.execute(update, values).rowcount == 1)

    async def spent(self, budget: str) -> Spend:
        select = "SELECT tokens, cost FROM budgets WHERE name = ?"
        return await self._submit_read(
            lambda db: Spend(*db.execute(select, (budget,)).fetchone() or ())
        )

    async def budgets(self) -> dict[str, Spend]:
        rows = await self._submit_read(lambda db: db.execute("SELECT * FROM budgets").fetchall())
        return {decode_text(name): Spend(tokens, cost) for name, tokens, cost in rows}

    async def document_kinds(self) -> set[str]:
        select = "SELECT DISTINCT kind FROM documents"
        return await self._submit_read(
            lambda db: {decode_text(kind) for (kind,) in db.execute(select)}
        )

    async def put_document(self, kind: str, name: str, body: bytes, *, replace: bool) -> bool:
        insert = f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO documents VALUES (?, ?, ?)"
        return await self._submit_write(
            lambda db: db.execute(insert, (kind, name, body)).rowcount == 1
        )

    async def documents(self, kind: str) -> dict[str, bytes]:
        select = "SELECT name, body FROM documents WHERE kind = ?"
        return await self._submit_read(
            lambda db: queries.collect_bodies_by_name(db.execute(select, (kind,)))
        )

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        if not isinstance(path, str | os.PathLike) or not path or "://" in os.fspath(path):
            raise UsageError("path must be the path of a new local file, such as backup.db.")
        target = Path(path).expanduser()
        return await back_up_store(self.path, target.parent.resolve() / target.name)

    async def _delete_conversations(self, deletions: list[Deletion]) -> set[Key]:
        writer = self._get_session().writer
        return await self._submit_write(
            lambda db: deletion.delete_conversations(db, writer.build_holder_check(), deletions)
        )

    async def _delete_documents(self, addresses: Sequence[tuple[str, str]]) -> None:
        await self._submit_write(lambda db: deletion.delete_documents(db, addresses))

    async def _delete_owner_rows(self, owner: str) -> str | None:
        writer = self._get_session().writer
        return await self._submit_write(
            lambda db: deletion.delete_owner_rows(db, writer.build_holder_check(), owner)
        )

    async def _reclaim_space(self, *, is_erasure: bool) -> None:
        if is_erasure:
            await deletion.scrub_after_erasure(self._submit_maintenance, self.path)
        else:
            await deletion.shrink_after_prune(self._submit_maintenance)
            await self._get_session().worker.submit_scrub()

    def get_location_id(self) -> Hashable:
        return self.path

    async def aclose(self) -> None:
        with self._lock:
            session = self._current_session
            self._current_session = None
        # A session that still has claims closes when the last of them is garbage collected.
        if session and not any(reference() for reference in session.writer.claims.copy().values()):
            await asyncio.to_thread(session.close)
