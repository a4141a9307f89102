"""Follows a turn for a chat front end, and keeps the client's copy equal to the transcript.

The journal supplies every step, call and result. Live deltas only preview the response that the
model is writing, so a lost or discarded delta is corrected when that response is recorded.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from itertools import groupby
from typing import Any, Literal

from turnkeep import events
from turnkeep._internal.identifiers import generate_id
from turnkeep.decisions import Deny, Question
from turnkeep.dispatch.base import AnyConversation, get_conversation_key
from turnkeep.errors import TurnkeepError
from turnkeep.journal import phases, records
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Message, Reasoning, ToolCall
from turnkeep.results import TurnResult
from turnkeep.server.chat_reader import ChatReader
from turnkeep.server.event_stream import build_stalled_error, get_stopped_turn_result
from turnkeep.server.responses import KEEP_ALIVE, ApiError, Problem, build_problem, encode_events
from turnkeep.server.routes.chat.submission import ChatInput, ChatSubmitter, Submission
from turnkeep.server.routes.chat.transcript import CallView, build_call_view
from turnkeep.server.routing import ApiRequest
from turnkeep.server.secret_masking import may_have_secrets
from turnkeep.stores.pubsub import JournalAppended, RunEnded, Subscription, Update
from turnkeep.turn.model_call import PORTABLE_CALL_ID_PATTERN

type BlockKind = Literal["text", "reasoning"]
type CallStatus = Literal["streaming", "open", "finished"]

CLIENT_STATE_KEY = "client_state"


def list_blocks(request: ApiRequest, message: Message) -> list[tuple[BlockKind, str]]:
    """Return the reasoning of `message` if the principal may see it, and then its text."""
    parts = message.parts if _can_view_reasoning(request) else ()
    reasoning = "".join(part.text for part in parts if type(part) is Reasoning)
    blocks: list[tuple[BlockKind, str]] = [("reasoning", reasoning), ("text", message.text)]
    return [(kind, text) for kind, text in blocks if text]


def _can_view_reasoning(request: ApiRequest) -> bool:
    return request.can_view_internals or request.backend.show_reasoning


class _Draft:
    """The fragments that the client has of a response that is not in the transcript yet."""

    def __init__(self) -> None:
        self.blocks: dict[BlockKind, list[str]] = {}
        self.arguments: dict[tuple[str, str], list[str]] = {}  # By call id and tool name.

    def is_prefix_of(self, blocks: dict[BlockKind, str], calls: list[ToolCall]) -> bool:
        arguments = {(call.id, call.name): call.arguments for call in calls}
        return all(
            blocks.get(kind, "").startswith("".join(fragments))
            for kind, fragments in self.blocks.items()
        ) and all(
            key in arguments and arguments[key].startswith("".join(fragments))
            for key, fragments in self.arguments.items()
        )


class ChatStream(ABC):
    """The response to one chat request. A subclass encodes it in one protocol.

    A step is one model response, with the results of its calls.

    Attributes:
        call_statuses: What the client has of each call that this stream can update, by call id.
        submission: The turn that the stream follows, once the request is recorded.
        state: The conversation's state, from then on.
        step_index: The index of the current step's message among the messages of the turn.
    """

    submission: Submission
    state: State

    def __init__(
        self, request: ApiRequest, conversation: AnyConversation, chat_input: ChatInput
    ) -> None:
        self.request = request
        self.conversation = conversation
        self.chat_input = chat_input
        self.call_statuses: dict[str, CallStatus] = {}
        self.step_index = 0
        self._buffer: list[object] = []
        self._turn: TurnSummary | None = None
        self._message_count = 0
        self._step: Message | None = None
        self._calls: list[ToolCall] = []
        self._draft: _Draft | None = None
        self._open_block: tuple[BlockKind, str] | None = None
        self._announced_position = 0
        self._client_state: Any = None

    # The protocol.

    @abstractmethod
    def write_start(self) -> None:
        """Begin the response."""

    @abstractmethod
    def write_step_start(self) -> None:
        """Begin a step."""

    @abstractmethod
    def write_step_reset(self) -> None:
        """Remove the content of the current step from the client."""

    def write_corrections(self) -> None:  # noqa: B027
        """Complete a reset, now that the client should have exactly the transcript."""

    @abstractmethod
    def write_block_start(self, kind: BlockKind, id: str) -> None: ...

    @abstractmethod
    def write_block_delta(self, kind: BlockKind, id: str, text: str) -> None: ...

    @abstractmethod
    def write_block_end(self, kind: BlockKind, id: str) -> None: ...

    @abstractmethod
    def write_arguments(self, call_id: str, tool: str, fragment: str) -> None:
        """Append to a call's arguments, first starting the call if it has no status."""

    @abstractmethod
    def write_call(self, call: CallView) -> None:
        """Send what the client lacks of `call`, other than its question."""

    @abstractmethod
    def write_questions(self, questions: Sequence[Question]) -> None:
        """Send the questions for which the turn has paused."""

    def write_sources(self, message: Message) -> None:  # noqa: B027
        """Send the pages that the text of `message` cites, if the protocol has events for them."""

    @abstractmethod
    def write_partial_output(self, value: Any) -> None: ...

    @abstractmethod
    def write_client_state(self, previous: Any, current: Any) -> None: ...

    @abstractmethod
    def write_result(self, result: TurnResult[Any] | None) -> None:
        """End the response. `result` is None if the conversation has no turn."""

    @abstractmethod
    def write_error(self, problem: Problem) -> None: ...

    def write_event(self, event: object) -> None:
        self._buffer.append(event)

    def build_call_view(self, call: ToolCall) -> CallView | None:
        return build_call_view(self.request.agent.spec, self.state, call)

    def close_block(self) -> None:
        """End the open text or reasoning block, if there is one."""
        if self._open_block:
            self.write_block_end(*self._open_block)
            self._open_block = None

    # Following the turn.

    async def stream_chunks(self) -> AsyncGenerator[bytes]:
        """Record the request, and yield the encoded response from when it has been accepted."""
        request, conversation = self.request, self.conversation
        key = get_conversation_key(conversation)
        async with (
            request.backend.open_subscription(conversation, request.principal) as updates,
            request.backend.chat_readers.open_reader(request.agent.store, key) as reader,
        ):
            self.state = reader.state
            submitter = ChatSubmitter(request, conversation, self.state, self.chat_input)
            self.submission = await submitter.submit_input()
            if self.submission.has_input:
                self._client_state = self.state.tool_state.get(CLIENT_STATE_KEY)
            self.write_start()
            self._synchronize_turn()
            if not self.submission.has_input:
                self._restore_draft(reader, updates)
            yield self._flush_buffer()
            try:
                async for chunk in self._follow_turn(reader, updates):
                    yield chunk
            except TurnkeepError as error:
                reader.reset_state()
                self.close_block()
                self.write_error(build_problem(error))
                yield self._flush_buffer()

    async def _follow_turn(self, reader: ChatReader, updates: Subscription) -> AsyncIterator[bytes]:
        """Yield the turn's updates until it pauses or ends, and then the end of the response."""
        result = await self._get_result() if self.submission.is_idle else None
        while self.submission.turn_id and result is None:
            update = await anext(updates, None)
            if update is None:
                message = "The service is shutting down. The turn resumes on restart."
                raise ApiError(503, "stopping", message)
            await self._apply_update(reader, updates, update)
            is_timeout = isinstance(update, JournalAppended) and update.position is None
            if self._buffer or is_timeout:
                yield self._flush_buffer()
            if is_timeout or isinstance(update, RunEnded):
                result = await self._get_result()
            if result is None and isinstance(update, RunEnded) and update.error:
                raise build_stalled_error(update, self.request.can_view_internals)
        if result:
            await self._finish_turn(reader, updates, result)
        self.write_result(result)
        yield self._flush_buffer()
        # After a pause, any number of the principal's clients may still poll for the end.
        if result and self._turn and self._turn.is_final and not self._turn.question_states:
            reader.delivered_turn_ids[self.request.principal.name] = result.turn_id

    def _restore_draft(self, reader: ChatReader, updates: Subscription) -> None:
        """Send the text of a response that began before `updates` did, if this process has it."""
        run = self.request.agent.store.news.get_live_run(updates.topic)
        output = run and run.outputs.get(("text", "", ""))
        if output and not output.is_remote:
            buffered = updates.drain_updates()
            if all(isinstance(update, events.Event) for update in buffered):
                self._announced_position = reader.position
                self._apply_events([events.TextDelta("".join(output.chunks))])
            else:  # `output` may belong to a later response than the one in the state.
                for update in buffered:
                    updates.enqueue_update(update)

    def _flush_buffer(self) -> bytes:
        chunk = encode_events(self._buffer)
        self._buffer = []
        return chunk or KEEP_ALIVE

    async def _get_result(self) -> TurnResult[Any] | None:
        submission = self.submission
        return await get_stopped_turn_result(
            self.conversation, submission.turn_id, submission.decisions
        )

    async def _apply_update(
        self, reader: ChatReader, updates: Subscription, update: Update
    ) -> None:
        if isinstance(update, JournalAppended):
            new_records = await reader.fold_until(update.position)
            if update.position or new_records:
                self._announced_position = update.position or reader.position
            self._synchronize_turn(new_records)
        elif isinstance(update, events.Event):
            live_events = [update, *updates.drain_events()]
            # A delta is dropped if the response's start was missed, or if its end is folded.
            if self._announced_position >= reader.position:
                self._apply_events(live_events)

    async def _finish_turn(
        self, reader: ChatReader, updates: Subscription, result: TurnResult[Any]
    ) -> None:
        """Send the rest of the turn that stopped with `result`, and its questions."""
        updates.close()
        async for update in updates:
            await self._apply_update(reader, updates, update)
        self._synchronize_turn(await reader.fold_until(None))
        is_interrupted = result.status in ("cancelled", "failed")
        if self._draft and (self._draft.arguments or not is_interrupted):
            self._discard_draft()
        elif self._step and "streaming" in self.call_statuses.values():
            self._reset_step(call.id for call in self._step.tool_calls)
            self._write_step(self._step, _Draft())
            self._update_calls()
        self.close_block()
        if result.status == "paused":
            self.write_questions(result.questions)

    def _synchronize_turn(self, new_records: Iterable[records.AnyRecord] = ()) -> None:
        """Send what the state has gained. `new_records` were folded since the last call."""
        turn = self._turn or self._locate_turn()
        if turn is None or turn.is_removed:
            return
        start = turn.message_start + self._message_count
        for message in self.state.root.messages[start : turn.message_end]:
            if message.role == "assistant":
                self._update_calls()
                self._write_step(message, self._open_draft())
            self._message_count += 1
        if any(type(item) is records.ModelRequested and not item.branch for item in new_records):
            self._discard_draft()
        self._update_calls()
        self._close_delegated_calls(turn)
        self.write_corrections()
        client_state = self.state.tool_state.get(CLIENT_STATE_KEY)
        if client_state != self._client_state:
            self.write_client_state(self._client_state, client_state)
            self._client_state = client_state

    def _locate_turn(self) -> TurnSummary | None:
        """Find the turn once it is folded, and skip the steps that the client already has."""
        turns = self.state.list_turns_since(self.submission.turn_id or "")
        if not turns:
            return None
        turn = self._turn = turns[0]
        messages = self.state.root.messages[turn.message_start : turn.message_end]
        for index, message in enumerate(messages):
            calls = message.tool_calls
            if any(call.id in self.call_statuses for call in calls):
                self._calls = calls
            elif any(call.id == self.submission.reply_call_id for call in calls):
                # Its visible calls are in an earlier message, which this stream cannot update.
                self._calls = [call for call in calls if not self.build_call_view(call)]
            else:
                continue
            self.step_index = index
            self._message_count = index + 1
        return turn

    # Steps.

    def _open_draft(self) -> _Draft:
        if self._draft is None:
            self.close_block()
            self.step_index = self._message_count
            self.write_step_start()
            self._draft = _Draft()
        return self._draft

    def _reset_step(self, call_ids: Iterable[str]) -> None:
        self.close_block()
        self.write_step_reset()
        for call_id in call_ids:
            self.call_statuses.pop(call_id, None)

    def _discard_draft(self) -> None:
        if self._draft and (self._draft.blocks or self._draft.arguments):
            self._reset_step(call_id for call_id, _ in self._draft.arguments)
            self._draft = _Draft()

    def _write_step(self, message: Message, draft: _Draft) -> None:
        """Send what `draft` lacks of `message`, or all of it if they differ."""
        blocks = dict(list_blocks(self.request, message))
        if not draft.is_prefix_of(blocks, message.tool_calls):
            self._discard_draft()
            draft = _Draft()
        for kind, text in blocks.items():
            self.append_text(kind, text[sum(map(len, draft.blocks.get(kind, ()))) :])
        self.close_block()
        self.write_sources(message)
        for call in message.tool_calls:
            if (fragments := draft.arguments.get((call.id, call.name))) is not None:
                self.write_arguments(call.id, call.name, call.arguments[sum(map(len, fragments)) :])
        self._draft = None
        self._step = message
        self._calls = message.tool_calls

    def append_text(self, kind: BlockKind, text: str) -> None:
        """Append `text` to the open block, first starting a block of `kind` if necessary."""
        if text:
            if self._open_block is None or self._open_block[0] != kind:
                self.close_block()
                self._open_block = (kind, generate_id(kind))
                self.write_block_start(*self._open_block)
            self.write_block_delta(*self._open_block, text)

    def _update_calls(self) -> None:
        """Send the changes of the current step's calls."""
        statuses = self.call_statuses
        self._calls = [call for call in self._calls if statuses.get(call.id) != "finished"]
        for call in self._calls:
            view = self.build_call_view(call)
            if view and (view.result or statuses.get(call.id) != "open"):
                self.write_call(view)
                statuses[call.id] = "finished" if view.result else "open"

    def _close_delegated_calls(self, turn: TurnSummary) -> None:
        """Finish the delegates' calls that the client was asked about. It gets no result text."""
        for asked in turn.question_states:
            question = asked.question
            call_id = question.call_id
            if asked.record.branch and self.call_statuses.get(call_id) == "open":
                if self.state.find_open_call(call_id) is None:
                    result = records.ToolFinished(
                        call_id,
                        "denied" if isinstance(asked.decision, Deny) else "ran",
                        "The call has ended, and the delegate has its outcome.",
                    )
                    self.write_call(CallView(call_id, question.tool, question.args, result))
                    self.call_statuses[call_id] = "finished"

    def _apply_events(self, live_events: list[events.Event]) -> None:
        """Add `live_events` to the draft, merging adjacent deltas because events are costly."""
        turn = self.state.root.turn
        if (
            not turn
            or turn.summary is not self._turn
            or type(turn.phase) is not phases.TurnInFlight
        ):
            return
        for _, group in groupby(live_events if turn.response is None else (), _get_merge_key):
            batch: list[Any] = list(group)
            match batch[-1]:
                case events.TextDelta():
                    self._extend_draft("text", batch)
                case events.ReasoningDelta() if _can_view_reasoning(self.request):
                    self._extend_draft("reasoning", batch)
                case events.ToolCallDelta(tool=tool, call_id=call_id) if (
                    tool
                    and PORTABLE_CALL_ID_PATTERN.fullmatch(call_id)
                    and call_id not in self.state.call_ids
                    and (
                        call_id in self.call_statuses
                        or not may_have_secrets(self.request.agent.spec, self.state, tool)
                    )
                ):
                    fragment = "".join([delta.arguments for delta in batch])
                    self._open_draft().arguments.setdefault((call_id, tool), []).append(fragment)
                    self.close_block()
                    self.write_arguments(call_id, tool, fragment)
                    self.call_statuses[call_id] = "streaming"
                case events.PartialOutput(value):
                    self.write_partial_output(value)
                case events.RetryScheduled():
                    self._discard_draft()
                    self.write_corrections()

    def _extend_draft(
        self, kind: BlockKind, deltas: list[events.TextDelta | events.ReasoningDelta]
    ) -> None:
        if text := "".join([delta.text for delta in deltas]):
            self._open_draft().blocks.setdefault(kind, []).append(text)
            self.append_text(kind, text)


def _get_merge_key(event: events.Event) -> object:
    return event.call_id if type(event) is events.ToolCallDelta else type(event)
