"""The read-only routes: conversation lists, transcripts, event streams and verification."""

import math
import time
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Header, Query
from msgspec import Struct
from starlette.responses import Response

from turnkeep.decisions import DeferredCall, UnknownOutcome
from turnkeep.errors import ConversationNotFound, StoreDamaged, VerificationError
from turnkeep.journal.mailbox_messages import Delivery, decode_mailbox_message
from turnkeep.journal.records import Decided
from turnkeep.messages import Message
from turnkeep.runtime.turn_scheduler import STALLED_SECONDS
from turnkeep.server.access import ROLES_BY_ACTION, Action, Permission
from turnkeep.server.event_stream import JournalStream, Recorded
from turnkeep.server.responses import EventStreamResponse, Problem, build_json_response
from turnkeep.server.routing import (
    ApiRequest,
    LimitQuery,
    OperationRegistry,
    OwnerQuery,
)
from turnkeep.server.secret_masking import mask_messages
from turnkeep.server.views import (
    LiveEvent,
    Page,
    TurnView,
    build_turn_view,
    filter_messages,
    filter_summary,
)
from turnkeep.stores.base import Store, Summary

routes = OperationRegistry()

AfterQuery = Annotated[int, Query(ge=0, le=2**53)]


class Me(Struct):
    """The principal, the agent's name, and the public key that verifies seals and grants.

    `permissions` gives, for each action, the owners for whom the principal may perform it.
    """

    name: str
    owner: str
    roles: list[str]
    permissions: dict[Action, Permission]
    agent: str
    public_key: str


class ConversationView(Struct):
    """The state of a conversation.

    `result` is the last turn's result, or null while that turn runs. `unsettled` has the unknown
    outcomes of all turns.
    """

    summary: Summary
    result: TurnView | None
    unsettled: list[UnknownOutcome]


class Verification(Struct):
    """The result of verifying a journal. If `ok` is false, `fault` gives the reason.

    Store `head` elsewhere, and pass it to a later verification to detect a truncated journal.
    """

    ok: bool
    fault: str = ""
    records: int = 0
    sealed_through: int = 0
    head: str = ""


@routes.add_operation("GET", "/me", {200: Me})
async def read_me(request: ApiRequest) -> Response:
    """Return the authenticated principal, the agent's name and the service's public key."""
    principal = request.principal
    return build_json_response(
        Me(
            name=principal.name,
            owner=principal.tenant,
            roles=sorted(principal.roles),
            permissions={action: principal.get_permission(action) for action in ROLES_BY_ACTION},
            agent=request.agent.name,
            public_key=request.backend.signing_key.public_key,
        )
    )


async def is_stalled(store: Store, summary: Summary) -> bool:
    """Return whether the conversation has needed a runner for more than `STALLED_SECONDS`."""
    due_since = summary.updated_at
    if summary.status == "paused" and not summary.waiting:
        # The decisions are in the journal if a runner has tried the turn, and otherwise unread.
        for body in (await store.mail(summary.key)).values():
            if isinstance(message := decode_mailbox_message(body), Decided):
                due_since = max(due_since, message.decided_at)
    elif deferred_calls := [item for item in summary.waiting if isinstance(item, DeferredCall)]:
        # A deferred call needs a runner only once its deadline has passed or it has a result.
        messages = map(decode_mailbox_message, (await store.mail(summary.key)).values())
        due_times = [item.delivered_at for item in messages if isinstance(item, Delivery)]
        due_times += [item.deadline for item in deferred_calls if item.deadline is not None]
        due_since = max(due_since, min(due_times, default=math.inf))
    elif not summary.unclaimed:
        return False
    return time.time() - due_since > STALLED_SECONDS


@routes.add_operation("GET", "/conversations/{id:path}/messages", {200: Page[Message]})
async def list_messages(
    request: ApiRequest,
    id: str,
    owner: OwnerQuery = None,
    after: AfterQuery = 0,
    limit: LimitQuery = 100,
) -> Response:
    """List the transcript, oldest message first. Pass `next` as `after` for the following page."""
    conversation = request.authorize_conversation("read", id, owner)
    end = after + limit
    async with conversation.cache_entry.open_reader() as journal:
        messages = journal.state.root.messages
        page = mask_messages(request.agent.spec, journal.state, messages[after:end])
        next_index = end if end < len(messages) else None
    if not page and await conversation.summary() is None:
        raise ConversationNotFound(id)
    return build_json_response(Page(filter_messages(page, request.can_view_internals), next_index))


@routes.add_operation(
    "GET", "/conversations/{id:path}/events", {}, event_type=Recorded | LiveEvent | Problem
)
async def stream_events(
    request: ApiRequest,
    id: str,
    owner: OwnerQuery = None,
    after: AfterQuery = 0,
    follow: bool = True,
    last_event_id: Annotated[int | None, Header(ge=0, le=2**53)] = None,
) -> Response:
    """Stream the records past position `after` and, with `follow`, all later records and events.

    The id of a `Recorded` event is its journal position, and it is delivered exactly once across
    reconnections. Live events between them, such as `TextDelta`, have no id and can be lost.
    """
    conversation = request.authorize_conversation("read", id, owner)
    start_position = after if last_event_id is None else last_event_id

    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async with request.backend.open_subscription(conversation, request.principal) as updates:
            with JournalStream(
                conversation,
                start_position,
                request.can_view_internals,
                request.backend.stream_checkpoints,
            ) as stream:
                async for chunk in stream.stream_chunks(updates, follow=follow):
                    yield chunk

    return await EventStreamResponse.from_chunks(iterate_chunks())


@routes.add_operation(
    "GET", "/conversations/{id:path}/verify", {200: Verification}, operation_id="verify"
)
async def verify_conversation(
    request: ApiRequest, id: str, owner: OwnerQuery = None, head: str | None = None
) -> Response:
    """Verify the hash chain, the seals under the service's key, and the presence of `head`."""
    try:
        verified = await request.authorize_conversation("read", id, owner).verify(head=head)
    except (VerificationError, StoreDamaged) as error:
        return build_json_response(Verification(ok=False, fault=str(error)))
    return build_json_response(
        Verification(
            ok=True,
            records=verified.records,
            sealed_through=verified.sealed_through,
            head=verified.head,
        )
    )


@routes.add_operation("GET", "/conversations/{id:path}", {200: ConversationView})
async def read_conversation(request: ApiRequest, id: str, owner: OwnerQuery = None) -> Response:
    """Return a conversation's summary, its last result and its unsettled outcomes."""
    conversation = request.authorize_conversation("read", id, owner)
    if (summary := await conversation.summary()) is None:
        raise ConversationNotFound(id)
    result = await conversation.result()
    view = build_turn_view(result, request.can_view_internals) if result else None
    summary = filter_summary(summary, request.can_view_internals)
    return build_json_response(ConversationView(summary, view, await conversation.unsettled()))
