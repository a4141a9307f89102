"""Worker threads for PostgreSQL. Each owns one connection, and serves any event loop."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg

from turnkeep.stores.futures import UncancellableFuture, resolve_futures
from turnkeep.stores.postgres.database import Database
from turnkeep.stores.postgres.schema import Connection

_JOIN_TIMEOUT_SECONDS = 5.0

type _MaintenanceCallback = Callable[[Callable[[], Connection]], float | None]


class _Job(NamedTuple):
    """A queued item. `deadline` is the monotonic time after which it is no longer retried."""

    item: Any
    future: UncancellableFuture[Any]
    deadline: float


class BatchWorkerPool[ItemT]:
    """Processes queued items in batches, on threads that are started on demand.

    Args:
        database: Opens each thread's connection.
        handle_batch: Takes a connection and a batch, and returns a result or an exception for
            each item. It must be idempotent, because it is retried after a transient error.
        retry_timeout: How many seconds after its submission an item is still retried.
        max_threads: The maximum number of threads, and therefore of connections.
        max_batch_size: The maximum number of items in one batch.
        between_batches: Called after each batch, with a function that returns the connection.
            It returns the seconds until it must be called again, or None to wait for a batch.
    """

    def __init__(
        self,
        database: Database,
        handle_batch: Callable[[Connection, list[ItemT]], Sequence[Any]],
        *,
        retry_timeout: float,
        max_threads: int = 1,
        max_batch_size: int = 1,
        between_batches: _MaintenanceCallback = lambda get_connection: None,
    ) -> None:
        self._database = database
        self._handle_batch = handle_batch
        self._between_batches = between_batches
        self._retry_timeout = retry_timeout
        self._max_threads = max_threads
        self._max_batch_size = max_batch_size
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # None stops one thread.
        self._threads: list[threading.Thread] = []
        self._busy_thread_ids: set[int] = set()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._local = threading.local()

    def submit_item(self, item: ItemT) -> UncancellableFuture[Any]:
        """Queue `item`, and return the future of its result.

        An item that is submitted after `close` gets a thread of its own.
        """
        future: UncancellableFuture[Any] = UncancellableFuture()
        with self._lock:
            self._jobs.put(_Job(item, future, time.monotonic() + self._retry_timeout))
            demand = len(self._busy_thread_ids) + self._jobs.qsize()
            if is_closed := self._stopping.is_set():
                self._jobs.put(None)
            if is_closed or len(self._threads) < min(demand, self._max_threads):
                thread = threading.Thread(
                    target=self._process_queue, name="turnkeep-postgres", daemon=True
                )
                thread.start()
                self._threads.append(thread)
        return future

    def close(self) -> None:
        """Finish the queued items, close the connections, and stop the threads."""
        with self._lock:
            self._stopping.set()
            for _ in self._threads:
                self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_TIMEOUT_SECONDS)

    def _get_connection(self) -> Connection:
        """Return the current thread's connection, opening a new one if it is missing or closed."""
        db: Connection | None = getattr(self._local, "db", None)
        if db is None or db.closed:
            db = self._local.db = self._database.open_connection()
        return db

    def _process_queue(self) -> None:
        """Alternate between a batch and `between_batches` until the thread is stopped."""
        timeout = None
        while self._process_batch(timeout):
            timeout = self._between_batches(self._get_connection)
        if db := getattr(self._local, "db", None):
            db.close()

    def _process_batch(self, timeout: float | None) -> bool:
        """Wait up to `timeout` for jobs, and run them. Return False if the thread should stop."""
        queued: list[_Job | None] = []
        with suppress(queue.Empty):
            queued.append(self._jobs.get(timeout=timeout))
            while len(queued) < self._max_batch_size and queued[-1]:
                queued.append(self._jobs.get_nowait())
        if jobs := [job for job in queued if job]:
            self._busy_thread_ids.add(threading.get_ident())
            outcomes = self._run_with_retries(jobs)
            self._busy_thread_ids.discard(threading.get_ident())
            resolve_futures(
                [(job.future, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]
            )
        return len(jobs) == len(queued)

    def _run_with_retries(self, jobs: list[_Job]) -> Sequence[Any]:
        """Run `jobs` as one batch, and return a result or an exception for each.

        A transient error is retried once immediately, and then with exponential backoff until
        the first job's deadline or `close`. After any other error, each job is retried alone, so
        that one conversation's error does not fail the others.
        """
        delay = 0.0
        while True:
            db = None
            try:
                db = self._get_connection()
                return self._handle_batch(db, [job.item for job in jobs])
            except Exception as error:
                if not self._is_transient_error(error, db):
                    if db and len(jobs) > 1:
                        return [self._run_with_retries([job])[0] for job in jobs]
                elif not delay or time.monotonic() < jobs[0].deadline:
                    if not (self._stopping.wait(delay) and delay):
                        delay = min(delay * 2 + 0.02, 0.5)
                        continue
                return [self._database.translate_error(error) for _ in jobs]

    def _is_transient_error(self, error: Exception, db: Connection | None) -> bool:
        """Return whether a retry may fix `error`. `db` is None if connecting raised it."""
        if db is None:
            # If no connection has ever succeeded, a wrong URL is more likely than a restart.
            return isinstance(error, psycopg.OperationalError) and bool(self._database.store_id)
        return db.broken or isinstance(error, psycopg.errors.DeadlockDetected)
