"""Request encoding for OpenAI's Chat Completions API, which many other servers implement."""

import re
from hashlib import sha256

from turnkeep.errors import UsageError
from turnkeep.messages import Media, Part, Reasoning, Text, ToolCall, ToolDefinition, ToolResult
from turnkeep.models import schemas
from turnkeep.models.base import ModelRequest
from turnkeep.models.chat_decoder import ChatDecoder
from turnkeep.models.profiles import EFFORTS
from turnkeep.models.request_encoder import (
    EMPTY_PLACEHOLDER,
    Content,
    JsonObject,
    WireProtocol,
    build_data_url,
    encode_arguments_as_text,
)


class ChatProtocol(WireProtocol):
    """OpenAI's Chat Completions API, with the deviations that the preset declares."""

    decoder_class = ChatDecoder

    def get_path(self) -> str:
        return "/chat/completions"

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        settings = self.settings
        preset = self.settings.preset
        fields: JsonObject = {
            "model": settings.model,
            "stream": True,
            "stream_options": {"include_usage": True} if preset.supports_stream_options else None,
            preset.max_tokens_field: settings.max_tokens,
            "temperature": settings.temperature,
            "prompt_cache_key": self.compute_cache_key(request),
            **self._encode_reasoning(request),
            **self._encode_tool_fields(request),
        }
        if preset.forwards_cache_control:
            fields["cache_control"] = settings.cache_control
        if request.output_schema and (preset.supports_schema_with_tools or "tools" not in fields):
            if preset.output_format == "json_schema":
                schema = schemas.build_openai_schema_format(request.output_schema)
                fields["response_format"] = {"type": "json_schema", "json_schema": schema}
            elif preset.output_format:
                fields["response_format"] = {"type": preset.output_format}
        return fields

    def _encode_reasoning(self, request: ModelRequest) -> JsonObject:
        """Return the body fields for the `reasoning` setting, in the preset's `reasoning_style`."""
        reasoning = "none" if self._must_disable_reasoning(request) else self.settings.reasoning
        style = self.settings.preset.reasoning_style
        if reasoning is None or style == "effort":
            return {"reasoning_effort": reasoning}
        if style == "object":
            return {
                "reasoning": {"max_tokens" if isinstance(reasoning, int) else "effort": reasoning}
            }
        if reasoning == "none":
            return {"thinking": {"type": "disabled"}}
        return {"thinking": {"type": "enabled"}, "reasoning_effort": reasoning}

    def _must_disable_reasoning(self, request: ModelRequest) -> bool:
        """Return whether the model accepts the tools in `request` only with reasoning off."""
        settings = self.settings
        support = settings.profile.tools_on_chat
        if not request.tools or support == "always" or not settings.is_reasoning_enabled:
            return False
        return support == "without_reasoning" or settings.reasoning is not None

    def check_tools(self) -> None:
        profile = self.settings.profile
        if profile.tools_on_chat != "always" and "none" not in (
            profile.reasoning_efforts or EFFORTS
        ):
            raise UsageError(
                f"{self.settings.name} cannot call tools through Chat Completions. Use the "
                "Responses API, with the prefix 'openai' or 'azure'. If a gateway converts the "
                "request, pass profile={'tools_on_chat': 'always'}."
            )

    def list_notices(self, request: ModelRequest) -> list[str]:
        notices = super().list_notices(request)
        if self._must_disable_reasoning(request):
            notices.append(
                f"{self.settings.name} accepts tools through Chat Completions only without "
                "reasoning, so reasoning='none' is sent. To keep reasoning, use the Responses API, "
                "with the prefix 'openai' or 'azure'."
            )
        return notices

    def _encode_tool_fields(self, request: ModelRequest) -> JsonObject:
        """Return `tools` and its related body fields, or `{}` if no tool is offered."""
        tools = request.tools
        choice = request.choice
        fields: JsonObject = {}
        # Without `tool_choice`, the only option is to omit the tools that must not be called.
        if not self.settings.preset.supports_tool_choice:
            tools = [tool for tool in tools if choice in ("auto", "required", tool.name)]
        elif choice in ("none", "required"):
            fields["tool_choice"] = choice
        elif choice != "auto":
            fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
        if not self.settings.parallel_tool_calls:
            fields["parallel_tool_calls"] = False
        return fields | {"tools": [_encode_tool(tool) for tool in tools]} if tools else {}

    def encode_leading_items(self, request: ModelRequest) -> list[JsonObject]:
        return [{"role": "system", "content": request.instructions}] if request.instructions else []

    def encode_user_message(self, content: Content, after_results: bool) -> list[JsonObject]:
        message = {"role": "user", "content": encode_content(content)}
        if after_results and not self.settings.preset.allows_user_after_results:
            return [{"role": "assistant", "content": EMPTY_PLACEHOLDER}, message]
        return [message]

    def encode_assistant_message(self, parts: list[Part]) -> list[JsonObject]:
        replay = self.settings.preset.reasoning_replay
        message: JsonObject = {"role": "assistant", "content": ""}
        if replay == "always":
            message["reasoning_content"] = ""
        for part in parts:
            if type(part) is Text:
                message["content"] += part.text
            elif type(part) is ToolCall:
                call = encode_function_call(
                    self._encode_call_id(part.id), part.name, encode_arguments_as_text(part)
                )
                message.setdefault("tool_calls", []).append(call | (part.opaque or {}))
            elif type(part) is Reasoning and part.opaque and replay != "never":
                message |= part.opaque.get("echo", {})
                if field := part.opaque.get("field"):
                    message[field] = part.text
        return [message]

    def encode_tool_results(
        self, results: list[ToolResult], calls: list[ToolCall], reminder: str
    ) -> list[JsonObject]:
        items: list[JsonObject] = []
        trailing_content: Content = []
        for result in results:
            call_id = self._encode_call_id(result.call_id)
            content = self.adapt_content(result.media) if result.media else []
            texts = [result.content, *[part.text for part in content if type(part) is Text]]
            if reminder and result is results[-1]:
                texts.append(reminder)
            media = [part for part in content if type(part) is Media]
            if media and self.settings.preset.allows_user_after_results:
                # Most servers accept only text in a tool message, so media follows the batch.
                trailing_content += (Text(f"Part of the result of tool call {call_id}:"), *media)
                media = []
            encoded_content = encode_content([Text("\n\n".join(texts)), *media])
            items.append({"role": "tool", "tool_call_id": call_id, "content": encoded_content})
        return (
            items + self.encode_user_message(trailing_content, after_results=True)
            if trailing_content
            else items
        )

    def is_bound_to_prefix(self, reasoning: Reasoning) -> bool:
        details = (reasoning.opaque or {}).get("echo", {}).get("reasoning_details", ())
        return any(str(detail.get("format")).startswith("anthropic") for detail in details)

    def _encode_call_id(self, call_id: str) -> str:
        """Return `call_id`, hashed to nine characters if the preset requires short ids."""
        preset = self.settings.preset
        if not preset.requires_short_call_ids or re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
            return call_id
        return sha256(call_id.encode()).hexdigest()[:9]


def _encode_tool(tool: ToolDefinition) -> JsonObject:
    """Return `tool` as an item of the `tools` field."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def encode_function_call(call_id: str, name: str, arguments: str) -> JsonObject:
    """Return an item of an assistant message's `tool_calls` field."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def encode_content(content: Content) -> str | list[JsonObject]:
    """Return `content` as a string if it is a single `Text`, otherwise as a list of parts."""
    if len(content) == 1 and isinstance(content[0], Text):
        return content[0].text
    return [_encode_content_part(part) for part in content]


def _encode_content_part(part: Text | Media) -> JsonObject:
    """Return `part` as a text, image or file part."""
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": build_data_url(part)}}
    file = {"filename": part.name or "document.pdf", "file_data": build_data_url(part)}
    return {"type": "file", "file": file}
