"""Search without an index, through the methods that every `Store` has."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress

from msgspec.structs import replace

from turnkeep.errors import ConversationNotFound, IllegalTransition, StoreError, VerificationError
from turnkeep.journal.chain import Entry
from turnkeep.journal.reader import JournalReader
from turnkeep.stores.search.query import ConversationQuery, build_predicate, compute_rank
from turnkeep.stores.summary import Key, Summary

type _JournalLoader = Callable[[Key], Awaitable[list[Entry]]]


def restore_search_fields(summary: Summary, entries: list[Entry]) -> tuple[Summary, list[str]]:
    """Return `summary` with the tools and first key of the journal `entries`, and all its keys.

    A damaged journal contributes the records before the damage.
    """
    reader = JournalReader()
    with suppress(StoreError, VerificationError, IllegalTransition, AssertionError, LookupError):
        reader.fold_entries(entries)
    keys = list(reader.state.turns_by_key)
    tools = tuple(reader.state.tool_names)
    return replace(summary, tools=tools, idempotency_key=next(iter(keys), None)), keys


async def scan_summaries(
    summaries: AsyncGenerator[Summary], read_journal: _JournalLoader, query: ConversationQuery
) -> list[Summary]:
    """Select the page of `query` from `summaries`, which are newest first."""
    # A custom store may not keep `Summary.tools`, so that filter is applied to the journal.
    journal_tool = query.tool if query.waits is None else None
    is_match = build_predicate(replace(query, tool=None) if journal_tool else query)
    matches: list[Summary] = []
    async with aclosing(summaries):
        async for summary in summaries:
            if is_match(summary, summary.cursor) and await _has_tool_and_key(
                read_journal, summary, journal_tool, query.key
            ):
                matches.append(summary)
            if query.sort == "newest" and len(matches) >= query.limit:
                break
    matches.sort(key=lambda summary: compute_rank(query, summary.updated_at, summary.cursor))
    return matches[: query.limit]


async def _has_tool_and_key(
    read_journal: _JournalLoader, summary: Summary, tool: str | None, key: str | None
) -> bool:
    """Return whether the journal of `summary` has `tool` and `key`. None matches any journal."""
    if tool is None and key is None:
        return True
    try:
        restored, keys = restore_search_fields(summary, await read_journal(summary.key))
    except ConversationNotFound:
        return False
    return tool in (None, *restored.tools) and key in (None, *keys)
