"""Count the approvals of a question that needs several approvers.

The decision that closes a question has the question's id in the mailbox, and each earlier vote has
the id of its index. A store accepts an id only once, so concurrent voters agree on one order.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from turnkeep.decisions import Approve, Decision, PendingApproval
from turnkeep.journal.mailbox_messages import decode_mailbox_message
from turnkeep.journal.records import Decided


def is_vote(question: PendingApproval, decision: Decision) -> bool:
    """Return whether `decision` approves `question` as it is, as one of several approvals."""
    return question.approval_count > 1 and type(decision) is Approve and decision.args is None


def is_partial_approval(question: PendingApproval, decision: Decision) -> bool:
    """Return whether `question` needs further approvals after the new `decision`."""
    return is_vote(question, decision) and len(question.approved_by) + 1 < question.approval_count


def add_vote(question: PendingApproval, decision: Decision) -> PendingApproval:
    """Return `question` with the author of `decision` among its approvers."""
    return replace(question, approved_by=(*question.approved_by, decision.by))


def get_next_vote_id(question: PendingApproval) -> str:
    """Return the mailbox id of the next partial approval of `question`."""
    return f"{question.id}_vote_{len(question.approved_by)}"


def list_posted_votes(question: PendingApproval, mailbox: Mapping[str, bytes]) -> list[Decided]:
    """Return the partial approvals of `question` that are still unread in `mailbox`, in order."""
    posted_votes = []
    while body := mailbox.get(get_next_vote_id(question)):
        posted = decode_mailbox_message(body)
        assert isinstance(posted, Decided)
        posted_votes.append(posted)
        question = add_vote(question, posted.decision)
    return posted_votes


def add_posted_votes(question: PendingApproval, mailbox: Mapping[str, bytes]) -> PendingApproval:
    """Return `question` with the partial approvals that are still unread in `mailbox`."""
    for posted in list_posted_votes(question, mailbox):
        question = add_vote(question, posted.decision)
    return question


def get_message_id(question: PendingApproval, decision: Decision) -> str:
    """Return the mailbox id for the new `decision` on `question`."""
    return get_next_vote_id(question) if is_partial_approval(question, decision) else question.id
