"""How soon is a conversation of 10,000 tool calls usable in the console? It needs Chromium.

Each round starts a new server on SQLite, so the first opening finds nothing loaded. The time runs
from the navigation until the last answer is painted. Meanwhile a task in the server measures how
long its event loop is blocked, through the verification of the seals. Each model call makes one
tool call, which returns 200 bytes. The stores are on tmpfs, so reads are as from the page cache.
"""

import asyncio
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import uvicorn
from playwright.sync_api import Browser, sync_playwright
from support.ram_directory import create_ram_directory

from turnkeep import Agent, Limits, SigningKey, tool
from turnkeep.events import Emit
from turnkeep.messages import ModelResponse, Usage
from turnkeep.models.base import ModelRequest, Provider
from turnkeep.server import Service
from turnkeep.testing import call, reply

CALL_COUNT, ROUND_COUNT = 10_000, 3
CALLS_PER_TURN = {"one turn": CALL_COUNT, "500 turns": 20}
TOKEN = "a-token-for-the-benchmark"

OPEN_CONVERSATION_SCRIPT = """async (id) => {
    const startTime = performance.now();
    location.hash = `#conversation?${new URLSearchParams({id})}`;
    const findAnswer = () => [...document.querySelectorAll(".message-text")].at(-1);
    while (findAnswer()?.textContent !== "Nothing unusual.") {
        await new Promise(requestAnimationFrame);
    }
    await new Promise(requestAnimationFrame);
    if (findAnswer().getBoundingClientRect().bottom > innerHeight) throw new Error("Not in view.");
    return performance.now() - startTime;
}"""


@tool(effect="read")
async def read_page(number: int) -> str:
    """Read a page of the report."""
    return f"Page {number}. ".ljust(200, "x")


class PageReadingProvider(Provider):
    """Calls `read_page` as often as the prompt says, and then answers."""

    name, context_window = "reader", None

    def __init__(self) -> None:
        self.remaining_count = 0

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        if request.messages[-1].role == "user":
            self.remaining_count = int(request.messages[-1].text)
        self.remaining_count -= 1
        usage = Usage(1000, 20, cost=0.001)
        if self.remaining_count < 0:
            return reply("Nothing unusual.", usage=usage)
        return reply(call("read_page", number=self.remaining_count), usage=usage)


def build_agent(path: Path) -> Agent:
    return Agent(
        PageReadingProvider(),
        name="reader",
        tools=[read_page],
        limits=Limits(model_turns=2 * CALL_COUNT, tool_calls=2 * CALL_COUNT),
        signing_key=SigningKey(bytes(range(32))),
        store=path,
    )


async def write_conversation(path: Path) -> None:
    """Write the conversation of `CALLS_PER_TURN` that the stem of `path` names."""
    call_count = CALLS_PER_TURN[path.stem]
    async with build_agent(path) as agent:
        for _ in range(CALL_COUNT // call_count):
            assert (await agent.conversation(path.stem).run(str(call_count))).status == "completed"


async def run_server(path: Path) -> None:
    """Print the port. After a line on stdin, print the loop's longest block in ms, and exit."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    service = Service(build_agent(path), token=TOKEN)
    server = uvicorn.Server(uvicorn.Config(service, log_level="error"))
    server_task = asyncio.create_task(server.serve([listener]))
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    stop_task = asyncio.create_task(asyncio.to_thread(sys.stdin.readline))
    longest_block = 0.0
    while not stop_task.done():
        start_time = time.perf_counter()
        await asyncio.sleep(0.005)
        longest_block = max(longest_block, time.perf_counter() - start_time - 0.005)
    print(longest_block * 1e3, flush=True)
    server.should_exit = True
    await server_task


def measure_round(browser: Browser, path: Path) -> tuple[float, float, float]:
    """Return the ms of the first opening, of the second, and of the loop's longest block."""
    command = [sys.executable, __file__, path]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as server,
        browser.new_page() as page,
    ):
        assert server.stdin and server.stdout
        page.goto(f"http://localhost:{int(server.stdout.readline())}/#token={TOKEN}")
        page.get_by_role("heading", name="Inbox").wait_for()
        print(file=server.stdin, flush=True)
        opening_times = []
        for _ in range(2):
            opening_times.append(page.evaluate(OPEN_CONVERSATION_SCRIPT, path.stem))
            page.get_by_text("seal verified").wait_for()
            page.get_by_role("link", name="Inbox").click()
            page.get_by_role("heading", name="Inbox").wait_for()
        print(file=server.stdin, flush=True)
        return opening_times[0], opening_times[1], float(server.stdout.readline())


def main() -> None:
    with create_ram_directory() as directory, sync_playwright() as playwright:
        paths = [Path(directory, f"{name}.db") for name in CALLS_PER_TURN]
        writers = [subprocess.Popen([sys.executable, __file__, path]) for path in paths]
        assert [writer.wait() for writer in writers] == [0] * len(writers)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print(f"Median of {ROUND_COUNT}, at a load average of {os.getloadavg()[0]:.1f}.\n")
        print(f"| {CALL_COUNT:,} calls in | First opening | Second | Longest block of the loop |")
        print("|---|---|---|---|")
        for path in paths:
            rounds = [measure_round(browser, path) for _ in range(ROUND_COUNT)]
            cells = [f"{statistics.median(times):.0f} ms" for times in zip(*rounds, strict=True)]
            print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        store_path = Path(sys.argv[1])
        asyncio.run((run_server if store_path.exists() else write_conversation)(store_path))
