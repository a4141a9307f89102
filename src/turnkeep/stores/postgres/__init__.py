"""A store in PostgreSQL, which processes on many machines can share."""

from importlib.util import find_spec

from turnkeep.errors import MissingExtra

if not find_spec("psycopg"):
    raise MissingExtra("A PostgreSQL store", "postgres")

from turnkeep.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
