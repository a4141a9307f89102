"""The threads and the lease that one PostgreSQL store has in one process."""

import asyncio
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import psycopg

from turnkeep.errors import TurnkeepError
from turnkeep.stores.base import Claim, CommitReceipt, Key
from turnkeep.stores.futures import UncancellableFuture
from turnkeep.stores.postgres.database import Database
from turnkeep.stores.postgres.lease import ProcessLease
from turnkeep.stores.postgres.notifications import NotificationRelay
from turnkeep.stores.postgres.schema import Connection
from turnkeep.stores.postgres.worker_pool import BatchWorkerPool
from turnkeep.stores.postgres.writer import ClaimRequest, CommitRequest, PostgresClaim, Writer
from turnkeep.stores.pubsub import Subscription, Topic, Update, UpdateBroker

_MAX_BATCH_SIZE = 256


class Session:
    """One process's worker pools, notification relay and lease for `database`.

    They stop on `close`, or when neither the store nor a claim references the session. `broker`
    receives the updates from other processes. The other parameters are those of `PostgresStore`.
    """

    def __init__(
        self,
        database: Database,
        broker: UpdateBroker,
        *,
        lease_seconds: float,
        retry_seconds: float,
        pool_size: int,
    ) -> None:
        self.pid = os.getpid()
        self.claims: weakref.WeakSet[PostgresClaim] = weakref.WeakSet()
        claims = self.claims  # A reference to `self` would keep the session open.
        self.lease = ProcessLease(lease_seconds, lambda: any(claim.is_held for claim in claims))
        writer = Writer(self.lease)
        self.relay = NotificationRelay(database, writer, broker)
        self.query_pool: BatchWorkerPool[Callable[[Connection], Any]] = BatchWorkerPool(
            database,
            lambda db, operations: [operations[0](db)],
            retry_timeout=retry_seconds,
            max_threads=pool_size,
        )
        self._claim_pool = BatchWorkerPool(
            database,
            writer.acquire_claims,
            retry_timeout=retry_seconds,
            max_batch_size=_MAX_BATCH_SIZE,
            between_batches=writer.maintain_lease,
        )
        self._commit_pool = BatchWorkerPool(
            database,
            writer.commit_batch,
            retry_timeout=retry_seconds,
            max_batch_size=_MAX_BATCH_SIZE,
        )
        self.close = weakref.finalize(
            self,
            _close_session,
            owner_pid=self.pid,
            workers=(self._commit_pool, self._claim_pool, self.query_pool, self.relay),
            database=database,
            lease=self.lease,
            claims=self.claims,
        )

    def submit_claim(self, key: Key, create: bool, after: int) -> UncancellableFuture[Claim]:
        """Queue a claim on conversation `key`. The parameters are those of `Store.claim`."""
        claim = PostgresClaim(key, self._submit_commit)
        self.claims.add(claim)
        future = self._claim_pool.submit_item(ClaimRequest(claim, create, after))
        if not self.relay.is_listening_for_mail:
            future.add_done_callback(self._start_listening_for_mail)
        return future

    def _start_listening_for_mail(self, claim_future: asyncio.Future[Claim]) -> None:
        """Wake the relay once a claim has created the lease token that names the mail channel."""
        if self.lease.token:
            self.relay.wake_thread()

    def _submit_commit(self, request: CommitRequest) -> UncancellableFuture[CommitReceipt]:
        """Queue `request`. Each claim holds this bound method, which keeps the session alive."""
        if self.pid != os.getpid():  # The claim stays with the parent of a fork.
            refusal: UncancellableFuture[CommitReceipt] = UncancellableFuture()
            refusal.set_exception(request.claim.build_lost_error())
            return refusal
        return self._commit_pool.submit_item(request)


def _close_session(
    *,
    owner_pid: int,
    workers: Iterable[BatchWorkerPool[Any] | NotificationRelay],
    database: Database,
    lease: ProcessLease,
    claims: Iterable[Claim],
) -> None:
    """Stop `workers`, and record the exit of `lease` in `database` if no `claims` remain."""
    # Only `owner_pid` closes the session; forked children inherit this finalizer.
    if owner_pid != os.getpid():
        return
    for worker in workers:
        worker.close()
    # At interpreter exit, a claim that is still referenced may belong to a tool that is running.
    if lease.token and not any(claims):
        with suppress(psycopg.Error, TurnkeepError), closing(database.open_connection()) as db:
            lease.record_own_exit(db)


class RelayedUpdateBroker(UpdateBroker):
    """A broker that also exchanges updates with the other processes that use the store.

    `get_session` is a bound method of the store. It is held weakly, to avoid a reference cycle.
    """

    def __init__(self, get_session: Callable[[], Session]) -> None:
        super().__init__()
        self._session_getter = weakref.WeakMethod(get_session)

    def publish_update(self, topic: Topic, update: Update) -> None:
        self.deliver_locally(topic, update)
        if get_session := self._session_getter():
            get_session().relay.send_update(topic, update)

    async def add_subscription(self, subscription: Subscription) -> None:
        await super().add_subscription(subscription)
        loop = asyncio.get_running_loop()
        listening = asyncio.Event()

        def on_listening() -> None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(listening.set)

        if get_session := self._session_getter():
            get_session().relay.request_listen(on_listening)
            await listening.wait()
