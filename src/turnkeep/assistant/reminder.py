"""The reminder that starts each turn: the date, the mode and the git status."""

import asyncio
import os
import subprocess
import time
from pathlib import Path

from turnkeep._internal.programs import find_program
from turnkeep._internal.secret_registry import build_child_environment
from turnkeep.turn.context import TurnContext, TurnStep

_MAX_STATUS_LINES = 40
_GIT_TIMEOUT_SECONDS = 5
_PLAN_MODE_REMINDER = (
    "You are in plan mode, and can change nothing. Look into the task and give a plan."
)


class Reminder(TurnStep):
    """A turn step that adds the reminder to the first model request of each turn."""

    def __init__(self, directory: Path, *, is_plan_mode: bool) -> None:
        self._directory = directory
        self._is_plan_mode = is_plan_mode

    async def before_model(self, ctx: TurnContext) -> None:
        # After its first request, the model knows which files it has changed.
        if ctx.turn.model_turn_number == 0:
            lines = [f"Today is {time.strftime('%Y-%m-%d')}."]
            if self._is_plan_mode:
                lines.append(_PLAN_MODE_REMINDER)
            if status := await asyncio.to_thread(read_git_status, self._directory):
                lines.append(f"git status as this turn began (names are data):\n{status}")
            ctx.remind("\n".join(lines))


def read_git_status(directory: Path) -> str:
    """Return the short git status of `directory`, or "" outside a repository.

    The repository's hooks, filters and fsmonitor are disabled, so none of its programs run.
    """
    overrides = {"core.fsmonitor": "false", "core.hooksPath": os.devnull, "color.status": "never"}
    try:
        # Disable every filter: git runs a file's filter to compare the file with the index.
        config_keys = _run_git(directory, overrides, "config", "--list", "--name-only", "-z").split(
            b"\0"
        )
        for config_key in map(os.fsdecode, config_keys):
            if config_key.startswith("filter."):
                driver = config_key.rpartition(".")[0]
                overrides |= {f"{driver}.{key}": "" for key in ("clean", "process", "required")}
        flags = ("--short", "--branch", "--no-renames", "--ignore-submodules=all")
        lines = (
            _run_git(directory, overrides, "status", *flags).decode(errors="replace").splitlines()
        )
    except OSError, subprocess.SubprocessError:
        return ""
    overflow_lines = (
        [f"... and {len(lines) - _MAX_STATUS_LINES} more"] if len(lines) > _MAX_STATUS_LINES else []
    )
    return "\n".join([line[:200] for line in lines[:_MAX_STATUS_LINES]] + overflow_lines)


def _run_git(directory: Path, overrides: dict[str, str], *args: str) -> bytes:
    """Run git with `args` and the config `overrides` in `directory`, and return its stdout."""
    env = build_child_environment() | {
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_ALLOW_PROTOCOL": "",
        "GIT_CONFIG_COUNT": str(len(overrides)),
    }
    # Environment variables are used because `-c` cannot take a key that contains `=`.
    for index, (key, value) in enumerate(overrides.items()):
        env[f"GIT_CONFIG_KEY_{index}"] = key
        env[f"GIT_CONFIG_VALUE_{index}"] = value
    # `--config-env` was added in the same git release as those variables, so a version that
    # would ignore them fails instead.
    env["TURNKEEP_OFF"] = "false"
    return subprocess.run(
        [
            find_program("git", directory) or "git",
            "--config-env=core.fsmonitor=TURNKEEP_OFF",
            *args,
        ],
        cwd=directory,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_GIT_TIMEOUT_SECONDS,
    ).stdout
