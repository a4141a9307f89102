"""Google access tokens, from google-auth's Application Default Credentials."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

lazy import google.auth
lazy import google.auth.exceptions
lazy from google.auth.transport.requests import Request

from turnkeep._internal import secret_registry
from turnkeep.errors import ModelError, UsageError
from turnkeep.models.authorization import LibraryAuthorizer
from turnkeep.models.credentials import merge_headers

PROJECT_PLACEHOLDER = "~project~"
"""Stands in a URL for the project of the credentials, which is known only once they are loaded."""

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)


class _Token(NamedTuple):
    """The headers that carry an access token and its quota project, and the default project."""

    headers: dict[str, str]
    project: str | None


class GoogleAuthorizer(LibraryAuthorizer[_Token]):
    """Sends the access token of `credentials`, or of the Application Default Credentials."""

    def __init__(self, model_name: str, credentials: Any) -> None:
        super().__init__(model_name)
        if not (credentials is None or hasattr(credentials, "before_request")):
            raise UsageError(
                f"credentials for {model_name} must be a google.auth Credentials object, "
                f"got a {type(credentials).__name__}."
            )
        if getattr(credentials, "requires_scopes", False):
            credentials = credentials.with_scopes(_SCOPES)
        self._uses_default_credentials = credentials is None
        self._credentials = credentials
        self._project: str | None = getattr(credentials, "project_id", None)

    def _load_credential(self, *, was_rejected: bool) -> _Token:
        if self._credentials is None or (was_rejected and self._uses_default_credentials):
            self._credentials, self._project = google.auth.default(_SCOPES)
        credentials = self._credentials
        for attribute in "refresh_token", "client_secret":
            secret_registry.register_rotating_secret(getattr(credentials, attribute, None) or "")
        if was_rejected or not credentials.valid:
            credentials.refresh(Request())
        secret_registry.register_rotating_secret(credentials.token)
        headers = {"Authorization": f"Bearer {credentials.token}"}
        if credentials.quota_project_id:
            headers["x-goog-user-project"] = credentials.quota_project_id
        return _Token(headers, self._project)

    def _describe_failure(self) -> str:
        return (
            f"{self.model_name} has no Google credentials. Run `gcloud auth application-default "
            "login`, or check GOOGLE_APPLICATION_CREDENTIALS."
        )

    def _is_transient(self, error: BaseException) -> bool:
        return (
            isinstance(error, google.auth.exceptions.TransportError)
            or getattr(error, "retryable", False)
            or super()._is_transient(error)
        )

    def sign_request(
        self, credential: _Token, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, dict[str, str]]:
        if PROJECT_PLACEHOLDER in url:
            if not credential.project:
                raise ModelError(
                    f"{self.model_name} needs a project, and its credentials name none. Set "
                    "GOOGLE_CLOUD_PROJECT, or pass project=.",
                    "bad_request",
                )
            url = url.replace(PROJECT_PLACEHOLDER, quote(credential.project, safe=":"))
        return url, merge_headers(credential.headers, headers)
