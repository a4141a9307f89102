"""Conversion of output schemas to the subset for which providers constrain decoding.

The agent loop still validates answers against the original schema.
"""

from typing import Any

_PRESERVED_KEYWORDS = ("type", "description", "title", "enum", "const")
# Anthropic's limits for one request, which are the lowest of all providers.
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16
_MAX_DEPTH = 10


def convert_to_strict_schema(
    schema: dict[str, Any], *, allow_optional: bool
) -> dict[str, Any] | None:
    """Convert `schema` for constrained decoding, or return None if that would exclude valid values.

    References are inlined, additional properties are forbidden and bounds are dropped. Without
    `allow_optional`, a schema that has an optional property gives None.
    """
    converter = _StrictSchemaConverter(schema, _MAX_OPTIONAL if allow_optional else 0)
    try:
        converted = converter.convert_node(schema, 0)
    except _UnsupportedSchemaError:
        return None
    return converted if converted.get("type") == "object" else None


def _resolve_reference(root: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Return the definition in `root` that `schema` refers to, or `schema` if there is none."""
    section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
    target = root.get(section, {}).get(name) if section in ("$defs", "definitions") else None
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


class _UnsupportedSchemaError(Exception):
    """The schema has no strict equivalent within the providers' limits."""


class _StrictSchemaConverter:
    """Converts the nodes of the schema `root`, counting them against the providers' limits."""

    def __init__(self, root: dict[str, Any], max_optionals: int) -> None:
        self._root = root
        self._remaining_optionals = max_optionals
        self._remaining_unions = _MAX_UNIONS
        self._remaining_nodes = 2000

    def convert_node(self, schema: Any, depth: int) -> dict[str, Any]:
        """Return the strict form of `schema`, or raise `_UnsupportedSchemaError`."""
        self._remaining_nodes -= 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._remaining_nodes < 0:
            raise _UnsupportedSchemaError  # A recursive type reaches these limits too.
        schema = _resolve_reference(self._root, schema)
        if not schema.keys().isdisjoint(("$ref", "allOf", "prefixItems", "patternProperties")):
            raise _UnsupportedSchemaError
        converted = {key: schema[key] for key in _PRESERVED_KEYWORDS if key in schema}
        types = converted.get("type", [])
        if variants := schema.get("anyOf") or schema.get("oneOf"):
            converted["anyOf"] = [self.convert_node(variant, depth + 1) for variant in variants]
        elif not types:
            converted["type"] = _infer_literal_type(schema.get("enum", [schema.get("const")]))
        if "object" in types:
            converted |= self._convert_object_keywords(schema, depth)
        if "array" in types:
            converted["items"] = self.convert_node(schema.get("items"), depth + 1)
        self._remaining_unions -= bool(variants or (types and isinstance(types, list)))
        if self._remaining_unions < 0 or self._remaining_optionals < 0:
            raise _UnsupportedSchemaError
        return converted

    def _convert_object_keywords(self, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        """Return `properties`, `required` and `additionalProperties` for the object `schema`."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        is_open = schema.get("additionalProperties", not properties) is not False
        if is_open or not properties.keys() >= set(required):
            raise _UnsupportedSchemaError
        self._remaining_optionals -= len(properties) - len(required)
        return {
            "properties": {
                name: self.convert_node(subschema, depth + 1)
                for name, subschema in properties.items()
            },
            "required": required,
            "additionalProperties": False,
        }


def _infer_literal_type(literals: list[Any]) -> str:
    """Return the JSON type that all `literals` share, or raise `_UnsupportedSchemaError`."""
    for python_type, name in ((str, "string"), (int, "integer"), (bool, "boolean")):
        if literals and all(type(literal) is python_type for literal in literals):
            return name
    raise _UnsupportedSchemaError


def build_openai_schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    """Return OpenAI's `json_schema` format for `schema`, in strict mode if that is possible."""
    strict_schema = convert_to_strict_schema(schema, allow_optional=False)
    return {
        "name": "answer",
        "schema": strict_schema or schema,
        "strict": strict_schema is not None,
    }
