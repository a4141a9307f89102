"""A form that a call asks its user to fill in before the call can continue.

A form is a JSON Schema of an object whose properties are scalars or lists of strings.
"""

import re
from contextlib import suppress
from typing import Any

from turnkeep._internal.secret_registry import map_json_strings, redact_registered_secrets
from turnkeep.journal.state import FormAnswer
from turnkeep.messages import Effect
from turnkeep.tools.arguments import parse_lenient_json
from turnkeep.tools.deferred import Deferred
from turnkeep.tools.types import ToolContext

_BOOLEANS = frozendict(
    dict.fromkeys(("yes", "y", "true", "ok"), True) | dict.fromkeys(("no", "n", "false"), False)
)
_DECLINE_REPLY = "decline"
_NEGATIVE_REPLIES = frozenset({"no", "n", "nope", "cancel", "abort", "stop"})


class FormRequest(Deferred):
    """Returned by a tool whose body runs again with the answer and the JSON `continuation`.

    `schema` and `continuation` are recorded, so registered secrets are removed from them.
    """

    def __init__(
        self, message: str, schema: dict[str, Any], continuation: Any, timeout: float | None = None
    ) -> None:
        schema = map_json_strings(schema, redact_registered_secrets)
        schema |= {"type": "object", "additionalProperties": False}
        super().__init__(timeout, message, schema)
        self.prompt = f"{message}\n{_describe_form(schema)}"
        self.continuation = map_json_strings(continuation, redact_registered_secrets)


class AnsweredToolContext(ToolContext[Any], frozen=True, kw_only=True):
    """The context of a call whose `FormRequest` has been answered.

    Attributes:
        answer: The answer to the call's latest form.
        is_rerun: Whether an earlier attempt received `answer`, and then was interrupted.
        effect: The stricter of the call's recorded and declared effects.
    """

    answer: FormAnswer
    is_rerun: bool
    effect: Effect


def _get_fields(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the schema of each field by name. A boolean schema becomes `{}`."""
    properties = schema.get("properties", {})
    return {name: field if isinstance(field, dict) else {} for name, field in properties.items()}


def _get_type(field: dict[str, Any]) -> str:
    """Return the name of the first type of `field` that is not null, or `"string"`."""
    variants = [field, *(item for item in field.get("anyOf", ()) if isinstance(item, dict))]
    for variant in variants:
        for name in names if isinstance(names := variant.get("type"), list) else [names]:
            if name and name != "null":
                return str(name)
    return "string"


def _get_choices(field: dict[str, Any]) -> list[tuple[Any, str]]:
    """Return the value and the title of each choice that `field`, or each of its items, allows."""
    source = items if isinstance(items := field.get("items"), dict) else field
    options = source.get("oneOf") or source.get("anyOf") or ()
    return [(value, str(value)) for value in source.get("enum", ())] + [
        (option["const"], str(option.get("title", option["const"])))
        for option in options
        if isinstance(option, dict) and "const" in option
    ]


def _describe_form(schema: dict[str, Any]) -> str:
    """Return a line for each field of `schema`, and a line that says how to reply."""
    fields = _get_fields(schema)
    lines = []
    for name, field in fields.items():
        if choices := _get_choices(field):
            quantifier = "any of" if _get_type(field) == "array" else "one of"
            details = [f"{quantifier} {', '.join(title for _, title in choices)}"]
        elif _get_type(field) == "boolean":
            details = ["yes or no"]
        else:
            details = [str(field.get("format") or _get_type(field))]
        if name not in schema.get("required", ()):
            default = field.get("default")
            details.append("optional" if default is None else f"default {default}")
        description = f": {field['description']}" if field.get("description") else ""
        lines.append(f"- {name} ({'; '.join(details)}){description}")
    reply = ("yes", "the value", "NAME=VALUE; NAME=VALUE")[min(len(fields), 2)]
    return "\n".join([*lines, f'Reply with {reply}, or with "{_DECLINE_REPLY}".'])


def parse_form_reply(text: str, schema: dict[str, Any]) -> Any:
    """Return the field values that a user typed as `text`, or None if `text` declines the form.

    The values are not validated. Text that names no field is returned unchanged.
    """
    text = text.strip()
    word = text.lower().rstrip(".!")
    fields = _get_fields(schema)
    if word == _DECLINE_REPLY or (word in _NEGATIVE_REPLIES and not _is_offered(word, schema)):
        return None
    if text.startswith("{"):
        with suppress(ValueError):
            return parse_lenient_json(text)
    names = {name.lower(): name for name in fields} | {name: name for name in fields}
    alternatives = "|".join(map(re.escape, fields))
    # A separator ends a value only if a field's name follows it, so a value may contain one.
    prefix, *parts = re.split(rf"(?:^|[;,\n])[ \t]*+({alternatives})[ \t]*+[=:]", text, flags=re.I)
    if fields and not prefix:
        typed_names = [names.get(name) or names.get(name.lower(), name) for name in parts[::2]]
        return {
            name: _parse_value(value.strip().removesuffix(";"), fields.get(name, {}))
            for name, value in zip(typed_names, parts[1::2], strict=True)
        }
    if len(fields) == 1:
        return {name: _parse_value(text, field) for name, field in fields.items()}
    if word in _BOOLEANS:
        return {} if _BOOLEANS[word] else None
    return text


def _is_offered(word: str, schema: dict[str, Any]) -> bool:
    """Return whether `schema` has one field, which is required and has `word` among its values.

    As the value of a text field or an optional field, "no" would accept the form.
    """
    if len(fields := _get_fields(schema)) != 1:
        return False
    ((name, field),) = fields.items()
    choices = {str(text).lower() for choice in _get_choices(field) for text in choice}
    is_boolean = _get_type(field) == "boolean" and word in _BOOLEANS
    return name in schema.get("required", ()) and (is_boolean or word in choices)


def _parse_value(text: str, field: dict[str, Any]) -> Any:
    """Return `text` converted to the type of `field`, or unchanged if it does not convert."""
    choices = _get_choices(field)

    def find_choice(item: str) -> Any:
        matches = [
            value for value, title in choices if item.lower() in (str(value).lower(), title.lower())
        ]
        return matches[0] if len(matches) == 1 else item

    match _get_type(field):
        case "boolean":
            return _BOOLEANS.get(text.lower().rstrip(".!"), text)
        case "array" if not text.startswith("["):
            return [find_choice(item.strip()) for item in text.split(",") if item.strip()]
        case "integer" | "number" | "array":
            with suppress(ValueError):
                return parse_lenient_json(text)
    return find_choice(text)
