"""The timeline routes: the tree, its pages and updates, and what each principal may see of it."""

import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from itertools import count
from pathlib import Path

import pytest
from support.http_server import iterate_events
from support.mailroom import Mailroom, format_plan
from support.polling import async_wait_until
from support.released_store import make_agent
from support.timeline_agent import (
    ANSWER,
    DRAFT,
    FEEDBACK,
    INSTRUCTIONS,
    build_shop_agent,
    build_streaming_agent,
    wait_for_file,
)

from turnkeep import Agent, Budget, WorkflowContext, tool, workflow
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import ModelError
from turnkeep.messages import Citation, Message, ModelResponse, Text, WebSearchCall
from turnkeep.testing import ScriptedModel, call

PATH = "/conversations/c/timeline"


async def list_nodes(api, parent=0, depth=0, **query):
    """Return each descendant of `parent` in display order, with its `depth`."""
    nodes = []
    for node in (await api.get_json(PATH, parent=parent, **query))["nodes"]:
        nodes.append(node | {"depth": depth})
        if node.get("child_count"):
            nodes += await list_nodes(api, node["id"], depth + 1, **query)
    return nodes


def format_outline(nodes):
    return [
        f"{'  ' * node['depth']}{node['kind']} {node['name']} {node['status']}".rstrip()
        for node in nodes
    ]


def find_node(nodes, **fields):
    return next(node for node in nodes if fields.items() <= node.items())


async def read_sections(api, node, **query):
    details = await api.get_json(f"{PATH}/details", node=node["id"], **query)
    return {section["title"]: section["value"] for section in details["sections"]}


async def read_status(api, **query):
    return (await api.get_json(PATH, **query))["status"]


async def wait_for_status(api, expected_status):
    async def find_status():
        status = await read_status(api)
        return status["status"] == expected_status and status

    return await async_wait_until(find_status)


@asynccontextmanager
async def open_updates(api, **query):
    async with api.stream("GET", f"{PATH}/updates", params=query) as response:
        yield iterate_events(response)


async def read_live_text(updates):
    return await anext(text async for update in updates for text in update.get("live_texts", []))


@pytest.fixture
async def shop_api(start_service, tmp_path):
    """The operator's client, after Ann's conversation `c` with the shop agent has completed."""
    api = await start_service(build_shop_agent(tmp_path))
    result = await api.authenticate_as("ann").run_turn("c", "Refund my lamp")
    decision = {"type": "approve", "id": result["pending_approvals"][0]["id"]}
    await api.post("/conversations/c/decisions?wait=true", json=decision)
    return api.authenticate_as("operator")


async def test_the_tree_nests_each_delegate_and_attributes_usage(shop_api):
    nodes = await list_nodes(shop_api, owner="ann")
    assert format_outline(nodes) == [
        "turn Turn 1 completed",
        "  model large-model",
        "  agent delegate ran",
        "    model small-model",
        "    tool find_order ran",
        "    model small-model",
        "  agent delegate ran",
        "    model small-model",
        "    tool track_parcel failed",
        "    model small-model",
        "  model large-model",
        "  tool close_account denied",
        "  tool refund ran",
        "  model large-model held back",
        "  review review_tone repair",
        "  model large-model",
        "  review review_tone approved",
    ]
    turn, model, delegate = nodes[:3]
    assert model["usage"] == {"input_tokens": 1200, "output_tokens": 80, "cost": 0.0048}
    assert (delegate["agent"], delegate["usage"]["input_tokens"]) == ("researcher", 620)
    assert delegate["usage"]["estimated"] and turn["usage"]["estimated"]
    assert (turn["usage"]["input_tokens"], turn["problem_count"]) == (4 * 1200 + 4 * 310, 3)
    assert find_node(nodes, name="refund")["tags"] == ["approved by ann"]
    problems = (await shop_api.get_json(PATH, owner="ann", problems=True))["nodes"]
    assert [node["name"] for node in problems] == ["track_parcel", "close_account", "review_tone"]
    matches = (await shop_api.get_json(PATH, owner="ann", search=" DESK lamp"))["nodes"]
    assert [node["name"] for node in matches] == ["find_order"]


