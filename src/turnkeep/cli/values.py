"""Parsing of the JSON, duration and `NAME=VALUE` arguments of the command line."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from turnkeep.errors import UsageError
from turnkeep.tools.arguments import parse_arguments

_DURATION_UNITS = frozendict(s="seconds", m="minutes", h="hours", d="days", w="weeks")


def parse_duration(flag: str, text: str) -> timedelta:
    """Parse `text`, the value of the option `flag`, as a duration such as `90m` or `30d`."""
    if not (match := re.fullmatch(r"([0-9]{1,5}) *([smhdw])", text.strip().lower())):
        raise UsageError(
            f"{flag} must be a number followed by s, m, h, d or w, such as 12h, got {text!r}."
        )
    return timedelta(**{_DURATION_UNITS[match[2]]: int(match[1])})


def parse_time(flag: str, text: str) -> float:
    """Parse `text`, the value of `flag`, as an ISO 8601 time or an age. Return the Unix time."""
    with suppress(UsageError):
        return time.time() - parse_duration(flag, text).total_seconds()
    try:
        return datetime.fromisoformat(text.strip().upper()).timestamp()
    except ValueError:
        raise UsageError(
            f"{flag} must be a date or time such as 2027-01-31 or 2027-01-31T09:00, or an age such "
            f"as 12h, got {text!r}."
        ) from None


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    """Parse `text`, the value of the option `flag`, as a JSON object."""
    try:
        return parse_arguments(text)
    except ValueError as error:
        raise UsageError(f"{flag} must be a JSON object: {error}.") from None


def split_assignment(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE` at the first equals sign, and strip the name."""
    name, separator, value = text.partition("=")
    if not (separator and name.strip()):
        raise UsageError(f"Expected NAME=VALUE, got {text!r}.")
    return name.strip(), value


def parse_json_value(flag: str, text: str) -> Any:
    """Parse `text`, the value of the option `flag`, as any JSON value."""
    try:
        (parsed,) = parse_arguments(f'{{"value":{text}}}').values()
    except ValueError:
        raise UsageError(f"{flag} must be one valid JSON value.") from None
    return parsed


def parse_json_or_text(text: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is not valid JSON."""
    try:
        return parse_json_value("VALUE", text)
    except UsageError:
        return text


def apply_assignments(args: dict[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `args` with each `NAME=VALUE` of `assignments` applied.

    A string argument remains a string, so that `zip=01234` or `id=17` keeps its type.
    """
    changed = dict(args)
    for name, text in map(split_assignment, assignments):
        changed = _assign_field(changed, name, text)
    return changed


def _assign_field(fields: dict[str, Any], name: str, text: str) -> dict[str, Any]:
    """Return `fields` with `text` as the value of `name`, which may be a dotted path."""
    key, _, nested_name = name.partition(".")
    if name not in fields and nested_name and type(fields.get(key)) is dict:
        return fields | {key: _assign_field(fields[key], nested_name, text)}
    return fields | {name: text if isinstance(fields.get(name), str) else parse_json_or_text(text)}
