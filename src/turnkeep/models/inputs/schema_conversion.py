"""Conversion of a JSON Schema 2020-12 to the dialect of a provider.

A conversion may accept more values than the original, against which the gate still validates.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from turnkeep.models.inputs.dialects import Dialect
from turnkeep.tools.schema_dialects import Schema, copy_schema, iterate_subschemas

_DEFINITION_PREFIX = "#/$defs/"
_PLAIN_REFERENCE = re.compile(r"#/\$defs/[A-Za-z0-9_.-]+")
_IDENTIFIER_KEYWORDS = ("$schema", "$id", "$anchor", "$dynamicAnchor")
# The keywords that may hold an object or an array. Others hold definitions or vendor data.
_CONTAINER_KEYWORDS = frozenset({
    "type", "enum", "const", "default", "examples", "allOf", "anyOf", "oneOf", "not", "if", "then",
    "else", "properties", "required", "additionalProperties", "patternProperties", "propertyNames",
    "dependentRequired", "dependentSchemas", "unevaluatedProperties", "items", "prefixItems",
    "contains", "unevaluatedItems", "contentSchema",
})  # fmt: skip
_KEYWORDS_REFUSED_AT_ROOT = frozenset({"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "not"})


def convert_schema(schema: Schema, dialect: Dialect) -> Schema:
    """Return a copy of the object `schema` in `dialect`, with its property names unchanged.

    The root is a plain object, and each reference points to an entry of the root's `$defs`.
    """
    root = _flatten_root(_hoist_reference_targets(schema))
    for _, node in iterate_subschemas(root):
        _replace_boolean_subschemas(node)
        _add_missing_items(node, dialect)
        if dialect.is_gemini:
            _convert_node_for_gemini(node)
    if dialect.is_gemini:
        _make_recursive_properties_optional(root)
    return root


def get_reference_target(root: Schema, node: Schema) -> Schema:
    """Return the definition in the converted `root` that `node` refers to, or `{}`."""
    name = str(node.get("$ref", "")).removeprefix(_DEFINITION_PREFIX)
    target = root.get("$defs", {}).get(name)
    return target if isinstance(target, dict) else {}


def _hoist_reference_targets(schema: Schema) -> Schema:
    """Return a copy of `schema` that refers only to its own `$defs`, by plain names.

    A reference that cannot be resolved is removed, so that its position accepts any value.
    """
    root = copy_schema(schema)
    nodes = dict(iterate_subschemas(root))
    targets = nodes | dict(_iterate_identifiers(nodes.values()))
    definitions = {
        name: definition
        for name, definition in root.get("$defs", {}).items()
        if _PLAIN_REFERENCE.fullmatch(_DEFINITION_PREFIX + name)
    }
    names_by_id = {id(definition): name for name, definition in definitions.items()}
    for node in nodes.values():
        if "$dynamicRef" in node:
            node["$ref"] = node.pop("$dynamicRef")
        if "$ref" not in node:
            continue
        reference = unquote(str(node["$ref"]))
        if (target := targets.get(reference)) is None:
            del node["$ref"]
            continue
        if id(target) not in names_by_id:
            name = re.sub(r"[^A-Za-z0-9_]+", "_", reference.rpartition("/")[2]).strip("_") or "Root"
            while name in definitions:
                name += "_"
            names_by_id[id(target)] = name
            definitions[name] = target
        node["$ref"] = _DEFINITION_PREFIX + names_by_id[id(target)]
    for node in nodes.values():
        for keyword, value in list(node.items()):
            is_unknown = isinstance(value, dict | list) and keyword not in _CONTAINER_KEYWORDS
            if is_unknown or keyword in _IDENTIFIER_KEYWORDS:
                del node[keyword]
    return copy_schema(root | {"$defs": definitions}) if definitions else root


def _iterate_identifiers(nodes: Iterable[Schema]) -> Iterator[tuple[str, Schema]]:
    """Yield each reference by which an `$id` or an anchor names one of `nodes`, with that node."""
    for node in nodes:
        if "$id" in node:
            yield str(node["$id"]), node
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in node:
                yield f"#{node[keyword]}", node


def _flatten_root(root: Schema) -> Schema:
    """Return `root` as a plain object that has the properties of all of its branches."""
    variants: dict[str, list[Any]] = {}
    required = _collect_properties(root, root, variants, {})
    flattened = {key: value for key, value in root.items() if key not in _KEYWORDS_REFUSED_AT_ROOT}
    flattened["type"] = "object"
    flattened["properties"] = {
        name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        for name, schemas in variants.items()
    }
    return copy_schema(flattened | ({"required": required} if required else {}))


def _collect_properties(
    root: Schema, node: Any, variants: dict[str, list[Any]], visited: dict[int, list[str]]
) -> list[str]:
    """Add the schemas of the properties of `node` and its branches to `variants`, by name.

    Returns the names that every valid value has. `visited` holds that result by node id.
    """
    if not (isinstance(node, dict) and node):
        return []
    if id(node) in visited:
        return visited[id(node)]
    visited[id(node)] = []
    for name, subschema in node.get("properties", {}).items():
        if subschema not in variants.setdefault(name, []):
            variants[name].append(subschema)
    required = list(node.get("required", ()))
    for branch in (get_reference_target(root, node), *node.get("allOf", ())):
        required += _collect_properties(root, branch, variants, visited)
    for keyword in ("anyOf", "oneOf"):
        if branches := node.get(keyword):
            first, *others = (
                _collect_properties(root, item, variants, visited) for item in branches
            )
            required += [name for name in first if all(name in names for names in others)]
    visited[id(node)] = list(dict.fromkeys(required))
    return visited[id(node)]


def _replace_boolean_subschemas(node: Schema) -> None:
    """Replace a property or `items` of `true` with `{}`, and remove those of `false`."""
    if "properties" in node:
        node["properties"] = {
            name: {} if subschema is True else subschema
            for name, subschema in node["properties"].items()
            if subschema is not False
        }
    if type(node.get("items")) is bool and not node.pop("items"):
        node["maxItems"] = len(node.get("prefixItems", ()))


def _add_missing_items(node: Schema, dialect: Dialect) -> None:
    """Give an array the `items` without which OpenAI and Gemini refuse it."""
    if "array" in node.get("type", ()) and "items" not in node:
        if "prefixItems" not in node or dialect.requires_items_in_tuples:
            node["items"] = {}


def _convert_node_for_gemini(node: Schema) -> None:
    """Replace `const`, separate `$ref` from its siblings, and declare each required property."""
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "$ref" in node and node.keys() - {"$ref", "description", "default"}:
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    for name in node.get("required", ()):
        node.setdefault("properties", {}).setdefault(name, {})


def _make_recursive_properties_optional(root: Schema) -> None:
    """Remove from `required` each property that leads back to its definition, as Gemini demands."""
    definitions = root.get("$defs", {})
    references = {name: _list_references(node) for name, node in definitions.items()}
    for name, definition in definitions.items():
        for _, node in iterate_subschemas(definition):
            for property_name in list(node.get("required", ())):
                subschema = node["properties"][property_name]
                may_be_empty = subschema.get("type") == "array" and not subschema.get("minItems")
                if not may_be_empty and _is_reachable(
                    name, _list_references(subschema), references
                ):
                    node["required"].remove(property_name)


def _list_references(schema: Any) -> list[str]:
    """Return the names of the definitions that `schema` and its subschemas refer to."""
    return [
        node["$ref"].removeprefix(_DEFINITION_PREFIX)
        for _, node in iterate_subschemas(schema)
        if "$ref" in node
    ]


def _is_reachable(target: str, start_names: list[str], references: dict[str, list[str]]) -> bool:
    """Return whether the definition `target` is among `start_names` or their transitive targets."""
    visited: set[str] = set()
    pending = list(start_names)
    while pending and target not in visited:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending += references[name]
    return target in visited
