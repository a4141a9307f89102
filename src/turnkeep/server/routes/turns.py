"""The routes that change a turn: send a message, decide, resume and cancel."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import Header, Query
from msgspec import Struct
from starlette.responses import Response

from turnkeep import decisions
from turnkeep._internal.identifiers import derive_conversation_id, generate_id
from turnkeep._internal.validation import MAX_NAME_LENGTH
from turnkeep.dispatch.base import AnyConversation
from turnkeep.errors import ConversationNotFound, DecisionError
from turnkeep.events import Event
from turnkeep.messages import Media, Prompt
from turnkeep.options import RunOptions
from turnkeep.results import TurnResult
from turnkeep.server import prompt_answers
from turnkeep.server.event_stream import get_stopped_turn_result, stream_turn_progress
from turnkeep.server.question_views import reject_if_decided_by_another, reject_own_request
from turnkeep.server.responses import (
    KEEP_ALIVE,
    ApiError,
    EventStreamResponse,
    Problem,
    build_json_response,
    cancel_on_disconnect,
    encode_event,
    encode_events,
)
from turnkeep.server.routing import ApiRequest, OperationRegistry, OwnerQuery
from turnkeep.server.views import LiveEvent, TurnView, build_turn_view

routes = OperationRegistry()


class StrictBody(Struct, forbid_unknown_fields=True):
    """A request body that rejects unknown fields.

    Otherwise an approval with a misspelt `args` would approve the model's original arguments.
    """


class NewMessage(StrictBody):
    """A user message, with the options of `Conversation.run`. Only an admin may set `context`."""

    text: str = ""
    media: list[Media] = []
    unattended: bool = False
    allowed_tools: list[str] | None = None
    supersede: bool = False
    untrusted: bool = False
    context: Any = None


class Approval(StrictBody, tag="approve"):
    """Approve a call. If `args` is given, it replaces the model's arguments.

    `vouch_for` has the items of the question's `taint` that the approver declares safe.
    """

    id: str
    args: dict[str, Any] | None = None
    reason: str = ""
    vouch_for: tuple[str, ...] = ()

    def to_decision(self, principal_name: str) -> decisions.Decision:
        return decisions.Approve(
            self.id, self.args, reason=self.reason, vouch_for=self.vouch_for, by=principal_name
        )


class Denial(StrictBody, tag="deny"):
    """Deny a call. The model reads `reason`."""

    id: str
    reason: str = ""

    def to_decision(self, principal_name: str) -> decisions.Decision:
        return decisions.Deny(self.id, self.reason, by=principal_name)


class Settlement(StrictBody, tag="settle"):
    """Supply the result of a call whose outcome is unknown. The model reads `result`."""

    id: str
    result: Any
    reason: str = ""

    def to_decision(self, principal_name: str) -> decisions.Decision:
        if isinstance(self.result, str) and not self.result.strip():
            raise ApiError(422, "invalid", "`result` is blank. It must say what happened.")
        return decisions.Settle(self.id, self.result, self.reason, by=principal_name)


class Rerun(StrictBody, tag="retry"):
    """Allow a call whose outcome is unknown to run again."""

    id: str
    reason: str = ""

    def to_decision(self, principal_name: str) -> decisions.Decision:
        return decisions.RunAgain(self.id, self.reason, by=principal_name)


class Resolution(StrictBody, tag="resolve"):
    """Supply the result of a deferred call, or answer its prompt. The model reads `result`."""

    id: str
    result: Any

    def to_decision(self, principal_name: str) -> decisions.Decision:
        return decisions.Resolve(self.id, self.result, by=principal_name)


class CallFailure(StrictBody, tag="fail"):
    """Report that a deferred call failed and had no effect. The model reads `message`."""

    id: str
    message: str

    def to_decision(self, principal_name: str) -> decisions.Decision:
        return decisions.Fail(self.id, self.message, by=principal_name)


NewDecision = Approval | Denial | Settlement | Rerun | Resolution | CallFailure


class Accepted(Struct, tag=True, omit_defaults=True):
    """The request is recorded durably, and the turn continues even if the connection closes."""

    conversation_id: str
    turn_id: str | None = None


class Cancellation(Struct):
    """The result of a cancel request. `cancelled` is false if no turn was open."""

    cancelled: bool


# `Accepted` comes first. Batches of live events follow, or None while idle, and last the result.
type TurnProgress = AsyncGenerator[Accepted | list[Event] | TurnResult[Any] | None]

WaitQuery = Annotated[bool, Query(description="Respond only when the turn has paused or ended.")]
IdempotencyKeyHeader = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=MAX_NAME_LENGTH,
        description="Repeating a message with the same key returns the same turn.",
    ),
]


async def submit_message(
    request: ApiRequest,
    conversation: AnyConversation,
    prompt: Prompt,
    options: RunOptions[Any],
    *,
    follow: bool = True,
) -> TurnProgress:
    """Record `prompt` and yield `Accepted`. If `follow`, then yield the turn's progress."""
    options.setdefault("context", request.principal.context)
    options["by"] = request.principal.name
    if not follow:
        yield Accepted(
            conversation.id, await request.dispatcher.send_message(conversation, prompt, **options)
        )
        return
    async with request.backend.open_subscription(conversation, request.principal) as updates:
        # A repeated key can name a turn that has stopped. Live events would be another turn's.
        existing_result = None
        if key := options.get("key"):
            with suppress(ConversationNotFound):
                existing_result = await conversation.result(key=key)
        turn_id = await request.dispatcher.send_message(conversation, prompt, **options)
        yield Accepted(conversation.id, turn_id)
        if existing_result:
            yield existing_result
            return
        async for item in stream_turn_progress(
            conversation, updates, request.can_view_internals, turn_id
        ):
            yield item


