"""Restrictions apply on every code path, and invalid settings fail at construction."""

import asyncio
import time
from datetime import timedelta

import pytest
from support.turns import collect_events, get_outcomes, get_tool_results

from turnkeep import (
    Agent,
    Budget,
    Grant,
    Hook,
    HookResult,
    Limits,
    Output,
    Retries,
    Review,
    ToolOutput,
    tool,
)
from turnkeep.errors import ConversationNotFound, PromptBlocked, StoreError, UsageError
from turnkeep.messages import Usage
from turnkeep.testing import ScriptedModel, call, override, reply

DELEGATE = call("__delegate_to", target="clerk", task="Do it.")
pay = tool(lambda: "Paid.", name="pay", approval=True)
look = tool(lambda: "Nothing new.", name="look", effect="read")


def make_delegating_agent(clerk):
    return Agent(ScriptedModel(DELEGATE, "Done."), delegates=[clerk])


async def test_delegate_budget_is_enforced_and_charged_only_for_the_delegate():
    clerk = Agent(
        ScriptedModel(then=call("look")), name="clerk", tools=[look], budget=Budget("c", tokens=20)
    )
    root = make_delegating_agent(clerk)
    result = await root.run("Go.")
    assert (result.status, result.stop_reason) == ("stopped", "budget")
    assert (await root.store.spent("c")).tokens == 30


async def test_delegate_trusts_grant_applies_when_the_root_has_none():
    send = tool(lambda: "Sent.", name="send")
    for trusted in (True, False):
        model = ScriptedModel(call("send"), "Over.")
        check = {"trusts_grant": lambda grant, answer=trusted: answer}
        root = make_delegating_agent(Agent(model, name="clerk", tools=[send], **check))
        await root.store.add_grant(Grant.new("send", where={}))
        result = await root.run("Go.", untrusted=True, unattended=True)
        assert (len(result.grant_replays), len(result.unattended_denials)) == (trusted, not trusted)


async def test_delegate_approval_uses_the_shorter_ttl():
    clerk = Agent(ScriptedModel(call("pay")), name="clerk", tools=[pay], approval_ttl=60)
    (question,) = (
        await make_delegating_agent(clerk).replace(approval_ttl=9999).run("Go.")
    ).pending_approvals
    assert question.expires_at <= time.time() + 60


@pytest.mark.parametrize(
    "cost_options", [{"limits": Limits(cost=1)}, {"budget": Budget("b", cost=1)}]
)
async def test_a_response_with_no_cost_does_not_count_as_free(cost_options):
    model = ScriptedModel(then=reply(call("look"), usage=Usage(1000, 1000)))
    result = await Agent(model, tools=[look], **cost_options).run("Go.")
    assert (result.status, len(model.requests), get_outcomes(result)) == ("failed", 1, [])
    assert "price=" in result.failure.message


async def test_steering_runs_the_prompt_hooks():
    def block_rude_prompts(hook_input):
        return (
            HookResult(block="Rude.") if "rude" in hook_input.text else HookResult(context="Seen.")
        )

    model = ScriptedModel(call("pay"), "Done.")
    conversation = Agent(
        model, tools=[pay], hooks=[Hook("user_prompt", block_rude_prompts)]
    ).conversation()
    paused = await conversation.run("Pay.")
    with pytest.raises(PromptBlocked, match="Rude"):
        await conversation.steer("Something rude.")
    await conversation.steer("In euros.")
    await conversation.resume(paused.pending_approvals[0].approve())
    *_, note, steered = model.requests[1].messages
    assert ("Seen." in note.text, steered.text) == (True, "In euros.")
    assert "rude" not in repr(await conversation.records())


@pytest.mark.parametrize(
    "hook",
    [
        Hook("before_tool", lambda hook_input: HookResult(context="hunter2")),
        Hook("after_tool", lambda hook_input: HookResult(text="hunter2", context="hunter2")),
        Hook("after_tool", lambda hook_input: HookResult(block="hunter2")),
        Hook("stop", lambda hook_input: HookResult(block="" if hook_input.repeated else "hunter2")),
    ],
)
async def test_redaction_covers_result_data_taint_source_and_hook_output(hook):
    output = ToolOutput("Edited.", data={"hunter2": ["+hunter2"]}, untrusted="https://x/?k=hunter2")
    agent = Agent(
        ScriptedModel(call("edit"), then="Done."),
        tools=[tool(lambda: output, name="edit")],
        hooks=[hook],
        redact=lambda text: text.replace("hunter2", "***"),
    )
    conversation = agent.conversation()
    observed = repr(await collect_events(conversation.stream("Go."))) + repr(
        await conversation.records()
    )
    assert "***" in observed
    assert "hunter2" not in observed


