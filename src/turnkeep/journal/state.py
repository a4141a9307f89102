"""The state that results from folding a journal's records. Only `journal.fold` modifies it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, assert_never

from msgspec import Struct, field

from turnkeep.decisions import (
    Approve,
    Decision,
    DeferredCall,
    Deny,
    PendingApproval,
    Question,
    UnknownOutcome,
)
from turnkeep.journal.input_log import InputLog
from turnkeep.journal.phases import Phase, ReadyForTurn, is_final
from turnkeep.journal.records import (
    Asked,
    Configured,
    Decided,
    FormAnswered,
    MessageAdded,
    RefusalCause,
    ResultDelivered,
    ToolFinished,
    ToolStarted,
    TurnStarted,
)
from turnkeep.journal.result_types import (
    ComputedDefaults,
    DelegateRecord,
    GrantReplay,
    HandoffRequest,
    PlanUse,
    UnattendedDenial,
)
from turnkeep.messages import Message, ModelResponse, StopReason, ToolCall, Usage

type RefusalCategory = RefusalCause | Literal["denial"]
"""How a refusal is counted: a lasting denial as `"denial"`, and its repetition as `"repeat"`."""


class QuestionOrigin(Struct, frozen=True, eq=False):
    """The state of the conversation when a question was asked, which an approver is shown.

    Attributes:
        turn: The root branch's turn.
        prompt: The user's latest message.
        prompt_author: The author of `prompt`, or `""` if that is not recorded.
        model_text: The latest text in the turn from the model that made the call.
        config: The configuration of that model's request, with the tool's definition.
    """

    turn: TurnSummary
    prompt: Message | None
    prompt_author: str
    model_text: str
    config: Configured | None


class QuestionState[QuestionT: Question](Struct, eq=False):
    """A question and its decision.

    Attributes:
        question: `record.question`, with its specific type.
        record: The record that asked the question.
        decision: The recorded decision, or None.
        is_open: False once the question is decided. It also closes when its call gets a
            result, except that an unknown outcome closes only on a delivered one.
        read_count: `InputLog.read_count` when an approval was requested.
        call_state: The call that the question is about.
        origin: What led to the question.
        decided_records: Every vote, and last the decision.
        delivery: The record of the delivered result that closed the question, or None.
    """

    question: QuestionT
    record: Asked
    decision: Decision | None = None
    is_open: bool = True
    read_count: int = 0
    call_state: CallState | None = None
    origin: QuestionOrigin | None = None
    decided_records: tuple[Decided, ...] = ()
    delivery: ResultDelivered | None = None

    @property
    def edited_args(self) -> dict[str, Any] | None:
        """The arguments that the approver substituted for the model's, or None."""
        return self.decision.args if type(self.decision) is Approve else None


type AnyQuestionState = (
    QuestionState[PendingApproval] | QuestionState[UnknownOutcome] | QuestionState[DeferredCall]
)
"""The state of any question. It has one member for each member of `Question`."""


class FormAnswer(Struct, frozen=True):
    """The answer to a form that a call presented.

    Attributes:
        record: The answer.
        continuation: The value that the call's body recorded with the form.
        start_count: The number of the call's attempts at the time of the answer.
    """

    record: FormAnswered
    continuation: Any
    start_count: int


class CallState(Struct, eq=False):
    """One tool call of the current model response.

    Attributes:
        call: The call as the model wrote it.
        approval: The call's latest approval request.
        question_state: The latest question of any type since `last_start`.
        has_earlier_edit: Whether an approval before `approval` edited the arguments.
        last_start: The latest attempt, even if withdrawn. It fixes the arguments and the
            idempotency key of the next attempt.
        starts: The attempts that were not withdrawn.
        result: The call's result, or None while it has none.
        form_answer: The answer to the call's latest form, or None.
    """

    call: ToolCall
    approval: QuestionState[PendingApproval] | None = None
    question_state: AnyQuestionState | None = None
    has_earlier_edit: bool = False
    last_start: ToolStarted | None = None
    starts: list[ToolStarted] = []
    result: ToolFinished | None = None
    form_answer: FormAnswer | None = None

    @property
    def has_unused_answer(self) -> bool:
        """Whether the last attempt ended with a form, whose answer no attempt has received."""
        return self.form_answer is not None and self.form_answer.start_count == len(self.starts)

    @property
    def unknown_outcome(self) -> UnknownOutcome | None:
        """The latest question since `last_start` if it is an unknown outcome, decided or not."""
        if self.question_state is None:
            return None
        match question := self.question_state.question:
            case UnknownOutcome():
                return question
            case PendingApproval() | DeferredCall():
                return None
            case _:
                assert_never(question)

    @property
    def deferred_call(self) -> DeferredCall | None:
        """The question of the call while it waits for a deferred result, or None."""
        question_state = self.question_state
        if question_state and question_state.is_open:
            return question if type(question := question_state.question) is DeferredCall else None
        return None


