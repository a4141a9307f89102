"""The requests that each provider is documented to refuse.

The rules are written from the providers' SDKs and documentation, and from the live checks that
Pydantic AI and LiteLLM publish. They list models by exact name and import nothing from Turnkeep,
so that a mistake in its profile table fails a test.

A rule takes the model's name and the request body, and yields a message for each violation.
"""

from functools import partial

from support.input_rules import check_inputs

_EVERY_CLAUDE_EFFORT = {"low", "medium", "high", "xhigh", "max"}
_CLAUDE_BUDGET_ONLY = {
    "claude-haiku-4-5",
    "claude-sonnet-4-5",
    "claude-opus-4-5",
    "claude-opus-4-1",
}
_CLAUDE_4_6 = {"claude-sonnet-4-6", "claude-opus-4-6"}
_CLAUDE_ALWAYS_THINKING = {
    *("claude-fable-5", "claude-fable-5-1", "claude-fable-5-2", "claude-mythos-5-2"),
    *("claude-opus-5-5", "claude-opus-5-6", "claude-sonnet-5-6"),
}
_CLAUDE_WITHOUT_FORCED_CHOICE = _CLAUDE_ALWAYS_THINKING - {"claude-fable-5"} | {"claude-sonnet-5-5"}
_CLAUDE_ADAPTIVE_ONLY = _CLAUDE_ALWAYS_THINKING | {
    *("claude-opus-4-7", "claude-opus-4-8", "claude-opus-5"),
    *("claude-sonnet-5", "claude-sonnet-5-5", "claude-haiku-5-5"),
}
CLAUDE_MODELS = sorted(_CLAUDE_BUDGET_ONLY | _CLAUDE_4_6 | _CLAUDE_ADAPTIVE_ONLY)

# The efforts that each model accepts on Responses, and the one that it uses by default.
_OPENAI_EFFORTS = {
    "gpt-4.1": ("", "none"),
    "gpt-4o-mini": ("", "none"),
    "o3": ("low medium high", "medium"),
    "o4-mini": ("low medium high", "medium"),
    "gpt-5": ("minimal low medium high", "medium"),
    "gpt-5-mini": ("minimal low medium high", "medium"),
    "gpt-5-pro": ("high", "high"),
    "gpt-5.1": ("none low medium high", "none"),
    "gpt-5.2": ("none low medium high xhigh", "none"),
    "gpt-5.3-chat-latest": ("medium", "medium"),
    "gpt-5.4": ("none low medium high xhigh", "none"),
    "gpt-5.4-mini": ("none low medium high xhigh", "none"),
    "gpt-5.5": ("none low medium high xhigh", "medium"),
    "gpt-5.5-pro": ("medium high xhigh", "high"),
    "gpt-5.6-sol": ("none low medium high xhigh max", "medium"),
    "gpt-6-sol": ("none low medium high xhigh max", "medium"),
    "gpt-6-luna": ("none low medium high xhigh max", "medium"),
    "gpt-6.1-terra": ("none low medium high xhigh max", "medium"),
    "gpt-6-astra": ("low medium high xhigh max", "medium"),
    "gpt-6.1-sol": ("low medium high xhigh max", "medium"),
    "gpt-6.2-sol": ("low medium high xhigh max", "medium"),
    "gpt-6.3-astra": ("low medium high xhigh max", "medium"),
}
OPENAI_MODELS = list(_OPENAI_EFFORTS)

