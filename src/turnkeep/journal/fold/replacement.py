"""The handler of `TurnsReplaced`, which removes earlier turns from the transcript and window."""

from itertools import pairwise

from turnkeep.journal import records as r
from turnkeep.journal.fold import inputs
from turnkeep.journal.fold.transitions import get_turn
from turnkeep.journal.state import Branch, State, TurnSummary
from turnkeep.messages import Message


def find_call_messages(branch: Branch, turn: TurnSummary) -> tuple[list[Message], list[Message]]:
    """Return the messages of `turn` after its prompt, up to and including its last tool result.

    The first list is from the transcript, and the second from the model's window. Both are empty if
    the turn has no result, or was compacted before its last one.
    """
    messages = branch.messages[turn.message_start + 1 : turn.message_end]
    while messages and not messages[-1].tool_results:
        messages.pop()
    if messages:
        last_call_id = messages[-1].tool_results[0].call_id
        window: list[Message] = []
        for message in turn.window[turn.window_start :]:
            if window or message.role == "assistant":
                window.append(message)
            if any(result.call_id == last_call_id for result in message.tool_results):
                return messages, window
    return [], []


def apply_turns_replaced(state: State, branch: Branch, record: r.TurnsReplaced) -> None:
    """Move the turn that has just started to the position of the first turn that it replaces."""
    turn = get_turn(branch)
    summary = turn.summary
    turns = state.list_turns_since(record.turn_id)
    first = turns[0]
    prompt = summary.started.prompt
    assert prompt
    summary.co_requesters += tuple(filter(None, first.requesters))
    kept_messages, kept_window = (
        find_call_messages(branch, first) if record.keeps_calls else ([], [])
    )
    added_between_turns = [
        message
        for previous, following in pairwise(turns)
        for message in branch.messages[previous.message_end : following.message_start]
    ]
    del branch.messages[first.message_start :]
    branch.messages += added_between_turns
    summary.message_start = len(branch.messages)
    branch.messages += [prompt, *kept_messages]

    is_same_prefix = first.window is branch.window and not (kept_window and record.note)
    window = first.window[: first.window_start]
    window += [message for message in added_between_turns if message.role != "system"]
    turn.window_start = summary.window_start = branch.sent_count = len(window)
    if record.note:
        window.append(Message.user(record.note))
    window += [prompt, *kept_window]
    summary.window = branch.window = window
    is_same_prefix &= branch.break_at <= first.window_start
    branch.break_at = branch.break_at if is_same_prefix else len(window)
    branch.token_measurement = (0, 0)

    kept_results = [result for message in kept_messages for result in message.tool_results]
    turn.succeeded_tools.update(result.name for result in kept_results if result.outcome == "ran")
    summary.has_user_reply = first.has_user_reply and bool(kept_results)
    inputs.repeat_steering(state, first.input_start + 1, turns[1].input_start, kept_messages)
    inputs.remove_requests(state, first.input_start, summary.input_start)
    state.inputs.result_tools.update(result.name for result in kept_results)
    kept_call_ids = {result.call_id for result in kept_results}
    for key, (_, question, digest) in state.replies_by_key.items():
        if question.call_id in kept_call_ids:
            state.replies_by_key[key] = (summary, question, digest)
    if prompt == first.started.prompt:  # Only a new message resets the denials.
        summary.inherited_denials = tuple(
            asked for replaced in turns[:-1] for asked in replaced.list_denials()
        )
        for asked in summary.inherited_denials:
            state.denied_signatures[asked.signature] = state.response_count
    for replaced in turns[:-1]:
        summary.writes += replaced.writes
        replaced.is_removed = True
        replaced.message_end = replaced.message_start
        replaced.window = []
        if branch.first_prompt is replaced.started.prompt:
            branch.first_prompt = prompt
    turn.replaced_write_tools = frozenset(start.tool for start, _ in summary.writes)
