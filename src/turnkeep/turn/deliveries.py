"""Record the results that were delivered to a conversation's mailbox.

A delivery stays in the mailbox until the commit that records its filtered form, so a crash loses
none, and the journal never holds what redaction or a hook removes.
"""

import logging
from functools import partial
from typing import Any, Literal

from turnkeep._internal.json_codec import encode_json_text, to_json_value
from turnkeep.errors import DecisionError
from turnkeep.gate.hooks import HookInput, select_hooks
from turnkeep.journal.mailbox_messages import Delivery
from turnkeep.journal.records import (
    DeliveryRefused,
    FormAnswered,
    MessageAdded,
    Noted,
    ResultDelivered,
    ToolFinished,
)
from turnkeep.journal.state import CallState
from turnkeep.messages import Message
from turnkeep.prompt.delimiters import wrap_in_tag
from turnkeep.stores.journal import Journal
from turnkeep.turn.context import TurnContext
from turnkeep.turn.delivery_validation import validate_delivery
from turnkeep.turn.lifecycle_hooks import open_hook_deps
from turnkeep.turn.spec import AgentSpec, intersect_policies
from turnkeep.turn.step_values import get_late_result_note_name, store_json_value
from turnkeep.turn.tool_results import filter_result, truncate_result

log = logging.getLogger("turnkeep")


async def record_delivered_result(ctx: TurnContext, call_state: CallState) -> bool:
    """Record the call's result, or its form's answer, from the mailbox. Return whether it has one.

    The call's body must not be running. A delivery also settles a call that was interrupted.
    """
    journal = ctx.journal
    call_id = call_state.call.id
    if call_state.result or not call_state.starts:
        return False
    for message_id, delivery in _list_deliveries(journal):
        if delivery.call_id == call_id and _accept_or_refuse(journal, message_id, delivery):
            if delivery.form_id:
                _record_acceptance(journal, message_id, delivery)
                action: Literal["accept", "decline"] = "decline" if delivery.is_error else "accept"
                ctx.writer.append_record(FormAnswered(call_id, action, delivery.result or {}))
                return True
            start = call_state.starts[-1]
            tool = ctx.tools.get(start.tool)
            is_untrusted = start.untrusted or bool(tool and tool.untrusted)
            is_untrusted |= _is_client_call(journal, call_id)
            result = _build_result(delivery, start.tool, is_untrusted)
            if ctx.is_workflow and not delivery.is_error:
                store_json_value(result, delivery.result)
                # The type's Python validators can reject a value that matches its schema.
                workflow = ctx.spec.workflow
                if workflow and tool and not workflow.accepts_result(tool, result):
                    _record_refusal(journal, call_id, "It does not match the return type.")
                    journal.consume_message(message_id)
                    continue
            build_input = partial(ctx.hook_input, call_id=call_id, args=start.args)
            await filter_result(ctx.policy, start.tool, build_input, ctx.deps, result)
            truncate_result(ctx, result)
            _record_acceptance(journal, message_id, delivery)
            ctx.writer.record_result(call_state, result)
            return True
    return False


async def record_late_deliveries(journal: Journal, spec: AgentSpec, deps: Any) -> None:
    """Record or refuse each delivery for a call that no longer blocks a turn.

    Such a delivery settles the call's unknown outcome, and the model learns of it from a note.
    """
    state = journal.state
    for message_id, delivery in _list_deliveries(journal):
        call_state = state.find_open_call(delivery.call_id)
        if call_state and call_state.starts:
            continue
        if not _accept_or_refuse(journal, message_id, delivery):
            continue
        asked = state.outcome_questions[delivery.call_id].record
        question = asked.question
        # The call's branch may be closed, so every agent on its path restricts the result.
        agents = [agent for agent in spec.list_reachable_agents() if agent.name in question.path]
        policy = intersect_policies([*spec.resolve_handoff_chain(state.root), *agents])
        hooks = select_hooks(policy.hooks, "after_tool", question.tool)
        build_input = partial(
            HookInput,
            conversation_id=state.id,
            owner=state.owner or None,
            agent=question.path[-1] if question.path else spec.name,
            call_id=question.call_id,
            args=question.args,
        )
        is_untrusted = asked.untrusted or _is_client_call(journal, delivery.call_id)
        result = _build_result(delivery, question.tool, is_untrusted)
        is_step = bool(spec.workflow) and asked.branch == state.root.id
        if is_step and not delivery.is_error:
            store_json_value(result, delivery.result)
        async with open_hook_deps(hooks, spec, deps, state.root_turn.started) as hook_deps:
            await filter_result(policy, question.tool, build_input, hook_deps, result)
        note = (
            f"The result of the earlier {question.tool} call ({question.call_id}) has arrived.\n"
            f"{wrap_in_tag('result', result.content)}"
        )
        _record_acceptance(journal, message_id, delivery)
        if is_step:
            note_name = get_late_result_note_name(delivery.call_id)
            journal.append_record(Noted(note_name, to_json_value(result)))
        message = Message.user(note, *result.media)
        journal.append_record(MessageAdded(message, "note", "; ".join(result.taint)))


def _is_client_call(journal: Journal, call_id: str) -> bool:
    """Return whether the call `call_id` was deferred to a chat front end."""
    question = journal.state.deferred_calls.get(call_id)
    return question is not None and question.is_client


def _list_deliveries(journal: Journal) -> list[tuple[str, Delivery]]:
    """Return each delivery in the mailbox of `journal`, with its message id."""
    messages = journal.mailbox_messages.items()
    return [(id, message) for id, message in messages if isinstance(message, Delivery)]


def _accept_or_refuse(journal: Journal, message_id: str, delivery: Delivery) -> bool:
    """Return whether `delivery` is still valid. Otherwise, consume it and record the refusal.

    It was valid when it was posted, but the call may since have declared a schema or finished.
    """
    try:
        if validate_delivery(journal.state, delivery):
            return True
    except DecisionError:
        # The error is not recorded, because a schema error can quote the unfiltered result.
        is_open = journal.state.find_open_call(delivery.call_id) is not None
        reason = "It does not match the schema." if is_open else "The call no longer accepts it."
        _record_refusal(journal, delivery.call_id, reason)
    journal.consume_message(message_id)
    return False


def _record_refusal(journal: Journal, call_id: str, reason: str) -> None:
    """Log and record that a delivery for the call `call_id` is refused for `reason`."""
    log.warning("A result delivered for call %s was refused. %s", call_id, reason)
    journal.append_record(DeliveryRefused(call_id, reason))


def _build_result(delivery: Delivery, tool_name: str, is_untrusted: bool) -> ToolFinished:
    """Return the unfiltered result that `delivery` holds."""
    value = "Done." if delivery.result is None else delivery.result
    text = value if isinstance(value, str) else encode_json_text(value)
    source = delivery.untrusted or (f"the result of {tool_name}" if is_untrusted else "")
    return ToolFinished(
        delivery.call_id,
        "failed" if delivery.is_error else "ran",
        f"Error: {text}" if delivery.is_error else text or "(no output)",
        media=delivery.media,
        taint=(source,) if source else (),
    )


def _record_acceptance(journal: Journal, message_id: str, delivery: Delivery) -> None:
    """Consume `delivery`, and append the record that closes its call's question."""
    journal.consume_message(message_id)
    journal.append_record(
        ResultDelivered(
            delivery.call_id, delivery.digest, delivery.delivered_at, delivery.by, delivery.key
        )
    )
