"""Finds the URLs, host names and email addresses in text.

It errs toward finding one: a client may turn any dotted name into a link, so each counts as an
address unless it ends in a common file extension that is not a top-level domain.
"""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

# Any character that is not ASCII can be part of a host name, except spaces and punctuation.
_NAME_CHARACTER = r"(?:[\w.+@-]|[^\x00-\xbf\s\u2000-\u206f\u3000-\u303f\uff00-\uff0f])"
_REST_OF_URL = r"(?:(?!\]\()[^\s<>\"`])"
_CANDIDATE = re.compile(
    rf"(?P<url>(?:(?<![a-z0-9+.-])[a-z][a-z0-9+.-]++:[/\\]"
    rf"|\b(?:https?|ftp|mailto|tel|sms|data|javascript|vbscript|blob|magnet):"
    rf"|(?<![\w/\\])[/\\]{{2,}}+(?=\w|[^\x00-\x7f\s])"
    rf"|[/\\]{{2}}(?=[\d\[])){_REST_OF_URL}++)"
    rf"|{_NAME_CHARACTER}++",
    re.IGNORECASE,
)
_PATH = re.compile(rf"[/:?#\\]{_REST_OF_URL}*+")
_FILE_EXTENSION = re.compile(
    r"\.(?:pdf|docx?|xlsx?|pptx?|odt|ods|rtf|txt|csv|tsv|json|ya?ml|toml|xml|html?|log"
    r"|png|jpe?g|gif|svg|webp|mp3|mp4|wav|js|ts|css)$",
    re.IGNORECASE,
)
_ADDRESS_SIGN = re.compile(r"[^.]\.[^\d_.+@-]{2}|.@.|@(?:\d{7}|0x)|\d\.\d{1,3}\.\d{1,3}\.\d")
_IGNORED_PREFIX = re.compile(r"^(?:(?:https?:)?//|mailto:)", re.IGNORECASE)
_QUOTED_ATTRIBUTE = re.compile(r"""=\s*(?=("[^"]*|'[^']*))""")  # Matches can overlap.
_TAB_OR_NEWLINE = re.compile(r"[\t\n\r]")
_AUTHORITY = re.compile(r"[^/?#]*")
_TRAILING_PUNCTUATION = ".,;:!?)]}'*_/\u2019\u201d\u3002"


def find_addresses(text: str) -> set[str]:
    """Return the addresses in `text`, as written and as a renderer may decode it, normalized."""
    # A browser removes tabs and newlines from a URL. An HTML attribute can hold them between
    # quotes, or anywhere as character references.
    attributes = _QUOTED_ATTRIBUTE.findall(text)
    if "&" in text:
        attributes.append(_TAB_OR_NEWLINE.sub(" ", text))
    forms = {text, _decode_text(text)}
    for attribute in attributes:
        joined, removed_count = _TAB_OR_NEWLINE.subn("", html.unescape(attribute))
        if removed_count:
            forms.add(_decode_text(joined))
    return {address for form in forms for address in _scan_text(form)}


def select_unknown_addresses(addresses: Iterable[str], known_texts: Iterable[str]) -> set[str]:
    """Return the `addresses` that none of `known_texts` contains as a whole address."""
    unknown = set(addresses)
    for known_text in known_texts:
        if not unknown:
            break
        lowercase_text = known_text.lower()  # A substring search is far faster than a scan.
        if any(address.partition("/")[0].lower() in lowercase_text for address in unknown):
            unknown -= find_addresses(known_text)
    return unknown


def _decode_text(text: str) -> str:
    """Return `text` without HTML, URL and Markdown escapes, or invisible characters."""
    text = re.sub(r"\\(?=[.@:/])", "", unquote(html.unescape(text)))
    if text.isascii():
        return text
    text = unicodedata.normalize("NFKC", text)
    invisible = [char for char in set(text) if unicodedata.category(char) == "Cf"]
    text = text.translate(dict.fromkeys(map(ord, invisible)))
    return re.sub(r"(?<=[A-Za-z0-9])\u3002(?=[A-Za-z])", ".", text)


def _scan_text(text: str) -> Iterator[str]:
    """Yield the normalized form of each address in `text`."""
    position = 0
    while match := _CANDIDATE.search(text, position):
        position = match.end()
        address = match["url"]
        if not address:
            address = match[0].strip("._+-")
            if not _ADDRESS_SIGN.search(_FILE_EXTENSION.sub("", address)):
                continue
            if path := _PATH.match(text, position):
                address += path[0]
                position = path.end()
        address = _IGNORED_PREFIX.sub("", address).rstrip(_TRAILING_PUNCTUATION)
        yield _AUTHORITY.sub(lambda authority: authority[0].lower(), address, count=1)
