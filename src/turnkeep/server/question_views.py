"""The API's representation of one question: its origin, its decisions and its call's outcome."""

import time
from typing import Any, Literal, assert_never

from msgspec import Struct

from turnkeep._internal.json_codec import encode_json_text
from turnkeep._internal.person_names import contains_name
from turnkeep.decisions import (
    EXPIRY_AUTHOR,
    Approve,
    DeferredCall,
    Deny,
    PendingApproval,
    Question,
    UnknownOutcome,
)
from turnkeep.dispatch.base import AnyConversation
from turnkeep.errors import WrongAgent
from turnkeep.journal import votes
from turnkeep.journal.mailbox_messages import (
    RESTORED_ID_PREFIX,
    Delivery,
    add_restore_warning,
    decode_mailbox_message,
)
from turnkeep.journal.records import Decided
from turnkeep.journal.state import AnyQuestionState, State
from turnkeep.messages import Outcome
from turnkeep.runtime.turn_ownership import require_own_last_turn
from turnkeep.server.access import Principal
from turnkeep.server.responses import ApiError
from turnkeep.server.secret_masking import mask_values, may_have_secrets
from turnkeep.stores.base import Mailbox
from turnkeep.turn.branch_writer import format_edit_note
from turnkeep.turn.delivery_validation import get_delivery_message_id
from turnkeep.turn.self_approval import get_excluded_approvers

type QuestionAction = Literal["approve", "edit", "deny", "settle", "retry", "resolve", "fail"]

_OWN_REQUEST_MESSAGE = "You made this request, so someone else must decide it."
_NO_ROLE_MESSAGE = "An approver must decide this."
_MAX_TEXT_LENGTH = 2000
_MAX_EARLIER_APPROVALS = 5
_PAST_TENSES = frozendict(
    approve="approved this call",
    deny="denied this call",
    settle="said what happened to this call",
    retry="allowed this call to run again",
    deliver="supplied this call's result",
)


class DecisionView(Struct):
    """A vote or a decision. `type` is that of a request body, or `deliver` for any result.

    `args` are the edited arguments of an approval, or null.
    """

    type: str
    by: str
    at: float
    args: dict[str, Any] | None = None
    reason: str = ""


class CallProgress(Struct):
    """What has become of a question's call.

    The status `asked_again` means that the call waits for `next_question`. `args` are those of the
    last attempt, and `content` is the start of the result.
    """

    status: Outcome | Literal["pending", "running", "asked_again"]
    args: dict[str, Any] | None = None
    content: str = ""
    next_question: Question | None = None


class EarlierApproval(Struct):
    """A decided approval that bears on a later one.

    With `is_same_call`, its last decision edited that call. Otherwise it denied an equal call, or
    is for the same tool in a turn that was regenerated or edited. `args` are those it asked about.
    """

    is_same_call: bool
    args: dict[str, Any]
    decisions: list[DecisionView]
    progress: CallProgress


class QuestionView(Struct):
    """A question, with all that a person needs to decide it, and to see what followed.

    Attributes:
        title: The conversation's title.
        request: The start of the user's message that led to the call.
        model_text: The start of the model's last text before the question.
        parameters: The JSON Schema of the tool's arguments, or null if it is not known.
        is_blocking: Whether the call waits for this question. Otherwise its turn has continued.
        decisions: Every vote, and last the decision, including those not yet in the journal.
        progress: Null while the question is open.
        actions: What the principal may do now. `edit` is an approval with `args`.
        restriction: Why the principal lacks some of the actions of an open question.
        earlier_approvals: For an open approval, the latest of those that bear on it, oldest first.
    """

    question: Question
    title: str
    asked_at: float
    request: str
    requested_by: str
    model_text: str
    parameters: dict[str, Any] | None
    is_open: bool
    is_blocking: bool
    decisions: list[DecisionView]
    progress: CallProgress | None = None
    actions: list[QuestionAction] = []
    restriction: str = ""
    earlier_approvals: list[EarlierApproval] = []


def _is_own_request(principal: Principal, question_state: AnyQuestionState) -> bool:
    """Return whether `principal` has `decides_own=False`, and requested the question's turn."""
    assert question_state.origin
    requesters = question_state.origin.turn.requesters
    return not principal.decides_own and contains_name(requesters, principal.name)