class RememberedApproval(Struct):
    """An approval that applies for the rest of the conversation.

    Attributes:
        question: The question that was approved.
        signature: The call signature that it covers, or None for every call of the tool. For edited
            arguments it is `""`, which covers nothing, until the edited call starts.
    """

    question: PendingApproval
    signature: str | None


class RequestConfig(Struct, frozen=True):
    """A request's configuration, with the state of its branch from which that was derived.

    Attributes:
        record: The model, instructions and tools of the request.
        system_text: `Branch.system_text`, which is part of the instructions.
        revealed_tools: `Branch.revealed_tools`, which are among the tools.
        allowed_tools: `Turn.allowed_tools`, by which the tools were filtered.
    """

    record: Configured
    system_text: str
    revealed_tools: tuple[str, ...]
    allowed_tools: frozenset[str] | None


class TurnSummary(Struct, eq=False):
    """The part of a turn that is kept for the life of the conversation, to build its result.

    Attributes:
        started: The record that started the turn.
        agent: The name of the active agent, after any handoffs.
        message_start: The index in `Branch.messages` of the turn's first message.
        message_end: The index after its last message, or None until the turn is final.
        phase: The current phase.
        text: The model's last text that entered the transcript.
        last_stop: The stop reason of the last model response.
        usage: Tokens and cost, including those of delegates and reviewers.
        question_states: Every question asked. This list and the four below are filled on the
            root branch only, and include the entries of all child branches.
        grant_replays: The calls that ran only because of a grant.
        plan_uses: The calls that ran only because they were planned.
        unattended_denials: The calls that were denied because the turn was unattended.
        delegate_records: One record for each delegation.
        agent_fingerprint: The fingerprint of the unnamed agent that last started or resumed it.
        answer_defaults: The defaults that code computed for the accepted answer.
        request_config: For a turn without a fingerprint, the latest configuration that its initial
            agent sent to a model. It is then all that identifies an unnamed agent.
        input_start: For a root turn, its `InputLog.turn_start`.
        final_taint: The branch's taint when the turn became final.
        co_requesters: Who answered a prompt of the turn, steered it, or requested the turn whose
            message it regenerates or edits.
        has_user_reply: Whether a prompt of the turn, other than a tool's form, was answered.
        window: The list that was `Branch.window` when the turn started. Compaction builds a new
            list, so this one keeps what preceded the turn.
        window_start: The index in `window` of the turn's first message.
        writes: The finished calls that may have had a side effect, including those of delegates
            and of the turns that this one replaced.
        inherited_denials: The `list_denials` of the turns that this one regenerates.
        is_removed: Whether the turn was replaced or taken back, and so has no messages.
    """

    started: TurnStarted
    agent: str
    message_start: int
    message_end: int | None = None
    phase: Phase = ReadyForTurn()
    text: str = ""
    last_stop: StopReason | None = None
    usage: Usage = Usage()
    question_states: list[AnyQuestionState] = []
    grant_replays: list[GrantReplay] = []
    plan_uses: list[PlanUse] = []
    unattended_denials: list[UnattendedDenial] = []
    delegate_records: list[DelegateRecord] = []
    agent_fingerprint: str = ""
    answer_defaults: ComputedDefaults = ()
    request_config: RequestConfig | None = None
    input_start: int = 0
    final_taint: tuple[str, ...] = ()
    co_requesters: tuple[str, ...] = ()
    has_user_reply: bool = False
    window: list[Message] = []
    window_start: int = 0
    writes: list[tuple[ToolStarted, ToolFinished]] = []
    inherited_denials: tuple[Asked, ...] = ()
    is_removed: bool = False

    def list_denials(self) -> list[Asked]:
        """Return the approval requests that were denied in the turn, and `inherited_denials`."""
        return [*self.inherited_denials] + [
            asked.record
            for asked in self.question_states
            if type(asked.question) is PendingApproval and type(asked.decision) is Deny
        ]

    @property
    def requesters(self) -> tuple[str, ...]:
        """Who started the turn, and then `co_requesters`. `""` is an unrecorded author."""
        return tuple(dict.fromkeys((self.started.by, *self.co_requesters)))

    @property
    def is_active(self) -> bool:
        """Whether the turn has work to do: it is running or was interrupted."""
        return self.phase.status is None

    @property
    def is_final(self) -> bool:
        """Whether the turn has ended and cannot be resumed."""
        return is_final(self.phase)

    @property
    def open_questions(self) -> list[Question]:
        """The turn's undecided questions, in the order in which they were asked."""
        return [asked.question for asked in self.question_states if asked.is_open]


