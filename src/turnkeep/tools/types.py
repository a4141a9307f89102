"""The values that pass between a tool and the runtime."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from turnkeep.journal.records import ToolFinished
from turnkeep.messages import Media


class ToolContext[DepsT = Any](Struct, frozen=True):
    """The context of one call, passed to a tool that has a parameter of this type.

    The model does not see that parameter. `ToolContext[MyDeps]` declares the type of `deps`.

    Attributes:
        deps: The `deps` value of the run.
        idempotency_key: A key for external services, which is the same on every attempt of a call.
        call_id: The id of the tool call.
        turn_id: The id of the turn.
        conversation_id: The id of the conversation.
        owner: The owner (tenant) of the conversation, or None if it has none.
        progress: Emits its argument as a `ToolProgress` event. It may be called from any thread.
        results: The results of earlier calls, by call id.
        restricted: Returns `"deny"` or `"ask"` if such a rule matches a `Subject` under its `kind`,
            and `""` otherwise. A tool uses it to filter what it finds, such as search results.
        is_ruled: Returns whether any deny or ask rule applies to a subject `kind`.
        task_token: The secret that `Agent.deliver_result` needs to finish this call later. It is
            valid before the body starts, and the same on every attempt.
        state: A JSON dict that all tools of the conversation share. Changes are committed with
            the call's result, and discarded if the tool raises.
    """

    deps: DepsT
    idempotency_key: str
    call_id: str
    turn_id: str
    conversation_id: str
    owner: str | None
    progress: Callable[[str], None]
    results: Mapping[str, ToolFinished]
    restricted: Callable[[Subject], Literal["deny", "ask", ""]]
    is_ruled: Callable[[str], bool]
    task_token: str = ""
    state: dict[str, Any] = {}

    def __repr__(self) -> str:  # It omits `task_token` and `deps`, which can be secret.
        return f"ToolContext(conversation_id={self.conversation_id!r}, call_id={self.call_id!r})"


class ToolOutput(Struct, frozen=True):
    """A tool result with attachments or metadata.

    Attributes:
        content: The result for the model. A value other than a string is sent as JSON.
        media: Files to attach to the result.
        untrusted: The name of an untrusted source. If set, the result taints the conversation.
        edited: The paths of the files that the call changed.
        data: A JSON value for the journal and the events. It is not sent to the model.
        failed: Whether to record the call as failed, with all of `content` as the error. Set it
            only if the call is known to have ended.
    """

    content: Any = ""
    media: Sequence[Media] = ()
    untrusted: str = ""
    edited: Sequence[str] = ()
    data: Any = None
    failed: bool = False


class Reconciled(Struct, frozen=True):
    """The outcome of an interrupted call, as determined by the tool's `reconcile` function.

    Attributes:
        state: Whether the call took effect.
        result: The result of the call, if `state` is `"done"`.
    """

    state: Literal["done", "not_done", "unknown"]
    result: Any = None

    @classmethod
    def done(cls, result: Any = "Done.") -> Reconciled:
        """Report that the call took effect, so that it is not run again.

        Args:
            result: The value to record as the call's result.
        """
        return cls("done", result)

    @classmethod
    def not_done(cls) -> Reconciled:
        """Report that the call had no effect, so that it is safe to run again."""
        return cls("not_done")

    @classmethod
    def unknown(cls) -> Reconciled:
        """Report that the outcome cannot be determined, so that it remains unknown."""
        return cls("unknown")


class Subject(Struct, frozen=True):
    """One part of a call that rules can match, such as one command of a pipeline.

    Attributes:
        text: The text that a rule's pattern is matched against.
        kind: A name, in addition to the tool's, under which rules apply to this subject.
        cleared: If true, the subject needs no allow rule. Deny and ask rules still apply.
        aliases: Other forms of `text`. A rule matches `text` or any of these.
        guard: Restricts the allow rules that count. `"anchored"` requires a pattern that does not
            start with `*`, and `"exact"` requires a pattern without `*`.
        incidental: If true, only rules that name `kind` apply, as for a path in a shell command.
        syntax: How a rule's pattern is read. For `"path"`, it is a gitignore pattern. For
            `"domain"`, `text` is `domain:HOST`, and `*` in an allow rule matches within one label.
        opaque: If true, what the subject does is unknown. While any deny or ask rule applies to
            its kind, it then needs an allow rule even if it is cleared.
    """

    text: str
    kind: str = ""
    cleared: bool = False
    aliases: Sequence[str] = ()
    guard: Literal["", "anchored", "exact"] = ""
    incidental: bool = False
    syntax: Literal["text", "path", "domain"] = "text"
    opaque: bool = False


class Assessment(Struct, frozen=True):
    """The properties of one call, as computed from its arguments by the tool's `assess` function.

    Attributes:
        needs: The capabilities that the call uses. If not None, it replaces the tool's `needs`.
        subjects: The parts of the call that rules are matched against.
        question: If set, a person is asked this question unless allow rules cover all `subjects`.
        sensitive: If true, neither the accept-edits mode nor an approval of the whole tool answers
            the question.
        refusal: If set, the call is denied with this reason.
    """

    needs: Collection[str] | None = None
    subjects: Sequence[Subject] = ()
    question: str = ""
    sensitive: bool = False
    refusal: str = ""
