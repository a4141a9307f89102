"""JSON responses, error responses and server-sent event streams."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from turnkeep import errors
from turnkeep._internal import json_codec

log = logging.getLogger("turnkeep")

KEEP_ALIVE = b":\n\n"
SEND_TIMEOUT_SECONDS = 120.0

_STATUS_AND_CODE_BY_ERROR: frozendict[type[errors.TurnkeepError], tuple[int, str]] = frozendict(
    {
        errors.ConversationNotFound: (404, "not_found"),
        errors.ConversationBusy: (409, "busy"),
        errors.ConversationPaused: (409, "paused"),
        errors.WrongAgent: (409, "other_agent"),
        errors.DecisionError: (409, "decision"),
        errors.StoreDamaged: (409, "damaged"),
        errors.VerificationError: (409, "damaged"),
        errors.PromptBlocked: (422, "blocked"),
        errors.UsageError: (422, "invalid"),
    }
)
# These replace the library's messages, whose remedies name Python methods.
_MESSAGE_BY_CODE = frozendict(
    not_found="There is no such conversation. Ids are scoped to an owner, so check both the id and "
    "the owner.",
    busy="A turn is running in this conversation. Wait for it to end, or cancel it.",
    paused="The last turn is waiting for a decision, a result or a timer. Wait, decide, or cancel "
    "or supersede that turn.",
)


class Problem(Struct, tag="Error"):
    """The error that rejected a request or ended a stream. `code` is machine-readable."""

    code: str
    message: str


class ApiError(errors.TurnkeepError):
    """An error that is sent to the client with the HTTP `status` and the `Problem` code `code`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def build_json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_codec.encode_for_wire(value), status, headers, "application/json")


def _map_error(error: Exception) -> tuple[int, Problem]:
    """Return the HTTP status and body for `error`, hiding the message of an unexpected error."""
    if isinstance(error, ApiError):
        return error.status, Problem(error.code, str(error))
    if isinstance(error, HTTPException):
        return error.status_code, Problem(HTTPStatus(error.status_code).name.lower(), error.detail)
    if isinstance(error, RequestValidationError):
        # `loc` is the source (query, header or path), the parameter, and then any union member.
        messages = (
            f"{detail['loc'][1]}: {detail['msg']}, got {detail['input']!r:.80}."
            for detail in error.errors()
        )
        return 422, Problem("invalid", " ".join(messages))
    for error_type, (status, code) in _STATUS_AND_CODE_BY_ERROR.items():
        if isinstance(error, error_type):
            return status, Problem(code, _MESSAGE_BY_CODE.get(code, str(error)))
    if not isinstance(error, errors.TurnkeepError):  # Starlette raises it again, to be logged
        return 500, Problem("internal", "The request failed. See the service's log for the cause.")
    log.error("A request failed: %s", error)  # the message may contain the store's address
    return 503, Problem("unavailable", "The service is unavailable. See its log for the cause.")


def build_problem(error: Exception) -> Problem:
    """Return the body that describes `error` to a client."""
    return _map_error(error)[1]


def build_error_response(error: Exception) -> Response:
    """Return the JSON response, with its status and headers, that describes `error`."""
    status, problem = _map_error(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return build_json_response(problem, status, getattr(error, "headers", None) or headers)


def encode_event(value: object, position: int | None = None) -> bytes:
    """Encode `value` as a server-sent event, with the journal `position` as its id if given."""
    data = b"data: %b\n\n" % json_codec.encode_for_wire(value)
    return data if position is None else b"id: %d\n%b" % (position, data)


def encode_events(values: Iterable[object]) -> bytes:
    """Encode `values` as server-sent events in one chunk, so that they take a single write."""
    return b"".join(map(encode_event, values))


class EventStreamResponse(StreamingResponse):
    """A stream of server-sent events. A `TurnkeepError` ends it with a `Problem` event."""

    def __init__(self, first_chunk: bytes, remaining_chunks: AsyncGenerator[bytes]) -> None:
        async def iterate_chunks() -> AsyncGenerator[bytes]:
            yield first_chunk
            try:
                async for chunk in remaining_chunks:
                    yield chunk
            except errors.TurnkeepError as error:
                yield encode_event(build_problem(error))

        super().__init__(iterate_chunks(), 200, {"X-Accel-Buffering": "no"}, "text/event-stream")
        self._remaining_chunks = remaining_chunks

    @classmethod
    async def from_chunks(cls, chunks: AsyncGenerator[bytes]) -> EventStreamResponse:
        """Await the first of `chunks`, so that an error before it gets a normal HTTP status."""
        return cls(await anext(chunks), chunks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the stream. A client that stops reading is disconnected, to free its stream."""

        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                await send(message)

        async with aclosing(self._remaining_chunks), cancel_on_disconnect(receive):
            await self.stream_response(send_with_timeout)


@asynccontextmanager
async def cancel_on_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Exit the block without an error when the client disconnects or `TimeoutError` is raised."""
    timeout = asyncio.timeout(None)

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        timeout.reschedule(0)

    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        with suppress(TimeoutError):
            async with timeout:
                yield
    finally:
        disconnect_task.cancel()
