"""What the service tells those who decide: the question, its outcome, and a lost race."""

import asyncio

import pytest
from support.http_server import run_serve_command
from support.service_agent import build_support_agent, read_effects
from support.waiting_agent import build_waiting_agent

from turnkeep import Rule, Rules
from turnkeep.patterns import Between


async def load_question(api, question_id, conversation_id="t", **params):
    path = f"/conversations/{conversation_id}/question"
    return await api.get_json(path, question_id=question_id, **params)


async def post_decision(api, question, decision_type, *, path="t/decisions?owner=", **fields):
    body = {"type": decision_type, "id": question["id"], **fields}
    return await api.post(f"/conversations/{path}", json=body)


async def test_a_question_has_its_own_request_and_later_its_decision_and_outcome(api):
    await api.run_turn("t", "say hello")
    (question,) = (await api.run_turn("t", "refund A 500"))["pending_approvals"]
    view = await load_question(api, question["id"])
    assert (view["request"], view["requested_by"]) == ("refund A 500", "operator")
    assert view["parameters"]["properties"]["cents"]["type"] == "integer"
    assert (view["actions"], view["progress"]) == (["approve", "edit", "deny"], None)

    args = {"order": "A", "cents": 5}
    await post_decision(api, question, "approve", path="t/decisions?wait=true", args=args)
    await api.run_turn("t", "say bye")
    view = await load_question(api, question["id"])
    assert [(item["by"], item["args"]) for item in view["decisions"]] == [("operator", args)]
    assert view["progress"].items() >= {"status": "ran", "args": args}.items()
    assert (view["request"], view["actions"]) == ("refund A 500", [])
    assert (await api.get("/conversations/t/question?question_id=q")).status_code == 404


@pytest.mark.parametrize(
    ("first", "second_type", "expected_message"),
    [
        ({"decision_type": "deny"}, "deny", "operator has already denied this call."),
        ({"decision_type": "approve"}, "approve", "operator has already approved this call."),
        ({"decision_type": "approve", "args": {"order": "B", "cents": 2}}, "deny", '"cents":2'),
    ],
)
async def test_the_second_person_is_told_who_decided_what(
    api, first, second_type, expected_message
):
    (question,) = (await api.run_turn("t", "refund A 1"))["pending_approvals"]
    for _ in range(2):  # The same person's repeat succeeds.
        assert (await post_decision(api, question, **first)).status_code == 202
    response = await post_decision(api.authenticate_as("approver"), question, second_type)
    assert response.status_code == 409 and expected_message in response.json()["message"]


async def test_a_refused_edit_and_a_blank_settlement_spend_no_question(start_service, tmp_path):
    rules = Rules(deny=[Rule("refund", where={"cents": Between(1000)})])
    api = await start_service(build_support_agent(tmp_path, rules=rules))
    (question,) = (await api.run_turn("t", "refund A 1"))["pending_approvals"]
    response = await post_decision(api, question, "approve", args={"order": "A", "cents": 5000})
    assert response.status_code == 409 and "denies these arguments" in response.text
    (outcome,) = (await api.run_turn("w", "wire"))["unknown_outcomes"]
    response = await post_decision(api, outcome, "settle", path="w/decisions", result=" ")
    assert response.status_code == 422
    assert len((await api.get_json("/inbox"))["items"]) == 2


async def test_actions_follow_the_role_and_the_votes(start_service, tmp_path):
    api = await start_service(build_waiting_agent(tmp_path))
    (question,) = (await api.run_turn("t", "pay"))["pending_approvals"]
    await post_decision(api, question, "approve")
    for name, expected_actions in [
        ("operator", ["edit", "deny"]),
        ("reader", []),
        ("approver", ["approve", "edit", "deny"]),
    ]:
        view = await load_question(api.authenticate_as(name), question["id"], owner="")
        assert view["actions"] == expected_actions
        assert [item["by"] for item in view["decisions"]] == ["operator"]


async def test_an_earlier_vote_does_not_make_a_lost_denial_succeed(start_service, tmp_path):
    api = await start_service(build_waiting_agent(tmp_path))
    (question,) = (await api.run_turn("t", "pay"))["pending_approvals"]
    await post_decision(api, question, "approve")
    await post_decision(api.authenticate_as("approver"), question, "deny")
    response = await post_decision(api.authenticate_as("operator"), question, "deny")
    assert response.status_code == 409 and "approver has already denied" in response.text


