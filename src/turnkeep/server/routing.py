"""Request handling for routes with msgspec bodies, and the OpenAPI document that describes them."""

import json
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi import FastAPI, Query
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Scope

from turnkeep._internal.json_codec import encode_for_wire
from turnkeep._internal.validation import MAX_NAME_LENGTH, validate_name
from turnkeep.dispatch.base import AnyConversation, Dispatcher
from turnkeep.server.access import ROLES_BY_ACTION, Action, Principal
from turnkeep.server.backend import Backend
from turnkeep.server.body_hints import describe_alternatives
from turnkeep.server.middleware import PRINCIPAL_SCOPE_KEY
from turnkeep.server.responses import ApiError, Problem
from turnkeep.server.views import filter_summary
from turnkeep.stores import Summary

type RouteHandler = Callable[..., Awaitable[Response]]

MAX_BODY_DEPTH = 64

_HISTORY_SIZE_FACTOR = 8
_SURROGATE_ESCAPE_PATTERN = re.compile(rb"\\u[dD][89a-fA-F]")
_JSON_MEDIA_TYPE = "application/json"
_STREAM_MEDIA_TYPE = "text/event-stream"


class ApiRequest(Request):
    """An authenticated request, with the methods that authorize it and parse its body."""

    def __init__(self, request: Request, backend: Backend, dispatcher: Dispatcher) -> None:
        super().__init__(request.scope, request.receive)
        self.backend = backend
        self.agent = backend.agent
        self.dispatcher = dispatcher
        self.principal: Principal = request.scope[PRINCIPAL_SCOPE_KEY]
        # `authorize_owner` sets this for the owner that the request names.
        self.can_view_internals = self.principal.get_permission("inspect").owners is None

    def authorize_owner(self, action: Action, requested_owner: str | None) -> str:
        """Return `requested_owner`, or the principal's own tenant if that is None.

        Raises `ApiError` with status 403 unless the principal may perform `action` for that owner.
        """
        if requested_owner is None:
            owner = self.principal.tenant
        else:
            owner = requested_owner and validate_name("owner", requested_owner)
        if not self.principal.is_allowed(action, owner):
            target = f"owner {owner!r}" if owner else "data without an owner"
            if action == "grant" and self.principal.is_allowed("send", owner):
                message = f"A grant for {target} could cover your own requests."
                raise ApiError(403, "forbidden", f"{message} Someone else must make it.")
            if owner in self.principal.get_permission(action).excluded_owners:
                message = "You may not decide for your own tenant. Someone else must do it."
                raise ApiError(403, "forbidden", message)
            roles = " or ".join(ROLES_BY_ACTION[action])
            message = f"The action {action!r} for {target} requires the role {roles} for it."
            raise ApiError(403, "forbidden", message)
        self.can_view_internals = self.principal.is_allowed("inspect", owner)
        return owner

    def resolve_readable_owners(self, requested_owner: str | None) -> frozenset[str] | None:
        """Return the owners whose data a listing may show, or None for all owners."""
        if requested_owner is None:
            return self.principal.get_permission("read").owners
        return frozenset([self.authorize_owner("read", requested_owner)])

    def filter_summaries(self, summaries: Iterable[Summary]) -> list[Summary]:
        """Return `summaries`, each with internals only if the principal has a role for it."""
        permission = self.principal.get_permission("inspect")
        return [filter_summary(item, permission.includes(item.owner)) for item in summaries]

    def require_store_admin(self, operation: str) -> None:
        """Raise a 403 `ApiError` that names `operation`, unless an admin of all owners calls."""
        if self.principal.get_permission("administer").owners is not None:
            raise ApiError(403, "forbidden", f"{operation} requires the role admin for all owners.")

    def authorize_conversation(
        self, action: Action, conversation_id: str, requested_owner: str | None
    ) -> AnyConversation:
        """Return the conversation `conversation_id`, if `authorize_owner` allows `action`."""
        owner = self.authorize_owner(action, requested_owner)
        return self.agent.conversation(conversation_id, owner=owner or None)

    async def body(self) -> bytes:
        """Return the body without a byte order mark, rejecting one above `max_body_bytes`."""
        return await self._read_body(self.backend.max_body_bytes)

    async def _read_body(self, limit: int) -> bytes:
        size_error = ApiError(413, "too_large", f"The request body exceeds {limit} bytes.")
        if int(self.headers.get("content-length", 0)) > limit:
            raise size_error
        body = bytearray()
        try:
            async for chunk in self.stream():
                body += chunk
                if len(body) > limit:
                    raise size_error
        except ClientDisconnect:
            raise ApiError(400, "invalid", "The request body is incomplete.") from None
        return bytes(body.removeprefix(b"\xef\xbb\xbf"))

    async def parse_body[T](self, body_type: type[T]) -> T:
        """Read the body, and decode it from JSON as `body_type`."""
        return parse_json(await self.body(), body_type)

    async def parse_body_with_history[T](self, body_type: type[T]) -> T:
        """Like `parse_body`, for a chat client that resends all of its messages and files.

        The body may be larger than `max_body_bytes`, so the caller must limit the part that it
        uses. It may not have more values than a body of that size, since those take the memory.
        Each lone surrogate is replaced with U+FFFD.
        """
        limit = self.backend.max_body_bytes
        body = await self._read_body(limit * _HISTORY_SIZE_FACTOR)
        if len(body) > limit and sum(map(body.count, b",[{")) > limit // 2:
            raise ApiError(413, "too_large", f"The request body has over {limit // 2} values.")
        try:
            return parse_json(body, body_type)
        except ApiError:
            # JavaScript leaves a lone surrogate when it truncates an emoji. msgspec rejects it.
            if _SURROGATE_ESCAPE_PATTERN.search(body):
                with suppress(ValueError, RecursionError):
                    return parse_json(encode_for_wire(json.loads(body)), body_type)
            raise


