"""This process's lease in the `runners` table, and the proof that other processes have exited."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from sqlite3 import Error as SqliteError

from turnkeep._internal.directories import get_state_directory
from turnkeep._internal.identifiers import generate_id
from turnkeep.stores import process_lock
from turnkeep.stores.postgres import schema
from turnkeep.stores.postgres.schema import Connection

_DELETE_OLD_RUNNERS = """
DELETE FROM turnkeep.runners WHERE token IN (
    SELECT token FROM turnkeep.runners WHERE lease_until < now() - interval '90 days'
    FOR UPDATE SKIP LOCKED)
"""


class ProcessLease:
    """One lease of `lease_seconds`, which covers all of this process's claims.

    An expired lease does not prove an exit, because its process may be suspended or disconnected.
    An exit is proven only when the process records it, or when another process on the same
    machine finds its lock file unlocked. `has_claims` is passed to `ProcessLock`.

    Attributes:
        duration: How long the lease lasts after each renewal.
        token: Identifies this process in the database. It is empty until `register_process`.
    """

    def __init__(self, lease_seconds: float, has_claims: Callable[[], bool]) -> None:
        self._has_claims = has_claims
        self.duration = timedelta(seconds=lease_seconds)
        self.token = ""
        self._process_lock: process_lock.ProcessLock | None = None
        self._renew_at = 0.0
        self._lock_directory = get_state_directory() / "processes" / Path(socket.gethostname()).name

    def register_process(self, db: Connection) -> None:
        """On the first call, create this process's lock file and `token`, and prune old leases."""
        if self.token:
            return
        # This comes first, because a new ProcessLock deletes the lock files of exited processes.
        self.record_exited_local_processes(db)
        db.execute(_DELETE_OLD_RUNNERS)
        with suppress(OSError, SqliteError):  # On a read-only disk, the lease alone must suffice.
            for directory in (self._lock_directory.parent.parent, self._lock_directory.parent):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._process_lock = process_lock.ProcessLock(self._lock_directory, self._has_claims)
        self.token = self._process_lock.token if self._process_lock else generate_id("process")

    @property
    def seconds_to_renewal(self) -> float:
        """The time until `extend_expiry` should be called again, or 0 if it is due."""
        return max(self._renew_at - time.monotonic(), 0.0)

    def extend_expiry(self, db: Connection) -> None:
        """Renew the lease for `duration`, and schedule the next renewal after a fifth of that."""
        db.execute("SELECT turnkeep.renew(%s, %s)", (self.token, self.duration))
        self._renew_at = time.monotonic() + self.duration.total_seconds() / 5

    def record_exited_local_processes(self, db: Connection) -> set[str]:
        """Record which processes on this machine have newly exited, and return their tokens."""
        local_tokens = [
            path.name for path in self._lock_directory.glob("process_*") if path.name != self.token
        ]
        if not local_tokens:
            return set()
        # Only a process that has a row is certain to have locked its file already.
        select = "SELECT token FROM turnkeep.runners WHERE token = ANY (%s) AND NOT exited"
        registered_tokens = [token for (token,) in db.execute(select, (local_tokens,))]
        exited_tokens = {
            token
            for token in registered_tokens
            if process_lock.has_exited(self._lock_directory, token)
        }
        for token in exited_tokens:
            _record_exit(db, token)
        return exited_tokens

    def has_exited(self, db: Connection, process: str) -> bool:
        """Return whether the process with the token `process` is proven to have exited."""
        self.record_exited_local_processes(db)
        select = "SELECT FROM turnkeep.runners WHERE token = %s AND exited"
        return bool(db.execute(select, (schema.escape_name(process),)).rowcount)

    def filter_live_holders(self, db: Connection, holders: set[str]) -> set[str]:
        """Return the process tokens in `holders` whose claims cannot be taken over now."""
        if not holders:
            return holders
        if holders != {self.token}:
            self.record_exited_local_processes(db)
        select = "SELECT holder FROM unnest(%s::text[]) holder WHERE turnkeep.is_alive(holder, %s)"
        return {holder for (holder,) in db.execute(select, (list(holders), self.duration))}

    def record_own_exit(self, db: Connection) -> None:
        """Record that nothing runs under this process's `token` any longer."""
        _record_exit(db, self.token)
        if self._process_lock:
            self._process_lock.held_locks.delete_file()


def _record_exit(db: Connection, token: str) -> None:
    """Mark the process `token` as exited, which frees its claims on every machine."""
    db.execute("UPDATE turnkeep.runners SET exited = true WHERE token = %s", (token,))
