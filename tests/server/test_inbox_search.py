"""The inbox's search for the arguments of the calls that wait for a person."""

import pytest

from turnkeep import Agent, tool
from turnkeep.testing import ScriptedModel, call


@tool(approval=True)
def refund(order: str, lines: list[dict[str, float]]) -> str:
    """Send money back."""
    return "Refunded."


@pytest.fixture
async def api(start_service, tmp_path, monkeypatch):
    monkeypatch.setattr("turnkeep.server.list_paging.SCAN_BATCH_SIZE", 2)
    orders = ['Müller "F77"', "G1", "G2", "G3", "F77-b", "G4", "F77-c"]
    calls = [call("refund", order=order, lines=[{"amount": 24.5}]) for order in orders]
    agent = Agent(ScriptedModel(*calls), name="shop", tools=[refund], store=tmp_path / "store.db")
    api = await start_service(agent)
    for index in range(len(orders)):
        await api.run_turn(f"ticket-{index}", "Hello")
    return api


async def test_the_search_covers_the_tool_and_its_argument_values(api):
    expected_counts = {'MÜLLER  "f77': 1, "24.5": 7, "refund": 7, "ticket-3": 1, "hello": 7}
    for search, expected_count in (expected_counts | {"amount": 0, "G9": 0}).items():
        page = await api.get_json("/inbox", search=search)
        assert (len(page["items"]), page["next"]) == (expected_count, None), search
    assert not (await api.authenticate_as("bob").get_json("/inbox", search="F77"))["items"]


@pytest.mark.parametrize("sort", ["oldest", "least_recently_updated"])
async def test_the_matches_are_paged(api, sort):
    query = {"search": "F77", "sort": sort, "limit": 2}
    first = await api.get_json("/inbox", **query)
    last = await api.get_json("/inbox", **query, before=first["next"])
    ids = [[item["id"] for item in page["items"]] for page in (first, last)]
    assert ids == [["ticket-0", "ticket-4"], ["ticket-6"]] and last["next"] is None
