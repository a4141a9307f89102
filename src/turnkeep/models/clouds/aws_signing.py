"""AWS credentials and Signature Version 4, both from botocore."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

lazy import botocore.exceptions
lazy import botocore.session
lazy from botocore.auth import SigV4Auth
lazy from botocore.awsrequest import AWSRequest

from turnkeep._internal import log_redaction, secret_registry
from turnkeep.errors import UsageError
from turnkeep.models.authorization import LibraryAuthorizer

# At the level DEBUG, this logger prints the signed headers, which include the session token.
log_redaction.install_log_filter(secret_registry.redact_registered_secrets, ["botocore.auth"])


def read_profile_region(session: Any) -> str | None:
    """Return the region in the AWS configuration of `session`, or of the default session."""
    if not hasattr(session, "get_config_variable"):
        session = botocore.session.Session()
    try:
        region: str | None = session.get_config_variable("region")
    except botocore.exceptions.BotoCoreError as error:
        raise UsageError(f"Cannot read the AWS configuration: {error}.") from None
    return region


class SigV4Authorizer(LibraryAuthorizer[Any]):
    """Signs requests for `service` in `region`, with the credentials of `session` or the default.

    With `signs_body_hash`, the body's hash is also sent in a header, as OpenAI's SDK does.
    """

    def __init__(
        self, model_name: str, session: Any, *, service: str, region: str, signs_body_hash: bool
    ) -> None:
        super().__init__(model_name)
        if not (session is None or hasattr(session, "get_credentials")):
            raise UsageError(
                f"credentials for {model_name} must be a boto3 or botocore Session, "
                f"got a {type(session).__name__}."
            )
        self._configured_session = session
        self._credentials: Any = None
        self._service = service
        self._region = region
        self._signs_body_hash = signs_body_hash

    def _load_credential(self, *, was_rejected: bool) -> Any:
        # A new session reads the credentials file again, which `aws configure` may have changed.
        if self._credentials is None or was_rejected:
            self._credentials = (
                self._configured_session or self._create_session()
            ).get_credentials()
        if self._credentials is None:
            raise botocore.exceptions.NoCredentialsError()
        frozen = self._credentials.get_frozen_credentials()
        for secret in frozen.secret_key, frozen.token:
            secret_registry.register_rotating_secret(secret or "")
        return frozen

    def _create_session(self) -> Any:
        """Return a session for the default chain. STS needs its region to assume a role."""
        session = botocore.session.Session()
        if not session.get_config_variable("region"):
            session.set_config_variable("region", self._region)
        return session

    def _describe_failure(self) -> str:
        return (
            f"{self.model_name} has no AWS credentials. Check AWS_PROFILE or the machine's role, "
            "or set AWS_BEARER_TOKEN_BEDROCK."
        )

    def _is_transient(self, error: BaseException) -> bool:
        transport_errors = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError
        return isinstance(error, transport_errors) or super()._is_transient(error)

    def sign_request(
        self, credential: Any, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, dict[str, str]]:
        request = AWSRequest("POST", url, dict(headers), body)
        if self._signs_body_hash:
            request.headers["X-Amz-Content-SHA256"] = sha256(body).hexdigest()
        SigV4Auth(credential, self._service, self._region).add_auth(request)
        return url, dict(request.headers)