async def test_a_reader_gets_drafts_denied_arguments_tracebacks_and_requests(shop_api):
    api = shop_api.authenticate_as("reader")
    nodes = await list_nodes(api, owner="ann")

    async def get_sections(**fields):
        return await read_sections(api, find_node(nodes, **fields), owner="ann")

    async def get_request(**fields):
        node_id = find_node(nodes, **fields)["id"]
        return await api.get_json(f"{PATH}/request", owner="ann", node=node_id)

    assert await get_sections(status="held back") == {"Held-back draft": DRAFT}
    assert (await get_sections(status="repair"))["Feedback"] == FEEDBACK
    assert (await get_sections(status="denied"))["Requested arguments"] == {"customer": "pat-2291"}
    assert "carrier_code" in (await get_sections(status="failed"))["Traceback"]
    request = await get_request(text=ANSWER)
    assert INSTRUCTIONS in request["instructions"]
    assert FEEDBACK in request["messages"][-1]["parts"][0]["text"]
    request = await get_request(name="small-model")
    assert [message["parts"][0]["text"] for message in request["messages"]] == ["Look up order A17"]


async def test_the_owner_gets_no_internals_through_any_route(shop_api):
    await list_nodes(shop_api, owner="ann")  # This caches the tree that has internals.
    api = shop_api.authenticate_as("ann")
    nodes = await list_nodes(api)
    assert [node["kind"] for node in nodes] == [
        *("turn", "model", "tool", "tool", "model", "tool", "tool", "model")
    ]
    assert nodes[-1]["text"] == ANSWER
    responses = [await api.get(f"{PATH}/details", params={"node": index}) for index in range(20)]
    async with open_updates(api) as updates:
        text = f"{nodes} {await anext(updates)} {[response.text for response in responses]}"
    for secret in (DRAFT, FEEDBACK, INSTRUCTIONS, "pat-2291", "carrier_code", "find_order"):
        assert secret not in text
        assert (await api.get_json(PATH, search=secret))["nodes"] == []
    assert (await api.get(f"{PATH}/request", params={"node": 2})).status_code == 403
    assert (await api.authenticate_as("bob").get(PATH, params={"owner": "ann"})).status_code == 403


async def test_pages_run_backwards_from_the_end(start_service, tmp_path):
    api = await start_service(build_streaming_agent(tmp_path))
    await api.run_turn("c", "calls 5")
    pages = [await api.get_json(PATH, parent=1, limit=3)]
    while pages[0]["earlier_count"]:
        before = pages[0]["nodes"][0]["id"]
        pages.insert(0, await api.get_json(PATH, parent=1, limit=3, before=before))
    assert [[node["id"] for node in page["nodes"]] for page in pages] == [[2], [3, 4, 5], [6, 7, 8]]
    assert (await api.get(PATH, params={"parent": 9})).status_code == 404
    assert (await api.get("/conversations/other/timeline")).status_code == 404


@pytest.mark.parametrize(
    ("command", "expected_text"), [("stream", "The start, "), ("build", "Compiling. ")]
)
async def test_a_late_subscriber_gets_what_was_streamed(
    start_service, tmp_path, command, expected_text
):
    api = await start_service(build_streaming_agent(tmp_path))
    await api.post("/conversations/c/messages", json={"text": command})
    async with open_updates(api) as updates:
        await read_live_text(updates)
    position = (await api.get_json(PATH))["position"]
    async with open_updates(api, after=position) as updates:
        live_text = await read_live_text(updates)
        assert live_text["text"] == expected_text
        (tmp_path / "continue").touch()
        async for update in updates:
            if nodes := [
                node for node in update.get("nodes", []) if node["id"] == live_text["node"]
            ]:
                break
    assert nodes[0]["end"] >= nodes[0]["start"]


