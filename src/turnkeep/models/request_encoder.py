"""The interface of a wire protocol, and the incremental encoding of request bodies."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, ClassVar

import msgspec

from turnkeep._internal import json_codec
from turnkeep.errors import UsageError
from turnkeep.events import Emit
from turnkeep.messages import (
    Media,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.models.base import ModelRequest
from turnkeep.models.settings import ModelSettings
from turnkeep.models.sse import EventParser
from turnkeep.models.stream_decoder import StreamDecoder
lazy from turnkeep._internal.text_files import decode_text, is_text_type
lazy from turnkeep.tools.arguments import parse_arguments

type JsonObject = dict[str, Any]
type Content = list[Text | Media]

# Several servers reject an empty message, and omitting it would break the alternation of roles.
EMPTY_PLACEHOLDER = "(empty)"
_UNSUPPORTED_MEDIA_NOTE = "Attached, but not shown, since this model cannot read it"


class WireProtocol(ABC):
    """The request format of one API. Each message encoder returns one or more history items.

    Attributes:
        history_field: The field of the request body that contains the history.
        requires_user_message_first: Whether the history must start with a user message.
        decoder_class: The decoder of the protocol's response streams.
        third_parties_emit_think_tags: Whether to parse `<think>` tags in responses from third-party
            endpoints. `ChatDecoder` always parses them.
        search_option_names: The options of `WebSearch` that the protocol can honor, or None if it
            has no web search.
    """

    history_field: ClassVar[str] = "messages"
    requires_user_message_first: ClassVar[bool] = False
    decoder_class: ClassVar[type[StreamDecoder]]
    third_parties_emit_think_tags: ClassVar[bool] = False
    search_option_names: ClassVar[frozenset[str] | None] = None

    def __init__(self, settings: ModelSettings, *, is_first_party_endpoint: bool) -> None:
        self.settings = settings
        self._is_first_party_endpoint = is_first_party_endpoint

    @abstractmethod
    def get_path(self) -> str:
        """Return the request path, relative to the API's base URL."""

    def get_headers(self) -> dict[str, str]:
        """Return the headers that the protocol requires, apart from authentication."""
        return {}

    def create_event_parser(self) -> EventParser:
        """Return the parser that splits one response's body into the payloads of its events."""
        return EventParser()

    def can_search_web(self, search: ToolDefinition, *, has_other_tools: bool) -> bool:
        """Return whether the model can be offered `search`. See `Provider.can_search_web`."""
        return (
            self.search_option_names is not None
            and self.search_option_names.issuperset(search.hosted_options or ())
            and self.settings.profile.supports_web_search
        )

    def create_decoder(self, emit: Emit) -> StreamDecoder:
        """Return a decoder for one response, which passes its deltas to `emit`."""
        decoder = self.decoder_class(self.settings, emit)
        if self.third_parties_emit_think_tags and not self._is_first_party_endpoint:
            decoder.enable_think_tag_parsing()
        return decoder

    def check_tools(self) -> None:  # noqa: B027
        """Raise `UsageError` if the model cannot call tools through this protocol."""

    def list_notices(self, request: ModelRequest) -> list[str]:
        """Return a message for each setting that is changed or left out in `request`."""
        notices = list(self.settings.notices)
        if self.refuses_tool_choice(request):
            notices.append(
                f"{self.settings.name} does not accept tool_choice={request.choice!r} with these "
                "settings, so 'auto' is sent, and the model may answer without a call."
            )
        return notices

    def refuses_tool_choice(self, request: ModelRequest) -> bool:
        """Return whether `request` forces a tool call, and the model does not accept that."""
        is_forced = bool(request.tools) and request.choice not in ("auto", "none")
        return is_forced and not self.settings.accepts_forced_tool_choice

    def compute_cache_key(self, request: ModelRequest) -> str | None:
        """Return the `prompt_cache_key` for `request`, or None if the model takes none.

        It is a hash of the instructions and tool names, so that it is the same in every process,
        and for all conversations that share that prefix.
        """
        if not (self.settings.cache and self.settings.profile.supports_cache_key):
            return None
        prefix = [request.instructions, *[tool.name for tool in request.tools]]
        return sha256(json_codec.encode_for_wire(prefix)).hexdigest()[:32]

    @abstractmethod
    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        """Return all body fields except the history. Fields that are None are omitted later."""

    def encode_leading_items(self, request: ModelRequest) -> list[JsonObject]:
        """Return the history items that precede the first message, such as a system message."""
        return []

    @abstractmethod
    def encode_user_message(self, content: Content, after_results: bool) -> list[JsonObject]:
        """Encode a user message. `after_results` is true if it directly follows tool results."""

    @abstractmethod
    def encode_assistant_message(self, parts: list[Part]) -> list[JsonObject]:
        """Encode an assistant message. Only this model's `parts` have reasoning or opaque data."""

    @abstractmethod
    def encode_tool_results(
        self, results: list[ToolResult], calls: list[ToolCall], reminder: str
    ) -> list[JsonObject]:
        """Encode a batch of `results`, in the order of `calls`, followed by any `reminder` text."""

    def is_bound_to_prefix(self, reasoning: Reasoning) -> bool:
        """Return whether `reasoning` is invalid after any change to the request before it."""
        return False

    def add_cache_markers(self, segments: list[bytes], encoder: RequestEncoder) -> list[bytes]:
        """Return the encoded history `segments` with this request's prompt cache markers."""
        return segments

    def adapt_content(self, content: Sequence[Part]) -> Content:
        """Return `content` without blank text, and with a note in place of unsupported media."""
        adapted: Content = []
        for part in content:
            if type(part) is Media:
                adapted.append(
                    self.adapt_media(part)
                    or Text(f"[{_UNSUPPORTED_MEDIA_NOTE}: {_format_media_label(part)}]")
                )
            elif type(part) is Text and part.text and not part.text.isspace():
                adapted.append(part)
        return adapted

    def adapt_media(self, media: Media) -> Text | Media | None:
        """Return `media` in a form that the server accepts, or None if there is no such form."""
        media_type = media.media_type.lower()
        if media_type.startswith(self.settings.profile.media_type_prefixes):
            return msgspec.structs.replace(media, media_type=media_type)
        if is_text_type(media_type):
            with suppress(ValueError):
                text = decode_text(base64.b64decode(media.data))
                return Text(f"[Attached: {_format_media_label(media)}]\n{text}")
        return None


