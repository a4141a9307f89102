"""Claude through Bedrock's `InvokeModelWithResponseStream`, whose stream has binary frames."""

import base64
import json
import struct
from typing import Any
from urllib.parse import quote

from botocore.eventstream import EventStreamBuffer, ParserError

from turnkeep.errors import ModelError
from turnkeep.models import error_mapping
from turnkeep.models.anthropic import AnthropicProtocol
from turnkeep.models.base import ModelRequest
from turnkeep.models.request_encoder import JsonObject
from turnkeep.models.sse import EventParser

# Bedrock accepts this version for every Claude model, and a later one only for some.
_API_VERSION = "bedrock-2023-05-31"
_STATUS_BY_EXCEPTION_TYPE = frozendict(
    validationexception=400,
    accessdeniedexception=403,
    modeltimeoutexception=408,
    throttlingexception=429,
)


class BedrockClaudeProtocol(AnthropicProtocol):
    """Anthropic's Messages API with the model in the path, and the API version in the body."""

    def get_path(self) -> str:
        return f"/model/{quote(self.settings.model, safe=':')}/invoke-with-response-stream"

    def get_headers(self) -> dict[str, str]:
        return {}

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        fields = super().encode_body_fields(request)
        return fields | {"model": None, "stream": None, "anthropic_version": _API_VERSION}

    def create_event_parser(self) -> EventParser:
        return _EventStreamParser()


class _EventStreamParser(EventParser):
    """Splits an AWS event stream into the Messages events that its frames contain."""

    def __init__(self) -> None:
        super().__init__()  # The inherited buffer stays empty, so a partial frame is discarded.
        self._frames = EventStreamBuffer()

    def parse_chunk(self, data: bytes) -> list[bytes]:
        try:
            self._frames.add_data(data)
            payloads = [_extract_payload(frame.headers, frame.payload) for frame in self._frames]
        except (ParserError, struct.error, ValueError, LookupError, TypeError) as error:
            raise ModelError(
                f"The response is not a valid AWS event stream: {error}.",
                "protocol",
                retryable=True,
            ) from None
        return list(filter(None, payloads))


def _extract_payload(headers: dict[str, Any], payload: bytes) -> bytes:
    """Return the Messages event in a frame, or `b""` if it has none. Raise a frame's error."""
    if headers.get(":message-type") == "event":
        is_chunk = headers.get(":event-type") == "chunk"
        return base64.b64decode(json.loads(payload)["bytes"]) if is_chunk else b""
    error_type = str(headers.get(":exception-type") or headers.get(":error-code"))
    details = json.loads(payload or b"{}")
    message = headers.get(":error-message") or details.get("message") or details.get("Message")
    status = _STATUS_BY_EXCEPTION_TYPE.get(error_type.lower(), 500)
    raise error_mapping.map_stream_error({"code": status, "message": f"{error_type}: {message}"})
