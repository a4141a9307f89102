"""Searches a SQLite store, and indexes the conversations that an earlier version wrote."""

from collections.abc import Callable
from sqlite3 import Connection

from turnkeep.stores import search_statement
from turnkeep.stores.base import Key, Summary
from turnkeep.stores.search.query import ConversationQuery, is_sorted_by_update
from turnkeep.stores.search_columns import IndexUpdate, SearchColumns, build_index_update
from turnkeep.stores.sql import EntryRange
from turnkeep.stores.sqlite import queries

_DIALECT = search_statement.Dialect("?", "instr({}, ?)", "", str)
_COVERING_INDEX = "INDEXED BY search"
_INDEX_BATCH_SIZE = 200
_MAX_SELECTIVE_ROW_COUNT = 5000

_UPDATE_INDEX = f"""
UPDATE conversations SET indexed_records = records, summary = ?,
{", ".join(f"{name} = ?" for name in SearchColumns._fields)} WHERE number = ? AND summary = ?
"""


def search_summaries(
    db: Connection, is_held: Callable[[int, str | None], bool], query: ConversationQuery
) -> list[Summary]:
    """Return the page that `query` selects. `is_held` is that of `queries.select_summaries`."""
    index = _choose_index(db, query)
    rows = []
    if index == _COVERING_INDEX and not is_sorted_by_update(query):  # The index has that order.
        rows = db.execute(*search_statement.build_window_select(query, _DIALECT)).fetchall()
    if len(rows) < query.limit:
        select, values = search_statement.build_select(query, _DIALECT, f"conversations {index}")
        rows = db.execute(select, values).fetchall()
    order = search_statement.build_order_clause(query)
    where = f"number IN (SELECT value FROM json_each(?)) {order}"
    return queries.select_summaries(db, is_held, where, str([number for (number,) in rows]))


def _choose_index(db: Connection, query: ConversationQuery) -> str:
    """Return the index clause for `query`.

    The planner has no statistics, so it would visit the table row of every conversation of a large
    owner or a common status. Scanning the covering index `search` takes a third of that time.
    """
    if query.key is not None:
        return "NOT INDEXED"  # This still allows lookups by number.
    if search_statement.is_limited_to_person_waits(query):
        return "INDEXED BY person_waits"
    if query.owners and len(query.owners) <= _MAX_SELECTIVE_ROW_COUNT:
        placeholders = ", ".join("?" * len(query.owners))
        select = f"SELECT 1 FROM conversations WHERE owner IN ({placeholders}) LIMIT 1 OFFSET ?"
        if not db.execute(select, (*query.owners, _MAX_SELECTIVE_ROW_COUNT)).fetchall():
            return "INDEXED BY by_owner"
    return _COVERING_INDEX


def read_index_updates(db: Connection) -> list[IndexUpdate]:
    """Return the updates for a batch of the conversations whose search columns are outdated."""
    select = (
        "SELECT number, summary FROM conversations INDEXED BY unindexed"
        " WHERE indexed_records <> records AND summary IS NOT NULL LIMIT ?"
    )
    return [
        # With a `record_count` of 0, a truncated journal is indexed as far as it goes.
        build_index_update(
            number, summary, queries.select_entries(db, EntryRange(Key("", ""), number, 0, 0))
        )
        for number, summary in db.execute(select, (_INDEX_BATCH_SIZE,)).fetchall()
    ]


def write_index_updates(db: Connection, updates: list[IndexUpdate]) -> None:
    """Apply each of `updates` whose conversation has not changed since it was read."""
    for update in updates:
        values = update.new_summary, *update.columns, update.number, update.old_summary
        if db.execute(_UPDATE_INDEX, values).rowcount:
            for key in update.keys:
                db.execute("INSERT OR IGNORE INTO turn_keys VALUES (?, ?)", (update.number, key))
