"""The PostgreSQL implementation of `Store`."""

import asyncio
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from turnkeep._internal import json_codec
from turnkeep._internal.forks import register_child_reset
from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.validation import validate_number
from turnkeep.errors import ConversationBusy, ConversationNotFound, StoreDamaged, UsageError
from turnkeep.journal.chain import Entry
from turnkeep.policy.grants import Grant
from turnkeep.stores.base import Claim, Key, Mailbox, Spend, Summary, build_duplicate_grant_error
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.postgres import deletion, queries
from turnkeep.stores.postgres.database import Database
from turnkeep.stores.postgres.queries import BY_KEY, build_where_clause, escape_key
from turnkeep.stores.postgres.schema import Connection, decode_text, escape_name
from turnkeep.stores.postgres.session import RelayedUpdateBroker, Session
from turnkeep.stores.postgres.writer import PostgresClaim
from turnkeep.stores.pubsub import UpdateBroker
from turnkeep.stores.reports import BackupReport
from turnkeep.stores.retention.store import Deletion, RetentionStore
from turnkeep.stores.sql import ASKING_CONDITION, encode_text
lazy from turnkeep.stores.postgres import search
lazy from turnkeep.stores.search.query import ConversationQuery, is_plain_listing

# Greater than any position, so that a claim loads no entries.
_MAX_POSITION = 2**31 - 1

# The row lock serializes the post with any commit, claim or deletion of the conversation.
# Here and in the other inserts, `attempt` lets a retry recognize the row that it inserted.
_POST_MESSAGE = f"""
WITH c AS (
    SELECT number, holder FROM turnkeep.conversations WHERE {BY_KEY} AND records > 0 FOR SHARE
), posted AS (
    INSERT INTO turnkeep.mail AS m SELECT number, %s, %s, %s, %s FROM c
    ON CONFLICT (conversation, name) DO UPDATE SET attempt = m.attempt RETURNING attempt
)
SELECT attempt, CASE WHEN holder IS NOT NULL THEN pg_notify(holder, '') END FROM c, posted
"""

_NEEDS_RUNNER_CONDITION = """
number = ANY (ARRAY(
    SELECT number FROM turnkeep.conversations WHERE status = 'running' OR wake_at <= %s
    UNION SELECT conversation FROM turnkeep.mail WHERE letter IS NOT NULL))
AND status || '' IN ('running', 'paused') ORDER BY number
"""


