"""`Store.search_summaries` gives the same results on every store, including a custom one."""

import asyncio
import random
import shutil
import sqlite3
from datetime import timedelta
from pathlib import Path

import pytest
from support.cluster import execute_sql
from support.entries import make_entries

from turnkeep import Agent, tool
from turnkeep.decisions import DeferredCall, PendingApproval, UnknownOutcome
from turnkeep.errors import UsageError
from turnkeep.stores import (
    ConversationQuery,
    Key,
    MemoryStore,
    Store,
    Summary,
    open_store,
    search_statement,
)
from turnkeep.stores.base import Commit
from turnkeep.stores.copying import copy_store
from turnkeep.testing import ScriptedModel, call

FIXTURE_DIRECTORY = Path(__file__).with_name("released")


class CustomStore(MemoryStore):
    """A store that inherits the search of `Store`, like one that a user wrote."""

    search_summaries = Store.search_summaries


@pytest.fixture(params=[False, True], ids=["indexed", "custom"])
def any_store(request, store):
    if not request.param:
        return store
    if type(store) is not MemoryStore:
        pytest.skip("The inherited search is independent of the database.")
    return CustomStore()


@tool
def look_up() -> str:
    """Return a value."""
    return "found"


@tool(approval=True)
def refund() -> str:
    """Send money back."""
    return "refunded"


async def put_summary(store, conversation_id, **fields):
    """Create or update the conversation `conversation_id`, with `fields` in its summary."""
    defaults = {"owner": "", "status": "completed", "agent": "agent", "title": ""}
    fields = defaults | {"created_at": 1.0, "updated_at": 2.0} | fields
    claim = await store.claim(Key(fields["owner"], conversation_id), create=True)
    position = len(claim.entries) + 1
    summary = Summary(conversation_id, records=position, **fields)
    await claim.commit(Commit(make_entries(position, position), summary, release=True))


async def search_ids(store, **filters):
    return [summary.id for summary in await store.search_summaries(ConversationQuery(**filters))]


async def test_search_text_is_literal_and_ignores_case_in_any_script(any_store):
    phrases_by_title = {
        "Straße 5 in MÜNCHEN": ["STRASSE", "münchen", "mu\u0308nchen", "  5 \t in "],
        "Возврат ΟΔΟΣ": ["возврат", "οδος", "οδοσ"],
        "İZMİR ısparta": ["izmir", "ISPARTA"],
        "注文\uff21\uff22の返金": ["返", "文abの"],
        "100% off": ["%", "0% o"],
        "snake_case": ["_", "e_c"],
        'it\'s "x" OR y* \\ ?': ["'", '"x" or y*', "\\", "?"],
        "nul\x00byte \ud800": ["l\x00b", "\ud800"],
    }
    for index, title in enumerate(phrases_by_title):
        await put_summary(any_store, f"c{index}", title=title)
    for index, phrases in enumerate(phrases_by_title.values()):
        for phrase in phrases:
            assert await search_ids(any_store, text=phrase) == [f"c{index}"], phrase
    for phrase in "1_0", "s%e", "off OR snake", "off c4", "off\nc4", "%s":
        assert await search_ids(any_store, text=phrase) == [], phrase
    await put_summary(any_store, "Ticket-Ü9", owner="Zoë")
    assert await search_ids(any_store, text="et-ü") == ["Ticket-Ü9"]
    assert await search_ids(any_store, text="ZOË", owners=["Zoë"]) == ["Ticket-Ü9"]


