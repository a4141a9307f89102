"""JSON encoding, decoding and normalization for any Python string, lone surrogates included."""

import json
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

MAX_DEPTH = 100

_encode = msgspec.json.Encoder().encode


def encode_json(value: object) -> bytes:
    """Encode `value` for storage. `Decoder` restores exactly the same strings."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode_with_stdlib(value).encode("utf-8", "surrogatepass")


def encode_for_wire(value: object) -> bytes:
    """Encode `value` as valid UTF-8 for other programs, replacing lone surrogates."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return replace_lone_surrogates(_encode_with_stdlib(value)).encode()


def encode_json_text(value: object) -> str:
    """Return the JSON text of `value`, keeping lone surrogates."""
    return encode_json(value).decode("utf-8", "surrogatepass")


def replace_lone_surrogates(text: str) -> str:
    """Join the surrogate pairs in `text`, and replace each lone surrogate with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _encode_with_stdlib(value: object) -> str:
    """Return compact JSON text from the `json` module, which accepts lone surrogates."""
    builtins = msgspec.to_builtins(value, str_keys=True)
    return json.dumps(builtins, ensure_ascii=False, separators=(",", ":"))


class Decoder[T]:
    """Decodes JSON bytes as the type `schema`. Raises `ValueError` if they do not match it."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    @cached_property
    def _decode(self) -> Callable[[bytes], Any]:
        """The msgspec decoder, built on first use because that takes up to several milliseconds."""
        return msgspec.json.Decoder(self._schema).decode

    def __call__(self, data: bytes) -> T:
        value: T
        try:
            value = self._decode(data)
        except ValueError:
            # msgspec rejects lone surrogates, which the standard library accepts.
            value = msgspec.convert(json.loads(data), self._schema)
        return value


def to_json_value(value: Any) -> Any:
    """Convert `value` to plain JSON values. Raises `TypeError` if it has no JSON form."""
    if type(value) in (str, int, float, bool):
        return value
    try:
        builtins = msgspec.to_builtins(value, str_keys=True, enc_hook=_encode_unsupported_type)
        return _normalize_containers(builtins, value)
    except RecursionError:
        raise TypeError("The value is nested too deeply, or contains itself") from None


def _normalize_containers(builtins: Any, original: Any = None) -> Any:
    """Convert tuples to lists, as a journal round trip would, and sort a top-level set."""
    if isinstance(original, set | frozenset):
        return sorted(_normalize_containers(builtins), key=repr)
    if isinstance(builtins, list | tuple):
        return [_normalize_containers(item) for item in builtins]
    if isinstance(builtins, dict):
        return {key: _normalize_containers(item) for key, item in builtins.items()}
    return builtins


def _encode_unsupported_type(value: Any) -> Any:
    """Convert a Pydantic model, path or `str` subclass, none of which msgspec encodes."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "__fspath__") or isinstance(value, str):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not JSON serializable")


def canonicalize_json(value: Any, depth: int = 0) -> Any:
    """Return `value` with sorted keys and with whole floats as integers.

    Raises `ValueError` for NaN, infinity, or nesting deeper than `MAX_DEPTH`.
    """
    if type(value) is str:
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"The JSON is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: canonicalize_json(value[key], depth + 1) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [canonicalize_json(item, depth + 1) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("NaN and Infinity are not JSON numbers")
        return int(value) if value.is_integer() else value
    return value
