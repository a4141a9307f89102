import asyncio
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import workload
from support.crash_store import CrashingStore, SimulatedCrash
from support.ram_directory import create_ram_directory
from support.wait_workload import WaitWorkload
from support.workflow_workload import WorkflowWorkload

from turnkeep import Agent, Reconciled, ToolContext, tool
from turnkeep.errors import AmbiguousResume, ConversationBusy
from turnkeep.journal import records
from turnkeep.testing import ScriptedModel, call


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("workload_type", "min_commit_count"),
    [(workload.Workload, 30), (WaitWorkload, 20), (WorkflowWorkload, 15)],
)
async def test_a_crash_at_every_commit_repeats_no_write_and_no_finished_work(
    workload_type, min_commit_count, after
):
    for boundary in itertools.count(1):
        with create_ram_directory() as directory:
            crash_workload = workload_type(Path(directory))
            store = CrashingStore(
                Path(directory, "journal.db"), lambda n, _, at=boundary: n == at, after_commit=after
            )
            try:
                async with store:
                    await crash_workload.run(store)
                break
            except SimulatedCrash:
                pass
            await crash_workload.finish_and_check()
    assert boundary > min_commit_count


@pytest.mark.parametrize("kill_count", [10, pytest.param(30, marks=pytest.mark.services)])
def test_sigkill_at_random_moments_repeats_no_write(tmp_path, kill_count):
    process = subprocess.run(
        [sys.executable, workload.__file__, tmp_path, str(kill_count)],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(f"{kill_count} kills")


def has_tool_finished(_, batch):
    return any(isinstance(record, records.ToolFinished) for record in batch)


async def crash_during_call(path, tool_under_test, *batch):
    """Create a journal in which the first call has started and has no result."""
    async with CrashingStore(path, has_tool_finished, after_commit=False) as store:
        model = ScriptedModel(list(batch) or call(tool_under_test.name))
        with pytest.raises(SimulatedCrash):
            await Agent(model, tools=[tool_under_test], store=store).conversation("c").run("go")


def make_recording_tool(effect, **options):
    keys = []

    @tool(effect=effect, name="act", **options)
    async def act(context: ToolContext, n: int = 0):
        keys.append(context.idempotency_key)
        return "acted"

    return act, keys


def reopen_conversation(path, tool_under_test, *script):
    model = ScriptedModel(*script, then="done")
    return Agent(model, tools=[tool_under_test], store=path).conversation("c"), model


@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_read_and_idempotent_calls_rerun_with_the_same_idempotency_key(tmp_path, effect):
    act, keys = make_recording_tool(effect)
    await crash_during_call(tmp_path / "db", act)
    conversation, _ = reopen_conversation(tmp_path / "db", act)
    assert (await conversation.resume()).output == "done"
    assert keys == [keys[0], keys[0]]


async def test_interrupted_write_pauses_until_it_is_settled(tmp_path):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act)
    conversation, model = reopen_conversation(tmp_path / "db", act)
    paused = await conversation.resume()
    (unknown,) = paused.unknown_outcomes
    assert (paused.status, unknown.args, unknown.idempotency_key) == ("paused", {"n": 0}, keys[0])
    assert (await conversation.resume()).unknown_outcomes == [unknown]
    assert model.requests == []

    assert (await conversation.resume([unknown.settle({"id": 7})])).output == "done"
    assert model.requests[0].messages[-1].tool_results[0].content == '{"id":7}'
    assert len(keys) == 1


async def test_retry_decision_reruns_the_write_exactly_once(tmp_path):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act)
    conversation, _ = reopen_conversation(tmp_path / "db", act)
    retry = (await conversation.resume()).unknown_outcomes[0].retry()
    await conversation.resume([retry])
    await conversation.resume([retry])
    assert keys == [keys[0], keys[0]]


