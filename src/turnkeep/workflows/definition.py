"""The `@workflow` decorator, and the `Agent` that it returns."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Unpack, cast, overload

from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.tool_names import SLEEP_TOOL_NAME
from turnkeep._internal.validation import validate_callable
from turnkeep.agent_options import AgentOptions, parse_agent_options
from turnkeep.errors import UsageError
from turnkeep.options import RunOptions
from turnkeep.policy.limits import Limits
from turnkeep.results import TurnResult
from turnkeep.runtime.agent import Agent
from turnkeep.runtime.turn_stream import TurnStream
from turnkeep.stores import StoreLocation
from turnkeep.tools.deferred import Sleep
from turnkeep.tools.definition import tool
from turnkeep.workflows.model import WorkflowModel

_MODEL_OPTIONS = frozenset(
    {
        "compaction",
        "context_builder",
        "handoffs",
        "instructions",
        "max_result_chars",
        "model",
        "output",
        "planner",
        "retries",
        "steps",
        "terminal_review",
        "turn_review",
    }
)


@tool(name=SLEEP_TOOL_NAME, effect="read", needs=())
async def _sleep_until(until: str) -> Sleep:
    """Wait until a time."""
    return Sleep(datetime.fromisoformat(until))


class Workflow[OutputT = Any, DepsT = Any](Agent[OutputT, DepsT]):
    """An `Agent` whose steps are chosen by a function. `@workflow` creates it.

    Wherever an agent takes a prompt, a workflow takes a value of its input type, or its JSON text.
    """

    async def run(
        self, prompt: Any = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Run the function in a new conversation, until it ends or pauses.

        Args:
            prompt: The function's input. Omit it if the function takes none.
            options: See `RunOptions`.

        Raises:
            UsageError: `prompt` does not match the input type. Nothing is recorded.
        """
        return await super().run(prompt, **options)

    def run_sync(
        self, prompt: Any = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Call `run` from synchronous code, and block until the turn ends or pauses.

        Args:
            prompt: The function's input.
            options: See `RunOptions`.
        """
        return super().run_sync(prompt, **options)

    def stream(
        self, prompt: Any = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnStream[OutputT]:
        """Return the events of `run` as a stream. The turn starts at the first read.

        Args:
            prompt: The function's input.
            options: See `RunOptions`.
        """
        return super().stream(prompt, **options)

    def replace(self, **changes: Any) -> Workflow[OutputT, DepsT]:
        """Return a copy with some options changed. By default it shares this workflow's store.

        Args:
            changes: Options of `@workflow` that replace this workflow's.
        """
        copy = super().replace(**_normalize_options(self.models[0], self.name, changes))
        copy.__class__ = Workflow  # `Agent.replace` does not call a subclass's constructor.
        return cast("Workflow[OutputT, DepsT]", copy)


def _normalize_options(model: object, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with the timer tool added. Raises `UsageError` if one needs a model."""
    for option in sorted(_MODEL_OPTIONS & options.keys()):
        raise UsageError(
            f"Workflow {name} has no model, so {option}= cannot take effect. "
            "Set it on the agents in delegates=."
        )
    validate_option_names("workflow", options, ("store", *AgentOptions.__annotations__))
    _, parsed = parse_agent_options(model, dict(options))
    if any(hook.event == "stop" for hook in parsed.get("hooks", ())):
        raise UsageError(f"Workflow {name} has no model that a `stop` hook could send back.")
    # Parsing consumes an iterator, so the parsed lists replace the given ones.
    normalized = {option: parsed.get(option) for option in options}
    if "tools" in options:
        normalized["tools"] = [*parsed["tools"], _sleep_until]
    if "limits" in options:
        normalized["limits"] = parsed.get("limits", Limits(model_turns=None))
    return normalized


@overload
def workflow[OutputT](
    function: Callable[..., Awaitable[OutputT]],
    /,
    *,
    store: StoreLocation = None,
    **options: Unpack[AgentOptions[Any]],
) -> Workflow[OutputT]: ...
@overload
def workflow[OutputT](
    *, store: StoreLocation = None, **options: Unpack[AgentOptions[Any]]
) -> Callable[[Callable[..., Awaitable[OutputT]]], Workflow[OutputT]]: ...
def workflow(
    function: Callable[..., Any] | None = None, /, *, store: StoreLocation = None, **options: Any
) -> Any:
    """Turn an async function into a durable `Workflow`, named after the function.

    On resume the function runs again from the top, and finished steps return their recorded
    results. It must therefore request the same steps each time, and leave side effects to tools.

    Args:
        function: Takes a `WorkflowContext` and at most one input. Its annotations define the types
            of the input and of the output.
        store: A SQLite path, a `postgresql://` URL, a `Store`, or None for memory.
        options: See `AgentOptions`. By default there is no limit on model turns.

    Returns:
        The `Workflow`, or a decorator that creates it if `function` is omitted.

    Raises:
        UsageError: `function` has another signature, or an option applies only to a model.
    """
    if function is None:
        return partial(workflow, store=store, **options)
    model = WorkflowModel(validate_callable("function", function))
    defaults = {
        "name": model.function_name,
        "description": inspect.getdoc(function) if inspect.isroutine(function) else None,
        "tools": None,
        "limits": None,
    }
    normalized = _normalize_options(model, model.function_name, defaults | options)
    return Workflow(model, store=store, output=model.output, **normalized)
