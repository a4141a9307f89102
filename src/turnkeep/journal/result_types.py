"""Values that are stored in records and exposed by `TurnResult`."""

from typing import Any, Literal

from turnkeep.messages import Usage, Value

type ComputedDefaults = tuple[tuple[tuple[str | int, ...], Any], ...]
"""The path and the JSON value of each default that code computed, such as a new UUID."""


class ArgumentSource(Value, frozen=True, omit_defaults=True):
    """What a resume needs, beside a call's `args`, to rebuild the values that its body receives.

    A path is a list of the keys and indexes that lead to a value in the arguments.

    Attributes:
        input: The JSON arguments that were validated, or None if they are the model's.
        defaults: The path and the value of each default that code computed, such as a new UUID.
        secret_digest: A hash of the secrets that `args` masks, or `""`.
        model_secrets: The paths at which `input` masks a secret that the model wrote.
        hook_secrets: The paths at which `input` masks a secret that a hook supplies.
    """

    input: dict[str, Any] | None = None
    defaults: ComputedDefaults = ()
    secret_digest: str = ""
    model_secrets: tuple[tuple[str | int, ...], ...] = ()
    hook_secrets: tuple[tuple[str | int, ...], ...] = ()


class Failure(Value, frozen=True):
    """Why a turn failed.

    Attributes:
        kind: A `ModelError` kind, `"review"` for a reviewer that failed, or `"error"`.
            A workflow also has `"step"`, for an uncaught `StepError`, and `"workflow_changed"`.
        message: A description of the error.
        status: The HTTP status of the provider's response, or None.
        retry_after: The seconds that the provider asked the client to wait, or None.
        partial_text: The text that was streamed before the model call failed.
        request_id: The provider's id for the request that failed, or None.
    """

    kind: str
    message: str
    status: int | None = None
    retry_after: float | None = None
    partial_text: str = ""
    request_id: str | None = None


class TerminalRequirementFailure(Value, frozen=True):
    """How an answer violated its output contract.

    Attributes:
        kind: The answer was `"empty"`, `"invalid"` for its schema, `"truncated"` or a
            `"refusal"`, failed a `"validator"`, or came before a required call
            (`"tool_required"`).
        message: A description of the violation. It contains no text that the model generated.
    """

    kind: Literal["empty", "invalid", "truncated", "refusal", "validator", "tool_required"]
    message: str


class HandoffRequest(Value, frozen=True):
    """The model's request to transfer the conversation to another agent.

    Attributes:
        call_id: The id of the handoff call.
        target: The name of the agent or of the external target.
        reason: The model's reason.
    """

    call_id: str
    target: str
    reason: str = ""


class GrantReplay(Value, frozen=True):
    """A call that ran only because of a grant.

    Attributes:
        grant_id: The id of the grant.
        call_id: The id of the call.
        tool: The name of the tool.
        args: The arguments of the call.
        capabilities: The capabilities that the grant restored.
    """

    grant_id: str
    call_id: str
    tool: str
    args: dict[str, Any]
    capabilities: tuple[str, ...]


class PlannedCall(Value, frozen=True):
    """A call that the planner found the user's request to authorize.

    Attributes:
        tool: The name of the tool.
        args: The arguments as the planner wrote them. Content arguments are not compared.
        sources: The tools whose results may precede the call, if its tool has content arguments.
        agents: The agents whose tool of that name the planner was shown.
    """

    tool: str
    args: dict[str, Any]
    sources: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()


class PlanUse(Value, frozen=True):
    """A call that ran only because it was planned.

    Attributes:
        plan_id: The `id` of the `PlanMade` record.
        index: The index of the planned call in that record.
        call_id: The id of the call.
        tool: The name of the tool.
        args: The arguments of the call.
    """

    plan_id: str
    index: int
    call_id: str
    tool: str
    args: dict[str, Any]


class UnattendedDenial(Value, frozen=True):
    """A call that needed approval, and was denied because the turn was unattended.

    Attributes:
        call_id: The id of the call.
        tool: The name of the tool.
        args: The arguments of the call.
        reason: Why the call needed approval.
        missing: The capabilities that the call lacked.
    """

    call_id: str
    tool: str
    args: dict[str, Any]
    reason: str
    missing: tuple[str, ...] = ()


class DelegateRecord(Value, frozen=True):
    """One delegation of a task to another agent.

    Attributes:
        call_id: The id of the delegation call.
        target: The name of the delegate.
        task: The task that it was given.
        outcome: The status of the delegate's turn, or `"refused"` if that turn never started.
        model: The name of the delegate's model.
        usage: The tokens and cost of the delegate's turn.
        tainted: Whether the delegate's result tainted the caller.
    """

    call_id: str
    target: str
    task: str
    outcome: str
    model: str = ""
    usage: Usage = Usage()
    tainted: bool = False
