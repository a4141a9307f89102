"""The time that the snapshots for undo add to a shell command, in a tree of 20,000 files.

Each command runs as a whole turn. The baseline is the same turn with no `git` on the `PATH`.
"""

import asyncio
import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from turnkeep import Agent
from turnkeep.testing import ScriptedModel, call
from turnkeep.workspace import Workspace

FILE_COUNT = 20_000
REPEAT_COUNT = 21
COMMANDS = {
    "changes nothing": "true",
    "rewrites three files": "for n in 0 1 2; do echo $RANDOM > p0/d0/f$n.py; done",
    "overwrites a named file": "echo $RANDOM > p0/d0/f0.py",
}


def create_tree(root: Path) -> None:
    for number in range(FILE_COUNT):
        directory = root / f"p{number // 1_000}" / f"d{number // 20}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"f{number}.py").write_text(f"value = {number}\n" * 100)
    time.sleep(2)  # Newer directories are listed again by every snapshot.


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and of the children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def time_command(workspace: Workspace, command: str) -> tuple[float, float]:
    """Return the elapsed and the CPU milliseconds of a turn that runs `command`."""
    model = ScriptedModel(call("shell", command=command), "Done.")
    async with Agent(model, tools=workspace.tools, store=":memory:", decider="allow-all") as agent:
        started_at, cpu_started_at = time.perf_counter(), read_cpu_seconds()
        result = await agent.run("Go")
        elapsed, cpu = time.perf_counter() - started_at, read_cpu_seconds() - cpu_started_at
    assert result.messages[-2].tool_results[0].outcome == "ran"
    return elapsed * 1_000, cpu * 1_000


async def measure_workspace(directory: Path, *, sandbox: bool) -> None:
    """Print the added time for the first command, and its median for each of `COMMANDS`."""
    state_directory = directory / f"state-{sandbox}"
    measured, baseline = (
        Workspace(directory / "project", state_dir=state_directory, sandbox=sandbox)
        for _ in range(2)
    )
    with mock.patch.dict(os.environ, PATH=str(directory / "bin")):  # It looks for git only once.
        await time_command(baseline, "true")
    label = "Sandboxed" if sandbox else "Unsandboxed"
    elapsed, cpu = await time_command(measured, "true")
    print(f"| {label}, first command | {elapsed:.0f} ms | {cpu:.0f} ms | |")
    for description, command in COMMANDS.items():
        samples = [
            (*await time_command(baseline, command), *await time_command(measured, command))
            for _ in range(REPEAT_COUNT)
        ]
        base_elapsed, base_cpu, elapsed, cpu = map(statistics.median, zip(*samples, strict=True))
        print(
            f"| {label}, {description} | +{elapsed - base_elapsed:.0f} ms "
            f"({base_elapsed:.0f} to {elapsed:.0f} ms) | +{cpu - base_cpu:.0f} ms | under 100 ms |",
            flush=True,
        )


async def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        create_tree(directory / "project")
        (directory / "bin").mkdir()
        for program in ("bash", "bwrap"):
            (directory / "bin" / program).symlink_to(shutil.which(program) or program)
        print("| Command | Elapsed | CPU | Target |\n|---|---|---|---|")
        for sandbox in (True, False):
            await measure_workspace(directory, sandbox=sandbox)


if __name__ == "__main__":
    asyncio.run(main())
