"""The second half of a model turn: pass each tool call through the gate, and run those allowed."""

import asyncio
from typing import Literal, assert_never

from turnkeep._internal.callbacks import ExitGuard
from turnkeep._internal.tool_names import HANDOFF_TOOL_NAME
from turnkeep.decisions import DeferredCall, PendingApproval, Settle, UnknownOutcome
from turnkeep.gate.evaluation import build_unattended_denial, evaluate_call
from turnkeep.gate.types import Allow, AnyTool, Ask, Refuse
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import CallState
from turnkeep.turn import orphaned_calls
from turnkeep.turn.branch_writer import build_unknown_result
from turnkeep.turn.context import TurnContext
from turnkeep.turn.limit_checks import close_call_if_over_limit
from turnkeep.turn.tool_executor import execute_call
lazy from turnkeep.turn.approval_requests import request_approval
lazy from turnkeep.turn.deferral import end_wait_if_due
lazy from turnkeep.turn.deliveries import record_delivered_result
lazy from turnkeep.turn.reconciliation import reconcile_unknown_outcome, recover_interrupted_call

_SKIP_REASONS_BY_STOP_REASON = frozendict(
    length="the response was cut off by the token limit. Try again with less",
    incomplete="the response did not end properly. Try again",
    refusal="the response was a refusal",
)


async def run_tool_calls(ctx: TurnContext) -> bool:
    """Give each call of the current response a result, in order. Returns whether all have one.

    A call that waits for a decision blocks the calls after it, though their approvals are requested
    at once. No call of an incomplete or refused response runs.
    """
    turn = ctx.turn
    if skip_reason := _SKIP_REASONS_BY_STOP_REASON.get(turn.summary.last_stop or ""):
        ctx.writer.close_pending_calls(skip_reason)
        return True
    # A handoff goes first, because it closes the other calls without running them.
    call_states = sorted(
        turn.calls.values(),
        key=lambda call_state: call_state.call.name.lower() != HANDOFF_TOOL_NAME,
    )
    if ctx.journal.mailbox_messages:  # A result is recorded even if an earlier call still waits.
        for call_state in call_states:
            await record_delivered_result(ctx, call_state)
    index = 0
    while index < len(call_states):
        if call_states[index].result:
            index += 1
        elif not await _run_next_group(ctx, call_states, index):
            for call_state in call_states[index:]:
                await _request_approval_early(ctx, call_state)
            return False
    return True


