"""The HTTP transport for all wire protocols: one streaming POST for each model call."""

import asyncio
import os
import ssl
import urllib.request
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from turnkeep._internal import secret_registry
from turnkeep.errors import ModelError, UsageError
from turnkeep.events import Emit
from turnkeep.messages import ModelResponse
from turnkeep.models import connection_pool
from turnkeep.models.request_encoder import WireProtocol
from turnkeep.models.stream_decoder import StreamDecoder, sanitize_server_text
lazy from turnkeep._internal.tls import get_system_ssl_context
lazy from turnkeep.models import error_mapping
lazy from turnkeep.models.authorization import Authorizer

MAX_RESPONSE_BYTES = 1024 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_GET_TIMEOUT = 5.0
# Seconds to wait for the end of the body after the last event, so that the connection is reusable.
_DRAIN_TIMEOUT = 1.0
_REQUEST_ID_HEADERS = (
    *("request-id", "x-request-id", "x-amzn-requestid"),
    *("apim-request-id", "mistral-correlation-id", "x-generation-id"),
)


class _Watchdog:
    """Expires the timeout `scope` when the first token, or the next one, is overdue.

    One timer checks `last_progress_time`, which costs less than resetting a timer for each delta.
    """

    __slots__ = (
        "_first_token_deadline",
        "_loop",
        "_scope",
        "_stall_timeout",
        "last_progress_time",
        "timer",
    )

    def __init__(
        self,
        scope: asyncio.Timeout,
        loop: asyncio.AbstractEventLoop,
        first_token_timeout: float,
        stall_timeout: float,
    ) -> None:
        self._scope = scope
        self._loop = loop
        self._stall_timeout = stall_timeout
        self._first_token_deadline = loop.time() + first_token_timeout
        self.last_progress_time: float | None = None
        self.timer = loop.call_later(min(first_token_timeout, stall_timeout), self._check_deadline)

    def _check_deadline(self) -> None:
        """Expire the scope if the current deadline has passed, or else schedule the next check."""
        now = self._loop.time()
        deadline = (
            self._first_token_deadline
            if self.last_progress_time is None
            else self.last_progress_time + self._stall_timeout
        )
        if now < deadline:
            self.timer = self._loop.call_at(
                min(deadline, now + self._stall_timeout), self._check_deadline
            )
        elif not self._scope.expired():
            self._scope.reschedule(now)