async def load_question_view(
    conversation: AnyConversation, question_id: str, principal: Principal
) -> QuestionView | None:
    """Return the question `question_id` as `principal` may see it, or None if there is none."""
    entry = conversation.cache_entry
    # The mailbox is read first, so that a decision that a runner consumes meanwhile is not missed.
    mailbox = await entry.store.mail(entry.key)
    async with entry.open_reader() as journal:
        state = journal.state
        if (question_state := state.question_states.get(question_id)) is None:
            return None
        # A delegate's text and results are internals.
        can_inspect = principal.is_allowed("inspect", state.owner)
        is_visible = can_inspect or not question_state.record.branch
        view = _build_view(state, question_state, mailbox, is_visible)
        if not view.is_open:
            view.progress = _build_progress(question_state, is_visible)
        elif isinstance(view.question, PendingApproval):
            view.earlier_approvals = _list_earlier_approvals(state, question_state, can_inspect)
        if not can_inspect and may_have_secrets(conversation.agent.spec, state, view.question.tool):
            for decisions in (view.decisions, *(item.decisions for item in view.earlier_approvals)):
                for decision in decisions:
                    decision.args = decision.args and mask_values(decision.args)
        if not view.is_open:
            return view
        try:
            require_own_last_turn(conversation.agent.spec, state)
        except WrongAgent:
            view.restriction = "It belongs to another agent. Use the console of that agent."
        else:
            view.actions, view.restriction = _list_actions(
                view.question, question_state, principal, state.owner
            )
        return view


def _build_view(
    state: State, question_state: AnyQuestionState, mailbox: Mailbox, is_visible: bool
) -> QuestionView:
    """Return the parts of a view that do not depend on the principal's actions."""
    question: Question = question_state.question
    origin, call_state = question_state.origin, question_state.call_state
    assert origin
    assert call_state
    decisions = [_build_decision_view(record) for record in question_state.decided_records]
    if delivered := question_state.delivery:
        decisions.append(DecisionView("deliver", delivered.by, delivered.delivered_at))
    is_open = question_state.is_open
    if is_open and isinstance(question, PendingApproval):
        posted_votes = votes.list_posted_votes(question, mailbox)
        decisions += map(_build_decision_view, posted_votes)
        question = votes.add_posted_votes(question, mailbox)
        if any(message_id.startswith(RESTORED_ID_PREFIX) for message_id in mailbox):
            question = add_restore_warning(question)
    if is_open and (posted := _find_posted_decision(state, question, mailbox)):
        decisions.append(posted)
        is_open = False
    definitions = origin.config.tools if origin.config else ()
    return QuestionView(
        question=question,
        title=state.title,
        asked_at=question_state.record.at,
        request=_truncate_text(origin.prompt.text) if origin.prompt else "",
        requested_by=origin.prompt_author,
        model_text=_truncate_text(origin.model_text) if is_visible else "",
        parameters=next(
            (item.parameters for item in definitions if item.name == question.tool), None
        ),
        is_open=is_open,
        is_blocking=call_state.result is None,
        decisions=decisions,
    )


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def _build_decision_view(record: Decided) -> DecisionView:
    decision = record.decision
    return DecisionView(
        str(decision.__struct_config__.tag),
        decision.by,
        record.decided_at,
        decision.args if isinstance(decision, Approve) else None,
        getattr(decision, "reason", ""),
    )


def _find_posted_decision(
    state: State, question: Question, mailbox: Mailbox
) -> DecisionView | None:
    """Return the decision or result in `mailbox` that will close the open `question`."""
    message_ids = [question.id]
    if not isinstance(question, PendingApproval):
        message_ids.append(get_delivery_message_id(state, question.call_id))
    for body in filter(None, map(mailbox.get, message_ids)):
        match decode_mailbox_message(body):
            case Decided() as record:
                return _build_decision_view(record)
            case Delivery() as delivery:
                return DecisionView("deliver", delivery.by, delivery.delivered_at)
    return None


def _build_progress(question_state: AnyQuestionState, is_visible: bool) -> CallProgress:
    """Return the progress of the call of a question that is no longer open."""
    call_state = question_state.call_state
    assert call_state
    args = call_state.starts[-1].args if call_state.starts and is_visible else None
    if result := call_state.result:
        # The edit note, and the result of a denial by a person, are instructions to the model.
        content = result.content.removesuffix(format_edit_note(args or {}))
        has_content = is_visible and result.cause != "person"
        return CallProgress(result.outcome, args, _truncate_text(content) if has_content else "")
    latest = call_state.question_state
    if latest is None:
        return CallProgress("running", args)
    if latest.is_open and latest is not question_state:
        return CallProgress("asked_again", args, next_question=latest.question)
    return CallProgress("pending")


