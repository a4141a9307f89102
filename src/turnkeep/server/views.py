"""The API's representations of turns, filtered by what the principal may see.

`include_internals` is whether the principal may `inspect` the owner's data. Any other
principal sees what a chat interface would show: no instructions, tracebacks, model reasoning,
reviews or withheld responses.
"""

from functools import reduce
from operator import or_
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from turnkeep import events
from turnkeep._internal.json_codec import to_json_value
from turnkeep.decisions import DeferredCall, PendingApproval, Question, UnknownOutcome
from turnkeep.errors import NoOutput
from turnkeep.journal import phases, records
from turnkeep.journal.phases import Status
from turnkeep.messages import Message, Reasoning, Usage
from turnkeep.results import (
    DelegateRecord,
    GrantReplay,
    HandoffRequest,
    PlanUse,
    TurnResult,
    UnattendedDenial,
)
from turnkeep.stores.summary import Summary

_UNRESTRICTED_EVENTS = (
    events.TextDelta,
    events.ToolCallDelta,
    events.PartialOutput,
    events.ToolCallStarted,
    events.ToolProgress,
    events.WebSearchStarted,
    events.WebSearchFinished,
    events.UsageReported,
    events.AgentChanged,
)

# The union of event types, for the OpenAPI document. `TurnFinished` is sent as a `TurnView`.
LiveEvent: Any = reduce(
    or_, [cls for cls in events.Event.__subclasses__() if cls is not events.TurnFinished]
)


class Page[T](Struct):
    """One page of a list. `next` is the cursor of the following page, or null on the last."""

    items: list[T]
    next: int | None


class TurnView(Struct, tag="TurnFinished"):
    """The result of a turn that has paused or ended.

    `output` is null unless the turn completed and its answer fits the agent's current output type.
    """

    conversation_id: str
    turn_id: str
    status: Status
    explanation: str
    text: str
    output: Any
    usage: Usage
    stop_reason: str | None
    pending_approvals: list[PendingApproval]
    unknown_outcomes: list[UnknownOutcome]
    deferred_calls: list[DeferredCall]
    handoff: HandoffRequest | None
    grant_replays: list[GrantReplay]
    plan_uses: list[PlanUse]
    unattended_denials: list[UnattendedDenial]
    delegate_records: list[DelegateRecord]


class Withheld(Struct, tag=True):
    """A placeholder for a record that only a principal with a role may read."""

    at: float


def needs_person(question: Question) -> bool:
    """Return whether `question` waits for a person, and not for a delivered result or a time."""
    return not isinstance(question, DeferredCall) or bool(question.prompt)


def explain_result(result: TurnResult[Any], include_internals: bool) -> str:
    """Return a description of why the turn stopped. The details require `include_internals`."""
    if result.status == "paused" and result.deferred_calls:
        waits = "; ".join(f"{item.tool} {item.status_text}" for item in result.questions)
        return f"The turn is paused: {waits}."
    if result.status == "paused":
        return "The turn is waiting for a decision."
    if not include_internals:
        return f"The turn ended as {result.status}."
    # For these phases, `explain()` names Python methods and attributes.
    match result.phase:
        case phases.Failed(failure):
            return f"The turn failed ({failure.kind}): {failure.message} Resume it to continue."
        case phases.Stopped(reason, resumable):
            remedy = "Resume it" if resumable else "Send a new message"
            return f"The turn stopped early ({reason}). {remedy} to continue."
        case phases.HandedOff(request):
            return f"The turn was handed off to {request.target!r}."
    return result.explain()


def _serialize_output(result: TurnResult[Any]) -> Any:
    """Return the output of `result` as a JSON value, or None if it has no output."""
    try:
        return to_json_value(result.output)
    except NoOutput:
        return None


def build_turn_view(result: TurnResult[Any], include_internals: bool) -> TurnView:
    """Return the API's representation of `result`."""
    return TurnView(
        conversation_id=result.conversation_id,
        turn_id=result.turn_id,
        status=result.status,
        explanation=explain_result(result, include_internals),
        text=result.text,
        output=_serialize_output(result),
        usage=result.usage,
        stop_reason=result.stop_reason,
        pending_approvals=result.pending_approvals,
        unknown_outcomes=result.unknown_outcomes,
        deferred_calls=result.deferred_calls,
        handoff=result.handoff,
        grant_replays=result.grant_replays,
        plan_uses=result.plan_uses,
        unattended_denials=result.unattended_denials,
        delegate_records=result.delegate_records if include_internals else [],
    )


def filter_summary(summary: Summary, include_internals: bool) -> Summary:
    """Return `summary`, without `tools` unless `include_internals`: they include a delegate's."""
    return summary if include_internals else replace(summary, tools=())


def filter_messages(messages: list[Message], include_internals: bool) -> list[Message]:
    """Return `messages`, without system messages and reasoning unless `include_internals`."""
    if include_internals:
        return messages
    return [
        replace(message, parts=tuple(part for part in message.parts if type(part) is not Reasoning))
        for message in messages
        if message.role != "system"
    ]


def filter_events(live_events: list[events.Event], include_internals: bool) -> list[events.Event]:
    """Return `live_events`, with internal events and fields removed unless `include_internals`."""
    return (
        live_events
        if include_internals
        else [event for event in map(_strip_event_internals, live_events) if event]
    )


def _strip_event_internals(event: events.Event) -> events.Event | None:
    """Return `event` without its internal fields, or None if the whole event is internal."""
    if isinstance(event, _UNRESTRICTED_EVENTS):
        return event
    match event:
        case events.ToolCallFinished():
            return replace(event, data=None)
        case events.RetryScheduled():
            return replace(event, message="")
        case events.AnswerSentBack():
            return replace(event, diagnosis="")
    return None


def filter_record(
    record: records.AnyRecord, include_internals: bool
) -> records.AnyRecord | Withheld:
    """Return `record`. Without `include_internals`, it is stripped or replaced by `Withheld`."""
    if include_internals:
        return record
    match record:
        case records.Asked():  # `source` has an approver's edit, with its secrets.
            return replace(record, detail="", source=None)
        case _ if record.branch:
            pass  # a record of a child turn
        case records.TurnStarted():
            return replace(record, context=None)
        case records.ToolFinished():
            return replace(record, detail="", data=None, delegate=None)
        case records.ResultDelivered():  # its digest is of the result before redaction
            return replace(record, digest="")
        case records.DeliveryRefused():
            return record
        case records.ToolStarted():
            return replace(record, source=None)
        case records.Decided() | records.Paused() | records.Sealed():
            return record
    return Withheld(record.at)
