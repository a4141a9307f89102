"""The keyword options of `Agent`, and their validation."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal, Protocol, TypedDict

from turnkeep._internal.callbacks import MaybeAsync
from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.validation import (
    validate_callable,
    validate_choice,
    validate_flag,
    validate_number,
    validate_type,
)
from turnkeep.errors import UsageError
from turnkeep.gate.deciders import Decider, Mode
from turnkeep.gate.hooks import Hook
from turnkeep.gate.rules import Rules
from turnkeep.models.base import Provider
from turnkeep.models.model import Model
from turnkeep.policy.capabilities import ALL_CAPABILITIES, Capability, parse_capabilities
from turnkeep.policy.limits import Budget, Limits
from turnkeep.prompt.builder import ContextBuilder
from turnkeep.results import TurnResult
from turnkeep.tools.definition import Tool, find_converter_name
from turnkeep.tools.toolset import Toolset
from turnkeep.turn.context import TurnStep
from turnkeep.turn.output import Output
from turnkeep.turn.spec import AgentSpec, Retries
lazy from turnkeep.journal.seals import SigningKey
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.turn.review_types import ReviewFunction

type _ContextManager[T] = AbstractContextManager[T] | AbstractAsyncContextManager[T]
type _DepsSource[T] = MaybeAsync[_ContextManager[T] | T] | Iterator[T] | AsyncIterator[T]


class AnyAgent(Protocol):
    """An `Agent` with any output type and any deps type.

    Attributes:
        name: The agent's name.
        models: Its fallback chain.
        output: Its output contract.
        options: Its normalized `AgentOptions`.
    """

    name: str
    models: tuple[Provider, ...]
    output: Output[Any]
    options: dict[str, Any]


class Review:
    """A list of reviewers, which are called in order until one does not approve.

    A response that awaits review records its reviewers' names. If one is renamed before the turn
    resumes, the turn fails.

    Args:
        reviewers: Functions or `Agent`s, or sequences of them.
        max_repairs: How many times in one turn a response may be sent back for repair.
        scope: For turn review, `"plans"` reviews only responses with tool calls, and `"all"`
            reviews every response.
        stream_unreviewed: Stream text as it is generated, before it has passed review.
        timeout: The timeout for one reviewer, in seconds.
    """

    def __init__(
        self,
        *reviewers: ReviewFunction | AnyAgent | Sequence[ReviewFunction | AnyAgent],
        max_repairs: int = 2,
        scope: Literal["plans", "all"] = "plans",
        stream_unreviewed: bool = False,
        timeout: float = 600,
    ) -> None:
        self.reviewers = [
            reviewer
            for group in reviewers
            for reviewer in (group if isinstance(group, Sequence) else [group])
        ]
        if not self.reviewers or not all(
            callable(reviewer) or _is_agent(reviewer) for reviewer in self.reviewers
        ):
            raise UsageError(
                "A Review needs one or more reviewers, each a function or an Agent, "
                f"got {reviewers!r:.80}."
            )
        self.scope = validate_choice("Review.scope", scope, ("plans", "all"))
        self.max_repairs = validate_number("Review.max_repairs", max_repairs)
        self.timeout = validate_number("Review.timeout", timeout)
        self.stream_unreviewed = validate_flag(
            "Review.stream_unreviewed", stream_unreviewed, optional=True
        )


class AgentOptions[DepsT = Any](TypedDict, total=False):
    """The keyword arguments of `Agent`.

    An agent's restrictions also apply to its delegates and handoff targets: `limits`, `budget`,
    `rules`, `hooks`, `capabilities`, `redact`, `approval_ttl` and `trusts_grant`. For `decider`,
    `planner`, `on_pause`, `deps_factory` and `signing_key`, only the agent that started the turn
    counts.

    Attributes:
        name: Identifies the agent in the journal, for `recover()` and `key=`. Agents that share a
            store need different names. Without one, the agent is identified by its configuration.
        description: Tells agents that can delegate or hand off to this one what it is for.
        instructions: The system prompt: text, or a function of the turn's deps.
        tools: Functions, `Tool`s and `Toolset`s.
        limits: The limits of each turn.
        retries: How a failed model call is retried.
        steps: Custom stages of the loop, which run before each model call and each answer.
        context_builder: Builds each model request from the journal.
        rules: Deny, ask and allow rules for tool calls.
        hooks: Functions that run at events of a conversation, a turn or a tool call.
        capabilities: What calls may do without approval, while the conversation is not tainted.
        redact: Applied to tool output before it is recorded or shown.
        max_result_chars: A longer tool result is truncated for the model, and kept whole in the
            journal. The default is 32,000.
        compaction: Whether to shorten the model's context window as it fills. The default is True.
        turn_review: Reviews a response before its tool calls run.
        terminal_review: Reviews the final answer before the turn completes.
        delegates: Agents to which the model can delegate a task.
        handoffs: Agents, or names, to which the model can hand off the conversation. A name that
            no agent of the team has ends the turn with the status `handoff`.
        budget: A token or cost limit that is shared across conversations.
        approval_ttl: Seconds after which an unanswered approval counts as denied.
        allow_self_approval: Whether whoever requested a turn may approve its calls. The default is
            True. With False, which also binds delegates and handoff targets, a turn needs `by=`.
        trusts_grant: An additional check that a grant must pass each time it is used.
        planner: Lets calls that the user's request authorizes run after taint, without a question.
            It is the model that lists those calls, or True for the agent's own.
        decider: Answers approvals in this process, instead of pausing the turn.
        on_pause: Called with the `TurnResult` of each pause, at least once.
        deps_factory: Builds deps from the turn's stored `context`. If it is or returns a context
            manager, that is entered for each run, and exited when the run pauses or ends.
        signing_key: Seals the journal at each pause and at the end of each turn.
    """

    name: str
    description: str
    instructions: str | Callable[[DepsT], MaybeAsync[str]]
    tools: Iterable[Callable[..., Any] | Toolset]
    limits: Limits
    retries: Retries
    steps: Iterable[TurnStep]
    context_builder: ContextBuilder
    rules: Rules | None
    hooks: Iterable[Hook]
    capabilities: Iterable[Capability]
    redact: Callable[[str], str] | None
    max_result_chars: int
    compaction: bool
    turn_review: Review | ReviewFunction | AnyAgent | None
    terminal_review: Review | ReviewFunction | AnyAgent | None
    delegates: Iterable[AnyAgent]
    handoffs: Iterable[AnyAgent | str]
    budget: Budget | None
    approval_ttl: float | None
    allow_self_approval: bool
    trusts_grant: Callable[[Grant], MaybeAsync[bool]] | None
    planner: bool | str | Provider | Sequence[str | Provider] | None
    decider: Decider | Mode | None
    on_pause: Callable[[TurnResult[Any]], object] | None
    deps_factory: Callable[[Any], _DepsSource[DepsT]] | _ContextManager[DepsT] | None
    signing_key: SigningKey | None


def _is_agent(value: object) -> bool:
    return isinstance(getattr(value, "spec", None), AgentSpec)


_OPTION_TYPES: Mapping[str, type] = frozendict(
    limits=Limits,
    retries=Retries,
    context_builder=ContextBuilder,
    rules=Rules,
    budget=Budget,
    signing_key=SigningKey,
)
_CALLABLE_OPTIONS = frozenset({"redact", "on_pause", "trusts_grant"})
# For each list option, a description of its items and a predicate that accepts them.
_LIST_OPTIONS: Mapping[str, tuple[str, Callable[[Any], bool]]] = frozendict(
    tools=(
        "functions, Tools or Toolsets",
        # `Tool` rejects the tool of another runtime with the name of its converter.
        lambda item: callable(item) or isinstance(item, Toolset) or bool(find_converter_name(item)),
    ),
    steps=("TurnSteps", lambda item: isinstance(item, TurnStep)),
    hooks=("Hooks", lambda item: isinstance(item, Hook)),
    delegates=("Agents", _is_agent),
    handoffs=("Agents or names", lambda item: _is_agent(item) or isinstance(item, str)),
)


def parse_agent_options(
    model: Any, arguments: dict[str, Any]
) -> tuple[tuple[Provider, ...], dict[str, Any]]:
    """Validate the arguments of `Agent`, and return its fallback chain and normalized options.

    An option that is None is omitted. `tools` and `capabilities` are always present.
    """
    validate_option_names("Agent", arguments, ("store", "output", *AgentOptions.__annotations__))
    models = _parse_models("model", model)
    options = {name: value for name, value in arguments.items() if value is not None}
    for name, value in options.items():
        if name in _OPTION_TYPES:
            validate_type(name, value, _OPTION_TYPES[name])
        elif name in _CALLABLE_OPTIONS:
            validate_callable(name, value)
        elif name == "planner" and not isinstance(value, bool):
            options[name] = _parse_models(name, value)
        elif name == "deps_factory":
            _validate_deps_factory(value)
        elif name in _LIST_OPTIONS:
            options[name] = _parse_list_option(name, value)
    validate_flag("compaction", options.get("compaction", True))
    validate_flag("allow_self_approval", options.get("allow_self_approval", True))
    validate_number("approval_ttl", options.get("approval_ttl"), optional=True)
    validate_number("max_result_chars", options.get("max_result_chars"), minimum=1, optional=True)
    options["tools"] = [
        tool if isinstance(tool, Tool | Toolset) else Tool(tool)
        for tool in options.get("tools", ())
    ]
    options["capabilities"] = parse_capabilities(options.get("capabilities", ALL_CAPABILITIES))
    return models, options


def _parse_models(name: str, value: Any) -> tuple[Provider, ...]:
    """Return the fallback chain that `value`, the argument `name`, describes."""
    chain = value if isinstance(value, list | tuple) else [value]
    models = tuple(Model(item) if isinstance(item, str) else item for item in chain)
    if not models or not all(isinstance(item, Provider) for item in models):
        raise UsageError(
            f"{name} must be 'PREFIX:NAME', a Provider or a list of them, got {value!r:.80}."
        )
    return models


def _validate_deps_factory(value: object) -> None:
    """Raise `UsageError` unless `value` is a function or a reusable context manager."""
    if not isinstance(value, AbstractContextManager | AbstractAsyncContextManager):
        validate_callable("deps_factory", value)
    elif isinstance(getattr(value, "gen", None), Generator | AsyncGenerator):
        raise UsageError(
            "deps_factory is the result of a @contextmanager function, which can be entered only "
            "once. Pass the function itself."
        )


def _parse_list_option(name: str, value: object) -> list[Any]:
    """Return the items of the list option `name`. Raise `UsageError` if any is not valid."""
    expected, is_valid = _LIST_OPTIONS[name]
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a list of {expected}, got {value!r:.80}.")
    items = list(value)
    for item in items:
        if not is_valid(item):
            raise UsageError(f"{name} must contain only {expected}, got {item!r:.80}.")
    return items
