"""The list of sources that the command line and the terminal app show below an answer."""

from collections.abc import Iterable

from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.messages import Message, Text

_MAX_TITLE_CHARS = 100


def format_sources(messages: Iterable[Message]) -> str:
    """Return a line for each distinct page that `messages` cite, under a heading, or `""`."""
    titles_by_url = {
        citation.url: citation.title[:_MAX_TITLE_CHARS]
        for message in messages
        for part in message.parts
        if type(part) is Text
        for citation in part.citations
    }
    lines = [
        escape_to_single_line(f"[{number}] {url} {title}".rstrip())
        for number, (url, title) in enumerate(titles_by_url.items(), 1)
    ]
    return "\n".join(["Sources:", *lines]) if lines else ""
