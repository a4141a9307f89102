import pytest

from turnkeep import Agent, Hook, HookResult, tool
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import PromptBlocked, UsageError
from turnkeep.testing import ScriptedModel, call


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send_mail(sent):
    @tool
    def send_mail(body: str) -> str:
        """Send mail."""
        sent.append(body)
        return "Sent."

    return send_mail


def list_texts(messages):
    return [message.text or message.role for message in messages]


async def test_a_replaced_turn_and_later_ones_leave_the_transcript_in_every_process(tmp_path):
    model = ScriptedModel("A1", "A2", "A3", "B2")
    async with Agent(model, store=tmp_path / "s.db") as agent:
        chat = agent.conversation("c")
        _, second, third = [await chat.run(text) for text in ("Q1", "Q2", "Q3")]
        await chat.observe("An agent joined.")
        result = await chat.run("Q2 edited", replaces=second.turn_id)
        with pytest.raises(UsageError, match="names no turn"):
            await chat.run("Q3", replaces=third.turn_id)
    expected = ["Q1", "A1", "An agent joined.", "Q2 edited", "B2"]
    assert list_texts(result.messages) == expected[3:]
    assert list_texts(model.requests[-1].messages) == expected[:-1]
    async with Agent(model, store=tmp_path / "s.db") as agent:
        assert list_texts(await agent.conversation("c").messages()) == expected


async def test_a_turn_can_be_replaced_after_it_was_compacted():
    model = ScriptedModel(then=lambda request: f"Answer {len(model.requests)}. " + "word " * 300)
    chat = Agent(model).conversation()
    results = [await chat.run(f"Q{n}") for n in range(6)]
    assert await chat.compact()
    await chat.run("Edited", replaces=results[1].turn_id)
    assert list_texts(model.requests[-1].messages) == ["Q0", results[0].text, "Edited"]


async def test_regenerating_keeps_a_write_and_asks_before_another(send_mail, sent):
    model = ScriptedModel(
        call("send_mail", body="Hi"), "Done.", "All done.", call("send_mail", body="Hello")
    )
    chat = Agent(model, tools=[send_mail]).conversation()
    first = await chat.run("Mail Bob")
    second = await chat.run("Mail Bob", replaces=first.turn_id)
    assert list_texts(second.messages) == ["Mail Bob", "assistant", "tool", "All done."]
    assert model.requests[2].messages == model.requests[1].messages
    with pytest.raises(UsageError, match="Tools ran"):
        await chat.take_back()
    third = await chat.run("Mail Bob", replaces=second.turn_id)
    assert third.pending_approvals[0].causes == ("doubt",) and sent == ["Hi"]


async def test_an_edit_tells_the_model_of_a_write_and_an_approval_allows_another(send_mail, sent):
    model = ScriptedModel(
        call("send_mail", body="Hi"), "Done.", "Hm.", call("send_mail", body="Bye"), "Done."
    )
    chat = Agent(model, tools=[send_mail]).conversation()
    first = await chat.run("Say hi")
    second = await chat.run("Say nothing", replaces=first.turn_id)
    paused = await chat.run("Say bye", replaces=second.turn_id)
    note, prompt = list_texts(model.requests[-1].messages)
    assert 'send_mail {"body":"Hi"} (ran): "Sent."' in note and prompt == "Say bye"
    assert sent == ["Hi"]
    await chat.resume(paused.pending_approvals[0].approve())
    assert sent == ["Hi", "Bye"]


async def test_a_delegate_does_not_repeat_its_write(send_mail, sent):
    mail_call = call("send_mail", body="private text")
    clerk = Agent(ScriptedModel(mail_call, "Done.", mail_call), name="clerk", tools=[send_mail])
    delegation = call(DELEGATE_TOOL_NAME, target="clerk", task="Mail Bob")
    model = ScriptedModel(delegation, "Done.", delegation)
    chat = Agent(model, delegates=[clerk]).conversation()
    first = await chat.run("Mail Bob")
    second = await chat.run("Mail Bob now", replaces=first.turn_id)
    assert second.status == "paused" and len(sent) == 1
    note = model.requests[-1].messages[0].text
    assert "send_mail" in note and "private text" not in note


async def test_a_note_passes_the_prompt_hooks_and_a_refusal_replaces_nothing():
    hook = Hook("user_prompt", lambda input: HookResult(block="No." * ("bad" in input.text)))
    model = ScriptedModel(then="Hello.")
    chat = Agent(model, hooks=[hook]).conversation()
    first = await chat.run("Hi", note="The cart is empty.")
    assert list_texts(model.requests[0].messages) == ["Hi", "The cart is empty."]
    with pytest.raises(PromptBlocked):
        await chat.run("Hey", note="bad", replaces=first.turn_id)
    assert list_texts(await chat.messages()) == ["Hi", "Hello."]


async def test_vouching_for_one_untrusted_note_does_not_cover_another():
    chat = Agent(ScriptedModel(then="Hello.")).conversation()
    await chat.run("Hi", note="First page", untrusted_note="the page")
    await chat.vouch_for("the page", by="ann", reason="Checked.")
    assert await chat.taint() == ()
    await chat.run("Hi", note="Second page", untrusted_note="the page")
    assert await chat.taint() == ("the page",)


async def test_a_denial_lasts_through_regenerations_until_the_message_is_edited():
    refund = tool(lambda: "Refunded.", name="refund", approval=True)
    model = ScriptedModel(*[call("refund"), "Sorry."] * 3, call("refund"))
    chat = Agent(model, tools=[refund]).conversation()
    (question,) = (await chat.run("Refund me")).pending_approvals
    result = await chat.resume(question.deny("Fraud."))
    for _ in range(2):
        result = await chat.run("Refund me", replaces=result.turn_id)
        assert result.status == "completed"
        assert "Fraud." in (await chat.messages())[2].tool_results[0].content
    assert (await chat.run("Refund me, please", replaces=result.turn_id)).status == "paused"