_GEMINI_LEVELS = {
    "gemini-2.0-flash": "",
    "gemini-2.5-pro": "",
    "gemini-2.5-flash": "",
    "gemini-2.5-flash-lite": "",
    "gemini-3-flash-preview": "MINIMAL LOW MEDIUM HIGH",
    "gemini-3.1-pro-preview": "LOW MEDIUM HIGH",
    "gemini-3.5-flash": "MINIMAL LOW MEDIUM HIGH",
    "gemini-3.7-flash": "LOW MEDIUM HIGH",
    "gemini-3.8-flash": "LOW MEDIUM HIGH",
    "gemini-4-argon": "LOW MEDIUM HIGH",
    "gemini-4-carbon": "LOW MEDIUM HIGH",
    "gemini-4-neon": "LOW MEDIUM HIGH XHIGH",
    "gemini-helium": "MINIMAL LOW MEDIUM HIGH XHIGH",
    "gemma-4-31b-it": "MINIMAL HIGH",
}
_GEMINI_BUDGETS = {
    "gemini-2.0-flash": [],
    "gemini-2.5-pro": [range(128, 32_769)],
    "gemini-2.5-flash": [range(24_577)],
    "gemini-2.5-flash-lite": [range(1), range(512, 24_577)],
    "gemini-3.1-pro-preview": [range(1, 32_769)],
    "gemma-4-31b-it": [],
}
GEMINI_MODELS = list(_GEMINI_LEVELS)

# The values of `reasoning_effort` on other Chat Completions servers.
_CHAT_EFFORTS = {
    "grok-4.3": "none low medium high",
    "grok-4.6": "low medium high",
    "grok-4.7": "low medium high xhigh",
    "grok-4.20": "",
    "mistral-large-latest": "low medium high",
    "mistral-large-2512": "",
    "mistral-medium-latest": "none high",
    "mistral-small-2603": "none high",
    "openai/gpt-oss-120b": "low medium high",
}
_OPENROUTER_MANDATORY_REASONING = {
    *("anthropic/claude-opus-5.6", "anthropic/claude-sonnet-5.5", "~anthropic/claude-opus-latest"),
    *("google/gemini-3.8-flash", "openai/gpt-6.2-sol", "~openai/gpt-sol-latest"),
}
OPENROUTER_MODELS = sorted(_OPENROUTER_MANDATORY_REASONING)


def check_claude_thinking(model, body):
    thinking = body.get("thinking", {})
    thinking_type = thinking.get("type")
    if thinking_type == "enabled":
        if model in _CLAUDE_ADAPTIVE_ONLY:
            yield '"thinking.type.enabled" is not supported for this model.'
        if not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            yield "budget_tokens must be at least 1024, and less than max_tokens."
    if thinking_type == "adaptive" and model in _CLAUDE_BUDGET_ONLY:
        yield "Adaptive thinking is not supported on this model."
    if thinking_type == "disabled" and model in _CLAUDE_ALWAYS_THINKING | {"claude-sonnet-5-5"}:
        yield '"thinking.type.disabled" is not supported for this model.'
    if thinking_type == "between_tools" and model != "claude-sonnet-5-5":
        yield '"thinking.type.between_tools" is not supported for this model.'
    if effort := body.get("output_config", {}).get("effort"):
        if effort not in _EVERY_CLAUDE_EFFORT or (effort == "xhigh" and model in _CLAUDE_4_6):
            yield f"This model does not support effort level {effort!r}."


def check_claude_sampling(model, body):
    if "temperature" not in body:
        return
    if model in _CLAUDE_ADAPTIVE_ONLY:
        yield "temperature is deprecated for this model."
    if not 0 <= body["temperature"] <= 1:
        yield "temperature must be from 0 to 1."
    if body.get("thinking", {}).get("type") in ("enabled", "adaptive") and body["temperature"] != 1:
        yield "temperature may only be set to 1 when thinking is enabled."


def check_claude_tool_choice(model, body):
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        if model in _CLAUDE_WITHOUT_FORCED_CHOICE:
            yield 'tool_choice: type "tool" and "any" are not supported for this model.'
        if body.get("thinking", {}).get("type") == "enabled":
            yield "Thinking may not be enabled when tool_choice forces tool use."


def check_claude_max_tokens(model, body):
    limit = 64_000 if model in _CLAUDE_BUDGET_ONLY else 128_000
    if body["max_tokens"] > (32_000 if model == "claude-opus-4-1" else limit):
        yield f"max_tokens: {body['max_tokens']} is over the maximum for {model}."


def check_claude_cache_markers(model, body):
    blocks = [*body.get("tools", ()), *body.get("system", ())]
    blocks += [block for message in body["messages"] for block in message["content"]]
    ttls = [block["cache_control"].get("ttl", "5m") for block in blocks if "cache_control" in block]
    if len(ttls) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if ttls != sorted(ttls):
        yield "A ttl='1h' cache_control block must not come after a ttl='5m' block."


