"""A conversation as a chat front end sees it: messages with ids, and the state of each call."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from turnkeep._internal.json_codec import encode_json
from turnkeep.decisions import Question
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Message, ToolCall, ToolResult
from turnkeep.server.secret_masking import mask_model_args
from turnkeep.turn.branch_writer import format_edit_note
from turnkeep.turn.spec import AgentSpec


def compute_digest(value: object) -> str:
    """Return a short hash of the JSON form of `value`."""
    return sha256(encode_json(value)).hexdigest()[:16]


class MessageKey(NamedTuple):
    """The idempotency key of a client's message, which is all that the journal records of its id.

    `content_digest` identifies the message as it was before prompt hooks changed it.
    """

    message_id: str
    content_digest: str = ""
    run_digest: str = ""

    def __str__(self) -> str:
        return f"chat:{self.content_digest}:{self.run_digest} {self.message_id}"

    @classmethod
    def parse_key(cls, key: str | None) -> Self | None:
        """Return the parts of `key`, or None if no chat front end sent its message."""
        prefix, _, message_id = (key or "").partition(" ")
        match prefix.split(":"):
            case ["chat", content_digest, run_digest]:
                return cls(message_id, content_digest, run_digest)
            case ["ag-ui"]:  # Journal formats 1 and 2 have no digests.
                return cls(message_id)
        return None


class Exchange(NamedTuple):
    """A client's message that started `turn`, or that answered its call `reply_call_id`."""

    key: MessageKey
    turn: TurnSummary
    reply_call_id: str | None = None


def get_prompt_key(turn: TurnSummary) -> MessageKey:
    """Return the key of the prompt of `turn`, with a derived id if no front end sent it."""
    return MessageKey.parse_key(turn.started.key) or MessageKey(f"{turn.started.id}_0")


def list_exchanges(state: State) -> list[Exchange]:
    """Return the prompt of each turn in the transcript, each followed by that turn's replies."""
    replies: dict[str, list[Exchange]] = {}
    for raw_key, (turn, question, _) in state.replies_by_key.items():
        if key := MessageKey.parse_key(raw_key):
            replies.setdefault(turn.started.id, []).append(Exchange(key, turn, question.call_id))
    return [
        exchange
        for turn in state.turns
        if not turn.is_removed
        for exchange in (Exchange(get_prompt_key(turn), turn), *replies.get(turn.started.id, ()))
    ]


def list_removed_turns(state: State, message_id: str | None) -> list[TurnSummary]:
    """Return the removed turns that the client's message `message_id` started or answered."""
    replies = ((key, turn) for key, (turn, *_) in state.replies_by_key.items())
    return [
        turn
        for raw_key, turn in chain(state.turns_by_key.items(), replies)
        if turn.is_removed
        and (key := MessageKey.parse_key(raw_key))
        and key.message_id == message_id
    ]


class TranscriptEntry(NamedTuple):
    """A `message` of the transcript, with its `id` and that of its turn, or `""`."""

    id: str
    message: Message
    turn_id: str = ""


def iterate_entries(state: State, start: int = 0) -> Iterator[TranscriptEntry]:
    """Yield the transcript from index `start`, without system messages."""
    messages = state.root.messages
    entries: dict[int, TranscriptEntry] = {}
    for turn in state.turns:
        if not turn.is_removed and turn.message_start >= start:
            turn_id = turn.started.id
            for index, message in enumerate(messages[turn.message_start : turn.message_end]):
                id = f"{turn_id}_{index}" if index else get_prompt_key(turn).message_id
                entries[turn.message_start + index] = TranscriptEntry(id, message, turn_id)
    for index in range(start, len(messages)):
        if messages[index].role != "system":
            yield entries.get(index) or TranscriptEntry(f"message_{index}", messages[index])


class CallView(NamedTuple):
    """A call that has a `result`, waits for `question`, or is running if it has neither."""

    id: str
    tool: str
    args: Any
    result: ToolFinished | ToolResult | None = None
    question: Question | None = None


def _remove_model_instructions(result: ToolFinished, args: Any) -> ToolFinished:
    """Return `result`, of a call that ran with `args`, without the text that directs the model."""
    if result.outcome == "unknown":
        return replace(result, content="The call started, and may or may not have taken effect.")
    return replace(result, content=result.content.removesuffix(format_edit_note(args)))


def build_call_view(spec: AgentSpec, state: State, call: ToolCall) -> CallView | None:
    """Return the state of the root agent's `call`, or None while an earlier call blocks it.

    A blocked call is hidden, because a client would run it or wait for it.
    """
    if result := state.root.results.get(call.id):
        args = state.root.finished_call_args.get(call.id)
        if args is None:
            args = mask_model_args(spec, state, call)
        return CallView(call.id, call.name, args, _remove_model_instructions(result, args))
    if call_state := state.find_open_call(call.id):
        if (asked := call_state.question_state) and asked.is_open:
            return CallView(call.id, call.name, asked.question.args, question=asked.question)
        if start := call_state.last_start:
            return CallView(call.id, call.name, start.args)
    return None
