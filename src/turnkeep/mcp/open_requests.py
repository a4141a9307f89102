"""The requests that await a response on one connection, and the elicitations that belong to them.

Before protocol revision 2026-07-28, a server elicits input with a request of its own, which does
not name the call that it is for. Conversations share a connection, so the call must be established.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mcp_types as types

log = logging.getLogger("turnkeep.mcp")

type Elicitation = tuple[types.ElicitRequestParams, asyncio.Future[types.ElicitResult]]

# Over streamable HTTP, the SDK handles what arrives on a request's stream in the sender's context.
_current_request: ContextVar[OpenRequest | None] = ContextVar("mcp_request", default=None)


class OpenRequest:
    """A request that a conversation of the tenant `owner` sends.

    Attributes:
        elicitations: What the server asks during the request, each with a future for its answer.
        has_elicited: Whether the server has asked anything, which proves that it began the work.
        is_held: Whether the turn has paused until the user answers.
        is_abandoned: Whether it ended without a response from the server.
    """

    def __init__(self, owner: str | None) -> None:
        self.owner = owner
        self.elicitations: asyncio.Queue[Elicitation] = asyncio.Queue()
        self.has_elicited = False
        self.is_held = False
        self.is_abandoned = False


class OpenRequests:
    """The open requests to the server `server_name` on one connection.

    A request is abandoned if it is cancelled, or raises an error that satisfies
    `is_transport_error`. The server may still be working on it, and can still elicit for it.
    """

    def __init__(self, server_name: str, is_transport_error: Callable[[Exception], bool]) -> None:
        self._server_name = server_name
        self._is_transport_error = is_transport_error
        self._abandoned_owners: set[str | None] = set()
        self._ended_futures: dict[OpenRequest, asyncio.Future[None]] = {}
        self._is_attributing = False

    @property
    def has_running_request(self) -> bool:
        """Whether the server is working on a request, as opposed to waiting for a user."""
        return any(not request.is_held for request in self._ended_futures)

    @property
    def has_held_request(self) -> bool:
        """Whether the server is waiting for a user's answer."""
        return any(request.is_held for request in self._ended_futures)

    @contextmanager
    def track_request(self, request: OpenRequest) -> Iterator[None]:
        """Count `request` as open for the duration of the block that sends it."""
        self._ended_futures[request] = asyncio.get_running_loop().create_future()
        token = _current_request.set(request)
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) or self._is_transport_error(error):
                request.is_abandoned = True
                self._abandoned_owners.add(request.owner)
            raise
        finally:
            _current_request.reset(token)
            self._ended_futures.pop(request).set_result(None)

    async def handle_elicitation(
        self, context: Any, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Pass `params` to the request that it belongs to, and return the user's answer."""
        request = _current_request.get() or await self._find_eliciting_request()
        if request is None or request not in self._ended_futures:
            message = "The elicitation cannot be attributed to a single open tool call."
            log.warning("The MCP server %r asked for input. %s", self._server_name, message)
            return types.ErrorData(code=types.INVALID_REQUEST, message=message)
        answer: asyncio.Future[types.ElicitResult] = asyncio.get_running_loop().create_future()
        request.has_elicited = True
        request.elicitations.put_nowait((params, answer))
        futures: list[asyncio.Future[Any]] = [answer, self._ended_futures[request]]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else types.ElicitResult(action="cancel")

    async def _find_eliciting_request(self) -> OpenRequest | None:
        """Return the only request that can have elicited, or None if there is no such request.

        That request normally cannot end before it has the answer, so this waits for the others to
        end. A server can stop waiting without saying so, so no request of another tenant is ever
        eliminated in that way.
        """
        requests = [*self._ended_futures]
        if len(self._abandoned_owners.union(request.owner for request in requests)) > 1:
            return None
        candidates = [request for request in requests if not request.is_held] or requests
        if len(candidates) > 1:
            if self._is_attributing:  # Two of them may have elicited, and then neither would end.
                return None
            self._is_attributing = True
            try:
                while len(candidates) > 1:
                    futures = [self._ended_futures[request] for request in candidates]
                    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
                    if any(request.is_abandoned for request in candidates):
                        return None
                    candidates = [item for item in candidates if item in self._ended_futures]
            finally:
                self._is_attributing = False
        return candidates[0] if candidates else None
