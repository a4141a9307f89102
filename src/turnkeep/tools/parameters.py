"""A tool's parameters, derived from its signature and docstring or from a raw JSON Schema."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import UNSET, Struct

from turnkeep._internal.json_codec import canonicalize_json, encode_json, to_json_value
from turnkeep.errors import UsageError
from turnkeep.tools import schemas
from turnkeep.tools.json_schema_adapter import JsonSchemaAdapter
from turnkeep.tools.parameter_spec import ParameterSpec
from turnkeep.tools.signatures import (
    get_parameters,
    is_context_annotation,
    resolve_parameter_annotations,
)
lazy from turnkeep.tools.json_paths import JsonPath, copy_json
lazy from turnkeep.tools.projection import Projector, supply_recorded_defaults
lazy from turnkeep.tools.repair import JsonRepairer


class ValidatedArguments(Struct):
    """The result of one validation of a call's arguments.

    Attributes:
        input: The JSON arguments that were validated, after repair.
        values: The keyword arguments of the tool's function, defaults included.
        shown: The JSON projection of `values`, with secrets masked.
        identity: The JSON form of `values` that the call's signature is computed from.
        computed_defaults: The projection of each default that code computed, by path.
        secrets: The identity of each secret, by path.
        opaque_objects: The objects in `values` whose structure is unknown.
    """

    input: dict[str, Any]
    values: dict[str, Any]
    shown: dict[str, Any]
    identity: dict[str, Any]
    computed_defaults: Mapping[JsonPath, Any] = frozendict()
    secrets: Mapping[JsonPath, Any] = frozendict()
    opaque_objects: Sequence[object] = ()

    def copy_values(self) -> dict[str, Any]:
        """Return a deep copy of `values`. Opaque objects are shared, to keep their identity."""
        values = dict(self.values)
        shared_objects = {id(item): item for item in self.opaque_objects}
        for name, value in values.items():
            with suppress(TypeError):  # A private attribute may hold a lock or a connection.
                values[name] = copy.deepcopy(value, dict(shared_objects))
        return values


class _RawArguments(ValidatedArguments):
    """The arguments of a raw JSON Schema. `values` omits defaults, which the body applies."""

    def copy_values(self) -> dict[str, Any]:
        values: dict[str, Any] = copy_json(self.shown)
        return values


class ToolParameters(ABC):
    """The JSON Schema of a tool's arguments, with their repair and validation."""

    schema: dict[str, Any]

    @cached_property
    def _repairer(self) -> JsonRepairer:
        return JsonRepairer(self.schema, adds_seconds=True)

    def repair_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return the parsed `args` as plain JSON values, with unambiguous mistakes repaired.

        Raises:
            ValueError: `args` is invalid. The message is sent to the model.
        """
        repaired: dict[str, Any] = self._repairer.repair_value(args)
        return repaired

    @abstractmethod
    def validate_arguments(
        self,
        args: dict[str, Any],
        recorded_defaults: Mapping[JsonPath, Any],
        *,
        supplies_defaults: bool = True,
    ) -> ValidatedArguments:
        """Validate the repaired `args`, once.

        Args:
            args: The result of `repair_arguments`.
            recorded_defaults: The computed defaults of an earlier validation, to be used again.
            supplies_defaults: Whether validators receive `recorded_defaults` as input. If false,
                they are only assigned afterwards.

        Raises:
            ValueError: `args` is invalid. The message is sent to the model.
        """

    def find_overridden_optionals(self, args: dict[str, Any]) -> list[str]:
        """Return the names of the optional arguments in `args` that differ from their defaults."""
        required = self.schema.get("required", ())
        properties = self.schema.get("properties", {})
        return [
            name
            for name, value in args.items()
            if name not in required
            and not (
                isinstance(property_schema := properties.get(name), dict)
                and property_schema.get("default") == value
            )
        ]


class SchemaParameters(ToolParameters):
    """Parameters that are defined by a raw JSON Schema. Arguments remain plain JSON values.

    The projection includes defaults. Those in the signature of `function` take precedence over the
    schema's, because the body runs with them.
    """

    def __init__(self, schema: dict[str, Any], function: Callable[..., Any] | None = None) -> None:
        if not isinstance(schema, dict):
            raise UsageError(f"schema must be a dict, got {type(schema).__name__}.")
        self.adapter = JsonSchemaAdapter(schema)
        self.schema = {"type": "object", "properties": {}, **self.adapter.schema}
        if self.schema["type"] != "object":
            raise UsageError(f"schema must have the type 'object', got {schema['type']!r}.")
        self._function_defaults: dict[str, Any] = {}
        for parameter in get_parameters(function) if function else ():
            if parameter.name in self.schema["properties"] and parameter.default is not None:
                with suppress(TypeError, ValueError):  # A sentinel or no default has no JSON form.
                    default = canonicalize_json(to_json_value(parameter.default))
                    self._function_defaults[parameter.name] = default

    @cached_property
    def _has_schema_defaults(self) -> bool:
        return b'"default":' in encode_json(self.schema)

    def find_overridden_optionals(self, args: dict[str, Any]) -> list[str]:
        names = super().find_overridden_optionals(args)
        return [name for name in names if args[name] != self._function_defaults.get(name, UNSET)]

    @cached_property
    def _repairer(self) -> JsonRepairer:
        return JsonRepairer(self.schema)

    def validate_arguments(
        self,
        args: dict[str, Any],
        recorded_defaults: Mapping[JsonPath, Any],
        *,
        supplies_defaults: bool = True,
    ) -> ValidatedArguments:
        self.adapter.parse_value(args)
        shown = args | copy_json(self._function_defaults) | args
        if self._has_schema_defaults:
            shown = self._repairer.add_defaults(shown)
        identity = schemas.sort_unique_arrays(shown, self.schema)
        # The function receives a copy, because it may mutate its arguments.
        return _RawArguments(args, copy_json(args), shown, identity)


class SignatureParameters(ToolParameters):
    """Parameters that are derived from the signature of `function`.

    `descriptions` maps parameter names to their descriptions in the schema.
    """

    def __init__(self, function: Callable[..., Any], descriptions: dict[str, str]) -> None:
        self._parameters: dict[str, ParameterSpec] = {}
        properties: dict[str, Any] = {}
        definitions: dict[str, Any] = {}
        for parameter, annotation in resolve_parameter_annotations(function):
            name = parameter.name
            if is_context_annotation(annotation):
                continue
            if name == "self":
                raise UsageError(
                    "The parameter `self` is unbound. Pass a bound method: tool(instance.method)."
                )
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(
                    f"The parameter `{parameter}` is variadic. Use named parameters, or pass "
                    "schema=. In a decorator, apply functools.wraps."
                )
            try:
                spec = ParameterSpec(name, annotation, parameter.default)
            except UsageError as error:
                raise UsageError(f"`{name}`: {error}") from None
            key = spec.field.key
            if self._parameters.setdefault(key, spec) is not spec:
                raise UsageError(f"Two parameters are named `{key}`. Change the alias of one.")
            properties[key] = schemas.hoist_definitions(spec.adapter.schema, definitions)
            if name in descriptions:
                properties[key]["description"] = descriptions[name]
            if spec.shown_default is not UNSET:
                properties[key]["default"] = spec.shown_default
        schema = {
            "type": "object",
            "properties": properties,
            "required": [key for key, spec in self._parameters.items() if spec.is_required],
            "additionalProperties": False,
        }
        self.schema = schemas.attach_definitions(schema, definitions)

    def repair_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        for key, value in args.items():
            if (spec := self._parameters.get(key)) is None or type(value) is not spec.plain_type:
                return super().repair_arguments(self._rename_aliases(args))
        return args

    def _rename_aliases(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return `args` with each accepted name replaced by the name in the schema."""
        renamed = dict(args)
        for key, spec in self._parameters.items():
            for other_key in spec.accepted_keys[1:]:
                if other_key in renamed and not (key in renamed or other_key in self._parameters):
                    renamed[key] = renamed.pop(other_key)
        return renamed

    def validate_arguments(
        self,
        args: dict[str, Any],
        recorded_defaults: Mapping[JsonPath, Any],
        *,
        supplies_defaults: bool = True,
    ) -> ValidatedArguments:
        has_defaults = recorded_defaults and supplies_defaults
        values = self._parse_values(
            supply_recorded_defaults(args, recorded_defaults) if has_defaults else args
        )
        shown, identity = {}, {}
        projector = None
        # The model's order is kept, so that the approver reads the arguments as they were written.
        for key in args | self._parameters:
            spec = self._parameters[key]
            value = values[spec.field.name]
            if type(value) is spec.plain_type:
                shown[key] = identity[key] = value
                continue
            projector = projector or Projector(recorded_defaults)
            if key not in args and spec.has_hidden_default:
                projector.opaque_objects.append(value)
                continue
            shown[key], value_identity = projector.project_field(
                values,
                spec.field,
                args.get(key, UNSET),
                (key,),
                spec.adapter.fields,
                is_omitted=key not in args,
            )
            if value_identity is not UNSET:
                identity[key] = value_identity
        if projector is None:
            return ValidatedArguments(args, values, shown, identity)
        return ValidatedArguments(
            input=args,
            values=values,
            shown=shown,
            identity=identity,
            computed_defaults=projector.computed_defaults,
            secrets=projector.secrets,
            opaque_objects=projector.opaque_objects,
        )

    def _parse_values(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return the typed value of every parameter by name, from `args` or from its default.

        Raises:
            ValueError: Arguments are missing, unknown or invalid. It lists up to ten errors.
        """
        errors = []
        values: dict[str, Any] = {}
        for key, spec in self._parameters.items():
            if key not in args:
                if spec.is_required:
                    errors.append(f"`{key}` is required")
                elif not errors:
                    values[spec.field.name] = spec.create_default(values)
            elif type(value := args[key]) is spec.plain_type:
                values[spec.field.name] = value
            else:
                try:
                    # msgspec passes an untyped list or dict through, and the body may mutate it.
                    values[spec.field.name] = spec.adapter.parse_value(copy_json(value))
                except ValueError as error:
                    errors.append(f"`{key}`: {error}")
        if not args.keys() <= self._parameters.keys():
            known_names = ", ".join(self._parameters) or "none"
            errors += [
                f"`{key:.80}` is not a parameter (there are: {known_names})"
                for key in args
                if key not in self._parameters
            ]
        if errors:
            raise ValueError("; ".join(errors[:10]))
        return values
