"""Start and end the wait of a deferred call, other than by a delivered result."""

import time
from datetime import UTC, datetime

from turnkeep._internal.identifiers import generate_id
from turnkeep.decisions import DeferredCall
from turnkeep.journal.records import Asked, FormAnswered, ToolFinished
from turnkeep.journal.state import CallState
from turnkeep.tools.deferred import Deferred, Sleep
from turnkeep.tools.forms import FormRequest
from turnkeep.turn.branch_writer import build_unknown_result
from turnkeep.turn.context import TurnContext
from turnkeep.turn.delivery_validation import has_form


def record_deferral(ctx: TurnContext, call_state: CallState, value: Deferred | Sleep) -> None:
    """Record that the call's body returned `value`, so that the call waits for its result."""
    start = call_state.starts[-1]
    prompt = schema = deadline = None
    is_client = isinstance(value, Deferred) and value.client
    if isinstance(value, Sleep):
        deadline = value.until.timestamp()
        reason = f"It sleeps until {value.until.isoformat(timespec='seconds')}."
    else:
        prompt = value.prompt and ctx.redacted(value.prompt)
        schema = value.json_schema
        if schema is None and (workflow := ctx.spec.workflow) and start.tool in ctx.tools:
            schema = workflow.get_result_schema(ctx.tools[start.tool])
        if value.timeout_seconds is not None:
            deadline = time.time() + value.timeout_seconds
        reason = "It waits for the user's answer." if prompt else "It waits for its result."
    question = DeferredCall(
        id=generate_id("q"),
        call_id=start.call_id,
        tool=start.tool,
        args=start.args,
        reason=reason,
        path=ctx.branch.path,
        prompt=prompt,
        schema=schema,
        deadline=deadline,
        is_timer=isinstance(value, Sleep),
        is_client=is_client,
    )
    ctx.writer.append_record(
        Asked(
            question=question,
            signature=start.signature,
            effect=start.effect,
            idempotency_key=start.idempotency_key,
            untrusted=start.untrusted or is_client,
            source=start.source,
            continuation=value.continuation if isinstance(value, FormRequest) else None,
        )
    )


def end_wait_if_due(ctx: TurnContext, call_state: CallState, question: DeferredCall) -> bool:
    """End the wait for `question` if it is past its deadline or cannot be answered.

    Returns whether the wait ended. The call then has a result, an unknown outcome or, after a form,
    the answer that nobody replied.
    """
    now = time.time()
    is_due = question.deadline is not None and now >= question.deadline
    if is_due and question.is_timer:
        timestamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds")
        message = f"The wait is over. It is now {timestamp}."
        ctx.writer.record_result(call_state, ToolFinished(question.call_id, "ran", message))
        return True
    if is_due:
        reason = "No answer arrived in time." if question.prompt else "No result arrived in time."
    elif any(branch.role in ("reviewer", "planner") for branch in ctx.branch.iterate_lineage()):
        reason = "A reviewer or a planner cannot wait for a result."
    elif (question.prompt or question.is_client) and ctx.unattended:
        reason = "This turn is unattended, so no user can answer."
    else:
        return False
    if has_form(ctx.state, question):
        ctx.writer.append_record(FormAnswered(question.call_id, "cancel"))
        return True
    match call_state.starts[-1].effect:
        case "read":
            result = ToolFinished(question.call_id, "failed", f"Error: {reason}")
            ctx.writer.record_result(call_state, result)
        case "idempotent" if not ctx.is_workflow:
            ctx.writer.record_result(call_state, build_unknown_result(call_state, reason))
        case "write" | "idempotent":
            ctx.writer.record_unknown_outcome(call_state, reason)
    return True
