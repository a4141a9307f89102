"""`turnkeep list`, `show`, `cancel`, `fork` and `delete`."""

from typing import Annotated

from cyclopts import Parameter, validators
from msgspec.structs import replace

from turnkeep._internal.background_loop import wait
from turnkeep._internal.directories import get_state_directory
from turnkeep._internal.terminal_text import escape_to_single_line, format_count
from turnkeep.assistant import current_user, launch_settings
from turnkeep.assistant.names import parse_assistant_directory
from turnkeep.cli import formatting
from turnkeep.cli.key_lookup import resolve_reference
from turnkeep.cli.list_filters import DEFAULT_LIST_FILTERS, ListFilters
from turnkeep.cli.loaders import import_agent, load_store
from turnkeep.cli.options import (
    DEFAULT_COMMON_OPTIONS,
    CommonOptions,
    ConversationArgument,
)
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.cli.target import StoredConversation, closing_store, open_conversation
from turnkeep.cli.timeline import Timeline, format_request_message
from turnkeep.errors import UsageError
from turnkeep.journal.mailbox_messages import MOVED_MARKER_ID
from turnkeep.journal.records import ModelResponded, TurnStarted
from turnkeep.stores import Key, Summary
lazy from turnkeep.workspace.undo_log import UndoLog

_RESUMABLE_STATUSES = ("interrupted", "failed", "answered", "due")
_POSITIVE_INTEGER = Parameter(validator=validators.Number(gt=0, lt=2**31))


def list_conversations(
    *,
    filters: ListFilters = DEFAULT_LIST_FILTERS,
    limit: Annotated[int, _POSITIVE_INTEGER] = 30,
    options: CommonOptions = DEFAULT_COMMON_OPTIONS,
) -> None:
    """List and search conversations, by default newest first.

    Args:
        limit: The maximum number of conversations to list.
    """
    query = filters.build_query(options.owner, limit + 1)
    with closing_store(load_store(options.store, options.agent)) as store:
        if options.agent and query.key is not None and query.agent is None:
            query = replace(query, agent=import_agent(options.agent).name)
        page = wait(store.search_summaries(query))
    if options.json:
        print_json(page[:limit])
    elif not page:
        print_stderr(
            "No conversations." if filters == DEFAULT_LIST_FILTERS else "No conversation matches."
        )
    else:
        headings = ["ID", "OWNER", "STATUS", "UPDATED", "AGENT", "WAITS ON", "NEXT", "TITLE"]
        print_stdout(formatting.format_table([headings, *map(_format_summary_row, page[:limit])]))
    if len(page) > limit:
        print_stderr("More conversations exist. Increase --limit to list them.")


def _format_summary_row(summary: Summary) -> list[str]:
    """Return the escaped cells of the `list` table for `summary`."""
    directory = parse_assistant_directory(summary.agent)
    status = current_user.get_display_status(summary)
    waits = [formatting.format_wait(question) for question in summary.questions]
    subcommands = dict.fromkeys(subcommand for _, subcommand in waits)
    cells = [
        summary.id,
        summary.owner,
        status,
        formatting.format_timestamp(summary.updated_at),
        f"{directory.name}/" if directory else summary.agent,
        formatting.truncate_to_line(", ".join(description for description, _ in waits), 45),
        "resume" if status in _RESUMABLE_STATUSES else ", ".join(subcommands),
        formatting.truncate_to_line(summary.title, 50),
    ]
    return [escape_to_single_line(cell) for cell in cells]


