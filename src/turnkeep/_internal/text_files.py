"""The files that are sent to a model as text."""

import json
lazy import mimetypes

_TEXT_TYPE_PREFIXES = ("text/", "application/json")
_TEXT_TYPE_SUFFIXES = tuple(
    f"{separator}{subtype}"
    for separator in ("/", "/x-", "+")
    for subtype in ("json", "ndjson", "xml", "yaml", "toml", "sql", "javascript", "sh")
)


def is_text_type(media_type: str) -> bool:
    """Return whether the lowercase `media_type`, which may be `image/svg+xml`, is that of text."""
    return media_type.startswith(_TEXT_TYPE_PREFIXES) or media_type.endswith(_TEXT_TYPE_SUFFIXES)


def infer_media_type(file_name: str, content: bytes) -> str | None:
    """Return the media type of a file, or None if its extension is unknown and it is not text.

    Source code and logs often have no registered type, or an `application/` type such as `x-ruby`.
    """
    media_type, compression = mimetypes.guess_type(file_name, strict=False)
    if compression:  # Otherwise `media_type` is that of the decompressed content.
        return f"application/{compression}"
    if media_type and (is_text_type(media_type) or not media_type.startswith("application/x-")):
        return media_type
    try:
        return media_type if "\0" in decode_text(content) else "text/plain"
    except ValueError:
        return media_type


def decode_text(content: bytes) -> str:
    """Return `content` as text. Raises `ValueError` unless it is UTF-8, UTF-16 or UTF-32."""
    return content.decode(json.detect_encoding(content))
