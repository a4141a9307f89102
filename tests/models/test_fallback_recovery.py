"""Recovery from refused inputs and transient errors in a chain of models."""

import json
from io import BytesIO

import pytest
from PIL import Image
from support.clouds import make_bedrock_reply
from support.input_rules import list_files
from support.model_server import make_error_reply, make_text_reply
from support.protocols import make_protocol_reply
from support.provider_stand_in import ProviderStandIn
from support.search_streams import make_reply, make_search_events

from turnkeep import Agent, Media, Model, Price, Retries, WebSearch, tool
from turnkeep.errors import ModelError

RETRIES = Retries(attempts=2, first_delay=0)


def make_models(*servers):
    return [
        Model(f"vllm:model{index}", base_url=server.url) for index, server in enumerate(servers)
    ]


@pytest.mark.parametrize("refusal", ["Could not process image", "Too many images"])
@pytest.mark.parametrize("fallback_status", [401, 503])
async def test_refused_file_is_left_out_after_the_fallbacks_fail(serve, refusal, fallback_status):
    primary = serve(
        lambda body: make_error_reply(400, refusal) if list_files(body) else make_text_reply("Hi.")
    )
    fallback = serve(make_error_reply(fallback_status))
    async with Agent(make_models(primary, fallback), retries=RETRIES) as agent:
        result = await agent.run(["Look.", Media.from_bytes(b"unidentifiable", "image/png")])
    assert result.output == "Hi."
    assert fallback.requests and all(map(list_files, fallback.requests))


async def test_failure_of_a_chain_has_the_error_of_each_model(serve):
    servers = [serve(make_error_reply(status, f"error {status}")) for status in (503, 401, 404)]
    async with Agent(make_models(*servers), retries=RETRIES) as agent:
        failure = (await agent.run("Hi.")).failure
    assert (failure.kind, failure.status) == ("unavailable", 503)
    assert failure.message.splitlines() == [
        "HTTP 503: error 503",
        "Before vllm:model0, these models failed:",
        "vllm:model1: HTTP 401: error 401",
        "vllm:model2: HTTP 404: error 404",
    ]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (424, "The system encountered an unexpected error during processing."),
        (499, "The operation was cancelled."),
        (400, "Your request exceeds the service quota for your account."),
    ],
)
async def test_transient_error_of_a_cloud_is_retryable(serve, status, message):
    (model,) = make_models(serve(make_error_reply(status, message)))
    with pytest.raises(ModelError) as raised:
        await model.complete("Hi.")
    assert raised.value.retryable


@pytest.mark.parametrize("prefix", ["gemini", "openai"])
async def test_aliases_searches_and_sections_pass_through_three_providers(serve, prefix):
    received = []

    @tool(schema={"properties": {"$filter": {"type": "string"}}, "required": ["$filter"]})
    def query(**args) -> str:
        received.append(args)
        return "One row."

    Image.new("L", (100, 9000)).save(buffer := BytesIO(), "PNG")
    outage = make_error_reply(503)
    claude = ProviderStandIn(
        "anthropic",
        make_protocol_reply("anthropic", calls=[("c1", "query", "{}")], signature="s"),
        make_protocol_reply("anthropic", calls=[("c2", "query", '{"filter": "a"}')]),
        make_reply(make_search_events("anthropic")),
        outage,
    )
    bedrock = serve(make_bedrock_reply(["From Bedrock."]), outage)
    bedrock_options = {"base_url": bedrock.url, "api_key": "k", "price": Price(1, 1)}
    with claude, ProviderStandIn(prefix) as last:
        models = [
            claude.make_model("claude-opus-5-6", context_window=10**6),
            Model("bedrock:us.anthropic.claude-opus-5-6", context_window=10**6, **bedrock_options),
            last.make_model(
                {"gemini": "gemini-3.8-flash", "openai": "gpt-5.5"}[prefix], context_window=10**6
            ),
        ]
        async with Agent(models, tools=[query, WebSearch()]) as agent:
            chat = agent.conversation()
            assert (await chat.run([Media.from_bytes(buffer.getvalue(), "image/png")])).citations
            assert (await chat.run("More.")).output == "From Bedrock."
            assert (await chat.run("More.")).output == "Done."
    assert (received, claude.refusals, last.refusals) == ([{"$filter": "a"}], [], [])
    assert "`$filter` is named `filter`" in json.dumps(claude.requests[1])
    for body in (bedrock.requests[0], last.requests[0]):
        assert len(list_files(body)) == 5
        assert "web_search" not in json.dumps(body) and "encrypted_index" not in json.dumps(body)
