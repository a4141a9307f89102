"""Matches a call against the plan of its turn."""

from collections.abc import Iterator
from typing import Any

from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME, HANDOFF_TOOL_NAME, SEARCH_TOOL_NAME
from turnkeep.decisions import Deny
from turnkeep.gate.argument_validation import InvalidArguments, validate_arguments
from turnkeep.gate.provenance import find_untrusted_addresses
from turnkeep.gate.types import GateContext, ResolvedCall
from turnkeep.journal.result_types import PlannedCall, PlanUse
from turnkeep.tools.content_fields import replace_fields

# These return nothing but tool names, or what a delegate made of its own calls' results.
_TOOLS_WITHOUT_DATA = frozenset({DELEGATE_TOOL_NAME, HANDOFF_TOOL_NAME, SEARCH_TOOL_NAME})


def find_plan_objection(ctx: GateContext, call: ResolvedCall) -> str:
    """Return a sentence on the answer of a person that keeps `call` out of any plan, or `""`.

    The planner sees neither replies nor denials, since both answer what a model wrote.
    """
    turn = ctx.state.root_turn.summary
    if turn.has_user_reply:
        return "No plan applies, because the user has replied to a question since the request."
    is_denied = any(
        type(item.decision) is Deny
        and item.question.tool == call.tool.name
        and call.tool.omit_content(item.question.args) == call.tool.omit_content(call.args)
        for item in turn.question_states
    )
    return "No plan applies, because such a call was denied in this turn." if is_denied else ""


def match_plan(ctx: GateContext, call_id: str, call: ResolvedCall) -> PlanUse | str:
    """Return the use of the planned call that covers `call`, or a sentence on why there is none.

    The planner cannot know which calls have run, so each earlier call of the turn with the same
    fixed arguments uses up one planned call, whatever authorized it.
    """
    inputs = ctx.state.inputs
    plan = inputs.plan
    if plan is None or plan.failure:
        return "The planner made no plan."
    signature = call.fixed_signature
    candidates = {
        index: _validate_planned_call(planned, call)
        for index, planned in enumerate(plan.calls)
        if planned.tool == call.tool.name and ctx.branch.agent in planned.agents
    }
    indexes = [
        index for index, item in candidates.items() if item and item.fixed_signature == signature
    ]
    if not indexes:
        return _describe_mismatch(call, list(candidates.values()))
    used_indexes = set()
    unplanned_count = 0
    for start in inputs.turn_starts.values():
        if start.call_id == call_id:
            continue
        if start.plan_use and start.plan_use.plan_id == plan.id:
            used_indexes.add(start.plan_use.index)
        else:
            unplanned_count += (start.fixed_signature or start.signature) == signature
    reason = "The planned call was already made."
    for index in [index for index in indexes if index not in used_indexes][unplanned_count:]:
        other_tools = inputs.result_tools - _TOOLS_WITHOUT_DATA - {*plan.calls[index].sources}
        if call.tool.content and other_tools:
            reason = f"It was not planned to follow a result of {', '.join(sorted(other_tools))}."
        elif find_untrusted_addresses(ctx, call):
            return "A planned call cannot have such an address."
        else:
            return PlanUse(plan.id, index, call_id, call.tool.name, call.args)
    return reason


def _validate_planned_call(planned: PlannedCall, call: ResolvedCall) -> ResolvedCall | None:
    """Return `planned` with the content of `call`, or None if that is not a valid call.

    Both pass the same validation, so notation and defaults make no difference.
    """
    assert call.validated
    args = replace_fields(planned.args, call.tool.content.values(), call.validated.input)
    try:
        return validate_arguments(call.tool, args)
    except InvalidArguments:
        return None


def _describe_mismatch(call: ResolvedCall, candidates: list[ResolvedCall | None]) -> str:
    """Return a sentence on how `call` differs from the closest of the planned `candidates`."""
    if not candidates:
        return f"The plan for the user's request has no call of {call.tool.name}."
    differences = [
        list(_iterate_differences(_get_fixed_identity(call), _get_fixed_identity(candidate), ""))
        for candidate in candidates
        if candidate
    ]
    if not differences:
        return f"The planned call of {call.tool.name} has invalid arguments."
    paths = min(differences, key=len)
    return f"It differs from the planned call in {', '.join(paths):.500}."


def _get_fixed_identity(call: ResolvedCall) -> dict[str, Any]:
    assert call.validated
    return call.tool.omit_content(call.validated.identity)


def _iterate_differences(first: Any, second: Any, path: str) -> Iterator[str]:
    """Yield the dotted path of each field in which the JSON values `first` and `second` differ."""
    if type(first) is dict and type(second) is dict:
        for key in first | second:
            key_path = f"{path}.{key}" if path else key
            yield from _iterate_differences(first.get(key), second.get(key), key_path)
    elif first != second:
        yield path
