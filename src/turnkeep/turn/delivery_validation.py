"""Check a delivered result against the call that it is for, and post it to the mailbox."""

import time
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from turnkeep._internal.json_codec import canonicalize_json, encode_json, to_json_value
from turnkeep._internal.secret_registry import map_json_strings, redact_registered_secrets
from turnkeep.decisions import DeferredCall, UnknownOutcome
from turnkeep.errors import DecisionError
from turnkeep.journal.mailbox_messages import Delivery, format_delivery_message_id
from turnkeep.journal.state import State
from turnkeep.tools.json_schema_adapter import JsonSchemaAdapter
lazy from turnkeep.tools.forms import parse_form_reply


def build_delivery(call_id: str, result: Any, *, is_error: bool = False, **fields: Any) -> Delivery:
    """Return the `Delivery` of `result`. Raises `DecisionError` if it has no JSON form."""
    try:
        json_result = to_json_value(result)
        identity = encode_json([call_id, is_error, canonicalize_json(json_result)])
    except (TypeError, ValueError) as error:
        raise DecisionError(f"result must be text or a JSON value: {error}.") from None
    delivery = Delivery(call_id, json_result, sha256(identity).hexdigest()[:32], time.time())
    return replace(delivery, is_error=is_error, **fields)


def has_form(state: State, question: DeferredCall) -> bool:
    """Return whether the answer to `question` continues its call, instead of finishing it."""
    return state.question_states[question.id].record.continuation is not None


def build_form_delivery(question: DeferredCall, answer: Any, **fields: Any) -> Delivery:
    """Return the delivery of `answer`: typed text, the form's values, or None to decline."""
    if isinstance(answer, str):
        answer = parse_form_reply(answer, question.schema or {})
    return build_delivery(
        question.call_id, answer, is_error=answer is None, form_id=question.id, **fields
    )


def get_delivery_message_id(state: State, call_id: str) -> str:
    """Return the mailbox id of the call's next delivery. A store accepts each id only once."""
    return format_delivery_message_id(call_id, state.consumed_delivery_counts.get(call_id, 0))


def validate_delivery(state: State, delivery: Delivery) -> bool:
    """Return True if the call can take `delivery`, or False if it has taken the same result.

    Raises:
        DecisionError: The call has another result, or `delivery` does not match its schema.
    """
    call_id = delivery.call_id
    if digest := state.form_answer_digests.get(delivery.form_id) or state.delivery_digests.get(
        call_id
    ):
        if digest == delivery.digest:
            return False
        raise build_conflict_error(call_id)
    question_state = state.outcome_questions.get(call_id)
    question = question_state.question if question_state and question_state.is_open else None
    call_state = state.find_open_call(call_id)
    if delivery.form_id:
        is_waiting = question is not None and question.id == delivery.form_id
    else:
        is_waiting = isinstance(question, UnknownOutcome) or bool(call_state and call_state.starts)
    if not is_waiting:
        raise DecisionError(
            f"Call {call_id!r} is not waiting for a result: it has finished, expired, was settled "
            "or was cancelled. The result was not recorded."
        )
    deferred_call = state.deferred_calls.get(call_id)
    if deferred_call and not delivery.is_error:
        if delivery.form_id:
            _validate_no_secret(delivery.result)
        _validate_result_schema(deferred_call, delivery.result)
    return True


def build_conflict_error(call_id: str) -> DecisionError:
    """Return the error for a second, different result of the call `call_id`."""
    return DecisionError(f"A different result was already delivered for call {call_id!r}.")


def _validate_no_secret(answer: Any) -> None:
    """Raise `DecisionError` if `answer` has a secret, since the server receives it as recorded."""
    if map_json_strings(answer, redact_registered_secrets) != answer:
        raise DecisionError(
            "The answer contains a credential that must not be recorded, so the call keeps waiting."
        )


def _validate_result_schema(question: DeferredCall, result: Any) -> None:
    """Raise `DecisionError` unless `result` matches the schema of `question`, if it has one."""
    if question.schema is not None:
        try:
            JsonSchemaAdapter(question.schema, checks_formats=True).parse_value(result)
        except ValueError as error:
            raise DecisionError(
                f"The result does not match the schema of {question.tool}, so the call keeps "
                f"waiting: {error}."
            ) from None
