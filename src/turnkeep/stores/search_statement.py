"""Translates a `ConversationQuery` to SQL. The user's values are passed only as parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

from turnkeep.stores.search.query import ConversationQuery, is_descending, is_sorted_by_update
from turnkeep.stores.search.terms import PERSON_WAIT_KINDS, normalize_search_phrase
from turnkeep.stores.sql import encode_text

WINDOW_ROW_COUNT = 2000


class Dialect(NamedTuple):
    """The differences between the databases.

    Attributes:
        placeholder: The marker of a parameter.
        contains: A condition that the bytes of the column `{}` contain the parameter `?`.
        table_prefix: The qualifier of a table's name.
        encode_name: Returns an owner or key as it is stored.
    """

    placeholder: str
    contains: str
    table_prefix: str
    encode_name: Callable[[str], str]


def is_limited_to_person_waits(query: ConversationQuery) -> bool:
    """Return whether every match of `query` is in the partial index on `needs_person`."""
    return query.waits is not None and PERSON_WAIT_KINDS.issuperset(query.waits)


def has_selective_index(query: ConversationQuery) -> bool:
    """Return whether an index has little more than the matches of `query`."""
    return query.key is not None or is_limited_to_person_waits(query)


def build_order_clause(query: ConversationQuery) -> str:
    """Return the ORDER BY clause of `query`, which is a total order."""
    direction = "DESC" if is_descending(query) else "ASC"
    time_term = f"updated_at {direction}, " if is_sorted_by_update(query) else ""
    return f"ORDER BY {time_term}number {direction}"


def build_select(query: ConversationQuery, dialect: Dialect, source: str) -> tuple[str, list[Any]]:
    """Return the SELECT of the numbers on the page of `query` from `source`, and its parameters."""
    condition, values = _build_conditions(query, dialect)
    clauses = f"WHERE {condition} {build_order_clause(query)} LIMIT {dialect.placeholder}"
    return f"SELECT number FROM {source} {clauses}", [*values, query.limit]


def build_window_select(query: ConversationQuery, dialect: Dialect) -> tuple[str, list[Any]]:
    """Return `build_select` over only the next `WINDOW_ROW_COUNT` rows in the order of `query`.

    Reading rows in that order ends early if matches are common. If they are rare, it takes twice as
    long as reading all rows in their physical order, so a store does that after a short page.
    """
    position = ConversationQuery(sort=query.sort, start_after=query.start_after)
    condition, window_values = _build_conditions(position, dialect)
    window = (
        f"(SELECT * FROM {dialect.table_prefix}conversations WHERE {condition}"
        f" {build_order_clause(query)} LIMIT {WINDOW_ROW_COUNT}) AS next_rows"
    )
    select, values = build_select(query, dialect, window)
    return select, window_values + values


def _build_conditions(query: ConversationQuery, dialect: Dialect) -> tuple[str, list[Any]]:
    """Return the WHERE condition of `query` on the `conversations` table, and its parameters."""
    conditions = ["updated_at IS NOT NULL"]  # A row has no summary before its first commit.
    values: list[Any] = []

    def add_condition(condition: str, *parameters: Any) -> None:
        conditions.append(condition)
        values.extend(parameters)

    def add_substring_condition(column: str, substrings: list[str]) -> None:
        alternatives = " OR ".join([dialect.contains.format(column)] * len(substrings))
        add_condition(f"({alternatives or 'false'})", *map(encode_text, substrings))

    if query.owners is not None:
        placeholders = ", ".join("?" * len(query.owners)) or "NULL"
        add_condition(f"owner IN ({placeholders})", *map(dialect.encode_name, query.owners))
    if query.key is not None:
        select = f"SELECT conversation FROM {dialect.table_prefix}turn_keys WHERE key = ?"
        add_condition(f"number IN ({select})", dialect.encode_name(query.key))
    comparisons = {
        "status = ?": query.status,
        "agent = ?": None if query.agent is None else encode_text(query.agent),
        "created_at >= ?": query.created_since,
        "created_at < ?": query.created_before,
        "updated_at >= ?": query.updated_since,
        "updated_at < ?": query.updated_before,
    }
    for comparison, value in comparisons.items():
        if value is not None:
            add_condition(comparison, value)
    if query.start_after:
        operator = "<" if is_descending(query) else ">"
        if is_sorted_by_update(query):
            add_condition(f"(updated_at, number) {operator} (?, ?)", *query.start_after)
        else:
            add_condition(f"number {operator} ?", query.start_after[1])
    if is_limited_to_person_waits(query):
        add_condition("needs_person")
    if query.waits is not None:
        tool_suffix = "" if query.tool is None else f"{query.tool}\n"
        add_substring_condition("waits", [f"\n{kind} {tool_suffix}" for kind in set(query.waits)])
    elif query.tool is not None:
        add_substring_condition("tools", [f"\n{query.tool}\n"])
    if phrase := normalize_search_phrase(query.text):
        add_substring_condition("search_text", [phrase])
    return " AND ".join(conditions).replace("?", dialect.placeholder), values