def parse_json[T](body: bytes, body_type: type[T]) -> T:
    """Decode `body` as `body_type`. Invalid or too deeply nested JSON raises a 422 `ApiError`."""
    try:
        # A body with few brackets cannot be too deep, so it is decoded only once.
        if body.count(b"[") + body.count(b"{") > MAX_BODY_DEPTH:
            _check_depth(msgspec.json.decode(body))
        return msgspec.json.decode(body, type=body_type)
    except (ValueError, RecursionError) as error:
        message = f"The request body is invalid: {error}."
        if isinstance(error, msgspec.ValidationError):
            message = f"{message} {describe_alternatives(body, body_type)}".rstrip()
        raise ApiError(422, "invalid", message) from None


def _check_depth(value: Any) -> None:
    """Raise `ValueError` if the JSON `value` has more than `MAX_BODY_DEPTH` levels."""
    level = [value]
    for _ in range(MAX_BODY_DEPTH):
        containers = [
            node.values() if type(node) is dict else node
            for node in level
            if type(node) in (dict, list)
        ]
        level = [child for container in containers for child in container]
    if level:
        raise ValueError(f"it is nested deeper than {MAX_BODY_DEPTH} levels")


OwnerQuery = Annotated[
    str | None,
    Query(
        max_length=MAX_NAME_LENGTH,
        description="The tenant to act for. An empty value selects the data that has no owner.",
    ),
]
LimitQuery = Annotated[int, Query(ge=1, le=500)]
BeforeQuery = Annotated[
    int | None, Query(ge=1, le=2**53, description="The `next` cursor of the previous page.")
]


class ApiRoute(APIRoute):
    """A route whose handler receives an `ApiRequest`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_api_request(request: Request) -> Response:
            backend: Backend = request.app.backend
            return await handle_request(
                ApiRequest(request, backend, await backend.get_dispatcher())
            )

        return handle_api_request

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Match `scope`, treating an encoded slash in the last segment as part of an id.

        Starlette matches the decoded path, which would route the id `a%2Fmessages` to the messages
        of conversation `a`.
        """
        last_segment = (scope.get("raw_path") or b"").rpartition(b"/")[2]
        if b"%2f" in last_segment.lower() and not self.path.endswith("}"):
            return Match.NONE, {}
        return super().matches(scope)