class RequestEncoder:
    """Encodes one conversation's requests to one model, encoding each message only once.

    The history is cached in segments. A segment is a user message, a batch of tool results, or
    consecutive assistant messages.

    Attributes:
        last_assistant_index: The index of the last assistant segment.
        text_char_count: The number of characters in the history's text and tool results.
        argument_char_count: The number of characters in the history's tool call arguments.
        media_count: The number of files in the history that are sent to the model.
        unsupported_files: The labels of the files that were omitted since this model's last
            response.
        pending_notices: The messages about changed settings that are still to be emitted.
        has_reasoning: Whether the history includes reasoning.
        last_measurement: The previous request's size in characters, and its reported token count.
    """

    def __init__(self, protocol: WireProtocol) -> None:
        self._protocol = protocol
        self._head_key: tuple[Any, ...] = ()
        self._head = self._leading_items = b""
        self._notices: list[str] = []
        self.pending_notices: list[str] = []
        self._reset_history(0)

    def _reset_history(self, break_at: int) -> None:
        """Discard the cached segments and their statistics, and store the new `break_at`."""
        self._break_at = break_at
        self._messages: list[Message] = []
        self._segments: list[bytes] = []
        self._last_calls: list[ToolCall] = []
        self.last_assistant_index = 0
        self.text_char_count = 0
        self.argument_char_count = self.media_count = 0
        self.unsupported_files: list[str] = []
        self.has_reasoning = False
        self.last_measurement = (0, 0)

    def encode_request(self, request: ModelRequest) -> bytes:
        """Return the JSON body for `request`, reusing the segments of the previous request."""
        head_key = (
            request.instructions,
            request.tools,
            request.tools_off,
            request.tool_choice,
            request.output_schema,
        )
        if head_key != self._head_key:
            self._encode_head(request)
            self._head_key = head_key
            self.last_measurement = (0, 0)
        messages = list(request.messages)
        encoded_count = len(self._messages)
        # The comparison is fast, because unchanged messages are identical objects.
        if request.break_at != self._break_at or messages[:encoded_count] != self._messages:
            self._reset_history(request.break_at)
            encoded_count = 0
        while encoded_count < len(messages):
            encoded_count = self._encode_segment(messages, encoded_count)
        self._messages = messages
        segments = self._protocol.add_cache_markers(self._segments, self)
        # The body is joined only once, because a segment may contain a large image.
        chunks = [b","] * (2 * len(segments) - 1)
        chunks[::2] = segments
        return b"".join([self._head, self._leading_items, *chunks, b"]}"])

    def _encode_head(self, request: ModelRequest) -> None:
        """Encode and cache the part of the body that precedes the first message."""
        protocol = self._protocol
        notices = protocol.list_notices(request)
        self.pending_notices += [notice for notice in notices if notice not in self._notices]
        self._notices = notices
        if protocol.refuses_tool_choice(request):
            request = msgspec.structs.replace(request, tool_choice="auto")
        for tool in request.tools:
            if tool.hosted_options is not None:
                if not protocol.can_search_web(tool, has_other_tools=len(request.tools) > 1):
                    raise UsageError(f"{protocol.settings.name} cannot run this WebSearch.")
        fields = _merge_body_fields(
            protocol.encode_body_fields(request), protocol.settings.extra_body
        )
        fields[protocol.history_field] = []
        self._head = json_codec.encode_for_wire(fields)[:-2]
        leading_items = protocol.encode_leading_items(request)
        self._leading_items = (
            json_codec.encode_for_wire(leading_items)[1:-1] + b"," if leading_items else b""
        )

    def _encode_segment(self, messages: list[Message], start: int) -> int:
        """Encode and cache the segment at `messages[start]`, and return the index after it."""
        protocol = self._protocol
        role = messages[start].role
        end = start + 1
        while role != "user" and end < len(messages) and messages[end].role == role:
            end += 1
        parts: list[Part] = []
        for index in range(start, end):
            message = messages[index]
            parts += (
                self._get_replayable_parts(message, index) if role == "assistant" else message.parts
            )
        if role == "assistant":
            self._last_calls = [part for part in parts if type(part) is ToolCall]
            if not (
                self._last_calls
                or protocol.adapt_content([part for part in parts if type(part) is Text])
                or any(
                    isinstance(part, WebSearchCall | WebSearchResult) and part.opaque
                    for part in parts
                )
            ):
                parts = [Text(EMPTY_PLACEHOLDER)]
            items = protocol.encode_assistant_message(parts)
            if not start and protocol.requires_user_message_first:
                items = (
                    protocol.encode_user_message([Text(EMPTY_PLACEHOLDER)], after_results=False)
                    + items
                )
            self.last_assistant_index = len(self._segments)
            if self.unsupported_files and messages[start].model == protocol.settings.name:
                self.unsupported_files = []
        elif role == "tool":
            results = [part for part in parts if type(part) is ToolResult]
            if len(results) > 1:
                call_indexes = {call.id: index for index, call in enumerate(self._last_calls)}
                results.sort(key=lambda result: call_indexes.get(result.call_id, 0))
            reminder = "\n\n".join([part.text for part in parts if type(part) is Text]).strip()
            items = protocol.encode_tool_results(results, self._last_calls, reminder)
        else:
            after_results = start > 0 and messages[start - 1].role == "tool"
            items = protocol.encode_user_message(
                protocol.adapt_content(parts) or [Text(EMPTY_PLACEHOLDER)], after_results
            )
        for part in parts:
            if type(part) is Text:
                self.text_char_count += len(part.text)
            elif type(part) is ToolResult:
                self.text_char_count += len(part.content)
                if part.media:
                    self._count_media(part.media)
            elif type(part) is ToolCall:
                self.argument_char_count += len(part.arguments)
            elif type(part) is Media:
                self._count_media([part])
            elif type(part) is Reasoning:
                self.has_reasoning = True
        self._segments.append(b",".join(map(json_codec.encode_for_wire, items)))
        return end

    def _count_media(self, files: Sequence[Media]) -> None:
        """Add each of `files` to `media_count` or to `unsupported_files`."""
        unsupported = [
            _format_media_label(media)
            for media in files
            if self._protocol.adapt_media(media) is None
        ]
        self.unsupported_files += unsupported
        self.media_count += len(files) - len(unsupported)

    def _get_replayable_parts(self, message: Message, index: int) -> Sequence[Part]:
        """Return the parts of the assistant `message` at `index` that may be sent to this model.

        Another model's reasoning and opaque data are dropped, as is prefix-bound reasoning that
        precedes the last break.
        """
        protocol = self._protocol
        parts = message.parts
        if message.model != protocol.settings.name:
            return [
                msgspec.structs.replace(part, opaque=None)
                for part in parts
                if type(part) is Text or type(part) is ToolCall
            ]
        if index >= self._break_at:
            return parts
        return [
            part
            for part in parts
            if not (type(part) is Reasoning and protocol.is_bound_to_prefix(part))
        ]


def _merge_body_fields(defaults: JsonObject, overrides: JsonObject) -> JsonObject:
    """Merge `overrides` into `defaults` recursively, and drop the fields that are None."""
    merged = defaults | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = _merge_body_fields(defaults[key], value)
    return {key: value for key, value in merged.items() if value is not None}


def _format_media_label(media: Media) -> str:
    """Return the file name and media type of `media`, for use in a message."""
    return f"{media.name} ({media.media_type})" if media.name else media.media_type


def build_data_url(media: Media) -> str:
    """Return `media` as a base64 `data:` URL."""
    return f"data:{media.media_type};base64,{media.data}"


def encode_arguments_as_object(call: ToolCall) -> JsonObject:
    """Return the arguments of `call` as the gate parsed them, or `{}` if they are malformed.

    Servers reject the whole history if one call in it is malformed.
    """
    try:
        return parse_arguments(call.arguments)
    except ValueError:
        return {}


_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def encode_arguments_as_text(call: ToolCall) -> str:
    """Return the arguments of `call` verbatim if they are a valid JSON object, else repaired."""
    try:
        _decode_object(call.arguments)
    except ValueError, RecursionError:
        return json_codec.encode_for_wire(encode_arguments_as_object(call)).decode()
    return call.arguments
