"""`ModelProfile`, which says what a model accepts, and its lookup by the model's name."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from turnkeep._internal.option_names import validate_option_names
from turnkeep.errors import UsageError
from turnkeep.models.presets import IMAGE_AND_PDF_TYPES, Preset
from turnkeep.models.profile_table import DEFAULTS_BY_PROTOCOL, FAMILIES, Fields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""How much a model reasons. It is converted to the nearest level or budget that a model accepts."""

EFFORTS: tuple[Effort, ...] = get_args(Effort)

_Count = Annotated[int, Meta(gt=0)]
_LATEST_VERSION = (sys.maxsize,)


class ModelProfile(Struct, frozen=True, kw_only=True):
    """What one model accepts at one provider. A limit of None is unknown, and is not applied.

    Attributes:
        reasoning_efforts: The accepted reasoning levels. It is empty if the model does not reason.
            If None, `reasoning` is sent as given.
        reasoning_form: Whether the provider's own API takes a level as an effort, or only as a
            token budget.
        reasoning_budget_range: The least and greatest token budget, or None if a budget is refused.
        reasons_by_default: Whether the model reasons if `reasoning` is not set.
        disabled_thinking_type: The `thinking.type` that turns reasoning off in Anthropic's API.
        supports_encrypted_reasoning: Whether the Responses API returns reasoning to be sent back.
        supports_reasoning_summary: Whether the Responses API returns a summary of the reasoning.
        temperature: When the model accepts a temperature.
        max_temperature: The greatest temperature.
        forced_tool_choice: When the model accepts a `tool_choice` that forces a call.
            `without_budget` means unless reasoning is sent as a token budget.
        tools_on_chat: When the model accepts tools through Chat Completions. `without_effort`
            means unless `reasoning` is set to a level above `none`.
        supports_output_schema: Whether Anthropic's API accepts an output schema for the model.
        max_input_tokens: The limit on a prompt, which can be less than the context window.
        max_output_tokens: The limit on `max_tokens`.
        default_max_tokens: The `max_tokens` for Anthropic's API, which requires one. If None, it is
            `max_output_tokens`.
        media_type_prefixes: The prefixes of the media types that the model reads.
        max_image_side: The limit on an image's width and height, in pixels.
        many_images_threshold: Above this number of images in a request, `many_images_max_side`
            replaces `max_image_side`.
        many_images_max_side: See `many_images_threshold`.
        max_image_bytes: The limit on the length of one image in base64.
        max_image_count: The limit on the number of images in a request.
        max_pdf_pages: The limit on the pages of a PDF. Each page also counts as an image.
        max_tool_count: The limit on the number of tools in a request.
        max_request_bytes: The limit on the length of a request body.
        supports_web_search: Whether the provider offers its protocol's web search for the model.
        needs_cache_markers: Whether the model caches a prompt only on request, as Claude does.
        supports_cache_key: Whether the model takes `prompt_cache_key`.
        caches_instructions: Whether the Responses API caches the `instructions` field. If false,
            the instructions are sent as a leading developer message.
    """

    reasoning_efforts: tuple[Effort, ...] | None = None
    reasoning_form: Literal["effort", "budget"] = "effort"
    reasoning_budget_range: tuple[_Count, _Count] | None = None
    reasons_by_default: bool = False
    disabled_thinking_type: Literal["disabled", "between_tools"] = "disabled"
    supports_encrypted_reasoning: bool = True
    supports_reasoning_summary: bool = True
    temperature: Literal["always", "without_reasoning", "never"] = "always"
    max_temperature: float | None = None
    forced_tool_choice: Literal["always", "without_budget", "without_reasoning", "never"] = "always"
    tools_on_chat: Literal["always", "without_effort", "without_reasoning"] = "always"
    supports_output_schema: bool = True
    max_input_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    default_max_tokens: _Count | None = None
    media_type_prefixes: tuple[str, ...] = IMAGE_AND_PDF_TYPES
    max_image_side: _Count | None = None
    many_images_threshold: _Count | None = None
    many_images_max_side: _Count | None = None
    max_image_bytes: _Count | None = None
    max_image_count: _Count | None = None
    max_pdf_pages: _Count | None = None
    max_tool_count: _Count | None = None
    max_request_bytes: _Count | None = None
    supports_web_search: bool = True
    needs_cache_markers: bool = False
    supports_cache_key: bool = False
    caches_instructions: bool = True


