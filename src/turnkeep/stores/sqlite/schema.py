"""Opens a SQLite store: its schema, migrations, version check and error translation."""

import sqlite3
import time
from pathlib import Path
from typing import Any

from turnkeep._internal.json_codec import replace_lone_surrogates
from turnkeep.errors import StoreDamaged, StoreError
from turnkeep.stores.sql import ASKING_CONDITION, check_schema_version, encode_text

APPLICATION_ID = 0x544B4550
BUSY_TIMEOUT_SECONDS = 10.0
RECORD_ID_STRIDE = 1 << 32

# A record's id is its conversation's number times RECORD_ID_STRIDE, plus its position. One B-tree
# thus serves as both table and index, and an append touches one page.
_CREATE_TABLES = f"""
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, id TEXT NOT NULL,
    holder TEXT, status TEXT, wake_at REAL, records INTEGER NOT NULL DEFAULT 0, summary BLOB,
    UNIQUE (owner, id));
CREATE INDEX by_owner ON conversations (owner);
CREATE INDEX by_status ON conversations (status);
CREATE TABLE records (id INTEGER PRIMARY KEY, hash BLOB NOT NULL, body BLOB NOT NULL);
CREATE TABLE mail (
    conversation INTEGER NOT NULL, id TEXT NOT NULL, letter BLOB, UNIQUE (conversation, id));
CREATE INDEX unread ON mail (conversation) WHERE letter IS NOT NULL;
CREATE TABLE grants (
    id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, tool TEXT NOT NULL, body BLOB NOT NULL,
    uses INTEGER NOT NULL, revoked INTEGER NOT NULL);
CREATE INDEX by_tool ON grants (owner, tool);
CREATE TABLE budgets (name TEXT PRIMARY KEY, tokens INTEGER, cost REAL);
CREATE TABLE documents (kind TEXT, name TEXT, body BLOB, PRIMARY KEY (kind, name));
PRAGMA application_id = {APPLICATION_ID}
"""

_ADD_UNSETTLED_COLUMN = f"""
ALTER TABLE conversations ADD COLUMN unsettled INTEGER NOT NULL DEFAULT 0;
CREATE INDEX asking ON conversations (number) WHERE {ASKING_CONDITION};
CREATE INDEX asking_by_owner ON conversations (owner) WHERE {ASKING_CONDITION}
"""

_ADD_WAKE_INDEX = "CREATE INDEX by_wake_at ON conversations (wake_at) WHERE wake_at IS NOT NULL"

# A search scans the index `search`, which has every column that it filters on. `indexed_records`
# differs from `records` in a row that an earlier version wrote, before or after this migration.
# The next search indexes those rows in short transactions, so that opening a store stays quick.
_ADD_SEARCH_COLUMNS = """
ALTER TABLE conversations ADD COLUMN indexed_records INTEGER NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN created_at REAL;
ALTER TABLE conversations ADD COLUMN updated_at REAL;
ALTER TABLE conversations ADD COLUMN needs_person INTEGER;
ALTER TABLE conversations ADD COLUMN agent BLOB;
ALTER TABLE conversations ADD COLUMN tools BLOB;
ALTER TABLE conversations ADD COLUMN waits BLOB;
ALTER TABLE conversations ADD COLUMN search_text BLOB;
CREATE INDEX search ON conversations (
    updated_at, number, created_at, owner, status, agent, tools, waits, search_text)
    WHERE updated_at IS NOT NULL;
CREATE INDEX person_waits ON conversations (updated_at) WHERE needs_person;
CREATE INDEX unindexed ON conversations (number) WHERE indexed_records <> records;
CREATE TABLE turn_keys (
    conversation INTEGER NOT NULL, key TEXT NOT NULL, PRIMARY KEY (conversation, key))
    WITHOUT ROWID;
CREATE INDEX by_key ON turn_keys (key)
"""

# Never edit a released migration.
MIGRATIONS = [_CREATE_TABLES, _ADD_UNSETTLED_COLUMN, _ADD_WAKE_INDEX, _ADD_SEARCH_COLUMNS]

# Frequent checkpoints make SQLite reuse the write-ahead log instead of extending it. Syncing a
# file that has not grown takes a third less CPU time.
# On macOS, only `fullfsync` makes a sync flush the drive's cache.
_SETTINGS = """
PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA secure_delete=ON; PRAGMA wal_autocheckpoint=128
"""


class _Connection(sqlite3.Connection):
    """A connection that binds strings with lone surrogates, which SQLite rejects, as blobs.

    A blob never compares equal to text, so distinct strings stay distinct.
    """

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        try:
            return super().execute(sql, parameters)
        except UnicodeEncodeError:
            return super().execute(sql, [_make_bindable(value) for value in parameters])


def _make_bindable(value: object) -> object:
    """Return `value`, encoded as bytes if it is a string with a lone surrogate."""
    if isinstance(value, str) and replace_lone_surrogates(value) != value:
        return encode_text(value)
    return value


def decode_text(stored: str | bytes) -> str:
    """Return the string that was bound as `stored`, which may have been encoded as a blob."""
    return stored if isinstance(stored, str) else stored.decode("utf-8", "surrogatepass")


def create_connection(path: Path) -> sqlite3.Connection:
    """Return a connection to `path`, which takes no lock until its first statement."""
    return sqlite3.connect(
        path,
        isolation_level=None,
        timeout=BUSY_TIMEOUT_SECONDS,
        factory=_Connection,
        check_same_thread=False,  # A thread that forks closes it.
    )


def apply_settings(db: sqlite3.Connection) -> None:
    """Configure `db`, and read its header, which opens the `-wal` and `-shm` files."""
    db.executescript(f"{_SETTINGS}; PRAGMA schema_version")


def apply_migrations(db: sqlite3.Connection, path: Path) -> None:
    """Apply the missing migrations to the store at `path`, in the open write transaction."""
    version = read_schema_version(db, path)  # Another process may have migrated meanwhile.
    for migration in MIGRATIONS[version:]:
        for statement in migration.split(";"):  # `executescript` would end the transaction.
            db.execute(statement)
    db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def read_schema_version(db: sqlite3.Connection, path: Path) -> int:
    """Return the schema version, or 0 for an empty database. Reject a foreign or newer one."""
    application_id, version, object_count = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application_id or version or object_count):
        return 0
    if application_id != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database. Pass another path as the store.")
    check_schema_version(path, version, len(MIGRATIONS))
    return int(version)


def enter_wal_mode(db: sqlite3.Connection) -> None:
    """Switch `db` to write-ahead logging, retrying for up to `BUSY_TIMEOUT_SECONDS`."""
    # SQLite ignores the busy timeout here, and processes that start together compete for the lock.
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode=WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return


def build_busy_error(path: Path) -> StoreError:
    """Return the error for a lock on the store at `path` that was not acquired in time."""
    return StoreError(
        f"{path} stayed locked by another program for {BUSY_TIMEOUT_SECONDS:g} seconds."
    )


def translate_error(error: Exception, path: Path) -> StoreError:
    """Return the `StoreError` to report for `error`, which the store at `path` raised."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_decoding_error = not isinstance(error, sqlite3.Error | OSError)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or is_decoding_error:
        return StoreDamaged(f"{path} is damaged or is not a Turnkeep store: {error}.")
    if code == sqlite3.SQLITE_BUSY:
        return build_busy_error(path)
    return StoreError(f"Cannot use the store {path}: {error}.")
