"""Parse a typed answer while it streams, and emit `PartialOutput` events."""

from string import ascii_letters

from pydantic_core import from_json

from turnkeep import events

# The text is parsed again only after growing by 1/32, so the total work is linear in its size.
_GROWTH_DIVISOR = 32
_NUMBER_CHARS = "0123456789.eE+-"


def _remove_trailing_number(text: str) -> str:
    """Return `text` without a final number, which may be incomplete: 12 could become 1250."""
    prefix = text.rstrip(_NUMBER_CHARS)
    return prefix if prefix.rstrip().endswith((":", ",", "[")) else text


class PartialOutputEmitter:
    """Forwards the events of one model call to `emit`, and adds `PartialOutput` events.

    `wrapper_property` is the property of the object that wraps the answer, or `""`.
    """

    def __init__(self, emit: events.Emit, wrapper_property: str) -> None:
        self._emit = emit
        self._wrapper_property = wrapper_property
        self._fragments: list[str] = []
        self._length = 0
        self._parsed_length = 0
        self._last_representation = ""

    def forward_event(self, event: events.Event) -> None:
        """Emit `event`, followed by the answer so far if its text has grown enough."""
        self._emit(event)
        if type(event) is events.TextDelta:
            self._fragments.append(event.text)
            self._length += len(event.text)
            if (self._length - self._parsed_length) * _GROWTH_DIVISOR >= self._parsed_length:
                self._parsed_length = self._length
                text = "".join(self._fragments)
                self._fragments = [text]
                self.emit_value(_remove_trailing_number(text))

    def emit_value(self, text: str) -> None:
        """Emit the value of the JSON prefix `text`, unless it is invalid or has not changed."""
        text = text.lstrip()
        if not text.startswith(("{", "[")):  # It may be in a code fence, after some prose.
            text = text.partition("```")[2].lstrip(ascii_letters).strip().removesuffix("```")
        if not text.startswith(("{", "[")):
            return
        try:
            value = from_json(
                text.encode(errors="replace"), allow_inf_nan=False, allow_partial="trailing-strings"
            )
        except ValueError:
            return
        if self._wrapper_property and type(value) is dict:
            if value.keys() <= {self._wrapper_property}:
                value = value.get(self._wrapper_property)
        # Comparing with `repr` keeps a consumer's changes to an event from affecting the next one.
        if value is not None and (representation := repr(value)) != self._last_representation:
            self._last_representation = representation
            self._emit(events.PartialOutput(value))
