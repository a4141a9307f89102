"""Conversion of each provider's search data to message parts.

The data is untyped JSON. A field of an unexpected type is treated as missing.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from turnkeep.events import WebSearchFinished
from turnkeep.messages import Citation, Part, Source, Text, WebSearchCall, WebSearchResult


def _get_text(value: Any, *path: str) -> str:
    """Return the string at the keys `path` in `value`, or `""`."""
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value if type(value) is str else ""


def _get_list(value: Any, key: str) -> list[Any]:
    """Return the list at `key` in `value`, or `[]`."""
    return value[key] if type(value) is dict and type(value.get(key)) is list else []


def _parse_queries(value: Any, key: str = "queries") -> tuple[str, ...]:
    """Return the distinct queries in `value`: those at `key`, or else its `query` or `url`."""
    queries = _get_list(value, key) or [_get_text(value, "query") or _get_text(value, "url")]
    return tuple(dict.fromkeys(filter(None, map(_get_text, queries))))


def _parse_sources(items: Any) -> tuple[Source, ...]:
    """Return a `Source` for each of the list `items` that has a `url`."""
    return tuple(
        Source(url, _get_text(item, "title"))
        for item in (items if type(items) is list else ())
        if (url := _get_text(item, "url"))
    )


def build_finished_event(call: WebSearchCall | None, result: WebSearchResult) -> WebSearchFinished:
    """Return the event for `result`. `call` is None if it was in an earlier response."""
    return WebSearchFinished(call.queries if call else (), result.sources, result.error)


def build_anthropic_call(call_id: str, arguments: dict[str, Any]) -> WebSearchCall:
    """Return the part for a `server_tool_use` block whose `input` is `arguments`."""
    block = {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": arguments}
    return WebSearchCall(call_id, _parse_queries(arguments), block)


def build_anthropic_result(call_id: str, content: Any) -> WebSearchResult:
    """Return the part for a `web_search_tool_result` block, whose pages are encrypted."""
    block = {"type": "web_search_tool_result", "tool_use_id": call_id, "content": content}
    error = _get_text(content, "error_code")
    return WebSearchResult(call_id, _parse_sources(content), error, opaque=block)


def build_anthropic_text(text: str, citations: list[Any]) -> Text:
    """Return the part for a text block. Each of its web `citations` covers all of it."""
    web_citations = [citation for citation in citations if _get_text(citation, "url")]
    return Text(
        text,
        {"citations": web_citations} if web_citations else None,
        tuple(
            Citation(
                item["url"], _get_text(item, "title"), 0, len(text), _get_text(item, "cited_text")
            )
            for item in web_citations
        ),
    )


def build_openai_parts(
    item_id: str, status: str, action: Any, *, is_replayable: bool
) -> tuple[WebSearchCall, WebSearchResult]:
    """Return the parts for a `web_search_call` item, which is sent back if `is_replayable`."""
    item = {"type": "web_search_call", "id": item_id, "status": status, "action": action}
    sources = _parse_sources(_get_list(action, "sources") or [action])
    return (
        WebSearchCall(item_id, _parse_queries(action), item if is_replayable else None),
        WebSearchResult(item_id, sources, "" if status == "completed" else status),
    )


def is_billed_by_openai(action: Any) -> bool:
    """Return whether the `action` of a `web_search_call` is a search. Reading a page is free."""
    return _get_text(action, "type") in ("search", "")


def iterate_openai_citations(annotations: Any, offset: int) -> Iterator[Citation]:
    """Yield the URL citations in the `annotations` of text that starts at index `offset`."""
    for item in annotations if type(annotations) is list else ():
        if url := _get_text(item, "url"):
            start, end = (item.get(key) for key in ("start_index", "end_index"))
            start, end = (start, end) if type(start) is type(end) is int else (0, 0)
            yield Citation(url, _get_text(item, "title"), offset + start, offset + end)


def build_gemini_part(
    call: Any, response: Any, signature: dict[str, str]
) -> WebSearchCall | WebSearchResult:
    """Return the part for Gemini's `toolCall`, or if `call` is None for its `toolResponse`."""
    if call is not None:
        queries = _parse_queries(call.get("args"))
        return WebSearchCall(_get_text(call, "id"), queries, {"toolCall": call, **signature})
    return WebSearchResult(
        _get_text(response, "id"), opaque={"toolResponse": response, **signature}
    )


def add_gemini_grounding(parts: list[Part], metadata: dict[str, Any]) -> list[Part]:
    """Return `parts` with the queries, sources and citations in the `groundingMetadata`."""
    chunks = [
        Source(_get_text(chunk, "web", "uri"), _get_text(chunk, "web", "title"))
        for chunk in _get_list(metadata, "groundingChunks")
    ]
    queries = _parse_queries(metadata, "webSearchQueries")
    parts = list(parts)
    if not (queries or chunks):
        return parts
    if WebSearchCall not in map(type, parts):
        parts[:0] = [WebSearchCall("", queries), WebSearchResult("")]
    for index in reversed(range(len(parts))):
        if type(part := parts[index]) is WebSearchResult:
            suggestions = _get_text(metadata, "searchEntryPoint", "renderedContent")
            sources = tuple(dict.fromkeys(source for source in chunks if source.url))
            parts[index] = replace(part, sources=sources, suggestions_html=suggestions)
            break
    sources_by_index = {index: source for index, source in enumerate(chunks) if source.url}
    for support in _get_list(metadata, "groundingSupports"):
        indexes = [
            item for item in _get_list(support, "groundingChunkIndices") if type(item) is int
        ]
        cited = [sources_by_index[index] for index in indexes if index in sources_by_index]
        _add_citations(parts, _get_text(support, "segment", "text"), cited)
    return parts


def _add_citations(parts: list[Part], segment: str, sources: list[Source]) -> None:
    """Cite `sources` for `segment` in the `Text` of `parts` that holds it, or else the last one.

    Gemini's own offsets count bytes in parts that the stream has split, so they are not used.
    """
    texts = [(index, part) for index, part in enumerate(parts) if type(part) is Text and part.text]
    for index, part in [item for item in texts if segment in item[1].text][:1] or texts[-1:]:
        start = part.text.find(segment)
        span = (start, start + len(segment)) if start >= 0 else (0, len(part.text))
        citations = tuple(Citation(source.url, source.title, *span) for source in sources)
        parts[index] = replace(part, citations=tuple(dict.fromkeys(part.citations + citations)))


def count_gemini_searches(parts: list[Part], *, is_billed_per_prompt: bool) -> int:
    """Return how many searches Google bills: each distinct query, or before Gemini 3 one."""
    if is_billed_per_prompt:
        return int(any(type(part) is WebSearchResult and part.sources for part in parts))
    return len({query for part in parts if type(part) is WebSearchCall for query in part.queries})
