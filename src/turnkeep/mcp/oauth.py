"""OAuth for HTTP servers. The SDK runs the flows, and a private file holds the tokens by URL."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from mcp.client.oauth import (
    AuthorizationRequiredError,
    Discovery,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from turnkeep._internal.directories import get_mcp_token_directory
from turnkeep._internal.secret_registry import register_rotating_secret
from turnkeep.mcp.launch import HTTPConfig

_CLIENT_NAME = "Turnkeep"
_USER_ID = "local"


class _TokenStore(FileOAuthStore):
    """The SDK's file store. It registers each token as a secret, and reading creates no file."""

    def __init__(self) -> None:
        self._directory = get_mcp_token_directory()
        super().__init__(self._directory, encryption_key=None)

    async def get(self, key: StoreKey) -> str | None:
        value = await super().get(key) if self._directory.is_dir() else None
        _register_tokens(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        _register_tokens(key, value)
        return await super().compare_and_set(key, expected, value, ttl)


def _register_tokens(key: StoreKey, value: str | None) -> None:
    """Have the credentials in the stored `value` redacted from records, events and logs."""
    with suppress(ValueError):  # The SDK ignores a value that it cannot parse.
        if value and key.kind == "tokens":
            if tokens := StoredTokens.model_validate_json(value).tokens:
                client_secret = tokens.client and tokens.client.client_secret
                for secret in (tokens.access_token, tokens.refresh_token, client_secret):
                    register_rotating_secret(secret or "")


class _PreRegisteredSteps(OAuthSteps):
    """Signs in as a client that the user registered at `issuer`. It is stored with the tokens.

    The MCP server can name any authorization server, so the SDK refuses every one but `issuer`.
    """

    def __init__(self, issuer: str | None, client_id: str, client_secret: str | None) -> None:
        self._issuer = issuer
        self._client_id = client_id
        self._client_secret = client_secret

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        if not self._issuer:
            raise OAuthError(
                f"It names {discovery.authorization_server.issuer!r:.200} as its authorization "
                "server. If that is where you registered the client, pass it as --issuer",
                reason="invalid_settings",
            )
        return RegisteredClient(
            issuer=self._issuer, client_id=self._client_id, client_secret=self._client_secret
        )


def create_user_auth(url: str) -> UserAuth:
    """Return the authentication that sends and refreshes the tokens stored for exactly `url`.

    It never opens a browser, and sends no token if none is stored.
    """
    return OAuthApp(_CLIENT_NAME, store=_TokenStore()).auth(url, user_id=_USER_ID)


async def sign_in(
    url: str,
    *,
    scopes: Sequence[str] | None = None,
    issuer: str | None = None,
    client_id: str | None = None,
    client_secret: str | None = None,
    callback_port: int | None = None,
) -> None:
    """Authorize in the user's browser, and store the tokens for `url`.

    Raises:
        OAuthError: The flow failed, or the user declined.
    """
    # A registered client has a registered redirect URI, so that cannot depend on the issuer.
    path = "callback" if client_id else "{issuer_hash}/callback"
    settings = ServerSettings(
        scopes=scopes,
        redirect_uri=f"http://127.0.0.1:{callback_port or 0}/{path}",
        allow_fixed_redirect_uri=bool(client_id),
    )
    app = OAuthApp(
        _CLIENT_NAME,
        store=_TokenStore(),
        server_settings={url: settings},
        steps=_PreRegisteredSteps(issuer, client_id, client_secret) if client_id else None,
    )
    await authorize_in_browser(app.auth(url, user_id=_USER_ID))


def format_login_command(name: str, config: HTTPConfig) -> str:
    """Return the command that signs in to the server `name`, without printing a URL's query."""
    return f"turnkeep mcp login {name if urlsplit(config.url).query else config}"


def describe_oauth_error(error: OAuthError, name: str, config: HTTPConfig) -> str:
    """Return the cause of `error` for the server `name`, with a remedy if one is known."""
    cause = f"{error}".rstrip(".") + "."
    if isinstance(error, PreRegistrationRequiredError):
        return (
            "Its authorization server does not register clients automatically. Register one with "
            "the redirect URI http://127.0.0.1:PORT/callback, and pass --client-id, --issuer "
            "and --callback-port."
        )
    if isinstance(error, AuthorizationRequiredError) and config.uses_stored_tokens:
        command = format_login_command(name, config)
        if error.reason == "insufficient_scope":
            command += " --scope SCOPE"
        remedy = "Check its headers, or sign in" if config.headers else "You can sign in"
        return f"{cause} {remedy} with: {command}"
    return cause
