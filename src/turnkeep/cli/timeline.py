"""Formatting of a conversation's records as a human-readable timeline."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, assert_never

from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.assistant import current_user
from turnkeep.assistant.citations import format_sources
from turnkeep.cli import formatting
from turnkeep.decisions import (
    Approve,
    Decision,
    DeferredCall,
    Deny,
    PendingApproval,
    Question,
    Settle,
    UnknownOutcome,
)
from turnkeep.journal import records
from turnkeep.journal.record_labels import describe_record, describe_verbose_record
from turnkeep.messages import Media, Message, ToolCall, Usage
from turnkeep.patterns import flatten_json
from turnkeep.tools.projection import SECRET_MASK

_MAX_RESULT_LINES = 6
_MAX_RESULT_CHARS = 500
_LABEL_WIDTH = 10

type TimelineRow = tuple[str, str]
"""A label and its text."""


class Timeline:
    """Formats records in order, and accumulates their total `usage`.

    With `full`, it includes reasoning, reminders, tracebacks and seals, and truncates no result.
    """

    def __init__(self, *, full: bool = False) -> None:
        self.full = full
        self.usage = Usage()
        self._turn_number = self._request_count = 0
        self._day = self._model = ""
        self._tool_names: dict[str, str] = {}  # By call id or question id.
        self._requested_args: dict[str, object] = {}
        self._branch_prefixes = {"": ""}
        self._projections: dict[int, dict[str, Any]] = {}

    def format_records(
        self, journal_records: Sequence[records.AnyRecord], *, from_turn: int = 0
    ) -> Iterator[str]:
        """Yield the lines for `journal_records`, omitting the turns before number `from_turn`."""
        self._projections = _collect_projections(journal_records)
        for record in journal_records:
            rows = list(self._describe_record(record))
            if not rows or self._turn_number < from_turn:
                continue
            day, _, time_of_day = time.strftime("%F %T", time.localtime(record.at)).partition(" ")
            if type(record) is records.TurnStarted and not record.branch:
                yield f"\nTurn {self._turn_number}, {day}"
            elif day != self._day:
                yield day
            self._day = day
            branch_prefix = self._branch_prefixes.get(record.branch, "")
            for label, text in rows:
                first_line, *other_lines = text.replace("\r\n", "\n").split("\n")
                heading = f"  {time_of_day}  {branch_prefix}{label:<{_LABEL_WIDTH}}"
                yield (heading + first_line).rstrip()
                # The margin prevents a continuation line from being mistaken for a record.
                margin = " " * (10 + len(branch_prefix) + _LABEL_WIDTH) + "| "
                yield from (margin + line for line in other_lines)

    def _describe_record(self, record: records.AnyRecord) -> Iterator[TimelineRow]:
        """Yield the rows for `record`, and update the state that later rows depend on."""
        match record:
            case records.TurnStarted():
                self._turn_number += not record.branch
                yield "task" if record.branch else "user", _format_message_content(record.prompt)
                yield from _describe_taint([record.untrusted] if record.untrusted else [])
                if record.unattended and not record.branch:
                    yield "limited", "unattended"
                if record.allowed_tools is not None and not record.branch:
                    yield "limited", f"to {', '.join(record.allowed_tools) or 'no tools'}"
            case records.BranchOpened():
                parent_prefix = self._branch_prefixes.get(record.parent, "")
                self._branch_prefixes[record.branch] = f"{parent_prefix}[{record.agent}] "
                yield record.role, "begins"
            case records.ModelResponded():
                yield from self._describe_response(record)
            case records.WebSearched():
                yield from filter(None, [describe_record(record)])
                yield from _describe_taint([record.source])
            case records.ToolStarted():
                yield from self._describe_tool_start(record)
            case records.ToolFinished():
                yield from self._describe_tool_result(record)
            case records.Asked(question):
                self._tool_names[question.id] = question.tool
                yield _describe_question(question)
            case records.ResultDelivered():
                author = escape_to_single_line(record.by) or "task token"
                tool = self._tool_names.get(record.call_id, record.call_id)
                delivered_at = formatting.format_timestamp(record.delivered_at)
                yield "delivered", f"{tool}, by {author}, on {delivered_at}"
            case records.DeliveryRefused():
                tool = self._tool_names.get(record.call_id, record.call_id)
                yield "discarded", f"a result for {tool}: {record.reason}"
            case records.Decided(decision):
                yield _describe_decision(decision, self._tool_names.get(decision.id, ""))
            case records.MessageAdded():
                if record.kind != "note" or self.full:
                    labels = {"after_turn": "observed", "history": record.message.role}
                    yield (
                        labels.get(record.kind, record.kind),
                        self._truncate_text(_format_message_content(record.message)),
                    )
                yield from _describe_taint([record.untrusted] if record.untrusted else [])
            case records.Configured():
                if record.model != self._model and not record.branch:
                    self._model = record.model
                    yield "using", record.model
            case records.Spent():
                self.usage += record.usage
            case _:
                if row := describe_record(record, formatting.format_value) or (
                    self.full and describe_verbose_record(record, formatting.format_value)
                ):
                    yield row

    def _describe_response(self, record: records.ModelResponded) -> Iterator[TimelineRow]:
        """Yield the rows for a model response: its text, its calls and an abnormal stop reason."""
        response = record.response
        self.usage += response.usage
        self._request_count += not record.branch
        if self.full:
            number = "" if record.branch else f"{self._request_count}: "
            yield "request", number + formatting.format_usage(response.usage)
            if response.reasoning:
                yield "thinks", response.reasoning
        if text := response.text.strip():
            yield "proposes" if record.reviewers else "model", text
        if sources := format_sources([response.message]):
            yield "cites", sources
        for call in response.tool_calls:
            args = self._requested_args[call.id] = self._projections.get(id(call), call.args)
            self._tool_names[call.id] = escape_to_single_line(call.name)
            yield (
                "calls",
                formatting.format_call(call.name, call.arguments if args is None else args),
            )
        if response.stop_reason not in ("end", "tool_calls"):
            yield "cut off", response.stop_reason

    def _describe_tool_start(self, record: records.ToolStarted) -> Iterator[TimelineRow]:
        """Yield a row for a started call, unless it is an ordinary read and `full` is off."""
        has_requested_args = self._requested_args.get(record.call_id) == record.args
        authority = record.grant.grant_id if record.grant else record.plan_use and "the plan"
        if self.full or record.effect != "read" or authority or not has_requested_args:
            call_text = (
                record.tool
                if has_requested_args
                else formatting.format_call(record.tool, record.args)
            )
            yield "starts", call_text + (f", by {authority}" if authority else "")

    def _describe_tool_result(self, record: records.ToolFinished) -> Iterator[TimelineRow]:
        """Yield the rows for a finished call: its result, and any taint that it added."""
        tool = self._tool_names.get(record.call_id, record.call_id)
        media = "".join(f" {_format_media(item)}" for item in record.media)
        yield (
            record.outcome.replace("not_started", "not run"),
            (f"{tool}: {self._truncate_text(record.content)}{media}"),
        )
        if self.full and record.detail:
            yield "detail", record.detail.rstrip()
        yield from _describe_taint(record.taint)

    def _truncate_text(self, text: str) -> str:
        """Return the first lines of `text` and a count of the omitted characters, unless `full`."""
        text = text.rstrip()
        if self.full:
            return text
        truncated = "\n".join(text[:_MAX_RESULT_CHARS].split("\n")[:_MAX_RESULT_LINES])
        return (
            truncated
            if truncated == text
            else f"{truncated}\n({len(text) - len(truncated):,} more characters)"
        )


def _collect_projections(journal_records: Iterable[records.AnyRecord]) -> dict[int, dict[str, Any]]:
    """Return the first recorded projection of each call, by the `id()` of its `ToolCall`.

    One that a hook rewrote is omitted unless it masks a secret, so that the request stays visible.
    """
    projections = {}
    pending_calls: dict[tuple[str, str], ToolCall] = {}
    for record in journal_records:
        match record:
            case records.ModelResponded(response=response):
                pending_calls |= {(record.branch, call.id): call for call in response.tool_calls}
                continue
            case records.ToolStarted():
                call_id, args = record.call_id, record.args
            case records.Asked(question):
                call_id, args = question.call_id, question.args
            case _:
                continue
        call = pending_calls.pop((record.branch, call_id), None)
        is_rewritten = record.source is not None and record.source.input is not None
        if call and (not is_rewritten or SECRET_MASK in flatten_json([args])):
            projections[id(call)] = args
    return projections


def _describe_question(question: Question) -> TimelineRow:
    """Return the row for `question`: its call, and what it waits for."""
    details = [question.reason]
    match question:
        case PendingApproval():
            label = "asks"
            if question.approval_count > 1:
                details.append(f"It has {current_user.format_votes(question)}.")
        case UnknownOutcome():
            label = "unknown"
        case DeferredCall():
            label = "waits"
            if question.prompt and question.prompt not in question.args.values():
                details.append(question.prompt)
            if question.deadline is not None and not question.is_timer:
                details.append(f"It expires on {formatting.format_timestamp(question.deadline)}.")
        case _:
            assert_never(question)
    call_text = formatting.format_call(question.tool, question.args)
    return label, "\n".join([call_text, *map(escape_to_single_line, details)])


def _describe_decision(decision: Decision, tool: str) -> TimelineRow:
    """Return the row for `decision` on a call of `tool`."""
    label = "retry"
    text = tool
    if isinstance(decision, Approve):
        label = "approved"
        text = (
            tool if decision.args is None else f"as {formatting.format_call(tool, decision.args)}"
        )
        scope_suffixes = {
            None: "",
            "arguments": " and the same call again",
            "tool": " and its later calls",
        }
        text += scope_suffixes[decision.remember]
        text += "".join(f", vouching for {escape_to_single_line(x)}" for x in decision.vouch_for)
    elif isinstance(decision, Deny):
        label = "refused"
    elif isinstance(decision, Settle):
        label = "settled"
        text = f"{tool} as {formatting.format_value(decision.result)}"
    author = f", by {escape_to_single_line(decision.by)}" if decision.by else ""
    reason = getattr(decision, "reason", "")
    return label, text + author + (f": {reason}" if reason else "")


def _describe_taint(sources: Iterable[str]) -> Iterator[TimelineRow]:
    return (("tainted", f"by {escape_to_single_line(source)}") for source in sources)


def _format_media(media: Media) -> str:
    return f"[{escape_to_single_line(media.name or media.media_type)}]"


def _format_message_content(message: Message | None) -> str:
    """Return the tool results, text, media and tool calls of `message`, one per line."""
    if message is None:
        return ""
    media = [_format_media(part) for part in message.parts if isinstance(part, Media)]
    calls = [formatting.format_call(call.name, call.args) for call in message.tool_calls]
    results = [result.content for result in message.tool_results]
    return "\n".join(filter(None, [*results, message.text.strip(), *media, *calls]))


def format_request_message(message: Message) -> str:
    """Return one `message` of a model request, below a heading with its role."""
    return f"--- {message.role}\n{_format_message_content(message)}"
