"""The routes behind the inbox: the conversations that wait, and the details of one question."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Query
from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response

from turnkeep._internal.json_codec import encode_json_text
from turnkeep._internal.validation import MAX_NAME_LENGTH
from turnkeep.decisions import DeferredCall
from turnkeep.server.list_paging import (
    CursorQuery,
    SummaryPage,
    load_summary_page,
    scan_summary_page,
)
from turnkeep.server.question_views import QuestionView, load_question_view
from turnkeep.server.responses import ApiError, build_json_response
from turnkeep.server.routes.conversations import is_stalled
from turnkeep.server.routes.search import SearchQuery
from turnkeep.server.routing import ApiRequest, LimitQuery, OperationRegistry, OwnerQuery
from turnkeep.stores import ConversationQuery, SortOrder, Summary, WaitKind
from turnkeep.stores.search.query import build_predicate
from turnkeep.stores.search.terms import (
    PERSON_WAIT_KINDS,
    build_search_text,
    get_wait_kind,
    normalize_search_phrase,
)

routes = OperationRegistry()

_AUTOMATIC_WAIT_KINDS: frozenset[WaitKind] = frozenset({"result", "timer"})


class DeferredCallView(Struct):
    """A deferred call, with the `id`, `owner` and `title` of its conversation."""

    id: str
    owner: str
    title: str
    call: DeferredCall


class Inbox(Struct):
    """The conversations that need a person. Each of `items` has `waiting` or `unsettled` questions.

    Only the first page has `stalled`, the oldest turns that should be running but are not, and
    `deferred_calls`, the first `limit` calls that wait for an answer, a result or a time.
    """

    items: list[Summary]
    next: int | str | None
    stalled: list[Summary]
    deferred_calls: list[DeferredCallView]


@routes.add_operation("GET", "/inbox", {200: Inbox})
async def list_inbox(
    request: ApiRequest,
    *,
    owner: OwnerQuery = None,
    search: SearchQuery = "",
    automatic: Annotated[
        bool, Query(description="List the waits for a result or a time, which need no person.")
    ] = False,
    sort: SortOrder = "newest",
    limit: LimitQuery = 50,
    before: CursorQuery = None,
) -> Response:
    """List this agent's conversations that are waiting for a person.

    Unless `automatic` is set, `search` also finds in `items` the tool and the argument values of a
    waiting call. A page can have fewer than `limit` items without being the last, so follow
    `next`.
    """
    owners = request.resolve_readable_owners(owner)
    query = ConversationQuery(text=search, owners=owners, sort=sort, limit=limit)
    wait_kinds = _AUTOMATIC_WAIT_KINDS if automatic else PERSON_WAIT_KINDS
    page = await _load_waiting_page(request, query, wait_kinds, before)
    inbox = Inbox(request.filter_summaries(page.items), page.next, stalled=[], deferred_calls=[])
    if before is None:
        if not automatic:
            inbox.stalled = request.filter_summaries(await _list_stalled(request, query))
        inbox.deferred_calls = await _list_deferred_calls(request, query)
    return build_json_response(inbox)


async def _load_waiting_page(
    request: ApiRequest,
    query: ConversationQuery,
    wait_kinds: frozenset[WaitKind],
    before: int | str | None,
) -> SummaryPage:
    """Return a page of this agent's conversations, each with only its waits of `wait_kinds`."""
    store = request.agent.store
    query = replace(query, waits=wait_kinds)
    # No index has the arguments, so a search for them scans. Automatic waits can be too many.
    if wait_kinds == PERSON_WAIT_KINDS and (phrase := normalize_search_phrase(query.text)):
        page = await scan_summary_page(
            store, replace(query, text=""), before, lambda item: _contains_phrase(item, phrase)
        )
    else:
        page = await load_summary_page(store, query, before)
    summaries = [
        replace(
            summary,
            waiting=tuple(item for item in summary.waiting if get_wait_kind(item) in wait_kinds),
            unsettled=summary.unsettled if "unknown_outcome" in wait_kinds else (),
        )
        for summary in page.items
    ]
    unanswered = [summary for summary in summaries if summary.questions]
    return SummaryPage(
        await request.agent.runtime.select_owned(unanswered, strict=False), page.next
    )


def _contains_phrase(summary: Summary, phrase: str) -> bool:
    """Return whether `summary`, or its calls that wait for a person, contain `phrase`."""
    return phrase in build_search_text(summary) or any(
        phrase in normalize_search_phrase(text)
        for question in summary.questions
        if get_wait_kind(question) in PERSON_WAIT_KINDS
        for text in _iterate_scalar_texts([question.tool, question.args])
    )


def _iterate_scalar_texts(value: object) -> Iterator[str]:
    """Yield the text of each scalar in the JSON `value`, without the keys of its objects."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_scalar_texts(item)
    else:
        yield value if isinstance(value, str) else encode_json_text(value)


async def _list_deferred_calls(
    request: ApiRequest, query: ConversationQuery
) -> list[DeferredCallView]:
    page = await _load_waiting_page(request, query, _AUTOMATIC_WAIT_KINDS | {"question"}, None)
    return [
        DeferredCallView(summary.id, summary.owner, summary.title, question)
        for summary in page.items
        for question in summary.waiting
        if isinstance(question, DeferredCall)
    ][: query.limit]


async def _list_stalled(request: ApiRequest, query: ConversationQuery) -> list[Summary]:
    matches_query = build_predicate(query)
    return [
        summary
        for summary in await request.agent.recoverable()
        if matches_query(summary, summary.cursor) and await is_stalled(request.agent.store, summary)
    ][: query.limit]


@routes.add_operation("GET", "/conversations/{id:path}/question", {200: QuestionView})
async def read_question(
    request: ApiRequest,
    id: str,
    question_id: Annotated[str, Query(max_length=MAX_NAME_LENGTH)],
    owner: OwnerQuery = None,
) -> Response:
    """Return a question: what led to it, what the principal may do, who decided, and what ran."""
    conversation = request.authorize_conversation("read", id, owner)
    if (view := await load_question_view(conversation, question_id, request.principal)) is None:
        raise ApiError(404, "not_found", f"The conversation has no question {question_id!r}.")
    return build_json_response(view)
