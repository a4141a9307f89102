"""The subprocess of a stdio MCP server, and the cleanup of its process group."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, TextIO

import anyio
from anyio.abc import Process
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.os.posix.utilities import terminate_posix_process_tree

from turnkeep._internal.subprocesses import kill_group_on_parent_death
from turnkeep.mcp.launch import StdioConfig
from turnkeep.redaction.environment import build_credential_free_environment


@asynccontextmanager
async def open_stdio_transport(config: StdioConfig, stderr: TextIO) -> AsyncIterator[Any]:
    """Start the server in `config`, yield its streams, and terminate its process group on exit.

    The SDK's transport, which this wraps, terminates the group only if the leader does not exit.
    """
    project_directory = config.project_directory or config.cwd or os.getcwd()
    inherited_env = build_credential_free_environment() | {
        "CLAUDE_PROJECT_DIR": project_directory,
        "TURNKEEP_PROJECT_DIR": project_directory,
    }
    parameters = StdioServerParameters(
        command=config.program, args=[*config.args], env=inherited_env | config.env, cwd=config.cwd
    )
    transport: Any = stdio_client(parameters, stderr)
    process = None
    try:
        async with transport as streams:
            # The SDK does not expose the process, so it is read from the generator's frame.
            process = transport.gen.ag_frame.f_locals.get("process")
            with (
                kill_group_on_parent_death(process.pid, after_seconds=2)
                if process
                else nullcontext()
            ):
                yield streams
    finally:
        if process and sys.platform != "win32":  # On Windows, the SDK's job object does this.
            with anyio.CancelScope(shield=True):
                await _terminate_orphaned_group(process)


async def _terminate_orphaned_group(leader: Process) -> None:
    """Terminate the processes that remain in the group of the exited `leader`."""
    with suppress(PermissionError):
        try:
            os.kill(leader.pid, 0)  # If this succeeds, an unrelated process has reused the PID.
        except ProcessLookupError:
            await terminate_posix_process_tree(leader)
