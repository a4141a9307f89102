"""Publishes live updates about a conversation to its subscribers. Updates are not durable."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Self

from msgspec import Struct

from turnkeep._internal.event_loops import is_running_loop
from turnkeep._internal.forks import create_fork_safe_lock, register_child_reset
from turnkeep.events import Event
lazy from turnkeep.stores.live_output import LiveRun

# A conversation's owner and id.
type Topic = tuple[str, str]

MAX_BUFFERED_UPDATES = 4096
IDLE_TIMEOUT_SECONDS = 5.0
_MAX_LIVE_RUNS = 5000


# The tags are part of the PostgreSQL notification format, which other versions also read.
class JournalAppended(Struct, frozen=True, tag="Grew"):
    """The journal is durable up to `position`.

    A `position` of None means that updates may have been missed, so the subscriber should read
    the journal to its end. It is sent after a buffer overflow, and after `IDLE_TIMEOUT_SECONDS`
    without an update.
    """

    position: int | None = None


class RunEnded(Struct, frozen=True, tag="Rested"):
    """A dispatcher stopped running the turn. Its result is stored, unless `error` says why not."""

    error: str = ""


type Update = Event | JournalAppended | RunEnded


class UpdateBroker:
    """Delivers a conversation's live updates to its subscriptions. Publishing never blocks."""

    def __init__(self) -> None:
        self._lock = create_fork_safe_lock()
        self._subscriptions: dict[Topic, tuple[Subscription, ...]] = {}
        self._live_runs: dict[Topic, LiveRun] | None = None
        register_child_reset(self, UpdateBroker._discard_subscriptions)

    def _discard_subscriptions(self) -> None:
        """In a forked child, forget the parent's subscriptions, which nothing reads here."""
        self._subscriptions = {}

    def publish_append(self, topic: Topic, position: int) -> None:
        """Publish that the journal of `topic` is durable up to `position`."""
        self.publish_update(topic, JournalAppended(position))

    def publish_update(self, topic: Topic, update: Update) -> None:
        """Send `update` to the subscribers of `topic`. A subclass may reach other processes too."""
        self.deliver_locally(topic, update)

    def enable_live_runs(self) -> None:
        """Keep what each run streams from now on, for `get_live_run`."""
        self._live_runs = self._live_runs or {}

    def get_live_run(self, topic: Topic) -> LiveRun | None:
        """Return the unrecorded output and the last error of `topic`, or None if it has neither."""
        return self._live_runs.get(topic) if self._live_runs else None

    def _update_live_run(
        self, runs: dict[Topic, LiveRun], topic: Topic, update: Update, is_remote: bool
    ) -> None:
        """Apply `update` to the run of `topic` in `runs`, which holds only runs with content."""
        run = runs.get(topic)
        if isinstance(update, JournalAppended):
            if run and update.position:
                run.apply_commit()
                if not run.outputs:
                    runs.pop(topic, None)
        elif isinstance(update, RunEnded) and not update.error:
            if run and not run.error:
                runs.pop(topic, None)
        else:
            if run is None:
                run = runs[topic] = LiveRun()
                if len(runs) > _MAX_LIVE_RUNS:
                    runs.pop(next(iter(runs.copy())), None)
            if isinstance(update, RunEnded):
                runs[topic] = LiveRun(error=update.error)
            else:
                run.apply_event(update, is_remote)

    def deliver_locally(self, topic: Topic, update: Update, *, is_remote: bool = False) -> None:
        """Enqueue `update` for the subscriptions to `topic` in this process.

        `is_remote` says that another process published it.
        """
        if self._live_runs is not None:
            self._update_live_run(self._live_runs, topic, update, is_remote)
        for subscription in self._subscriptions.get(topic, ()):
            subscription.enqueue_update(update)

    def list_subscribed_topics(self) -> list[Topic]:
        """Return the topics that have at least one subscription in this process."""
        with self._lock:
            return list(self._subscriptions)

    async def add_subscription(self, subscription: Subscription) -> None:
        """Register `subscription`, which receives every update published after this returns."""
        with self._lock:
            existing = self._subscriptions.get(subscription.topic, ())
            self._subscriptions[subscription.topic] = (*existing, subscription)

    def remove_subscription(self, subscription: Subscription) -> None:
        """Stop delivering updates to `subscription`, if it is registered."""
        with self._lock:
            existing = self._subscriptions.get(subscription.topic, ())
            if remaining := tuple(other for other in existing if other is not subscription):
                self._subscriptions[subscription.topic] = remaining
            else:
                self._subscriptions.pop(subscription.topic, None)


class Subscription:
    """An async iterator over the updates that `broker` publishes for `topic`, in order.

    It receives updates within `async with`. Enter it before reading the journal, so that no
    append is missed. When `MAX_BUFFERED_UPDATES` are unread, they are replaced by one
    `JournalAppended(None)`.
    """

    def __init__(self, broker: UpdateBroker, topic: Topic) -> None:
        self.topic = topic
        self._broker = broker
        self._loop = asyncio.get_running_loop()
        self._updates: deque[Update] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._is_closed = False

    async def __aenter__(self) -> Self:
        try:
            await self._broker.add_subscription(self)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Unsubscribe. The iteration ends after the buffered updates have been read."""
        self._is_closed = True
        self._broker.remove_subscription(self)
        self._wake_reader()

    def enqueue_update(self, update: Update) -> None:
        """Add `update` to the buffer. Any thread may call this."""
        if not is_running_loop(self._loop):
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self.enqueue_update, update)
            return
        if len(self._updates) >= MAX_BUFFERED_UPDATES:
            self._updates.clear()
            self._updates.append(JournalAppended())
        self._updates.append(update)
        self._wake_reader()

    def drain_events(self) -> list[Event]:
        """Remove and return the consecutive events at the front of the buffer, without waiting."""
        updates = self._updates
        events = []
        while updates and isinstance(event := updates[0], Event):
            events.append(event)
            updates.popleft()
        return events

    def drain_updates(self) -> list[Update]:
        """Remove and return all buffered updates, without waiting."""
        updates = list(self._updates)
        self._updates.clear()
        return updates

    def _wake_reader(self) -> None:
        """Resume the task that is waiting in `__anext__`, if there is one."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        if not (self._updates or self._is_closed):
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(IDLE_TIMEOUT_SECONDS, self._wake_reader)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if self._updates:
            return self._updates.popleft()
        if self._is_closed:
            raise StopAsyncIteration
        return JournalAppended()
