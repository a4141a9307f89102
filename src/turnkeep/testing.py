"""Test agents offline, with a strict scripted model and a way to substitute it."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from turnkeep.errors import UsageError
from turnkeep.events import Emit, ReasoningDelta, TextDelta
from turnkeep.messages import (
    Message,
    ModelResponse,
    Part,
    Reasoning,
    StopReason,
    Text,
    ToolCall,
    ToolDefinition,
    Usage,
    describe_pairing_error,
)
from turnkeep.models.base import ModelRequest, Provider
from turnkeep.runtime.agent import Agent
from turnkeep.runtime.agent_runtime import Override
from turnkeep.runtime.journal_cache import JournalCache
from turnkeep.stores import StoreLocation

Reply = str | Part | Sequence[str | Part] | ModelResponse | BaseException
"""A scripted response: text, a `call(...)`, a list of those, a `reply(...)`, or an exception."""

Line = Reply | Callable[[ModelRequest], Reply | Awaitable[Reply]]
"""One entry of a script: a `Reply`, or a function of the request that returns one."""


class ScriptError(UsageError, AssertionError):
    """The agent's requests did not match the script. The loop propagates this to the test."""


def call(tool: str, /, **args: Any) -> ToolCall:
    """Return a tool call for a script.

    Args:
        tool: The tool's name.
        args: The call's arguments, which must be JSON values.
    """
    return ToolCall("", tool, json.dumps(args))


def reply(
    *parts: str | Part, stop_reason: StopReason | None = None, usage: Usage | None = None
) -> ModelResponse:
    """Return a response for a script that needs a specific stop reason or usage.

    Args:
        parts: Text, tool calls and other message parts.
        stop_reason: By default `"tool_calls"` if there are any, and otherwise `"end"`.
        usage: By default 10 input tokens and 5 output tokens, at no cost.
    """
    message = Message(
        "assistant", tuple(Text(part) if isinstance(part, str) else part for part in parts)
    )
    stop_reason = stop_reason or ("tool_calls" if message.tool_calls else "end")
    return ModelResponse(message, stop_reason, usage or Usage(10, 5, cost=0.0))


class ScriptedModel(Provider):
    """A model that returns the lines of a script in order.

    A request after the last line, or one with an unpaired tool call, raises `ScriptError`.

    Args:
        script: One line for each request. A line is text, a `call(...)`, a list of those, a
            `reply(...)`, an exception to raise, or a function of the request that returns one.
        then: The line for every request after the end of `script`.
        name: The model's name.
        context_window: The context window in tokens, for testing compaction.

    Attributes:
        requests: Every request received, in order.
    """

    def __init__(
        self,
        *script: Line,
        then: Line | None = None,
        name: str = "scripted",
        context_window: int | None = None,
    ) -> None:
        self.name = name
        self.context_window = context_window
        self.requests: list[ModelRequest] = []
        self._script = script
        self._default_line = then

    def can_search_web(self, search: ToolDefinition, *, has_other_tools: bool) -> bool:
        return True

    def reports_cost(self) -> bool:
        return True

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Record `request`, evaluate the next line, and emit its text and reasoning as deltas."""
        if pairing_error := describe_pairing_error(request.messages):
            raise ScriptError(f"A provider would refuse this request: {pairing_error}.")
        index = len(self.requests)
        self.requests.append(replace(request, memo={}))
        line: Any = self._script[index] if index < len(self._script) else self._default_line
        if line is None:
            raise ScriptError(
                f"Unexpected request {index + 1}: the script has {len(self._script)} lines. "
                f"Its last message: {request.messages[-1]!r:.500}"
            )
        if callable(line):
            line = line(request)
        if inspect.isawaitable(line):
            line = await line
        if isinstance(line, BaseException):
            raise line
        if not isinstance(line, ModelResponse):
            line = reply(*line) if isinstance(line, list | tuple) else reply(line)
        response: ModelResponse = line
        for part in response.message.parts:
            if isinstance(part, Text | Reasoning) and part.text:
                emit(TextDelta(part.text) if isinstance(part, Text) else ReasoningDelta(part.text))
        return response

    def assert_finished(self) -> None:
        """Raise `ScriptError` if any line of the script was not requested."""
        if unused := self._script[len(self.requests) :]:
            raise ScriptError(
                f"{len(unused)} script lines were never requested, starting with {unused[0]!r}."
            )


@contextmanager
def override(
    agent: Agent[Any, Any], *, model: Provider, store: StoreLocation = None
) -> Iterator[None]:
    """Substitute an agent's model and store for the duration of a `with` block.

    The override also applies to copies that `Agent.replace` makes within the block.

    Args:
        agent: The agent under test.
        model: The model for the agent and for all its delegates, handoff targets and reviewers.
        store: The store to use instead of the agent's. By default a new in-memory store.
    """
    active_override = Override(model, JournalCache(store))
    active_override.apply_to(agent)
    try:
        yield
    finally:
        active_override.revert_all()
