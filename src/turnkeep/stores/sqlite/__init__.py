"""A store in one SQLite file, which the processes of one machine can share."""

from turnkeep.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
