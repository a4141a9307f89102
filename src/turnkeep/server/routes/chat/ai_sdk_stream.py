"""Encodes a turn as the AI SDK's UI message stream."""

from collections.abc import Collection, Sequence
from typing import Any

from turnkeep.decisions import Question
from turnkeep.dispatch.base import AnyConversation
from turnkeep.messages import Message
from turnkeep.results import TurnResult
from turnkeep.server import views
from turnkeep.server.responses import Problem
from turnkeep.server.routes.chat.ai_sdk_messages import (
    UiMessage,
    build_metadata,
    build_output_part,
    convert_result,
    find_last_step_index,
    get_response_id,
    list_answer_parts,
    list_source_parts,
)
from turnkeep.server.routes.chat.stream import BlockKind, ChatStream, list_blocks
from turnkeep.server.routes.chat.submission import ChatInput, can_approve, can_run_in_client
from turnkeep.server.routes.chat.transcript import (
    CallView,
)
from turnkeep.server.routing import ApiRequest

REPEATED_APPROVAL_SUFFIX = ":after-reply"

_FINISH_REASONS = frozendict(completed="stop", paused="tool-calls", cancelled="other")


class AiSdkStream(ChatStream):
    """The chunks that continue the client's assistant message `response`, or start a new one.

    `useChat` runs, and waits for, each call that is not `providerExecuted`. A call is therefore
    marked as the server's except while the turn is paused for the client's result.
    """

    def __init__(
        self,
        request: ApiRequest,
        conversation: AnyConversation,
        chat_input: ChatInput,
        response: UiMessage | None = None,
    ) -> None:
        super().__init__(request, conversation, chat_input)
        self._response = response
        self._is_step_open = False
        parts = response.parts if response else []
        step_parts = parts[find_last_step_index(parts) :]
        # What the client's last step has. The ids are an ordered set.
        self._step_call_ids = {part.tool_call_id: None for part in step_parts if part.tool_call_id}
        self._step_has_blocks = any(part.text for part in step_parts)
        self._client_parts = {part.tool_call_id: part for part in parts if part.tool_call_id}
        for call_id, part in self._client_parts.items():
            if part.state != "input-streaming":
                is_finished = (part.state or "").startswith("output-") and part.provider_executed
                self.call_statuses[call_id] = "finished" if is_finished else "open"

    def _write_chunk(self, type: str, **fields: Any) -> None:
        self.write_event({"type": type, **fields})

    def write_start(self) -> None:
        if self._response is None:
            submission = self.submission
            message_id = get_response_id(submission.turn_id or "", submission.message_id)
            return self._write_chunk("start", messageId=message_id)
        self._write_chunk("start")
        if self._step_call_ids.keys() & self.call_statuses.keys():
            return None
        return self.write_step_reset()  # The last step has no recorded call, so it is sent again.

    def write_step_start(self) -> None:
        self._end_step()
        self._write_chunk("start-step")
        self._is_step_open = True
        self._step_call_ids, self._step_has_blocks = {}, False

    def _end_step(self) -> None:
        if self._is_step_open:
            self._write_chunk("finish-step")
            self._is_step_open = False

    def write_step_reset(self) -> None:
        self._write_chunk("reset-step")
        self._step_call_ids, self._step_has_blocks = {}, False

    def write_block_start(self, kind: BlockKind, id: str) -> None:
        self._write_chunk(f"{kind}-start", id=id)
        self._step_has_blocks = True

    def write_block_delta(self, kind: BlockKind, id: str, text: str) -> None:
        self._write_chunk(f"{kind}-delta", id=id, delta=text)

    def write_block_end(self, kind: BlockKind, id: str) -> None:
        self._write_chunk(f"{kind}-end", id=id)

    def write_arguments(self, call_id: str, tool: str, fragment: str) -> None:
        if call_id not in self.call_statuses:
            self._write_chunk(
                "tool-input-start", toolCallId=call_id, toolName=tool, providerExecuted=True
            )
        if fragment:
            self._write_chunk("tool-input-delta", toolCallId=call_id, inputTextDelta=fragment)

    def _write_input(self, call_id: str, tool: str, args: Any, *, is_client: bool = False) -> None:
        self._step_call_ids[call_id] = None
        self._write_chunk(
            "tool-input-available",
            toolCallId=call_id,
            toolName=tool,
            input=args,
            providerExecuted=not is_client,
        )

    def write_call(self, call: CallView) -> None:
        if self.call_statuses.get(call.id) != "open":
            self._write_input(call.id, call.tool, call.args)
        if call.result:
            state, fields = convert_result(call.result)
            self._write_chunk(f"tool-{state}", toolCallId=call.id, providerExecuted=True, **fields)
        self.call_statuses[call.id] = "finished" if call.result else "open"

    def write_questions(self, questions: Sequence[Question]) -> None:
        """Send the questions that the client can answer, in a step that it can complete.

        `useChat` sends an approval only once every other call of the last step has a result. It
        also resends an answer for as long as the last step has it.
        """
        request, state = self.request, self.state
        approvals = [item for item in questions if can_approve(request, state, item)]
        client_calls = [item for item in questions if can_run_in_client(request, state, item)]
        answerable_ids = {item.call_id for item in (*approvals, *client_calls)}
        waiting_ids = [
            call_id
            for call_id in self._step_call_ids
            if self.call_statuses.get(call_id) == "open" and call_id not in answerable_ids
        ]
        for call_id in waiting_ids:
            if part := self._client_parts.get(call_id):
                self._write_input(call_id, part.type.removeprefix("tool-"), part.input or {})
        # A delegate's call is new to the client. So is an approval that precedes the user's reply.
        addable = [*approvals, *(item for item in client_calls if len(item.path) > 1)]
        new_ids = {item.call_id for item in addable} - self.call_statuses.keys()
        if waiting_ids and (approvals or new_ids):
            if moved_ids := answerable_ids & self._step_call_ids.keys():
                self._rewrite_step_without(moved_ids)
                new_ids |= moved_ids
            self.write_step_start()
        for question in questions:
            call_id = question.call_id
            if call_id in new_ids or (call_id in answerable_ids and call_id in self.call_statuses):
                self._write_question(question, is_client=question in client_calls)

    def _rewrite_step_without(self, omitted_call_ids: Collection[str]) -> None:
        """Replace the client's last step with one that lacks the calls `omitted_call_ids`."""
        call_ids, has_blocks = self._step_call_ids, self._step_has_blocks
        self.write_step_reset()
        if has_blocks:
            messages = reversed(self.state.root.messages)
            message = next(item for item in messages if item.role == "assistant")
            for kind, text in list_blocks(self.request, message):
                self.append_text(kind, text)
            self.close_block()
            self.write_sources(message)
        for call_id in call_ids:
            self.call_statuses.pop(call_id, None)
            self._client_parts.pop(call_id, None)
            call_state = self.state.root_turn.calls.get(call_id)
            if call_state and call_id not in omitted_call_ids:
                if view := self.build_call_view(call_state.call):
                    self.write_call(view)

    def _write_question(self, question: Question, *, is_client: bool) -> None:
        call_id = question.call_id
        part = self._client_parts.get(call_id)
        is_running_in_client = (
            part and part.state == "input-available" and not part.provider_executed
        )
        if not is_running_in_client:
            self._write_input(call_id, question.tool, question.args, is_client=is_client)
        if not is_client:
            # `useChat` answers the first part with an id, which may precede the user's reply.
            suffix = REPEATED_APPROVAL_SUFFIX if self.submission.reply_call_id else ""
            self._write_chunk(
                "tool-approval-request",
                toolCallId=call_id,
                approvalId=question.id + suffix,
                reason=question.reason,
            )

    def write_sources(self, message: Message) -> None:
        for part in list_source_parts(message):
            self.write_event(part)

    def write_partial_output(self, value: Any) -> None:
        self.write_event(build_output_part(value))

    def write_client_state(self, previous: Any, current: Any) -> None:
        self._write_chunk("data-state", data=current, transient=True)

    def write_result(self, result: TurnResult[Any] | None) -> None:
        if result is None:
            return self._write_chunk("finish")
        explanation = views.explain_result(result, self.request.can_view_internals)
        for part in list_answer_parts(self.request, result):
            self.write_event(part)
        self._end_step()
        metadata = build_metadata(result)
        reason = _FINISH_REASONS.get(result.status)
        if result.status == "stopped" and result.text:
            reason = "length" if result.stop_reason == "length" else "other"
        if reason:
            return self._write_chunk("finish", finishReason=reason, messageMetadata=metadata)
        self._write_chunk("message-metadata", messageMetadata=metadata)
        return self.write_error(Problem(result.status, explanation))

    def write_error(self, problem: Problem) -> None:
        self._write_chunk("error", errorText=problem.message)
