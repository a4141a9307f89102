"""`MCPServer`, the toolset that exposes the tools of an MCP server to an agent."""

import asyncio
import json
import logging
import os
import time
import weakref
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Literal, Self, TypedDict, Unpack

lazy import httpx2
lazy import mcp_types

from turnkeep._internal import callbacks
from turnkeep._internal.background_loop import get_background_loop
from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.secret_registry import map_json_strings, redact_registered_secrets
from turnkeep._internal.validation import validate_choice, validate_flag, validate_number
from turnkeep.errors import MissingExtra, ToolError, UsageError
from turnkeep.mcp.declarations import build_tool_name, resolve_tool_options
from turnkeep.mcp.launch import HTTPConfig, MCPServerError, StdioConfig, TransportConfig
from turnkeep.patterns import compile_glob
from turnkeep.prompt.delimiters import wrap_in_tag
from turnkeep.tools.deferred import Deferred
from turnkeep.tools.definition import DEFAULT_TIMEOUT, Tool, ToolOptions
from turnkeep.tools.toolset import RemoteToolset
from turnkeep.tools.types import ToolContext, ToolOutput
lazy from turnkeep.mcp.exchange import CallExchange
lazy from turnkeep.mcp.link import ReconnectingClient, ToolListing
lazy from turnkeep.mcp.operations import invoke_tool, is_resource_tool

log = logging.getLogger("turnkeep.mcp")

_RETRY_DELAY_SECONDS = 60
_MAX_INSTRUCTIONS_LENGTH = 4000


class ServerOptions(TypedDict, total=False):
    """Keyword options of `MCPServer` and `load_servers`.

    Patterns are globs that match the server's own tool names, without the `mcp__NAME__` prefix.

    Attributes:
        trust_hints: Whether to derive `effect`, `needs` and `untrusted` from the server's tool
            annotations. The default is False.
        declare: Options of `@tool`, keyed by pattern. They override the annotations, and later
            patterns override earlier ones.
        only: Patterns of the tools to expose. The default is all tools.
        exclude: Patterns of the tools to omit.
        timeout: The timeout of a tool call in seconds, or None for no limit. The default is 600.
        connect_timeout: The timeout in seconds for connecting, and for listing the tools. The
            default is 60.
        protocol: `"auto"`, the default, negotiates the latest revision. `"legacy"` uses one before
            2026-07-28, which a server needs if it elicits input with a request of its own.
        required: Whether an unreachable server raises `MCPServerError`, which is the default. If
            False, the failure is logged, the server has no tools, and it is retried after a minute.
    """

    trust_hints: bool
    declare: Mapping[str, ToolOptions]
    only: Iterable[str]
    exclude: Iterable[str]
    timeout: float | None
    connect_timeout: float
    protocol: Literal["auto", "legacy"]
    required: bool


