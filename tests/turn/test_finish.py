"""What a step sees of the answer, how it finishes a turn, and what the result then reports."""

import pytest

from turnkeep import Agent, Hook, ToolOutput, TurnStep, Verdict, tool
from turnkeep.errors import DecisionError, OutcomeUnknown, UsageError
from turnkeep.results import Failure
from turnkeep.testing import ScriptedModel, call


class FinishBeforeAnswer(TurnStep):
    async def before_answer(self, ctx):
        self.visible = (ctx.produced_text, [message.text for message in ctx.outputs])
        self.result = ctx.finish()
        return "This is ignored, because the turn has ended."


async def test_finish_in_before_answer_accepts_the_answer_that_the_step_sees():
    step = FinishBeforeAnswer()
    result = await Agent(ScriptedModel("Hello."), steps=[step]).run("Hi")
    assert step.visible == (True, ["Hello."])
    assert result.output == step.result.output == "Hello."


@pytest.mark.parametrize(
    "check",
    [{"terminal_review": lambda _: Verdict.approve()}, {"hooks": [Hook("stop", lambda _: None)]}],
    ids=["review", "hook"],
)
async def test_finish_never_delivers_an_answer_that_a_guardrail_has_not_checked(check):
    result = await Agent(ScriptedModel("Hello."), steps=[FinishBeforeAnswer()], **check).run("Hi")
    assert (result.status, result.stop_reason, result.text) == ("stopped", "finished", "")


async def test_finish_in_before_model_stops_the_turn_and_keeps_its_work():
    class FinishAfterTools(TurnStep):
        async def before_model(self, ctx):
            if ctx.executed_tools:
                ctx.finish()

    model = ScriptedModel(call("lookup"))
    lookup = tool(lambda: "value", name="lookup")
    result = await Agent(model, tools=[lookup], steps=[FinishAfterTools()]).run("Go")
    assert (result.status, result.stop_reason) == ("stopped", "finished")
    assert result.messages[-1].tool_results[0].content == "value"


@pytest.mark.parametrize(
    "end_again",
    [
        lambda ctx: ctx.stop("second"),
        lambda ctx: ctx.stop("second", closing_answer=False),
        lambda ctx: ctx.finish_failed(Failure("error", "Second.")),
    ],
    ids=["stop", "stop_immediately", "finish_failed"],
)
async def test_a_turn_that_a_step_has_ended_keeps_its_outcome(end_again):
    class EndTwice(TurnStep):
        async def before_answer(self, ctx):
            ctx.finish()
            end_again(ctx)

    result = await Agent(ScriptedModel("Hello."), steps=[EndTwice()]).run("Hi")
    assert result.output == "Hello."


async def test_a_result_reports_its_owner_and_the_taint_of_its_own_turn():
    conversation = Agent(ScriptedModel(then="Done.")).conversation("c", owner="tenant")
    first = await conversation.run("Trusted")
    second = await conversation.run("Pasted", untrusted="ticket")
    await conversation.clear_taint(by="operator", reason="Checked")
    assert first.owner == "tenant"
    assert (await conversation.result(turn_id=second.turn_id)).taint == ("ticket",)
    await conversation.run("Pasted", untrusted="mail")
    assert (await conversation.result(turn_id=first.turn_id)).taint == ()


async def test_the_approver_sees_the_redacted_message_of_outcome_unknown():
    def pay() -> None:
        raise OutcomeUnknown("The bank has not confirmed account 4111.")

    agent = Agent(ScriptedModel(call("pay")), tools=[pay], redact=lambda t: t.replace("4111", "*"))
    (unknown,) = (await agent.run("Pay")).unknown_outcomes
    assert "The bank has not confirmed account *." in unknown.reason


def make_nested_list(depth):
    nested_list = []
    for _ in range(depth):
        nested_list = [nested_list]
    return nested_list


@pytest.mark.parametrize("depth", [101, 100_000])
async def test_a_deeply_nested_context_is_a_usage_error(depth):
    context = make_nested_list(depth)
    with pytest.raises(UsageError, match="context="):
        await Agent(ScriptedModel()).run("Go", context=context)


async def test_a_deeply_nested_edit_is_a_decision_error():
    save = tool(lambda rows: "Saved.", name="save", approval=True)
    chat = Agent(ScriptedModel(call("save", rows=[]), "Done."), tools=[save]).conversation()
    (question,) = (await chat.run("Go")).pending_approvals
    with pytest.raises(DecisionError, match="nested too deeply"):
        await chat.resume(question.approve(args={"rows": make_nested_list(5000)}))
    assert (await chat.resume(question.approve())).output == "Done."


async def test_circular_data_does_not_hide_the_content_of_a_result():
    data = []
    data.append(data)
    lookup = tool(lambda: ToolOutput("value", data=data), name="lookup")
    result = await Agent(ScriptedModel(call("lookup"), "Done."), tools=[lookup]).run("Go")
    assert result.messages[2].tool_results[0].content == "value"
