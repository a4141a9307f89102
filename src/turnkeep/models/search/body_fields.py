"""Detection of hosted tools that a model's name or `extra_body` would turn on outside the gate."""

import re
from collections.abc import Mapping
from typing import Any

from turnkeep.errors import UsageError

# In lowercase without underscores, because servers accept several spellings. A stored `prompt` and
# cached content can define tools.
_HOSTED_TOOL_FIELDS = frozenset({
    "tools", "mcpservers", "websearchoptions", "searchparameters", "searchsettings", "enablesearch",
    "searchoptions", "datasources", "compoundcustom", "prompt", "cachedcontent",
})  # fmt: skip
_SEARCHING_MODEL_PATTERN = (
    r":online\b|-search-(preview|api)|deep-research"
    r"|(?<![\w-])(sonar(-(pro|reasoning)[\w-]*)?|compound(-(mini|beta)[\w-]*)?)(?![\w-])"
)


def validate_extra_body(extra_body: Mapping[str, Any]) -> None:
    """Raise `UsageError` if a field of `extra_body` lets the provider run a tool of its own."""
    for field, value in extra_body.items():
        name = str(field).lower().replace("_", "")
        if (
            (name in _HOSTED_TOOL_FIELDS and value is not None and value is not False)
            or (name == "plugins" and _has_web_plugin(value))
            or (name in ("model", "models") and is_searching_model(str(value)))
        ):
            raise UsageError(
                f"extra_body cannot set {field!r}, with which the provider would run tools outside "
                "the gate. Add turnkeep.WebSearch() or an MCP server to the agent's tools instead."
            )


def _has_web_plugin(plugins: Any) -> bool:
    """Return whether OpenRouter's `plugins` field turns on web search."""
    return isinstance(plugins, list | tuple) and any(
        isinstance(plugin, Mapping) and plugin.get("id") == "web" and plugin.get("enabled", True)
        for plugin in plugins
    )


def is_searching_model(model: str) -> bool:
    """Return whether `model` names one that searches the web without being offered a tool."""
    return bool(re.search(_SEARCHING_MODEL_PATTERN, model.lower()))
