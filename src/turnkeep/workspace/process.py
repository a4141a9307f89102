"""Running a subprocess with a timeout, and collecting its redacted output."""

import asyncio
import codecs
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

from msgspec import Struct

from turnkeep._internal.programs import find_program
from turnkeep._internal.subprocesses import (
    ExitAwareProtocol,
    kill_process_group,
    supervise_process,
    wait_for_event,
)
from turnkeep.errors import ToolError
from turnkeep.redaction import StreamRedactor
from turnkeep.workspace import file_io

_HEAD_AND_TAIL_CHARS = 100_000
_DRAIN_TIMEOUT_SECONDS = 0.2
# Bash waits for a line on stdin, which is sent once the process is supervised. A crash before that
# therefore cannot leave the command running.
_WAIT_FOR_START_ARGUMENTS = ["--norc", "-p", "-c", 'read _ && exec "$@" </dev/null', "bash"]
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_PARTIAL_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*+|[ -/]*+)\Z")


class CommandResult(Struct, frozen=True):
    """The result of a shell command.

    Attributes:
        output: The combined stdout and stderr, redacted and without terminal escape sequences.
            Long output keeps about 100,000 characters from each end.
        exit_code: The exit status, or the negated signal number if a signal ended the command.
        timed_out: Whether the command exceeded its timeout and was killed.
    """

    output: str
    exit_code: int
    timed_out: bool = False

    def __str__(self) -> str:
        if self.timed_out:
            status = "[It timed out and was killed. It may have been done in part.]"
        else:
            status = f"[exit code {self.exit_code}]" if self.exit_code else ""
        return "\n".join(filter(None, [self.output.rstrip("\n"), status])) or "(no output)"


class _OutputCollector(ExitAwareProtocol):
    """Keeps the head and tail of the output as redacted text. Only the head is streamed."""

    def __init__(self, on_output: Callable[[str], object] | None) -> None:
        super().__init__()
        self.drained = asyncio.Event()
        self._on_output = on_output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._redactor = StreamRedactor()
        self._partial_escape = ""
        self._head: list[str] = []
        self._tail = ""
        self._head_length = self._omitted_length = 0

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        """Decode, sanitize and redact `data`, buffering a trailing partial escape sequence."""
        # Escape sequences are removed first, because one inside a secret would defeat redaction.
        text = self._partial_escape + self._decoder.decode(data)
        self._partial_escape = ""
        if partial := _PARTIAL_ESCAPE_SEQUENCE.search(text, max(len(text) - 64, 0)):
            text, self._partial_escape = text[: partial.start()], partial[0]
        self._append_text(
            self._redactor.feed(_CONTROL_CHARACTER.sub("", _ESCAPE_SEQUENCE.sub("", text)))
        )

    def _append_text(self, text: str) -> None:
        """Add `text` to the head until that is full, and afterwards to the sliding tail."""
        if self._head_length >= _HEAD_AND_TAIL_CHARS:
            tail = self._tail + text
            self._tail = tail[-_HEAD_AND_TAIL_CHARS:]
            self._omitted_length += len(tail) - len(self._tail)
        elif text:
            self._head.append(text)
            self._head_length += len(text)
            if self._on_output:
                self._on_output(text)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def finish_output(self) -> str:
        """Flush the buffers, and return the output with a count of any omitted characters."""
        self._append_text(
            self._redactor.feed(self._decoder.decode(b"", True)) + self._redactor.finish()
        )
        omission_note = (
            f"\n[{self._omitted_length} characters were left out]\n" if self._omitted_length else ""
        )
        return "".join([*self._head, omission_note, self._tail])


def find_bash(workspace: Path) -> str:
    """Return the path of bash for `workspace`, or raise `ToolError` if it is not on the PATH."""
    if not (program := find_program("bash", workspace)):
        raise ToolError("Commands need bash, which is not on the PATH.")
    return program


async def run_process(
    arguments: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    timeout: float | None,
    on_output: Callable[[str], object] | None,
) -> CommandResult:
    """Run `arguments` in a new process group, and pass its redacted output to `on_output`.

    The group is killed after `timeout` seconds, on cancellation, or if this process dies. A
    background child that outlives the command is not awaited.
    """
    output = _OutputCollector(on_output)
    spawn = asyncio.get_running_loop().subprocess_exec(
        lambda: output,
        *[find_bash(directory), *_WAIT_FOR_START_ARGUMENTS, *arguments],
        cwd=directory,
        env=environment,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    with file_io.convert_os_errors("start", arguments[0]):
        async with supervise_process(spawn) as transport:
            cast(asyncio.WriteTransport, transport.get_pipe_transport(0)).write(b"go\n")
            if timed_out := not await wait_for_event(output.exited, timeout):
                await kill_process_group(transport, output)
            await wait_for_event(output.drained, _DRAIN_TIMEOUT_SECONDS)
    exit_code = transport.get_returncode()
    return CommandResult(output.finish_output(), -1 if exit_code is None else exit_code, timed_out)
