"""Conversion of HTTP errors and in-stream errors to `ModelError`."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
lazy from email.utils import parsedate_to_datetime

from turnkeep._internal import secret_registry
from turnkeep.errors import ModelError, ModelErrorKind

_MAX_MESSAGE_LENGTH = 2000

# Searched in order in the whole error, because servers put these phrases in different fields.
_ERROR_PATTERNS: list[tuple[ModelErrorKind, str]] = [
    ("blocked", "misalignment_policy_violation"),
    (
        "quota",
        r"insufficient_quota|enforced_spend_limit|(spend|usage)_limit_(exceeded|reached)"
        r"|billing_(hard_limit|not_active)|credit_balance_exhausted|credit balance is too low"
        r"|exceeded_current_quota|insufficient balance|api usage limits|enable billing",
    ),
    ("quota", r"perdayperproject"),  # Gemini names the exhausted quota.
    (
        "context_overflow",
        r"context_length_exceeded|exceeds the context (window|length)|maximum context length"
        r"|exceed the configured limit|prompt is too long|exceed context limit"
        r"|input token count.{0,40}exceeds the maximum|reduce the length of the messages"
        r"|exceed_context_size_error|longer than the context length|maximum prompt length"
        r"|input (is )?too long|string_above_max_length|exceeded max context length"
        r"|maximum number of tokens allowed|input tokens exceeded|maximum context limit"
        r"|exceeds the available context size|longer than the model's context length"
        r"|prompt tokens \(\d+\) exceed model maximum"
        # Ollama dropped the user's message to fit its window, and the chat template then failed.
        r"|no user query found in messages",
    ),
    ("auth", "api_key_invalid|invalid_api_key|incorrect api key"),
    ("auth", "authentication_error|permission_error"),
    (
        "bad_request",  # llama.cpp and Ollama use status 500 for these.
        r"requires --jinja|input is not supported|image: unknown format|required for image input"
        r"|failed to load image",
    ),
    ("rate_limit", "exceeds the service quota"),  # Bedrock's status 400 for a quota that renews.
    ("unavailable", "tool_use_failed"),  # Groq's status 400 for a malformed tool call.
]

type SizeLimit = Literal["request", "all_attachments", "each_attachment"]

# The phrases with which servers refuse a size in bytes, pixels, pages or files, searched in order.
_SIZE_LIMIT_PATTERNS: list[tuple[SizeLimit, str]] = [
    (
        "all_attachments",
        r"too many images|too much media|many-image request|total (image|file) size"
        r"|at most \d+ image|maximum of \d+ pdf pages|max(imum)? number of images",
    ),
    (
        "each_attachment",
        r"image exceeds \d+ mb|image dimensions exceed"
        r"|image[ _]((is|size|file|dimensions)[ _])?too[ _]large",
    ),
    (
        "request",
        r"(request|entity|payload|body|content)( is)?[ _]too[ _]large|payload size exceeds",
    ),
]
# An error in a stream has no status. It gets that of the first type or code that it contains.
_STATUS_BY_ERROR_TYPE = frozendict(
    rate_limit=429,
    too_many_requests=429,
    invalid_request=400,
    invalid_prompt=400,
    policy_violation=400,
    bio_policy=400,
    cyber_policy=400,
    content_filter=400,
    data_residency_mismatch=400,
    invalid_image=400,
    invalid_base64_image=400,
    image_too_small=400,
    image_parse_error=400,
    unsupported_image_media_type=400,
    empty_image_file=400,
    failed_to_download_image=400,
    not_found=404,
    billing_error=402,
)
_ERROR_KIND_BY_STATUS: frozendict[int, ModelErrorKind] = frozendict(
    {
        401: "auth",
        402: "quota",
        403: "auth",
        408: "timeout",
        409: "unavailable",
        424: "unavailable",  # Bedrock's ModelErrorException.
        429: "rate_limit",
        499: "unavailable",  # Vertex AI's CANCELLED.
    }
)


def map_http_error(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Return the `ModelError` for an HTTP response whose `status` is 300 or higher."""
    text = body.decode(errors="replace")
    error: Any = text
    with suppress(ValueError, RecursionError):
        error = json.loads(text)
    kind = _classify_error(status, text)
    message = _extract_message(error) or "The response contains no error message."
    if 300 <= status < 400:
        message = "Redirects are not followed, to protect the API key. Correct base_url."
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return ModelError(
        f"HTTP {status}: {message}",
        kind,
        status=status,
        retry_after=_clamp_retry_after(_parse_retry_after(headers, text)),
        retryable=False if kind in ("auth", "quota", "bad_request", "blocked") else retryable,
    )


