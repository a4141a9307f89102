"""Rebuilds the typed arguments of a call that the journal has recorded."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import UNSET

from turnkeep._internal.json_codec import to_json_value
from turnkeep.gate.argument_validation import (
    InvalidArguments,
    read_input,
    record_input,
    validate_arguments,
    validate_edit,
)
from turnkeep.gate.types import AnyTool, ResolvedCall
from turnkeep.journal.records import Asked, ToolStarted
from turnkeep.journal.state import CallState, State
from turnkeep.messages import ToolCall
from turnkeep.tools.json_paths import JsonPath, get_at_path, replace_at_paths
from turnkeep.tools.projection import SECRET_MASK


class RecordedArguments:
    """The arguments of `tool_call` as `record` stores them, for validation by today's `tool`.

    Attributes:
        shown: The recorded projection.
        hook_paths: The paths of the secrets that a hook supplied, and that the journal lacks.
        hook_args: The arguments that the hooks return now, from which those secrets are taken.
    """

    def __init__(self, tool: AnyTool, tool_call: ToolCall, record: Asked | ToolStarted) -> None:
        self._tool = tool
        self._model_text = tool_call.arguments
        self._record = record
        self._source = source = record.source
        self._defaults: Mapping[JsonPath, Any] = dict(source.defaults) if source else {}
        self.shown = record.question.args if isinstance(record, Asked) else record.args
        self.hook_paths = source.hook_secrets if source else ()
        self.hook_args: dict[str, Any] | None = None

    def _load_input(self) -> dict[str, Any]:
        """Return the input that `shown` was validated from, with its secrets."""
        source = self._source
        if source is None:
            return _remove_bound_arguments(self._tool, self.shown)
        if source.input is None:
            return read_input(self._tool, self._model_text)
        secrets = [(path, get_at_path(self.hook_args, path)) for path in self.hook_paths]
        if source.model_secrets:
            model_input = read_input(self._tool, self._model_text)
            secrets += [(path, get_at_path(model_input, path)) for path in source.model_secrets]
        if any(secret in (UNSET, SECRET_MASK) for _, secret in secrets):
            raise InvalidArguments("A hook no longer supplies a secret that the call needs")
        supplied: dict[str, Any] = replace_at_paths(source.input, secrets)
        return supplied

    def restore_call(self) -> ResolvedCall:
        """Return the call with the recorded values or, if none yields them, with `has_changed`.

        Raises:
            InvalidArguments: If the tool no longer accepts the arguments.
        """
        supplied = self._load_input()
        try:
            call = validate_arguments(self._tool, supplied, self._defaults)
        except InvalidArguments:
            if not self._defaults:
                raise
            # A default need not be valid input, as for a field with `init=False`.
            call = validate_arguments(self._tool, supplied, self._defaults, supplies_defaults=False)
        is_model_input = self._source is not None and self._source.input is None
        if not self._matches_record(call):
            # A default changed, or an input such as "tomorrow" did: state the recorded values.
            with suppress(InvalidArguments):
                stated_call, _ = validate_edit(
                    self._tool,
                    self.shown,
                    shown=call.args,
                    supplied=supplied,
                    defaults=self._defaults,
                )
                if self._matches_record(stated_call):
                    call, is_model_input = stated_call, False
        if self._matches_record(call):
            call.signature = self._record.signature
        else:
            call.has_changed = True
        if not is_model_input:
            record_input(call, self._model_text, self.hook_paths)
        return call

    def _matches_record(self, call: ResolvedCall) -> bool:
        """Return whether `call` has the recorded values. A record with no source stores input."""
        assert call.source
        return self._source is None or (
            call.args == self.shown and call.source.secret_digest == self._source.secret_digest
        )

    def apply_edit(self, edited: dict[str, Any]) -> ResolvedCall:
        """Return the call with an approver's `edited` arguments.

        It has `has_changed` if validation yields values that the approver neither wrote nor saw.

        Raises:
            InvalidArguments: If the tool does not accept `edited`.
        """
        call, is_as_written = validate_edit(
            self._tool,
            edited,
            shown=self.shown,
            supplied=self._load_input(),
            defaults=self._defaults,
        )
        call.has_changed = not is_as_written and call.args != self.shown
        hook_paths = [
            path for path in self.hook_paths if get_at_path(edited, path) in (SECRET_MASK, UNSET)
        ]
        record_input(call, self._model_text, hook_paths)
        return call


def _remove_bound_arguments(tool: AnyTool, args: dict[str, Any]) -> dict[str, Any]:
    """Return the `args` of a record with no source, without the values that a partial binds.

    Such a record lists them as defaults. One that differs is kept, so that validation rejects it.
    """
    remaining = dict(args)
    for name, value in tool.body.bound_keywords.items():
        with suppress(TypeError, ValueError):
            if name in args and args[name] == to_json_value(value):
                del remaining[name]
    return remaining


def select_argument_record(call_state: CallState) -> Asked | ToolStarted | None:
    """Return the record that fixes the call's arguments: its last attempt or its later approval."""
    approval, start = call_state.approval, call_state.last_start
    if approval is None or (start and start.approval == approval.question.id):
        return start
    return approval.record


def check_recorded_arguments(tool: AnyTool, call_state: CallState) -> None:
    """Raise `InvalidArguments` if `tool` rejects the call as it stands.

    No hook runs, so a call with a secret from a hook is left to the gate.
    """
    approval = call_state.approval
    record = select_argument_record(call_state)
    if record is None:
        validate_arguments(tool, call_state.call.arguments)
        return
    edited = approval.edited_args if approval and record is approval.record else None
    recorded = RecordedArguments(tool, call_state.call, record)
    if recorded.hook_paths:
        return
    if edited is None:
        recorded.restore_call()
    else:
        recorded.apply_edit(edited)


def find_recorded_signature(state: State, call: ResolvedCall) -> str:
    """Return the signature under which the conversation knows `call`.

    A record with no `source` has a signature of its input, not of the validated value. It belongs
    to `call` if that input validates to the same value. An unknown outcome takes precedence.
    """
    assert call.validated
    for signatures in (
        [signature for signature, count in state.unknown_outcome_counts.items() if count],
        state.denied_signatures,
        state.unsettled_idempotency_keys,
        [approval.signature or "" for approval in state.remembered_approvals.values()],
    ):
        if call.signature in signatures:
            break
        for signature in signatures:
            tool_name, args = state.calls_without_source.get(signature, ("", {}))
            if tool_name != call.tool.name:
                continue
            args = _remove_bound_arguments(call.tool, args)
            defaults = {
                path: value
                for path in call.validated.computed_defaults
                if (value := get_at_path(args, path)) is not UNSET
            }
            with suppress(InvalidArguments):
                if validate_arguments(call.tool, args, defaults).signature == call.signature:
                    return signature
    return call.signature