def _get_openai_effort(body):
    return body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")


def check_openai_reasoning(model, body):
    if model not in _OPENAI_EFFORTS:
        return
    efforts, default_effort = _OPENAI_EFFORTS[model]
    effort = _get_openai_effort(body)
    if effort and (effort not in efforts.split() or (effort == "max" and "messages" in body)):
        yield f"Unsupported value: {effort!r} is not supported with the {model!r} model."
    if "temperature" in body and (effort or default_effort) != "none":
        yield "Unsupported parameter: 'temperature' is not supported with this model."
    if "include" in body and not efforts:
        yield "Encrypted content is not supported with this model."


def check_openai_chat_tools(model, body):
    effort = _get_openai_effort(body)
    if model in _OPENAI_EFFORTS and model.startswith(("gpt-5.4", "gpt-5.6", "gpt-6")):
        effort = effort or _OPENAI_EFFORTS[model][1]
    elif model != "gpt-5.5":
        return
    if "tools" in body and effort not in (None, "none"):
        yield f"Function tools with reasoning_effort are not supported for {model}."


def check_openai_max_tokens(model, body):
    if "max_tokens" in body:
        yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    limit = {"gpt-4.1": 32_768, "gpt-4o-mini": 16_384, "o3": 100_000}.get(model, 128_000)
    if model in _OPENAI_EFFORTS and body.get("max_completion_tokens", 1) > limit:
        yield f"This model supports at most {limit} completion tokens."
    if body.get("max_output_tokens", 16) < 16:
        yield "Invalid 'max_output_tokens': expected a value >= 16."
    if len(body.get("prompt_cache_key", "")) > 64:
        yield "Invalid 'prompt_cache_key': expected a string with maximum length 64."


def check_gemini_thinking(model, body):
    config = body.get("generationConfig", {}).get("thinkingConfig", {})
    level, budget = config.get("thinkingLevel"), config.get("thinkingBudget")
    if level and budget is not None:
        yield "You can only set one of thinking budget and thinking level."
    if level and model in _GEMINI_LEVELS and level not in _GEMINI_LEVELS[model].split():
        yield f"Thinking level {level} is not supported for this model."
    if budget is not None and model in _GEMINI_BUDGETS:
        if not any(budget in accepted for accepted in _GEMINI_BUDGETS[model]):
            yield f"Budget {budget} is invalid for this model."


def check_chat_effort(model, body):
    effort = body.get("reasoning_effort")
    if effort and model in _CHAT_EFFORTS and effort not in _CHAT_EFFORTS[model].split():
        yield f"reasoning_effort={effort!r} is not supported by {model}."


def check_deepseek_tool_choice(model, body):
    is_thinking = model != "deepseek-chat" and body.get("thinking") != {"type": "disabled"}
    if is_thinking and body.get("tool_choice", "auto") not in ("auto", "none"):
        yield "Thinking mode does not support this tool_choice."


def check_openrouter_reasoning(model, body):
    if body.get("reasoning") == {"effort": "none"} and model in _OPENROUTER_MANDATORY_REASONING:
        yield "Reasoning is mandatory for this endpoint and cannot be disabled."


_OPENAI_RULES = [check_openai_reasoning, check_openai_max_tokens, partial(check_inputs, "openai")]

# By the model prefix whose provider and protocol the stand-in imitates.
RULES_BY_PREFIX = {
    "anthropic": [
        check_claude_thinking,
        check_claude_sampling,
        check_claude_tool_choice,
        check_claude_max_tokens,
        check_claude_cache_markers,
        partial(check_inputs, "anthropic"),
    ],
    "openai": [*_OPENAI_RULES],
    "openai-chat": [*_OPENAI_RULES, check_openai_chat_tools],
    "gemini": [check_gemini_thinking, partial(check_inputs, "gemini")],
    "deepseek": [check_deepseek_tool_choice],
    "openrouter": [check_openrouter_reasoning],
    "xai": [check_chat_effort],
    "mistral": [check_chat_effort],
    "groq": [check_chat_effort],
}
