"""Locks that prove whether a process on this machine has exited.

The kernel releases a process's OFD locks when it dies, and nothing else does. They do not depend
on process ids, so they hold across pid namespaces, pid reuse and reboots. A free lock is proof only
on the very file on which it was taken, so a process's token names that file's inode. A missing
file, a copy, and a token from a release that took POSIX locks prove nothing.
"""

import os
import re
import sqlite3
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from turnkeep._internal.forks import register_fork_hooks
from turnkeep._internal.identifiers import generate_id
from turnkeep.stores.file_locks import (
    HAS_OFD_LOCKS,
    SQLITE_LOCK_BYTES,
    ByteRange,
    LockableFile,
    probe_lock,
)

_GRACE_SECONDS = 60  # The creator of a newer file may not have locked it yet.
_TOKEN_PATTERN = r"process_([0-9a-f]{16})_([0-9a-f]+)"  # A random number and an inode number.
_PROCESS_BYTES = ByteRange(1 << 62, 1 << 60)  # In a database file, one byte for each process.


class ProcessLock:
    """Creates a lock file named `token` in `directory`, and holds it until garbage collection.

    Args:
        directory: The directory of the lock files.
        has_claims: Says whether a turn is running. A child that is forked then may be doing a
            tool's work, so it keeps the file locked, and `has_exited` is false until it exits too.
        database_path: A SQLite store, in which one byte is locked as well. That lock outlasts the
            deletion of `directory`, and no child inherits it.
    """

    def __init__(
        self, directory: Path, has_claims: Callable[[], bool], database_path: Path | None = None
    ) -> None:
        self.token = generate_id("process")
        self.has_claims = has_claims
        directory.mkdir(mode=0o700, exist_ok=True)
        _remove_stale_lock_files(directory)
        self.held_locks = held_locks = _HeldLocks(directory / self.token)
        # Without `database_path`, the file is the only proof of an exit, so it must outlast one.
        weakref.finalize(self, held_locks.delete_file).atexit = database_path is not None
        # At interpreter exit a tool's thread may still run, so the locks stay until the very end.
        weakref.finalize(self, held_locks.release_locks).atexit = False
        if HAS_OFD_LOCKS:
            self.token = held_locks.acquire_ofd_locks(database_path)
            _process_locks.add(self)
        else:
            held_locks.acquire_sqlite_lock()


class _HeldLocks:
    """The locks of one `ProcessLock`, whose file is at `path`. Only their process releases them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock_file: LockableFile | None = None
        self.is_held_by_child = False
        self._pid = os.getpid()
        self._release_callbacks: list[Callable[[], None]] = []

    def acquire_ofd_locks(self, database_path: Path | None) -> str:
        """Lock the file, and a byte of `database_path`. Rename it to the token, and return that."""
        file = self.lock_file = LockableFile.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self._release_callbacks.append(file.close_descriptor)
        # Earlier releases probe the file by reading it with SQLite.
        is_locked = file.try_lock(SQLITE_LOCK_BYTES, exclusive=True)
        if database_path:
            file = LockableFile.open(database_path)
            self._release_callbacks.append(file.close)
            is_locked &= file.try_lock(_compute_process_byte(self.path.name[-16:]), exclusive=True)
        if not is_locked:
            raise BlockingIOError(f"Another program holds the lock of {self.path}")
        self.path = self.path.rename(f"{self.path}_{file.inode:x}")
        return self.path.name

    def acquire_sqlite_lock(self) -> None:
        """Lock the file through SQLite, which works on every platform."""
        self.path.touch(0o600)
        connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        self._release_callbacks.append(connection.close)
        connection.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")

    def delete_file(self) -> None:
        if os.getpid() == self._pid and not self.is_held_by_child:
            with suppress(OSError):  # Windows cannot delete an open file.
                self.path.unlink()

    def release_locks(self) -> None:
        if os.getpid() == self._pid:
            for release in self._release_callbacks:
                release()
            self.delete_file()


def is_running(directory: Path, token: str, database_path: Path) -> bool:
    """Return whether process `token` holds its lock. False does not prove that it has exited."""
    if HAS_OFD_LOCKS and (match := re.fullmatch(_TOKEN_PATTERN, token)):
        return probe_lock(database_path, _compute_process_byte(match[1]))[0]
    return _is_lock_file_held(directory / Path(token).name)


def has_exited(directory: Path, token: str, database_path: Path | None = None) -> bool:
    """Return True only if process `token`, and each child that it forked in a turn, has exited.

    `directory` and `database_path` are those of the process's `ProcessLock`.
    """
    path = directory / Path(token).name
    if sys.platform == "win32":  # There, a locked file can be neither unlocked nor deleted.
        return not _is_lock_file_held(path)
    if not (HAS_OFD_LOCKS and (match := re.fullmatch(_TOKEN_PATTERN, token))):
        return False
    byte_range = _compute_process_byte(match[1]) if database_path else SQLITE_LOCK_BYTES
    try:
        is_locked, inode = probe_lock(database_path or path, byte_range)
    except OSError:
        return False
    return not is_locked and inode == int(match[2], 16) and not _is_lock_file_held(path)


def _compute_process_byte(random_hex: str) -> ByteRange:
    """Return the byte of a database that the process with `random_hex` in its token locks."""
    return ByteRange(_PROCESS_BYTES.start + int(random_hex, 16) % _PROCESS_BYTES.length)


def _is_lock_file_held(path: Path) -> bool:
    """Return whether the lock file at `path` is locked, or exists and cannot be probed."""
    try:
        if HAS_OFD_LOCKS:
            return probe_lock(path, SQLITE_LOCK_BYTES)[0]
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
            probe.execute("SELECT 1 FROM sqlite_master")
    except OSError, sqlite3.OperationalError:
        return path.exists()
    return False


def _remove_stale_lock_files(directory: Path) -> None:
    """Delete the unlocked files in `directory` that are older than `_GRACE_SECONDS`."""
    for path in directory.iterdir():
        with suppress(OSError):
            age_seconds = time.time() - path.stat().st_mtime
            if age_seconds > _GRACE_SECONDS and not _is_lock_file_held(path):
                path.unlink()


def _select_inherited_locks() -> None:
    """Before a fork, let the child inherit the lock file of each store that is running a turn."""
    for lock in _process_locks:
        if file := lock.held_locks.lock_file:
            file.is_inheritable = lock.has_claims()
            lock.held_locks.is_held_by_child |= file.is_inheritable


_process_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()
register_fork_hooks(before=_select_inherited_locks, after_in_child=_process_locks.clear)
