"""Handlers for the records of conversations, turns and model calls."""

from msgspec.structs import replace

from turnkeep.errors import IllegalTransition
from turnkeep.journal import phases
from turnkeep.journal import records as r
from turnkeep.journal.fold import inputs, transcript
from turnkeep.journal.fold.transitions import (
    READY,
    add_usage,
    close_child_branch,
    get_turn,
    transition_phase,
)
from turnkeep.journal.phases import validate_transition
from turnkeep.journal.state import Branch, CallState, RequestConfig, State, Turn, TurnSummary
from turnkeep.messages import Message
lazy from turnkeep.journal.mailbox_messages import add_restore_warning


def apply_opened(state: State, branch: Branch, record: r.Opened) -> None:
    """Set the conversation's identity."""
    state.id = record.id
    state.owner = record.owner
    state.created_at = record.at


def apply_forked(state: State, branch: Branch, record: r.Forked) -> None:
    """Set the fork's identity. It inherits no remembered approvals, keys or task tokens."""
    state.id = record.id
    state.created_at = record.at
    state.remembered_approvals.clear()
    state.inputs.vouched_contents = frozenset()
    state.turns_by_key.clear()
    state.replies_by_key.clear()
    state.task_token_calls.clear()


def apply_branch_opened(state: State, branch: Branch, record: r.BranchOpened) -> None:
    """Create a child branch. Unless it is the planner's, it has the taint of the parent's model."""
    parent = state.branches[record.parent]
    child = Branch(record.branch, parent, record.role, record.agent)
    if record.role != "planner" and (taint := get_turn(parent).response_taint):
        child.taint = taint
        child.older_taint = parent.older_taint.copy()
    parent.children[child.id] = state.branches[child.id] = child


def apply_turn_started(state: State, branch: Branch, record: r.TurnStarted) -> None:
    """Replace the branch's turn, which must be final, with a new one, and add its prompt."""
    if branch.turn and not branch.turn.is_final:
        raise IllegalTransition(
            f"A new turn cannot go to ReadyForTurn from {type(branch.turn.phase).__name__}."
        )
    branch.agent = branch.agent if branch.handoff_chain else record.agent
    summary = TurnSummary(record, branch.agent, message_start=len(branch.messages))
    summary.agent_fingerprint = record.agent_fingerprint
    summary.window = branch.window
    summary.window_start = len(branch.window)
    branch.turn = Turn(
        summary,
        window_start=len(branch.window),
        unattended=record.unattended,
        allowed_tools=None if record.allowed_tools is None else frozenset(record.allowed_tools),
        last_record_at=record.at,
    )
    if record.untrusted:
        prompt = record.prompt or Message.user()
        inputs.add_untrusted_message(state, branch, record.untrusted, prompt)
    if record.prompt:
        transcript.add_prompt(state, branch, record.prompt, record.by)
    if branch is state.root:
        state.turns.append(summary)
        inputs.start_root_turn(state)
        summary.input_start = state.inputs.turn_start
        if record.prompt:
            inputs.add_user_input(state, record.prompt, record.untrusted, is_request=True)
        for child_id in list(branch.children):  # An interrupted planner that was not needed again.
            close_child_branch(state, branch, child_id)
        if record.key is not None:
            state.turns_by_key[record.key] = summary


def apply_picked_up(state: State, branch: Branch, record: r.PickedUp) -> None:
    """Count an automatic recovery."""
    get_turn(branch).recovery_count += 1


def apply_resumed(state: State, branch: Branch, record: r.Resumed) -> None:
    """Tighten the turn's restrictions, and return it to its last active phase."""
    turn = get_turn(branch)
    if record.agent_fingerprint:
        turn.summary.agent_fingerprint = record.agent_fingerprint
    turn.unattended |= record.unattended
    if record.allowed_tools is not None:
        allowed = frozenset(record.allowed_tools)
        turn.allowed_tools = allowed if turn.allowed_tools is None else allowed & turn.allowed_tools
    turn.recovery_count = turn.recovery_count + 1 if record.automatic else 0
    turn.is_restored &= record.automatic
    turn.waived_call_ids.update(record.waived_call_ids)
    turn.waived_reviewers.update(record.waived_reviewers)
    turn.has_new_decision = False
    if not turn.is_active:
        transition_phase(state, branch, turn.last_active_phase)
    for descendant in branch.iterate_subtree():
        _discard_in_flight_request(state, descendant)


