"""The entries of the log view. An entry is rendered only when it becomes visible."""

import re
from itertools import islice
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.text import Text
from textual.strip import Strip

from turnkeep._internal.terminal_text import format_count
from turnkeep.messages import Outcome
from turnkeep.terminal import calls, palette
from turnkeep.terminal.rendering import (
    Indented,
    SafeMarkdown,
    render_diff_rows,
    render_plain_text,
    split_markdown_blocks,
)

_FENCE = re.compile(r"(?:```+[^`\n]*|~~~.*)\n")
_CODE_CHUNK_LINES = 60
_MAX_CHARS = 100_000
_MAX_OUTPUT_ROWS = 4
_MAX_DIFF_ROWS = 16
_MAX_EXPANDED_ROWS = 2_000
# Maps an outcome (None while the call runs) to its symbol, color and label.
_OUTCOME_MARKERS: frozendict[Outcome | None, tuple[str, str, str]] = frozendict(
    {
        None: ("○", palette.ACCENT, ""),
        "ran": ("✓", palette.SUCCESS, ""),
        "failed": ("✗", palette.ERROR, ""),
        "denied": ("⊘", palette.WARNING, "denied"),
        "not_started": ("–", palette.MUTED, "not run"),  # noqa: RUF001
        "unknown": ("?", palette.WARNING, "outcome unknown"),
    }
)
# A person entered the result, which may report a success or a failure.
_SETTLED_MARKER = ("•", palette.MUTED, "settled")


def render_to_strips(console: Console, body: RenderableType, width: int) -> list[Strip]:
    """Render `body` to one `Strip` per row at `width` cells, with markup disabled."""
    options = console.options.update(width=max(width, 8), highlight=False, markup=False)
    return [Strip(line) for line in console.render_lines(body, options.reset_height())]


class LogEntry:
    """Base class of log entries. It caches the rows of its last render."""

    def __init__(self) -> None:
        self._render_cache: tuple[tuple[int, bool], list[Strip]] | None = None

    def invalidate_cache(self) -> None:
        self._render_cache = None

    def get_rows(self, console: Console, width: int, expanded: bool) -> list[Strip]:
        """Return the entry's rows at `width`, rendering them unless they are cached."""
        if self._render_cache is None or self._render_cache[0] != (width, expanded):
            self._render_cache = (width, expanded), self._render_rows(console, width, expanded)
        return self._render_cache[1]

    def _render_rows(self, console: Console, width: int, expanded: bool) -> list[Strip]:
        return render_to_strips(console, self.build_renderable(expanded), width)

    def build_renderable(self, expanded: bool) -> RenderableType:
        """Return the entry's content. `expanded` raises the limits at which it is truncated."""
        raise NotImplementedError


class NoticeEntry(LogEntry):
    """A notice from the app itself."""

    def __init__(self, text: str | Text, style: str = palette.MUTED) -> None:
        super().__init__()
        self.text = render_plain_text(text, style) if isinstance(text, str) else text

    def build_renderable(self, expanded: bool) -> RenderableType:
        return Indented("  ", self.text)


class DiffEntry(LogEntry):
    """The output of `/diff`, in which a line that names each file precedes its hunks."""

    def __init__(self, diff: str) -> None:
        super().__init__()
        self.diff = diff

    def build_renderable(self, expanded: bool) -> RenderableType:
        sections = re.split(r"(?m)^(?=.*\n--- .*\n\+\+\+ .*\n@@ )", self.diff)
        all_rows = (row for section in filter(None, sections) for row in render_diff_rows(section))
        rows = list(islice(all_rows, _MAX_EXPANDED_ROWS))
        rows += [_format_truncation_hint("more lines", True) for _ in islice(all_rows, 1)]
        return Indented("  ", Group(*rows))


