import json
import sys
from pathlib import Path

import pytest

from turnkeep.cli import main
from turnkeep.testing import ScriptedModel, call

SERVER_SCRIPT = Path(__file__).parents[1] / "support" / "mcp_server.py"


@pytest.mark.services
async def test_a_servers_form_is_shown_and_the_next_message_fills_it_in(
    open_app, project, tmp_path, monkeypatch
):
    (tmp_path / "tools.json").write_text('[{"name": "ask"}]')
    entry = {"command": sys.executable, "args": ["-S", str(SERVER_SCRIPT), str(tmp_path)]}
    (project / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    monkeypatch.chdir(project)
    main(["trust", "--yes"])
    model = ScriptedModel(call("mcp__s__ask", n=1), "Painted.")
    async with open_app(model) as user:
        await user.send_input("Paint it")
        await user.wait_for_text("It calls an MCP server.")
        await user.select_choice("y")
        await user.wait_for_text("The MCP server 's' asks: Color 1?")
        await user.wait_for_text("Waiting for your answer")
        await user.send_input("teal")
        await user.wait_for_text("Painted.")
    assert '"color": "teal"' in model.requests[-1].messages[-1].tool_results[0].content
    assert (tmp_path / "calls").read_text() == "ask\n"
