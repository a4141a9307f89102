"""The result of a turn, and the values that it contains."""

from collections.abc import Callable
from typing import assert_never

from turnkeep._internal.nested_runs import report_nested_run
from turnkeep.decisions import DeferredCall, PendingApproval, Question, UnknownOutcome
from turnkeep.errors import NoOutput
from turnkeep.journal import phases
from turnkeep.journal.phases import Phase, Status
from turnkeep.journal.result_types import (
    ComputedDefaults,
    DelegateRecord,
    Failure,
    GrantReplay,
    HandoffRequest,
    PlannedCall,
    PlanUse,
    TerminalRequirementFailure,
    UnattendedDenial,
)
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Citation, Message, Text, Usage, WebSearchCall

__all__ = [
    "DelegateRecord",
    "Failure",
    "GrantReplay",
    "HandoffRequest",
    "PlanUse",
    "PlannedCall",
    "TerminalRequirementFailure",
    "TurnResult",
    "UnattendedDenial",
]


class TurnResult[OutputT = str]:
    """A snapshot of a turn that has ended or paused, covering all of its runs so far.

    `run`, `resume` and `Conversation.result` return it; applications do not construct one.

    Args:
        state: The conversation's state.
        turn: The summary of a turn that is not running.
        parse: Converts the answer's text to `output`, and raises `ValueError` if it cannot.
            Its second argument holds the defaults that were computed for the answer.

    Attributes:
        conversation_id: The id of the conversation.
        owner: The conversation's tenant, or None if it has none.
        turn_id: The id of the turn.
        agent: The name of the agent that was active last, after any handoffs.
        status: `"completed"`, `"paused"`, `"handoff"`, `"rejected"`, `"stopped"`, `"cancelled"`
            or `"failed"`.
        phase: The turn's phase, which holds the details of `status`.
        messages: This turn's part of the transcript, starting with the prompt.
        usage: The tokens and cost of the turn, including its delegates and reviewers.
        taint: The latest sources of untrusted content when the turn ended or paused.
        stop_reason: Why the turn was stopped or cancelled. For any other status, the stop reason
            of the last model response, or None if there was none.
        pending_approvals: The calls that need approval. Empty unless the turn is paused.
        unknown_outcomes: This turn's writes that may or may not have taken effect, and that have
            not been decided. They remain after the turn ends.
        deferred_calls: The calls that wait for a result, the user's answer or a time.
        handoff: The request that the caller must route if the status is `"handoff"`, or None.
        failure: Why the turn failed, or why its answer violated the output contract, or None.
        grant_replays: The calls that ran only because of a grant.
        plan_uses: The calls that ran only because the planner had listed them.
        unattended_denials: The calls that were denied because the turn was unattended.
        delegate_records: One record for each delegation.
    """

    def __init__(
        self, state: State, turn: TurnSummary, parse: Callable[[str, ComputedDefaults], OutputT]
    ) -> None:
        phase = turn.phase
        assert phase.status, "a running turn has no result"
        self.conversation_id: str = state.id
        self.owner: str | None = state.owner or None
        self.turn_id: str = turn.started.id
        self.agent: str = turn.agent
        self.status: Status = phase.status
        self.phase: Phase = phase
        self.messages: list[Message] = state.root.messages[turn.message_start : turn.message_end]
        self._text = turn.text
        self.usage: Usage = turn.usage
        self.taint: tuple[str, ...] = turn.final_taint if turn.is_final else state.root.taint
        self.stop_reason: str | None = (
            phase.reason if isinstance(phase, phases.Stopped | phases.Cancelled) else turn.last_stop
        )
        self.pending_approvals: list[PendingApproval] = []
        self.unknown_outcomes: list[UnknownOutcome] = []
        self.deferred_calls: list[DeferredCall] = []
        for question in turn.open_questions:
            match question:
                case PendingApproval():
                    if self.status == "paused":
                        self.pending_approvals.append(question.deep_copy())
                case UnknownOutcome():
                    self.unknown_outcomes.append(question.deep_copy())
                case DeferredCall():
                    self.deferred_calls.append(question.deep_copy())
                case _:
                    assert_never(question)
        self.handoff: HandoffRequest | None = (
            phase.request if isinstance(phase, phases.HandedOff) else None
        )
        self.failure: Failure | TerminalRequirementFailure | None = (
            phase.failure
            if isinstance(phase, phases.Failed | phases.TerminalRequirementFailed)
            else None
        )
        self.grant_replays: list[GrantReplay] = turn.grant_replays[:]
        self.plan_uses: list[PlanUse] = turn.plan_uses[:]
        self.unattended_denials: list[UnattendedDenial] = turn.unattended_denials[:]
        self.delegate_records: list[DelegateRecord] = turn.delegate_records[:]
        self._parse = parse
        self._answer_defaults = turn.answer_defaults
        self._parsed: tuple[OutputT, ...] = ()  # A list would make the class invariant.
        self._retained: object = None
        report_nested_run(self)

    def retain_reference(self, target: object) -> None:
        """Keep `target` from being garbage-collected while this result is alive."""
        self._retained = target

    @property
    def text(self) -> str:
        """The model's last text for the user, whatever the status."""
        report_nested_run(self)  # The turn may have run in a thread that inherited no context.
        return self._text

    @property
    def web_searches(self) -> list[WebSearchCall]:
        """The web searches in `messages`, which the provider ran."""
        parts = [part for message in self.messages for part in message.parts]
        return [part for part in parts if type(part) is WebSearchCall]

    @property
    def citations(self) -> list[Citation]:
        """The web pages that the `Text` parts of `messages` cite, in order."""
        report_nested_run(self)
        parts = [part for message in self.messages for part in message.parts]
        return [citation for part in parts if type(part) is Text for citation in part.citations]

    @property
    def questions(self) -> tuple[Question, ...]:
        """All open questions: `pending_approvals`, `unknown_outcomes`, `deferred_calls`."""
        return (*self.pending_approvals, *self.unknown_outcomes, *self.deferred_calls)

    @property
    def output(self) -> OutputT:
        """The answer, parsed as the agent's output type.

        Raises:
            NoOutput: If the turn did not complete, or completed with another output type.
        """
        report_nested_run(self)
        if not isinstance(self.phase, phases.Completed):
            raise NoOutput(self.explain())
        if not self._parsed:
            try:
                self._parsed = (self._parse(self.phase.response.text, self._answer_defaults),)
            except ValueError as error:
                raise NoOutput(
                    f"The turn completed with another output type. Read `text` instead. {error}"
                ) from None
        return self._parsed[0]

    def explain(self) -> str:
        """Return a description of how the turn ended and of what the caller can do next."""
        match self.phase:
            case phases.AwaitingDecision() if self.deferred_calls:
                waits = "; ".join(f"{item.tool} {item.status_text}" for item in self.questions)
                return (
                    f"The turn is paused: {waits}. Call resume() once a result is delivered, a "
                    "question is answered or a deadline has passed."
                )
            case phases.AwaitingDecision():
                tools = ", ".join(question.tool for question in self.questions)
                return (
                    f"The turn is paused for a decision on {tools}. Answer its pending_approvals "
                    "and unknown_outcomes, and pass the decisions to resume()."
                )
            case phases.Failed(failure):
                remedy = "Call resume() to continue."
                if failure.kind == "blocked":
                    remedy = "Review the agent's actions before you resume it."
                return f"The turn failed ({failure.kind}): {failure.message} {remedy}"
            case phases.Stopped(reason, resumable):
                remedy = "Call resume()" if resumable else "Send a new message"
                return (
                    f"The turn stopped early ({reason}); `text` holds the model's last text. "
                    f"{remedy} to continue."
                )
            case phases.Cancelled(reason):
                return f"The turn was {reason}. Send a new message to continue."
            case phases.HandedOff(request):
                return f"The turn was handed off to {request.target!r}. Route its `handoff`."
            case phases.TerminalRequirementFailed(failure):
                return f"The answer was rejected. {failure.message} Send a new message to retry."
            case phases.TurnReviewRejected() | phases.TerminalReviewRejected() as phase:
                return f"A reviewer rejected the turn: {phase.reason}"
            case phases.TurnReviewExhausted() | phases.TerminalReviewExhausted() as phase:
                return f"The turn was rejected after {phase.attempts} repairs: {phase.feedback}"
            case _:
                return "The turn completed."

    def __repr__(self) -> str:
        return (
            f"TurnResult(status={self.status!r}, text={self.text[:80]!r}, "
            f"conversation_id={self.conversation_id!r})"
        )
