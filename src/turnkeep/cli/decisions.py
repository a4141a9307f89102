"""`turnkeep approve`, `deny`, `settle` and `retry`: record a decision and resume the turn."""

import re
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Annotated, Any

from cyclopts import Parameter

from turnkeep._internal.background_loop import wait
from turnkeep._internal.terminal_text import escape_to_single_line, format_count
from turnkeep.assistant import current_user
from turnkeep.cli import agent_selection, formatting, prompts
from turnkeep.cli.loaders import load_store
from turnkeep.cli.options import (
    ConversationArgument,
    ConversationReference,
    TurnOptions,
)
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.cli.session import TurnSession
from turnkeep.cli.target import StoredConversation, closing_store, open_conversation
from turnkeep.cli.values import apply_assignments, parse_json_object
from turnkeep.decisions import (
    ApprovalScope,
    Approve,
    Decision,
    Deny,
    PendingApproval,
    Question,
    RunAgain,
    Settle,
    UnknownOutcome,
)
from turnkeep.errors import (
    ConversationBusy,
    ConversationMoved,
    DecisionError,
    UsageError,
    WrongAgent,
)
from turnkeep.journal.mailbox_messages import MOVED_MARKER_ID
from turnkeep.journal.records import Asked
from turnkeep.runtime.conversation import Conversation
from turnkeep.runtime.turn_ownership import require_own_last_turn
from turnkeep.stores.base import Store, Summary, iterate_summaries

_QUESTION_ID = re.compile(r"q_[0-9a-f]{16}")
type _QuestionIds = Annotated[str, Parameter(help="The id of a question to decide.")]
type PostFunction = Callable[[Conversation[Any, Any]], None]


@dataclass(frozen=True, kw_only=True)
class ResumeCommandOptions(TurnOptions):
    """The options of the commands that answer a question and then resume the turn."""

    no_resume: Annotated[bool, Parameter(help="Record the answer without resuming the turn.")] = (
        False
    )


@dataclass(frozen=True, kw_only=True)
class _DecisionOptions(ResumeCommandOptions):
    """The options of the commands that record a decision."""

    reason: Annotated[str, Parameter(help="The reason, which is recorded in the journal.")] = ""
    all: Annotated[bool, Parameter(help="Decide all matching questions without showing them.")] = (
        False
    )


_DEFAULT_OPTIONS = _DecisionOptions()


def approve_calls(
    conversation: ConversationArgument,
    /,
    *question: _QuestionIds,
    args: str | None = None,
    set: list[str] | None = None,
    remember: ApprovalScope | None = None,
    vouch_for: list[str] | None = None,
    options: _DecisionOptions = _DEFAULT_OPTIONS,
) -> ExitCode:
    """Approve a pending tool call and resume the turn.

    Args:
        args: A JSON object that replaces all of the model's arguments.
        set: NAME=VALUE, to change one argument. Can be repeated.
        remember: Also allow the same arguments, or the tool, for the rest of the conversation.
        vouch_for: Declare a source of untrusted content safe, by a part of its name.
    """
    replacement_args = None if args is None else parse_json_object("--args", args)

    def build_decision(selected_question: Question) -> Decision:
        edited_args = (
            apply_assignments(
                selected_question.args if replacement_args is None else replacement_args, set
            )
            if set
            else replacement_args
        )
        return Approve(
            selected_question.id,
            edited_args,
            remember,
            options.reason,
            tuple(_find_source(selected_question, text) for text in vouch_for or ()),
            by=current_user.get_user_name(),
        )

    command = _DecisionCommand(
        "Approve",
        question_type=PendingApproval,
        allows_execution=True,
        requires_single_question=args is not None or bool(set or vouch_for),
    )
    return _record_decisions(conversation, question, options, command, build_decision)


def _find_source(question: Question, text: str) -> str:
    """Return the source in the taint of `question` that equals `text`, or alone contains it."""
    sources = question.taint if isinstance(question, PendingApproval) else ()
    matches = [text] if text in sources else [source for source in sources if text in source]
    if len(matches) != 1 or not text.strip():
        raise UsageError(
            f"--vouch-for {text!r} must match one source, and matches {len(matches)}. "
            f"The sources are: {'; '.join(sources) or 'none'}."
        )
    return matches[0]


def deny_calls(
    conversation: ConversationArgument,
    /,
    *question: _QuestionIds,
    options: _DecisionOptions = _DEFAULT_OPTIONS,
) -> ExitCode:
    """Deny a pending tool call and resume the turn. The model receives --reason."""
    return _record_decisions(
        conversation,
        question,
        options,
        _DecisionCommand("Deny", question_type=PendingApproval, allows_execution=False),
        lambda selected_question: Deny(
            selected_question.id, options.reason, by=current_user.get_user_name()
        ),
    )


