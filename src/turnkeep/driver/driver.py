"""`TurnDriver`: a synchronous, polled interface to a conversation."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self, Unpack, cast

from turnkeep._internal.background_loop import get_background_loop, wait
from turnkeep._internal.forks import create_fork_safe_lock, register_child_reset
from turnkeep._internal.validation import validate_type
from turnkeep.decisions import Decision, Decisions
from turnkeep.driver import waiting
from turnkeep.driver.event_buffer import EventBuffer
from turnkeep.driver.observation import ShellObservation
from turnkeep.driver.statuses import Idle, Paused, Running, TurnStatus
from turnkeep.driver.transcript import Transcript
from turnkeep.driver.turn_run import AnyConversation, TurnRun, UserInput
from turnkeep.errors import PromptBlocked, TurnDriverError, UsageError
from turnkeep.events import Event, Notice, TurnFinished
from turnkeep.messages import Media, Message, Prompt, Text, build_user_message
from turnkeep.options import ResumeOptions, RunOptions, parse_turn_options
from turnkeep.results import TurnResult
from turnkeep.runtime import mailbox_client, turn_execution
from turnkeep.runtime.agent import Agent
from turnkeep.runtime.conversation import Conversation
from turnkeep.turn.lifecycle import validate_requester
from turnkeep.turn.spec import TurnOptions

log = logging.getLogger("turnkeep")

_IDLE = Idle()
_RUNNING = Running()
_DUE_CHECK_RETRY_SECONDS = 10.0


class TurnDriver:
    """Runs one turn at a time on a background thread, for a program with its own event loop.

    Only the constructors, `take_back` and `close` block, and only on the store. The other methods
    return immediately, and take effect in call order. All methods are thread-safe.

    Args:
        source: An `Agent`, for a new conversation, or a `Conversation` to continue.
        resume_options: The `ResumeOptions` with which a stored turn continues when its wait ends.
            After a `submit`, `answer` or `resume`, the options of that call apply instead.

    Attributes:
        conversation: The conversation that the turns run in.
    """

    def __init__(
        self,
        source: Agent[Any, Any] | AnyConversation,
        **resume_options: Unpack[ResumeOptions[Any]],
    ) -> None:
        if not isinstance(source, Agent | Conversation):
            raise UsageError(f"source must be an Agent or a Conversation, got {source!r:.80}.")
        self.conversation: AnyConversation = (
            source.conversation() if isinstance(source, Agent) else source
        )
        self._lock = create_fork_safe_lock()  # Never held across I/O.
        self._operation_lock = asyncio.Lock()  # Runs scheduled operations in FIFO order.
        self._operations: set[Future[Any]] = set()
        self._event_buffer = EventBuffer()
        self._transcript = Transcript()
        self._current_run: TurnRun | None = None
        self._last_run: TurnRun | None = None
        self._run_count = 0
        self._unfinished_runs: set[TurnRun] = set()  # Includes cancelled runs until they end.
        self._inactive_status: Idle | Paused = _IDLE
        self._can_resume = False
        self._is_closed = False
        # Incremented by each call that changes the status, so that a stale read cannot revert it.
        self._status_version = 0
        self._resume_options = parse_turn_options(resume_options, ResumeOptions)
        self._is_due = False
        self._due_check: Future[None] | None = None
        self._next_due_check_at = 0.0
        register_child_reset(self, TurnDriver._discard_inherited_work)
        if source is self.conversation:
            wait(self._reload_state(self._status_version))

    def _discard_inherited_work(self) -> None:
        """In a forked child, forget the runs and operations, which continue in the parent."""
        self._operation_lock = asyncio.Lock()
        self._operations.clear()
        self._unfinished_runs.clear()
        self._current_run = self._last_run = self._due_check = None

    @classmethod
    def with_transcript(
        cls, source: Agent[Any, Any] | AnyConversation, transcript: Iterable[Message]
    ) -> Self:
        """Return a driver whose conversation starts with existing messages.

        Args:
            source: An `Agent`, for a new conversation, or a `Conversation` to continue.
            transcript: The messages to append first, such as a system message and earlier turns.
        """
        driver = cls(source)
        driver._run_blocking(lambda conversation: conversation.add_history(transcript))
        return driver

    @property
    def transcript(self) -> Sequence[Message]:
        """A read-only snapshot of the messages.

        Submitted messages appear immediately. A turn's responses and tool results appear when the
        turn pauses or ends.
        """
        return self._transcript

    @property
    def is_running(self) -> bool:
        """True from `submit`, `answer` or `resume` until `cancel` or a `poll` of another status."""
        return self._current_run is not None

    @property
    def can_resume(self) -> bool:
        """Whether the last turn was interrupted, failed, or has had all its questions answered."""
        return self._can_resume

    def submit(self, prompt: Prompt, **options: Unpack[RunOptions[Any]]) -> None:
        """Start a turn, or answer the paused turn's `Paused.prompt` and resume that turn.

        Args:
            prompt: The user's message.
            options: See `RunOptions`.

        Raises:
            TurnDriverError: A turn is running, or is paused without a prompt and `supersede` is
                not set.
        """
        user_input = UserInput(prompt, build_user_message(prompt))
        with self._lock:
            self._require_not_running()
            status = self._inactive_status
            if isinstance(status, Paused) and not options.get("supersede"):
                if status.prompt is None:
                    raise TurnDriverError(
                        "The turn is paused for a decision, a result or a timer. "
                        "Call answer() or cancel(), or pass supersede=True."
                    )
                options.setdefault("deps", self._deps)
            self._start_run(parse_turn_options(options), initial_input=user_input)
            self._transcript = self._transcript.with_pending(user_input.message)

    def submit_observation(self, observation: ShellObservation) -> None:
        """Add background information for the next turn, without starting a turn.

        Args:
            observation: The command and its output. During a turn, it is added after that turn.
        """
        message = observation.into_message(self.conversation.agent.spec.policy.redact_text)
        redacted = ShellObservation.from_message(message)
        command = redacted.source[:80] if redacted and redacted.source else "a shell command"
        untrusted = f"the output of {command}" if observation.untrusted else ""
        unsent = [message]

        async def record_once(conversation: AnyConversation) -> None:
            try:
                if unsent:
                    await conversation.observe(unsent.pop().text, untrusted=untrusted)
            except Exception as error:
                self._discard_message(message, f"An observation was not recorded: {error}")

        with self._lock:
            self._require_open()
            self._transcript = self._transcript.with_pending(message)
            if self._current_run:  # Make it durable during the turn, unless the turn ends first.
                self._current_run.send_command(record_once)
            self._schedule_operation(record_once)

    def steer(self, prompt: Prompt, *, by: str = "") -> None:
        """Send a message to the running turn.

        Args:
            prompt: The message, which the model reads at its next model turn.
            by: The author of the message, who becomes one of the turn's requesters.

        Raises:
            TurnDriverError: No turn is running.
            UsageError: The agent has `allow_self_approval=False`, and `by` is blank.
        """
        validate_requester(self.conversation.agent.spec, validate_type("by", by, str))
        user_input = UserInput(prompt, build_user_message(prompt), by)
        with self._lock:
            if (run := self._current_run) is None:
                raise TurnDriverError("No turn is running. Use submit().")
            self._transcript = self._transcript.with_pending(user_input.message)
            run.pending_steering.append(user_input)
            run.send_command(partial(self._post_steering, run))
            self._handle_late_steering(run)

    def answer(self, decisions: Decisions, **options: Unpack[ResumeOptions[Any]]) -> None:
        """Answer questions of the paused turn, and resume it.

        Args:
            decisions: Decisions for some or all of `Paused.questions`.
            options: See `ResumeOptions`. `deps` defaults to that of the previous run.

        Raises:
            TurnDriverError: A turn is running, or a decision matches no open question.
        """
        decision_list = list(decisions) if isinstance(decisions, Iterable) else [decisions]
        with self._lock:
            self._require_not_running()
            status = self._inactive_status
            questions = status.questions if isinstance(status, Paused) else ()
            for decision in decision_list:
                if all(getattr(decision, "id", None) != question.id for question in questions):
                    raise TurnDriverError(
                        f"{decision!r:.200} answers no open question. "
                        "Create decisions from Paused.questions."
                    )
            self._start_resume(decision_list, options)

    def resume(self, **options: Unpack[ResumeOptions[Any]]) -> None:
        """Continue a turn that was interrupted, failed, or was answered through another interface.

        Args:
            options: See `ResumeOptions`. `deps` defaults to that of the previous run.

        Raises:
            TurnDriverError: A turn is running, or there is no turn to resume.
        """
        with self._lock:
            self._require_not_running()
            self._start_resume((), options)

    def poll(self) -> TurnStatus:
        """Return the current status. `Completed` and `Failed` are returned once per turn.

        This also continues a paused turn whose timer is due, or whose result or remaining
        approvals have arrived.
        """
        with self._lock:
            if self._current_run is None:
                self._continue_if_due()
            if (run := self._current_run) is None:
                return self._inactive_status
            if not run.is_finished:
                return _RUNNING
            self._current_run = None
            return run.build_final_status() or self._inactive_status

    def drain_events(self) -> list[Event]:
        """Return the events since the last call. On overflow, a `Notice` replaces the oldest."""
        return self._event_buffer.drain_events()

    def cancel(self) -> None:
        """Cancel the running or paused turn, keeping its prompt. The driver is idle immediately."""
        with self._lock:
            run = self._current_run
            self._current_run = None
            if self._is_closed or (run is None and self._inactive_status is _IDLE):
                return
            self._reset_status()
            if run:
                run.request_cancel()
                self._event_buffer.discard_deltas(run.number)
            self._schedule_operation(partial(_cancel_if_paused, run))
            self._handle_late_steering(run)

    def take_back(self) -> Message:
        """Remove the last turn and return its prompt.

        If the last `submit` was refused, return that prompt and remove nothing.

        Raises:
            TurnDriverError: A turn is running, a tool ran in the last turn, or there is no turn.
        """
        with self._lock:
            self._require_not_running()
            run = self._last_run
            self._last_run = None

        async def remove_last_turn(conversation: AnyConversation) -> Message:
            if run and run.initial_input and run.is_refused:
                return run.initial_input.message
            return await conversation.take_back()

        try:
            return self._run_blocking(remove_last_turn)
        except UsageError as error:
            raise TurnDriverError(str(error)) from None

    def schedule[T](self, action: Callable[[AnyConversation], Awaitable[T]]) -> Future[T]:
        """Run an operation on the conversation after all earlier calls have taken effect.

        Args:
            action: An async function of the conversation, such as `Conversation.compact`.

        Returns:
            A `concurrent.futures.Future` for the result of `action`.
        """
        with self._lock:
            self._require_open()
            return self._schedule_operation(action)

    def close(self) -> None:
        """Interrupt the running turn, which stays resumable, and wait for pending operations."""
        with self._lock:
            run = self._current_run
            self._current_run = None
            self._is_closed = True
            self._reset_status()
            self._handle_late_steering(run)
            unfinished_runs = list(self._unfinished_runs)
        wait(self._interrupt_and_drain(unfinished_runs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run_blocking[T](self, action: Callable[[AnyConversation], Awaitable[T]]) -> T:
        """Schedule `action`, block until it has run, and return its result."""

        async def await_result() -> T:
            return await asyncio.wrap_future(self.schedule(action))

        return wait(await_result())

    # The following methods require `_lock` to be held.

    @property
    def _deps(self) -> Any:
        return self._resume_options.deps

    def _continue_if_due(self) -> None:
        """Start a run if the paused turn is due. Otherwise, schedule the next check for that."""
        status = self._inactive_status
        if not (isinstance(status, Paused) and waiting.has_external_wait(status.questions)):
            return
        if self._is_due:
            if self._last_run and self._last_run.is_automatic and self._last_run.error:
                self._can_resume = True  # The error would repeat, so the caller decides.
            else:
                self._start_run(self._resume_options, is_automatic=True)
        elif time.monotonic() >= self._next_due_check_at and (
            self._due_check is None or self._due_check.done()
        ):
            self._next_due_check_at = time.monotonic() + waiting.POLL_SECONDS
            self._due_check = self._start_operation(self._check_due(status))

    def _require_open(self) -> None:
        if self._is_closed:
            raise TurnDriverError("The driver is closed. Create a new TurnDriver.")

    def _require_not_running(self) -> None:
        self._require_open()
        if self._current_run:
            raise TurnDriverError(
                "A turn is running. Call poll() until it ends, or call steer() or cancel()."
            )

    def _reset_status(self) -> None:
        """Set the inactive status to `Idle`, and invalidate the reloads that are scheduled."""
        self._status_version += 1
        self._inactive_status = _IDLE
        self._can_resume = self._is_due = False

    def _start_resume(self, decisions: Sequence[Decision], options: ResumeOptions[Any]) -> None:
        """Start a run that posts `decisions` and resumes the last turn."""
        if not (self._can_resume or isinstance(self._inactive_status, Paused)):
            raise TurnDriverError("There is no turn to resume. Use submit().")
        options.setdefault("deps", self._deps)
        self._start_run(parse_turn_options(options, ResumeOptions), decisions=decisions)

    def _start_run(
        self,
        options: TurnOptions,
        *,
        initial_input: UserInput | None = None,
        decisions: Sequence[Decision] = (),
        is_automatic: bool = False,
    ) -> None:
        """Schedule a new turn for `initial_input` or, without one, a resume with `decisions`."""
        self._run_count += 1
        run = TurnRun(get_background_loop(), self._run_count, options, initial_input)
        run.is_automatic = is_automatic
        self._current_run = self._last_run = run
        self._unfinished_runs.add(run)
        self._resume_options = TurnOptions(
            deps=options.deps,
            allowed_tools=options.allowed_tools,
            should_cancel=options.should_cancel,
        )
        self._reset_status()
        self._schedule_operation(
            partial(self._execute_run, run, decisions), on_done=partial(self._finish_run, run)
        )

    def _handle_late_steering(self, run: TurnRun | None) -> None:
        """Dispose of the steering messages that the finished `run` never posted.

        If `poll` is going to return them in `unsent`, they leave the transcript. Otherwise they
        are recorded as observations.
        """
        if not (run and run.is_finished):
            return
        for user_input in run.pending_steering:
            self._transcript = self._transcript.without_pending(user_input.message)
        while run.pending_steering and not (run is self._current_run and run.build_final_status()):
            user_input = run.pending_steering.popleft()
            self._transcript = self._transcript.with_pending(user_input.message)
            self._schedule_operation(partial(self._record_late_steering, user_input))

    def _schedule_operation[T](
        self,
        action: Callable[[AnyConversation], Awaitable[T]],
        *,
        on_done: Callable[[], None] | None = None,
    ) -> Future[T]:
        """After all earlier operations, run `action`, reload the state, and call `on_done`."""
        status_version = self._status_version

        async def run_operation() -> T:
            async with self._operation_lock:
                try:
                    return await action(self.conversation)
                finally:
                    try:
                        await self._reload_state(status_version)
                    except Exception as error:
                        self._emit_warning(f"The transcript could not be read: {error}")
                    if on_done:
                        on_done()

        return self._start_operation(run_operation())

    def _start_operation[T](self, operation: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `operation` on the background loop. `close` waits for it."""
        future = asyncio.run_coroutine_threadsafe(operation, get_background_loop())
        self._operations.add(future)
        future.add_done_callback(self._operations.discard)
        return future

    # The following methods run on the background loop.

    async def _check_due(self, status: Paused) -> None:
        """Mark the turn as due if a wait of `status` has ended, and `status` is still current."""
        try:
            is_due = await waiting.is_turn_due(self.conversation, status.questions)
        except Exception as error:
            self._next_due_check_at = time.monotonic() + _DUE_CHECK_RETRY_SECONDS
            self._emit_warning(f"The waiting turn could not be read: {error}")
            return
        with self._lock:
            self._is_due |= is_due and status is self._inactive_status

    async def _execute_run(
        self, run: TurnRun, decisions: Sequence[Decision], conversation: AnyConversation
    ) -> None:
        """Start or resume the turn of `run`, and send its events to the event buffer."""

        def emit_event(event: Event) -> None:
            self._event_buffer.put_event(event, run.number)

        def run_turn(options: TurnOptions) -> Awaitable[TurnResult[Any]]:
            entry = conversation.cache_entry
            spec = conversation.agent.spec
            if run.initial_input is None:
                resume_turn = partial(
                    turn_execution.resume_turn, entry, spec, decisions, options, emit_event
                )
                if run.is_automatic:
                    return waiting.continue_due_turn(conversation, resume_turn, run.should_cancel)
                return resume_turn()
            prompt = run.initial_input.prompt
            return turn_execution.run_turn(entry, spec, prompt, options, emit_event)

        try:
            await run.execute_turn(conversation, run_turn)
        except Exception as error:  # A steering or cancel command hit a store error.
            run.error = error
            self._emit_warning(f"The turn was interrupted: {error}")

    async def _post_steering(self, run: TurnRun, conversation: AnyConversation) -> None:
        """Post the pending steering messages of `run`. They stay pending if its turn has ended."""
        with suppress(UsageError):
            while run.pending_steering:
                _, message, by = run.pending_steering[0]
                try:
                    posted = await mailbox_client.post_steering_message(
                        conversation.cache_entry, conversation.agent.spec, message, self._deps, by
                    )
                    self._replace_pending_message(message, posted)
                except PromptBlocked as error:
                    self._discard_message(message, str(error))
                run.pending_steering.popleft()

    async def _record_late_steering(
        self, user_input: UserInput, conversation: AnyConversation
    ) -> None:
        """Record steering that missed its turn as an observation, if the prompt hooks allow it."""
        message = user_input.message
        try:
            message, _ = await mailbox_client.apply_prompt_hooks(
                conversation.cache_entry, conversation.agent.spec, message, self._deps
            )
            self._replace_pending_message(user_input.message, message)
            await conversation.observe(
                [
                    part.text if isinstance(part, Text) else cast("Media", part)
                    for part in message.parts
                ]
            )
        except Exception as error:
            self._discard_message(message, f"A message was not recorded: {error}")

    def _replace_pending_message(self, message: Message, replacement: Message) -> None:
        """Put `replacement`, from a prompt hook, in the transcript instead of pending `message`."""
        if replacement is not message:
            with self._lock:
                self._transcript = self._transcript.without_pending(message).with_pending(
                    replacement
                )

    def _discard_message(self, message: Message, reason: str) -> None:
        """Remove the pending `message` from the transcript, and report `reason` as a warning."""
        with self._lock:
            self._transcript = self._transcript.without_pending(message)
        self._emit_warning(reason)

    def _finish_run(self, run: TurnRun) -> None:
        """Publish the outcome of `run` to `poll` and `drain_events`."""
        with self._lock:
            if run.initial_input and self._transcript.is_pending(run.initial_input.message):
                self._transcript = self._transcript.without_pending(run.initial_input.message)
                run.is_refused = run.result is None
            if run.result:
                self._event_buffer.put_event(TurnFinished(run.result), run.number)
                # If another runner has already taken the paused turn, `poll` still follows it.
                is_taken = run.result.status == "paused" and self._inactive_status is _IDLE
                questions = run.result.questions
                if is_taken and run is self._current_run and waiting.has_external_wait(questions):
                    self._inactive_status = Paused(questions, run.result)
            run.is_finished = True
            self._unfinished_runs.remove(run)
            self._handle_late_steering(run)

    async def _reload_state(self, status_version: int) -> None:
        """Read the transcript from the store, and the status if `status_version` is current."""
        messages = await self.conversation.messages()
        summary = await self.conversation.summary()
        stored_status = summary.status if summary else "new"
        status: Idle | Paused
        if stored_status != "paused" or (result := await self.conversation.result()) is None:
            status = _IDLE
            can_resume = stored_status in ("running", "failed")
        else:
            status = Paused(result.questions, result)
            can_resume = not status.questions
        with self._lock:
            self._transcript = self._transcript.with_recorded(messages)
            if status_version == self._status_version:
                self._inactive_status = status
                self._can_resume = can_resume

    async def _interrupt_and_drain(self, runs: list[TurnRun]) -> None:
        """Interrupt `runs`, and wait until no operation is pending."""
        for run in runs:
            run.request_interrupt()
        while pending := [future for future in self._operations.copy() if not future.done()]:
            await asyncio.gather(*map(asyncio.wrap_future, pending), return_exceptions=True)

    def _emit_warning(self, message: str) -> None:
        """Log `message`, and add it to the event buffer as a `Notice`."""
        log.warning("%s", message)
        self._event_buffer.put_event(Notice(message), 0)


async def _cancel_if_paused(run: TurnRun | None, conversation: AnyConversation) -> None:
    """Cancel the turn if it is paused. `TurnRun.request_cancel` only reaches a running turn."""
    if run and run.is_refused:  # The paused turn, if any, is not this driver's.
        return
    summary = await conversation.summary()
    if summary and summary.status == "paused":
        await conversation.cancel()
