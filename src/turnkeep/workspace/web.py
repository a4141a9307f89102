"""The `web_fetch` tool, which refuses to connect to private addresses."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable
from typing import Any

lazy import aiohttp
lazy from aiohttp.abc import AbstractResolver
lazy from bs4 import BeautifulSoup
lazy from markdownify import MarkdownConverter
lazy from yarl import URL

from turnkeep._internal.tls import get_system_ssl_context
from turnkeep.errors import ToolError, UsageError
from turnkeep.redaction import redact
from turnkeep.tools import Assessment, Subject, Tool, ToolOutput

_TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 5
_MAX_PAGE_BYTES = 2_000_000
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_TEXT_TYPE_SUFFIXES = ("json", "xml", "javascript", "yaml", "toml")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public_address(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Return whether `address`, or an IPv4 address embedded in it, is global unicast."""
    if isinstance(address, ipaddress.IPv6Address):
        nat64_address = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if embedded := address.ipv4_mapped or address.sixtofour or nat64_address:
            return is_public_address(embedded)
        return address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


class WebTool:
    """The web tool of one workspace. The model receives the docstring of `web_fetch`.

    `private_networks` and `resolver` are the `Workspace` arguments of the same names.
    """

    def __init__(self, private_networks: Iterable[str], resolver: AbstractResolver | None) -> None:
        try:
            self._private_networks = [ipaddress.ip_network(network) for network in private_networks]
        except ValueError as error:
            raise UsageError(
                f"private_networks must be a list of networks, such as ['10.1.0.0/16']: {error}."
            ) from None
        self._resolver = resolver

    def build_tools(self) -> list[Tool[..., Any]]:
        """Return the `web_fetch` tool."""
        return [
            Tool(
                self.web_fetch,
                effect="read",
                untrusted=True,
                needs={"egress"},
                assess=_assess_fetch,
            )
        ]

    async def web_fetch(self, url: str) -> ToolOutput:
        """Fetch a public web page or text file. HTML comes as Markdown.

        Args:
            url: An http or https address.
        """
        target = _parse_url(url)
        connector = aiohttp.TCPConnector(
            resolver=self._resolver,
            socket_factory=self._open_socket,
            ssl=get_system_ssl_context() or True,
        )
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                aiohttp.ClientSession(connector=connector) as session,
            ):
                for _ in range(_MAX_REDIRECTS + 1):
                    async with session.get(target, allow_redirects=False) as response:
                        location = response.headers.get("Location")
                        if response.status not in _REDIRECT_STATUSES or not location:
                            return await _read_response(response)
                    host = _normalize_host(target)
                    target = _parse_url(location, target)
                    if _normalize_host(target) != host:  # The gate has not checked the new host.
                        return ToolOutput(redact(f"It redirects to another site: {target}"))
        except TimeoutError:
            raise ToolError(f"There was no full answer in {_TIMEOUT_SECONDS} seconds.") from None
        except aiohttp.ClientError as error:
            raise ToolError(redact(f"The request failed: {error}")) from None
        raise ToolError(f"It redirects more than {_MAX_REDIRECTS} times.")

    def _open_socket(self, address_info: tuple[Any, ...]) -> socket.socket:
        """Return a socket for `address_info`, or raise `ToolError` if its address is private.

        This checks the address being connected to, so no host notation or DNS response evades it.
        """
        family, socket_type, protocol, _, (host, *_) = address_info
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            raise ToolError(f"Refused: {host} is not an address in the usual form.") from None
        if not (
            is_public_address(address)
            or any(address in network for network in self._private_networks)
        ):
            raise ToolError(f"Refused: {address} is a private address.")
        return socket.socket(family, socket_type, protocol)


def _parse_url(text: str, base: URL | None = None) -> URL:
    """Parse `text`, relative to `base`. Raise `ToolError` unless it is HTTP without user info."""
    try:
        url = base.join(URL(text)) if base else URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.user is url.password is None:
            return url
    except ValueError:
        pass
    raise ToolError("The address must start with http:// or https://, and have no user name.")


def _normalize_host(url: URL) -> str:
    """Return the host of `url` as ASCII, in lowercase and without a trailing dot."""
    return (url.raw_host or "").lower().rstrip(".")


def _assess_fetch(args: dict[str, Any]) -> Assessment:
    """Return the gate's assessment of a fetch, with its domain and URL as the rule subjects."""
    try:
        url = _parse_url(args["url"])
    except ToolError as error:
        return Assessment(refusal=str(error))
    subjects = [
        Subject(f"domain:{_normalize_host(url)}", "WebFetch", syntax="domain"),
        Subject(str(url), "WebFetch", cleared=True),
    ]
    return Assessment(subjects=subjects, question=f"It sends a request to {_normalize_host(url)}.")


async def _read_response(response: aiohttp.ClientResponse) -> ToolOutput:
    """Return the body of `response` as text, truncated at about `_MAX_PAGE_BYTES`."""
    content_type = response.content_type if "Content-Type" in response.headers else "text/plain"
    if not (content_type.startswith("text/") or content_type.endswith(_TEXT_TYPE_SUFFIXES)):
        raise ToolError(f"It answered {response.status} with {content_type}, which is not text.")
    body = bytearray()
    while len(body) <= _MAX_PAGE_BYTES and (chunk := await response.content.read(65_536)):
        body += chunk
    text = await asyncio.to_thread(_convert_to_text, bytes(body), content_type, response.charset)
    status_note = "" if response.ok else f"[HTTP status {response.status}]\n"
    truncation_note = (
        f"\n[The page was cut at {_MAX_PAGE_BYTES} bytes.]" if len(body) > _MAX_PAGE_BYTES else ""
    )
    return ToolOutput(status_note + text + truncation_note, failed=not response.ok)


def _convert_to_text(body: bytes, content_type: str, charset: str | None) -> str:
    """Decode and redact `body`, converting it to Markdown if `content_type` is HTML."""
    try:
        if "html" not in content_type:
            return redact(body.decode(charset or "utf-8-sig", errors="replace"))
        page = BeautifulSoup(body, "html.parser", from_encoding=charset)
        converter = MarkdownConverter(heading_style="atx", escape_underscores=False)
        return redact(converter.convert_soup(page).strip())
    except LookupError:
        raise ToolError(f"The page is in an unknown encoding, {charset!r}.") from None
    except RecursionError:
        raise ToolError("The page is nested too deeply to be read.") from None
