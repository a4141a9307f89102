"""`WebSearch`, the tool that a model's provider runs."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnkeep._internal.option_names import reject_unknown_options
from turnkeep._internal.validation import validate_flag, validate_number
from turnkeep.errors import ToolError, UsageError
from turnkeep.messages import WEB_SEARCH_TOOL_NAME
from turnkeep.tools.definition import Tool


def _refuse_local_call(query: str) -> None:
    raise ToolError("Only the model's provider can run this tool.")


class WebSearch(Tool[..., None]):
    """The web search of Anthropic, OpenAI or Gemini, which runs during the model's response.

    It is offered only while the conversation holds `egress`, and its use taints the conversation.
    It is not offered to a model whose provider cannot enforce one of these options.

    Args:
        allowed_domains: The only domains to search. Gemini has no such option.
        blocked_domains: The domains to leave out. Only Anthropic has this option.
        max_uses: The maximum number of searches in one request. Gemini has no such option.
        live_access: Whether OpenAI may fetch pages, instead of reading only its own index. A
            hostile page can then have data sent to its author in a URL.

    Raises:
        UsageError: An option is invalid, or both lists of domains are given.
    """

    @reject_unknown_options
    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] | None = None,
        blocked_domains: Iterable[str] | None = None,
        max_uses: int | None = None,
        live_access: bool = False,
    ) -> None:
        if allowed_domains is not None and blocked_domains is not None:
            raise UsageError("Pass allowed_domains or blocked_domains, not both.")
        validate_number("max_uses", max_uses, minimum=1, integer=True, optional=True)
        options: dict[str, Any] = {
            "allowed_domains": _parse_domains("allowed_domains", allowed_domains),
            "blocked_domains": _parse_domains("blocked_domains", blocked_domains),
            "max_uses": max_uses,
            "live_access": validate_flag("live_access", live_access),
        }
        super().__init__(
            _refuse_local_call,
            name=WEB_SEARCH_TOOL_NAME,
            description="Search the web.",
            effect="read",
            needs={"egress"},
            untrusted=True,
        )
        hosted_options = {name: value for name, value in options.items() if value}
        self.definition = replace(self.definition, hosted_options=hosted_options)


def _parse_domains(parameter: str, value: Iterable[str] | None) -> list[str] | None:
    """Return the sorted domains in `value`. Raise `UsageError` if it has none, or has a URL."""
    if value is None:
        return None
    domains = [value] if isinstance(value, str) else list(value)
    if not domains or not all(
        isinstance(domain, str) and domain.strip() and "://" not in domain for domain in domains
    ):
        raise UsageError(
            f"{parameter} must list one or more domains such as 'example.com', got {domains!r:.80}."
        )
    return sorted(domain.strip() for domain in domains)
