"""Finds the fields that the dotted paths of a `where` name in a tool's JSON Schema."""

from typing import Any

from turnkeep.policy.where import Where, select_nested_patterns

type Schema = dict[str, Any]


def list_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the schemas of the values that `schema` admits, through unions, arrays and `$ref`.

    A part that is not understood yields `{}`, which admits anything. A `writeOnly` part also
    yields a schema with only that keyword, because the schemas nested in it lack the keyword.
    """
    alternatives: list[Schema] = []
    pending, visited_ids = [schema], set()
    for node in pending:  # The list grows during iteration.
        if id(node) in visited_ids:
            continue
        visited_ids.add(id(node))
        if isinstance(node, dict) and node.get("writeOnly"):
            alternatives.append({"writeOnly": True})
        if not isinstance(node, dict) or node.keys() & {"allOf", "patternProperties"}:
            alternatives.append({})
        elif items := node.get("prefixItems"):
            is_closed = node.get("items") is False or node.get("maxItems") == len(items)
            pending += items if is_closed else [*items, node.get("items")]
        elif isinstance(types := node.get("type"), list) and not {"array", "object"} & {*types}:
            alternatives += [node | {"type": name} for name in types]
        elif branches := node.get("anyOf") or node.get("oneOf"):
            pending += branches
            alternatives += [node] if "properties" in node else []
        elif isinstance(reference := node.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target if reference == "#" or reference.startswith("#/") else None)
        elif node.get("type") == "array":
            pending.append(node.get("items"))
        else:
            alternatives.append(node)
    return alternatives


def resolve_field(path: str, schema: Any, root: Schema) -> tuple[list[Schema], list[str]]:
    """Return the schemas of the field at `path`, and the declared paths that lie along it.

    The first list is empty if `schema` has no such field. An object that declares properties counts
    as having no others, unless `additionalProperties` says so.
    """
    schemas: list[Schema] = []
    declared_paths: list[str] = []
    for node in list_alternatives(schema, root):
        if node.get("writeOnly"):
            schemas.append({"writeOnly": True})
        properties = node.get("properties", {})
        declared_paths += properties
        is_declared = False
        for name, field_schema in properties.items():
            if name.casefold() == path.casefold():
                schemas += list_alternatives(field_schema, root)
            elif path.casefold().startswith(f"{name.casefold()}."):
                nested_schemas, paths = resolve_field(path[len(name) + 1 :], field_schema, root)
                schemas += nested_schemas
                declared_paths += [f"{name}.{nested_path}" for nested_path in paths]
            else:
                continue
            is_declared = True
        is_open = node.get("additionalProperties", not properties) is not False
        if is_open and not is_declared and "object" in node.get("type", "object"):
            entry_schemas, paths = _resolve_entry(path, node.get("additionalProperties"), root)
            schemas += entry_schemas
            declared_paths += paths
    return schemas, list(dict.fromkeys(declared_paths))


def _resolve_entry(path: str, value_schema: Any, root: Schema) -> tuple[list[Schema], list[str]]:
    """Resolve `path` as `resolve_field` does, in a mapping whose values have `value_schema`.

    `path` starts with a key, which may contain dots. A field name of the values is not a key.
    """
    alternatives = list_alternatives(value_schema, root)
    names = [name for node in alternatives for name in node.get("properties", ())]
    if not names:
        return alternatives, []
    segments = path.split(".")
    is_key = len(segments) == 1 and path.casefold() not in map(str.casefold, names)
    schemas = alternatives if is_key else []
    for index in range(1, len(segments)):
        schemas += resolve_field(".".join(segments[index:]), value_schema, root)[0]
    return schemas, [f"<key>.{name}" for name in names]


def sets_unconstrained_field(where: Where, value: Any, schema: Any, root: Schema) -> bool:
    """Return whether `value` overrides an optional field that is a sibling of a nested pattern.

    A grant for `message.to` must not cover a call that adds `message.bcc`. If `schema` is `root`,
    the optional arguments themselves are left to `Grant.covers`.
    """
    if type(value) is list:
        return any(sets_unconstrained_field(where, item, schema, root) for item in value)
    if type(value) is not dict:
        return False
    nodes = list_alternatives(schema, root)
    for name in value.keys() - where.keys():
        owners = [node for node in nodes if name in node.get("properties", ())]
        if nested_where := select_nested_patterns(where, name):
            field_schema = {"anyOf": [node["properties"][name] for node in owners]}
            if sets_unconstrained_field(nested_where, value[name], field_schema, root):
                return True
        elif schema is not root and not (
            owners and all(_is_required_or_default(node, name, value[name]) for node in owners)
        ):
            return True
    return False


def _is_required_or_default(node: Schema, name: str, value: Any) -> bool:
    """Return whether the object schema `node` requires `name`, or `value` is its default."""
    field_schema = node["properties"][name]
    if name in node.get("required", ()):
        return True
    if isinstance(field_schema, dict) and "default" in field_schema:
        return bool(field_schema["default"] == value)
    return value in (None, [], {})  # A schema does not state the result of a default factory.
