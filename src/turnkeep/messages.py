"""The provider-neutral transcript types: messages, their parts, responses and usage."""

import base64
import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from turnkeep.errors import UsageError
lazy from turnkeep._internal.text_files import infer_media_type

Role = Literal["system", "user", "assistant", "tool"]
"""The author of a message."""

Outcome = Literal["ran", "failed", "denied", "not_started", "unknown"]
"""How a tool call ended. With `unknown`, its side effect may or may not have happened."""

Effect = Literal["read", "idempotent", "write"]
"""A tool's kind of side effect, which decides whether a call may be repeated after a crash."""

StopReason = Literal["end", "tool_calls", "length", "refusal", "incomplete"]
"""Why a model response ended. `incomplete` is any other reason that may have truncated it."""

Opaque = dict[str, Any] | None
"""Provider data, such as a signature, that is replayed unchanged to the model that produced it."""

WEB_SEARCH_TOOL_NAME = "web_search"


class Value(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """The base class of immutable, serializable values that compare by their fields."""


class Source(Value, frozen=True):
    """A page that a web search returned. Its fields are untrusted.

    Attributes:
        url: The page's address.
        title: The page's title, if the provider gives one.
    """

    url: str
    title: str = ""


class Citation(Value, frozen=True):
    """A page that supports part of a `Text`. Its fields are untrusted.

    Attributes:
        url: The page's address.
        title: The page's title.
        start: The index in `Text.text` at which the supported part starts.
        end: The index after that part.
        quote: The words of the page, if the provider gives them.
    """

    url: str
    title: str = ""
    start: int = 0
    end: int = 0
    quote: str = ""


class Text(Value, frozen=True, tag="text"):
    """A text part of a message.

    Attributes:
        text: The text.
        opaque: Provider data that is replayed unchanged.
        citations: The web pages that the model cites for the text.
    """

    text: str
    opaque: Opaque = None
    citations: tuple[Citation, ...] = ()


class Reasoning(Value, frozen=True, tag="reasoning"):
    """The model's reasoning, as far as the provider reveals it.

    Attributes:
        text: The reasoning text, which may be empty.
        opaque: Provider data that is replayed unchanged.
    """

    text: str
    opaque: Opaque = None


class Media(Value, frozen=True, tag="media"):
    """An image or a document.

    Attributes:
        media_type: The MIME type, such as `"image/png"`.
        data: The content, in base64.
        name: The file name, if any.
    """

    media_type: str
    data: str
    name: str = ""

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str = "") -> Media:
        """Create media from raw bytes.

        Args:
            content: The file's content.
            media_type: The MIME type.
            name: The file name to show to the model.
        """
        return cls(media_type, base64.b64encode(content).decode(), name)

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Media:
        """Read media from a file.

        Args:
            path: The file's path. Its extension determines the MIME type. Text with an unknown
                extension is `text/plain`.
        """
        file = Path(path)
        content = file.read_bytes()
        media_type = infer_media_type(file.name, content)
        if media_type is None:
            raise UsageError(
                f"Cannot infer the media type of {file.name!r} from its extension. "
                "Use Media.from_bytes with a media_type."
            )
        return cls.from_bytes(content, media_type, file.name)


class ToolCall(Value, frozen=True, tag="call"):
    """A tool call as the model wrote it.

    Attributes:
        id: The call's id. Once recorded, it is unique and valid for every provider.
        name: The name of the tool.
        arguments: The arguments as JSON text, which may be malformed.
        opaque: Provider data that is replayed unchanged.
    """

    id: str
    name: str
    arguments: str = "{}"
    opaque: Opaque = None

    @property
    def args(self) -> Any:
        """The parsed `arguments`, or None if they are not valid JSON."""
        try:
            return json.loads(self.arguments)
        except ValueError, RecursionError:
            return None


class ToolResult(Value, frozen=True, tag="result"):
    """The result of a tool call.

    Attributes:
        call_id: The id of the call.
        name: The name of the tool.
        content: The text of the result.
        outcome: How the call ended.
        media: The images and documents of the result.
    """

    call_id: str
    name: str
    content: str
    outcome: Outcome = "ran"
    media: tuple[Media, ...] = ()


class WebSearchCall(Value, frozen=True, tag="search"):
    """A web search that the model asked its provider for.

    Attributes:
        id: The provider's id for the search, or `""`.
        queries: The queries, or the URL of a page that the model opened.
        opaque: Provider data that is replayed unchanged.
    """

    id: str
    queries: tuple[str, ...] = ()
    opaque: Opaque = None


class WebSearchResult(Value, frozen=True, tag="search_result"):
    """The result of a `WebSearchCall` in the same assistant message or in the one before it.

    Attributes:
        call_id: The id of the call.
        sources: The pages that were found.
        error: The provider's code for a failed search, or `""`.
        suggestions_html: Google's search suggestions, to display with the answer.
        opaque: Provider data that is replayed unchanged.
    """

    call_id: str
    sources: tuple[Source, ...] = ()
    error: str = ""
    suggestions_html: str = ""
    opaque: Opaque = None


Part = Text | Reasoning | Media | ToolCall | ToolResult | WebSearchCall | WebSearchResult
"""One element of a message's content."""


