"""Message serialization in the JSON form of OpenTelemetry's GenAI semantic conventions."""

import json
from collections.abc import Callable
from typing import Any

from turnkeep._internal.secret_registry import map_json_strings
from turnkeep.messages import (
    Media,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    WebSearchCall,
    WebSearchResult,
)

type Redact = Callable[[str], str]


def serialize_message(message: Message, redact: Redact) -> dict[str, Any]:
    """Return `message` as a JSON object, with `redact` applied to its content."""
    return {
        "role": message.role,
        "parts": [_serialize_part(part, redact) for part in message.parts],
    }


def redact_json(value: Any, redact: Redact) -> Any:
    """Redact each unescaped string in `value`, then its JSON text, where a key can mark a secret.

    Returns the JSON value, or the text if redaction made it invalid JSON.
    """
    text = redact(json.dumps(map_json_strings(value, redact), ensure_ascii=False))
    try:
        return json.loads(text)
    except ValueError:
        return text


def _serialize_part(part: Part, redact: Redact) -> dict[str, Any]:
    """Return `part` as a redacted JSON object, without signatures or attachment bytes."""
    match part:
        case Text(text):
            return {"type": "text", "content": redact(text)}
        case Reasoning(text):
            return {"type": "reasoning", "content": redact(text)}
        case ToolCall(call_id, name, arguments):
            redacted_arguments = (
                redact(arguments) if (args := part.args) is None else redact_json(args, redact)
            )
            return {
                "type": "tool_call",
                "id": call_id,
                "name": name,
                "arguments": redacted_arguments,
            }
        case ToolResult(call_id, _, content):
            return {"type": "tool_call_response", "id": call_id, "response": redact(content)}
        case Media(media_type):
            return {"type": "attachment", "mime_type": media_type}
        case WebSearchCall(call_id, queries):
            return {"type": "server_tool_call", "id": call_id, "queries": [*map(redact, queries)]}
        case WebSearchResult(call_id, sources):
            urls = [redact(source.url) for source in sources]
            return {"type": "server_tool_call_response", "id": call_id, "urls": urls}
