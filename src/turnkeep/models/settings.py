"""The request settings of a `Model`, independent of the wire protocol."""

from typing import Any, Literal

from msgspec import Struct

from turnkeep.errors import UsageError
from turnkeep.models.presets import Preset
from turnkeep.models.profiles import EFFORTS, Effort, ModelProfile

_RESERVED_BODY_FIELDS = frozenset({"messages", "input", "contents", "tools", "stream"})


class ModelSettings(Struct, frozen=True):
    """The settings that encoders and decoders read. `Model` documents most of the fields.

    Attributes:
        name: The full `PREFIX:NAME`, which is recorded on messages.
        model: The model's name on the server.
        base_model: The name of the model that `profile=` says is behind `model`, if any.
        notices: A message for each setting that `resolve_settings` changed or left out.
    """

    name: str
    model: str
    preset: Preset
    profile: ModelProfile
    base_model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    reasoning: Effort | int | None = None
    parallel_tool_calls: bool = True
    cache: bool | Literal["1h"] = True
    extra_body: dict[str, Any] = {}
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        is_budget = type(self.reasoning) is int and self.reasoning > 0
        if not is_budget and self.reasoning not in (None, *EFFORTS):
            raise UsageError(
                f"reasoning must be one of {', '.join(EFFORTS)}, or a positive number of "
                f"tokens, got {self.reasoning!r}."
            )
        if reserved_fields := _RESERVED_BODY_FIELDS & self.extra_body.keys():
            raise UsageError(
                f"extra_body cannot set {min(reserved_fields)!r}, which Turnkeep sets."
            )

    @property
    def is_reasoning_enabled(self) -> bool:
        """Whether the model reasons with these settings."""
        if self.reasoning is None:
            return self.profile.reasons_by_default
        return self.reasoning != "none"

    @property
    def accepts_forced_tool_choice(self) -> bool:
        """Whether the model accepts a `tool_choice` that forces a call, with these settings."""
        match self.profile.forced_tool_choice:
            case "without_reasoning":
                return not self.is_reasoning_enabled
            case "without_budget":
                # A gateway converts an effort to a budget for a model that takes only that.
                is_converted = self.is_reasoning_enabled and self.profile.reasoning_form == "budget"
                return not (is_converted or isinstance(self.reasoning, int))
            case support:
                return support == "always"

    @property
    def cache_control(self) -> dict[str, str] | None:
        """The value of a `cache_control` marker, or None if no marker is sent."""
        if not (self.cache and self.profile.needs_cache_markers):
            return None
        return {"type": "ephemeral", "ttl": "1h"} if self.cache == "1h" else {"type": "ephemeral"}
