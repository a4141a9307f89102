"""Conversion of the settings that a user asked for to the nearest ones that a model accepts."""

from msgspec.structs import replace

from turnkeep.models.profiles import EFFORTS, Effort
from turnkeep.models.settings import ModelSettings

# For models that accept only a token budget. All such Gemini models allow the greatest of these.
_BUDGET_BY_EFFORT: frozendict[Effort, int] = frozendict(
    {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 24576}
)
_MIN_RESPONSES_MAX_TOKENS = 16


def resolve_settings(requested: ModelSettings) -> ModelSettings:
    """Return `requested` with values that its profile accepts, and a notice for each change."""
    settings = replace(requested, max_tokens=_resolve_max_tokens(requested))
    settings = replace(settings, reasoning=_resolve_reasoning(settings))
    settings = replace(settings, temperature=_resolve_temperature(settings))
    notices = []
    for field in ("max_tokens", "reasoning", "temperature"):
        old_value, new_value = getattr(requested, field), getattr(settings, field)
        # An effort's budget is the same setting, as is no `reasoning` if the model has none.
        is_equivalent = (type(old_value) is str and type(new_value) is int) or (
            old_value == "none" and not settings.is_reasoning_enabled
        )
        if old_value != new_value and not is_equivalent:
            notices.append(_format_notice(settings, field, old_value, new_value))
    return replace(settings, notices=tuple(notices))


def _format_notice(
    settings: ModelSettings, field: str, old_value: object, new_value: object
) -> str:
    """Return the notice that `new_value`, or nothing if it is None, is sent for `field`."""
    remedy = "it is left out" if new_value is None else f"{new_value!r} is sent"
    is_conditional = getattr(settings.profile, field, None) == "without_reasoning"
    condition = " while it reasons" if is_conditional and new_value is None else ""
    return f"{settings.name} does not accept {field}={old_value!r}{condition}, so {remedy}."


def _resolve_max_tokens(settings: ModelSettings) -> int | None:
    """Return `max_tokens` within the limits of the model and the protocol."""
    if (max_tokens := settings.max_tokens) is None:
        return None
    if settings.preset.protocol == "responses":
        max_tokens = max(max_tokens, _MIN_RESPONSES_MAX_TOKENS)
    return min(max_tokens, settings.profile.max_output_tokens or max_tokens)


def _resolve_temperature(settings: ModelSettings) -> float | None:
    """Return `temperature` within the model's range, or None if the model refuses it."""
    profile = settings.profile
    if (temperature := settings.temperature) is None or profile.temperature == "never":
        return None
    if profile.temperature == "without_reasoning" and settings.is_reasoning_enabled:
        return None
    return min(temperature, profile.max_temperature or temperature)


def _resolve_reasoning(settings: ModelSettings) -> Effort | int | None:
    """Return the accepted effort or budget that is nearest to `reasoning`, or None if none is."""
    reasoning, profile, preset = settings.reasoning, settings.profile, settings.preset
    if reasoning is None or profile.reasoning_efforts == ():
        return None
    has_budget_field = preset.protocol in ("anthropic", "gemini")
    if isinstance(reasoning, int):
        if profile.reasoning_budget_range and (has_budget_field or _takes_any_budget(settings)):
            return _fit_budget(settings, reasoning)
        if profile.reasoning_efforts is None and _takes_any_budget(settings):
            return reasoning
        reasoning = _convert_budget_to_effort(reasoning)
    effort = _find_nearest_effort(reasoning, _list_efforts(settings))
    if effort != "none" and profile.reasoning_form == "budget" and has_budget_field:
        budget = _BUDGET_BY_EFFORT[effort]
        return _fit_budget(settings, min(budget, (settings.max_tokens or 2 * budget) // 2))
    return effort


def _takes_any_budget(settings: ModelSettings) -> bool:
    """Return whether the server is a gateway that converts a budget for each of its models."""
    return settings.preset.reasoning_style == "object"


def _list_efforts(settings: ModelSettings) -> list[Effort]:
    """Return the model's reasoning levels, without those that the protocol cannot express."""
    profile, preset = settings.profile, settings.preset
    excluded = set()
    if profile.disabled_thinking_type != "disabled" and preset.protocol != "anthropic":
        excluded.add("none")
    # The models that restrict tools on Chat Completions also accept `max` only on Responses.
    if preset.protocol == "chat" and profile.tools_on_chat != "always":
        excluded.add("max")
    efforts = profile.reasoning_efforts or EFFORTS
    return [effort for effort in efforts if effort not in excluded] or list(efforts)


def _find_nearest_effort(effort: Effort, accepted: list[Effort]) -> Effort:
    """Return the level in `accepted` that is nearest to `effort`, and the higher of two.

    Reasoning is turned off only if `effort` is `"none"`.
    """
    index = EFFORTS.index(effort)
    return min(
        accepted,
        key=lambda level: (
            level == "none" != effort,
            abs(EFFORTS.index(level) - index),
            -EFFORTS.index(level),
        ),
    )


def _convert_budget_to_effort(budget: int) -> Effort:
    """Return the level from `low` to `high` whose budget is nearest to `budget`."""
    levels: tuple[Effort, ...] = ("low", "medium", "high")
    return min(levels, key=lambda level: abs(_BUDGET_BY_EFFORT[level] - budget))


def _fit_budget(settings: ModelSettings, budget: int) -> int | None:
    """Return `budget` within the model's range, or None if `max_tokens` leaves no room for it."""
    min_budget, max_budget = settings.profile.reasoning_budget_range or (budget, budget)
    budget = max(min_budget, min(budget, max_budget))
    max_tokens = settings.max_tokens
    if settings.preset.protocol != "gemini" and max_tokens and budget >= max_tokens:
        return max(min_budget, max_tokens // 2) if min_budget < max_tokens else None
    return budget
