import asyncio
import base64
import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.polling import async_wait_until
from support.workspace_harness import get_tool_results

from turnkeep import Agent, Media, Rules, events
from turnkeep.errors import UsageError
from turnkeep.mcp import MCPServer, MCPServerError, load_servers
from turnkeep.policy.capabilities import ALL_CAPABILITIES
from turnkeep.testing import ScriptedModel, call

SERVER_SCRIPT = Path(__file__).parents[1] / "support" / "mcp_server.py"
TRUSTED_RESULTS = {"*": {"untrusted": False}}


class ServerHarness:
    """Creates `MCPServer` objects for the mock server, which writes its logs to `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.servers = []
        self.processes = []

    def create_stdio_server(self, name="s", **options):
        options.setdefault("declare", TRUSTED_RESULTS)
        args = ["-S", SERVER_SCRIPT, self.directory]
        self.servers.append(MCPServer(name, command=sys.executable, args=args, **options))
        return self.servers[-1]

    def start_http_process(self, port=0):
        command = [sys.executable, "-S", SERVER_SCRIPT, self.directory, str(port)]
        self.processes.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        with self.processes[-1].stdout as output:
            self.port = int(output.readline())

    def create_http_server(self, token="open-sesame", **options):
        self.start_http_process()
        options = {
            "headers": {"Authorization": f"Bearer {token}"},
            "declare": TRUSTED_RESULTS,
            **options,
        }
        self.servers.append(MCPServer("s", url=f"http://127.0.0.1:{self.port}/mcp", **options))
        return self.servers[-1]

    def create_server(self, transport):
        return self.create_http_server() if transport == "http" else self.create_stdio_server()

    def read_log(self, name):
        file = self.directory / name
        return file.read_text().split() if file.exists() else []

    @property
    def pids(self):
        return [int(pid) for pid in self.read_log("pids")]

    def set_extra_tools(self, *tools):
        (self.directory / "tools.json").write_text(json.dumps(tools))


@pytest.fixture
async def harness(tmp_path):
    """Yield a `ServerHarness`, then close its servers and check that their processes exited."""
    harness = ServerHarness(tmp_path)
    yield harness
    for server in harness.servers:
        await server.aclose()
    for process in harness.processes:
        process.kill()
        process.wait()
    assert not any(map(is_alive, harness.pids))


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def call_tool(server, name, /, **args):
    """Call the tool `name` through an agent, and return the result that the model receives."""
    model = ScriptedModel(call(f"mcp__{server.name}__{name}", **args), "Done.")
    result = await Agent(model, tools=[server]).run("Go.", unattended=True)
    return result.messages[2].tool_results[0]


async def get_tools_by_name(server):
    return {tool.name.removeprefix("mcp__s__"): tool for tool in await server.tools()}


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_calls_reach_the_server_and_errors_reach_the_model(harness, transport):
    server = harness.create_server(transport)
    assert (await call_tool(server, "echo", n=3, self=1, func=2)).content.startswith("echo {")
    failed, rejected = await call_tool(server, "fail"), await call_tool(server, "reject")
    assert (failed.outcome, failed.content) == ("failed", "fail {}")
    assert (rejected.outcome, rejected.content) == ("failed", "Error: No such record.")
    assert len(harness.pids) == 1


async def test_arguments_are_validated_and_coerced_before_sending(harness):
    server = harness.create_stdio_server()
    assert (await call_tool(server, "echo", n="three")).outcome != "ran"
    assert harness.read_log("calls") == []
    assert (await call_tool(server, "echo", n="3")).content == 'echo {"n": 3}'


async def test_images_resources_and_structured_content_are_converted(harness):
    server = harness.create_stdio_server()
    content = [
        {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="},
        {"type": "audio", "mimeType": "audio/wav", "data": "aGk="},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "Inside."}},
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
    ]
    result = await call_tool(
        server, "raw_result", result={"content": content, "structuredContent": {"k": 1}}
    )
    assert result.media == (Media("image/png", "iVBORw0KGgo="),)
    assert all(text in result.content for text in ("audio/wav", "Inside.", "file:///b", '{"k":1}'))


# Tool declarations and names.

ANNOTATED_TOOLS = [
    {"name": "look", "annotations": {"readOnlyHint": True, "openWorldHint": False}},
    {"name": "browse", "annotations": {"readOnlyHint": True}},
    {"name": "put", "annotations": {"idempotentHint": True, "openWorldHint": False}},
]


def get_gate_options(tool):
    return tool.effect, tool.untrusted, set(tool.needs)


LARGE_IMAGE = Media.from_bytes(b"\x89PNG" + bytes(4_000_000), "image/png")


@pytest.mark.parametrize(
    ("data", "media"),
    [
        ("not base64!!", ()),
        ("data:image/png;base64,iVBORw0KGgo=", ()),
        (base64.b64encode(b"<html>Not found</html>").decode(), ()),
        (LARGE_IMAGE.data, (LARGE_IMAGE,)),  # It is fitted when it is sent to a model.
        ("/9j/\n4AAQ\n", (Media("image/jpeg", "/9j/4AAQ"),)),
    ],
    ids=["invalid_base64", "data_url", "html", "oversized", "wrong_media_type"],
)
async def test_only_invalid_images_are_omitted(harness, data, media):
    image = {"type": "image", "mimeType": "image/png", "data": data}
    result = await call_tool(
        harness.create_stdio_server(), "raw_result", result={"content": [image]}
    )
    assert (result.media, "left out" in result.content) == (media, not media)


async def test_annotations_are_ignored_without_trust_hints(harness):
    harness.set_extra_tools(*ANNOTATED_TOOLS)
    for tool in await harness.create_stdio_server(declare={}).tools():
        assert get_gate_options(tool) == ("write", True, ALL_CAPABILITIES)
    tools = await get_tools_by_name(harness.create_stdio_server(declare={}, trust_hints=True))
    assert get_gate_options(tools["look"]) == ("read", False, {"connector-read"})
    assert get_gate_options(tools["browse"]) == ("read", True, {"connector-read", "egress"})
    assert get_gate_options(tools["put"]) == (
        "idempotent",
        False,
        {"connector-read", "external-write"},
    )
    assert get_gate_options(tools["echo"]) == ("write", True, ALL_CAPABILITIES)


async def test_declarations_override_annotations(harness, caplog):
    harness.set_extra_tools(*ANNOTATED_TOOLS)
    declare = {"l*": {"effect": "write", "approval": True}, "typo": {"effect": "read"}}
    server = harness.create_stdio_server(
        declare=declare, trust_hints=True, only=["l*", "p*"], exclude="pid"
    )
    tools = await get_tools_by_name(server)
    assert [*tools] == ["look", "put"]
    assert (tools["look"].effect, tools["look"].approval) == ("write", True)
    assert "'typo' in declare matches no tool" in caplog.text


async def test_result_taints_the_conversation_so_the_next_call_requires_approval(harness):
    model = ScriptedModel(call("mcp__s__echo", n=1), call("mcp__s__echo", n=2))
    result = await Agent(model, tools=[harness.create_stdio_server(declare={})]).run("Go.")
    assert [pending.args for pending in result.pending_approvals] == [{"n": 2}]
    assert harness.read_log("calls") == ["echo"]


async def test_colliding_and_invalid_names_map_to_distinct_tools(harness):
    raw_names = ["a.b", "a/b", "a_b", "é" * 5, "x" * 70, "x" * 71, "t__u", "u"]
    harness.set_extra_tools(*({"name": name} for name in raw_names))
    servers = [
        harness.create_stdio_server(name, only=raw_names)
        for name in ("s", "s__t", "my server", "my.server")
    ]
    names = [tool.name for server in servers for tool in await server.tools()]
    assert len(set(names)) == 32
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names)
    model = ScriptedModel([call(name) for name in names[:8]], "Done.")
    await Agent(model, tools=servers).run("Go.")
    assert harness.read_log("calls") == sorted(raw_names)
    harness.set_extra_tools({"name": "a/b"})
    assert [tool.name for tool in await servers[0].tools()] == [names[1]]


async def test_server_rule_matches_sanitized_tool_names(harness):
    harness.set_extra_tools({"name": "a.b"})
    model = ScriptedModel("Done.")
    rules = Rules(deny=["mcp__my_server__*"])
    await Agent(model, tools=[harness.create_stdio_server("my.server")], rules=rules).run("Go.")
    assert model.requests[0].tools == ()


async def test_malformed_tools_are_skipped_with_one_warning_each(harness, caplog):
    malformed = {
        "unknown_type": {"inputSchema": {"properties": {"n": {"type": "whole number"}}}},
        "array_root": {"inputSchema": {"type": "array"}},
        "text_schema": {"inputSchema": "none"},
        "missing_target": {"inputSchema": {"properties": {"n": {"$ref": "#/$defs/N"}}}},
        "unbalanced_pattern": {"inputSchema": {"properties": {"n": {"pattern": "(a"}}}},
        "numeric_description": {"description": 7},
    }
    lenient = {
        "null_schema": {"inputSchema": None},
        "untyped_root": {"inputSchema": {"properties": [], "required": None}},
        "array_output": {"outputSchema": {"type": "array"}},
        "tuple": {"inputSchema": {"properties": {"n": {"items": [{"pattern": r"[\w-.]"}]}}}},
    }
    harness.set_extra_tools(
        {"description": "It has no name."},
        *({"name": name, **fields} for name, fields in (malformed | lenient).items()),
    )
    server = harness.create_stdio_server()
    assert (await call_tool(server, "tuple", n=["a"])).outcome == "ran"
    assert (await get_tools_by_name(server)).keys() & (malformed | lenient) == lenient.keys()
    assert [caplog.text.count(f"Skipping the tool {name!r}") for name in malformed] == [1] * 6


async def test_structured_content_reaches_the_model_exactly_once(harness):
    def build_result(structured, *texts):
        blocks = [{"type": "text", "text": text} for text in texts]
        return {"content": blocks, "structuredContent": structured}

    server = harness.create_stdio_server()
    for result, expected in [
        (build_result({"ids": [4]}, "One row."), 'One row.\n{"ids":[4]}'),
        (build_result({"ids": [4]}, '{"ids": [4]}'), '{"ids": [4]}'),
        (
            build_result({"ids": [4], "more": 1}, '{"ids": [4]}'),
            '{"ids": [4]}\n{"ids":[4],"more":1}',
        ),
        (build_result({"result": "Saved."}, "Saved."), "Saved."),
        (build_result({"result": [1, 2]}, "1", "2"), "1\n2"),
        (build_result({"result": []}), '{"result":[]}'),
        (build_result([4], ""), "[4]"),
        (build_result({"code": 9}, "No.") | {"isError": True}, 'No.\n{"code":9}'),
        ({"structuredContent": {"ids": []}}, '{"ids":[]}'),
        (
            {"content": [{"type": "chart"}], "structuredContent": {"y": 1}},
            '[An invalid content block is left out.]\n{"y":1}',
        ),
    ]:
        assert (await call_tool(server, "raw_result", result=result)).content == expected


@pytest.mark.parametrize(
    "arguments",
    [{"url": "https://wiki.example/mcp", "cwd": "."}, {"command": "uvx", "transport": "sse"}],
)
def test_argument_of_the_other_transport_is_rejected(arguments):
    with pytest.raises(UsageError, match="but not both"):
        MCPServer("s", **arguments)


# Connection loss.


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_server_killed_during_a_write_gives_an_unknown_outcome_without_retry(
    harness, transport
):
    model = ScriptedModel(call("mcp__s__hang"), call("mcp__s__echo"), "Done.")
    conversation = Agent(model, tools=[harness.create_server(transport)]).conversation()
    run_task = asyncio.ensure_future(conversation.run("Go."))
    await async_wait_until(lambda: harness.read_log("calls"))
    os.kill(harness.pids[0], signal.SIGKILL)
    [unknown] = (await run_task).unknown_outcomes
    if transport == "http":
        harness.start_http_process(harness.port)
    assert (await conversation.resume(unknown.settle("It went through."))).output == "Done."
    assert harness.read_log("calls") == ["hang", "echo"]


async def test_gateway_timeout_gives_an_unknown_outcome(harness):
    assert (await call_tool(harness.create_http_server(), "gateway")).outcome == "unknown"
    assert harness.read_log("calls") == ["gateway"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_client_reconnects_after_a_restart_between_writes(harness, transport):
    def restart_server(request):
        os.kill(harness.pids[0], signal.SIGKILL)
        if transport == "http":
            harness.processes[0].wait()
            harness.start_http_process(harness.port)
        return call("mcp__s__pid")

    model = ScriptedModel(call("mcp__s__pid"), restart_server, "Done.")
    result = await Agent(model, tools=[harness.create_server(transport)]).run("Go.")
    assert [int(tool_result.content) for tool_result in get_tool_results(result)] == harness.pids


async def test_write_to_an_unreachable_server_fails_as_not_sent(harness):
    server = harness.create_http_server()
    original_tools = await server.tools()
    harness.processes[0].kill()
    harness.processes[0].wait()
    result = await call_tool(server, "echo")
    assert (result.outcome, "was not sent" in result.content) == ("failed", True)
    assert await server.tools() == original_tools, "the cached prompt prefix must not change"


async def test_read_is_retried_once(harness):
    server = harness.create_stdio_server(declare={"die*": {"effect": "read"}})
    assert (await call_tool(server, "die_once")).outcome == "ran"
    assert (await call_tool(server, "die")).outcome == "failed"
    assert harness.read_log("calls") == ["die_once", "die_once", "die", "die"]


async def test_write_timeout_gives_an_unknown_outcome_and_sends_a_cancellation(harness):
    server = harness.create_stdio_server(declare={"hang": {"timeout": 0.3}})
    assert (await call_tool(server, "hang")).outcome == "unknown"
    if harness.read_log("calls"):  # Under load, the call can time out before it is sent.
        await async_wait_until(
            lambda: "notifications/cancelled" in harness.read_log("notifications")
        )
    assert (await call_tool(server, "echo")).outcome == "ran"
    assert len(harness.pids) == 1


async def test_progress_is_streamed_and_a_slow_call_does_not_block_others(harness):
    server = harness.create_stdio_server()
    agent = Agent(ScriptedModel(call("mcp__s__hang"), "Done."), tools=[server])
    async for event in agent.stream("Go."):
        if type(event) is events.ToolProgress:
            assert event.text == "1 of 2\n"
            concurrent_results = await asyncio.gather(
                *(call_tool(server, "echo", n=n) for n in range(5))
            )
            (harness.directory / "release").touch()
    assert [result.content for result in concurrent_results] == [
        f'echo {{"n": {n}}}' for n in range(5)
    ]


# Process lifecycle.


async def test_concurrent_callers_share_one_process_before_and_after_a_reconnect(harness):
    server = harness.create_stdio_server()
    for expected in (1, 2):
        results = await asyncio.gather(*(call_tool(server, "pid") for _ in range(8)))
        assert {int(result.content) for result in results} == {harness.pids[-1]}
        assert len(harness.pids) == expected
        os.kill(harness.pids[-1], signal.SIGKILL)


async def test_servers_close_in_any_order_from_any_task_and_reconnect(harness):
    first, second = harness.create_stdio_server("a"), harness.create_stdio_server("b")
    await asyncio.ensure_future(first.tools())
    await second.tools()
    await asyncio.ensure_future(first.aclose())
    assert [*map(is_alive, harness.pids)] == [False, True]
    assert (
        (await call_tool(second, "echo")).outcome
        == (await call_tool(first, "echo")).outcome
        == "ran"
    )


async def test_garbage_collecting_a_server_terminates_its_process(harness):
    await call_tool(harness.create_stdio_server(), "echo")
    harness.servers.clear()
    await async_wait_until(lambda: gc.collect() >= 0 and not is_alive(harness.pids[0]))


FORKING_SERVER = """
import os, runpy, sys, time
fifo = open("fifo", "w")
if os.fork():
    del sys.argv[0]
    runpy.run_path(sys.argv[0])
