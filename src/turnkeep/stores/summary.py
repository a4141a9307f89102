"""The identity of a conversation in a store, and its entry in a listing."""

from typing import NamedTuple

from turnkeep.decisions import Question, UnknownOutcome
from turnkeep.messages import Value


class Key(NamedTuple):
    """Identifies a conversation within a store.

    Attributes:
        owner: The tenant that owns the conversation, or an empty string if it has none.
        id: The conversation's id, which is unique for its owner.
    """

    owner: str
    id: str


class Summary(Value, frozen=True):
    """A conversation's entry in a listing, updated whenever its status or its questions change.

    Attributes:
        id: The conversation's id.
        owner: The tenant that owns the conversation, or an empty string if it has none.
        status: The status of the last turn, or `"moved"` after a move to another store.
        agent: The name of the agent that started the last turn.
        title: A short title, taken from the first user message.
        created_at: The Unix time of the first record.
        updated_at: The Unix time of the last record when this summary was written.
        records: The number of records in the journal when this summary was written.
        waiting: The open questions that block the paused turn.
        wake_at: The Unix time at which a paused turn must be resumed even without an answer.
        cursor: The value to pass as `before` to list the conversations older than this one.
        unsettled: The writes with an unknown outcome that are not in `waiting`.
        unclaimed: True if the status is `"running"` but no live process holds the claim: the
            turn was interrupted, or it was submitted and has not started.
        tools: The tools that had started or waited when this summary was written, in order of
            first use. Those of delegates are included, and those of reviewers are not.
        idempotency_key: The first idempotency key that a turn was started with, or None.
    """

    id: str
    owner: str
    status: str
    agent: str
    title: str
    created_at: float
    updated_at: float
    records: int
    waiting: tuple[Question, ...] = ()
    wake_at: float | None = None
    cursor: int = 0
    unsettled: tuple[UnknownOutcome, ...] = ()
    unclaimed: bool = False
    tools: tuple[str, ...] = ()
    idempotency_key: str | None = None

    @property
    def key(self) -> Key:
        """The conversation's `owner` and `id`, as the methods of `Store` take them."""
        return Key(self.owner, self.id)

    @property
    def questions(self) -> tuple[Question, ...]:
        """Every question that needs a person's answer: `waiting`, then `unsettled`."""
        return self.waiting + self.unsettled