def _discard_in_flight_request(state: State, branch: Branch) -> None:
    """Roll back a model request of `branch` that got no response, so that it is sent again."""
    turn = get_turn(branch)
    if type(turn.phase) is phases.TurnInFlight and turn.response is None:
        turn.model_turn_number -= 1
        for ancestor in branch.iterate_lineage():
            get_turn(ancestor).model_turns -= 1
        transition_phase(state, branch, READY)


def apply_configured(state: State, branch: Branch, record: r.Configured) -> None:
    """Set the request configuration, and mark where the request prefix changed."""
    branch.config = record
    inputs.track_definitions(state)
    branch.break_at = len(branch.window)


def apply_message_added(state: State, branch: Branch, record: r.MessageAdded) -> None:
    """Add the message to the inbox, and deliver it at once if possible."""
    if record.kind != "note" and record.message.role in ("user", "system"):
        is_request = record.kind == "steer"
        inputs.add_user_input(state, record.message, record.untrusted, is_request=is_request)
    branch.inbox.append(record)
    transcript.deliver_inbox(state, branch)
    turn = branch.turn
    if turn and type(turn.phase) is phases.TurnInFlight and turn.response is None:
        # The mailbox is read only before a request is built, so the request includes the message.
        branch.sent_count = len(branch.window)


def apply_reminded(state: State, branch: Branch, record: r.Reminded) -> None:
    """Add the reminder to the window."""
    get_turn(branch).reminder = record.text
    transcript.add_reminder(branch, record.text)


def apply_compacted(state: State, branch: Branch, record: r.Compacted) -> None:
    """Shorten the window."""
    transcript.compact_window(branch, record)


def apply_spent(state: State, branch: Branch, record: r.Spent) -> None:
    """Add the usage to the open turns."""
    add_usage(branch, record.usage)


def apply_model_requested(state: State, branch: Branch, record: r.ModelRequested) -> None:
    """Start the next model turn, and count it on the branch and its ancestors."""
    turn = get_turn(branch)
    phase = phases.TurnInFlight(turn.model_turn_number + 1)
    validate_transition(turn.phase, phase)
    turn.summary.phase = phase
    turn.model_turn_number = phase.turn
    turn.has_run_steps = True
    turn.tools_off = record.tools_off
    branch.sent_count = len(branch.window)
    if record.is_workflow:
        return
    for ancestor in branch.iterate_lineage():
        get_turn(ancestor).model_turns += 1
    request_config = turn.summary.request_config
    if not (
        turn.summary.agent_fingerprint
        or (request_config and request_config.record is branch.config)
    ):
        _remember_request_config(branch, turn)


def _remember_request_config(branch: Branch, turn: Turn) -> None:
    """Set the turn's `request_config`, if the request shows its initial agent and all its tools."""
    if branch.config and not (branch.handoff_chain or turn.tools_off or turn.closing_reason):
        turn.summary.request_config = RequestConfig(
            branch.config, branch.system_text, branch.revealed_tools, turn.allowed_tools
        )


def apply_model_responded(state: State, branch: Branch, record: r.ModelResponded) -> None:
    """Add the response to the window, and withhold it from the transcript until it is accepted."""
    turn = get_turn(branch)
    response = record.response
    add_usage(branch, response.usage)
    state.response_count += 1
    state.root_turn.recovery_count = 0
    turn.response = response
    turn.summary.last_stop = response.stop_reason
    turn.has_run_steps = False
    turn.tools_off = False
    turn.response_taint = branch.taint
    turn.stop_hook_block = record.stop_hook_block
    turn.calls = {call.id: CallState(call) for call in response.tool_calls}
    turn.undelivered_calls = [*reversed(turn.calls.values())]
    state.call_ids.update(turn.calls)
    # With a search, the count is the sum of several passes over the prompt.
    if response.usage.input_tokens and not response.usage.web_searches:
        branch.token_measurement = (len(branch.window), response.usage.input_tokens)
    # Providers reject an empty message.
    if turn.calls or response.text.strip() or (response.is_paused and response.message.parts):
        branch.window.append(message := response.message)
        turn.withheld_message = (
            replace(message, parts=(*response.tool_calls,)) if record.mute else message
        )
    if record.reviewers:
        turn.pending_reviewers = record.reviewers
        transition_phase(state, branch, phases.TurnReviewReady(response, turn.model_turn_number))
    elif turn.calls or turn.closing_reason:
        transcript.release_response(branch, turn)