else:
    time.sleep(60)
"""


async def test_closing_a_server_terminates_its_child_processes(harness):
    os.mkfifo(harness.directory / "fifo")
    with open(os.open(harness.directory / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as fifo:
        args = ["-Sc", FORKING_SERVER, SERVER_SCRIPT, harness.directory]
        async with MCPServer(
            "s", command=sys.executable, args=args, cwd=harness.directory
        ) as server:
            await server.tools()
            assert fifo.read() is None
        assert fifo.read() == b""  # EOF: every process with the write end has exited.


async def test_lone_surrogate_in_an_argument_does_not_close_the_connection(harness):
    server = harness.create_stdio_server()
    assert (await call_tool(server, "echo", text="\ud83d")).outcome == "failed"
    assert (await call_tool(server, "echo")).content == "echo {}"
    assert len(harness.pids) == 1


async def test_server_does_not_inherit_store_or_service_credentials(harness, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    monkeypatch.setenv("TURNKEEP_TOKEN", "hunter2")
    monkeypatch.setenv("TURNKEEP_STORE", "postgresql://ann:hunter2@127.0.0.1/db")
    assert "hunter2" not in (await call_tool(harness.create_stdio_server(), "env")).content


async def test_server_receives_only_explicit_credentials(harness, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "DB_PASSWORD"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("ORDINARY", "inherited")
    child_env = (
        await call_tool(harness.create_stdio_server(env={"SLACK_TOKEN": "explicit-value"}), "env")
    ).content
    assert "hunter2" not in child_env and "inherited" in child_env and "explicit-value" in child_env


async def test_unclosed_agent_used_on_several_loops_leaves_no_process(harness):
    (harness.directory / "ignore_eof").touch()  # The server keeps running after stdin closes.
    program = f"""
