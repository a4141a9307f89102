"""The Textual app. It polls the driver on each frame and forwards the user's input to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from rich.text import Text
from rich.traceback import Traceback
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Static
from textual.worker import Worker

from turnkeep.assistant import current_user
from turnkeep.assistant.project import CONFIG_PATH
from turnkeep.assistant.rule_suggestions import describe_rules, suggest_allow_rules
from turnkeep.decisions import Approve, Decision, PendingApproval, Settle, UnknownOutcome
from turnkeep.driver import Completed, Failed, Paused, TurnDriver
from turnkeep.errors import TurnkeepError, UsageError
from turnkeep.terminal import commands, palette, questions, status
from turnkeep.terminal.dialogs import ChoiceDialog, Dialog
from turnkeep.terminal.entries import UserMessageEntry
from turnkeep.terminal.event_handler import EventHandler
from turnkeep.terminal.file_completion import FileCompleter
from turnkeep.terminal.input_editor import Editor, PromptEditor
from turnkeep.terminal.log import LogView
from turnkeep.terminal.session import Session

_FRAME_INTERVAL_SECONDS = 1 / 30
_PROMPT_ROWS = 3
_TYPING_PAUSE_SECONDS = 1.0
_EXIT_CONFIRMATION_SECONDS = 2.0


class TerminalApp(App[None]):
    """The full-screen interface of the terminal agent.

    Args:
        session: The session to display. The caller closes it after the app exits.
        prompt: A first message, which is sent as soon as the app is ready.
    """

    TITLE = "turnkeep"
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    LogView { height: 1fr; margin: 0 1; }
    #activity, #status { height: 1; margin: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
    #prompt { height: auto; padding: 0 1; border: round $secondary 50%; }
    #prompt Static { width: 2; color: $primary; text-style: bold; }
    PromptEditor { height: auto; max-height: 10; width: 1fr; scrollbar-size-vertical: 1; }
    PromptEditor .text-area--placeholder { color: $secondary; }
    """
    BINDINGS = [
        Binding("escape", "interrupt"),
        Binding("ctrl+c", "exit_on_second_press"),
        Binding("ctrl+d", "exit_app", priority=True),
        Binding("shift+tab", "cycle_mode", priority=True),
        Binding("ctrl+o", "toggle_expanded"),
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("pagedown", "scroll_pages(1)", priority=True),
    ]

    def __init__(self, session: Session, prompt: str = "") -> None:
        super().__init__()
        self.session = session
        self._first_prompt = prompt
        self.log_view = LogView()
        self.prompt_editor = PromptEditor(
            [f"/{name}" for name in commands.COMMANDS], FileCompleter(session).find_completions
        )
        self.event_handler = EventHandler(self.log_view)
        self._line_widgets = {name: Static(id=name) for name in ("activity", "status")}
        self._displayed_lines: dict[str, Text] = {}
        self._background_task: Worker[None] | None = None
        self._background_task_label = ""
        self._activity_started_at = self._ctrl_c_pressed_at = -_EXIT_CONFIRMATION_SECONDS
        self._next_render_at = 0.0
        self._mode_step_count = 0  # The presses of Shift+Tab that have not taken effect.
        self._waiting_status: Paused | None = None  # A pause that needs no dialog.
        self._displayed_prompt: tuple[TurnDriver, str] | None = None

    def compose(self) -> ComposeResult:
        yield self.log_view
        yield self._line_widgets["activity"]
        yield Horizontal(Static(">"), self.prompt_editor, id="prompt")
        yield self._line_widgets["status"]

    def on_mount(self) -> None:
        self.register_theme(palette.THEME)
        self.theme = palette.THEME.name
        self.console.push_theme(palette.MARKDOWN_THEME)
        self.prompt_editor.focus()
        self.start_background_task("", lambda: commands.initialize_app(self, self._first_prompt))
        self.set_interval(_FRAME_INTERVAL_SECONDS, self._process_frame)

    def _fatal_error(self) -> None:
        """Print a traceback without local variables, which may hold an API key.

        This overrides Textual's crash report, which prints every local variable.
        """
        self.panic(Traceback())

    @property
    def is_busy(self) -> bool:
        """Whether a turn or a background task is running."""
        return self._has_background_task or self.session.driver.is_running

    @property
    def _has_background_task(self) -> bool:
        return self._background_task is not None and not self._background_task.is_finished

    def start_background_task(self, label: str, operation: Callable[[], Awaitable[None]]) -> None:
        """Run `operation`, which is not a turn, in a worker, and show any error as a notice.

        If `label` is not empty, the activity line displays it and Esc cancels the operation.
        """

        async def run_operation() -> None:
            try:
                await operation()
            except (TurnkeepError, OSError) as error:
                self.event_handler.show_notice(str(error), palette.ERROR)

        self._background_task = self.run_worker(run_operation())
        self._background_task_label = label
        self._activity_started_at = time.monotonic() if label else self._activity_started_at

    async def show_dialog(self, screen: Screen[Any]) -> Any:
        """Display the modal `screen` and return its result once it closes."""
        return await self.push_screen_wait(screen)

    def send_message(self, text: str) -> None:
        """Start a turn with `text`, steer the running turn or answer its prompt, and log `text`."""
        if self.session.driver.is_running:
            self.session.driver.steer(text, by=current_user.get_user_name())
        elif self._waiting_status:
            if not self._waiting_status.prompt:
                raise UsageError("Not sent: the turn is waiting. Press Esc to cancel it.")
            self.session.submit_reply(text)
            self.reset_turn_display()
        else:
            self._start_turn(text)
        self.log_view.add_entry(UserMessageEntry(text))

    def _start_turn(self, text: str) -> None:
        self.session.submit_message(text)
        self.reset_turn_display()

    def reset_turn_display(self) -> None:
        """End the current response entry and restart the elapsed-time counter."""
        self.event_handler.end_response()
        self._activity_started_at = time.monotonic()

    # Frame processing.

    def _process_frame(self) -> None:
        """Poll the driver, handle its events and status, and update the display."""
        if not self.is_running:  # The timer can fire after the screens have closed.
            return
        driver = self.session.driver
        driver_status = None if self._has_background_task else driver.poll()
        if self._waiting_status and driver.is_running:
            self.reset_turn_display()
        self._waiting_status = None
        if time.monotonic() >= self._next_render_at or not driver.is_running:
            self._process_driver_events()
        match driver_status:
            case Paused(open_questions) if open_questions:
                if undecided := current_user.select_undecided_questions(open_questions):
                    self.start_background_task("", lambda: self._prompt_for_decision(undecided))
                else:
                    self._show_wait(driver_status)
            case Completed() | Failed():
                self._report_outcome(driver_status)
        self._update_status_lines()
        self._reserve_dialog_space()

    def _show_wait(self, paused: Paused) -> None:
        """Display `paused` in the activity line, and add its prompt to the log once."""
        self._waiting_status = paused
        call = next((call for call in paused.result.deferred_calls if call.prompt), None)
        # Opening a conversation clears the log and replaces the driver.
        if call and (self.session.driver, call.id) != self._displayed_prompt:
            self._displayed_prompt = (self.session.driver, call.id)
            self.event_handler.show_notice(f"? {call.prompt}", palette.WARNING)
            self.bell()

    def _process_driver_events(self) -> None:
        """Render the driver's pending events and schedule the next render.

        Rendering takes at most a third of the time, so typing stays responsive during any stream.
        """
        if pending_events := self.session.driver.drain_events():
            started_at = time.monotonic()
            self.event_handler.handle_events(pending_events)
            self.log_view.get_visible_rows()
            self._next_render_at = started_at + 3 * (time.monotonic() - started_at)

    def _report_outcome(self, outcome: Completed | Failed) -> None:
        """Show a notice if the turn did not complete, and handle undelivered steering messages.

        After a failure they return to the prompt editor. Otherwise they start a new turn.
        """
        unsent_text = "\n\n".join(str(prompt) for prompt in outcome.unsent)
        if isinstance(outcome, Failed):
            failure = (
                outcome.result and outcome.result.status == "failed" and outcome.result.failure
            )
            self.event_handler.show_notice(
                failure.message if failure else outcome.message, palette.ERROR
            )
            if self.session.driver.can_resume:
                self.event_handler.show_notice("Use /retry to resume the turn.")
            if unsent_text:
                self.prompt_editor.set_text(f"{unsent_text}\n{self.prompt_editor.text}".strip())
            return
        if outcome.result.status != "completed":
            reason = outcome.result.stop_reason
            self.event_handler.show_notice(
                f"Stopped early ({reason}). Send a new message to continue.", palette.WARNING
            )
        if unsent_text:
            self._start_turn(unsent_text)

    async def _prompt_for_decision(self, undecided: list[PendingApproval | UnknownOutcome]) -> None:
        """Show the first question of `undecided`, then submit the decision or cancel the turn.

        Questions are asked one at a time, because a decision can change what the next call does.
        """
        question = undecided[0]
        remaining_count = len(undecided) - 1
        self.event_handler.record_call_args(question.call_id, question.args)
        diff = await asyncio.to_thread(self.session.preview_diff, question)
        rules = await asyncio.to_thread(self._suggest_rules, question)
        # A keystroke intended for the prompt editor must not answer the question.
        while self.prompt_editor.text and self._is_typing():
            await asyncio.sleep(0.05)
        self.bell()
        title_suffix = f" ({remaining_count} more)" if remaining_count else ""
        can_save = not self.session.project.untrusted_settings
        offer = questions.RuleOffer(rules, can_save) if rules else None
        answer = await questions.prompt_for_decision(
            self.show_dialog, question, diff, title_suffix, offer
        )
        if answer is None:
            return self._cancel_turn()
        if isinstance(answer, questions.NewRules):
            self.session.submit_decisions(await self._add_rules(answer, undecided))
        else:
            if isinstance(answer, Settle):
                self.event_handler.settled_call_ids.add(question.call_id)
            self.session.submit_decisions([answer])
            if isinstance(answer, Approve):
                taint = self.event_handler.taint
                self.event_handler.taint = tuple(
                    source for source in taint if source not in answer.vouch_for
                )
        return self.reset_turn_display()

    def _suggest_rules(self, question: PendingApproval | UnknownOutcome) -> tuple[str, ...]:
        if isinstance(question, PendingApproval):
            return suggest_allow_rules(self.session.assistant, question)
        return ()

    async def _add_rules(
        self, new_rules: questions.NewRules, undecided: list[PendingApproval | UnknownOutcome]
    ) -> list[Decision]:
        """Add `new_rules`, and return an approval for each of `undecided` that they cover.

        A rule does not release a call that has already been asked about.
        """
        rules, save_to_project = new_rules
        approvals: list[Decision] = []
        for question in undecided:
            needed_rules = await asyncio.to_thread(self._suggest_rules, question)
            is_covered = needed_rules and set(needed_rules) <= set(rules)
            if is_covered and isinstance(question, PendingApproval):
                approvals.append(question.approve(by=current_user.get_user_name()))
        await asyncio.to_thread(
            self.session.add_allow_rules, rules, save_to_project=save_to_project
        )
        project = self.session.project
        config_path = (project.root / CONFIG_PATH).relative_to(project.directory, walk_up=True)
        scope = f"in {config_path}" if save_to_project else "for this conversation"
        self.event_handler.show_notice(f"Allowed {describe_rules(rules)} {scope}.")
        return approvals

    def _reserve_dialog_space(self) -> None:
        """Move the log above an open dialog, because its last lines explain the question."""
        row_count = (
            self.screen.covered_row_count - _PROMPT_ROWS if isinstance(self.screen, Dialog) else 0
        )
        if self.log_view.styles.margin.bottom != max(row_count, 0):
            self.log_view.styles.margin = (0, 1, max(row_count, 0), 1)

    def on_choice_dialog_text_entered(self, event: ChoiceDialog.TextEntered) -> None:
        self.prompt_editor.set_text(self.prompt_editor.text + event.text)

    def _is_typing(self) -> bool:
        return time.monotonic() - self.prompt_editor.last_key_at < _TYPING_PAUSE_SECONDS

    def _update_status_lines(self) -> None:
        """Update the activity line, the status line and the prompt editor's placeholder."""
        session = self.session
        handler = self.event_handler
        is_running = session.driver.is_running
        if is_running:
            label = handler.activity_label
        else:
            label = self._background_task_label if self._has_background_task else ""
        if time.monotonic() - self._ctrl_c_pressed_at < _EXIT_CONFIRMATION_SECONDS:
            activity_line = Text("Press Ctrl+C again to exit.", palette.WARNING)
        elif completions := self.prompt_editor.completions:
            activity_line = commands.format_completion_hint(completions)
        elif label:
            activity_line = status.render_activity_line(
                label, time.monotonic() - self._activity_started_at
            )
        elif self._waiting_status:
            activity_line = status.render_waiting_line(self._waiting_status)
        else:
            activity_line = Text(
                "" if self.log_view.is_following else "More below: PgDn", palette.MUTED
            )
        status_line = status.render_status_line(
            session.model_name, session.mode, handler.usage, handler.taint, self.size.width - 2
        )
        for name, line in (("activity", activity_line), ("status", status_line)):
            if self._displayed_lines.get(name) != line:
                self._displayed_lines[name] = line
                self._line_widgets[name].update(line, layout=False)
        if is_running:
            self.prompt_editor.placeholder = "Type to steer"
        elif self._waiting_status and self._waiting_status.prompt:
            self.prompt_editor.placeholder = "Type your answer"
        else:
            self.prompt_editor.placeholder = "Ask, ! to run a command, / for commands"

    # User input.

    def on_editor_submitted(self, event: Editor.Submitted) -> None:
        """Dispatch the submitted text. If that fails, restore it to the prompt editor."""
        self.log_view.scroll_to_latest()
        try:
            self._dispatch_input(event.text)
        except (TurnkeepError, OSError) as error:
            self.prompt_editor.set_text(event.text)
            self.event_handler.show_notice(str(error), palette.WARNING)

    def _dispatch_input(self, text: str) -> None:
        """Run `text` as a command or send it as a message. Raise `UsageError` if busy."""
        command, argument = commands.parse_command(text) or (None, "")
        if command and command.runs_while_busy:
            self.run_worker(command.handler(self, argument))
        elif self._has_background_task or (command and self.is_busy):
            raise UsageError("Not sent yet. Wait for the current operation, or press Esc.")
        elif command:
            self.start_background_task(
                command.activity_label, lambda: command.handler(self, argument)
            )
        else:
            self.send_message(text)

    def on_text_selected(self, event: events.TextSelected) -> None:
        if selected_text := self.screen.get_selected_text():
            self.copy_to_clipboard(selected_text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Return whether `action` is enabled, so that a disabled binding's key passes through.

        An open dialog receives these keys itself. With text in the editor, Ctrl+D deletes.
        """
        in_dialog = len(self.screen_stack) > 1
        if action == "exit_app":
            return not (in_dialog or self.prompt_editor.text)
        return not (in_dialog and action in ("cycle_mode", "scroll_pages"))

    def action_interrupt(self) -> None:
        """Cancel the background task if it has a label, or else the running or waiting turn."""
        if self._background_task and self._has_background_task and self._background_task_label:
            self._background_task.cancel()
        elif self.session.driver.is_running or self._waiting_status:
            self._cancel_turn()

    def _cancel_turn(self) -> None:
        """Render the turn's remaining events, then cancel it."""
        self._process_driver_events()
        self.session.cancel_turn(self.event_handler.partial_text)
        self._waiting_status = None
        self.event_handler.end_response()
        self.event_handler.show_notice("Cancelled.", palette.WARNING)

    def action_exit_on_second_press(self) -> None:
        if time.monotonic() - self._ctrl_c_pressed_at < _EXIT_CONFIRMATION_SECONDS:
            self.exit()
        else:
            self._ctrl_c_pressed_at = time.monotonic()

    def action_exit_app(self) -> None:
        self.exit()

    def action_cycle_mode(self) -> None:
        if self._mode_step_count:
            self._mode_step_count += 1
        elif self.is_busy:
            self.event_handler.show_notice(
                "The mode cannot change until the current operation ends.", palette.WARNING
            )
        else:
            self._mode_step_count = 1
            self.start_background_task("", self._apply_mode_steps)

    async def _apply_mode_steps(self) -> None:
        """Change the mode once for each press of Shift+Tab, also for those made meanwhile."""
        try:
            while step_count := self._mode_step_count:
                await asyncio.to_thread(self.session.cycle_mode, step_count)
                self._mode_step_count -= step_count
        finally:
            self._mode_step_count = 0

    def action_toggle_expanded(self) -> None:
        self.log_view.toggle_expanded()

    def action_scroll_pages(self, page_count: int) -> None:
        self.log_view.scroll_by_rows(page_count * max(self.log_view.size.height - 2, 1))
