"""Uses LISTEN and NOTIFY to relay updates between processes, and to signal new mail to a writer."""

import base64
import json
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from hashlib import sha256
from typing import Any

import msgspec
import psycopg

from turnkeep._internal import json_codec
from turnkeep.errors import TurnkeepError
from turnkeep.events import DelegateEvent, Event
from turnkeep.stores.postgres.connection import StoreConnection
from turnkeep.stores.postgres.database import Database
from turnkeep.stores.postgres.schema import Connection, escape_name
from turnkeep.stores.postgres.writer import Writer
from turnkeep.stores.pubsub import (
    MAX_BUFFERED_UPDATES,
    JournalAppended,
    RunEnded,
    Topic,
    Update,
    UpdateBroker,
)

_MAX_PAYLOAD_CHARS = 7900  # PostgreSQL limits a payload to 8,000 bytes.
_MAX_UPDATE_BYTES = 256_000  # A larger update is not relayed; its content is in the journal.
_BATCH_DELAY_SECONDS = 0.015
_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.25
_JOIN_TIMEOUT_SECONDS = 5.0

_SELECT_JOURNAL_STATES = """
SELECT index, records, holder
FROM unnest(%s::text[], %s::text[]) WITH ORDINALITY t(owner, id, index)
JOIN turnkeep.conversations USING (owner, id)
"""

_UPDATE_TYPES: list[type[msgspec.Struct]] = [JournalAppended, RunEnded, *Event.__subclasses__()]
_UPDATE_TYPES_BY_TAG = frozendict({cls.__struct_config__.tag: cls for cls in _UPDATE_TYPES})


