"""The endpoints for `useChat` of Vercel's AI SDK. A chat is a conversation."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Literal

from msgspec import UNSET, Struct
from starlette.responses import Response

from turnkeep.dispatch.base import AnyConversation, get_conversation_key
from turnkeep.messages import Media
from turnkeep.server.access import Action
from turnkeep.server.chat_reader import ChatReader
from turnkeep.server.responses import ApiError, EventStreamResponse, build_json_response
from turnkeep.server.routes import turns
from turnkeep.server.routes.chat.ai_sdk_messages import UiMessage, UiPart, build_ui_messages
from turnkeep.server.routes.chat.ai_sdk_stream import (
    REPEATED_APPROVAL_SUFFIX,
    AiSdkStream,
)
from turnkeep.server.routes.chat.submission import ChatInput, ClientResult, is_writing
from turnkeep.server.routing import ApiRequest, OperationRegistry, OwnerQuery

routes = OperationRegistry()


class ChatRequest(Struct, rename="camel"):
    """The request of `DefaultChatTransport`. `message` may replace `messages` with its last item.

    `context` is any JSON value about the page, for the model.
    """

    id: str
    messages: list[UiMessage] = []
    message: UiMessage | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    context: Any = None


@routes.add_operation("POST", "/chat", {}, request_type=ChatRequest, event_type=Any)
async def run_chat(request: ApiRequest, owner: OwnerQuery = None) -> Response:
    """Send, edit or regenerate a user message, or continue with approvals and tool results."""
    body = await request.parse_body_with_history(ChatRequest)
    messages = [*body.messages, body.message] if body.message else body.messages
    if not messages:
        raise ApiError(422, "invalid", "`messages` must have at least one message.")
    is_regeneration = body.trigger == "regenerate-message"
    named_indexes = (index for index, item in enumerate(messages) if item.id == body.message_id)
    index = len(messages) - 1 if is_regeneration else next(named_indexes, len(messages) - 1)
    chat_input = ChatInput(repeats_decisions=True, context=frozendict(context=body.context))
    user_message = next((item for item in messages[index::-1] if item.role == "user"), None)
    chat_input.message_id = user_message.id if user_message else None
    response = None
    if messages[index] is user_message:
        is_edit = user_message.id == body.message_id
        chat_input.intent = "regenerate" if is_regeneration or is_edit else "send"
        chat_input.content = [*filter(None, map(_convert_user_part, user_message.parts))]
    elif messages[index].role == "assistant" and not is_regeneration:
        response = messages[index]
        chat_input.decisions = [*filter(None, map(_parse_approval, response.parts))]
        chat_input.results = [*filter(None, map(_parse_result, response.parts))]
    else:
        raise ApiError(422, "invalid", "The last of `messages` must be a user message.")
    action: Action = "read" if response else "send"
    conversation = request.authorize_conversation(action, body.id, owner)
    return await _build_stream_response(AiSdkStream(request, conversation, chat_input, response))


@routes.add_operation("GET", "/chat/{id:path}/stream", {204: None}, event_type=Any)
async def resume_chat_stream(request: ApiRequest, id: str, owner: OwnerQuery = None) -> Response:
    """Stream the last response from its start. The status is 204 if it is known to be delivered."""
    conversation = request.authorize_conversation("read", id, owner)
    async with _open_reader(request, conversation) as reader:
        turn = reader.state.root.turn
        delivered_turn_id = reader.delivered_turn_ids.get(request.principal.name)
        if not turn or turn.summary.is_removed or turn.started.id == delivered_turn_id:
            return Response(status_code=204)
    return await _build_stream_response(AiSdkStream(request, conversation, ChatInput()))


@routes.add_operation("GET", "/chat/{id:path}/messages", {200: list[UiMessage]})
async def list_chat_messages(request: ApiRequest, id: str, owner: OwnerQuery = None) -> Response:
    """Return the transcript as the initial `messages` of `useChat`. A new chat has none."""
    conversation = request.authorize_conversation("read", id, owner)
    async with _open_reader(request, conversation) as reader:
        return build_json_response(build_ui_messages(request, reader.state))


@routes.add_operation("POST", "/chat/{id:path}/stop", {200: turns.Cancellation})
async def stop_chat(request: ApiRequest, id: str, owner: OwnerQuery = None) -> Response:
    """Cancel the running turn, unless it is writing, which would make the outcome unknown."""
    conversation = request.authorize_conversation("send", id, owner)
    async with _open_reader(request, conversation) as reader:
        turn = reader.state.root.turn
        if not (turn and turn.is_active) or is_writing(reader.state):
            return build_json_response(turns.Cancellation(cancelled=False))
    return await turns.cancel_turn(request, id, owner)


def _open_reader(
    request: ApiRequest, conversation: AnyConversation
) -> AbstractAsyncContextManager[ChatReader]:
    key = get_conversation_key(conversation)
    return request.backend.chat_readers.open_reader(request.agent.store, key)


async def _build_stream_response(stream: AiSdkStream) -> Response:
    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async with aclosing(stream.stream_chunks()) as chunks:
            async for chunk in chunks:
                yield chunk
        yield b"data: [DONE]\n\n"

    response = await EventStreamResponse.from_chunks(iterate_chunks())
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def _convert_user_part(part: UiPart) -> str | Media | None:
    """Return the text or the file in `part`, or None for another type of part."""
    if part.type != "file":
        return part.text if part.type == "text" else None
    header, _, data = (part.url or "").partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        message = "Send a file as a base64 data URL. The service does not fetch URLs."
        raise ApiError(422, "invalid", message)
    media_type = part.media_type or header.removeprefix("data:").partition(";")[0]
    return Media(media_type, data, part.filename or "")


def _parse_approval(part: UiPart) -> turns.NewDecision | None:
    if part.state != "approval-responded":
        return None
    approval = part.approval
    if approval is None or approval.approved is None:
        message = "A part in the state approval-responded requires `approval.approved`."
        raise ApiError(422, "invalid", message)
    question_id = approval.id.removesuffix(REPEATED_APPROVAL_SUFFIX)
    if approval.approved:
        return turns.Approval(question_id, reason=approval.reason or "")
    return turns.Denial(question_id, approval.reason or "")


def _parse_result(part: UiPart) -> ClientResult | None:
    if part.tool_call_id and part.state == "output-available":
        return ClientResult(part.tool_call_id, None if part.output is UNSET else part.output)
    if part.tool_call_id and part.state == "output-error":
        return ClientResult(part.tool_call_id, part.error_text or "The tool failed.", is_error=True)
    return None