async def _authorize_decisions(
    request: ApiRequest, conversation: AnyConversation, new_decisions: Sequence[NewDecision]
) -> list[decisions.Decision]:
    """Return `new_decisions` as the principal's, or raise `ApiError` if one is not allowed.

    The answer to a prompt is a user message, so it requires `send` and passes the prompt hooks.
    The result of a call that runs in the user's front end also requires `send`.
    """
    attributed = [decision.to_decision(request.principal.name) for decision in new_decisions]
    answers = {}
    for index, decision in enumerate(attributed):
        is_from_user = False
        if isinstance(decision, decisions.Resolve | decisions.Fail):
            if deferral := await prompt_answers.find_deferral(conversation, decision.id):
                is_from_user = bool(deferral.prompt) or deferral.is_client
                if deferral.prompt:
                    answers[index] = decision
        request.authorize_owner("send" if is_from_user else "decide", conversation.owner or "")
        if not is_from_user:
            await reject_own_request(conversation, decision.id, request.principal)
    for index, answer in answers.items():
        await check_agent(request, conversation)
        attributed[index] = await prompt_answers.apply_prompt_hooks(conversation, answer)
    return attributed


async def submit_decisions(
    request: ApiRequest,
    conversation: AnyConversation,
    new_decisions: Sequence[NewDecision],
    *,
    follow: bool = True,
) -> TurnProgress:
    """Authorize and record `new_decisions`, and yield `Accepted`.

    If `follow`, then yield the turn's progress.
    """
    attributed_decisions = await _authorize_decisions(request, conversation, new_decisions)
    if not follow:
        await request.dispatcher.record_decisions(conversation, *attributed_decisions)
        yield Accepted(conversation.id)
        return
    async with request.backend.open_subscription(conversation, request.principal) as updates:
        turn_id = await conversation.turn_that_asked(new_decisions[0].id)
        get_result = partial(get_stopped_turn_result, conversation, turn_id, attributed_decisions)
        # There is already a result if these decisions are repeats, or name an expired wait.
        was_stopped = await get_result() is not None
        await request.dispatcher.record_decisions(conversation, *attributed_decisions)
        yield Accepted(conversation.id, turn_id)
        if was_stopped and (existing_result := await get_result()):
            yield existing_result
            return
        async for item in stream_turn_progress(
            conversation, updates, request.can_view_internals, turn_id, attributed_decisions
        ):
            yield item


