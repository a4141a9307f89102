"""The entry points of the agent loop: start, submit or resume a turn.

The caller must hold the conversation's claim.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from turnkeep import events, telemetry
from turnkeep._internal import callbacks
from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.nested_runs import report_nested_run
from turnkeep._internal.validation import validate_flag
from turnkeep.errors import (
    AmbiguousResume,
    ConversationBusy,
    ConversationPaused,
    ToolUnavailable,
    UsageError,
)
from turnkeep.journal import phases, records
from turnkeep.journal.mailbox_messages import Delivery
from turnkeep.journal.state import State, Turn, TurnSummary
from turnkeep.messages import Message, ToolCall
from turnkeep.results import TurnResult
from turnkeep.stores.journal import Journal
from turnkeep.turn import mailbox
from turnkeep.turn.branch_writer import BranchWriter, EndPhase
from turnkeep.turn.context import HaltTurn, TurnContext
from turnkeep.turn.dependencies import DepsScope, lacks_deps, require_deps
from turnkeep.turn.interrupt_scope import InterruptScope, StartScope
from turnkeep.turn.lifecycle_hooks import (
    has_prompt_hooks,
    run_prompt_hooks,
    run_prompt_hooks_outside_run,
)
from turnkeep.turn.limit_checks import validate_models
from turnkeep.turn.loop import compute_remaining_seconds, run_root_turn
from turnkeep.turn.spec import AgentSpec, TurnOptions
lazy from turnkeep.turn.call_availability import find_missing_reviewers, find_unavailable_calls
lazy from turnkeep.turn.deliveries import record_late_deliveries
lazy from turnkeep.turn.reconciliation import has_reconcilable_outcome
lazy from turnkeep.turn.turn_replacement import build_replacement, require_replaceable_turn

log = logging.getLogger("turnkeep")

MAX_RECOVERIES = 3
_ON_PAUSE_TIMEOUT_SECONDS = 60


def get_taint_source(untrusted: bool | str) -> str:
    """Return the name of the taint source for the `untrusted` option, or "" if there is none."""
    if isinstance(untrusted, str):
        return untrusted
    is_untrusted = validate_flag(
        "untrusted", untrusted, optional=True, alternative="the name of a source"
    )
    return "the caller's input" if is_untrusted else ""


def ensure_opened(journal: Journal) -> None:
    """Append the `Opened` record if `journal` is empty."""
    if not journal.position:
        journal.append_record(
            records.Opened(journal.key.id, journal.key.owner, records.FORMAT_VERSION)
        )


def process_mailbox(journal: Journal) -> None:
    """Apply what was posted while the conversation was unclaimed, and deny expired approvals."""
    mailbox.record_mailbox_messages(journal)
    if mailbox.is_cancel_requested(journal):
        BranchWriter(journal, journal.state.root).end_turn(phases.Cancelled())
        mailbox.record_mailbox_messages(journal)
    elif journal.state.status == "paused":
        mailbox.deny_expired_approvals(journal)


async def start_turn(
    journal: Journal, spec: AgentSpec, prompt: Message, options: TurnOptions, emit: events.Emit
) -> TurnResult[Any]:
    """Start and run a turn for `prompt`, or resume the turn that already has `options.key`."""
    process_mailbox(journal)
    if existing_turn := await find_turn_by_key(journal, spec, prompt, options):
        return await resume_turn(journal, spec, options, emit, existing_turn)
    async with DepsScope(spec, options.deps) as deps_scope:
        ctx = await _record_turn_start(journal, spec, prompt, options, emit, deps_scope)
        return await _run_and_notify(ctx, deps_scope)


async def submit_turn(
    journal: Journal,
    spec: AgentSpec,
    prompt: Message,
    options: TurnOptions,
    emit: events.Emit,
) -> TurnSummary:
    """Record the start of a turn for `prompt`, and return its summary.

    The turn runs only if `options.on_started` is set; otherwise recovery runs it. If a turn already
    has `options.key`, that turn's summary is returned.
    """
    process_mailbox(journal)
    if existing_turn := await find_turn_by_key(journal, spec, prompt, options):
        return existing_turn
    if journal.state.status == "running" and not options.supersede:
        # That turn was also accepted, and is waiting for a runner.
        raise ConversationBusy(journal.key.id)
    async with DepsScope(spec, options.deps) as deps_scope:
        ctx = await _record_turn_start(journal, spec, prompt, options, emit, deps_scope)
        turn = ctx.turn.summary
        if options.on_started:
            await _run_and_notify(ctx, deps_scope)
    return turn


async def find_turn_by_key(
    journal: Journal, spec: AgentSpec, prompt: Message, options: TurnOptions
) -> TurnSummary | None:
    """Return the turn that was started with `options.key`, or None.

    Raises `UsageError` if that turn has a different `prompt` or context. A prompt that a hook
    replaced is not recorded, even as a digest, so the hooks are applied to `prompt` to compare it.
    """
    existing_turn = None if options.key is None else journal.state.turns_by_key.get(options.key)
    if existing_turn is None:
        return None
    started = existing_turn.started
    if started.prompt != prompt and started.context == options.context:
        chain = spec.resolve_handoff_chain(journal.state.root)
        prompt, _ = await run_prompt_hooks_outside_run(
            chain, journal.key, prompt, options.deps, started
        )
    if (started.prompt, started.context) != (prompt, options.context):
        raise UsageError(
            f"key={options.key!r} belongs to a turn with another prompt or context. "
            "Pass the original prompt and context, or a new key."
        )
    return existing_turn


async def _record_turn_start(
    journal: Journal,
    spec: AgentSpec,
    prompt: Message,
    options: TurnOptions,
    emit: events.Emit,
    deps_scope: DepsScope,
) -> TurnContext:
    """Append the start of a turn for `prompt`, and return its context.

    A previous turn that can still be resumed is cancelled. Unless it has failed or stopped, that
    requires `options.supersede`. The turn is recorded only after every check that can reject the
    prompt has passed. If a cancel or the time limit interrupts them, it is recorded as ended.
    """
    state = journal.state
    previous_turn = state.root.turn
    if (
        previous_turn
        and state.blocking_questions
        and not (previous_turn.is_final or options.supersede)
    ):
        tool_names = ", ".join(question.tool for question in state.blocking_questions)
        raise ConversationPaused(
            f"Conversation {state.id!r} is waiting for a decision on {tool_names}. "
            "Pass the decision to resume(), or pass supersede=True to cancel the paused turn."
        )
    if previous_turn and previous_turn.phase.status == "paused" and not options.supersede:
        raise ConversationPaused(
            f"Conversation {state.id!r} has decisions that have not been applied yet. "
            "Call resume(), or pass supersede=True to discard them."
        )
    if previous_turn and previous_turn.is_active and not options.supersede:
        raise ConversationPaused(
            f"Conversation {state.id!r} has a turn that was submitted or interrupted, and has not "
            "finished. Call resume() or cancel(), or pass supersede=True to cancel that turn."
        )
    validate_models(spec)
    if not options.unattended:
        validate_requester(spec, options.by)
    replaced_turn = require_replaceable_turn(state, options.replaces) if options.replaces else None
    if spec.workflow:
        spec.workflow.parse_input(prompt)
    ctx = TurnContext(journal, state.root, spec, options, emit)
    recorded_prompt: Message | None
    note = end_phase = None
    try:
        async with StartScope(journal, spec.effective_limits.seconds, options.should_cancel):
            await _load_root_context(ctx, deps_scope, options.context)
            is_first = not any(turn.started.prompt for turn in state.turns)
            if replaced_turn:  # The notes of the `conversation_start` hooks are removed with it.
                is_first = replaced_turn is next(
                    (turn for turn in state.turns if turn.started.prompt and not turn.is_removed),
                    None,
                )
            recorded_prompt, notes = await run_prompt_hooks(
                ctx.policy, journal.key, ctx.spec.name, prompt, ctx.deps, is_first=is_first
            )
            if options.note.strip():
                raw_note = Message.user(options.note)
                note, _ = await run_prompt_hooks(
                    ctx.policy, journal.key, ctx.spec.name, raw_note, ctx.deps, is_first=False
                )
    except HaltTurn as halt:  # A prompt that has not passed its hooks must not be recorded.
        recorded_prompt = None if has_prompt_hooks(ctx.policy) else prompt
        notes = []
        end_phase = halt.phase
    ensure_opened(journal)
    if previous_turn and not previous_turn.is_final:
        ctx.writer.end_turn(phases.Cancelled("superseded"))
    prompt_source = get_taint_source(options.untrusted)
    if replaced_turn and replaced_turn.started.prompt in (prompt, recorded_prompt):
        prompt_source = prompt_source or replaced_turn.started.untrusted
    ctx.writer.append_record(
        records.TurnStarted(
            id=generate_id("turn"),
            agent=spec.name,
            prompt=recorded_prompt,
            limits=spec.effective_limits,
            key=options.key if recorded_prompt else None,
            unattended=options.unattended,
            allowed_tools=options.allowed_tools,
            context=options.context,
            needs_deps=options.deps is not None,
            untrusted=prompt_source,
            only_file=options.only_file,
            by=options.by.strip(),
            agent_fingerprint=spec.recorded_fingerprint,
        )
    )
    if options.replaces and recorded_prompt:
        journal.append_record(
            build_replacement(state, options.replaces, is_workflow=ctx.is_workflow)
        )
    for text in notes:
        ctx.tell_model(text)
    if note:
        source = get_taint_source(options.untrusted_note or options.untrusted)
        journal.append_record(records.MessageAdded(note, "note", source))
    if end_phase:
        ctx.writer.end_turn(end_phase)
        mailbox.record_mailbox_messages(journal)
    return ctx


def validate_requester(spec: AgentSpec, by: str) -> None:
    """Raise `UsageError` if `by` is blank, and `spec` reaches an agent that needs the requester."""
    if by.strip():
        return
    for reachable in spec.list_reachable_agents():
        if not reachable.policy.allow_self_approval:
            raise UsageError(
                f"Agent {reachable.name!r} has allow_self_approval=False, so pass by= with the "
                "name of whoever makes the request."
            )


async def resume_turn(
    journal: Journal,
    spec: AgentSpec,
    options: TurnOptions,
    emit: events.Emit,
    summary: TurnSummary | None = None,
) -> TurnResult[Any]:
    """Resume the turn that `summary` describes, by default the latest, and return its result.

    The result is returned without running the loop if the turn is final, if it is paused and
    nothing can unblock it, or if it has failed or stopped and `options.automatic` is set.
    """
    state = journal.state
    process_mailbox(journal)
    turn = state.root.turn
    if turn is None:
        raise UsageError(f"Conversation {state.id!r} has no turn to resume.")
    if (
        journal.mailbox_messages
        and turn.is_final
        and not lacks_deps(spec, options.deps, turn.started)
    ):
        await record_late_deliveries(journal, spec, options.deps)
    summary = summary or turn.summary  # Any turn other than the latest is final.
    is_paused = turn.phase.status == "paused"
    needs_manual_resume = options.automatic and not (turn.is_active or is_paused)
    if (
        summary.is_final
        or needs_manual_resume
        or (is_paused and not _can_unblock(journal, spec, options))
    ):
        return await _notify_if_paused(journal, spec, TurnResult(state, summary, spec.output.parse))
    if options.automatic and turn.is_restored:
        raise AmbiguousResume(
            f"Conversation {state.id!r} was restored from a backup, and its turn may have made "
            "further writes after that backup. Check, then call resume() or cancel()."
        )
    if options.automatic and turn.recovery_count >= MAX_RECOVERIES:
        raise AmbiguousResume(
            f"Conversation {state.id!r} was recovered {MAX_RECOVERIES} times with no progress, "
            "so automatic recovery skips it. Fix the cause, then call resume()."
        )
    if options.strict and turn.is_active and (in_flight := _describe_in_flight_work(state)):
        raise AmbiguousResume(
            f"strict=True forbids repeating {'; '.join(in_flight)}. "
            "Resume without strict=True to allow it."
        )
    require_deps(spec, options.deps, turn.started)
    ctx = TurnContext(journal, state.root, spec, options, emit)
    async with DepsScope(spec, options.deps) as deps_scope:
        await _record_resume(ctx, deps_scope)
        return await _run_and_notify(ctx, deps_scope)


async def _record_resume(ctx: TurnContext, deps_scope: DepsScope) -> None:
    """Append the record that resumes the root turn of `ctx`, and load its deps and tools."""
    journal, spec, options, turn = ctx.journal, ctx.root_spec, ctx.options, ctx.turn
    end_phase = None
    if options.automatic and (turn.pending_reviewers or turn.calls):
        _require_available_reviewers(ctx.state, spec)
    # A job that is redelivered with its key can reach any version, as recovery can.
    if (options.automatic or options.key is not None) and turn.calls:
        end_phase = await _run_resume_setup(
            ctx, _require_available_tools(ctx.state, spec, deps_scope)
        )
    validate_models(spec, has_cost_limit=turn.started.limits.cost is not None)
    if options.automatic and type(turn.phase) is phases.ReadyForTurn and not turn.model_turn_number:
        journal.append_record(records.PickedUp())
    else:
        journal.append_record(
            records.Resumed(
                options.automatic,
                options.unattended,
                options.allowed_tools,
                spec.recorded_fingerprint,
            )
        )
    if options.automatic:
        # The recovery must be counted even if the next operation kills the process.
        await journal.flush()
    if end_phase is None:
        end_phase = await _run_resume_setup(
            ctx, _load_root_context(ctx, deps_scope, turn.started.context)
        )
    if end_phase and turn.is_active:
        ctx.writer.end_turn(end_phase)


async def _run_resume_setup(ctx: TurnContext, setup: Awaitable[None]) -> EndPhase | None:
    """Await `setup`. If a cancel or the time limit interrupts it, return the phase to end in."""
    seconds = compute_remaining_seconds(ctx)
    try:
        async with InterruptScope(ctx.journal, seconds, ctx.options.should_cancel):
            await setup
    except HaltTurn as halt:
        return halt.phase
    return None


async def reopen_turn(journal: Journal, spec: AgentSpec) -> None:
    """Record an explicit resume of the latest turn, and leave it for automatic recovery to run.

    This lifts each restriction that applies only to automatic recovery. It does nothing if the
    turn is final, or is paused and nothing can unblock it.
    """
    state = journal.state
    process_mailbox(journal)
    turn = state.root.turn
    options = TurnOptions()
    if turn is None or turn.is_final:
        return
    if state.status == "paused" and not _can_unblock(journal, spec, options):
        return
    require_deps(spec, options.deps, turn.started)
    try:
        async with DepsScope(spec, None) as deps_scope, InterruptScope(journal, None):
            unavailable_calls = await _list_unavailable_calls(state, spec, deps_scope)
    except HaltTurn:
        process_mailbox(journal)
        return
    journal.append_record(
        records.Resumed(
            agent_fingerprint=spec.recorded_fingerprint,
            waived_call_ids=tuple(call.id for call in unavailable_calls),
            waived_reviewers=tuple(sorted(find_missing_reviewers(spec, state.root))),
        )
    )


def _can_unblock(journal: Journal, spec: AgentSpec, options: TurnOptions) -> bool:
    """Return whether resuming the paused root turn with `options` can give a call its result."""
    state = journal.state
    turn = state.root_turn
    if turn.has_new_decision or _adds_restrictions(options, turn):
        return True
    if any(isinstance(message, Delivery) for message in journal.mailbox_messages.values()):
        return True
    deadlines = [question.deadline for question in state.blocking_questions]
    if any(deadline is not None and deadline <= time.time() for deadline in deadlines):
        return True
    if options.automatic or lacks_deps(spec, options.deps, turn.started):
        return False
    return has_reconcilable_outcome(state, spec)


async def _list_unavailable_calls(
    state: State, spec: AgentSpec, deps_scope: DepsScope
) -> list[ToolCall]:
    """Return the pending calls of the root turn and its delegates that `spec` cannot run."""
    build_deps = partial(deps_scope.resolve_deps, state.root_turn.started.context)
    return await find_unavailable_calls(spec, state.root, build_deps)


def _require_available_reviewers(state: State, spec: AgentSpec) -> None:
    """Raise `ToolUnavailable` if `spec` lacks a pending reviewer that has not been waived."""
    if names := find_missing_reviewers(spec, state.root) - state.root_turn.waived_reviewers:
        raise ToolUnavailable(
            f"Conversation {state.id!r} awaits review by {', '.join(sorted(names))}, which this "
            f"version of agent {spec.name!r} lacks. The turn is left to a process that has that "
            "reviewer. To end it, cancel the conversation."
        )


async def _require_available_tools(state: State, spec: AgentSpec, deps_scope: DepsScope) -> None:
    """Raise `ToolUnavailable` if `spec` cannot run a pending call that has not been waived."""
    calls = await _list_unavailable_calls(state, spec, deps_scope)
    if names := {call.name for call in calls if call.id not in state.root_turn.waived_call_ids}:
        raise ToolUnavailable(
            f"Conversation {state.id!r} has a pending call of {', '.join(sorted(names))}, and this "
            f"version of agent {spec.name!r} has no such tool that accepts its arguments. The turn "
            "is left to a process that has the tool. To continue without the call, resume the "
            "conversation by its id."
        )


def _adds_restrictions(options: TurnOptions, turn: Turn) -> bool:
    """Return whether `options` narrow the allowed tools of `turn` or make it unattended."""
    requested_tools = options.allowed_tools
    current_tools = turn.allowed_tools
    narrows_tools = requested_tools is not None and (
        current_tools is None or not current_tools.issubset(requested_tools)
    )
    return narrows_tools or (options.unattended and not turn.unattended)


async def _load_root_context(ctx: TurnContext, deps_scope: DepsScope, stored_context: Any) -> None:
    """Load the deps, tools and instructions of `ctx`. `stored_context` is for `deps_factory`."""
    ctx.deps = await deps_scope.resolve_deps(stored_context)
    await ctx.take_up()


async def _run_and_notify(ctx: TurnContext, deps_scope: DepsScope) -> TurnResult[Any]:
    """Run the root turn, and call `options.on_started` and `on_pause` where they apply."""
    report_nested_run(ctx.branch)
    on_started = ctx.options.on_started
    # A task, so that the callback waits for the loop's first commit instead of adding a commit.
    notification = on_started and asyncio.create_task(_notify_started(ctx, on_started))
    try:
        with telemetry.start_agent_span(ctx):
            result = await run_root_turn(ctx)
        await deps_scope.aclose()  # `on_pause` must see what the exit commits.
        return await _notify_if_paused(ctx.journal, ctx.root_spec, result)
    finally:
        if notification:
            await notification


async def _notify_started(ctx: TurnContext, on_started: Callable[[str], None]) -> None:
    """Call `on_started` with the turn's id once the records appended so far are durable."""
    await ctx.journal.flush()
    with callbacks.ExitGuard():
        on_started(ctx.turn.started.id)


