"""`Service`, the ASGI application that serves an agent."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response

from turnkeep._internal.validation import (
    validate_choice,
    validate_flag,
    validate_number,
)
from turnkeep._internal.version import __version__
from turnkeep.dispatch.local import LocalDispatcher
from turnkeep.errors import TurnkeepError, UsageError
from turnkeep.runtime.agent import Agent
from turnkeep.server.access import OPERATOR, Authenticator, bearer_tokens
from turnkeep.server.backend import Backend, DispatcherFactory
from turnkeep.server.middleware import SecurityMiddleware, validate_hosts, validate_origins
from turnkeep.server.responses import build_error_response
from turnkeep.server.routes import (
    agui,
    ai_sdk,
    conversations,
    deliveries,
    grants,
    inbox,
    retention,
    search,
    timeline,
    turns,
)
from turnkeep.server.routing import ApiRoute, build_openapi_document
from turnkeep.stores import MemoryStore

_OPERATIONS = [
    *turns.routes,
    *agui.routes,
    *ai_sdk.routes,
    *deliveries.routes,
    *grants.routes,
    *retention.routes,
    *inbox.routes,
    *search.routes,
    *timeline.routes,
    *conversations.routes,
]
_CONSOLE_DIRECTORY = Path(__file__).with_name("console")
# Not from `mimetypes`: some systems map .js to text/plain, which browsers refuse to execute.
_MEDIA_TYPES = frozendict({".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"})


class Service(FastAPI):
    """An ASGI application with an agent's HTTP API, chat endpoints and web console.

    Run it with any ASGI server, or mount it in your own application. It seals journals with the
    agent's `signing_key`, or with the user's key file if the agent has none. It accepts only
    grants that were signed with a passkey.

    Args:
        agent: The agent to serve.
        token: The bearer token of a single admin, named `operator`. Pass exactly one of `token`
            and `authenticate`.
        authenticate: A sync or async function that returns a request's `Principal`, or None to
            reject the request.
        hosts: The host names to accept in the `Host` header, in addition to the loopback names.
        origins: The origins of other sites whose pages may call the API, such as a chat front end.
        dispatcher: A function that builds the dispatcher from the agent. By default, turns run in
            this process.
        max_body_bytes: The maximum size of a request body. A larger one gets status 413. A chat
            front end's history may be 8 times as large.
        max_streams: The maximum number of open event streams and `?wait=true` requests. With
            `authenticate`, one principal can use half of those that the others leave free.
        client_context: What becomes of the context and state that a chat front end sends. The model
            reads them unless they are `"ignored"`, and they taint the conversation unless they
            are `"trusted"`.
        show_reasoning: Whether chat front ends show the model's reasoning to principals without a
            role.
        ephemeral: Whether to accept an agent whose store is in memory, as in a test.

    Raises:
        UsageError: An argument is invalid, or the store is in memory and `ephemeral` is False.
    """

    def __init__(
        self,
        agent: Agent[Any, Any],
        *,
        token: str | None = None,
        authenticate: Authenticator | None = None,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
        dispatcher: DispatcherFactory = LocalDispatcher,
        max_body_bytes: int = 4 * 1024 * 1024,
        max_streams: int = 5000,
        client_context: Literal["untrusted", "trusted", "ignored"] = "untrusted",
        show_reasoning: bool = False,
        ephemeral: bool = False,
    ) -> None:
        if (token is None) == (authenticate is None):
            raise UsageError("Service requires exactly one of token= and authenticate=.")
        validate_number("max_body_bytes", max_body_bytes)
        validate_number("max_streams", max_streams)
        validate_choice("client_context", client_context, ("untrusted", "trusted", "ignored"))
        validate_flag("show_reasoning", show_reasoning)
        validate_flag("ephemeral", ephemeral, optional=True)
        if isinstance(agent.store, MemoryStore) and not ephemeral:
            raise UsageError(
                f"Agent {agent.name!r} stores its conversations in memory, so a restart would lose "
                'them. Give it a store, such as store="support.db", or pass ephemeral=True in a '
                "test."
            )
        super().__init__(
            title="Turnkeep",
            version=__version__,
            openapi_url="/api/openapi.json",
            docs_url=None,  # Swagger UI and ReDoc load scripts from other hosts
            redoc_url=None,
            redirect_slashes=False,
            lifespan=self.lifespan,
        )
        allowed_origins = validate_origins(origins)
        self.add_middleware(
            SecurityMiddleware,
            authenticate=authenticate or bearer_tokens({token or "": OPERATOR}),
            hosts=validate_hosts(hosts),
            origins=allowed_origins,
        )
        if allowed_origins:  # added last, so it runs first: a preflight request carries no token
            self.add_middleware(
                CORSMiddleware,
                allow_origins=sorted(allowed_origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
            )
        self.backend = Backend(
            agent, dispatcher, max_body_bytes, max_streams, client_context, show_reasoning
        )
        for error_type in (TurnkeepError, HTTPException, RequestValidationError, Exception):
            self.add_exception_handler(error_type, _handle_exception)
        self.router.route_class = ApiRoute
        for operation in _OPERATIONS:
            self.add_api_route(
                operation.path,
                operation.handler,
                methods=[operation.method],
                operation_id=operation.operation_id,
            )
        self.add_route("/", _serve_index, include_in_schema=False)
        self.add_route("/console/{name}", _serve_console_file, include_in_schema=False)
        self.add_route("/health", _serve_health_check, include_in_schema=False)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Return a context manager that resumes interrupted turns on entry, and drains on exit.

        A mounted application's lifespan does not run, so pass this method to the outer one as
        `FastAPI(lifespan=service.lifespan)`, or enter it within that application's own lifespan.

        Args:
            app: The application, which ASGI frameworks pass to a lifespan. It is not used.
        """
        return self.backend.manage_lifespan()

    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, which is built on first use."""
        self.openapi_schema = self.openapi_schema or build_openapi_document(self, _OPERATIONS)
        return self.openapi_schema


async def _handle_exception(request: Request, error: Exception) -> Response:
    return build_error_response(error)


async def _serve_index(request: Request) -> Response:
    return FileResponse(_CONSOLE_DIRECTORY / "index.html", media_type="text/html")


async def _serve_console_file(request: Request) -> Response:
    """Return a console asset. The requested name is only compared, never used as a path."""
    for file in _CONSOLE_DIRECTORY.iterdir():
        if file.name == request.path_params["name"] and file.suffix in _MEDIA_TYPES:
            return FileResponse(file, media_type=_MEDIA_TYPES[file.suffix])
    raise HTTPException(404)


async def _serve_health_check(request: Request) -> Response:
    return PlainTextResponse("ok")