def find_profile(
    preset: Preset, base_model: str | None, model: str, overrides: Fields
) -> ModelProfile:
    """Return the profile of the model named `model` at the provider `preset`.

    Each of these overrides the one before it: the protocol's defaults, the preset's media types,
    the model's family, `preset.profile_overrides`, and the user's `overrides`. The family is that
    of `base_model`, if the user named one. Otherwise a self-hosted model has none, because the
    table describes hosted APIs.
    """
    family_fields = _find_family_fields(
        preset, base_model or ("" if preset.is_self_hosted else model)
    )
    fields: dict[str, Any] = {
        **DEFAULTS_BY_PROTOCOL.get(preset.protocol, {}),
        "media_type_prefixes": preset.media_type_prefixes,
        **family_fields,
        **preset.profile_overrides,
    }
    profile = ModelProfile(**fields)
    if not overrides:
        return profile
    validate_option_names("profile", overrides, ("base", *ModelProfile.__struct_fields__))
    try:
        return msgspec.convert(msgspec.structs.asdict(profile) | dict(overrides), ModelProfile)
    except msgspec.ValidationError as error:
        raise UsageError(f"profile is invalid: {error}.") from None


def parse_profile_option(option: object) -> tuple[str | None, Fields]:
    """Return the name of the base model, if any, and the overrides in `Model`'s `profile`."""
    if option is None:
        return None, {}
    if isinstance(option, ModelProfile):
        return None, msgspec.structs.asdict(option)
    fields = {"base": option} if isinstance(option, str) else option
    if not isinstance(fields, Mapping):
        raise UsageError(
            f"profile must be a model's name, a dict or a ModelProfile, got {option!r:.80}."
        )
    overrides = dict(fields)
    base = overrides.pop("base", None)
    if base is not None and not (isinstance(base, str) and parse_model_name(base)):
        raise UsageError(
            f"profile must name a model of a known family, such as 'gpt-6.2-sol', got {base!r:.80}."
        )
    return base, overrides


def parse_model_name(model: str) -> tuple[str, tuple[int, ...], frozenset[str]] | None:
    """Return the family, version and words of `model`, or None if it is of no known family.

    Punctuation, case, and the affixes of clouds and gateways are ignored, so that
    `us.anthropic.claude-opus-5-6-v1:0` and `anthropic/claude-opus-5.6` are the same model.
    """
    if is_opaque_arn(model):
        return None
    name = model.lower().rpartition("/")[2]
    # An Azure deployment's name often omits the dot, as in `gpt-41` and `gpt-35-turbo`.
    name = re.sub(r"(gpt[-_]?[3-9])([0-9])(?![0-9])", r"\1.\2", name)
    words: list[str] = re.findall(r"[a-z]+|[0-9]+", name)
    for index, word in enumerate(words):
        # The letter `o` names a family only in a word of its own with a digit, as in `o3`.
        if word in FAMILIES and (word != "o" or re.search(r"(?<![a-z0-9])o[0-9]", name)):
            return word, _parse_version(words[index + 1 :]), frozenset(words[index + 1 :])
    return None


def is_opaque_arn(model: str) -> bool:
    """Return whether `model` is an ARN that ends in a random id instead of a model's name."""
    return model.startswith("arn:") and "." not in model


def _parse_version(words: list[str]) -> tuple[int, ...]:
    """Return the first one or two consecutive numbers in `words`. A date is not a version."""
    version: list[int] = []
    for word in words:
        if word.isdigit() and len(word) <= 2:
            version.append(int(word))
        elif version or word.isdigit():
            break
    return tuple(version[:2])


def _find_family_fields(preset: Preset, model: str) -> Fields:
    """Return the profile fields that the table lists for `model`, or none if it has no row."""
    if not (parsed_name := parse_model_name(model)):
        return {}
    family_name, version, words = parsed_name
    family = FAMILIES[family_name]
    if family.catalog_id not in (None, preset.catalog_id):
        return {}
    if not version and ("latest" in words or family.is_latest_without_version):
        version = _LATEST_VERSION
    for variant, min_version, fields in family.rows:
        if version >= min_version and words.issuperset(variant.split()):
            return family.common_fields | fields
    return {}
