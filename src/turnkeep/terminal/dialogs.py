"""Modal dialogs for selecting a choice and for entering text. Esc closes either with None."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from turnkeep.terminal import palette
from turnkeep.terminal.input_editor import Editor
from turnkeep.terminal.rendering import render_plain_text

# Rows for the border, the gap above the choices, the status line and the end of the log.
_RESERVED_ROWS = 7


class Choice[T](NamedTuple):
    """A menu item. Pressing `key` selects it, and the dialog returns `value`."""

    key: str
    label: str
    value: T


class Dialog[T](ModalScreen[T | None]):
    """Base class of the modal dialogs, which are docked at the bottom of the screen."""

    DEFAULT_CSS = """
    Dialog { align: left bottom; background: transparent; }
    Dialog > Vertical {
        height: auto; padding: 0 1; margin-bottom: 1; background: $background;
        border: round $warning; border-title-style: bold; border-subtitle-color: $secondary;
    }
    Dialog VerticalScroll { height: auto; margin-bottom: 1; scrollbar-size-vertical: 1; }
    Dialog OptionList, Dialog OptionList:focus {
        height: auto; max-height: 12; padding: 0; border: none; background: $background;
        background-tint: transparent; scrollbar-size-vertical: 1;
    }
    Dialog Editor { height: auto; max-height: 14; background: $panel; }
    """
    BINDINGS = [Binding("escape,ctrl+c", "cancel_dialog", priority=True)]

    def _create_frame(self, title: str, hint: str) -> Vertical:
        """Return the bordered container, with `title` on its top edge and `hint` on its bottom."""
        frame = Vertical()
        frame.border_title = render_plain_text(title)
        frame.border_subtitle = render_plain_text(hint)
        return frame

    @property
    def covered_row_count(self) -> int:
        return sum(frame.outer_size.height for frame in self.children)

    def close(self, result: T | None) -> None:
        """Dismiss the dialog with `result`, unless it is already closed."""
        if self.is_active:  # A second key event may already be queued.
            self.dismiss(result)

    def action_cancel_dialog(self) -> None:
        self.close(None)


class ChoiceDialog[T](Dialog[T]):
    """A menu of `choices` below a scrollable `body`. `escape_hint` describes what Esc does.

    A key selects a choice only if nothing else is typed for `INPUT_DELAY_SECONDS` before and after
    it. Any other input is text for the prompt editor, and no key selects until Enter has moved it
    there. Only with `has_default` does Enter select a choice that the user has not highlighted.
    """

    class TextEntered(Message):
        """Posted with the `text` that was typed into the dialog and is not a choice."""

        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    INPUT_DELAY_SECONDS = 0.35
    BINDINGS = [
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("pagedown", "scroll_pages(1)", priority=True),
    ]

    def __init__(
        self,
        title: str,
        body: RenderableType | None,
        choices: Sequence[Choice[T]],
        escape_hint: str = "closes",
        *,
        has_default: bool = False,
    ) -> None:
        super().__init__()
        self.heading = title
        self.body = body
        self.choices = choices
        self._hint = f"Esc {escape_hint}"
        self._has_default = has_default
        self._accepts_input_at = math.inf
        self._typed_text = ""
        self._pending_choice: Choice[T] | None = None
        self._input_count = 0

    def on_mount(self) -> None:
        if not self._has_default:
            self.query_one(OptionList).highlighted = None
        self._restart_input_delay()

    def _restart_input_delay(self) -> None:
        self._accepts_input_at = time.monotonic() + self.INPUT_DELAY_SECONDS

    @property
    def accepts_input(self) -> bool:
        return time.monotonic() >= self._accepts_input_at

    def compose(self) -> ComposeResult:
        with self._create_frame(self.heading, self._hint):
            if self.body is not None:
                yield VerticalScroll(Static(self.body), can_focus=False)
            yield OptionList(
                *(
                    Text.assemble((f" {choice.key} ", "bold"), " ", render_plain_text(choice.label))
                    for choice in self.choices
                )
            )

    def on_resize(self, event: events.Resize) -> None:
        for scroll_view in self.query(VerticalScroll):
            scroll_view.styles.max_height = max(
                event.size.height - len(self.choices) - _RESERVED_ROWS, 2
            )
            self.watch(scroll_view, "show_vertical_scrollbar", self._update_hint)

    def _update_hint(self) -> None:
        has_overflow = any(view.show_vertical_scrollbar for view in self.query(VerticalScroll))
        typing_hint = render_plain_text(
            f"Not an answer: “{' '.join(self._typed_text[-20:].split())}”. "
            "Enter moves it to the prompt · "
            if self._typed_text and not self._pending_choice
            else "",
            palette.WARNING,
        )
        overflow_hint = ("More below: PgDn · ", f"bold {palette.WARNING}") if has_overflow else ""
        self.query_one(Vertical).border_subtitle = Text.assemble(
            typing_hint, overflow_hint, self._hint
        )

    def action_scroll_pages(self, page_count: int) -> None:
        for scroll_view in self.query(VerticalScroll):
            scroll_view.scroll_relative(
                y=page_count * max(scroll_view.size.height - 1, 1), animate=False
            )

    def on_key(self, event: events.Key) -> None:
        if event.is_printable and event.character:
            self._add_character(event.character)
        elif event.key == "enter" and self._pending_choice:
            self.close(self._pending_choice.value)
        elif event.key == "enter" and self._typed_text:
            self.post_message(self.TextEntered(self._typed_text))
            self._set_typed_text("")
        elif event.key == "backspace":
            self._set_typed_text(self._typed_text[:-1])
        # In the prompt editor, Up and Enter would send the previous message again.
        elif not (event.key == "up" and self.query_one(OptionList).highlighted is None):
            return
        event.stop()

    def on_paste(self, event: events.Paste) -> None:
        self._set_typed_text(self._typed_text + "\n".join(event.text.splitlines()))

    def _set_typed_text(self, text: str, pending_choice: Choice[T] | None = None) -> None:
        self._typed_text = text
        self._pending_choice = pending_choice
        self._input_count += 1
        self._restart_input_delay()
        self._update_hint()

    def _add_character(self, character: str) -> None:
        """Append `character` to the typed text, and start the delay if that is a choice's key."""
        text = self._typed_text + character
        choice = next((item for item in self.choices if item.key == text.lower() != " "), None)
        self._set_typed_text(text, choice if self.accepts_input else None)
        if choice:
            asyncio.get_running_loop().call_later(
                self.INPUT_DELAY_SECONDS, self.call_later, self._finish_key, self._input_count
            )

    def _finish_key(self, input_count: int) -> None:
        """If no input followed `input_count`, select its choice, or discard a premature key."""
        if input_count != self._input_count:
            return
        if self._pending_choice:
            self.close(self._pending_choice.value)
        else:
            self._typed_text = ""
            self._update_hint()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if self.accepts_input:
            self.close(self.choices[event.option_index].value)
        else:
            self._restart_input_delay()


class TextInputDialog[T](Dialog[T]):
    """A text editor that starts with `initial_text`.

    `parse_input` converts the submitted text to the dialog's result. If it raises `ValueError`, the
    dialog displays the message and stays open.
    """

    def __init__(self, title: str, parse_input: Callable[[str], T], initial_text: str = "") -> None:
        super().__init__()
        self.heading = title
        self._parse_input = parse_input
        self._initial_text = initial_text

    def compose(self) -> ComposeResult:
        is_document = "\n" in self._initial_text
        key_hint = "Ctrl+S sends" if is_document else "Enter sends · Ctrl+J new line"
        with self._create_frame(self.heading, f"{key_hint} · Esc goes back"):
            yield Editor(self._initial_text, is_document=is_document)
            error_label = Static()
            error_label.display = False
            yield error_label

    def on_editor_submitted(self, event: Editor.Submitted) -> None:
        event.stop()
        try:
            self.close(self._parse_input(event.text))
        except ValueError as error:
            error_label = self.query_one(Static)
            error_label.update(render_plain_text(str(error), palette.ERROR))
            error_label.display = True
