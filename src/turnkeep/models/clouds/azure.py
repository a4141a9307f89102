"""Azure OpenAI, with Microsoft Entra ID tokens from azure-identity."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

lazy from azure.core.exceptions import ServiceRequestError, ServiceResponseError
lazy from azure.identity import DefaultAzureCredential, get_bearer_token_provider

from turnkeep._internal import log_redaction, secret_registry
from turnkeep._internal.callbacks import is_async
from turnkeep.errors import UsageError
from turnkeep.models.authorization import Authorizer, LibraryAuthorizer
from turnkeep.models.clouds.base import Cloud, require_modules
from turnkeep.models.credentials import format_key_header, merge_headers
from turnkeep.models.presets import AUTHORIZATION_HEADER

_DEFAULT_SCOPE = "https://cognitiveservices.azure.com/.default"
_SCOPES_BY_HOST_SUFFIX = frozendict(
    {
        ".services.ai.azure.com": "https://ai.azure.com/.default",
        ".azure.us": "https://cognitiveservices.azure.us/.default",
        ".azure.cn": "https://cognitiveservices.azure.cn/.default",
    }
)
_SECRET_VARIABLES = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD")

# This logger repeats the issuer's error messages as warnings.
log_redaction.install_log_filter(
    secret_registry.redact_registered_secrets, ["azure.identity._credentials.chained"]
)


class Azure(Cloud):
    """A deployment of an Azure OpenAI resource, whose URL the user always gives."""

    option_names = ()
    host_pattern = (
        r"[a-z0-9-]+\.((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)"
        r"|api\.cognitive\.microsoft\.com)"
    )

    def resolve_base_url(self) -> str:
        base_url = super().resolve_base_url()
        if self.preset.protocol == "responses" and "/openai/deployments/" in base_url:
            raise UsageError(
                f"{self.options.model_name} uses the Responses API, which a deployment's URL does "
                "not serve. Remove the path and query from the URL, or use the prefix 'azure-chat'."
            )
        return base_url

    def _may_receive_environment_key(self, base_url: str) -> bool:
        return True  # A key opens only one resource, which is often behind the user's gateway.

    def _create_library_authorizer(self, base_url: str) -> Authorizer[Any]:
        model_name = self.options.model_name
        feature = f"{model_name} needs an API key in AZURE_OPENAI_API_KEY, or else Entra ID, which"
        require_modules(feature, "azure", "azure.identity")
        host = urlsplit(base_url).hostname or ""
        scopes = (scope for end, scope in _SCOPES_BY_HOST_SUFFIX.items() if host.endswith(end))
        return _EntraAuthorizer(model_name, self.options.credentials, next(scopes, _DEFAULT_SCOPE))


class _EntraAuthorizer(LibraryAuthorizer[str]):
    """Sends a token for `scope` from `credential`, or from `DefaultAzureCredential`."""

    def __init__(self, model_name: str, credential: Any, scope: str) -> None:
        super().__init__(model_name)
        get_token = getattr(credential, "get_token", None)
        if not (credential is None or (get_token and not is_async(get_token))):
            raise UsageError(
                f"credentials for {model_name} must be a synchronous azure.identity credential, "
                f"got a {type(credential).__name__}. Pass an async token provider as api_key=."
            )
        for variable in _SECRET_VARIABLES:
            secret_registry.register_secret(os.environ.get(variable, ""))
        self._credential = credential
        self._scope = scope
        self._get_token: Callable[[], str] | None = None

    def _load_credential(self, *, was_rejected: bool) -> str:
        # The provider caches the token, which some credentials, such as the Azure CLI's, do not.
        if self._get_token is None or was_rejected:
            credential = self._credential or DefaultAzureCredential()
            self._get_token = get_bearer_token_provider(credential, self._scope)
        secret_registry.register_rotating_secret(token := self._get_token())
        return token

    def _describe_failure(self) -> str:
        return (
            f"{self.model_name} has no API key and no Entra ID token. Set AZURE_OPENAI_API_KEY, "
            "or run `az login`."
        )

    def _is_transient(self, error: BaseException) -> bool:
        is_transport_error = isinstance(error, ServiceRequestError | ServiceResponseError)
        return is_transport_error or super()._is_transient(error)

    def sign_request(
        self, credential: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, dict[str, str]]:
        return url, merge_headers(format_key_header(AUTHORIZATION_HEADER, credential), headers)
