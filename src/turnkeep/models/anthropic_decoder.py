"""Stream decoding for Anthropic's Messages API."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from turnkeep.errors import ModelError
from turnkeep.events import Emit, ReasoningDelta, TextDelta, ToolCallDelta, WebSearchStarted
from turnkeep.messages import (
    ModelResponse,
    Part,
    Reasoning,
    StopReason,
    Text,
    ToolCall,
    Usage,
    WebSearchCall,
)
from turnkeep.models import error_mapping
from turnkeep.models.settings import ModelSettings
from turnkeep.models.stream_decoder import (
    StreamDecoder,
    create_event_decoders,
    create_incomplete_stream_error,
    get_reported_cost,
    get_token_count,
    normalize_argument_text,
    serialize_arguments,
)
lazy from turnkeep.models.search import parts as search_parts
lazy from turnkeep.tools.arguments import parse_arguments


class _BlockStart(Struct, gc=False):
    """A content block, as it appears in `content_block_start` or `message_start`."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    citations: Any = None
    tool_use_id: str | None = None
    content: Any = None


class _Delta(Struct, gc=False):
    """The `delta` of a `content_block_delta` or `message_delta` event."""

    text: str | None = None
    partial_json: str | None = None
    citation: Any = None
    thinking: str | None = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class _MessageStart(Struct, gc=False):
    """The `message` of a `message_start` event."""

    content: list[_BlockStart] | None = None
    stop_reason: str | None = None
    stop_details: Any = None
    usage: dict[str, Any] | None = None


class _Event(Struct, gc=False):
    """A stream event, with the fields of all handled event types."""

    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: _BlockStart | None = None
    message: _MessageStart | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _BlockBuffer(Struct):
    """A content block and its deltas so far. `call_index` counts the tool calls before it."""

    start: _BlockStart
    call_index: int
    fragments: list[str] = []
    signature: list[str] = []
    citations: list[Any] = []


_STOP_REASONS: frozendict[str, StopReason] = frozendict(
    max_tokens="length",
    model_context_window_exceeded="length",
    refusal="refusal",
    pause_turn="incomplete",
    schema_enforcement_failed="incomplete",
)


