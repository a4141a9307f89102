"""Live output of a running turn: the answer on stdout, and progress on stderr."""

import sys
from collections.abc import Sequence

from turnkeep import events
from turnkeep._internal.terminal_text import escape_to_single_line, printable
from turnkeep.cli import formatting
from turnkeep.cli.output import print_stderr, write_text

_MAX_CALL_CHARS = 200
_MAX_RESULT_CHARS = 100


class ProgressPrinter:
    """Prints a turn's events as they arrive.

    Args:
        stream_text: Write text deltas to stdout. Use it only for a terminal, because the reader of
            a pipe cannot discard text that a retry invalidates.
        quiet: Omit the progress lines.
    """

    def __init__(self, *, stream_text: bool, quiet: bool) -> None:
        self._stream_text = stream_text
        self._quiet = quiet
        self._streamed_chunks: list[str] = []
        self._is_mid_line = False

    def has_streamed(self, text: str) -> bool:
        """Return whether the text streamed so far ends with `text`."""
        return "".join(self._streamed_chunks).endswith(text)

    def print_event(self, event: events.Event, path: Sequence[str] = ()) -> None:
        """Print `event`. `path` names the delegates that it came from, outermost first."""
        if isinstance(event, events.DelegateEvent):
            self.print_event(event.event, event.path[1:] or event.path)
        elif isinstance(event, events.TextDelta):
            if self._stream_text and event.text and not path:
                write_text(sys.stdout, printable(event.text))
                self._streamed_chunks.append(event.text)
                self._is_mid_line = not event.text.endswith("\n")
        elif line := _format_event(event):
            self.end_line()
            if not self._quiet:
                print_stderr(
                    "  " + "".join(f"[{escape_to_single_line(name)}] " for name in path) + line
                )

    def end_line(self) -> None:
        """Terminate the streamed line on stdout, if it is incomplete."""
        if self._is_mid_line:
            write_text(sys.stdout, "\n")
            self._is_mid_line = False


def _format_event(event: events.Event) -> str:
    """Return the progress line for `event`, or "" if it has none."""
    match event:
        case events.ToolCallStarted():
            call_text = formatting.format_call(event.tool, event.args)
            return (
                f"> {call_text}"
                if len(call_text) <= _MAX_CALL_CHARS
                else f"> {call_text[:_MAX_CALL_CHARS]}..."
            )
        case events.ToolCallFinished():
            outcome = "" if event.outcome == "ran" else f" {event.outcome.replace('_', ' ')}"
            result_text = formatting.truncate_to_line(event.content, _MAX_RESULT_CHARS)
            return f"< {escape_to_single_line(event.tool)}{outcome}: {result_text}"
        case events.WebSearchFinished():
            queries = formatting.truncate_to_line("; ".join(event.queries), _MAX_CALL_CHARS)
            return f"> web search: {queries}"
        case events.RetryScheduled():
            discard_note = " The text above is discarded." if event.discard else ""
            message = formatting.truncate_to_line(event.message, 300)
            return f"{message} Retrying in {event.delay:.1f} s.{discard_note}"
        case events.ReviewFinished():
            return (
                f"{event.stage} review by {escape_to_single_line(event.reviewer)}: {event.verdict}"
            )
        case events.AnswerSentBack():
            diagnosis = formatting.truncate_to_line(event.diagnosis, 300)
            return f"The answer was returned for revision: {diagnosis}"
        case events.AgentChanged():
            return f"Handed off to {event.agent}."
        case events.ContextCompacted():
            return f"Compacted from {event.tokens_before:,} to {event.tokens_after:,} tokens."
        case events.Notice():
            return escape_to_single_line(event.message)
    return ""