def settle_call(
    conversation: ConversationArgument,
    /,
    *question: _QuestionIds,
    result: str,
    options: _DecisionOptions = _DEFAULT_OPTIONS,
) -> ExitCode:
    """Record the result of a call whose outcome is unknown, and resume the turn.

    Args:
        result: The outcome that you determined. The model receives it as the call's result.
    """
    return _record_decisions(
        conversation,
        question,
        options,
        _DecisionCommand(
            "Settle",
            question_type=UnknownOutcome,
            allows_execution=False,
            requires_single_question=True,
        ),
        lambda selected_question: Settle(
            selected_question.id, result, options.reason, by=current_user.get_user_name()
        ),
    )


def retry_calls(
    conversation: ConversationArgument,
    /,
    *question: _QuestionIds,
    options: _DecisionOptions = _DEFAULT_OPTIONS,
) -> ExitCode:
    """Rerun a call whose outcome is unknown, after you have confirmed that it had no effect."""
    return _record_decisions(
        conversation,
        question,
        options,
        _DecisionCommand("Retry", question_type=UnknownOutcome, allows_execution=True),
        lambda selected_question: RunAgain(
            selected_question.id, options.reason, by=current_user.get_user_name()
        ),
    )


@dataclass(frozen=True)
class _DecisionCommand:
    """How one decision command selects its questions.

    Attributes:
        verb: The command's name in prompts and output.
        question_type: The kind of question that the command decides.
        allows_execution: Whether the decision lets a call run.
        requires_single_question: Whether the command's options apply to only one call.
    """

    verb: str
    question_type: type[Question]
    allows_execution: bool
    requires_single_question: bool = False


def _record_decisions(
    conversation: str,
    question_ids: Sequence[str],
    options: _DecisionOptions,
    command: _DecisionCommand,
    build_decision: Callable[[Question], Decision],
) -> ExitCode:
    """Record `build_decision(question)` for each selected question and resume the turn.

    `conversation` is a conversation id, or a question id from which the conversation is looked up.
    Without `question_ids`, `_select_questions` chooses the questions.
    """
    reference, question_ids = resolve_question_argument(
        options.build_reference(conversation), question_ids
    )
    with open_conversation(reference) as stored:
        if stored.summary.status == MOVED_MARKER_ID:
            raise ConversationMoved(reference.id)
        questions = (
            _get_questions_by_id(stored, question_ids)
            if question_ids
            else _select_questions(stored, command, options.all)
        )
        if command.requires_single_question and len(questions) > 1:
            raise UsageError(
                f"--args, --set and --result apply to one call, but {len(questions)} questions "
                "are selected. Pass one question id."
            )
        decisions = [build_decision(question) for question in questions]
        decided_ids = [decision.id for decision in decisions]

        def post_decisions(handle: Conversation[Any, Any]) -> None:
            wait(handle.decide(decisions))
            _report_missing_approvals(wait(handle.summary()) or stored.summary, decided_ids)

        message = f"Recorded: {command.verb.lower()} {' '.join(decided_ids)}"
        return record_and_resume(stored, options, post_decisions, message, {"recorded": decisions})


def _report_missing_approvals(summary: Summary, decided_ids: Sequence[str]) -> None:
    """Print how many approvals each of `decided_ids` that still waits in `summary` lacks."""
    for question in summary.waiting:
        if isinstance(question, PendingApproval) and question.id in decided_ids:
            missing_count = question.approval_count - len(question.approved_by)
            line = (
                f"{question.tool} has {current_user.format_votes(question)}, and needs "
                f"{format_count(missing_count, 'more approval')} before it runs."
            )
            print_stderr(escape_to_single_line(line))


def resolve_question_argument(
    reference: ConversationReference, question_ids: Sequence[str]
) -> tuple[ConversationReference, Sequence[str]]:
    """Return the arguments unchanged, unless `reference.id` is the id of an open question.

    In that case, return the question's conversation, and `question_ids` with that id first.
    """
    if _QUESTION_ID.fullmatch(reference.id) and (
        conversation_id := _find_conversation_for_question(reference)
    ):
        return replace(reference, id=conversation_id), [reference.id, *question_ids]
    return reference, question_ids