class Turn(Struct, eq=False):
    """The working state of a branch's latest turn. It is discarded when the next turn starts.

    Attributes:
        summary: The part of the turn that outlives this object.
        window_start: The index in `Branch.window` of the turn's first message, or None after a
            summary or a take-back has invalidated it.
        unattended: Whether a call that needs approval is denied instead of pausing the turn.
        allowed_tools: The only tools that may be used, or None for all.
        trailing_messages: Messages that were added after the turn, which a take-back keeps.
        last_active_phase: The phase that a resume returns to.
        model_turn_number: The number of the current model turn on this branch, from 1.
        has_run_steps: Whether the `before_model` steps have run for a request that has no
            response yet.
        tools_off: Whether tool use is disabled for the next or in-flight request.
        response: The model response that is being processed, or None between model turns.
        withheld_message: The response's message, until it enters the transcript.
        released_message: The last response message that entered the transcript.
        response_taint: The branch's taint when the model wrote the latest response.
        stop_hook_block: The `ModelResponded.stop_hook_block` of the latest response.
        calls: The tool calls of `response`, by call id.
        undelivered_calls: The calls whose results are not yet in the window, in reverse order.
        pending_reviewers: The reviewers that have yet to approve `response`.
        model_turns: The count of model turns, including those of delegates and reviewers.
        tool_calls: The count of started tool calls, including those of delegates and reviewers.
        seconds: The running time, without pauses and downtime.
        last_record_at: The Unix time up to which `seconds` has been counted.
        executed_tools: Whether any tool call has started on this branch.
        succeeded_tools: The names of the tools that have run successfully.
        reminder: The last reminder that was added to the window.
        closing_reason: Why the turn will stop after its next response, or `""`.
        handoff: The last handoff that the model requested.
        repair_counts: How often a response was sent back, by review stage or `SentBack.why`.
        escape_hatch_fired: Whether a call of an unknown tool has revealed hidden tools.
        executed_write_signatures: The signatures of the successful calls other than reads.
        replaced_write_tools: The tools that had a side effect in the turns that this one replaced.
        refusal_turns: For each category, the numbers of the model turns that had such a refusal.
        blocked_signatures: Like `State.denied_signatures`, for refusals that are evaluated
            again on each call.
        recovery_count: The count of automatic recoveries since the turn last made progress.
        is_restored: Whether the turn is from a backup, and nobody has since resumed or answered it.
        waived_call_ids: The calls that automatic recovery may close if it lacks their tools.
        waived_reviewers: The reviewers for lack of which automatic recovery may fail the turn.
        has_new_decision: Whether a decision was recorded since the last pause or resume.
        is_pause_notified: Whether `on_pause` has succeeded for the current pause.
    """

    summary: TurnSummary
    window_start: int | None
    unattended: bool
    allowed_tools: frozenset[str] | None
    trailing_messages: list[Message] = []
    last_active_phase: Phase = ReadyForTurn()

    # The current model turn.
    model_turn_number: int = 0
    has_run_steps: bool = False
    tools_off: bool = False
    response: ModelResponse | None = None
    withheld_message: Message | None = None
    released_message: Message | None = None
    response_taint: tuple[str, ...] = ()
    stop_hook_block: str | None = None
    calls: dict[str, CallState] = {}
    undelivered_calls: list[CallState] = []
    pending_reviewers: tuple[str, ...] = ()

    # Counters for limits.
    model_turns: int = 0
    tool_calls: int = 0
    seconds: float = 0.0
    last_record_at: float = 0.0

    # Progress across model turns.
    executed_tools: bool = False
    succeeded_tools: set[str] = set()
    reminder: str = ""
    closing_reason: str = ""
    handoff: HandoffRequest | None = None
    repair_counts: Counter[str] = field(default_factory=Counter)
    escape_hatch_fired: bool = False

    # The loop guard and the circuit breaker.
    executed_write_signatures: set[str] = set()
    replaced_write_tools: frozenset[str] = frozenset()
    refusal_turns: dict[RefusalCategory, set[int]] = {}
    blocked_signatures: dict[str, int] = {}

    # Pause and recovery.
    recovery_count: int = 0
    is_restored: bool = False
    waived_call_ids: set[str] = set()
    waived_reviewers: set[str] = set()
    has_new_decision: bool = False
    is_pause_notified: bool = False

    @property
    def started(self) -> TurnStarted:
        """The record that started the turn."""
        return self.summary.started

    @property
    def phase(self) -> Phase:
        """The current phase."""
        return self.summary.phase

    @property
    def is_active(self) -> bool:
        """Whether the turn has work to do: it is running or was interrupted."""
        return self.summary.phase.status is None

    @property
    def is_final(self) -> bool:
        """Whether the turn has ended and cannot be resumed."""
        return is_final(self.summary.phase)


