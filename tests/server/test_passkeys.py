import asyncio
import sqlite3
from contextlib import closing

import pytest
from support.authenticator import USER_PRESENT, SoftwarePasskey
from support.http_server import iterate_events, run_cli_process, run_serve_command
from support.service_agent import build_support_agent, read_effects

from turnkeep.cli import main
from turnkeep.policy.grants import Grant
from turnkeep.server import Principal
from turnkeep.server.passkey_registry import forget_passkeys

ARGUMENT_PATTERNS = {
    "to": {"type": "email_domain", "domain": "example.com"},
    "subject": {"type": "anything"},
}


def create_passkey(api):
    return SoftwarePasskey(f"http://localhost:{api.base_url.port}")


async def build_enrolment_body(api, passkey):
    """Begin an enrolment, and return the request body that completes it for `passkey`."""
    ceremony = (await api.post("/passkeys/options")).json()
    return {
        "credential": passkey.create_credential(ceremony["options"]),
        "expires_at": ceremony["expires_at"],
    }


async def enrol_passkey(api):
    passkey = create_passkey(api)
    (await api.post("/passkeys", json=await build_enrolment_body(api, passkey))).raise_for_status()
    return passkey


async def build_signed_grant(api, passkey, **fields):
    """Draft a `send_mail` grant, and return the request body with its terms and assertion."""
    draft = await api.post(
        "/grants/drafts", json={"tool": "send_mail", "where": ARGUMENT_PATTERNS, **fields}
    )
    draft = draft.raise_for_status().json()
    return {"terms": draft["terms"], "assertion": passkey.get_assertion(draft["options"])}


async def run_unattended(api, to="pat@example.com"):
    body = {"text": f"forward {to}", "unattended": True}
    return (await api.post("/conversations?wait=true", json=body)).json()


def edit_store(directory, statement):
    with closing(sqlite3.connect(directory / "support.db")) as db, db:
        assert db.execute(statement).rowcount


async def test_a_grant_allows_matching_calls_until_it_is_revoked_and_cannot_be_replayed(
    api, tmp_path
):
    signed_grant = await build_signed_grant(api, await enrol_passkey(api))
    grant = (await api.post("/grants", json=signed_grant)).json()["grant"]
    assert [use["grant_id"] for use in (await run_unattended(api))["grant_replays"]] == [
        grant["id"]
    ]
    assert (await run_unattended(api, "pat@elsewhere.example"))["unattended_denials"]
    assert (await api.get_json("/grants"))["items"][0]["grant"]["uses"] == 1
    assert (await api.authenticate_as("bob").delete(f"/grants/{grant['id']}")).status_code == 404
    assert (await api.authenticate_as("reader").delete(f"/grants/{grant['id']}")).status_code == 403
    await api.authenticate_as("operator").delete(f"/grants/{grant['id']}")
    assert (await api.post("/grants", json=signed_grant)).status_code == 422
    assert (await run_unattended(api))["unattended_denials"]
    assert read_effects(tmp_path) == [["send_mail", "pat@example.com"]]


async def test_a_token_alone_cannot_create_a_grant(api):
    passkey = await enrol_passkey(api)
    request_body = {"tool": "send_mail", "where": ARGUMENT_PATTERNS}
    draft = (await api.post("/grants/drafts", json=request_body)).json()
    terms = draft["terms"]
    options = draft["options"]
    impostor = create_passkey(api)
    impostor.id = passkey.id
    for submitted_terms, assertion in [
        (terms, {}),
        (terms, impostor.get_assertion(options)),
        (terms, passkey.get_assertion(options, flags=USER_PRESENT)),
        (terms.replace("example.com", "elsewhere.example"), passkey.get_assertion(options)),
    ]:
        response = await api.post(
            "/grants", json={"terms": submitted_terms, "assertion": assertion}
        )
        assert (response.status_code, response.json()["code"]) == (403, "passkey")
    assert (await api.get_json("/grants"))["items"] == []


