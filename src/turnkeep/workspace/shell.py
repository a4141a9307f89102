"""The `shell` tool."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from turnkeep._internal.programs import build_external_search_path
from turnkeep._internal.secret_registry import build_child_environment
from turnkeep.errors import ToolError, UsageError
from turnkeep.policy.source_names import abbreviate_source
from turnkeep.redaction import redact
from turnkeep.redaction.environment import build_credential_free_environment
from turnkeep.tools import Assessment, Tool, ToolContext, ToolOutput
from turnkeep.workspace import commands, git_commands, process
from turnkeep.workspace.change_recorder import ChangeRecorder
from turnkeep.workspace.environment import disable_interactive_programs
from turnkeep.workspace.network_detection import is_network_client, may_access_network
from turnkeep.workspace.paths import AnyPath, PathPolicy
from turnkeep.workspace.quarantine import Quarantine
from turnkeep.workspace.sandbox import Sandbox, find_bubblewrap
from turnkeep.workspace.syntax import parse_script

_MAX_TIMEOUT_SECONDS = 3_600
# Prefixes of the variables that would make bash run something other than the parsed command.
_BASH_BEHAVIOR_VARIABLES = (
    "BASH_ENV",
    "BASH_FUNC_",
    "BASHOPTS",
    "SHELLOPTS",
    "CDPATH",
    "GLOBIGNORE",
)
_SANDBOX_DESCRIPTION = (
    "It runs in a sandbox: no network, no secret files, an empty /tmp, and writes only in the "
    "workspace, where .git and agent settings are read-only. Background processes end with it."
)
_GIT_HINT = "[.git is read-only in the sandbox. To change the repository, set unsandboxed.]"
_MOUNT_HINT = (
    "[The sandbox keeps secret, protected and restricted files from being removed or replaced. "
    "To ask the user, set unsandboxed.]"
)
_NETWORK_HINT = "[The sandbox has no network. To reach it, set unsandboxed.]"
_GIT_WRITE_SUBCOMMANDS = frozenset({
    "add", "am", "branch", "checkout", "cherry-pick", "commit", "merge", "mv", "rebase", "reset",
    "restore", "revert", "rm", "stash", "switch", "tag", "worktree",
})  # fmt: skip


class ShellTool:
    """The shell of one workspace. The model receives the docstring of `shell`.

    `sandbox`, `readable` and `env` are the `Workspace` arguments of the same names.
    """

    def __init__(
        self,
        path_policy: PathPolicy,
        recorder: ChangeRecorder,
        sandbox: bool | None,
        readable: Iterable[AnyPath],
        env: Mapping[str, str],
    ) -> None:
        self._path_policy = path_policy
        self._recorder = recorder
        self._env = dict(env)
        self._is_sandbox_enabled = sandbox is not False
        self._readable = list(readable)
        if sandbox and not self.sandbox:
            raise UsageError(
                "sandbox=True requires bubblewrap, but `bwrap` is not on the PATH or cannot create "
                "namespaces. Install it, or pass sandbox=False to approve each command instead."
            )

    def _get_fingerprint_values(self) -> tuple[object, ...]:
        """Return what distinguishes these tools in the fingerprint of an unnamed agent."""
        return (self._path_policy.root,)

    @cached_property
    def sandbox(self) -> Sandbox | None:
        """The sandbox, or None if it is disabled or bubblewrap does not work on this machine."""
        program = find_bubblewrap(self._path_policy.root) if self._is_sandbox_enabled else None
        return Sandbox(program, self._path_policy, self._readable) if program else None

    def build_tools(self) -> list[Tool[..., Any]]:
        """Return the `shell` tool, whose description says whether it is sandboxed."""
        description = (
            "Run a bash command in the workspace folder. Each call starts afresh, with no input."
        )
        description += f" {_SANDBOX_DESCRIPTION}" if self.sandbox else ""
        return [
            Tool(
                self.shell,
                description=description,
                timeout=None,
                assess=self._assess_call,
                on_delete=self._recorder.undo_log.delete_conversation_log,
            )
        ]

    def _assess_call(self, args: dict[str, Any]) -> Assessment:
        """Return the gate's assessment of a `shell` call with `args`."""
        sandboxed = self.sandbox is not None and not args["unsandboxed"]
        return commands.assess_command(
            self._path_policy,
            self._recorder.snapshots,
            args["command"],
            sandboxed=sandboxed,
            bypasses_sandbox=self.sandbox is not None and not sandboxed,
        )

    async def shell(
        self, context: ToolContext, command: str, timeout: float = 120, unsandboxed: bool = False
    ) -> ToolOutput:
        """Run a bash command.

        Args:
            command: The command line.
            timeout: Seconds after which it is killed.
            unsandboxed: Ask the user to run it outside the sandbox, if it cannot work inside.
        """
        if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise ToolError(f"timeout is in seconds, and at most {_MAX_TIMEOUT_SECONDS}.")
        environment = {
            name: value
            for name, value in build_credential_free_environment().items()
            if not (name.startswith(_BASH_BEHAVIOR_VARIABLES) or name.endswith("_ASKPASS"))
        }
        notes: list[str] = []
        taint_source = ""
        if unsandboxed or not (sandbox := self.sandbox):
            if may_access_network(command, bypasses_sandbox=self.sandbox is not None):
                taint_source = f"the output of {_abbreviate_command(command)}"
            if self.sandbox:
                environment |= await asyncio.to_thread(self._restrict_git_environment, command)
            async with self._recorder.record_changes(context, notes, is_sandboxed=False):
                result = await self._run_bash([], command, environment, timeout, context.progress)
        else:
            # The workspace is a mount point, at which git would stop looking for its repository.
            environment |= {"TMPDIR": "/tmp", "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
            quarantine = Quarantine(self._path_policy.root)
            # Both walk the workspace, so the sandbox is prepared while git takes the snapshot.
            preparation = asyncio.create_task(
                asyncio.to_thread(sandbox.build_command_prefix, context, quarantine)
            )
            try:
                async with self._recorder.record_changes(context, notes, is_sandboxed=True):
                    prefix = await preparation
                    try:
                        result = await self._run_bash(
                            prefix, command, environment, timeout, context.progress
                        )
                    finally:
                        new_names = await asyncio.to_thread(quarantine.rename_new_entries)
            finally:
                preparation.cancel()
            notes += [
                f"[Creating {old} needs approval, so it is now {new}.]"
                for old, new in new_names.items()
            ]
            notes += _list_sandbox_hints(command, result)
        if "\N{REPLACEMENT CHARACTER}" in result.output:
            notes.append("[\N{REPLACEMENT CHARACTER} stands for bytes that are not valid UTF-8.]")
        return ToolOutput(
            "\n".join([str(result), *notes]),
            untrusted=taint_source,
            data={"exit_code": result.exit_code, "timed_out": result.timed_out},
            failed=result.exit_code != 0,
        )

    def _restrict_git_environment(self, source: str) -> dict[str, str]:
        """Return the variables that keep a script with local git from running the model's code.

        The model can put a `git` in a `PATH` directory of the workspace, or lay out a bare
        repository there. A hook needs the user's `PATH`, and has been allowed separately.
        """
        root = self._path_policy.root
        script_commands = parse_script(source).commands
        subcommands = {git_commands.split_git_command(command)[0] for command in script_commands}
        if not (checked := subcommands & git_commands.CHECKED_SUBCOMMANDS):
            return {}
        variables = {"GIT_CONFIG_PARAMETERS": "'safe.bareRepository=explicit'"}
        with suppress(OSError):
            if any(git_commands.list_configured_programs(root, name) for name in checked):
                return variables
        if all(command.program in ("cat", "cd", "git") for command in script_commands):
            return variables | {"PATH": build_external_search_path(root)}
        return variables

    async def run_user_command(
        self, command: str, timeout: float | None, on_output: Callable[[str], object] | None
    ) -> process.CommandResult:
        """Run `command` outside the sandbox, with the user's environment except provider keys."""
        return await self._run_bash([], command, build_child_environment(), timeout, on_output)

    async def _run_bash(
        self,
        prefix: list[str],
        command: str,
        environment: dict[str, str],
        timeout: float | None,
        on_output: Callable[[str], object] | None,
    ) -> process.CommandResult:
        """Run `command` with bash in the root. `prefix` is the sandbox's arguments, or empty."""
        root = self._path_policy.root
        environment = disable_interactive_programs(environment) | {"PWD": str(root)} | self._env
        arguments = [*prefix, process.find_bash(root), "--norc", "-c", "--", command]
        return await process.run_process(arguments, root, environment, timeout, on_output)


def _abbreviate_command(command: str) -> str:
    """Return the start of the redacted `command` on one line, to name it as a taint source."""
    return abbreviate_source(" ".join(redact(command).split()), 80)


def _list_sandbox_hints(source: str, result: process.CommandResult) -> list[str]:
    """Return the hints that explain how the sandbox may have made the script `source` fail."""
    if "Device or resource busy" in result.output and ".git" not in result.output:
        return [_MOUNT_HINT]
    is_read_only_error = "Read-only file system" in result.output
    if not (result.exit_code or is_read_only_error):
        return []
    script_commands = parse_script(source).commands
    subcommands = {git_commands.split_git_command(command)[0] for command in script_commands}
    if any(map(is_network_client, script_commands)):
        return [_NETWORK_HINT]
    is_git_write = subcommands & _GIT_WRITE_SUBCOMMANDS or (
        is_read_only_error and ".git" in result.output
    )
    return [_GIT_HINT] if is_git_write else []
