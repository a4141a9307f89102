"""Aliases for the property names that a provider refuses, and the mapping of arguments."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from typing import Any

from turnkeep._internal.json_codec import encode_json
from turnkeep.models.inputs.dialects import Dialect
from turnkeep.models.inputs.schema_conversion import get_reference_target
from turnkeep.tools.arguments import parse_arguments, parse_lenient_json
from turnkeep.tools.schema_dialects import Schema, copy_schema, iterate_subschemas

_MAX_STEM_LENGTH = 48


class PropertyAliases:
    """The aliases of one tool's properties, at any depth.

    An alias differs from every other name in the schema. A key is renamed only where the schema
    declares that property, so the keys of a free-form object are left alone.

    Args:
        schema: The result of `convert_schema`, which has the real names.
        dialect: The dialect that decides which names need an alias.

    Attributes:
        aliases: The alias of each real name that has one.
    """

    def __init__(self, schema: Schema, dialect: Dialect) -> None:
        self._schema = schema
        names = {name for _, node in iterate_subschemas(schema) for name in _list_names(node)}
        self.aliases: dict[str, str] = {}
        for name in sorted(name for name in names if not dialect.accepts_name(name)):
            alias = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_MAX_STEM_LENGTH]
            alias = alias if alias[:1].isalpha() else f"p{alias}"
            stem, seed = alias, name
            while alias in names:
                seed = sha256(encode_json(seed)).hexdigest()[:8]
                alias = f"{stem}_{seed}"
            names.add(alias)
            self.aliases[name] = alias
        self._real_names = {alias: name for name, alias in self.aliases.items()}

    def build_schema(self) -> Schema:
        """Return the schema with aliases. Each alias's description gives the real name."""
        aliases = self.aliases
        root = copy_schema(self._schema)
        for _, node in iterate_subschemas(root):
            if isinstance(node.get("default"), dict | list):
                node["default"] = json.loads(self._encode_value(node["default"], [node], aliases))
            if aliases.keys().isdisjoint(_list_names(node)):
                continue
            for keyword in ("propertyNames", "dependentRequired", "dependentSchemas", "examples"):
                node.pop(keyword, None)  # These would contradict the aliases.
            if "required" in node:
                node["required"] = [aliases.get(name, name) for name in node["required"]]
            properties = node.get("properties", {})
            for name in properties.keys() & aliases.keys():
                description = properties[name].get("description", "")
                properties[name]["description"] = f"Stands for `{name}`. {description}".rstrip()
            if properties:
                node["properties"] = {
                    aliases.get(key, key): item for key, item in properties.items()
                }
        return root

    def apply_aliases(self, arguments: str) -> str:
        """Return the JSON text `arguments` with aliases in place of real names."""
        return self._rename_arguments(arguments, self.aliases)

    def restore_names(self, arguments: str) -> str:
        """Return the JSON text `arguments` with real names in place of aliases.

        If an object has both a name and its alias, the result repeats the key, and the gate
        refuses it.
        """
        return self._rename_arguments(arguments, self._real_names)

    def explain_names(self, error_text: str) -> str:
        """Return `error_text` with a line that gives the alias of each real name in it."""
        return error_text + "".join(
            f"\nIn your arguments, `{name}` is named `{alias}`."
            for name, alias in self.aliases.items()
            if name and name in error_text
        )

    def _rename_arguments(self, arguments: str, new_names: Mapping[str, str]) -> str:
        """Return `arguments` with `new_names` applied, or unchanged if they are malformed."""
        try:
            value = parse_arguments(arguments, exact=True)
            return self._encode_value(value, [self._schema], new_names)
        except ValueError, RecursionError:
            return arguments

    def _encode_value(self, value: Any, schemas: list[Any], new_names: Mapping[str, str]) -> str:
        """Return the JSON text of `value`, which one of `schemas` describes, with `new_names`."""
        nodes = list(self._iterate_branches(schemas))
        if isinstance(value, str) and _expects_container(nodes):
            with suppress(ValueError):  # Models often encode a nested object as a string.
                if isinstance(parsed := parse_lenient_json(value, exact=True), dict | list):
                    value = parsed
        if isinstance(value, list):
            items = [
                self._encode_value(
                    item, [_get_item_schema(node, index) for node in nodes], new_names
                )
                for index, item in enumerate(value)
            ]
            return f"[{','.join(items)}]"
        if not isinstance(value, dict):
            return str(value) if type(value) is Decimal else json.dumps(value, ensure_ascii=False)
        declared_names = {name for node in nodes for name in _list_names(node)}
        members = []
        for key, item in value.items():
            new_key = new_names.get(key, key)
            real_name = new_key if new_names is self._real_names else key
            if real_name not in declared_names:
                new_key = real_name = key
            subschemas = [
                schema for node in nodes for schema in _list_value_schemas(node, real_name)
            ]
            encoded_item = self._encode_value(item, subschemas, new_names)
            members.append(f"{json.dumps(new_key, ensure_ascii=False)}:{encoded_item}")
        return f"{{{','.join(members)}}}"

    def _iterate_branches(self, schemas: list[Any]) -> Iterator[Schema]:
        """Yield `schemas`, and each schema that applies to the same value through one of them."""
        visited_ids = set()
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and node and id(node) not in visited_ids:
                visited_ids.add(id(node))
                yield node
                pending += [get_reference_target(self._schema, node)]
                pending += [node.get(keyword) for keyword in ("if", "then", "else")]
                pending += node.get("dependentSchemas", {}).values()
                for keyword in ("allOf", "anyOf", "oneOf"):
                    pending += node.get(keyword, ())


def _list_names(node: Schema) -> list[str]:
    """Return the names of the properties that `node` declares or requires."""
    return [*node.get("properties", ()), *node.get("required", ())]


def _expects_container(nodes: list[Schema]) -> bool:
    """Return whether `nodes` describe an object or an array, and none of them a string."""
    return any("properties" in node or "items" in node for node in nodes) and not any(
        "string" in node.get("type", ()) for node in nodes
    )


def _get_item_schema(node: Schema, index: int) -> Any:
    """Return the schema of the item at `index` of an array that `node` describes, or None."""
    prefix_items = node.get("prefixItems", ())
    return prefix_items[index] if index < len(prefix_items) else node.get("items")


def _list_value_schemas(node: Schema, name: str) -> list[Any]:
    """Return the schemas in the object schema `node` that may apply to the property `name`."""
    if name in node.get("properties", ()):
        return [node["properties"][name]]
    return [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
