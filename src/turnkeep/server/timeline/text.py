"""The text that a timeline's rows show for messages, arguments and records."""

import re
from typing import Any

from msgspec.structs import asdict

from turnkeep._internal.json_codec import encode_json_text
from turnkeep.journal import record_labels, records
from turnkeep.messages import Media, Message, Text

MAX_MESSAGE_CHARS = 4000
MAX_LINE_CHARS = 300


def truncate_text(text: str, max_chars: int = MAX_LINE_CHARS) -> str:
    """Return `text`, or its first `max_chars` characters and an ellipsis."""
    return text if len(text) <= max_chars else f"{text[:max_chars]}…"


def format_message(message: Message | None) -> str:
    """Return the truncated text of `message`, with the names of its media."""
    if message is None:
        return ""
    text = ""
    for part in message.parts:
        if type(part) is Text:
            text += part.text
        elif type(part) is Media:
            text += f" [{part.name or part.media_type}] "
    return text and truncate_text(text.strip(), MAX_MESSAGE_CHARS)


def format_arguments(args: dict[str, Any]) -> str:
    """Return `args` as truncated JSON."""
    return truncate_text(encode_json_text(args))


def describe_any_record(record: records.Record) -> record_labels.LabelledText:
    """Return the description of `record`, or else the name of its type and its fields as JSON."""
    description = record_labels.describe_record(record)
    if description := description or record_labels.describe_verbose_record(record):
        return description
    fields = asdict(record)
    del fields["at"], fields["branch"]
    label = re.sub(r"\B(?=[A-Z])", " ", type(record).__name__).lower()
    return label, encode_json_text(fields) if fields else ""