def record_and_resume(
    stored: StoredConversation,
    options: ResumeCommandOptions,
    post_to_mailbox: PostFunction,
    message: str,
    json_fields: dict[str, Any],
) -> ExitCode:
    """Call `post_to_mailbox` with a handle on `stored`, and resume its turn.

    If the turn is not resumed, print `message`, or with `--json` the `json_fields`.
    """
    # A decision on a call of a finished turn is only recorded: there is nothing to resume.
    is_open = stored.summary.status in ("paused", "running")
    session = None
    resume_error = ""
    if is_open and not options.no_resume:
        try:
            selection = agent_selection.select_for_resume(stored, options.model, options.mode)
            session = TurnSession(stored.reference, selection, options)
        except agent_selection.AgentNotLocated as error:
            resume_error = str(error)
    if session and stored.settings.launch is None:  # Otherwise its agent reference has matched.
        wait(_require_own_turn(session.conversation))
    post_to_mailbox((session or stored).conversation)
    if session:
        try:
            return session.resume_turn()
        except ConversationBusy:
            resume_error = "The process that runs the conversation will act on it."
        except UsageError as error:
            resume_error = str(error)
    if options.json:
        print_json({"conversation_id": stored.reference.id, **json_fields})
    else:
        print_stdout(message)
    if resume_error:
        print_stderr(f"This command did not resume the turn. {resume_error}")
    return ExitCode.PAUSED if resume_error else ExitCode.OK


async def _require_own_turn(conversation: Conversation[Any, Any]) -> None:
    """Raise `WrongAgent` unless the last turn of `conversation` belongs to the handle's agent."""
    async with conversation.cache_entry.open_reader() as journal:
        try:
            require_own_last_turn(conversation.agent.spec, journal.state)
        except WrongAgent as error:
            raise WrongAgent(f"{error} To only record the decision, pass --no-resume.") from None


def _find_conversation_for_question(reference: ConversationReference) -> str | None:
    """Return the id of the conversation in which the question `reference.id` is open.

    Return None if `reference.id` is itself a conversation id.
    """
    with closing_store(load_store(reference.store, reference.agent)) as store:
        if wait(store.summary(reference.key)):
            return None
        if conversation_id := wait(
            _search_open_questions(store, reference.key.owner, reference.id)
        ):
            return conversation_id
    raise DecisionError(
        f"No question {reference.id!r} is open in this store. Pass its conversation's id before it."
    )


async def _search_open_questions(store: Store, owner: str, question_id: str) -> str | None:
    """Return the id of the conversation of `owner` in which `question_id` is open, or None."""
    async with aclosing(iterate_summaries(store, owner=owner, asking=True)) as summaries:
        async for summary in summaries:
            if any(question.id == question_id for question in summary.questions):
                return summary.id
    return None


def _get_questions_by_id(stored: StoredConversation, question_ids: Sequence[str]) -> list[Question]:
    """Return the questions with `question_ids`, including those that are already decided."""
    questions_by_id = {question.id: question for question in stored.summary.questions}
    if not questions_by_id.keys() >= {*question_ids}:
        numbered_records = wait(stored.conversation.records())
        questions_by_id = {
            record.question.id: record.question
            for _, record in numbered_records
            if isinstance(record, Asked)
        }
    for unknown_id in (
        question_id for question_id in question_ids if question_id not in questions_by_id
    ):
        raise DecisionError(
            f"Conversation {stored.reference.id!r} has no question {unknown_id!r}. "
            f"See: {stored.reference.format_command('show')}"
        )
    return [questions_by_id[question_id] for question_id in dict.fromkeys(question_ids)]


def _select_questions(
    stored: StoredConversation, command: _DecisionCommand, select_all: bool
) -> list[Question]:
    """Return the questions that `command` applies to when the user passed no question id.

    Repeating a command must not let the next call run. A command that allows execution therefore
    requires `select_all` or an interactive confirmation of each question.
    """
    waiting = stored.summary.waiting
    if command.question_type is UnknownOutcome:  # These can also belong to a turn that has ended.
        candidates: list[Question] = [*wait(stored.conversation.unsettled())]
    else:
        candidates = [question for question in waiting if type(question) is command.question_type]
    if not candidates:
        status_text = command.question_type.status_text
        other_questions = formatting.format_questions_with_commands(waiting, stored.reference)
        raise DecisionError(
            f"No call of conversation {stored.reference.id!r} {status_text}.{other_questions}"
        )
    if select_all or (len(candidates) == 1 and not command.allows_execution):
        return candidates
    if not prompts.is_interactive():
        listing = formatting.format_questions_with_commands(candidates, stored.reference)
        raise UsageError(f"Pass a question id, or --all.{listing}")
    confirmed = []
    for question in candidates:
        print_stderr(formatting.format_question(question))
        is_vote = command.allows_execution and not command.requires_single_question
        if is_vote and current_user.has_voted(question):
            print_stderr("You have already approved it.")
        elif prompts.prompt_for_confirmation(f"{command.verb}?"):
            confirmed.append(question)
    if not confirmed:
        raise UsageError("No question was confirmed, so no decision was recorded.")
    return confirmed
