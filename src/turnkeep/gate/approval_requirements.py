"""Computes why a call needs approval, after applying recorded approvals, grants and plans."""

from msgspec import Struct

from turnkeep.decisions import ApprovalCause, Approve, PendingApproval, RunAgain
from turnkeep.gate.grant_cache import GrantCheck
from turnkeep.gate.rules import find_unverifiable_rule
from turnkeep.gate.types import EvaluatedCall, GateContext
from turnkeep.journal.result_types import GrantReplay, PlanUse
from turnkeep.policy.capabilities import REVOKED_BY_TAINT, parse_capabilities
lazy from turnkeep._internal.person_names import contains_name
lazy from turnkeep.gate.planned_calls import find_plan_objection, match_plan
lazy from turnkeep.gate.provenance import find_untrusted_addresses

_CHANGED_REASON = "A deploy, validator or hook changed the arguments that were approved or started."


class ApprovalRequirements(Struct):
    """What a call still needs approval for, and what has authorized the rest.

    Attributes:
        needs: The capabilities that the call uses.
        missing: Those that the agent lacks, before approvals and grants are applied.
        reasons: An explanation of each cause that still needs approval. If there are none, the
            call may run.
        approval_id: The id of the approved question that applies to the call, or `""`.
        grant: The use of a grant that restores the missing capabilities, or None.
        plan_use: The use of a planned call that does, or None.
        approval_count: How many distinct approvers must answer `reasons`.
        approved_by: The approver whose edit produced the arguments, if several are needed.
    """

    needs: frozenset[str]
    missing: set[str]
    reasons: dict[ApprovalCause, str] = {}
    approval_id: str = ""
    grant: GrantReplay | None = None
    plan_use: PlanUse | None = None
    approval_count: int = 1
    approved_by: tuple[str, ...] = ()


async def compute_approval_requirements(
    ctx: GateContext, evaluated: EvaluatedCall
) -> ApprovalRequirements:
    """Return what the call `evaluated` needs approval for, unless approved or granted already."""
    call = evaluated.call
    configured = ctx.policy.capabilities
    assessed_needs = evaluated.assessment.needs
    needs = call.tool.needs if assessed_needs is None else parse_capabilities(assessed_needs)
    available = configured - REVOKED_BY_TAINT if ctx.turn.response_taint else configured
    unapproved = set(needs - available)
    requirements = ApprovalRequirements(needs, missing=unapproved)

    approved = _find_call_approval(evaluated)
    requirements.reasons = await _collect_unapproved_reasons(ctx, evaluated, approved, requirements)
    if evaluated.call_state.approval and _reopen_vote(evaluated, requirements):
        approved = None
    if remembered := _find_remembered_approval(ctx, evaluated, requirements):
        requirements.reasons = {}
        requirements.approval_id = remembered.id
        unapproved = set()
    if approved:
        requirements.approval_id = approved.id
        unapproved = unapproved.difference(approved.missing)

    # No remembered approval, grant or mode covers the repetition of a write with unknown outcome.
    has_unknown_outcome = ctx.state.unknown_outcome_counts.get(call.signature)
    if has_unknown_outcome and not (approved and "doubt" in approved.causes):
        requirements.reasons["doubt"] = "The same call was made before, and may have taken effect."
    # A regenerated call rarely has identical arguments, so this applies to the whole tool.
    is_repeat = call.tool.name in ctx.state.root_turn.replaced_write_tools
    if is_repeat and not (approved and "doubt" in approved.causes):
        reason = f"{call.tool.name} already ran before the message was regenerated or edited."
        requirements.reasons.setdefault("doubt", reason)

    # Grants and plans restore only what taint revoked, never what the agent was not given.
    explanations: list[str] = []
    if unapproved and not requirements.reasons and unapproved <= configured:
        explanations = await _lift_taint(ctx, evaluated, unapproved, requirements)
        if requirements.grant or requirements.plan_use:
            return requirements
    if unapproved:
        reason = _describe_missing_capabilities(ctx, evaluated, unapproved)
        requirements.reasons["capability"] = " ".join([reason, *explanations])
    return requirements


