"""Refusals that no profile predicts, because the model's name does not identify the model."""

import asyncio
import json

import pytest
from support.model_server import make_error_reply
from support.protocols import make_protocol_reply

from turnkeep import Agent, Media, Model, Price, events, tool
from turnkeep.errors import ModelError

ENCRYPTION_REFUSAL = "Encrypted content is not supported with this model."


@tool(effect="read")
def get_time() -> str:
    """Return the time."""
    return "Noon."


def make_model(server, name, **options):
    return Model(name, base_url=server.url, api_key="k", price=Price(1, 1), **options)


def make_responder(protocol, refused_text, message, status=400):
    """Return a reply function that refuses each request whose JSON contains `refused_text`."""

    def respond(body):
        if refused_text in json.dumps(body):
            return make_error_reply(status, message)
        return make_protocol_reply(protocol, ["Done."])

    return respond


@pytest.mark.parametrize(
    ("name", "options", "refused_text", "message", "expected_text"),
    [
        ("azure:production", {}, "encrypted_content", ENCRYPTION_REFUSAL, None),
        (
            "azure:production",
            {"reasoning": "low"},
            '"summary"',
            "Your organization must be verified to generate reasoning summaries.",
            '"effort": "low"',
        ),
        (
            "azure:production",
            {"reasoning": "low"},
            '"effort"',
            "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
            None,
        ),
        (
            "azure:production",
            {"reasoning": "max"},
            '"max"',
            "Unsupported value: 'max' is not supported with the 'gpt-5.5' model. Supported values "
            "are: 'none', 'low', 'medium', 'high', and 'xhigh'.",
            '"effort": "xhigh"',
        ),
        (
            "azure:production",
            {"temperature": 0},
            "temperature",
            "Unsupported parameter: 'temperature' is not supported with this model.",
            None,
        ),
        (
            "openrouter:z-ai/glm-5",
            {"reasoning": "none"},
            '"none"',
            "Reasoning is mandatory for this endpoint and cannot be disabled.",
            '"effort": "minimal"',
        ),
        (
            "ollama:llama3",
            {"reasoning": "low"},
            "reasoning_effort",
            '"llama3" does not support thinking',
            None,
        ),
    ],
)
async def test_refused_setting_is_corrected_once(
    serve, name, options, refused_text, message, expected_text
):
    protocol = "openai" if name.startswith("azure") else "openai-chat"
    server = serve(make_responder(protocol, refused_text, message))
    async with Agent(make_model(server, name, **options), compaction=False) as agent:
        stream = [event async for event in agent.conversation().stream("Hi.")]
        assert stream[-1].result.output == (await agent.run("Hi.")).output == "Done."
    assert len(server.requests) == 3
    assert expected_text is None or expected_text in json.dumps(server.requests[-1])
    notices = [event for event in stream if type(event) is events.Notice]
    assert len(notices) == (refused_text not in ("encrypted_content", '"summary"'))


async def test_concurrent_calls_all_recover(serve):
    server = serve(make_responder("openai", "encrypted_content", ENCRYPTION_REFUSAL))
    async with make_model(server, "azure:production", max_concurrency=2) as model:
        responses = await asyncio.gather(*(model.complete("Hi.") for _ in range(4)))
    assert [response.text for response in responses] == ["Done."] * 4


async def test_refusal_that_a_correction_does_not_end_is_raised(serve):
    server = serve(make_error_reply(400, ENCRYPTION_REFUSAL))
    async with make_model(server, "azure:production") as model:
        with pytest.raises(ModelError, match="Encrypted content"):
            await model.complete("Hi.")
    assert len(server.requests) == 2


async def test_reasoning_that_the_provider_cannot_decrypt_is_dropped(serve):
    def respond(body):
        items = body["input"]
        if len(items) == 1:
            calls = [("call_1", "get_time", "{}")]
            return make_protocol_reply("openai", calls=calls, signature="of-another-resource")
        if any(item.get("type") == "reasoning" for item in items):
            return make_error_reply(400, "The encrypted content gAAA...= could not be verified.")
        if any("id" in item for item in items):
            return make_error_reply(400, "Item was provided without its required 'reasoning' item.")
        return make_protocol_reply("openai", ["Done."])

    server = serve(respond)
    async with Agent(make_model(server, "azure:gpt-5.5"), tools=[get_time]) as agent:
        assert (await agent.run("Time?")).output == "Done."
    assert "Noon." in json.dumps(server.requests[-1])


@pytest.mark.parametrize(
    "cause", ["image: unknown format", "this model is missing data required for image input"]
)
async def test_image_that_ollama_refuses_with_status_500_is_left_out(serve, cause):
    message = f"Failed to create new sequence: failed to process inputs: {cause}"
    server = serve(make_responder("openai-chat", "image_url", message, status=500))
    async with Agent(make_model(server, "ollama:gemma3")) as agent, asyncio.timeout(5):
        result = await agent.run(["Look.", Media.from_bytes(b"unidentifiable", "image/png")])
    assert (result.output, len(server.requests)) == ("Done.", 2)


@pytest.mark.parametrize(
    ("deployment", "model"),
    [("gpt-41-mini", "gpt-4.1-mini"), ("gpt-35", "gpt-3.5"), ("prod-gpt-51", "gpt-5.1")],
)
def test_deployment_name_without_a_dot_finds_its_version(deployment, model):
    assert Model(f"azure:{deployment}").profile == Model(f"azure:{model}").profile


@pytest.mark.parametrize("resource", ["application-inference-profile", "provisioned-model"])
def test_random_id_in_an_arn_names_no_family(resource):
    prefix = f"bedrock:arn:aws:bedrock:us-east-1:123456789012:{resource}"
    assert Model(f"{prefix}/k3o9x2m4a1zz").profile == Model(f"{prefix}/kkkkkkkkkkkk").profile


async def test_profile_selects_the_schema_dialect_and_the_gemini_version(serve):
    definition = get_time.definition.__replace__(
        parameters={"type": "object", "properties": {"$top": {"type": "integer"}}}
    )
    server = serve(make_protocol_reply("openai-chat", ["Done."]))
    async with make_model(server, "openai-chat:production", profile="claude-opus-5-6") as model:
        await model.complete("Hi.", tools=[definition])
    assert list(server.requests[0]["tools"][0]["function"]["parameters"]["properties"]) == ["top"]

    search = definition.__replace__(hosted_options={})
    tuned_model = make_model(server, "gemini:tunedModels/support", profile="gemini-2.5-flash")
    assert not tuned_model.can_search_web(search, has_other_tools=True)
