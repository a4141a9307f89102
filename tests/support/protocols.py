"""Scripted responses in the stream format of each of the four wire protocols."""

import json

from support.model_server import DONE, Reply, make_delta_chunk, make_usage_chunk

PREFIXES = ["openai-chat", "openai", "anthropic", "gemini"]
HISTORY_FIELD_BY_PREFIX = {"openai": "input", "gemini": "contents"}


def make_stream_events(prefix, text_deltas=(), calls=(), signature=None, fragment_size=10**9):
    """Return the events of one response, in the protocol of the model `prefix`.

    Args:
        text_deltas: The fragments of the response's text.
        calls: Tool calls, as tuples of id, name and argument text.
        signature: If given, the response includes reasoning with this signature.
        fragment_size: The maximum number of characters in one delta of a call's arguments.
    """
    calls = [
        (
            call_id,
            name,
            text,
            [
                text[offset : offset + fragment_size]
                for offset in range(0, len(text), fragment_size)
            ],
        )
        for call_id, name, text in calls
    ]
    generate_events = {
        "openai": _generate_responses_events,
        "azure": _generate_responses_events,
        "anthropic": _generate_anthropic_events,
        "gemini": _generate_gemini_events,
    }.get(prefix, _generate_chat_events)
    return list(generate_events(text_deltas, calls, signature))


def encode_event(event):
    """Return `event` as a server-sent event, with the framing that its provider uses."""
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    terminator = "\r\n\r\n" if "candidates" in event else "\n\n"
    return f"{name}data: {json.dumps(event)}{terminator}".encode()


def make_protocol_reply(prefix, *args, **options):
    """Return a `Reply` that sends `make_stream_events(prefix, *args, **options)` in one write."""
    return Reply([b"".join(map(encode_event, make_stream_events(prefix, *args, **options)))])


def _generate_chat_events(text_deltas, calls, signature):
    if signature:
        yield make_delta_chunk(reasoning_content=signature)
    yield from (make_delta_chunk(content=text) for text in text_deltas)
    for index, (call_id, name, _, fragments) in enumerate(calls):
        yield make_delta_chunk(
            tool_calls=[{"index": index, "id": call_id, "function": {"name": name}}]
        )
        for fragment in fragments:
            yield make_delta_chunk(
                tool_calls=[{"index": index, "function": {"arguments": fragment}}]
            )
    yield from (make_delta_chunk("stop"), make_usage_chunk(), DONE)


def _generate_responses_events(text_deltas, calls, signature):
    items = []
    if signature:
        item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": signature}
        items.append((item, "", ()))
    if text_deltas:
        content = [{"type": "output_text", "text": "".join(text_deltas)}]
        items.append(
            ({"type": "message", "id": "msg_1", "content": content}, "output_text", text_deltas)
        )
    for call_id, name, text, fragments in calls:
        call = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
        items.append((call | {"arguments": text}, "function_call_arguments", fragments))
    for index, (item, delta_type, fragments) in enumerate(items):
        index_field = {"output_index": index}
        initial_item = {
            key: value for key, value in item.items() if key in ("type", "id", "call_id", "name")
        }
        yield {"type": "response.output_item.added", "item": initial_item, **index_field}
        yield from (
            {"type": f"response.{delta_type}.delta", "delta": fragment, **index_field}
            for fragment in fragments
        )
        yield {"type": "response.output_item.done", "item": item, **index_field}
    usage = {"input_tokens": 10, "output_tokens": 5}
    yield {"type": "response.completed", "response": {"output": [], "usage": usage}}


def _generate_anthropic_events(text_deltas, calls, signature):
    blocks = []
    if signature:
        thinking_deltas = [{"thinking": " Hm. \n"}, {"signature": signature}]
        blocks += [
            ({"type": "thinking"}, thinking_deltas),
            ({"type": "redacted_thinking", "data": "x"}, ()),
        ]
    if text_deltas:
        blocks.append(
            ({"type": "text"}, [{"type": "text_delta", "text": text} for text in text_deltas])
        )
    for call_id, name, _, fragments in calls:
        start = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        blocks.append((start, [{"partial_json": fragment} for fragment in fragments]))
    yield {"type": "message_start", "message": {"usage": {"input_tokens": 10}}}
    for index, (start, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from (
            {"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas
        )
        yield {"type": "content_block_stop", "index": index}
    final_fields = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
    yield from ({"type": "message_delta", **final_fields}, {"type": "message_stop"})


def _generate_gemini_events(text_deltas, calls, signature):
    parts = [{"text": text} for text in text_deltas]
    for _, name, text, _ in calls:
        try:
            parts.append({"functionCall": {"name": name, "args": json.loads(text)}})
        except ValueError:
            parts.append({"functionCall": {"name": name, "args": text}})
    if signature and parts:
        parts[len(text_deltas) if calls else -1]["thoughtSignature"] = signature
    usage = {"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}}
    yield from ({"candidates": [{"content": {"parts": [part]}}], **usage} for part in parts)
    yield {"candidates": [{"finishReason": "STOP"}], **usage}
