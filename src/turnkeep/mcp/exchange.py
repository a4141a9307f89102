"""The requests of one tool call, from the first to the result, and the forms in between.

From protocol revision 2026-07-28, a server that needs input ends the request, and the client sends
another with the answer, so any process can continue the call. An earlier server keeps the request
open, so this process holds it while the turn is paused.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import Any

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError

from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.json_codec import canonicalize_json, encode_json
from turnkeep.errors import OutcomeUnknown, ToolError, UsageError
from turnkeep.mcp.link import ReconnectingClient
from turnkeep.mcp.open_requests import OpenRequest
from turnkeep.mcp.responses import InputRequired
from turnkeep.tools.forms import AnsweredToolContext, FormRequest
from turnkeep.tools.types import ToolContext, ToolOutput

log = logging.getLogger("turnkeep.mcp")

# Called with the SDK's client and, to continue a request, `input_responses` and `request_state`.
type Operation = Callable[..., Awaitable[ToolOutput]]
type _Json = dict[str, Any]

_MAX_FORMS_PER_CALL = 50
_HOLD_SECONDS = 3600
_HOLD_GRACE_SECONDS = 60  # A worker that resumes the turn at its deadline still finds the request.
_CANCELLED: _Json = {"action": "cancel"}

# By process id and hold id, so that a forked child never uses a request of its parent.
_held_requests: dict[tuple[int, str], _SentRequest] = {}


class _Round(msgspec.Struct):
    """The unasked elicitations with which a server ended a request, and the answers, by key."""

    elicitations: dict[str, _Json]
    request_state: str | None = None
    responses: dict[str, _Json] = {}
    is_rejection: bool = False  # They came in an error, so the request is repeated without answers.


class _Continuation(msgspec.Struct):
    """What the journal records with a form, so that the call can continue.

    Attributes:
        answers: The digest and the answer of each earlier elicitation of the call.
        args_digest: The digest of the arguments that the server received.
        digest: The digest of the form's elicitation. Only the redacted prompt has its message.
        defaults: The default of each field that has one, or None if the form presents a URL.
        round: The round of the elicitation, if the server ended its request.
        response_key: The key of the elicitation in `round`.
        hold_id: The id of the request that this process holds, if the server kept it open.
    """

    answers: list[tuple[str, _Json]]
    args_digest: str
    digest: str
    defaults: _Json | None
    round: _Round | None = None
    response_key: str = ""
    hold_id: str = ""


class _SentRequest:
    """A request whose `task` awaits the response, and the future for its current elicitation."""

    answer: asyncio.Future[types.ElicitResult]
    expiry: asyncio.TimerHandle

    def __init__(self, request: OpenRequest, task: asyncio.Task[ToolOutput]) -> None:
        self.request = request
        self.task = task
        # Nobody awaits a held request that is abandoned, so its exception is retrieved here.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())


class _ExchangeLost(Exception):
    """The server no longer has the request that an answer is for."""


class CallExchange:
    """One attempt of a call of `operation` with `args`. Its coroutines use the background loop."""

    def __init__(
        self,
        client: ReconnectingClient,
        operation: Operation,
        context: ToolContext,
        *,
        tool_name: str,
        args: _Json,
        is_read: bool,
    ) -> None:
        self._client = client
        self._operation = operation
        self._context = context
        self._tool_name = tool_name
        self._args = args
        self._is_read = is_read
        self._answers: list[tuple[str, _Json]] = []
        self._reusable_answers: list[tuple[str, _Json]] = []

    async def run_attempt(self) -> ToolOutput | FormRequest:
        """Start or continue the call, and return its result or the next form for the user.

        A call that has to start over reuses the user's answer to each identical elicitation.

        Raises:
            OutcomeUnknown: A write began, and cannot be continued.
        """
        context = self._context
        if isinstance(context, AnsweredToolContext):
            continuation = msgspec.convert(context.answer.continuation, _Continuation)
            response = _build_response(continuation.defaults, context)
            self._answers = [*continuation.answers, (continuation.digest, response)]
            if not context.is_rerun:
                try:
                    return await self._continue_call(continuation, response)
                except _ExchangeLost as error:
                    if context.effect == "write":
                        raise OutcomeUnknown(
                            f"The MCP server {self._client.name!r} began {self._tool_name} and "
                            f"asked for input, but {error}. A retry starts the call again, with "
                            "the same answers."
                        ) from None
            self._reusable_answers, self._answers = self._answers, []
        return await self._wait_for_result(self._send_request(self._operation))

    async def _continue_call(
        self, continuation: _Continuation, response: _Json
    ) -> ToolOutput | FormRequest:
        """Give the server `response`. Raises `_ExchangeLost` if it can no longer take it."""
        if sent := _held_requests.pop((os.getpid(), continuation.hold_id), None):
            sent.expiry.cancel()
            sent.request.is_held = False
        if continuation.args_digest != _compute_digest(self._args):
            if sent:
                sent.task.cancel()
            raise _ExchangeLost("the arguments have changed since")
        if round := continuation.round:
            round.responses[continuation.response_key] = response
            return await self._complete_round(round, may_be_stale=True)
        if sent is None:
            raise _ExchangeLost("the request that waited for the answer has ended")
        if sent.task.done() and (sent.task.cancelled() or sent.task.exception()):
            raise _ExchangeLost("the request failed before the answer arrived")
        sent.answer.set_result(types.ElicitResult.model_validate(response))
        return await self._wait_for_result(sent)

    def _send_request(self, operation: Operation) -> _SentRequest:
        """Send `operation` in a task of its own, which can outlive this attempt."""
        request = OpenRequest(self._context.owner)
        sending = self._client.send_request(
            operation, request, self._tool_name, is_read=self._is_read
        )
        return _SentRequest(request, asyncio.create_task(sending))

    async def _wait_for_result(
        self, sent: _SentRequest, *, is_answer: bool = False, may_be_stale: bool = False
    ) -> ToolOutput | FormRequest:
        """Return the result of `sent`, or a form for what the server elicits.

        With `is_answer`, raises `_ExchangeLost` if `sent` does not reach the server. With
        `may_be_stale`, raises it if the server rejects the parameters.
        """
        try:
            while elicitation := await _wait_for_elicitation(sent):
                if response := self._find_response(elicitation):
                    sent.answer.set_result(types.ElicitResult.model_validate(response))
                else:
                    return self._hold_request(sent, elicitation)
        except BaseException:
            sent.task.cancel()
            raise
        try:
            return sent.task.result()
        except InputRequired as required:
            round = _Round(required.elicitations, required.request_state)
        except ToolError as error:
            if is_answer and not self._is_read:  # The call's first request did reach the server.
                raise _ExchangeLost(f"the answer did not reach it ({error})") from None
            raise
        except MCPError as error:
            if may_be_stale and error.code == types.INVALID_PARAMS:
                raise _ExchangeLost(f"it no longer accepts the answer ({error})") from None
            if not (elicitations := _get_required_url_elicitations(error)):
                return ToolOutput(f"Error: {error}", failed=True)
            round = _Round(elicitations, is_rejection=True)
        return await self._complete_round(round)

    async def _complete_round(
        self, round: _Round, *, may_be_stale: bool = False
    ) -> ToolOutput | FormRequest:
        """Return a form for the next elicitation of `round`, or send the request with the answers.

        `may_be_stale` says that the turn has paused since the server issued its `request_state`.
        """
        for key in [*round.elicitations]:
            elicitation = round.elicitations.pop(key)
            if not (response := self._find_response(elicitation)):
                return self._build_form(elicitation, round=round, response_key=key)
            round.responses[key] = response
        is_accepted = all(item["action"] == "accept" for item in round.responses.values())
        declined_result = ToolOutput("Error: the user did not give the input.", failed=True)
        if round.is_rejection:
            if not is_accepted:
                return declined_result
            return await self._wait_for_result(self._send_request(self._operation))
        responses = {
            key: types.ElicitResult.model_validate(item) for key, item in round.responses.items()
        }
        operation = partial(
            self._operation, input_responses=responses, request_state=round.request_state
        )
        try:
            return await self._wait_for_result(
                self._send_request(operation),
                is_answer=may_be_stale,
                may_be_stale=may_be_stale and bool(round.request_state),
            )
        except _ExchangeLost:
            if is_accepted:
                raise
            return declined_result

    def _find_response(self, elicitation: _Json) -> _Json | None:
        """Return the response to `elicitation` if it needs no user, and otherwise None."""
        if len(self._answers) >= _MAX_FORMS_PER_CALL:
            raise OutcomeUnknown(
                f"The MCP server {self._client.name!r} asked for input over "
                f"{_MAX_FORMS_PER_CALL} times during {self._tool_name}."
            )
        digest = _compute_elicitation_digest(elicitation)
        for answer in self._reusable_answers:
            if answer[0] == digest:
                self._reusable_answers.remove(answer)
                self._answers.append(answer)
                return answer[1]
        try:
            self._build_form(elicitation)
        except UsageError as error:
            log.warning("The MCP server %r sent an invalid form: %s", self._client.name, error)
            self._answers.append((digest, _CANCELLED))
            return _CANCELLED
        return None

    def _hold_request(self, sent: _SentRequest, elicitation: _Json) -> FormRequest:
        """Keep `sent` open for up to `_HOLD_SECONDS`, and return the form for `elicitation`."""
        hold_id = generate_id("hold")
        key = (os.getpid(), hold_id)
        _held_requests[key] = sent
        sent.request.is_held = True
        sent.expiry = asyncio.get_running_loop().call_later(
            _HOLD_SECONDS + _HOLD_GRACE_SECONDS, lambda: _held_requests.pop(key).task.cancel()
        )
        return self._build_form(elicitation, hold_id=hold_id)

    def _build_form(self, elicitation: _Json, **continuation_fields: Any) -> FormRequest:
        """Return the form for `elicitation`. Raises `UsageError` if its schema is invalid."""
        message = f"The MCP server {self._client.name!r} asks: {elicitation.get('message', '')}"
        schema = elicitation.get("requestedSchema") or {}
        if is_url := elicitation.get("mode") == "url":
            message += f"\nIf you trust this address, finish the step there: {elicitation['url']}"
            schema = {}
        # A field with a default can be left out, as in a form that shows the default.
        defaults = _get_defaults(schema)
        required = [name for name in schema.get("required", ()) if name not in defaults]
        continuation = _Continuation(
            self._answers,
            _compute_digest(self._args),
            _compute_elicitation_digest(elicitation),
            None if is_url else defaults,
            **continuation_fields,
        )
        return FormRequest(
            message,
            schema | {"required": required},
            msgspec.to_builtins(continuation),
            timeout=_HOLD_SECONDS if continuation.hold_id else None,
        )


async def _wait_for_elicitation(sent: _SentRequest) -> _Json | None:
    """Return the next elicitation of `sent` and set `sent.answer`, or None once it has ended."""
    getter = asyncio.create_task(sent.request.elicitations.get())
    try:
        await asyncio.wait([getter, sent.task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        getter.cancel()
    if sent.task.done():
        return None
    params, sent.answer = getter.result()
    return params.model_dump(mode="json", by_alias=True, exclude_none=True)


def _get_required_url_elicitations(error: MCPError) -> dict[str, _Json]:
    """Return the URL elicitations that `error` requires before a repeated request, by index."""
    if error.code != types.URL_ELICITATION_REQUIRED:
        return {}
    try:
        data = types.ElicitationRequiredErrorData.model_validate(error.data)
    except ValueError:
        return {}
    return {
        str(index): params.model_dump(mode="json", by_alias=True, exclude_none=True)
        for index, params in enumerate(data.elicitations)
    }


def _get_defaults(schema: _Json) -> _Json:
    """Return the default of each field of the form `schema` that has one."""
    return {
        name: field["default"]
        for name, field in schema.get("properties", {}).items()
        if isinstance(field, dict) and field.get("default") is not None
    }


def _build_response(defaults: _Json | None, context: AnsweredToolContext) -> _Json:
    """Return the `ElicitResult`, as JSON, for the user's answer in `context`."""
    record = context.answer.record
    if record.action != "accept" or defaults is None:
        return {"action": record.action}
    return {"action": "accept", "content": defaults | record.values}


def _compute_elicitation_digest(elicitation: _Json) -> str:
    """Return a hash of all that the user is shown of `elicitation`."""
    return _compute_digest([elicitation.get(key) for key in ("message", "requestedSchema", "url")])


def _compute_digest(value: Any) -> str:
    return sha256(encode_json(canonicalize_json(value))).hexdigest()[:32]
