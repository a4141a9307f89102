"""Estimate a window's token count from its size in UTF-8, calibrated by the reported usage.

Bytes per token vary far less between languages than characters per token do.
"""

from collections.abc import Callable, Iterable

from turnkeep._internal import json_codec
from turnkeep._internal.text_size import count_utf8_bytes
from turnkeep.journal.records import Configured
from turnkeep.journal.state import Branch
from turnkeep.messages import Media, Message, Reasoning, Text, ToolCall, ToolResult, WebSearchResult

_DEFAULT_TOKENS_PER_BYTE = 0.25
_MAX_TOKENS_PER_BYTE = 2.0
# A lower ratio means that the server truncated the prompt, or did not report a real count.
_MIN_TOKENS_PER_BYTE = 1 / 12
# The weight of the default ratio. Servers add tokens of their own, which distort the ratio of a
# short prompt.
_PRIOR_BYTES = 4000
_MESSAGE_OVERHEAD_CHARS = 16
MEDIA_CHARS = 6000
_SOURCE_CHARS = 5000  # The text of a page that a search found is encrypted.


def measure_message(message: Message, measure_text: Callable[[str], int] = len) -> int:
    """Return the size of `message`, by default in characters, with its overhead and media."""
    size = _MESSAGE_OVERHEAD_CHARS
    for part in message.parts:
        if type(part) is Text or type(part) is Reasoning:
            size += measure_text(part.text)
        elif type(part) is ToolResult:
            size += measure_text(part.content) + MEDIA_CHARS * len(part.media)
        elif type(part) is ToolCall:
            size += len(part.id) + len(part.name) + measure_text(part.arguments)
        elif type(part) is Media:
            size += MEDIA_CHARS
        elif type(part) is WebSearchResult and part.opaque:
            size += _SOURCE_CHARS * len(part.sources)
    return size


def compute_length_cap(lengths: Iterable[int], capacity: int) -> int:
    """Return the largest cap at which the capped `lengths` sum to at most `capacity`.

    If they already fit, returns the greatest of them.
    """
    sorted_lengths = sorted(lengths)
    for index, length in enumerate(sorted_lengths):
        if length > (cap := capacity // (len(sorted_lengths) - index)):
            return cap
        capacity -= length
    return max(sorted_lengths, default=0)


class TokenEstimator:
    """Estimates the size of one branch's window. It caches the size of each message.

    Attributes:
        tokens_per_byte: The ratio that was last calibrated against the provider's count.
        config_bytes: The size of the instructions, tool definitions and output schema.
    """

    def __init__(self) -> None:
        self.tokens_per_byte = _DEFAULT_TOKENS_PER_BYTE
        self.config_bytes = 0
        self._config: Configured | None = None
        self._window: list[Message] = []
        self._last_message: Message | None = None
        self._prefix_sums = [0]  # Item n is the total size of the first n messages.

    def estimate_tokens(self, branch: Branch) -> int:
        """Return the provider's last token count plus an estimate for the messages added since."""
        self._measure_new_messages(branch)
        measured_count, reported_tokens = branch.token_measurement
        measured_bytes = self.config_bytes + self._prefix_sums[measured_count]
        total_bytes = self.config_bytes + self._prefix_sums[-1]
        if reported_tokens <= _MIN_TOKENS_PER_BYTE * measured_bytes:
            return round(total_bytes * self.tokens_per_byte)
        prior_tokens = _PRIOR_BYTES * _DEFAULT_TOKENS_PER_BYTE
        smoothed_ratio = (reported_tokens + prior_tokens) / (measured_bytes + _PRIOR_BYTES)
        self.tokens_per_byte = min(smoothed_ratio, _MAX_TOKENS_PER_BYTE)
        return reported_tokens + round((total_bytes - measured_bytes) * self.tokens_per_byte)

    def estimate_capacity_chars(self, branch: Branch, context_window: int) -> int:
        """Return how many characters of messages like the window's would fill `context_window`."""
        free_bytes = (context_window - self.estimate_tokens(branch)) / self.tokens_per_byte
        window_bytes = self._prefix_sums[-1]
        chars_per_byte = (
            sum(map(measure_message, branch.window)) / window_bytes if window_bytes else 1
        )
        return max(int((free_bytes + window_bytes) * chars_per_byte), 0)

    def _measure_new_messages(self, branch: Branch) -> None:
        """Extend the cached sizes to the whole window, or rebuild them if it was rewritten."""
        window = branch.window
        prefix_sums = self._prefix_sums
        config = branch.config
        if config and config is not self._config:
            encoded_schemas = json_codec.encode_json((config.tools, config.output_schema))
            self._config = config
            self.config_bytes = count_utf8_bytes(config.instructions) + len(encoded_schemas)
        cached_count = len(prefix_sums) - 1
        if window is not self._window or window[cached_count - 1 : cached_count] != [
            self._last_message
        ]:
            del prefix_sums[1:]
        for message in window[len(prefix_sums) - 1 :]:
            prefix_sums.append(prefix_sums[-1] + measure_message(message, count_utf8_bytes))
        self._window = window
        self._last_message = window[-1] if window else None