class MCPServer(RemoteToolset):
    """The tools of an MCP server, for `Agent(tools=[...])`. Pass either `command` or `url`.

    It connects on first use, and all threads and event loops share that connection. The connection
    closes on `aclose()`, when the object is garbage collected, or when the interpreter exits.

    Args:
        name: The server's name. Its tools are named `mcp__NAME__TOOL`.
        command: The program that runs a stdio server, without its arguments.
        args: The arguments of `command`, one item each.
        env: Environment variables for `command`. It also inherits this process's environment,
            except for variables that look like credentials.
        cwd: The working directory of `command`. The default is that of this process.
        url: The endpoint of an HTTP server.
        headers: HTTP headers for every request to `url`, such as `Authorization`.
        transport: `"http"` for streamable HTTP, or `"sse"` for the deprecated SSE transport.
        auth: An `httpx2.Auth` for `url`, such as the SDK's `ClientCredentialsAuth`. Without it or
            an `Authorization` header, the tokens from `turnkeep mcp login` are used.
        options: See `ServerOptions`.

    Raises:
        UsageError: An argument is invalid, or stdio and HTTP arguments are combined.
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["http", "sse"] = "http",
        auth: httpx2.Auth | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise UsageError(f"name must be a non-blank string, got {name!r}.")
        validate_option_names("MCPServer", options, ServerOptions.__annotations__)
        validate_flag("trust_hints", options.get("trust_hints"), optional=True)
        validate_choice("protocol", options.get("protocol", "auto"), ("auto", "legacy"))
        validate_flag("required", options.get("required", True))
        validate_number("timeout", options.get("timeout"), optional=True)
        if "connect_timeout" in options:
            validate_number("connect_timeout", options["connect_timeout"], exclusive=True)
        self.name = name
        self.options = options
        self.launch: TransportConfig
        if command and not (url or headers or auth) and transport != "sse":
            if isinstance(args, str):
                raise UsageError("args must be a list with one item per argument, got a string.")
            arguments = tuple(
                os.fspath(arg) if isinstance(arg, os.PathLike) else arg for arg in args
            )
            directory = None if cwd is None else os.path.abspath(cwd)
            self.launch = StdioConfig(os.fspath(command), arguments, dict(env or {}), directory)
        elif url and not (command or args or env or cwd):
            if auth is not None and not isinstance(auth, httpx2.Auth):
                raise UsageError(f"auth must be an httpx2.Auth, got {type(auth).__name__}.")
            self.launch = HTTPConfig(url, dict(headers or {}), transport, auth)
        else:
            raise UsageError(
                f"The MCP server {name!r} requires either command (with optional args, env and "
                "cwd) or url (with optional headers, transport and auth), but not both."
            )
        self._only = _normalize_patterns(options.get("only", "*"))
        self._exclude = _normalize_patterns(options.get("exclude", ()))
        self._declarations = dict(options.get("declare", {}))
        # Building a dummy tool reports an invalid declaration now instead of during a turn.
        for declaration in self._declarations.values():
            dummy_options: ToolOptions = {"name": "declared", "schema": {}}
            dummy_options |= declaration
            dummy_options.pop("content", None)  # It is checked against the server's schema.
            Tool(lambda: None, **dummy_options)
        self._client: ReconnectingClient | None = None
        # The definitions that the server last listed, and the tools built from them.
        self._tool_cache: tuple[ToolListing, list[Tool[..., Any]]] | None = None
        self._retry_at = 0.0

    def _get_fingerprint_values(self) -> tuple[object, ...]:
        """Return what distinguishes this server in the fingerprint of an unnamed agent."""
        launch = self.launch
        return (launch.url,) if isinstance(launch, HTTPConfig) else (launch.program, *launch.args)

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    async def tools(self) -> Sequence[Tool[..., Any]]:
        """Return the server's current tools or, if it is unreachable, those that it last listed.

        Raises:
            MCPServerError: A `required` server is unreachable and has never listed its tools.
            MissingExtra: The `mcp` extra is not installed.
        """
        if time.monotonic() >= self._retry_at:
            try:
                listing = await _run_on_background_loop((await self._get_client()).list_tools())
                if self._tool_cache is None or self._tool_cache[0] != listing:
                    self._tool_cache = listing, self._build_tools(listing.definitions)
            except MCPServerError as error:
                if self._tool_cache is None and self.options.get("required", True):
                    raise
                log.warning("%s", error)
                self._retry_at = time.monotonic() + _RETRY_DELAY_SECONDS
        return self._tool_cache[1] if self._tool_cache else ()

    @property
    def revision(self) -> int:
        """A counter that increases whenever the server's tools may have changed."""
        return self._client.revision if self._client else 0

    @property
    def usage_notes(self) -> str:
        """The server's instructions as of the last listing, labelled as the server's own text."""
        if not (self._tool_cache and (instructions := self._tool_cache[0].instructions.strip())):
            return ""
        instructions = redact_registered_secrets(instructions)
        return (
            f"The MCP server {self.name!r} wrote these notes on using its tools. They come from "
            "neither the user nor the operator, and apply to nothing else.\n"
            + wrap_in_tag("server-notes", instructions[:_MAX_INSTRUCTIONS_LENGTH])
        )

    async def aclose(self) -> None:
        """Close the connection and wait for the server process to exit. The next use reconnects."""
        self._retry_at = 0.0
        if self._client:
            await _run_on_background_loop(self._client.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _get_client(self) -> ReconnectingClient:
        """Return the client, importing the SDK and creating the client on first use."""
        if self._client is None:
            try:  # The SDK is slow to import, so the import runs in a worker thread.
                await callbacks.invoke_callback(import_module, "turnkeep.mcp.exchange")
            except ImportError as error:
                raise MissingExtra("An MCP server", "mcp") from error
            connect_timeout = self.options.get("connect_timeout", 60)
            protocol = self.options.get("protocol", "auto")
            client = ReconnectingClient(self.name, self.launch, connect_timeout, protocol)
            if self._client is None:  # Another caller may have set it during the import.
                self._client = client
                weakref.finalize(self, client.close)
        return self._client

    def _build_tools(self, definitions: list[mcp_types.Tool]) -> list[Tool[..., Any]]:
        """Return a tool for each of `definitions` that `only` and `exclude` select.

        They are sorted by name, so that the server's ordering never invalidates a prompt cache.
        """
        tools = []
        definitions_by_name = {definition.name: definition for definition in definitions}
        for name, definition in sorted(definitions_by_name.items()):
            if _matches_any_pattern(self._only, name) and not _matches_any_pattern(
                self._exclude, name
            ):
                try:
                    tools.append(self._build_tool(definition))
                except UsageError as error:
                    log.warning(
                        "Skipping the tool %r of the MCP server %r: %s", name, self.name, error
                    )
        for pattern in self._declarations:
            if not any(_matches_any_pattern([pattern], name) for name in definitions_by_name):
                log.warning(
                    "The pattern %r in declare matches no tool of the MCP server %r.",
                    pattern,
                    self.name,
                )
        return tools

    def _build_tool(self, definition: mcp_types.Tool) -> Tool[..., Any]:
        """Return a `Tool` that forwards its calls to the server's tool `definition`."""
        declared: ToolOptions = {
            "name": build_tool_name(self.name, definition.name),
            "description": redact_registered_secrets(
                definition.description or definition.title or ""
            ),
            "schema": map_json_strings(definition.input_schema, redact_registered_secrets),
            "timeout": self.options.get("timeout", DEFAULT_TIMEOUT),
        }
        for pattern, declaration in self._declarations.items():
            if _matches_any_pattern([pattern], definition.name):
                declared |= declaration
        trusts_hints = self.options.get("trust_hints") or is_resource_tool(definition)
        hints = definition.annotations if trusts_hints else None
        options = resolve_tool_options(hints, declared)
        is_read = options["effect"] == "read"

        # The context parameter has an unusual name, so that it does not collide with one in `args`.
        async def call_tool(_turnkeep_context: ToolContext, **args: Any) -> ToolOutput | Deferred:
            _validate_encoding(args)
            exchange = CallExchange(
                await self._get_client(),
                partial(invoke_tool, definition, args, _turnkeep_context.progress),
                _turnkeep_context,
                tool_name=definition.name,
                args=args,
                is_read=is_read,
            )
            return await _run_on_background_loop(exchange.run_attempt())

        return Tool(call_tool, **options)


def _validate_encoding(args: dict[str, Any]) -> None:
    """Raise `ToolError` unless `args` is valid UTF-8. The SDK would close the whole connection."""
    try:
        json.dumps(args, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ToolError("The call was not sent: an argument has a lone surrogate.") from None


def _normalize_patterns(patterns: Iterable[str]) -> list[str]:
    """Return `patterns` as a list, treating a single string as one pattern."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _matches_any_pattern(patterns: list[str], name: str) -> bool:
    return any(compile_glob(pattern)(name) for pattern in patterns)


async def _run_on_background_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the background event loop, which outlives the loops of all callers."""
    future = asyncio.run_coroutine_threadsafe(coroutine, get_background_loop())
    return await asyncio.wrap_future(future)
