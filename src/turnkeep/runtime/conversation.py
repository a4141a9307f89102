"""`Conversation`: the operations on one conversation's journal."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol, Unpack

from msgspec.structs import replace

from turnkeep import events
from turnkeep._internal import callbacks
from turnkeep._internal.nested_runs import report_nested_run
from turnkeep._internal.validation import validate_type
from turnkeep.decisions import Decisions, PendingApproval, UnknownOutcome
from turnkeep.errors import (
    ConversationBusy,
    ConversationNotFound,
    UsageError,
)
from turnkeep.journal import chain, records
from turnkeep.messages import Message, Prompt, build_user_message
from turnkeep.models.base import ModelRequest
from turnkeep.options import ResumeOptions, RunOptions, parse_turn_options
from turnkeep.results import TurnResult
from turnkeep.runtime import turn_execution
from turnkeep.runtime.journal_cache import JournalCacheEntry
from turnkeep.runtime.turn_stream import TurnStream
from turnkeep.stores.base import Store, Summary
from turnkeep.turn import lifecycle
from turnkeep.turn.lifecycle_hooks import run_conversation_end_hooks
from turnkeep.turn.spec import AgentSpec, TurnOptions
lazy from turnkeep._internal.background_loop import wait
lazy from turnkeep.journal.seals import Verified, verify_journal
lazy from turnkeep.runtime import history, mailbox_client


class ConversationAgent[OutputT, DepsT](Protocol):
    """The members of `Agent` that are available through `Conversation.agent`."""

    name: str

    @property
    def spec(self) -> AgentSpec: ...

    @property
    def store(self) -> Store: ...

    def conversation(
        self, id: str | None = None, *, owner: str | None = None
    ) -> Conversation[OutputT, DepsT]: ...


class Conversation[OutputT = str, DepsT = Any]:
    """A handle on a conversation, from `Agent.conversation`. It holds no claim between calls.

    A method that writes to the journal raises `ConversationBusy` while another runner holds the
    claim. `turnkeep.wait` runs any of these coroutines from synchronous code.

    Attributes:
        id: The conversation's id.
        owner: The tenant, or None.
        agent: The agent that created this handle.
    """

    def __init__(self, agent: ConversationAgent[OutputT, DepsT], place: JournalCacheEntry) -> None:
        self.agent = agent
        self.cache_entry = place
        self.id: str = place.key.id
        self.owner: str | None = place.key.owner or None

    def __repr__(self) -> str:
        return f"Conversation({self.id!r})"

    # Running turns.

    async def run(
        self, prompt: Prompt | None = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Send a message, and run the turn until it ends or pauses.

        Args:
            prompt: The user's message: text, media, or a sequence of both. Only a workflow
                without input needs none.
            options: See `RunOptions`.

        Raises:
            ConversationPaused: The last turn is paused, interrupted or only submitted, and
                `supersede` is not set.
            PromptBlocked: A hook refused the message.
        """
        return await turn_execution.run_turn(
            self.cache_entry,
            self.agent.spec,
            self.agent.spec.encode_prompt(prompt),
            parse_turn_options(options),
            events.discard_event,
        )

    async def resume(
        self, decisions: Decisions = (), **options: Unpack[ResumeOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Continue a turn that was interrupted, failed, or has been answered.

        If the turn has finished, or still waits for a decision, return its result without calling
        a model or a tool. An unknown outcome is first passed to its tool's `reconcile` function.

        Args:
            decisions: Answers to the turn's questions, recorded before it continues.
            options: See `ResumeOptions`.

        Raises:
            DecisionError: A decision is unknown, stale, or contradicts an earlier one.
            ConversationBusy: Another runner holds the claim. The decisions are recorded, and that
                runner acts on them.
            WrongAgent: `decisions` answer the turn of an agent with another name.
        """
        turn_options = parse_turn_options(options, ResumeOptions)
        return await turn_execution.resume_turn(
            self.cache_entry, self.agent.spec, decisions, turn_options, events.discard_event
        )

    async def recover(self, emit: events.Emit = events.discard_event) -> TurnResult[OutputT]:
        """Resume the last turn as automatic recovery does. A failed turn is only returned.

        Args:
            emit: Receives the turn's events.

        Raises:
            AmbiguousResume: The turn was recovered three times without making progress.
            ToolUnavailable: This agent lacks the tool of a pending call.
            WrongAgent: The turn belongs to another agent.
        """
        return await turn_execution.resume_turn(
            self.cache_entry, self.agent.spec, (), TurnOptions(automatic=True), emit
        )

    async def submit(
        self,
        prompt: Prompt | None = None,
        *,
        accepted: Callable[[str], None] | None = None,
        emit: events.Emit = events.discard_event,
        **options: Unpack[RunOptions[DepsT]],
    ) -> str:
        """Record a message as a new turn, which `recover()` can then run in any process.

        Args:
            prompt: The user's message: text, media, or a sequence of both. Only a workflow
                without input needs none.
            accepted: If set, a new turn runs in this call, and `accepted` receives its id as soon
                as the message is durable.
            emit: Receives the turn's events, if it runs in this call.
            options: See `RunOptions`. `deps` and `reminder` are refused: they are never stored.

        Returns:
            The turn's id. With a `key` that was used before, the id of that earlier turn.
        """
        turn_options = replace(parse_turn_options(options), on_started=accepted)
        prompt = self.agent.spec.encode_prompt(prompt)
        return await turn_execution.submit_turn(
            self.cache_entry, self.agent.spec, prompt, turn_options, emit
        )

    async def reopen(self, *, as_of: Summary | None = None) -> None:
        """Make `recover()` retry a turn that failed, or that automatic recovery skips.

        A pending call whose tool this agent lacks may then be closed without running.

        Args:
            as_of: The summary on which the caller based this request.

        Raises:
            ConversationBusy: Records were appended after `as_of` was read.
        """
        async with self.cache_entry.open_writer(self.agent.spec) as journal:
            if as_of and (current := await self.summary()) and current.records != as_of.records:
                raise ConversationBusy(self.id)
            await lifecycle.reopen_turn(journal, self.agent.spec)

    def stream(
        self, prompt: Prompt | None = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnStream[OutputT]:
        """Return the events of `run` as a stream. The turn starts at the first read.

        Args:
            prompt: The user's message: text, media, or a sequence of both. Only a workflow
                without input needs none.
            options: See `RunOptions`.
        """
        turn_options = parse_turn_options(options)
        prompt = self.agent.spec.encode_prompt(prompt)
        return self._create_stream(
            lambda emit: turn_execution.run_turn(
                self.cache_entry, self.agent.spec, prompt, turn_options, emit
            )
        )

    def stream_resume(
        self, decisions: Decisions = (), **options: Unpack[ResumeOptions[DepsT]]
    ) -> TurnStream[OutputT]:
        """Return the events of `resume` as a stream. The turn continues at the first read.

        Args:
            decisions: Answers to the turn's questions, recorded before it continues.
            options: See `ResumeOptions`.
        """
        turn_options = parse_turn_options(options, ResumeOptions)
        return self._create_stream(
            lambda emit: turn_execution.resume_turn(
                self.cache_entry, self.agent.spec, decisions, turn_options, emit
            )
        )

    def run_sync(
        self, prompt: Prompt | None = None, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Call `run` from synchronous code, and block until the turn ends or pauses.

        Args:
            prompt: The user's message: text, media, or a sequence of both. Only a workflow
                without input needs none.
            options: See `RunOptions`.
        """
        return wait(self.run(prompt, **options))

    def resume_sync(
        self, decisions: Decisions = (), **options: Unpack[ResumeOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Call `resume` from synchronous code, and block until the turn ends or pauses.

        Args:
            decisions: Answers to the turn's questions, recorded before it continues.
            options: See `ResumeOptions`.
        """
        return wait(self.resume(decisions, **options))

    def _create_stream(
        self, run_turn: Callable[[events.Emit], Awaitable[TurnResult[Any]]]
    ) -> TurnStream[OutputT]:
        """Return a stream of the events of `run_turn`, and register its task in the cache entry."""

        def start_task(emit: events.Emit) -> asyncio.Task[TurnResult[Any]]:
            task = asyncio.ensure_future(run_turn(emit))
            self.cache_entry.streaming_task = weakref.ref(task)
            return task

        return TurnStream(start_task)

    # Posting to the mailbox, which requires no claim.

    async def decide(self, decision: Decisions) -> None:
        """Record a decision and return. The current runner, `resume()` or `recover()` acts on it.

        Args:
            decision: One decision, or several. Repeating a decision has no effect. If one is
                invalid, none is recorded.

        Raises:
            DecisionError: A decision is unknown, stale, or contradicts an earlier one.
        """
        await mailbox_client.post_decisions(self.cache_entry, self.agent.spec, decision)

    async def cancel(self) -> bool:
        """End the open turn as `cancelled`, in whichever process it runs.

        This waits up to ten seconds for the runner to record the cancellation. The request is
        durable even if the wait times out.

        Returns:
            False if there was no open turn, or if it ended for another reason first.
        """
        return await mailbox_client.cancel_open_turn(self.cache_entry, self.agent.spec)

    async def steer(self, prompt: Prompt, *, deps: DepsT | None = None, by: str = "") -> None:
        """Send a message to the open turn.

        Args:
            prompt: The message, which the model reads at its next model turn.
            deps: For prompt hooks that take them, if the agent has no `deps_factory`.
            by: The author of the message, who becomes one of the turn's requesters.

        Raises:
            UsageError: No turn is running or paused, or `allow_self_approval=False` requires `by`.
            PromptBlocked: A hook refused the message.
        """
        lifecycle.validate_requester(self.agent.spec, validate_type("by", by, str))
        await mailbox_client.post_steering_message(
            self.cache_entry, self.agent.spec, build_user_message(prompt), deps, by
        )

    async def observe(self, prompt: Prompt, *, untrusted: bool | str = False) -> None:
        """Add a user-side message without starting a turn.

        Args:
            prompt: The message. During a turn, it is added after that turn.
            untrusted: Whether it taints the conversation. A string names the source.
        """
        record = records.MessageAdded(
            build_user_message(prompt), "after_turn", lifecycle.get_taint_source(untrusted)
        )
        try:
            async with self.cache_entry.open_writer(self.agent.spec, create=True) as journal:
                lifecycle.ensure_opened(journal)
                lifecycle.process_mailbox(journal)
                journal.append_record(record)
        except ConversationBusy:
            await mailbox_client.post_message(self.cache_entry, record)

    async def clear_taint(self, *, by: str, reason: str) -> None:
        """Record that the untrusted content read so far is safe. Not allowed while a turn runs.

        Args:
            by: Who reviewed the content.
            reason: Why it is considered safe.
        """
        async with self.cache_entry.open_writer(self.agent.spec) as journal:
            journal.append_record(records.TaintCleared(by, reason))

    async def vouch_for(self, source: str, *, by: str, reason: str) -> None:
        """Record that what one source has supplied so far is safe. Not allowed while a turn runs.

        The source taints the conversation again only if it supplies different content.

        Args:
            source: An item of `taint()`.
            by: Who reviewed the content.
            reason: Why it is considered safe.

        Raises:
            UsageError: The conversation has no such source.
        """
        record = records.SourceVouched(
            source, validate_type("by", by, str), validate_type("reason", reason, str)
        )
        async with self.cache_entry.open_writer(self.agent.spec) as journal:
            branches = journal.state.branches.values()
            if not any(source in (*branch.taint, *branch.older_taint) for branch in branches):
                raise UsageError(
                    f"source {source!r:.300} is not in the taint of conversation {self.id!r}: "
                    f"{list(journal.state.root.taint)}."
                )
            journal.append_record(record)

    async def revoke_approval(self, question_id: str, *, by: str = "", reason: str = "") -> None:
        """Withdraw a remembered approval, so that later calls need approval again.

        It also reaches a running turn. The call that was approved first may still run.

        Args:
            question_id: The id of a question that was approved with `remember=`.
            by: Who withdraws the approval.
            reason: A note for the journal.

        Raises:
            DecisionError: The question was not approved with `remember=`.
        """
        revocation = records.ApprovalRevoked(
            validate_type("question_id", question_id, str),
            by=validate_type("by", by, str),
            reason=validate_type("reason", reason, str),
        )
        await mailbox_client.revoke_remembered_approval(
            self.cache_entry, self.agent.spec, revocation
        )

    # Reading.

    async def summary(self) -> Summary | None:
        """Return the status and open questions without reading the journal, or None if new."""
        return await self.cache_entry.store.summary(self.cache_entry.key)

    async def messages(self) -> list[Message]:
        """Return the whole transcript, which is empty for a new conversation."""
        with suppress(ConversationNotFound):
            async with self.cache_entry.open_reader() as journal:
                report_nested_run(journal.state.root)
                return journal.state.root.messages[:]
        return []

    async def result(
        self, *, turn_id: str | None = None, key: str | None = None
    ) -> TurnResult[OutputT] | None:
        """Return the result of a turn, by default the last one.

        Args:
            turn_id: Select the turn with this id.
            key: Select the turn with this idempotency key. It takes precedence over `turn_id`.

        Returns:
            None if the turn is running or interrupted, or if there is no such turn.
        """
        async with self.cache_entry.open_reader() as journal:
            state = journal.state
            turn = state.turns[-1] if state.turns else None
            if key is not None:
                turn = state.turns_by_key.get(key)
            elif turn_id is not None:
                matches = (turn for turn in reversed(state.turns) if turn.started.id == turn_id)
                turn = next(matches, None)
            if turn is None or turn.is_active:
                return None
            return TurnResult(state, turn, self.agent.spec.output.parse)

    async def turn_that_asked(self, question_id: str) -> str | None:
        """Return the id of the turn that raised a question, or None if no turn did.

        Args:
            question_id: The `id` of a `PendingApproval` or an `UnknownOutcome`.
        """
        async with self.cache_entry.open_reader() as journal:
            for turn in reversed(journal.state.turns):
                if any(
                    question_state.question.id == question_id
                    for question_state in turn.question_states
                ):
                    return turn.started.id
        return None

    async def taint(self) -> tuple[str, ...]:
        """Return the latest sources of untrusted content, or `()` if there is no taint."""
        with suppress(ConversationNotFound):
            async with self.cache_entry.open_reader() as journal:
                return journal.state.root.taint
        return ()

    async def remembered_approvals(self) -> list[PendingApproval]:
        """Return the questions whose approval also covers later calls, oldest first."""
        with suppress(ConversationNotFound):
            async with self.cache_entry.open_reader() as journal:
                approvals = journal.state.remembered_approvals.values()
                return [approval.question.deep_copy() for approval in approvals]
        return []

    async def unsettled(self) -> list[UnknownOutcome]:
        """Return the writes, from any turn, whose unknown outcome has not been settled."""
        async with self.cache_entry.open_reader() as journal:
            return [question.deep_copy() for question in journal.state.unsettled_outcomes]

    async def records(self, after: int = 0) -> list[tuple[int, records.AnyRecord]]:
        """Return the journal as `(position, record)` pairs. Positions start at 1.

        Args:
            after: Return only the records after this position.
        """
        async with self.cache_entry.open_reader() as journal:  # Verifies the hash chain.
            verified_position = journal.position
        entries = await self.cache_entry.store.read(self.cache_entry.key, after)
        return [
            (entry.position, chain.decode_entry(entry))
            for entry in entries
            if entry.position <= verified_position
        ]

    async def sent(self, index: int = -1) -> ModelRequest:
        """Rebuild a request as it was sent to the model.

        Args:
            index: An index into the requests that got a response. Negative counts from the end.
        """
        return history.rebuild_request(await self.records(), self.agent.spec, index)

    async def verify(self, *public_keys: str, head: str | None = None) -> Verified:
        """Verify the journal's hash chain and seals.

        Args:
            public_keys: The keys that may have sealed it. By default, that of `signing_key`.
            head: The `head` of an earlier verification, to detect removal of the last records.

        Raises:
            VerificationError: A hash or a seal does not match.
        """
        if not public_keys:
            if self.agent.spec.signing_key is None:
                raise UsageError(
                    "verify() needs a public key. Pass one, or set the agent's signing_key=."
                )
            public_keys = (self.agent.spec.signing_key.public_key,)
        entries = await self.cache_entry.store.read(self.cache_entry.key)
        return await asyncio.to_thread(  # A long journal would block the event loop for a second.
            verify_journal, entries, *public_keys, head=head, expected_key=self.cache_entry.key
        )

    # Changing the history.

    async def fork(
        self, id: str | None = None, *, turns: int | None = None
    ) -> Conversation[OutputT, DepsT]:
        """Return a copy of the conversation. An open turn is cancelled in the copy.

        Args:
            id: The copy's id, which must not exist yet. By default a new id is generated.
            turns: Copy only this many turns, from the start. By default all are copied.
        """
        entries = await self.cache_entry.store.read(self.cache_entry.key)
        copy = self.agent.conversation(id, owner=self.owner)
        async with copy.cache_entry.open_writer(self.agent.spec, create=True) as journal:
            history.fork_journal(journal, entries, self.id, turns)
        return copy

    async def add_history(
        self, messages: Iterable[Message], *, untrusted: bool | str = False
    ) -> None:
        """Append existing messages. Not allowed while a turn is open.

        Args:
            messages: Earlier turns, or a system message. Every tool call needs its result.
            untrusted: Whether they taint the conversation. A string names the source.
        """
        async with self.cache_entry.open_writer(self.agent.spec, create=True) as journal:
            history.append_history(journal, list(messages), lifecycle.get_taint_source(untrusted))

    async def take_back(self) -> Message:
        """Remove the last turn from the transcript, and return its prompt.

        Raises:
            UsageError: A tool ran in that turn, or there is no turn to remove.
        """
        async with self.cache_entry.open_writer(self.agent.spec) as journal:
            return history.remove_last_turn(journal)

    async def compact(self) -> bool:
        """Summarize the older part of the model's context window now.

        Returns:
            False if there is too little to summarize.

        Raises:
            ModelError: The model returned no complete summary. Nothing is removed.
        """
        async with self.cache_entry.open_writer(self.agent.spec) as journal:
            return await history.compact_history(journal, self.agent.spec)

    async def end(self, *, deps: DepsT | None = None) -> None:
        """Run the `conversation_end` hooks. The conversation can still be continued.

        Args:
            deps: For hooks that take them, if the agent has no `deps_factory`.
        """
        spec = self.agent.spec
        started = None
        if any(hook.callback.takes_deps for hook in spec.policy.hooks):
            with suppress(ConversationNotFound):
                async with self.cache_entry.open_reader() as journal:
                    started = journal.state.turns[-1].started if journal.state.turns else None
        await run_conversation_end_hooks(spec, self.cache_entry.key, deps, started)

    async def delete(self) -> None:
        """Delete the conversation, and the data that its tools keep for it, such as undo history.

        Raises:
            ConversationNotFound: It does not exist. The `on_delete` functions still run.
        """
        not_found_error = None
        try:
            await self.cache_entry.store.delete(self.cache_entry.key)
        except ConversationNotFound as error:  # An earlier delete may have failed in on_delete.
            not_found_error = error
        for on_delete in self.agent.spec.list_delete_callbacks():
            await callbacks.invoke_callback(on_delete, self.owner, self.id)
        if not_found_error:
            raise not_found_error
