"""Copies a live store to a new file, which appears only when it is complete."""

import asyncio
import os
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import Connection

from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.json_codec import encode_json
from turnkeep.errors import StoreError, UsageError
from turnkeep.journal.mailbox_messages import RESTORED_ID_PREFIX
from turnkeep.journal.records import Restored
from turnkeep.stores.base import Key
from turnkeep.stores.reports import BackupReport
from turnkeep.stores.sqlite.schema import decode_text
from turnkeep.stores.sqlite.writer import Session

_COMPANION_SUFFIXES = ("-wal", "-shm", "-journal")
_OPEN_TURNS = "FROM conversations WHERE status IN ('running', 'paused')"


async def back_up_store(source: Path, target: Path) -> BackupReport:
    """Copy the store at `source` to the new file `target`."""
    _check_paths(source, target)
    # A separate session has its own thread and connection, so this process's turns do not wait.
    session = Session(source)
    try:
        return await session.worker.submit_read(lambda db: _write_backup(db, target))
    finally:
        await asyncio.to_thread(session.close)


def _check_paths(source: Path, target: Path) -> None:
    """Raise `UsageError` if `source` is missing, or `target` would conflict with another file."""
    if not source.exists():
        raise UsageError(f"There is no store at {source}.")
    if any(str(target) == f"{source}{suffix}" for suffix in (*_COMPANION_SUFFIXES, "-claims")):
        raise UsageError(f"{target} is a file name that the store uses. Pass another path.")
    # SQLite would apply the log of an earlier database with this name to the backup.
    for suffix in ("", *_COMPANION_SUFFIXES):
        if os.path.lexists(f"{target}{suffix}"):
            raise _build_exists_error(f"{target}{suffix}")


def _build_exists_error(path: object) -> UsageError:
    return UsageError(f"{path} exists, and a backup never overwrites. Pass a new file's path.")


def _write_backup(db: Connection, target: Path) -> BackupReport:
    """Write the snapshot that `db` reads to `target`, through a private directory beside it."""
    [(conversation_count,)] = db.execute("SELECT count(*) FROM conversations WHERE records > 0")
    select = f"SELECT owner, id {_OPEN_TURNS}"
    open_turns = [Key(*map(decode_text, row)) for row in db.execute(select)]
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".turnkeep-backup-", dir=target.parent) as name:
            snapshot_path = Path(name, "snapshot")
            snapshot_path.touch(0o600)
            _copy_pages(db, snapshot_path)
            _publish_file(snapshot_path, target)
        _sync_directory(target.parent)
        return BackupReport(str(target), target.stat().st_size, conversation_count, open_turns)
    except (OSError, sqlite3.OperationalError) as error:
        raise StoreError(f"Cannot write the backup {target}: {error}.") from error


def _copy_pages(db: Connection, path: Path) -> None:
    """Durably copy `db` to the empty file `path`, release its claims and mark its open turns."""
    with closing(sqlite3.connect(path, isolation_level=None)) as copy:
        copy.execute("PRAGMA fullfsync = ON")
        db.backup(copy)
        # Leaving WAL mode puts the changes into the file itself, and a failure raises an error.
        copy.execute("PRAGMA journal_mode = DELETE")
        marker = (generate_id(RESTORED_ID_PREFIX), encode_json(Restored(time.time())))
        copy.execute(f"INSERT INTO mail SELECT number, ?, ? {_OPEN_TURNS}", marker)
        copy.executescript(
            "DELETE FROM conversations WHERE records = 0;"
            "UPDATE conversations SET holder = NULL WHERE holder IS NOT NULL;"
            "PRAGMA journal_mode = WAL"
        )


def _publish_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, or raise `UsageError` if `target` exists."""
    # `os.link` would do this in one step, but some backup media do not support hard links.
    try:
        target.touch(0o600, exist_ok=False)
    except FileExistsError:
        raise _build_exists_error(target) from None
    source.replace(target)


def _sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path` to disk, on the systems that support it."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
