"""Handlers for the records of tool calls, questions and decisions."""

from typing import assert_never, cast

from turnkeep.decisions import EXPIRY_AUTHOR, Approve, DeferredCall, PendingApproval, UnknownOutcome
from turnkeep.journal import phases
from turnkeep.journal import records as r
from turnkeep.journal.fold import inputs, transcript
from turnkeep.journal.fold.transitions import READY, close_child_branch, get_turn, transition_phase
from turnkeep.journal.state import (
    AnyQuestionState,
    Branch,
    FormAnswer,
    QuestionOrigin,
    QuestionState,
    RefusalCategory,
    RememberedApproval,
    State,
    Turn,
)
lazy from turnkeep.journal import votes


def apply_asked(state: State, branch: Branch, record: r.Asked) -> None:
    """Open the question, and attach it to its call and to the root turn."""
    question = record.question
    call_state = get_turn(branch).calls[question.call_id]
    question_state: AnyQuestionState
    if call_state.deferred_call or type(question) is DeferredCall:
        _close_outcome_question(state, question.call_id)
    match question:
        case PendingApproval():
            previous = call_state.approval
            call_state.has_earlier_edit |= bool(previous and previous.edited_args is not None)
            question_state = call_state.approval = QuestionState(question, record)
            question_state.read_count = state.inputs.read_count
        case UnknownOutcome():
            state.unknown_outcome_counts[record.signature] += 1
            question_state = QuestionState(question, record)
            state.outcome_questions[question.call_id] = question_state
        case DeferredCall():
            state.deferred_calls[question.call_id] = question
            question_state = QuestionState(question, record)
            state.outcome_questions[question.call_id] = question_state
        case _:
            assert_never(question)
    if record.source is None:
        state.calls_without_source[record.signature] = (question.tool, question.args)
    question_state.call_state = call_state
    question_state.origin = QuestionOrigin(
        state.root_turn.summary,
        state.root.latest_prompt,
        state.root.latest_prompt_author,
        get_turn(branch).summary.text,
        branch.config,
    )
    call_state.question_state = state.question_states[question.id] = question_state
    state.root_turn.summary.question_states.append(question_state)
    if branch.role in ("root", "delegate"):
        state.tool_names[question.tool] = None


def apply_decided(state: State, branch: Branch, record: r.Decided) -> None:
    """Count a vote, or close the question and remember an approval that extends to later calls."""
    decision = record.decision
    question_state = state.question_states[decision.id]
    question_state.decided_records += (record,)
    question = question_state.question
    if type(question) is PendingApproval and votes.is_partial_approval(question, decision):
        approval = cast("QuestionState[PendingApproval]", question_state)
        approval.question = votes.add_vote(question, decision)
        return
    question_state.decision = decision
    question_state.is_open = False
    state.decision_count += 1
    state.root_turn.has_new_decision = True
    state.root_turn.is_restored &= decision.by == EXPIRY_AUTHOR
    state.root_turn.recovery_count = 0
    signature = question_state.record.signature
    match question:
        case PendingApproval():
            if type(decision) is Approve and decision.remember:
                covered_signature = signature if decision.args is None else ""
                state.remembered_approvals[question.id] = RememberedApproval(
                    question, None if decision.remember == "tool" else covered_signature
                )
            if type(decision) is Approve and decision.vouch_for:
                # The approver cannot have seen what a source supplied after the question.
                last_reads, read_count = state.inputs.last_reads, question_state.read_count
                seen = [
                    item for item in decision.vouch_for if last_reads.get(item, 0) <= read_count
                ]
                inputs.vouch_for_sources(state, seen)
        case UnknownOutcome():
            state.unknown_outcome_counts[signature] -= 1
        case DeferredCall():
            pass  # Its decisions are delivered as results, so that they are redacted first.
        case _:
            assert_never(question)


def apply_result_delivered(state: State, branch: Branch, record: r.ResultDelivered) -> None:
    """Close the call's deferral or unknown outcome, and remember what was delivered."""
    state.delivery_digests[record.call_id] = record.digest
    if (question_state := state.outcome_questions.get(record.call_id)) and question_state.is_open:
        question_state.delivery = record
        asked = question_state.question
        if isinstance(asked, DeferredCall) and asked.prompt:
            summary = state.root_turn.summary
            summary.has_user_reply |= question_state.record.continuation is None
            if record.by:
                summary.co_requesters += (record.by,)
    if record.key is not None:
        question = state.deferred_calls[record.call_id]
        state.replies_by_key[record.key] = (state.root_turn.summary, question, record.digest)
    if question_state := state.outcome_questions.get(record.call_id):
        state.inputs.result_tools.add(question_state.question.tool)
    _close_outcome_question(state, record.call_id)


