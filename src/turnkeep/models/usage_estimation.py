"""Estimation of missing token counts, and warnings about files that a model cannot read."""

import logging

from msgspec.structs import replace

from turnkeep._internal import json_codec
from turnkeep._internal.text_size import count_utf8_bytes
from turnkeep.events import Emit, Notice
from turnkeep.messages import ModelResponse, Reasoning, Text
from turnkeep.models.base import ModelRequest
from turnkeep.models.request_encoder import RequestEncoder

log = logging.getLogger("turnkeep")

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MEDIA = 1500
_MAX_LISTED_FILES = 5


def emit_warning(message: str, emit: Emit) -> None:
    """Log `message` as a warning, and pass it to `emit` as a `Notice`."""
    log.warning("%s", message)
    emit(Notice(message))


def warn_about_unsupported_files(model_name: str, encoder: RequestEncoder, emit: Emit) -> None:
    """Warn about the files in `encoder.unsupported_files`, and clear that list."""
    files, encoder.unsupported_files = encoder.unsupported_files, []
    # File names can come from tools, so `repr` quotes them and escapes control characters.
    listed_files = ", ".join(f"{file[:200]!r}" for file in files[:_MAX_LISTED_FILES])
    overflow = f" and {len(files) - _MAX_LISTED_FILES} more" if files[_MAX_LISTED_FILES:] else ""
    emit_warning(
        f"{model_name} cannot read {listed_files}{overflow}. "
        "The model receives a note instead of the content.",
        emit,
    )


def estimate_missing_usage(
    response: ModelResponse, request: ModelRequest, encoder: RequestEncoder, body: bytes, emit: Emit
) -> ModelResponse:
    """Return `response` with its missing token counts estimated from sizes in UTF-8.

    Without a count, a token or cost limit would never be reached. The user is warned once for each
    open conversation.
    """
    usage = response.usage
    message = response.message
    output_texts = [part.text for part in message.parts if isinstance(part, Text | Reasoning)]
    output_texts += [call.name + call.arguments for call in message.tool_calls]
    output_bytes = sum(map(count_utf8_bytes, output_texts))
    if usage.input_tokens and not output_bytes:
        return response
    if estimate_missing_usage not in request.memo:
        request.memo[estimate_missing_usage] = True
        emit_warning(
            f"{message.model} reports no token count, so usage and cost are estimates.", emit
        )
    input_bytes = encoder.text_char_count + encoder.argument_char_count + len(request.instructions)
    input_bytes += len(json_codec.encode_json(request.tools))
    if not body.isascii():  # The encoder counts a character of several bytes as one.
        input_bytes += len(body) - len(body.decode())
    input_tokens = _estimate_tokens(input_bytes) + encoder.media_count * _TOKENS_PER_MEDIA
    estimate = replace(
        usage,
        input_tokens=usage.input_tokens or input_tokens,
        output_tokens=usage.output_tokens or _estimate_tokens(output_bytes),
        estimated=True,
    )
    return replace(response, usage=estimate)


def _estimate_tokens(byte_count: int) -> int:
    """Return `byte_count` divided by `_BYTES_PER_TOKEN`, rounded up."""
    return -(-byte_count // _BYTES_PER_TOKEN)