def map_stream_error(error: Any) -> ModelError:
    """Return the `ModelError` for `error`, a JSON value received in a stream after status 200."""
    text = _serialize_error(error)
    code = error.get("code") if isinstance(error, dict) else None
    matching_statuses = (
        status for error_type, status in _STATUS_BY_ERROR_TYPE.items() if error_type in text
    )
    status = code if isinstance(code, int) and 400 <= code < 600 else next(matching_statuses, 500)
    retry_after = _clamp_retry_after(_parse_retry_after({}, text))
    return ModelError(
        _extract_message(error), _classify_error(status, text), retry_after=retry_after
    )


def _classify_error(status: int, text: str) -> ModelErrorKind:
    """Return the kind of error that a known phrase in `text` indicates, else that of `status`."""
    lowercase_text = text.lower()
    for kind, pattern in _ERROR_PATTERNS:
        if re.search(pattern, lowercase_text) and not (
            status == 429 and kind == "context_overflow"
        ):
            return kind
    if find_size_limit(text, status):
        return "context_overflow"
    return _ERROR_KIND_BY_STATUS.get(status, "unavailable" if status >= 500 else "bad_request")


def find_size_limit(text: str, status: int | None) -> SizeLimit | None:
    """Return the limit, other than the context window, that an error's `text` or `status` cites."""
    for limit, pattern in _SIZE_LIMIT_PATTERNS:
        if re.search(pattern, text, re.IGNORECASE):
            return limit
    return "request" if status == 413 else None


def _serialize_error(error: Any) -> str:
    """Return `error` as JSON text, or a placeholder if it is nested too deeply."""
    try:
        return json.dumps(error)
    except RecursionError:
        return "The server's error is nested too deeply to read."


def _extract_message(error: Any) -> str:
    """Return the innermost message in `error`, redacted and limited to `_MAX_MESSAGE_LENGTH`."""
    if isinstance(error, list) and error:
        error = error[0]
    while isinstance(error, dict):
        if isinstance(block := error.get("misalignment"), dict) and (
            explanation := block.get("detailed_explanation")
        ):
            error = f"{error.get('message')} {explanation}"
            break
        message, metadata = error.get("message"), error.get("metadata")
        if isinstance(message, str) and isinstance(metadata, dict) and metadata.get("raw"):
            error = f"{message}: {metadata['raw']}"  # OpenRouter's upstream error.
        elif nested_error := message or error.get("error") or error.get("detail"):
            error = nested_error
        else:
            break
    text = error if isinstance(error, str) else _serialize_error(error)
    return secret_registry.redact_registered_secrets(text).strip()[:_MAX_MESSAGE_LENGTH]


def _clamp_retry_after(seconds: float | None) -> float | None:
    """Limit `seconds` to one year, because it is recorded as JSON, which has no infinity."""
    return seconds and min(seconds, 365 * 86400.0)


def _parse_retry_after(headers: Mapping[str, str], text: str) -> float | None:
    """Return the retry delay in seconds from `headers` or the error `text`, if there is one."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    if match := re.search(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"', text):  # Gemini
        return float(match[1])
    return None