class UserMessageEntry(LogEntry):
    """A message from the user."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text

    def build_renderable(self, expanded: bool) -> RenderableType:
        text = self.text.strip("\n")
        max_chars = _MAX_CHARS if expanded else 2_000
        truncation_hint = [
            _format_truncation_hint(format_count(len(text) - max_chars, "more character"), expanded)
        ]
        body = Group(
            render_plain_text(text[:max_chars]), *(truncation_hint if text[max_chars:] else [])
        )
        prefix = Text.assemble(("> ", f"bold {palette.ACCENT}"))
        return Indented(prefix, body, f"on {palette.PANEL}")


class ResponseEntry(LogEntry):
    """A model response in Markdown.

    While it streams, only its last blocks are parsed and rendered again. Earlier blocks are
    finalized: their rows are kept until the width changes.
    """

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self.text = text
        self._width = self._finalized_char_count = 0
        self._finalized_rows: list[Strip] = []
        self._open_fence = ""  # The opening line of a partly finalized code block.

    def append_text(self, text: str) -> None:
        self.text += text
        self.invalidate_cache()

    def discard_suffix(self, char_count: int) -> None:
        """Remove the last `char_count` characters, which a retried request has invalidated."""
        self.text = self.text[: max(len(self.text) - char_count, 0)]
        self._width = 0  # Forces the finalized rows to be rendered again.
        self.invalidate_cache()

    def _render_rows(self, console: Console, width: int, expanded: bool) -> list[Strip]:
        if width != self._width:
            self._width = width
            self._finalized_char_count = 0
            self._finalized_rows = []
            self._open_fence = ""
        blocks = split_markdown_blocks(self._open_fence + self.text[self._finalized_char_count :])
        # Keep two blocks open: more text may show that the last continues the one before it.
        while len(blocks) > 2 or (len(blocks) == 2 and _FENCE.match(blocks[1])):
            self._finalize_block(console, blocks.pop(0))
        if len(blocks) == 1 and (fence := _FENCE.match(blocks[0])):
            lines = blocks[0].split("\n")[1:]
            while len(lines) > 2 * _CODE_CHUNK_LINES:  # Finalize long code blocks in chunks.
                chunk, lines = lines[:_CODE_CHUNK_LINES], lines[_CODE_CHUNK_LINES:]
                self._finalize_block(console, fence[0] + "\n".join([*chunk, ""]), fence[0])
            blocks = [fence[0] + "\n".join(lines)]
        rows = self._finalized_rows[:]
        for index, block in enumerate(blocks):
            rows += self._render_block(
                console, block, is_continuation=bool(self._open_fence) and not index
            )
        return rows[1:]

    def _finalize_block(self, console: Console, block: str, open_fence: str = "") -> None:
        """Append the rows of `block` to the finalized rows.

        `open_fence` is the opening line of its code block, if that continues after `block`.
        """
        self._finalized_rows += self._render_block(
            console, block, is_continuation=bool(self._open_fence)
        )
        self._finalized_char_count += len(block) - len(self._open_fence)
        self._open_fence = open_fence

    def _render_block(self, console: Console, text: str, *, is_continuation: bool) -> list[Strip]:
        """Render one Markdown block, after a blank row unless `is_continuation` is set."""
        rows = render_to_strips(console, Indented("  ", SafeMarkdown(text)), self._width)
        nonblank_indexes = [index for index, row in enumerate(rows) if row.text.strip()]
        if nonblank_indexes and not _FENCE.match(text):
            rows = rows[nonblank_indexes[0] : nonblank_indexes[-1] + 1]
        return rows if is_continuation else [Strip([]), *rows] if nonblank_indexes else []


class ToolCallEntry(LogEntry):
    """A tool call or a user's `!command`: a headline, followed by the output or the diff.

    `agent_prefix` precedes the headline, and names the delegate that made the call.
    """

    def __init__(self, tool: str, args: dict[str, Any], *, agent_prefix: str = "") -> None:
        super().__init__()
        self.tool = tool
        self.args = args
        self.agent_prefix = agent_prefix
        self.outcome: Outcome | None = None
        self.is_settled = False
        self.output = self.diff = ""

    def append_output(self, text: str) -> None:
        self.output = (self.output + text)[-_MAX_CHARS:]
        self.invalidate_cache()

    def set_result(self, outcome: Outcome, output: str, diff: str = "") -> None:
        self.outcome = outcome
        self.output = output[-_MAX_CHARS:]
        self.diff = diff
        self.invalidate_cache()

    def build_renderable(self, expanded: bool) -> RenderableType:
        symbol, color, outcome_label = (
            _SETTLED_MARKER if self.is_settled else _OUTCOME_MARKERS[self.outcome]
        )
        verb, subject = calls.format_headline(self.tool, self.args)
        subject = subject if expanded else " ".join(subject[:600].split())[:200]
        headline_text = Text.assemble(
            render_plain_text(f"{self.agent_prefix}{verb} ", "bold"),
            render_plain_text(subject),
            overflow="fold",
        )
        if outcome_label:
            headline_text.append(f"  {outcome_label}", color)
        elif self.outcome == "ran" and (
            summary := calls.summarize_result(self.tool, self.output, self.diff)
        ):
            headline_text.append(f"  {summary}", palette.MUTED)
        headline = Indented(Text.assemble((f"{symbol} ", color)), headline_text)
        return Group(headline, *(Indented("  ", row) for row in self._render_details(expanded)))

    def _render_details(self, expanded: bool) -> list[RenderableType]:
        """Return the first rows of the diff, or else the last rows of the output."""
        if self.diff:
            max_rows = _MAX_EXPANDED_ROWS if expanded else _MAX_DIFF_ROWS
            rows = list(islice(render_diff_rows(self.diff), max_rows + 1))
            return [
                *rows[:max_rows],
                *([_format_truncation_hint("more lines", expanded)] if rows[max_rows:] else []),
            ]
        is_quiet = self.outcome == "ran" and self.tool in calls.QUIET_TOOLS
        if not self.output.strip() or (
            not expanded and (is_quiet or self.outcome == "not_started")
        ):
            return []
        lines = self.output.strip("\r\n").replace("\r\n", "\n").split("\n")
        max_rows = (
            _MAX_EXPANDED_ROWS if expanded else _MAX_OUTPUT_ROWS * (5 if self.tool == "!" else 1)
        )
        # A progress bar redraws its line after each carriage return.
        output_rows = [
            render_plain_text(line.rstrip("\r").rpartition("\r")[2], palette.MUTED)
            for line in lines[-max_rows:]
        ]
        for row in output_rows if not expanded else ():
            row.truncate(400, overflow="ellipsis")
        if hidden_count := len(lines) - len(output_rows):
            hint = _format_truncation_hint(f"{format_count(hidden_count, 'line')} above", expanded)
            return [hint, *output_rows]
        return [*output_rows]


def _format_truncation_hint(description: str, expanded: bool) -> Text:
    """Render a marker for omitted content, which mentions Ctrl+O unless `expanded`."""
    return Text(
        f"… {description}" if expanded else f"… {description} (Ctrl+O)", f"italic {palette.MUTED}"
    )
