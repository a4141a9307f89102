"""Transport settings of an MCP server: a command to start, or a URL to connect to."""

import shlex
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from turnkeep._internal.validation import validate_choice
from turnkeep.errors import TurnkeepError, UsageError


class MCPServerError(TurnkeepError):
    """An MCP server could not be started or reached, or did not list its tools.

    No tool call was sent.
    """


class StdioConfig(Struct, frozen=True):
    """The command that starts a server which communicates over stdin and stdout."""

    program: str
    args: tuple[str, ...]
    env: dict[str, str]
    cwd: str | None
    project_directory: str | None = None

    def __post_init__(self) -> None:
        items = {"args": self.args, "env": (*self.env, *self.env.values())}
        for parameter, values in items.items():
            for value in values:
                if not isinstance(value, str):  # The value may be a secret, so it is not quoted.
                    raise UsageError(
                        f"{parameter} must contain only strings, got {type(value).__name__}."
                    )

    def __str__(self) -> str:
        return shlex.join([self.program, *self.args])


class HTTPConfig(Struct, frozen=True):
    """The endpoint of a server that communicates over streamable HTTP or SSE."""

    url: str
    headers: dict[str, str]
    transport: Literal["http", "sse"]
    auth: Any = None  # An `httpx2.Auth`, which this module must not import.

    def __post_init__(self) -> None:
        # These errors quote neither the URL nor a header value, which often contain a token.
        try:
            parts = urlsplit(self.url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("url must start with http:// or https://, followed by a host name.")
        validate_choice("transport", self.transport, ("http", "sse"))
        for name, value in self.headers.items():
            # The HTTP client would reject such a value too, but would quote it in its error.
            if not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise UsageError(f"headers.{name} must be one line of ASCII text.")

    @property
    def uses_stored_tokens(self) -> bool:
        """Whether requests carry the OAuth tokens for `url`, because no credentials are given."""
        has_header = any(name.lower() == "authorization" for name in self.headers)
        return not (self.auth or has_header or "@" in urlsplit(self.url).netloc)

    def __str__(self) -> str:
        """Return the URL without its user info and query, which often contain credentials."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


type TransportConfig = StdioConfig | HTTPConfig
type ProtocolMode = Literal["auto", "legacy"]
