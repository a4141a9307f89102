"""Request encoding for Gemini's generateContent API."""

from functools import cached_property
from urllib.parse import quote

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
from turnkeep.models.base import ModelRequest
from turnkeep.models.gemini_decoder import GeminiDecoder
from turnkeep.models.profiles import parse_model_name
from turnkeep.models.request_encoder import (
    Content,
    JsonObject,
    WireProtocol,
    encode_arguments_as_object,
)

# Google's placeholder for the signature of a call that Gemini did not generate.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_FUNCTION_CALLING_MODES = frozendict(none="NONE", required="ANY")


class GeminiProtocol(WireProtocol):
    """Gemini's generateContent API."""

    decoder_class = GeminiDecoder
    history_field = "contents"
    requires_user_message_first = True
    search_option_names = frozenset({"live_access"})

    @cached_property
    def _predates_gemini_3(self) -> bool:
        """Whether the model lacks call signatures, media in results, and schemas with tools."""
        parsed_name = parse_model_name(self.settings.base_model or self.settings.model)
        return bool(parsed_name and parsed_name[0] == "gemini" and () < parsed_name[1] < (3,))

    def can_search_web(self, search: ToolDefinition, *, has_other_tools: bool) -> bool:
        # Without `toolCall` parts, a search that precedes a function call may go unreported.
        reports_calls = not (self._predates_gemini_3 or self.settings.preset.cloud == "vertex")
        return (reports_calls or not has_other_tools) and super().can_search_web(
            search, has_other_tools=has_other_tools
        )

    def get_path(self) -> str:
        model = self.settings.model
        resource = model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"
        return f"/{quote(resource)}:streamGenerateContent?alt=sse"

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        settings = self.settings
        choice = request.choice
        config: JsonObject = {
            "maxOutputTokens": settings.max_tokens,
            "temperature": settings.temperature,
            "thinkingConfig": self._encode_thinking(),
        }
        if request.output_schema and not (request.tools and self._predates_gemini_3):
            config["responseMimeType"] = "application/json"
            schema = request.output_schema
            config["responseJsonSchema"] = schemas.convert_to_strict_schema(
                schema, allow_optional=True
            )
        config = {key: value for key, value in config.items() if value is not None}
        fields: JsonObject = {"generationConfig": config or None}
        if request.instructions:
            fields["systemInstruction"] = {"parts": [{"text": request.instructions}]}
        if functions := [tool for tool in request.tools if tool.hosted_options is None]:
            fields["tools"] = [{"functionDeclarations": [_encode_tool(tool) for tool in functions]}]
            if choice != "auto":
                allowed_names = (
                    {} if choice in _FUNCTION_CALLING_MODES else {"allowedFunctionNames": [choice]}
                )
                calling_config = {
                    "mode": _FUNCTION_CALLING_MODES.get(choice, "ANY"),
                    **allowed_names,
                }
                fields["toolConfig"] = {"functionCallingConfig": calling_config}
        # The calling mode does not apply to search, so the tool is left out.
        if len(functions) < len(request.tools) and choice != "none":
            fields.setdefault("tools", []).append({"googleSearch": {}})
            if functions:
                fields.setdefault("toolConfig", {})["includeServerSideToolInvocations"] = True
        return fields

    def _encode_thinking(self) -> JsonObject | None:
        """Return the `thinkingConfig` field, or None if `reasoning` is not set."""
        reasoning = self.settings.reasoning
        if reasoning is None:
            return None
        if reasoning == "none":
            return {"thinkingBudget": 0, "includeThoughts": False}
        if isinstance(reasoning, int):
            return {"thinkingBudget": reasoning, "includeThoughts": True}
        return {"thinkingLevel": reasoning.upper(), "includeThoughts": True}

    def encode_user_message(self, content: Content, after_results: bool) -> list[JsonObject]:
        return [{"role": "user", "parts": [_encode_content_part(part) for part in content]}]

    def encode_assistant_message(self, parts: list[Part]) -> list[JsonObject]:
        encoded: list[JsonObject] = []
        is_first_call = True
        for part in parts:
            if type(part) is ToolCall:
                call = {
                    "name": part.name,
                    "args": encode_arguments_as_object(part),
                    **_encode_call_id(part),
                }
                encoded.append({"functionCall": call})
                signature = (part.opaque or {}).get("thoughtSignature")
                if signature or (is_first_call and not self._predates_gemini_3):
                    encoded[-1]["thoughtSignature"] = signature or _PLACEHOLDER_SIGNATURE
                is_first_call = False
            elif type(part) is Text and (part.text or part.opaque):
                encoded.append({"text": part.text, **(part.opaque or {})})
            elif type(part) is Reasoning and part.opaque:
                encoded.append({"text": part.text, "thought": True, **part.opaque})
            elif isinstance(part, WebSearchCall | WebSearchResult) and part.opaque:
                encoded.append(part.opaque)
        return [{"role": "model", "parts": encoded}]

    def encode_tool_results(
        self, results: list[ToolResult], calls: list[ToolCall], reminder: str
    ) -> list[JsonObject]:
        responses: list[JsonObject] = []
        trailing_content: Content = []
        for result, call in zip(results, calls, strict=False):
            content = self.adapt_content(result.media) if result.media else []
            text = "\n\n".join(
                [result.content, *[part.text for part in content if type(part) is Text]]
            )
            outcome = {"output" if result.outcome == "ran" else "error": text}
            response = {"name": call.name, "response": outcome, **_encode_call_id(call)}
            for media in (part for part in content if type(part) is Media):
                if self._predates_gemini_3 or media.media_type.startswith(("audio/", "video/")):
                    trailing_content += (
                        Text(f"Part of the result of the tool {call.name}:"),
                        media,
                    )
                else:
                    response.setdefault("parts", []).append(_encode_content_part(media))
            responses.append({"functionResponse": response})
        if reminder:
            trailing_content.append(Text(reminder))
        # The message with the results must have exactly one part for each call.
        items = [{"role": "user", "parts": responses}]
        return (
            items + self.encode_user_message(trailing_content, after_results=True)
            if trailing_content
            else items
        )


def _encode_call_id(call: ToolCall) -> JsonObject:
    """Return the `id` field for `call` if Gemini assigned the id, otherwise `{}`."""
    return {"id": call.opaque["id"]} if call.opaque and "id" in call.opaque else {}


def _encode_tool(tool: ToolDefinition) -> JsonObject:
    """Return `tool` as a function declaration."""
    return {
        "name": tool.name,
        "description": tool.description,
        "parametersJsonSchema": tool.parameters,
    }


def _encode_content_part(part: Text | Media) -> JsonObject:
    """Return `part` as a text or inline data part."""
    if isinstance(part, Text):
        return {"text": part.text}
    return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
