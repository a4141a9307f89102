"""Deletes conversations, documents and grants in bulk. Each function is idempotent."""

from collections.abc import Sequence

from turnkeep.stores.base import Key
from turnkeep.stores.postgres import queries
from turnkeep.stores.postgres.lease import ProcessLease
from turnkeep.stores.postgres.schema import Connection, escape_name
from turnkeep.stores.retention.store import Deletion
from turnkeep.stores.sql import encode_text

# The rows are locked in the same order as in a commit. The locks exclude claims and posts.
_LOCK_CONVERSATIONS = """
SELECT number, holder, records FROM turnkeep.conversations WHERE number = ANY (%s::bigint[])
ORDER BY owner, id FOR UPDATE
"""
_DELETE_CONVERSATIONS = """
WITH records AS (DELETE FROM turnkeep.records WHERE conversation = ANY (%(numbers)s::bigint[])),
mail AS (DELETE FROM turnkeep.mail WHERE conversation = ANY (%(numbers)s::bigint[]))
DELETE FROM turnkeep.conversations WHERE number = ANY (%(numbers)s::bigint[])
"""
_INSERT_DOCUMENT = (
    "INSERT INTO turnkeep.documents VALUES (%s, %s, %s, %s, %s, '') ON CONFLICT DO NOTHING"
)
# The planner's statistics hold sample values, which ANALYZE replaces.
_VACUUM = """
VACUUM (ANALYZE) turnkeep.conversations, turnkeep.records, turnkeep.mail, turnkeep.grants,
turnkeep.documents, turnkeep.turn_keys
"""


def delete_conversations(
    db: Connection, lease: ProcessLease, deletions: list[Deletion]
) -> set[Key]:
    """Apply each of `deletions` whose conditions hold, and return the keys that no longer exist.

    `lease` determines which claims are live.
    """
    deletions_by_number = {deletion.number: deletion for deletion in deletions}
    with db.transaction():
        rows = db.execute(_LOCK_CONVERSATIONS, (list(deletions_by_number),)).fetchall()
        mailboxes = queries.select_mailboxes(db, [number for number, _, _ in rows])
        live_holders = lease.filter_live_holders(db, {holder for _, holder, _ in rows if holder})
        accepted = [
            deletions_by_number[number]
            for number, holder, record_count in rows
            if holder not in live_holders
            if deletions_by_number[number].matches_version(
                record_count, set(mailboxes.get(number, ()))
            )
        ]
        db.execute(_DELETE_CONVERSATIONS, {"numbers": [deletion.number for deletion in accepted]})
        tombstone_rows = [
            (escape_name(kind), escape_name(name), encode_text(kind), encode_text(name), body)
            for deletion in accepted
            for kind, name, body in deletion.tombstones
        ]
        db.cursor().executemany(_INSERT_DOCUMENT, tombstone_rows)
    # An earlier attempt, whose response was lost, may have deleted the rows that were not found.
    select = f"SELECT FROM turnkeep.conversations WHERE {queries.BY_KEY}"
    missing_keys = [
        deletions_by_number[number].key
        for number in deletions_by_number.keys() - {number for number, _, _ in rows}
    ]
    return {deletion.key for deletion in accepted} | {
        key for key in missing_keys if not db.execute(select, queries.escape_key(key)).rowcount
    }


def delete_documents(db: Connection, addresses: Sequence[tuple[str, str]]) -> None:
    """Delete the documents whose kind and name are in `addresses`."""
    with db.transaction():
        db.cursor().executemany(
            "DELETE FROM turnkeep.documents WHERE kind = %s AND name = %s",
            [(escape_name(kind), escape_name(name)) for kind, name in addresses],
        )


def delete_owner_rows(db: Connection, lease: ProcessLease, owner: str) -> str | None:
    """Delete the grants and the abandoned empty conversations of `owner`.

    Returns the id of a conversation of `owner` that remains, or None.
    """
    stored_owner = escape_name(owner)
    db.execute("DELETE FROM turnkeep.grants WHERE owner = %s", (stored_owner,))
    lease.record_exited_local_processes(db)
    db.execute(
        "DELETE FROM turnkeep.conversations"
        " WHERE owner = %s AND records = 0 AND NOT turnkeep.is_alive(holder, %s)",
        (stored_owner, lease.duration),
    )
    select = "SELECT id FROM turnkeep.conversations WHERE owner = %s LIMIT 1"
    row = db.execute(select, (stored_owner,)).fetchone()
    return str(row[0]) if row else None


def vacuum_tables(db: Connection) -> None:
    """Make the space of deleted rows reusable. This blocks neither readers nor writers."""
    db.execute(_VACUUM, prepare=False)
