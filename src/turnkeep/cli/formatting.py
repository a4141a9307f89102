"""Text formatting of calls, questions, timestamps, usage and tables, shared by all commands."""

import json
import time
from collections.abc import Iterable
from typing import Any, assert_never

from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.assistant import current_user
from turnkeep.cli.options import ConversationReference
from turnkeep.decisions import DeferredCall, PendingApproval, Question, UnknownOutcome
from turnkeep.messages import Usage


def format_value(value: Any) -> str:
    """Return `value` as single-line JSON, escaped for a terminal and not truncated."""
    return escape_to_single_line(json.dumps(value, ensure_ascii=False))


def format_call(tool: str, args: Any) -> str:
    """Return the call as `tool(name=value, ...)` on one line."""
    if not isinstance(args, dict):
        return f"{escape_to_single_line(tool)}({format_value(args)})"
    arguments = (
        f"{_format_argument_name(name)}={format_value(value)}" for name, value in args.items()
    )
    return f"{escape_to_single_line(tool)}({', '.join(arguments)})"


def _format_argument_name(name: str) -> str:
    """Return `name` unchanged if it is an ASCII identifier, and otherwise quoted."""
    return name if name.isascii() and name.isidentifier() else format_value(name)


def format_question(question: Question) -> str:
    """Describe `question` with its full arguments, escaped so that they cannot forge a line."""
    caller = (
        f", called by {escape_to_single_line(' > '.join(question.path))},"
        if len(question.path) > 1
        else ""
    )
    lines = [
        f"{escape_to_single_line(question.tool)}{caller} {question.status_text} ({question.id})"
    ]
    for name, value in question.args.items():
        if isinstance(question, DeferredCall) and question.prompt and value == question.prompt:
            continue
        if isinstance(value, str) and "\n" in value:
            lines.append(f"    {_format_argument_name(name)} =")
            lines += [f"      | {escape_to_single_line(line)}" for line in value.split("\n")]
        else:
            lines.append(f"    {_format_argument_name(name)} = {format_value(value)}")
    deadline_label = "Expires"
    if isinstance(question, DeferredCall):
        deadline_label = "Due" if question.is_timer else deadline_label
        if question.prompt:
            lines += [f"  ? {escape_to_single_line(line)}" for line in question.prompt.split("\n")]
        if question.schema is not None:
            lines.append(f"  Schema: {format_value(question.schema)}")
    else:
        lines.append(f"  Reason: {escape_to_single_line(question.reason)}")
    if isinstance(question, PendingApproval):
        origins = current_user.format_provenance(question)
        lines += [f"  Origin of {escape_to_single_line(line)}" for line in origins]
    if isinstance(question, PendingApproval) and question.approval_count > 1:
        lines.append(f"  Votes: {escape_to_single_line(current_user.format_votes(question))}")
    if question.deadline is not None:
        lines.append(f"  {deadline_label}: {format_timestamp(question.deadline)}")
    return "\n".join(lines)


def format_questions_with_commands(
    questions: Iterable[Question], reference: ConversationReference
) -> str:
    """Describe each of `questions` after a blank line, with the commands that decide it."""
    questions = list(questions)
    next_prompt = find_next_prompt(questions)
    return "".join(
        "\n\n" + format_question_with_commands(question, reference, question is next_prompt)
        for question in questions
    )


def find_next_prompt(questions: Iterable[Question]) -> DeferredCall | None:
    """Return the oldest prompt among `questions`, which the user's next message answers."""
    return next(
        (call for call in questions if isinstance(call, DeferredCall) and call.prompt), None
    )


def format_wait(question: Question) -> tuple[str, str]:
    """Return an unescaped summary of `question`, and the subcommand that continues its turn."""
    match question:
        case PendingApproval(approval_count=1):
            return question.tool, "approve"
        case PendingApproval():
            votes = f"{len(question.approved_by)} of {question.approval_count} approvals"
            return f"{question.tool} ({votes})", "approve"
        case UnknownOutcome():
            return question.tool, "settle"
        case DeferredCall(is_timer=True, deadline=float() as deadline):
            return f"{question.tool} (until {format_timestamp(deadline)})", "resume"
        case DeferredCall(prompt=str()):
            return f"{question.tool} (answer)", "run --id"
        case DeferredCall():
            return f"{question.tool} (result)", "deliver"
        case _:
            assert_never(question)


def format_question_with_commands(
    question: Question, reference: ConversationReference, is_next_prompt: bool = False
) -> str:
    """Describe `question`, followed by the commands that decide it.

    `is_next_prompt` says whether the user's next message answers `question`.
    """
    match question:
        case PendingApproval():
            commands = [reference.format_command(verb, question.id) for verb in ("approve", "deny")]
            for source in current_user.get_vouchable_sources(question)[-1:]:
                command = reference.format_command("approve", question.id, "--vouch-for", source)
                commands.append(escape_to_single_line(command))
        case UnknownOutcome():
            commands = [
                reference.format_command("settle", question.id, "--result", "what happened"),
                reference.format_command("retry", question.id),
            ]
        case DeferredCall(is_timer=True):
            commands = [reference.format_command("resume")]
        case DeferredCall(prompt=str()) if is_next_prompt:
            commands = [reference.format_reply_command()]
        case DeferredCall():
            result_args = (
                ("--result", "its result") if question.schema is None else ("--result-json", "JSON")
            )
            commands = [
                reference.format_command("deliver", question.id, *args)
                for args in (result_args, ("--error", "what went wrong"))
            ]
        case _:
            assert_never(question)
    return "\n  $ ".join([format_question(question), *commands])


def truncate_to_line(text: str, limit: int) -> str:
    """Collapse the whitespace in `text`, escape it, and truncate it to `limit` characters."""
    line = escape_to_single_line(" ".join(text[: limit * 4].split()))
    return line if len(line) <= limit and len(text) <= limit * 4 else f"{line[: limit - 3]}..."


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def format_usage(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    cost = f", ${usage.cost:.4f}" if usage.cost else ""
    return f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out{cost}"


def format_table(rows: list[list[str]]) -> str:
    """Align `rows` under the headings in the first row, omitting columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )
