"""The records of a journal. Their class names and fields are the storage format.

All text that a model reads is stored in some record, so a conversation's requests stay the same
across Turnkeep versions.
"""

from typing import Any, Literal

from msgspec import Struct

from turnkeep.decisions import Decision, Question
from turnkeep.journal.phases import Cancelled, Failed, HandedOff, Stopped
from turnkeep.journal.result_types import (
    ArgumentSource,
    ComputedDefaults,
    DelegateRecord,
    GrantReplay,
    HandoffRequest,
    PlannedCall,
    PlanUse,
    TerminalRequirementFailure,
    UnattendedDenial,
)
from turnkeep.messages import (
    Effect,
    Media,
    Message,
    ModelResponse,
    Outcome,
    ToolDefinition,
    Usage,
)
from turnkeep.policy.limits import Limits

FORMAT_VERSION = 3
"""The journal format that this release writes, and the newest that it reads."""

ReviewStage = Literal["turn", "terminal"]
"""Whether a review comes before a response is acted on (`"turn"`), or checks the final answer."""

RefusalCause = Literal[
    "person",
    "unattended",
    "rule",
    "hook",
    "filter",
    "check",
    "repeat",
    "loop",
    "arguments",
    "unknown_tool",
    "escape_hatch",
    "tool_calls",
    "tokens",
    "cost",
]
"""What refused a tool call.

- `"person"`: a `Deny` decision, including a decider's and an expiry.
- `"unattended"`: the call needed approval in an unattended turn.
- `"rule"`: a deny rule.
- `"hook"`: a hook that blocked the call or failed, or the tool's own assessment.
- `"filter"`: the turn's `allowed_tools` or `only_file`.
- `"check"`: an exception in a predicate, an assessment or a grant check.
- `"repeat"`: an earlier denial of the same call.
- `"loop"`: the loop guard, because the same call kept returning the same output.
- `"arguments"`: invalid arguments.
- `"unknown_tool"`: a tool that the model was not offered.
- `"escape_hatch"`: the same, where the call revealed unadvertised tools with similar names.
- `"tool_calls"`, `"tokens"`, `"cost"`: the limit with that name.
"""


