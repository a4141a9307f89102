"""Record an approval request for a tool call, and pass it to the decider if there is one."""

import logging
import time

from turnkeep._internal import callbacks
from turnkeep._internal.identifiers import generate_id
from turnkeep.decisions import Approve, Deny, PendingApproval
from turnkeep.gate.types import Ask
from turnkeep.journal.records import Asked, Decided
from turnkeep.journal.state import CallState
from turnkeep.turn import decision_validation, mailbox
from turnkeep.turn.context import TurnContext
from turnkeep.turn.limit_checks import close_call_if_over_limit
from turnkeep.turn.tool_executor import resolve_effect_and_key
lazy from turnkeep.gate.provenance import trace_arguments
lazy from turnkeep.journal import votes

log = logging.getLogger("turnkeep")


async def request_approval(ctx: TurnContext, call_state: CallState, ask: Ask) -> None:
    """Record a `PendingApproval` for the call that the gate answered with `ask`.

    The root agent's decider is then consulted, unless the call repeats one whose outcome is
    unknown, which only a person can approve, or an approver has just edited it.
    """
    if close_call_if_over_limit(ctx, call_state):  # Never ask about a call that cannot run.
        return
    call = ask.call
    ttl = ctx.policy.approval_ttl
    taint = ctx.turn.response_taint if ask.missing else ()
    question = PendingApproval(
        id=generate_id("q"),
        call_id=call_state.call.id,
        tool=call.tool.name,
        args=call.args,
        reason=ask.reason,
        causes=tuple(ask.reasons),
        path=ctx.branch.path,
        needs=tuple(sorted(ask.needs)),
        missing=tuple(sorted(ask.missing)),
        taint=taint,
        provenance=trace_arguments(ctx, call) if taint else (),
        sensitive=ask.sensitive,
        expires_at=None if ttl is None else time.time() + ttl,
        approval_count=ask.approval_count,
        approved_by=ask.approved_by,
        excluded_approvers=() if ctx.policy.allow_self_approval else ctx.state.turns[-1].requesters,
    )
    effect, idempotency_key = resolve_effect_and_key(ctx, call_state, call)
    ctx.writer.append_record(
        Asked(question, call.signature, effect, idempotency_key, source=call.source)
    )
    ctx.asked_calls[question.id] = call
    if ctx.root_spec.decider and "doubt" not in ask.reasons and not ask.approved_by:
        await _consult_decider(ctx, question)


async def _consult_decider(ctx: TurnContext, question: PendingApproval) -> None:
    """Pass `question` to the root agent's decider, and post its decision to the mailbox.

    If the decider raises an exception or returns None, the question stays open for a person.
    """
    assert ctx.root_spec.decider
    await ctx.flush()
    try:
        # There is no timeout, because a decider may wait for a person.
        decision = await callbacks.invoke_callback(
            ctx.root_spec.decider, question.deep_copy(), timeout=None
        )
        if decision is None:
            return
        if not (isinstance(decision, Approve | Deny) and decision.id == question.id):
            raise TypeError(
                "decider must return question.approve(), question.deny() or None, "
                f"got {decision!r:.100}."
            )
        decision_validation.validate_vouched_sources(question, decision)
        if question.approval_count > 1:
            decision_validation.validate_vote(question, decision)
        decision = decision_validation.normalize_decision(decision, by="decider")
    except Exception:
        log.warning(
            "The decider failed for tool %s. The question stays open.", question.tool, exc_info=True
        )
        return
    message_id = votes.get_message_id(question, decision)
    await ctx.journal.post_message(message_id, Decided(decision, time.time()))
    ctx.checkpoint()
    mailbox.deny_expired_approvals(ctx.journal)
