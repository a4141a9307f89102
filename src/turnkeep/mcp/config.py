"""Parser for `.mcp.json` files. It starts no server and does not import the MCP SDK."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from turnkeep.errors import UsageError
from turnkeep.mcp.launch import StdioConfig
from turnkeep.mcp.server import MCPServer, ServerOptions
from turnkeep.tools.arguments import parse_lenient_json

log = logging.getLogger("turnkeep.mcp")

# Strings are matched too, so that the `//` of a URL is not mistaken for a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_VARIABLE_REFERENCE = re.compile(
    r"\$\{(?:env:)?([A-Za-z_]\w*+)(?::-([^}$]*+(?:\$(?!\{)[^}$]*+)*+))?\}"
)
# VS Code resolves these by prompting the user, running a command or reading its settings.
_EDITOR_REFERENCE = re.compile(r"\$\{(?:input|command|config):(?!-)[^{}]*+\}")
# The keys in these six tables are in the form that `_normalize_key` returns.
_TRANSPORTS = frozendict(stdio="stdio", http="http", streamablehttp="http", sse="sse")
_KEY_ALIASES = frozendict(transport="type", serverurl="url", httpurl="url")
_STDIO_KEYS = ("command", "args", "env", "cwd")
_HTTP_KEYS = ("url", "headers")
_SERVER_KEYS = frozenset(
    {"type", "protocol", "timeout", "disabledtools", *_STDIO_KEYS, *_HTTP_KEYS}
)
_METADATA_KEYS = frozenset({"disabled", "enabled", "description", "name", "note", "comment"})
_EXAMPLE_CONFIG = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


def load_servers(
    path: str | os.PathLike[str] = ".mcp.json",
    *,
    content: bytes | None = None,
    **options: Unpack[ServerOptions],
) -> list[MCPServer]:
    """Create an `MCPServer` for each enabled entry of a `.mcp.json` file.

    Loading starts nothing, but using the servers runs the file's commands, so load only a file
    that you trust.

    Args:
        path: The configuration file. Commands start in its directory by default, or in the parent
            of a `.vscode` or `.cursor` directory.
        content: Bytes to parse instead of reading `path`, for a caller that has already read and
            verified the file.
        options: Options for every server. See `ServerOptions`.

    Raises:
        UsageError: The file is unreadable or invalid. The message names the key or line.
    """
    file = Path(path).expanduser()
    try:
        document = _parse_config(file.read_bytes() if content is None else content)
        entries = [_ServerEntry(file, *entry) for entry in _list_entries(document)]
        return [server for entry in entries if (server := entry.build_server(options))]
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def _parse_config(content: bytes) -> Any:
    """Parse `content` as JSON with comments and trailing commas. An empty file gives `{}`."""
    try:
        text = content.decode(json.detect_encoding(content))
        # Comments become spaces, which keeps the line and column of an error correct.
        text = _STRING_OR_COMMENT.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
        return parse_lenient_json(text) if text.strip() else {}
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line_number} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        remedy = f"Write JSON, with straight double quotes: {_EXAMPLE_CONFIG}"
        if "escape" in error.msg:
            remedy = r"Write each \ of a path as \\ or /."
        raise UsageError(
            f"line {error.lineno}, column {error.colno}: {error.msg}. {remedy}"
        ) from None
    except ValueError as error:
        raise UsageError(f"{error}. Remove it, or change it.") from None


def _normalize_key(key: str) -> str:
    """Return `key` in lowercase, without whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", key).lower()


def _list_entries(document: Any) -> list[tuple[str, str, Any]]:
    """Return the key path, name and definition of each server in the parsed `document`.

    The servers are under `mcpServers`, under `servers` (VS Code), or at the top level (plugins).
    """
    if not isinstance(document, dict):
        raise UsageError(f"the top-level value must be an object, such as {_EXAMPLE_CONFIG}")
    sections = [key for key in document if _normalize_key(key) in ("mcpservers", "servers")]
    if len(sections) > 1:
        raise UsageError(f"both {sections[0]} and {sections[1]} are present. Remove one.")
    servers = (document[sections[0]] or {}) if sections else document
    if not isinstance(servers, dict):
        raise UsageError(f"{sections[0]} must map names to servers, as in {_EXAMPLE_CONFIG}")
    prefix = f"{sections[0]}." if sections else ""
    return [
        (prefix + name, name, definition)
        for name, definition in servers.items()
        if not name.startswith(("$", "//"))
    ]


