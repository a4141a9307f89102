"""Evaluate an approver's edited arguments with the gate, before the decision is posted.

The gate evaluates them again before the call runs. This check keeps the question open if it would
refuse them.
"""

from typing import Any

from msgspec.structs import replace

from turnkeep import events
from turnkeep.decisions import Approve
from turnkeep.errors import DecisionError, StoreError
from turnkeep.gate.evaluation import evaluate_call
from turnkeep.gate.types import Refuse
from turnkeep.journal.state import Branch, CallState
from turnkeep.stores.journal import Journal
from turnkeep.turn.active_agent import load_tools
from turnkeep.turn.context import TurnContext
from turnkeep.turn.dependencies import DepsScope, lacks_deps
from turnkeep.turn.spec import AgentSpec, TurnOptions


async def validate_edit(journal: Journal, spec: AgentSpec, decision: Approve, deps: Any) -> None:
    """Raise `DecisionError` if the gate refuses `decision.args`. Nothing is appended to `journal`.

    A check that `spec` cannot run, for lack of the tool or of the turn's deps, is left to the
    process that resumes the turn.
    """
    state = journal.state
    asked = state.question_states[decision.id].record
    branch = state.branches[asked.branch]
    if (ctx := _build_context(journal, spec, branch)) is None:
        return
    tool_name = asked.question.tool
    call_state = ctx.turn.calls[asked.question.call_id]
    assert call_state.approval
    approval = replace(call_state.approval, decision=decision, is_open=False)
    edited_state = replace(call_state, approval=approval, question_state=approval)
    try:
        if lacks_deps(spec, deps, state.root_turn.started):
            refusal = await _evaluate_without_deps(ctx, edited_state, tool_name)
        else:
            async with DepsScope(spec, deps) as deps_scope:
                if _needs_deps(ctx, tool_name):
                    ctx.deps = await deps_scope.resolve_deps(state.root_turn.started.context)
                ctx.agent.tools = await load_tools(ctx.spec, ctx.deps)
                refusal = await _find_refusal(ctx, edited_state, tool_name)
    except StoreError:
        raise
    except Exception as error:
        raise DecisionError(
            f"The edit of {tool_name} could not be checked: loading the agent's deps or tools "
            f"raised {type(error).__name__}. The question is still open."
        ) from error
    if refusal:
        explanation = ctx.redacted(refusal.explanation or refusal.message)
        raise DecisionError(f"{explanation} The question is still open.")


def _build_context(journal: Journal, root_spec: AgentSpec, branch: Branch) -> TurnContext | None:
    """Return a context for `branch`, or None if `root_spec` does not reach the branch's agent."""
    assert branch.turn
    parent = None
    spec: AgentSpec | None = root_spec
    if branch.parent:
        parent = _build_context(journal, root_spec, branch.parent)
        spec = parent.spec.delegates.get(branch.turn.started.agent) if parent else None
    if spec is None:
        return None
    ctx = TurnContext(journal, branch, spec, TurnOptions(), events.discard_event, parent=parent)
    return ctx if ctx.spec.name == branch.agent else None


def _needs_deps(ctx: TurnContext, tool_name: str) -> bool:
    """Return whether a toolset, a hook or the approval predicate of `tool_name` may take deps."""
    tool = ctx.spec.tools.get(tool_name)
    callbacks = [tool and tool.approval_callback, *(hook.callback for hook in ctx.policy.hooks)]
    return bool(ctx.spec.toolsets) or any(item and item.takes_deps for item in callbacks)


async def _evaluate_without_deps(
    ctx: TurnContext, call_state: CallState, tool_name: str
) -> Refuse | None:
    """Like `_find_refusal`, but only with the tools and checks that take no deps."""
    assert call_state.approval
    if (source := call_state.approval.record.source) and source.hook_secrets:
        return None  # The arguments cannot be restored without the hook that supplied a secret.
    hooks = tuple(hook for hook in ctx.policy.hooks if not hook.callback.takes_deps)
    ctx.agent.policy = replace(ctx.policy, hooks=hooks)
    ctx.agent.tools = ctx.spec.tools
    refusal = await _find_refusal(ctx, call_state, tool_name)
    is_inconclusive = refusal and refusal.cause == "check" and _needs_deps(ctx, tool_name)
    return None if is_inconclusive else refusal


async def _find_refusal(ctx: TurnContext, call_state: CallState, tool_name: str) -> Refuse | None:
    """Return the gate's refusal of the call, or None if it has none or `ctx` lacks the tool."""
    if tool_name not in ctx.tools:
        return None
    decision = await evaluate_call(ctx, call_state)
    return decision if isinstance(decision, Refuse) else None
