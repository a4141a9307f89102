"""Resolution of a model's URL and authentication headers."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit
lazy import ipaddress

from turnkeep._internal import secret_registry
from turnkeep._internal.callbacks import MaybeAsync
from turnkeep.errors import UsageError
from turnkeep.models.presets import AUTHORIZATION_HEADER, Preset

log = logging.getLogger("turnkeep")

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_HEADER_PATTERN = "(?i)auth|key|token|secret"

ApiKeyFunction = Callable[[], MaybeAsync[str]]
"""A sync or async function that returns the API key or access token for the next request."""


def resolve_base_url(model_name: str, preset: Preset, configured_url: str | None) -> str:
    """Return `configured_url`, else the URL in the preset's variable, else the preset's default.

    Raises:
        UsageError: There is no URL, or it is invalid. The message omits it, as it may hold a
            password.
    """
    variable = preset.base_url_variable
    base_url = (configured_url or os.environ.get(variable, "")).strip().rstrip("/")
    if not (base_url or preset.base_url):
        raise UsageError(f"{model_name} needs a base URL. Set {variable}, or pass base_url=.")
    try:
        if base_url and variable == "OLLAMA_HOST":
            base_url = _normalize_ollama_host(base_url, is_from_environment=not configured_url)
        parts = urlsplit(base_url or preset.base_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        source = "base_url" if configured_url else variable
        raise UsageError(f"{source} must be a valid URL that starts with http:// or https://.")
    return base_url or preset.base_url


def _normalize_ollama_host(host: str, *, is_from_environment: bool) -> str:
    """Return the URL of the `/v1` API on the Ollama server at `host`.

    A value from `OLLAMA_HOST` may omit the scheme, and then also the port. A `base_url` argument
    that has a path is returned unchanged.
    """
    if is_from_environment and "://" not in host:
        host = f"http://{host}" if urlsplit(f"//{host}").port else f"http://{host}:11434"
    return (
        host
        if urlsplit(host).path and not is_from_environment
        else host.removesuffix("/v1") + "/v1"
    )


def build_request_url(preset: Preset, base_url: str, path: str) -> str:
    """Join `base_url`, the preset's `api_path` and `path`, keeping the query of `base_url`."""
    base, _, query = base_url.partition("?")
    base = base.rstrip("/")
    if "/openai/deployments/" not in base:  # Azure's legacy deployment URLs need no `api_path`.
        base = base.removesuffix(preset.api_path) + preset.api_path
    return base + path + (f"{'&' if '?' in path else '?'}{query}" if query else "")


def build_auth_headers(
    model_name: str,
    preset: Preset,
    base_url: str,
    api_key: str | None,
    extra_headers: Mapping[str, str],
) -> dict[str, str]:
    """Return the API key and account headers, overridden by `extra_headers`.

    Only the environment variables of `preset` are read, and only for a host that they are meant
    for, so that no provider receives another's key. Credentials are registered for redaction.

    Raises:
        UsageError: A key or header is invalid.
    """
    headers = {header: os.environ.get(variable, "") for variable, header in preset.header_variables}
    headers = {header: value.strip() for header, value in headers.items() if value.strip()}
    candidates = [
        (os.environ.get(variable, ""), header) for variable, header in preset.key_variables
    ]
    if api_key is not None:
        candidates = [(api_key, get_key_header(preset))]
    elif not _may_receive_environment_key(preset, base_url):
        _withhold_environment_keys(model_name, preset, base_url)
        candidates = []
    key, header = next(
        ((key.strip(), header) for key, header in candidates if key.strip()), ("", "")
    )
    if not (key.isascii() and key.isprintable()):
        raise UsageError(
            f"The API key for {model_name} must contain only printable ASCII characters."
        )
    if key:
        headers |= format_key_header(header, key)
    headers = merge_headers(headers, extra_headers)
    for header, value in headers.items():
        if not (_HEADER_NAME.fullmatch(header) and isinstance(value, str) and value.isprintable()):
            raise UsageError(
                f"The header {header!r} for {model_name} must have a valid name "
                "and a single-line value."
            )
        if re.search(_SECRET_HEADER_PATTERN, header):
            secret_registry.register_secret(value.removeprefix("Bearer "))
    check_url_has_no_credentials(model_name, base_url, headers)
    return headers


def check_url_has_no_credentials(
    model_name: str, base_url: str, header_names: Iterable[str]
) -> None:
    """Raise `UsageError` if both `base_url` and `header_names` would set `Authorization`."""
    if "@" in urlsplit(base_url).netloc and "authorization" in map(str.lower, header_names):
        raise UsageError(
            f"{model_name} has both an API key and credentials in its URL. Remove one."
        )


def get_key_header(preset: Preset) -> str:
    """Return the name of the header that carries an `api_key` for `preset`."""
    return preset.key_variables[0][1] if preset.key_variables else preset.key_header


def format_key_header(header_name: str, key: str) -> dict[str, str]:
    """Return the header `header_name` with `key`, which is a bearer token in `Authorization`."""
    return {header_name: f"Bearer {key}" if header_name == AUTHORIZATION_HEADER else key}


def has_secret_header(header_names: Iterable[str]) -> bool:
    """Return whether one of `header_names` is named like a credential."""
    return any(re.search(_SECRET_HEADER_PATTERN, name) for name in header_names)


def check_key_is_optional(model_name: str, preset: Preset, base_url: str) -> None:
    """Raise `UsageError` if `base_url` is a hosted provider's own API, which requires a key."""
    if base_url == preset.base_url and not preset.is_self_hosted:
        variables = " or ".join(variable for variable, _ in preset.key_variables)
        raise UsageError(f"{model_name} needs an API key. Set {variables}.")


def _may_receive_environment_key(preset: Preset, base_url: str) -> bool:
    """Return whether `base_url` is on the provider's host, the environment's or this machine."""
    if preset.is_self_hosted or not preset.base_url:
        return True
    host = urlsplit(base_url).hostname or ""
    is_provider_host = f".{host}".endswith(f".{urlsplit(preset.base_url).hostname}")
    return is_provider_host or is_environment_or_local_host(preset, host)


def is_environment_or_local_host(preset: Preset, host: str) -> bool:
    """Return whether `host` is this machine, or the host in the preset's base URL variable."""
    environment_url = os.environ.get(preset.base_url_variable, "").strip()
    with suppress(ValueError):
        if host in ("localhost", urlsplit(environment_url).hostname):
            return True
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def _withhold_environment_keys(model_name: str, preset: Preset, base_url: str) -> None:
    """Log each key variable of `preset` that is set, and register its value for redaction."""
    for variable, _ in preset.key_variables:
        if key := os.environ.get(variable, "").strip():
            secret_registry.register_secret(key)
            log.warning(
                "%s does not send %s to %s, which is not its provider's host. Pass api_key= with "
                "that server's key, or api_key='' if it needs none.",
                model_name,
                variable,
                urlsplit(base_url).hostname,
            )


def merge_headers(defaults: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return `defaults` updated with `overrides`, comparing header names case-insensitively."""
    overridden_names = {header.lower() for header in overrides}
    remaining = {
        name: value for name, value in defaults.items() if name.lower() not in overridden_names
    }
    return {**remaining, **overrides}
