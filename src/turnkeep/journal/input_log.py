"""The part of a conversation's state that says which of its inputs are trusted."""

from collections.abc import Iterator

from msgspec import Struct

from turnkeep.journal.records import PlanMade, ToolStarted
from turnkeep.messages import ToolDefinition


class UserInput(Struct, frozen=True):
    """A message from the user's side of the root branch.

    Attributes:
        text: The message's text, or None if it is untrusted.
        is_request: Whether it is a prompt or a steering message, as opposed to context.
    """

    text: str | None
    is_request: bool


class UntrustedContent(Struct, frozen=True):
    """Text that tainted a branch.

    Attributes:
        sources: The names of its sources.
        text: The text.
        is_text_only: Whether `text` is all of it: it came without media, calls or reasoning.
    """

    sources: tuple[str, ...]
    text: str
    is_text_only: bool


class InputLog(Struct, eq=False):
    """The inputs of all branches, by trust. Only `journal.fold` modifies it.

    Attributes:
        user_inputs: The user's messages, oldest first.
        turn_start: The index in `user_inputs` at which the latest root turn began.
        request_count: The count of prompts and steering messages so far.
        trusted_results: The results that no untrusted content can have influenced, and the
            untrusted content that a person has declared safe.
        untrusted_contents: The rest of the untrusted content.
        read_count: The count of times that untrusted content was read.
        last_reads: For each source, `read_count` when it last supplied content.
        vouched_contents: The content that a person vouched for. It does not taint again.
        has_tainted_write: Whether untrusted content may have been written anywhere, so that a
            trusted tool can return it.
        has_tainted_call: Whether a call has followed or returned untrusted content, which may have
            changed what a toolset lists.
        trusted_definitions: The tools that the root branch's model was offered before that.
        turn_starts: The latest attempt of each call in the latest root turn, by call id. The
            planner's calls are left out.
        result_tools: The tools that have returned a result in that turn, except to the planner.
        plan: The plan for the latest request, or None if the planner has not finished one.
    """

    user_inputs: list[UserInput] = []
    turn_start: int = 0
    request_count: int = 0
    trusted_results: list[str] = []
    untrusted_contents: list[UntrustedContent] = []
    read_count: int = 0
    last_reads: dict[str, int] = {}
    vouched_contents: frozenset[UntrustedContent] = frozenset()
    has_tainted_write: bool = False
    has_tainted_call: bool = False
    trusted_definitions: dict[str, ToolDefinition] = {}
    turn_starts: dict[str, ToolStarted] = {}
    result_tools: set[str] = set()
    plan: PlanMade | None = None

    @property
    def plan_id(self) -> str:
        """The id of the plan for the latest request, which is also that of its planner's branch."""
        # A call id, which names a delegate's branch, has no dot.
        return f"plan.{self.request_count}"

    def iterate_user_texts(self) -> Iterator[str]:
        """Yield the text of each trusted message of the user, newest first."""
        return (item.text for item in reversed(self.user_inputs) if item.text)
