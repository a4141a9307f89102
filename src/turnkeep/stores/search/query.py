"""The description of a search, and its evaluation in Python."""

import math
from collections.abc import Callable, Collection
from typing import Literal, Self, get_args

from msgspec.structs import replace

from turnkeep._internal.validation import (
    validate_choice,
    validate_name,
    validate_number,
    validate_type,
)
from turnkeep.errors import UsageError
from turnkeep.journal.phases import SummaryStatus
from turnkeep.messages import Value
from turnkeep.stores.search.terms import (
    WaitKind,
    build_search_text,
    get_wait_kind,
    normalize_search_phrase,
)
from turnkeep.stores.summary import Summary

SortOrder = Literal["newest", "oldest", "recently_updated", "least_recently_updated"]
"""The order of a listing: by creation (the first two) or by `Summary.updated_at`."""

TIME_FIELDS = ("created_since", "created_before", "updated_since", "updated_before")


class ConversationQuery(Value, frozen=True, kw_only=True):
    """Selects one page of conversations. A conversation must match every filter that is given.

    Attributes:
        text: A literal phrase to find in the title, id, owner or first idempotency key. Letter
            case and repeated whitespace are ignored.
        owners: The tenants to list, or None for all. An empty string is the absence of an owner.
        status: The `Summary.status`.
        agent: The name of the agent that started the last turn.
        tool: The name of a tool in `Summary.tools` or, with `waits`, of the call that waits.
        key: The exact idempotency key of any of the conversation's turns.
        waits: The kinds of wait, of which the conversation must have at least one. A wait whose
            answer is unread in the mailbox still matches, but is not in `Summary.questions`.
        created_since: The earliest Unix time of creation, inclusive.
        created_before: The latest Unix time of creation, exclusive.
        updated_since: The earliest `Summary.updated_at`, inclusive.
        updated_before: The latest `Summary.updated_at`, exclusive.
        sort: The order of the results.
        limit: The maximum number of results.
        start_after: The `updated_at` and `cursor` of the previous page's last summary.
    """

    text: str = ""
    owners: Collection[str] | None = None
    status: str | None = None
    agent: str | None = None
    tool: str | None = None
    key: str | None = None
    waits: Collection[WaitKind] | None = None
    created_since: float | None = None
    created_before: float | None = None
    updated_since: float | None = None
    updated_before: float | None = None
    sort: SortOrder = "newest"
    limit: int = 100
    start_after: tuple[float, int] | None = None

    def __post_init__(self) -> None:
        validate_type("text", self.text, str)
        for owner in _validate_collection("owners", self.owners):
            validate_type("An item of owners", owner, str)
        for kind in _validate_collection("waits", self.waits):
            validate_choice("An item of waits", kind, get_args(WaitKind))
        if self.status is not None:
            validate_choice("status", self.status, get_args(SummaryStatus))
        validate_type("agent", self.agent, str, optional=True)
        for name, value in ("tool", self.tool), ("key", self.key):
            if value is not None:
                validate_name(name, value)
        for name in TIME_FIELDS:
            validate_number(name, getattr(self, name), minimum=-math.inf, optional=True)
        validate_choice("sort", self.sort, get_args(SortOrder))
        validate_number("limit", self.limit, integer=True)

    def continue_after(self, summary: Summary) -> Self:
        """Return the query for the next page.

        Args:
            summary: The last summary of the current page.
        """
        return replace(self, start_after=(summary.updated_at, summary.cursor))


def _validate_collection[T](parameter: str, value: Collection[T] | None) -> Collection[T]:
    """Return the items of `value`. A string is rejected, since it would select its characters."""
    if isinstance(value, str) or not isinstance(value, Collection | None):
        raise UsageError(f"{parameter} must be a list, a set or None, got {value!r:.80}.")
    return value or ()


def is_descending(query: ConversationQuery) -> bool:
    """Return whether `query` lists the latest conversation first."""
    return query.sort in ("newest", "recently_updated")


def is_sorted_by_update(query: ConversationQuery) -> bool:
    """Return whether `query` sorts by `Summary.updated_at`."""
    return query.sort in ("recently_updated", "least_recently_updated")


def is_plain_listing(query: ConversationQuery) -> bool:
    """Return whether `Store.summaries` alone can answer `query`."""
    has_one_owner_or_all = query.owners is None or len(query.owners) == 1
    remainder = replace(query, owners=None, status=None, start_after=None)
    return has_one_owner_or_all and remainder == ConversationQuery(limit=query.limit)


def compute_rank(query: ConversationQuery, updated_at: float, cursor: int) -> tuple[float, int]:
    """Return the sort key of a conversation, which ascends through the results of `query`."""
    time_rank = updated_at if is_sorted_by_update(query) else 0.0
    return (-time_rank, -cursor) if is_descending(query) else (time_rank, cursor)


def build_predicate(query: ConversationQuery) -> Callable[[Summary, int], bool]:
    """Return a function that tests a summary and its cursor against `query`, apart from `key`."""
    phrase = normalize_search_phrase(query.text)
    owners = None if query.owners is None else frozenset(query.owners)
    start_rank = query.start_after and compute_rank(query, *query.start_after)

    def has_tool_and_wait(summary: Summary) -> bool:
        if query.waits is None:
            return query.tool is None or query.tool in summary.tools
        return any(
            get_wait_kind(question) in query.waits and query.tool in (None, question.tool)
            for question in summary.questions
        )

    return lambda summary, cursor: (
        (owners is None or summary.owner in owners)
        and query.status in (None, summary.status)
        and query.agent in (None, summary.agent)
        and _is_in_range(summary.created_at, query.created_since, query.created_before)
        and _is_in_range(summary.updated_at, query.updated_since, query.updated_before)
        and (not start_rank or compute_rank(query, summary.updated_at, cursor) > start_rank)
        and has_tool_and_wait(summary)
        and (not phrase or phrase in build_search_text(summary))
    )


def _is_in_range(time: float, since: float | None, before: float | None) -> bool:
    return (since is None or time >= since) and (before is None or time < before)