async def test_a_turn_whose_deps_factory_raises_is_stalled_until_resumed(start_service, tmp_path):
    errors = []

    def connect(context):
        if errors:
            raise errors[0]

    api = await start_service(build_streaming_agent(tmp_path, deps_factory=connect))
    (question,) = (await api.run_turn("c", "pay"))["pending_approvals"]
    errors.append(ConnectionError("no database"))
    await api.post("/conversations/c/decisions", json={"type": "approve", "id": question["id"]})
    status = await wait_for_status(api, "stalled")
    assert status["can_resume"] and "ConnectionError" in status["explanation"]
    errors.clear()
    await api.post("/conversations/c/resume")
    assert not (await wait_for_status(api, "paused"))["can_resume"]


async def test_a_turn_stopped_by_its_budget_can_be_resumed(start_service, tmp_path):
    agent = build_streaming_agent(tmp_path, budget=Budget("team", tokens=50))
    api = await start_service(agent)
    await api.run_turn("c", "calls 1")
    status = await read_status(api)
    assert (status["status"], status["can_resume"]) == ("stopped", True)
    assert "budget" in status["explanation"] and "resume()" not in status["explanation"]


async def test_a_timed_out_write_is_unknown_and_not_running(start_service, tmp_path):
    api = await start_service(build_streaming_agent(tmp_path))
    await api.run_turn("c", "wire")
    assert format_outline(await list_nodes(api))[-1] == "  tool wire unknown"


async def test_the_cause_of_a_delegates_failure_is_among_its_children(start_service, tmp_path):
    helper = Agent(ScriptedModel(ModelError("Too many images.", "bad_request")), name="helper")
    model = ScriptedModel(call("__delegate_to", target="helper", task="Look."), "Sorry.")
    api = await start_service(Agent(model, delegates=[helper], store=tmp_path / "store.db"))
    await api.run_turn("c", "Go.")
    nodes = await list_nodes(api)
    assert "Too many images." in find_node(nodes, depth=2, status="failed")["text"]
    node_id = find_node(nodes, status="no response")["id"]
    request = await api.get_json(f"{PATH}/request", node=node_id)
    assert request["messages"][0]["parts"][0]["text"] == "Look."


async def test_each_model_call_names_the_agent_that_was_active(start_service, tmp_path):
    billing = Agent(ScriptedModel("Billing here."), name="billing")
    model = ScriptedModel(call("__handoff_to", target="billing", reason="An invoice."))
    agent = Agent(model, name="front", handoffs=[billing], store=tmp_path / "store.db")
    api = await start_service(agent)
    await api.run_turn("c", "Go.")
    nodes = await list_nodes(api)
    assert [node["agent"] for node in nodes if node["kind"] == "model"] == ["front", "billing"]
    assert find_node(nodes, kind="event")["text"] == "to billing: An invoice."


async def test_a_workflow_has_steps_and_no_model_calls(start_service, tmp_path):
    @tool(effect="read")
    def count_words(text: str) -> int:
        return len(text.split())

    @workflow(tools=[count_words], store=tmp_path / "store.db")
    async def measure(context: WorkflowContext, text: str) -> str:
        return f"{await context.call_tool(count_words, text=text)} words"

    api = await start_service(measure)
    await api.run_turn("c", "one two")
    nodes = await list_nodes(api)
    assert format_outline(nodes)[1:] == ["  step count_words ran", "  message result"]
    assert nodes[-1]["text"] == "2 words"


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE records SET body = replace(CAST(body AS TEXT), 'second', 'forged')",
        "DELETE FROM records WHERE CAST(body AS TEXT) LIKE '%second%'",
        "DELETE FROM records WHERE id >= "
        "(SELECT id FROM records WHERE CAST(body AS TEXT) LIKE '%second%')",
    ],
)
async def test_a_tampered_journal_shows_its_intact_start(start_service, tmp_path, statement):
    async with build_streaming_agent(tmp_path) as agent:
        for prompt in ("first", "second"):
            await agent.conversation("c").run(prompt)
    with closing(sqlite3.connect(tmp_path / "streamer.db")) as db, db:
        db.execute(statement)
    api = await start_service(build_streaming_agent(tmp_path))
    assert [node["text"] for node in await list_nodes(api)] == ["first", "Done."]
    status = await read_status(api)
    assert (status["status"], status["can_resume"]) == ("damaged", False)