def _list_earlier_approvals(
    state: State, current: AnyQuestionState, can_inspect: bool
) -> list[EarlierApproval]:
    """Return the latest decided approvals that an approver of `current` must know about."""

    def is_relevant(earlier: AnyQuestionState) -> bool:
        if earlier.call_state is current.call_state:
            return earlier.edited_args is not None
        if isinstance(earlier.decision, Deny) and earlier.question.args == current.question.args:
            return True
        return bool(earlier.origin and earlier.origin.turn.is_removed)

    matches = [
        earlier
        for earlier in state.question_states.values()
        if isinstance(earlier.question, PendingApproval) and earlier.decision
        if earlier.question.tool == current.question.tool and is_relevant(earlier)
    ]
    return [
        EarlierApproval(
            earlier.call_state is current.call_state,
            earlier.question.args,
            list(map(_build_decision_view, earlier.decided_records)),
            _build_progress(earlier, can_inspect or not earlier.record.branch),
        )
        for earlier in matches[-_MAX_EARLIER_APPROVALS:]
    ]


def _list_actions(
    question: Question, question_state: AnyQuestionState, principal: Principal, owner: str
) -> tuple[list[QuestionAction], str]:
    """Return what `principal` may do about the open `question`, and why it may not do more."""
    if question.deadline is not None and question.deadline <= time.time():
        return [], "Its deadline has passed."
    if isinstance(question, DeferredCall) and (question.prompt or question.is_client):
        if principal.is_allowed("send", owner):
            return ["resolve", "fail"], ""
        return [], "It waits for the conversation's user."
    if _is_own_request(principal, question_state):
        return [], _OWN_REQUEST_MESSAGE
    if not principal.is_allowed("decide", owner):
        return [], _NO_ROLE_MESSAGE
    excluded_approvers = get_excluded_approvers(question_state)
    restriction = ""
    if "" in excluded_approvers:
        restriction = "Its requester is not recorded, so nobody can approve it."
    elif contains_name(excluded_approvers, principal.name):
        restriction = "You made this request, so someone else must approve it."
    match question:
        case PendingApproval() if restriction:
            return ["deny"], restriction
        case PendingApproval() if question.is_approved_by(principal.name):
            return ["edit", "deny"], "You have approved it."
        case PendingApproval():
            return ["approve", "edit", "deny"], ""
        case UnknownOutcome():
            return ["settle"] if restriction else ["settle", "retry"], restriction
        case DeferredCall():
            return ["resolve", "fail"], ""
        case _:
            assert_never(question)


async def reject_own_request(
    conversation: AnyConversation, question_id: str, principal: Principal
) -> None:
    """Raise a 403 `ApiError` if `principal` made the request, and has `decides_own=False`."""
    if principal.decides_own:
        return
    async with conversation.cache_entry.open_reader() as journal:
        question_state = journal.state.question_states.get(question_id)
    if question_state and _is_own_request(principal, question_state):
        raise ApiError(403, "forbidden", _OWN_REQUEST_MESSAGE)


async def reject_if_decided_by_another(
    conversation: AnyConversation, question_id: str, principal: Principal, *, is_vote: bool
) -> None:
    """Raise a 409 `ApiError` that describes the question's decision, if another person made it.

    With `is_vote`, the request is an unedited approval, and gets no error if it was counted.
    """
    view = await load_question_view(conversation, question_id, principal)
    if view is None or view.is_open or not view.decisions:
        return
    candidates = view.decisions if is_vote else view.decisions[-1:]
    if contains_name((decision.by for decision in candidates), principal.name):
        return
    decision = view.decisions[-1]
    message = f"{decision.by or 'Someone else'} has already {_PAST_TENSES[decision.type]}"
    if decision.by == EXPIRY_AUTHOR:
        message = "This question has expired"
    if decision.args is not None:
        arguments = _truncate_text(encode_json_text(decision.args))
        message += f", with the arguments edited to {arguments}"
    raise ApiError(409, "decision", f"{message}. Your decision was not recorded.")
