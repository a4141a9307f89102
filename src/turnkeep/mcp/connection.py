"""A single connection to an MCP server.

The SDK requires the task that enters a client's context to exit it, so each connection has a task
of its own.
"""

import asyncio
import atexit
import concurrent.futures
import contextvars
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.client import NotificationFilter, Transport
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from turnkeep._internal.secret_registry import redact_registered_secrets
from turnkeep._internal.version import __version__
from turnkeep.mcp.launch import (
    HTTPConfig,
    MCPServerError,
    ProtocolMode,
    StdioConfig,
    TransportConfig,
)
from turnkeep.mcp.oauth import create_user_auth, describe_oauth_error
from turnkeep.mcp.open_requests import OpenRequests
from turnkeep.mcp.process import open_stdio_transport
from turnkeep.mcp.responses import ResultNormalizer

log = logging.getLogger("turnkeep.mcp")

_MAX_MESSAGE_BYTES = 64 * 1024 * 1024
_MAX_STDERR_LINE_LENGTH = 65536
_CLOSE_TIMEOUT_SECONDS = 2
_EXIT_TIMEOUT_SECONDS = 10
# The SDK also uses these JSON-RPC codes for HTTP failures, such as a gateway timeout.
_HTTP_FAILURE_CODES = frozenset(
    {types.INTERNAL_ERROR, types.INVALID_REQUEST, types.CONNECTION_CLOSED}
)
_LIST_CHANGED_METHODS = ("notifications/tools/list_changed", "notifications/resources/list_changed")

_open_connections: set[Connection] = set()


