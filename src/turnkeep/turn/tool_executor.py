"""Execute one allowed tool call. Its start is durable before its body runs."""

import asyncio
import inspect
import logging
from collections import deque
from contextlib import suppress
from typing import Any, Literal

from msgspec.structs import asdict

from turnkeep import events, telemetry
from turnkeep._internal import callbacks
from turnkeep._internal.forks import ForkBoundary
from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.json_codec import to_json_value
from turnkeep._internal.nested_runs import NestedRuns, current_nested_runs
from turnkeep.gate.hooks import select_hooks
from turnkeep.gate.rules import RuleTarget
from turnkeep.gate.types import Allow, ResolvedCall
from turnkeep.journal.records import StartWithdrawn, ToolStarted
from turnkeep.journal.state import CallState
from turnkeep.messages import Effect
from turnkeep.tools.definition import ToolFunction
from turnkeep.tools.return_values import complete_return_value
from turnkeep.tools.types import Subject, ToolContext
from turnkeep.turn import orphaned_calls
from turnkeep.turn.builtin_tools import BuiltinTool
from turnkeep.turn.context import TurnContext
from turnkeep.turn.tool_results import record_return_value, record_tool_error
lazy from turnkeep.gate.planned_calls import match_plan
lazy from turnkeep.stores.task_tokens import (
    TaskTokenCipher,
    derive_task_token,
    hash_task_token,
    load_task_token_key,
)
lazy from turnkeep.tools.forms import AnsweredToolContext
lazy from turnkeep.turn.tool_state import SharedToolState, compute_state_change, load_tool_state

log = logging.getLogger("turnkeep")

_EFFECT_STRICTNESS: frozendict[str, int] = frozendict(read=0, idempotent=1, write=2)


def resolve_effect_and_key(
    ctx: TurnContext, call_state: CallState, call: ResolvedCall
) -> tuple[Effect, str]:
    """Return the stricter of the recorded and declared effects, and the idempotency key.

    A call keeps the same key on every attempt.
    """
    effect = call.tool.effect
    if recorded := call_state.last_start or (call_state.approval and call_state.approval.record):
        effect = max(effect, recorded.effect, key=_EFFECT_STRICTNESS.__getitem__)
        return effect, recorded.idempotency_key
    # An idempotent call whose outcome is unknown is repeated with its original key.
    unsettled_key = ctx.state.unsettled_idempotency_keys.get(call.signature)
    return effect, unsettled_key or generate_id("key", 16)


async def execute_call(ctx: TurnContext, call_state: CallState, allow: Allow) -> None:
    """Record the start of the call that the gate allowed, run its body, and record its outcome.

    The start is withdrawn, and the body does not run, if the turn is interrupted first or the store
    refuses the call's grant.
    """
    call = allow.call
    journal = ctx.journal
    assert journal.claim
    effect, idempotency_key = resolve_effect_and_key(ctx, call_state, call)
    call_id = call_state.call.id
    tool = call.tool
    token_hash = ""
    if tool.body.context_parameter_name:
        token_hash = hash_task_token(await _get_task_token(ctx, call_id, idempotency_key))
    if allow.plan_use and match_plan(ctx, call_id, call) != allow.plan_use:
        return None  # A concurrent call or a message has changed the plan. The gate runs again.
    start = ToolStarted(
        call_id=call_id,
        tool=tool.name,
        args=call.args,
        signature=call.signature,
        effect=effect,
        idempotency_key=idempotency_key,
        process=journal.claim.process,
        untrusted=tool.untrusted,
        approval=allow.approval_id,
        grant=allow.grant,
        token_hash=token_hash,
        source=call.source,
        plan_use=allow.plan_use,
        fixed_signature=call.fixed_signature if tool.content else "",
    )
    if call_id not in ctx.branch.children:  # A resumed delegation keeps its first start record.
        ctx.writer.append_record(start)
    if isinstance(tool, BuiltinTool):
        ctx.emit(events.ToolCallStarted(call_id, tool.name, to_json_value(call.args)))
        with telemetry.start_tool_span(ctx, call_state):
            return await tool.handler(ctx, call_state, call)
    try:
        await ctx.flush()
        ctx.checkpoint()
    except BaseException:
        ctx.writer.append_record(
            StartWithdrawn(call_id, "The turn was interrupted before the body began.")
        )
        raise
    if allow.grant and call_id in journal.refused_grant_call_ids:
        journal.refused_grant_call_ids.remove(call_id)
        ctx.grants.invalidate_grant(allow.grant.grant_id)
        return ctx.writer.append_record(StartWithdrawn(call_id, "Its grant was no longer live."))
    ctx.emit(events.ToolCallStarted(call_id, tool.name, to_json_value(call.args)))
    with telemetry.start_tool_span(ctx, call_state):
        if not tool.body.context_parameter_name:
            return await _run_body(ctx, call_state, call, None)
        cipher = await _create_token_cipher(ctx)
        with journal.get_cache(SharedToolState).open_values(ctx.state, cipher) as tool_state:
            return await _run_body(ctx, call_state, call, tool_state)


