"""The search columns of the `conversations` table, which both SQL stores write with a summary.

They hold bytes, so that matching depends on neither the database's encoding nor its locale.
"""

from contextlib import suppress
from typing import NamedTuple

from turnkeep._internal import json_codec
from turnkeep.journal.chain import Entry
from turnkeep.stores.base import Summary
from turnkeep.stores.search.terms import PERSON_WAIT_KINDS, build_search_text, get_wait_kind
from turnkeep.stores.sql import decode_summary, encode_text
lazy from turnkeep.stores.search.scan import restore_search_fields


class SearchColumns(NamedTuple):
    """The values of the search columns, which have the names of these fields.

    Attributes:
        tools: Each tool's name, between newlines.
        waits: Each wait's kind, a space and its tool's name, between newlines.
        needs_person: Whether one of `waits` is in `PERSON_WAIT_KINDS`.
    """

    created_at: float = 0.0
    updated_at: float = 0.0
    needs_person: bool = False
    agent: bytes = b""
    tools: bytes = b""
    waits: bytes = b""
    search_text: bytes = b""


def build_search_columns(summary: Summary) -> SearchColumns:
    """Return the column values for `summary`."""
    waits = {(get_wait_kind(question), question.tool) for question in summary.questions}
    return SearchColumns(
        summary.created_at,
        summary.updated_at,
        any(kind in PERSON_WAIT_KINDS for kind, _ in waits),
        encode_text(summary.agent),
        encode_text("\n".join(("", *summary.tools, ""))),
        encode_text("\n".join(("", *map(" ".join, waits), ""))),
        encode_text(build_search_text(summary)),
    )


class IndexUpdate(NamedTuple):
    """The values that index conversation `number`, provided that it still has `old_summary`."""

    number: int
    old_summary: bytes
    new_summary: bytes
    columns: SearchColumns
    keys: list[str]


def build_index_update(number: int, stored_summary: bytes, entries: list[Entry]) -> IndexUpdate:
    """Return the update for a conversation that an earlier version wrote, from its `entries`."""
    with suppress(ValueError):  # One damaged summary must not fail every search.
        summary, keys = restore_search_fields(decode_summary(stored_summary), entries)
        new_summary = json_codec.encode_json(summary)
        return IndexUpdate(number, stored_summary, new_summary, build_search_columns(summary), keys)
    return IndexUpdate(number, stored_summary, stored_summary, SearchColumns(), [])
