"""The interface between the agent loop and a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct

from turnkeep._internal.validation import validate_choice
from turnkeep.errors import UsageError
from turnkeep.events import Emit, discard_event
from turnkeep.messages import Message, ModelResponse, Prompt, ToolDefinition, build_user_message


class ModelRequest(Struct, frozen=True):
    """The input of one model call.

    Attributes:
        messages: The conversation history. It contains no system message.
        instructions: The system prompt.
        tools: The definitions of the tools that are offered to the model.
        tools_off: If true, `tools` are still described, but the model may not call them.
        output_schema: The JSON Schema that the final answer must match, if any.
        break_at: The index in `messages` of the last change to the request prefix. In earlier
            messages, reasoning that is bound to its prefix is no longer valid.
        memo: A cache for the provider, such as for encoded messages. It persists across requests
            while the conversation is open.
        tool_choice: `"auto"`, `"none"`, `"required"`, or the name of the tool to call.
        is_metered: Whether the response's usage counts toward limits. If so, a provider that gets
            no token count should estimate one.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolDefinition] = ()
    tools_off: bool = False
    output_schema: dict[str, Any] | None = None
    break_at: int = 0
    memo: dict[Any, Any] = {}
    tool_choice: str = "auto"
    is_metered: bool = True

    @property
    def choice(self) -> str:
        """The effective tool choice: `"none"` if `tools_off` is set, otherwise `tool_choice`."""
        return "none" if self.tools_off else self.tool_choice


class Provider(ABC):
    """The base class of model providers. To add one, set `name` and implement `respond`.

    Attributes:
        name: The model's name, which is recorded in the journal.
        context_window: The context size in tokens. If None, compaction starts only after a
            `context_overflow` error.
        can_forbid_tools: Whether the provider can describe tools and still forbid calls. If false,
            a request with `tools_off` has no tools, which is a recorded break in the request
            prefix.
        always_searches: Whether the model searches the web without being offered a tool. If so, it
            is not called while the conversation may not search.
    """

    name: str = "custom"
    context_window: int | None = None
    can_forbid_tools: bool = True
    always_searches: bool = False

    @abstractmethod
    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Make one model call, without retries, and return the complete response.

        Args:
            request: The messages, tools and instructions to send.
            emit: A callback for streaming events, such as each `TextDelta` as it arrives.

        Raises:
            ModelError: The call failed. Its `kind` determines whether the agent loop retries.
        """

    def check(self) -> None:  # noqa: B027
        """Raise `UsageError` if the configuration is unusable, such as without an API key."""

    def check_tools(self) -> None:  # noqa: B027
        """Raise `UsageError` if the model cannot call tools. It is called only if there are any."""

    def can_search_web(self, search: ToolDefinition, *, has_other_tools: bool) -> bool:
        """Return whether the provider runs a `WebSearch` and enforces all of its options.

        If so, `respond` must emit `WebSearchStarted` when a search starts, or return search parts.

        Args:
            search: The tool's definition, whose `hosted_options` are those of `WebSearch`.
            has_other_tools: Whether the request also offers other tools.
        """
        return False

    def reports_cost(self) -> bool:
        """Return whether responses include `usage.cost`, which a cost limit requires."""
        return False

    async def complete(
        self,
        prompt: Prompt,
        *,
        instructions: str = "",
        tools: Sequence[ToolDefinition] = (),
        tool_choice: str = "auto",
    ) -> ModelResponse:
        """Make one model call outside any conversation, without retries or a journal.

        Args:
            prompt: The user message.
            instructions: The system prompt.
            tools: The definitions of tools to offer, such as `my_tool.definition`. The response may
                contain calls to them, but no tool is run.
            tool_choice: `"auto"`, `"none"`, `"required"`, or the name of one of `tools`.

        Raises:
            ModelError: The call failed.
        """
        if not all(isinstance(tool, ToolDefinition) for tool in tools):
            raise UsageError(
                f"tools must contain ToolDefinition objects, got {tools!r:.80}. "
                "Pass `my_tool.definition` for each tool."
            )
        forced_choices = ("required", *(tool.name for tool in tools)) if tools else ()
        validate_choice("tool_choice", tool_choice, ("auto", "none", *forced_choices))
        self.check()
        if tools:
            self.check_tools()
        request = ModelRequest(
            [build_user_message(prompt)],
            instructions,
            tools,
            tool_choice=tool_choice,
            is_metered=False,
        )
        return await self.respond(request, discard_event)

    async def aclose(self) -> None:  # noqa: B027
        """Close open connections. A later call opens new ones."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
