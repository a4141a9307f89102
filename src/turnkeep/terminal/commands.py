"""Parsing and handlers for `/command` and `!command` input, and the app's start-up sequence."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Group
from rich.text import Text

from turnkeep import Conversation
from turnkeep.assistant import Project, current_user
from turnkeep.driver import Paused
from turnkeep.errors import UsageError
from turnkeep.terminal import palette, workspace_commands
from turnkeep.terminal.command_context import CommandContext
from turnkeep.terminal.dialogs import Choice, ChoiceDialog
from turnkeep.terminal.entries import NoticeEntry
from turnkeep.terminal.rendering import render_plain_text
from turnkeep.workspace import Undone

# A path such as /etc/hosts begins a message, not a command.
_SLASH_COMMAND = re.compile(r"/([A-Za-z]*)(?:\s+(.*))?", re.DOTALL)
_KEY_HELP = frozendict(
    {
        "!COMMAND": "Run a command yourself. The model reads its output, as untrusted",
        "@PATH": "Attach a file to your message. Tab completes the path",
        "Shift+Tab": "Cycle through the default, accept-edits and plan modes",
        "Enter": "Send; during a turn, steer it. Ctrl+J inserts a newline",
        "Esc": "Cancel the turn",
        "Ctrl+O": "Show or hide the full output of tools",
        "PgUp PgDn": "Scroll. Drag with the mouse to copy",
        "Ctrl+D": "Exit. A running turn can be resumed later",
    }
)


class Command(NamedTuple):
    """A command that the user can type.

    Attributes:
        handler: Runs the command, given the app and the text after the command's name.
        summary: The description that `/help` and the completion hint show.
        argument_hint: The argument's placeholder in `/help`. Empty if the command takes none.
        activity_label: Displayed while the command runs. Esc cancels only a command that has one.
        runs_while_busy: Whether the command is allowed during a turn or another command.
    """

    handler: Callable[[CommandContext, str], Awaitable[None]]
    summary: str
    argument_hint: str = ""
    activity_label: str = ""
    runs_while_busy: bool = False


def parse_command(text: str) -> tuple[Command, str] | None:
    """Return the command in `text` and its argument, or None if `text` is a message."""
    if text.startswith("!"):
        shell_command = Command(
            workspace_commands.run_shell_command, "", activity_label="Running your command"
        )
        return shell_command, text[1:].strip()
    if not (match := _SLASH_COMMAND.fullmatch(text)):
        return None
    name = match[1].lower()
    argument = (match[2] or "").strip()
    if (command := COMMANDS.get("exit" if name == "quit" else name)) is None:
        raise UsageError(f"There is no command /{name}. Use /help to list the commands.")
    if argument and not command.argument_hint:
        raise UsageError(f"/{name} takes no argument, got {argument!r}.")
    return command, argument


def format_completion_hint(names: list[str]) -> Text:
    """Render the matching mentions or command `names`, with the summary of a single command."""
    if len(names) > 1 or names[0].startswith("@"):
        return Text(" ".join(names), palette.ACCENT)
    summary = COMMANDS[names[0][1:]].summary
    return Text.assemble((names[0], palette.ACCENT), (f"  {summary}", palette.MUTED))


async def initialize_app(app: CommandContext, prompt: str) -> None:
    """Display the conversation, ask for project trust, then resume the turn or send `prompt`."""
    session = app.session
    app.prompt_editor.message_history = await asyncio.to_thread(session.load_prompt_history)
    await _show_conversation(app)
    if (project := await _prompt_for_trust(app, session.project)) is not session.project:
        await asyncio.to_thread(session.rebuild_assistant, project)
    _show_project_notices(app)
    if not session.assistant.workspace.sandboxed:
        app.event_handler.show_notice(
            "No sandbox (bubblewrap) is available, so commands would run with your privileges."
        )
    try:
        session.assistant.agent.models[0].check()
    except UsageError:
        app.prompt_editor.set_text(prompt)
        raise
    if session.driver.transcript and not prompt:
        _resume_turn(app)
    elif not session.driver.transcript:
        latest = (await asyncio.to_thread(session.list_conversations))[:1]
        if latest and (latest[0].unclaimed or latest[0].status == "paused"):
            app.event_handler.show_notice(
                f"“{latest[0].title}” has not ended. /resume opens it.", palette.WARNING
            )
    if isinstance(session.driver.poll(), Paused) and prompt:
        app.prompt_editor.set_text(prompt)
        app.event_handler.show_notice(
            "Your message stays in the prompt until you answer this turn's question."
        )
        _resume_turn(app)
    elif prompt:
        app.send_message(prompt)


async def _show_conversation(app: CommandContext, *, recall_prompts: bool = True) -> None:
    """Replace the log's contents with the header and the current conversation's history.

    With `recall_prompts`, its prompts become the newest entries of the editor's history.
    """
    history = await asyncio.to_thread(app.session.read_history)
    directory = app.session.project.directory
    with suppress(ValueError, RuntimeError):
        directory = "~" / directory.relative_to(Path.home())
    app.log_view.clear_entries()
    title = ("turnkeep", f"bold {palette.ACCENT}")
    app.log_view.add_entry(
        NoticeEntry(
            Text.assemble(title, render_plain_text(f"  {directory}  ·  /help", palette.MUTED))
        )
    )
    app.event_handler.replay_history(history)
    prompts = [turn.prompt.text for turn in history.turns if turn.prompt and recall_prompts]
    # Of duplicate messages, the editor's history keeps the most recent.
    newest_first = dict.fromkeys(reversed([*app.prompt_editor.message_history, *prompts]))
    app.prompt_editor.message_history = list(reversed(newest_first))


def _resume_turn(app: CommandContext) -> None:
    """Resume the last turn, if it is resumable."""
    if app.session.driver.can_resume:
        app.event_handler.show_notice("Resuming the turn.")
        app.session.resume_turn()
        app.reset_turn_display()


async def _prompt_for_trust(app: CommandContext, project: Project) -> Project:
    """Ask the user to trust `project` if it has untrusted settings.

    Return a trusted copy if the user agrees, and otherwise `project` itself.
    """
    if project.untrusted_settings:
        body = Group(
            Text("These can run programs or send your data elsewhere:", palette.WARNING),
            *(render_plain_text(f"• {line}", exact=True) for line in project.untrusted_settings),
        )
        choices = [
            Choice("n", "Continue without them", False),
            Choice("t", "Trust them, until they change", True),
        ]
        if await app.show_dialog(
            ChoiceDialog("Trust this project's settings?", body, choices, escape_hint="declines")
        ):
            app.event_handler.show_notice("The project's settings are trusted.")
            return await asyncio.to_thread(project.grant_trust)
    return project


def _show_project_notices(app: CommandContext) -> None:
    for notice in app.session.project.notices:
        app.event_handler.show_notice(notice, palette.WARNING)


async def _show_help(app: CommandContext, _: str) -> None:
    command_help = {
        f"/{name} {command.argument_hint}": command.summary for name, command in COMMANDS.items()
    }
    rows = [
        Text.assemble((f"{usage:<15}", palette.ACCENT), description)
        for usage, description in (command_help | _KEY_HELP).items()
    ]
    app.log_view.add_entry(NoticeEntry(Text("\n").join(rows)))


async def _toggle_plan_mode(app: CommandContext, _: str) -> None:
    await asyncio.to_thread(app.session.toggle_plan_mode)
    is_plan_mode = app.session.mode == "plan"
    app.event_handler.show_notice(
        "Plan mode: the model can only read." if is_plan_mode else "Plan mode is off."
    )


async def _compact_context(app: CommandContext, _: str) -> None:
    """Handle `/compact`: summarize the older messages and update the displayed usage."""
    driver = app.session.driver
    if not driver.transcript:
        raise UsageError("There is nothing to compact yet.")
    was_compacted = await asyncio.wrap_future(driver.schedule(Conversation.compact))
    app.event_handler.usage = (await asyncio.to_thread(app.session.read_history)).usage
    if was_compacted:
        app.event_handler.show_notice("Compacted. The model now reads a summary of the older part.")
    else:
        app.event_handler.show_notice(
            "Nothing was compacted: the context is too short, or the summary was unusable."
        )


async def _show_or_set_model(app: CommandContext, name: str) -> None:
    """Handle `/model`: switch to the model `name` if it is given, and show the current one."""
    if name:
        await asyncio.to_thread(app.session.rebuild_assistant, model=name)
    suggestions = "".join(
        f"\n/model {configured_name}" for configured_name in app.session.project.config.models
    )
    hint = "" if name else f" To change it:{suggestions or ' /model PREFIX:NAME'}"
    app.event_handler.show_notice(f"The model is {app.session.model_name}.{hint}")


async def _resume_conversation(app: CommandContext, conversation_id: str) -> None:
    """Handle `/resume`: open `conversation_id`, or one that the user picks, and resume it."""
    if not conversation_id:
        summaries = await asyncio.to_thread(app.session.list_conversations)
        if not summaries:
            raise UsageError("This directory has no earlier conversation.")
        labels = await asyncio.to_thread(app.session.build_conversation_labels, summaries)
        choices = [
            Choice(str(number) if number < 10 else " ", label, summary.id)
            for number, (label, summary) in enumerate(zip(labels, summaries, strict=True), 1)
        ]
        conversation_id = await app.show_dialog(
            ChoiceDialog("Resume a conversation", None, choices, has_default=True)
        )
    if conversation_id:
        await asyncio.to_thread(app.session.open_conversation, conversation_id)
        await _show_conversation(app)
        _resume_turn(app)


async def _start_new_conversation(app: CommandContext, _: str) -> None:
    await asyncio.to_thread(app.session.open_conversation, None)
    await _show_conversation(app)


async def _rewind_last_turn(app: CommandContext, _: str) -> None:
    """Handle `/rewind`: undo the last turn, open a fork without it, and recall its prompt."""
    turns = (await asyncio.to_thread(app.session.read_history)).turns
    if not turns:
        raise UsageError("There is no message to go back to.")
    conversation = app.session.driver.conversation
    rewind_future = app.session.driver.schedule(app.session.assistant.workspace.rewind)
    fork, undone = await asyncio.wrap_future(rewind_future)
    await asyncio.to_thread(app.session.open_conversation, fork.id)
    await _show_conversation(app, recall_prompts=False)
    app.event_handler.show_notice("This is a copy from before your last message.")
    if undone != Undone():
        workspace_commands.show_undo_result(app, undone, conversation)
    app.prompt_editor.set_text(turns[-1].prompt.text if turns[-1].prompt else "")


async def _retry_turn(app: CommandContext, _: str) -> None:
    if not app.session.driver.can_resume:
        raise UsageError("The last turn did not fail.")
    _resume_turn(app)


async def _reload_settings(app: CommandContext, _: str) -> None:
    """Handle `/reload`: read the project's files again and rebuild the assistant."""
    project = await asyncio.to_thread(Project, app.session.project.directory)
    await asyncio.to_thread(app.session.rebuild_assistant, await _prompt_for_trust(app, project))
    app.event_handler.show_notice("Reloaded the settings, AGENTS.md and .mcp.json.")
    _show_project_notices(app)