class AnthropicDecoder(StreamDecoder):
    """Assembles a response from content blocks, each of which has a start event and deltas."""

    event_decoders = create_event_decoders(_Event)
    event_types = frozenset(
        {"message_start", "content_block_start", "content_block_delta", "message_delta", "error"}
    )

    def __init__(self, settings: ModelSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._blocks: list[_BlockBuffer] = []
        self._blocks_by_index: dict[int | None, _BlockBuffer] = {}
        self._call_count = 0
        self._usage: dict[str, Any] = {}
        self._stop_reason = ""
        self._stop_details: Any = None

    def handle_event(self, event: _Event) -> None:
        event_type = event.type
        delta = event.delta
        if event_type == "content_block_delta" and delta:
            block = self._blocks_by_index.get(event.index)
            if block is None:
                raise ModelError(
                    f"The stream has a delta for content block {event.index}, which never started.",
                    "protocol",
                    retryable=True,
                )
            if text := delta.text:
                self.progress_count += 1
                block.fragments.append(text)
                self.emit(TextDelta(text))
            else:
                self._extend_block(block, delta)
        elif event_type == "content_block_start" and event.content_block:
            self._start_block(event.index, event.content_block)
        elif event_type == "message_start" and event.message:
            self._usage = event.message.usage or {}
            self._stop_reason = event.message.stop_reason or ""
            self._stop_details = event.message.stop_details
            for index, complete_block in enumerate(event.message.content or ()):
                self._start_block(index, complete_block)
        elif event_type == "message_delta":
            self._usage |= {
                key: value for key, value in (event.usage or {}).items() if value is not None
            }
            self._stop_reason = (delta and delta.stop_reason) or self._stop_reason
            self._stop_details = (delta and delta.stop_details) or self._stop_details
        elif event_type == "message_stop":
            self.has_ended = True
        elif event_type == "error" or event.error:
            raise error_mapping.map_stream_error(event.error or "The stream ended with an error.")

    def _start_block(self, index: int | None, start: _BlockStart) -> None:
        """Create the buffer for the block at `index`, and emit any content that `start` has."""
        # Hidden thinking sends nothing for a long time, so `first_token_timeout` stays in effect.
        self.progress_count += start.type != "thinking"
        block = self._blocks_by_index[index] = _BlockBuffer(start, self._call_count)
        self._blocks.append(block)
        if start.type == "tool_use":
            self._call_count += 1
            self.emit(ToolCallDelta(block.call_index, start.name or "", "", start.id or ""))
        elif start.type == "text" and start.text:
            block.fragments.append(start.text)
            self.emit(TextDelta(start.text))
        elif start.type == "thinking":
            self._extend_block(block, _Delta(thinking=start.thinking, signature=start.signature))
        elif start.type == "web_search_tool_result":
            self._emit_search_result(start)
        elif start.type.endswith(("_tool_use", "_tool_result")):
            self.emit(WebSearchStarted())

    def _emit_search_result(self, start: _BlockStart) -> None:
        """Emit the search result in `start`, with the queries of its call."""
        result = search_parts.build_anthropic_result(start.tool_use_id or "", start.content)
        calls = (_build_part(block) for block in self._blocks if block.start.id == result.call_id)
        call = next((call for call in calls if type(call) is WebSearchCall), None)
        self.emit(search_parts.build_finished_event(call, result))

    def _extend_block(self, block: _BlockBuffer, delta: _Delta) -> None:
        """Add the arguments, thinking or signature in `delta` to `block`."""
        self.progress_count += bool(delta.partial_json or delta.thinking or delta.signature)
        if delta.partial_json and block.start.type == "tool_use":
            block.fragments.append(delta.partial_json)
            name, call_id = block.start.name or "", block.start.id or ""
            self.emit(ToolCallDelta(block.call_index, name, delta.partial_json, call_id))
        elif delta.partial_json:
            block.fragments.append(delta.partial_json)
        if delta.citation:
            block.citations.append(delta.citation)
        if delta.thinking:
            block.fragments.append(delta.thinking)
            self.emit(ReasoningDelta(delta.thinking))
        if delta.signature:
            block.signature.append(delta.signature)

    def finish_response(self) -> ModelResponse:
        if not self.has_ended:
            raise create_incomplete_stream_error()
        parts = [part for block in self._blocks if (part := _build_part(block))]
        usage = self._usage
        cached_tokens = get_token_count(usage, "cache_read_input_tokens")
        write_tokens = get_token_count(usage, "cache_creation_input_tokens")
        total_usage = Usage(
            input_tokens=get_token_count(usage, "input_tokens") + cached_tokens + write_tokens,
            output_tokens=get_token_count(usage, "output_tokens"),
            cached_tokens=cached_tokens,
            cache_write_tokens=write_tokens,
            reasoning_tokens=get_token_count(usage, "output_tokens_details", "thinking_tokens"),
            cost=get_reported_cost(usage),
            web_searches=get_token_count(usage, "server_tool_use", "web_search_requests"),
        )
        details = self._stop_details if type(self._stop_details) is dict else {}
        return self.build_response(
            parts,
            _STOP_REASONS.get(self._stop_reason),
            total_usage,
            details.get("category") or self._stop_reason,
            details.get("explanation"),
        )


def _build_part(block: _BlockBuffer) -> Part | None:
    """Convert a finished `block` to a message part. Return None for empty text or another type."""
    start = block.start
    text = "".join(block.fragments)
    if start.type == "tool_use":
        arguments = normalize_argument_text(text or serialize_arguments(start.input))
        return ToolCall(start.id or "", start.name or "", arguments)
    if start.type == "thinking":
        signature = "".join(block.signature)
        return Reasoning(text, {"signature": signature} if signature else None)
    if start.type == "redacted_thinking":
        return Reasoning("", {"data": start.data})
    if start.type == "server_tool_use" and start.name == "web_search":
        search_input = {}
        with suppress(ValueError):  # `max_tokens` can truncate it.
            search_input = parse_arguments(text or serialize_arguments(start.input))
        return search_parts.build_anthropic_call(start.id or "", search_input)
    if start.type == "web_search_tool_result":
        return search_parts.build_anthropic_result(start.tool_use_id or "", start.content)
    if start.type != "text" or not text:
        return None
    citations = [*(start.citations if type(start.citations) is list else ()), *block.citations]
    return search_parts.build_anthropic_text(text, citations) if citations else Text(text)
