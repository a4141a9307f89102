"""The MCP SDK's own server and authorization server, served on loopback from a thread."""

import secrets
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.responses import Response

from support.polling import wait_until


class AuthorizationProvider:
    """Issues tokens without asking anyone. Each refresh token works once."""

    def __init__(self):
        self.clients, self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}, {}
        self.issued_tokens = []
        self.refresh_count = 0
        self.denies_access = False

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        redirect_uri = str(params.redirect_uri)
        if self.denies_access:
            return construct_redirect_uri(redirect_uri, error="access_denied", state=params.state)
        code = secrets.token_hex(16)
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 60,
            **params.model_dump(exclude={"state"}) | {"scopes": params.scopes or []},
        )
        return construct_redirect_uri(redirect_uri, code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._issue_tokens(client, self.codes.pop(authorization_code.code).scopes)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh_tokens.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.refresh_count += 1
        del self.refresh_tokens[refresh_token.token]
        return self._issue_tokens(client, scopes)

    async def load_access_token(self, token):
        return self.access_tokens.get(token)

    async def revoke_token(self, token):
        self.access_tokens.clear()
        self.refresh_tokens.clear()

    def _issue_tokens(self, client, scopes):
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        fields = {"client_id": client.client_id, "scopes": scopes}
        self.access_tokens[access] = AccessToken(token=access, **fields)
        self.refresh_tokens[refresh] = RefreshToken(token=refresh, **fields)
        self.issued_tokens += [access, refresh]
        return OAuthToken(
            access_token=access, refresh_token=refresh, expires_in=3600, scope=" ".join(scopes)
        )


@contextmanager
def run_sdk_server(
    *, transport="http", is_legacy=False, provider=None, registers_clients=True, **options
):
    """Yield an SDK `MCPServer` with `options`, to which tools can be added, and its URL.

    With `is_legacy`, it speaks only the revisions up to 2025-11-25. With `provider`, it requires
    OAuth.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    url = f"{origin}/sse" if transport == "sse" else f"{origin}/mcp"
    if provider:
        options["auth_server_provider"] = provider
        options["auth"] = AuthSettings(
            issuer_url=origin,
            resource_server_url=url,
            validate_token_resource=False,
            required_scopes=["notes"],
            client_registration_options=ClientRegistrationOptions(enabled=registers_clients),
            revocation_options=RevocationOptions(enabled=True),
        )
    sdk_server = MCPServer("test", log_level="WARNING", **options)
    sdk_app = sdk_server.sse_app() if transport == "sse" else sdk_server.streamable_http_app()

    async def serve_request(scope, receive, send):
        version = dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"").decode()
        is_refused = is_legacy and version in MODERN_PROTOCOL_VERSIONS
        await (Response(status_code=400) if is_refused else sdk_app)(scope, receive, send)

    config = uvicorn.Config(serve_request, log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield sdk_server, url
    finally:
        server.should_exit = True
        thread.join()