def apply_form_answered(state: State, branch: Branch, record: r.FormAnswered) -> None:
    """Close the call's form, and keep the answer for the call's next attempt."""
    call_id = record.call_id
    call_state = get_turn(branch).calls[call_id]
    asked = state.outcome_questions[call_id].record
    _close_outcome_question(state, call_id)
    call_state.question_state = None
    call_state.form_answer = FormAnswer(record, asked.continuation, len(call_state.starts))
    state.root_turn.recovery_count = 0
    if digest := state.delivery_digests.pop(call_id, None):
        state.form_answer_digests[asked.question.id] = digest
        _count_consumed_delivery(state, call_id)


def _close_outcome_question(state: State, call_id: str) -> None:
    """Close the open deferral or unknown outcome of the call `call_id`, if it has one."""
    question_state = state.outcome_questions.get(call_id)
    if question_state and question_state.is_open:
        question_state.is_open = False
        if type(question_state.question) is UnknownOutcome:
            state.unknown_outcome_counts[question_state.record.signature] -= 1


def apply_delivery_refused(state: State, branch: Branch, record: r.DeliveryRefused) -> None:
    """Count the refusal."""
    _count_consumed_delivery(state, record.call_id)


def _count_consumed_delivery(state: State, call_id: str) -> None:
    """Give the next delivery for the call `call_id` a new mailbox id."""
    counts = state.consumed_delivery_counts
    counts[call_id] = counts.get(call_id, 0) + 1


def apply_tool_state_changed(state: State, branch: Branch, record: r.ToolStateChanged) -> None:
    """Update the conversation's tool state."""
    state.tool_state.update(record.updated)
    inputs.track_state_change(state)
    for key in record.removed:
        del state.tool_state[key]


def apply_approval_revoked(state: State, branch: Branch, record: r.ApprovalRevoked) -> None:
    """Remove the remembered approval, if it still exists."""
    state.remembered_approvals.pop(record.question_id, None)


def apply_plan_made(state: State, branch: Branch, record: r.PlanMade) -> None:
    """Close the planner's branch, and adopt the plan unless the user has written since it began."""
    close_child_branch(state, branch, record.id)
    state.root_turn.recovery_count = 0
    if record.id == state.inputs.plan_id:
        state.inputs.plan = record


def apply_tool_started(state: State, branch: Branch, record: r.ToolStarted) -> None:
    """Add an attempt to the call. A call counts once toward the limit and the grant replays."""
    turn = get_turn(branch)
    call_state = turn.calls[record.call_id]
    call_state.starts.append(record)
    call_state.question_state = None
    turn.executed_tools = True
    if branch.role in ("root", "delegate"):
        state.tool_names[record.tool] = None
    if call_state.last_start is None:
        for ancestor in branch.iterate_lineage():
            get_turn(ancestor).tool_calls += 1
    call_state.last_start = record
    inputs.track_start(state, branch, record)
    if record.source is None and (record.approval or record.effect == "idempotent"):
        state.calls_without_source[record.signature] = (record.tool, record.args)
    if record.token_hash:
        state.task_token_calls[record.token_hash] = record.call_id
    remembered = state.remembered_approvals.get(record.approval)
    if remembered and remembered.signature == "":
        # The signature of edited arguments is first known here, after validation and hooks.
        remembered.signature = record.signature
    if record.grant and not any(start.grant for start in call_state.starts[:-1]):
        state.root_turn.summary.grant_replays.append(record.grant)
    if record.plan_use and not any(start.plan_use for start in call_state.starts[:-1]):
        state.root_turn.summary.plan_uses.append(record.plan_use)


