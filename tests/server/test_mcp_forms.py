import sys
from pathlib import Path

from turnkeep import Agent
from turnkeep.mcp import MCPServer
from turnkeep.testing import ScriptedModel, call

SERVER_SCRIPT = Path(__file__).parents[1] / "support" / "mcp_server.py"


async def test_only_its_user_fills_in_a_servers_form(start_service, tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "ask"}]')
    server = MCPServer("s", command=sys.executable, args=["-S", SERVER_SCRIPT, tmp_path])
    model = ScriptedModel([call("mcp__s__ask", n=1), call("mcp__s__ask", n=2)], "Painted.")
    api = await start_service(Agent(model, tools=[server], store=tmp_path / "journal.db"))

    (question,) = (await api.authenticate_as("customer").run_turn("c", "Paint"))["deferred_calls"]
    assert question["schema"]["properties"] == {"color": {"type": "string"}}
    path = "/conversations/c/decisions?owner=customer&wait=true"
    decision = {"type": "resolve", "id": question["id"], "result": {"color": "teal"}}
    assert (await api.authenticate_as("approver").post(path, json=decision)).status_code == 403
    second = (await api.authenticate_as("customer").post(path, json=decision)).json()
    assert "Color 2?" in second["deferred_calls"][0]["prompt"]
    assert (await api.run_turn("c", "red"))["text"] == "Painted."

    first_result, second_result = [item.tool_results[0] for item in model.requests[-1].messages[2:]]
    assert '"teal"' in first_result.content and '"red"' in second_result.content