class PostgresStore(RetentionStore):
    """A `Store` in PostgreSQL, which processes on many machines can share.

    Its tables are in the schema `turnkeep`, which it creates or migrates on first use.

    Args:
        url: A libpq connection URL. `PGPASSWORD` and `~/.pgpass` are also honored.
        lease_seconds: How long after this process stops renewing its lease other processes may
            take over its claims. Use the same value in every process.
        retry_seconds: How long an operation is retried while the database is unreachable, before
            it raises `StoreError`.
        pool_size: The maximum number of connections for queries. Claims, commits and
            notifications name use one more.
    """

    def __init__(
        self,
        url: str,
        *,
        lease_seconds: float = 8.0,
        retry_seconds: float = 30.0,
        pool_size: int = 3,
    ) -> None:
        self._lease_seconds = validate_number(
            "lease_seconds", lease_seconds, exclusive=True, finite=True
        )
        self._retry_seconds = validate_number("retry_seconds", retry_seconds)
        self._pool_size = validate_number("pool_size", pool_size, minimum=1, integer=True)
        self._database = Database(url)
        self._url_hash = hash(url)
        self._lock = threading.RLock()
        register_child_reset(self, PostgresStore._replace_lock)
        self._current_session: Session | None = None

    def _replace_lock(self) -> None:
        """In a forked child, replace the lock, which a thread of the parent may have held."""
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"PostgresStore({self._database.label!r})"

    @cached_property
    def news(self) -> UpdateBroker:
        return RelayedUpdateBroker(self._get_session)

    def _get_session(self) -> Session:
        """Return this process's session, starting one on first use and after a fork or close."""
        with self._lock:
            if self._current_session is None or self._current_session.pid != os.getpid():
                self._current_session = Session(
                    self._database,
                    self.news,
                    lease_seconds=self._lease_seconds,
                    retry_seconds=self._retry_seconds,
                    pool_size=self._pool_size,
                )
            return self._current_session

    async def _run_operation[T](self, operation: Callable[[Connection], T]) -> T:
        """Run `operation` on a pooled connection, and return its result.

        It must be idempotent: if the connection breaks, it is retried even if it took effect.
        """
        session = self._get_session()  # This reference keeps the session open.
        result: T = await session.query_pool.submit_item(operation)
        return result

    async def _fetch_rows(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        """Execute the idempotent `query` with parameters `values`, and return all its rows."""
        return await self._run_operation(
            lambda db: db.execute(query, values, binary=True).fetchall()
        )

    def claim(self, key: Key, *, create: bool, after: int = 0) -> UncancellableFuture[Claim]:
        with self._lock:  # A concurrent `aclose` must see the new claim.
            return self._get_session().submit_claim(key, create, after)

    async def read(self, key: Key, after: int = 0) -> list[Entry]:
        def load_entries(db: Connection) -> list[Entry]:
            entry_range = queries.find_entry_range(db, key, after)
            result = queries.select_entries(db, [entry_range])[entry_range.number]
            if isinstance(result, StoreDamaged):
                if queries.find_entry_range(db, key).number != entry_range.number:
                    return load_entries(db)  # It was deleted and recreated between the queries.
                raise result
            return result

        return await self._run_operation(load_entries)

    async def post(self, key: Key, letter_id: str, letter: bytes) -> bool:
        attempt = generate_id("attempt")
        row = escape_name(letter_id), encode_text(letter_id), letter, attempt
        if not (rows := await self._fetch_rows(_POST_MESSAGE, *escape_key(key), *row)):
            raise ConversationNotFound(key.id)
        return bool(rows[0][0] == attempt)

    async def mail(self, key: Key) -> Mailbox:
        select = (
            "SELECT id, letter FROM turnkeep.mail WHERE letter IS NOT NULL AND conversation ="
            f" (SELECT number FROM turnkeep.conversations WHERE {BY_KEY}) ORDER BY arrival"
        )
        rows = await self._fetch_rows(select, *escape_key(key))
        return {decode_text(message_id): body for message_id, body in rows}

    async def _select_summaries(self, where: str, *values: Any) -> list[Summary]:
        """Load the summaries that match the SQL `where`, whose parameters are `values`."""
        lease = self._get_session().lease
        return await self._run_operation(
            lambda db: queries.select_summaries(db, lease, where, *values)
        )

    async def summary(self, key: Key) -> Summary | None:
        summaries = await self._select_summaries(BY_KEY, *escape_key(key))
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
            {"owner = %s": owner, "status = %s": status, "number < %s": before}
        )
        where += f" AND {ASKING_CONDITION}" if asking else ""
        return await self._select_summaries(
            f"{where} ORDER BY number DESC LIMIT %s", *values, limit
        )

    async def search_summaries(self, query: ConversationQuery) -> list[Summary]:
        if is_plain_listing(query):
            return await super().search_summaries(query)
        while await self._run_operation(search.index_next_batch):
            pass
        lease = self._get_session().lease
        return await self._run_operation(lambda db: search.search_summaries(db, lease, query))

    async def needing_a_runner(self, now: float) -> list[Summary]:
        return await self._select_summaries(_NEEDS_RUNNER_CONDITION, now)

    async def delete(self, key: Key) -> None:
        # Claiming first allows deletion exactly when the claim is free or can be taken over.
        claim = await self.claim(key, create=False, after=_MAX_POSITION)
        assert isinstance(claim, PostgresClaim)
        try:
            if not await self._run_operation(lambda db: _delete_conversation(db, claim)):
                raise ConversationBusy(key.id)
        finally:
            await claim.release()

    async def has_exited(self, process: str) -> bool:
        lease = self._get_session().lease
        return await self._run_operation(lambda db: lease.has_exited(db, process))

    async def add_grant(self, grant: Grant) -> None:
        insert = (
            "INSERT INTO turnkeep.grants AS g VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s)"
            " ON CONFLICT (id) DO UPDATE SET attempt = g.attempt RETURNING attempt"
        )
        attempt = generate_id("attempt")
        leading_values = (
            escape_name(grant.id),
            escape_name(grant.owner),
            escape_name(grant.tool),
            json_codec.encode_json(grant),
        )
        usage_values = grant.expires_at, grant.max_uses, grant.uses, grant.revoked
        if await self._fetch_rows(insert, *leading_values, *usage_values, attempt) != [(attempt,)]:
            raise build_duplicate_grant_error(grant)

    async def grants(self, *, owner: str | None = None, tool: str | None = None) -> list[Grant]:
        where, values = build_where_clause({"owner = %s": owner, "tool = %s": tool})
        return await self._run_operation(lambda db: queries.select_grants(db, where, *values))

    async def revoke_grant(self, grant_id: str, *, owner: str | None = None) -> bool:
        where, values = build_where_clause({"id = %s": grant_id, "owner = %s": owner})
        update = f"UPDATE turnkeep.grants SET revoked = true WHERE {where} RETURNING 1"
        return bool(await self._fetch_rows(update, *values))

    async def spent(self, budget: str) -> Spend:
        select = "SELECT tokens, cost FROM turnkeep.budgets WHERE name = %s"
        rows = await self._fetch_rows(select, escape_name(budget))
        return Spend(*rows[0]) if rows else Spend()

    async def budgets(self) -> dict[str, Spend]:
        rows = await self._fetch_rows("SELECT id, tokens, cost FROM turnkeep.budgets")
        return {decode_text(budget): Spend(tokens, cost) for budget, tokens, cost in rows}

    async def put_document(self, kind: str, name: str, body: bytes, *, replace: bool) -> bool:
        winning_row = "excluded" if replace else "d"
        insert = (
            "INSERT INTO turnkeep.documents AS d VALUES (%s, %s, %s, %s, %s, %s)"
            f" ON CONFLICT (kind, name) DO UPDATE SET body = {winning_row}.body,"
            f" attempt = {winning_row}.attempt RETURNING attempt"
        )
        attempt = generate_id("attempt")
        row = *escape_key(Key(kind, name)), encode_text(kind), encode_text(name), body, attempt
        return await self._fetch_rows(insert, *row) == [(attempt,)]

    async def documents(self, kind: str) -> dict[str, bytes]:
        select = "SELECT id, body FROM turnkeep.documents WHERE kind = %s"
        return {
            decode_text(name): body
            for name, body in await self._fetch_rows(select, escape_name(kind))
        }

    async def document_kinds(self) -> set[str]:
        rows = await self._fetch_rows("SELECT DISTINCT kind_id FROM turnkeep.documents")
        return {decode_text(kind) for (kind,) in rows}

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        raise UsageError(
            "backup copies only SQLite stores. For PostgreSQL, run pg_dump --schema=turnkeep with "
            "umask 077, or use the server's continuous archiving."
        )

    async def _delete_conversations(self, deletions: list[Deletion]) -> set[Key]:
        lease = self._get_session().lease
        return await self._run_operation(
            lambda db: deletion.delete_conversations(db, lease, deletions)
        )

    async def _delete_documents(self, addresses: Sequence[tuple[str, str]]) -> None:
        await self._run_operation(lambda db: deletion.delete_documents(db, addresses))

    async def _delete_owner_rows(self, owner: str) -> str | None:
        lease = self._get_session().lease
        return await self._run_operation(lambda db: deletion.delete_owner_rows(db, lease, owner))

    async def _reclaim_space(self, *, is_erasure: bool) -> None:
        await self._run_operation(deletion.vacuum_tables)

    def get_location_id(self) -> Hashable:
        return self._url_hash

    async def aclose(self) -> None:
        with self._lock:
            session = self._current_session
            self._current_session = None
        # A session with held or pending claims closes when the last of them is garbage collected.
        if session and not any(claim.is_held or not claim.epoch for claim in session.claims):
            await asyncio.to_thread(session.close)


def _delete_conversation(db: Connection, claim: PostgresClaim) -> bool:
    """Delete all rows of the conversation of `claim`. Return False if it was fenced out."""
    from_clause = "FROM turnkeep.conversations WHERE number = %(number)s"
    values = {"number": claim.number, "epoch": claim.epoch}
    with db.transaction():
        db.execute(f"DELETE {from_clause} AND epoch = %(epoch)s", values)
        if db.execute(f"SELECT {from_clause}", values).rowcount:
            return False
        db.execute("DELETE FROM turnkeep.records WHERE conversation = %(number)s", values)
        db.execute("DELETE FROM turnkeep.mail WHERE conversation = %(number)s", values)
    return True