async def _notify_if_paused(
    journal: Journal, spec: AgentSpec, result: TurnResult[Any]
) -> TurnResult[Any]:
    """Call `spec.on_pause` if the turn is paused and that has not been done, and return `result`.

    The pause is made durable before the call, and `Notified` is appended after it, so a crash can
    repeat the notification but not lose it.
    """
    turn = journal.state.root_turn
    if spec.on_pause and result.status == "paused" and not turn.is_pause_notified:
        await journal.flush()
        try:
            await callbacks.invoke_callback(
                spec.on_pause, result, timeout=_ON_PAUSE_TIMEOUT_SECONDS
            )
        except Exception:
            log.warning("on_pause failed. The next recover() calls it again.", exc_info=True)
        else:
            journal.append_record(records.Notified())
    return result


def _describe_in_flight_work(state: State) -> list[str]:
    """Return a description of each model call, review and tool call that a resume would repeat."""
    descriptions = []
    for branch in state.root.iterate_subtree():
        turn = branch.turn
        assert turn
        if isinstance(turn.phase, phases.TurnInFlight) and turn.response is None:
            descriptions.append(f"model turn {turn.model_turn_number} of {branch.agent}")
        if isinstance(turn.phase, phases.TurnReviewInFlight | phases.TerminalReviewInFlight):
            descriptions.append(
                f"the review by {turn.pending_reviewers[0]} ({type(turn.phase).__name__})"
            )
        descriptions += [
            f"the call {call_state.call.id} of {call_state.call.name}"
            for call_state in turn.undelivered_calls
            if call_state.starts and not (call_state.result or call_state.question_state)
            if call_state.starts[-1].effect != "write" and call_state.call.id not in branch.children
        ]
    return descriptions
