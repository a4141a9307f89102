"""Bedrock, Vertex AI and Azure, and `api_key` functions, on loopback servers."""

import asyncio
import json
import logging
import socket
import sys
import threading

import pytest
from support import clouds
from support.model_server import Reply, make_error_reply, make_text_reply
from support.protocols import make_protocol_reply
lazy from google.oauth2.credentials import Credentials

from turnkeep import Agent, Model, tool
from turnkeep._internal import secret_registry
from turnkeep.assistant.launch_settings import find_address_variables
from turnkeep.errors import MissingExtra, ModelError, UsageError
from turnkeep.events import discard_event
from turnkeep.messages import Message, Reasoning, Text
from turnkeep.models import ModelRequest, authorization
from turnkeep.redaction.environment import build_credential_free_environment

CLAUDE = "bedrock:us.anthropic.claude-opus-5-6"
CLIENT_SECRET = "the-client-secret-of-the-application"


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch):
    """Fail a test in which a cloud's library resolves any other host."""
    resolve_host = socket.getaddrinfo

    def resolve_loopback(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"The test resolved the host {host}.")
        return resolve_host(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture(params=["bedrock", "vertex", "azure"])
def cloud(request, monkeypatch, tmp_path):
    """A model name, its reply and an issuer at which the cloud's default credentials point."""
    is_azure = request.param == "azure"
    tls_context, ca_file = (
        clouds.create_tls_context(tmp_path, "127.0.0.1") if is_azure else (None, "")
    )
    with clouds.TokenIssuer(tls_context) as issuer:
        if request.param == "bedrock":
            name, reply = CLAUDE, clouds.make_bedrock_reply(["Hi"])
            variables = {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": issuer.url,
                "AWS_REGION": "eu-west-1",
            }
        elif request.param == "vertex":
            name, reply = "vertex:gemini-3.1-pro", make_protocol_reply("gemini", ["Hi"])
            (tmp_path / "subject").write_text("a-subject-token")
            account = {
                "type": "external_account",
                "audience": "a-workload-pool",
                "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
                "token_url": issuer.url,
                "credential_source": {"file": str(tmp_path / "subject")},
            }
            (account_path := tmp_path / "account.json").write_text(json.dumps(account))
            variables = {
                "GOOGLE_APPLICATION_CREDENTIALS": account_path,
                "GOOGLE_CLOUD_PROJECT": "p1",
            }
        else:
            name, reply = "azure:gpt-6.2-sol", make_protocol_reply("openai", ["Hi"])
            variables = {
                "AZURE_AUTHORITY_HOST": issuer.url,
                "AZURE_TENANT_ID": "adfs",  # For any other, MSAL asks Microsoft about the host.
                "AZURE_CLIENT_ID": "an-application",
                "AZURE_CLIENT_SECRET": CLIENT_SECRET,
                "REQUESTS_CA_BUNDLE": ca_file,
            }
        for variable, value in variables.items():
            monkeypatch.setenv(variable, str(value))
        yield name, reply, issuer


def list_sent_tokens(server):
    return [
        headers["x-amz-security-token"] or headers["authorization"].removeprefix("Bearer ")
        for headers in server.headers
    ]


async def test_a_token_is_shared_then_refreshed_without_blocking_the_loop(cloud, serve):
    name, reply, issuer = cloud
    server = serve(reply)
    model = Model(name, base_url=server.url)
    issuer.lifetime = 20  # Each library refreshes a token that is this close to its expiry.
    issuer.may_respond.clear()
    calls = asyncio.gather(*(model.complete("Hi.") for _ in range(5)))
    while not (issuer.forms or calls.done()):
        await asyncio.sleep(0.01)
    issuer.may_respond.set()  # A blocked event loop would never reach this line.
    assert [response.text for response in await calls] == ["Hi"] * 5
    assert list_sent_tokens(server) == [first_token := issuer.tokens[-1]] * 5

    issuer.lifetime = 3600
    await model.complete("Hi.")
    issued_count = len(issuer.tokens)
    await model.complete("Hi.")
    assert list_sent_tokens(server)[5:] == [issuer.tokens[-1]] * 2
    assert (issuer.tokens[-1] != first_token, len(issuer.tokens)) == (True, issued_count)


async def test_a_rejected_token_is_replaced_once_and_reaches_no_record_or_log(
    cloud, serve, tmp_path, caplog
):
    name, reply, issuer = cloud
    caplog.set_level(logging.DEBUG)

    def reject_token(body):
        return make_error_reply(403, f"The token {issuer.tokens[-1]} was revoked.")

    server = serve(reject_token, reply, reject_token)
    async with Agent(Model(name, base_url=server.url), store=tmp_path / "store.db") as agent:
        assert (await agent.run("Hi.")).output == "Hi"
        result = await agent.run("Hi.")
        journal = await agent.store.read(("", result.conversation_id))
    assert list_sent_tokens(server) == [issuer.tokens[index] for index in (0, 1, 1, 2)]
    assert "The token [REDACTED] was revoked" in result.explain()
    assert "issued-" not in f"{journal} {caplog.text}"


async def test_an_issuers_refusal_is_an_auth_error_without_the_secret(cloud, serve, caplog):
    name, reply, issuer = cloud
    issuer.error = 400, {"error": "invalid_client", "error_description": "It is not known."}
    if name.startswith("azure"):
        issuer.error[1]["error_description"] += f" It sent {CLIENT_SECRET}."
    server = serve(reply)
    model = Model(name, base_url=server.url)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError) as raised:
        patch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        await model.complete("Hi.")
    error = raised.value
    assert (error.kind, error.__context__, server.requests) == ("auth", None, [])
    assert f"{name} has no" in str(error) and CLIENT_SECRET not in f"{error} {caplog.text}"
    if not name.startswith("azure"):  # MSAL repeats an issuer's refusal for a minute.
        issuer.error = None
        assert (await model.complete("Hi.")).text == "Hi"


