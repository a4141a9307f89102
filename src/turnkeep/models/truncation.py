"""Detection of prompts that Ollama truncated without reporting an error.

Ollama's Chat API has no option to fail instead of truncating. It does report the context window of
a loaded model, so each response's input token count is checked against that window. If the
count shows no loss but the prompt could exceed the window, a probe decides. Nothing is checked
when the window is unknown.
"""

from contextlib import suppress

from msgspec import Struct

from turnkeep._internal import json_codec
from turnkeep.errors import ModelError
from turnkeep.models.base import ModelRequest
from turnkeep.models.request_encoder import RequestEncoder
from turnkeep.models.settings import ModelSettings
lazy from turnkeep.models import ollama_probe
lazy from turnkeep.models.http import Endpoint

_CHARS_PER_TOKEN = 4
_MAX_CHARS_PER_TOKEN = 7
_MAX_PROSE_CHARS_PER_TOKEN = 5
_KEPT_PREFIX_TOKEN_COUNTS = (2, 3)
_MIN_CONTEXT_WINDOW = 256
_MIN_GROWTH_CHARS = 100
_MAX_MEDIA_TOKENS = 4096


class _LoadedModel(Struct):
    """An entry in the response of Ollama's `/api/ps`."""

    name: str
    context_length: int = 0


class _LoadedModelList(Struct):
    """The response of Ollama's `/api/ps`."""

    models: list[_LoadedModel]


class TruncationDetector:
    """Checks prompts against the context window that Ollama reports for one model."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._window = 0  # In tokens; 0 until the server has reported it.
        self._is_window_stale = settings.preset.reports_context_window
        self._supports_probe = False

    def needs_window_query(self, body: bytes) -> bool:
        """Return whether the window is unknown or stale, and `body` could exceed it."""
        return self._is_window_stale and len(body) > _MIN_CONTEXT_WINDOW * _CHARS_PER_TOKEN

    async def query_window(self, endpoint: Endpoint) -> int:
        """Query `/api/ps` and return the last reported window in tokens, or 0 if there is none.

        Call this after a response, because Ollama lists only the models that are loaded.
        """
        model_name = self._settings.model.lower()
        window = 0
        with suppress(ValueError, RecursionError):
            decode = json_codec.Decoder[_LoadedModelList](_LoadedModelList)
            loaded_models = decode(await endpoint.fetch_document("../../api/ps")).models
            windows = {model.name.lower(): max(model.context_length, 0) for model in loaded_models}
            window = windows.get(model_name) or windows.get(f"{model_name}:latest", 0)
        if window:
            self._supports_probe = await ollama_probe.supports_probe(endpoint)
        self._window = window or self._window
        self._is_window_stale = not self._window  # One failed query must not disable detection.
        return self._window

    def check_token_count(
        self,
        request: ModelRequest,
        encoder: RequestEncoder,
        input_tokens: int,
        *,
        was_window_stale: bool,
    ) -> None:
        """Raise a `context_overflow` `ModelError` if the server truncated `request`.

        Args:
            encoder: The encoder of `request`, which holds its size and the previous request's.
            input_tokens: The server's token count for `request`.
            was_window_stale: Whether `request` was built before the window was queried.
        """
        window = self._window
        char_count = encoder.text_char_count + len(request.instructions)
        is_undercounted = _is_undercounted(encoder, char_count, input_tokens, window)
        if window and (
            input_tokens >= window
            or (was_window_stale and char_count > window * _CHARS_PER_TOKEN)
            or (is_undercounted and char_count > window)
            or _was_truncated_to_half_window(request, encoder, input_tokens, window)
        ):
            raise self._create_overflow_error()

    async def probe_prompt(
        self,
        endpoint: Endpoint,
        body: bytes,
        encoder: RequestEncoder,
        memo: dict[object, tuple[bytes, int]],
        input_tokens: int,
    ) -> None:
        """Raise a `context_overflow` `ModelError` if the server says that `body` does not fit.

        A token is at least one byte, so there is no probe unless the bytes added since the last
        request that fit could fill the window. `memo` keeps that request and its `input_tokens`.
        """
        if not self._supports_probe:
            return
        prefix, prefix_tokens = memo.get(self, (b"", 0))
        max_tokens = (
            prefix_tokens + len(body) - len(prefix) if body.startswith(prefix) else len(body)
        )
        could_overflow = max_tokens + encoder.media_count * _MAX_MEDIA_TOKENS >= self._window
        if could_overflow and await ollama_probe.exceeds_window(endpoint, body):
            raise self._create_overflow_error()
        memo[self] = body.removesuffix(b"]}"), input_tokens

    def _create_overflow_error(self) -> ModelError:
        """Return the error for a truncated prompt, and mark the window as stale."""
        self._is_window_stale = True  # The server may have restarted with another window.
        return ModelError(
            f"The prompt exceeds Ollama's context window of {self._window} tokens for "
            f"{self._settings.name}. Increase OLLAMA_CONTEXT_LENGTH or num_ctx.",
            "context_overflow",
        )


def _was_truncated_to_half_window(
    request: ModelRequest, encoder: RequestEncoder, input_tokens: int, window: int
) -> bool:
    """Return whether `input_tokens` is half of `window` plus a few tokens, for a longer prompt.

    Recent Ollama versions truncate an oversized message to that length.
    """
    if input_tokens - window // 2 not in _KEPT_PREFIX_TOKEN_COUNTS:
        return False
    char_count = encoder.text_char_count + encoder.argument_char_count + len(request.instructions)
    char_count += len(json_codec.encode_json(request.tools))
    return char_count > input_tokens * _MAX_PROSE_CHARS_PER_TOKEN


def _is_undercounted(
    encoder: RequestEncoder, char_count: int, input_tokens: int, window: int
) -> bool:
    """Return whether `input_tokens` is too low for `char_count`, or fell while the prompt grew.

    Stores this request's size and token count in `encoder`, for comparison with the next request.
    """
    size = char_count + encoder.argument_char_count + encoder.media_count * _MAX_MEDIA_TOKENS
    previous_size, previous_tokens = encoder.last_measurement
    encoder.last_measurement = size, input_tokens
    if char_count > input_tokens * _MAX_CHARS_PER_TOKEN:
        return True
    # The count also falls when a chat template omits earlier reasoning, or omits the tools after a
    # tool result. A lower count is therefore evidence only if the window can be full.
    growth = size - previous_size
    may_be_full = growth > _MIN_GROWTH_CHARS and previous_tokens + growth >= window
    return may_be_full and input_tokens < previous_tokens and not encoder.has_reasoning
