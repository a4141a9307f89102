"""The fields of a tool's arguments that its `content` option declares. Paths pass through lists."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from turnkeep.errors import UsageError
from turnkeep.policy.where import FieldPath
from turnkeep.tools.schema_fields import list_alternatives


def parse_content_paths(names: Iterable[str], schema: dict[str, Any]) -> dict[str, FieldPath]:
    """Return the path in `schema` of each of `names`, by name.

    A structure must be named as `NAME.*`, since its fields may include a recipient or an amount.
    """
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise UsageError(f"content must be a set of parameter names, got {names!r:.80}.")
    paths = {}
    for name in [names] if isinstance(names, str) else names:
        fields = _list_fields(schema, schema)
        dotted_path = str(name).removesuffix(".*")
        path = (dotted_path,) if dotted_path in fields else tuple(dotted_path.split("."))
        for depth, key in enumerate(path):
            if key not in fields:
                choices = ", ".join(".".join((*path[:depth], field)) for field in fields)
                raise UsageError(
                    f"content names {name!r}, which is not a parameter or a field. Choose from: "
                    f"{choices or 'none'}."
                )
            fields = _list_fields(fields[key], schema)
        if fields and name == dotted_path:
            raise UsageError(
                f"content names {name!r}, which has the fields {', '.join(fields)}. Name those "
                f"that are free text, as in '{name}.{[*fields][-1]}', or all as '{name}.*'."
            )
        paths[dotted_path] = path
    return paths


def _list_fields(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of each field that a value of `schema` can have, by name."""
    fields: dict[str, Any] = {}
    for node in list_alternatives(schema, root):
        for name, field_schema in node.get("properties", {}).items():
            fields.setdefault(name, {"anyOf": []})["anyOf"].append(field_schema)
    return fields


def iterate_field_values(value: Any, path: FieldPath) -> Iterator[Any]:
    """Yield each value at `path` in the JSON `value`."""
    if not path:
        yield value
    elif type(value) is list:
        for item in value:
            yield from iterate_field_values(item, path)
    elif type(value) is dict and path[0] in value:
        yield from iterate_field_values(value[path[0]], path[1:])


def replace_fields(
    args: dict[str, Any], paths: Iterable[FieldPath], source: Any = None
) -> dict[str, Any]:
    """Return `args` with the fields at `paths` as they are in `source`, or else removed."""
    for path in paths:
        args = _replace_field(args, path, source)
    return args


def _replace_field(value: Any, path: FieldPath, source: Any) -> Any:
    """Return `value` with the field at `path` as it is in `source`."""
    if type(value) is list:
        is_aligned = type(source) is list and len(source) == len(value)
        sources = source if is_aligned else [None] * len(value)
        return [_replace_field(item, path, sources[index]) for index, item in enumerate(value)]
    if type(value) is not dict:
        return value
    key, nested_path = path[0], path[1:]
    source = source if type(source) is dict else {}
    if not nested_path:
        others = {name: item for name, item in value.items() if name != key}
        return others | {key: source[key]} if key in source else others
    if key in value or type(source.get(key)) is dict:
        return value | {key: _replace_field(value.get(key, {}), nested_path, source.get(key))}
    return value