async def test_combined_filters_page_through_exactly_the_matches_in_each_order(
    any_store, monkeypatch
):
    monkeypatch.setattr(search_statement, "WINDOW_ROW_COUNT", 8)
    rng = random.Random(0)
    rows = [
        {
            "owner": rng.choice(["", "acme", "bölt"]),
            "status": rng.choice(["completed", "failed"]),
            "agent": rng.choice(["agent", "agent 2"]),
            "title": rng.choice(["Refund", "Invoice"]),
            "created_at": float(index),
            "updated_at": 1_800_000_000.123 + rng.randrange(4),
        }
        for index in range(24)
    ]
    for index, row in enumerate(rows):
        await put_summary(any_store, str(index), **row)
    cases = [
        ("owners", ["", "bölt"], lambda row: row["owner"] != "acme"),
        ("status", "failed", lambda row: row["status"] == "failed"),
        ("agent", "agent", lambda row: row["agent"] == "agent"),
        ("text", "fun", lambda row: row["title"] == "Refund"),
        ("created_since", 3, lambda row: row["created_at"] >= 3),
        ("created_before", 20, lambda row: row["created_at"] < 20),
        ("updated_since", 1_800_000_001.123, lambda row: row["updated_at"] > 1_800_000_001),
        ("updated_before", 1_800_000_003.123, lambda row: row["updated_at"] < 1_800_000_003),
    ]
    for sort in ["newest", "oldest", "recently_updated", "least_recently_updated"] * 6:
        selected = rng.sample(cases, rng.randrange(4))
        expected = [i for i, row in enumerate(rows) if all(test(row) for *_, test in selected)]
        if "updated" in sort:
            expected.sort(key=lambda index: rows[index]["updated_at"])
        if sort in ("newest", "recently_updated"):
            expected.reverse()
        query = ConversationQuery(
            sort=sort, limit=5, **{name: value for name, value, _ in selected}
        )
        indexes = []
        while page := await any_store.search_summaries(query):
            indexes += [int(summary.id) for summary in page]
            query = query.continue_after(page[-1])
        assert indexes == expected, query
    assert await search_ids(any_store, owners=[]) == []


async def test_a_page_does_not_depend_on_the_row_that_ended_the_previous_one(any_store):
    for index in range(5):
        await put_summary(any_store, str(index), updated_at=float(index))
    query = ConversationQuery(sort="recently_updated", limit=2)
    next_query = query.continue_after((await any_store.search_summaries(query))[-1])
    await put_summary(any_store, "3", updated_at=9.0)
    await put_summary(any_store, "new", updated_at=9.0)
    assert [summary.id for summary in await any_store.search_summaries(next_query)] == ["2", "1"]
    await any_store.delete(Key("", "3"))
    assert [summary.id for summary in await any_store.search_summaries(next_query)] == ["2", "1"]


async def test_waits_select_by_kind_and_by_the_tool_that_waits(any_store):
    def make_question(question_type, tool_name, **fields):
        return question_type("question", "call", tool_name, {}, "", **fields)

    timer = make_question(DeferredCall, "sleep", is_timer=True)
    questions_by_id = {
        "approval": (make_question(PendingApproval, "pay"), timer),
        "timer": (timer,),
        "result": (make_question(DeferredCall, "pay"),),
        "question": (make_question(DeferredCall, "pay_later", prompt="When?"),),
    }
    for conversation_id, questions in questions_by_id.items():
        await put_summary(any_store, conversation_id, status="paused", waiting=questions)
    unknown_outcome = make_question(UnknownOutcome, "pay", idempotency_key="key")
    await put_summary(any_store, "unknown", unsettled=(unknown_outcome,))
    person_kinds = ["approval", "question", "unknown_outcome"]
    for filters, expected in [
        ({"waits": person_kinds}, ["approval", "question", "unknown"]),
        ({"waits": person_kinds, "tool": "pay"}, ["approval", "unknown"]),
        ({"waits": ["timer", "result"]}, ["approval", "timer", "result"]),
        ({"waits": ["timer"], "tool": "pay"}, []),
        ({"waits": []}, []),
    ]:
        assert await search_ids(any_store, sort="oldest", **filters) == expected, filters
    await put_summary(any_store, "approval")
    assert await search_ids(any_store, waits=["approval"]) == []


async def test_turns_are_found_by_their_tools_and_by_every_key(any_store):
    model = ScriptedModel(call("look_up"), "one", "two", call("refund"))
    agent = Agent(model, tools=[look_up, refund], store=any_store)
    chat = agent.conversation("chat")
    await chat.run("First", key="Invoice-7")
    await chat.run("Second", key="invoice-8")
    await chat.fork("fork")
    await agent.conversation("paused").run("Third")
    async with open_store(None) as target:
        for filters, expected in [
            ({"tool": "look_up"}, ["fork", "chat"]),
            ({"tool": "refund"}, ["paused"]),
            ({"tool": "look"}, []),
            ({"key": "Invoice-7"}, ["chat"]),
            ({"key": "invoice-8"}, ["chat"]),
            ({"key": "invoice-7"}, []),
            ({"text": "voice-7"}, ["chat"]),
        ]:
            assert await search_ids(any_store, **filters) == expected, filters
            await copy_store(any_store, target)
            assert await search_ids(target, **filters) == expected, filters


