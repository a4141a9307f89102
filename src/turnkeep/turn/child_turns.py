"""Turns of delegates, reviewers and the planner, in the root's journal and under its limits."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from turnkeep import events, telemetry
from turnkeep._internal.identifiers import generate_id
from turnkeep.journal import phases, records
from turnkeep.messages import Message
from turnkeep.turn.context import HaltTurn, TurnContext
from turnkeep.turn.output import Output
from turnkeep.turn.spec import AgentSpec

type AgentLoop = Callable[[TurnContext], Awaitable[None]]

# These failures would recur on resume, so they end only the child's turn. Any other failure
# fails the root's turn, which keeps the child's work for a resume.
_PERMANENT_FAILURE_KINDS = frozenset({"bad_request", "context_overflow", "step"})


async def run_child_turn(
    ctx: TurnContext,
    child_id: str,
    spec: AgentSpec,
    *,
    role: Literal["delegate", "reviewer", "planner"],
    prompt: str,
    output: Output[Any],
    agent_loop: AgentLoop,
) -> TurnContext:
    """Start or resume the child branch `child_id`, and run its turn until it ends or pauses.

    Args:
        ctx: The parent's context.
        spec: The child's agent.
        role: A reviewer or the planner runs unattended, and its events are not emitted.
        prompt: The first message of a new branch.
        output: The contract for the child's answer.
        agent_loop: `run_agent_loop`, which is passed in to avoid an import cycle.

    Returns:
        The child's context.
    """
    if child_id not in ctx.branch.children:
        journal = ctx.journal
        journal.append_record(records.BranchOpened(ctx.branch.id, spec.name, role, branch=child_id))
        journal.append_record(
            records.TurnStarted(
                generate_id("turn"),
                spec.name,
                Message.user(prompt),
                spec.effective_limits,
                unattended=role != "delegate",
                branch=child_id,
            )
        )
    branch = ctx.branch.children[child_id]
    root_emit = [*ctx.lineage()][-1].emit

    def emit_child_event(event: events.Event) -> None:
        root_emit(events.DelegateEvent(child_id, branch.path, event))

    is_observed = role == "delegate" and root_emit is not events.discard_event
    child = TurnContext(
        ctx.journal,
        branch,
        spec,
        ctx.options,
        emit_child_event if is_observed else events.discard_event,
        parent=ctx,
        output=output,
    )
    with telemetry.start_agent_span(child):
        try:
            await child.take_up()
            await agent_loop(child)
        except HaltTurn as halt:
            if not (
                isinstance(halt.phase, phases.Failed)
                and halt.phase.failure.kind in _PERMANENT_FAILURE_KINDS
            ):
                raise
            child.writer.end_turn(halt.phase)
    return child
