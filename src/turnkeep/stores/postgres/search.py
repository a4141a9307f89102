"""Searches a PostgreSQL store, and indexes the conversations that an earlier version wrote."""

from turnkeep.stores import search_statement
from turnkeep.stores.base import Key, Summary
from turnkeep.stores.postgres import queries
from turnkeep.stores.postgres.lease import ProcessLease
from turnkeep.stores.postgres.schema import Connection, escape_name
from turnkeep.stores.search.query import ConversationQuery
from turnkeep.stores.search_columns import IndexUpdate, SearchColumns, build_index_update
from turnkeep.stores.sql import EntryRange

_DIALECT = search_statement.Dialect("%s", "position(? IN {}) > 0", "turnkeep.", escape_name)
_INDEX_BATCH_SIZE = 100

# The planner can still use an index, through a bitmap scan.
_SCAN_IN_PHYSICAL_ORDER = "SET LOCAL enable_seqscan = on; SET LOCAL enable_indexscan = off"
_SELECT_UNINDEXED = """
SELECT number, summary, records FROM turnkeep.conversations
WHERE NOT is_indexed AND summary IS NOT NULL ORDER BY number LIMIT %s
"""
# The rows are locked in the same order as in a commit.
_LOCK_CONVERSATIONS = """
SELECT FROM turnkeep.conversations WHERE number = ANY (%s::bigint[]) ORDER BY owner, id FOR UPDATE
"""
_UPDATE_INDEX = f"""
WITH updated AS (
    UPDATE turnkeep.conversations SET is_indexed = true, summary = %s,
    {", ".join(f"{name} = %s" for name in SearchColumns._fields)}
    WHERE number = %s AND summary = %s RETURNING number)
INSERT INTO turnkeep.turn_keys SELECT number, unnest(%s::text[]) FROM updated
ON CONFLICT DO NOTHING
"""


def search_summaries(
    db: Connection, lease: ProcessLease, query: ConversationQuery
) -> list[Summary]:
    """Return the page that `query` selects. `lease` determines which claims are live."""
    rows = []
    if not search_statement.has_selective_index(query):
        window_select = search_statement.build_window_select(query, _DIALECT)
        rows = db.execute(*window_select, prepare=False).fetchall()
    if len(rows) < query.limit:
        select = search_statement.build_select(query, _DIALECT, "turnkeep.conversations")
        with db.transaction():
            if not search_statement.has_selective_index(query):
                db.execute(_SCAN_IN_PHYSICAL_ORDER, prepare=False)
            rows = db.execute(*select, prepare=False).fetchall()
    where = f"number = ANY (%s::bigint[]) {search_statement.build_order_clause(query)}"
    return queries.select_summaries(db, lease, where, [number for (number,) in rows])


def index_next_batch(db: Connection) -> bool:
    """Index a batch of the conversations whose search columns are outdated, if there are any."""
    rows = db.execute(_SELECT_UNINDEXED, (_INDEX_BATCH_SIZE,), binary=True).fetchall()
    if not rows:
        return False
    ranges = [EntryRange(Key("", ""), number, 0, record_count) for number, _, record_count in rows]
    journals = queries.select_entries(db, ranges)
    updates = [
        build_index_update(number, summary, entries if isinstance(entries, list) else [])
        for (number, summary, _), entries in zip(rows, journals.values(), strict=True)
    ]
    with db.transaction():
        db.execute(_LOCK_CONVERSATIONS, (list(journals),))
        db.cursor().executemany(_UPDATE_INDEX, map(_build_parameters, updates))
    return True


def _build_parameters(update: IndexUpdate) -> tuple[object, ...]:
    """Return the parameters of `_UPDATE_INDEX` for `update`."""
    keys = list(map(escape_name, update.keys))
    return update.new_summary, *update.columns, update.number, update.old_summary, keys
