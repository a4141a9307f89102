"""`WorkflowContext`: the steps that a workflow's function can take."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, cast, overload

from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME, SLEEP_TOOL_NAME
from turnkeep.errors import StepDenied, StepFailed, StepResultInvalid, UsageError
from turnkeep.gate.types import AnyTool
from turnkeep.messages import Prompt
from turnkeep.runtime.agent import Agent
from turnkeep.tools.deferred import Deferred, Sleep
from turnkeep.tools.definition import Tool
from turnkeep.tools.types import ToolOutput
from turnkeep.turn.builtin_tools import BuiltinTool
from turnkeep.turn.context import TurnContext
from turnkeep.workflows.function_task import FunctionTask
from turnkeep.workflows.retries import list_retried_call_ids
from turnkeep.workflows.round_trip import select_lossless_text
from turnkeep.workflows.steps import restore_arguments
from turnkeep.workflows.values import (
    ResultDecoder,
    contains_media,
    create_result_decoder,
    decode_result,
    encode_value,
)


class WorkflowContext[DepsT = Any]:
    """The first argument of a workflow's function. Each method is one recorded step.

    A step that has already finished returns its recorded result, and does not run again. Steps
    that are awaited together, as with `asyncio.gather`, run concurrently. The runtime creates
    the context; `WorkflowContext[MyDeps]` declares the type of `deps`.

    Attributes:
        deps: The `deps` value of the run.
        conversation_id: The id of the conversation.
        turn_id: The id of the turn.
        owner: The owner (tenant) of the conversation, or None if it has none.
    """

    def __init__(self, ctx: TurnContext, function_task: FunctionTask) -> None:
        self.deps: DepsT = ctx.deps
        self.conversation_id: str = ctx.journal.key.id
        self.turn_id: str = ctx.state.root_turn.started.id
        self.owner: str | None = ctx.journal.key.owner or None
        self._ctx = ctx
        self._retried_call_ids = frozenset(list_retried_call_ids(ctx))
        self._function_task = function_task

    @overload
    async def call_tool[R](self, tool: Callable[..., Awaitable[R]], /, **arguments: Any) -> R: ...
    @overload
    async def call_tool(
        self, tool: str | Callable[..., Deferred | ToolOutput], /, **arguments: Any
    ) -> Any: ...
    @overload
    async def call_tool[R](self, tool: Callable[..., R], /, **arguments: Any) -> R: ...
    async def call_tool(self, tool: str | Callable[..., Any], /, **arguments: Any) -> Any:
        """Call a tool through the gate, and return its result as the tool's return type.

        The workflow pauses while the call waits for approval, a deferred result or a decision on
        its unknown outcome.

        Args:
            tool: One of the workflow's `tools`, or its name, as for a tool of a toolset.
            arguments: The tool's arguments. They are recorded as JSON.

        Raises:
            StepDenied: The call was denied, and did not run.
            StepFailed: The tool raised an exception, or `arguments` are invalid.
            StepResultInvalid: The tool ran, but its result is withheld or has another type.
            UsageError: The workflow has no such tool, or an argument cannot be recorded.
        """
        declared_tool = self._find_tool(tool)
        decode = create_result_decoder(declared_tool).decode
        return await self._run_step(declared_tool.name, declared_tool.name, arguments, decode)

    async def run_agent[OutputT](self, agent: Agent[OutputT, Any], prompt: object) -> OutputT:
        """Delegate a task to an agent or to another workflow, and return its typed output.

        Args:
            agent: One of the workflow's `delegates`.
            prompt: The task. A value other than a string is sent as JSON.

        Raises:
            StepDenied: The delegation was denied.
            StepFailed: The agent stopped, or its answer was rejected.
            StepResultInvalid: The answer is withheld, or was recorded for another output type.
            UsageError: `agent` is not a delegate, or `prompt` cannot be recorded.
        """
        name = getattr(agent, "name", agent)
        if not (isinstance(name, str) and (spec := self._ctx.spec.delegates.get(name))):
            raise UsageError(
                f"Workflow {self._ctx.spec.name!r} has no delegate {name!r:.80}. "
                "Add the agent to delegates=."
            )
        if contains_media(prompt):
            raise UsageError("prompt cannot contain Media. Give the agent a tool that returns it.")
        task: object = spec.encode_prompt(cast("Prompt", prompt))
        task = task if isinstance(task, str) else encode_value("prompt", task)
        decode = partial(decode_result, spec.output.adapter)
        output: OutputT = await self._run_step(
            name, DELEGATE_TOOL_NAME, {"target": name, "task": task}, decode
        )
        return output

    async def sleep_until(self, until: datetime) -> None:
        """Pause the workflow until a time. It holds no process while it waits.

        Args:
            until: A timezone-aware time. Once the step is recorded, its time no longer changes,
                so it may be computed from `datetime.now`.

        Raises:
            UsageError: `until` is not a timezone-aware `datetime`.
        """
        arguments = {"until": Sleep(until).until.isoformat()}
        await self._run_step("sleep_until", SLEEP_TOOL_NAME, arguments, lambda result: None)

    def _find_tool(self, tool: str | Callable[..., Any]) -> AnyTool:
        """Return the workflow's tool for `tool`: a `Tool`, its function or its name."""
        tools = self._ctx.tools
        if isinstance(tool, str | Tool):
            name = tool if isinstance(tool, str) else tool.name
        else:
            names = (item.name for item in tools.values() if item.function == tool)
            name = next(names, None) or getattr(tool, "__name__", repr(tool))
        declared_tool = tools.get(name)
        if declared_tool is None or isinstance(declared_tool, BuiltinTool):
            raise UsageError(
                f"Workflow {self._ctx.spec.name!r} has no tool {name!r:.80}. Add it to tools=."
            )
        return declared_tool

    async def _run_step(
        self, step_name: str, tool_name: str, arguments: dict[str, Any], decode: ResultDecoder
    ) -> Any:
        """Request a call, and return its decoded result. Errors name it `step_name`."""
        description = f"An argument of {step_name}"
        text = select_lossless_text(
            description,
            arguments,
            encode_value(description, arguments),
            lambda text: restore_arguments(self._ctx.tools[tool_name], text),
        )
        result = await self._function_task.request_step(tool_name, text)
        while result.call_id in self._retried_call_ids:
            result = await self._function_task.request_step(tool_name, text)
        if result.outcome != "ran":
            error_type = StepDenied if result.outcome == "denied" else StepFailed
            raise error_type(step_name, result.call_id, result.content)
        if not result.value_format:
            wait = self._ctx.state.deferred_calls.get(result.call_id)
            if tool_name == SLEEP_TOOL_NAME or (wait and wait.is_timer):
                return None
            raise StepResultInvalid(step_name, result.call_id, result.content)
        try:
            return decode(result)
        except ValueError as error:
            raise StepResultInvalid(step_name, result.call_id, str(error)) from None
