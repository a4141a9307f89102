"""Stream decoding for Gemini's generateContent API."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from turnkeep._internal import json_codec, secret_registry
from turnkeep.errors import ModelError, ModelErrorKind
from turnkeep.events import Emit, ReasoningDelta, TextDelta, ToolCallDelta, WebSearchStarted
from turnkeep.messages import (
    Media,
    ModelResponse,
    Part,
    Reasoning,
    StopReason,
    Text,
    ToolCall,
    Usage,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.models import error_mapping
from turnkeep.models.settings import ModelSettings
from turnkeep.models.stream_decoder import (
    StreamDecoder,
    create_event_decoders,
    create_incomplete_stream_error,
    get_token_count,
    normalize_argument_text,
    sanitize_server_text,
    serialize_arguments,
)
lazy from turnkeep.models.profiles import parse_model_name
lazy from turnkeep.models.search import parts as search_parts


class _CamelCaseStruct(Struct, gc=False, rename="camel"):
    """The base of the structs below, which mirror the API's camelCase JSON objects."""


class _FunctionCall(_CamelCaseStruct):
    name: str = ""
    args: Any = None
    id: str | None = None
    will_continue: bool | None = None


class _Blob(_CamelCaseStruct):
    mime_type: str = ""
    data: str = ""


class _Part(_CamelCaseStruct):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None
    inline_data: _Blob | None = None
    tool_call: dict[str, Any] | None = None
    tool_response: dict[str, Any] | None = None


class _Content(_CamelCaseStruct):
    parts: list[_Part] | None = None


class _Candidate(_CamelCaseStruct):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: dict[str, Any] | None = None
    url_context_metadata: Any = None
    finish_message: str | None = None
    continuation_token: str | None = None


class _Usage(_CamelCaseStruct):
    prompt_token_count: Any = None
    tool_use_prompt_token_count: Any = None
    cached_content_token_count: Any = None
    candidates_token_count: Any = None
    thoughts_token_count: Any = None


class _PromptFeedback(_CamelCaseStruct):
    block_reason: str | None = None


class _Chunk(_CamelCaseStruct):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _PromptFeedback | None = None
    error: Any = None


_REFUSAL_REASONS = (
    "SAFETY",
    "RECITATION",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "IMAGE_SAFETY",
    "IMAGE_PROHIBITED_CONTENT",
    "IMAGE_RECITATION",
    "LANGUAGE",
    "ESCALATION",
    "MODEL_ARMOR",
)
# These describe the account or the request, so asking the model again cannot help.
_ERROR_KINDS_BY_FINISH_REASON: frozendict[str, ModelErrorKind] = frozendict(
    PUP_LIMITED_DISABLED="auth", MISSING_THOUGHT_SIGNATURE="bad_request"
)
# A response has at most 1,048,576 tokens, and each request yields at least 32,768.
_MAX_CONTINUATIONS = 32
_STOP_REASONS: frozendict[str, StopReason | None] = frozendict(
    {
        "STOP": None,
        "MAX_TOKENS": "length",
        **dict.fromkeys(_REFUSAL_REASONS, "refusal"),
    }
)