async def _run_body(
    ctx: TurnContext, call_state: CallState, call: ResolvedCall, tool_state: dict[str, Any] | None
) -> None:
    """Run the body of the started `call`, and record its outcome and `tool_state` changes."""
    try:
        value = await invoke_tool_body(ctx, call_state.starts[-1], call, call.tool.body, tool_state)
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and ctx.is_interrupted:
            raise
        return await record_tool_error(ctx, call_state, call, error)
    if tool_state is None:
        return await record_return_value(ctx, call_state, call, value)
    cipher = await _create_token_cipher(ctx)
    try:
        compute_state_change(ctx.state, tool_state, cipher)
    except ValueError as error:
        log.error(
            "Tool %s put a value that is not JSON in context.state: %s", call.tool.name, error
        )
        call.notes = [*call.notes, f"[The tool's state was not saved: {error}.]"]
    try:
        await record_return_value(ctx, call_state, call, value)
    finally:
        # No await separates this record from the result's, so they share a commit. It is computed
        # again because a concurrent call may have changed the state while hooks ran.
        with suppress(ValueError):
            is_recorded = call_state.result or call_state.deferred_call
            if is_recorded and (change := compute_state_change(ctx.state, tool_state, cipher)):
                ctx.journal.append_record(change)


async def _get_task_token(ctx: TurnContext, call_id: str, idempotency_key: str) -> str:
    """Return the task token of the call `call_id`."""
    hmac_key = await load_task_token_key(ctx.journal.store)
    return derive_task_token(hmac_key, ctx.journal.key, call_id, idempotency_key)


async def _create_token_cipher(ctx: TurnContext) -> TaskTokenCipher:
    """Return the cipher for the task tokens in the conversation's tool state."""
    return TaskTokenCipher(await load_task_token_key(ctx.journal.store), ctx.journal.key)


