"""The URL, credentials and protocol differences of each model prefix."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

AUTHORIZATION_HEADER = "Authorization"
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
IMAGE_AND_PDF_TYPES = (*IMAGE_TYPES, "application/pdf")
_GEMINI_MEDIA_TYPES = (
    *("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif"),
    *("application/pdf", "audio/", "video/"),
)


class Preset(Struct, frozen=True):
    """A provider's URL and credentials, and its deviations from its wire protocol.

    Attributes:
        base_url: The default URL. It is empty if each user has their own.
        base_url_variable: The environment variable that overrides `base_url`.
        api_path: Appended to the base URL, which the provider's SDK accepts without this path.
        key_variables: Pairs of an environment variable that may hold the API key and the header
            that carries it, in order of precedence.
        key_header: The header that carries `api_key` if there are no `key_variables`.
        cloud: The cloud that adjusts this preset to the model, and has credentials of its own.
        claude_url_variable: The `base_url_variable` of Claude models on that cloud.
        is_self_hosted: Whether users run the server themselves, so that it needs no key.
        reports_context_window: Whether `/api/ps` reports a loaded model's window, as on Ollama.
        header_variables: Pairs of an environment variable and the additional header that it sets.
        catalog_id: The provider's id in genai-prices.
        reports_cost: Whether the server includes the cost in its usage data.
        media_type_prefixes: The prefixes of the media types that the server accepts, unless the
            model's family has its own.
        profile_overrides: The `ModelProfile` fields that this provider sets for all of its models.
        supports_schema_with_tools: Whether an output schema may be sent together with tools. Some
            servers reject the combination, or apply the schema to every response.
        max_tokens_field: The name of the field for the output token limit.
        output_format: The strictest `response_format` that the server accepts when streaming.
        reasoning_style: Whether `reasoning` is sent as `reasoning_effort`, as a `reasoning` object,
            or as a `thinking` switch with an effort.
        reasoning_replay: Whether reasoning is sent back in the field in which it arrived. `always`
            sends `reasoning_content` in every assistant message, even if it is empty.
        requires_short_call_ids: Whether tool call ids must be nine letters or digits.
        allows_user_after_results: Whether a user message may directly follow a tool message.
        forwards_cache_control: Whether a top-level `cache_control` field reaches the model.
    """

    protocol: Literal["chat", "responses", "anthropic", "gemini"]
    base_url: str
    base_url_variable: str = ""
    api_path: str = ""
    key_variables: tuple[tuple[str, str], ...] = ()
    key_header: str = AUTHORIZATION_HEADER
    cloud: Literal["bedrock", "vertex", "azure"] | None = None
    claude_url_variable: str = ""
    is_self_hosted: bool = False
    reports_context_window: bool = False
    header_variables: tuple[tuple[str, str], ...] = ()
    catalog_id: str = ""
    reports_cost: bool = False
    media_type_prefixes: tuple[str, ...] = IMAGE_AND_PDF_TYPES
    profile_overrides: Mapping[str, Any] = {}
    supports_schema_with_tools: bool = True
    # The remaining fields apply only to Chat Completions.
    max_tokens_field: str = "max_tokens"
    supports_tool_choice: bool = True
    output_format: Literal["json_schema", "json_object"] | None = "json_schema"
    supports_stream_options: bool = True
    reasoning_style: Literal["effort", "object", "switch"] = "effort"
    reasoning_replay: Literal["never", "as_given", "always"] = "as_given"
    requires_short_call_ids: bool = False
    allows_user_after_results: bool = True
    forwards_cache_control: bool = False


_OPENAI = Preset(
    "responses",
    "https://api.openai.com/v1",
    "OPENAI_BASE_URL",
    key_variables=(("OPENAI_API_KEY", AUTHORIZATION_HEADER),),
    header_variables=(
        ("OPENAI_ORG_ID", "OpenAI-Organization"),
        ("OPENAI_PROJECT_ID", "OpenAI-Project"),
    ),
    catalog_id="openai",
    max_tokens_field="max_completion_tokens",
)
_AZURE = Preset(
    "responses",
    "",
    "AZURE_OPENAI_ENDPOINT",
    "/openai/v1",
    key_variables=(
        ("AZURE_OPENAI_API_KEY", "api-key"),
        ("AZURE_OPENAI_AD_TOKEN", AUTHORIZATION_HEADER),
    ),
    cloud="azure",
    catalog_id="azure",
    max_tokens_field="max_completion_tokens",
)
_SELF_HOSTED = Preset(
    "chat",
    "",
    is_self_hosted=True,
    media_type_prefixes=IMAGE_TYPES,
    supports_schema_with_tools=False,
)

PRESETS = frozendict(
    {
        "openai": _OPENAI,
        "openai-chat": replace(_OPENAI, protocol="chat", profile_overrides={"max_tool_count": 128}),
        "anthropic": Preset(
            "anthropic",
            "https://api.anthropic.com",
            "ANTHROPIC_BASE_URL",
            "/v1",
            key_variables=(
                ("ANTHROPIC_API_KEY", "x-api-key"),
                ("ANTHROPIC_AUTH_TOKEN", AUTHORIZATION_HEADER),
            ),
            catalog_id="anthropic",
        ),
        "gemini": Preset(
            "gemini",
            "https://generativelanguage.googleapis.com",
            "GOOGLE_GEMINI_BASE_URL",
            "/v1beta",
            key_variables=(
                ("GOOGLE_API_KEY", "x-goog-api-key"),
                ("GEMINI_API_KEY", "x-goog-api-key"),
            ),
            catalog_id="google",
            media_type_prefixes=_GEMINI_MEDIA_TYPES,
        ),
        "ollama": replace(
            _SELF_HOSTED,
            base_url="http://localhost:11434/v1",
            base_url_variable="OLLAMA_HOST",
            reports_context_window=True,
            supports_tool_choice=False,
            profile_overrides={"reasoning_efforts": ("none", "low", "medium", "high", "max")},
        ),
        "llamacpp": replace(
            _SELF_HOSTED,
            base_url="http://localhost:8080/v1",
            key_variables=(("LLAMA_API_KEY", AUTHORIZATION_HEADER),),
        ),
        "vllm": replace(
            _SELF_HOSTED,
            base_url="http://localhost:8000/v1",
            key_variables=(("VLLM_API_KEY", AUTHORIZATION_HEADER),),
        ),
        "openrouter": Preset(
            "chat",
            "https://openrouter.ai/api/v1",
            key_variables=(("OPENROUTER_API_KEY", AUTHORIZATION_HEADER),),
            catalog_id="openrouter",
            reports_cost=True,
            supports_schema_with_tools=False,
            reasoning_style="object",
            forwards_cache_control=True,
            profile_overrides={"tools_on_chat": "always"},
        ),
        "deepseek": Preset(
            "chat",
            "https://api.deepseek.com",
            key_variables=(("DEEPSEEK_API_KEY", AUTHORIZATION_HEADER),),
            catalog_id="deepseek",
            media_type_prefixes=(),
            supports_schema_with_tools=False,
            output_format="json_object",
            reasoning_style="switch",
            reasoning_replay="always",
        ),
        "groq": Preset(
            "chat",
            "https://api.groq.com/openai/v1",
            key_variables=(("GROQ_API_KEY", AUTHORIZATION_HEADER),),
            catalog_id="groq",
            media_type_prefixes=IMAGE_TYPES,
            supports_schema_with_tools=False,
            max_tokens_field="max_completion_tokens",
            output_format=None,
            reasoning_replay="never",
        ),
        "mistral": Preset(
            "chat",
            "https://api.mistral.ai/v1",
            key_variables=(("MISTRAL_API_KEY", AUTHORIZATION_HEADER),),
            catalog_id="mistral",
            media_type_prefixes=IMAGE_TYPES,
            supports_schema_with_tools=False,
            supports_stream_options=False,
            reasoning_replay="never",
            requires_short_call_ids=True,
            allows_user_after_results=False,
        ),
        "xai": Preset(
            "chat",
            "https://api.x.ai/v1",
            key_variables=(("XAI_API_KEY", AUTHORIZATION_HEADER),),
            catalog_id="x-ai",
            media_type_prefixes=("image/png", "image/jpeg"),
        ),
        "azure": _AZURE,
        "azure-chat": replace(_AZURE, protocol="chat", profile_overrides={"max_tool_count": 128}),
        "bedrock": Preset(
            "chat",
            "",
            "AWS_BEDROCK_BASE_URL",
            key_variables=(("AWS_BEARER_TOKEN_BEDROCK", AUTHORIZATION_HEADER),),
            cloud="bedrock",
            claude_url_variable="ANTHROPIC_BEDROCK_BASE_URL",
            catalog_id="aws",
            profile_overrides={"supports_web_search": False},
            supports_schema_with_tools=False,
            max_tokens_field="max_completion_tokens",
        ),
        "vertex": Preset(
            "gemini",
            "",
            "GOOGLE_VERTEX_BASE_URL",
            "/v1beta1",
            key_header="x-goog-api-key",
            cloud="vertex",
            claude_url_variable="ANTHROPIC_VERTEX_BASE_URL",
            catalog_id="google",
            media_type_prefixes=_GEMINI_MEDIA_TYPES,
        ),
    }
)
