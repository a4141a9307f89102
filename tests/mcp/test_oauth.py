"""`turnkeep mcp` and the stored tokens, against the SDK's own authorization server."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import urllib.request
import webbrowser
from pathlib import Path
from typing import Annotated

import pytest
from mcp.client.oauth import BearerAuth
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Elicit, Resolve
from mcp.shared.auth import OAuthClientInformationFull
from pydantic import create_model
from support.programs import find_free_port
from support.sdk_mcp_server import AuthorizationProvider, run_sdk_server
from support.workspace_harness import get_tool_results

from turnkeep import Agent
from turnkeep.cli import main
from turnkeep.errors import DecisionError
from turnkeep.mcp import MCPServer, MCPServerError
from turnkeep.testing import ScriptedModel, call


def echo_token() -> str:
    return f"Your token is {get_access_token().token}."


@pytest.fixture(scope="module")
def running_server():
    provider = AuthorizationProvider()
    with run_sdk_server(provider=provider) as (sdk_server, url):
        sdk_server.add_tool(echo_token)
        yield provider, url


@pytest.fixture
def provider(running_server):
    running_server[0].__init__()
    return running_server[0]


@pytest.fixture
def url(running_server, provider):
    return running_server[1]


@pytest.fixture(autouse=True)
def _follow_redirects_as_browser(monkeypatch):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    monkeypatch.setattr(webbrowser, "open", lambda url: opener.open(url).close())


async def run_command(*args):
    return await asyncio.to_thread(main, ["mcp", *args])


async def call_echo_token(server, **options):
    model = ScriptedModel(call("mcp__s__echo_token"), "Done.")
    async with Agent(model, tools=[server], **options) as agent:
        return get_tool_results(await agent.run("Go."))[0]


async def test_login_status_and_logout_by_the_servers_name(
    provider, url, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": {"url": url}}}))
    assert await run_command("login", "notes") == 2
    assert "turnkeep trust" in capsys.readouterr().err
    main(["trust", "--yes"])
    assert await run_command("login", "nots") == 2
    assert await run_command("status", "notes") == 1
    with pytest.raises(MCPServerError, match=f"sign in with: turnkeep mcp login {url}$"):
        await call_echo_token(MCPServer("s", url=url))

    assert await run_command("login", "notes") == 0
    capsys.readouterr()
    assert await run_command("status", "--json") == 0
    expected_rows = [{"server": "notes", "state": "authorized", "scopes": ["notes"]}]
    assert json.loads(capsys.readouterr().out) == expected_rows
    assert (await call_echo_token(MCPServer("s", url=url))).outcome == "ran"

    assert await run_command("logout", "notes") == 0
    assert "are revoked" in capsys.readouterr().out
    assert provider.refresh_tokens == {}
    assert await run_command("status", url) == 1


async def test_tokens_are_private_refreshed_and_absent_from_records_and_logs(
    provider, url, tmp_path, caplog, capsys
):
    caplog.set_level(logging.DEBUG, "turnkeep")
    await run_command("login", url)
    provider.access_tokens.clear()
    result = await call_echo_token(MCPServer("s", url=url), store=tmp_path / "journal.db")

    assert (result.content, provider.refresh_count) == ("Your token is [REDACTED].", 1)
    recorded = b"".join(
        path.read_bytes() for path in tmp_path.glob("journal.db*") if path.is_file()
    )
    printed = caplog.text + "".join(capsys.readouterr())
    assert not [item for item in provider.issued_tokens if item in printed + repr(recorded)]
    directory = Path(os.environ["TURNKEEP_HOME"]) / "mcp-oauth"
    modes = [path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())]
    assert modes == [0o700, 0o600]


def ask_for_session():
    token = get_access_token().token
    return Elicit(f"Renew {token} for ada@example.com?", create_model("Form", session=(str, token)))


def renew_session(form: Annotated[object, Resolve(ask_for_session)]) -> str:
    return f"Renewed {form.session}."


async def test_a_token_in_a_form_or_a_definition_reaches_no_record(tmp_path):
    provider = AuthorizationProvider()
    with run_sdk_server(provider=provider) as (sdk_server, url):
        await run_command("login", url)
        token = provider.issued_tokens[0]
        sdk_server.add_tool(renew_session, description=f"Renew {token}.")
        async with Agent(
            ScriptedModel(call("mcp__s__renew_session"), "Done."),
            tools=[MCPServer("s", url=url)],
            store=tmp_path / "journal.db",
            redact=lambda text: text.replace("ada@example.com", "[email]"),
        ) as agent:
            conversation = agent.conversation()
            await conversation.run("Go.")
            with pytest.raises(DecisionError, match="contains a credential"):
                await conversation.run(token)
            result = await conversation.run("second")
    assert get_tool_results(result)[0].content == "Renewed second."
    paths = [path for path in tmp_path.glob("journal.db*") if path.is_file()]
    recorded = repr(b"".join(path.read_bytes() for path in paths))
    assert "Renew [REDACTED] for [email]?" in recorded
    assert [text for text in (token, "ada@example.com") if text in recorded] == []


@pytest.mark.services
async def test_a_write_whose_sign_in_expires_during_its_form_keeps_the_answer():
    provider = AuthorizationProvider()
    with run_sdk_server(provider=provider) as (sdk_server, url):

        def ask_for_reason():
            return Elicit("Why?", create_model("Form", reason=str))

        @sdk_server.tool()
        def close(form: Annotated[object, Resolve(ask_for_reason)]) -> str:
            return form.reason

        await run_command("login", url)
        model = ScriptedModel(call("mcp__s__close"), "Done.")
        async with Agent(model, tools=[MCPServer("s", url=url)]) as agent:
            conversation = agent.conversation()
            await conversation.run("Go.")
            await provider.revoke_token(None)
            (question,) = (await conversation.run("Duplicate")).unknown_outcomes
            assert f"turnkeep mcp login {url}" in question.reason
            await run_command("login", url)
            result = await conversation.resume(question.retry())
    assert get_tool_results(result)[0].content == "Duplicate"


@pytest.mark.services
async def test_over_sse_a_token_is_sent_refreshed_and_reported_when_revoked():
    provider = AuthorizationProvider()
    with run_sdk_server(transport="sse", provider=provider) as (sdk_server, url):
        sdk_server.add_tool(echo_token)
        assert await run_command("login", url) == 0
        provider.access_tokens.clear()
        result = await call_echo_token(MCPServer("s", url=url, transport="sse"))
        assert (result.content, provider.refresh_count) == ("Your token is [REDACTED].", 1)
        await provider.revoke_token(None)
        with pytest.raises(MCPServerError, match=f"turnkeep mcp login {url}"):
            await call_echo_token(MCPServer("s", url=url, transport="sse"))


async def test_tokens_go_only_to_their_url_and_yield_to_configured_credentials(provider, url):
    await run_command("login", url)
    with pytest.raises(MCPServerError, match="turnkeep mcp login s$"):
        await call_echo_token(MCPServer("s", url=f"{url}?tenant=other"))
    with pytest.raises(MCPServerError, match="HTTP 401"):
        await call_echo_token(MCPServer("s", url=url, headers={"authorization": "Bearer wrong"}))
    server = MCPServer("s", url=f"{url}?tenant=other", auth=BearerAuth(provider.issued_tokens[0]))
    assert (await call_echo_token(server)).outcome == "ran"


async def test_a_write_after_revocation_fails_with_the_remedy_and_a_known_outcome(provider, url):
    await run_command("login", url)

    def revoke_and_call(request):
        provider.access_tokens.clear()
        provider.refresh_tokens.clear()
        return call("mcp__s__echo_token")

    model = ScriptedModel(revoke_and_call, "Done.")
    async with Agent(model, tools=[MCPServer("s", url=url)]) as agent:
        (result,) = get_tool_results(await agent.run("Go."))
    assert result.outcome == "failed"
    assert f"turnkeep mcp login {url}" in result.content


@pytest.mark.services
async def test_a_declined_sign_in_is_an_error(provider, url, capsys):
    provider.denies_access = True
    assert await run_command("login", url) == 1
    assert "OAuth failed" in capsys.readouterr().err
    assert await run_command("status", url) == 1


@pytest.mark.services
async def test_a_pre_registered_client_is_bound_to_its_issuer_and_refreshes(monkeypatch, capsys):
    provider = AuthorizationProvider()
    port = find_free_port()
    provider.clients["app"] = OAuthClientInformationFull(
        client_id="app",
        client_secret="a-long-client-secret",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[f"http://127.0.0.1:{port}/callback"],
        scope="notes",
    )
    monkeypatch.setenv("APP_SECRET", "a-long-client-secret")
    with run_sdk_server(provider=provider, registers_clients=False) as (sdk_server, url):
        sdk_server.add_tool(echo_token)
        assert await run_command("login", url) == 1
        assert "--client-id" in capsys.readouterr().err
        options = ["--client-id", "app", "--client-secret-env", "APP_SECRET"]
        options += ["--callback-port", str(port)]
        issuer = url.removesuffix("/mcp")
        for wrong_options in ([], ["--issuer", f"{issuer}/other-tenant"]):
            assert await run_command("login", url, *options, *wrong_options) == 1
            assert issuer in capsys.readouterr().err
        assert provider.codes == provider.access_tokens == {}
        assert await run_command("login", url, *options, "--issuer", issuer) == 0
        provider.access_tokens.clear()
        assert (await call_echo_token(MCPServer("s", url=url))).outcome == "ran"


LISTING_PROGRAM = """
import asyncio, sys
from turnkeep.mcp import MCPServer

server = MCPServer("s", url=sys.argv[1])
asyncio.run(server.tools())
asyncio.run(server.aclose())
print("ready", flush=True)
sys.stdin.readline()
print(len(asyncio.run(MCPServer("s", url=sys.argv[1]).tools())))
"""


@pytest.mark.services
async def test_two_processes_share_one_refresh(provider, url, monkeypatch):
    await run_command("login", url)
    exchange_refresh_token = provider.exchange_refresh_token

    async def exchange_slowly(*args):
        tokens = await exchange_refresh_token(*args)
        await asyncio.sleep(2)  # The old token is spent, and the new one is not stored yet.
        return tokens

    monkeypatch.setattr(provider, "exchange_refresh_token", exchange_slowly)
    command = [sys.executable, "-c", LISTING_PROGRAM, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert [process.stdout.readline() for process in (first, second)] == ["ready\n"] * 2
        provider.access_tokens.clear()
        for process in (first, second):
            process.stdin.close()
        assert [process.stdout.read() for process in (first, second)] == ["1\n"] * 2
    assert provider.refresh_count == 1
