"""Converts the arguments of `Agent.conversations` to a store's query."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, TypedDict

from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.validation import validate_number, validate_type
from turnkeep.errors import UsageError
from turnkeep.stores import SortOrder, Summary, WaitKind
from turnkeep.stores.search.query import TIME_FIELDS, ConversationQuery, is_sorted_by_update


class SearchOptions(TypedDict, total=False):
    """The further filters of `Agent.conversations`, and its order. None is the absence of a filter.

    Attributes:
        search: A literal phrase to find in the title, id, owner or first idempotency key. Letter
            case and repeated whitespace are ignored.
        agent: The name of the agent that started the last turn.
        tool: The name of a tool in `Summary.tools` or, with `waits`, of the call that waits.
        key: The exact idempotency key of any of the conversation's turns.
        waits: The kinds of wait, of which the conversation must have at least one.
        created_since: The earliest time of creation, inclusive. A naive time is local.
        created_before: The latest time of creation, exclusive.
        updated_since: The earliest `Summary.updated_at`, inclusive.
        updated_before: The latest `Summary.updated_at`, exclusive.
        sort: The order, by default `"newest"` first.
    """

    search: str | None
    agent: str | None
    tool: str | None
    key: str | None
    waits: Collection[WaitKind] | None
    created_since: datetime | None
    created_before: datetime | None
    updated_since: datetime | None
    updated_before: datetime | None
    sort: SortOrder


def build_query(
    owner: str | None,
    status: str | None,
    limit: int,
    before: Summary | int | None,
    options: SearchOptions,
) -> ConversationQuery:
    """Return the query for the arguments of `Agent.conversations`. None is every `owner`."""
    validate_option_names("conversations()", options, SearchOptions.__annotations__)
    fields: dict[str, Any] = dict(options)
    search = validate_type("search", fields.pop("search", None), str, optional=True)
    for name in TIME_FIELDS:
        if time := validate_type(name, fields.get(name), datetime, optional=True):
            fields[name] = time.timestamp()
    if isinstance(before, Summary):
        fields["start_after"] = before.updated_at, before.cursor
    elif before is not None:
        fields["start_after"] = 0.0, validate_number("before", before, integer=True)
    owners = None if owner is None else [owner]
    query = ConversationQuery(
        text=search or "", owners=owners, status=status, limit=limit, **fields
    )
    if isinstance(before, int) and is_sorted_by_update(query):
        raise UsageError(
            f"With sort={query.sort!r}, before must be the previous page's last Summary, "
            f"got {before!r}."
        )
    return query