async def _submit_first_decision(
    request: ApiRequest, conversation: AnyConversation, decision: NewDecision, *, follow: bool
) -> TurnProgress:
    """Like `submit_decisions`, but another person's earlier decision is an error even if equal."""
    is_vote = isinstance(decision, Approval) and decision.args is None
    reject_if_lost = partial(
        reject_if_decided_by_another, conversation, decision.id, request.principal, is_vote=is_vote
    )
    submission = submit_decisions(request, conversation, [decision], follow=follow)
    async with aclosing(submission) as progress:
        try:
            accepted = await anext(progress)
        except DecisionError:
            await reject_if_lost()
            raise
        await reject_if_lost()
        yield accepted
        async for item in progress:
            yield item


async def _submit_resume(
    request: ApiRequest, conversation: AnyConversation, *, follow: bool
) -> TurnProgress:
    """Resume the last turn and yield `Accepted`. If `follow`, then yield the turn's progress."""
    if not follow:
        await request.dispatcher.resume_turn(conversation)
        yield Accepted(conversation.id)
        return
    async with request.backend.open_subscription(conversation, request.principal) as updates:
        await request.dispatcher.resume_turn(conversation)
        async with conversation.cache_entry.open_reader() as journal:
            turn = journal.state.root.turn
        yield Accepted(conversation.id, turn.started.id if turn else None)
        if turn is None:
            return
        if result := await get_stopped_turn_result(conversation, turn.started.id, ()):
            yield result
            return
        async for item in stream_turn_progress(
            conversation, updates, request.can_view_internals, turn.started.id
        ):
            yield item


async def check_agent(request: ApiRequest, conversation: AnyConversation) -> None:
    """Raise a 409 `ApiError` if the last turn of `conversation` belongs to another agent."""
    summary = await conversation.summary()
    if summary and summary.agent not in ("", request.agent.name):
        message = f"This turn belongs to agent {summary.agent!r}. Use the service of that agent."
        raise ApiError(409, "other_agent", message)


def _accepts_event_stream(request: ApiRequest) -> bool:
    return "text/event-stream" in request.headers.get("accept", "")


async def _build_turn_response(request: ApiRequest, progress: TurnProgress) -> Response:
    """Return `progress` as an event stream if the client accepts one.

    Otherwise return the turn's result, or `Accepted` with status 202 if `progress` has no result.
    """

    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async with aclosing(progress):
            async for item in progress:
                if isinstance(item, TurnResult):
                    yield encode_event(build_turn_view(item, request.can_view_internals))
                elif isinstance(item, list):
                    yield encode_events(item)
                else:
                    yield KEEP_ALIVE if item is None else encode_event(item)

    if _accepts_event_stream(request):
        return await EventStreamResponse.from_chunks(iterate_chunks())
    accepted = await anext(progress)
    result = None
    async with aclosing(progress), cancel_on_disconnect(request.receive):
        async for item in progress:
            if isinstance(item, TurnResult):
                result = item
    if result:
        return build_json_response(build_turn_view(result, request.can_view_internals))
    return build_json_response(accepted, 202)


_TURN_RESPONSE_TYPES = {200: TurnView, 202: Accepted}
_TURN_EVENT_TYPE = Accepted | LiveEvent | TurnView | Problem


