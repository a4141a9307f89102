"""The inputs and the decisions of the gate."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from turnkeep._internal.nested_runs import NestedRuns
from turnkeep.decisions import ApprovalCause
from turnkeep.gate.grant_cache import GrantCache
from turnkeep.gate.hooks import HookEvent, HookInput, HookResult
from turnkeep.gate.policy import Policy
from turnkeep.gate.rules import RuleTarget
from turnkeep.journal.records import RefusalCause
from turnkeep.journal.result_types import ArgumentSource, GrantReplay, PlanUse, UnattendedDenial
from turnkeep.journal.state import Branch, CallState, State, Turn
from turnkeep.messages import Outcome
from turnkeep.tools.arguments import compute_call_signature
from turnkeep.tools.definition import Tool
from turnkeep.tools.parameters import ValidatedArguments
from turnkeep.tools.types import Assessment

type AnyTool = Tool[..., Any]


class GateContext(Protocol):
    """The members of `TurnContext` that the gate uses."""

    state: State
    branch: Branch
    grants: GrantCache
    asked_calls: dict[str, ResolvedCall]
    deps: Any
    is_workflow: bool

    @property
    def policy(self) -> Policy: ...
    @property
    def turn(self) -> Turn: ...
    @property
    def tools(self) -> Mapping[str, AnyTool]: ...
    @property
    def unattended(self) -> bool: ...
    def in_filter(self, tool: str) -> bool: ...
    def permits(self, tool: str) -> bool: ...
    def hook_input(self, event: HookEvent, **fields: Any) -> HookInput: ...
    def list_trusted_instructions(self) -> list[str]: ...
    @property
    def uses_planner(self) -> bool: ...
    async def ensure_plan(self) -> None: ...
    async def flush(self) -> None: ...


class ResolvedCall(Struct):
    """A call with its final, validated arguments.

    Attributes:
        tool: The tool to run.
        args: The JSON projection of the arguments, with secrets masked.
        signature: Identifies the tool and the values of the arguments.
        notes: Context from hooks, which is appended to the call's result for the model.
        validated: The validation that produced `args`, or None if the call is only being reported.
        source: What the journal needs to repeat that validation.
        has_changed: Whether the values differ from those that were approved or last started.
        nested_runs: The agent runs inside the call's body, once that has started.
    """

    tool: AnyTool
    args: dict[str, Any]
    signature: str
    notes: Sequence[str] = ()
    validated: ValidatedArguments | None = None
    source: ArgumentSource | None = None
    has_changed: bool = False
    nested_runs: NestedRuns | None = None

    @property
    def fixed_signature(self) -> str:
        """The signature of the call without its content arguments."""
        assert self.validated
        fixed = self.tool.omit_content(self.validated.identity)
        return compute_call_signature(self.tool.name, fixed)

    def copy_values(self) -> dict[str, Any]:
        """Return the typed arguments by parameter name, as a copy that a callback may mutate."""
        assert self.validated
        return self.validated.copy_values()


class EvaluatedCall(Struct):
    """A resolved call, with the inputs that the gate's checks need.

    Attributes:
        call_state: The call's recorded questions and attempts.
        call: The call with its final arguments.
        hook_result: The merged result of its `before_tool` hooks.
        assessment: The tool's own assessment of the arguments.
        rule_target: The call in the form that rules match.
    """

    call_state: CallState
    call: ResolvedCall
    hook_result: HookResult
    assessment: Assessment
    rule_target: RuleTarget


class Allow(Struct):
    """The call may run.

    Attributes:
        call: The call with its final arguments.
        approval_id: The id of the approved question that authorizes it, or `""`.
        grant: The use of a grant that authorizes it, or None.
        plan_use: The use of a planned call that authorizes it, or None.
    """

    call: ResolvedCall
    approval_id: str = ""
    grant: GrantReplay | None = None
    plan_use: PlanUse | None = None


class Ask(Struct):
    """The call needs approval.

    Attributes:
        call: The call with its final arguments.
        reasons: An explanation of each cause.
        needs: The capabilities that the call uses.
        missing: Those that the agent lacks.
        sensitive: Whether the tool excludes the call from blanket approvals.
        approval_count: How many distinct approvers the call needs.
        approved_by: Those who count already: the approver who wrote the arguments.
    """

    call: ResolvedCall
    reasons: dict[ApprovalCause, str]
    needs: frozenset[str]
    missing: set[str]
    sensitive: bool
    approval_count: int
    approved_by: tuple[str, ...]

    @property
    def reason(self) -> str:
        """All `reasons` as one text."""
        return " ".join(self.reasons.values())


class Refuse(Struct):
    """The call must not run.

    Attributes:
        cause: What refused it.
        message: The call's result, which the model receives.
        outcome: The outcome to record.
        signature: The signature by which repetitions of the call are recognized, or `""`.
        revealed_tools: The unadvertised tools to offer from now on.
        denial: The details of the denial if the turn is unattended, or None.
        explanation: The cause as a sentence for an approver who edited the call, or `""`.
    """

    cause: RefusalCause
    message: str
    outcome: Outcome = "denied"
    signature: str = ""
    revealed_tools: tuple[str, ...] = ()
    denial: UnattendedDenial | None = None
    explanation: str = ""


type GateDecision = Allow | Ask | Refuse