def apply_closing(state: State, branch: Branch, record: r.Closing) -> None:
    """Mark the next model turn as the last, and add the request for a closing answer."""
    turn = get_turn(branch)
    turn.closing_reason = record.reason
    transcript.add_note(branch, record.message)
    if turn.response:  # A step stopped the turn from `before_answer`, so that answer is dropped.
        transition_phase(state, branch, READY)


def apply_agent_changed(state: State, branch: Branch, record: r.AgentChanged) -> None:
    """Set the active agent. A handoff to an earlier agent truncates the handoff chain there."""
    chain = (*branch.handoff_chain, branch.agent) if record.request else ()
    branch.handoff_chain = chain[: chain.index(record.agent)] if record.agent in chain else chain
    branch.agent = record.agent
    branch.revealed_tools = ()
    if branch.turn and not branch.turn.is_final:
        branch.turn.summary.agent = record.agent
        branch.turn.handoff = record.request or branch.turn.handoff


def apply_paused(state: State, branch: Branch, record: r.Paused) -> None:
    """Pause the turn. The run has ended without a crash, so it counts as progress."""
    turn = get_turn(branch)
    turn.recovery_count = 0
    turn.has_new_decision = turn.is_pause_notified = False
    transition_phase(state, branch, phases.AwaitingDecision())


def apply_restored(state: State, branch: Branch, record: r.Restored) -> None:
    """Exclude the latest turn from automatic recovery, and warn its approvers."""
    state.root_turn.is_restored = True
    for question in state.blocking_questions:
        call_state = state.find_open_call(question.call_id)
        if call_state and (approval := call_state.approval) and approval.is_open:
            approval.question = add_restore_warning(approval.question)


def apply_notified(state: State, branch: Branch, record: r.Notified) -> None:
    """Mark the current pause as reported to `on_pause`."""
    get_turn(branch).is_pause_notified = True


def apply_turn_ended(state: State, branch: Branch, record: r.TurnEnded) -> None:
    """Enter the record's phase, and close the child branches if it is final."""
    turn = get_turn(branch)
    if record.shown:
        transcript.release_response(branch, turn)
    transition_phase(state, branch, record.phase)
    if turn.is_final:
        assert not turn.undelivered_calls, "the turn ended while a call had no result"
        for child_id in list(branch.children):
            close_child_branch(state, branch, child_id)


def apply_taken_back(state: State, branch: Branch, record: r.TakenBack) -> None:
    """Remove the last turn's messages, and free its key for reuse."""
    turn = get_turn(branch)
    transcript.remove_turn_messages(branch, turn)
    inputs.remove_requests(state, turn.summary.input_start)
    state.turns_by_key.pop(turn.started.key or "", None)


def apply_taint_cleared(state: State, branch: Branch, record: r.TaintCleared) -> None:
    """Clear the taint of every branch."""
    inputs.clear_taint(state)


def apply_source_vouched(state: State, branch: Branch, record: r.SourceVouched) -> None:
    """Remove one source from the taint of every branch."""
    inputs.vouch_for_sources(state, [record.source])


def apply_noted(state: State, branch: Branch, record: r.Noted) -> None:
    """Store the note's data under its name."""
    state.notes[record.name] = record.data


def apply_sealed(state: State, branch: Branch, record: r.Sealed) -> None:
    """Do nothing: a seal does not change the state, and `journal.seals` verifies it."""