class Connection:
    """A connection to the server `name`, which starts connecting as soon as it is created.

    It belongs to the background event loop. Only `close` may be called from another thread.

    It calls `on_list_changed` when the server announces a change to its tools or resources.

    Attributes:
        client: The SDK client, usable once `wait_until_connected` has returned.
        open_requests: The tool calls that await a response. Callers maintain it.
        has_resources: Whether the server lists any resource, or None if that is not known.
        closed: Resolved when the transport has closed and any server process has exited.
    """

    client: Client

    def __init__(
        self,
        name: str,
        launch: TransportConfig,
        connect_timeout: float,
        protocol: ProtocolMode,
        on_list_changed: Callable[[], None],
    ) -> None:
        self.name = name
        self.launch = launch
        self.connect_timeout = connect_timeout
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self.open_requests = OpenRequests(name, self.is_transport_error)
        self.has_resources: bool | None = None
        self._on_list_changed = on_list_changed
        self.closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.closed.set_running_or_notify_cancel()  # A cancelled waiter must not cancel it.
        self._connect_finished = asyncio.Event()
        self._close_requested = asyncio.Event()
        self._cancel_scope = anyio.CancelScope(deadline=anyio.current_time() + connect_timeout)
        self._connect_failure: str | None = None
        self._last_http_status = 0
        self._stderr_tail: deque[str] = deque(maxlen=5)
        self._stderr_reader: threading.Thread | None = None
        if not _open_connections:
            # Exit hooks run in reverse order, so this one runs before the background loop stops.
            atexit.unregister(_close_all_connections)
            atexit.register(_close_all_connections)
        _open_connections.add(self)
        # The task outlives the call that opened the connection, so it gets an empty context.
        self._owner_task = self._loop.create_task(self._run_client(), context=contextvars.Context())

    @property
    def is_owned_by_process(self) -> bool:
        """False in a forked child, which must neither use nor close its parent's connection."""
        return self._pid == os.getpid()

    @property
    def is_connect_finished(self) -> bool:
        """Whether the connection attempt has either succeeded or failed."""
        return self._connect_finished.is_set()

    @property
    def is_unusable(self) -> bool:
        """Whether the connection is closing, closed, or inherited from a parent process."""
        return self._close_requested.is_set() or self.closed.done() or not self.is_owned_by_process

    @property
    def has_dynamic_tools(self) -> bool:
        """Whether the connected server declares that its list of tools can change."""
        tools = self.client.server_capabilities.tools
        return bool(tools and tools.list_changed)

    async def wait_until_connected(self) -> None:
        """Wait for the handshake, or raise `MCPServerError` with the last lines of stderr."""
        await self._connect_finished.wait()
        if self._connect_failure is not None:
            target = self.launch.program if isinstance(self.launch, StdioConfig) else self.launch
            stderr = "".join(f"\n  {line}" for line in [*self._stderr_tail])
            message = f"Cannot connect to the MCP server {self.name!r} ({target}): "
            raise MCPServerError(
                redact_registered_secrets(message + self._connect_failure + stderr)
            )

    def close(self) -> None:
        """Start closing the connection, from any thread, without waiting for `closed`."""
        if self.is_owned_by_process:
            with suppress(RuntimeError):  # The event loop is already closed.
                self._loop.call_soon_threadsafe(self._request_close)

    def _request_close(self) -> None:
        """Signal the owner task to disconnect, cancelling a handshake that is in progress."""
        self._close_requested.set()
        if not self._connect_finished.is_set():
            self._cancel_scope.cancel()

    def is_transport_error(self, error: Exception) -> bool:
        """Return whether `error` is anything other than an error response from the server."""
        if not isinstance(error, MCPError) or error.code == types.PARSE_ERROR:
            return True
        if isinstance(error, ConnectionClosedError | RequestTimeoutError | SessionNotFoundError):
            return True
        return isinstance(self.launch, HTTPConfig) and error.code in _HTTP_FAILURE_CODES

    async def check_liveness(self) -> bool:
        """Send a request that has no side effects, and return whether the server is alive.

        A timeout counts as alive while a call is in flight, since a busy server may respond late.
        """
        try:
            async with asyncio.timeout(self.connect_timeout):
                if (version := self.client.protocol_version) in MODERN_PROTOCOL_VERSIONS:
                    await self.client.session.send_discover(version)
                else:
                    await self.client.session.send_ping()
        except TimeoutError, RequestTimeoutError:
            return self.open_requests.has_running_request
        except OAuthError:  # The request that follows reports it.
            return True
        except Exception as error:
            return not self.is_transport_error(error)
        return True

    async def _run_client(self) -> None:
        """Connect, keep the client open until a close is requested, then resolve `closed`."""
        failure = f"it did not answer within {self.connect_timeout:g} seconds."
        try:
            with self._cancel_scope:
                async with AsyncExitStack() as stack:
                    self.client = Client(
                        await self._create_transport(stack),
                        client_info=types.Implementation(name="turnkeep", version=__version__),
                        mode=self._protocol,
                        cache=None,
                        middleware=[
                            ResultNormalizer(self.name),
                            NotificationFilter(self._observe_notification),
                        ],
                        elicitation_callback=self.open_requests.handle_elicitation,
                        # A call has taken effect even if its result violates the output schema.
                        validate_tool_results=False,
                    )
                    await stack.enter_async_context(self.client)
                    self._cancel_scope.deadline = math.inf
                    self._connect_finished.set()
                    listener = asyncio.create_task(self._subscribe_to_list_changes())
                    stack.callback(listener.cancel)
                    await self._close_requested.wait()
                    self._cancel_scope.deadline = anyio.current_time() + _CLOSE_TIMEOUT_SECONDS
        except Exception as error:
            failure = self._describe_failure(error)
            log.debug("The connection to the MCP server %r closed: %s", self.name, failure)
            if self._stderr_reader and not self._connect_finished.is_set():
                await asyncio.to_thread(self._stderr_reader.join, 1)
        finally:
            if not self._connect_finished.is_set():
                self._connect_failure = failure
                self._connect_finished.set()
            _open_connections.discard(self)
            self.closed.set_result(None)

    def _observe_notification(self, message: Any) -> Any:
        """Report a change of the server's lists, before any later result is delivered."""
        if message.method in _LIST_CHANGED_METHODS:
            self.has_resources = self.has_resources or None
            self._on_list_changed()
        return message

    async def _subscribe_to_list_changes(self) -> None:
        """Have a server of revision 2026-07-28 or later announce changes, until cancelled."""
        if self.client.protocol_version in MODERN_PROTOCOL_VERSIONS and self.has_dynamic_tools:
            try:
                async with self.client.listen(
                    tools_list_changed=True, resources_list_changed=True
                ) as subscription:
                    async for _ in subscription:
                        pass  # `_observe_notification` has seen it.
            except Exception as error:  # The tools are still listed after each call.
                log.debug("The subscription to the MCP server %r ended: %r", self.name, error)

    async def _create_transport(self, stack: AsyncExitStack) -> Transport:
        """Return the stdio, SSE or streamable HTTP transport. `stack` closes its resources."""
        launch = self.launch
        if isinstance(launch, StdioConfig):
            read_fd, write_fd = os.pipe()
            self._stderr_reader = threading.Thread(
                target=self._read_stderr, args=[read_fd], name="turnkeep-mcp", daemon=True
            )
            self._stderr_reader.start()
            return open_stdio_transport(launch, stack.enter_context(os.fdopen(write_fd, "w")))
        auth = create_user_auth(launch.url) if launch.uses_stored_tokens else launch.auth
        if launch.transport == "sse":
            return sse_client(
                launch.url, launch.headers, auth=auth, max_sse_event_size=_MAX_MESSAGE_BYTES
            )
        http_client = httpx2.AsyncClient(
            headers=launch.headers,
            auth=auth,
            timeout=httpx2.Timeout(self.connect_timeout, read=None, pool=None),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._record_http_status]},
        )
        return streamable_http_client(
            launch.url,
            http_client=await stack.enter_async_context(http_client),
            max_sse_event_size=_MAX_MESSAGE_BYTES,
            # Otherwise, one failed request would abort all concurrent requests.
            keep_open_on_network_error=True,
        )

    async def _record_http_status(self, response: httpx2.Response) -> None:
        """Keep the status code of `response` for `_describe_failure`."""
        self._last_http_status = response.status_code

    def _read_stderr(self, descriptor: int) -> None:
        """Log each line from `descriptor`, without control characters or registered secrets.

        This keeps the server's raw stderr off the user's terminal.
        """
        with open(descriptor, encoding="utf-8", errors="replace") as stream:
            while line := stream.readline(_MAX_STDERR_LINE_LENGTH):
                if text := redact_registered_secrets(
                    "".join(filter(str.isprintable, line)).strip()
                ):
                    self._stderr_tail.append(text[:300])
                    log.debug("%s: %s", self.name, text)

    def _describe_failure(self, error: BaseException) -> str:
        """Return the cause of the connection failure `error`, with a remedy if one is known."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OAuthError) and isinstance(self.launch, HTTPConfig):
            return describe_oauth_error(error, self.name, self.launch)
        if isinstance(error, httpx2.HTTPStatusError):
            self._last_http_status = error.response.status_code
        if (status := self._last_http_status) >= 400:
            remedy = "Check its headers." if status in (401, 403) else "Check its url."
            return f"it answered with HTTP {status}. {remedy}"
        if isinstance(self.launch, StdioConfig):
            if isinstance(error, FileNotFoundError):
                remedy = "Install it, or give its full path. Arguments go in args."
                if self.launch.cwd and not os.path.isdir(self.launch.cwd):
                    return f"its cwd, {self.launch.cwd}, does not exist."
                return f"there is no such program. {remedy}"
            if isinstance(error, ConnectionClosedError):
                return "it exited."
        cause = error.__cause__ or error
        return f"{type(cause).__name__}: {cause}"


def _close_all_connections() -> None:
    """Close this process's open connections at exit, waiting up to `_EXIT_TIMEOUT_SECONDS`."""
    owned = [
        connection for connection in _open_connections.copy() if connection.is_owned_by_process
    ]
    for connection in owned:
        connection.close()
    concurrent.futures.wait([connection.closed for connection in owned], _EXIT_TIMEOUT_SECONDS)
