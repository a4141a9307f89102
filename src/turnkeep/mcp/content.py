"""Conversion of an MCP tool result to a `ToolOutput`."""

import base64
import re
from contextlib import suppress

import mcp_types as types

from turnkeep.messages import Media
from turnkeep.tools.types import ToolOutput

# Only these types are attached. They are fitted to a model's limits when they are sent.
_MEDIA_SIGNATURES = frozendict(
    {
        "image/png": rb"\x89PNG",
        "image/jpeg": rb"\xff\xd8\xff",
        "image/gif": rb"GIF8",
        "image/webp": rb"(?s)RIFF....WEBP",
        "application/pdf": rb"%PDF",
    }
)


def convert_tool_result(result: types.CallToolResult) -> ToolOutput:
    """Return the text and media of `result`, whose text already holds its structured content."""
    parts = [_convert_content_block(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    media = [part for part in parts if isinstance(part, Media)]
    return ToolOutput("\n".join(texts), media, failed=bool(result.is_error))


def _convert_content_block(block: types.ContentBlock) -> str | Media:
    """Return `block` as text or `Media`. An unsupported block becomes a placeholder text."""
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _convert_attachment(block.mime_type, block.data)
        case types.ResourceLink():
            return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _convert_attachment(blob.mime_type or "unknown", blob.blob)
    return "[Content of an unknown kind is left out.]"


def _convert_attachment(declared_type: str, base64_data: str) -> str | Media:
    """Return `base64_data` as `Media` or text, or a placeholder text if it is unsupported.

    The media type is detected from the bytes, because `declared_type` is often wrong. Content that
    is UTF-8 without a null character is returned as text, unless it is declared an image or audio.
    """
    try:
        content = base64.b64decode(base64_data)
    except ValueError:
        content = b""
    for media_type, signature in _MEDIA_SIGNATURES.items():
        if re.match(signature, content):
            return Media.from_bytes(content, media_type)
    if content and b"\0" not in content and not declared_type.startswith(("image/", "audio/")):
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig")
    return f"[An attachment of type {declared_type} is left out: models cannot read it.]"