async def test_unattended_resume_reports_the_unknown_outcome_and_denies_a_repeat(tmp_path):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act)
    conversation, _ = reopen_conversation(tmp_path / "db", act, call("act", n=0.0))
    result = await conversation.resume(unattended=True)
    outcomes = [r.outcome for message in result.messages for r in message.tool_results]
    assert (result.status, outcomes, len(keys)) == ("completed", ["unknown", "denied"], 1)


async def test_call_with_unknown_outcome_needs_approval_in_later_turns_in_any_mode(tmp_path):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act)
    model = ScriptedModel(call("act"), "no", call("act"), "yes")
    agent = Agent(model, tools=[act], store=tmp_path / "db", decider="allow-all")
    conversation = agent.conversation("c")
    paused = await conversation.run("again", supersede=True)
    assert paused.pending_approvals[0].causes == ("doubt",)
    await conversation.resume([paused.pending_approvals[0].deny()])

    (unknown,) = await conversation.unsettled()
    await conversation.decide(unknown.retry())
    assert (await conversation.run("now it is safe")).output == "yes"
    assert len(keys) == 2


@pytest.mark.parametrize(("recorded", "current"), [("write", "read"), ("read", "write")])
async def test_the_stricter_of_the_recorded_and_the_current_effect_applies(
    tmp_path, recorded, current
):
    await crash_during_call(tmp_path / "db", make_recording_tool(recorded)[0])
    act, keys = make_recording_tool(current)
    conversation, _ = reopen_conversation(tmp_path / "db", act)
    assert ((await conversation.resume()).status, keys) == ("paused", [])


async def test_rerun_uses_the_recorded_default_argument(tmp_path):
    await crash_during_call(tmp_path / "db", make_recording_tool("idempotent")[0])
    seen = []

    @tool(effect="idempotent")
    def act(n: int = 5):
        seen.append(n)

    await reopen_conversation(tmp_path / "db", act)[0].resume()
    assert seen == [0]


def raise_os_error(n=0):
    raise OSError("cannot tell")


@pytest.mark.parametrize(
    ("reconcile", "status"),
    [
        (lambda n=0: Reconciled.done("found it"), "completed"),
        (lambda n=0: Reconciled.unknown(), "paused"),
        (lambda n=0: None, "paused"),
        (raise_os_error, "paused"),
    ],
)
async def test_turn_pauses_unless_reconcile_returns_a_definite_result(tmp_path, reconcile, status):
    act, keys = make_recording_tool("write", reconcile=reconcile)
    await crash_during_call(tmp_path / "db", act)
    assert (await reopen_conversation(tmp_path / "db", act)[0].resume()).status == status
    assert len(keys) == 1


