"""Model profiles: lookup by name, overrides, and their effect on requests."""

import json

import pytest
from support.protocols import make_protocol_reply
from support.provider_stand_in import ProviderStandIn

from turnkeep import Agent, Media, Model, tool
from turnkeep.errors import UsageError
from turnkeep.events import Notice
from turnkeep.models import ModelProfile


@tool(effect="read")
def look():
    """Look."""
    return "seen"


async def get_request_body(prefix, name, prompt="Hi.", instructions="Help.", **options):
    """Return the body that a model with `options` sends to its provider's stand-in."""
    with ProviderStandIn(prefix) as server:
        await server.make_model(name, **options).complete(prompt, instructions=instructions)
    return server.requests[0]


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            "claude-sonnet-4-5",
            [
                "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
                "arn:aws:bedrock:us-east-1:1:inference-profile/eu.anthropic.claude-sonnet-4-5-v1:0",
                "claude-sonnet-4-5@20250929",
                "anthropic/claude-4.5-sonnet:thinking",
                "databricks-Claude-Sonnet-4-5",
            ],
        ),
        ("claude-sonnet-4-0", ["claude-sonnet-4-20250514", "claude-sonnet-4@20250514"]),
        ("claude-opus-5-6", ["~anthropic/claude-opus-latest", "claude-opus-7", "claude-epic-6"]),
        ("gpt-5", ["gpt-5-2025-08-07", "ft:gpt-5-2025-08-07:acme::9", "prod-gpt5"]),
        ("gpt-6.2-sol", ["global.openai.gpt-6.2-sol", "system.ai.gpt-6-2-sol", "gpt-7-luna"]),
        ("gpt-4", ["gpt-35-turbo", "gpt-4-1106-preview", "chatgpt-4o-latest"]),
        ("gemini-2.5-pro", ["models/gemini-2.5-pro", "google/gemini-2.5-pro-preview-05-06"]),
        ("gemini-4-neon", ["gemini-5-xenon"]),
        ("m", ["my-gpt-deployment", "qwen3-o", "deepseek-v4-pro"]),
    ],
)
def test_every_spelling_of_a_model_has_its_profile(name, spellings):
    expected = Model(f"openai:{name}").profile
    assert (expected == ModelProfile()) == (name == "m")
    assert [other for other in spellings if Model(f"openai:{other}").profile != expected] == []


def test_a_self_hosted_model_has_no_hosted_family():
    assert Model("vllm:claude-opus-5-distilled").profile.temperature == "always"


@pytest.mark.parametrize(
    ("prefix", "name", "reasoning", "expected"),
    [
        ("anthropic", "claude-opus-5-6", "none", '"effort": "low"'),
        ("anthropic", "claude-sonnet-5-5", "none", '"type": "between_tools"'),
        ("anthropic", "claude-opus-5", "none", '"type": "disabled"'),
        ("anthropic", "claude-opus-4-7", 8000, '"effort": "medium"'),
        ("anthropic", "claude-sonnet-4-6", 4096, '"budget_tokens": 4096'),
        ("anthropic", "claude-sonnet-4-6", "xhigh", '"effort": "max"'),
        ("anthropic", "claude-haiku-4-5", "high", '"budget_tokens": 16384'),
        ("anthropic", "claude-opus-5-6", "max", '"max_tokens": 128000'),
        ("openai", "gpt-5.5", "minimal", '"effort": "low"'),
        ("openai", "gpt-5", "none", '"effort": "minimal"'),
        ("openai", "gpt-6.2-sol", "max", '"effort": "max"'),
        ("openai", "unknown", "minimal", '"effort": "minimal"'),
        ("openai-chat", "gpt-6.2-sol", "max", '"reasoning_effort": "xhigh"'),
        ("gemini", "gemini-4-neon", "max", '"thinkingLevel": "XHIGH"'),
        ("gemini", "gemini-2.5-flash", "none", '"thinkingBudget": 0'),
        ("mistral", "mistral-small-latest", "low", '"reasoning_effort": "high"'),
        ("openrouter", "qwen/qwen3", 3000, '"reasoning": {"max_tokens": 3000}'),
    ],
)
async def test_reasoning_is_sent_as_the_nearest_accepted_value(prefix, name, reasoning, expected):
    assert expected in json.dumps(await get_request_body(prefix, name, reasoning=reasoning))


async def test_temperature_is_kept_where_it_is_accepted():
    for prefix, name, reasoning in [
        ("openai", "gpt-5.5", "none"),
        ("openai", "gpt-5.4", None),
        ("anthropic", "claude-sonnet-4-6", None),
    ]:
        body = await get_request_body(prefix, name, temperature=0, reasoning=reasoning)
        assert body["temperature"] == 0


