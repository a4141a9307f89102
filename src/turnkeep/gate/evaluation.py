"""The gate's entry point, which decides whether a tool call may run."""

import logging

from turnkeep._internal.callbacks import ExitGuard, invoke_callback
from turnkeep._internal.json_codec import to_json_value
from turnkeep.decisions import Deny, PendingApproval
from turnkeep.errors import StoreError
from turnkeep.gate.approval_requirements import compute_approval_requirements
from turnkeep.gate.argument_resolution import resolve_arguments
from turnkeep.gate.argument_validation import InvalidArguments
from turnkeep.gate.hooks import HookFailed
from turnkeep.gate.rules import RuleTarget
from turnkeep.gate.tool_lookup import resolve_tool
from turnkeep.gate.types import (
    Allow,
    AnyTool,
    Ask,
    EvaluatedCall,
    GateContext,
    GateDecision,
    Refuse,
)
from turnkeep.journal.result_types import UnattendedDenial
from turnkeep.journal.state import CallState
from turnkeep.prompt.delimiters import wrap_in_tag
from turnkeep.tools.arguments import compute_call_signature
from turnkeep.tools.types import Assessment

log = logging.getLogger("turnkeep")

_EMPTY_ASSESSMENT = Assessment()
_MAX_IDENTICAL_OUTPUTS = 2


async def evaluate_call(ctx: GateContext, call_state: CallState) -> GateDecision:
    """Return whether to allow the call in `call_state`, refuse it, or ask for approval.

    The gate fails closed: an exception in any check refuses the call. Only `StoreError`
    propagates.
    """
    try:
        with ExitGuard():
            return _find_approver_denial(call_state) or await _run_checks(ctx, call_state)
    except InvalidArguments as error:
        message = f"Not run: invalid arguments for {call_state.call.name}. {error}."
        explanation = f"Invalid arguments for {call_state.call.name}: {error}."
        return Refuse("arguments", message, "failed", explanation=explanation)
    except HookFailed as error:
        message = f"Denied, and not run: {error}"
        signature = _compute_raw_signature(call_state)
        return Refuse("hook", message, signature=signature, explanation=str(error))
    except StoreError:
        raise
    except Exception as error:
        log.warning(
            "A check raised an exception, so a call of %s was denied.",
            call_state.call.name,
            exc_info=True,
        )
        message = f"Denied, and not run: a check raised {type(error).__name__}."
        explanation = f"A check of these arguments raised {type(error).__name__}."
        signature = _compute_raw_signature(call_state)
        return Refuse("check", message, signature=signature, explanation=explanation)


async def _run_checks(ctx: GateContext, call_state: CallState) -> GateDecision:
    """Run the gate's checks on a call in order, and return the first decision that applies."""
    # 1. Resolve the tool and its arguments. Hooks never see a call outside `allowed_tools`.
    tool = resolve_tool(ctx, call_state.call.name)
    if isinstance(tool, Refuse):
        return tool
    if not ctx.in_filter(tool.name):
        message = f"Denied: {tool.name} is not allowed in this turn."
        return Refuse("filter", message, signature=_compute_raw_signature(call_state))
    evaluated = await _resolve_and_assess(ctx, call_state, tool)
    call = evaluated.call
    only_file = ctx.state.turns[-1].started.only_file
    if only_file and str(call.args.get("path", only_file)) != only_file:
        message = f"Denied: only {only_file} may be edited in this turn."
        return Refuse("filter", message, signature=_compute_raw_signature(call_state))

    # 2. Refuse what no approval can allow.
    if refusal := _find_refusal(ctx, evaluated):
        return refusal

    # 3. Ask, unless an approval, a grant or a plan covers it. An unattended turn denies instead.
    requirements = await compute_approval_requirements(ctx, evaluated)
    if requirements.reasons:
        ask = Ask(
            call,
            requirements.reasons,
            requirements.needs,
            requirements.missing,
            evaluated.assessment.sensitive,
            requirements.approval_count,
            requirements.approved_by,
        )
        return build_unattended_denial(call_state, call.signature, ask) if ctx.unattended else ask

    # 4. Allow.
    return Allow(call, requirements.approval_id, requirements.grant, requirements.plan_use)


