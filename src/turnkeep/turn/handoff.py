"""The built-in tool with which an agent hands the conversation off to another agent."""

from collections.abc import Mapping

from turnkeep import events
from turnkeep._internal.tool_names import HANDOFF_TOOL_NAME
from turnkeep.gate.types import ResolvedCall
from turnkeep.journal import phases, records
from turnkeep.journal.result_types import HandoffRequest
from turnkeep.journal.state import CallState
from turnkeep.turn.builtin_tools import BuiltinTool, format_agent_list
from turnkeep.turn.context import TurnContext


def build_handoff_tool(descriptions: Mapping[str, str]) -> BuiltinTool:
    """Return the handoff tool for the targets in `descriptions`, which maps name to description."""
    return BuiltinTool(
        HANDOFF_TOOL_NAME,
        "Pass the conversation to another agent, which answers the user from then on. "
        "Other calls made with this one do not run. "
        f"The agents:\n{format_agent_list(descriptions)}",
        {"target": {"type": "string", "enum": list(descriptions)}, "reason": {"type": "string"}},
        ["target"],
        _perform_handoff,
        parallel=False,
    )


async def _perform_handoff(ctx: TurnContext, call_state: CallState, call: ResolvedCall) -> None:
    """Close the response's other calls, and make the target of `call` the active agent.

    A target without a spec is routed by the caller, so the turn ends as `HandedOff` instead.
    """
    request = HandoffRequest(call_state.call.id, call.args["target"], call.args.get("reason", ""))
    target = ctx.spec.handoffs[request.target]
    text = f"The conversation is now with {request.target}."
    ctx.writer.record_result(call_state, records.ToolFinished(call_state.call.id, "ran", text))
    ctx.writer.close_pending_calls("the conversation was handed off")
    if target is None:
        ctx.writer.end_turn(phases.HandedOff(request))
    else:
        ctx.writer.append_record(records.AgentChanged(target.name, request))
        ctx.emit(events.AgentChanged(target.name))
        await ctx.flush()
        await ctx.take_up()
