"""Conversion of a conversation's history and live events to log entries and status values."""

from collections.abc import Iterable
from typing import Any

from turnkeep import events
from turnkeep.assistant.citations import format_sources
from turnkeep.driver import ShellObservation
from turnkeep.messages import Message, Outcome, Usage
from turnkeep.terminal import palette
from turnkeep.terminal.entries import NoticeEntry, ResponseEntry, ToolCallEntry, UserMessageEntry
from turnkeep.terminal.log import LogView
from turnkeep.terminal.session import ConversationHistory
from turnkeep.terminal.status import abbreviate_number


class EventHandler:
    """Adds entries to `log_view`, and tracks the values that the status lines display.

    Attributes:
        usage: The conversation's total token usage and cost.
        taint: The sources of the untrusted content that the model has read.
        activity_label: What the running turn is doing, such as "Thinking".
        settled_call_ids: The calls whose result a person entered.
    """

    def __init__(self, log_view: LogView) -> None:
        self.log_view = log_view
        self.usage = Usage()
        self.taint: tuple[str, ...] = ()
        self.activity_label = "Working"
        self.settled_call_ids: set[str] = set()
        self._current_response: ResponseEntry | None = None
        self._running_calls: dict[str, ToolCallEntry] = {}
        self._known_args: dict[str, dict[str, Any]] = {}
        self._calls_without_args: dict[str, ToolCallEntry] = {}

    def show_notice(self, text: str, style: str = palette.MUTED) -> None:
        self.log_view.add_entry(NoticeEntry(text, style))

    @property
    def partial_text(self) -> str:
        """The text of the response that is streaming, or "" if there is none."""
        return self._current_response.text if self._current_response else ""

    def end_response(self) -> None:
        """End the current response entry, so that the model's next text starts a new one."""
        self._current_response = None
        self.activity_label = "Thinking"

    def record_call_args(self, call_id: str, args: dict[str, Any]) -> None:
        """Remember `args` for `call_id`, since a call that never starts emits no arguments."""
        self._known_args[call_id] = args

    def replay_history(self, history: ConversationHistory) -> None:
        """Reset the usage and taint from `history`, and add its messages to the log."""
        self.end_response()
        self.usage = history.usage
        self.taint = history.taint
        self.settled_call_ids = history.settled_call_ids
        self._running_calls = {}
        self._known_args = {}
        for message in history.messages:
            self._replay_message(message, history)

    def _replay_message(self, message: Message, history: ConversationHistory) -> None:
        """Add the entries for one stored `message`, including its tool results."""
        if observation := ShellObservation.from_message(message):
            self.log_view.add_entry(entry := ToolCallEntry("!", {"command": observation.source}))
            entry.set_result("ran", observation.content)
        elif message.role == "user" and message.text in history.observation_texts:
            self.show_notice(f"The model was told: {message.text}")
        elif message.role == "user":
            self.log_view.add_entry(UserMessageEntry(message.text))
        elif message.role == "assistant" and message.text.strip():
            self.log_view.add_entry(ResponseEntry(message.text))
            if sources := format_sources([message]):
                self.show_notice(sources)
        for call in message.tool_calls:
            self.record_call_args(call.id, args if isinstance(args := call.args, dict) else {})
        for result in message.tool_results:
            if result.call_id in history.args:  # The approver or a hook may have edited them.
                self.record_call_args(result.call_id, history.args[result.call_id])
            data = history.data.get(result.call_id)
            self._finish_call(result.call_id, result.name, result.outcome, result.content, data)

    def handle_events(self, new_events: Iterable[events.Event]) -> None:
        for event in new_events:
            self._handle_event(event)
            self.log_view.invalidate_viewport()

    def _handle_event(self, event: events.Event, agent_prefix: str = "") -> None:
        """Apply one live `event`. `agent_prefix` names the delegate that emitted it, if any."""
        match event:
            case events.TextDelta(text) if not agent_prefix:
                if self._current_response is None:
                    self.log_view.add_entry(response := ResponseEntry())
                    self._current_response = response
                    self.activity_label = "Writing"
                self._current_response.append_text(text)
            case events.ReasoningDelta():
                self.activity_label = "Thinking"
            case events.ToolCallDelta(tool=tool) if tool:
                self.activity_label = f"Preparing {tool}"
            case events.ToolCallStarted(call_id, tool, args):
                self.end_response()
                entry = ToolCallEntry(tool, args, agent_prefix=agent_prefix)
                self._running_calls[agent_prefix + call_id] = entry
                self.activity_label = f"Running {tool}"
                self.log_view.add_entry(entry)
            case events.ToolProgress(call_id, _, text) if (
                agent_prefix + call_id in self._running_calls
            ):
                self._running_calls[agent_prefix + call_id].append_output(text)
            case events.ToolCallFinished(call_id, tool, outcome, content, data):
                self._finish_call(agent_prefix + call_id, tool, outcome, content, data)
                self.taint += event.taint
            case events.DelegateEvent(_, path, delegate_event):
                self._handle_event(delegate_event, f"{path[-1]}: ")
            case events.UsageReported(usage=usage):
                self.usage += usage
                self._current_response = None
            case events.RetryScheduled(_, delay, _, message, _, discard_count):
                self._retract_response(discard_count, f"Retrying in {delay:.0f} s. {message}")
            case events.AnswerSentBack(diagnosis):
                self.show_notice(
                    f"The answer was returned for revision: {diagnosis}", palette.WARNING
                )
            case events.ContextCompacted(tokens_before, tokens_after):
                self.show_notice(
                    f"Compacted the context from {abbreviate_number(tokens_before)} "
                    f"to {abbreviate_number(tokens_after)} tokens."
                )
            case events.Notice(message):
                self.show_notice(message, palette.WARNING)
            case events.TurnFinished(result):
                self.taint = result.taint
                if result.status != "paused" and (sources := format_sources(result.messages)):
                    self.show_notice(sources)
                if self._calls_without_args:
                    self._fill_missing_args(result.messages)

    def _fill_missing_args(self, messages: Iterable[Message]) -> None:
        """Set the arguments of refused calls from `messages`, since no event carried them."""
        entries_by_call_id, self._calls_without_args = self._calls_without_args, {}
        for call in (call for message in messages for call in message.tool_calls):
            if (entry := entries_by_call_id.get(call.id)) and isinstance(args := call.args, dict):
                entry.args = args
                entry.invalidate_cache()

    def _retract_response(self, discard_count: int, reason: str) -> None:
        """Remove the response's last `discard_count` characters, end it, and show `reason`."""
        if self._current_response:
            self._current_response.discard_suffix(discard_count)
        self.end_response()
        self.show_notice(reason, palette.WARNING)

    def _finish_call(
        self, call_id: str, tool: str, outcome: Outcome, content: str, data: Any
    ) -> None:
        """Set the result on the entry of `call_id`, adding one if the call never started."""
        args = self._known_args.pop(call_id, {})
        if (entry := self._running_calls.pop(call_id, None)) is None:
            self.log_view.add_entry(entry := ToolCallEntry(tool, args))
            if not args:
                self._calls_without_args[call_id] = entry
        diff = data.get("diff") if isinstance(data, dict) else None
        entry.is_settled = call_id in self.settled_call_ids
        entry.set_result(outcome, content, diff if isinstance(diff, str) else "")
        if not self._running_calls:
            self.end_response()
