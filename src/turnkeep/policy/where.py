"""The `where` of a rule or a grant: a pattern for each of some arguments or nested fields.

A nested field is keyed by its dotted path, such as `payment.cents`. A path passes through lists.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from turnkeep.errors import UsageError
lazy from turnkeep.patterns import OneOf, Pattern, coerce_to_pattern, matches_all, matches_any

type Where = Mapping[str, Pattern]
type FieldPath = tuple[str, ...]


def parse_where(
    where: Mapping[str, Any], coerce: Callable[[Any], Pattern] = coerce_to_pattern
) -> dict[str, Pattern]:
    """Return `where` with nested mappings flattened to dotted paths, and `coerce` applied."""
    if not isinstance(where, Mapping) or not all(isinstance(name, str) for name in where):
        raise UsageError(f"where must map argument names to patterns, got {where!r:.80}.")
    patterns: dict[str, Pattern] = {}
    for name, value in where.items():
        if isinstance(value, Mapping) and value:
            fields = parse_where({str(key): item for key, item in value.items()}, coerce)
            entries = {f"{name}.{path}": pattern for path, pattern in fields.items()}
        else:
            entries = {name: coerce(value)}
        if duplicates := entries.keys() & patterns:
            raise UsageError(f"where has two patterns for {min(duplicates)!r}. Keep one.")
        patterns |= entries
    return patterns


def select_nested_patterns(where: Where, name: str) -> Where:
    """Return the patterns of `where` for the fields of `name`, by their paths below it."""
    prefix = f"{name}."
    return {path[len(prefix) :]: where[path] for path in where if path.startswith(prefix)}


def names_field(where: Where, path: FieldPath) -> bool:
    """Return whether `where` has a pattern for the field at `path`, or for one that contains it."""
    return any(".".join(path[: end + 1]) in where for end in range(len(path)))


def matches_where(where: Where, args: Mapping[str, Any]) -> bool:
    """The test of allow rules and grants: every value at each path strictly matches."""
    for path, pattern in where.items():
        if "." in path:
            if not _matches_path(path, pattern, args):
                return False
        elif path not in args or not matches_all(pattern, args[path]):
            return False
    return True


def _matches_path(path: str, pattern: Pattern, value: Any) -> bool:
    """Return whether `value` has the field `path`, and all values at `path` match `pattern`."""
    if type(value) is list:
        return all(_matches_path(path, pattern, item) for item in value)
    if not isinstance(value, Mapping):
        return False
    results = [matches_all(pattern, value[path])] if path in value else []
    if "." in path:  # A key may contain dots too, and then every reading of `path` must match.
        results += [
            _matches_path(path[len(name) + 1 :], pattern, value[name])
            for name in value
            if path.startswith(f"{name}.")
        ]
    return bool(results) and all(results)


def may_match_where(where: Where, value: Any) -> bool:
    """The test of deny and ask rules: the object `value`, or one item of a list, may match."""
    if type(value) is list:
        return any(may_match_where(where, item) for item in value)
    return type(value) is dict and all(any(_test_fields(where, path, value)) for path in where)


def _test_fields(where: Where, path: str, fields: dict[str, Any]) -> Iterator[bool]:
    """For each of `fields` that `path` may name or lead through, yield whether it may match."""
    pattern = where[path]
    for name, value in fields.items():
        if name.casefold() == path.casefold():
            yield matches_any(pattern, value)
            for listed in pattern.values if type(pattern) is OneOf else ():
                if type(listed) is dict and listed:
                    yield may_match_where(parse_where(listed), value)
        elif path.casefold().startswith(f"{name.casefold()}."):
            # Sibling patterns are tested together, so that one item of a list must match them all.
            yield may_match_where(select_nested_patterns(where, path[: len(name)]), value)
