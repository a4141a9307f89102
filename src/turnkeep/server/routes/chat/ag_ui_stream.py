"""Encodes a turn as the events of one AG-UI run."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, assert_never

from ag_ui import core as ag
from pydantic import BaseModel

from turnkeep._internal.json_codec import encode_json_text
from turnkeep.decisions import DeferredCall, PendingApproval, Question, UnknownOutcome
from turnkeep.dispatch.base import AnyConversation
from turnkeep.journal.records import ToolFinished
from turnkeep.messages import Media, Message, Text, ToolResult
from turnkeep.results import TurnResult
from turnkeep.server import views
from turnkeep.server.responses import Problem
from turnkeep.server.routes.chat.stream import BlockKind, ChatStream, list_blocks
from turnkeep.server.routes.chat.submission import ChatInput, can_run_in_client
from turnkeep.server.routes.chat.transcript import (
    CallView,
    TranscriptEntry,
    iterate_entries,
    list_exchanges,
)
from turnkeep.server.routing import ApiRequest
from turnkeep.server.secret_masking import mask_model_args

_DENIAL_TEXT = "The call was denied, and did not run."
_APPROVAL_RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "Replaces all of the arguments."},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}
_UNKNOWN_OUTCOME_RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {"result": {"description": "What happened."}, "retry": {"const": True}},
    "oneOf": [{"required": ["result"]}, {"required": ["retry"]}],
}


class AgUiStream(ChatStream):
    """The run `run_input`, whose `response_messages` follow its newest user message.

    AG-UI cannot remove content, so a correction is a snapshot of the messages. While one is due,
    other events are dropped, because the snapshot includes their effect.
    """

    def __init__(
        self,
        request: ApiRequest,
        conversation: AnyConversation,
        chat_input: ChatInput,
        run_input: ag.RunAgentInput,
    ) -> None:
        super().__init__(request, conversation, chat_input)
        self._run_input = run_input
        self._needs_snapshot = False
        self._streaming_call_ids: set[str] = set()
        self._pending_call_ids: list[str] = []
        for message in run_input.messages:
            if isinstance(message, ag.AssistantMessage):
                for call in message.tool_calls or ():
                    self.call_statuses[call.id] = "open"
            elif isinstance(message, ag.ToolMessage):
                self.call_statuses[message.tool_call_id] = "finished"

    @property
    def _message_id(self) -> str:
        return f"{self.submission.turn_id}_{self.step_index}"

    def _write_model(self, event: BaseModel) -> None:
        """Write `event`. AG-UI's own encoder fails on a lone surrogate."""
        if not self._needs_snapshot:
            self.write_event(event.model_dump(by_alias=True, exclude_none=True))

    def write_start(self) -> None:
        run_input = self._run_input
        self._write_model(
            ag.RunStartedEvent(thread_id=run_input.thread_id, run_id=run_input.run_id)
        )
        submission = self.submission
        if submission.decisions:  # The client is in step if its last response is the paused one.
            responses = [item for item in run_input.messages if item.role == "assistant"]
            self._needs_snapshot = not (responses and getattr(responses[-1], "tool_calls", None))
        elif not submission.has_input or self.chat_input.intent == "continue":
            self._needs_snapshot = True
        if submission.turn_id is None:
            self._needs_snapshot = bool(self.state.root.messages)

    def write_corrections(self) -> None:
        """Replace the client's messages from the last turn of which it has the prompt."""
        turn_id = self.submission.turn_id
        if not self._needs_snapshot or (turn_id and not self.state.list_turns_since(turn_id)):
            return
        self._needs_snapshot = False
        history = self._run_input.messages
        indexes = {message.id: index for index, message in enumerate(history)}
        messages: list[ag.Message] = []
        start = 0
        for exchange in reversed(list_exchanges(self.state)):
            index = indexes.get(exchange.key.message_id)
            if index is not None and not exchange.reply_call_id and exchange.turn.started.prompt:
                messages = history[: index + 1]
                start = exchange.turn.message_start
                break
        entries = list(iterate_entries(self.state, start))[1 if messages else 0 :]
        messages += [message for entry in entries for message in self._convert_entry(entry)]
        self._write_model(ag.MessagesSnapshotEvent(messages=messages))

    def _convert_entry(self, entry: TranscriptEntry) -> Iterator[ag.Message]:
        """Yield the AG-UI messages for `entry`. A response is followed by its finished results."""
        message = entry.message
        if message.role == "user":
            yield ag.UserMessage(id=entry.id, content=_convert_user_content(message))
        elif message.role == "assistant":
            blocks = dict(list_blocks(self.request, message))
            if "reasoning" in blocks:
                yield ag.ReasoningMessage(id=f"{entry.id}_reasoning", content=blocks["reasoning"])
            calls = []
            results = []
            for call in message.tool_calls:
                view = self.build_call_view(call)
                if view or not entry.turn_id:
                    spec = self.request.agent.spec
                    args = view.args if view else mask_model_args(spec, self.state, call)
                    function = ag.FunctionCall(name=call.name, arguments=encode_json_text(args))
                    calls.append(ag.ToolCall(id=call.id, function=function))
                    results += [view.result] if view and view.result else []
            yield ag.AssistantMessage(id=entry.id, content=message.text, tool_calls=calls or None)
            yield from map(_convert_result, results)
        elif not entry.turn_id:
            yield from map(_convert_result, message.tool_results)

    def write_step_start(self) -> None:
        """Do nothing: a step is an assistant message, which its first content starts."""

    def write_step_reset(self) -> None:
        for call_id in list(self._streaming_call_ids):
            self._end_arguments(call_id)
        self._needs_snapshot = True

    def write_block_start(self, kind: BlockKind, id: str) -> None:
        if kind == "text":
            self._write_model(
                ag.TextMessageStartEvent(message_id=self._message_id, role="assistant")
            )
        else:
            self._write_model(ag.ReasoningStartEvent(message_id=id))
            self._write_model(ag.ReasoningMessageStartEvent(message_id=id, role="reasoning"))

    def write_block_delta(self, kind: BlockKind, id: str, text: str) -> None:
        if kind == "text":
            self._write_model(ag.TextMessageContentEvent(message_id=self._message_id, delta=text))
        else:
            self._write_model(ag.ReasoningMessageContentEvent(message_id=id, delta=text))

    def write_block_end(self, kind: BlockKind, id: str) -> None:
        if kind == "text":
            self._write_model(ag.TextMessageEndEvent(message_id=self._message_id))
        else:
            self._write_model(ag.ReasoningMessageEndEvent(message_id=id))
            self._write_model(ag.ReasoningEndEvent(message_id=id))

    def write_arguments(self, call_id: str, tool: str, fragment: str) -> None:
        if call_id not in self.call_statuses and not self._needs_snapshot:
            self._streaming_call_ids.add(call_id)
            self._write_model(
                ag.ToolCallStartEvent(
                    tool_call_id=call_id, tool_call_name=tool, parent_message_id=self._message_id
                )
            )
        if fragment:
            self._write_model(ag.ToolCallArgsEvent(tool_call_id=call_id, delta=fragment))

    def _end_arguments(self, call_id: str) -> None:
        if call_id in self._streaming_call_ids:
            self._streaming_call_ids.remove(call_id)
            self._write_model(ag.ToolCallEndEvent(tool_call_id=call_id))

    def write_call(self, call: CallView) -> None:
        if call.id not in self.call_statuses:
            self.write_arguments(call.id, call.tool, encode_json_text(call.args))
        self._end_arguments(call.id)
        if call.result:
            message = _convert_result(call.result)
            self._write_model(
                ag.ToolCallResultEvent(
                    message_id=message.id,
                    tool_call_id=call.id,
                    content=message.content,
                    role="tool",
                )
            )

    def write_questions(self, questions: Sequence[Question]) -> None:
        for question in questions:
            self._write_question(question)

    def _write_question(self, question: Question) -> None:
        call_state = self.state.root_turn.calls.get(question.call_id)
        # The client must approve or run the validated arguments, not those that the model wrote.
        self._needs_snapshot |= bool(call_state and call_state.call.args != question.args)
        self.write_corrections()
        if can_run_in_client(self.request, self.state, question):
            self._pending_call_ids.append(question.call_id)
            if call_state is None:  # A delegate made the call, so the transcript lacks it.
                self.call_statuses.pop(question.call_id, None)
                self.write_call(CallView(question.call_id, question.tool, question.args))

    def write_partial_output(self, value: Any) -> None:
        self._write_model(ag.CustomEvent(name="turnkeep:partial_output", value=value))

    def write_client_state(self, previous: Any, current: Any) -> None:
        """Apply the changed keys to the client's state, so that its other keys are kept."""
        snapshot = current
        if isinstance(state := self._run_input.state, dict) and isinstance(current, dict):
            previous = previous if isinstance(previous, dict) else {}
            removed_keys = previous.keys() - current.keys()
            snapshot = {key: value for key, value in state.items() if key not in removed_keys}
            snapshot |= {
                key: value
                for key, value in current.items()
                if key not in previous or previous[key] != value
            }
        self._run_input.state = snapshot
        self.write_event({"type": "STATE_SNAPSHOT", "snapshot": snapshot})

    def write_result(self, result: TurnResult[Any] | None) -> None:
        self.write_corrections()
        self._needs_snapshot = False
        event = ag.RunFinishedEvent(
            thread_id=self._run_input.thread_id, run_id=self._run_input.run_id
        )
        if result is None or self._pending_call_ids:
            event.outcome = ag.RunFinishedSuccessOutcome(
                pending_tool_call_ids=self._pending_call_ids or None
            )
        elif result.status == "completed":
            event.outcome = ag.RunFinishedSuccessOutcome()
            event.result = views.build_turn_view(result, include_internals=False).output
        elif result.status == "paused":
            interrupts = [_build_interrupt(question) for question in result.questions]
            event.outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif result.status == "cancelled":
            event.outcome = ag.RunFinishedCancelledOutcome()
        else:
            explanation = views.explain_result(result, self.request.can_view_internals)
            return self.write_error(Problem(result.status, explanation))
        return self._write_model(event)

    def write_error(self, problem: Problem) -> None:
        self._needs_snapshot = False
        self._write_model(ag.RunErrorEvent(message=problem.message, code=problem.code))


