"""Handlers for the commands that act on the workspace: `!command`, `/diff` and `/undo`."""

import asyncio
from typing import Any

from turnkeep import Conversation
from turnkeep.driver import ShellObservation
from turnkeep.errors import UsageError
from turnkeep.terminal import palette
from turnkeep.terminal.command_context import CommandContext
from turnkeep.terminal.entries import DiffEntry, ToolCallEntry
from turnkeep.workspace import Undone


async def run_shell_command(app: CommandContext, command: str) -> None:
    """Run `command`, stream its output to the log, and submit it as an untrusted observation.

    If the command is cancelled, the partial output is submitted.
    """
    if not command:
        raise UsageError("! requires a shell command, such as: !git status")
    app.log_view.add_entry(entry := ToolCallEntry("!", {"command": command}))

    def show_output(text: str) -> None:
        entry.append_output(text)
        app.log_view.invalidate_viewport()

    output = ""
    has_failed = True
    try:
        result = await app.session.assistant.workspace.run_command(
            command, show_output, timeout=None
        )
        output = str(result)
        has_failed = result.exit_code != 0
    finally:
        output = output or f"{entry.output.rstrip()}\n[It did not run to its end.]".lstrip()
        entry.set_result("failed" if has_failed else "ran", output)
        app.log_view.invalidate_viewport()
        app.session.driver.submit_observation(ShellObservation(command, output))
        taint_future = app.session.driver.schedule(Conversation.taint)
        app.event_handler.taint = await asyncio.wrap_future(taint_future)


async def undo_last_turn(app: CommandContext, _: str) -> None:
    """Restore the files of the last turn that changed any, and show the result."""
    session = app.session
    result = await asyncio.wrap_future(session.driver.schedule(session.assistant.workspace.undo))
    show_undo_result(app, result, session.driver.conversation)


def show_undo_result(
    app: CommandContext, result: Undone, conversation: Conversation[str, Any]
) -> None:
    """Show the `result` of an undo in `conversation`, and where the replaced files are."""
    is_incomplete = result.kept or result.irreversible or result.commits
    app.event_handler.show_notice(str(result), palette.WARNING if is_incomplete else palette.MUTED)
    directory = app.session.assistant.workspace.get_backup_directory(conversation)
    if (result.restored or result.removed) and directory.exists():
        app.event_handler.show_notice(f"Copies of the replaced files are in {directory}")


async def show_diff(app: CommandContext, _: str) -> None:
    """Show how the files that this conversation changed differ from their earlier versions."""
    session = app.session
    if diff := await asyncio.wrap_future(session.driver.schedule(session.assistant.workspace.diff)):
        app.log_view.add_entry(DiffEntry(diff))
    else:
        app.event_handler.show_notice("This conversation has changed no file.")