class Operation(NamedTuple):
    """An API route, with the body types that the OpenAPI document gives for it."""

    method: str
    path: str
    operation_id: str
    handler: RouteHandler
    request_type: Any
    response_types: dict[int, Any]
    event_type: Any
    file_media_type: str | None


class OperationRegistry(list[Operation]):
    """The operations that one route module defines, in matching order."""

    def add_operation[H: RouteHandler](
        self,
        method: str,
        path: str,
        response_types: dict[int, Any],
        *,
        request_type: Any = None,
        event_type: Any = None,
        file_media_type: str | None = None,
        operation_id: str | None = None,
    ) -> Callable[[H], H]:
        """Return a decorator that registers a handler for `method` and `/api{path}`.

        Args:
            response_types: The type of the JSON response body for each HTTP status, or None
                if it has no body.
            request_type: The type of the JSON request body, if there is one.
            event_type: The type of each server-sent event, if the operation can stream.
            file_media_type: The media type of the response, if the operation returns a file.
            operation_id: The OpenAPI operation id, by default the handler's name. Generated
                clients depend on it, so pass the old name when renaming a handler.
        """

        def register_handler(handler: H) -> H:
            operation = Operation(
                method=method,
                path=f"/api{path}",
                operation_id=operation_id or handler.__name__,
                handler=handler,
                request_type=request_type,
                response_types=response_types,
                event_type=event_type,
                file_media_type=file_media_type,
            )
            self.append(operation)
            return handler

        return register_handler


def build_openapi_document(app: FastAPI, operations: Iterable[Operation]) -> dict[str, Any]:
    """Return the OpenAPI document. FastAPI describes the parameters, and msgspec the bodies."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    # Each OpenAPI media type object, with the Python type whose schema it will hold.
    typed_media: list[tuple[dict[str, Any], Any]] = []
    stream_media: list[dict[str, Any]] = []

    def add_content(parent: dict[str, Any], media_type: str, body_type: Any) -> dict[str, Any]:
        media: dict[str, Any] = parent.setdefault("content", {}).setdefault(media_type, {})
        typed_media.append((media, body_type))
        return media

    for operation in operations:
        entry = document["paths"][operation.path.replace(":path", "")][operation.method.lower()]
        responses = entry["responses"] = {"default": {"description": "Error"}}
        add_content(responses["default"], _JSON_MEDIA_TYPE, Problem)
        for status, body_type in operation.response_types.items():
            response = responses.setdefault(str(status), {"description": "Success"})
            if body_type is not None:
                add_content(response, _JSON_MEDIA_TYPE, body_type)
        if operation.event_type:
            response = responses.setdefault("200", {"description": "Events"})
            stream_media.append(add_content(response, _STREAM_MEDIA_TYPE, operation.event_type))
        if operation.file_media_type:
            file_content: Any = {operation.file_media_type: {}}
            responses["200"] = {"description": "File", "content": file_content}
        if operation.request_type:
            request_body = entry.setdefault("requestBody", {"required": True})
            add_content(request_body, _JSON_MEDIA_TYPE, operation.request_type)
    schemas, components = msgspec.json.schema_components(
        [body_type for _, body_type in typed_media], ref_template="#/components/schemas/{name}"
    )
    for (media, _), schema in zip(typed_media, schemas, strict=True):
        media["schema"] = schema
    for media in stream_media:  # a stream's schema describes one event, whose `data` is JSON
        data = {"type": "string"}
        if media["schema"]:  # An untyped stream follows another protocol, which may send "[DONE]".
            data |= {"contentMediaType": _JSON_MEDIA_TYPE, "contentSchema": media["schema"]}
        media["schema"] = {"type": "object", "properties": {"id": {"type": "string"}, "data": data}}
    security_schemes = {"token": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": components, "securitySchemes": security_schemes}
    return document | {"security": [{"token": []}]}