async def test_a_passkey_cannot_create_a_grant_beyond_its_principals_permissions(api):
    passkey = await enrol_passkey(api.authenticate_as("bob"))
    signed_grant = await build_signed_grant(api, passkey)
    signed_grant["terms"] = signed_grant["terms"].replace('"owner":"bob"', '"owner":"ann"')
    assert (await api.post("/grants", json=signed_grant)).json()["code"] == "forbidden"
    misspelt_body = {"tool": "refund", "where": {"cents": {"type": "between", "low": 0, "max": 5}}}
    assert "'max'" in (await api.post("/grants/drafts", json=misspelt_body)).json()["message"]


async def test_a_second_passkey_needs_the_consent_of_the_first_for_that_specific_passkey(api):
    stale_body = await build_enrolment_body(api, create_passkey(api))
    first = await enrol_passkey(api)
    assert (await api.post("/passkeys", json=stale_body)).status_code == 403
    second = create_passkey(api)
    request_body = await build_enrolment_body(api, second)
    other = await build_enrolment_body(api, create_passkey(api))
    options = (await api.post("/passkeys/consent", json=request_body)).json()["options"]
    for body, status in [
        (request_body, 403),
        (request_body | {"assertion": second.get_assertion(options)}, 403),
        (other | {"assertion": first.get_assertion(options)}, 403),
        (request_body | {"assertion": first.get_assertion(options)}, 201),
        (request_body | {"assertion": first.get_assertion(options)}, 403),
    ]:
        assert (await api.post("/passkeys", json=body)).status_code == status
    assert (
        await api.post("/grants", json=await build_signed_grant(api, second))
    ).status_code == 201


@pytest.mark.parametrize(
    ("old", "new"),
    [("example.com", "elsewhere.example"), ('"max_uses":5', '"max_uses":9'), ("Passkey", "Mine")],
)
async def test_a_grant_edited_in_the_database_is_invalid(api, tmp_path, capsys, old, new):
    await api.post(
        "/grants", json=await build_signed_grant(api, await enrol_passkey(api), max_uses=5)
    )
    result = await run_unattended(api)
    verify_command = ["verify", result["conversation_id"], "--store", str(tmp_path / "support.db")]
    assert result["grant_replays"] and await asyncio.to_thread(main, verify_command) == 0
    edit_store(tmp_path, f"UPDATE grants SET body = CAST(replace(body, '{old}', '{new}') AS BLOB)")
    for to in ("pat@example.com", "pat@elsewhere.example"):
        assert (await run_unattended(api, to))["unattended_denials"]
    assert (await api.get_json("/grants"))["items"][0]["state"] == "unproven"
    assert await asyncio.to_thread(main, verify_command) != 0
    assert "is invalid. Its" in "".join(capsys.readouterr())


async def test_an_enrolment_copied_in_the_database_is_ignored(api, tmp_path):
    passkey = await enrol_passkey(api.authenticate_as("bob"))
    renamed_columns = "replace(kind, 'bob', 'ann'), name, CAST(replace(body, 'bob', 'ann') AS BLOB)"
    edit_store(
        tmp_path, f"INSERT INTO documents SELECT {renamed_columns} FROM documents WHERE name = '1'"
    )
    signed_grant = await build_signed_grant(api, passkey)
    signed_grant["terms"] = signed_grant["terms"].replace('"bob"', '"ann"')
    assert await api.authenticate_as("ann").get_json("/passkeys") == []
    assert "enrolled" in (await api.post("/grants", json=signed_grant)).json()["message"]


async def test_a_grant_without_a_proof_is_ignored(api, tmp_path):
    async with build_support_agent(tmp_path) as library_agent:
        where = {"to": "pat@example.com", "subject": "Invoice 2291"}
        await library_agent.store.add_grant(Grant.new("send_mail", where=where))
        assert (await library_agent.run("forward pat@example.com", unattended=True)).grant_replays
    assert (await run_unattended(api))["unattended_denials"]


