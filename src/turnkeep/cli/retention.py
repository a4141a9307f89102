"""`turnkeep erase`, `prune` and `backup`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

from cyclopts import Parameter

from turnkeep._internal.background_loop import wait
from turnkeep._internal.terminal_text import escape_to_single_line, format_count
from turnkeep.assistant import launch_settings
from turnkeep.assistant.names import parse_assistant_directory
from turnkeep.cli import prompts
from turnkeep.cli.loaders import import_agent, load_store, resolve_store_address
from turnkeep.cli.options import AgentOption, JsonOption, OwnerOption, StoreOption
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.cli.target import closing_store
from turnkeep.cli.values import parse_duration
from turnkeep.errors import UsageError
from turnkeep.stores import Key, MemoryStore, Store
from turnkeep.stores.reports import ErasureReport, KeepReason, ProgressCallback
lazy from turnkeep.cli.progress_bar import create_progress_bar

type _DryRunOption = Annotated[bool, Parameter(help="Report what would be deleted, and stop.")]

_KEEP_DESCRIPTIONS: frozendict[KeepReason, str] = frozendict(
    {
        "unsettled_write": "a write with an unknown outcome",
        "open_question": "an open question",
        "open_turn": "an open turn",
        "unread_mail": "an unread message",
        "resumable": "a failed or stopped turn that can be resumed",
        "unreadable": "a journal that is damaged or too new",
        "in_use": "activity during the prune",
    }
)


def erase_owner(
    owner: str,
    *,
    dry_run: _DryRunOption = False,
    yes: Annotated[bool, Parameter(alias="-y")] = False,
    agent: AgentOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> ExitCode:
    """Permanently delete a tenant's conversations, grants, passkeys and tool data.

    Args:
        owner: The tenant to erase.
        yes: Do not ask for confirmation in a terminal.
    """
    with _open_store(store, agent) as opened_store:
        _require_existing_store(opened_store, store, agent)
        if not (dry_run or yes) and prompts.is_interactive():
            question = f"Permanently erase all data of {owner!r} in {opened_store!r}?"
            if not prompts.prompt_for_confirmation(question):
                print_stderr("Nothing was erased.")
                return ExitCode.CANCELLED
        with _show_progress("Erasing") as on_progress:
            report = wait(opened_store.erase_owner(owner, dry_run=dry_run, on_progress=on_progress))
        if not dry_run:
            keys = [Key(owner, conversation_id) for conversation_id in report.conversations]
            _delete_launch_settings(opened_store, keys)
    if json:
        print_json(report)
    else:
        _print_erasure(owner, report, dry_run)
    if not (report.conversations or report.grant_count or report.passkey_count):
        print_stderr(f"{opened_store!r} has no owner {owner!r}. Check the letter case and --store.")
    _warn_about_tool_data(report.unloaded_agents)
    return ExitCode.OK


def _print_erasure(owner: str, report: ErasureReport, dry_run: bool) -> None:
    """Print the counts in `report`, and each conversation of `owner` that was unfinished."""
    print_stdout(
        f"{'Would erase' if dry_run else 'Erased'} "
        f"{format_count(len(report.conversations), 'conversation')}, "
        f"{format_count(report.grant_count, 'grant')} and "
        f"{format_count(report.passkey_count, 'passkey')} of {owner!r}."
    )
    for conversation_id, reason in report.unfinished.items():
        verb = "has" if dry_run else "had"
        print_stdout(f"  {conversation_id!r} {verb} {_KEEP_DESCRIPTIONS[reason]}.")


def prune_conversations(
    older_than: str,
    *,
    include_resumable: bool = False,
    dry_run: _DryRunOption = False,
    owner: OwnerOption = None,
    agent: AgentOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Delete old finished conversations, and return their disk space.

    Args:
        older_than: The minimum time since a conversation's last record, such as 90d or 12h.
        include_resumable: Also delete failed and stopped turns that could be resumed.
    """
    age = parse_duration("--older-than", older_than)
    with _open_store(store, agent) as opened_store:
        with _show_progress("Pruning") as on_progress:
            report = wait(
                opened_store.prune(
                    age,
                    owner=owner,
                    include_resumable=include_resumable,
                    dry_run=dry_run,
                    on_progress=on_progress,
                )
            )
        if not dry_run:
            _delete_launch_settings(opened_store, report.removed)
    if json:
        print_json(
            {
                "removed": [key._asdict() for key in report.removed],
                "kept": [key._asdict() | {"reason": reason} for key, reason in report.kept.items()],
                "unloaded_agents": report.unloaded_agents,
            }
        )
    else:
        verb = "Would remove" if dry_run else "Removed"
        print_stdout(f"{verb} {format_count(len(report.removed), 'conversation')}.")
        for reason, count in Counter(report.kept.values()).most_common():
            print_stdout(f"Kept {count:,} with {_KEEP_DESCRIPTIONS[reason]}.")
    _warn_about_tool_data(report.unloaded_agents)


def back_up_store(
    path: str, *, agent: AgentOption = None, store: StoreOption = None, json: JsonOption = False
) -> None:
    """Copy a SQLite store, even while it is in use, to a new file that only you can read.

    Args:
        path: The file to create.
    """
    with closing_store(load_store(store, agent)) as opened_store:
        _require_existing_store(opened_store, store, agent)
        report = wait(opened_store.backup(path))
    if json:
        counts = {"size": report.size, "conversation_count": report.conversation_count}
        open_turns = [key._asdict() for key in report.open_turns]
        print_json({"path": report.path, **counts, "open_turns": open_turns})
    else:
        print_stdout(
            f"Wrote {format_count(report.conversation_count, 'conversation')} "
            f"({report.size:,} bytes) to {escape_to_single_line(report.path)}."
        )
        if report.open_turns:
            print_stdout(
                f"It holds {format_count(len(report.open_turns), 'open turn')}. After a restore, "
                "check each one that `turnkeep list` shows for writes made since this backup."
            )


def _require_existing_store(store: Store, location: str | None, agent: str | None) -> None:
    """Raise `UsageError` if `store` is the empty stand-in for a file that does not exist."""
    if isinstance(store, MemoryStore):
        description = f"for --agent {agent}" if agent else f"at {resolve_store_address(location)}"
        raise UsageError(f"There is no store {description}. Pass --store with its path.")


@contextmanager
def _open_store(location: str | None, agent_reference: str | None) -> Iterator[Store]:
    """Yield the selected store, on which the `on_delete` functions of the agent are called."""
    with closing_store(load_store(location, agent_reference)) as store:
        # The store finds an agent only while it is referenced.
        agent = agent_reference and import_agent(agent_reference).replace(store=store)
        yield store
        del agent


@contextmanager
def _show_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar labeled `description`."""
    with create_progress_bar() as progress:
        task_id = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task_id, completed=done, total=total)


def _delete_launch_settings(store: Store, keys: Iterable[Key]) -> None:
    """Delete this user's saved settings for the conversations `keys` in `store`."""
    for key in keys:
        launch_settings.save_settings(store, key, None)


def _warn_about_tool_data(unloaded_agents: list[str]) -> None:
    """Name the user's own agents among `unloaded_agents`, whose `on_delete` was not called."""
    if names := [name for name in unloaded_agents if not parse_assistant_directory(name)]:
        print_stderr(
            f"Without --agent, the on_delete functions of {', '.join(map(repr, names))} are not "
            "called. Any data that those tools store for the conversations is not deleted."
        )
