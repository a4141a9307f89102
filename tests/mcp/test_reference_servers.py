"""Tests against the reference MCP servers, and an HTTP server built on the official SDK."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.polling import async_wait_until
from support.programs import INSTALL_DIRECTORY, find_free_port, install_system_program
from support.workspace_harness import get_tool_results

from turnkeep import Agent, events
from turnkeep.mcp import MCPServer, load_servers
from turnkeep.testing import ScriptedModel, call

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

TRUSTED_RESULTS = {"*": {"untrusted": False}}


@pytest.fixture(scope="module")
def python_servers_bin():
    directory = INSTALL_DIRECTORY / "mcp-python"
    if not (directory / "bin" / "mcp-server-time").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        # GitPython 3.3 needs a newer git than Debian has.
        packages = ["mcp-server-git", "mcp-server-time", "GitPython<3.2"]
        subprocess.run([directory / "bin" / "pip", "install", "-q", *packages], check=True)
    return directory / "bin"


@pytest.fixture(scope="module")
def everything_server():
    directory = INSTALL_DIRECTORY / "mcp-node"
    program = directory / "node_modules" / ".bin" / "mcp-server-everything"
    if not program.exists():
        package = "@modelcontextprotocol/server-everything"
        npm = install_system_program("npm")
        subprocess.run([npm, "install", "--silent", "--prefix", directory, package], check=True)
    return program


def find_child_pids(marker):
    """Return the PIDs of this process's live children whose environment contains `marker`."""
    pids = []
    for file in Path("/proc").glob("[0-9]*/status"):
        try:
            is_child = f"PPid:\t{os.getpid()}\n" in file.read_text()
            if is_child and str(marker).encode() in file.with_name("environ").read_bytes():
                pids.append(int(file.parent.name))
        except OSError:
            pass
    return pids