async def test_an_issuers_outage_is_retryable(cloud, serve, monkeypatch):
    name, reply, issuer = cloud
    issuer.error = 503, {"error": "temporarily_unavailable"}
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setattr("google.auth._exponential_backoff.time.sleep", lambda seconds: None)
    with pytest.raises(ModelError) as raised:
        await Model(name, base_url=serve(reply).url).complete("Hi.")
    assert raised.value.retryable and " has no " not in str(raised.value)


@pytest.mark.parametrize("name", [CLAUDE, "vertex:gemini-3.1-pro", "azure:gpt-6.2-sol"])
@pytest.mark.parametrize(
    "base_url",
    [
        "https://gateway.example",
        "https://bedrock-runtime.us-east-1.amazonaws.com.example",
        "http://aiplatform.googleapis.com",
        "https://openai.azure.com.example",
    ],
)
def test_default_credentials_are_not_sent_to_another_host(name, base_url, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "a-key-for-bedrock-only")
    with pytest.raises(UsageError, match="only to the cloud's own HTTPS hosts"):
        Model(name, base_url=base_url).check()
    Model(name, base_url=base_url, api_key="the-gateway-key").check()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (CLAUDE, {}, "needs a region"),
        (CLAUDE, {"region": "example.com/"}, "region must be a name"),
        (CLAUDE, {"project": "p1"}, "does not use project="),
        (CLAUDE, {"region": "us-east-1", "credentials": "AKIA"}, "must be a boto3 or botocore"),
        ("vertex:claude-opus-5-6", {"api_key": "token"}, "needs a project"),
        ("vertex:gemini-4-pro", {"api_key": lambda: "token"}, "needs a project"),
        ("vertex:gemini-4-pro", {"extra_headers": {"Authorization": "a"}}, "needs a project"),
        ("vertex:gemini-4-pro", {"api_key": "key", "credentials": object()}, "Remove one"),
        ("azure:m", {}, "AZURE_OPENAI_ENDPOINT"),
        ("azure:m", {"base_url": "https://a.openai.azure.com/openai/deployments/m"}, "azure-chat"),
        ("openai:m", {"region": "us"}, "not served by a cloud"),
        ("openai:m", {"api_key": b"key"}, "api_key must be a string or a function"),
    ],
)
def test_an_unusable_configuration_is_rejected_before_any_request(name, options, message):
    with pytest.raises(UsageError, match=message):
        Model(name, **options).check()


