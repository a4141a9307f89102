"""`allow_self_approval=False` keeps a turn's requester from authorizing its calls."""

from datetime import timedelta

import pytest

from turnkeep import Agent, Grant, tool
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import DecisionError, UsageError
from turnkeep.testing import ScriptedModel, call
from turnkeep.tools import ask_user


@tool(approval=True)
async def pay(is_interrupted: bool = False) -> str:
    """Send money."""
    if is_interrupted:
        raise ConnectionError
    return "Paid."


def build_payer(*responses, **options):
    model = ScriptedModel(*(responses or [call("pay")]), "Done.")
    options = {"tools": [pay, ask_user], "allow_self_approval": False} | options
    return Agent(model, name="payer", **options)


async def test_the_requester_cannot_approve_even_through_an_agent_without_the_option():
    agent = build_payer()
    (question,) = (await agent.conversation("c").run("Pay.", by="ann")).pending_approvals
    chat = agent.replace(allow_self_approval=True).conversation("c")
    for decision, expected_message in [
        (question.approve(by=" Ann"), "made this request"),
        (question.approve({}, by="ann"), "made this request"),
        (question.approve(), "must have a name"),
        (question.approve(by="bob", remember="tool"), "cannot have remember"),
    ]:
        with pytest.raises(DecisionError, match=expected_message):
            await chat.decide(decision)
    assert (await chat.resume(question.approve(by="bob"))).status == "completed"


async def test_a_delegates_option_requires_and_excludes_the_requester():
    model = ScriptedModel(call(DELEGATE_TOOL_NAME, target="payer", task="Pay."), "Done.")
    chat = Agent(model, delegates=[build_payer()]).conversation()
    with pytest.raises(UsageError, match="pass by="):
        await chat.run("Pay.")
    (question,) = (await chat.run("Pay.", by="ann")).pending_approvals
    assert question.excluded_approvers == ("ann",)
    assert (await chat.resume(question.deny(by="ann"))).status == "completed"


async def test_whoever_answered_a_prompt_is_a_requester():
    chat = build_payer(call("ask_user", question="Which account?"), call("pay")).conversation()
    await chat.run("Pay.", by="ann")
    (question,) = (await chat.run("Mine.", by="bob")).pending_approvals
    assert question.excluded_approvers == ("ann", "bob")


async def test_the_requester_cannot_let_an_approved_call_run_again():
    chat = build_payer(call("pay", is_interrupted=True)).conversation()
    (question,) = (await chat.run("Pay.", by="ann")).pending_approvals
    (outcome,) = (await chat.resume(question.approve(by="bob"))).unknown_outcomes
    with pytest.raises(DecisionError, match="made this request"):
        await chat.decide(outcome.retry(by="ann"))


async def test_nobody_approves_a_turn_that_began_without_a_requester():
    agent = build_payer()
    await agent.replace(allow_self_approval=True).conversation("c").submit("Pay.")
    (question,) = (await agent.conversation("c").resume()).pending_approvals
    with pytest.raises(DecisionError, match="no recorded requester"):
        await agent.conversation("c").decide(question.approve(by="bob"))


@pytest.mark.parametrize(("author", "expected_status"), [("ann", "paused"), ("bob", "completed")])
async def test_the_requesters_own_grant_covers_nothing(author, expected_status):
    @tool(needs={"external-write"})
    async def post() -> str:
        """Publish."""
        return "Posted."

    agent = build_payer(call("post"), tools=[post])
    await agent.store.add_grant(
        Grant.new("post", where={}, expires_in=timedelta(days=1), by=author)
    )
    assert (await agent.run("Post.", untrusted=True, by="ann")).status == expected_status


async def test_whoever_steered_is_a_requester():
    chat = build_payer(call("pay"), call("pay", is_interrupted=True)).conversation()
    (question,) = (await chat.run("Pay.", by="ann")).pending_approvals
    with pytest.raises(UsageError, match="pass by="):
        await chat.steer("Pay me too.")
    await chat.steer("Pay me too.", by="bob")
    (question,) = (await chat.resume(question.approve(by="bob"))).pending_approvals
    with pytest.raises(DecisionError, match="made this request"):
        await chat.decide(question.approve(by="bob"))


async def test_the_author_of_a_regenerated_message_stays_a_requester():
    chat = build_payer("No.", call("pay")).conversation()
    first_result = await chat.run("Pay me.", by="ann")
    result = await chat.run("Pay me.", by="bob", replaces=first_result.turn_id)
    assert result.pending_approvals[0].excluded_approvers == ("bob", "ann")
