"""Storage backends for journals, mailboxes, grants and budgets."""

import os
import re

from turnkeep.errors import UsageError
from turnkeep.stores.base import Key, Store, Summary
from turnkeep.stores.reports import (
    BackupReport,
    ErasureReport,
    KeepReason,
    ProgressCallback,
    PruneReport,
)
lazy from turnkeep.stores.memory import MemoryStore
lazy from turnkeep.stores.search.query import ConversationQuery, SortOrder
lazy from turnkeep.stores.search.terms import WaitKind
lazy from turnkeep.stores.sqlite import SqliteStore

__all__ = [
    "BackupReport",
    "ConversationQuery",
    "ErasureReport",
    "KeepReason",
    "Key",
    "MemoryStore",
    "ProgressCallback",
    "PruneReport",
    "SortOrder",
    "Store",
    "StoreLocation",
    "Summary",
    "WaitKind",
    "open_store",
]

# Treating a malformed PostgreSQL address as a path would put its password in a file name.
_MISTYPED_URL = re.compile(r"(^|/)postgres(ql)?:|\bpassword\s*=", re.IGNORECASE)


StoreLocation = str | os.PathLike[str] | Store | None
"""A SQLite file path, a `postgresql://` URL, an existing `Store`, or None for a store in memory."""


def open_store(where: StoreLocation) -> Store:
    """Return the store at a location. Nothing is opened or created until its first use.

    Args:
        where: A path selects SQLite, a `postgresql://` URL selects PostgreSQL, and None or
            `":memory:"` selects a new `MemoryStore`. A `Store` is returned unchanged.

    Raises:
        UsageError: `where` is none of these, or is a malformed URL.
        MissingExtra: `where` is a PostgreSQL URL and the `postgres` extra is not installed.
    """
    if isinstance(where, Store):
        return where
    if where is None or where == ":memory:":
        return MemoryStore()
    if not isinstance(where, str | os.PathLike) or not where:
        raise UsageError(f"store must be a file path, a postgresql:// URL or None, got {where!r}.")
    scheme, separator, remainder = os.fspath(where).partition("://")
    if not (separator or _MISTYPED_URL.search(scheme)):
        return SqliteStore(where)
    if separator and scheme.lower() in ("postgresql", "postgres"):
        # Not a lazy import: it can raise MissingExtra, which must not break `help()` on the module.
        from turnkeep.stores.postgres import PostgresStore

        return PostgresStore(f"postgresql://{remainder}")
    # The rest of the address is never quoted, because it may contain a password.
    problem = f"scheme {scheme}://" if re.fullmatch(r"[\w+]+", scheme) else "address"
    raise UsageError(f"Unsupported store {problem}. Pass a file path or a postgresql:// URL.")
