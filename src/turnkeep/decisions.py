"""The questions for which a turn waits, and the decisions that answer them."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self

from turnkeep.messages import Value
lazy from turnkeep._internal.person_names import contains_name

EXPIRY_AUTHOR = "expiry"
"""The `by` of the denial that ends an expired approval."""

ApprovalScope = Literal["arguments", "tool"]
"""Which later calls a remembered approval covers."""

ApprovalCause = Literal["approval", "rule", "hook", "tool", "capability", "doubt"]
"""Why a call needs approval. See `PendingApproval.causes`."""

Origin = Literal["user", "trusted", "untrusted", "model"]
"""Where a value appears. See `ValueOrigin.origin`."""


class ValueOrigin(Value, frozen=True):
    """Where one value of a call's arguments appears. It is for display, and authorizes nothing.

    Attributes:
        argument: The argument's name, or the dotted path of a nested value, such as `to.0`.
        value: The value as text, cut to 200 characters, or one address in a longer text.
        origin: The most trusted input that has the value: a message of the `"user"`, the
            instructions or a `"trusted"` result, or only `"untrusted"` content. If none has it, the
            `"model"` wrote it.
        source: The source of that untrusted content, or `""`.
    """

    argument: str
    value: str
    origin: Origin
    source: str = ""


class Answer(Value, frozen=True, kw_only=True):
    """Base class of all decisions.

    Attributes:
        by: Who made the decision. It is recorded in the journal as given, without verification.
    """

    by: str = ""


class Approve(Answer, frozen=True, tag="approve"):
    """Allows the call of a `PendingApproval` to run.

    Attributes:
        id: The id of the question.
        args: Arguments that replace all of the model's, or None to keep them. The gate evaluates
            the replacement again.
        remember: Extends the approval to the rest of the conversation: `"arguments"` covers calls
            of this tool with the same arguments, and `"tool"` every call of this tool.
        reason: A note for the journal.
        vouch_for: Items of the question's `taint` that the approver declares safe, as
            `Conversation.vouch_for` does.
    """

    id: str
    args: dict[str, Any] | None = None
    remember: ApprovalScope | None = None
    reason: str = ""
    vouch_for: tuple[str, ...] = ()


class Deny(Answer, frozen=True, tag="deny"):
    """Refuses the call of a `PendingApproval`.

    Attributes:
        id: The id of the question.
        reason: An explanation, which is recorded in the journal and sent to the model.
    """

    id: str
    reason: str = ""


class Settle(Answer, frozen=True, tag="settle"):
    """Supplies the result of an `UnknownOutcome`, without running its call again.

    Attributes:
        id: The id of the question.
        result: Text or a JSON value, which the model receives as the call's result.
        reason: A note for the journal.
    """

    id: str
    result: Any
    reason: str = ""


class RunAgain(Answer, frozen=True, tag="retry"):
    """Allows the call of an `UnknownOutcome` to run again.

    Attributes:
        id: The id of the question.
        reason: A note for the journal.
    """

    id: str
    reason: str = ""


class Resolve(Answer, frozen=True, tag="resolve"):
    """Supplies the result of a `DeferredCall`.

    Attributes:
        id: The id of the question.
        result: Text or a JSON value. It is checked, redacted and passed to hooks like any result.
    """

    id: str
    result: Any


class Fail(Answer, frozen=True, tag="fail"):
    """Reports that a `DeferredCall` failed and had no effect.

    Attributes:
        id: The id of the question.
        message: The error that the model receives.
    """

    id: str
    message: str


Decision = Approve | Deny | Settle | RunAgain | Resolve | Fail
"""Any answer to a question."""

Decisions = Decision | Iterable[Decision]
"""One decision or several."""


class _Question(Value, frozen=True):
    """The fields that all question types share.

    `accepted_decisions`, `status_text` and `deadline` deliberately have no default here, so that
    mypy reports each of their uses on `Question` until a new type defines them.

    Attributes:
        id: The id that a decision refers to.
        call_id: The id of the tool call.
        tool: The name of the tool.
        args: The validated arguments of the call.
        reason: Why a person is asked, in text that can be displayed.
    """

    id: str
    call_id: str
    tool: str
    args: dict[str, Any]
    reason: str

    def deep_copy(self) -> Self:
        """Return a copy whose `args` can be modified without changing the conversation's state."""
        return copy.deepcopy(self)