async def test_the_inbox_sorts_searches_and_separates_automatic_waits(start_service, tmp_path):
    api = await start_service(build_waiting_agent(tmp_path))
    for index, text in enumerate(["pay", "sleep", "order", "transfer"]):
        await api.run_turn(f"c{index}", text)
    for params, expected_ids in [
        ({"sort": "least_recently_updated"}, ["c0", "c2"]),
        ({"search": "ORDER"}, ["c2"]),
        ({"automatic": True}, ["c3", "c1"]),
    ]:
        items = (await api.get_json("/inbox", **params))["items"]
        assert [item["id"] for item in items] == expected_ids


async def test_resume_can_wait_for_the_result(start_service, tmp_path):
    agent = build_support_agent(tmp_path)
    api = await start_service(agent)
    await api.run_turn("t", "refund A 1")
    await agent.conversation("submitted").submit("say again")
    for conversation_id, expected_status in [("t", "paused"), ("submitted", "completed")]:
        response = await api.post(f"/conversations/{conversation_id}/resume?wait=true")
        assert response.json()["status"] == expected_status


@pytest.mark.services
async def test_two_servers_racing_on_one_decision_give_one_effect_and_truthful_answers(
    exit_stack, connect_client, tmp_path, database
):
    options = ["--store", database, "--authenticator", "support.service_agent:authenticate_by_name"]
    links = [
        exit_stack.enter_context(run_serve_command(tmp_path, *options, token=""))[1]
        for _ in range(2)
    ]
    first_api, second_api = [await connect_client(link) for link in links]
    apis_by_name = {"operator": first_api, "approver": second_api.authenticate_as("approver")}
    expected_effects = []
    for index in range(30):
        order, path = f"A{index}", f"c{index}/decisions?owner="
        result = await first_api.run_turn(f"c{index}", f"refund {order} 1")
        (question,) = result["pending_approvals"]
        alternatives = [
            {"decision_type": "approve"},
            {"decision_type": "approve", "args": {"order": order, "cents": 2}},
            {"decision_type": "deny"},
        ]
        decisions = {"operator": alternatives[index % 3], "approver": alternatives[index // 3 % 3]}
        responses = await asyncio.gather(
            *(
                post_decision(api, question, path=path, **decisions[name])
                for name, api in apis_by_name.items()
            )
        )
        statuses = [response.status_code for response in responses]
        assert sorted(statuses) == [202, 409]
        winner = list(apis_by_name)[statuses.index(202)]
        assert responses[statuses.index(409)].json()["message"].startswith(f"{winner} has already")
        is_approved = decisions[winner]["decision_type"] == "approve"
        if is_approved:
            expected_effects.append(["refund", order, 2 if "args" in decisions[winner] else 1])
        await post_decision(
            apis_by_name[winner], question, path=f"{path}&wait=true", **decisions[winner]
        )
        for api in apis_by_name.values():
            view = await load_question(api, question["id"], f"c{index}", owner="")
            assert [item["by"] for item in view["decisions"]] == [winner]
            assert view["progress"]["status"] == ("ran" if is_approved else "denied")
    assert read_effects(tmp_path) == expected_effects


async def test_a_steering_message_is_attributed_to_its_author(start_service, tmp_path):
    agent = build_support_agent(tmp_path)
    api = await start_service(agent)
    (question,) = (await api.run_turn("t", "refund A 1"))["pending_approvals"]
    await agent.conversation("t").steer("refund B 2", by="bob")
    response = await post_decision(api, question, "deny", path="t/decisions?wait=true")
    view = await load_question(api, response.json()["pending_approvals"][0]["id"])
    assert (view["request"], view["requested_by"]) == ("refund B 2", "bob")


async def test_a_question_reports_an_edit_and_the_vote_that_it_voided(start_service, tmp_path):
    api = await start_service(build_waiting_agent(tmp_path))
    (question,) = (await api.run_turn("t", "pay"))["pending_approvals"]
    await post_decision(api, question, "approve")
    path = "t/decisions?owner=&wait=true"
    api.authenticate_as("approver")
    response = await post_decision(api, question, "approve", path=path, args={"cents": 4000})
    view = await load_question(api, response.json()["pending_approvals"][0]["id"], owner="")
    (earlier,) = view["earlier_approvals"]
    assert (earlier["is_same_call"], earlier["args"]) == (True, question["args"])
    assert [item["by"] for item in earlier["decisions"]] == ["operator", "approver"]

    node = (await api.get_json("/conversations/t/timeline", owner="", parent=1))["nodes"][-1]
    assert node["tags"] == ["voided approval by operator", "approved by approver", "edited"]
    details = await api.get_json("/conversations/t/timeline/details", owner="", node=node["id"])
    sections = {section["title"]: section["value"] for section in details["sections"]}
    assert sections["Arguments"] == {"cents": 4000} != sections["Superseded arguments"]