async def test_a_changed_setting_is_one_notice_in_each_conversation_and_one_warning(caplog):
    call_reply = make_protocol_reply("anthropic", calls=[("c", "look", "{}")])
    with ProviderStandIn(
        "anthropic", call_reply, make_protocol_reply("anthropic", ["A"])
    ) as server:
        agent = Agent(server.make_model("claude-opus-5-6", temperature=0.2), tools=[look])
        for _ in range(2):
            events = [event async for event in agent.conversation().stream("Hi.")]
            assert [event.message for event in events if type(event) is Notice] == [
                "anthropic:claude-opus-5-6 does not accept temperature=0.2, so it is left out."
            ]
    assert caplog.text.count("does not accept") == 1


async def test_an_agent_with_tools_that_its_model_cannot_call_fails_before_the_turn():
    with ProviderStandIn("openai-chat") as server:
        model = server.make_model("gpt-6.2-sol")
        with pytest.raises(UsageError, match="cannot call tools through Chat Completions"):
            await Agent(model, tools=[look]).run("Hi.")
        assert server.requests == []
        assert (await Agent(model).run("Hi.")).output == "Done."


def test_a_profile_can_be_overridden():
    base = Model("openai:gpt-6.2-sol")
    deployment = Model("openai:production", profile="gpt-6.2-sol")
    assert (deployment.profile, deployment.context_window) == (base.profile, 922_000)
    assert deployment.reports_cost()
    fields = {"base": "gpt-6.2-sol", "reasoning_efforts": ["low"]}
    changed = Model("vllm:production", profile=fields).profile
    assert (changed.reasoning_efforts, changed.caches_instructions) == (("low",), False)
    assert Model("openai:gpt-5", profile=ModelProfile()).profile == ModelProfile()


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"max_output_token": 5}, "Did you mean 'max_output_tokens'"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning_efforts": ["huge"]}, "huge"),
        ("llama-9", "known family"),
        (3, "a dict"),
    ],
)
def test_an_invalid_profile_is_rejected(profile, expected):
    with pytest.raises(UsageError, match=expected):
        Model("openai:m", profile=profile)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai:gpt-5.4-mini", 272_000),
        ("openai:gpt-4o", 128_000),
        ("mistral:mistral-large-latest", 1_048_576),
        ("openrouter:openai/gpt-6.2-sol", 922_000),
        ("gemini:gemini-3.1-pro-preview", 1_048_576),
        ("anthropic:claude-opus-9", 1_000_000),
    ],
)
def test_the_context_window_is_the_limit_on_input(name, expected):
    assert Model(name).context_window == expected


async def test_images_are_sent_only_to_the_deepseek_models_that_read_them():
    prompt = ["See.", Media("image/gif", "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=")]
    for name, is_sent in [("deepseek-flash", True), ("deepseek-v4-pro", False)]:
        assert ("image_url" in str(await get_request_body("deepseek", name, prompt))) == is_sent


async def test_instructions_are_sent_where_the_model_caches_them():
    newer = await get_request_body("openai", "gpt-6.3-astra")
    assert newer["input"][0] == {"role": "developer", "content": "Help."}
    assert "instructions" not in newer
    assert (await get_request_body("openai", "gpt-6.1-sol"))["instructions"] == "Help."


@pytest.mark.parametrize("prefix", ["openai", "openai-chat"])
async def test_requests_with_the_same_prefix_share_a_cache_key(prefix):
    first, same_prefix, other_prefix = [
        (await get_request_body(prefix, "gpt-5.5", *texts))["prompt_cache_key"]
        for texts in [("A", "Help."), ("B", "Help."), ("A", "Other.")]
    ]
    assert first == same_prefix != other_prefix
    assert "prompt_cache_key" not in await get_request_body(prefix, "gpt-5.5", cache=False)
    assert "prompt_cache_key" not in await get_request_body(prefix, "llama-4")


async def test_claude_gets_a_cache_marker_under_an_openrouter_alias():
    body = await get_request_body("openrouter", "~anthropic/claude-opus-latest", cache="1h")
    assert body["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert "cache_control" not in await get_request_body("openrouter", "openai/gpt-6.2-sol")


async def test_the_one_hour_cache_is_requested_and_priced():
    reply = make_protocol_reply("anthropic", ["Done."])
    reply.chunks[0] = reply.chunks[0].replace(
        b'"input_tokens": 10', b'"cache_creation_input_tokens": 100000'
    )
    with ProviderStandIn("anthropic", reply) as server:
        short_usage, long_usage = [
            (await model.complete("Hi.", instructions="Help.")).usage
            for cache in (True, "1h")
            if (model := server.make_model("claude-opus-5-6", cache=cache, price=None))
        ]
    assert [raw.count(b'"ttl":"1h"') for raw in server.raw_requests] == [0, 2]
    assert long_usage.cost / short_usage.cost == pytest.approx(2 / 1.25, rel=0.01)
