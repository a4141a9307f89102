"""An MCP server's form, answered by a later command that starts the server again."""

import json
import re
import sys
from pathlib import Path

SERVER_SCRIPT = Path(__file__).parents[1] / "support" / "mcp_server.py"
AGENT_SOURCE = f"""
from turnkeep.mcp import MCPServer

server = MCPServer("s", command={sys.executable!r}, args=["-S", {str(SERVER_SCRIPT)!r}, "."])
painter = Agent(ScriptedModel(then=get_reply), name="painter", tools=[server])
"""


def test_a_write_whose_server_has_exited_is_repeated_only_by_retry(cli):
    with (cli.directory / "shop.py").open("a") as file:
        file.write(AGENT_SOURCE)
    (cli.directory / "tools.json").write_text(json.dumps([{"name": "ask"}]))
    prompt = cli.encode_calls(("mcp__s__ask", {"n": 1}))
    paused = cli("run", prompt, "--id", "c", "--agent", "shop:painter")
    assert paused.code == 3 and "? The MCP server 's' asks: Color 1?" in paused.err

    (question,) = cli("run", "teal", "--id", "c", "--json").json["unknown_outcomes"]
    assert (cli.directory / "calls").read_text() == "ask\n"
    assert cli("retry", "c", question["id"]).code == 0
    timeline = cli("show", "c").out
    assert re.search("form +accept .*teal", timeline) and '"content": {"color": "teal"}' in timeline