@pytest.mark.parametrize("method", ["delete", "erase_owner", "prune"])
async def test_deletion_removes_the_indexed_text(method, store, store_location):
    agent = Agent(ScriptedModel("one", "two"), store=store)
    chat = agent.conversation("chat", owner="acme")
    await chat.run("PRIVATE TITLE", key="private-key-1")
    await chat.run("Again", key="private-key-2")
    assert await search_ids(store, text="private", key="private-key-2") == ["chat"]
    argument = {"delete": Key("acme", "chat"), "erase_owner": "acme", "prune": timedelta(0)}[method]
    await getattr(store, method)(argument)
    assert await search_ids(store, text="private") == []
    await store.aclose()
    if isinstance(store_location, Path):
        files = [path for path in store_location.parent.iterdir() if path.is_file()]
        assert not any(b"private" in path.read_bytes().lower() for path in files)
    elif store_location:
        assert execute_sql(store_location, "SELECT key FROM turnkeep.turn_keys") == []


@pytest.mark.services
async def test_erasure_removes_the_text_from_the_planners_statistics(database):
    async with Agent(ScriptedModel(then="Done."), store=database) as agent:
        for index, owner in enumerate(["acme", "acme", "globex"]):
            await agent.conversation(owner=owner).run(f"Order {index} of {owner}")
        samples = "concat(most_common_vals, histogram_bounds)"
        select = f"SELECT attname FROM pg_stats WHERE schemaname = 'turnkeep' AND {samples} ~ %s"
        pattern = f"acme|{b'acme'.hex()}"
        execute_sql(database, "ANALYZE")
        assert ("search_text",) in execute_sql(database, select, pattern)
        await agent.store.erase_owner("acme")
        assert execute_sql(database, select, pattern) == []


@pytest.mark.parametrize("fixture_name", ["format-1.sqlite", "format-1-schema-2.sqlite"])
async def test_a_released_store_is_indexed_by_concurrent_searches(fixture_name, tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / fixture_name, tmp_path)
    async with open_store(path) as first, open_store(path) as second:
        [paused] = await first.summaries(asking=True)
        filters = {"text": paused.title.upper(), "waits": ["approval"], "tool": "refund"}
        results = await asyncio.gather(search_ids(first, **filters), search_ids(second, **filters))
        assert results == [[paused.id]] * 2
        assert await search_ids(first, tool="send") == [paused.id]
        assert "send" in (await first.summary(paused.key)).tools


async def test_rows_that_an_earlier_version_wrote_are_indexed(store, store_location):
    if store_location is None:
        pytest.skip("A memory store has no earlier version.")
    agent = Agent(ScriptedModel(*[call("look_up"), "done"] * 3), tools=[look_up], store=store)
    for conversation_id in "continued", "idle":
        await agent.conversation(conversation_id).run("Old title", key=f"{conversation_id}-1")
    clear_columns = "SET updated_at = NULL, search_text = NULL, tools = NULL"
    if isinstance(store_location, Path):
        db = sqlite3.connect(store_location)
        db.executescript(
            f"UPDATE conversations {clear_columns}, indexed_records = 0; DELETE FROM turn_keys"
        )
        db.close()
    else:
        execute_sql(
            store_location,
            f"UPDATE turnkeep.conversations {clear_columns}, is_indexed = false;"
            "DELETE FROM turnkeep.turn_keys",
        )
    await agent.conversation("continued").run("More", key="continued-2")
    assert await search_ids(store, text="old", tool="look_up") == ["idle", "continued"]
    for key in "continued-1", "continued-2", "idle-1":
        assert await search_ids(store, key=key) == [key.partition("-")[0]]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"owners": "acme"}, "owners must be a list"),
        ({"waits": ["vote"]}, "An item of waits must be one of"),
        ({"sort": "age"}, "sort must be one of"),
        ({"text": None}, "text must be"),
        ({"tool": "a\nb"}, "tool must be"),
        ({"created_since": float("nan")}, "created_since must be"),
    ],
)
def test_an_invalid_filter_is_rejected_by_name(filters, message):
    with pytest.raises(UsageError, match=message):
        ConversationQuery(**filters)