def _convert_result(result: ToolFinished | ToolResult) -> ag.ToolMessage:
    """Return the message of `result`. A denial's content is for the model, so it is replaced."""
    content = _DENIAL_TEXT if result.outcome == "denied" else result.content
    return ag.ToolMessage(
        id=f"{result.call_id}_result", tool_call_id=result.call_id, content=content
    )


def _convert_user_content(message: Message) -> Any:
    """Return the text of `message`, or its parts if it has media."""
    if all(isinstance(part, Text) for part in message.parts):
        return message.text
    parts: list[dict[str, Any]] = []
    for part in message.parts:
        if isinstance(part, Media):
            kind = part.media_type.partition("/")[0]
            source = ag.DataSource(value=part.data, mime_type=part.media_type)
            part_type = kind if kind in ("image", "audio", "video") else "document"
            parts.append({"type": part_type, "source": source})
        elif isinstance(part, Text):
            parts.append({"type": "text", "text": part.text})
    return parts


def _build_interrupt(question: Question) -> ag.Interrupt:
    """Return the AG-UI interrupt that asks `question`."""
    is_delegated = len(question.path) > 1  # its call is not among the thread's messages
    response_schema: dict[str, Any]
    message = question.reason
    metadata: dict[str, Any] = {"tool": question.tool, "args": question.args, "path": question.path}
    match question:
        case PendingApproval():
            reason = "confirmation" if is_delegated else "tool_call"
            response_schema = _APPROVAL_RESPONSE_SCHEMA
            if question.approval_count > 1:
                metadata["approvalCount"] = question.approval_count
                metadata["approvedBy"] = question.approved_by
        case UnknownOutcome():
            reason = "turnkeep:unknown_outcome"
            response_schema = _UNKNOWN_OUTCOME_RESPONSE_SCHEMA
        case DeferredCall():
            wait_reason = "turnkeep:timer" if question.is_timer else "turnkeep:deferred"
            reason = "input_required" if question.prompt else wait_reason
            message = question.prompt or message
            response_schema = question.schema or ({"type": "string"} if question.prompt else {})
        case _:
            assert_never(question)
    expires_at = None
    if question.deadline is not None:
        deadline = datetime.fromtimestamp(question.deadline, UTC).isoformat()
        if views.needs_person(question):
            expires_at = deadline
        else:  # a client refuses to resume an expired interrupt, and would not get the outcome
            metadata["deadline"] = deadline
    interrupt = ag.Interrupt(
        id=question.id,
        reason=reason,
        message=message,
        response_schema=response_schema,
        metadata=metadata,
    )
    if not is_delegated:
        interrupt.tool_call_id = question.call_id
    interrupt.expires_at = expires_at
    return interrupt
