"""The dialects of JSON Schema that providers accept."""

import re

from msgspec import Struct

from turnkeep.models.settings import ModelSettings

_CLAUDE_NAME_PATTERN = r"[A-Za-z0-9_.-]{1,64}"
_GEMINI_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]{0,63}"


class Dialect(Struct, frozen=True):
    """A provider's restrictions on schemas, beyond those that apply to every provider.

    Attributes:
        name_pattern: The regular expression that each property name must match, or `""`.
        requires_items_in_tuples: Whether an array with `prefixItems` needs `items` too. The
            grammar that a self-hosted server builds would then ignore `prefixItems`.
        is_gemini: Whether Gemini's restrictions on `const`, `required` and `$ref` apply.
    """

    name_pattern: str = ""
    requires_items_in_tuples: bool = True
    is_gemini: bool = False

    def accepts_name(self, name: str) -> bool:
        """Return whether the provider accepts a property called `name`."""
        return not self.name_pattern or bool(re.fullmatch(self.name_pattern, name))


def select_dialect(settings: ModelSettings) -> Dialect:
    """Return the dialect of the model's vendor, which also applies behind a gateway."""
    model = (settings.base_model or settings.model).lower()
    protocol = settings.preset.protocol
    if protocol == "gemini" or "gemini" in model:
        return Dialect(_GEMINI_NAME_PATTERN, is_gemini=True)
    if protocol == "anthropic" or "claude" in model:
        return Dialect(_CLAUDE_NAME_PATTERN, requires_items_in_tuples=False)
    return Dialect(requires_items_in_tuples="gpt" in model or not settings.preset.is_self_hosted)
