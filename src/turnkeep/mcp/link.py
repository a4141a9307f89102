"""An MCP client that connects on first use and reconnects after a connection is lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import mcp_types as types
from mcp import Client
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from turnkeep._internal.secret_registry import redact_registered_secrets
from turnkeep.errors import OutcomeUnknown, ToolError
from turnkeep.mcp.connection import Connection
from turnkeep.mcp.launch import (
    HTTPConfig,
    MCPServerError,
    ProtocolMode,
    StdioConfig,
    TransportConfig,
)
from turnkeep.mcp.oauth import describe_oauth_error
from turnkeep.mcp.open_requests import OpenRequest
from turnkeep.mcp.operations import RESOURCE_TOOLS, list_resources
from turnkeep.mcp.responses import InputRequired
from turnkeep.tools.types import ToolOutput

log = logging.getLogger("turnkeep.mcp")

_MAX_TOOL_PAGES = 1000
# From revision 2026-07-28, the Python SDK's `Context.elicit` fails with a message that starts so.
_NO_BACK_CHANNEL_PREFIX = "Cannot send 'elicitation/create'"


class ToolListing(NamedTuple):
    """The tool definitions of a server, and its instructions for using them."""

    definitions: list[types.Tool]
    instructions: str


class ReconnectingClient:
    """Holds at most one `Connection` to a server. Its coroutines run on the background loop.

    Attributes:
        revision: A counter that increases whenever the server's tools may have changed.
    """

    def __init__(
        self, name: str, launch: TransportConfig, connect_timeout: float, protocol: ProtocolMode
    ) -> None:
        self.name = name
        self.launch = launch
        self.connect_timeout = connect_timeout
        self._protocol = protocol
        self.revision = 0
        self._current_connection: Connection | None = None
        self._legacy_client: ReconnectingClient | None = None
        self._last_listing: ToolListing | None = None
        self._listed_revision = 0

    def _increment_revision(self) -> None:
        self.revision += 1

    def close(self) -> None:
        """Start closing the current connection, from any thread, without waiting."""
        if self._current_connection:
            self._current_connection.close()
        if self._legacy_client:
            self._legacy_client.close()

    async def aclose(self) -> None:
        """Close the current connection and wait for its server process to exit."""
        if connection := self._current_connection:
            await self._close_connection(connection)
        if self._legacy_client:
            await self._legacy_client.aclose()

    async def _close_connection(self, connection: Connection) -> None:
        """Close and discard `connection`.

        This waits for the process to exit, so that its replacement never shares the server's files.
        """
        if connection.is_owned_by_process:
            connection.close()
            await asyncio.wrap_future(connection.closed)
        if self._current_connection is connection:
            self._current_connection = None

    async def _get_connection(self, *, check_liveness: bool) -> Connection:
        """Return an established connection, replacing the current one if it is unusable.

        With `check_liveness`, also replace one that does not respond. A server that died between
        calls then does not give the next call an unknown outcome.
        """
        if (existing := self._current_connection) and (
            existing.is_unusable
            or (
                check_liveness
                and existing.is_connect_finished
                and not await existing.check_liveness()
            )
        ):
            await self._close_connection(existing)
        connection = self._current_connection = self._current_connection or Connection(
            self.name, self.launch, self.connect_timeout, self._protocol, self._increment_revision
        )
        await connection.wait_until_connected()
        return connection

    async def list_tools(self) -> ToolListing:
        """Return the server's tool definitions, retrying once after a liveness check."""
        connection = await self._get_connection(check_liveness=False)
        # A stdio server that handles one request at a time lists nothing until it has the answer.
        if isinstance(self.launch, StdioConfig) and connection.open_requests.has_held_request:
            if self._last_listing and self._listed_revision == self.revision:
                return self._last_listing
        self._listed_revision = self.revision
        try:
            self._last_listing = await self._fetch_listing(connection)
        except _ToolListingError:
            connection = await self._get_connection(check_liveness=True)
            self._last_listing = await self._fetch_listing(connection)
        return self._last_listing

    async def _fetch_listing(self, connection: Connection) -> ToolListing:
        """Return the server's tools and instructions, or raise `_ToolListingError`."""
        try:
            async with asyncio.timeout(self.connect_timeout):
                tools = await _fetch_tool_pages(connection.client)
        except Exception as error:
            message = f"Cannot list the tools of the MCP server {self.name!r}: "
            raise _ToolListingError(message + self._describe_error(error)) from None
        if connection.has_resources is None:
            connection.has_resources = await self._detect_resources(connection.client)
        # The server's own tools come last, so that they replace a resource tool of the same name.
        tools = [*RESOURCE_TOOLS, *tools] if connection.has_resources else tools
        return ToolListing(tools, connection.client.instructions or "")

    async def _detect_resources(self, client: Client) -> bool:
        """Return whether the server lists a resource. Many declare the capability and have none."""
        try:
            async with asyncio.timeout(self.connect_timeout):
                return bool(client.server_capabilities.resources and await list_resources(client))
        except Exception as error:
            reason = self._describe_error(error)
            log.warning("Cannot list the resources of the MCP server %r: %s", self.name, reason)
            return False

    def _describe_error(self, error: Exception) -> str:
        """Return a sentence about the failed request's `error`, without any registered secret."""
        if isinstance(error, OAuthError) and isinstance(self.launch, HTTPConfig):
            return redact_registered_secrets(describe_oauth_error(error, self.name, self.launch))
        return f"{redact_registered_secrets(repr(error)):.300}."

    def _requires_legacy_protocol(self, error: Exception) -> bool:
        """Return whether `error` says that the negotiated revision kept the server from asking."""
        is_auto = self._protocol == "auto"
        return is_auto and isinstance(error, MCPError) and _NO_BACK_CHANNEL_PREFIX in str(error)

    def _get_legacy_client(self) -> ReconnectingClient:
        """Return a second client of the server, which uses a revision before 2026-07-28."""
        self._legacy_client = self._legacy_client or ReconnectingClient(
            self.name, self.launch, self.connect_timeout, "legacy"
        )
        return self._legacy_client

    async def send_request(
        self,
        operation: Callable[[Client], Awaitable[ToolOutput]],
        request: OpenRequest,
        tool_name: str,
        *,
        is_read: bool,
    ) -> ToolOutput:
        """Await `operation`, which sends `request` for a call of `tool_name`.

        After a transport error, the request is retried once if `is_read`, or if the server rejected
        the session and therefore did not run it. A read that could not ask for input is sent again
        on an earlier revision, except over stdio, where that would start a second server process.

        Raises:
            InputRequired: The server ended the request, and needs input to continue.
            MCPError: The server answered with an error.
            OutcomeUnknown: A call that is not a read may have run, but no response arrived.
            ToolError: The call was not sent, or its retry also failed.
        """
        for is_retry in (False, True):
            try:
                connection = await self._get_connection(check_liveness=is_retry or not is_read)
            except MCPServerError as error:
                raise ToolError(f"The call was not sent. {error}") from None
            # Over HTTP, the notification of a change can arrive after the call that made it.
            has_dynamic_tools = connection.has_dynamic_tools
            try:
                with connection.open_requests.track_request(request):
                    return await operation(connection.client)
            except InputRequired, ToolError:
                raise
            except Exception as error:
                if self._requires_legacy_protocol(error):
                    if is_read and isinstance(self.launch, HTTPConfig):
                        return await self._get_legacy_client().send_request(
                            operation, request, tool_name, is_read=True
                        )
                    message = (
                        f"The MCP server {self.name!r} can ask for input during {tool_name} only "
                        'on an earlier protocol revision. Set its "protocol" option to "legacy".'
                    )
                    log.warning("%s", message)
                    return ToolOutput(f"Error: {message}", failed=True)
                if not connection.is_transport_error(error):
                    raise
                failure = self._describe_error(error)
                if isinstance(error, OAuthError) and not request.has_elicited:
                    raise ToolError(f"The call did not run. {failure}") from None
                if request.has_elicited or not (is_read or isinstance(error, SessionNotFoundError)):
                    raise OutcomeUnknown(
                        f"The MCP server {self.name!r} gave no answer to {tool_name}."
                    ) from error
            finally:
                self.revision += has_dynamic_tools
        raise ToolError(f"The MCP server {self.name!r} gave no answer: {failure}")


async def _fetch_tool_pages(client: Client) -> list[types.Tool]:
    """Return the tools from all pages of `tools/list`."""
    tools: list[types.Tool] = []
    cursor = None
    try:
        for _ in range(_MAX_TOOL_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return []  # The server provides only prompts or resources.
    raise OverflowError(f"the list has more than {_MAX_TOOL_PAGES} pages")


class _ToolListingError(MCPServerError):
    """The connection was established, but the `tools/list` request failed."""