async def _lift_taint(
    ctx: GateContext,
    evaluated: EvaluatedCall,
    revoked: set[str],
    requirements: ApprovalRequirements,
) -> list[str]:
    """Set the `grant` or `plan_use` that restores `revoked`, or return why there is none."""
    call, call_state = evaluated.call, evaluated.call_state
    addresses = find_untrusted_addresses(ctx, call) if call.tool.content else {}
    if grant := await ctx.grants.find_grant(
        call.tool, evaluated.rule_target, revoked, _list_grant_checks(ctx), addresses
    ):
        requirements.grant = GrantReplay(
            grant.id, call_state.call.id, call.tool.name, call.args, tuple(sorted(revoked))
        )
        return []
    explanations = []
    for name, field in sorted(call.tool.content.items()):
        paths = [path for path in addresses if path[: len(field)] == field]
        if found := ", ".join(sorted({item for path in paths for item in addresses[path]})):
            explanations.append(
                f"Its {name} has an address that is in no trusted input: {found:.500}."
            )
    if ctx.uses_planner and not call_state.approval:  # A call that was asked about stays so.
        if objection := find_plan_objection(ctx, call):
            return [*explanations, objection]
        await ctx.ensure_plan()
        plan_match = match_plan(ctx, call_state.call.id, call)
        if isinstance(plan_match, PlanUse):
            requirements.plan_use = plan_match
        else:
            explanations.append(plan_match)
    return explanations


def _list_grant_checks(ctx: GateContext) -> tuple[GrantCheck, ...]:
    """Return the checks of a grant. Without self-approval, the requester's own grants fail."""
    if ctx.policy.allow_self_approval:
        return ctx.policy.grant_checks
    requesters = ctx.state.turns[-1].requesters
    return (lambda grant: not contains_name(requesters, grant.created_by), *ctx.policy.grant_checks)


def _has_started(evaluated: EvaluatedCall) -> bool:
    """Return whether the call's last attempt started with these same arguments."""
    start = evaluated.call_state.last_start
    call = evaluated.call
    return start is not None and start.signature == call.signature and not call.has_changed


def _find_call_approval(evaluated: EvaluatedCall) -> PendingApproval | None:
    """Return the call's own approval request, if it was approved for exactly these arguments."""
    approval = evaluated.call_state.approval
    if approval is None or type(approval.decision) is not Approve:
        return None
    return None if evaluated.call.has_changed else approval.question


def _reopen_vote(evaluated: EvaluatedCall, requirements: ApprovalRequirements) -> bool:
    """Void the call's approval if one of several approvers edited it, or allowed it to run again.

    Returns whether it did. A call never needs fewer approvers than it was first asked with.
    """
    call_state = evaluated.call_state
    approval = call_state.approval
    assert approval
    count = max(requirements.approval_count, approval.question.approval_count)
    requirements.approval_count = count
    decision = call_state.question_state and call_state.question_state.decision
    is_edit = type(decision) is Approve and decision.args is not None
    if count == 1 or not decision or not (is_edit or type(decision) is RunAgain):
        return False
    requirements.reasons.setdefault("approval", approval.question.reason)
    if decision.by.strip() and approval.question.approval_count > 1:
        requirements.approved_by = () if evaluated.call.has_changed else (decision.by,)
    return True


async def _collect_unapproved_reasons(
    ctx: GateContext,
    evaluated: EvaluatedCall,
    approved: PendingApproval | None,
    requirements: ApprovalRequirements,
) -> dict[ApprovalCause, str]:
    """Return the reasons to ask, other than capabilities, unless `approved` covers them.

    The journal takes precedence over the current configuration: a new ask rule does not reopen an
    approved call, and removing a rule does not release a call that was already asked about. Sets
    the `approval_count` of `requirements` if the tool's `approval=` applies.
    """
    approval = evaluated.call_state.approval
    sensitive = evaluated.assessment.sensitive
    is_edited = bool(approval and approval.edited_args is not None)
    if _has_started(evaluated) or (approved and not is_edited and approved.sensitive >= sensitive):
        return {}
    reasons = await _collect_approval_reasons(ctx, evaluated)
    if "approval" in reasons:
        requirements.approval_count = evaluated.call.tool.approval_count
    if approved:  # An edit or an earlier call may have added a reason that the approver never saw.
        is_covered = approved.approval_count >= requirements.approval_count
        return {} if is_covered and _covers_reasons(approved, reasons, sensitive) else reasons
    if evaluated.call.has_changed and (approval or evaluated.call.tool.effect != "read"):
        reasons["approval"] = f"{reasons.get('approval', '')} {_CHANGED_REASON}".lstrip()
    if approval and not reasons:
        reasons["approval"] = approval.question.reason
    return reasons


