"""The built-in tool with which an agent delegates a task to another agent."""

import asyncio
from collections.abc import Mapping
from typing import Any

from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import UsageError
from turnkeep.gate.types import ResolvedCall
from turnkeep.journal import phases
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import CallState
from turnkeep.prompt.delimiters import wrap_in_tag
from turnkeep.turn.builtin_tools import BuiltinTool, format_agent_list
from turnkeep.turn.child_turns import run_child_turn
from turnkeep.turn.context import TurnContext
from turnkeep.turn.loop import run_agent_loop
from turnkeep.turn.output import Output
from turnkeep.turn.tool_results import filter_and_record_result


def build_delegate_tool(descriptions: Mapping[str, str]) -> BuiltinTool:
    """Return the delegation tool for the agents in `descriptions`, a map of name to description."""
    return BuiltinTool(
        DELEGATE_TOOL_NAME,
        "Give a task to another agent and get its answer. It sees only what you pass. "
        f"Several calls run side by side. The agents:\n{format_agent_list(descriptions)}",
        {
            "target": {"type": "string", "enum": list(descriptions)},
            "task": {"type": "string", "minLength": 1},
            "context": {"type": "string", "description": "What it needs to know."},
            "result_schema": {"type": "object", "description": "A JSON Schema for the answer."},
        },
        ["target", "task"],
        _run_delegate,
    )


async def _run_delegate(ctx: TurnContext, call_state: CallState, call: ResolvedCall) -> None:
    """Start or resume the delegate's turn. The call gets a result unless that turn pauses."""
    args: dict[str, Any] = call.args
    spec = ctx.spec.delegates[args["target"]]
    try:
        output = _resolve_delegate_output(spec.output, args.get("result_schema"))
    except UsageError as error:
        return ctx.writer.record_result(
            call_state, ToolFinished(call_state.call.id, "failed", f"Not run: {error}")
        )
    prompt = args["task"]
    if args.get("context"):
        prompt += f"\n\n{wrap_in_tag('context', args['context'])}"
    ctx.delegate_semaphore = ctx.delegate_semaphore or asyncio.Semaphore(
        min(ancestor.limits.fan_out for ancestor in ctx.lineage())
    )
    async with ctx.delegate_semaphore:
        child = await run_child_turn(
            ctx,
            call_state.call.id,
            spec,
            role="delegate",
            prompt=prompt,
            output=output,
            agent_loop=run_agent_loop,
        )
    if not child.turn.is_active:
        result = _build_delegate_result(call_state, child)
        if ctx.is_workflow and result.outcome == "ran":
            _store_answer(ctx, child, result)
        await filter_and_record_result(ctx, call_state, call, result)
    return None


def _store_answer(ctx: TurnContext, child: TurnContext, result: ToolFinished) -> None:
    """Set `result` to the answer of `child` as a step's value, or to the reason for refusal."""
    output, phase, workflow = child.agent.output, child.turn.phase, ctx.spec.workflow
    if not (output.schema and workflow and isinstance(phase, phases.Completed)):
        result.value_format = "text"
        return
    value = output.parse(phase.response.text, child.turn.summary.answer_defaults)
    try:
        result.content = workflow.encode_result(output, value, result.content)
        result.value_format = "json"
    except UsageError as error:
        result.content = str(error)


def _resolve_delegate_output(
    declared_output: Output[Any], result_schema: dict[str, Any] | None
) -> Output[Any]:
    """Return `declared_output`, or a contract for the `result_schema` that the model passed.

    Raises `UsageError` if the schema is invalid, or the delegate has its own schema or validators.
    """
    if not result_schema:
        return declared_output
    if declared_output.schema or declared_output.validators:
        raise UsageError("This agent has its own form of answer. Leave result_schema out.")
    return Output(
        result_schema,
        require_tools=declared_output.require_tools,
        max_repairs=declared_output.max_repairs,
    )


def _build_delegate_result(call_state: CallState, child: TurnContext) -> ToolFinished:
    """Return the result of a delegation whose `child` turn has ended.

    The result carries the child's taint only if it can contain text that the child wrote.
    """
    phase = child.turn.phase
    output = child.agent.output
    taint = child.branch.taint
    if isinstance(phase, phases.Completed):
        answer = output.restate(phase.response.text, child.turn.summary.answer_defaults)
        return ToolFinished(
            call_state.call.id, "ran", answer, taint=taint if output.can_carry_text else ()
        )
    reason = phase.reason if isinstance(phase, phases.Stopped) else phase.status
    message = f"The agent did not complete the task ({reason}). It may have done part of it."
    if output.schema or not child.turn.summary.text or not isinstance(phase, phases.Stopped):
        return ToolFinished(call_state.call.id, "failed", message)
    last_text = wrap_in_tag("last-words", child.turn.summary.text)
    return ToolFinished(call_state.call.id, "failed", f"{message}\n{last_text}", taint=taint)
