"""Determine the outcome of a tool call that started and has no recorded result."""

import logging
import time

from turnkeep._internal import callbacks
from turnkeep.decisions import UnknownOutcome
from turnkeep.gate.argument_resolution import load_recorded_arguments
from turnkeep.gate.types import AnyTool, ResolvedCall
from turnkeep.journal.records import Decided, StartWithdrawn
from turnkeep.journal.state import CallState, State
from turnkeep.tools.types import Reconciled
from turnkeep.turn import orphaned_calls
from turnkeep.turn.context import TurnContext
from turnkeep.turn.spec import AgentSpec
from turnkeep.turn.tool_executor import invoke_tool_body
from turnkeep.turn.tool_results import record_return_value

log = logging.getLogger("turnkeep")


async def recover_interrupted_call(ctx: TurnContext, call_state: CallState) -> None:
    """Record the interrupted call's result or an unknown outcome, or leave it to run again.

    The result comes from the call's thread, if that has returned, or from the tool's `reconcile`
    function. A call that is not a write runs again. A write runs again only if `reconcile` finds no
    effect and the first attempt has ended.
    """
    start = call_state.starts[-1]
    tool = ctx.tools.get(start.tool)
    thread_call = orphaned_calls.find_thread_call(start.idempotency_key)
    thread_future = thread_call.future if thread_call else None
    call = tool and ResolvedCall(tool, start.args, start.signature)
    if (
        call
        and thread_call
        and thread_future
        and thread_future.done()
        and not (thread_future.exception() or callbacks.has_awaitable_result(thread_future))
    ):
        call.nested_runs = thread_call.nested_runs
        return await record_return_value(ctx, call_state, call, thread_future.result())
    if start.effect != "write" and not (tool and tool.effect == "write"):
        return None
    reason = "It was interrupted while it ran."
    if call and call.tool.reconcile:
        # Check this first: an attempt that ends while `reconcile` runs would make its result stale.
        has_ended = (
            thread_future.done() if thread_future else await _has_attempt_ended(ctx, start.process)
        )
        reconciled = await _run_reconcile_function(ctx, call_state, call.tool)
        if reconciled.state == "done":
            return await record_return_value(
                ctx, call_state, call, reconciled.result, is_complete=False
            )
        if reconciled.state == "not_done" and has_ended:
            return ctx.writer.append_record(
                StartWithdrawn(start.call_id, "Its reconcile function found no effect.")
            )
        if reconciled.state == "not_done":
            reason += " It has had no effect so far, but may still be running."
    return ctx.writer.record_unknown_outcome(call_state, reason)


async def reconcile_unknown_outcome(ctx: TurnContext, call_state: CallState) -> None:
    """Settle the call's open `UnknownOutcome` if the tool's `reconcile` function finds its effect.

    `Reconciled.not_done()` leaves the question open: after a timeout or a lost connection, the
    external system may still be processing the request.
    """
    question_state = call_state.question_state
    start = call_state.starts[-1]
    tool = ctx.tools.get(start.tool)
    if not (tool and tool.reconcile and question_state):
        return
    call = ResolvedCall(tool, start.args, start.signature)
    reconciled = await _run_reconcile_function(ctx, call_state, tool)
    if reconciled.state != "done":
        return
    # The result comes first, so that the decision has only what redaction and hooks left of it.
    await record_return_value(ctx, call_state, call, reconciled.result, is_complete=False)
    if question_state.is_open and (question := call_state.unknown_outcome) and call_state.result:
        settlement = question.settle(call_state.result.content, by="reconcile")
        ctx.journal.append_record(Decided(settlement, time.time()))


def has_reconcilable_outcome(state: State, root_spec: AgentSpec) -> bool:
    """Return whether the turn waits on an unknown outcome of a tool that has `reconcile`."""
    return any(
        (tool := spec.tools.get(question.tool)) and tool.reconcile
        for question in state.blocking_questions
        if isinstance(question, UnknownOutcome)
        for spec in root_spec.list_reachable_agents()
        if (spec.name,) == question.path[-1:]
    )


async def _has_attempt_ended(ctx: TurnContext, process: str) -> bool:
    """Return whether an attempt with no thread, started by `process`, can no longer take effect."""
    if orphaned_calls.has_cancelled_async_calls(process):
        return False
    claim = ctx.journal.claim
    return bool(claim and claim.process == process) or await ctx.journal.store.has_exited(process)


async def _run_reconcile_function(
    ctx: TurnContext, call_state: CallState, tool: AnyTool
) -> Reconciled:
    """Call the reconcile function of `tool`. Returns `Reconciled.unknown()` if it fails."""
    assert tool.reconcile
    start = call_state.starts[-1]
    await ctx.flush()
    try:
        call = (await load_recorded_arguments(ctx, call_state, tool, start)).restore_call()
        # A parameter that a deploy has added does not change which write to look for.
        has_new_parameter = call.args.keys() > start.args.keys()
        changed_names = [name for name in start.args if call.args.get(name) != start.args[name]]
        if call.has_changed and (changed_names or not has_new_parameter):
            log.warning(
                "A call of tool %s is not reconciled: validation now yields other values for %s.",
                start.tool,
                ", ".join(changed_names) or "its secrets",
            )
            return Reconciled.unknown()
        reconciled = await invoke_tool_body(ctx, start, call, tool.reconcile)
        if not isinstance(reconciled, Reconciled):
            raise TypeError(f"reconcile must return a Reconciled, got {reconciled!r}.")
    except Exception:
        log.warning("The reconcile function of tool %s failed.", start.tool, exc_info=True)
        return Reconciled.unknown()
    return reconciled
