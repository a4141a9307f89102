from ag_ui.core import Event
from pydantic import TypeAdapter
from support.http_server import iterate_events
from support.service_agent import read_effects

from turnkeep import Agent
from turnkeep.errors import ModelError
from turnkeep.testing import ScriptedModel

_EVENT_ADAPTER = TypeAdapter(Event)


async def post_run(api, text, **fields):
    """Post an AG-UI run with the user message `text`, and return its validated events."""
    messages = [{"id": "m1", "role": "user", "content": text}]
    body = {"threadId": "t", "runId": "r", "messages": messages} | fields
    response = (await api.post("/ag-ui", json=body)).raise_for_status()
    return [_EVENT_ADAPTER.validate_python(event) async for event in iterate_events(response)]


async def test_a_repeated_run_starts_no_second_turn_and_restores_the_messages(api, tmp_path):
    first = await post_run(api, "wire")
    repeated = await post_run(api, "wire")
    (interrupt,) = first[-1].outcome.interrupts
    assert repeated[-1] == first[-1] and interrupt.reason == "turnkeep:unknown_outcome"
    answer = {"interruptId": interrupt.id, "status": "resolved", "payload": {"result": "Arrived."}}
    assert (await post_run(api, "wire", resume=[answer]))[-1].outcome.type == "success"
    *_, snapshot, _ = await post_run(api, "wire")
    assert [message.role for message in snapshot.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert snapshot.messages[0].id == "m1" and read_effects(tmp_path) == [["wire"]]


async def test_a_burst_of_text_arrives_whole_in_one_message(api):
    text = "".join(f"{n} " for n in range(500))
    _, start_service, *content, end, finished = await post_run(api, f"say {text}")
    assert "".join(event.delta for event in content) == text == finished.result
    assert {event.message_id for event in (*content, end)} == {start_service.message_id}


async def test_only_a_valid_approval_payload_approves(api, tmp_path):
    (interrupt,) = (await post_run(api, "refund A 1"))[-1].outcome.interrupts
    for payload in (None, {}, {"approved": "no"}, {"approved": True, "args": {"cents": 0}}):
        answer = {"interruptId": interrupt.id, "status": "resolved", "payload": payload}
        body = {"threadId": "t", "runId": "r", "messages": [], "resume": [answer]}
        assert (await api.post("/ag-ui", json=body)).status_code == 422
    final_events = await post_run(
        api, "refund A 1", resume=[{"interruptId": interrupt.id, "status": "cancelled"}]
    )
    assert final_events[-1].result == "The last call denied." and not read_effects(tmp_path)


async def test_a_failed_turn_is_a_run_error_and_can_be_resumed(start_service):
    agent = Agent(ScriptedModel(ModelError("No credit.", "quota"), "Hello."))
    api = await start_service(agent, ephemeral=True)
    error = (await post_run(api, "hi"))[-1]
    assert (error.type, error.code) == ("RUN_ERROR", "failed") and "No credit" in error.message
    assert (await api.post("/conversations/t/resume")).status_code == 202
    assert (await post_run(api, "hi"))[-1].result == "Hello."


async def test_the_result_of_a_denied_call_omits_the_instructions_to_the_model(api):
    (interrupt,) = (await post_run(api, "refund A 1"))[-1].outcome.interrupts
    payload = {"approved": False, "reason": "Suspected fraud."}
    answer = {"interruptId": interrupt.id, "status": "resolved", "payload": payload}
    events = await post_run(api, "refund A 1", resume=[answer])
    results = [event.content for event in events if event.type == "TOOL_CALL_RESULT"]
    *_, snapshot, _ = await post_run(api, "refund A 1")
    results += [message.content for message in snapshot.messages if message.role == "tool"]
    assert results == ["The call was denied, and did not run."] * 2