class _ServerEntry:
    """One server's definition in `file`. Errors and warnings identify it by `key_path`."""

    def __init__(self, file: Path, key_path: str, name: str, definition: Any) -> None:
        self.file = file
        self.key_path = key_path
        self.name = name
        directory = file.absolute().parent
        is_editor_directory = directory.name in (".vscode", ".cursor")
        self.project_directory = directory.parent if is_editor_directory else directory
        if not isinstance(definition, dict):
            raise UsageError(f"{key_path} must be an object, as in {_EXAMPLE_CONFIG}")
        self.values: dict[str, Any] = {}
        self.unknown_keys: list[str] = []
        for raw_key, value in definition.items():
            key = _KEY_ALIASES.get(_normalize_key(raw_key), _normalize_key(raw_key))
            if key in self.values:
                raise self.build_error(raw_key, "is specified twice. Remove one.")
            if key not in _SERVER_KEYS | _METADATA_KEYS:
                self.unknown_keys.append(raw_key)
            elif value is not None:
                self.values[key] = value

    def build_error(self, key: str, message: str) -> UsageError:
        """Return an error whose text is the full path of `key`, followed by `message`."""
        return UsageError(f"{self.key_path}.{key} {message}")

    def log_warning(self, key: str, message: str) -> None:
        """Log `message` after the file name and the full path of `key`."""
        log.warning("%s: %s", self.file, self.build_error(key, message))

    def build_server(self, shared_options: ServerOptions) -> MCPServer | None:
        """Return the server, or None if it is disabled, or optional with an unsupported `type`."""
        if self.get_boolean("disabled", False) or not self.get_boolean("enabled", True):
            return None
        command = self.get_string("command").strip()
        url = self.get_string("url").strip()
        type_name = self.get_string("type") or ("stdio" if command or not url else "http")
        if (transport := _TRANSPORTS.get(_normalize_key(type_name))) is None:
            message = f"is {type_name!r}. Use 'stdio', 'http' or 'sse'."
            if shared_options.get("required", True):
                raise self.build_error("type", message)
            self.log_warning("type", f"{message} The server is skipped.")
            return None
        if command and url and "type" not in self.values:
            raise self.build_error(
                "type", "is missing, and both command and url are set. Remove one."
            )
        transport_arguments: dict[str, Any]
        if transport == "stdio":
            if not command:
                raise self.build_error(
                    "command", f"is missing. Add it or a url, as in {_EXAMPLE_CONFIG}"
                )
            transport_arguments = {
                "command": os.path.expanduser(command),
                "cwd": self.project_directory / os.path.expanduser(self.get_string("cwd")),
                "args": self.get_string_list("args"),
                "env": self.get_string_mapping("env"),
            }
        else:
            if not url:
                raise self.build_error(
                    "url", f"is missing. A server of type {type_name!r} requires one."
                )
            headers = {
                name: value.strip() for name, value in self.get_string_mapping("headers").items()
            }
            transport_arguments = {"url": url, "headers": headers, "transport": transport}
        for key in _HTTP_KEYS if transport == "stdio" else _STDIO_KEYS:
            if self.values.get(key):
                alternative = "env" if transport == "stdio" else "headers"
                self.log_warning(
                    key,
                    f"is ignored: a server of type {type_name!r} has no {key}. "
                    f"Remove it, and pass any credentials in {alternative}.",
                )
        for key in self.unknown_keys:
            self.log_warning(key, f"is ignored. Known keys: {', '.join(sorted(_SERVER_KEYS))}.")
        options = self.build_options(shared_options)
        try:
            server = MCPServer(self.name, **transport_arguments, **options)
        except UsageError as error:
            raise UsageError(f"{self.key_path}: {error}") from None
        if isinstance(server.launch, StdioConfig):
            server.launch = replace(server.launch, project_directory=str(self.project_directory))
        return server

    def build_options(self, shared_options: ServerOptions) -> ServerOptions:
        """Return a copy of `shared_options` with the options that this entry sets."""
        options = shared_options.copy()
        match protocol := self.get_string("protocol").strip().lower():
            case "auto" | "legacy":
                options["protocol"] = protocol
            case _ if protocol:  # Another client may give this key another meaning.
                self.log_warning("protocol", "is ignored: it must be 'auto' or 'legacy'.")
        if timeout_ms := self.get_string("timeout").strip():
            if not re.fullmatch(r"\d+(\.\d*)?", timeout_ms):
                raise self.build_error(
                    "timeout",
                    f"must be a number of milliseconds, such as 60000, got {timeout_ms!r:.80}.",
                )
            if float(timeout_ms) >= 1000:
                options["timeout"] = float(timeout_ms) / 1000
            else:  # Some other MCP clients read this key as seconds.
                self.log_warning(
                    "timeout",
                    f"is ignored: it is in milliseconds, and {timeout_ms} is less than 1000.",
                )
        if disabled_tools := self.get_string_list("disabledtools"):
            excluded = shared_options.get("exclude", ())
            options["exclude"] = [
                *disabled_tools,
                *([excluded] if isinstance(excluded, str) else excluded),
            ]
        return options

    def get_boolean(self, key: str, default: bool) -> bool:
        """Return the boolean at `key`, which may also be the string "true" or "false"."""
        value = str(self.values.get(key, default)).strip().lower()
        if value not in ("true", "false"):
            raise self.build_error(key, f"must be true or false, got {self.values[key]!r:.80}.")
        return value == "true"

    def get_string(self, key: str) -> str:
        """Return the string at `key` with its variables expanded, or "" if `key` is absent."""
        return self.expand_variables(key, self.values.get(key, ""))

    def get_string_list(self, key: str) -> list[str]:
        """Return the list at `key`, with the variables in each item expanded."""
        if not isinstance(items := self.values.get(key, []), list):
            raise self.build_error(key, 'must be a list, such as ["--port", "8000"].')
        return [self.expand_variables(f"{key}[{index}]", item) for index, item in enumerate(items)]

    def get_string_mapping(self, key: str) -> dict[str, str]:
        """Return the object at `key` without its null values, and with variables expanded."""
        if not isinstance(mapping := self.values.get(key, {}), dict):
            raise self.build_error(key, 'must be an object, such as {"NAME": "value"}.')
        return {
            name: self.expand_variables(f"{key}.{name}", value)
            for name, value in mapping.items()
            if value is not None
        }

    def expand_variables(self, key: str, value: Any) -> str:
        """Return the scalar `value` as a string, with `${NAME}` and `${NAME:-default}` expanded.

        An unset variable with no default, or a reference that only an editor can resolve, is
        logged under `key` and stays unexpanded.
        """
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise self.build_error(key, f"must be a string, got {type(value).__name__}.")

        def resolve_reference(match: re.Match[str]) -> str:
            name, default = match.groups()
            if name in ("workspaceFolder", "CLAUDE_PROJECT_DIR"):
                return str(self.project_directory)
            env_value = os.environ.get(name)
            if default is not None:
                return env_value or default
            if env_value is None:
                self.log_warning(
                    key, f"uses {name}, which is not set. Set it, or write ${{{name}:-}}."
                )
            return match[0] if env_value is None else env_value

        for reference in _EDITOR_REFERENCE.findall(value):
            self.log_warning(
                key,
                f"uses {reference}, which only VS Code resolves. "
                "Replace it with an environment variable, as in ${NAME}.",
            )
        return _VARIABLE_REFERENCE.sub(resolve_reference, value)
