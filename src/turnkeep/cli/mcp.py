"""`turnkeep mcp`: sign in to MCP servers with OAuth."""

import asyncio
import os
from collections.abc import Coroutine
from importlib import import_module
from typing import Annotated, Any

from cyclopts import App, Parameter
lazy from mcp.client.oauth import OAuthError

from turnkeep._internal.secret_registry import register_secret
from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.assistant import Project
from turnkeep.cli.logs import log_to_console
from turnkeep.cli.options import JsonOption
from turnkeep.cli.output import ExitCode, print_json, print_stdout
from turnkeep.errors import MissingExtra, UsageError
from turnkeep.mcp.launch import HTTPConfig, MCPServerError
lazy from turnkeep.mcp import oauth

app = App(name="mcp", help="Sign in to MCP servers with OAuth.")

type ServerArgument = Annotated[
    str, Parameter(help="A server's name in this project's .mcp.json, or its exact URL.")
]

_STATE_DESCRIPTIONS = frozendict(
    authorized="signed in",
    expired="expired",
    not_authorized="not signed in",
    configured="uses the credentials in its configuration",
)


@app.command(name="login")
def sign_in(
    server: ServerArgument,
    /,
    *,
    scope: list[str] | None = None,
    client_id: str | None = None,
    issuer: str | None = None,
    client_secret_env: str | None = None,
    callback_port: int | None = None,
) -> None:
    """Sign in to a server in the browser, and store its tokens.

    Args:
        scope: A scope to request, instead of those that the server suggests. It can be repeated.
        client_id: The id of a client that you registered, if the server does not register one.
        issuer: The URL of the authorization server where you registered that client.
        client_secret_env: The environment variable that holds that client's secret.
        callback_port: The loopback port that the browser returns to. Defaults to a free one.
    """
    config = _find_server(server)
    if not config.uses_stored_tokens:
        raise UsageError(
            f"The server {_get_label(server, config)} has an Authorization header or credentials "
            "in its URL, so it would not use the tokens. Remove them first."
        )
    if callback_port is not None and not 0 < callback_port < 65536:
        raise UsageError(f"--callback-port must be from 1 to 65535, got {callback_port}.")
    if issuer and not client_id:
        raise UsageError("--issuer requires --client-id.")
    client_secret = None
    if client_secret_env:
        client_secret = os.environ.get(client_secret_env, "").strip()
        if not (client_id and client_secret):
            raise UsageError(
                f"--client-secret-env requires --client-id, and a value in {client_secret_env}."
            )
        register_secret(client_secret)
    flow = oauth.sign_in(
        config.url,
        scopes=scope and " ".join(scope).split(),
        issuer=issuer,
        client_id=client_id,
        client_secret=client_secret,
        callback_port=callback_port,
    )
    _run_oauth_request(flow, server, config)
    print_stdout(f"Signed in to {_get_label(server, config)}.")


@app.command(name="logout")
def sign_out(server: ServerArgument, /) -> None:
    """Delete a server's tokens, and ask its authorization server to revoke them."""
    config = _find_server(server)
    auth = oauth.create_user_auth(config.url)
    label = _get_label(server, config)
    if _run_oauth_request(auth.status(), server, config).state == "not_authorized":
        print_stdout(f"You are not signed in to {label}.")
    elif _run_oauth_request(auth.delete_tokens(), server, config):
        print_stdout(f"Signed out of {label}. Its tokens are revoked.")
    else:
        print_stdout(f"Signed out of {label}. Its tokens are deleted here, but were not revoked.")


@app.command(name="status")
def print_status(server: str | None = None, /, *, json: JsonOption = False) -> ExitCode:
    """Show whether you are signed in, without contacting any server.

    Args:
        server: A server's name or URL, for which the exit status is 1 unless it has credentials.
            Defaults to every HTTP server of this project.
    """
    configs = {server: _find_server(server)} if server else _load_http_servers()
    rows: list[dict[str, Any]] = []
    for name, config in configs.items():
        row = {"server": _get_label(name, config), "state": "configured", "scopes": ()}
        if config.uses_stored_tokens:
            status = _run_oauth_request(oauth.create_user_auth(config.url).status(), name, config)
            row |= {"state": status.state, "scopes": status.scopes}
        rows.append(row)
    if json:
        print_json(rows)
    else:
        remedy = "This project has no HTTP server. For another, run: turnkeep mcp status URL"
        print_stdout("\n".join(map(_format_row, rows)) or remedy)
    is_signed_out = server and rows[0]["state"] in ("expired", "not_authorized")
    return ExitCode.FAILED if is_signed_out else ExitCode.OK


def _format_row(row: dict[str, Any]) -> str:
    scopes = f" ({' '.join(row['scopes'])})" if row["scopes"] else ""
    return escape_to_single_line(f"{row['server']}: {_STATE_DESCRIPTIONS[row['state']]}{scopes}")


def _get_label(server: str, config: HTTPConfig) -> str:
    """Return the name `server` or, if it is a URL, that URL without any credentials."""
    return str(config) if "://" in server else server


def _load_http_servers() -> dict[str, HTTPConfig]:
    """Return the HTTP servers of the current project by name. It must be trusted."""
    _require_sdk()
    with log_to_console():
        project = Project()
    if project.untrusted_settings:
        raise UsageError(
            f"The settings of {project.root} are not trusted. Review them with: turnkeep trust"
        )
    return {
        server.name: server.launch
        for server in project.create_mcp_servers()
        if isinstance(server.launch, HTTPConfig)
    }


def _find_server(server: str) -> HTTPConfig:
    """Return the endpoint that `server`, a URL or a name in the current project, refers to."""
    if "://" in server:
        _require_sdk()
        return HTTPConfig(server.strip(), {}, "http")
    configs = _load_http_servers()
    if server not in configs:
        names = f"one of {', '.join(map(repr, configs))}, or " if configs else ""
        raise UsageError(f"This project has no HTTP server {server!r}. Pass {names}a server's URL.")
    return configs[server]


def _require_sdk() -> None:
    try:
        import_module("turnkeep.mcp.oauth")
    except ImportError as error:
        raise MissingExtra("turnkeep mcp", "mcp") from error


def _run_oauth_request[T](request: Coroutine[Any, Any, T], server: str, config: HTTPConfig) -> T:
    """Run `request`, and convert the SDK's errors to `MCPServerError`."""
    try:
        return asyncio.run(request)
    except OAuthError as error:
        label = _get_label(server, config)
        cause = oauth.describe_oauth_error(error, label, config)
        raise MCPServerError(f"OAuth failed for the MCP server {label}: {cause}") from None
