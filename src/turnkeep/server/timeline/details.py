"""What a timeline shows for one node on demand: full texts, its records and the model's request."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

from msgspec import Struct

from turnkeep.journal import phases, records
from turnkeep.journal.fold import fold_record
from turnkeep.journal.record_labels import format_detail
from turnkeep.journal.records import AnyRecord
from turnkeep.journal.state import State
from turnkeep.messages import (
    Citation,
    Media,
    Message,
    Source,
    Text,
    ToolDefinition,
    WebSearchCall,
    WebSearchResult,
)
from turnkeep.prompt.builder import ContextView
from turnkeep.server import views
from turnkeep.server.timeline.reader import RECORDS_PER_SLICE, TimelineReader
from turnkeep.server.timeline.text import describe_any_record
from turnkeep.server.timeline.tree import TimelineNode
from turnkeep.turn.spec import AgentSpec


class DetailSection(Struct):
    """A titled text or JSON value."""

    title: str
    value: Any


class NodeDetails(Struct):
    """A node with its full content. `records` are by position, and empty without internals."""

    node: TimelineNode
    sections: list[DetailSection]
    records: dict[int, AnyRecord]
    has_request: bool


class SentRequest(Struct):
    """The request of a model call, before its provider's encoding."""

    model: str
    instructions: str
    tools: Sequence[ToolDefinition]
    tools_off: bool
    output_schema: dict[str, Any] | None
    messages: Sequence[Message]


def build_details(reader: TimelineReader, node: TimelineNode) -> NodeDetails:
    """Return the details of `node`, with internals only if `reader` includes them."""
    builder = reader.builder
    node_records = {
        position: reader.records[position - 1]
        for position in builder.tree.record_positions[node.id]
        if position <= len(reader.records)
    }
    pairs: list[tuple[str, Any]] = []
    if message := builder.transcript_messages.get(node.id):
        pairs += _describe_message("Text", message)
    else:
        for record in node_records.values():
            visible_record = views.filter_record(record, reader.include_internals)
            pairs += _describe_record(visible_record, node, reader)
    # A question and the start that follows it usually repeat the same arguments.
    sections = [
        DetailSection(*pair)
        for index, pair in enumerate(pairs)
        if pair[1] not in (None, "", ()) and pair not in pairs[:index]
    ]
    argument_pairs = [pair for pair in pairs if pair[0] == "Arguments" and pair[1] is not None]
    for section in sections:
        if section.title == "Arguments" and section.value != argument_pairs[-1][1]:
            section.title = "Superseded arguments"
    visible_records = node_records if reader.include_internals else {}
    return NodeDetails(node, sections, visible_records, node.id in builder.request_sources)


def _describe_media(parts: Sequence[object]) -> str:
    return "\n".join(
        f"{part.name} ({part.media_type})".strip() for part in parts if type(part) is Media
    )


def _describe_page(page: Source | Citation) -> str:
    return f"{page.title} {page.url}".strip()


def _describe_message(title: str, message: Message) -> Iterator[tuple[str, Any]]:
    yield title, message.text
    yield "Attachments", _describe_media(message.parts)
    queries: list[str] = []
    results: list[str] = []
    citations: list[str] = []
    for part in message.parts:
        if type(part) is WebSearchCall:
            queries += part.queries
        elif type(part) is WebSearchResult:
            results += [part.error] if part.error else map(_describe_page, part.sources)
        elif type(part) is Text:
            citations += map(_describe_page, part.citations)
    yield "Web searches", "\n".join(queries)
    yield "Search results", "\n".join(results)
    yield "Citations", "\n".join(dict.fromkeys(citations))


def _describe_record(
    record: AnyRecord | views.Withheld, node: TimelineNode, reader: TimelineReader
) -> Iterator[tuple[str, Any]]:
    """Yield the titles and values that `record` contributes to the details of `node`."""
    match record:
        case views.Withheld():
            pass
        case records.TurnStarted(prompt=prompt):
            if prompt:
                yield from _describe_message("Task" if record.branch else "Prompt", prompt)
            yield "Context", record.context
            yield "Allowed tools", record.allowed_tools
        case records.ModelResponded(response=response) if node.kind in ("model", "message"):
            yield "Reasoning", response.reasoning
            title = "Held-back draft" if node.status == "held back" else "Text"
            yield from _describe_message(title, response.message)
            yield "Blocked by a stop hook", record.stop_hook_block
            yield "Why the provider stopped", response.stop_explanation
            yield "Model that responded", response.response_model
            yield "Request id", response.request_id
            yield "Response id", response.response_id
        case records.ModelResponded(response=response):
            # Until the gate has recorded the validated arguments, only the model's exist.
            for call in response.tool_calls:
                if reader.builder.calls.by_call_id.get(call.id) is node:
                    if call.id not in reader.builder.calls.projected_call_ids:
                        args = call.args
                        yield "Requested arguments", call.arguments if args is None else args
        case records.ReviewGiven() if record.reviewer == node.name and node.kind == "review":
            yield "Feedback", format_detail(record.detail)
            yield "Told to the model", record.message
        case records.MessageAdded(message=message):
            yield from _describe_message("Text", message)
        case records.TurnEnded(phases.Failed(failure)) if node.kind == "model":
            yield "Error", failure.message
            yield "Request id", failure.request_id
            yield "Text before the error", failure.partial_text
        case _ if node.kind == "event":
            yield "Text", describe_any_record(record)[1]
        case _:
            yield from _describe_call_record(record)


def _describe_call_record(record: AnyRecord) -> Iterator[tuple[str, Any]]:
    """Yield the titles and values of `record`, if it is about a tool call."""
    match record:
        case records.Asked(question):
            yield "Arguments", question.args
            yield "Question", getattr(question, "prompt", "") or question.reason
            yield "Traceback", record.detail
        case records.Decided(decision):
            yield "Reason for the decision", getattr(decision, "reason", "")
            yield "Settled as", getattr(decision, "result", "")
        case records.ToolStarted():
            yield "Arguments", record.args
            yield "Grant", record.grant and record.grant.grant_id
        case records.StartWithdrawn() | records.DeliveryRefused():
            yield "Discarded", record.reason
        case records.ToolFinished():
            yield "Arguments", record.denial and record.denial.args
            yield "Refused by", record.cause.replace("_", " ")
            yield "Result", record.content
            yield "Shortened for the model", record.shown
            yield "Attachments", _describe_media(record.media)
            yield "Untrusted sources", "\n".join(record.taint)
            yield "Traceback", record.detail
            yield "Data", record.data


async def rebuild_sent_request(
    reader: TimelineReader, node_id: int, spec: AgentSpec
) -> SentRequest:
    """Rebuild the request of the model call `node_id`, with the builder of its agent in `spec`."""
    branch_id, position = reader.builder.request_sources[node_id]
    state = State()
    for record_slice in batched(reader.records[:position], RECORDS_PER_SLICE, strict=False):
        for record in record_slice:
            fold_record(state, record)
        await asyncio.sleep(0)
    branch = state.branches[branch_id]
    agents = (agent for agent in spec.list_reachable_agents() if agent.name == branch.agent)
    view = ContextView.of(state, branch, {})
    request = next(agents, spec).builder.build(view)
    return SentRequest(
        model=view.config.model,
        instructions=request.instructions,
        tools=request.tools,
        tools_off=request.tools_off,
        output_schema=request.output_schema,
        messages=request.messages,
    )