async def _run_next_group(ctx: TurnContext, call_states: list[CallState], start_index: int) -> bool:
    """Run the call at `start_index`, concurrently with the parallel-safe calls that follow it.

    Returns False if one of them, or its delegate, waits for a decision.
    """
    group: list[tuple[CallState, Allow]] = []
    is_waiting = False
    is_parallel = True
    for index in range(start_index, len(call_states)):
        call_state = call_states[index]
        tool = ctx.tools.get(call_state.call.name)
        # A waiting delegate started with the calls before it, even if those are no longer parallel.
        can_join = call_state.call.id in ctx.branch.children or (
            is_parallel and _is_parallel(ctx, tool)
        )
        if (group or is_waiting) and not (can_join or call_state.deferred_call):
            if call_state.result:
                continue
            break
        decision = await authorize_call(ctx, call_state)
        if isinstance(decision, Allow):
            group.append((call_state, decision))
            is_parallel = is_parallel and _is_parallel(ctx, decision.call.tool)
        elif decision == "waiting":
            is_waiting = True
            # The calls that started together with this one may have results or timers to process.
            if not (call_state.last_start or ctx.is_workflow):
                break
            is_parallel = is_parallel and _is_parallel(ctx, tool)
        elif not (group or is_waiting):
            return True
    if len(group) == 1:
        await _run_allowed_call(ctx, *group[0])
    elif group:
        # A TaskGroup would cancel the other calls when one raises, but started calls must finish.
        outcomes = await asyncio.gather(
            *(_run_concurrent_call(ctx, call_state, allow) for call_state, allow in group),
            return_exceptions=True,
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
    return not (
        is_waiting or any(call_state.call.id in ctx.branch.children for call_state, _ in group)
    )


def _is_parallel(ctx: TurnContext, tool: AnyTool | None) -> bool:
    """Return whether calls of `tool` may overlap others.

    A workflow requests concurrency explicitly, so only a declared `parallel=False` prevents it.
    """
    return tool is not None and (tool.parallel or (ctx.is_workflow and not tool.declares_parallel))


async def _run_allowed_call(ctx: TurnContext, call_state: CallState, allow: Allow) -> None:
    """Execute an allowed call unless a limit forbids it."""
    if allow.call.tool.effect != "read":
        await orphaned_calls.wait_for_running_calls(ctx)
    if close_call_if_over_limit(ctx, call_state):
        return
    await execute_call(ctx, call_state, allow)


async def _run_concurrent_call(ctx: TurnContext, call_state: CallState, allow: Allow) -> None:
    """Run an allowed call as a task of its own, and make its result durable."""
    with ExitGuard():
        await _run_allowed_call(ctx, call_state, allow)
    await ctx.flush()  # Otherwise, a crash during a slower concurrent call would lose this result.


async def authorize_call(
    ctx: TurnContext, call_state: CallState
) -> Allow | Literal["finished", "waiting"]:
    """Advance a call as far as possible without running its body.

    Returns:
        The gate's `Allow` if the call may run, `"finished"` if it has a result, or `"waiting"` if
            it waits for a decision.
    """
    has_recovered = False
    while call_state.result is None:
        ctx.checkpoint()
        question_state = call_state.question_state
        if ctx.journal.mailbox_messages and await record_delivered_result(ctx, call_state):
            continue
        if question_state and (deferred_call := call_state.deferred_call):
            if not end_wait_if_due(ctx, call_state, deferred_call):
                return "waiting"
        elif question_state and question_state.is_open:
            if call_state.unknown_outcome and not has_recovered:
                has_recovered = True
                await reconcile_unknown_outcome(ctx, call_state)
                continue
            # A workflow has no model to report an unknown outcome to.
            if not ctx.unattended or (ctx.root_spec.workflow and call_state.unknown_outcome):
                return "waiting"
            match question := question_state.question:
                case PendingApproval():
                    denial = build_unattended_denial(
                        call_state, question_state.record.signature, question
                    )
                    _record_refusal(ctx, call_state, denial)
                case UnknownOutcome():
                    ctx.writer.record_result(call_state, build_unknown_result(call_state))
                case DeferredCall():
                    raise AssertionError("An open deferred call is handled above.")
                case _:
                    assert_never(question)
        elif question_state and type(question_state.decision) is Settle:
            ctx.writer.record_settled_result(call_state, question_state.decision)
        elif call_state.starts and not (
            question_state or has_recovered or call_state.has_unused_answer
        ):
            has_recovered = True
            await recover_interrupted_call(ctx, call_state)
        else:
            decision = await evaluate_call(ctx, call_state)
            if isinstance(decision, Allow):
                return decision
            if isinstance(decision, Ask):
                await request_approval(ctx, call_state, decision)
            else:
                _record_refusal(ctx, call_state, decision)
    return "finished"


async def _request_approval_early(ctx: TurnContext, call_state: CallState) -> None:
    """Request approval for a blocked call now, so that a person sees the whole batch at once."""
    if not (call_state.result or call_state.question_state or call_state.starts):
        if isinstance(decision := await evaluate_call(ctx, call_state), Ask):
            await request_approval(ctx, call_state, decision)


def _record_refusal(ctx: TurnContext, call_state: CallState, refusal: Refuse) -> None:
    """Close the call with the result that the gate's `refusal` describes."""
    result = ToolFinished(
        call_state.call.id,
        refusal.outcome,
        ctx.redacted(refusal.message),
        signature=refusal.signature,
        cause=refusal.cause,
        revealed=refusal.revealed_tools,
        denial=refusal.denial,
    )
    ctx.writer.close_call(call_state, result)
