"""The immutable configuration that the loop runs: an agent's spec, and a run's options."""

import random
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import and_
from typing import Any, Protocol, cast

from msgspec import Struct

from turnkeep._internal.validation import validate_number
from turnkeep.errors import ModelError
from turnkeep.gate.deciders import Decider
from turnkeep.gate.policy import Policy
from turnkeep.gate.types import AnyTool
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.seals import SigningKey
from turnkeep.journal.state import Branch
from turnkeep.messages import Message, Prompt, Value
from turnkeep.models.base import Provider
from turnkeep.policy.limits import Limits
from turnkeep.prompt.builder import ContextBuilder
from turnkeep.tools.toolset import Toolset
from turnkeep.turn.branch_cache import RefusedInput
from turnkeep.turn.output import Output
from turnkeep.turn.review_types import ReviewFunction

_DEFAULT_LIMITS = Limits()
DEFAULT_AGENT_NAME = "agent"


class Retries(Value, frozen=True):
    """The retry policy for failed model calls: exponential backoff with jitter.

    A server's `Retry-After` header replaces the computed delay.

    Attributes:
        attempts: The maximum number of attempts, including the first.
        first_delay: The upper bound of the first delay, in seconds. It doubles with each attempt.
        max_delay: The upper bound of any computed delay, in seconds.
        max_wait: The longest `Retry-After` to wait for, in seconds. With a longer one, the turn
            fails at once and can be resumed later.
    """

    attempts: int = 5
    first_delay: float = 0.5
    max_delay: float = 30
    max_wait: float = 120

    def __post_init__(self) -> None:
        validate_number("Retries.attempts", self.attempts, minimum=1)
        for name in ("first_delay", "max_delay", "max_wait"):
            validate_number(f"Retries.{name}", getattr(self, name))

    def delay(self, attempt: int, error: ModelError) -> float | None:
        """Return the seconds to wait before the next attempt, or None if there must be none.

        Args:
            attempt: The number of the attempt that failed, from 1.
            error: The error with which it failed.
        """
        if attempt >= self.attempts or not error.retryable:
            return None
        if error.retry_after is not None:
            return error.retry_after if error.retry_after <= self.max_wait else None
        max_seconds = min(self.max_delay, self.first_delay * 2.0 ** min(attempt - 1, 30))
        return random.uniform(max_seconds / 2, max_seconds)


class Step(Protocol):
    """The methods of `TurnStep`. `ctx` is a `TurnContext`, whose module imports this one."""

    async def before_model(self, ctx: Any) -> None: ...
    async def before_answer(self, ctx: Any) -> str | None: ...


class WorkflowProvider(Provider):
    """A workflow's function, in the position of an agent's model."""

    @abstractmethod
    def encode_prompt(self, prompt: Any) -> Prompt:
        """Return `prompt`, which may be a value of the input type, as text and media."""

    @abstractmethod
    def parse_input(self, message: Message) -> object:
        """Return the input that `message` holds. Raises `UsageError` if it is not valid."""

    @abstractmethod
    def encode_result(self, source: AnyTool | Output[Any], value: object, text: str) -> str:
        """Return the JSON text to record for `value`, by default `text`.

        `source` is the tool that returned `value`, or the contract of the delegate that did.

        Raises `UsageError` if no text restores `value`.
        """

    @abstractmethod
    def get_result_schema(self, tool: AnyTool) -> dict[str, Any] | None:
        """Return the JSON Schema of the return annotation of `tool`, or None if it has none."""

    @abstractmethod
    def accepts_result(self, tool: AnyTool, result: ToolFinished) -> bool:
        """Return whether the value of `result` converts to the return annotation of `tool`."""

    @abstractmethod
    async def run_turn(self, ctx: Any) -> None:
        """Run the function with the agent loop of the `TurnContext` `ctx`."""


class PlannerProtocol(Protocol):
    """The members of `Planner`, whose module imports this one. `ctx` is a `TurnContext`."""

    spec: AgentSpec

    async def ensure_plan(self, ctx: Any) -> None: ...


class ReviewSpec(Struct, frozen=True, eq=False):
    """The resolved `Review` of one stage.

    Attributes:
        reviewers: The reviewers by unique name, in the order in which they run.
        every_response: Whether turn review also covers responses without tool calls.
    """

    reviewers: Mapping[str, ReviewFunction | AgentSpec]
    max_repairs: int
    every_response: bool
    stream_unreviewed: bool
    timeout: float


