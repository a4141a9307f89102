"""`InputAdapter`, which rewrites one conversation's requests into what a provider accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from turnkeep.events import Emit, Event, ToolCallDelta
from turnkeep.messages import (
    Media,
    Message,
    ModelResponse,
    ToolCall,
    ToolDefinition,
    ToolResult,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.models.base import ModelRequest
from turnkeep.models.inputs.dialects import select_dialect
from turnkeep.models.inputs.tool_schemas import adapt_output_schema, adapt_tool
from turnkeep.models.settings import ModelSettings
lazy from turnkeep.models.inputs.media import FittedMedia, get_media_fitter, replace_media
lazy from turnkeep.models.inputs.property_aliases import PropertyAliases
lazy from turnkeep.models.search.history import remove_unpaired_searches
lazy from turnkeep.models.usage_estimation import emit_warning

_SEARCH_PART_TYPES = (WebSearchCall, WebSearchResult)
_ADAPTED_PART_TYPES = frozenset({Media, *_SEARCH_PART_TYPES})


class InputAdapter:
    """Adapts the requests of one conversation to one model, and each message only once.

    The journal keeps the originals. The same request always gives the same result, so that the
    provider's prompt cache holds.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._dialect = select_dialect(settings)
        self._source_schemas: tuple[object, object] = ((), None)
        self._tools: Sequence[ToolDefinition] = ()
        self._output_schema: dict[str, object] | None = None
        self._has_changed_schemas = False
        self._has_searches = False
        self._aliases_by_tool: Mapping[str, PropertyAliases] = {}
        self._source_messages: list[Message] = []
        self._messages: list[Message] | None = None  # None while they equal `_source_messages`.

    async def adapt_request(self, request: ModelRequest, emit: Emit) -> ModelRequest:
        """Return `request` with the provider's schemas, property names and media."""
        if (request.tools, request.output_schema) != self._source_schemas:
            self._adapt_schemas(request)
        sources = list(request.messages)
        start = len(self._source_messages)
        if sources[:start] != self._source_messages:
            start = 0
            self._source_messages, self._messages = [], None
        if self._messages is not None or self._aliases_by_tool or _needs_adapting(sources[start:]):
            new_messages = await self._adapt_messages(sources, start, request.memo, emit)
            self._messages = [*(self._messages or self._source_messages), *new_messages]
        self._source_messages = sources
        if self._messages is None and not self._has_changed_schemas:
            return request
        messages = self._messages or sources
        if self._has_searches:
            is_offered = any(tool.hosted_options is not None for tool in request.tools)
            messages = remove_unpaired_searches(
                messages, is_offered=is_offered and not request.tools_off
            )
        return replace(
            request,
            messages=messages,
            tools=self._tools,
            output_schema=self._output_schema,
        )

    def _adapt_schemas(self, request: ModelRequest) -> None:
        """Convert the tools and the output schema of `request`."""
        adapted = [adapt_tool(tool, self._dialect) for tool in request.tools]
        aliases_by_tool = {tool.name.lower(): aliases for tool, aliases in adapted if aliases}
        if aliases_by_tool != self._aliases_by_tool:
            self._aliases_by_tool = aliases_by_tool
            self._source_messages, self._messages = [], None
        schema = request.output_schema
        self._tools = tuple(tool for tool, _ in adapted)
        self._output_schema = schema and adapt_output_schema(schema, self._dialect)
        self._source_schemas = (request.tools, schema)
        self._has_changed_schemas = (self._tools, self._output_schema) != self._source_schemas

    async def _adapt_messages(
        self, sources: list[Message], start: int, memo: dict[Any, Any], emit: Emit
    ) -> list[Message]:
        """Return the adapted form of the messages of `sources` from index `start`."""
        messages = sources[start:]
        self._has_searches |= any(
            type(part) in _SEARCH_PART_TYPES for message in messages for part in message.parts
        )
        if any(message.media for message in messages):
            fitter = get_media_fitter(self._settings.profile, memo)
            for index, fitted_files in (await fitter.fit_messages(sources)).items():
                if index >= start:
                    messages[index - start] = replace_media(sources[index], fitted_files)
                    self._warn_about_losses(sources, index, fitted_files, emit)
        if self._aliases_by_tool:
            messages = [self._rename_arguments(message, to_aliases=True) for message in messages]
        return messages

    def _warn_about_losses(
        self, messages: list[Message], index: int, fitted_files: list[FittedMedia], emit: Emit
    ) -> None:
        """Warn of the lost content of `messages[index]`, unless this model has answered it."""
        model = self._settings.name
        for media, fitted in zip(messages[index].media, fitted_files, strict=True):
            if fitted.is_loss and all(message.model != model for message in messages[index:]):
                # A file name can come from a tool, so `repr` escapes its control characters.
                label = (media.name or media.media_type)[:200]
                emit_warning(f"{model} cannot read all of {label!r}. {fitted.note}", emit)

    def _rename_arguments(self, message: Message, *, to_aliases: bool) -> Message:
        """Return `message` with aliases in its calls if `to_aliases`, or else with real names."""
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if type(part) is ToolCall and (aliases := self._aliases_by_tool.get(part.name.lower())):
                rename = aliases.apply_aliases if to_aliases else aliases.restore_names
                parts[index] = replace(part, arguments=rename(part.arguments))
            elif type(part) is ToolResult and part.outcome != "ran":
                if aliases := self._aliases_by_tool.get(part.name.lower()):
                    parts[index] = replace(part, content=aliases.explain_names(part.content))
        return replace(message, parts=tuple(parts))

    @property
    def has_aliases(self) -> bool:
        """Whether the last request had aliases, so that its response needs `restore_response`."""
        return bool(self._aliases_by_tool)

    def withhold_aliases(self, emit: Emit) -> Emit:
        """Return a callback like `emit` that drops the argument fragments that may hold aliases."""

        def filter_event(event: Event) -> None:
            if type(event) is not ToolCallDelta or event.tool.lower() not in self._aliases_by_tool:
                emit(event)

        return filter_event

    def restore_response(self, response: ModelResponse, emit: Emit) -> ModelResponse:
        """Return `response` with real names, and emit the calls that `withhold_aliases` dropped."""
        message = self._rename_arguments(response.message, to_aliases=False)
        for index, call in enumerate(message.tool_calls):
            if call.name.lower() in self._aliases_by_tool:
                emit(ToolCallDelta(index, call.name, call.arguments, call.id))
        return replace(response, message=message)


def _needs_adapting(messages: list[Message]) -> bool:
    """Return whether any part of `messages` is or has media, or belongs to a web search."""
    for message in messages:
        for part in message.parts:
            if type(part) in _ADAPTED_PART_TYPES or (type(part) is ToolResult and part.media):
                return True
    return False