async def _clear_taint(app: CommandContext, _: str) -> None:
    """Handle `/untaint`: list the taint sources, and clear them if the user confirms."""
    if not app.event_handler.taint:
        raise UsageError("The model has read nothing untrusted.")
    body = Group(
        *(render_plain_text(f"• {source}", exact=True) for source in app.event_handler.taint)
    )
    choices = [Choice("n", "Keep asking", False), Choice("y", "I have checked it all", True)]
    if await app.show_dialog(
        ChoiceDialog("Trust the content that the model has read?", body, choices)
    ):
        clear_taint = partial(
            Conversation.clear_taint, by=current_user.get_user_name(), reason="/untaint"
        )
        await asyncio.wrap_future(app.session.driver.schedule(clear_taint))
        app.event_handler.taint = ()


async def _exit_app(app: CommandContext, _: str) -> None:
    app.exit()


COMMANDS = frozendict(
    {
        "help": Command(_show_help, "List the commands and keys", runs_while_busy=True),
        "plan": Command(_toggle_plan_mode, "Toggle plan mode, which is read-only"),
        "diff": Command(workspace_commands.show_diff, "Show what this conversation has changed"),
        "undo": Command(
            workspace_commands.undo_last_turn, "Restore the files that the last turn changed"
        ),
        "rewind": Command(_rewind_last_turn, "Go back to before your last message, files included"),
        "compact": Command(
            _compact_context, "Summarize the older part of the context", activity_label="Compacting"
        ),
        "model": Command(_show_or_set_model, "Show the model, or change it", "[NAME]"),
        "resume": Command(
            _resume_conversation, "Open an earlier conversation and resume it", "[ID]"
        ),
        "new": Command(_start_new_conversation, "Start a new conversation"),
        "retry": Command(_retry_turn, "Resume a failed turn"),
        "reload": Command(_reload_settings, "Reload the settings, AGENTS.md and .mcp.json"),
        "untaint": Command(_clear_taint, "Mark the untrusted content read so far as trusted"),
        "exit": Command(_exit_app, "Exit the app", runs_while_busy=True),
    }
)