class Endpoint:
    """The URL, headers and transport settings of one model.

    Both timeouts measure the time without model output, so keep-alives do not reset them. An
    `authorizer` adds a current credential to each request.
    """

    def __init__(
        self,
        url: str,
        headers: dict[str, str],
        *,
        first_token_timeout: float,
        stall_timeout: float,
        proxy: str | None,
        ca_file: str | os.PathLike[str] | None,
        authorizer: Authorizer[Any] | None,
    ) -> None:
        self._authorizer = authorizer
        self._url = _parse_http_url(url, "base_url")
        self._first_token_timeout = first_token_timeout
        self._stall_timeout = stall_timeout
        self._proxy = _resolve_proxy(self._url, proxy)
        ssl_context = None
        try:
            if ca_file is not None:
                ssl_context = ssl.create_default_context(cafile=ca_file)
            elif "https" in (self._url.scheme, self._proxy and self._proxy.scheme):
                ssl_context = get_system_ssl_context()
        except OSError as error:
            raise UsageError(f"Cannot read certificates from ca_file {ca_file}: {error}.") from None
        self._request_options: dict[str, Any] = {
            "headers": headers,
            "allow_redirects": False,
            "proxy": self._proxy,
            "ssl": ssl_context or True,
        }

    async def stream_response(
        self,
        body: bytes,
        protocol: WireProtocol,
        emit: Emit,
        decoder: StreamDecoder | None = None,
        replacement_credential: object = None,
    ) -> ModelResponse:
        """POST `body`, decode the stream with `protocol`, and pass each delta to `emit`.

        `decoder` has the start of the response, if this request continues one. If the server
        rejects the credential, the request is sent once more, with a `replacement_credential`.

        Raises:
            ModelError: The request failed or timed out, or the stream is malformed or incomplete.
        """
        request_body = decoder.start_continuation(body) if decoder else body
        request_id = credential = None
        url, options = self._url, self._request_options
        if self._authorizer:
            credential = replacement_credential or await self._authorizer.obtain_credential()
            url, options = self._sign_request(credential, url, request_body)
        session = await connection_pool.acquire_session(self)
        loop = asyncio.get_running_loop()
        scope = asyncio.timeout(None)
        watchdog = _Watchdog(scope, loop, self._first_token_timeout, self._stall_timeout)
        try:
            async with (
                scope,
                session.post(url, data=_InMemoryPayload(request_body), **options) as response,
            ):
                request_id = _find_request_id(response)
                await _raise_for_error_response(response)
                # Created after the headers arrive, so that a waiting call holds fewer objects for
                # the garbage collector to traverse.
                decoder = decoder or protocol.create_decoder(emit)
                decoder.request_id = request_id
                parser = protocol.create_event_parser()
                content = response.content
                while data := await content.readany():
                    if decoder.decode_payloads(parser.parse_chunk(data)):
                        watchdog.last_progress_time = loop.time()
                    if content.total_bytes > MAX_RESPONSE_BYTES:
                        raise ModelError("The response exceeds the limit of 1 GB.", "protocol")
                    if decoder.has_ended and scope.when() is None and not content.at_eof():
                        scope.reschedule(loop.time() + _DRAIN_TIMEOUT)
                decoder.decode_payloads(parser.flush_buffer())
            if not decoder.continuation_token:
                return decoder.finish_response()
        except ModelError as error:
            error.request_id = request_id
            if not self._authorizer or error.kind != "auth" or decoder or replacement_credential:
                raise
            watchdog.timer.cancel()
            if not (new_credential := await self._authorizer.find_replacement(credential)):
                raise
            return await self.stream_response(body, protocol, emit, None, new_credential)
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            if decoder and decoder.has_ended:
                return decoder.finish_response()
            model_error = self._map_transport_error(
                error, has_output=watchdog.last_progress_time is not None
            )
            model_error.request_id = request_id
            raise model_error from None
        finally:
            watchdog.timer.cancel()
        return await self.stream_response(body, protocol, emit, decoder)

    def _sign_request(
        self, credential: object, url: URL, body: bytes
    ) -> tuple[URL, dict[str, Any]]:
        """Return the URL and aiohttp's options for sending `body` to `url` with `credential`."""
        assert self._authorizer
        options = self._request_options
        signed_url, headers = self._authorizer.sign_request(
            credential, str(url), options["headers"], body
        )
        return URL(signed_url, encoded=True), options | {"headers": headers}

    async def fetch_document(
        self, relative_url: str, body: bytes | None = None, timeout: float = _GET_TIMEOUT
    ) -> bytes:
        """Return the small document at `relative_url`, or `b""` after a transport error.

        The request is a POST if there is a `body`, and otherwise a GET.
        """
        session = await connection_pool.acquire_session(self)
        url, options = self._url.join(URL(relative_url)), self._request_options
        if self._authorizer:
            credential = await self._authorizer.obtain_credential()
            url, options = self._sign_request(credential, url, body or b"")
        with suppress(aiohttp.ClientError, HttpProcessingError, OSError):
            async with (
                asyncio.timeout(timeout),
                session.request(
                    "POST" if body else "GET",
                    url,
                    data=body and _InMemoryPayload(body),
                    **options,
                ) as response,
            ):
                return await _read_body_prefix(response)
        return b""

    def _map_transport_error(self, error: Exception, *, has_output: bool) -> ModelError:
        """Convert a timeout or connection `error`. `has_output` tells which timeout was active."""
        if type(error) is TimeoutError:
            setting = "stall_timeout" if has_output else "first_token_timeout"
            timeout = self._stall_timeout if has_output else self._first_token_timeout
            return ModelError(
                f"The model sent no output for {timeout:g} seconds ({setting}).", "timeout"
            )
        detail = str(error) or type(error).__name__
        if isinstance(error, aiohttp.ClientResponseError):  # Its text contains the full URL.
            detail = f"{error.status} {error.message}"
        route = f" through the proxy {self._proxy.origin()}" if self._proxy else ""
        return ModelError(
            secret_registry.redact_registered_secrets(
                f"The connection to {self._url.origin()}{route} failed: {detail}."
            ),
            "connection",
            retryable=not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL),
        )

    async def aclose(self) -> None:
        """Release this endpoint's use of the running event loop's connection pool."""
        await connection_pool.release_session(self)


def _parse_http_url(url_text: str, setting_name: str) -> URL:
    """Parse `url_text` and register its password for redaction. Errors name `setting_name`."""
    try:
        url = URL(url_text)
        if url.scheme in ("http", "https") and url.host:
            secret_registry.register_secret(url.password or "")
            return url
    except ValueError:
        pass
    raise UsageError(f"{setting_name} must be a valid http:// or https:// URL.")


def _resolve_proxy(url: URL, proxy: str | None) -> URL | None:
    """Return the proxy for `url`: `proxy`, or the environment's if `proxy` is None.

    This runs once, because aiohttp's own lookup uses a thread for each request and reads `.netrc`.
    """
    if proxy is None:
        proxies = urllib.request.getproxies()
        if proxies and not urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
            proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy:
        return None
    return _parse_http_url(
        proxy if "://" in proxy else f"http://{proxy}", "The proxy (from proxy= or the environment)"
    )


class _InMemoryPayload(aiohttp.BytesPayload):
    """A request body that avoids aiohttp's warning about large `bytes`, being in memory already."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"", content_type="application/json")
        self._value = body
        self._size = len(body)


def _find_request_id(response: aiohttp.ClientResponse) -> str | None:
    """Return the provider's id for the request, from the headers of `response`."""
    headers = response.headers
    for name in _REQUEST_ID_HEADERS:
        if (value := headers.get(name)) and value.isprintable():
            return sanitize_server_text(value)
    return None


async def _raise_for_error_response(response: aiohttp.ClientResponse) -> None:
    """Raise `ModelError` if `response` is a redirect, an error or an HTML page."""
    if response.status < 300:
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise ModelError(
                "The response is HTML, not an event stream. Check base_url.", "protocol"
            )
        return
    raise error_mapping.map_http_error(
        response.status, response.headers, await _read_body_prefix(response)
    )


async def _read_body_prefix(response: aiohttp.ClientResponse) -> bytes:
    """Read the body of `response` until it ends or reaches `_MAX_ERROR_BYTES`."""
    body = b""
    while len(body) < _MAX_ERROR_BYTES and (data := await response.content.readany()):
        body += data
    return body