async def test_git_and_time_servers_run_from_a_config_file(
    python_servers_bin, tmp_path, monkeypatch
):
    git = [install_system_program("git"), "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    (tmp_path / "notes.txt").write_text("Hello\n")
    monkeypatch.setenv("SERVERS", str(python_servers_bin))
    env = {"MARKER": str(tmp_path)}
    servers = {
        "git": {"command": "${SERVERS}/mcp-server-git", "args": ["--repository", "."], "env": env},
        "time": {"command": "${SERVERS}/mcp-server-time", "env": env},
    }
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    repo = str(tmp_path)
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Kolkata"}
    model = ScriptedModel(
        [
            call("mcp__git__git_status", repo_path=repo),
            call("mcp__time__convert_time", time="12:00", **zones),
            call("mcp__time__get_current_time", timezone="Nowhere/Land"),
        ],
        call("mcp__git__git_add", repo_path=repo, files=["notes.txt"]),
        call("mcp__git__git_commit", repo_path=repo, message="Add notes"),
        "Done.",
    )
    toolsets = load_servers(tmp_path / ".mcp.json", trust_hints=True)
    async with Agent(model, tools=toolsets) as agent:
        status, converted, invalid, *writes = get_tool_results(await agent.run("Go."))
        effects = {tool.name: tool.effect for tool in await toolsets[0].tools()}
        assert len(find_child_pids(tmp_path)) == 2
    assert find_child_pids(tmp_path) == []
    assert "notes.txt" in status.content
    assert "T17:30" in converted.content
    assert [result.outcome for result in (invalid, *writes)] == ["failed", "ran", "ran"]
    assert (effects["mcp__git__git_status"], effects["mcp__git__git_commit"]) == ("read", "write")
    assert subprocess.check_output([*git, "log", "--format=%s"]) == b"Add notes\n"


async def test_everything_server_returns_text_images_and_structured_content(everything_server):
    batch = [
        call("mcp__e__get-sum", a=2, b=3),
        call("mcp__e__get-tiny-image"),
        call("mcp__e__get-structured-content", location="Chicago"),
        call("mcp__e__get-resource-links", count=2),
        call("mcp__e__get-resource-reference"),
    ]
    server = MCPServer("e", command=everything_server)
    async with Agent(ScriptedModel(batch, "Done."), tools=[server]) as agent:
        turn = await agent.run("Go.")
    total, image, weather, links, resource = get_tool_results(turn)
    assert "is 5" in total.content
    assert [media.media_type for media in image.media] == ["image/png"]
    assert "temperature" in json.loads(weather.content)
    assert (links.content.count("[Resource "), resource.content.count("[Resource ")) == (2, 1)
    assert turn.taint


async def assert_recovers_from_kill(server, slow_call, quick_call, kill_server):
    """Kill the server during `slow_call`, settle the unknown outcome, and run `quick_call`."""
    model = ScriptedModel(slow_call, quick_call, "Done.")
    async with Agent(model, tools=[server]) as agent:
        conversation = agent.conversation()
        pending_kills = [kill_server]
        async for event in conversation.stream("Go."):
            if type(event) is events.ToolProgress and pending_kills:
                await pending_kills.pop()()
        [unknown] = event.result.unknown_outcomes
        assert unknown.tool == slow_call.name
        turn = await conversation.resume(unknown.settle("Verified manually."))
    assert [result.outcome for result in get_tool_results(turn)] == ["ran", "ran"]


async def test_killing_the_everything_server_during_a_call_gives_an_unknown_outcome(
    everything_server, tmp_path
):
    async def kill_server():
        [pid] = find_child_pids(tmp_path)
        os.kill(pid, signal.SIGKILL)

    server = MCPServer(
        "e", command=everything_server, env={"MARKER": str(tmp_path)}, declare=TRUSTED_RESULTS
    )
    slow_call = call("mcp__e__trigger-long-running-operation", duration=600, steps=1200)
    await assert_recovers_from_kill(
        server, slow_call, call("mcp__e__echo", message="Back."), kill_server
    )
    assert find_child_pids(tmp_path) == []


SDK_SERVER = """
import asyncio, sys
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("test")

@server.tool()
async def slow(context: Context) -> str:
    await context.report_progress(1, 2)
    await asyncio.sleep(600)

@server.tool()
def large() -> str:
    return "x" * 3_000_000

server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("transport", "sdk_transport", "path"),
    [("http", "streamable-http", "mcp"), ("sse", "sse", "sse")],
)
async def test_restarting_an_http_server_during_a_call_gives_an_unknown_outcome(
    transport, sdk_transport, path
):
    port = find_free_port()
    processes = []

    def is_listening():
        assert processes[-1].poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    async def restart_server():
        if processes:
            processes[-1].kill()
            processes[-1].wait()
        processes.append(
            subprocess.Popen([sys.executable, "-c", SDK_SERVER, sdk_transport, str(port)])
        )
        await async_wait_until(is_listening)

    url = f"http://127.0.0.1:{port}/{path}"
    try:
        await restart_server()
        server = MCPServer("h", url=url, transport=transport, declare=TRUSTED_RESULTS)
        await assert_recovers_from_kill(
            server, call("mcp__h__slow"), call("mcp__h__large"), restart_server
        )
    finally:
        processes[-1].kill()
        processes[-1].wait()


async def test_everything_server_provides_instructions_resources_and_a_form(everything_server):
    model = ScriptedModel(
        [call("mcp__e__list_resources"), call("mcp__e__trigger-elicitation-request")], "Done."
    )
    async with Agent(model, tools=[MCPServer("e", command=everything_server)]) as agent:
        conversation = agent.conversation()
        (question,) = (await conversation.run("Go.")).deferred_calls
        assert "- email (email; optional)" in question.prompt
        turn = await conversation.run("name=Zoë; check=yes; untitledMultipleSelectEnum=piano, bass")
    listing, answer = get_tool_results(turn)
    assert json.loads(listing.content).keys() >= {"resources", "templates"}
    assert "Zoë" in answer.content and '"Bass"' in answer.content
    assert sum("<server-notes>" in tool.description for tool in model.requests[0].tools) == 1
