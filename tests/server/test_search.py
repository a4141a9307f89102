"""Searching conversations over HTTP and through `Agent.conversations`."""

from datetime import UTC, datetime, timedelta

import pytest
from support.timeline_agent import build_shop_agent

from turnkeep import Agent, tool
from turnkeep.errors import UsageError
from turnkeep.server import Principal
from turnkeep.testing import ScriptedModel, call


@tool(approval=True)
def refund() -> str:
    """Send money back."""
    return "refunded"


@pytest.fixture
async def agent(tmp_path):
    def get_reply(request):
        return call("refund") if request.messages[-1].text == "Refund" else "Done."

    agent = Agent(
        ScriptedModel(then=get_reply), tools=[refund], name="shop", store=tmp_path / "store.db"
    )
    for conversation_id, owner, text in [
        ("a", "ann", "Größe 50%"),
        ("b", "bob", "GRÖSSE 500"),
        ("c", "cat", "Größe 7"),
        ("a", "ann", "Refund"),
    ]:
        await agent.conversation(conversation_id, owner=owner).run(text, key=f"{owner}-{text}")
    return agent


async def list_ids(api, **params):
    """Return the ids on every page, with one conversation per page."""
    ids = []
    while True:
        page = await api.get_json("/conversations", limit=1, **params)
        ids += [item["id"] for item in page["items"]]
        if page["next"] is None:
            return "".join(ids)
        params["before"] = page["next"]


async def test_filters_and_orders_page_over_http(agent, start_service):
    api = await start_service(agent)
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    update_order = sorted(await agent.conversations(), key=lambda row: (row.updated_at, row.cursor))
    updated_ids = "".join(summary.id for summary in update_order)
    for params, expected in [
        ({"search": "grösse 50"}, "ba"),
        ({"search": "50%"}, "a"),
        ({"sort": "oldest"}, "abc"),
        ({"sort": "least_recently_updated"}, updated_ids),
        ({"sort": "recently_updated"}, updated_ids[::-1]),
        ({"tool": "refund", "wait": ["approval", "timer"], "agent": "shop"}, "a"),
        ({"key": "ann-Refund", "status": "paused"}, "a"),
        ({"agent": "other"}, ""),
        ({"created_since": "2020-01-01", "updated_before": tomorrow.isoformat()}, "cba"),
        ({"updated_since": tomorrow.timestamp()}, ""),
        ({"created_before": "2020-01-01T09:00:00+02:00"}, ""),
    ]:
        assert await list_ids(api, **params) == expected, params
    for params in [{"sort": "recently_updated", "before": 2}, {"before": "1.0~2"}, {"before": "x"}]:
        response = await api.get("/conversations", params=params)
        assert (response.status_code, "before" in response.text) == (422, True)


async def test_a_search_stays_within_the_readable_owners(agent, start_service):
    principal = Principal("ann")
    api = await start_service(agent, authenticate=lambda request: principal)
    assert await list_ids(api, search="größe") == "a"
    assert await list_ids(api, key="bob-GRÖSSE 500") == ""
    assert (await api.get("/conversations?owner=bob&search=g")).status_code == 403
    principal = Principal("dee", roles={"reader": ["ann", "cat"]})
    assert await list_ids(api, search="größe") == await list_ids(api) == "ca"


async def test_the_library_pages_by_summary(agent):
    filters = {"search": "GRÖSSE", "updated_before": datetime.now(UTC) + timedelta(days=1)}
    first, *rest = await agent.conversations(sort="recently_updated", **filters)
    assert len(rest) == 2
    assert await agent.conversations(sort="recently_updated", before=first, **filters) == rest
    assert [row.id for row in await agent.conversations(owner="ann", tool="refund")] == ["a"]
    with pytest.raises(UsageError, match="last Summary"):
        await agent.conversations(sort="recently_updated", before=first.cursor)
    with pytest.raises(UsageError, match="Did you mean 'tool'"):
        await agent.conversations(tools="refund")
    with pytest.raises(UsageError, match="created_since must be an instance of datetime"):
        await agent.conversations(created_since="2027-01-01")


async def test_only_a_role_lists_or_searches_the_tools_of_delegates(start_service, tmp_path):
    agent = build_shop_agent(tmp_path)
    for owner in ("ann", "bob"):
        await agent.conversation(owner, owner=owner).run("Refund my lamp")
    principal = Principal("ann")
    api = await start_service(agent, authenticate=lambda request: principal)
    for path in ("/conversations", "/inbox", "/conversations/ann", "/conversations/ann/timeline"):
        text = (await api.get(path)).text
        assert "refund" in text and "find_order" not in text, path
    assert (await api.get("/conversations?tool=find_order")).status_code == 403
    assert await list_ids(api, tool="refund", wait="approval") == "ann"

    principal = Principal("ann", roles={"reader": ["bob"]})
    items = (await api.get_json("/conversations"))["items"]
    assert {item["owner"]: "tools" in item for item in items} == {"ann": False, "bob": True}
    assert await list_ids(api, tool="find_order") == "bob"
    assert (await api.get("/conversations?tool=find_order&owner=ann")).status_code == 403
