"""A store of journal format 2 must open, and resume each kind of wait, in every later version.

`PYTHONPATH=tests python tests/stores/test_format_2.py` writes the fixture. It never overwrites one.
"""

import asyncio
import shutil
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest
from support.released_store import SIGNING_KEY, make_agent, write_fixture

from turnkeep import Agent, Approval, Deferred, Sleep, ToolContext, WorkflowContext, tool, workflow
from turnkeep.errors import DecisionError
from turnkeep.journal import records
from turnkeep.testing import ScriptedModel, call
from turnkeep.tools import ask_user

FIXTURE_PATH = Path(__file__).with_name("released") / "waits" / "format-2.sqlite"
TOKEN_PATH = FIXTURE_PATH.with_name("task-token.txt")
DUE_TIME = datetime(2100, 1, 1, tzinfo=UTC)


def make_payer(path, model, effects):
    async def transfer(context: ToolContext, cents: int) -> Deferred:
        effects.append(context.task_token)
        context.state["cents"] = cents
        if cents == 1:  # This result precedes the schema, so it is posted and then refused.
            await agent.deliver_result(context.task_token, ["not text"])
        return Deferred(schema=str)

    async def wire(context: ToolContext) -> str:
        effects.append(dict(context.state))
        return "Wired."

    tools = [
        ask_user,
        tool(lambda: Sleep(DUE_TIME), name="sleep", effect="read"),
        tool(transfer, parallel=True),
        tool(wire, approval=Approval(count=2)),
        tool(lambda: "Sent.", name="send", approval=True),
    ]
    agent = Agent(model, name="payer", tools=tools, store=path, signing_key=SIGNING_KEY)
    return agent


def make_workflow(path, effects):
    async def post_entry(cents: int) -> list[int]:
        effects.append(cents)
        return [cents]

    @workflow(tools=[post_entry], store=path, signing_key=SIGNING_KEY)
    async def post_twice(context: WorkflowContext, cents: int) -> list[int]:
        entries = await context.call_tool(post_entry, cents=cents)
        await context.sleep_until(DUE_TIME)
        return entries + await context.call_tool(post_entry, cents=cents + 1)

    return post_twice


def advance_clock_past_due_time():
    return patch("time.time", (DUE_TIME + timedelta(seconds=1)).timestamp)


@pytest.fixture
def store_path(tmp_path):
    return shutil.copy(FIXTURE_PATH, tmp_path)


async def test_the_fixture_contains_every_record_type_of_its_release(store_path):
    record_types = set()
    async with Agent(ScriptedModel(), store=store_path, signing_key=SIGNING_KEY) as agent:
        for summary in await agent.conversations():
            conversation = agent.conversation(summary.id, owner=summary.owner or None)
            await conversation.verify()
            record_types |= {type(record) for _, record in await conversation.records()}
    assert record_types == set(get_args(records.AnyRecord)) - {
        records.TurnsReplaced,
        records.FormAnswered,
        records.PlanMade,
        records.SourceVouched,
        records.WebSearched,
    }


async def test_an_open_prompt_timer_deferred_call_and_partial_vote_resume(store_path):
    effects = []
    async with make_payer(store_path, ScriptedModel("Paid."), effects) as agent:
        conversation = agent.conversation("waits", owner="tenant")
        waiting = {item.tool: item for item in (await conversation.summary()).waiting}
        assert waiting["ask_user"].prompt == "Which account?"
        assert waiting["sleep"].deadline == DUE_TIME.timestamp()
        assert waiting["wire"].approved_by == ("controller",)

        task_token = TOKEN_PATH.read_text().strip()
        with pytest.raises(DecisionError):
            await agent.deliver_result(task_token, ["not text"])
        await agent.deliver_result(task_token, "Settled.")
        await conversation.decide(waiting["wire"].approve(by="controller"))
        assert (await conversation.run("Savings")).status == "paused"
        with advance_clock_past_due_time():
            [paused] = await agent.recover()
            assert (paused.deferred_calls, effects) == ([], [])
            result = await conversation.resume(waiting["wire"].approve(by="treasurer"))

        assert (result.output, effects) == ("Paid.", [{"cents": 500}])
        contents = {
            item.name: item.content for message in result.messages for item in message.tool_results
        }
        assert (contents["ask_user"], contents["transfer"]) == ("Savings", "Settled.")
        await conversation.verify()


async def test_a_sleeping_workflow_resumes_without_repeating_its_step(store_path):
    effects = []
    async with make_workflow(store_path, effects) as post_twice:
        assert await post_twice.recover() == []
        with advance_clock_past_due_time():
            [result] = await post_twice.recover()
    assert (result.output, effects) == ([7, 8], [8])


async def test_a_delegates_pending_approval_resumes(store_path):
    refunds = []
    async with make_agent(store_path, ScriptedModel("refunded", "done"), refunds) as agent:
        conversation = agent.conversation("kept", owner="tenant")
        result = await conversation.resume((await conversation.summary()).waiting[0].approve())
    assert (result.output, refunds) == ("done", [250])


async def write_format_2_fixture():
    """Write a restored turn, the conversation of format 1, each kind of wait, and a workflow."""
    with tempfile.TemporaryDirectory() as directory:
        async with make_payer(Path(directory, "source"), ScriptedModel(call("send")), []) as agent:
            [approval] = (await agent.conversation("restored").run("Send.")).pending_approvals
            await agent.store.backup(FIXTURE_PATH)
    async with make_payer(FIXTURE_PATH, ScriptedModel("Not sent."), []) as agent:
        await agent.conversation("restored").resume(approval.deny())
        await agent.conversation("restored").cancel()
    await write_fixture(FIXTURE_PATH)
    model = ScriptedModel(
        call("send"),
        call("transfer", cents=1),
        [
            call("ask_user", question="Which account?"),
            call("transfer", cents=500),
            call("sleep"),
            call("wire"),
        ],
    )
    task_tokens = []
    async with make_payer(FIXTURE_PATH, model, task_tokens) as agent:
        conversation = agent.conversation("waits", owner="tenant")
        [approval] = (await conversation.run("Pay.")).pending_approvals
        await conversation.resume(approval.approve(remember="tool"))
        await conversation.revoke_approval(approval.id)
        await agent.deliver_result(task_tokens[0], "Settled.")
        [approval] = (await conversation.resume()).pending_approvals
        result = await conversation.resume(approval.approve(by="controller"))
        assert len(result.deferred_calls) == 3, result.explain()
    TOKEN_PATH.write_text(f"{task_tokens[1]}\n")
    async with make_workflow(FIXTURE_PATH, []) as post_twice:
        await post_twice.run(7, key="entry-7")


if __name__ == "__main__":
    if FIXTURE_PATH.exists():
        sys.exit(f"{FIXTURE_PATH.name} exists, and must not be regenerated once it is released.")
    FIXTURE_PATH.parent.mkdir(exist_ok=True)
    asyncio.run(write_format_2_fixture())
    shutil.rmtree(f"{FIXTURE_PATH}-claims", ignore_errors=True)