async def invoke_tool_body(
    ctx: TurnContext,
    start: ToolStarted,
    call: ResolvedCall,
    body: ToolFunction,
    tool_state: dict[str, Any] | None = None,
) -> Any:
    """Call `body` with the arguments of `call`, under the tool's timeout, and return its value.

    `body` is the tool's function or its reconcile function; a synchronous one runs in a thread. If
    a call that is not a read is interrupted, it is registered in `orphaned_calls`. Without
    `tool_state`, the function gets a copy of the recorded state.
    """
    assert call.validated
    tool = call.tool
    progress = context = None
    if body.context_parameter_name:
        task_token = await _get_task_token(ctx, start.call_id, start.idempotency_key)
        progress = _ProgressReporter(ctx, start)
        if tool_state is None:
            tool_state = load_tool_state(ctx.state, await _create_token_cipher(ctx))
        context = _build_tool_context(ctx, start, progress, task_token, tool_state)
    function = body.bind_arguments(call.validated.values, context)
    complete = complete_return_value if body is tool.body else lambda value: value
    thread_future = None
    timeout = asyncio.timeout(tool.timeout)
    call.nested_runs = NestedRuns()
    context_token = current_nested_runs.set(call.nested_runs)
    try:
        async with timeout:
            if body.is_async:
                with ForkBoundary():
                    value = complete(await function())
                return await value if inspect.isawaitable(value) else value
            thread_future = callbacks.start_thread(lambda: complete(function()))
            return await callbacks.await_thread_result(thread_future)
    except asyncio.CancelledError, TimeoutError:
        if body is tool.body and start.effect != "read" and (claim := ctx.journal.claim):
            if thread_future and not callbacks.has_awaitable_result(thread_future):
                orphaned_calls.register_thread_call(
                    ctx, start.idempotency_key, thread_future, timeout.when(), call.nested_runs
                )
            elif tool.reconcile:
                orphaned_calls.register_cancelled_async_call(claim)
        raise
    except (SystemExit, KeyboardInterrupt, BaseExceptionGroup) as error:
        callbacks.raise_if_exit(error)
        raise
    finally:
        current_nested_runs.reset(context_token)
        if progress:
            progress.close()


class _ProgressReporter:
    """Emits a running tool's progress updates, from any thread, in order and before its result."""

    def __init__(self, ctx: TurnContext, start: ToolStarted) -> None:
        self._ctx = ctx
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._pending_updates: deque[str] = deque()
        # Updates would bypass an `after_tool` hook that redacts the result, so it disables them.
        self._is_open = not select_hooks(ctx.policy.hooks, "after_tool", start.tool)

    def __call__(self, text: str) -> None:
        if self._is_open:
            self._pending_updates.append(self._ctx.redacted(text))
            with suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(self._emit_pending_updates)

    def _emit_pending_updates(self) -> None:
        while self._is_open and self._pending_updates:
            text = self._pending_updates.popleft()
            self._ctx.emit(events.ToolProgress(self._start.call_id, self._start.tool, text))

    def close(self) -> None:
        """Emit the pending updates, and discard any later ones."""
        self._emit_pending_updates()
        self._is_open = False


def _build_tool_context(
    ctx: TurnContext,
    start: ToolStarted,
    progress: _ProgressReporter,
    task_token: str,
    tool_state: dict[str, Any],
) -> ToolContext:
    """Return the `ToolContext` that the body of the call `start` receives."""

    def find_restriction(subject: Subject) -> Literal["deny", "ask", ""]:
        target = RuleTarget(subject.kind, start.args, [subject])
        rule_sets = ctx.policy.rules
        if any(rules.deny.find_restricting_rule(target) for rules in rule_sets):
            return "deny"
        return "ask" if any(rules.ask.find_restricting_rule(target) for rules in rule_sets) else ""

    def has_restricting_rules(kind: str) -> bool:
        return any(
            rules.deny.select_by_name(kind) or rules.ask.select_by_name(kind)
            for rules in ctx.policy.rules
        )

    owner, conversation_id = ctx.journal.key
    context = ToolContext(
        deps=ctx.deps,
        idempotency_key=start.idempotency_key,
        call_id=start.call_id,
        turn_id=ctx.state.turns[-1].started.id,
        conversation_id=conversation_id,
        owner=owner or None,
        progress=progress,
        results=ctx.branch.results,
        restricted=find_restriction,
        is_ruled=has_restricting_rules,
        task_token=task_token,
        state=tool_state,
    )
    call_state = ctx.turn.calls[start.call_id]
    if not (answer := call_state.form_answer):
        return context
    is_rerun = len(call_state.starts) > answer.start_count + 1
    return AnsweredToolContext(
        **asdict(context), answer=answer, is_rerun=is_rerun, effect=start.effect
    )