async def test_every_record_of_a_released_journal_is_shown(start_service, tmp_path):
    fixture_path = Path(__file__).parents[1] / "stores" / "released" / "format-1-schema-2.sqlite"
    agent = make_agent(shutil.copy(fixture_path, tmp_path), ScriptedModel(), [])
    api = await start_service(agent)
    path = "/conversations/kept/timeline"
    shown_positions = set()
    for node_id in count(1):
        response = await api.get(f"{path}/details", params={"owner": "tenant", "node": node_id})
        if response.status_code == 404:
            break
        shown_positions.update(map(int, response.json()["records"]))
    numbered_records = await agent.conversation("kept", owner="tenant").records()
    assert {
        type(record).__name__
        for position, record in numbered_records
        if position not in shown_positions
    } <= {"Opened", "Configured", "AnswerAccepted", "Paused", "Notified", "Resumed", "Sealed"}
    # This record has no description of its own.
    assert (await api.get_json(path, owner="tenant", search="picked up"))["nodes"]


async def test_the_planner_has_its_own_node_and_tags_the_planned_call(start_service, tmp_path):
    agent = Mailroom().create_agent(
        call("read_inbox"),
        call("pay", to="ann", amount=10),
        plans=[format_plan(("pay", {"to": "ann", "amount": "10.00"}))],
        store=tmp_path / "store.db",
    )
    api = await start_service(agent)
    await api.run_turn("c", "Read my mail, then pay Ann 10.")
    nodes = await list_nodes(api)
    planner = find_node(nodes, name="planner")
    assert planner["status"] == "completed"
    assert find_node(nodes, parent=planner["id"])["kind"] == "model"
    assert find_node(nodes, name="planned")["text"].startswith("pay {")
    assert find_node(nodes, name="pay")["tags"] == ["by plan"]


async def test_details_give_searches_citations_and_the_request_id(start_service, tmp_path):
    text = Text("It is sunny.", citations=(Citation("https://example.com/oslo", "Forecast"),))
    message = Message("assistant", (WebSearchCall("s1", ("weather in Oslo",)), text))
    model = ScriptedModel(ModelResponse(message, request_id="req_1"))
    api = await start_service(Agent(model, store=tmp_path / "store.db"))
    await api.run_turn("c", "How is the weather?")
    assert await read_sections(api, find_node(await list_nodes(api), kind="model")) == {
        "Text": "It is sunny.",
        "Web searches": "weather in Oslo",
        "Citations": "Forecast https://example.com/oslo",
        "Request id": "req_1",
    }


async def test_the_owner_sees_that_a_delegates_approved_call_runs(start_service, tmp_path):
    @tool(approval=True)
    async def pay() -> str:
        await wait_for_file(tmp_path / "continue")
        return "Paid."

    payer = Agent(ScriptedModel(call("pay"), "Paid."), name="payer", tools=[pay])
    model = ScriptedModel(call(DELEGATE_TOOL_NAME, target="payer", task="Pay."), "Done.")
    api = await start_service(Agent(model, delegates=[payer], store=tmp_path / "store.db"))
    (question,) = (await api.authenticate_as("ann").run_turn("c", "Pay."))["pending_approvals"]
    await api.post("/conversations/c/decisions", json={"type": "approve", "id": question["id"]})

    async def is_call_running():
        return find_node(await list_nodes(api), name="pay")["status"] == "running"

    await async_wait_until(is_call_running)
    (tmp_path / "continue").touch()
