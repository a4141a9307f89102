"""What the app reads from a directory's earlier conversations: prompts, and labels for a menu.

The prompt history has no file of its own, so deleting a conversation deletes its prompts.
"""

import time
from collections import Counter
from collections.abc import Sequence

from turnkeep import wait
from turnkeep._internal.terminal_text import format_count
from turnkeep.assistant import current_user
from turnkeep.driver import ShellObservation
from turnkeep.journal import chain, records
from turnkeep.stores import Store, Summary

_MAX_PROMPT_COUNT = 200
_MAX_RECORD_COUNT = 20_000


def _read_records(store: Store, summary: Summary) -> list[records.Record]:
    """Return the records of the root branch of the conversation `summary`."""
    all_records = map(chain.decode_entry, wait(store.read(summary.key)))
    return [record for record in all_records if not record.branch]


def _get_typed_text(record: records.Record) -> str:
    """Return the message or the `!command` that the user typed to cause `record`, or ""."""
    match record:
        case records.TurnStarted(untrusted="") if record.prompt:
            return record.prompt.text
        case records.MessageAdded(kind="steer"):
            return record.message.text
        case records.MessageAdded() if shell := ShellObservation.from_message(record.message):
            return f"!{shell.source}"
    return ""


def load_prompts(store: Store, summaries: Sequence[Summary]) -> list[str]:
    """Return the latest prompts of the conversations `summaries` (newest first), oldest first."""
    typed: list[tuple[float, str]] = []
    record_count = 0
    for summary in summaries:
        if len(typed) >= _MAX_PROMPT_COUNT or record_count >= _MAX_RECORD_COUNT:
            break
        record_count += summary.records
        typed += [
            (record.at, text)
            for record in _read_records(store, summary)
            if (text := _get_typed_text(record))
        ]
    return [text for _, text in sorted(typed)][-_MAX_PROMPT_COUNT:]


def build_labels(store: Store, summaries: Sequence[Summary]) -> list[str]:
    """Return a distinct menu label for each of `summaries`."""
    title_counts = Counter(summary.title[:44] for summary in summaries)
    labels = []
    for summary in summaries:
        title = summary.title[:44]
        details = (
            [] if summary.status == "completed" else [current_user.get_display_status(summary)]
        )
        if title_counts[title] > 1 or not title:
            own_records = _read_records(store, summary)
            turn_count = sum(type(record) is records.TurnStarted for record in own_records)
            is_fork = any(type(record) is records.Forked for record in own_records)
            details += ["rewound"] * is_fork + [format_count(turn_count, "turn"), summary.id[-4:]]
            title = title[:28] or "No message"
        timestamp = time.strftime("%b %d %H:%M", time.localtime(summary.updated_at))
        labels.append(f"{timestamp}  {title}" + (f"  ({', '.join(details)})" if details else ""))
    return labels
