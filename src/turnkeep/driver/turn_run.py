"""One run of a turn in the driver: from a submit or resume until the turn ends or pauses."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from turnkeep._internal.secret_registry import redact_registered_secrets
from turnkeep.driver.statuses import Completed, Failed
from turnkeep.errors import TurnkeepError
from turnkeep.messages import Message, Prompt
from turnkeep.results import TurnResult
from turnkeep.runtime.conversation import Conversation
from turnkeep.turn.spec import TurnOptions

AnyConversation = Conversation[Any, Any]
"""A `Conversation` with any output type and any deps type."""

type Command = Callable[[AnyConversation], Awaitable[object]]

# How long an interruption waits for the turn to be recorded, and so to become resumable.
_START_TIMEOUT_SECONDS = 0.5


class UserInput(NamedTuple):
    """A prompt as the caller passed it, and the message that the transcript shows for it.

    `by` is the author of a steering message.
    """

    prompt: Prompt
    message: Message
    by: str = ""


class TurnRun:
    """Runs a turn on `loop`, and executes the commands that other threads send to that turn.

    Args:
        number: The 1-based sequence number of this run in its driver.
        options: The caller's options for the turn.
        initial_input: The submitted prompt, or None for a resume.

    Attributes:
        pending_steering: Steering messages that have not been posted to the turn.
        is_automatic: Whether `poll` started the run, because the paused turn was due.
        is_refused: Whether the run ended without recording `initial_input`.
        is_finished: Whether the run has ended and the driver's transcript includes it.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        number: int,
        options: TurnOptions,
        initial_input: UserInput | None,
    ) -> None:
        self.number = number
        self.initial_input = initial_input
        self.pending_steering: deque[UserInput] = deque()
        self.result: TurnResult[Any] | None = None
        self.error: BaseException | None = None
        self.is_automatic = False
        self.is_refused = False
        self.is_finished = False
        self._loop = loop
        self._options = options
        self._is_cancelled = False
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._started: asyncio.Future[None] = loop.create_future()
        self._interrupted: asyncio.Future[None] = loop.create_future()

    # Callable from any thread.

    def send_command(self, command: Command) -> None:
        """Queue `command` to run while the turn is open. It is discarded if the run ends first."""

        def put_command() -> None:
            with suppress(asyncio.QueueShutDown):
                self._commands.put_nowait(command)

        self._loop.call_soon_threadsafe(put_command)

    def request_cancel(self) -> None:
        """Prevent any further model or tool call at once, and abort the one in progress."""
        self._is_cancelled = True
        self.send_command(Conversation.cancel)

    def build_final_status(self) -> Completed | Failed | None:
        """Return the status that `poll` reports once for this run, or None if the turn paused."""
        result = self.result
        inputs = [self.initial_input] if self.is_refused and self.initial_input else []
        unsent = tuple(user_input.prompt for user_input in (*inputs, *self.pending_steering))
        if result is None:
            return Failed(_describe_error(self.error), None, self.error, unsent)
        if result.status in ("completed", "stopped", "handoff"):
            return Completed(result, unsent)
        if result.status == "paused":
            return None
        return Failed(result.explain(), result, None, unsent)

    # Callable only on the event loop.

    def request_interrupt(self) -> None:
        """Make `execute_turn` finish the queued commands, then leave the turn resumable."""
        self._commands.shutdown()
        _resolve_future(self._interrupted)

    async def execute_turn(
        self,
        conversation: AnyConversation,
        run_turn: Callable[[TurnOptions], Awaitable[TurnResult[Any]]],
    ) -> None:
        """Await `run_turn`, store its `result` or `error`, and execute commands meanwhile.

        Commands wait until the turn has started, because before that the conversation's open turn
        may belong to another runner. An error in a command interrupts the turn and propagates.
        """
        options = replace(
            self._options,
            should_cancel=self.should_cancel,
            on_started=lambda _: _resolve_future(self._started),
        )

        async def capture_outcome() -> None:
            try:
                self.result = await run_turn(options)
            except Exception as error:
                self.error = error

        task = asyncio.create_task(capture_outcome())
        task.add_done_callback(lambda _: self._commands.shutdown(immediate=True))
        try:
            await self._wait_for_start(task)
            with suppress(asyncio.QueueShutDown):
                while self._started.done():
                    command = await self._commands.get()
                    await command(conversation)
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _wait_for_start(self, task: asyncio.Task[None]) -> None:
        """Wait until the turn starts or `task` ends. After an interruption, wait only briefly."""
        futures = [task, self._started]
        await asyncio.wait([*futures, self._interrupted], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(
            futures, timeout=_START_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )

    def should_cancel(self) -> bool:
        """Return whether the driver or the caller's `should_cancel` has cancelled the run."""
        callback = self._options.should_cancel
        return self._is_cancelled or bool(callback and callback())


def _resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _describe_error(error: BaseException | None) -> str:
    """Return the message for a run without a result, with registered secrets redacted."""
    if error is None:
        return "The turn was interrupted."
    return redact_registered_secrets(
        str(error) if isinstance(error, TurnkeepError) else repr(error)
    )