HANGING_WRITE_SCRIPT = """
import sys, time
from turnkeep import Agent
from turnkeep.testing import ScriptedModel, call

def act(n: int = 0):
    print("inside", flush=True)
    time.sleep(600)

chat = Agent(ScriptedModel(call("act")), tools=[act], store=sys.argv[1]).conversation("c")
try:
    chat.run_sync("go")
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def hung_process(tmp_path):
    command = [sys.executable, "-c", HANGING_WRITE_SCRIPT, tmp_path / "db"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"inside\n"
        yield process
        process.kill()


async def test_process_exit_releases_the_claim_and_permits_a_rerun_after_not_done(
    tmp_path, hung_process
):
    act, keys = make_recording_tool("write", reconcile=lambda n: Reconciled.not_done())
    conversation, _ = reopen_conversation(tmp_path / "db", act)
    with pytest.raises(ConversationBusy):
        await conversation.resume()
    assert await conversation.agent.recover() == []
    hung_process.kill()
    hung_process.wait()
    assert [result.output for result in await conversation.agent.recover()] == ["done"]
    assert len(keys) == 1


async def test_not_done_permits_no_rerun_while_the_first_attempt_may_be_running(
    tmp_path, hung_process
):
    hung_process.send_signal(signal.SIGINT)
    assert hung_process.stdout.readline() == b"interrupted\n"
    act, keys = make_recording_tool("write", reconcile=lambda n: Reconciled.not_done())
    result = await reopen_conversation(tmp_path / "db", act)[0].resume()
    assert "may still be running" in result.unknown_outcomes[0].reason
    assert keys == []


async def test_automatic_recovery_stops_after_repeated_crashes(tmp_path):
    act, keys = make_recording_tool("read")
    await crash_during_call(tmp_path / "db", act)
    for _ in range(5):
        async with CrashingStore(tmp_path / "db", has_tool_finished, after_commit=False) as store:
            assert await Agent(ScriptedModel(), tools=[act], store=store).recover() == []
    assert len(keys) == 1 + 3
    assert (await reopen_conversation(tmp_path / "db", act)[0].resume()).output == "done"


async def test_recovery_skips_the_turn_of_an_agent_with_another_name(tmp_path):
    await crash_during_call(tmp_path / "db", make_recording_tool("read")[0])
    assert await Agent(ScriptedModel(), name="other", store=tmp_path / "db").recover() == []


async def test_strict_resume_raises_and_names_the_in_flight_call(tmp_path):
    act, keys = make_recording_tool("read")
    await crash_during_call(tmp_path / "db", act)
    with pytest.raises(AmbiguousResume, match="of act"):
        await reopen_conversation(tmp_path / "db", act)[0].resume(strict=True)
    assert len(keys) == 1


async def test_a_tool_does_not_run_when_its_start_cannot_be_recorded(tmp_path):
    act, keys = make_recording_tool("write")

    def has_tool_started(_, batch):
        return any(isinstance(record, records.ToolStarted) for record in batch)

    async with CrashingStore(tmp_path / "db", has_tool_started, after_commit=False) as store:
        with pytest.raises(SimulatedCrash):
            await Agent(ScriptedModel(call("act")), tools=[act], store=store).run("go")
    await asyncio.sleep(0)
    assert keys == []


async def test_fork_of_an_interrupted_turn_inherits_the_unknown_outcome(tmp_path):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act, call("act"), call("act", n=1))
    conversation, _ = reopen_conversation(tmp_path / "db", act, call("act"))
    fork = await conversation.fork()
    closed = await fork.resume()
    outcomes = [r.outcome for message in closed.messages for r in message.tool_results]
    assert (closed.status, outcomes) == ("cancelled", ["unknown", "not_started"])
    assert (await fork.run("again")).status == "paused"
    assert len(keys) == 1


@pytest.mark.parametrize("blocked_by", ["cancel", "filter"])
async def test_a_retry_that_never_starts_leaves_the_outcome_unknown(tmp_path, blocked_by):
    act, keys = make_recording_tool("write")
    await crash_during_call(tmp_path / "db", act)
    conversation, _ = reopen_conversation(tmp_path / "db", act)
    await conversation.decide((await conversation.resume()).unknown_outcomes[0].retry())
    if blocked_by == "cancel":
        await conversation.cancel()
    result = await conversation.resume(allowed_tools=[])
    assert result.messages[2].tool_results[0].outcome == "unknown"
    assert (len(await conversation.unsettled()), len(keys)) == (1, 1)


async def test_cancelled_coroutine_does_not_permit_a_rerun_after_not_done(tmp_path):
    started = asyncio.Event()

    @tool(reconcile=lambda: Reconciled.not_done())
    async def act():
        assert not started.is_set()
        started.set()
        await asyncio.Event().wait()

    async with Agent(ScriptedModel(call("act")), tools=[act], store=tmp_path / "db") as agent:
        turn = asyncio.create_task(agent.conversation("c").run("go"))
        await started.wait()
        turn.cancel()
        await asyncio.wait([turn])
    result = await reopen_conversation(tmp_path / "db", act)[0].resume()
    assert "may still be running" in result.unknown_outcomes[0].reason