async def _collect_approval_reasons(
    ctx: GateContext, evaluated: EvaluatedCall
) -> dict[ApprovalCause, str]:
    """Return the reasons to ask from `approval=`, ask rules, hooks and the tool's assessment."""
    reasons: dict[ApprovalCause, str] = {}
    tool = evaluated.call.tool
    target = evaluated.rule_target
    is_required = tool.approval
    if tool.approval_callback:
        is_required = await tool.approval_callback.invoke(
            evaluated.call.copy_values(), deps=ctx.deps, timeout=tool.timeout
        )
    if is_required:
        requirement = "approval" if tool.approval_count == 1 else f"{tool.approval_count} approvals"
        reasons["approval"] = f"{tool.name} requires {requirement}."
    for rules in ctx.policy.rules:
        if rule := rules.ask.find_restricting_rule(target):
            reasons["rule"] = f"The rule {rule} asks first."
    if evaluated.hook_result.ask:
        reasons["hook"] = evaluated.hook_result.ask
    tool_question = evaluated.assessment.question
    if tool_question and not any(rules.allow.permits_call(target) for rules in ctx.policy.rules):
        reasons["tool"] = tool_question
    elif target.subjects and (rule := find_unverifiable_rule(ctx.policy.rules, target)):
        reasons["tool"] = f"What it does cannot be checked against the rule {rule}."
    return reasons


def _covers_reasons(
    question: PendingApproval, reasons: dict[ApprovalCause, str], sensitive: bool
) -> bool:
    """Return whether `question` showed the approver all `reasons`, and that it is `sensitive`.

    A different ask rule counts as a different reason.
    """
    return (question.sensitive or not (sensitive and "tool" in reasons)) and all(
        cause in question.causes and (cause != "rule" or reason in question.reason)
        for cause, reason in reasons.items()
    )


def _find_remembered_approval(
    ctx: GateContext, evaluated: EvaluatedCall, requirements: ApprovalRequirements
) -> PendingApproval | None:
    """Return the question of a remembered approval that covers all `requirements` of the call."""
    if not (requirements.reasons or requirements.missing) or requirements.approval_count > 1:
        return None
    call = evaluated.call
    sensitive = evaluated.assessment.sensitive
    for remembered in ctx.state.remembered_approvals.values():
        question = remembered.question
        in_scope = (
            remembered.signature == call.signature
            if remembered.signature is not None
            else question.tool == call.tool.name and not sensitive
        )
        if (
            in_scope
            and question.path[-1] == ctx.branch.agent
            and requirements.missing.issubset(question.missing)
            and _covers_reasons(question, requirements.reasons, sensitive)
        ):
            return question
    return None


def _describe_missing_capabilities(
    ctx: GateContext, evaluated: EvaluatedCall, missing: set[str]
) -> str:
    """Return a sentence that says why the call needs the `missing` capabilities and lacks them."""
    tool = evaluated.call.tool
    is_declared = tool.declares_needs or evaluated.assessment.needs is not None
    untrusted = ", untrusted=True" if tool.untrusted and tool.effect == "read" else ""
    default_note = f" (the default for effect={tool.effect!r}{untrusted}; needs= narrows it)"
    causes = []
    if unconfigured := missing - ctx.policy.capabilities:
        causes.append(f"this agent was not given {' and '.join(sorted(unconfigured))}")
    if missing - unconfigured:
        causes.append(f"the model has read untrusted content: {'; '.join(ctx.turn.response_taint)}")
    need = f"{tool.name} needs {' and '.join(sorted(missing))}{'' if is_declared else default_note}"
    return f"{need}, and {', and '.join(causes)}."
