"""The tool definitions and output schemas that a model is sent."""

from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from turnkeep._internal import json_codec
from turnkeep.messages import ToolDefinition
from turnkeep.models.inputs.dialects import Dialect
lazy from turnkeep.models.inputs.property_aliases import PropertyAliases
lazy from turnkeep.models.inputs.schema_conversion import convert_schema

_PLAIN_ROOT_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "title", "description"}
)
_SCALAR_TYPES = ("string", "integer", "number", "boolean")
_CONVERTED_KEYWORDS = frozenset({"const", "$ref", "$id", "$anchor", "allOf", "anyOf", "oneOf"})
_decode_schema = json_codec.Decoder[dict[str, Any]](dict[str, Any])


def adapt_tool(
    tool: ToolDefinition, dialect: Dialect
) -> tuple[ToolDefinition, PropertyAliases | None]:
    """Return `tool` in `dialect`, and the aliases of its properties if it has any."""
    if _is_accepted_everywhere(tool.parameters):
        return tool, None
    schema, aliases = _adapt_schema(json_codec.encode_for_wire(tool.parameters), dialect)
    return replace(tool, parameters=schema), aliases


def adapt_output_schema(schema: dict[str, Any], dialect: Dialect) -> dict[str, Any] | None:
    """Return `schema` in `dialect`, or None if that would need aliases or change its root.

    The instructions also hold the schema, and the answer is streamed with the names given there.
    """
    if _is_accepted_everywhere(schema):
        return schema
    adapted, aliases = _adapt_schema(json_codec.encode_for_wire(schema), dialect)
    return None if aliases or "anyOf" in schema or "oneOf" in schema else adapted


def _is_accepted_everywhere(schema: dict[str, Any]) -> bool:
    """Return whether `schema` is a flat object of scalars, which no dialect would change."""
    properties = schema.get("properties")
    return (
        isinstance(properties, dict)
        and schema.get("type") == "object"
        and schema.keys() <= _PLAIN_ROOT_KEYWORDS
        and not schema.get("additionalProperties")
        and all(name in properties for name in schema.get("required", ()))
        and all(
            name.isascii()
            and name.isidentifier()
            and len(name) <= 64
            and type(subschema) is dict
            and subschema.get("type") in _SCALAR_TYPES
            and _CONVERTED_KEYWORDS.isdisjoint(subschema)
            for name, subschema in properties.items()
        )
    )


@lru_cache(maxsize=1024)
def _adapt_schema(
    encoded_schema: bytes, dialect: Dialect
) -> tuple[dict[str, Any], PropertyAliases | None]:
    """Return the JSON `encoded_schema` in `dialect`, and its aliases if it needs any."""
    try:
        schema = convert_schema(_decode_schema(encoded_schema), dialect)
        aliases = PropertyAliases(schema, dialect)
        return (aliases.build_schema(), aliases) if aliases.aliases else (schema, None)
    except TypeError, AttributeError:  # A `ToolDefinition` may hold any JSON, unlike a `Tool`.
        return _decode_schema(encoded_schema), None