@pytest.mark.parametrize(
    ("name", "module_name"),
    [(CLAUDE, "botocore"), ("vertex:gemini-4-pro", "google.auth"), ("azure:m", "azure.identity")],
)
def test_a_missing_library_names_its_extra(name, module_name, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(MissingExtra, match=f"'{name.partition(':')[0]}' extra"):
        Model(name, base_url="http://127.0.0.1:1").check()


@pytest.mark.parametrize(
    ("name", "profile", "direct_name"),
    [
        ("bedrock:global.anthropic.claude-opus-5-6", None, "anthropic:claude-opus-5-6"),
        (
            "bedrock:eu.anthropic.claude-sonnet-4-5-20250929-v1:0",
            None,
            "anthropic:claude-sonnet-4-5",
        ),
        (
            "bedrock:arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-4-8",
            None,
            "anthropic:claude-opus-4-8",
        ),
        (
            "bedrock:arn:aws:bedrock:us-east-1:1:application-inference-profile/x1",
            "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "anthropic:claude-haiku-4-5",
        ),
        ("bedrock:openai.gpt-5.4", None, "openai:gpt-5.4"),
        ("bedrock:global.openai.gpt-6.2-sol", None, "openai:gpt-6.2-sol"),
        ("vertex:claude-sonnet-4-5@20250929", None, "anthropic:claude-sonnet-4-5"),
        ("vertex:publishers/google/models/gemini-2.5-pro", None, "gemini:gemini-2.5-pro"),
        ("azure:production", "gpt-6.2-sol", "openai:gpt-6.2-sol"),
    ],
)
def test_a_cloud_id_has_the_profile_and_a_price_of_its_model(name, profile, direct_name):
    model, direct_model = Model(name, profile=profile), Model(direct_name)
    for field in "reasoning_efforts", "temperature", "max_output_tokens", "needs_cache_markers":
        assert getattr(model.profile, field) == getattr(direct_model.profile, field)
    assert model.reports_cost() and model.context_window >= 200_000


async def test_claude_on_bedrock_calls_a_tool_from_frames_that_are_split_anywhere(serve):
    @tool(effect="read")
    def look_up(order: str) -> str:
        """Return an order's status."""
        return f"{order} shipped"

    call_reply = clouds.make_bedrock_reply(
        calls=[("c1", "look_up", '{"order":"é"}')], signature="s"
    )
    stream = b"".join(call_reply.chunks)
    call_reply.chunks = [stream[:5], 0.001, stream[5:200], 0.001, stream[200:]]
    server = serve(call_reply, clouds.make_bedrock_reply(["It ", "shipped."]))
    headers = {"Anthropic-Beta": "one, two"}
    model = Model(CLAUDE, base_url=server.url, api_key="a-bedrock-key", extra_headers=headers)
    result = await Agent(model, tools=[look_up]).run("Where is it?")
    assert (result.output, result.usage.cost > 0) == ("It shipped.", True)
    assert server.requests[1]["messages"][-1]["content"][0]["content"] == "é shipped"
    assert server.requests[1]["messages"][1]["content"][0]["signature"] == "s"
    assert server.requests[0]["anthropic_beta"] == ["one", "two"]


@pytest.mark.parametrize(
    ("exception_type", "message", "expected_kind"),
    [
        ("throttlingException", "Too many tokens.", "rate_limit"),
        ("validationException", "Input is too long for requested model.", "context_overflow"),
        ("validationException", "A field is invalid.", "bad_request"),
        ("modelStreamErrorException", "Try again.", "unavailable"),
    ],
)
async def test_an_exception_frame_is_classified(exception_type, message, expected_kind, serve):
    headers = {":message-type": "exception", ":exception-type": exception_type}
    frame = clouds.encode_frame(headers, json.dumps({"message": message}).encode())
    server = serve(Reply([*clouds.make_bedrock_reply(["Hi"]).chunks[:2], frame]))
    with pytest.raises(ModelError, match=message) as raised:
        await Model(CLAUDE, base_url=server.url, api_key="key").complete("Hi.")
    assert raised.value.kind == expected_kind


async def test_a_corrupt_or_truncated_event_stream_is_a_retryable_error(serve):
    stream = b"".join(clouds.make_bedrock_reply(["Hi"]).chunks)
    for damaged in (
        stream[:150] + b"x" + stream[151:],
        stream[: len(stream) // 2],
        b"data: {}\n\n" * 3,
    ):
        with pytest.raises(ModelError) as raised:
            await Model(CLAUDE, base_url=serve(Reply([damaged])).url, api_key="key").complete("Hi.")
        assert raised.value.retryable


async def test_vertex_takes_the_project_and_quota_project_from_the_credentials(serve):
    server = serve(make_protocol_reply("gemini", ["Hi"]))
    credentials = Credentials("a-google-access-token", quota_project_id="billed")
    model = Model("vertex:gemini-4-pro", base_url=server.url, credentials=credentials)
    with pytest.raises(ModelError, match="needs a project"):
        await model.complete("Hi.")
    credentials.project_id = "own"
    await Model("vertex:gemini-4-pro", base_url=server.url, credentials=credentials).complete("Hi.")
    assert "/v1beta1/projects/own/locations/global/publishers/google/" in server.paths[0]
    assert server.headers[0]["x-goog-user-project"] == "billed"


async def test_azure_continues_a_conversation_that_was_recorded_on_chat_completions(serve):
    server = serve(make_protocol_reply("openai", ["Hi"]))
    parts = Reasoning("Thinking.", {"field": "reasoning_content"}), Text("Yes.")
    messages = [
        Message.user("One"),
        Message("assistant", parts, model="azure:m"),
        Message.user("Two"),
    ]
    model = Model("azure:m", base_url=server.url, api_key="key")
    await model.respond(ModelRequest(messages), discard_event)
    assert [item["role"] for item in server.requests[0]["input"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("prefix", "header", "template"),
    [("anthropic", "x-api-key", "{}"), ("azure", "authorization", "Bearer {}")],
)
async def test_an_api_key_function_is_called_for_each_request(
    prefix, header, template, is_async, serve
):
    keys = iter(["the-first-rotating-key\n", "the-second-rotating-key"])

    def read_key():
        assert threading.current_thread() is not threading.main_thread()
        return next(keys)

    async def fetch_key():
        return next(keys)

    server = serve(
        make_protocol_reply(prefix, ["Hi"]), make_error_reply(400, "the-first-rotating-key")
    )
    model = Model(f"{prefix}:m", base_url=server.url, api_key=fetch_key if is_async else read_key)
    await model.complete("Hi.")
    with pytest.raises(ModelError, match=r"HTTP 400: \[REDACTED\]"):
        await model.complete("Hi.")
    assert [headers[header] for headers in server.headers] == [
        template.format(f"the-{ordinal}-rotating-key") for ordinal in ("first", "second")
    ]


async def test_a_key_that_is_rejected_and_unchanged_is_not_sent_again(serve):
    server = serve(make_error_reply(401))
    with pytest.raises(ModelError, match="HTTP 401"):
        await Model("openai-chat:m", base_url=server.url, api_key=lambda: "key").complete("Hi.")
    assert len(server.requests) == 1


async def test_the_servers_reason_is_reported_if_a_token_cannot_be_refreshed(serve):
    server = serve(make_error_reply(403, "The role aiplatform.user is missing."))
    options = {"credentials": Credentials("a-google-access-token"), "project": "p1"}
    with pytest.raises(ModelError, match="The role"):
        await Model("vertex:gemini-4-pro", base_url=server.url, **options).complete("Hi.")


async def test_a_failing_api_key_function_gives_a_classified_error(serve, monkeypatch):
    monkeypatch.setattr(authorization, "CREDENTIAL_TIMEOUT_SECONDS", 0.5)

    def raise_error(error):
        raise error

    server = serve(make_text_reply("Hi"))
    for function, expected_kind, message in [
        (lambda: None, "auth", "must return a string, got a NoneType"),
        (lambda: "a\r\nHost: b", "auth", "printable ASCII"),
        (lambda: raise_error(KeyError("password=hunter2hunter2")), "auth", "KeyError"),
        (lambda: raise_error(ConnectionResetError("reset")), "connection", "reset"),
        (asyncio.Event().wait, "connection", "no result within 0.5 seconds"),
    ]:
        with pytest.raises(ModelError, match=message) as raised:
            await Model("openai-chat:m", base_url=server.url, api_key=function).complete("Hi.")
        assert (raised.value.kind, "hunter2" in str(raised.value)) == (expected_kind, False)
    assert server.requests == []


def test_rotating_secrets_do_not_accumulate_or_displace_a_permanent_one(monkeypatch):
    monkeypatch.setattr(secret_registry, "_MAX_ROTATING_SECRETS", 2)
    monkeypatch.setattr(secret_registry, "_rotating_secrets", {})
    secret_registry.register_secret("a-permanent-secret")
    for token in "one", "two", "one", "three":
        secret_registry.register_rotating_secret(f"rotating-token-{token}")
    text = "a-permanent-secret rotating-token-one rotating-token-two rotating-token-three"
    expected = "[REDACTED] [REDACTED] rotating-token-two [REDACTED]"
    assert secret_registry.redact_registered_secrets(text) == expected


def test_cloud_secrets_are_withheld_from_subprocesses(monkeypatch):
    names = {"AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY", "AZURE_CLIENT_SECRET"}
    for name in names:
        monkeypatch.setenv(name, "an-unregistered-value-1")
    assert names.isdisjoint(build_credential_free_environment())


def test_a_resumed_assistant_remembers_the_url_variable_of_claude_on_a_cloud(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BEDROCK_BASE_URL", "https://gateway.example")
    assert find_address_variables([CLAUDE]) == ("ANTHROPIC_BEDROCK_BASE_URL",)


async def test_a_header_named_like_a_secret_keeps_the_default_credentials(cloud, serve):
    name, reply, issuer = cloud
    server = serve(reply)
    async with Model(name, base_url=server.url, extra_headers={"X-Cost-Key": "team-7"}) as model:
        await model.complete("Hi.")
    assert server.headers[0]["x-cost-key"] == "team-7"
    assert list_sent_tokens(server) == issuer.tokens[-1:]
