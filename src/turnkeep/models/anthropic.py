"""Request encoding for Anthropic's Messages API."""

from functools import cached_property

from turnkeep._internal import json_codec
from turnkeep.messages import (
    Media,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.models import schemas
from turnkeep.models.anthropic_decoder import AnthropicDecoder
from turnkeep.models.base import ModelRequest
from turnkeep.models.request_encoder import (
    EMPTY_PLACEHOLDER,
    Content,
    JsonObject,
    RequestEncoder,
    WireProtocol,
    encode_arguments_as_object,
)

_DEFAULT_MAX_TOKENS = 32_000  # For a model whose output limit is unknown.
_MIN_ANSWER_TOKENS = 4096


class AnthropicProtocol(WireProtocol):
    """Anthropic's Messages API."""

    decoder_class = AnthropicDecoder
    requires_user_message_first = True
    third_parties_emit_think_tags = True
    search_option_names = frozenset(
        {"allowed_domains", "blocked_domains", "max_uses", "live_access"}
    )

    def get_path(self) -> str:
        return "/messages"

    def get_headers(self) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"}

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        settings = self.settings
        profile = settings.profile
        default_max_tokens = (
            profile.default_max_tokens or profile.max_output_tokens or _DEFAULT_MAX_TOKENS
        )
        thinking, output_config = self._encode_thinking()
        if request.output_schema and profile.supports_output_schema:
            if schema := schemas.convert_to_strict_schema(
                request.output_schema, allow_optional=True
            ):
                output_config["format"] = {"type": "json_schema", "schema": schema}
        tools = [_encode_tool(tool) for tool in request.tools]
        system = [
            _encode_content_block(part) for part in self.adapt_content([Text(request.instructions)])
        ]
        if settings.cache_control and (prefix := system or tools):
            prefix[-1]["cache_control"] = settings.cache_control  # Conversations share this prefix.
        budget = thinking.get("budget_tokens", 0)
        return {
            "model": settings.model,
            "stream": True,
            "max_tokens": settings.max_tokens
            or max(default_max_tokens, budget + _MIN_ANSWER_TOKENS if budget else 0),
            "temperature": settings.temperature,
            "thinking": thinking or None,
            "output_config": output_config or None,
            "tool_choice": self._encode_tool_choice(request.choice) if tools else None,
            "tools": tools or None,
            "system": system or None,
        }

    def _encode_thinking(self) -> tuple[JsonObject, JsonObject]:
        """Return the `thinking` field, and the fields that reasoning adds to `output_config`."""
        reasoning = self.settings.reasoning
        if reasoning is None:
            return {}, {}
        if reasoning == "none":
            return {"type": self.settings.profile.disabled_thinking_type}, {}
        if isinstance(reasoning, int):
            return {"type": "enabled", "budget_tokens": reasoning}, {}
        effort = "low" if reasoning == "minimal" else reasoning
        return {"type": "adaptive", "display": "summarized"}, {"effort": effort}

    def _encode_tool_choice(self, choice: str) -> JsonObject | None:
        """Return the `tool_choice` field for `choice`, or None if the API's default applies."""
        if choice == "none":
            return {"type": "none"}
        choice_type = {"auto": "auto", "required": "any"}.get(choice)
        tool_choice: JsonObject = (
            {"type": choice_type} if choice_type else {"type": "tool", "name": choice}
        )
        if not self.settings.parallel_tool_calls:
            return tool_choice | {"disable_parallel_tool_use": True}
        return None if choice == "auto" else tool_choice

    def encode_user_message(self, content: Content, after_results: bool) -> list[JsonObject]:
        return [{"role": "user", "content": [_encode_content_block(part) for part in content]}]

    def encode_assistant_message(self, parts: list[Part]) -> list[JsonObject]:
        blocks: list[JsonObject] = []
        for part in parts:
            if type(part) is ToolCall:
                call = {"id": part.id, "name": part.name, "input": encode_arguments_as_object(part)}
                blocks.append({"type": "tool_use", **call})
            elif type(part) is Text and part.text.strip():
                blocks.append(_encode_content_block(part) | (part.opaque or {}))
            elif isinstance(part, WebSearchCall | WebSearchResult) and part.opaque:
                blocks.append(part.opaque)
            elif type(part) is Reasoning and part.opaque:
                if "data" in part.opaque:
                    blocks.append({"type": "redacted_thinking", **part.opaque})
                else:
                    blocks.append({"type": "thinking", "thinking": part.text, **part.opaque})
        while blocks[-1]["type"].endswith("thinking"):  # The API rejects a trailing thinking block.
            blocks.pop()
        return [{"role": "assistant", "content": blocks}]

    def encode_tool_results(
        self, results: list[ToolResult], calls: list[ToolCall], reminder: str
    ) -> list[JsonObject]:
        blocks: list[JsonObject] = []
        for result in results:
            content = self.adapt_content([Text(result.content), *result.media])
            content = content or [Text(EMPTY_PLACEHOLDER)]
            block: JsonObject = {"type": "tool_result", "tool_use_id": result.call_id}
            # Third-party servers support a string more reliably than a list of blocks.
            if len(content) == 1 and isinstance(content[0], Text):
                block["content"] = content[0].text
            else:
                block["content"] = [_encode_content_block(part) for part in content]
            blocks.append(block if result.outcome == "ran" else block | {"is_error": True})
        if reminder:
            blocks.append(_encode_content_block(Text(reminder)))
        return [{"role": "user", "content": blocks}]

    def is_bound_to_prefix(self, reasoning: Reasoning) -> bool:
        return True

    @cached_property
    def _cache_marker_suffix(self) -> bytes:
        """The end of a message whose last block has a cache marker, or `b""` if none is sent."""
        marker = self.settings.cache_control
        return b',"cache_control":%b}]}' % json_codec.encode_for_wire(marker) if marker else b""

    def add_cache_markers(self, segments: list[bytes], encoder: RequestEncoder) -> list[bytes]:
        """Mark the end of this request and the end of the previous one.

        The server searches only 20 blocks back from a marker for a cached prefix.
        """
        if not (suffix := self._cache_marker_suffix):
            return segments
        marked = segments[:]
        for index in (encoder.last_assistant_index - 1, len(segments) - 1):
            if index >= 0:
                marked[index] = b"".join((memoryview(segments[index])[: -len(b"}]}")], suffix))
        return marked


def _encode_tool(tool: ToolDefinition) -> JsonObject:
    """Return `tool` as an item of the `tools` field."""
    if tool.hosted_options is not None:
        # Later versions of the tool run the model's code in a container.
        options = {key: value for key, value in tool.hosted_options.items() if key != "live_access"}
        return {"type": "web_search_20250305", "name": tool.name, **options}
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _encode_content_block(part: Text | Media) -> JsonObject:
    """Return `part` as a text, image or document block."""
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    return {"type": "document" if "pdf" in source["media_type"] else "image", "source": source}
