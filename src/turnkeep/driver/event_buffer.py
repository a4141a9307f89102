"""The buffer of events between the background loop and `TurnDriver.drain_events`."""

from collections import deque

from turnkeep import events
from turnkeep._internal.forks import create_fork_safe_lock
from turnkeep.events import Event

MAX_EVENTS = 10_000
MAX_CHARS = 4_000_000

_DELTA_TYPES = (events.TextDelta, events.ReasoningDelta, events.ToolCallDelta, events.PartialOutput)


class EventBuffer:
    """A thread-safe buffer that keeps the newest events, up to `MAX_EVENTS` and `MAX_CHARS`."""

    def __init__(self) -> None:
        self._lock = create_fork_safe_lock()
        self._events: deque[tuple[Event, int, int]] = deque()  # (event, characters, run number)
        self._char_count = 0
        self._dropped_count = 0
        self._last_cancelled_run = 0

    def put_event(self, event: Event, run_number: int) -> None:
        """Append `event` from the run `run_number`, and drop the oldest events on overflow."""
        char_count = _count_event_chars(event)
        with self._lock:
            self._events.append((event, char_count, run_number))
            self._char_count += char_count
            while len(self._events) > (MAX_EVENTS if self._char_count <= MAX_CHARS else 1):
                self._char_count -= self._events.popleft()[1]
                self._dropped_count += 1

    def discard_deltas(self, run_number: int) -> None:
        """Omit the model's deltas of `run_number` and earlier runs. Tool events are kept."""
        self._last_cancelled_run = run_number

    def drain_events(self) -> list[Event]:
        """Remove and return all events, preceded by a `Notice` if any were dropped."""
        with self._lock:
            buffered = self._events
            dropped_count = self._dropped_count
            self._events = deque()
            self._char_count = 0
            self._dropped_count = 0
        drained = [
            event
            for event, _, run_number in buffered
            if run_number > self._last_cancelled_run or type(event) not in _DELTA_TYPES
        ]
        if dropped_count:
            message = f"{dropped_count} events were lost, because they were not drained in time."
            drained.insert(0, events.Notice(message))
        return drained


def _count_event_chars(event: Event) -> int:
    """Return the approximate size of the text in `event`, in characters."""
    match event:
        case events.TextDelta(text) | events.ReasoningDelta(text) | events.ToolProgress(text=text):
            return len(text)
        case events.ToolCallDelta(arguments=text) | events.ToolCallFinished(content=text):
            return len(text)
        case events.ToolCallStarted(args=value) | events.PartialOutput(value):
            return len(repr(value))
        case events.DelegateEvent(event=inner):
            return _count_event_chars(inner)
    return 0
