"""`Workspace`, which provides the tools that work in one directory."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace
lazy from aiohttp.abc import AbstractResolver

from turnkeep._internal.directories import get_mcp_token_directory, get_state_directory
from turnkeep._internal.validation import validate_flag
from turnkeep.decisions import PendingApproval
from turnkeep.errors import UsageError
from turnkeep.journal.records import TurnStarted
from turnkeep.runtime.conversation import Conversation
from turnkeep.tools import Tool
from turnkeep.workspace.change_diff import render_diff
from turnkeep.workspace.change_recorder import ChangeRecorder
from turnkeep.workspace.files import FILE_CHANGE_LOCK, FileTools
from turnkeep.workspace.paths import AnyPath, PathPolicy
from turnkeep.workspace.process import CommandResult
from turnkeep.workspace.search import SearchTools
from turnkeep.workspace.shell import ShellTool
from turnkeep.workspace.snapshots import SnapshotStore
from turnkeep.workspace.undo_log import ConversationUndoLog, UndoLog, Undone, format_notice
from turnkeep.workspace.web import WebTool

READ_ONLY_TOOLS = ("read_file", "glob", "grep", "web_fetch")
"""The names of the tools that change no file, for `allowed_tools=` in a read-only turn."""


class Workspace:
    """File, search, shell and web tools for one directory. Pass its `tools` to an agent.

    Args:
        root: The workspace directory. Relative paths in the other arguments are relative to it.
        state_dir: The directory in which the undo log stores earlier file contents. The default
            is the user's state directory. Processes that share a conversation must share it.
        sandbox: Whether commands run under bubblewrap. True requires it, False disables it, and
            None uses it if it works on this machine.
        secret: Additional files and directories that require approval to read or write.
        protected: Additional files and directories that the agent may change only with a person's
            approval or an allow rule for the exact path.
        readable: Additional directories that sandboxed commands may read.
        env: Environment variables for commands, which do not inherit credentials.
        private_networks: Private networks that `web_fetch` may reach, such as `"10.1.0.0/16"`.
        resolver: An aiohttp DNS resolver for `web_fetch`. The default is aiohttp's own.

    Raises:
        UsageError: An argument is invalid, or `sandbox` is True and bubblewrap does not work.
    """

    def __init__(
        self,
        root: AnyPath = ".",
        *,
        state_dir: AnyPath | None = None,
        sandbox: bool | None = None,
        secret: Iterable[AnyPath] = (),
        protected: Iterable[AnyPath] = (),
        readable: Iterable[AnyPath] = (),
        env: Mapping[str, str] | None = None,
        private_networks: Iterable[str] = (),
        resolver: AbstractResolver | None = None,
    ) -> None:
        self.root: Path = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise UsageError(f"root must be an existing directory, got {str(self.root)!r}.")
        if sandbox is not None:
            sandbox = validate_flag("sandbox", sandbox, alternative="None")
        path_lists = {"secret": secret, "protected": protected, "readable": readable}
        for parameter, paths in path_lists.items():
            if isinstance(paths, str | os.PathLike):
                raise UsageError(f"{parameter} must be a list of paths, got {paths!r}.")
        self._undo_log = UndoLog(
            self.root / Path(state_dir or get_state_directory()).expanduser() / "undo", self.root
        )
        secret_paths = [*secret, self._undo_log.directory, get_mcp_token_directory()]
        path_policy = PathPolicy(self.root, secret_paths, protected)
        self.path_policy = path_policy
        snapshots = SnapshotStore(self._undo_log.directory, path_policy)
        self._recorder = ChangeRecorder(snapshots, self._undo_log)
        self._files = FileTools(path_policy, self._undo_log)
        self._search = SearchTools(path_policy)
        self._shell = ShellTool(path_policy, self._recorder, sandbox, readable, env or {})
        self._web = WebTool(private_networks, resolver)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @cached_property
    def tools(self) -> list[Tool[..., Any]]:
        """The tools to pass to `Agent(tools=...)`.

        They are `read_file`, `write_file`, `edit_file`, `glob`, `grep`, `shell` and `web_fetch`.
        """
        tool_groups = (self._files, self._search, self._shell, self._web)
        return [tool for group in tool_groups for tool in group.build_tools()]

    @property
    def sandboxed(self) -> bool:
        """Whether `shell` runs commands in the bubblewrap sandbox by default."""
        return self._shell.sandbox is not None

    def preview(self, question: PendingApproval) -> str | None:
        """Return the unified diff that a pending `write_file` or `edit_file` call would make.

        Args:
            question: The pending approval of the call.

        Returns:
            The diff, or None for another tool or for a call that would fail.
        """
        return self._files.preview_diff(question.tool, question.args)

    async def undo(
        self, conversation: Conversation[Any, Any], turn_id: str | None = None
    ) -> Undone:
        """Revert the changes that the file tools and shell commands made in one turn.

        A file that has changed again since is not reverted. The model is informed of what was.

        Args:
            conversation: The conversation that made the changes.
            turn_id: The turn to revert. The default is the latest turn that changed a file and has
                not been undone.

        Returns:
            The files that were restored, removed and kept, and those that cannot be restored.
        """
        undone = await self._use_log(conversation, lambda log: log.undo_turn(turn_id))
        if notice := format_notice(undone):
            await conversation.observe(notice, untrusted=await _get_notice_source(conversation))
        return undone

    def get_backup_directory(self, conversation: Conversation[Any, Any]) -> Path:
        """Return the directory to which undo copies a file before it reverts a command's change.

        A file that someone else saved while the command ran can be recovered from there.

        Args:
            conversation: The conversation that ran the command.

        Returns:
            A directory with one subdirectory for each reverted command. It may not exist yet.
        """
        log = self._undo_log.get_conversation_log(conversation.owner, conversation.id)
        return log.backup_directory

    async def diff(self, conversation: Conversation[Any, Any], turn_id: str | None = None) -> str:
        """Compare the files that a conversation changed with their versions before it did.

        Args:
            conversation: The conversation that made the changes.
            turn_id: The turn to show. The default is every turn that has not been undone.

        Returns:
            A redacted unified diff, in which a line names each file, or "" if nothing differs.
        """
        return await self._use_log(
            conversation, lambda log: render_diff(log, self.path_policy, turn_id)
        )

    async def rewind[OutputT, DepsT](
        self, conversation: Conversation[OutputT, DepsT]
    ) -> tuple[Conversation[OutputT, DepsT], Undone]:
        """Undo the last turn's changes to files, and fork the conversation from before that turn.

        The fork can undo the earlier turns, and knows which of them have been undone.

        Args:
            conversation: The conversation to rewind. It keeps all its turns.

        Returns:
            The fork, and the result of the undo.

        Raises:
            UsageError: The conversation has no turn.
        """
        turn_ids = [
            record.id
            for _, record in await conversation.records()
            if isinstance(record, TurnStarted) and not record.branch
        ]
        if not turn_ids:
            raise UsageError("The conversation has no turn to rewind.")
        undone = await self.undo(conversation, turn_ids.pop())
        fork = await conversation.fork(turns=len(turn_ids))
        fork_log = self._undo_log.get_conversation_log(fork.owner, fork.id)
        notices = await self._use_log(conversation, lambda log: log.copy_turns(turn_ids, fork_log))
        known = Counter(message.text for message in await fork.messages())
        for notice in (Counter(notices) - known).elements():
            await fork.observe(notice, untrusted=await _get_notice_source(fork))
        if (remaining := replace(undone, restored=(), removed=())) != Undone():
            notice = f"[The user removed a later turn from this history. {remaining}]"
            await fork.observe(notice, untrusted=await _get_notice_source(conversation))
        return fork, undone

    async def _use_log[T](
        self, conversation: Conversation[Any, Any], action: Callable[[ConversationUndoLog], T]
    ) -> T:
        """Run `action` on the undo log of `conversation` in a thread, while no file tool writes."""
        log = self._undo_log.get_conversation_log(conversation.owner, conversation.id)

        def run_with_lock() -> T:
            with FILE_CHANGE_LOCK:
                self._recorder.recover_entries(log)
                return action(log)

        return await asyncio.to_thread(run_with_lock)

    async def run_command(
        self,
        command: str,
        on_output: Callable[[str], object] | None = None,
        *,
        timeout: float | None = 600,
    ) -> CommandResult:
        """Run a bash command in `root` for the user, without the gate or the sandbox.

        Args:
            command: The command line. It must come from the user, never from a model.
            on_output: Called with each chunk of redacted output, up to about 100,000 characters.
            timeout: The seconds after which the command is killed, or None for no limit.

        Returns:
            The redacted output and the exit code.
        """
        return await self._shell.run_user_command(command, timeout, on_output)


async def _get_notice_source(conversation: Conversation[Any, Any]) -> str | bool:
    """Return the `untrusted` argument for a notice that names files which `conversation` changed.

    A tainted model may have chosen those names, so they must not count as the user's input.
    """
    return bool(await conversation.taint()) and "the names of changed files"
