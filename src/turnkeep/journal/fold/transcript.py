"""The part of the fold that builds a branch's transcript and the model's window."""

from msgspec.structs import replace

from turnkeep.journal.fold import inputs
from turnkeep.journal.records import Compacted, MessageAdded
from turnkeep.journal.state import Branch, State, Turn
from turnkeep.messages import Message, Text, ToolCall, ToolResult


def add_note(branch: Branch, text: str) -> None:
    """Append `text`, unless it is empty, to the window but not to the transcript."""
    if text:
        branch.window.append(Message.user(text))


def add_prompt(state: State, branch: Branch, prompt: Message, author: str) -> None:
    """Append `prompt`, and reset the denials and the loop guard, since it may request a repeat."""
    branch.messages.append(prompt)
    branch.window.append(prompt)
    branch.has_media |= bool(prompt.media)
    branch.first_prompt = branch.first_prompt or prompt
    branch.latest_prompt = prompt
    branch.latest_prompt_author = author
    branch.repeated_outputs.clear()
    if turn := branch.turn:
        turn.refusal_turns.pop("repeat", None)
        turn.refusal_turns.pop("loop", None)
        turn.blocked_signatures.clear()
    if branch is state.root:
        state.denied_signatures.clear()
        state.title = state.title or " ".join(prompt.text[:400].split())[:80]


def deliver_inbox(state: State, branch: Branch) -> None:
    """Append the messages in the inbox of `branch`, unless a response is being processed."""
    turn = branch.turn
    if turn and (turn.undelivered_calls or turn.response) and not turn.is_final:
        return
    inbox, branch.inbox = branch.inbox, []
    for added in inbox:
        if added.kind == "after_turn" and turn and turn.is_active:
            branch.inbox.append(added)
        else:
            _deliver_message(state, branch, added)


def _deliver_message(state: State, branch: Branch, added: MessageAdded) -> None:
    """Append the message in `added` to the transcript, the window or the system text."""
    message = added.message
    if added.untrusted:
        inputs.add_untrusted_message(state, branch, added.untrusted, message)
    if added.kind in ("after_turn", "history") and branch.turn:
        branch.turn.trailing_messages.append(message)
    if added.kind == "steer" and branch.turn:
        branch.turn.summary.co_requesters += (added.by,)
    if added.kind == "steer" or (added.kind == "history" and message.role == "user"):
        add_prompt(state, branch, message, added.by)
        return
    if added.kind != "note":
        branch.messages.append(message)
    if message.role == "system":
        branch.system_text = f"{branch.system_text}\n\n{message.text}".strip()
    else:
        branch.window.append(message)
        branch.has_media |= bool(message.media)
        state.call_ids.update(call.id for call in message.tool_calls)


def release_response(branch: Branch, turn: Turn) -> None:
    """Append the response that `turn` withholds, if any, to the transcript."""
    if message := turn.withheld_message:
        branch.messages.append(message)
        turn.released_message = message
        turn.withheld_message = None
        turn.summary.text = message.text or turn.summary.text


def deliver_results(branch: Branch, turn: Turn) -> None:
    """Append the available results in call order, whichever order the calls finished in."""
    while turn.undelivered_calls and (finished := turn.undelivered_calls[-1].result):
        call = turn.undelivered_calls.pop().call
        result = ToolResult(call.id, call.name, finished.content, finished.outcome, finished.media)
        message = Message("tool", (result,))
        if turn.withheld_message is None:
            branch.messages.append(message)
        if finished.media:
            branch.has_media = True
        if finished.shown is not None:
            branch.has_truncated_results = True
            message = Message("tool", (replace(result, content=finished.shown),))
        branch.window.append(message)


def add_reminder(branch: Branch, text: str) -> None:
    """Append `text` to the window's last message if it is user-side and unsent, else as a note."""
    window = branch.window
    if len(window) > branch.sent_count and window[-1].role != "assistant":
        window[-1] = replace(window[-1], parts=(*window[-1].parts, Text(text)))
    else:
        add_note(branch, text)


def compact_window(branch: Branch, record: Compacted) -> None:
    """Apply the stubs and then the summary of `record` to the window of `branch`."""
    window = [
        _replace_with_stub(message, record) if message.role == "tool" else message
        for message in branch.window
    ]
    for message_index, part_index, text in record.part_stubs:
        # A call's provider data can refer to the part that is replaced.
        parts = [
            replace(part, opaque=None) if type(part) is ToolCall else part
            for part in window[message_index].parts
        ]
        parts[part_index] = Text(text)
        window[message_index] = replace(window[message_index], parts=tuple(parts))
    if record.cut:
        kept = [window[index] for index in record.keep]
        window[: record.cut] = [*kept, Message.user(record.summary)]
    branch.window = window
    branch.has_truncated_results = True
    branch.sent_count = branch.break_at = len(window)
    branch.token_measurement = (0, 0)
    # The model no longer has the earlier outputs, so repeating those calls is legitimate.
    branch.repeated_outputs.clear()
    if branch.turn and record.cut:
        branch.turn.window_start = None


def _replace_with_stub(message: Message, record: Compacted) -> Message:
    """Return the tool `message` with its result replaced, if `record` has a stub for it."""
    result = message.parts[0]
    if type(result) is ToolResult and result.call_id in record.stubs:
        media = tuple(result.media[index] for index in record.kept_media.get(result.call_id, ()))
        stub = replace(result, content=record.stubs[result.call_id], media=media)
        return replace(message, parts=(stub, *message.parts[1:]))
    return message


def remove_turn_messages(branch: Branch, turn: Turn) -> None:
    """Remove the messages of `turn`, the latest, and keep those that were added after it."""
    summary = turn.summary
    del branch.messages[summary.message_start :]
    del branch.window[turn.window_start :]
    branch.sent_count = len(branch.window)
    branch.break_at = min(branch.break_at, branch.sent_count)
    branch.token_measurement = (0, 0)
    branch.messages += turn.trailing_messages
    branch.window += [message for message in turn.trailing_messages if message.role != "system"]
    summary.message_end = summary.message_start
    summary.is_removed = True
    turn.window_start = None
    if branch.first_prompt is turn.started.prompt:
        branch.first_prompt = None
