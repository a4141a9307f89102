"""The base class and helpers for assembling a `ModelResponse` from stream payloads."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from turnkeep._internal import json_codec, secret_registry
from turnkeep.errors import ModelError
from turnkeep.events import Emit, Event, ReasoningDelta, TextDelta
from turnkeep.messages import Message, ModelResponse, Part, StopReason, ToolCall, Usage
from turnkeep.models.settings import ModelSettings
from turnkeep.models.think_tags import ThinkTagParser, extract_think_block

_OPEN_BRACE = ord("{")
_MAX_ID_LENGTH = 200
_MAX_EXPLANATION_LENGTH = 2000
# Azure's first event has only the results of its content filter.
_MAX_IDENTITY_EVENTS = 2
type _Decode = Callable[[bytes], Any]


class _Identity(msgspec.Struct, gc=False, rename="camel"):
    """The fields in which the protocols name a response and its model, in their first event."""

    id: str | None = None
    model: str | None = None
    response_id: str | None = None
    model_version: str | None = None
    message: _Identity | None = None
    response: _Identity | None = None


_decode_identity = msgspec.json.Decoder(_Identity).decode


def create_event_decoders(event_class: type) -> tuple[_Decode, _Decode]:
    """Return a fast JSON decoder for `event_class`, and a fallback that accepts lone surrogates.

    Calling msgspec directly saves a Python call for each delta.
    """
    return msgspec.json.Decoder(event_class).decode, json_codec.Decoder[Any](event_class)


class StreamDecoder(ABC):
    """Decodes the stream of one response, and passes its deltas to `emit`.

    Attributes:
        progress_count: Increases whenever the model produces output, which resets the stall
            timeout.
        has_ended: Whether the protocol's terminal event has arrived.
        request_id: The id in the response's headers.
        continuation_token: Set if the response continues in the reply to another request.
    """

    event_decoders: ClassVar[tuple[_Decode, _Decode]]
    # The event types that are handled, if the protocol has typed events. Others may have any shape.
    event_types: ClassVar[Container[str] | None] = None

    def __init__(self, settings: ModelSettings, emit: Emit) -> None:
        self.settings = settings
        self.emit = emit
        self.progress_count = 0
        self.has_ended = False
        self.request_id: str | None = None
        self.continuation_token: str | None = None
        self._response_id: str | None = None
        self._response_model: str | None = None
        self._identity_attempts_left = _MAX_IDENTITY_EVENTS
        self._think_tag_filter: tuple[ThinkTagParser, Emit] | None = None

    @abstractmethod
    def handle_event(self, event: Any) -> None:
        """Add the decoded `event` to the response. Raise `ModelError` if it reports an error."""

    @abstractmethod
    def finish_response(self) -> ModelResponse:
        """Return the response at the end of the stream. Raise `ModelError` if it is incomplete."""

    def handle_done_marker(self) -> None:  # noqa: B027
        """Handle the `[DONE]` payload, which is ignored by default."""

    def start_continuation(self, body: bytes) -> bytes:
        """Return the request that continues the response to `body`, and prepare for its stream."""
        raise NotImplementedError

    def enable_think_tag_parsing(self) -> None:
        """Treat a leading `<think>` block as reasoning, for protocols that send text in blocks.

        This wraps `emit` in a filter, which removes itself once the answer starts.
        """
        tag_parser, emit = self._think_tag_filter = ThinkTagParser(), self.emit

        def filter_event(event: Event) -> None:
            if type(event) is not TextDelta:
                emit(event)
            elif tag_parser.parse_chunk(event.text, *_create_delta_emitters(emit)):
                self.emit = emit

        self.emit = filter_event

    def decode_payloads(self, payloads: list[bytes]) -> bool:
        """Decode and handle `payloads`, and return whether they contained model output.

        Raises:
            ModelError: A payload is malformed or reports an error.
        """
        if self._identity_attempts_left:
            self._read_identity(payloads)
        initial_progress = self.progress_count
        (decode, decode_with_surrogates) = self.event_decoders
        handle_event = self.handle_event
        for payload in payloads:
            if payload[0] != _OPEN_BRACE and not payload.lstrip().startswith(b"{"):
                if payload.strip() == b"[DONE]":
                    self.handle_done_marker()
                elif payload.startswith(b"["):
                    self.decode_payloads(_split_json_array(payload))
                continue  # Any other payload is a keep-alive.
            try:
                try:
                    event = decode(payload)
                except ValueError:
                    event = decode_with_surrogates(payload)
            except (ValueError, RecursionError) as error:
                if self._is_ignored_event(payload):
                    continue
                raise ModelError(
                    f"The stream contains a malformed event: {error}.", "protocol", retryable=True
                ) from None
            handle_event(event)
        return self.progress_count > initial_progress

    def _read_identity(self, payloads: list[bytes]) -> None:
        """Store the response's id and model if they are in `payloads`.

        Some protocols repeat them in every event, where decoding them would slow each delta.
        """
        for payload in payloads[: self._identity_attempts_left]:
            self._identity_attempts_left -= 1
            try:
                event = _decode_identity(payload)
            except ValueError, RecursionError:
                continue
            identity = event.message or event.response or event
            self._response_id = sanitize_server_text(identity.id or identity.response_id)
            model = identity.model or identity.model_version
            is_requested_model = model == self.settings.model
            self._response_model = model if is_requested_model else sanitize_server_text(model)
            if self._response_id or self._response_model:
                self._identity_attempts_left = 0
                return

    def _is_ignored_event(self, payload: bytes) -> bool:
        """Return whether `payload` is valid JSON with a `type` that is not in `event_types`."""
        with suppress(ValueError, RecursionError):
            event_type = json.loads(payload).get("type")
            if self.event_types is not None and isinstance(event_type, str):
                return event_type not in self.event_types
        return False

    def build_response(
        self,
        parts: list[Part],
        stop_reason: StopReason | None,
        usage: Usage,
        stop_category: object = None,
        stop_explanation: object = None,
    ) -> ModelResponse:
        """Build the final response. A `stop_reason` of None is derived from `parts` and `usage`.

        `stop_category` and `stop_explanation` are kept only if there is a `stop_reason`.
        """
        if self._think_tag_filter:
            tag_parser, emit = self._think_tag_filter
            if self.emit is not emit:
                self.emit = emit
                tag_parser.flush_buffer(*_create_delta_emitters(emit))
            parts = extract_think_block(parts)
        category = explanation = None
        if stop_reason is not None:
            category = sanitize_server_text(stop_category)
            explanation = sanitize_server_text(stop_explanation, _MAX_EXPLANATION_LENGTH)
        else:
            stop_reason = "end"
            if ToolCall in map(type, parts):
                # Some servers report a call as complete although `max_tokens` truncated it.
                limit = self.settings.max_tokens
                stop_reason = "length" if limit and usage.output_tokens >= limit else "tool_calls"
        return ModelResponse(
            Message("assistant", tuple(parts), self.settings.name),
            stop_reason,
            usage,
            category,
            explanation,
            self.request_id,
            self._response_id,
            self._response_model,
        )


def sanitize_server_text(value: object, max_length: int = _MAX_ID_LENGTH) -> str | None:
    """Return `value` without secrets and cut to `max_length`, or None unless it is text."""
    if not value or type(value) is not str:
        return None
    return secret_registry.redact_registered_secrets(value)[:max_length]


def _create_delta_emitters(emit: Emit) -> tuple[Callable[[str], None], Callable[[str], None]]:
    """Return callbacks that pass a string to `emit` as a `TextDelta` and a `ReasoningDelta`."""

    def emit_reasoning(text: str) -> None:
        if text:
            emit(ReasoningDelta(text))

    return lambda text: emit(TextDelta(text)), emit_reasoning


def _split_json_array(payload: bytes) -> list[bytes]:
    """Return each object in the JSON array `payload` as a separate payload.

    Gemini sends all of its events in one array if a gateway drops the `alt=sse` query.
    """
    with suppress(ValueError, RecursionError):
        return [
            json_codec.encode_json(item) for item in json.loads(payload) if isinstance(item, dict)
        ]
    return []


def create_incomplete_stream_error() -> ModelError:
    """Return the retryable error for a stream that ended without its terminal event."""
    return ModelError("The stream ended before the response was complete.", "connection")


def serialize_arguments(arguments: Any) -> str:
    """Return tool call `arguments` as JSON text. Some servers send them as an object."""
    if isinstance(arguments, str):
        return arguments
    try:
        return "" if arguments is None else json_codec.encode_json_text(arguments)
    except RecursionError:
        raise ModelError("A tool call's arguments are nested too deeply.", "protocol") from None


def normalize_argument_text(text: str) -> str:
    """Strip `text`, and replace an empty string or `null` with `{}`."""
    text = text.strip()
    return "{}" if text in ("", "null") else text


def get_token_count(usage: Any, *path: str) -> int:
    """Return the token count at the keys `path` in `usage`, or 0 if it is missing or invalid.

    An invalid count must not cause the response to be discarded.
    """
    for key in path:
        if type(usage) is not dict or (usage := usage.get(key)) is None:
            return 0
    return int(usage) if type(usage) in (int, float) and 0 <= usage < 2**40 else 0


def get_reported_cost(usage: dict[str, Any]) -> float | None:
    """Return the total cost in US dollars that `usage` reports, or None if it is unknown."""
    cost = _parse_cost(usage.get("cost"))
    # With the user's own provider key (BYOK), OpenRouter's `cost` is only its fee.
    if usage.get("is_byok") is True:
        details = usage.get("cost_details")
        upstream = _parse_cost(type(details) is dict and details.get("upstream_inference_cost"))
        return None if upstream is None else upstream + (cost or 0)
    return cost


def _parse_cost(cost: Any) -> float | None:
    """Return `cost` as a float, or None if it is not a number in the valid range."""
    return float(cost) if type(cost) in (int, float) and 0 <= cost < 2**40 else None
