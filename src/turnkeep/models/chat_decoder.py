"""Stream decoding for the Chat Completions API, including the deviations of third-party servers."""

from typing import Any

import msgspec
from msgspec import Struct

from turnkeep.errors import ModelError
from turnkeep.events import Emit, ReasoningDelta, TextDelta, ToolCallDelta
from turnkeep.messages import ModelResponse, Part, Reasoning, StopReason, Text, Usage
from turnkeep.models.chat_calls import ToolCallAssembler
from turnkeep.models.settings import ModelSettings
from turnkeep.models.stream_decoder import (
    StreamDecoder,
    create_event_decoders,
    create_incomplete_stream_error,
    get_reported_cost,
    get_token_count,
    serialize_arguments,
)
from turnkeep.models.think_tags import ThinkTagParser
lazy from turnkeep.models import error_mapping


class _Function(Struct, gc=False):
    """The `function` of a tool call fragment."""

    name: str | None = None
    arguments: Any = None


class _CallFragment(Struct, gc=False):
    """An item of a delta's `tool_calls`."""

    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _ContentBlock(Struct, gc=False):
    """An item of `content`, which Mistral sends as a list."""

    text: str | None = None
    thinking: list[_ContentBlock] | str | None = None


class _Delta(Struct, gc=False):
    """The `delta` of a choice."""

    content: str | list[_ContentBlock] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallFragment] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    """An item of a chunk's `choices`. Only the choice with index 0 is used."""

    index: int | None = None
    delta: _Delta | None = None
    message: Any = None
    finish_reason: str | None = None
    usage: Any = None
    error: Any = None


class _Chunk(Struct, gc=False):
    """One event of the stream."""

    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    x_groq: dict[str, Any] | None = None
    message: Any = None
    code: Any = None
    error: Any = None


_STOP_REASONS: frozendict[str, StopReason] = frozendict(
    length="length",
    model_length="length",
    model_context_window_exceeded="length",
    content_filter="refusal",
    insufficient_system_resource="incomplete",
    abort="incomplete",
)


