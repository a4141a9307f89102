"""Events emitted while a turn runs. Unlike journal records, they are not durable."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from turnkeep.messages import Outcome, Source, Usage
from turnkeep.results import TurnResult


class Event(Struct, frozen=True, tag=True):
    """The base class of all events."""


Emit = Callable[[Event], None]
"""A callback that receives each event of a turn."""


def discard_event(event: Event) -> None:
    """Do nothing. This is the `Emit` of a turn that has no observer."""


class TextDelta(Event, frozen=True, gc=False):
    """The model produced a fragment of its answer.

    Attributes:
        text: The new fragment.
    """

    text: str


class ReasoningDelta(Event, frozen=True, gc=False):
    """The model produced a fragment of its reasoning.

    Attributes:
        text: The new fragment.
    """

    text: str


class ToolCallDelta(Event, frozen=True, gc=False):
    """The model produced a fragment of a tool call.

    Attributes:
        index: The index of the call in the response.
        tool: The name of the tool.
        arguments: The new fragment of the JSON arguments.
        call_id: The provider's id for the call, or `""`. The journal replaces an id that is not
            unique or not valid for every provider.
    """

    index: int
    tool: str
    arguments: str
    call_id: str = ""


class PartialOutput(Event, frozen=True):
    """A typed answer has grown. Each event replaces the previous one.

    Attributes:
        value: The answer so far as a JSON value, which is not validated. Fields may be missing, and
            the last string may be incomplete.
    """

    value: Any


class ToolCallStarted(Event, frozen=True):
    """A tool call passed the gate and started.

    Attributes:
        call_id: The id of the tool call.
        tool: The name of the tool.
        args: The arguments that the tool runs with.
    """

    call_id: str
    tool: str
    args: dict[str, Any]


class ToolProgress(Event, frozen=True):
    """A running tool reported output.

    Attributes:
        call_id: The id of the tool call.
        tool: The name of the tool.
        text: The new output.
    """

    call_id: str
    tool: str
    text: str


class ToolCallFinished(Event, frozen=True):
    """A tool call has a result. For a call that never started, this is the only event.

    Attributes:
        call_id: The id of the tool call.
        tool: The name of the tool.
        outcome: How the call ended.
        content: The text of the result.
        data: The `ToolOutput.data` of the result, which the model does not see.
        taint: The sources of untrusted content in the result.
    """

    call_id: str
    tool: str
    outcome: Outcome
    content: str
    data: Any = None
    taint: tuple[str, ...] = ()


class WebSearchStarted(Event, frozen=True):
    """The provider started a web search or another hosted tool, which taints the conversation."""


class WebSearchFinished(Event, frozen=True):
    """A web search that the provider ran has a result.

    Attributes:
        queries: The queries, if they are in this response.
        sources: The pages that were found.
        error: The provider's code for a failed search, or `""`.
    """

    queries: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    error: str = ""


class UsageReported(Event, frozen=True):
    """A model call finished.

    Attributes:
        model: The name of the model.
        usage: The usage of this call.
        total: The usage of the turn so far.
    """

    model: str
    usage: Usage
    total: Usage


class RetryScheduled(Event, frozen=True):
    """A model call failed and will be retried.

    Attributes:
        attempt: The number of the next attempt, from 1. A fallback model shares its attempt.
        delay: The time until the retry, in seconds.
        kind: The `ModelError.kind` of the failure.
        message: The error message.
        model: The name of the model that will be called next.
        discard: The number of trailing characters of streamed text to remove from the display.
    """

    attempt: int
    delay: float
    kind: str
    message: str
    model: str
    discard: int = 0


class ReviewStarted(Event, frozen=True):
    """A reviewer started.

    Attributes:
        stage: `"turn"` or `"terminal"`.
        reviewer: The name of the reviewer.
    """

    stage: str
    reviewer: str


class ReviewFinished(Event, frozen=True):
    """A reviewer returned its verdict.

    Attributes:
        stage: `"turn"` or `"terminal"`.
        reviewer: The name of the reviewer.
        verdict: `"approve"`, `"repair"` or `"reject"`.
        detail: The `detail` of the verdict.
    """

    stage: str
    reviewer: str
    verdict: str
    detail: Any = None


class AnswerSentBack(Event, frozen=True):
    """The answer failed output validation, and the model will try again.

    Attributes:
        diagnosis: The validation error that the model receives.
        discard: The number of trailing characters of streamed text to remove from the display.
    """

    diagnosis: str
    discard: int = 0


class AgentChanged(Event, frozen=True):
    """A handoff passed the conversation to another agent.

    Attributes:
        agent: The name of the new agent.
    """

    agent: str


class ContextCompacted(Event, frozen=True):
    """Compaction shortened the model's context.

    Attributes:
        tokens_before: The estimated size before compaction.
        tokens_after: The estimated size after compaction.
    """

    tokens_before: int
    tokens_after: int


class Notice(Event, frozen=True):
    """A warning for the user that does not stop the turn.

    Attributes:
        message: The text to show.
    """

    message: str


class DelegateEvent(Event, frozen=True):
    """An event from a delegate.

    Attributes:
        call_id: The id of the tool call that started the delegate.
        path: The names of the agents from the root to the delegate.
        event: The delegate's event.
    """

    call_id: str
    path: tuple[str, ...]
    event: Event


class TurnFinished[OutputT = str](Event, frozen=True):
    """The turn ended or paused. This is always the last event.

    Attributes:
        result: The result of the turn.
    """

    result: TurnResult[OutputT]


type AnyEvent[OutputT = str] = (
    TextDelta
    | ReasoningDelta
    | ToolCallDelta
    | PartialOutput
    | ToolCallStarted
    | ToolProgress
    | ToolCallFinished
    | WebSearchStarted
    | WebSearchFinished
    | UsageReported
    | RetryScheduled
    | ReviewStarted
    | ReviewFinished
    | AnswerSentBack
    | AgentChanged
    | ContextCompacted
    | Notice
    | DelegateEvent
    | TurnFinished[OutputT]
)
"""Any event that a stream yields. Narrowing to `TurnFinished` keeps the output type."""
