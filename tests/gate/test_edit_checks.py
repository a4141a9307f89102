"""An approver's edit passes the whole gate before the question is spent."""

import pytest

from turnkeep import Agent, Hook, HookResult, Rule, Rules, tool
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import DecisionError
from turnkeep.patterns import Between
from turnkeep.testing import ScriptedModel, call
from turnkeep.tools import Toolset

RULES = Rules(deny=[Rule("pay", where={"cents": Between(1000)})])


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    def needs_approval(args):
        return 1 / (args["cents"] != 13)

    @tool(approval=needs_approval)
    async def pay(cents: int) -> str:
        """Send money."""
        payments.append(cents)
        return "Paid."

    return pay


def build_payer(pay, **options):
    return Agent(ScriptedModel(call("pay", cents=5), "Done."), name="payer", tools=[pay], **options)


def block_above_limit(event, deps):
    return HookResult(block="Over the limit.") if event.args["cents"] > deps else None


@pytest.mark.parametrize(
    ("options", "cents", "expected_message"),
    [
        ({"rules": RULES}, 5000, "The rule pay.* denies these arguments"),
        ({}, 13, "raised ZeroDivisionError"),
        ({}, "many", "Invalid arguments for pay"),
        (
            {"hooks": [Hook("before_tool", block_above_limit)], "deps_factory": lambda _: 100},
            101,
            "blocked: Over the limit",
        ),
    ],
)
async def test_a_refused_edit_leaves_the_question_open(
    pay, payments, options, cents, expected_message
):
    chat = build_payer(pay, **options).conversation()
    (question,) = (await chat.run("Pay.")).pending_approvals
    records = await chat.records()
    with pytest.raises(DecisionError, match=expected_message):
        await chat.decide(question.approve({"cents": cents}))
    assert await chat.records() == records
    assert (await chat.resume(question.approve({"cents": 7}))).status == "completed"
    assert payments == [7]


async def test_the_rules_of_a_delegating_agent_apply_to_a_toolsets_tool(pay):
    class Bank(Toolset):
        async def tools(self):
            return [pay]

    model = ScriptedModel(call(DELEGATE_TOOL_NAME, target="payer", task="Pay."))
    chat = Agent(model, delegates=[build_payer(Bank())], rules=RULES).conversation()
    (question,) = (await chat.run("Pay.")).pending_approvals
    with pytest.raises(DecisionError, match="denies these arguments"):
        await chat.decide(question.approve({"cents": 5000}))


async def test_without_the_turns_deps_only_the_checks_that_take_none_apply(pay, payments):
    hooks = [Hook("before_tool", block_above_limit)]
    chat = build_payer(pay, hooks=hooks, rules=RULES).conversation()
    (question,) = (await chat.run("Pay.", deps=100)).pending_approvals
    with pytest.raises(DecisionError, match="Over the limit"):
        await chat.resume(question.approve({"cents": 101}), deps=100)
    with pytest.raises(DecisionError, match="denies these arguments"):
        await chat.decide(question.approve({"cents": 5000}))
    await chat.decide(question.approve({"cents": 101}))
    assert (await chat.resume(deps=100)).status == "completed"
    assert payments == []


async def test_an_edit_that_cannot_be_checked_is_not_recorded(pay):
    limits = [100]
    hooks = [Hook("before_tool", block_above_limit)]
    chat = build_payer(pay, hooks=hooks, deps_factory=lambda _: limits.pop()).conversation()
    (question,) = (await chat.run("Pay.")).pending_approvals
    with pytest.raises(DecisionError, match=r"could not be checked.*IndexError"):
        await chat.decide(question.approve({"cents": 7}))
    assert (await chat.summary()).waiting == (question,)