@routes.add_operation(
    "POST",
    "/conversations/{id:path}/messages",
    _TURN_RESPONSE_TYPES,
    request_type=NewMessage,
    event_type=_TURN_EVENT_TYPE,
)
async def send_message(
    request: ApiRequest,
    id: str,
    owner: OwnerQuery = None,
    wait: WaitQuery = False,
    key: IdempotencyKeyHeader = None,
) -> Response:
    """Start a turn, creating the conversation if it does not exist.

    If the last turn waits for its user's answer, the message is that answer instead.

    With `Accept: text/event-stream`, the response is a stream of `Accepted`, the turn's live
    events, and `TurnFinished`.
    """
    conversation = request.authorize_conversation("send", id, owner)
    message = await request.parse_body(NewMessage)
    options: RunOptions[Any] = {
        "key": key,
        "unattended": message.unattended,
        "allowed_tools": message.allowed_tools,
        "supersede": message.supersede,
        "untrusted": message.untrusted,
    }
    if message.context is not None:
        request.require_store_admin("Tools trust `context`, so setting it")
        options["context"] = message.context
    if message.supersede:  # superseding cancels the open turn
        await check_agent(request, conversation)
    prompt: Prompt = message.text  # A workflow would take a list of one string for its input.
    if message.media:
        prompt = [message.text, *message.media] if message.text else message.media
    follow = wait or _accepts_event_stream(request)
    return await _build_turn_response(
        request, submit_message(request, conversation, prompt, options, follow=follow)
    )


@routes.add_operation(
    "POST",
    "/conversations",
    _TURN_RESPONSE_TYPES,
    request_type=NewMessage,
    event_type=_TURN_EVENT_TYPE,
)
async def start_conversation(
    request: ApiRequest,
    owner: OwnerQuery = None,
    wait: WaitQuery = False,
    key: IdempotencyKeyHeader = None,
) -> Response:
    """Send the first message of a conversation whose id the service generates."""
    id = generate_id("chat") if key is None else derive_conversation_id(request.agent.name, key)
    return await send_message(request, id, owner, wait, key)


@routes.add_operation(
    "POST",
    "/conversations/{id:path}/decisions",
    _TURN_RESPONSE_TYPES,
    request_type=NewDecision,
    event_type=_TURN_EVENT_TYPE,
    operation_id="decide",
)
async def decide_question(
    request: ApiRequest, id: str, owner: OwnerQuery = None, wait: WaitQuery = False
) -> Response:
    """Approve or deny a call, settle or retry an unknown outcome, or end a deferred call's wait.

    The first decision wins, except that a call can need approvals from several principals. Any
    later principal gets status 409, with a message that says who decided and what.
    """
    conversation = request.authorize_conversation("read", id, owner)
    body_type: Any = NewDecision
    decision = await request.parse_body(body_type)
    follow = wait or _accepts_event_stream(request)
    return await _build_turn_response(
        request, _submit_first_decision(request, conversation, decision, follow=follow)
    )


@routes.add_operation(
    "POST",
    "/conversations/{id:path}/resume",
    _TURN_RESPONSE_TYPES,
    event_type=_TURN_EVENT_TYPE,
    operation_id="resume",
)
async def resume_turn(
    request: ApiRequest, id: str, owner: OwnerQuery = None, wait: WaitQuery = False
) -> Response:
    """Retry a turn that failed, or that the inbox lists as stalled."""
    conversation = request.authorize_conversation("send", id, owner)
    await check_agent(request, conversation)
    follow = wait or _accepts_event_stream(request)
    return await _build_turn_response(request, _submit_resume(request, conversation, follow=follow))


@routes.add_operation(
    "POST", "/conversations/{id:path}/cancel", {200: Cancellation}, operation_id="cancel"
)
async def cancel_turn(request: ApiRequest, id: str, owner: OwnerQuery = None) -> Response:
    """Cancel the open turn, in whichever process it runs."""
    conversation = request.authorize_conversation("send", id, owner)
    if await conversation.summary() is None:
        raise ConversationNotFound(id)
    await check_agent(request, conversation)
    return build_json_response(Cancellation(await request.dispatcher.cancel_turn(conversation)))
