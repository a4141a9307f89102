"""The exceptions that Turnkeep raises. All derive from `TurnkeepError`."""

from typing import Any, Literal


class TurnkeepError(Exception):
    """The base class of all Turnkeep exceptions."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls `__init__` with `args`, which hold the message and not its parameters.
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_type: type[TurnkeepError], args: tuple[Any, ...]) -> TurnkeepError:
    """Create an `error_type` with `args`, calling only its built-in base class's `__init__`."""
    error = error_type.__new__(error_type)
    super(TurnkeepError, error).__init__(*args)
    return error


class UsageError(TurnkeepError, ValueError):
    """An argument or operation is invalid. The message says what to change. Also a `ValueError`."""


class MissingExtra(UsageError, ImportError):
    """A feature requires an extra that is not installed. Also an `ImportError`."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra. In a clone of Turnkeep, run: "
            f'pip install ".[{extra}]" '
            f"(with no clone, reinstall it from the same source as turnkeep[{extra}])."
        )


class ConversationNotFound(UsageError):
    """The store has no conversation with this id for this owner."""

    def __init__(self, conversation_id: str) -> None:
        super().__init__(
            f"There is no conversation {conversation_id!r} in this store. Ids are scoped to an "
            "owner, so check both the id and owner= (--owner on the command line)."
        )


class ConversationBusy(TurnkeepError):
    """Another task or process holds the conversation's claim, which is its write lock."""

    def __init__(self, conversation_id: str) -> None:
        super().__init__(
            f"Conversation {conversation_id!r} is being run elsewhere. "
            "Any decision that you sent has reached it. Wait for that turn, steer it, or cancel it."
        )


class ConversationMoved(UsageError):
    """`turnkeep copy` moved the conversation to another store. The source copy is read-only."""

    def __init__(self, conversation_id: str) -> None:
        super().__init__(
            f"Conversation {conversation_id!r} was moved by `turnkeep copy`, and runs only in "
            "the other store. If that copy was interrupted, run it again."
        )


class ConversationPaused(UsageError):
    """A new message was sent while the last turn is waiting for a decision, or to be resumed."""


class WrongAgent(UsageError):
    """The turn belongs to another agent, or to an unnamed agent that may be another."""


class ToolUnavailable(UsageError):
    """Recovery or a keyed rerun left a turn unchanged, for lack of a pending tool or reviewer."""


class DecisionError(UsageError):
    """A decision is unknown, stale, of the wrong kind, or in conflict with an earlier one."""


class PromptBlocked(TurnkeepError):
    """A hook blocked the user's message. Nothing was recorded."""


class AmbiguousResume(TurnkeepError):
    """A resume with `strict=True` found in-flight work that it would have to repeat."""


class NoOutput(TurnkeepError):
    """`TurnResult.output` was read on a turn that did not complete."""


class IllegalTransition(TurnkeepError):
    """A record implies a phase transition that the transition table does not allow."""


class VerificationError(TurnkeepError):
    """A journal does not match its hashes or seals, or a passkey proof is invalid.

    Args:
        message: A description of the mismatch.
        position: The position of the first invalid record, also available as an attribute.
    """

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


class StoreError(TurnkeepError):
    """The store could not be read or written. No tool ran without its start being recorded."""


class StoreDamaged(StoreError):
    """The store is corrupt, or was modified outside Turnkeep."""


class StoreTooNew(StoreError):
    """The store was written by a newer version of Turnkeep."""


class ClaimLost(StoreError):
    """Another process has taken over the conversation's claim, so this one cannot append."""


class TurnDriverError(UsageError):
    """The operation is invalid in the driver's current state. Nothing changed."""


class ToolError(TurnkeepError):
    """Raise this in a tool to tell the model that the call had no effect, and why."""


class OutcomeUnknown(TurnkeepError):
    """Raise this in a tool that cannot determine whether its side effect happened."""


class StepError(TurnkeepError):
    """A workflow's step has no value to return. Each argument is also an attribute.

    Args:
        step: The name of the step's tool or agent.
        call_id: The id of the step's call.
        reason: The recorded error, or why the recorded result cannot be used.
    """

    def __init__(self, step: str, call_id: str, reason: str) -> None:
        super().__init__(f"{step}: {reason}")
        self.step = step
        self.call_id = call_id
        self.reason = reason


class StepDenied(StepError):
    """A person, a rule or a hook denied a workflow's step, which did not run."""


class StepFailed(StepError):
    """A workflow's step raised an exception, had invalid arguments, or gave no answer."""


class StepResultInvalid(StepError):
    """A workflow's step ran, but its result is withheld or does not match its return type."""


ModelErrorKind = Literal[
    "auth",
    "quota",
    "bad_request",
    "blocked",
    "context_overflow",
    "rate_limit",
    "unavailable",
    "timeout",
    "connection",
    "protocol",
]
"""The cause of a `ModelError`. `blocked` means that the provider stopped the agent for review."""

_TRANSIENT_KINDS = frozenset({"rate_limit", "unavailable", "timeout", "connection"})


class ModelError(TurnkeepError):
    """A model call failed. Each argument but `message` is also an attribute.

    Args:
        message: A description that includes the provider's error text.
        kind: The cause of the failure.
        status: The HTTP status code, if there was a response.
        retry_after: The delay in seconds that the provider requested.
        retryable: Whether to retry. By default, true for `rate_limit`, `unavailable`, `timeout`
            and `connection`.
        request_id: The provider's id for the request, if it sent one. It ends the error's text.
    """

    def __init__(
        self,
        message: str,
        kind: ModelErrorKind = "unavailable",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retry_after = retry_after
        self.retryable = kind in _TRANSIENT_KINDS if retryable is None else retryable
        self.request_id = request_id

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message} (request id: {self.request_id})" if self.request_id else message
