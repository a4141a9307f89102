"""Converts the text of an answer to a value of the output type."""

from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from turnkeep.journal.result_types import ComputedDefaults
from turnkeep.tools.arguments import parse_lenient_json
from turnkeep.tools.base_adapter import SchemaAdapter
from turnkeep.tools.json_schema_adapter import JsonSchemaAdapter
from turnkeep.tools.projection import Projector, supply_recorded_defaults
from turnkeep.tools.repair import JsonRepairer
from turnkeep.tools.type_inspection import iterate_nested_types, unwrap_type_alias


class ParsedAnswer(NamedTuple):
    """The `value` that was validated from `text`, with the `defaults` that code computed for it."""

    text: str
    value: Any
    defaults: ComputedDefaults = ()


def _includes_str(annotation: Any) -> bool:
    """Return whether `annotation` is `str`, or a union with `str` as a member."""
    annotation = unwrap_type_alias(annotation)
    if get_origin(annotation) is Annotated:
        return _includes_str(get_args(annotation)[0])
    if get_origin(annotation) is UnionType:
        return any(map(_includes_str, get_args(annotation)))
    return annotation is str


class AnswerParser:
    """Parses answers as `output_type`, whose adapter is `adapter`.

    `wrapper_property` is the only property of the object that the model is told to wrap the value
    in, or `""` if there is no such object.
    """

    def __init__(self, output_type: Any, adapter: SchemaAdapter, wrapper_property: str) -> None:
        self._adapter = adapter
        self.wrapper_property = wrapper_property
        is_raw_schema = isinstance(adapter, JsonSchemaAdapter)
        self._repairer = JsonRepairer(adapter.schema, adds_seconds=not is_raw_schema)
        self._accepts_plain_text = _includes_str(output_type)
        self._has_computed_defaults = not is_raw_schema and any(
            field.is_computed
            for item in iterate_nested_types(output_type)
            if isinstance(item, type)
            for field in adapter.fields.get_fields(item) or ()
        )

    def parse_answer(self, text: str, defaults: ComputedDefaults = ()) -> ParsedAnswer:
        """Validate `text`, with the computed `defaults` of an earlier validation.

        Raises:
            ValueError: `text` does not match the type. The message is written for the model.
        """
        supplied = self._repairer.repair_value(self._decode_text(text))
        if not self._has_computed_defaults:
            return ParsedAnswer(text, self._adapter.parse_value(supplied))
        recorded = dict(defaults)
        try:
            value = self._adapter.parse_value(supply_recorded_defaults(supplied, recorded))
        except ValueError:
            if not recorded:
                raise
            value = self._adapter.parse_value(supplied)  # A default need not be valid input.
        projector = Projector(recorded)
        projector.project_value(value, supplied, (), self._adapter.fields)
        return ParsedAnswer(text, value, tuple(projector.computed_defaults.items()))

    def _decode_text(self, text: str) -> Any:
        """Return the JSON value in `text` without its wrapper, or `text` if the type allows that.

        Text that starts like an object is never plain text, so that a malformed one is sent back.
        """
        is_object = text.lstrip().removeprefix("```json").lstrip().startswith("{")
        may_be_plain = self._accepts_plain_text and not is_object
        try:
            value = parse_lenient_json(text, exact=True)
        except ValueError:
            if may_be_plain:
                return text
            raise
        if self.wrapper_property and type(value) is dict:
            if value.keys() == {self.wrapper_property}:
                return value[self.wrapper_property]
        return text if may_be_plain and not self._repairer.may_match(value) else value
