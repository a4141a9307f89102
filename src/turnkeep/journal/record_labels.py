"""One-line descriptions of records, which the command line and the console both show."""

from collections.abc import Callable
from typing import Any

from turnkeep._internal.json_codec import encode_json_text
from turnkeep._internal.terminal_text import format_count
from turnkeep.journal import phases, records

type JsonFormatter = Callable[[Any], str]

type LabelledText = tuple[str, str]
"""A label, and the text that follows it."""


def format_detail(detail: Any, format_json: JsonFormatter = encode_json_text) -> str:
    """Return a reviewer's `detail` as text: `""` for None, and JSON unless it is a string."""
    if detail is None:
        return ""
    return detail if type(detail) is str else format_json(detail)


def describe_record(
    record: records.Record, format_json: JsonFormatter = encode_json_text
) -> LabelledText | None:
    """Return the description of a record that does not depend on earlier records, or None."""
    match record:
        case records.Compacted():
            stubs = format_count(len(record.stubs), "result")
            if record.part_stubs:
                stubs += f", and {format_count(len(record.part_stubs), 'prompt part')}"
            return "compacted", f"{format_count(record.cut, 'message')} and {stubs}"
        case records.WebSearched():
            return "searches", "\n".join([*record.queries, *record.urls])
        case records.Resumed():
            return "resumed", "by recovery" if record.automatic else ""
        case records.Paused():
            return "paused", ""
        case records.StartWithdrawn():
            return "no effect", record.reason
        case records.FormAnswered():
            values = f" {format_json(record.values)}" if record.values else ""
            return "form", f"{record.action}{values}"
        case records.ReviewGiven():
            detail = format_detail(record.detail, format_json)
            text = f"{record.reviewer}: {record.verdict}. {detail}"
            return "review", text.removesuffix(". ")
        case records.SentBack():
            return "sent back", record.message or record.why
        case records.AnswerAccepted() if not record.reviewers:
            return "completed", ""
        case records.AnswerRefused():
            return "rejected", record.failure.message
        case records.Closing():
            return "closing", record.reason
        case records.AgentChanged():
            explanation = (
                f": {record.request.reason}" if record.request and record.request.reason else ""
            )
            return "handoff", f"to {record.agent}{explanation}"
        case records.TurnEnded(phases.Failed(failure)):
            return "failed", f"{failure.kind}: {failure.message}"
        case records.TurnEnded(phases.HandedOff(request)):
            return "handoff", f"to {request.target}, which the caller routes"
        case records.TurnEnded(phases.Stopped(reason)):
            return "stopped", reason
        case records.TurnEnded(phases.Cancelled(reason)):
            return "cancelled", "" if reason == "cancelled" else reason
        case records.Forked():
            return "forked", f"from {record.source}"
        case records.TakenBack():
            return "withdrawn", "the last turn was retracted"
        case records.TurnsReplaced():
            return "replaced", f"the turns from {record.turn_id} on"
        case records.TaintCleared():
            return "cleared", f"the taint, by {record.by}: {record.reason}"
        case records.SourceVouched():
            return "vouched", f"for {record.source}, by {record.by}: {record.reason}"
        case records.PlanMade():
            calls = [f"{call.tool} {format_json(call.args)}" for call in record.calls]
            return "planned", "\n".join(calls) or f"no call. {record.failure}".strip()
        case records.Restored():
            return "restored", "from a backup"
        case records.ApprovalRevoked():
            return "revoked", f"the remembered approval {record.question_id}"
    return None


def describe_verbose_record(
    record: records.Record, format_json: JsonFormatter = encode_json_text
) -> LabelledText | None:
    """Return the description of a record that only a full listing shows, or None."""
    match record:
        case records.Reminded():
            return "reminder", record.text
        case records.Noted():
            return "noted", f"{record.name}: {format_json(record.data)}"
        case records.ToolStateChanged():  # The values are not redacted.
            return "state", f"changed {format_json([*record.updated, *record.removed])}"
        case records.Sealed():
            return "sealed", f"by {record.public_key}"
    return None
