"""Operations on a conversation's history: inspect, fork, append, remove and compact."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeep import events
from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.validation import validate_type
from turnkeep.errors import UsageError
from turnkeep.journal import chain, phases, records
from turnkeep.journal.chain import Entry
from turnkeep.journal.fold import fold_record
from turnkeep.journal.state import State
from turnkeep.messages import Message, Part, ToolCall, ToolResult, describe_pairing_error
from turnkeep.models.base import ModelRequest
from turnkeep.prompt.builder import ContextView
from turnkeep.stores.journal import Journal
from turnkeep.turn import compaction, lifecycle
from turnkeep.turn.branch_writer import BranchWriter
from turnkeep.turn.context import TurnContext
from turnkeep.turn.model_call import PORTABLE_CALL_ID_PATTERN, sanitize_tool_name
from turnkeep.turn.spec import AgentSpec, TurnOptions


def rebuild_request(
    numbered_records: Sequence[tuple[int, records.Record]], spec: AgentSpec, index: int
) -> ModelRequest:
    """Rebuild the root agent's model request number `index`, counting those with a response."""
    response_positions = [
        position
        for position, record in numbered_records
        if type(record) is records.ModelResponded and not record.branch
    ]
    request_count = len(response_positions)
    if not -request_count <= index < request_count:
        raise UsageError(f"index={index} is out of range: {request_count} requests got a response.")
    state = State()
    for _, record in numbered_records[: response_positions[index] - 1]:
        fold_record(state, record)
    builder = spec.resolve_handoff_chain(state.root)[-1].builder
    return builder.build(ContextView.of(state, state.root, {}))


def fork_journal(journal: Journal, entries: list[Entry], source_id: str, turns: int | None) -> None:
    """Copy `entries`, or their first `turns` turns, into the empty `journal`.

    A turn that is open at the end of the copy is cancelled.
    """
    if journal.position:
        raise UsageError(f"Conversation {journal.key.id!r} exists already. Pass another id.")
    if turns is not None:
        start_indexes = [
            index
            for index, record in enumerate(map(chain.decode_entry, entries))
            if type(record) is records.TurnStarted and not record.branch
        ]
        if not 0 <= turns <= len(start_indexes):
            raise UsageError(
                f"turns={turns} is out of range: the conversation has {len(start_indexes)} turns."
            )
        entries = entries[: [*start_indexes, len(entries)][turns]]
    journal.import_entries(entries)
    journal.append_record(records.Forked(journal.key.id, source_id))
    root = journal.state.root
    if root.turn and not root.turn.is_final:
        BranchWriter(journal, root).end_turn(phases.Cancelled("forked"))


def _require_no_open_turn(journal: Journal, action: str) -> None:
    """Process the mailbox, then raise `UsageError` naming `action` if a turn is unfinished."""
    lifecycle.process_mailbox(journal)
    turn = journal.state.root.turn
    if turn and (turn.is_active or turn.response) and not turn.is_final:
        raise UsageError(f"Cannot {action} while a turn is open. Resume or cancel it first.")


def append_history(journal: Journal, messages: list[Message], taint_source: str) -> None:
    """Append `messages`, replacing call ids and tool names that a provider could reject."""
    _require_no_open_turn(journal, "add history")
    for message in messages:
        validate_type("Each item of messages", message, Message)
    if pairing_error := describe_pairing_error(messages):
        raise UsageError(f"messages cannot be sent to a model: {pairing_error}.")
    lifecycle.ensure_opened(journal)
    new_call_ids: dict[str, str] = {}
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolCall):
                is_usable = (
                    PORTABLE_CALL_ID_PATTERN.fullmatch(part.id)
                    and part.id not in journal.state.call_ids
                )
                new_call_ids[part.id] = part.id if is_usable else generate_id("call")
                parts.append(
                    replace(part, id=new_call_ids[part.id], name=sanitize_tool_name(part.name))
                )
            elif isinstance(part, ToolResult):
                name = sanitize_tool_name(part.name)
                parts.append(replace(part, call_id=new_call_ids[part.call_id], name=name))
            else:
                parts.append(part)
        if parts:
            imported = replace(message, parts=tuple(parts))
            journal.append_record(records.MessageAdded(imported, "history", taint_source))


def remove_last_turn(journal: Journal) -> Message:
    """Remove the last turn from the transcript, cancelling it if open, and return its prompt."""
    lifecycle.process_mailbox(journal)
    root = journal.state.root
    turn = root.turn
    if turn is None or turn.started.prompt is None or turn.window_start is None:
        raise UsageError(
            "There is no turn to take back: it was compacted, already taken back, or never started."
        )
    if turn.tool_calls or turn.summary.writes:
        raise UsageError(
            "Tools ran in the last turn, so it cannot be taken back: the model must see their "
            "results. Send a new message instead."
        )
    if not turn.is_final:
        BranchWriter(journal, root).end_turn(phases.Cancelled())
    journal.append_record(records.TakenBack())
    return turn.started.prompt


async def compact_history(journal: Journal, spec: AgentSpec) -> bool:
    """Summarize the older part of the context window. Return False if there is too little."""
    _require_no_open_turn(journal, "compact")
    ctx = TurnContext(journal, journal.state.root, spec, TurnOptions(), events.discard_event)
    ctx.provider.check()
    return await compaction.summarize_history(ctx)