class ChatDecoder(StreamDecoder):
    """Assembles a response from `chat.completion.chunk` events."""

    event_decoders = create_event_decoders(_Chunk)

    def __init__(self, settings: ModelSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._text: list[str] = []
        self._tag_parser: ThinkTagParser | None = ThinkTagParser()
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._reasoning_details: list[dict[str, Any]] = []
        self._echo_fields: dict[str, Any] = {}
        self._call_assembler = ToolCallAssembler()
        self._started_call_count = 0
        self._usage: dict[str, Any] = {}
        self._finish_reason = ""
        self._is_refusal = False

    def handle_done_marker(self) -> None:
        self.has_ended = True

    def handle_event(self, chunk: _Chunk) -> None:
        if chunk.error:
            raise error_mapping.map_stream_error(chunk.error)
        if chunk.x_groq:
            if chunk.x_groq.get("error"):
                raise error_mapping.map_stream_error(chunk.x_groq["error"])
            if isinstance(usage := chunk.x_groq.get("usage"), dict):
                self._usage = usage
        if chunk.usage:
            self._usage = chunk.usage
        if not chunk.choices:
            if chunk.message and chunk.code:  # vLLM and Mistral can omit the `error` wrapper.
                raise error_mapping.map_stream_error({"message": chunk.message, "code": chunk.code})
            return
        if (choice := chunk.choices[0]).index:
            return
        if choice.finish_reason or choice.error:
            if choice.error or choice.finish_reason == "error":
                raise error_mapping.map_stream_error(
                    choice.error or "The stream ended with an error."
                )
            self._finish_reason = choice.finish_reason or ""
            if isinstance(choice.usage, dict) and not chunk.usage:  # Moonshot puts it here.
                self._usage = choice.usage
        delta = choice.delta
        if delta is None:
            if self.progress_count or not choice.message:
                return
            delta = _convert_message_to_delta(choice.message)
        if delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._append_reasoning(delta.reasoning_content or delta.reasoning or "")
        if content := delta.content:
            self.progress_count += 1
            if isinstance(content, list):
                self._handle_content_blocks(content)
            elif self._tag_parser is None:
                self._text.append(content)
                self.emit(TextDelta(content))
            elif self._tag_parser.parse_chunk(content, self._append_text, self._append_reasoning):
                self._tag_parser = None
        if delta.tool_calls or delta.refusal or delta.reasoning_details or delta.extra_content:
            self._handle_non_text_fields(delta)

    def _handle_non_text_fields(self, delta: _Delta) -> None:
        """Handle the tool calls, refusal, reasoning details and extra content in `delta`."""
        if delta.refusal:
            self._is_refusal = True
            self._append_text(delta.refusal)
        if delta.extra_content:
            self._echo_fields["extra_content"] = delta.extra_content
        if delta.reasoning_details:
            self.progress_count += 1
            self._reasoning_details += delta.reasoning_details
        for fragment in delta.tool_calls or ():
            self._handle_call_fragment(fragment)

    def _handle_content_blocks(self, blocks: list[_ContentBlock]) -> None:
        """Append the reasoning and text in Mistral's content `blocks`."""
        for block in blocks:
            thinking = block.thinking or ""
            if isinstance(thinking, list):
                thinking = "".join([nested.text or "" for nested in thinking])
            self._append_reasoning(thinking)
            self._append_text(block.text or "")

    def _append_text(self, text: str) -> None:
        """Append `text` to the answer and emit it, unless it is empty."""
        if text:
            self.progress_count += 1
            self._text.append(text)
            self.emit(TextDelta(text))

    def _append_reasoning(self, text: str) -> None:
        """Append `text` to the reasoning and emit it, unless it is empty."""
        if text:
            self.progress_count += 1
            self._reasoning.append(text)
            self.emit(ReasoningDelta(text))

    def _handle_call_fragment(self, fragment: _CallFragment) -> None:
        """Add `fragment` to its tool call, and emit a `ToolCallDelta`."""
        function = fragment.function or _Function()
        call_id = "" if fragment.id is None else str(fragment.id)
        name = function.name or ""
        if type(arguments := function.arguments) is not str:
            arguments = serialize_arguments(arguments)
        call = self._call_assembler.add_fragment(fragment.index, call_id, name, arguments)
        if arguments:
            self.progress_count += 1
        elif call.call_index >= self._started_call_count:
            self.progress_count += 1
            self._started_call_count = call.call_index + 1
        if fragment.extra_content:
            call.opaque = {"extra_content": fragment.extra_content}
        self.emit(ToolCallDelta(call.call_index, call.name, arguments, call.id))

    def finish_response(self) -> ModelResponse:
        if not (self._finish_reason or (self.has_ended and self.progress_count)):
            raise create_incomplete_stream_error()
        if self._tag_parser:
            self._tag_parser.flush_buffer(self._append_text, self._append_reasoning)
        parts: list[Part] = []
        if self._reasoning_details:
            self._echo_fields["reasoning_details"] = _merge_reasoning_details(
                self._reasoning_details
            )
        if self._reasoning or self._echo_fields:
            opaque: dict[str, Any] = {"echo": self._echo_fields} if self._echo_fields else {}
            if self._reasoning_field and not self._reasoning_details:
                opaque["field"] = self._reasoning_field
            parts.append(Reasoning("".join(self._reasoning), opaque or None))
        if self._text:
            parts.append(Text("".join(self._text)))
        parts += self._call_assembler.build_tool_calls()
        stop_reason = "refusal" if self._is_refusal else _STOP_REASONS.get(self._finish_reason)
        return self.build_response(
            parts,
            stop_reason,
            self._build_usage(),
            None if self._is_refusal else self._finish_reason,
        )

    def _build_usage(self) -> Usage:
        """Convert the server's usage data, with reasoning included in the output tokens."""
        usage = self._usage
        input_tokens = get_token_count(usage, "prompt_tokens")
        output_tokens = get_token_count(usage, "completion_tokens")
        details = usage.get("prompt_tokens_details")
        cached_tokens = get_token_count(details, "cached_tokens") or get_token_count(
            usage, "prompt_cache_hit_tokens"
        )
        write_tokens = get_token_count(details, "cache_write_tokens")
        reasoning_tokens = get_token_count(usage, "completion_tokens_details", "reasoning_tokens")
        # xAI and Gemini count reasoning only in the total. Other servers add audio or cached input
        # tokens to the total instead.
        if (
            input_tokens
            and (surplus := get_token_count(usage, "total_tokens") - input_tokens - output_tokens)
            > 0
        ):
            extra_input_counts = (
                get_token_count(details, "audio_tokens"),
                cached_tokens + write_tokens,
            )
            output_tokens += (
                surplus if surplus == reasoning_tokens or surplus not in extra_input_counts else 0
            )
        return Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            cache_write_tokens=write_tokens,
            reasoning_tokens=reasoning_tokens,
            cost=get_reported_cost(usage),
        )


def _convert_message_to_delta(message: Any) -> _Delta:
    """Convert the complete `message` from a server that ignores `stream` to a single delta."""
    try:
        return msgspec.convert(message, _Delta)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The response is malformed: {error}.", "protocol") from None


def _merge_reasoning_details(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge `fragments` of OpenRouter's `reasoning_details` into their non-streaming form."""
    details: list[dict[str, Any]] = []
    texts: list[list[str]] = []
    for fragment in fragments:
        field = _get_text_field_name(fragment)
        last = details[-1] if details else None
        if (
            last is None
            or last.get("signature")
            or fragment.get("type") not in ("reasoning.text", "reasoning.summary")
            or any(last.get(key) != fragment.get(key) for key in ("type", "index"))
        ):
            details.append(last := dict(fragment))
            texts.append([])
        last |= {key: value for key, value in fragment.items() if value}
        if isinstance(fragment.get(field), str):
            texts[-1].append(fragment[field])
    for detail, text_fragments in zip(details, texts, strict=True):
        if text_fragments:
            detail[_get_text_field_name(detail)] = "".join(text_fragments)
    return details


def _get_text_field_name(detail: dict[str, Any]) -> str:
    """Return the key under which the `reasoning_details` item `detail` has its text."""
    return "summary" if detail.get("type") == "reasoning.summary" else "text"
