"""Request encoding for OpenAI's Responses API."""

from turnkeep.messages import (
    Media,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    WebSearchCall,
)
from turnkeep.models import schemas
from turnkeep.models.base import ModelRequest
from turnkeep.models.request_encoder import (
    Content,
    JsonObject,
    WireProtocol,
    build_data_url,
    encode_arguments_as_text,
)
from turnkeep.models.responses_decoder import ResponsesDecoder


class ResponsesProtocol(WireProtocol):
    """OpenAI's Responses API, used without server-side state (`store: false`)."""

    decoder_class = ResponsesDecoder
    history_field = "input"
    third_parties_emit_think_tags = True
    search_option_names = frozenset({"allowed_domains", "max_uses", "live_access"})

    def get_path(self) -> str:
        return "/responses"

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        settings = self.settings
        choice = request.choice
        fields: JsonObject = {
            "model": settings.model,
            "stream": True,
            "store": False,
            "instructions": request.instructions or None
            if settings.profile.caches_instructions
            else None,
            "prompt_cache_key": self.compute_cache_key(request),
            "max_output_tokens": settings.max_tokens,
            "temperature": settings.temperature,
        }
        profile = settings.profile
        if profile.supports_encrypted_reasoning and profile.reasoning_efforts != ():
            fields["include"] = ["reasoning.encrypted_content"]
        if settings.reasoning:
            has_summary = settings.reasoning != "none" and profile.supports_reasoning_summary
            summary = {"summary": "auto"} if has_summary else {}
            fields["reasoning"] = {"effort": settings.reasoning, **summary}
        if request.output_schema:
            schema = schemas.build_openai_schema_format(request.output_schema)
            fields["text"] = {"format": {"type": "json_schema", **schema}}
        if request.tools:
            fields["tools"] = [_encode_tool(tool) for tool in request.tools]
            for options in (tool.hosted_options for tool in request.tools):
                if options is not None:
                    fields.setdefault("include", []).append("web_search_call.action.sources")
                    fields["max_tool_calls"] = options.get("max_uses")  # It limits hosted tools.
            if choice != "auto":
                named_choice = {"type": "function", "name": choice}
                fields["tool_choice"] = choice if choice in ("none", "required") else named_choice
            if not settings.parallel_tool_calls:
                fields["parallel_tool_calls"] = False
        return fields

    def encode_leading_items(self, request: ModelRequest) -> list[JsonObject]:
        if self.settings.profile.caches_instructions or not request.instructions:
            return []
        return [{"role": "developer", "content": request.instructions}]

    def encode_user_message(self, content: Content, after_results: bool) -> list[JsonObject]:
        return [{"role": "user", "content": _encode_content(content)}]

    def encode_assistant_message(self, parts: list[Part]) -> list[JsonObject]:
        items: list[JsonObject] = []
        for part in parts:
            # Reasoning without a type is from Chat Completions, which `azure` used to select.
            if (
                isinstance(part, Reasoning | WebSearchCall)
                and part.opaque
                and "type" in part.opaque
            ):
                items.append(part.opaque)
            elif type(part) is ToolCall:
                call = {
                    "call_id": part.id,
                    "name": part.name,
                    "arguments": encode_arguments_as_text(part),
                }
                items.append({"type": "function_call", **call, **(part.opaque or {})})
            elif type(part) is Text and part.opaque and "id" in part.opaque:
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                message = {"type": "message", "role": "assistant", "status": "completed"}
                items.append({**message, "content": content, **part.opaque})
            elif type(part) is Text and part.text:
                items.append({"role": "assistant", "content": part.text, **(part.opaque or {})})
        # The API rejects a reasoning item without the item that followed it.
        while items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def encode_tool_results(
        self, results: list[ToolResult], calls: list[ToolCall], reminder: str
    ) -> list[JsonObject]:
        items: list[JsonObject] = [
            {
                "type": "function_call_output",
                "call_id": result.call_id,
                "output": _encode_content([Text(result.content), *self.adapt_content(result.media)])
                if result.media
                else result.content,
            }
            for result in results
        ]
        return (
            items + self.encode_user_message([Text(reminder)], after_results=True)
            if reminder
            else items
        )


def _encode_tool(tool: ToolDefinition) -> JsonObject:
    """Return `tool` as an item of the `tools` field."""
    if (options := tool.hosted_options) is not None:
        search = {"type": "web_search", "external_web_access": options.get("live_access", False)}
        domains = options.get("allowed_domains")
        return search | {"filters": {"allowed_domains": domains}} if domains else search
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        # The default, strict mode, makes the model fill in every optional parameter.
        "strict": False,
    }


def _encode_content(content: Content) -> str | list[JsonObject]:
    """Return `content` as a string if it is a single `Text`, otherwise as a list of parts."""
    if len(content) == 1 and isinstance(content[0], Text):
        return content[0].text
    return [_encode_content_part(part) for part in content]


def _encode_content_part(part: Text | Media) -> JsonObject:
    """Return `part` as a text, image or file input part."""
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": build_data_url(part), "detail": "auto"}
    name = part.name or "document.pdf"
    return {"type": "input_file", "filename": name, "file_data": build_data_url(part)}