class GeminiDecoder(StreamDecoder):
    """Assembles a response from Gemini's chunks.

    The protocol has no terminal event, and a stream can continue after its first finish reason.
    """

    event_decoders = create_event_decoders(_Chunk)

    def __init__(self, settings: ModelSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._parts: list[Part] = []
        self._fragments: list[str] = []  # Only text without a signature may be concatenated.
        self._is_thought = False
        self._call_count = 0
        self._has_partial_call = False
        self._has_searched = False
        self._grounding: dict[str, Any] = {}
        self._usage = _Usage()
        self._finish_reason: str | None = None
        self._finish_message: str | None = None
        self._latest_token: str | None = None
        self._earlier_usages: list[Usage] = []  # One for each request that was continued.

    def handle_event(self, chunk: _Chunk) -> None:
        if chunk.error:
            raise error_mapping.map_stream_error(chunk.error)
        if (usage := chunk.usage_metadata) and usage.prompt_token_count:
            self._usage = usage
        if not chunk.candidates:
            if chunk.prompt_feedback and (reason := chunk.prompt_feedback.block_reason):
                message = secret_registry.redact_registered_secrets(
                    f"Gemini blocked the prompt: {reason:.200}."
                )
                raise ModelError(message, "bad_request")
            return
        candidate = chunk.candidates[0]
        if candidate.index:
            return
        if candidate.continuation_token:
            self._latest_token = candidate.continuation_token
        if candidate.grounding_metadata or candidate.url_context_metadata:
            self._handle_grounding(candidate)
        if candidate.finish_reason:
            self._finish_reason = candidate.finish_reason
            self._finish_message = candidate.finish_message
        if self._finish_reason == "CONTINUATION" and len(self._earlier_usages) < _MAX_CONTINUATIONS:
            self.continuation_token = self._latest_token
        for part in (candidate.content and candidate.content.parts) or ():
            text = part.text
            if text and not (part.thought or part.thought_signature or self._is_thought):
                self.progress_count += 1
                self._fragments.append(text)
                self.emit(TextDelta(text))
            else:
                self._handle_part(part)

    def _handle_grounding(self, candidate: _Candidate) -> None:
        """Merge the grounding metadata of `candidate`, which can arrive in several chunks."""
        metadata = candidate.grounding_metadata or {}
        if candidate.url_context_metadata or any(
            value for key, value in metadata.items() if key != "retrievalMetadata"
        ):
            self._start_search()
        for key, value in metadata.items():
            earlier = self._grounding.get(key)
            self._grounding[key] = (
                earlier + value if type(earlier) is type(value) is list else value
            )

    def _start_search(self) -> None:
        """Emit `WebSearchStarted`, once for each response."""
        if not self._has_searched:
            self._has_searched = True
            self.emit(WebSearchStarted())

    def _finish_search(self, usage: Usage) -> Usage:
        """Add the grounding to the parts, emit each result, and return `usage` with the count."""
        self._parts = search_parts.add_gemini_grounding(self._parts, self._grounding)
        calls = {part.id: part for part in self._parts if type(part) is WebSearchCall}
        for part in self._parts:
            if type(part) is WebSearchResult:
                self.emit(search_parts.build_finished_event(calls.get(part.call_id), part))
        _, version, _ = parse_model_name(self.settings.model) or ("", (), ())
        count = search_parts.count_gemini_searches(
            self._parts, is_billed_per_prompt=() < version < (3,)
        )
        return replace(usage, web_searches=count)

    def _handle_part(self, part: _Part) -> None:
        """Add `part` to the response and emit its delta. `handle_event` inlines plain text."""
        text = part.text
        is_thought = bool(part.thought)
        signature = {"thoughtSignature": part.thought_signature} if part.thought_signature else {}
        self.progress_count += bool(text != "" or signature)
        if call := part.function_call:
            arguments = normalize_argument_text(serialize_arguments(call.args))
            opaque = signature | ({"id": call.id} if call.id else {})
            self._append_part(ToolCall(call.id or "", call.name, arguments, opaque or None))
            self.emit(ToolCallDelta(self._call_count, call.name, arguments, call.id or ""))
            self._call_count += 1
            self._has_partial_call |= bool(call.will_continue)
        elif part.tool_call is not None or part.tool_response is not None:
            self._start_search()
            self._append_part(
                search_parts.build_gemini_part(part.tool_call, part.tool_response, signature)
            )
        elif part.inline_data and not is_thought:
            self._append_part(Media(part.inline_data.mime_type, part.inline_data.data))
        elif text is not None and signature:
            self._append_part(Reasoning(text, signature) if is_thought else Text(text, signature))
        elif text:
            if is_thought != self._is_thought:
                self._flush_text()
            self._is_thought = is_thought
            self._fragments.append(text)
        if text and not call:
            self.emit(ReasoningDelta(text) if is_thought else TextDelta(text))

    def _append_part(self, part: Part) -> None:
        """Append `part` to the response, after any buffered text."""
        self._flush_text()
        self._parts.append(part)

    def _flush_text(self) -> None:
        """Convert the buffered fragments to one `Text` or `Reasoning` part."""
        if text := "".join(self._fragments):
            self._parts.append(Reasoning(text) if self._is_thought else Text(text))
        self._fragments = []

    def start_continuation(self, body: bytes) -> bytes:
        token = json_codec.encode_for_wire(self.continuation_token)
        self._earlier_usages.append(self._build_usage())
        self._usage = _Usage()
        self._finish_reason = self._latest_token = self.continuation_token = None
        return b'{"continuationToken":%b,%b' % (token, body[1:])

    def finish_response(self) -> ModelResponse:
        if not (reason := self._finish_reason):
            raise create_incomplete_stream_error()
        if error_kind := _ERROR_KINDS_BY_FINISH_REASON.get(reason):
            detail = sanitize_server_text(self._finish_message, 2000) or ""
            raise ModelError(f"Gemini stopped with {reason}. {detail}".strip(), error_kind)
        self._flush_text()
        stop_reason = _STOP_REASONS.get(reason, "incomplete")
        if self._has_partial_call:  # Vertex AI can stream arguments in an unsupported format.
            stop_reason = stop_reason or "incomplete"
        usage = sum(self._earlier_usages, self._build_usage())
        if get_token_count(self._usage.tool_use_prompt_token_count):
            self._start_search()  # The model read a hosted tool's output, even if none is cited.
        if self._has_searched:
            usage = self._finish_search(usage)
        return self.build_response(self._parts, stop_reason, usage, reason, self._finish_message)

    def _build_usage(self) -> Usage:
        """Convert the usage data of the current request, with reasoning in the output tokens."""
        usage = self._usage
        reasoning_tokens = get_token_count(usage.thoughts_token_count)
        return Usage(
            get_token_count(usage.prompt_token_count)
            + get_token_count(usage.tool_use_prompt_token_count),
            get_token_count(usage.candidates_token_count) + reasoning_tokens,
            get_token_count(usage.cached_content_token_count),
            reasoning_tokens=reasoning_tokens,
        )
