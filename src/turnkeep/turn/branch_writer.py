"""`BranchWriter`: record tool results and turn endings. It needs a journal, but no agent."""

from typing import Any

from turnkeep import events
from turnkeep._internal import json_codec
from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.decisions import RunAgain, Settle, UnknownOutcome
from turnkeep.journal import phases
from turnkeep.journal.records import Asked, MessageAdded, Record, ToolFinished, TurnEnded
from turnkeep.journal.result_types import DelegateRecord
from turnkeep.journal.state import Branch, CallState
from turnkeep.messages import Message
from turnkeep.stores.journal import Journal
lazy from turnkeep.turn.decision_validation import format_settled_result
lazy from turnkeep.turn.step_values import store_json_value

type EndPhase = phases.Stopped | phases.Cancelled | phases.Failed | phases.HandedOff


def format_edit_note(args: dict[str, Any]) -> str:
    """Return the text that follows a result, to tell the model that the call ran with `args`."""
    return (
        f"\n[The approver changed the arguments to {json_codec.encode_json_text(args)}. "
        "That decision is final: do not repeat the original call.]"
    )


class BranchWriter:
    """Appends records to one branch of `journal`, and reports finished calls to `emit`.

    With `is_workflow`, a settled result is recorded as the value of a workflow's step.
    """

    def __init__(
        self,
        journal: Journal,
        branch: Branch,
        emit: events.Emit = events.discard_event,
        *,
        is_workflow: bool = False,
    ) -> None:
        self.is_workflow = is_workflow
        self.journal = journal
        self.branch = branch
        self.emit = emit

    def append_record(self, record: Record) -> None:
        """Append `record` to the journal as a record of this branch."""
        record.branch = self.branch.id
        self.journal.append_record(record)

    def end_turn(self, phase: EndPhase, *, shown: bool = False) -> None:
        """End the branch's turn in `phase`.

        If `phase` is final, pending calls are closed and child turns are cancelled first. `shown`
        says that the last response was delivered to the user; if it was withheld, a note tells the
        model so.
        """
        if phases.is_final(phase):
            reason = getattr(phase, "reason", "handoff")
            self.close_pending_calls(f"the turn ended ({reason})")
            if self.branch.turn and self.branch.turn.withheld_message and not shown:
                note = Message.user("Your last response was not delivered to the user.")
                self.append_record(MessageAdded(note, "note"))
            for child in list(self.branch.children.values()):
                self._cancel_child_turn(child)
        self.append_record(TurnEnded(phase, shown))

    def close_pending_calls(self, reason: str) -> None:
        """Close each call that has no result, and give the model `reason` for not running it."""
        assert self.branch.turn
        for call_state in self.branch.turn.undelivered_calls[::-1]:
            if call_state.result is None:
                result = ToolFinished(call_state.call.id, "not_started", f"Not run: {reason}.")
                self.close_call(call_state, result)

    def close_call(self, call_state: CallState, result: ToolFinished) -> None:
        """Record `result`, which says that the call did not run, if the call never started.

        A call that started gets its settled result, a failure if it is a read, or an unknown
        outcome.
        """
        decision = call_state.question_state.decision if call_state.question_state else None
        if type(decision) is Settle:
            return self.record_settled_result(call_state, decision)
        if call_state.starts:
            effect = call_state.starts[-1].effect
            has_unknown_outcome = call_state.unknown_outcome is not None
            if effect == "read" and call_state.call.id in self.branch.children:
                message = "The agent was interrupted. It may have done part of the task."
                result = ToolFinished(call_state.call.id, "failed", message)
            elif effect == "read" and not has_unknown_outcome:
                result = ToolFinished(
                    call_state.call.id, "failed", "It was interrupted before it ended."
                )
            else:
                # Permission to retry does not prove that the first attempt had no effect.
                if type(decision) is RunAgain or (effect == "write" and not has_unknown_outcome):
                    self.record_unknown_outcome(call_state, "It was interrupted while it ran.")
                result = build_unknown_result(call_state)
        return self.record_result(call_state, result)

    def record_settled_result(self, call_state: CallState, decision: Settle) -> None:
        """Record the result that a person supplied in `decision` for an unknown outcome."""
        start = call_state.starts[-1]
        taint = (f"the result of {start.tool}",) if start.untrusted else ()
        text = format_settled_result(decision) or "Done."
        result = ToolFinished(call_state.call.id, "ran", text, taint=taint)
        if self.is_workflow:
            store_json_value(result, decision.result)
        self.record_result(call_state, result)

    def record_unknown_outcome(self, call_state: CallState, reason: str, detail: str = "") -> None:
        """Record an `UnknownOutcome` question about the call's last attempt.

        Until the question is decided, an identical call needs a person's approval. `reason` is
        shown in the question, and `detail` is a traceback for the journal.
        """
        start = call_state.starts[-1]
        idempotency_key = start.idempotency_key
        question = UnknownOutcome(
            id=generate_id("q"),
            call_id=start.call_id,
            tool=start.tool,
            args=start.args,
            reason=reason,
            idempotency_key=idempotency_key,
            path=self.branch.path,
        )
        self.append_record(
            Asked(
                question=question,
                signature=start.signature,
                effect="write",
                idempotency_key=idempotency_key,
                detail=detail,
                untrusted=start.untrusted,
                source=start.source,
            )
        )

    def record_result(self, call_state: CallState, result: ToolFinished) -> None:
        """Append `result` and emit `ToolCallFinished`.

        The result gains a `DelegateRecord` if the call is a delegation, and a note for the model if
        an approver edited the arguments.
        """
        if call_state.call.name.lower() == DELEGATE_TOOL_NAME:
            result.delegate = self._build_delegate_record(call_state, tainted=bool(result.taint))
        if (
            call_state.starts
            and not result.value_format
            and (
                call_state.has_earlier_edit
                or (call_state.approval and call_state.approval.edited_args is not None)
            )
        ):
            note = format_edit_note(call_state.starts[-1].args)
            result.content += note
            result.shown = result.shown and result.shown + note
        self.append_record(result)
        call = call_state.call
        self.emit(
            events.ToolCallFinished(
                call_id=call.id,
                tool=call.name,
                outcome=result.outcome,
                content=result.content,
                data=result.data,
                taint=result.taint,
            )
        )

    def _cancel_child_turn(self, child: Branch) -> None:
        """Cancel the turn of the branch `child`, unless it is already final."""
        if child.turn and not child.turn.is_final:
            BranchWriter(self.journal, child).end_turn(phases.Cancelled())

    def _build_delegate_record(self, call_state: CallState, *, tainted: bool) -> DelegateRecord:
        """Return the audit record of a delegation, and cancel its child turn if that is open."""
        args = call_state.last_start.args if call_state.last_start else call_state.call.args
        target, task = (
            str(args.get(key, "")) if type(args) is dict else "" for key in ("target", "task")
        )
        child = self.branch.children.get(call_state.call.id)
        if child is None or child.turn is None:
            return DelegateRecord(call_state.call.id, target, task, "refused")
        status = child.turn.phase.status or "cancelled"
        self._cancel_child_turn(child)
        model = child.config.model if child.config else ""
        return DelegateRecord(
            call_id=call_state.call.id,
            target=target,
            task=task,
            outcome=status,
            model=model,
            usage=child.turn.summary.usage,
            tainted=tainted,
        )


def build_unknown_result(
    call_state: CallState, reason: str = "It was interrupted."
) -> ToolFinished:
    """Return the result that tells the model that the call's outcome is unknown.

    `reason` is used only if the call has no `UnknownOutcome` question to supply one.
    """
    if question := call_state.unknown_outcome:
        reason = question.reason
    return ToolFinished(
        call_state.call.id,
        "unknown",
        f"Outcome unknown: this call started, and may or may not have taken effect. {reason} "
        "Do not repeat it. Check its effect if you can, and tell the user.",
    )
