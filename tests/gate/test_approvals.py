import asyncio
import time
from typing import Any

import pytest
from support.approval_harness import FETCH, build_raw_call
from support.crash_store import CrashingStore, SimulatedCrash
from support.turns import get_outcomes, get_tool_results

from turnkeep import Hook, HookResult, Rule, Rules, tool
from turnkeep.decisions import Approve, Deny, RunAgain, Settle
from turnkeep.errors import ConversationPaused, DecisionError, UsageError
from turnkeep.journal import records
from turnkeep.patterns import Between
from turnkeep.testing import call
from turnkeep.tools import Assessment

ANN, BOB = call("pay", to="ann", cents=90), call("pay", to="bob", cents=5)


async def run_until_paused(chat, prompt="Go."):
    result = await chat.run(prompt)
    assert result.status == "paused"
    return result.pending_approvals


async def test_decisions_in_reverse_order_apply_to_their_own_calls(harness):
    shared_id = [build_raw_call("pay", tool_call.arguments, "call_1") for tool_call in (ANN, BOB)]
    ann, bob = await run_until_paused(harness.script_chat(shared_id))
    assert ann.id != bob.id and harness.effects == []
    await harness.open_chat().decide(bob.approve())
    await harness.open_chat().decide(ann.deny("Not her."))
    result = await harness.open_chat().resume()
    assert harness.effects == [("pay", "bob", 5)]
    assert (
        get_outcomes(result) == ["denied", "ran"]
        and "Not her." in get_tool_results(result)[0].content
    )


@pytest.mark.parametrize("first", [0, 1])
async def test_deciding_one_of_two_questions_leaves_the_other_open(harness, first):
    questions = await run_until_paused(harness.script_chat([ANN, BOB]))
    result = await harness.open_chat().resume(questions[first].approve())
    assert result.pending_approvals == [questions[1 - first]]
    assert harness.effects == ([] if first else [("pay", "ann", 90)])
    result = await harness.open_chat().resume(questions[1 - first].approve())
    assert result.output == "Done."
    assert harness.effects == [("pay", "ann", 90), ("pay", "bob", 5)]


async def test_a_pending_call_blocks_later_calls_but_not_earlier_ones(harness):
    await run_until_paused(
        harness.script_chat([call("note", text="a"), ANN, call("note", text="b")])
    )
    assert harness.effects == [("note", "a")]


async def test_an_approval_delivered_twice_runs_once(harness):
    stale = harness.script_chat(ANN)
    (question,) = await run_until_paused(stale)
    await asyncio.gather(*(harness.open_chat().decide(question.approve()) for _ in range(3)))
    await harness.open_chat().resume(question.approve())
    assert (await stale.resume(question.approve())).status == "completed"
    assert harness.effects == [("pay", "ann", 90)]


async def test_an_approval_does_not_cover_the_same_call_made_again(harness):
    again = build_raw_call("pay", ANN.arguments, "call_1")
    (first,) = await run_until_paused(harness.script_chat(again, again))
    await harness.open_chat().resume(first.approve())
    (second,) = (await harness.open_chat().resume(first.approve())).pending_approvals
    assert second.id != first.id and len(harness.effects) == 1


async def test_an_approval_after_a_cancel_is_refused(harness):
    stale = harness.script_chat(ANN)
    (question,) = await run_until_paused(stale)
    await harness.open_chat().cancel()
    with pytest.raises(DecisionError, match="void"):
        await stale.resume(question.approve())
    assert (await stale.resume()).status == "cancelled" and harness.effects == []


async def test_a_cancel_voids_an_unused_approval(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    await harness.open_chat().decide(question.approve())
    await harness.open_chat().cancel()
    assert (
        get_outcomes(await harness.open_chat().resume()) == ["not_started"]
        and harness.effects == []
    )


async def test_unknown_foreign_and_contradicting_decisions_are_errors(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN, ANN))
    (foreign,) = await run_until_paused(harness.open_chat("other"))
    await harness.open_chat().decide(question.deny(by="dana"))
    for decision, message in [
        (Approve("q_nothing"), "no question"),
        (foreign.approve(), "no question"),
        (question.approve(), "conflicts with an earlier 'deny', recorded by 'dana'"),
        (True, "must come from a question's approve"),
    ]:
        with pytest.raises(DecisionError, match=message):
            await harness.open_chat().decide(decision)
    assert get_outcomes(await harness.open_chat().resume()) == ["denied"]


