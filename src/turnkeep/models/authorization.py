"""Credentials that change between requests: from an `api_key` function, or a cloud's library."""

import asyncio
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from turnkeep._internal import secret_registry
from turnkeep._internal.callbacks import invoke_callback, start_thread
from turnkeep._internal.forks import create_fork_safe_lock
from turnkeep.errors import ModelError, UsageError
from turnkeep.models.credentials import ApiKeyFunction, format_key_header, merge_headers
lazy from turnkeep.redaction import redact

CREDENTIAL_TIMEOUT_SECONDS = 60.0
_MAX_MESSAGE_LENGTH = 2000
# botocore and azure-identity keep only the text of an issuer's response.
_TRANSIENT_ERROR_PATTERN = (
    r"(?i)(non 200 response|http error:) (429|5\d\d)|temporarily.unavailable|throttl"
    r"|service ?unavailable|attempting to retrieve container metadata"
)


class Authorizer[CredentialT](ABC):
    """Obtains a credential before each request of the model `model_name`, and applies it."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name

    @abstractmethod
    async def _fetch_credential(self, *, was_rejected: bool) -> CredentialT:
        """Return a valid credential, with its secrets registered for redaction."""

    @abstractmethod
    def _describe_failure(self) -> str:
        """Return the sentence that precedes the cause of a failure of `_fetch_credential`."""

    @abstractmethod
    def sign_request(
        self, credential: CredentialT, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, dict[str, str]]:
        """Return the URL and headers with which to POST `body` under `credential`."""

    def _is_transient(self, error: BaseException) -> bool:
        """Return whether `error`, from `_fetch_credential` or among its causes, merits a retry."""
        is_transport_error = isinstance(error, TimeoutError | ConnectionError)
        return is_transport_error or bool(re.search(_TRANSIENT_ERROR_PATTERN, str(error)))

    async def obtain_credential(self, *, was_rejected: bool = False) -> CredentialT:
        """Return a credential. With `was_rejected`, the server has refused the previous one.

        Raises:
            ModelError: None could be obtained. It has no chained exception, whose arguments may
                hold a secret.
        """
        timeout = asyncio.timeout(CREDENTIAL_TIMEOUT_SECONDS)
        try:
            async with timeout:
                return await self._fetch_credential(was_rejected=was_rejected)
        except Exception as error:
            is_transient = any(map(self._is_transient, _list_causes(error)))
            cause = f"{type(error).__name__}: {error}"
        if timeout.expired():
            cause = f"There was no result within {CREDENTIAL_TIMEOUT_SECONDS:g} seconds."
        cause = redact(secret_registry.redact_registered_secrets(cause))[:_MAX_MESSAGE_LENGTH]
        if is_transient:
            message = f"The source of the credential for {self.model_name} is unavailable. {cause}"
            raise ModelError(message, "connection")
        raise ModelError(f"{self._describe_failure()} {cause}", "auth")

    async def find_replacement(self, rejected: CredentialT) -> CredentialT | None:
        """Return a credential other than `rejected`, or None if there is none.

        A failure is not raised, because the server's reason for the rejection says more.
        """
        with suppress(ModelError):
            credential = await self.obtain_credential(was_rejected=True)
            return None if credential == rejected else credential
        return None


def _list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and the exceptions that led to it."""
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


class KeyFunctionAuthorizer(Authorizer[str]):
    """Calls `function` before each request, and sends its result in the header `header_name`."""

    def __init__(self, model_name: str, function: ApiKeyFunction, header_name: str) -> None:
        super().__init__(model_name)
        self._function = function
        self._header_name = header_name

    async def _fetch_credential(self, *, was_rejected: bool) -> str:
        result = await invoke_callback(self._function, timeout=None)
        if not isinstance(result, str):
            raise UsageError(f"It must return a string, got a {type(result).__name__}.")
        secret_registry.register_rotating_secret(key := result.strip())
        if not (key and key.isascii() and key.isprintable()):
            raise UsageError("It must return one or more printable ASCII characters.")
        return key

    def _describe_failure(self) -> str:
        return f"The api_key function of {self.model_name} failed."

    def sign_request(
        self, credential: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, dict[str, str]]:
        return url, merge_headers(format_key_header(self._header_name, credential), headers)


class LibraryAuthorizer[CredentialT](Authorizer[CredentialT]):
    """Asks a cloud's blocking library, which caches and refreshes the credential, in a thread.

    Concurrent requests, on any event loop, share one call.
    """

    def __init__(self, model_name: str) -> None:
        super().__init__(model_name)
        self._lock = create_fork_safe_lock()
        self._future: Future[CredentialT] | None = None
        self._future_pid = 0

    @abstractmethod
    def _load_credential(self, *, was_rejected: bool) -> CredentialT:
        """Return the library's credential. With `was_rejected`, discard what it has cached."""

    async def _fetch_credential(self, *, was_rejected: bool) -> CredentialT:
        load_credential = partial(self._load_credential, was_rejected=was_rejected)
        with self._lock:
            future = self._future
            if future is None or future.done() or self._future_pid != os.getpid():
                future = self._future = start_thread(load_credential)
                self._future_pid = os.getpid()
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            with self._lock:
                if self._future is future:  # The call may hang, so the next request starts another.
                    self._future = None
            raise
