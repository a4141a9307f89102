"""Conversion of JSON Schema drafts 3 to 2019-09, and of OpenAPI 3.0 schemas, to draft 2020-12.

Each keyword is converted according to its form, because `$schema` is often missing or wrong.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from turnkeep._internal import json_codec
from turnkeep.tools.schema_patterns import is_portable_pattern, translate_pattern

type Schema = dict[str, Any]

# The values of these keywords are instances, not schemas.
_INSTANCE_KEYWORDS = frozenset({"const", "default", "enum", "example", "examples"})
# The keys of these keywords are names, not keywords.
_MAPPING_KEYWORDS = frozenset(
    {"$defs", "definitions", "properties", "patternProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_REFERENCE_SIBLINGS = frozenset(
    {"$ref", "$defs", "definitions", "components", "title", "description", "default", "nullable"}
)
_RENAMED_KEYWORDS = frozendict({"divisibleBy": "multipleOf", "$recursiveRef": "$ref"})


def get_declared_draft(schema: Schema) -> int | None:
    """Return the draft number in the `$schema` of `schema`, or None unless it is 7 or older."""
    match = re.search(r"/draft-0(\d)/", str(schema.get("$schema")))
    return int(match[1]) if match else None


def upgrade_schema(schema: Schema) -> Schema:
    """Return a copy of `schema` in draft 2020-12. A keyword of no known form is left unchanged."""
    draft = get_declared_draft(schema)
    root = copy_schema(schema)
    nodes_by_pointer = dict(iterate_subschemas(root))
    # Parents come first, so a parent still finds draft 3's `required` in them.
    for node in nodes_by_pointer.values():
        _remove_empty_keywords(node)
        if draft and "$ref" in node:  # These drafts ignore the siblings of `$ref`.
            for keyword in node.keys() - _REFERENCE_SIBLINGS - {"type"}:
                del node[keyword]
        _upgrade_identifiers(node, draft)
        _upgrade_type(node)
        _upgrade_bounds(node)
        _upgrade_array_keywords(node)
        _upgrade_object_keywords(node)
        _upgrade_patterns(node)
    new_nodes_by_pointer = dict(iterate_subschemas(root))
    new_pointers = {id(node): pointer for pointer, node in new_nodes_by_pointer.items()}
    for node in new_nodes_by_pointer.values():
        pointer = unquote(str(node.get("$ref")))
        if new_pointer := new_pointers.get(id(nodes_by_pointer.get(pointer))):
            node["$ref"] = quote(new_pointer, safe="#/$")
    return root


def describe_unportable_patterns(schema: Schema) -> Schema:
    """Return a copy of `schema` in which each `pattern` that a provider may refuse is only text."""
    root = copy_schema(schema)
    for _, node in iterate_subschemas(root):
        if isinstance(pattern := node.get("pattern"), str) and not is_portable_pattern(pattern):
            note = f"Must match the regular expression {node.pop('pattern')}"
            node["description"] = f"{node.get('description', '')}\n{note}".lstrip()
    return root


def rebase_references(schema: Schema, pointer: str) -> Schema:
    """Return a copy of `schema` whose references hold once it is embedded at `pointer`.

    References to `$defs` are unchanged, because those are hoisted to the new root.
    """
    root = copy_schema(schema)
    for _, node in iterate_subschemas(root):
        if isinstance(reference := node.get("$ref"), str):
            node["$ref"] = re.sub(r"^#(?=$|/(?!\$defs/))", pointer, reference)
    return root


def copy_schema(schema: Schema) -> Schema:
    """Return a deep copy of `schema` in which no two subschemas are the same object."""
    copy: Schema = json.loads(json_codec.encode_for_wire(schema))
    return copy


def iterate_subschemas(value: Any, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yield each schema object in `value` with its JSON Pointer, parents before children.

    Unknown keywords are searched too, since a `$ref` may point into one, such as `components`.
    """
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from iterate_subschemas(item, f"{pointer}/{index}")
    elif isinstance(value, dict):
        yield pointer, value
        for keyword, child in value.items():
            if keyword in _MAPPING_KEYWORDS and isinstance(child, dict):
                for name, subschema in child.items():
                    token = name.replace("~", "~0").replace("/", "~1")
                    yield from iterate_subschemas(subschema, f"{pointer}/{keyword}/{token}")
            elif keyword not in _INSTANCE_KEYWORDS and not keyword.startswith("x-"):
                yield from iterate_subschemas(child, f"{pointer}/{keyword}")