class Message(Value, frozen=True):
    """One entry of a transcript.

    Attributes:
        role: The author.
        parts: The content. A `tool` message has one `ToolResult`, which a reminder may follow as
            `Text`.
        model: The name of the model that wrote an assistant message.
    """

    role: Role
    parts: tuple[Part, ...]
    model: str = ""

    @classmethod
    def system(cls, text: str) -> Message:
        """Create a system message.

        Args:
            text: The message's text.
        """
        return cls("system", (Text(text),))

    @classmethod
    def user(cls, *content: str | Media) -> Message:
        """Create a user message.

        Args:
            *content: The text and media parts, in order.
        """
        return cls("user", tuple(Text(item) if isinstance(item, str) else item for item in content))

    @classmethod
    def assistant(cls, text: str) -> Message:
        """Create an assistant message.

        Args:
            text: The message's text.
        """
        return cls("assistant", (Text(text),))

    @property
    def text(self) -> str:
        """The concatenated `Text` parts."""
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The `ToolCall` parts."""
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def media(self) -> tuple[Media, ...]:
        """The `Media` parts, and the media of the `ToolResult` parts, in order."""
        files: tuple[Media, ...] = ()
        for part in self.parts:
            if type(part) is ToolResult:
                files += part.media
            elif type(part) is Media:
                files += (part,)
        return files

    @property
    def tool_results(self) -> list[ToolResult]:
        """The `ToolResult` parts."""
        return [part for part in self.parts if type(part) is ToolResult]


def describe_pairing_error(messages: Sequence[Message]) -> str | None:
    """Describe the first tool call or result in `messages` that is unpaired, or return None.

    Each call must have exactly one result, directly after the message that holds the call.
    """
    pending_ids: list[str] = []
    for message in messages:
        result_ids = [result.call_id for result in message.tool_results]
        if message.role == "tool":
            if len(result_ids) != 1 or result_ids[0] not in pending_ids:
                return f"the result of {', '.join(result_ids) or 'nothing'} follows no such call"
            pending_ids.remove(result_ids[0])
        elif pending_ids:
            break
        else:
            pending_ids = [call.id for call in message.tool_calls]
            if len(set(pending_ids)) < len(pending_ids):
                return "two calls of one message share an id"
    return f"the call {pending_ids[0]} has no result" if pending_ids else None


Prompt = str | Sequence[str | Media]
"""A user message: text, or a list of text and `Media`."""


def build_user_message(prompt: Prompt) -> Message:
    """Convert `prompt` to a user message. Raises `UsageError` if it is empty or of another type."""
    content = [prompt] if isinstance(prompt, str | Media) else prompt
    expected = "prompt must be a string or a list of strings and Media"
    if not isinstance(content, list | tuple):
        raise UsageError(f"{expected}, got {type(prompt).__name__}.")
    for index, item in enumerate(content):
        if not isinstance(item, str | Media):
            raise UsageError(
                f"{expected}, got {type(item).__name__} at index {index}. Pass earlier messages to "
                "Conversation.add_history(); turnkeep.interchange.from_openai() converts "
                "OpenAI-style dicts."
            )
    if not any(isinstance(item, Media) or item.strip() for item in content):
        raise UsageError("The prompt is empty.")
    return Message.user(*content)


class Usage(Value, frozen=True):
    """Token counts and cost. Values can be added with `+`.

    Attributes:
        input_tokens: All input tokens, including cached ones.
        output_tokens: All output tokens, including reasoning.
        cached_tokens: The input tokens read from the provider's prompt cache.
        cache_write_tokens: The input tokens written to the provider's prompt cache.
        reasoning_tokens: The output tokens used for reasoning.
        cost: The cost in US dollars, or None if no price is known.
        estimated: Whether any count is an estimate, because the provider reported none.
        web_searches: The number of web searches that the provider bills.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    estimated: bool = False
    web_searches: int = 0

    @property
    def total_tokens(self) -> int:
        """The sum of `input_tokens` and `output_tokens`."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cost if other.cost is None else (self.cost or 0) + other.cost,
            self.estimated or other.estimated,
            self.web_searches + other.web_searches,
        )


class ModelResponse(Value, frozen=True):
    """The complete response to one model call.

    Attributes:
        message: The assistant message.
        stop_reason: Why the response ended.
        usage: The tokens and cost of the call.
        stop_category: The provider's own name for an abnormal stop, such as a refusal's category.
        stop_explanation: The provider's description of that stop.
        request_id: The provider's id for the request, which its support asks for.
        response_id: The provider's id for the response.
        response_model: The model that the provider says responded, such as a dated version.
    """

    message: Message
    stop_reason: StopReason = "end"
    usage: Usage = Usage()
    stop_category: str | None = None
    stop_explanation: str | None = None
    request_id: str | None = None
    response_id: str | None = None
    response_model: str | None = None

    @property
    def text(self) -> str:
        """The concatenated `Text` parts of `message`."""
        return self.message.text

    @property
    def reasoning(self) -> str:
        """The concatenated `Reasoning` parts of `message`."""
        return "".join([part.text for part in self.message.parts if type(part) is Reasoning])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The `ToolCall` parts of `message`."""
        return self.message.tool_calls

    @property
    def is_paused(self) -> bool:
        """Whether the provider interrupted the response, and continues it in another request."""
        return self.stop_category == "pause_turn"


class ToolDefinition(Value, frozen=True):
    """A tool as it is described to the model.

    Attributes:
        name: The name of the tool.
        description: What the tool does.
        parameters: The JSON Schema of its arguments.
        hosted_options: The options of a `WebSearch`, which the provider runs. Otherwise None.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    hosted_options: dict[str, Any] | None = None