class AgentSpec(Struct, frozen=True, eq=False, kw_only=True):
    """An agent's options, resolved into the form that the loop runs.

    Attributes:
        limits: None if the agent sets no limits.
        reviews: The reviews by stage.
        handoffs: The handoff targets by name. A target of None is routed by the caller.
        workflow: The function that replaces the model, if the agent is a workflow.
        refusals: The refusals that all conversations share. Only this field is mutable.
        has_explicit_name: Whether the agent was given a `name`.
        fingerprint: A digest of the configuration, which identifies an agent that has no name.
    """

    name: str
    description: str
    models: tuple[Provider, ...]
    instructions: str | Callable[[Any], Any]
    tools: Mapping[str, AnyTool]
    toolsets: tuple[Toolset, ...]
    output: Output[Any]
    limits: Limits | None
    retries: Retries
    steps: tuple[Step, ...]
    builder: ContextBuilder
    policy: Policy
    max_result_chars: int
    reviews: Mapping[str, ReviewSpec]
    delegates: Mapping[str, AgentSpec]
    handoffs: Mapping[str, AgentSpec | None]
    workflow: WorkflowProvider | None
    refusals: list[tuple[str, RefusedInput]] = []

    # The loop reads the remaining fields from the root agent only.
    decider: Decider | None
    planner: PlannerProtocol | None
    on_pause: Callable[[Any], Any] | None
    deps_factory: Any
    signing_key: SigningKey | None
    has_explicit_name: bool
    fingerprint: str

    @property
    def recorded_fingerprint(self) -> str:
        """`fingerprint` if the agent has the default name, which does not identify it, or `""`."""
        return self.fingerprint if self.name == DEFAULT_AGENT_NAME else ""

    @property
    def effective_limits(self) -> Limits:
        """`limits`, or the defaults if the agent sets none."""
        return _DEFAULT_LIMITS if self.limits is None else self.limits

    def encode_prompt(self, prompt: Prompt | None) -> Prompt:
        """Return `prompt`, as JSON text if it is a value of a workflow's input type."""
        return self.workflow.encode_prompt(prompt) if self.workflow else cast("Prompt", prompt)

    def list_delete_callbacks(self) -> list[Callable[[str | None, str], object]]:
        """Return each distinct `on_delete` function of the tools of all reachable agents."""
        tools = [tool for spec in self.list_reachable_agents() for tool in spec.tools.values()]
        return list(dict.fromkeys(tool.on_delete for tool in tools if tool.on_delete))

    def list_reachable_agents(self, *, handoffs_only: bool = False) -> list[AgentSpec]:
        """Return this agent, then each agent that its turns can transitively reach.

        These are handoff targets and, unless `handoffs_only`, delegates, reviewers and planners.
        """
        reachable = [self]
        for spec in reachable:
            neighbors: list[object] = [*spec.handoffs.values()]
            if not handoffs_only:
                neighbors += [*spec.delegates.values(), spec.planner and spec.planner.spec]
                neighbors += (
                    reviewer
                    for review in spec.reviews.values()
                    for reviewer in review.reviewers.values()
                )
            for neighbor in neighbors:
                if isinstance(neighbor, AgentSpec) and neighbor not in reachable:
                    reachable.append(neighbor)
        return reachable

    def resolve_handoff_chain(self, branch: Branch) -> list[AgentSpec]:
        """Return this agent, the agents through which `branch` was handed off, and the active one.

        If the active agent is no longer a handoff target, the result is this agent alone.
        """
        if not branch.handoff_chain:
            return [self]
        targets_by_name = {
            spec.name: spec for spec in self.list_reachable_agents(handoffs_only=True)[1:]
        }
        names = (*branch.handoff_chain, branch.agent) if branch.agent in targets_by_name else ()
        return [self, *(targets_by_name[name] for name in names if name in targets_by_name)]


def intersect_policies(specs: Iterable[AgentSpec]) -> Policy:
    """Return the policy that applies the restrictions of every agent in `specs`."""
    return reduce(and_, [spec.policy for spec in specs])


class TurnOptions(Struct, frozen=True, kw_only=True):
    """The options of one run of a turn. `RunOptions` describes the public ones.

    Attributes:
        automatic: Whether recovery, not a caller, is resuming the turn.
        one_model_turn: Whether to stop, resumably, after one model turn.
        only_file: If set, the only `path` argument that a tool call may have.
        on_started: Called with the turn's ID once the start or resumption is durable and the claim
            is held.
    """

    unattended: bool = False
    deps: Any = None
    allowed_tools: tuple[str, ...] | None = None
    reminder: str = ""
    strict: bool = False
    should_cancel: Callable[[], bool] | None = None
    context: Any = None
    key: str | None = None
    supersede: bool = False
    untrusted: bool | str = False
    by: str = ""
    replaces: str | None = None
    note: str = ""
    untrusted_note: bool | str = False
    automatic: bool = False
    one_model_turn: bool = False
    only_file: str = ""
    on_started: Callable[[str], None] | None = None