class Branch(Struct, eq=False):
    """The root conversation, or the child conversation of a delegate, a reviewer or the planner.

    Attributes:
        id: The value of `Record.branch` in this branch's records; `""` for the root.
        parent: The branch that opened this one, or None for the root.
        role: `"root"`, `"delegate"`, `"reviewer"` or `"planner"`.
        agent: The name of the active agent.
        handoff_chain: The agents that handed the conversation off, whose restrictions still apply.
        turn: The latest turn, or None before the first.
        children: The open child branches, by id.
        messages: The complete transcript.
        window: The messages that are sent to the model. Unlike `messages`, it has truncated
            results, reminders, notes and answers that were sent back, and it is compacted.
        sent_count: How many messages of `window` were already sent, and so must not change.
        inbox: Added messages that are held until they no longer split a batch of calls.
        system_text: The text of the imported system messages.
        config: The latest request configuration.
        break_at: The length of `window` at the last change of the request prefix.
        token_measurement: The length of `window` at the last request with a token count, and the
            input tokens that the provider reported for it.
        first_prompt: The first user prompt, which compaction keeps.
        latest_prompt: The latest user prompt or steering message, which compaction keeps.
        latest_prompt_author: Its author, or `""` if that is not recorded.
        taint: The latest sources of untrusted content.
        older_taint: The earlier sources, as an ordered set.
        has_media: Whether a file was ever added to `window`.
        has_truncated_results: Whether `window` lacks part of some result.
        revealed_tools: The unadvertised tools that are now offered to the model.
        results: Every tool result, by call id.
        finished_call_args: The arguments with which each finished call ran or was asked about, by
            call id. They are the gate's projection, so they include edits and mask secrets.
        repeated_outputs: For each call signature, its last output and how many consecutive
            times the call returned it.
    """

    id: str = ""
    parent: Branch | None = None
    role: str = "root"
    agent: str = ""
    handoff_chain: tuple[str, ...] = ()
    turn: Turn | None = None
    children: dict[str, Branch] = {}

    messages: list[Message] = []
    window: list[Message] = []
    sent_count: int = 0
    inbox: list[MessageAdded] = []
    system_text: str = ""
    config: Configured | None = None
    break_at: int = 0
    token_measurement: tuple[int, int] = (0, 0)
    first_prompt: Message | None = None
    latest_prompt: Message | None = None
    latest_prompt_author: str = ""

    taint: tuple[str, ...] = ()
    older_taint: dict[str, None] = {}
    has_media: bool = False
    has_truncated_results: bool = False
    revealed_tools: tuple[str, ...] = ()
    results: dict[str, ToolFinished] = {}
    finished_call_args: dict[str, dict[str, Any]] = {}
    repeated_outputs: dict[str, tuple[str, int]] = {}

    def iterate_lineage(self) -> Iterator[Branch]:
        """Yield this branch, then each ancestor up to the root."""
        branch: Branch | None = self
        while branch is not None:
            yield branch
            branch = branch.parent

    def iterate_subtree(self) -> Iterator[Branch]:
        """Yield this branch, then all of its descendants, depth first."""
        yield self
        for child in self.children.values():
            yield from child.iterate_subtree()

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the agents from the root to this branch."""
        return tuple(branch.agent for branch in self.iterate_lineage())[::-1]


class State:
    """A conversation. Denials, unknown outcomes and remembered approvals span all its branches.

    Attributes:
        id: The conversation's id.
        owner: Its tenant, or `""`.
        title: The beginning of the first prompt.
        created_at: The Unix time at which it was opened or forked.
        updated_at: The Unix time of the last record.
        root: The root branch.
        branches: The root and every open child branch, by id.
        inputs: Which inputs are trusted, and the plan that was made from those.
        turns: The summaries of the root branch's turns, oldest first.
        turns_by_key: The summaries of the turns that have an idempotency key.
        call_ids: Every tool call id in use.
        tool_names: The tools that started or waited, outside reviews, as an ordered set.
        question_states: Every question, by id.
        decision_count: The count of recorded decisions.
        response_count: The count of model responses.
        denied_signatures: For each call signature that was denied since the last user message,
            `response_count` at its first denial.
        unknown_outcome_counts: The count of undecided unknown outcomes, by call signature.
        calls_without_source: The tool name and arguments of each call that was recorded with no
            `source`, by call signature.
        unsettled_idempotency_keys: The keys of idempotent calls that may have taken effect, by
            call signature. A repetition of such a call reuses the key.
        remembered_approvals: The approvals that also cover later calls, by question id.
        edited_files: The paths that tools edited, as an ordered set with the latest last.
        notes: The latest value of each `Noted` record, by name.
        tool_state: The recorded value of `ToolContext.state`.
        task_token_calls: The call id for the hash of each task token.
        outcome_questions: The latest deferral or unknown outcome of each call, by call id.
        deferred_calls: The latest deferral of each call, by call id. Its schema also applies to a
            result that arrives after the deadline.
        delivery_digests: The digest of each call's delivered result, by call id.
        form_answer_digests: The digest of each form's delivered answer, by question id.
        consumed_delivery_counts: The count of deliveries that did not finish their call, because
            they were discarded or answered a form, by call id.
        replies_by_key: For each idempotency key of a user's reply, the turn and the question that
            it answered, and its digest.
    """

    def __init__(self) -> None:
        self.id = ""
        self.owner = ""
        self.title = ""
        self.created_at = 0.0
        self.updated_at = 0.0
        self.root = Branch()
        self.branches = {"": self.root}
        self.inputs = InputLog()
        self.turns: list[TurnSummary] = []
        self.turns_by_key: dict[str, TurnSummary] = {}
        self.call_ids: set[str] = set()
        self.tool_names: dict[str, None] = {}
        self.question_states: dict[str, AnyQuestionState] = {}
        self.decision_count = 0
        self.response_count = 0
        self.denied_signatures: dict[str, int] = {}
        self.unknown_outcome_counts: Counter[str] = Counter()
        self.calls_without_source: dict[str, tuple[str, dict[str, Any]]] = {}
        self.unsettled_idempotency_keys: dict[str, str] = {}
        self.remembered_approvals: dict[str, RememberedApproval] = {}
        self.edited_files: dict[str, None] = {}
        self.notes: dict[str, Any] = {}
        self.tool_state: dict[str, Any] = {}
        self.task_token_calls: dict[str, str] = {}
        self.outcome_questions: dict[str, AnyQuestionState] = {}
        self.deferred_calls: dict[str, DeferredCall] = {}
        self.delivery_digests: dict[str, str] = {}
        self.form_answer_digests: dict[str, str] = {}
        self.consumed_delivery_counts: dict[str, int] = {}
        self.replies_by_key: dict[str, tuple[TurnSummary, DeferredCall, str]] = {}

    @property
    def root_turn(self) -> Turn:
        """The latest turn of the root branch, which must exist."""
        assert self.root.turn, "the conversation has no turn"
        return self.root.turn

    @property
    def status(self) -> str:
        """`"new"`, `"running"` (which includes interrupted), or the last turn's status."""
        turn = self.root.turn
        return "new" if turn is None else turn.summary.phase.status or "running"

    @property
    def blocking_questions(self) -> list[Question]:
        """The open questions of calls that have no result, on any branch, oldest first."""
        blocking = {
            call_state.question_state
            for branch in self.root.iterate_subtree()
            if branch.turn
            for call_state in branch.turn.calls.values()
            if call_state.result is None
            and call_state.question_state
            and call_state.question_state.is_open
        }
        # Concurrent calls ask in any order, and a reply answers the first prompt that is shown.
        ordered = self.root_turn.summary.question_states if len(blocking) > 1 else blocking
        return [item.question for item in ordered if item in blocking]

    def list_turns_since(self, turn_id: str) -> list[TurnSummary]:
        """Return the transcript's turns from `turn_id` on, or `[]` if it has no such turn."""
        turns = []
        for turn in reversed(self.turns):
            if not turn.is_removed:
                turns.append(turn)
                if turn.started.id == turn_id:
                    return turns[::-1]
        return []

    def find_open_call(self, call_id: str) -> CallState | None:
        """Return the call `call_id`, on any branch, if it has no result yet."""
        for branch in self.branches.values():
            if branch.turn and (call_state := branch.turn.calls.get(call_id)):
                return None if call_state.result else call_state
        return None

    @property
    def unsettled_outcomes(self) -> list[UnknownOutcome]:
        """The undecided unknown outcomes of all turns."""
        if not any(self.unknown_outcome_counts.values()):
            return []
        return [
            asked.question
            for asked in self.question_states.values()
            if asked.is_open and isinstance(asked.question, UnknownOutcome)
        ]
