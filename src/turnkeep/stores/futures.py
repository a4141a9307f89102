"""The futures of store operations, which worker threads resolve."""

import asyncio
from contextlib import suppress
from typing import Any


class UncancellableFuture[T](asyncio.Future[T]):
    """The future of a store operation, which cannot be aborted once it has been submitted.

    A task that is cancelled while awaiting it receives the cancellation after the operation ends.
    """

    def cancel(self, msg: Any = None) -> bool:
        return False


type FutureOutcome = tuple[UncancellableFuture[Any], Any]


def resolve_futures(outcomes: list[FutureOutcome]) -> None:
    """From a worker thread, give each future in `outcomes` its result or exception.

    Each event loop is woken once, however many of the futures belong to it.
    """
    outcomes_by_loop: dict[asyncio.AbstractEventLoop, list[FutureOutcome]] = {}
    for outcome in outcomes:
        outcomes_by_loop.setdefault(outcome[0].get_loop(), []).append(outcome)
    for loop, loop_outcomes in outcomes_by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, so nothing awaits these futures.
            loop.call_soon_threadsafe(_set_future_outcomes, loop_outcomes)


def _set_future_outcomes(outcomes: list[FutureOutcome]) -> None:
    """Set the result or exception of each future in `outcomes`, on the futures' own loop."""
    for future, value in outcomes:
        if isinstance(value, Exception):
            future.set_exception(value)
        else:
            future.set_result(value)