class NotificationRelay:
    """Sends and receives notifications in `database`, on its own thread and connection.

    Received updates go to `broker`, and signals of new mail go to `writer`. An update that cannot
    be sent is dropped, since updates are not durable. Behind a pooler in transaction mode, where
    `LISTEN` cannot work, it polls for mail and for appends instead.
    """

    def __init__(self, database: Database, writer: Writer, broker: UpdateBroker) -> None:
        self._database = database
        self._writer = writer
        self._broker = weakref.ref(broker)
        self._outbox: deque[tuple[Topic, Update]] = deque(maxlen=16 * MAX_BUFFERED_UPDATES)
        self._listen_callbacks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_wakeup_pending = False
        self._is_stopping = False
        # The topic of each channel that is listened to. None marks this process's mail channel.
        self._channels: dict[str, Topic | None] = {}
        self._channels_by_topic: dict[Topic, str] = {}
        self._fragments: list[str] = []
        self._received_notifications: deque[psycopg.Notify] = deque()
        self._backend_pid = 0
        self._is_polling = False
        self._next_poll_time = 0.0
        # The record count and the holder of each subscribed conversation, at the last poll.
        self._journal_states: dict[Topic, tuple[int, str | None]] = {}

    @property
    def is_listening_for_mail(self) -> bool:
        """Whether the thread listens on the mail channel, which is named by the lease's token."""
        return self._writer.lease.token in self._channels

    def send_update(self, topic: Topic, update: Update) -> None:
        """Queue `update` for the subscribers of `topic` in other processes."""
        self._outbox.append((topic, update))
        self.wake_thread()

    def request_listen(self, on_listening: Callable[[], None]) -> None:
        """Make the thread listen for all subscribed topics, and then call `on_listening`.

        The callback is also called if the connection fails.
        """
        self._listen_callbacks.append(on_listening)
        self.wake_thread()

    def wake_thread(self) -> None:
        """Make the thread check its outbox and its channels, starting it if necessary."""
        if self._is_wakeup_pending:
            return
        with self._lock:
            if self._thread is None:
                self._wakeup_sender, self._wakeup_receiver = socket.socketpair()
                self._thread = threading.Thread(
                    target=self._run_with_reconnect, name="turnkeep-postgres", daemon=True
                )
                self._thread.start()
        self._is_wakeup_pending = True
        with suppress(OSError):  # The thread has stopped and closed the socket.
            self._wakeup_sender.send(b"!")

    def close(self) -> None:
        """Send the queued updates, and stop the thread."""
        self._is_stopping = True
        if self._thread:
            with suppress(OSError):
                self._wakeup_sender.send(b"!")
            if self._thread is not threading.current_thread():
                self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_with_reconnect(self) -> None:
        """Relay notifications until `close` is called, reconnecting after each failure."""
        with self._wakeup_sender, self._wakeup_receiver:
            is_reconnecting = False
            while True:
                try:
                    with closing(self._database.open_connection()) as db:
                        return self._relay_notifications(db, is_reconnecting)
                except psycopg.Error, TurnkeepError:
                    self._outbox.clear()
                    # Subscribers need not wait: they poll the journal at each idle timeout.
                    while self._listen_callbacks:
                        self._listen_callbacks.popleft()()
                    if self._is_stopping:
                        return None
                    is_reconnecting = True
                    time.sleep(_RETRY_SECONDS)

    def _relay_notifications(self, db: StoreConnection, is_reconnecting: bool) -> None:
        """Send and receive on `db` until `close` is called.

        If `is_reconnecting`, each subscriber is first notified that it may have missed updates.
        """
        self._is_polling = not self._database.supports_listen(db)
        self._backend_pid = db.fetch_backend_pid()
        if not db.is_pooled:
            db.execute("SET synchronous_commit = off")
        db.add_notify_handler(self._received_notifications.append)
        self._channels = {}
        self._fragments = []
        self._sync_channels(db)
        if is_reconnecting:
            for topic in self._channels_by_topic:
                self._deliver_locally(topic, JournalAppended())
        with selectors.DefaultSelector() as selector:
            selector.register(self._wakeup_receiver, selectors.EVENT_READ)
            selector.register(db.fileno(), selectors.EVENT_READ)
            while True:
                is_last_iteration = self._is_stopping
                self._is_wakeup_pending = False
                callbacks = [
                    self._listen_callbacks.popleft() for _ in range(len(self._listen_callbacks))
                ]
                try:
                    if callbacks or (self._writer.lease.token and not self.is_listening_for_mail):
                        self._sync_channels(db)
                finally:
                    for on_listening in callbacks:
                        on_listening()
                has_sent = self._send_outbox(db)
                while self._received_notifications:
                    self._handle_notification(db, self._received_notifications.popleft())
                if is_last_iteration:
                    return
                if has_sent:
                    time.sleep(_BATCH_DELAY_SECONDS)  # Let a burst of deltas form one batch.
                timeout = self._poll_when_due(db) if self._is_polling else None
                for selector_key, _ in selector.select(timeout):
                    if selector_key.fileobj is self._wakeup_receiver:
                        self._wakeup_receiver.recv(4096)
                    else:
                        db.execute("")  # Any query makes psycopg read the notifications.

    def _poll_when_due(self, db: Connection) -> float:
        """Deliver new mail and signal changed journals. Return the seconds to the next poll."""
        if time.monotonic() >= self._next_poll_time:
            self._writer.deliver_mail(db)
            broker = self._broker()
            topics = broker.list_subscribed_topics() if broker else []
            columns = [[escape_name(topic[index]) for topic in topics] for index in (0, 1)]
            rows = db.execute(_SELECT_JOURNAL_STATES, columns).fetchall() if topics else []
            states = {topics[index - 1]: (count, holder) for index, count, holder in rows}
            for topic in topics:
                if states.get(topic) != self._journal_states.get(topic):
                    self._deliver_locally(topic, JournalAppended())
            self._journal_states = states
            self._next_poll_time = time.monotonic() + _POLL_SECONDS
        return max(self._next_poll_time - time.monotonic(), 0)

    def _derive_channel_name(self, topic: Topic) -> str:
        """Return the channel for `topic`.

        Any database role may listen to any channel, so the name depends on the store's secret id.
        """
        digest = sha256(json_codec.encode_json([self._database.store_id, *topic])).hexdigest()
        return f"turnkeep_{digest[:40]}"

    def _sync_channels(self, db: Connection) -> None:
        """Make `db` listen to exactly the subscribed topics and this process's mail channel."""
        broker = self._broker()
        topics = broker.list_subscribed_topics() if broker else []
        self._channels_by_topic = {
            topic: self._channels_by_topic.get(topic) or self._derive_channel_name(topic)
            for topic in topics
        }
        required: dict[str, Topic | None] = {
            channel: topic for topic, channel in self._channels_by_topic.items()
        }
        if token := self._writer.lease.token:
            required[token] = None
        commands = [f"LISTEN {channel}" for channel in required.keys() - self._channels.keys()]
        commands += [f"UNLISTEN {channel}" for channel in self._channels.keys() - required.keys()]
        if commands and not self._is_polling:
            db.execute(";".join(commands), prepare=False)
        was_listening_for_mail = token in self._channels
        self._channels = required
        if token and not was_listening_for_mail:
            self._writer.deliver_mail(db)

    def _send_outbox(self, db: Connection) -> bool:
        """Send the queued updates in one statement, and return whether any were sent.

        A topic's updates are JSON lines, encoded as base64 and split into fragments. A fragment's
        payload is its offset, a space, `+` if more follow or else `.`, and its text.
        """
        lines_by_topic: dict[Topic, list[bytes]] = {}
        for _ in range(len(self._outbox)):
            topic, update = self._outbox.popleft()
            with suppress(TypeError):  # The update contains a value that is not JSON.
                if len(encoded := json_codec.encode_json(update)) <= _MAX_UPDATE_BYTES:
                    lines_by_topic.setdefault(topic, []).append(encoded)
        notifications = []
        for topic, lines in lines_by_topic.items():
            channel = self._derive_channel_name(topic)
            text = base64.b64encode(b"\n".join(lines)).decode()
            for start in range(0, len(text), _MAX_PAYLOAD_CHARS):
                end = start + _MAX_PAYLOAD_CHARS
                marker = "+" if end < len(text) else "."
                # The offset keeps fragments distinct, since PostgreSQL merges equal notifications.
                notifications.append((channel, f"{start} {marker}{text[start:end]}"))
        if notifications:
            select = "SELECT count(pg_notify(n->>0, n->>1)) FROM json_array_elements(%s::json) n"
            db.execute(select, (json_codec.encode_json_text(notifications),))
        return bool(notifications)

    def _handle_notification(self, db: Connection, notification: psycopg.Notify) -> None:
        """Deliver the mail or the updates that another connection's `notification` announces."""
        if notification.channel not in self._channels or notification.pid == self._backend_pid:
            return
        if (topic := self._channels[notification.channel]) is None:
            self._writer.deliver_mail(db)
            return
        fragment = notification.payload.partition(" ")[2]
        # One transaction's notifications arrive consecutively, so one buffer is enough.
        self._fragments.append(fragment[1:])
        if fragment.startswith("."):
            text = "".join(self._fragments)
            self._fragments = []
            for line in base64.b64decode(text).split(b"\n"):
                with suppress(ValueError, LookupError):  # Only the sender knows this type.
                    self._deliver_locally(topic, _decode_update(json.loads(line)))

    def _deliver_locally(self, topic: Topic, update: Update) -> None:
        """Pass `update` to this process's subscribers of `topic`, if the broker still exists."""
        if broker := self._broker():
            broker.deliver_locally(topic, update, is_remote=True)


def _decode_update(fields: dict[str, Any]) -> Any:
    """Return the update that the JSON object `fields` encodes."""
    update_type = _UPDATE_TYPES_BY_TAG[fields["type"]]
    if update_type is DelegateEvent:
        event = _decode_update(fields["event"])
        return DelegateEvent(fields["call_id"], tuple(fields["path"]), event)
    return msgspec.convert(fields, update_type)
