"""Text editors for the prompt and for dialogs."""

import time
from collections.abc import Callable, Sequence

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from turnkeep.driver import printable
from turnkeep.terminal.file_completion import PARTIAL_MENTION


class Editor(TextArea):
    """A text area in which Enter submits the text and Ctrl+J inserts a newline.

    With `is_document`, it shows line numbers, Ctrl+S submits and Enter inserts a newline.
    """

    class Submitted(Message):
        """Posted when the user submits `text`."""

        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(self, text: str = "", *, is_document: bool = False) -> None:
        super().__init__(text, compact=True, highlight_cursor_line=False)
        self.is_document = self.show_line_numbers = is_document
        self.cursor_blink = False

    def on_mount(self) -> None:
        if not self.is_document:
            self.move_cursor(self.document.end)

    def on_paste(self, event: events.Paste) -> None:
        event.text = printable(event.text.replace("\r\n", "\n").replace("\r", "\n"))

    def set_text(self, text: str) -> None:
        """Replace the content with `text`, made printable, and move the cursor to the end."""
        self.text = printable(text)
        self.move_cursor(self.document.end)

    def on_key(self, event: events.Key) -> None:
        # Bindings are avoided: under load, they can run before earlier characters are inserted.
        if self._handle_key(event.key):
            event.prevent_default()
            event.stop()

    def _handle_key(self, key: str) -> bool:
        """Handle `key` if it is an editor shortcut, and return whether it was."""
        if key == ("ctrl+s" if self.is_document else "enter"):
            self._submit_text()
        elif key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.insert("\n")
        else:
            return False
        return True

    def _submit_text(self) -> None:
        self.post_message(self.Submitted(self.text))


class PromptEditor(Editor):
    """The message editor. Up and Down browse the history.

    Tab completes one of `commands`, or a mention that `complete_mention` finds for the text before
    the cursor.
    """

    def __init__(
        self, commands: Sequence[str], complete_mention: Callable[[str], list[str]]
    ) -> None:
        super().__init__()
        self.message_history: list[str] = []
        self.last_key_at = 0.0
        self._commands = commands
        self._complete_mention = complete_mention
        self._history_offset = 0
        self._draft = ""

    @property
    def completions(self) -> list[str]:
        """The command names that start with the text, or the mentions that fit at the cursor."""
        prefix = self.text.lower()
        names = [name for name in self._commands if prefix and name.startswith(prefix)]
        return names or ([] if prefix[:1] == "!" else self._complete_mention(self._line_prefix))

    @property
    def _line_prefix(self) -> str:
        """The text of the cursor's line, up to the cursor."""
        row, column = self.cursor_location
        return self.document.get_line(row)[:column]

    def _insert_completion(self, completion: str) -> None:
        """Replace the partial mention before the cursor, or else all text, with `completion`."""
        if match := PARTIAL_MENTION.search(self._line_prefix):
            start = (self.cursor_location[0], match.start())
            edit = self.replace(f"{completion} ", start, self.cursor_location)
            self.move_cursor(edit.end_location)
        else:
            self.set_text(f"{completion} ")

    def _handle_key(self, key: str) -> bool:
        self.last_key_at = time.monotonic()
        if key == "tab" and self.completions:
            self._insert_completion(self.completions[0])
        elif key == "ctrl+c" and self.text and not self.selected_text:
            self.clear()
        else:
            return super()._handle_key(key)
        return True

    def _submit_text(self) -> None:
        if text := self.text.strip("\n").rstrip():
            self.message_history += [] if self.message_history[-1:] == [text] else [text]
            self.text = ""
            self._history_offset = 0
            self.post_message(self.Submitted(text))

    def action_cursor_up(self, select: bool = False) -> None:
        if self.navigator.is_first_wrapped_line(self.cursor_location) and not select:
            self._show_history_entry(self._history_offset + 1)
        else:
            super().action_cursor_up(select)

    def action_cursor_down(self, select: bool = False) -> None:
        if self.navigator.is_last_wrapped_line(self.cursor_location) and not select:
            self._show_history_entry(self._history_offset - 1)
        else:
            super().action_cursor_down(select)

    def _show_history_entry(self, offset: int) -> None:
        """Show the message `offset` entries from the end of the history, or the draft for 0."""
        if 0 <= offset <= len(self.message_history):
            self._draft = self._draft if self._history_offset else self.text
            self._history_offset = offset
            self.set_text(self.message_history[-offset] if offset else self._draft)
