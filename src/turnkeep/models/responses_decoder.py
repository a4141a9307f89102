"""Stream decoding for OpenAI's Responses API."""

from typing import Any

from msgspec import Struct

from turnkeep.events import Emit, ReasoningDelta, TextDelta, ToolCallDelta, WebSearchStarted
from turnkeep.messages import (
    Citation,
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
    get_reported_cost,
    get_token_count,
    normalize_argument_text,
    serialize_arguments,
)
lazy from turnkeep.models.search import parts as search_parts


class _Content(Struct, gc=False, omit_defaults=True):
    """A part of an item's `content` or `summary`."""

    type: str = ""
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(Struct, gc=False):
    """An output item: a message, a function call or reasoning."""

    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_Content] | str | None = None
    summary: list[_Content] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    action: Any = None


class _Response(Struct, gc=False):
    """The `response` of a terminal event."""

    status: str | None = None
    output: list[_Item] | None = None
    usage: dict[str, Any] | None = None
    incomplete_details: dict[str, Any] | None = None
    error: Any = None


class _Event(Struct, gc=False):
    """A stream event, with the fields of all handled event types."""

    type: str = ""
    delta: str | None = None
    output_index: int | None = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class _ItemBuffer(Struct):
    """The latest version of an output item, and the deltas received for it."""

    item: _Item
    call_index: int = 0
    fragments: list[str] = []
    is_done: bool = False


_TEXT_DELTA = "response.output_text.delta"
_ARGUMENTS_DELTA = "response.function_call_arguments.delta"
_REFUSAL_DELTA = "response.refusal.delta"
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ITEM_EVENTS = ("response.output_item.added", "response.output_item.done")
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_SEARCH_ITEM_TYPE = "web_search_call"
# The type of a hosted tool's item ends like one of these.
_HOSTED_ITEM_SUFFIXES = ("_search_call", "mcp_call", "code_interpreter_call")
_STOP_REASONS: frozendict[str, StopReason] = frozendict(
    max_output_tokens="length", content_filter="refusal"
)


