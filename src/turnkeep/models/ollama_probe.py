"""An exact test of whether a prompt fits Ollama's context window.

Ollama's native API can fail instead of truncating, which its Chat Completions API cannot. The probe
repeats a prompt there for one token of output. The prompt is still in the server's cache.
"""

import json
import re
from typing import Any

from turnkeep._internal import json_codec
from turnkeep.models import error_mapping
from turnkeep.models.http import Endpoint

_MIN_SERVER_VERSION = (0, 12, 6)  # Older versions ignore `truncate`.
_PROBE_TIMEOUT = 60.0


async def supports_probe(endpoint: Endpoint) -> bool:
    """Return whether the server reports a version that honors `truncate: false`."""
    document = await endpoint.fetch_document("../../api/version")
    match = re.search(rb'"version":\s*"(\d{1,9})\.(\d{1,9})\.(\d{1,9})', document)
    return bool(match and tuple(map(int, match.groups())) >= _MIN_SERVER_VERSION)


async def exceeds_window(endpoint: Endpoint, chat_body: bytes) -> bool:
    """Return whether the server refuses the prompt in `chat_body` as too long.

    Any other failure of the probe returns False.
    """
    request = json.loads(chat_body)
    effort = request.get("reasoning_effort")
    probe = {
        "model": request["model"],
        "messages": [_convert_message(message) for message in request["messages"]],
        "tools": request.get("tools"),
        "think": False if effort == "none" else effort,
        "stream": False,
        "truncate": False,
        "options": {"num_predict": 1},
    }
    reply = await endpoint.fetch_document(
        "../../api/chat", json_codec.encode_for_wire(probe), _PROBE_TIMEOUT
    )
    return error_mapping.map_http_error(400, {}, reply).kind == "context_overflow"


def _convert_message(message: dict[str, Any]) -> dict[str, Any]:
    """Return a Chat Completions `message` in the format of Ollama's native API."""
    content = message["content"]
    parts: list[Any] = [{"text": content}] if isinstance(content, str) else content
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return {
        "role": message["role"],
        "content": "\n\n".join(part["text"] for part in parts if "text" in part),
        "images": [
            part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part
        ],
        "thinking": message.get("reasoning", ""),
        "tool_calls": [
            {"function": function | {"arguments": json.loads(function["arguments"])}}
            for function in functions
        ],
    }