class Record(Struct, tag=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Base class of all records.

    Attributes:
        at: The Unix time at which the record was appended.
        branch: `""` for the conversation itself, or the id of a child branch.
    """

    at: float = 0.0
    branch: str = ""


class Opened(Record):
    """The first record of a journal.

    Attributes:
        id: The conversation's id.
        owner: Its tenant, or `""`.
        format: The journal's format version.
    """

    id: str
    owner: str
    format: int


class Forked(Record):
    """Marks a fork: the preceding records were copied from another conversation.

    Attributes:
        id: The id of the new conversation, to which the following records belong.
        source: The id of the conversation that was copied.
    """

    id: str
    source: str


class BranchOpened(Record):
    """Opens the child conversation `branch`, for a delegate, a reviewing agent or the planner.

    Attributes:
        parent: The id of the parent branch; `""` for the root.
        agent: The name of the agent that works in the child conversation.
        role: Whether that agent is a `"delegate"`, a `"reviewer"` or the `"planner"`.
    """

    parent: str
    agent: str
    role: Literal["delegate", "reviewer", "planner"]


class TurnStarted(Record):
    """Starts a turn, and fixes the restrictions that a resume can only tighten.

    Attributes:
        id: The turn's id.
        agent: The name of the agent that the turn was started on.
        prompt: The user's message or a delegate's task, or None if the turn adds no message.
        limits: The agent's limits when the turn started.
        key: The turn's idempotency key, or None.
        unattended: Whether a call that needs approval is denied instead of pausing the turn.
        allowed_tools: The only tools that the turn may use, or None for all.
        context: The JSON value from which `deps_factory` builds the turn's deps.
        needs_deps: Whether the turn was started with `deps=`, which a resume must supply again.
        untrusted: The name of the prompt's source if it taints the conversation, or `""`.
        only_file: If not empty, the only value that a call's `path` argument may have.
        agent_fingerprint: A hash of the agent's configuration if it has the default name, or `""`.
            Recovery uses it to tell unnamed agents apart.
        by: Who sent the prompt, or `""`.
    """

    id: str
    agent: str
    prompt: Message | None
    limits: Limits = Limits()
    key: str | None = None
    unattended: bool = False
    allowed_tools: tuple[str, ...] | None = None
    context: Any = None
    needs_deps: bool = False
    untrusted: str = ""
    only_file: str = ""
    agent_fingerprint: str = ""
    by: str = ""


class PickedUp(Record):
    """A runner recovered a submitted turn that had not called a model yet."""


class Resumed(Record):
    """A runner resumed the turn, and added these restrictions to those already recorded.

    Attributes:
        automatic: Whether `recover()` resumed it, as opposed to an explicit `resume()`.
        unattended: Whether the turn is unattended from here on.
        allowed_tools: The tools to intersect the turn's allowed tools with, or None.
        agent_fingerprint: If not empty, it replaces the turn's fingerprint, so that the agent that
            resumed the turn now owns it.
        waived_call_ids: The pending calls whose tools the agent lacked when a caller reopened the
            turn. Automatic recovery no longer leaves these to another process.
        waived_reviewers: The pending reviewers that it lacked then. Recovery may fail the turn.
    """

    automatic: bool = False
    unattended: bool = False
    allowed_tools: tuple[str, ...] | None = None
    agent_fingerprint: str = ""
    waived_call_ids: tuple[str, ...] = ()
    waived_reviewers: tuple[str, ...] = ()


class Configured(Record):
    """The prefix of the following model requests. A later one invalidates the prompt cache.

    Attributes:
        model: The name of the model.
        instructions: The system prompt.
        tools: The definitions of the tools that the model is offered.
        output_schema: The JSON Schema of the answer, or None for text.
    """

    model: str
    instructions: str
    tools: tuple[ToolDefinition, ...] = ()
    output_schema: dict[str, Any] | None = None


class MessageAdded(Record):
    """Adds a message other than a prompt, a model response or a tool result.

    The message is never inserted between a response and the results of its calls.

    Attributes:
        message: The message.
        kind: `"steer"` is a user's message to a running turn. `"after_turn"` is held until the
            turn ends. `"note"` is sent to the model and left out of the transcript. `"history"`
            was imported.
        untrusted: The name of the message's source if it taints the conversation, or `""`.
        by: The author of a steering message, or `""` if that is not recorded.
    """

    message: Message
    kind: Literal["steer", "after_turn", "note", "history"]
    untrusted: str = ""
    by: str = ""


class Reminded(Record):
    """Appends a reminder to the newest user-side message in the model's window.

    Attributes:
        text: The reminder, as the model receives it.
    """

    text: str


class Compacted(Record):
    """Shortens the model's window, which changes the request prefix. The transcript is unchanged.

    Attributes:
        stubs: For each call id, the text that replaces the call's result. It is applied first.
        cut: How many messages at the start of the window `summary` replaces.
        keep: The indexes of the messages among those that are kept, ahead of the summary.
        summary: The summary, as the model receives it.
        part_stubs: Each is the index of a message in the window, the index of one of its parts,
            and the text that replaces that part. They are applied before the summary.
        kept_media: For a call id in `stubs`, the indexes of the result's files that stay.
    """

    stubs: dict[str, str] = {}
    cut: int = 0
    keep: tuple[int, ...] = ()
    summary: str = ""
    part_stubs: tuple[tuple[int, int, str], ...] = ()
    kept_media: dict[str, list[int]] = {}


class Spent(Record):
    """A model call that has no `ModelResponded` record, such as one that wrote a summary.

    Attributes:
        usage: The call's tokens and cost.
    """

    usage: Usage


class ModelRequested(Record):
    """A model turn started: its request may have been sent.

    Attributes:
        tools_off: Whether the request disables tool use.
        is_workflow: Whether a workflow's function responds, which counts toward no limit.
    """

    tools_off: bool = False
    is_workflow: bool = False


class WebSearched(Record):
    """A model call used a hosted tool, which taints the branch even if the call then failed.

    Attributes:
        source: The name of the source in the taint.
        queries: The queries that the provider reported.
        urls: The addresses of the pages that it found.
    """

    source: str
    queries: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()


class ModelResponded(Record):
    """The model's complete response to the last request.

    Attributes:
        response: The response.
        reviewers: The reviewers that must all approve the response before it has any effect.
        mute: Whether the text that accompanies the response's tool calls is left out of the
            transcript, because no reviewer checks that text.
        stop_hook_block: The reason for which a `stop` hook blocked the response before it was
            recorded, `""` if those hooks accepted it, or None if none ran.
    """

    response: ModelResponse
    reviewers: tuple[str, ...] = ()
    mute: bool = False
    stop_hook_block: str | None = None


class ReviewStarted(Record):
    """The review of the current response started.

    Attributes:
        stage: `"turn"` for a review before the response is acted on, or `"terminal"` for a review
            of the final answer.
    """

    stage: ReviewStage


class ReviewGiven(Record):
    """One reviewer's verdict on the current response.

    Attributes:
        stage: The stage of the review, as in `ReviewStarted`.
        reviewer: The reviewer's name.
        verdict: The verdict. `"exhausted"` is a repair that was requested after the last one
            allowed.
        detail: The reviewer's feedback for a repair, or its reason for a rejection.
        message: The text that tells the model of the verdict, or `""`.
        taint: The sources of untrusted content that the reviewer passed on in `message`.
    """

    stage: ReviewStage
    reviewer: str
    verdict: Literal["approve", "repair", "reject", "exhausted"]
    detail: Any = None
    message: str = ""
    taint: tuple[str, ...] = ()


class Asked(Record):
    """A tool call started to wait: for a person's decision, or for a deferred result.

    Attributes:
        question: The question, as the person is shown it.
        signature: The call's signature, which identifies its tool and canonical arguments.
        effect: The call's effect: `"read"`, `"idempotent"` or `"write"`.
        idempotency_key: The key with which the call runs, or ran.
        detail: The traceback of the error that left the outcome unknown, or `""`.
        untrusted: Whether a result that settles the call taints the conversation.
        source: How the arguments are validated again, or None if they are themselves the input.
        continuation: If not None, the answer does not finish the call. Its body runs again, with
            the answer and this JSON value.
    """

    question: Question
    signature: str
    effect: Effect
    idempotency_key: str
    detail: str = ""
    untrusted: bool = False
    source: ArgumentSource | None = None
    continuation: Any = None


class Decided(Record):
    """A decision answered a question.

    Attributes:
        decision: The decision, including who made it and why.
        decided_at: The Unix time at which it was posted, which can be long before `at`.
    """

    decision: Decision
    decided_at: float


class ToolStarted(Record):
    """An attempt at a tool call started. The body runs only after this record is durable.

    Attributes:
        call_id: The id of the call.
        tool: The name of the tool.
        args: The JSON projection of the values that the body receives, with secrets masked.
        signature: The call's signature, which identifies its tool and canonical arguments.
        effect: The call's effect: `"read"`, `"idempotent"` or `"write"`.
        idempotency_key: The key that the body receives. It is the same for every attempt.
        process: The id of the process that runs the body.
        untrusted: Whether the call's result taints the conversation.
        approval: The id of the question whose approval authorized this attempt, or `""`.
        grant: The use of a grant that authorized this attempt, or None.
        source: How the arguments are validated again, or None if they are themselves the input.
        token_hash: The hash of the call's task token, or `""` if the tool takes no `ToolContext`.
        plan_use: The use of a planned call that authorized this attempt, or None.
        fixed_signature: The signature without the content arguments, if the tool declares some.
    """

    call_id: str
    tool: str
    args: dict[str, Any]
    signature: str
    effect: Effect
    idempotency_key: str
    process: str
    untrusted: bool = False
    approval: str = ""
    grant: GrantReplay | None = None
    source: ArgumentSource | None = None
    token_hash: str = ""
    plan_use: PlanUse | None = None
    fixed_signature: str = ""


class PlanMade(Record):
    """The planner's turn has ended. Its plan lasts until the turn ends or the user writes again.

    Attributes:
        id: The plan's id, which is that of the planner's branch.
        calls: The calls that the user's request authorizes.
        failure: Why the planner made no plan, or `""`.
    """

    id: str
    calls: tuple[PlannedCall, ...] = ()
    failure: str = ""


class StartWithdrawn(Record):
    """The call's last attempt is known to have had no effect, so the call may start again.

    Attributes:
        call_id: The id of the call.
        reason: How that is known.
    """

    call_id: str
    reason: str


class ResultDelivered(Record):
    """A result that was delivered for a call was accepted, which closes the call's question.

    The result itself is in the next `ToolFinished` or `FormAnswered`, or in a note if the call
    already had one.

    Attributes:
        call_id: The id of the call.
        digest: A hash of the result, by which a repeated delivery is recognized.
        delivered_at: The Unix time at which it was delivered, which can be long before `at`.
        by: Who delivered it, or `""` for the holder of the call's task token.
        key: The idempotency key of the user's message that was the result, or None.
    """

    call_id: str
    digest: str
    delivered_at: float
    by: str = ""
    key: str | None = None


class FormAnswered(Record):
    """The wait for a form that an MCP server presented has ended, so its call continues.

    Attributes:
        call_id: The id of the call.
        action: `"accept"` or `"decline"` from the user, or `"cancel"` if no user answered.
        values: The value of each field that the user filled in.
    """

    call_id: str
    action: Literal["accept", "decline", "cancel"]
    values: dict[str, Any] = {}


class DeliveryRefused(Record):
    """A result that was delivered for a call was discarded, and another may be delivered.

    Attributes:
        call_id: The id of the call.
        reason: Why: it did not match the schema, or the call no longer waited for a result.
    """

    call_id: str
    reason: str


class ToolStateChanged(Record):
    """A tool changed `ToolContext.state`. It is in the same commit as the tool's result.

    Attributes:
        updated: The new value of each key that was added or changed.
        removed: The keys that were deleted.
    """

    updated: dict[str, Any] = {}
    removed: tuple[str, ...] = ()


class ToolFinished(Record):
    """The result of a tool call. Each call has exactly one, even if it never started.

    Attributes:
        call_id: The id of the call.
        outcome: `"ran"`, `"failed"`, `"denied"`, `"not_started"` or `"unknown"`.
        content: The complete text of the result, after redaction and hooks.
        shown: The truncated text that the model receives instead of `content`, or None.
        media: The images and documents in the result.
        signature: The signature of a refused call, by which its repetitions are recognized.
        cause: What refused the call, or `""`. See `RefusalCause`.
        taint: The sources of untrusted content in the result.
        detail: The traceback of an exception that the tool raised. The model never receives it.
        edited: The paths of the files that the call changed.
        data: The tool's own JSON value, from `ToolOutput.data`. The model never receives it.
        revealed: The unadvertised tools that the model is offered from here on.
        denial: The details of the denial if the turn was unattended, or None.
        delegate: The details of the delegation if the call was one, or None.
        value_format: For a workflow's step, whether `content` is exactly its value as `"text"` or
            as `"json"`. Otherwise, or if the value is withheld, `""`.
    """

    call_id: str
    outcome: Outcome
    content: str
    shown: str | None = None
    media: tuple[Media, ...] = ()
    signature: str = ""
    cause: RefusalCause | Literal[""] = ""
    taint: tuple[str, ...] = ()
    detail: str = ""
    edited: tuple[str, ...] = ()
    data: Any = None
    revealed: tuple[str, ...] = ()
    denial: UnattendedDenial | None = None
    delegate: DelegateRecord | None = None
    value_format: Literal["", "text", "json"] = ""


class SentBack(Record):
    """An answer did not end the turn, and the model is called again.

    Attributes:
        why: The answer violated its output `"contract"`, a `"steer"` message arrived, or a
            `"step"` or stop hook asked for more work. With `"pause"`, the provider
            interrupted the response.
        message: The text that tells the model why, or `""`.
        shown: Whether the answer enters the transcript nevertheless.
        tools_off: Whether the next request disables tool use.
    """

    why: Literal["contract", "steer", "step", "pause"]
    message: str = ""
    shown: bool = False
    tools_off: bool = False


class AnswerAccepted(Record):
    """The answer met its output contract.

    Attributes:
        reviewers: The reviewers that must all approve it. If there are none, the turn completes.
        defaults: The path and the value of each default that code computed for a typed answer.
    """

    reviewers: tuple[str, ...] = ()
    defaults: ComputedDefaults = ()


class AnswerRefused(Record):
    """The answer violated its output contract and cannot be repaired, so the turn is rejected.

    Attributes:
        failure: The violation.
    """

    failure: TerminalRequirementFailure


class Closing(Record):
    """The turn will stop after one more model call, with tool use disabled.

    Attributes:
        reason: The turn's `stop_reason`.
        message: The text that asks the model for its closing answer.
    """

    reason: str
    message: str


class AgentChanged(Record):
    """Another agent took over the conversation.

    Attributes:
        agent: The name of that agent.
        request: The model's handoff request, or None if the conversation returned to its first
            agent because the active one no longer exists.
    """

    agent: str
    request: HandoffRequest | None = None


class Paused(Record):
    """The turn paused until a question is decided. No process has to keep running."""


class Notified(Record):
    """The agent's `on_pause` callback succeeded for the current pause."""


class TurnEnded(Record):
    """The turn stopped, was cancelled, failed or was handed off to the caller.

    Attributes:
        phase: The phase that the turn enters.
        shown: Whether the last response, if it was withheld, enters the transcript.
    """

    phase: Stopped | Cancelled | Failed | HandedOff
    shown: bool = False


class TakenBack(Record):
    """The last turn's messages were removed. Its taint and its unknown outcomes remain."""


class TurnsReplaced(Record):
    """The turn that has just started replaces earlier ones, whose messages are removed.

    Their taint and their unknown outcomes remain.

    Attributes:
        turn_id: The id of the first turn that is replaced. All later ones are replaced too.
        note: The text that tells the model of the writes in those turns, or `""`.
        keeps_calls: Whether the new turn begins with the calls and results of turn `turn_id`.
    """

    turn_id: str
    note: str = ""
    keeps_calls: bool = False


class TaintCleared(Record):
    """A person declared the untrusted content read so far to be safe.

    Attributes:
        by: Who declared it.
        reason: Why.
    """

    by: str
    reason: str


class SourceVouched(Record):
    """A person declared what one source of untrusted content has supplied so far to be safe.

    Attributes:
        source: The source, as the taint names it.
        by: Who declared it.
        reason: Why.
    """

    source: str
    by: str
    reason: str


class ApprovalRevoked(Record):
    """A remembered approval was withdrawn, so it covers no later call.

    Attributes:
        question_id: The id of the question that was approved with `remember=`.
        by: Who withdrew it.
        reason: Why.
    """

    question_id: str
    by: str = ""
    reason: str = ""


class Restored(Record):
    """The store is a backup, taken while the turn was open. The original may have continued it.

    Attributes:
        backed_up_at: The Unix time of the backup.
    """

    backed_up_at: float


class Noted(Record):
    """Application data, such as a step's state. The model never receives it.

    Attributes:
        name: The key of the data. A later record with the same name replaces the value.
        data: A JSON value.
    """

    name: str
    data: Any = None


class Sealed(Record):
    """An Ed25519 signature of the hash chain up to the preceding record.

    Attributes:
        public_key: The signer's public key, in hexadecimal.
        signature: The signature, in hexadecimal.
    """

    public_key: str
    signature: str


AnyRecord = (
    Opened
    | Forked
    | BranchOpened
    | TurnStarted
    | PickedUp
    | Resumed
    | Configured
    | MessageAdded
    | Reminded
    | Compacted
    | Spent
    | ModelRequested
    | WebSearched
    | ModelResponded
    | ReviewStarted
    | ReviewGiven
    | Asked
    | Decided
    | PlanMade
    | ToolStarted
    | StartWithdrawn
    | ResultDelivered
    | FormAnswered
    | DeliveryRefused
    | ToolStateChanged
    | ToolFinished
    | SentBack
    | AnswerAccepted
    | AnswerRefused
    | Closing
    | AgentChanged
    | Paused
    | Notified
    | TurnEnded
    | TakenBack
    | TurnsReplaced
    | TaintCleared
    | SourceVouched
    | ApprovalRevoked
    | Restored
    | Noted
    | Sealed
)
"""The union of all record types, for decoding."""
