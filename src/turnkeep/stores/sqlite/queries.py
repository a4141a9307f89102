"""Shared queries. Each runs on the store's worker thread, inside a transaction."""

from collections.abc import Callable
from sqlite3 import Connection, Cursor
from typing import Any

from msgspec.structs import replace

from turnkeep.errors import ConversationNotFound
from turnkeep.journal.chain import Entry
from turnkeep.stores.base import Key, Mailbox, Summary, add_listing_fields
from turnkeep.stores.sql import EntryRange, decode_grant, decode_summary
from turnkeep.stores.sqlite.schema import RECORD_ID_STRIDE, decode_text
lazy from turnkeep.policy.grants import Grant

HAS_MAIL = "EXISTS (SELECT 1 FROM mail WHERE conversation = number AND letter IS NOT NULL)"
BY_KEY = "owner = ? AND id = ?"


def find_conversation(
    db: Connection, key: Key, *, must_exist: bool = True
) -> tuple[int, str | None, int]:
    """Return the number, the claim holder and the minimum record count of conversation `key`.

    If it has no row, the result is `(0, None, 0)`. With `must_exist`, a conversation without
    records raises `ConversationNotFound`.
    """
    select = f"SELECT number, holder, records FROM conversations WHERE {BY_KEY}"
    number, holder, record_count = db.execute(select, key).fetchone() or (0, None, 0)
    if must_exist and not record_count:
        raise ConversationNotFound(key.id)
    return number, holder, record_count


def compute_record_id_bounds(number: int, after: int = 0) -> tuple[int, int]:
    """Return exclusive bounds on the record ids of conversation `number` after position `after`."""
    return number * RECORD_ID_STRIDE + min(after, RECORD_ID_STRIDE), (number + 1) * RECORD_ID_STRIDE


def select_entries(db: Connection, entry_range: EntryRange) -> list[Entry]:
    """Return the entries in `entry_range`. Raises `StoreDamaged` if the last ones are missing."""
    select = (
        f"SELECT id % {RECORD_ID_STRIDE}, CAST(hash AS BLOB), CAST(body AS BLOB) FROM records"
        " WHERE id > ? AND id < ? ORDER BY id"
    )
    bounds = compute_record_id_bounds(entry_range.number, entry_range.after)
    entries = list(map(Entry._make, db.execute(select, bounds)))
    if error := entry_range.find_truncation_error(entries):
        raise error
    return entries


def delete_conversation_rows(db: Connection, number: int) -> None:
    """Delete the records, the mail, the keys and the summary of conversation `number`."""
    db.execute("DELETE FROM records WHERE id > ? AND id < ?", compute_record_id_bounds(number))
    db.execute("DELETE FROM mail WHERE conversation = ?", (number,))
    db.execute("DELETE FROM turn_keys WHERE conversation = ?", (number,))
    db.execute("DELETE FROM conversations WHERE number = ?", (number,))


def collect_bodies_by_name(rows: Cursor) -> dict[str, bytes]:
    """Return the (name, body) `rows` as a dict, decoding the names that are stored as bytes."""
    return {decode_text(name): body for name, body in rows}


def select_mailbox(db: Connection, number: int) -> Mailbox:
    """Return the unread messages of conversation `number`."""
    select = (
        "SELECT id, letter FROM mail WHERE conversation = ? AND letter IS NOT NULL ORDER BY rowid"
    )
    return collect_bodies_by_name(db.execute(select, (number,)))


def select_summaries(
    db: Connection, is_held: Callable[[int, str | None], bool], where: str, *values: Any
) -> list[Summary]:
    """Return the summaries that match the SQL `where`, whose parameters are `values`.

    `is_held` takes a conversation's number and holder, and says whether that claim is live.
    """
    select = f"SELECT number, summary, holder, {HAS_MAIL} FROM conversations"
    rows = db.execute(f"{select} WHERE summary IS NOT NULL AND {where}", values).fetchall()
    summaries = []
    for number, body, holder, has_mail in rows:
        mailbox = select_mailbox(db, number) if has_mail else {}
        stored = decode_summary(body)
        summaries.append(
            add_listing_fields(stored, number, mailbox, is_held=is_held(number, holder))
        )
    return summaries


def select_grants(db: Connection, where: str, *values: Any) -> list[Grant]:
    """Return the grants that match the SQL `where` with parameters `values`, oldest first."""
    select = f"SELECT CAST(body AS BLOB), uses, revoked FROM grants WHERE {where} ORDER BY rowid"
    return [
        replace(decode_grant(body), uses=uses, revoked=bool(revoked))
        for body, uses, revoked in db.execute(select, values)
    ]