def show_conversation(
    conversation: Annotated[str | None, Parameter(help="The conversation's id.")] = None,
    /,
    *,
    key: str | None = None,
    full: bool = False,
    last: Annotated[int | None, _POSITIVE_INTEGER] = None,
    request: str | None = None,
    options: CommonOptions = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Show a conversation as a timeline, with its delegates and reviews.

    Args:
        key: Show the conversation that `run --key` or `batch` created for this key.
        full: Do not truncate results, and include reasoning, reminders, tracebacks and seals.
        last: Show only this many of the most recent turns.
        request: Show a model request instead of the timeline: its number from 1, or "last".
    """
    with open_conversation(resolve_reference(conversation, key, options)) as stored:
        if request is not None:
            return _show_request(stored, request, options.json)
        numbered_records = wait(stored.conversation.records())
        unknown_outcomes = wait(stored.conversation.unsettled())
    summary = stored.summary
    records = [record for _, record in numbered_records]
    turn_start_indexes = [
        i for i, record in enumerate(records) if type(record) is TurnStarted and not record.branch
    ]
    from_turn = len(turn_start_indexes) - last + 1 if last and last < len(turn_start_indexes) else 0
    if options.json:
        selected_records = records[turn_start_indexes[from_turn - 1] :] if from_turn else records
        return print_json(
            {"summary": summary, "unknown_outcomes": unknown_outcomes, "records": selected_records}
        )
    timeline = Timeline(full=full)
    lines = [f"Conversation {summary.id}" + (f", with {summary.agent}" if summary.agent else "")]
    lines += timeline.format_records(records, from_turn=from_turn)
    turn_count_text = format_count(len(turn_start_indexes), "turn")
    status = current_user.get_display_status(summary)
    lines.append(
        f"\n{status.capitalize()}: {turn_count_text}, {formatting.format_usage(timeline.usage)}"
    )
    questions = {question.id: question for question in (*summary.waiting, *unknown_outcomes)}
    lines[-1] += formatting.format_questions_with_commands(questions.values(), stored.reference)
    if summary.status == MOVED_MARKER_ID:
        lines.append("`turnkeep copy` moved it to another store, where it may have continued.")
    elif status in _RESUMABLE_STATUSES:
        lines.append(f"Resume with: {stored.reference.format_command('resume')}")
    return print_stdout("\n".join(lines))


def _show_request(stored: StoredConversation, request_selector: str, as_json: bool) -> None:
    """Print the model request of `stored` that `request_selector` (a number or "last") names."""
    handle = stored.open_with_agent()
    request_count = sum(
        type(record) is ModelResponded and not record.branch for _, record in wait(handle.records())
    )
    number = (
        request_count
        if request_selector.lower() == "last"
        else int(request_selector)
        if request_selector.isdecimal()
        else 0
    )
    if not request_count:
        raise UsageError("--request has nothing to show: no model request has completed yet.")
    if not 1 <= number <= request_count:
        raise UsageError(
            f'--request must be "last" or a number from 1 to {request_count}, '
            f"got {request_selector!r}."
        )
    request = wait(handle.sent(number - 1))
    if as_json:
        fields = ("instructions", "tools", "tools_off", "output_schema")
        request_fields = {name: getattr(request, name) for name in fields}
        return print_json(request_fields | {"messages": list(request.messages)})
    lines = [f"Request {number} of {request_count}", "--- instructions", request.instructions]
    lines.append("--- tools (off)" if request.tools_off else "--- tools")
    for tool in request.tools:
        lines.append(
            f"{tool.name}: {tool.description}\n  {formatting.format_value(tool.parameters)}"
        )
    if request.output_schema:
        lines += ["--- output schema", formatting.format_value(request.output_schema)]
    return print_stdout("\n".join([*lines, *map(format_request_message, request.messages)]))


def cancel_turn(
    conversation: ConversationArgument, /, *, options: CommonOptions = DEFAULT_COMMON_OPTIONS
) -> ExitCode:
    """Cancel the open turn, in whichever process it runs. Pending calls will never run."""
    with open_conversation(options.build_reference(conversation)) as stored:
        handle = stored.open_with_signing_key()
        was_open = wait(handle.cancel())
        status = (wait(handle.summary()) or stored.summary).status
        unknown_outcomes = wait(handle.unsettled())
    is_still_running = was_open and status == "running"
    if options.json:
        fields = {"status": status, "was_open": was_open, "unknown_outcomes": unknown_outcomes}
        print_json({"conversation_id": conversation, **fields})
    else:
        if is_still_running:
            print_stdout("The cancellation is recorded, but the runner has not yet acted on it.")
        else:
            print_stdout(
                "Cancelled." if status == "cancelled" and was_open else "No turn was open."
            )
        for question in unknown_outcomes:
            print_stderr(
                "\n" + formatting.format_question_with_commands(question, stored.reference)
            )
    return ExitCode.BUSY if is_still_running else ExitCode.OK


def fork_conversation(
    conversation: ConversationArgument,
    /,
    *,
    id: str | None = None,
    turns: int | None = None,
    options: CommonOptions = DEFAULT_COMMON_OPTIONS,
) -> None:
    """Copy a conversation and print the copy's id. Approvals are not copied.

    Args:
        id: The id of the copy. Defaults to a new id.
        turns: Copy only this many turns, from the start.
    """
    with open_conversation(options.build_reference(conversation)) as stored:
        fork = wait(stored.open_with_signing_key().fork(id, turns=turns))
        launch = stored.settings.launch and replace(stored.settings.launch, allow_rules=())
        launch_settings.save_settings(
            stored.store, Key(stored.reference.key.owner, fork.id), launch
        )
    if options.json:
        print_json({"conversation_id": fork.id, "source": conversation})
    else:
        print_stdout(fork.id)


def delete_conversation(
    conversation: ConversationArgument, /, *, options: CommonOptions = DEFAULT_COMMON_OPTIONS
) -> None:
    """Delete a conversation and its undo history permanently, unless it is running."""
    with open_conversation(options.build_reference(conversation)) as stored:
        try:
            handle = stored.open_with_agent()
        except UsageError as error:
            print_stderr(f"Any data that its tools store for it is not deleted. {error}")
            handle = stored.conversation
        wait(handle.delete())
        # The directory may no longer exist, so the undo log is opened without a workspace.
        if directory := parse_assistant_directory(stored.summary.agent):
            UndoLog(get_state_directory() / "undo", directory).delete_conversation_log(
                handle.owner, handle.id
            )
        launch_settings.save_settings(stored.store, stored.reference.key, None)
    if options.json:
        print_json({"conversation_id": conversation, "deleted": True})
    else:
        print_stdout(f"Deleted {conversation}.")