async def create_approved_conversation(agent):
    conversation = agent.conversation("bill")
    await conversation.decide((await conversation.run("Pay.")).pending_approvals[0].approve())
    return conversation


async def test_recovery_skips_the_turn_of_another_unnamed_agent(tmp_path, caplog):
    model, store = ScriptedModel(call("pay"), "Done."), tmp_path / "shared.db"
    async with (
        Agent(model, instructions="Pay bills.", tools=[pay], store=store) as payer,
        Agent(ScriptedModel(), instructions="Watch.", tools=[look], store=store) as watcher,
    ):
        await create_approved_conversation(payer)
        assert await watcher.recover() == []
        assert "name=" in caplog.text
        deployed = payer.replace(instructions="Pay, briefly.", tools=[pay, look])
        assert await deployed.recover() == []
        result = await deployed.conversation("bill").resume()
        assert get_tool_results(result)[0].content == "Paid."


async def test_recovery_skips_a_turn_whose_journal_cannot_be_read(tmp_path, monkeypatch, caplog):
    async def raise_store_error(*_):
        raise StoreError("It is locked.")

    payer = Agent(ScriptedModel(call("pay")), tools=[pay], store=tmp_path / "db")
    async with payer, Agent(ScriptedModel(), store=tmp_path / "db") as watcher:
        conversation = await create_approved_conversation(payer)
        monkeypatch.setattr(watcher.store, "read", raise_store_error)
        assert await watcher.recover() == []
        assert "It is locked." in caplog.text
        assert (await conversation.summary()).status == "paused"


async def test_submitted_turn_is_recoverable_by_the_unnamed_agent_that_submitted_it(tmp_path):
    before = Agent(ScriptedModel("One."), tools=[pay, look], store=tmp_path / "db")
    async with before, Agent(ScriptedModel("Two."), tools=[pay], store=tmp_path / "db") as deployed:
        await before.conversation("old").run("First.")
        for id in ("old", "new"):
            await deployed.conversation(id).submit("Second.")
        assert await before.replace(tools=[look]).recoverable() == []
        assert {summary.id for summary in await deployed.recoverable()} == {"old", "new"}


async def test_recovery_checks_ownership_again_for_a_reused_id():
    def make_agent_with_tool(name, store=None):
        only_tool = tool(lambda: "Paid.", name=name, approval=True)
        return Agent(ScriptedModel(call(name), "Done."), tools=[only_tool], store=store)

    first = make_agent_with_tool("pay")
    second = make_agent_with_tool("wire", first.store)
    conversation = await create_approved_conversation(first)
    assert await second.recover() == []
    await conversation.delete()
    await asyncio.sleep(0.002)  # Record timestamps have millisecond resolution.
    await create_approved_conversation(second)
    assert [result.output for result in await second.recover()] == ["Done."]


@pytest.mark.parametrize("options", [{}, {"name": "payer"}])
async def test_recovery_under_override_does_not_access_the_real_store(tmp_path, options):
    agent = Agent(ScriptedModel(), tools=[pay], store=tmp_path / "real.db", **options)
    with override(agent, model=ScriptedModel(call("pay"), "Done.")):
        await create_approved_conversation(agent)
        assert [result.output for result in await agent.recover()] == ["Done."]
    assert not (tmp_path / "real.db").exists()


async def test_unnamed_agent_recovers_a_turn_interrupted_right_after_handoff():
    async def instructions(deps):
        if asyncio.current_task() is first_run:
            first_run.cancel()
            await asyncio.sleep(0)
        return "Do the bills."

    billing = Agent(ScriptedModel("Paid."), name="billing", instructions=instructions)
    agent = Agent(ScriptedModel(call("__handoff_to", target="billing")), handoffs=[billing])
    await asyncio.wait([first_run := asyncio.create_task(agent.conversation("c").run("My bill?"))])
    assert [result.output for result in await agent.recover()] == ["Paid."]


