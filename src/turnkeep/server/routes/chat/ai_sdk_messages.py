"""The AI SDK's UI messages, and the conversion of a transcript to them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Media, Message, Text, ToolResult
from turnkeep.results import TurnResult
from turnkeep.server import views
from turnkeep.server.routes.chat.stream import list_blocks
from turnkeep.server.routes.chat.submission import can_approve, can_run_in_client
from turnkeep.server.routes.chat.transcript import (
    CallView,
    build_call_view,
    iterate_entries,
    list_exchanges,
)
from turnkeep.server.routing import ApiRequest
from turnkeep.server.secret_masking import mask_model_args


class UiApproval(Struct, omit_defaults=True, rename="camel"):
    """The approval of a tool part. `id` is the id of the question, with an optional suffix."""

    id: str
    approved: bool | None = None
    reason: str | None = None
    request_reason: str | None = None


class UiPart(Struct, omit_defaults=True, rename="camel"):
    """A part of an AI SDK `UIMessage`. Its `type` determines which other fields it has."""

    type: str
    text: str | None = None
    url: str | None = None
    media_type: str | None = None
    filename: str | None = None
    source_id: str | None = None
    title: str | None = None
    id: str | None = None
    data: Any = UNSET
    tool_call_id: str | None = None
    state: str | None = None
    input: Any = UNSET
    output: Any = UNSET
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: UiApproval | None = None


class UiMessage(Struct, omit_defaults=True):
    """An AI SDK `UIMessage`."""

    id: str
    role: str
    parts: list[UiPart]
    metadata: Any = None


def get_response_id(turn_id: str, user_message_id: str) -> str:
    return f"{turn_id}_{user_message_id}"


def find_last_step_index(parts: Sequence[UiPart]) -> int:
    return max((index for index, part in enumerate(parts) if part.type == "step-start"), default=0)


def build_metadata(result: TurnResult[Any]) -> dict[str, Any]:
    return {"status": result.status, "questions": result.questions}


def build_output_part(value: Any) -> UiPart:
    return UiPart("data-output", id="output", data=value)


def list_answer_parts(request: ApiRequest, result: TurnResult[Any]) -> list[UiPart]:
    """Return the part with the validated answer of `result`, if it has a typed one."""
    if result.status != "completed" or not request.agent.spec.output.schema:
        return []
    return [build_output_part(views.build_turn_view(result, include_internals=False).output)]


def list_source_parts(message: Message) -> list[UiPart]:
    """Return a part for each web page that `message` cites. A page renders its URL as a link."""
    titles_by_url = {
        citation.url: citation.title
        for part in message.parts
        if type(part) is Text
        for citation in part.citations
        if citation.url.lower().startswith(("http://", "https://"))
    }
    return [
        UiPart("source-url", url=url, source_id=url, title=title or None)
        for url, title in titles_by_url.items()
    ]


def convert_result(result: ToolFinished | ToolResult) -> tuple[str, dict[str, Any]]:
    """Return the state of a finished tool part, and its fields. Structured JSON is parsed."""
    if result.outcome == "denied":
        return "output-denied", {}
    if result.outcome != "ran":
        return "output-error", {"errorText": result.content}
    output: Any = result.content
    if output.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            output = msgspec.json.decode(output)
    return "output-available", {"output": output}


def build_ui_messages(request: ApiRequest, state: State) -> list[UiMessage]:
    """Return the transcript, with the ids and parts that the streams of its turns have."""
    spec = request.agent.spec
    reply_ids = {item.reply_call_id: item.key.message_id for item in list_exchanges(state)}
    imported_results = {
        result.call_id: result for message in state.root.messages for result in message.tool_results
    }
    messages: list[UiMessage] = []
    responses_by_turn_id: dict[str, UiMessage] = {}
    for entry in iterate_entries(state):
        message = entry.message
        if message.role == "user":
            messages.append(UiMessage(entry.id, "user", _convert_user_parts(message)))
        elif message.role == "assistant":
            if not messages or messages[-1].role == "user":
                user_message_id = messages[-1].id if messages else ""
                response_id = get_response_id(entry.turn_id, user_message_id)
                messages.append(UiMessage(response_id, "assistant", []))
            responses_by_turn_id[entry.turn_id] = messages[-1]
            parts = messages[-1].parts
            parts.append(UiPart("step-start"))
            parts += [
                UiPart(kind, text, state="done") for kind, text in list_blocks(request, message)
            ]
            parts += list_source_parts(message)
            for call in message.tool_calls:
                view = build_call_view(spec, state, call)
                if view is None and (result := imported_results.get(call.id)):
                    view = CallView(call.id, call.name, mask_model_args(spec, state, call), result)
                parts += [_convert_call(request, state, view)] if view else []
        for result in message.tool_results:
            if reply_id := reply_ids.get(result.call_id):
                # The answer to a form is an input of its call, and not the result.
                is_form = state.deferred_calls[result.call_id].id in state.form_answer_digests
                reply_parts = [] if is_form else [UiPart("text", result.content)]
                messages.append(UiMessage(reply_id, "user", reply_parts))
    for turn in state.turns:
        if turn.phase.status and (response := responses_by_turn_id.get(turn.started.id)):
            _add_turn_result(request, state, turn, response)
    return messages


def _add_turn_result(
    request: ApiRequest, state: State, turn: TurnSummary, response: UiMessage
) -> None:
    """Give `response` what `AiSdkStream` sends when `turn` pauses or ends."""
    result = TurnResult(state, turn, request.agent.spec.output.parse)
    response.metadata = build_metadata(result)
    parts = response.parts
    step_parts = parts[find_last_step_index(parts) :]
    approvals = [part for part in step_parts if part.state == "approval-requested"]
    if approvals and any(
        part.state == "input-available" and part.provider_executed for part in step_parts
    ):
        other_parts = [part for part in parts if part.state != "approval-requested"]
        response.parts = [*other_parts, UiPart("step-start"), *approvals]
    response.parts += list_answer_parts(request, result)


def _convert_user_parts(message: Message) -> list[UiPart]:
    parts = []
    for part in message.parts:
        if isinstance(part, Text):
            parts.append(UiPart("text", part.text))
        elif isinstance(part, Media):
            url = f"data:{part.media_type};base64,{part.data}"
            parts.append(UiPart("file", None, url, part.media_type, part.name or None))
    return parts


def _convert_call(request: ApiRequest, state: State, call: CallView) -> UiPart:
    part = UiPart(f"tool-{call.tool}", tool_call_id=call.id, state="input-available")
    part.input = call.args
    part.provider_executed = not can_run_in_client(request, state, call.question)
    if call.result:
        part.state, fields = convert_result(call.result)
        part.output = fields.get("output", UNSET)
        part.error_text = fields.get("errorText")
        part.approval = UiApproval(call.id, False) if call.result.outcome == "denied" else None
    elif call.question and can_approve(request, state, call.question):
        part.state = "approval-requested"
        part.approval = UiApproval(call.question.id, request_reason=call.question.reason)
    return part
