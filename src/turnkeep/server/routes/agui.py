"""The AG-UI endpoint. A thread is a conversation, and an interrupt is a question."""

from typing import Annotated, Any

from ag_ui import core as ag
from msgspec import UNSET, Meta
from pydantic import ValidationError
from starlette.responses import Response

from turnkeep._internal import json_codec
from turnkeep.decisions import DeferredCall
from turnkeep.dispatch.base import AnyConversation
from turnkeep.messages import Media
from turnkeep.server.access import Action
from turnkeep.server.responses import ApiError, EventStreamResponse
from turnkeep.server.routes import turns
from turnkeep.server.routes.chat.ag_ui_stream import AgUiStream
from turnkeep.server.routes.chat.submission import ChatInput, ClientResult
from turnkeep.server.routing import ApiRequest, OperationRegistry, OwnerQuery, parse_json

routes = OperationRegistry()

_RUN_INPUT_TYPE = Annotated[
    dict[str, Any],
    Meta(
        description="An AG-UI `RunAgentInput`.",
        examples=[
            {
                "threadId": "t",
                "runId": "r",
                "messages": [{"id": "m", "role": "user", "content": "Hi"}],
            }
        ],
    ),
]


@routes.add_operation("POST", "/ag-ui", {}, request_type=_RUN_INPUT_TYPE, event_type=Any)
async def run_ag_ui(request: ApiRequest, owner: OwnerQuery = None) -> Response:
    """Send, edit or regenerate the newest user message, or continue the thread.

    A run without messages restores the thread's messages and its interrupts.
    """
    body = await request.parse_body_with_history(dict[str, Any])
    try:
        run_input = ag.RunAgentInput.model_validate(body)
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "body"
        message = f"The request body is not a valid RunAgentInput. {location}: {detail['msg']}."
        raise ApiError(422, "invalid", message) from None
    chat_input = _parse_messages(run_input)
    action: Action = "read" if chat_input.intent == "continue" else "send"
    conversation = request.authorize_conversation(action, run_input.thread_id, owner)
    if run_input.resume:
        chat_input.decisions = await _parse_decisions(conversation, run_input.resume)
    stream = AgUiStream(request, conversation, chat_input, run_input)
    return await EventStreamResponse.from_chunks(stream.stream_chunks())


def _parse_messages(run_input: ag.RunAgentInput) -> ChatInput:
    """Return the newest user message of `run_input`, the results after it, and the context."""
    context = [item.model_dump() for item in run_input.context or ()]
    chat_input = ChatInput(
        run_id=run_input.run_id, context=frozendict(context=context, state=run_input.state)
    )
    results = []
    has_response = bool(run_input.resume)
    for message in reversed(run_input.messages):
        if isinstance(message, ag.UserMessage):
            chat_input.message_id = message.id
            chat_input.content = _convert_content(message.content)
            chat_input.intent = "continue" if has_response else "send"
            break
        has_response |= message.role in ("assistant", "tool")
        if isinstance(message, ag.ToolMessage):
            content = _convert_content(message.content)
            if any(isinstance(item, Media) for item in content):
                raise ApiError(422, "invalid", "The content of a tool message must be text.")
            text = message.error or "".join(map(str, content))
            results.append(ClientResult(message.tool_call_id, text, bool(message.error)))
    chat_input.results = results[::-1]
    return chat_input


def _convert_content(content: str | list[Any]) -> list[str | Media]:
    """Convert the content of an AG-UI message, rejecting media that is not inline."""
    if isinstance(content, str):
        return [content]
    items: list[str | Media] = []
    for part in content:
        if isinstance(part, ag.TextPart):
            items.append(part.text)
        elif isinstance(part.source, ag.DataSource):
            items.append(Media(part.source.mime_type, part.source.value))
        else:
            raise ApiError(
                422, "invalid", "Send media as inline data. The service does not fetch URLs."
            )
    return items


class _ResumePayload(turns.StrictBody, rename="camel"):
    """The payload with which a client answers an interrupt."""

    approved: bool | None = None
    edited_args: dict[str, Any] | None = None
    reason: str | None = None
    result: Any = UNSET
    retry: bool = False


async def _parse_decisions(
    conversation: AnyConversation, entries: list[ag.ResumeEntry]
) -> list[turns.NewDecision]:
    """Convert the answers to interrupts into decisions.

    A client must answer every interrupt, so cancelling the wait for a result or a time is no
    decision: it would wrongly state that the call had no effect.
    """
    async with conversation.cache_entry.open_reader() as journal:
        states = [journal.state.question_states.get(entry.interrupt_id) for entry in entries]
    new_decisions: list[turns.NewDecision] = []
    for entry, question_state in zip(entries, states, strict=True):
        question = question_state and question_state.question
        if not isinstance(question, DeferredCall):
            new_decisions.append(_parse_decision(entry))
        elif entry.status != "cancelled":
            if entry.payload is None:
                message = f"`payload` must hold the result for interrupt {question.id!r}."
                raise ApiError(422, "invalid", message)
            result = parse_json(json_codec.encode_json(entry.payload), object)
            new_decisions.append(turns.Resolution(question.id, result))
        elif question.prompt:
            new_decisions.append(turns.CallFailure(question.id, "The user declined to answer."))
    return new_decisions


def _parse_decision(entry: ag.ResumeEntry) -> turns.NewDecision:
    """Convert the answer to an approval or an unknown outcome. Cancelling it is a denial."""
    question_id = entry.interrupt_id
    if entry.status == "cancelled":
        return turns.Denial(question_id)
    payload = parse_json(json_codec.encode_json(entry.payload), _ResumePayload)
    reason = payload.reason or ""
    match payload.approved, payload.result is not UNSET, payload.retry:
        case True, False, False:
            return turns.Approval(question_id, payload.edited_args, reason)
        case False, False, False:
            return turns.Denial(question_id, reason)
        case None, True, False:
            return turns.Settlement(question_id, payload.result, reason)
        case None, False, True:
            return turns.Rerun(question_id, reason)
    raise ApiError(
        422, "invalid", "`payload` must set exactly one of `approved`, `result` and `retry`."
    )
