"""The state that the routes of a `Service` share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from turnkeep.dispatch.base import AnyConversation, Dispatcher, configure_for_service
from turnkeep.runtime.agent import Agent
from turnkeep.server.access import OPERATOR, Principal
from turnkeep.server.chat_reader import ChatReaderCache
from turnkeep.server.event_stream import StreamCheckpointCache
from turnkeep.server.responses import ApiError
from turnkeep.server.timeline.reader import TimelineCache
from turnkeep.stores.pubsub import Subscription

DispatcherFactory = Callable[[Agent[Any, Any]], Dispatcher]
"""A function that builds the dispatcher that runs an agent's turns in the background."""


class Backend:
    """Holds a service's agent, signing key and dispatcher, and limits its open streams."""

    def __init__(
        self,
        agent: Agent[Any, Any],
        dispatcher_factory: DispatcherFactory,
        max_body_bytes: int,
        max_streams: int,
        client_context: str,
        show_reasoning: bool,
    ) -> None:
        self.agent = configure_for_service(agent)
        assert self.agent.spec.signing_key
        self.signing_key = self.agent.spec.signing_key
        self.max_body_bytes = max_body_bytes
        self.max_streams = max_streams
        self.client_context = client_context
        self.show_reasoning = show_reasoning
        self.chat_readers = ChatReaderCache()
        self.stream_checkpoints = StreamCheckpointCache()
        self.timelines = TimelineCache()
        self.agent.store.news.enable_live_runs()
        self._dispatcher_factory = dispatcher_factory
        self._start_task: asyncio.Task[Dispatcher] | None = None
        self._stream_count = 0
        self._stream_counts_by_principal: Counter[str] = Counter()
        self._is_drained = False

    async def get_dispatcher(self) -> Dispatcher:
        """Return the dispatcher, starting it on first use or after a failed start.

        It starts on demand because a mounted application's lifespan does not run.
        """
        task = self._start_task
        has_failed = task and task.done() and (task.cancelled() or task.exception())
        if task is None or has_failed or task.get_loop().is_closed():
            task = self._start_task = asyncio.create_task(self._start_dispatcher())
        return task.result() if task.done() else await asyncio.shield(task)

    async def _start_dispatcher(self) -> Dispatcher:
        dispatcher = self._dispatcher_factory(self.agent)
        await dispatcher.start()
        return dispatcher

    @asynccontextmanager
    async def manage_lifespan(self) -> AsyncIterator[None]:
        """Start the dispatcher on entry. On exit, drain it and close the agent."""
        await self.get_dispatcher()
        try:
            yield
        finally:
            await self.drain_dispatcher()
            self._start_task = None
            self._is_drained = False
            await self.agent.aclose()

    async def drain_dispatcher(self) -> None:
        """Give running turns time to pause or end, then close the open streams."""
        if not self._is_drained:
            self._is_drained = True
            await (await self.get_dispatcher()).aclose()

    @asynccontextmanager
    async def open_subscription(
        self, conversation: AnyConversation, principal: Principal
    ) -> AsyncIterator[Subscription]:
        """Subscribe to `conversation`, counting the subscription against `max_streams`.

        A principal can use half of the streams that the others leave free. `OPERATOR` can use all
        of them, because a service with a single token has no other principal.
        """
        dispatcher = await self.get_dispatcher()
        if self._is_drained:
            raise ApiError(503, "stopping", "The service is shutting down. Retry shortly.")
        name = principal.name
        open_count = self._stream_counts_by_principal[name]
        free_count = self.max_streams - self._stream_count
        if free_count <= 0:
            message = f"The limit of {self.max_streams} open streams is reached. Retry later."
            raise ApiError(429, "streams", message)
        if open_count >= free_count and principal is not OPERATOR:
            message = f"You have reached your limit of {open_count} open streams. Close one first."
            raise ApiError(429, "streams", message)
        self._stream_count += 1
        self._stream_counts_by_principal[name] += 1
        try:
            async with dispatcher.subscribe_to_updates(conversation) as subscription:
                yield subscription
        finally:
            self._stream_count -= 1
            self._stream_counts_by_principal[name] -= 1
            if not self._stream_counts_by_principal[name]:
                del self._stream_counts_by_principal[name]
