"""Says where the values of a call's arguments appear in its conversation's inputs."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from msgspec import UNSET

from turnkeep.decisions import Origin, ValueOrigin
from turnkeep.gate.types import GateContext, ResolvedCall
from turnkeep.policy.addresses import find_addresses, select_unknown_addresses
from turnkeep.policy.where import FieldPath
from turnkeep.tools.content_fields import iterate_field_values
from turnkeep.tools.json_paths import JsonPath, get_at_path
from turnkeep.tools.projection import SECRET_MASK

_MAX_TRACED_VALUES = 50
_MAX_VALUE_CHARS = 200


def find_untrusted_addresses(ctx: GateContext, call: ResolvedCall) -> dict[FieldPath, set[str]]:
    """Return the addresses in the content arguments of `call` that are in no trusted input.

    The key is the path of the field that has them.
    """
    assert call.validated
    # The identity holds the secrets that the projection masks.
    field_texts = {
        field_text
        for path in call.tool.content.values()
        for value in iterate_field_values([call.args, call.validated.identity], path)
        for field_text in _iterate_texts(value, path)
    }
    found = [(path, find_addresses(text)) for path, text in sorted(field_texts)]
    inputs = ctx.state.inputs
    trusted_texts = chain(
        inputs.iterate_user_texts(), ctx.list_trusted_instructions(), inputs.trusted_results
    )
    unknown = select_unknown_addresses(chain(*(item for _, item in found)), trusted_texts)
    addresses_by_path: dict[FieldPath, set[str]] = {}
    for path, addresses in found:
        if addresses := addresses & unknown:
            addresses_by_path.setdefault(path, set()).update(addresses)
    return addresses_by_path


def _iterate_texts(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    """Yield each string in the JSON `value` with its field's path. A key has that of its object."""
    if type(value) is str:
        yield path, value
    elif type(value) is list:
        for item in value:
            yield from _iterate_texts(item, path)
    elif type(value) is dict:
        for key, item in value.items():
            yield path, key
            yield from _iterate_texts(item, (*path, key))


def trace_arguments(ctx: GateContext, call: ResolvedCall) -> tuple[ValueOrigin, ...]:
    """Return the origin of each text and number that `call` sets, and of each address in a text.

    The result is for display. An equal text in a trusted input does not authorize anything.
    """
    assert call.validated
    supplied = call.validated.input
    supplied_texts = {text for _, text in _iterate_values(supplied, ())}
    # A value that is neither at its path in the input nor under an alias is a default.
    supplied_values = (
        (".".join(map(str, path)), text)
        for path, text in _iterate_values(call.args, ())
        if text in supplied_texts or get_at_path(supplied, path) is not UNSET
    )
    values = list(islice(supplied_values, _MAX_TRACED_VALUES))
    patterns = {text: _compile_value_pattern(text) for _, text in values}
    origins: dict[str, tuple[Origin, str]] = {}
    for origin, source, input_text in _iterate_inputs(ctx):
        if not patterns:
            break
        folded_text = input_text.casefold()
        for text, (folded_value, pattern) in list(patterns.items()):
            if folded_value in folded_text and re.search(pattern, folded_text):
                origins[text] = origin, source
                del patterns[text]
    return tuple(
        ValueOrigin(path, text[:_MAX_VALUE_CHARS], *origins.get(text, ("model", "")))
        for path, text in values
    )


def _iterate_inputs(ctx: GateContext) -> Iterator[tuple[Origin, str, str]]:
    """Yield the origin, the source and the text of each input, the most trusted first."""
    inputs = ctx.state.inputs
    for text in inputs.iterate_user_texts():
        yield "user", "", text
    for text in chain(ctx.list_trusted_instructions(), inputs.trusted_results):
        yield "trusted", "", text
    for content in reversed(inputs.untrusted_contents):
        yield "untrusted", content.sources[-1], content.text


def _iterate_values(value: Any, path: JsonPath) -> Iterator[tuple[JsonPath, str]]:
    """Yield the path and the text of each scalar in `value`, and of the addresses in it."""
    if isinstance(value, Mapping | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _iterate_values(item, (*path, key))
    elif type(value) in (int, float):
        yield path, str(value).removesuffix(".0")
    elif type(value) is str and value.strip() and value != SECRET_MASK:
        yield path, value
        if len(value.split(maxsplit=1)) > 1:
            yield from ((path, address) for address in sorted(find_addresses(value)))


def _compile_value_pattern(text: str) -> tuple[str, str]:
    """Return `text` case-folded, and a pattern that matches it as a whole word or number."""
    folded = text.strip().casefold()
    if len(folded) > _MAX_VALUE_CHARS:
        return folded, ""
    zeros = ""
    if re.fullmatch(r"-?\d+(\.\d+)?", folded):
        folded = folded.rstrip("0").rstrip(".") if "." in folded else folded
        zeros = "0*" if "." in folded else r"(?:\.0+)?"
    return folded, rf"(?<!\w)(?<!\w[.+@-]){re.escape(folded)}{zeros}(?!\w|[.@-]\w)"