class ResponsesDecoder(StreamDecoder):
    """Assembles a response from output items, each with `added`, delta and `done` events."""

    event_decoders = create_event_decoders(_Event)
    event_types = frozenset(
        {
            _TEXT_DELTA,
            _ARGUMENTS_DELTA,
            _REFUSAL_DELTA,
            *_REASONING_DELTAS,
            *_ITEM_EVENTS,
            *_TERMINAL_EVENTS,
            "error",
        }
    )

    def __init__(self, settings: ModelSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._buffers: list[_ItemBuffer] = []
        # Keyed by item type and index: some servers omit the index, or reuse it across types.
        self._buffers_by_key: dict[tuple[str, int | None], _ItemBuffer] = {}
        self._call_count = 0
        self._final_response = _Response()
        self._stop_reason: StopReason | None = None

    def handle_event(self, event: _Event) -> None:
        event_type = event.type
        if delta := event.delta:
            self.progress_count += 1
            if event_type == _TEXT_DELTA or event_type == _REFUSAL_DELTA:  # noqa: SIM109
                buffer = self._buffers_by_key.get(("message", event.output_index))
                (buffer or self._get_or_create_buffer("message", event)).fragments.append(delta)
                self.emit(TextDelta(delta))
                if event_type == _REFUSAL_DELTA:
                    self._stop_reason = "refusal"
            elif event_type == _ARGUMENTS_DELTA:
                buffer = self._get_or_create_buffer("function_call", event)
                buffer.fragments.append(delta)
                name, call_id = buffer.item.name or "", buffer.item.call_id or ""
                self.emit(ToolCallDelta(buffer.call_index, name, delta, call_id))
            elif event_type in _REASONING_DELTAS:
                self._get_or_create_buffer("reasoning", event).fragments.append(delta)
                self.emit(ReasoningDelta(delta))
        elif event_type in _ITEM_EVENTS and event.item:
            self._handle_item_event(event, event.item)
        elif event_type == "error" or event.error:
            raise error_mapping.map_stream_error(
                event.error or {"code": event.code, "message": event.message}
            )
        elif event_type in _TERMINAL_EVENTS:
            self._handle_terminal_event(event_type, event.response or _Response())

    def _get_or_create_buffer(self, item_type: str, event: _Event) -> _ItemBuffer:
        """Return the buffer for the delta `event`, creating it if its item was never announced."""
        buffer = self._buffers_by_key.get((item_type, event.output_index))
        return buffer or self._create_buffer(_Item(item_type), event)

    def _create_buffer(self, item: _Item, event: _Event) -> _ItemBuffer:
        """Create a buffer for `item`, as the target of deltas with the index of `event` or none."""
        self._buffers.append(buffer := _ItemBuffer(item, self._call_count))
        self._buffers_by_key[item.type, event.output_index] = buffer
        self._buffers_by_key[item.type, None] = buffer
        self._call_count += item.type == "function_call"
        return buffer

    def _handle_item_event(self, event: _Event, item: _Item) -> None:
        """Start a buffer for an `added` event, or store the final `item` of a `done` event."""
        is_new = event.type == "response.output_item.added"
        # Hidden reasoning sends nothing for a long time, so `first_token_timeout` stays in effect.
        self.progress_count += not (is_new and item.type == "reasoning")
        if is_new:
            buffer = self._create_buffer(item, event)
            if item.type == "function_call":
                self.emit(ToolCallDelta(buffer.call_index, item.name or "", "", item.call_id or ""))
            elif item.type.endswith(_HOSTED_ITEM_SUFFIXES):
                self.emit(WebSearchStarted())
            return
        if item.type == _SEARCH_ITEM_TYPE:
            self.emit(search_parts.build_finished_event(*_build_search_parts(item, False)))
        existing = self._buffers_by_key.get((item.type, event.output_index))
        if existing and (existing.is_done or existing.item.call_id not in (None, item.call_id)):
            # Without indexes, several calls may all finish after the last one has started.
            buffers_with_same_ids = [
                buffer
                for buffer in self._buffers
                if (buffer.item.id, buffer.item.call_id) == (item.id, item.call_id)
            ]
            if existing.is_done and existing.item == item and (item.id or item.call_id):
                return  # The server sent this event twice.
            existing = next(
                (buffer for buffer in buffers_with_same_ids if not buffer.is_done), None
            )
        buffer = existing or self._create_buffer(item, event)
        buffer.item = item
        buffer.is_done = True

    def _handle_terminal_event(self, event_type: str, response: _Response) -> None:
        """Store the final `response` and its stop reason. Raise `ModelError` if it failed."""
        if event_type == "response.failed" or response.status == "failed" or response.error:
            raise error_mapping.map_stream_error(response.error or "The response failed.")
        self._final_response = response
        self.has_ended = True
        if event_type == "response.incomplete" or response.status in ("incomplete", "cancelled"):
            reason = (response.incomplete_details or {}).get("reason")
            self._stop_reason = _STOP_REASONS.get(str(reason), "incomplete")

    def finish_response(self) -> ModelResponse:
        if not self.has_ended:
            raise create_incomplete_stream_error()
        buffers = self._buffers
        # The final `output` is empty on some servers, and the only complete copy on others.
        final_items = self._final_response.output or ()
        if final_items and (
            len(final_items) > len(buffers) or not all(buffer.is_done for buffer in buffers)
        ):
            buffers = [_ItemBuffer(item, is_done=True) for item in final_items]
        reasoning_buffers = [buffer for buffer in buffers if buffer.item.type == "reasoning"]
        # Ids link the items to their reasoning, so either all are replayed with ids or none is.
        has_replayable_reasoning = bool(reasoning_buffers) and all(
            buffer.is_done and buffer.item.encrypted_content for buffer in reasoning_buffers
        )
        parts: list[Part] = []
        search_count = 0
        for buffer in buffers:
            if buffer.item.type == _SEARCH_ITEM_TYPE:
                parts += _build_search_parts(buffer.item, has_replayable_reasoning)
                search_count += search_parts.is_billed_by_openai(buffer.item.action)
            elif part := self._build_part(buffer, has_replayable_reasoning):
                parts.append(part)
        usage = self._final_response.usage or {}
        total_usage = Usage(
            input_tokens=get_token_count(usage, "input_tokens"),
            output_tokens=get_token_count(usage, "output_tokens"),
            cached_tokens=get_token_count(usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=get_token_count(usage, "input_tokens_details", "cache_write_tokens"),
            reasoning_tokens=get_token_count(usage, "output_tokens_details", "reasoning_tokens"),
            cost=get_reported_cost(usage),
            web_searches=search_count,
        )
        category = (self._final_response.incomplete_details or {}).get("reason")
        return self.build_response(parts, self._stop_reason, total_usage, category)

    def _build_part(self, buffer: _ItemBuffer, has_replayable_reasoning: bool) -> Part | None:
        """Convert `buffer` to a message part, or return None if it is empty or of another type.

        With `has_replayable_reasoning`, item ids and encrypted reasoning are kept for later
        requests. A refusal or an unfinished call also sets the stop reason.
        """
        item = buffer.item
        streamed_text = "".join(buffer.fragments)
        opaque: dict[str, Any] = {"id": item.id} if has_replayable_reasoning and item.id else {}
        content = item.content or []
        if isinstance(content, str):
            content = [_Content(text=content)]
        if item.type == "function_call":
            if item.status == "incomplete" or not buffer.is_done:
                self._stop_reason = self._stop_reason or "incomplete"
            arguments = normalize_argument_text(
                (buffer.is_done and serialize_arguments(item.arguments)) or streamed_text
            )
            return ToolCall(item.call_id or "", item.name or "", arguments, opaque or None)
        if item.type == "message":
            if any(part.refusal for part in content):
                self._stop_reason = "refusal"
            text = "".join([part.text or part.refusal or "" for part in content]) or streamed_text
            opaque |= {"phase": item.phase} if item.phase else {}
            if not (text or has_replayable_reasoning):
                return None
            return Text(text, opaque or None, _collect_citations(content))
        if item.type == "reasoning":
            summary = [
                {"type": "summary_text", "text": part.text or ""} for part in item.summary or ()
            ]
            texts = [part.text or "" for part in item.summary or content]
            text = "\n\n".join(texts) or streamed_text
            if has_replayable_reasoning:
                replay_fields = {"summary": summary, "encrypted_content": item.encrypted_content}
                return Reasoning(text, {"type": "reasoning", **opaque, **replay_fields})
            return Reasoning(text) if text else None
        return None


def _build_search_parts(item: _Item, is_replayable: bool) -> tuple[WebSearchCall, WebSearchResult]:
    """Convert the `web_search_call` `item`. It is sent back only if `is_replayable`."""
    return search_parts.build_openai_parts(
        item.id or "", item.status or "completed", item.action, is_replayable=is_replayable
    )


def _collect_citations(content: list[_Content]) -> tuple[Citation, ...]:
    """Return the citations in `content`, with indexes into its concatenated text."""
    citations: tuple[Citation, ...] = ()
    offset = 0
    for part in content:
        if part.annotations:
            citations += (*search_parts.iterate_openai_citations(part.annotations, offset),)
        offset += len(part.text or "")
    return citations