async def test_forgetting_a_lost_passkey_revokes_its_grants_and_allows_a_new_enrolment(
    api, tmp_path
):
    lost_passkey = await enrol_passkey(api)
    await api.post("/grants", json=await build_signed_grant(api, lost_passkey))
    async with build_support_agent(tmp_path) as library_agent:
        assert await forget_passkeys(library_agent.store, "operator") == (1, 1)
    await enrol_passkey(api)
    assert (await run_unattended(api))["unattended_denials"]
    response = await api.post("/grants", json=await build_signed_grant(api, lost_passkey))
    assert response.json()["code"] == "passkey"


async def test_the_agents_own_async_check_still_applies_to_a_proven_grant(start_service, tmp_path):
    async def reject_grant(grant):
        return False

    api = await start_service(build_support_agent(tmp_path, trusts_grant=reject_grant))
    assert (
        await api.post("/grants", json=await build_signed_grant(api, await enrol_passkey(api)))
    ).is_success
    assert (await run_unattended(api))["unattended_denials"]


@pytest.mark.services
async def test_in_a_cluster_any_node_streams_cancels_and_grants_and_the_worker_checks_proofs(
    tmp_path, exit_stack, connect_client, database, temporal
):
    cluster_options = ["--store", database, "--temporal", temporal.address]
    exit_stack.enter_context(
        run_cli_process(tmp_path, "worker", "support.service_agent:agent", *cluster_options)
    )
    links = [
        exit_stack.enter_context(run_serve_command(tmp_path, *cluster_options))[1] for _ in range(2)
    ]
    first_node, other = [await connect_client(link) for link in links]

    (question,) = (await first_node.run_turn("t", "refund A17 500"))["pending_approvals"]
    approval = {"type": "approve", "id": question["id"]}
    stream_headers = {"Accept": "text/event-stream"}
    decision_response = await other.post(
        "/conversations/t/decisions", json=approval, headers=stream_headers
    )
    received = [event async for event in iterate_events(decision_response)]
    deltas = [event["text"] for event in received if event["type"] == "TextDelta"]
    assert deltas == [received[-1]["output"]]

    async with other.stream("GET", "/conversations/t/events") as response:
        await first_node.post("/conversations/t/messages", json={"text": "wait never"})
        async for event in iterate_events(response):
            if event["type"] == "ToolCallStarted":
                await other.post("/conversations/t/cancel")
            if event.get("status") == "cancelled":
                break

    passkey = await enrol_passkey(first_node)
    passkey.origin = links[1].rstrip("/")
    assert (
        await other.post("/grants", json=await build_signed_grant(first_node, passkey))
    ).status_code == 201
    async with build_support_agent(tmp_path).replace(store=database) as library_agent:
        where = {"to": "pat@elsewhere.example", "subject": "Invoice 2291"}
        await library_agent.store.add_grant(Grant.new("send_mail", where=where))
    assert (await run_unattended(first_node))["grant_replays"]
    assert (await run_unattended(first_node, where["to"]))["unattended_denials"]
    assert (await first_node.get_json("/conversations/t/verify"))["ok"]


@pytest.mark.parametrize(
    ("roles", "is_acme_allowed"),
    [
        (["admin"], False),
        ({"admin": ["acme"], "approver": "*"}, False),
        ({"admin": ["globex"], "approver": "*"}, True),
        ({"admin": ["globex"], "approver": ["acme"]}, True),
    ],
)
async def test_decides_own_refuses_a_grant_that_could_cover_the_principals_own_request(
    start_service, tmp_path, roles, is_acme_allowed
):
    principal = Principal("clerk", roles=roles)
    api = await start_service(authenticate=lambda request: principal)
    signed_grant = await build_signed_grant(api, await enrol_passkey(api), owner="acme")
    principal = Principal("clerk", roles=roles, decides_own=False)
    response = await api.post("/grants", json=signed_grant)
    await api.post("/conversations?wait=true&owner=acme", json={"text": "forward a@example.com"})
    assert not read_effects(tmp_path)
    assert response.status_code == (201 if is_acme_allowed else 403)
    for owner, is_allowed in [("acme", is_acme_allowed), ("clerk", False)]:
        body = {"tool": "send_mail", "where": {}, "owner": owner}
        response = await api.post("/grants/drafts", json=body)
        assert response.status_code == (200 if is_allowed else 403)
