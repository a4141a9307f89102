"""Responses with a hosted web search, in the shapes of the providers' SDK types."""

import json

from support.model_server import Reply
from support.protocols import encode_event, make_stream_events

QUERY = "tallest tree"
URL = "https://trees.example/hyperion"
ANSWER = "Größter Baum: Hyperion."
CITED_TEXT = "Hyperion."

SEARCH_BLOCK = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
RESULT_BLOCK = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "url": URL, "title": "T", "encrypted_content": "e"}],
}
_CITATION = {
    "type": "web_search_result_location",
    "url": URL,
    "title": "T",
    "cited_text": "It is tall.",
    "encrypted_index": "i",
}


def make_reply(stream_events):
    """Return a `Reply` that sends `stream_events` in one write."""
    return Reply([b"".join(map(encode_event, stream_events))])


def make_anthropic_events(blocks, stop_reason="end_turn"):
    """Return the events of a response with `blocks`. A search gets the query `QUERY`."""
    stream_events = [{"type": "message_start", "message": {"usage": {"input_tokens": 10}}}]
    for index, block in enumerate(blocks):
        deltas = []
        if block["type"] == "server_tool_use":
            deltas = [{"partial_json": json.dumps({"query": QUERY})}]
        elif block.get("text") == CITED_TEXT:
            deltas = [{"type": "citations_delta", "citation": _CITATION}]
        stream_events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            *({"type": "content_block_delta", "index": index, "delta": item} for item in deltas),
        ]
    count = {"web_search_requests": blocks.count(RESULT_BLOCK)}
    usage = {"output_tokens": 5, "server_tool_use": count}
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}
    return [*stream_events, end, {"type": "message_stop"}]


def make_search_events(prefix, tool=None):
    """Return the events of a response that searches, answers, and then calls `tool`, if given.

    The second event shows that the search has begun.
    """
    if prefix == "anthropic":
        texts = [{"type": "text", "text": text} for text in ("Größter Baum: ", CITED_TEXT)]
        calls = [{"type": "tool_use", "id": "c1", "name": tool, "input": {}}] if tool else []
        return make_anthropic_events([SEARCH_BLOCK, RESULT_BLOCK, *texts, *calls])
    return list((_generate_gemini_events if prefix == "gemini" else _generate_openai_events)(tool))


def _generate_openai_events(tool):
    action = {"type": "search", "queries": [QUERY], "sources": [{"type": "url", "url": URL}]}
    citation = {
        "type": "url_citation",
        "url": URL,
        "title": "T",
        "start_index": 14,
        "end_index": 23,
    }
    content = [{"type": "output_text", "text": ANSWER, "annotations": [citation]}]
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"},
        {"type": "message", "id": "msg_1", "content": content},
    ]
    if tool:
        items.append({"type": "function_call", "call_id": "c1", "name": tool, "arguments": "{}"})
    yield {"type": "response.created"}
    for index, item in enumerate(items):
        for stage in ("added", "done"):
            yield {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
    yield make_stream_events("openai")[-1]


def _generate_gemini_events(tool):
    search = {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB"}
    parts = [
        {"text": ""},
        {"toolCall": search | {"args": {"queries": [QUERY]}}, "thoughtSignature": "c2ln"},
        {"toolResponse": search | {"response": {}}},
        {"text": ANSWER},
        *([{"functionCall": {"name": tool, "args": {}}}] if tool else []),
    ]
    yield from ({"candidates": [{"content": {"parts": [part]}}]} for part in parts)
    segment = {"startIndex": 16, "endIndex": 25, "text": CITED_TEXT}
    grounding = {
        "webSearchQueries": [QUERY],
        "groundingChunks": [{"web": {"uri": URL, "title": "T"}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0]}],
    }
    yield {
        "candidates": [{"finishReason": "STOP", "groundingMetadata": grounding}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
    }
