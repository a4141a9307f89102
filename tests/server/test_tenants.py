"""Roles that are scoped to owners, `decides_own=False`, and approval by the requester."""

import re
from datetime import timedelta

import pytest
from support.service_agent import build_support_agent, read_effects

from turnkeep import Grant
from turnkeep.errors import UsageError
from turnkeep.server import Principal

PRINCIPALS = [
    Principal("operator", owner="", roles=["admin"]),
    Principal("manager", roles={"admin": ["acme"], "reader": ["globex"]}),
    Principal("auditor", owner="initech", roles={"reader": ["acme"]}),
    Principal("clerk", roles=["admin", "approver"], decides_own=False),
]
OWNERS = ("acme", "globex", "initech")


@pytest.fixture
def start_tenant_service(start_service, tmp_path):
    def authenticate(request):
        name = request.headers["authorization"].partition("the-token-of-")[2] or "operator"
        return next(principal for principal in PRINCIPALS if principal.name == name)

    return lambda agent=None: start_service(agent, authenticate=authenticate)


async def request_refund(api, owner):
    """Start a refund in the conversation `t` of `owner`, and return the body that approves it."""
    path = f"/conversations/t/messages?wait=true&owner={owner}"
    (question,) = (await api.post(path, json={"text": "refund A 1"})).json()["pending_approvals"]
    return {"type": "approve", "id": question["id"]}


async def test_a_scoped_role_reaches_only_its_owners(start_tenant_service, tmp_path):
    agent = build_support_agent(tmp_path)
    api = await start_tenant_service(agent)
    approvals, grants = {}, {}
    for owner in OWNERS:
        approvals[owner] = await request_refund(api, owner)
        grants[owner] = Grant.new("wire", where={}, owner=owner, expires_in=timedelta(days=1))
        await agent.store.add_grant(grants[owner])
    api.authenticate_as("manager")
    for path in ("/conversations", "/conversations?search=refund", "/inbox", "/grants"):
        assert set(re.findall("|".join(OWNERS), (await api.get(path)).text)) == {"acme", "globex"}
    statuses = {
        owner: [
            response.status_code
            for response in [
                await api.post(f"/conversations/t/decisions?owner={owner}", json=approvals[owner]),
                await api.delete(f"/grants/{grants[owner].id}"),
                await api.post("/erase", json={"owner": owner, "dry_run": True}),
                await api.post("/prune", json={"owner": owner, "older_than_days": 9}),
            ]
        ]
        for owner in OWNERS[1:]
    }
    assert statuses == {"globex": [403] * 4, "initech": [403, 404, 403, 403]}
    for path, body, expected_status in [
        ("/conversations/t/decisions?owner=acme&wait=true", approvals["acme"], 200),
        ("/prune", {"owner": "acme", "older_than_days": 9}, 200),
        ("/prune", {"older_than_days": 9}, 403),
        ("/backup", None, 403),
        ("/conversations?owner=acme", {"text": "say hi", "context": {"account": 2}}, 403),
    ]:
        assert (await api.post(path, json=body)).status_code == expected_status, path
    assert read_effects(tmp_path) == [["refund", "A", 1]]


async def test_every_operation_with_an_owner_refuses_one_outside_the_scope(start_tenant_service):
    api = await start_tenant_service()
    approval = await request_refund(api, "initech")
    paths = (await api.get_json("/openapi.json"))["paths"]
    api.authenticate_as("manager")
    message = {
        "id": "m",
        "role": "user",
        "content": "hi",
        "parts": [{"type": "text", "text": "hi"}],
    }
    body = {"id": "t", "threadId": "t", "runId": "r", "messages": [message]}
    statuses = {}
    for template, operations in paths.items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", ())
            if any(parameter["name"] == "owner" for parameter in parameters):
                path = re.sub(r"\{\w+\}", "1", template.replace("{id}", "t")).removeprefix("/api")
                params = {item["name"]: 1 for item in parameters if item.get("required")}
                params |= {"owner": "initech", "question_id": approval["id"]}
                response = await api.request(method, path, params=params, json=body)
                statuses[method, template] = response.status_code
    assert len(statuses) > 12 and set(statuses.values()) == {403}, statuses


async def test_internals_are_shown_only_for_the_owners_of_a_role(start_tenant_service):
    api = await start_tenant_service()
    for owner, expected in [("acme", True), ("initech", False)]:
        await request_refund(api.authenticate_as("operator"), owner)
        path = f"/conversations/t/events?follow=false&owner={owner}"
        response = await api.authenticate_as("auditor").get(path)
        assert ("Secret instructions" in response.raise_for_status().text) == expected


@pytest.mark.parametrize(
    ("requester", "owner", "expected_status"),
    [("operator", "clerk", 403), ("clerk", "acme", 403), ("operator", "acme", 202)],
)
async def test_decides_own_holds_whatever_the_roles(
    start_tenant_service, requester, owner, expected_status
):
    api = await start_tenant_service()
    approval = await request_refund(api.authenticate_as(requester), owner)
    api.authenticate_as("clerk")
    view = await api.get_json("/conversations/t/question", owner=owner, question_id=approval["id"])
    assert bool(view["actions"]) == (expected_status == 202)
    response = await api.post(f"/conversations/t/decisions?owner={owner}", json=approval)
    assert response.status_code == expected_status


async def test_the_requester_is_the_authenticated_principal(start_tenant_service, tmp_path):
    api = await start_tenant_service(build_support_agent(tmp_path, allow_self_approval=False))
    approval = await request_refund(api, "acme")
    view = await api.get_json("/conversations/t/question", owner="acme", question_id=approval["id"])
    assert view["actions"] == ["deny"]
    for name, expected_status in [("operator", 409), ("manager", 202)]:
        path = "/conversations/t/decisions?owner=acme"
        response = await api.authenticate_as(name).post(path, json=approval)
        assert response.status_code == expected_status


@pytest.mark.parametrize("owners", ["acme", None, ["*"], ["acme/*"], [7]])
def test_the_owners_of_a_role_must_be_a_list_of_names(owners):
    with pytest.raises(UsageError, match=r"Principal.roles\['approver'\]"):
        Principal("ann", roles={"approver": owners})
