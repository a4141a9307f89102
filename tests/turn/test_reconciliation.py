"""`reconcile` is consulted after a timeout or a lost connection, as it is after a crash."""

import asyncio
import json

import pytest

from turnkeep import Agent, Hook, HookResult, Reconciled, tool
from turnkeep.errors import OutcomeUnknown
from turnkeep.testing import ScriptedModel, call


class Bank:
    """Fails each payment with `error` or, if that is None, never responds."""

    def __init__(self, error, status):
        self.error = error
        self.status = status
        self.attempt_count = 0

    async def pay(self) -> str:
        self.attempt_count += 1
        if self.error:
            raise self.error
        await asyncio.Event().wait()

    async def get_status(self) -> Reconciled:
        return self.status

    def open_conversation(self, **options):
        pay = tool(self.pay, name="pay", reconcile=self.get_status, timeout=0.02)
        return Agent(ScriptedModel(call("pay"), "Done."), tools=[pay], **options).conversation()


@pytest.mark.parametrize("unattended", [False, True])
@pytest.mark.parametrize("error", [None, BrokenPipeError(), TimeoutError(), OutcomeUnknown()])
async def test_confirmed_write_needs_no_person(error, unattended):
    bank = Bank(error, Reconciled.done("Receipt 7."))
    conversation = bank.open_conversation()
    result = await conversation.run("Pay.", unattended=unattended)
    (tool_result,) = result.messages[2].tool_results
    assert (result.status, tool_result.outcome) == ("completed", "ran")
    assert (tool_result.content, bank.attempt_count) == ("Receipt 7.", 1)
    assert await conversation.unsettled() == []


async def test_a_reconciled_result_is_serialized_like_that_of_a_body():
    async def iterate_receipts():
        yield {"receipt": 7}

    bank = Bank(TimeoutError(), Reconciled.done(iterate_receipts()))
    result = await bank.open_conversation().run("Pay.")
    assert json.loads(result.messages[2].tool_results[0].content) == [{"receipt": 7}]


@pytest.mark.parametrize("status", [Reconciled.not_done(), Reconciled.unknown(), None])
async def test_write_that_takes_effect_late_is_not_repeated_and_is_found_by_resume(status):
    bank = Bank(ConnectionResetError(), status)
    conversation = bank.open_conversation()
    (question,) = (await conversation.run("Pay.")).unknown_outcomes
    assert (await conversation.resume()).unknown_outcomes == [question]

    bank.status = Reconciled.done("Receipt 7.")
    assert ((await conversation.resume()).output, bank.attempt_count) == ("Done.", 1)


async def test_reconciled_result_is_recorded_only_as_a_hook_rewrote_it():
    bank = Bank(ConnectionResetError(), Reconciled.done("Card 4242."))
    hook = Hook("after_tool", lambda event: HookResult(text="Card hidden."))
    conversation = bank.open_conversation(hooks=[hook])
    await conversation.run("Pay.")
    journal_text = repr(await conversation.records())
    assert "Card hidden." in journal_text and "Card 4242" not in journal_text


async def test_write_is_reconciled_after_a_deploy_adds_an_optional_parameter(tmp_path):
    def pay(cents: int) -> str:
        raise ConnectionResetError

    def pay_in_currency(cents: int, currency: str = "EUR") -> str:
        raise AssertionError("The payment must not be repeated.")

    def open_conversation(pay_tool, *replies):
        agent = Agent(ScriptedModel(*replies), name="a", tools=[pay_tool], store=tmp_path / "s.db")
        return agent.conversation("c")

    assert (await open_conversation(pay, call("pay", cents=5)).run("Pay.")).unknown_outcomes
    deployed_tool = tool(
        pay_in_currency, name="pay", reconcile=lambda cents, currency: Reconciled.done(str(cents))
    )
    result = await open_conversation(deployed_tool, "Done.").resume()
    assert (result.output, result.messages[2].tool_results[0].content) == ("Done.", "5")
