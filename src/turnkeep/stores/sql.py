"""Code that the SQLite and PostgreSQL stores share."""

from typing import Any, NamedTuple

from turnkeep._internal import json_codec
from turnkeep.errors import StoreDamaged, StoreTooNew
from turnkeep.journal.chain import Entry
from turnkeep.stores.base import Key, Summary
lazy from turnkeep.policy.grants import Grant

# A query can use the partial indexes only if it repeats their condition verbatim.
ASKING_CONDITION = "(status = 'paused' OR unsettled)"

decode_summary: json_codec.Decoder[Summary] = json_codec.Decoder(Summary)
decode_grant: json_codec.Decoder[Grant] = json_codec.Decoder(Grant)


class JournalTruncated(StoreDamaged):
    """The last records of a journal were removed. `entries` are those that the read found."""

    entries: list[Entry]


class EntryRange(NamedTuple):
    """The entries of one conversation that a query should load.

    Attributes:
        key: The conversation's key.
        number: The conversation's primary key in the `conversations` table.
        after: The position after which the range starts.
        record_count: The minimum number of records that the conversation has, according to its row.
    """

    key: Key
    number: int
    after: int
    record_count: int

    def find_truncation_error(self, entries: list[Entry]) -> StoreDamaged | None:
        """Return an error if the loaded `entries` end before `record_count`, or else None.

        The hash chain cannot reveal that its last entries are missing.
        """
        last_position = entries[-1].position if entries else self.after
        if last_position >= self.record_count:
            return None
        error = JournalTruncated(
            f"Conversation {self.key.id!r} is damaged: "
            f"records {last_position + 1} to {self.record_count} were removed."
        )
        error.entries = entries
        return error


def encode_text(text: str) -> bytes:
    """Encode `text` for a binary column, preserving NUL characters and lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def build_where_clause(conditions: dict[str, Any]) -> tuple[str, list[Any]]:
    """Return a WHERE clause and its parameters, from the `conditions` whose value is not None."""
    active = {condition: value for condition, value in conditions.items() if value is not None}
    return " AND ".join(active) or "true", list(active.values())


def check_schema_version(label: object, version: int, max_version: int) -> None:
    """Raise `StoreTooNew` if the `version` of the store named `label` exceeds `max_version`."""
    if version > max_version:
        raise StoreTooNew(
            f"{label} has format {version}, but this version of Turnkeep reads formats up to "
            f"{max_version}. Upgrade Turnkeep."
        )
