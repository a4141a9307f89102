"""Parameters that are the fields of one Pydantic model, and are validated together."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from turnkeep.tools.json_paths import JsonPath
from turnkeep.tools.parameters import ToolParameters, ValidatedArguments
from turnkeep.tools.projection import Projector, supply_recorded_defaults
from turnkeep.tools.pydantic_adapter import PydanticAdapter


class ModelParameters(ToolParameters):
    """The fields of `model`, which is a Pydantic model, a dataclass or a TypedDict.

    Args:
        model: The type of the whole arguments object.
        build_values: Returns the function's keyword arguments from a validated instance.
        hidden_names: Fields that are not in the schema, and so not in the projection either.
    """

    def __init__(
        self,
        model: Any,
        build_values: Callable[[Any], dict[str, Any]],
        hidden_names: Collection[str] = (),
    ) -> None:
        self._adapter = PydanticAdapter(model)
        self._build_values = build_values
        self._hidden_names = hidden_names
        schema = self._adapter.schema
        # These keywords repeat the name and the description of the tool.
        self.schema = {key: schema[key] for key in schema if key not in ("title", "description")}

    def validate_arguments(
        self,
        args: dict[str, Any],
        recorded_defaults: Mapping[JsonPath, Any],
        *,
        supplies_defaults: bool = True,
    ) -> ValidatedArguments:
        instance = self._adapter.parse_value(
            supply_recorded_defaults(args, recorded_defaults) if supplies_defaults else args
        )
        projector = Projector(recorded_defaults)
        shown, identity = (
            {key: value for key, value in form.items() if key not in self._hidden_names}
            for form in projector.project_value(instance, args, (), self._adapter.fields)
        )
        return ValidatedArguments(
            input=args,
            values=self._build_values(instance),
            shown=shown,
            identity=identity,
            computed_defaults=projector.computed_defaults,
            secrets=projector.secrets,
            opaque_objects=projector.opaque_objects,
        )
