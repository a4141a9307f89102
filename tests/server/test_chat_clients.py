"""The real `ai` and `@ag-ui/client` packages against the service."""

import asyncio
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from support import programs
from support.chat_agent import build_chat_agent
from support.http_server import TOKEN
from support.polling import wait_until

from turnkeep.dispatch.temporal import TemporalDispatcher, Worker

pytestmark = pytest.mark.services

_MIN_NODE_MAJOR = 26
_PACKAGES = ("ai", "@ai-sdk/react", "@ag-ui/client", "react", "react-dom", "zod", "esbuild")


@pytest.fixture(scope="module")
def node_modules():
    node_version = subprocess.check_output(["node", "--version"], text=True).strip()
    assert int(node_version[1:].partition(".")[0]) >= _MIN_NODE_MAJOR, (
        f"These tests require Node.js {_MIN_NODE_MAJOR} or later, got {node_version}."
    )
    install_directory = programs.INSTALL_DIRECTORY / "chat-clients"
    install_directory.mkdir(parents=True, exist_ok=True)
    # This also upgrades the copies that an earlier run installed.
    specs = [f"{name}@latest" for name in _PACKAGES]
    subprocess.run(["npm", "install", "--prefix", install_directory, *specs], check=True)
    return install_directory / "node_modules"


@pytest.fixture
def run_scenario(node_modules, tmp_path):
    async def run_with_node(api, client, scenario):
        (tmp_path / "node_modules").symlink_to(node_modules)
        script = shutil.copy(Path(__file__).with_name(f"{client}_client.mjs"), tmp_path)
        url = str(api.base_url).replace("localhost", "127.0.0.1")
        process = await asyncio.to_thread(
            subprocess.run,
            ["node", script, scenario, url, TOKEN],
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert (process.returncode, process.stderr) == (0, ""), process.stderr

    return run_with_node


@pytest.mark.parametrize(
    ("client", "scenario", "expected_effects"),
    [
        ("ai_sdk", "approval_client_tool_and_regenerate", [500]),
        ("ai_sdk", "blocked_calls", [500]),
        ("ai_sdk", "approval_beside_a_webhook", [500]),
        ("ai_sdk", "approval_after_a_reply", [500]),
        ("ai_sdk", "client_tool_beside_a_delegate", [500]),
        ("ai_sdk", "reload_and_delegate", [500]),
        ("ai_sdk", "reconnect_stop_and_edit", []),
        ("ai_sdk", "retries", ["notify"]),
        ("ai_sdk", "reply", []),
        ("ag_ui", "approval_client_tool_and_regenerate", [250]),
        ("ag_ui", "reload_and_edit", []),
        ("ag_ui", "retries", [500]),
        ("ag_ui", "state", ["notify"]),
    ],
)
async def test_a_real_client_completes_the_scenario(
    start_service, run_scenario, tmp_path, client, scenario, expected_effects
):
    effects = []
    agent, _ = build_chat_agent(effects, store=tmp_path / "chat.db")
    api = await start_service(agent, client_context="trusted")
    await run_scenario(api, client, scenario)
    assert effects == expected_effects


@pytest.mark.parametrize("client", ["ai_sdk", "ag_ui"])
async def test_a_client_follows_a_turn_that_a_worker_runs(
    start_service, run_scenario, database, temporal, client
):
    effects = []
    worker_agent, _ = build_chat_agent(effects, store=database)
    api_agent, api_model = build_chat_agent([], store=database)
    dispatcher = partial(TemporalDispatcher, address=temporal.address)
    api = await start_service(api_agent, dispatcher=dispatcher)
    async with worker_agent:
        worker = await Worker.connect(worker_agent, temporal.address)
        stop_event = asyncio.Event()
        worker_task = asyncio.create_task(worker.run(until=stop_event))
        try:
            await run_scenario(api, client, "approval_client_tool_and_regenerate")
        finally:
            stop_event.set()
            await worker_task
    assert len(effects) == 1 and not api_model.requests


def is_serving(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.ConnectError:
        return False


def wait_for_responses(page, url_suffix, expected_count):
    """Wait until `page` has read `expected_count` responses from `url_suffix`, and is idle.

    Chromium may report a completely read stream as aborted, so `Response.finished` could hang.
    """
    page.wait_for_function(
        """([suffix, count]) => count === performance.getEntriesByType("resource")
            .filter(({ name }) => name.endsWith(suffix)).length""",
        arg=[url_suffix, expected_count],
    )
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_the_example_page_approves_reloads_and_regenerates(node_modules, tmp_path):
    directory = tmp_path / "use_chat"
    example_directory = Path(__file__).parents[2] / "examples" / "use_chat"
    shutil.copytree(
        example_directory, directory, ignore=shutil.ignore_patterns("node_modules", "*.db*")
    )
    (directory / "node_modules").symlink_to(node_modules)
    subprocess.run(["npm", "run", "build"], cwd=directory, check=True)
    chromium = programs.install_system_program("chromium")
    command = [sys.executable, "server.py", str(programs.find_free_port())]
    expect.set_options(timeout=30_000)
    with (
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            link = server.stdout.readline().split()[-1]
            wait_until(lambda: is_serving(link))
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(timezone_id="Europe/Oslo")
            page_errors = []
            page.on("pageerror", page_errors.append)
            page.goto(link)
            page.get_by_label("Message").fill("Refund order A17")
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name="Approve")).to_be_visible()
            page.reload()
            wait_for_responses(page, "/stream", 1)
            page.get_by_role("button", name="Approve").click()
            answer = page.get_by_text("noon tomorrow, Europe/Oslo time")
            expect(answer).to_be_visible()
            page.get_by_role("button", name="Regenerate").click()
            wait_for_responses(page, "/api/chat", 3)  # The approval, the result and this request.
            expect(answer).to_be_visible()
            expect(page.get_by_role("article")).to_have_count(2)
            page.screenshot(path=tmp_path / "page.png")
        finally:
            server.terminate()
        assert server.stdout.read().count("Refunded") == 1 and not page_errors
