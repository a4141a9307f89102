"""The cursors with which HTTP clients page through a search."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Query
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from turnkeep.errors import UsageError
from turnkeep.stores import ConversationQuery, Store, Summary
from turnkeep.stores.search.query import is_sorted_by_update

SCAN_BATCH_SIZE = 500

_UPDATE_CURSOR_PATTERN = r"^-?[0-9]{1,20}\.[0-9]{1,20}~[0-9]{1,15}$"

CursorQuery = Annotated[
    Annotated[int, Field(ge=1, le=2**53)]
    | Annotated[str, Field(pattern=_UPDATE_CURSOR_PATTERN)]
    | None,
    Query(description="The `next` cursor of the previous page, which had the same `sort`."),
]


class SummaryPage(Struct):
    """One page of conversations. `next` is the cursor of the following page, or null on the last.

    The cursor is an integer in an order of creation, and a string in an order of update.
    """

    items: list[Summary]
    next: int | str | None


async def load_summary_page(
    store: Store, query: ConversationQuery, before: int | str | None
) -> SummaryPage:
    """Return the page of `query` that follows the cursor `before`, or the first if that is None."""
    start_after = None if before is None else _decode_cursor(query, before)
    summaries = await store.search_summaries(
        replace(query, limit=query.limit + 1, start_after=start_after)
    )
    return _build_page(query, summaries)


async def scan_summary_page(
    store: Store,
    query: ConversationQuery,
    before: int | str | None,
    predicate: Callable[[Summary], bool],
) -> SummaryPage:
    """Return the page of `query` after `before`, of the summaries that also satisfy `predicate`."""
    batch_query = replace(query, limit=SCAN_BATCH_SIZE)
    matches: list[Summary] = []
    while True:
        batch = await load_summary_page(store, batch_query, before)
        matches += filter(predicate, batch.items)
        before = batch.next
        if before is None or len(matches) > query.limit:
            return _build_page(query, matches)


def _build_page(query: ConversationQuery, summaries: list[Summary]) -> SummaryPage:
    """Return the first `query.limit` of `summaries`, with a cursor if there are more."""
    items = summaries[: query.limit]
    return SummaryPage(items, _encode_cursor(query, items[-1]) if items != summaries else None)


def _encode_cursor(query: ConversationQuery, summary: Summary) -> int | str:
    if is_sorted_by_update(query):
        return f"{float(summary.updated_at)!r}~{summary.cursor}"
    return summary.cursor


def _decode_cursor(query: ConversationQuery, cursor: int | str) -> tuple[float, int]:
    if isinstance(cursor, str) != is_sorted_by_update(query):
        raise UsageError(f"before={cursor} is not a cursor of sort={query.sort}.")
    updated_at, _, number = str(cursor).rpartition("~")
    return float(updated_at or 0), int(number)
