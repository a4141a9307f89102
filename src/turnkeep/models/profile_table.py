"""What each model family accepts. The keys are the fields of `ModelProfile`.

The facts come from the providers' SDKs and documentation, and from the live checks that Pydantic AI
and LiteLLM publish. Prices and context windows come from genai-prices, so `max_input_tokens` only
lowers a listed window, or replaces a missing one.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from turnkeep.models.presets import IMAGE_TYPES

type Fields = Mapping[str, Any]


class Family(Struct, frozen=True):
    """The models that share the first word of their name.

    Attributes:
        rows: Tuples of the words that a name must contain, its least version, and the fields. The
            first match applies, so a version that is newer than the table gets the latest row.
        common_fields: The fields of every row, unless the row overrides them.
        is_latest_without_version: Whether a name without a version is of the latest one. Otherwise
            only a `-latest` alias is, because users name their own deployments.
        catalog_id: The only provider at which the rows apply, if other hosts have their own rules.
    """

    rows: list[tuple[str, tuple[int, ...], dict[str, Any]]]
    common_fields: dict[str, Any] = {}
    is_latest_without_version: bool = False
    catalog_id: str | None = None


_MEGABYTE = 1000 * 1000
_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_XHIGH = (*_LOW_TO_HIGH, "xhigh")
_LOW_TO_MAX = (*_LOW_TO_XHIGH, "max")


def _build_fields(*efforts: str, **fields: Any) -> dict[str, Any]:
    """Return `fields` with `efforts` as the accepted reasoning levels."""
    return {"reasoning_efforts": efforts, **fields}


_CLAUDE = {
    "reasoning_budget_range": None,
    "max_temperature": 1.0,
    "max_input_tokens": 1_000_000,
    "max_output_tokens": 128_000,
    "max_image_side": 8000,
    "many_images_threshold": 20,
    "many_images_max_side": 2000,
    "max_image_bytes": 5 * 1024 * 1024,
    "max_image_count": 600,
    "max_pdf_pages": 600,
    "max_request_bytes": 32 * _MEGABYTE,
    "needs_cache_markers": True,
}
_CLAUDE_4_7 = _build_fields("none", *_LOW_TO_MAX, temperature="never")
_CLAUDE_5 = _CLAUDE_4_7 | {"reasons_by_default": True}
_CLAUDE_5_6 = _CLAUDE_5 | _build_fields(*_LOW_TO_MAX, forced_tool_choice="never")
_CLAUDE_4_6 = _build_fields(
    *("none", *_LOW_TO_HIGH, "max"),
    reasoning_budget_range=(1024, 120_000),
    temperature="without_reasoning",
    forced_tool_choice="without_budget",
)
_CLAUDE_4_5 = _CLAUDE_4_6 | _build_fields(
    *("none", "minimal", *_LOW_TO_MAX),
    reasoning_form="budget",
    reasoning_budget_range=(1024, 59_000),
    max_input_tokens=200_000,
    max_output_tokens=64_000,
    max_image_count=100,
    max_pdf_pages=100,
)
# Before 4.5, the prompt and `max_tokens` together must fit the context window.
_CLAUDE_4 = _CLAUDE_4_5 | {"default_max_tokens": 32_000, "supports_output_schema": False}
_CLAUDE_OPUS_4 = _CLAUDE_4 | {"max_output_tokens": 32_000, "reasoning_budget_range": (1024, 27_000)}
_CLAUDE_3 = _CLAUDE_4 | _build_fields(max_output_tokens=4096, default_max_tokens=4096)

_GPT = {
    "max_temperature": 2.0,
    "reasoning_budget_range": None,
    "temperature": "without_reasoning",
    "max_image_bytes": 20 * _MEGABYTE,
    "max_image_count": 500,
    "max_request_bytes": 50 * _MEGABYTE,
    "supports_cache_key": True,
}
_GPT_5 = _build_fields(
    *("minimal", *_LOW_TO_HIGH),
    reasons_by_default=True,
    max_input_tokens=272_000,
    max_output_tokens=128_000,
)
_GPT_5_2 = _GPT_5 | _build_fields("none", *_LOW_TO_XHIGH, reasons_by_default=False)
_GPT_5_4_MINI = _GPT_5_2 | {"tools_on_chat": "without_reasoning"}
_GPT_5_4 = _GPT_5_4_MINI | {"max_input_tokens": 922_000}
_GPT_5_6 = _GPT_5_4 | _build_fields("none", *_LOW_TO_MAX, reasons_by_default=True)
_GPT_6 = _GPT_5_6 | _build_fields(*_LOW_TO_MAX)
_GPT_6_2 = _GPT_6 | {"caches_instructions": False}
_GPT_PRO = _GPT_5 | _build_fields("medium", "high", "xhigh")
_GPT_CHAT = _GPT_5 | _build_fields("medium", max_input_tokens=128_000, max_output_tokens=16_384)
_GPT_OSS = _build_fields(
    *_LOW_TO_HIGH, reasons_by_default=True, temperature="always", supports_cache_key=False
)
_O_SERIES = _build_fields(*_LOW_TO_HIGH, reasons_by_default=True, max_output_tokens=100_000)

_GEMINI = {
    "max_temperature": 2.0,
    "reasoning_budget_range": None,
    "reasons_by_default": True,
    "max_input_tokens": 1_048_576,
    "max_output_tokens": 65_536,
    "max_image_count": 3600,
    "max_pdf_pages": 1000,
    "max_tool_count": 512,
    "max_request_bytes": 20 * _MEGABYTE,
}
_GEMINI_2_5 = _build_fields(
    *("none", "minimal", *_LOW_TO_MAX), reasoning_form="budget", reasoning_budget_range=(1, 24_576)
)
_GEMINI_2_5_PRO = _GEMINI_2_5 | _build_fields(
    "minimal", *_LOW_TO_MAX, reasoning_budget_range=(128, 32_768)
)
_GEMINI_3 = _build_fields("minimal", *_LOW_TO_HIGH, reasoning_budget_range=(128, 24_576))
_GEMINI_3_6 = _GEMINI_3 | {"temperature": "never"}  # It is deprecated and ignored.
_GEMINI_4 = _build_fields(*_LOW_TO_XHIGH, temperature="never", max_output_tokens=1_048_576)

_DEEPSEEK_4 = _build_fields(
    *("none", "low", "high", "max"),
    reasons_by_default=True,
    forced_tool_choice="without_reasoning",
    max_output_tokens=393_216,
)
_MISTRAL_LARGE_4 = _build_fields(*_LOW_TO_HIGH, max_input_tokens=1_048_576)
_MISTRAL_MEDIUM = _build_fields("none", "high", max_input_tokens=262_144)

# For a model of no known family. A third-party server may accept more than the protocol's owner.
DEFAULTS_BY_PROTOCOL: Mapping[str, Fields] = {
    "anthropic": _build_fields(
        "none", *_LOW_TO_MAX, reasoning_budget_range=(1024, 1_000_000), needs_cache_markers=True
    ),
    "gemini": _build_fields("minimal", *_LOW_TO_HIGH, reasoning_budget_range=(1, 1_000_000)),
}

FAMILIES: Mapping[str, Family] = {
    "claude": Family(
        [
            ("haiku", (5,), _CLAUDE_5),
            ("", (5, 6), _CLAUDE_5_6),
            (
                "sonnet",
                (5, 5),
                _CLAUDE_5
                | {"forced_tool_choice": "never", "disabled_thinking_type": "between_tools"},
            ),
            ("", (5, 1), _CLAUDE_5_6),
            ("fable", (), _CLAUDE_5_6 | {"forced_tool_choice": "always"}),
            ("mythos", (), _CLAUDE_5_6 | {"forced_tool_choice": "always"}),
            ("", (5,), _CLAUDE_5),
            ("", (4, 7), _CLAUDE_4_7),
            ("", (4, 6), _CLAUDE_4_6),
            ("", (4, 5), _CLAUDE_4_5),
            ("opus", (4, 1), _CLAUDE_OPUS_4 | {"supports_output_schema": True}),
            ("opus", (4,), _CLAUDE_OPUS_4),
            ("", (3, 7), _CLAUDE_4),
            ("", (3, 5), _CLAUDE_3 | {"max_output_tokens": 8192}),
            ("", (), _CLAUDE_3),
        ],
        _CLAUDE,
        is_latest_without_version=True,
    ),
    "gpt": Family(
        [
            ("oss", (), _GPT_OSS),
            ("turbo", (), _build_fields()),  # Azure spells 3.5 as `gpt-35-turbo`.
            ("chat latest", (5, 1), _GPT_CHAT),
            ("", (6, 2), _GPT_6_2),
            ("terra", (6,), _GPT_5_6),
            ("luna", (6,), _GPT_5_6),
            ("", (6, 1), _GPT_6),
            ("sol", (6,), _GPT_5_6),
            ("", (6,), _GPT_6),
            ("cyber", (5, 6), _GPT_5_6 | {"max_input_tokens": 272_000}),
            ("", (5, 6), _GPT_5_6),
            ("pro", (5, 4), _GPT_PRO | {"max_input_tokens": 922_000}),
            ("pro", (5, 2), _GPT_PRO),
            ("pro", (5,), _GPT_5 | _build_fields("high", max_output_tokens=272_000)),
            ("mini", (5, 4), _GPT_5_4_MINI),
            ("nano", (5, 4), _GPT_5_4_MINI),
            (
                "",
                (5, 5),
                _GPT_5_4 | {"reasons_by_default": True, "tools_on_chat": "without_effort"},
            ),
            ("", (5, 4), _GPT_5_4),
            ("chat", (5, 1), _GPT_CHAT),
            ("chat", (5,), _GPT_CHAT | _build_fields(reasons_by_default=False)),
            ("", (5, 3), _GPT_5_2),
            ("codex", (5, 2), _GPT_5 | _build_fields(*_LOW_TO_XHIGH)),
            ("codex", (5,), _GPT_5 | _build_fields(*_LOW_TO_HIGH)),
            ("", (5, 2), _GPT_5_2),
            ("", (5, 1), _GPT_5_2 | _build_fields("none", *_LOW_TO_HIGH)),
            ("", (5,), _GPT_5),
            ("", (4, 1), _build_fields(max_output_tokens=32_768)),
            ("o", (4,), _build_fields(max_output_tokens=16_384)),
            ("", (3,), _build_fields()),
        ],
        _GPT,
    ),
    "chatgpt": Family([("", (), _build_fields())], _GPT),
    "o": Family(
        [
            ("mini", (4,), _O_SERIES),
            ("mini", (1,), _O_SERIES | {"media_type_prefixes": ()}),
            ("", (1,), _O_SERIES),
        ],
        _GPT,
    ),
    "gemini": Family(
        [
            ("helium", (), _GEMINI_4 | _build_fields("minimal", *_LOW_TO_XHIGH)),
            ("banana", (), _build_fields("minimal", "medium", "high")),
            ("flash image", (3,), _build_fields("minimal", "high")),
            ("image", (3,), _build_fields("low", "high")),
            ("image", (), _build_fields(reasons_by_default=False)),
            ("argon", (4,), _GEMINI_4 | _build_fields(*_LOW_TO_HIGH)),
            ("carbon", (4,), _GEMINI_4 | _build_fields(*_LOW_TO_HIGH)),
            # An alias can point to either generation, so it gets what both accept.
            ("latest", (3,), _build_fields(*_LOW_TO_HIGH, temperature="never")),
            ("", (4,), _GEMINI_4),
            ("", (3, 7), _GEMINI_3_6 | _build_fields(*_LOW_TO_HIGH)),
            ("pro", (3, 1), _GEMINI_3 | _build_fields(*_LOW_TO_HIGH)),
            ("pro", (3,), _GEMINI_3 | _build_fields("low", "high")),
            ("", (3, 6), _GEMINI_3_6),
            ("", (3,), _GEMINI_3),
            ("pro", (2, 5), _GEMINI_2_5_PRO),
            ("lite", (2, 5), _GEMINI_2_5 | {"reasoning_budget_range": (512, 24_576)}),
            ("", (2, 5), _GEMINI_2_5),
            ("", (), _build_fields(reasons_by_default=False, max_output_tokens=8192)),
        ],
        _GEMINI,
        is_latest_without_version=True,
    ),
    "gemma": Family(
        [
            ("", (4,), _build_fields("minimal", "high", reasoning_budget_range=None)),
            ("", (), _build_fields()),
        ],
        catalog_id="google",
    ),
    "grok": Family(
        [
            ("code", (), _build_fields()),
            ("build", (), _build_fields()),
            ("latest", (5,), _build_fields(*_LOW_TO_HIGH)),
            ("", (5,), _build_fields(*_LOW_TO_XHIGH)),
            ("", (4, 20), _build_fields()),  # It precedes 4.3, and takes no effort.
            ("", (4, 7), _build_fields(*_LOW_TO_XHIGH)),
            ("", (4, 5), _build_fields(*_LOW_TO_HIGH)),
            ("mini", (3,), _build_fields("none", "low", "high")),
            ("", (3,), _build_fields("none", *_LOW_TO_HIGH)),  # xAI serves these with 4.3.
        ],
        {"max_image_bytes": 20 * _MEGABYTE},
    ),
    "deepseek": Family(
        [
            ("chat", (), {}),
            ("reasoner", (), {"reasons_by_default": True, "forced_tool_choice": "never"}),
            ("flash", (4,), _DEEPSEEK_4 | {"media_type_prefixes": IMAGE_TYPES}),
            ("", (4,), _DEEPSEEK_4),
        ],
        is_latest_without_version=True,
        catalog_id="deepseek",
    ),
    "mistral": Family(
        [
            ("large latest", (), _MISTRAL_LARGE_4),
            ("large", (4,), _MISTRAL_LARGE_4),
            ("large", (), _build_fields()),
            ("medium", (3,), _MISTRAL_MEDIUM),
            ("medium 2604", (), _MISTRAL_MEDIUM),
            ("small latest", (), _MISTRAL_MEDIUM),
            ("small 2603", (), _MISTRAL_MEDIUM),
            ("", (5,), _build_fields("low", "high", "max")),
        ],
        catalog_id="mistral",
    ),
    "magistral": Family([("latest", (), _MISTRAL_MEDIUM)], catalog_id="mistral"),
    "ministral": Family([("", (), _build_fields())], catalog_id="mistral"),
    "codestral": Family([("", (), _build_fields())], catalog_id="mistral"),
}