async def _resolve_and_assess(
    ctx: GateContext, call_state: CallState, tool: AnyTool
) -> EvaluatedCall:
    """Resolve the call's arguments, and run the `assess` function of `tool` on them."""
    call, hook_result = await resolve_arguments(ctx, call_state, tool)
    assessment = _EMPTY_ASSESSMENT
    if tool.assess:
        args = to_json_value(call.args)
        assessment = await invoke_callback(tool.assess, args, timeout=tool.timeout)
    rule_target = RuleTarget(tool.name, call.args, assessment.subjects)
    return EvaluatedCall(call_state, call, hook_result, assessment, rule_target)


def _find_approver_denial(call_state: CallState) -> Refuse | None:
    """Return a refusal if the call's approval request was answered with `Deny`."""
    approval = call_state.approval
    if not (approval and type(decision := approval.decision) is Deny):
        return None
    reason = f"\n{wrap_in_tag('reason', decision.reason)}" if decision.reason else ""
    message = f"Denied: this call was not approved, and did not run. Do not repeat it.{reason}"
    return Refuse("person", message, signature=approval.record.signature)


def _find_refusal(ctx: GateContext, evaluated: EvaluatedCall) -> Refuse | None:
    """Return the refusal, if any, from a deny rule, a block, an earlier denial or a loop."""
    call_state = evaluated.call_state
    signature = evaluated.call.signature
    for rules in ctx.policy.rules:
        if rule := rules.deny.find_restricting_rule(evaluated.rule_target):
            message = f"Denied by the rule {rule}. It did not run. Do not try it another way."
            explanation = f"The rule {rule} denies these arguments."
            return Refuse("rule", message, signature=signature, explanation=explanation)
    if block_reason := evaluated.hook_result.block or evaluated.assessment.refusal:
        message = f"Denied, and not run.\n{wrap_in_tag('reason', block_reason)}"
        explanation = f"These arguments are blocked: {block_reason.rstrip('.')}."
        return Refuse("hook", message, signature=signature, explanation=explanation)
    if call_state.approval or call_state.last_start:  # It passed the remaining checks earlier.
        return None
    if signature in ctx.state.denied_signatures and ctx.branch.role != "planner":
        message = "Denied: this same call was denied before. Do something else, or tell the user."
        return Refuse("repeat", message, signature=signature)
    _, repeat_count = ctx.branch.repeated_outputs.get(signature, ("", 0))
    if repeat_count >= _MAX_IDENTICAL_OUTPUTS and not ctx.is_workflow:
        return Refuse(
            "loop",
            "Not run: this exact call gave the same output the last two times. "
            "Use that output, try something different, or tell the user.",
        )
    return None


def _compute_raw_signature(call_state: CallState) -> str:
    """Return a signature of the unvalidated arguments, by which repeats of a call are counted."""
    return compute_call_signature(call_state.call.name, {"": call_state.call.arguments})


def build_unattended_denial(
    call_state: CallState, signature: str, request: Ask | PendingApproval
) -> Refuse:
    """Return the refusal of a call whose approval `request` cannot wait in an unattended turn."""
    if isinstance(request, Ask):
        tool, args = request.call.tool.name, request.call.args
    else:
        tool, args = request.tool, request.args
    missing = tuple(sorted(request.missing))
    return Refuse(
        "unattended",
        "Denied, and not run: it needs a person's approval, and nobody is there. "
        f"{request.reason} Do what you can without it, and say what is left to do.",
        signature=signature,
        denial=UnattendedDenial(call_state.call.id, tool, args, request.reason, missing),
    )
