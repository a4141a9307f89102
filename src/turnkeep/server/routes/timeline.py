"""The routes of a conversation's timeline: its pages, its live changes and each node's details."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Query
from msgspec import Struct
from starlette.responses import Response

from turnkeep.dispatch.base import get_conversation_key
from turnkeep.events import Event
from turnkeep.server.event_stream import MAX_STREAM_SECONDS
from turnkeep.server.responses import (
    KEEP_ALIVE,
    ApiError,
    EventStreamResponse,
    Problem,
    build_json_response,
    encode_event,
)
from turnkeep.server.routes.conversations import AfterQuery, is_stalled
from turnkeep.server.routing import (
    ApiRequest,
    BeforeQuery,
    LimitQuery,
    OperationRegistry,
    OwnerQuery,
)
from turnkeep.server.timeline.details import (
    NodeDetails,
    SentRequest,
    build_details,
    rebuild_sent_request,
)
from turnkeep.server.timeline.live_text import LiveText, LiveTextCursor
from turnkeep.server.timeline.reader import TimelineReader
from turnkeep.server.timeline.status import TimelineStatus, build_status
from turnkeep.server.timeline.tree import ROOT_ID, NodePage, TimelineNode
from turnkeep.stores.base import Key

routes = OperationRegistry()

_MAX_CHANGED_NODES = 1000
_UPDATE_INTERVAL_SECONDS = 0.05

NodeQuery = Annotated[int, Query(ge=0, le=2**53, description="The `id` of a node.")]


class TimelinePage(NodePage):
    """Nodes as of the journal position `position`, oldest first.

    `earlier_count` nodes precede them. To get those, pass the first node's `id` as `before`.
    """

    position: int
    status: TimelineStatus


class TimelineUpdate(Struct, tag=True, omit_defaults=True):
    """The changes of a timeline up to the journal position `position`.

    `nodes` are new or changed. With `is_reset` they are omitted, and the pages must be read again.
    """

    position: int
    nodes: list[TimelineNode] = []
    live_texts: list[LiveText] = []
    status: TimelineStatus | None = None
    is_reset: bool = False


def _authorize_timeline(
    request: ApiRequest, conversation_id: str, owner: str | None
) -> tuple[Key, TimelineReader]:
    """Return the key of the conversation, and the reader of what the principal may see of it."""
    key = get_conversation_key(request.authorize_conversation("read", conversation_id, owner))
    return key, request.backend.timelines.get_reader(key, request.can_view_internals)


async def _update_reader(request: ApiRequest, key: Key, reader: TimelineReader) -> TimelineStatus:
    """Bring `reader` up to date with the store, and return the conversation's status."""
    store = request.agent.store
    summary = await store.summary(key)
    is_overdue = summary is not None and await is_stalled(store, summary)
    await reader.read_new_entries(store, key)
    run = store.news.get_live_run(key)
    is_current = summary is not None and summary.records == reader.position
    return build_status(reader, summary, run.error if run else "", is_overdue and is_current)


def _get_node(reader: TimelineReader, node_id: int) -> TimelineNode:
    """Return the node `node_id`, or raise a 404 `ApiError`."""
    if node_id >= len(reader.builder.tree.nodes):
        raise ApiError(404, "not_found", f"The timeline has no node {node_id}.")
    return reader.builder.tree.nodes[node_id]


@routes.add_operation("GET", "/conversations/{id:path}/timeline", {200: TimelinePage})
async def read_timeline(
    request: ApiRequest,
    id: str,
    owner: OwnerQuery = None,
    parent: NodeQuery = ROOT_ID,
    before: BeforeQuery = None,
    limit: LimitQuery = 50,
    search: Annotated[str, Query(max_length=200)] = "",
    problems: bool = False,
) -> Response:
    """List the last children of the node `parent`. By default these are the last turns.

    With `search` or `problems`, list the last matching nodes of the whole tree instead.
    """
    key, reader = _authorize_timeline(request, id, owner)
    status = await _update_reader(request, key, reader)
    tree = reader.builder.tree
    if search or problems:
        page = tree.search_nodes(search, problems, before, limit)
    else:
        page = tree.list_children(_get_node(reader, parent).id, before, limit)
    return build_json_response(TimelinePage(page.nodes, page.earlier_count, tree.position, status))


@routes.add_operation("GET", "/conversations/{id:path}/timeline/details", {200: NodeDetails})
async def read_timeline_details(
    request: ApiRequest, id: str, node: NodeQuery, owner: OwnerQuery = None
) -> Response:
    """Return the full content of one node of the timeline."""
    key, reader = _authorize_timeline(request, id, owner)
    await reader.read_new_entries(request.agent.store, key)
    return build_json_response(build_details(reader, _get_node(reader, node)))


@routes.add_operation("GET", "/conversations/{id:path}/timeline/request", {200: SentRequest})
async def read_sent_request(
    request: ApiRequest, id: str, node: NodeQuery, owner: OwnerQuery = None
) -> Response:
    """Rebuild the request of a model call from the journal. This requires a role."""
    request.authorize_owner("inspect", owner)
    key, reader = _authorize_timeline(request, id, owner)
    await reader.read_new_entries(request.agent.store, key)
    if node not in reader.builder.request_sources:
        raise ApiError(404, "not_found", f"Node {node} of the timeline is not a model call.")
    return build_json_response(await rebuild_sent_request(reader, node, request.agent.spec))


@routes.add_operation(
    "GET", "/conversations/{id:path}/timeline/updates", {}, event_type=TimelineUpdate | Problem
)
async def stream_timeline_updates(
    request: ApiRequest, id: str, owner: OwnerQuery = None, after: AfterQuery = 0
) -> Response:
    """Stream the changes of the timeline past position `after`, and the text of its open nodes."""
    conversation = request.authorize_conversation("read", id, owner)
    key, reader = _authorize_timeline(request, id, owner)
    broker = request.agent.store.news

    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async with request.backend.open_subscription(conversation, request.principal) as updates:
            deadline = time.monotonic() + MAX_STREAM_SECONDS
            cursor = LiveTextCursor(broker.get_live_run(key))
            status = await _update_reader(request, key, reader)
            sent_tree, sent_position, sent_status = reader.builder.tree, after, None
            while True:
                tree = reader.builder.tree
                update = TimelineUpdate(tree.position, tree.list_changed_nodes(sent_position))
                is_replaced = tree is not sent_tree or tree.position < sent_position
                if is_replaced or len(update.nodes) > _MAX_CHANGED_NODES:
                    update = TimelineUpdate(tree.position, is_reset=True)
                update.live_texts = cursor.read_new_text(reader, broker.get_live_run(key))
                update.status = None if status == sent_status else status
                sent_tree, sent_position, sent_status = tree, tree.position, status
                is_empty = update == TimelineUpdate(tree.position)
                yield KEEP_ALIVE if is_empty else encode_event(update)
                await asyncio.sleep(_UPDATE_INTERVAL_SECONDS)
                if reader.damage or time.monotonic() > deadline:
                    return
                if (first_update := await anext(updates, None)) is None:
                    return
                pending_updates = [first_update, *updates.drain_updates()]
                if not all(isinstance(item, Event) for item in pending_updates):
                    status = await _update_reader(request, key, reader)

    return await EventStreamResponse.from_chunks(iterate_chunks())
