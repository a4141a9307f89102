"""The agent loop: read the next action from the state, record it, act, and record the outcome."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from turnkeep import events
from turnkeep._internal.callbacks import ExitGuard
from turnkeep.errors import StoreError, UsageError
from turnkeep.journal import phases, records
from turnkeep.journal.result_types import Failure
from turnkeep.results import TurnResult
from turnkeep.turn import mailbox
from turnkeep.turn.answer_validation import validate_answer
from turnkeep.turn.context import HaltTurn, TurnContext
from turnkeep.turn.interrupt_scope import InterruptScope
from turnkeep.turn.model_call import call_model_with_retries
from turnkeep.turn.tool_scheduler import run_tool_calls
lazy from turnkeep.turn.deliveries import record_late_deliveries
lazy from turnkeep.turn.review import run_next_reviewer

log = logging.getLogger("turnkeep")


async def run_agent_loop(
    ctx: TurnContext, advance_workflow: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Run the turn of `ctx` until it ends or has to wait for a decision.

    A workflow first replays its function, and then calls this again with `advance_workflow`, which
    replaces the model call and the steps before it.
    """
    turn = ctx.turn
    if ctx.spec.workflow and not advance_workflow and turn.is_active:
        await ctx.spec.workflow.run_turn(ctx)
        return
    state = ctx.state
    is_single_model_turn = ctx.options.one_model_turn and not ctx.parent
    completed_model_turns = turn.model_turn_number - (turn.response is not None)
    while turn.is_active:
        ctx.checkpoint()
        if ctx.journal.mailbox_messages and not ctx.parent:
            await record_late_deliveries(ctx.journal, ctx.root_spec, ctx.deps)
        decision_count = state.decision_count
        withheld_message = turn.withheld_message
        match turn.phase:
            case phases.ReadyForTurn() if (
                is_single_model_turn and turn.model_turn_number > completed_model_turns
            ):
                ctx.writer.end_turn(phases.Stopped("model_turn", resumable=True))
            case phases.ReadyForTurn() if advance_workflow:
                await advance_workflow()
            case phases.ReadyForTurn():
                await _run_before_model_steps(ctx)
                if turn.is_active:
                    await call_model_with_retries(ctx)
                    withheld_message = turn.response.message if turn.response else None
            case phases.TurnReviewReady() | phases.TurnReviewInFlight():
                await run_next_reviewer(ctx, "turn", run_agent_loop)
            case phases.TerminalReviewReady() | phases.TerminalReviewInFlight():
                await run_next_reviewer(ctx, "terminal", run_agent_loop)
            case _ if turn.closing_reason:
                ctx.writer.end_turn(phases.Stopped(turn.closing_reason))
            case _ if turn.undelivered_calls:
                # A decision that arrived meanwhile may unblock a call, so the loop continues.
                if not await run_tool_calls(ctx) and state.decision_count == decision_count:
                    return
            case _:
                await validate_answer(ctx)
        if (
            withheld_message
            and turn.released_message is withheld_message
            and ctx.holds_text
            and withheld_message.text
            and not ctx.parent
        ):
            ctx.emit(events.TextDelta(withheld_message.text))


async def _run_before_model_steps(ctx: TurnContext) -> None:
    """Refresh the tools, add the caller's reminder, and run the steps until one stops the turn."""
    if ctx.agent.toolset_listings:
        await ctx.agent.refresh_tools(ctx.deps)
    if ctx.options.reminder and not ctx.parent:
        ctx.remind(ctx.options.reminder)
    for step in ctx.spec.steps:
        if ctx.turn.closing_reason or not ctx.turn.is_active:
            return
        await step.before_model(ctx)


def compute_remaining_seconds(ctx: TurnContext) -> float | None:
    """Return the rest of the turn's time limit, or None, before the loop of this run begins."""
    if (max_seconds := ctx.limits.seconds) is None:
        return None
    # No record accounts yet for the time that loading deps, tools and instructions has taken.
    return max_seconds - ctx.turn.seconds - (time.monotonic() - ctx.created_at)


async def run_root_turn(ctx: TurnContext) -> TurnResult[Any]:
    """Run the root branch's turn under its time limit, record how it ends, and return its result.

    Task cancellation, `StoreError` and `UsageError` propagate, and leave the turn resumable.
    """
    journal = ctx.journal
    try:
        async with InterruptScope(journal, compute_remaining_seconds(ctx)):
            with ExitGuard():
                await run_agent_loop(ctx)
    except HaltTurn as halt:
        if ctx.turn.is_active:
            ctx.writer.end_turn(halt.phase)
    except StoreError, UsageError:
        raise
    except Exception as error:
        if not ctx.turn.is_active:
            raise
        log.exception("The turn failed with an unexpected exception.")
        return ctx.finish_failed(Failure("error", f"{ctx.redacted(repr(error)):.2000}."))
    if journal.mailbox_messages:
        await record_late_deliveries(journal, ctx.root_spec, ctx.deps)
    if ctx.turn.is_active:  # The loop returned early, so a call is waiting for a decision.
        ctx.writer.append_record(records.Paused())
    else:
        mailbox.record_mailbox_messages(journal)
    return ctx.finish()
