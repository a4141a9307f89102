"""The worker thread that owns a SQLite connection. Queued writes share one transaction."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal, Protocol

from msgspec import Struct

from turnkeep.errors import TurnkeepError
from turnkeep.stores.futures import FutureOutcome, UncancellableFuture, resolve_futures
from turnkeep.stores.sqlite import schema
from turnkeep.stores.sqlite.database import Database, is_thread_forking
from turnkeep.stores.sqlite.vacuum import Scrubber

_MAILBOX_POLL_SECONDS = 0.05
_THREAD_NAME = "turnkeep-sqlite"


class _Job(Struct, gc=False):
    """A queued request. `payload` is a commit request, or else the function to call."""

    kind: Literal["commit", "write", "read", "maintenance"]
    payload: Any
    future: UncancellableFuture[Any]


class _Writer(Protocol):
    """The part of `writer.Writer` that the worker thread calls."""

    @property
    def claims(self) -> Sized: ...
    def commit_batch(self, db: Connection, requests: list[Any]) -> list[Any]: ...
    def end_transaction(self, *, committed: bool) -> None: ...
    def deliver_mail(self, db: Connection) -> None: ...


class SqliteWorker:
    """Runs queued jobs against the database at `path`, in batches, on its own thread.

    A batch runs its commits first, in one call to `writer`, then its writes, then its reads, then
    its maintenance. An operation may raise a `TurnkeepError` only before it has written anything.
    It is run again if another job causes a rollback. While `writer` has claims, their mailboxes
    are polled every `_MAILBOX_POLL_SECONDS`.
    """

    def __init__(self, path: Path, writer: _Writer) -> None:
        self.pid = os.getpid()
        self._path = path
        self._writer = writer
        self._database = Database(path)
        self._scrubber = Scrubber(self._database)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def submit_commit(self, request: object) -> UncancellableFuture[Any]:
        """Queue `request` for the writer's `commit_batch`, and return the future of its receipt."""
        self._jobs.put(job := _Job("commit", request, UncancellableFuture()))
        return job.future

    def submit_write[T](self, operation: Callable[[Connection], T]) -> UncancellableFuture[T]:
        """Queue `operation` for the next write transaction, and return the future of its result."""
        self._jobs.put(job := _Job("write", operation, UncancellableFuture()))
        return job.future

    def submit_read[T](self, operation: Callable[[Connection], T]) -> UncancellableFuture[T]:
        """Queue `operation` for its own read transaction, and return the future of its result."""
        self._jobs.put(job := _Job("read", operation, UncancellableFuture()))
        return job.future

    def submit_maintenance[T](self, operation: Callable[[Connection], T]) -> UncancellableFuture[T]:
        """Queue `operation` to run outside any transaction, and return the future of its result."""
        run_operation = partial(self._database.run_maintenance, operation)
        self._jobs.put(job := _Job("maintenance", run_operation, UncancellableFuture()))
        return job.future

    def submit_scrub(self) -> UncancellableFuture[None]:
        """Start removing the copies of deleted rows. What must wait happens in the background."""
        self._jobs.put(
            job := _Job("maintenance", self._scrubber.handle_deletion, UncancellableFuture())
        )
        return job.future

    def close(self) -> None:
        """Finish the queued jobs, close the connection, and stop the thread."""
        self._jobs.put(None)
        # Garbage collection calls this on any thread, also one whose locks the worker needs.
        may_hold_locks = threading.current_thread().name == _THREAD_NAME or is_thread_forking()
        if self.pid == os.getpid() and not may_hold_locks:
            self._thread.join()

    def _process_queue(self) -> None:
        """Process batches and poll the claimed mailboxes until `close` is called."""
        next_poll_time = 0.0
        while self._process_batch():
            if self._writer.claims and time.monotonic() >= next_poll_time:
                next_poll_time = time.monotonic() + _MAILBOX_POLL_SECONDS
                with suppress(Exception):  # The next commit will report the error.
                    self._database.run_transaction(self._writer.deliver_mail, is_write=False)
            if (due_time := self._scrubber.due_time) and time.monotonic() >= due_time:
                self._scrubber.scrub_files()
        if self._scrubber.due_time:
            self._scrubber.scrub_files()
        self._database.disconnect()

    def _process_batch(self) -> bool:
        """Wait for jobs, and run all that are queued. Return False if the thread should stop."""
        try:
            is_polling = self._writer.claims or self._scrubber.due_time
            timeout = _MAILBOX_POLL_SECONDS if is_polling else None
            queued = [self._jobs.get(timeout=timeout)]
        except queue.Empty:
            return True
        while not self._jobs.empty():
            queued.append(self._jobs.get())
        jobs = [job for job in queued if job]
        outcomes: list[FutureOutcome] = []
        if write_jobs := [job for job in jobs if job.kind in ("commit", "write")]:
            outcomes += self._run_transaction(write_jobs, is_write=True)
        for job in jobs:
            if job.kind == "read":
                outcomes += self._run_transaction([job], is_write=False)
        resolve_futures(outcomes)
        for job in jobs:
            if job.kind == "maintenance":
                resolve_futures([self._run_maintenance(job)])
        return len(jobs) == len(queued)

    def _run_maintenance(self, job: _Job) -> FutureOutcome:
        """Call the payload of `job`, and return its outcome."""
        try:
            return job.future, job.payload()
        except TurnkeepError as error:
            return job.future, error
        except Exception as error:
            return job.future, schema.translate_error(error, self._path)

    def _run_transaction(self, jobs: list[_Job], *, is_write: bool) -> list[FutureOutcome]:
        """Run `jobs` in a transaction, which `is_write` or only reads. Return their outcomes.

        After a rollback, each job is retried alone, so that one conversation's error does not
        fail the others.
        """
        has_begun = False

        def execute_jobs(db: Connection) -> list[FutureOutcome]:
            nonlocal has_begun
            has_begun = True
            return self._execute_jobs(db, jobs)

        try:
            outcomes = self._database.run_transaction(execute_jobs, is_write=is_write)
        except TurnkeepError as error:
            failure = error
        except Exception as error:
            failure = schema.translate_error(error, self._path)
        else:
            self._writer.end_transaction(committed=True)
            return outcomes
        self._writer.end_transaction(committed=False)
        if has_begun and len(jobs) > 1:
            return [
                outcome
                for job in jobs
                for outcome in self._run_transaction([job], is_write=is_write)
            ]
        return [(job.future, failure) for job in jobs]

    def _execute_jobs(self, db: Connection, jobs: list[_Job]) -> list[FutureOutcome]:
        """Run `jobs` in the open transaction of `db`, commits first, and return their outcomes."""
        outcomes: list[FutureOutcome] = []
        if commit_jobs := [job for job in jobs if job.kind == "commit"]:
            receipts = self._writer.commit_batch(db, [job.payload for job in commit_jobs])
            outcomes += zip([job.future for job in commit_jobs], receipts, strict=True)
        for job in jobs:
            if job.kind != "commit":
                try:
                    outcomes.append((job.future, job.payload(db)))
                except TurnkeepError as error:
                    outcomes.append((job.future, error))
        return outcomes
