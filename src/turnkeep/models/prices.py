"""Model prices, from the user or from the catalog bundled with genai-prices. Nothing is fetched."""

from collections.abc import Callable
from functools import cache

from msgspec import Struct
lazy import genai_prices
lazy from genai_prices.data_snapshot import get_snapshot

from turnkeep._internal.validation import validate_number
from turnkeep.messages import Usage

_DEFAULT_SEARCH_PRICE = 10.0  # What Anthropic and OpenAI charge for a thousand searches.


class Price(Struct, frozen=True):
    """A model's prices, in US dollars per million tokens.

    Attributes:
        input: The price of uncached input tokens.
        output: The price of output tokens, including reasoning tokens.
        cache_read: The price of input tokens read from the prompt cache. It defaults to `input`.
        cache_write: The price of input tokens written to the prompt cache. It defaults to `input`.
        web_search: The price of a thousand web searches.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    web_search: float = _DEFAULT_SEARCH_PRICE

    def __post_init__(self) -> None:
        validate_number("Price.input", self.input, finite=True)
        validate_number("Price.output", self.output, finite=True)
        validate_number("Price.cache_read", self.cache_read, finite=True, optional=True)
        validate_number("Price.cache_write", self.cache_write, finite=True, optional=True)
        validate_number("Price.web_search", self.web_search, finite=True)

    def of(self, usage: Usage) -> float:
        """Return the cost of `usage` in US dollars.

        Args:
            usage: The token counts of one or more calls.
        """
        read_tokens, write_tokens = usage.cached_tokens, usage.cache_write_tokens
        return (
            max(usage.input_tokens - read_tokens - write_tokens, 0) * self.input
            + read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
            + usage.web_searches * self.web_search * 1000
        ) / 1e6


class CatalogEntry(Struct, frozen=True):
    """A model's cost function and context window in the catalog. Each is None if unknown."""

    compute_cost: Callable[[Usage], float] | None = None
    context_window: int | None = None


@cache
def find_catalog_entry(provider_id: str, model: str, has_1h_cache: bool = False) -> CatalogEntry:
    """Return the catalog entry for `model` at `provider_id`, or an empty one if it is not listed.

    With `has_1h_cache`, cache writes have the price of the one-hour cache. The first call imports
    the whole catalog, which is slow.
    """
    try:
        provider, model_info = get_snapshot().find_provider_model(
            model.lower().removeprefix("models/"), None, provider_id, None
        )
    except LookupError:
        return CatalogEntry(context_window=_find_vendor_window(model))

    def compute_cost(usage: Usage) -> float:
        read_tokens, write_tokens = usage.cached_tokens, usage.cache_write_tokens
        catalog_usage = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, read_tokens + write_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=read_tokens,
            cache_write_tokens=write_tokens,
            cache_write_1h_tokens=write_tokens if has_1h_cache else 0,
        )
        cost = float(model_info.calc_price(catalog_usage, provider).total_price)
        return cost + compute_search_cost(usage.web_searches) if usage.web_searches else cost

    def compute_search_cost(search_count: int) -> float:
        listed = model_info.calc_price(genai_prices.Usage(web_searches=search_count), provider)
        return float(listed.total_price) or search_count * _DEFAULT_SEARCH_PRICE / 1000

    # A model that is listed without a price must not be treated as free.
    is_priced = compute_cost(Usage(1000, 1000)) > 0
    context_window = model_info.context_window or _find_vendor_window(model)
    return CatalogEntry(compute_cost if is_priced else None, context_window)


def _find_vendor_window(model: str) -> int | None:
    """Return the window that the catalog lists for a gateway's `VENDOR/NAME` at its vendor."""
    vendor, _, name = model.lower().removeprefix("~").partition(":")[0].rpartition("/")
    try:
        return get_snapshot().find_provider_model(name, None, vendor, None)[1].context_window
    except LookupError:
        return None