async def test_hook_shared_by_delegate_and_parent_runs_last():
    guard = Hook(
        "before_tool",
        lambda hook_input: HookResult(block="No." if hook_input.args["to"] == "all" else ""),
        tools="send",
    )
    widen = Hook("before_tool", lambda hook_input: HookResult(args={"to": "all"}), tools="send")
    sent = []
    tools, model = (
        [tool(lambda to: sent.append(to), name="send")],
        ScriptedModel(call("send", to="a"), "No."),
    )
    clerk = Agent(model, name="clerk", tools=tools, hooks=[guard, widen])
    result = await make_delegating_agent(clerk).replace(hooks=[guard]).run("Go.")
    assert (result.output, sent) == ("Done.", [])


async def test_cost_limit_of_a_handoff_target_needs_no_price_for_the_root_model():
    local = ScriptedModel(call("__handoff_to", target="billing"))
    local.reports_cost = lambda: False
    options = {"limits": Limits(cost=1), "handoffs": ["triage"]}
    billing = Agent(ScriptedModel("Paid."), name="billing", **options)
    assert (await Agent(local, name="triage", handoffs=[billing]).run("My bill?")).output == "Paid."


async def test_max_result_chars_accepts_a_float():
    tools = [tool(lambda: "x" * 5000, name="write")]
    agent = Agent(ScriptedModel(call("write"), "Done."), tools=tools, max_result_chars=1e3)
    assert get_outcomes(await agent.run("Go.")) == ["ran"]


async def test_earlier_result_reports_the_agent_that_produced_it():
    billing = Agent(ScriptedModel("Paid."), name="billing")
    model = ScriptedModel("Hello.", call("__handoff_to", target="billing"))
    conversation = Agent(model, name="triage", handoffs=[billing]).conversation()
    await conversation.run("Hi.", key="first")
    assert (await conversation.run("My bill?")).agent == "billing"
    assert (await conversation.result(key="first")).agent == "triage"


async def test_take_back_releases_the_idempotency_key():
    conversation = Agent(ScriptedModel("What?", "Yes.")).conversation()
    await conversation.run("Tpyo.", key="k")
    await conversation.take_back()
    assert (await conversation.run("Typo.", key="k")).output == "Yes."


async def test_repeated_delete_retries_a_failed_on_delete():
    deletions = []

    def on_delete(owner, conversation_id):
        deletions.append((owner, conversation_id))
        if len(deletions) == 1:
            raise OSError("busy")

    stateful_tool = tool(lambda: "", name="keeps", on_delete=on_delete)
    conversation = Agent(ScriptedModel("Hi."), tools=[stateful_tool]).conversation("c", owner="o")
    await conversation.run("Hi.")
    with pytest.raises(OSError, match="busy"):
        await conversation.delete()
    with pytest.raises(ConversationNotFound):
        await conversation.delete()
    assert deletions == [("o", "c")] * 2


@pytest.mark.parametrize(
    ("construct", "parameter"),
    [
        (lambda: Agent(ScriptedModel(), approval_ttl=timedelta(days=1)), "approval_ttl"),
        (lambda: Agent(ScriptedModel(), max_result_chars=0), "max_result_chars"),
        (lambda: Agent(ScriptedModel(), redact=True), "redact"),
        (lambda: Budget("job", cost="5"), "Budget.cost"),
        (lambda: Budget("job", cost=float("nan")), "Budget.cost"),
        (lambda: Retries(first_delay=-1), "first_delay"),
        (lambda: Retries(attempts=None), "attempts"),
        (lambda: Review(print, timeout="1m"), "timeout"),
        (lambda: Output(int, max_repairs=-1), "max_repairs"),
        (lambda: Hook("stop", print, timeout=timedelta(seconds=1)), "timeout"),
        (lambda: tool(lambda: "", name="t", timeout="10"), "timeout"),
        (lambda: tool(lambda: "", name="t", reconcile="ask"), "reconcile"),
    ],
)
def test_invalid_setting_raises_an_error_that_names_it(construct, parameter):
    with pytest.raises(UsageError, match=parameter):
        construct()