def _remove_empty_keywords(node: Schema) -> None:
    """Remove the keywords that a serializer wrote as null, or as `[]` for an empty object."""
    for keyword, value in list(node.items()):
        if value is None and keyword not in ("const", "default"):
            del node[keyword]
        elif value == [] and (keyword in _MAPPING_KEYWORDS or keyword == "items"):
            node[keyword] = {}
    if not isinstance(node.get("examples", []), list):
        node["examples"] = [node["examples"]]


def _upgrade_identifiers(node: Schema, draft: int | None) -> None:
    """Remove `$schema`, rename keywords, and turn the fragment of an identifier into `$anchor`."""
    node.pop("$schema", None)
    node.pop("$recursiveAnchor", None)
    for old_keyword, new_keyword in _RENAMED_KEYWORDS.items():
        if old_keyword in node:
            node[new_keyword] = node.pop(old_keyword)
    keyword = "id" if draft and draft <= 4 else "$id"
    if isinstance(node.get(keyword), str):
        uri, _, fragment = node.pop(keyword).partition("#")
        if uri:
            node["$id"] = uri
        if re.fullmatch(r"[A-Za-z_][-A-Za-z0-9._]*", fragment):
            node["$anchor"] = fragment


def _upgrade_type(node: Schema) -> None:
    """Convert uppercase type names, draft 3's `any`, and OpenAPI's `nullable`."""
    is_nullable = node.pop("nullable", False) is True
    declared = node.get("type")
    names = [declared] if isinstance(declared, str) else declared
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        names = list(dict.fromkeys([*map(str.lower, names), *["null"] * is_nullable]))
        node["type"] = names[0] if len(names) == 1 and isinstance(declared, str) else names
        if "any" in names:
            del node["type"]
    if not is_nullable:
        return
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    if applicators := {
        keyword: node.pop(keyword)
        for keyword in ("$ref", "allOf", "anyOf", "oneOf")
        if keyword in node
    }:
        node["anyOf"] = [applicators, {"type": "null"}]


def _upgrade_bounds(node: Schema) -> None:
    """Convert draft 4's boolean `exclusiveMinimum` and `exclusiveMaximum` to numbers."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _upgrade_array_keywords(node: Schema) -> None:
    """Convert a tuple's `items` and `additionalItems` to `prefixItems` and `items`."""
    additional_items = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if additional_items is not None:
            node["items"] = additional_items


def _upgrade_object_keywords(node: Schema) -> None:
    """Convert draft 3's boolean `required`, and split `dependencies` by the form of its values."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    required = node.get("required", [])
    properties = node.get("properties", {})
    if isinstance(required, list) and isinstance(properties, dict):
        names = required + [
            name
            for name, subschema in properties.items()
            if isinstance(subschema, dict) and subschema.get("required") is True
        ]
        if names and all(isinstance(name, str) for name in names):
            node["required"] = list(dict.fromkeys(names))
    if isinstance(node.get("dependencies"), dict):
        for name, dependency in node.pop("dependencies").items():
            value = [dependency] if isinstance(dependency, str) else dependency
            keyword = "dependentRequired" if isinstance(value, list) else "dependentSchemas"
            if isinstance(dependents := node.setdefault(keyword, {}), dict):
                dependents[name] = value


def _upgrade_patterns(node: Schema) -> None:
    """Translate `pattern`, and the keys of `patternProperties`."""
    if isinstance(node.get("pattern"), str):
        node["pattern"] = translate_pattern(node["pattern"])
    if isinstance(node.get("patternProperties"), dict):
        node["patternProperties"] = {
            translate_pattern(pattern): subschema
            for pattern, subschema in node["patternProperties"].items()
        }