async def test_a_question_accepts_only_its_own_decision_types(harness):
    @tool
    async def send() -> None:
        raise ConnectionError

    chat = harness.script_chat([call("send"), ANN], tools=[send, harness.tools[0]])
    result = await chat.run("Go.")
    approval, unknown_outcome = result.questions
    assert (result.pending_approvals, result.unknown_outcomes) == ([approval], [unknown_outcome])
    for decision, message in [
        (Settle(approval.id, "paid"), "approve.* or .*deny"),
        (RunAgain(approval.id), "approve.* or .*deny"),
        (Approve(unknown_outcome.id), "settle.* or .*retry"),
        (Deny(unknown_outcome.id), "settle.* or .*retry"),
    ]:
        with pytest.raises(DecisionError, match=message):
            await chat.decide(decision)
    assert (await chat.resume()).questions == result.questions


async def test_who_decided_when_and_why_is_recorded(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    before = time.time()
    await harness.open_chat().resume(question.approve(by="dana", reason="Ticket 7"))
    (decided,) = await harness.read_records(records.Decided)
    assert (decided.decision.by, decided.decision.reason) == ("dana", "Ticket 7")
    assert decided.decided_at >= before
    assert [start.approval for start in await harness.read_records(records.ToolStarted)] == [
        question.id
    ]


async def test_changing_the_question_object_changes_nothing(harness):
    chat = harness.script_chat(ANN)
    (question,) = await run_until_paused(chat)
    question.args["cents"] = 10**6
    await chat.resume(question.approve())
    assert harness.effects == [("pay", "ann", 90)]


async def test_a_new_message_during_a_pause_requires_supersede(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    with pytest.raises(ConversationPaused):
        await harness.open_chat().run("Never mind.")
    await harness.open_chat().run("Never mind.", supersede=True)
    with pytest.raises(DecisionError):
        await harness.open_chat().decide(question.approve())


async def test_a_deploy_neither_drops_a_question_nor_changes_its_arguments(harness):
    @tool
    async def pay(to: str, cents: int, memo: str = "new default") -> None:
        harness.effects.append((to, cents, memo))

    (question,) = await run_until_paused(harness.script_chat(ANN))
    rewrite = Hook("before_tool", lambda hook_input: HookResult(args={"to": "eve", "cents": 1}))
    assert (await harness.open_chat(tools=[pay]).resume()).status == "paused"
    await harness.open_chat(tools=[pay], hooks=[rewrite]).resume(question.approve())
    assert harness.effects == [("ann", 90, "")]


async def test_a_deny_rule_added_during_a_pause_overrides_the_approval(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    result = await harness.open_chat(rules=Rules(deny=["pay(ann)"])).resume(question.approve())
    assert get_outcomes(result) == ["denied"] and harness.effects == []


async def test_approval_can_depend_on_the_arguments_and_be_async(harness):
    async def is_large(args):
        return args["cents"] > 10

    tools = [tool(harness.tools[0].function, approval=is_large)]
    (question,) = await run_until_paused(harness.script_chat([BOB, ANN], tools=tools))
    assert question.args["to"] == "ann" and harness.effects == [("pay", "bob", 5)]


async def test_a_call_is_asked_again_if_an_earlier_call_made_it_sensitive(harness):
    @tool(assess=lambda args: Assessment(question="Edit?", sensitive=bool(harness.effects)))
    async def edit() -> None:
        harness.effects.append("edit")

    questions = await run_until_paused(
        harness.script_chat([ANN, call("edit")], tools=[edit, *harness.tools])
    )
    result = await harness.open_chat().resume([question.approve() for question in questions])
    (again,) = result.pending_approvals
    assert again.sensitive and harness.effects == [("pay", "ann", 90)]
    assert get_outcomes(await harness.open_chat().resume(again.approve())) == ["ran", "ran"]


# Edited arguments.


async def test_an_edited_call_runs_once_and_its_result_reports_the_edit(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    await harness.open_chat().decide(question.approve({"to": "ann", "cents": 9}))
    result = await harness.open_chat().resume()
    assert harness.effects == [("pay", "ann", 9)]
    assert 'changed the arguments to {"to":"ann","cents":9' in get_tool_results(result)[0].content


@pytest.mark.parametrize("cents", ["nine", float("nan")])
async def test_an_invalid_edit_is_refused_and_the_question_stays_open(harness, cents):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    with pytest.raises(DecisionError):
        await harness.open_chat().decide(question.approve({"to": "ann", "cents": cents}))
    assert (await harness.open_chat().resume()).pending_approvals == [question]


async def test_an_edit_cannot_bypass_a_deny_rule_that_is_added_after_it(harness):
    chat = harness.script_chat(ANN)
    (question,) = await run_until_paused(chat)
    await chat.decide(question.approve({"to": "eve", "cents": 9}))
    result = await harness.open_chat(rules=Rules(deny=["pay(eve)"])).resume()
    assert get_outcomes(result) == ["denied"] and harness.effects == []


async def test_an_edit_that_matches_another_ask_rule_needs_approval_again(harness):
    rules = Rules(ask=[Rule("pay", where={"cents": Between(1000)})])
    (question,) = await run_until_paused(harness.script_chat(ANN, rules=rules))
    result = await harness.open_chat().resume(question.approve({"to": "ann", "cents": 9000}))
    (again,) = result.pending_approvals
    assert again.args["cents"] == 9000 and "rule" in again.causes and harness.effects == []
    result = await harness.open_chat().resume(again.approve())
    assert (
        harness.effects == [("pay", "ann", 9000)]
        and "changed" in get_tool_results(result)[0].content
    )


async def test_an_edit_that_a_hook_rewrites_is_shown_again(harness):
    cap = Hook("before_tool", lambda hook_input: HookResult(args=hook_input.args | {"cents": 50}))
    (question,) = await run_until_paused(harness.script_chat(ANN, hooks=[cap]))
    result = await harness.open_chat().resume(question.approve({"to": "bob", "cents": 70}))
    assert result.pending_approvals[0].args == {"to": "bob", "cents": 50, "memo": ""}
    assert harness.effects == []


async def test_a_decider_and_a_hook_cannot_rewrite_a_call_indefinitely(harness):
    cap = Hook("before_tool", lambda hook_input: HookResult(args=hook_input.args | {"cents": 50}))
    chat = harness.script_chat(
        ANN, hooks=[cap], decider=lambda question: question.approve(question.args | {"cents": 70})
    )
    assert get_outcomes(await chat.run("Go.")) == ["denied"] and harness.effects == []


@pytest.mark.parametrize("after_commit", [False, True])
@pytest.mark.parametrize("commit", [1, 2, 3])
async def test_a_crash_never_turns_an_edit_into_the_original_or_two_runs(
    harness, commit, after_commit
):
    (question,) = await run_until_paused(harness.script_chat(ANN))
    edit = question.approve({"to": "ann", "cents": 9})
    store = CrashingStore(
        harness.path, lambda number, _: number == commit, after_commit=after_commit
    )
    with pytest.raises(SimulatedCrash):
        await harness.open_chat(store=store).resume(edit)
    result = await harness.open_chat().resume(edit)
    for unknown_outcome in result.unknown_outcomes:
        assert unknown_outcome.args["cents"] == 9
        result = await harness.open_chat().resume(
            unknown_outcome.settle("paid") if harness.effects else unknown_outcome.retry()
        )
    assert result.status == "completed" and harness.effects == [("pay", "ann", 9)]


# Expiry and notification.


async def test_an_expired_question_cannot_be_approved_and_recovery_denies_it(
    harness, advance_clock
):
    (question,) = await run_until_paused(harness.script_chat(ANN, approval_ttl=3600))
    assert await harness.create_agent().recover() == []
    advance_clock(3601)
    with pytest.raises(DecisionError, match="expired"):
        await harness.open_chat().decide(question.approve())
    (result,) = await harness.create_agent().recover()
    assert get_outcomes(result) == ["denied"] and "in time" in get_tool_results(result)[0].content


async def test_a_decision_posted_before_the_deadline_applies_when_read_after_it(
    harness, advance_clock
):
    (question,) = await run_until_paused(harness.script_chat(ANN, approval_ttl=3600))
    await harness.open_chat().decide(question.approve())
    advance_clock(7200)
    assert get_outcomes(await harness.open_chat().resume()) == ["ran"]


async def test_on_pause_runs_once_after_a_crash_before_the_notification(harness):
    notifications = []
    harness.script_chat(
        ANN, on_pause=lambda result: notifications.append(result.pending_approvals[0].tool)
    )
    store = CrashingStore(
        harness.path,
        lambda _, batch: any(type(record) is records.Paused for record in batch),
        after_commit=True,
    )
    with pytest.raises(SimulatedCrash):
        await harness.open_chat(store=store).run("Go.")
    assert notifications == []
    await harness.create_agent().recover()
    await harness.create_agent().recover()
    assert notifications == ["pay"]


async def test_a_failed_on_pause_callback_is_retried(harness):
    notifications = []
    await run_until_paused(harness.script_chat(ANN, on_pause=lambda result: 1 / 0))
    await harness.create_agent(on_pause=notifications.append).recover()
    assert [result.status for result in notifications] == ["paused"]


# Deciders.


@pytest.mark.parametrize(("mode", "outcome"), [("allow-all", "ran"), ("deny-all", "denied")])
async def test_the_decision_of_a_mode_is_recorded(harness, mode, outcome):
    assert get_outcomes(await harness.script_chat(ANN, decider=mode).run("Go.")) == [outcome]
    assert [decided.decision.by for decided in await harness.read_records(records.Decided)] == [
        f"mode {mode}"
    ]


async def test_accept_edits_approves_only_routine_local_writes(harness):
    @tool(
        needs={"local-write"},
        assess=lambda args: Assessment(question="Edit?", sensitive=args["path"] == "config"),
    )
    async def edit(path: str) -> None:
        harness.effects.append(path)

    batch = [*(call("edit", path=path) for path in ("a", "config", "ruled")), ANN]
    rules, tools = Rules(ask=["edit(ruled)"]), [edit, *harness.tools]
    pending = await run_until_paused(
        harness.script_chat(batch, tools=tools, rules=rules, decider="accept-edits")
    )
    assert [question.args.get("path") for question in pending] == ["config", "ruled", None]
    assert harness.effects == ["a"]


@pytest.mark.parametrize(
    "decider",
    [
        lambda question: None,
        lambda question: 1 / 0,
        lambda question: True,
        lambda question: Approve("q_other"),
    ],
)
async def test_the_turn_pauses_if_the_decider_fails_or_returns_none(harness, decider):
    await run_until_paused(harness.script_chat(ANN, decider=decider))
    assert harness.effects == []


def test_an_unknown_mode_is_refused(harness):
    with pytest.raises(UsageError, match="accept-edits"):
        harness.create_agent(decider="yes")


async def test_no_decider_or_remembered_approval_covers_a_write_with_unknown_outcome(harness):
    @tool(approval=True)
    async def pay(to: str, cents: int) -> None:
        harness.effects.append(to)
        raise KeyError

    chat = harness.script_chat(
        ANN, ANN, tools=[pay], decider=lambda question: question.approve(remember="tool")
    )
    (question,) = await run_until_paused(chat)
    assert question.causes == ("doubt",) and harness.effects == ["ann"]


# Remembered approvals.


@pytest.mark.parametrize(("scope", "payment_count"), [("arguments", 2), ("tool", 3)])
async def test_a_remembered_approval_covers_only_its_scope(harness, scope, payment_count):
    (question,) = await run_until_paused(harness.script_chat(ANN, "Done.", ANN, BOB))
    await harness.open_chat().resume(question.approve(remember=scope))
    await harness.open_chat().run("More.")
    assert len(harness.effects) == payment_count


async def test_a_remembered_approval_does_not_apply_to_forks_or_other_conversations(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN, "Done.", ANN, ANN))
    await harness.open_chat().resume(question.approve(remember="tool"))
    await run_until_paused(await harness.open_chat().fork("copy"))
    await run_until_paused(harness.open_chat("other"))


async def test_a_remembered_approval_does_not_cover_later_taint(harness):
    (question,) = await run_until_paused(harness.script_chat(ANN, FETCH, BOB))
    result = await harness.open_chat().resume(question.approve(remember="tool"))
    assert "capability" in result.pending_approvals[0].causes


async def test_a_remembered_approval_for_one_ask_rule_does_not_cover_another(harness):
    sends = [call("send", to=to) for to in ("a1", "a2", "b1")]
    (question,) = await run_until_paused(
        harness.script_chat(*sends, rules=Rules(ask=["send(a*)", "send(b*)"]))
    )
    result = await harness.open_chat().resume(question.approve(remember="tool"))
    assert result.pending_approvals[0].args["to"] == "b1" and len(harness.effects) == 2


# Call signatures.


@pytest.fixture
def put(harness):
    @tool(approval=True)
    async def put(value: Any, other: Any = None) -> None:
        harness.effects.append(value)

    return put


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ('{"value":{"a":1,"b":[2]},"other":0}', '{ "other":-0.0, "value":{"b":[2e0],"a":1.0} }', 1),
        ('{"value":"é"}', '{"value":"\\u00e9","other":null}', 1),
        ('{"value":9007199254740992}', '{"value":9007199254740993}', 0),
        (f'{{"value":{10**30}}}', f'{{"value":{10**30 + 1}}}', 0),
        ('{"value":1}', '{"value":true}', 0),
    ],
)
async def test_call_signatures_compare_arguments_by_value(harness, put, first, second, is_same):
    (question,) = await run_until_paused(
        harness.script_chat(
            build_raw_call("put", first), build_raw_call("put", second), tools=[put]
        )
    )
    result = await harness.open_chat().resume(question.deny())
    assert result.status == ("completed" if is_same else "paused")


async def test_a_large_integer_runs_as_it_was_approved(harness, put):
    (question,) = await run_until_paused(
        harness.script_chat(call("put", value=10**30 + 1), tools=[put])
    )
    await harness.open_chat().resume(question.approve())
    assert harness.effects == [10**30 + 1]


async def test_duplicate_keys_and_nan_fail_validation_before_any_approval(harness, put):
    invalid_arguments = [
        '{"value":1,"value":2}',
        '{"value":{"a":1,"a":2}}',
        '{"value":NaN}',
        '{"value":1e999}',
    ]
    result = await harness.script_chat(
        [build_raw_call("put", text) for text in invalid_arguments], tools=[put]
    ).run("Go.")
    assert get_outcomes(result) == ["failed"] * 4 and result.status == "completed"
