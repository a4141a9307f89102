"""User-facing values that the command line and the terminal app share."""

import getpass
import time
from collections.abc import Iterable

from turnkeep.decisions import (
    ApprovalScope,
    DeferredCall,
    PendingApproval,
    Question,
    UnknownOutcome,
)
from turnkeep.stores import Summary


def get_user_name() -> str:
    """Return the login name, which is recorded as the author of decisions and grants."""
    try:
        return getpass.getuser()
    except KeyError, OSError:  # The user id has no name, as in many containers.
        return "the terminal's user"


def get_remember_scopes(question: PendingApproval) -> tuple[ApprovalScope, ...]:
    """Return the scopes in which a remembered approval would cover a repeat of `question`."""
    if "doubt" in question.causes or question.approval_count > 1:
        return ()
    return ("arguments",) if question.sensitive else ("arguments", "tool")


def get_vouchable_sources(question: PendingApproval) -> tuple[str, ...]:
    """Return the sources of taint that an approval of `question` can vouch for."""
    return question.taint if question.approval_count == 1 else ()


def format_provenance(question: PendingApproval) -> list[str]:
    """Return an unescaped line for each value of `question`, except prose that the model wrote."""
    descriptions = {
        "user": "is in your message",
        "trusted": "is in a trusted input",
        "untrusted": "is ONLY in untrusted content: ",
        "model": "is in no input: the model wrote it",
    }
    return [
        f"{item.argument}: {item.value[:80]!r} {descriptions[item.origin]}{item.source}"
        for item in question.provenance
        if item.origin != "model" or " " not in item.value
    ]


def has_voted(question: Question) -> bool:
    """Return whether the user has approved `question`, which waits for further approvers."""
    return isinstance(question, PendingApproval) and question.is_approved_by(get_user_name())


def select_undecided_questions(
    open_questions: Iterable[Question],
) -> list[PendingApproval | UnknownOutcome]:
    """Return the `open_questions` that are neither deferred calls nor approved by this user."""
    return [
        question
        for question in open_questions
        if isinstance(question, PendingApproval | UnknownOutcome) and not has_voted(question)
    ]


def format_votes(question: PendingApproval) -> str:
    """Return how many approvals `question` has and needs, and who gave them, unescaped."""
    names = f" ({', '.join(question.approved_by)})" if question.approved_by else ""
    return f"{len(question.approved_by)} of {question.approval_count} approvals{names}"


def get_display_status(summary: Summary) -> str:
    """Return the status of `summary`, distinguishing the turns that are waiting for `resume`.

    A running turn with no runner is "interrupted". A paused turn whose questions have all been
    decided is "answered", and one whose timer or deferred call has reached its deadline is "due".
    """
    if summary.unclaimed:
        return "interrupted"
    deadlines = [call.deadline for call in summary.waiting if isinstance(call, DeferredCall)]
    if any(deadline is not None and deadline <= time.time() for deadline in deadlines):
        return "due"
    return "answered" if summary.status == "paused" and not summary.waiting else summary.status
