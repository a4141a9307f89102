"""Treat a decision that answers a deferred call's prompt as the user's message that it is."""

from contextlib import suppress
from hashlib import sha256

from msgspec.structs import replace

from turnkeep._internal.json_codec import encode_json_text
from turnkeep.decisions import Decision, DeferredCall, Fail, Resolve
from turnkeep.dispatch.base import AnyConversation
from turnkeep.journal.records import MessageAdded
from turnkeep.messages import Message
from turnkeep.runtime import mailbox_client
from turnkeep.tools.arguments import parse_lenient_json


async def find_deferral(conversation: AnyConversation, question_id: str) -> DeferredCall | None:
    """Return the deferral for which the call of question `question_id` waits or last waited.

    A result goes to the call, whichever of its questions a decision names. The latest question
    therefore counts: an expired prompt may have become an unknown outcome.
    """
    async with conversation.cache_entry.open_reader() as journal:
        state = journal.state
        asked = state.question_states.get(question_id)
        latest = asked and state.outcome_questions.get(asked.question.call_id)
        question = latest and latest.question
    return question if isinstance(question, DeferredCall) else None


async def apply_prompt_hooks(conversation: AnyConversation, answer: Resolve | Fail) -> Decision:
    """Return `answer` as the prompt hooks replace it, and post their notes.

    Raises `PromptBlocked` if a hook refuses it.
    """
    entry = conversation.cache_entry
    value = answer.message if isinstance(answer, Fail) else answer.result
    text = value if isinstance(value, str) else encode_json_text(value)
    message, notes = await mailbox_client.apply_prompt_hooks(
        entry, conversation.agent.spec, Message.user(text), None
    )
    for note in notes:
        message_id = f"{answer.id}_note_{sha256(note.encode()).hexdigest()[:16]}"  # once per note
        record = MessageAdded(Message.user(note), "note")
        await mailbox_client.post_message(entry, record, message_id)
    if message.text == text:
        return answer
    if isinstance(answer, Fail):
        return replace(answer, message=message.text)
    if not isinstance(value, str):
        with suppress(ValueError):
            return replace(answer, result=parse_lenient_json(message.text))
    return replace(answer, result=message.text)
