"""Client middleware that normalizes a server's results before the SDK validates them.

The SDK rejects a whole result if any part of it is invalid, so one malformed tool would fail a
listing, and one malformed content block would give a finished call an unknown outcome.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
import pydantic
from mcp.shared.exceptions import MCPError
from mcp_types.methods import validate_server_result

from turnkeep._internal import json_codec
from turnkeep.tools.schema_dialects import upgrade_schema

log = logging.getLogger("turnkeep.mcp")

# The oldest protocol version that has every field of a tool and every type of content block.
_REFERENCE_VERSION = "2025-11-25"
# SDKs put a result that is not an object under one of these keys of `structuredContent`.
_WRAPPER_KEYS = ("result", "content")


class InputRequired(Exception):
    """The server ended a request with `elicitations`, and a `request_state` to send back."""

    def __init__(self, elicitations: dict[str, dict[str, Any]], request_state: str | None) -> None:
        self.elicitations = elicitations
        self.request_state = request_state


class ResultNormalizer:
    """The middleware of one connection to the server `server_name`."""

    def __init__(self, server_name: str) -> None:
        self._server_name = server_name
        # For each page, by the cursor that follows it: its tools as listed, and as normalized.
        self._pages: dict[str, tuple[Any, list[dict[str, Any]]]] = {}

    async def __call__(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        result = await call_next(message)
        if result.get("resultType") == "input_required" and result.get("inputRequests"):
            raise _convert_input_requests(result)  # The SDK would wait for the user in memory.
        if message.method == "tools/list":
            return result | {"tools": self._normalize_page(result)}
        if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
            return _normalize_call_result(result)
        return result

    def _normalize_page(self, page: dict[str, Any]) -> Any:
        """Return the valid tools of `page`. An unchanged page is not checked or logged again."""
        if not isinstance(tools := page.get("tools") or [], list):
            return tools
        key = str(page.get("nextCursor"))
        if key not in self._pages or self._pages[key][0] != tools:
            if len(self._pages) >= 100:  # A server may use new cursors in every listing.
                self._pages.clear()
            self._pages[key] = tools, list(filter(None, map(self._normalize_tool, tools)))
        return self._pages[key][1]

    def _normalize_tool(self, tool: Any) -> dict[str, Any] | None:
        """Return `tool` with a 2020-12 `inputSchema`, or None, with a warning, if it is invalid."""
        if isinstance(tool, dict):
            # `outputSchema` is not used, so an invalid one must not exclude the tool.
            tool = {key: value for key, value in tool.items() if key != "outputSchema"}
            if isinstance(schema := tool.get("inputSchema") or {}, dict):
                tool["inputSchema"] = {"type": "object"} | upgrade_schema(schema)
        if reason := _describe_violation("tools/list", {"tools": [tool]}):
            name = tool.get("name") if isinstance(tool, dict) else tool
            log.warning(
                "Skipping the tool %.80r of the MCP server %r: %s", name, self._server_name, reason
            )
            return None
        return dict(tool)


def _convert_input_requests(result: dict[str, Any]) -> Exception:
    """Return the `InputRequired` for `result`, or an `MCPError` if it needs more than a user."""
    required = types.InputRequiredResult.model_validate(result)
    elicitations = {}
    for key, request in (required.input_requests or {}).items():
        if not isinstance(request, types.ElicitRequest):
            message = f"The server requires {request.method}, which this client does not support."
            return MCPError(types.METHOD_NOT_FOUND, message)
        elicitations[key] = request.params.model_dump(mode="json", by_alias=True, exclude_none=True)
    return InputRequired(elicitations, required.request_state)


def _describe_violation(method: str, result: dict[str, Any]) -> str:
    """Return why the only list item in `result` is invalid for `method`, or "" if it is valid."""
    try:
        validate_server_result(method, _REFERENCE_VERSION, result)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        return f"{'.'.join(map(str, detail['loc'][2:])) or 'its definition'}: {detail['msg']}."
    return ""


def _normalize_call_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return `result` with only valid content blocks, which include its `structuredContent`."""
    content = result.get("content") or []
    blocks = [
        _build_text_block("[An invalid content block is left out.]")
        if _describe_violation("tools/call", {"content": [block]})
        else block
        for block in (content if isinstance(content, list) else [content])
    ]
    structured = result.get("structuredContent")
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if structured is not None and not _is_repeated_in_texts(structured, texts):
        blocks.append(_build_text_block(json_codec.encode_json_text(structured)))
    return {key: result[key] for key in result.keys() - {"structuredContent"}} | {"content": blocks}


def _build_text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _is_repeated_in_texts(structured: Any, texts: list[str]) -> bool:
    """Return whether `texts` already hold all of `structured`, as the specification recommends."""
    values: list[Any] = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except ValueError, RecursionError:
            values.append(text)
    # A list may be split into one text block per item.
    candidates = [*texts, *values, *([texts, values] if texts else [])]
    return structured in values or any(
        structured == {key: candidate} for key in _WRAPPER_KEYS for candidate in candidates
    )