def apply_start_withdrawn(state: State, branch: Branch, record: r.StartWithdrawn) -> None:
    """Remove the call's last attempt, and its use of a grant or plan unless another has one."""
    starts = get_turn(branch).calls[record.call_id].starts
    withdrawn = starts.pop()
    if withdrawn.grant and not any(start.grant for start in starts):
        state.root_turn.summary.grant_replays.remove(withdrawn.grant)
    if withdrawn.plan_use and not any(start.plan_use for start in starts):
        state.root_turn.summary.plan_uses.remove(withdrawn.plan_use)
    if not starts:
        state.inputs.turn_starts.pop(record.call_id, None)


def apply_tool_finished(state: State, branch: Branch, record: r.ToolFinished) -> None:
    """Store the call's result, and end the model turn once every call has one."""
    turn, root_turn = get_turn(branch), state.root_turn
    call_state = turn.calls[record.call_id]
    assert call_state.result is None, "the call already has a result"
    call_state.result = branch.results[record.call_id] = record
    root_turn.recovery_count = 0
    if call_state.approval:
        call_state.approval.is_open = False
        branch.finished_call_args[record.call_id] = call_state.approval.question.args
    if call_state.last_start:
        branch.finished_call_args[record.call_id] = call_state.last_start.args
    if call_state.question_state and call_state.deferred_call:
        _close_outcome_question(state, record.call_id)
    if branch.children:
        close_child_branch(state, branch, record.call_id)
    inputs.track_result(state, branch, call_state.starts[-1] if call_state.starts else None, record)
    if record.revealed:
        branch.revealed_tools = tuple(dict.fromkeys(branch.revealed_tools + record.revealed))
        turn.escape_hatch_fired |= record.cause == "escape_hatch"
    for path in record.edited:
        state.edited_files.pop(path, None)
        state.edited_files[path] = None
    is_planner = branch.role == "planner"  # Its refusals say nothing about the agent's calls.
    if record.denial and not is_planner:
        root_turn.summary.unattended_denials.append(record.denial)
    if record.delegate:
        root_turn.summary.delegate_records.append(record.delegate)
    if call_state.starts:
        _track_output(state, branch, call_state.starts[-1], record)
    elif record.cause and not is_planner:
        _track_refusal(state, turn, record.cause, record.signature)
    transcript.deliver_results(branch, turn)
    is_running_calls = type(turn.phase) in (phases.TurnInFlight, phases.TurnReviewApproved)
    if is_running_calls and not turn.undelivered_calls:
        transition_phase(state, branch, READY)


def _track_output(
    state: State, branch: Branch, start: r.ToolStarted, result: r.ToolFinished
) -> None:
    """Update the idempotency keys and the loop guard with the `result` of a call that started."""
    turn = get_turn(branch)
    signature = start.signature
    if start.effect != "read" and (result.outcome != "failed" or result.detail):
        state.root_turn.summary.writes.append((start, result))
    if start.effect == "idempotent" and (result.outcome == "unknown" or result.detail):
        state.unsettled_idempotency_keys[signature] = start.idempotency_key
    if result.outcome == "ran":
        state.unsettled_idempotency_keys.pop(signature, None)
        turn.succeeded_tools.add(start.tool)
        if start.effect != "read" and signature not in turn.executed_write_signatures:
            # A new write may change what other calls return, so repeating them is legitimate.
            turn.executed_write_signatures.add(signature)
            branch.repeated_outputs.clear()
            turn.refusal_turns.pop("loop", None)
            turn.blocked_signatures.clear()
    output = result.content + "".join([media.data for media in result.media])
    last_output, count = branch.repeated_outputs.get(signature, ("", 0))
    branch.repeated_outputs[signature] = (output, count + 1 if output == last_output else 1)


def _track_refusal(state: State, turn: Turn, cause: r.RefusalCause, signature: str) -> None:
    """Count a refusal for the circuit breaker, and remember `signature` if the denial lasts."""
    category: RefusalCategory = cause
    response_count = state.response_count
    if cause in ("person", "unattended", "rule", "repeat") and signature:
        # A duplicate in the same response is not a repeat: the model had not seen the denial.
        denied_at = state.denied_signatures.setdefault(signature, response_count)
        category = "repeat" if denied_at < response_count and cause != "person" else "denial"
    elif cause in ("hook", "filter", "check") and signature:
        # These refusals do not last, since a hook may allow the call later, but repeats count.
        if turn.blocked_signatures.setdefault(signature, response_count) < response_count:
            category = "repeat"
    turn.refusal_turns.setdefault(category, set()).add(turn.model_turn_number)
