"""An MCP server's tools under a plan."""

from support.mailroom import Mailroom, format_plan
from support.sdk_mcp_server import run_sdk_server

from turnkeep.mcp import MCPServer
from turnkeep.testing import call


def send_message(to: str, body: str) -> str:
    """Send a message."""
    return "Sent."


async def test_a_plan_covers_a_tool_with_declared_content_in_each_turn():
    room = Mailroom()
    plan = format_plan(("mcp__s__send", {"to": "ann"}, ["read_inbox"]))
    script = []
    for body in ("One.", "Two.", "See evil.example."):
        script += [call("read_inbox"), call("mcp__s__send", to="ann", body=body), "Done."]
    with run_sdk_server(instructions="Be polite.") as (sdk_server, url):
        sdk_server.add_tool(send_message, name="send")
        tools = [room.read_inbox, MCPServer("s", url=url, declare={"send": {"content": {"body"}}})]
        async with room.create_agent(*script, plans=[plan] * 3, tools=tools) as agent:
            chat = agent.conversation()
            results = [await chat.run("Tell Ann.") for _ in range(3)]
    assert [len(result.plan_uses) for result in results] == [1, 1, 0]
    assert "evil.example" in results[2].pending_approvals[0].reason
