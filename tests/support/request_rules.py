"""Checks of request bodies against the providers' SDK types and message ordering rules."""

import json
import re
from collections.abc import Iterator
from functools import cache

lazy from anthropic.types import message_create_params
lazy from google.genai import types as gemini_types
lazy from openai.types.chat import completion_create_params
lazy from openai.types.responses import response_create_params
lazy from pydantic import TypeAdapter


@cache
def _get_request_adapter(prefix):
    """Return a validator for the SDK's streaming request type for `prefix`."""
    if prefix == "anthropic":
        return TypeAdapter(message_create_params.MessageCreateParamsStreaming)
    if prefix == "openai":
        return TypeAdapter(response_create_params.ResponseCreateParamsStreaming)
    return TypeAdapter(completion_create_params.CompletionCreateParamsStreaming)


def _consume_iterators(value):
    """Convert each iterator in `value` to a list. Pydantic validates an `Iterable` lazily."""
    if hasattr(value, "model_dump"):  # A block of an earlier response may match its own class.
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: _consume_iterators(item) for key, item in value.items()}
    return (
        [_consume_iterators(item) for item in value]
        if isinstance(value, list | Iterator)
        else value
    )


def check_sdk_types(prefix, body):
    """Raise unless `body` is valid for the SDK of `prefix` and has no unknown field."""
    if prefix != "gemini":
        body = json.loads(json.dumps(body))
        for message in body.get("messages", ()):
            # This field is sent back only to a server that sent it.
            message.pop("reasoning_content", None)
        assert _consume_iterators(_get_request_adapter(prefix).validate_python(body)) == body, (
            "The body has a field that the SDK does not define."
        )
        return
    fields = {key: value for key, value in body.items() if key != "contents"}
    settings = fields.pop("generationConfig", {})
    gemini_types.GenerateContentConfig.model_validate_json(json.dumps(fields | settings))
    for content in body["contents"]:
        gemini_types.Content.model_validate_json(json.dumps(content))


def check_message_order(prefix, body):
    """Assert that the roles, tool calls and results in `body` follow the rules of `prefix`."""
    {
        "openai": _check_responses_order,
        "anthropic": _check_anthropic_order,
        "gemini": _check_gemini_order,
    }.get(prefix, _check_chat_order)(body)
    assert body.get("tools") != []
    assert "tools" in body or not body.keys() & {"tool_choice", "toolConfig"}


def _check_call_ids(call_ids):
    """Assert that `call_ids` are unique and valid for every provider."""
    assert len(set(call_ids)) == len(call_ids)
    assert all(re.fullmatch(r"[\w-]{1,40}", call_id) for call_id in call_ids)


def _check_chat_order(body):
    pending_calls = []
    call_ids = []
    for message in body["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] == pending_calls.pop(0)
            continue
        assert not pending_calls
        assert message["content"] or message["tool_calls"]
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            pending_calls.append(call["id"])
        call_ids += pending_calls
    assert not pending_calls
    assert body["messages"][-1]["role"] != "assistant"
    _check_call_ids(call_ids)


def _check_responses_order(body):
    pending_calls = []
    call_ids = []
    items = body["input"]
    assert body["store"] is False
    for item, next_item in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            assert item["encrypted_content"]
            assert next_item.get("type") in ("reasoning", "message", "function_call")
        elif item.get("type") == "function_call":
            assert isinstance(json.loads(item["arguments"]), dict)
            pending_calls.append(item["call_id"])
            call_ids.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            pending_calls.remove(item["call_id"])
        elif item["role"] == "user":
            assert not pending_calls
    assert not pending_calls
    _check_call_ids(call_ids)


def _check_anthropic_order(body):
    pending_calls = []
    call_ids = []
    messages = body["messages"]
    assert messages[0]["role"] == messages[-1]["role"] == "user"
    assert json.dumps(body).count('"cache_control"') <= 4
    for message in messages:
        blocks = message["content"]
        assert blocks
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert [block.get("tool_use_id") for block in blocks[: len(pending_calls)]] == pending_calls
        assert not any("tool_use_id" in block for block in blocks[len(pending_calls) :])
        pending_calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        call_ids += pending_calls
    _check_call_ids(call_ids)


def _check_gemini_order(body):
    pending_calls = []
    previous_role = None
    assert body["contents"][-1]["role"] == "user"
    for content in body["contents"]:
        parts = content["parts"]
        assert parts
        result_names = [
            part["functionResponse"]["name"] for part in parts if "functionResponse" in part
        ]
        assert result_names == pending_calls
        assert len(result_names) in (0, len(parts))
        calls = [part for part in parts if "functionCall" in part]
        assert not calls or (previous_role == "user" and calls[0]["thoughtSignature"])
        pending_calls = [part["functionCall"]["name"] for part in calls]
        previous_role = content["role"]
