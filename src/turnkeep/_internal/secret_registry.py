"""The provider keys in use, which are removed from records, errors and child processes."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from turnkeep._internal.forks import create_fork_safe_lock
from turnkeep._internal.log_redaction import install_log_filter

REDACTION_MARKER = "[REDACTED]"
TASK_TOKEN_PREFIX = "tkt_"
_MIN_SECRET_LENGTH = 12  # A placeholder key such as "ollama" is also an ordinary word.

# Each redaction searches for every secret, so the tokens that a process renews cannot all be kept.
_MAX_ROTATING_SECRETS = 256

_lock = create_fork_safe_lock()
_permanent_secrets: set[str] = set()
_rotating_secrets: dict[str, None] = {}  # An ordered set, with the most recently used last.
_secrets: tuple[str, ...] = ()


def register_secret(key: str) -> None:
    """Have `key` redacted from now on, unless it is shorter than `_MIN_SECRET_LENGTH`."""
    if len(key) >= _MIN_SECRET_LENGTH and key not in _permanent_secrets:
        with _lock:
            _permanent_secrets.add(key)
            _publish_secrets()


def register_rotating_secret(token: str) -> None:
    """Have `token` redacted until `_MAX_ROTATING_SECRETS` others are registered after it."""
    if len(token) < _MIN_SECRET_LENGTH:
        return
    with _lock:
        is_new = token not in _rotating_secrets
        _rotating_secrets.pop(token, None)
        _rotating_secrets[token] = None
        if len(_rotating_secrets) > _MAX_ROTATING_SECRETS:
            del _rotating_secrets[next(iter(_rotating_secrets))]
        if is_new:
            _publish_secrets()


def _publish_secrets() -> None:
    """Replace `_secrets`. The longest is first, since it may contain a shorter one."""
    global _secrets
    _secrets = tuple(sorted({*_permanent_secrets, *_rotating_secrets}, key=len, reverse=True))


def redact_provider_keys(text: str) -> str:
    """Return `text` with `REDACTION_MARKER` in place of each registered secret."""
    for key in _secrets:
        text = text.replace(key, REDACTION_MARKER)
    return text


def redact_registered_secrets(text: str) -> str:
    """Return `text` with `REDACTION_MARKER` in place of each registered secret and task token."""
    text = redact_provider_keys(text)
    if TASK_TOKEN_PREFIX in text:
        text = re.sub(TASK_TOKEN_PREFIX + "[0-9a-f]{32}[A-Za-z0-9_-]+", REDACTION_MARKER, text)
    return text


install_log_filter(redact_registered_secrets)


def redact_exception(error: BaseException) -> None:
    """Redact the messages of `error`, and of the exceptions that it chains or groups.

    They are changed in place, because `error` may propagate to code that logs it elsewhere.
    """
    errors = [error] if _secrets else []
    visited_ids = {id(error)}
    for current in errors:
        if any(key in arg for arg in current.args if isinstance(arg, str) for key in _secrets):
            current.args = tuple(
                redact_registered_secrets(arg) if isinstance(arg, str) else arg
                for arg in current.args
            )
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        for linked in (current.__cause__, current.__context__, *members):
            if linked is not None and id(linked) not in visited_ids:
                visited_ids.add(id(linked))
                errors.append(linked)


def map_json_strings(value: Any, redact: Callable[[str], str]) -> Any:
    """Return the JSON `value` with `redact` applied to each string in it, keys included."""
    match value:
        case str():
            return redact(value)
        case dict():
            return {redact(key): map_json_strings(item, redact) for key, item in value.items()}
        case list():
            return [map_json_strings(item, redact) for item in value]
    return value


def build_child_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return `base` without variables that are named like API keys or hold a registered secret."""
    return {
        name: value
        for name, value in base.items()
        if not name.upper().endswith(("_API_KEY", "_AUTH_TOKEN", "_BEARER_TOKEN_BEDROCK"))
        and redact_registered_secrets(value) == value
    }
