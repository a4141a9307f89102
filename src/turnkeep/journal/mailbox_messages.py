"""The messages that any process may post to a conversation without holding its claim."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnkeep._internal import json_codec
from turnkeep.decisions import PendingApproval
from turnkeep.journal.records import ApprovalRevoked, Decided, MessageAdded, Restored
from turnkeep.messages import Media, Value

MOVED_MARKER_ID = "moved"
"""The id of a mailbox entry that is never consumed. While it exists, no process may write."""

RESTORED_ID_PREFIX = "restored"
"""The start of the id of the `Restored` message that a backup adds to each open turn."""


def add_restore_warning(question: PendingApproval) -> PendingApproval:
    """Return `question` with a reason that tells its approver that it is from a backup."""
    warning = "This turn was restored from a backup, so the call may have been made already."
    return replace(question, reason=f"{warning} {question.reason.removeprefix(warning).strip()}")


class Cancel(Value, frozen=True, tag=True):
    """A request to cancel the turn with the id `turn_id`."""

    turn_id: str


class Delivery(Value, frozen=True, tag=True):
    """A result for the call `call_id`, which has not been redacted or passed to hooks yet.

    Attributes:
        call_id: The id of the call.
        result: The result as a JSON value.
        digest: A hash of `result` and `is_error`.
        delivered_at: The Unix time at which it was posted.
        is_error: Whether the call failed, with `result` as its error.
        by: Who delivered it.
        key: The idempotency key of the user's message that is the result, or None.
        media: The attachments of that message.
        untrusted: The name of that message's source if it taints the conversation, or `""`.
        form_id: The id of the question whose form this answers, or `""` for the call's result.
    """

    call_id: str
    result: Any
    digest: str
    delivered_at: float
    is_error: bool = False
    by: str = ""
    key: str | None = None
    media: tuple[Media, ...] = ()
    untrusted: str = ""
    form_id: str = ""


MailboxMessage = Cancel | Delivery | Decided | MessageAdded | ApprovalRevoked | Restored

decode_mailbox_message: json_codec.Decoder[MailboxMessage] = json_codec.Decoder(MailboxMessage)


def format_delivery_message_id(call_id: str, consumed_count: int) -> str:
    """Return the mailbox id of the delivery for `call_id` after `consumed_count` earlier ones."""
    return f"result_{call_id}_{consumed_count}"


def has_delivery(message_ids: Iterable[str], call_id: str) -> bool:
    """Return whether one of `message_ids` is that of a delivery for the call `call_id`."""
    return any(id.rpartition("_")[0] == f"result_{call_id}" for id in message_ids)