import asyncio, sys
from turnkeep import Agent
from turnkeep.mcp import MCPServer
from turnkeep.testing import ScriptedModel, call
args = [{str(SERVER_SCRIPT)!r}, {str(harness.directory)!r}]
server = MCPServer("s", command=sys.executable, args=args)
agent = Agent(ScriptedModel(*[call("mcp__s__echo"), "Done."] * 3), tools=[server])
print(asyncio.run(agent.run("Go.")).output, agent.run_sync("Go.").output)
print(asyncio.run(agent.run("Go.")).output)
"""
    process = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True)
    assert (process.stdout, process.stderr) == (b"Done. Done.\nDone.\n", b"")
    assert [*map(is_alive, harness.pids)] == [False]


async def test_server_inherits_no_provider_keys_and_its_stderr_is_logged(
    harness, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-children")
    monkeypatch.setenv("ORDINARY", "yes")
    caplog.set_level(logging.DEBUG, "turnkeep.mcp")
    child_env = json.loads(
        (await call_tool(harness.create_stdio_server(env={"OWN_API_KEY": "given"}), "env")).content
    )
    assert (child_env["ORDINARY"], child_env["OWN_API_KEY"]) == ("yes", "given")
    assert "OPENAI_API_KEY" not in child_env
    await async_wait_until(lambda: "s: [2Jstarting up" in caplog.text)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"command": "no-such-program --flag"}, "no such program.*Arguments go in args"),
        (
            {"command": sys.executable, "cwd": "/no/such/directory"},
            "/no/such/directory, does not exist",
        ),
        (
            {"command": sys.executable, "args": ["-c", "exit('Set DB_URL')"]},
            "exited.\n  Set DB_URL",
        ),
        (
            {"command": sys.executable, "args": ["-c", "open(0).read()"], "connect_timeout": 0.2},
            "did not answer within 0.2 seconds",
        ),
    ],
)
async def test_startup_failure_reports_its_cause_before_anything_is_recorded(
    arguments, expected_message
):
    conversation = Agent(ScriptedModel(), tools=[MCPServer("db", **arguments)]).conversation()
    with pytest.raises(MCPServerError, match=f"(?s)'db'.*{expected_message}"):
        await conversation.run("Go.")
    assert await conversation.messages() == []


async def test_authentication_error_does_not_quote_the_token(harness):
    with pytest.raises(MCPServerError, match="HTTP 401. Check its headers") as exc_info:
        await harness.create_http_server(token="wrong-token").tools()
    assert "wrong-token" not in str(exc_info.value)


async def test_unreachable_optional_server_is_logged_once_and_skipped(caplog):
    server = MCPServer("db", command="no-such-program", required=False)
    agent = Agent(ScriptedModel(then="Done."), tools=[server])
    assert [(await agent.run("Go.")).output for _ in range(2)] == ["Done."] * 2
    assert caplog.text.count("Cannot connect to the MCP server 'db'") == 1


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "either command"),
        ({"command": "a", "url": "http://b"}, "either command"),
        ({"command": "a", "args": "-x -y"}, "args must be a list"),
        ({"command": "a", "env": {"PORT": 1}}, "env must contain only strings, got int"),
        ({"url": "example.test/mcp"}, "url must start with http"),
        ({"url": "http://b", "headers": {"X": "a\nb"}}, "headers.X must be one line"),
        ({"command": "a", "trusted": True}, "no option 'trusted'"),
        ({"command": "a", "declare": {"*": {"effect": "safe"}}}, "effect must be one of"),
    ],
)
def test_invalid_arguments_are_rejected_at_construction(arguments, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        MCPServer("s", **arguments)


async def test_a_stdio_server_is_told_the_project_directory(harness, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", "/another/project")
    (harness.directory / "backend").mkdir()
    args = ["-S", str(SERVER_SCRIPT), str(harness.directory)]
    entry = {"command": sys.executable, "args": args, "cwd": "backend"}
    (harness.directory / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    harness.servers += load_servers(harness.directory / ".mcp.json")
    child_env = json.loads((await call_tool(harness.servers[0], "env")).content)
    assert child_env["CLAUDE_PROJECT_DIR"] == str(harness.directory)
