"""Masks secret tool arguments in what a model or an approver wrote, which is recorded unmasked."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnkeep._internal.json_codec import encode_json, encode_json_text
from turnkeep.decisions import Approve
from turnkeep.events import Event, ToolCallDelta
from turnkeep.journal.records import AnyRecord, Decided
from turnkeep.journal.state import State
from turnkeep.messages import Message, ToolCall
from turnkeep.tools.projection import SECRET_MASK
from turnkeep.turn.spec import AgentSpec


def may_have_secrets(spec: AgentSpec, state: State, tool_name: str) -> bool:
    """Return whether `tool_name` has a secret parameter, or is a tool whose schema is unknown."""
    config = state.root.config
    definitions = [item for item in (config.tools if config else ()) if item.name == tool_name] or [
        agent.tools[tool_name].definition
        for agent in spec.list_reachable_agents(handoffs_only=True)
        if tool_name in agent.tools
    ]
    return not definitions or any(
        b'"writeOnly":true' in encode_json(item.parameters) for item in definitions
    )


def mask_values(args: Any) -> dict[str, Any]:
    """Return the keys of `args`, if it is an object, each with a masked value."""
    return dict.fromkeys(args if isinstance(args, dict) else (), SECRET_MASK)


def mask_model_args(spec: AgentSpec, state: State, call: ToolCall) -> Any:
    """Return the arguments of a `call` that the gate has not projected, without any secret."""
    return mask_values(call.args) if may_have_secrets(spec, state, call.name) else call.args


def mask_messages(spec: AgentSpec, state: State, messages: Iterable[Message]) -> list[Message]:
    """Return `messages` of the root transcript, with masked calls of tools that have secrets.

    A finished call has the gate's projection. Every value of any other call is masked.
    """

    def mask_call(call: ToolCall) -> ToolCall:
        if not may_have_secrets(spec, state, call.name):
            return call
        args = state.root.finished_call_args.get(call.id) or mask_values(call.args)
        return ToolCall(call.id, call.name, encode_json_text(args))

    return [
        replace(
            message,
            parts=tuple(
                mask_call(part) if type(part) is ToolCall else part for part in message.parts
            ),
        )
        for message in messages
    ]


def mask_events(spec: AgentSpec, state: State, live_events: list[Event]) -> list[Event]:
    """Return `live_events`, with empty `ToolCallDelta.arguments` for tools that have secrets."""
    tool_names = {event.tool for event in live_events if type(event) is ToolCallDelta}
    masked_names = {name for name in tool_names if may_have_secrets(spec, state, name)}
    return [
        replace(event, arguments="")
        if type(event) is ToolCallDelta and event.tool in masked_names
        else event
        for event in live_events
    ]


def mask_edit(spec: AgentSpec, state: State, record: AnyRecord) -> AnyRecord:
    """Return `record`, with every value masked if it edits a call of a tool that has secrets."""
    if type(record) is Decided and type(decision := record.decision) is Approve and decision.args:
        asked = state.question_states.get(decision.id)
        if asked is None or may_have_secrets(spec, state, asked.question.tool):
            return replace(record, decision=replace(decision, args=mask_values(decision.args)))
    return record