class PendingApproval(_Question, frozen=True, tag="approval"):
    """A tool call that needs a person's approval before it runs.

    Attributes:
        id: The id that a decision refers to.
        call_id: The id of the tool call.
        tool: The name of the tool.
        args: The arguments that will run, after validation and hooks.
        reason: Why approval is needed, in text that can be displayed.
        causes: What requires the approval: the tool's `approval=` option (`"approval"`), an ask
            rule (`"rule"`), a hook (`"hook"`), the tool's assessment of the call (`"tool"`), a
            missing capability (`"capability"`), or an earlier call that this one may repeat,
            because its outcome is unknown or its turn was replaced (`"doubt"`).
        path: The names of the agents from the root agent to the one that made the call.
        needs: The capabilities that the call uses.
        missing: The capabilities that the call lacks.
        taint: The sources of untrusted content that the model had read, if any capability is
            missing.
        sensitive: Whether the tool marked the call as one that neither an approval of the whole
            tool nor the accept-edits mode covers.
        expires_at: The Unix time from which the call counts as denied, or None.
        approval_count: How many approvals with distinct `by` names the call needs.
        approved_by: The names of those whose approvals are recorded, while more are needed.
        excluded_approvers: With `allow_self_approval=False`, the names of those who made the
            request. An empty name means that one is not recorded, so nobody can approve.
        provenance: Where each value in `args` appears, if taint is a cause.
        accepted_decisions: The decision types that answer this question.
        status_text: The call's status as a phrase that follows the tool's name.
    """

    accepted_decisions: ClassVar[tuple[type[Decision], ...]] = (Approve, Deny)
    status_text: ClassVar[str] = "needs approval"

    causes: tuple[ApprovalCause, ...] = ()
    path: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    taint: tuple[str, ...] = ()
    sensitive: bool = False
    expires_at: float | None = None
    approval_count: int = 1
    approved_by: tuple[str, ...] = ()
    excluded_approvers: tuple[str, ...] = ()
    provenance: tuple[ValueOrigin, ...] = ()

    def is_approved_by(self, name: str) -> bool:
        """Return whether `name` is in `approved_by`, ignoring letter case and outer whitespace.

        Args:
            name: The `by` name of an approver.
        """
        return contains_name(self.approved_by, name)

    @property
    def deadline(self) -> float | None:
        """The Unix time from which no decision is accepted: `expires_at`."""
        return self.expires_at

    def approve(
        self,
        args: dict[str, Any] | None = None,
        *,
        remember: ApprovalScope | None = None,
        vouch_for: str | Iterable[str] = (),
        reason: str = "",
        by: str = "",
    ) -> Approve:
        """Return a decision that allows the call. Pass it to `resume` or `decide`.

        Args:
            args: Arguments that replace all of the model's, or None to keep them.
            remember: Also allow, for the rest of the conversation, calls with the same
                `"arguments"` or every call of the `"tool"`.
            vouch_for: One or several items of `taint` to declare safe, so that they cause no
                further questions.
            reason: A note for the journal.
            by: Who made the decision.
        """
        sources = (vouch_for,) if isinstance(vouch_for, str) else tuple(vouch_for)
        return Approve(self.id, args, remember, reason, sources, by=by)

    def deny(self, reason: str = "", *, by: str = "") -> Deny:
        """Return a decision that refuses the call. Pass it to `resume` or `decide`.

        Args:
            reason: An explanation, which is recorded in the journal and sent to the model.
            by: Who made the decision.
        """
        return Deny(self.id, reason, by=by)


class UnknownOutcome(_Question, frozen=True, tag="unknown"):
    """A write that started and may or may not have taken effect.

    Attributes:
        id: The id that a decision refers to.
        call_id: The id of the tool call.
        tool: The name of the tool.
        args: The arguments with which the call started.
        reason: Why the outcome is unknown, such as a crash or a timeout.
        idempotency_key: The key that the tool received, for looking the write up in the external
            system.
        path: The names of the agents from the root agent to the one that made the call.
        accepted_decisions: The decision types that answer this question.
        status_text: The call's status as a phrase that follows the tool's name.
    """

    accepted_decisions: ClassVar[tuple[type[Decision], ...]] = (Settle, RunAgain)
    status_text: ClassVar[str] = "has an unknown outcome"

    idempotency_key: str
    path: tuple[str, ...] = ()

    @property
    def deadline(self) -> float | None:
        """Always None: an unknown outcome stays open until it is decided."""
        return None

    def settle(self, result: Any, *, reason: str = "", by: str = "") -> Settle:
        """Return a decision that supplies the call's result. Pass it to `resume` or `decide`.

        Args:
            result: Text or a JSON value, which the model receives as the call's result.
            reason: A note for the journal.
            by: Who made the decision.
        """
        return Settle(self.id, result, reason, by=by)

    def retry(self, *, reason: str = "", by: str = "") -> RunAgain:
        """Return a decision that allows the call to run again. Pass it to `resume` or `decide`.

        Args:
            reason: A note for the journal.
            by: Who made the decision.
        """
        return RunAgain(self.id, reason, by=by)


class DeferredCall(_Question, frozen=True, tag="deferred"):
    """A call whose body has run, and which waits for a result, an answer or a time.

    Attributes:
        id: The id that a decision refers to.
        call_id: The id of the tool call.
        tool: The name of the tool.
        args: The arguments with which the call started.
        reason: What the call waits for, in text that can be displayed.
        path: The names of the agents from the root agent to the one that made the call.
        prompt: The question that the conversation's user answers, or None.
        schema: The JSON Schema that the result must match, or None.
        deadline: The Unix time at which the wait ends, or None.
        is_timer: Whether the call succeeds at `deadline`, because its tool returned `Sleep`.
        is_client: Whether the user's chat front end runs the call, and supplies its result.
        accepted_decisions: The decision types that answer this question.
    """

    accepted_decisions: ClassVar[tuple[type[Decision], ...]] = (Resolve, Fail)

    path: tuple[str, ...] = ()
    prompt: str | None = None
    schema: dict[str, Any] | None = None
    deadline: float | None = None
    is_timer: bool = False
    is_client: bool = False

    @property
    def status_text(self) -> str:
        """The call's status as a phrase that follows the tool's name."""
        if self.is_timer:
            return "is sleeping"
        return "is waiting for an answer" if self.prompt else "is waiting for its result"

    def resolve(self, result: Any, *, by: str = "") -> Resolve:
        """Return a decision that supplies the call's result. Pass it to `resume` or `decide`.

        Args:
            result: Text or a JSON value, which must match `schema`.
            by: Who supplied it.
        """
        return Resolve(self.id, result, by=by)

    def fail(self, message: str, *, by: str = "") -> Fail:
        """Return a decision that fails the call. Pass it to `resume` or `decide`.

        Args:
            message: The error that the model receives.
            by: Who reported it.
        """
        return Fail(self.id, message, by=by)


# Code that treats the question types differently uses `match` with `assert_never`, so that mypy
# reports it when a type is added here.
Question = PendingApproval | UnknownOutcome | DeferredCall
"""Anything that a turn can wait for."""
