"""No portable setting or input makes a provider's stand-in refuse a request to a current model."""

from contextlib import suppress
from io import BytesIO

import pytest
from PIL import Image
from support import provider_rules
from support.provider_stand_in import ProviderStandIn

from turnkeep import Media, tool
from turnkeep.errors import ModelError, UsageError

MODELS_BY_PREFIX = {
    "anthropic": provider_rules.CLAUDE_MODELS,
    "openai": provider_rules.OPENAI_MODELS,
    "openai-chat": [name for name in provider_rules.OPENAI_MODELS if not name.endswith("-pro")],
    "gemini": provider_rules.GEMINI_MODELS,
    "openrouter": provider_rules.OPENROUTER_MODELS,
    "deepseek": ["deepseek-flash", "deepseek-v4-pro"],
    "xai": ["grok-4.3", "grok-4.6", "grok-4.7", "grok-4.20"],
    "mistral": ["mistral-large-latest", "mistral-large-2512", "mistral-medium-latest"],
    "groq": ["openai/gpt-oss-120b"],
}
MODELS_WITHOUT_CHAT_TOOLS = {"gpt-6-astra", "gpt-6.1-sol", "gpt-6.2-sol", "gpt-6.3-astra"}
# Each request combines several settings, which keeps the matrix small.
SETTINGS = [
    {"temperature": 0.2},
    {"reasoning": "none", "temperature": 1.5},
    {"reasoning": "minimal", "max_tokens": 8},
    {"reasoning": "low", "temperature": 0, "cache": "1h"},
    {"reasoning": "medium", "max_tokens": 2000},
    {"reasoning": "xhigh", "max_tokens": 500_000},
    {"reasoning": "max"},
    {"reasoning": 100},
    {"reasoning": 100_000, "max_tokens": 4096},
]


@tool(effect="read")
def look():
    """Look."""


@pytest.mark.parametrize("prefix", MODELS_BY_PREFIX)
async def test_no_setting_is_refused(prefix):
    with ProviderStandIn(prefix) as server:
        for name in MODELS_BY_PREFIX[prefix]:
            has_tools = not (prefix == "openai-chat" and name in MODELS_WITHOUT_CHAT_TOOLS)
            options = {"tools": [look.definition], "tool_choice": "look"} if has_tools else {}
            for settings in SETTINGS:
                with suppress(ModelError):
                    await server.make_model(name, **settings).complete(
                        "Hi.", instructions="Help.", **options
                    )
    assert server.refusals == []
    assert len(server.requests) == len(MODELS_BY_PREFIX[prefix]) * len(SETTINGS)


@pytest.mark.parametrize("prefix", ["anthropic", "openai", "openai-chat", "gemini"])
async def test_no_image_or_schema_is_refused(prefix):
    schema = {"properties": {"ids[]": {"type": "array"}}, "anyOf": [{"required": ["$filter"]}]}
    tools = [tool(schema=schema, name="query")(lambda **args: None).definition]
    Image.new("L", (2, 8570)).save(buffer := BytesIO(), "BMP")
    prompt = ["Look.", Media.from_bytes(buffer.getvalue(), "image/png")]
    with ProviderStandIn(prefix) as server:
        for name in MODELS_BY_PREFIX[prefix]:
            if not (prefix == "openai-chat" and name in MODELS_WITHOUT_CHAT_TOOLS):
                assert (await server.make_model(name).complete(prompt, tools=tools)).text == "Done."


@pytest.mark.parametrize(
    ("prefix", "name", "extra_body"),
    [
        ("anthropic", "claude-opus-5-6", {"thinking": {"type": "disabled"}}),
        ("anthropic", "claude-sonnet-5", {"temperature": 0.5}),
        ("openai", "gpt-5.5", {"reasoning": {"effort": "minimal"}}),
        ("openai-chat", "gpt-5.6-sol", {"reasoning_effort": None}),
        (
            "gemini",
            "gemini-2.5-pro",
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        ),
        ("deepseek", "deepseek-flash", {"tool_choice": "required"}),
    ],
)
async def test_a_stand_in_refuses_a_field_that_bypasses_the_profile(prefix, name, extra_body):
    with ProviderStandIn(prefix) as server, pytest.raises(ModelError, match="HTTP 400"):
        model = server.make_model(name, extra_body=extra_body)
        await model.complete("Hi.", tools=[look.definition])


@pytest.mark.parametrize("name", sorted(MODELS_WITHOUT_CHAT_TOOLS))
async def test_tools_that_chat_completions_cannot_serve_are_an_error_before_the_request(name):
    with ProviderStandIn("openai-chat") as server, pytest.raises(UsageError, match="Responses API"):
        await server.make_model(name).complete("Hi.", tools=[look.definition])
    assert server.requests == []
