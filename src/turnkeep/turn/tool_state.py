"""`ToolContext.state`: the working copy that tools modify, and the record of its changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from turnkeep._internal.json_codec import canonicalize_json, encode_json, to_json_value
from turnkeep._internal.secret_registry import map_json_strings, redact_provider_keys
from turnkeep.journal.records import ToolStateChanged
from turnkeep.journal.state import State
from turnkeep.stores.task_tokens import TaskTokenCipher


class SharedToolState:
    """The working copy of a conversation's tool state.

    Calls that overlap share one dict, so that none overwrites another's update. Once no call is
    running, the next one starts from the recorded state, which discards a failed call's changes.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._call_count = 0

    @contextmanager
    def open_values(self, state: State, cipher: TaskTokenCipher) -> Iterator[dict[str, Any]]:
        """Yield the dict for the duration of one call."""
        if not self._call_count:
            self._values = load_tool_state(state, cipher)
        self._call_count += 1
        try:
            yield self._values
        finally:
            self._call_count -= 1


def load_tool_state(state: State, cipher: TaskTokenCipher) -> dict[str, Any]:
    """Return a copy of the recorded tool state, with its task tokens decrypted."""
    values: dict[str, Any] = map_json_strings(state.tool_state, cipher.decrypt_tokens)
    return values


def compute_state_change(
    state: State, values: dict[str, Any], cipher: TaskTokenCipher
) -> ToolStateChanged | None:
    """Return the record that turns the recorded tool state into `values`, or None if they match.

    Raises `ValueError` if `values` is not JSON.
    """
    recorded = state.tool_state
    if not (values or recorded):
        return None
    try:
        canonicalize_json(current := to_json_value(values))
    except TypeError as error:
        raise ValueError(str(error)) from None
    current = map_json_strings(
        current, lambda text: cipher.encrypt_tokens(redact_provider_keys(text))
    )
    # Encodings are compared because Python's equality treats 1, 1.0 and True as the same.
    updated = {
        key: value
        for key, value in current.items()
        if key not in recorded or encode_json(value) != encode_json(recorded[key])
    }
    removed = tuple(key for key in recorded if key not in current)
    return ToolStateChanged(updated, removed) if updated or removed else None
