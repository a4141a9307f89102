"""Replace earlier turns with a new one, as a chat's "regenerate" and "edit" do."""

from turnkeep._internal.json_codec import encode_json_text
from turnkeep.errors import UsageError
from turnkeep.journal import records
from turnkeep.journal.fold.replacement import find_call_messages
from turnkeep.journal.state import State, TurnSummary
from turnkeep.prompt.delimiters import truncate_middle, wrap_in_tag

_MAX_VALUE_CHARS = 600


def require_replaceable_turn(state: State, turn_id: str) -> TurnSummary:
    """Return the turn `turn_id`. Raises `UsageError` if it is not in the transcript."""
    if not (turns := state.list_turns_since(turn_id)):
        raise UsageError(
            f"replaces={turn_id!r} names no turn in the transcript of this conversation. "
            "That turn may have been replaced or taken back already."
        )
    return turns[0]


def build_replacement(state: State, turn_id: str, *, is_workflow: bool) -> records.TurnsReplaced:
    """Return the record with which the turn that has just started replaces those from `turn_id`.

    If its prompt is unchanged, a turn with a write, a denial or a user's reply keeps its calls, so
    that only the answer is written again. The model is told of every other write in a note.
    """
    *replaced, new_turn = state.list_turns_since(turn_id)
    first = replaced[0]
    has_reply = any(turn is first for turn, *_ in state.replies_by_key.values())
    kept_call_ids: set[str] = set()
    if first.started.prompt == new_turn.started.prompt and (
        first.writes or has_reply or first.list_denials()
    ):
        messages = [] if is_workflow else find_call_messages(state.root, first)[0]
        kept_call_ids = {call.id for message in messages for call in message.tool_calls}
    lines = [
        _describe_write(start, result)
        for turn in replaced
        for start, result in turn.writes
        if start.branch or start.call_id not in kept_call_ids
    ]
    calls = wrap_in_tag("earlier-calls", "\n".join(lines))
    note = (
        "The user regenerated or edited a message, which removed part of this conversation. These "
        "calls were made before that, and were not undone. Do not repeat them, and tell the user "
        f"if they matter.\n{calls}"
    )
    return records.TurnsReplaced(turn_id, note if lines else "", keeps_calls=bool(kept_call_ids))


def _describe_write(start: records.ToolStarted, result: records.ToolFinished) -> str:
    """Return one line on a write. A delegate's values are omitted, since they may be tainted."""
    if start.branch:
        return f"{start.tool}, by a delegate ({result.outcome})"
    arguments = truncate_middle(encode_json_text(start.args), _MAX_VALUE_CHARS)
    content = encode_json_text(truncate_middle(result.content, _MAX_VALUE_CHARS))
    return f"{start.tool} {arguments} ({result.outcome}): {content}"
