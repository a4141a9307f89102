"""The route that lists and searches conversations."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from turnkeep._internal.validation import MAX_NAME_LENGTH
from turnkeep.journal.phases import SummaryStatus
from turnkeep.server.list_paging import CursorQuery, SummaryPage, load_summary_page
from turnkeep.server.responses import ApiError, build_json_response
from turnkeep.server.routing import ApiRequest, LimitQuery, OperationRegistry, OwnerQuery
from turnkeep.stores import ConversationQuery, SortOrder, WaitKind

routes = OperationRegistry()

SearchQuery = Annotated[
    str,
    Query(
        max_length=MAX_NAME_LENGTH,
        description="Literal text to find, in any letter case, in the title, id, owner or first "
        "idempotency key.",
    ),
]
_NameQuery = Annotated[str | None, Query(min_length=1, max_length=MAX_NAME_LENGTH)]
_TimeQuery = Annotated[
    datetime | None,
    Query(description="An ISO 8601 date or time, in UTC unless it has an offset, or a Unix time."),
]


def _to_unix_time(time: datetime | None) -> float | None:
    return None if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _resolve_inspectable_owners(
    request: ApiRequest, requested_owner: str | None
) -> frozenset[str] | None:
    """Return the owners whose `Summary.tools` may be searched, or None for all owners."""
    owners = request.principal.get_permission("inspect").owners
    if requested_owner is None and owners != frozenset():
        return owners
    owner = request.authorize_owner("read", requested_owner)
    if not request.can_view_internals:
        message = "The filter `tool` requires a role for the owner, unless `wait` is also given."
        raise ApiError(403, "forbidden", message)
    return frozenset([owner])


@routes.add_operation("GET", "/conversations", {200: SummaryPage})
async def list_conversations(
    request: ApiRequest,
    *,
    search: SearchQuery = "",
    owner: OwnerQuery = None,
    status: SummaryStatus | None = None,
    agent: _NameQuery = None,
    tool: _NameQuery = None,
    key: _NameQuery = None,
    wait: Annotated[list[WaitKind] | None, Query()] = None,
    created_since: _TimeQuery = None,
    created_before: _TimeQuery = None,
    updated_since: _TimeQuery = None,
    updated_before: _TimeQuery = None,
    sort: SortOrder = "newest",
    limit: LimitQuery = 50,
    before: CursorQuery = None,
) -> Response:
    """List the conversations that match every filter.

    Without `owner`, a principal gets those of all the owners that it may read. `agent`, `tool` and
    `key` are exact. With `wait`, `tool` is that of the call that waits. Without `wait`, it also
    matches the tools of delegates, so it covers only the owners for whom the principal has a role.
    """
    if tool is not None and wait is None:
        owners = _resolve_inspectable_owners(request, owner)
    else:
        owners = request.resolve_readable_owners(owner)
    query = ConversationQuery(
        text=search,
        owners=owners,
        status=status,
        agent=agent,
        tool=tool,
        key=key,
        waits=wait,
        created_since=_to_unix_time(created_since),
        created_before=_to_unix_time(created_before),
        updated_since=_to_unix_time(updated_since),
        updated_before=_to_unix_time(updated_before),
        sort=sort,
        limit=limit,
    )
    page = await load_summary_page(request.agent.store, query, before)
    return build_json_response(SummaryPage(request.filter_summaries(page.items), page.next))
