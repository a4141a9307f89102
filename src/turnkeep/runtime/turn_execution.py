"""Run, resume and submit turns: claim the conversation's journal, then call `turn.lifecycle`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from turnkeep.decisions import Decisions
from turnkeep.errors import ConversationBusy, ConversationNotFound, UsageError
from turnkeep.events import Emit
from turnkeep.journal.state import TurnSummary
from turnkeep.messages import Message, Prompt, build_user_message
from turnkeep.results import TurnResult
from turnkeep.runtime.journal_cache import JournalCacheEntry
from turnkeep.stores.journal import Journal
from turnkeep.turn import lifecycle
from turnkeep.turn.spec import AgentSpec, TurnOptions
lazy from turnkeep.runtime import delivery_client, mailbox_client
lazy from turnkeep.runtime.turn_ownership import (
    require_own_last_turn,
    require_own_turn,
    require_same_name,
    validate_key_ownership,
)


async def run_turn(
    entry: JournalCacheEntry, spec: AgentSpec, prompt: Prompt, options: TurnOptions, emit: Emit
) -> TurnResult[Any]:
    """Start a turn with `prompt` in the conversation `entry`. Return when it ends or pauses."""
    message = build_user_message(prompt)
    async with entry.open_writer(spec, create=True) as journal:
        if options.key is not None:
            await validate_key_ownership(journal, spec, options.key)
        if answered_turn := await _answer_prompt(journal, spec, message, options):
            result = await lifecycle.resume_turn(journal, spec, options, emit, answered_turn)
        else:
            result = await lifecycle.start_turn(journal, spec, message, options, emit)
    return await _resume_if_mailbox_changed(entry, spec, result, options, emit)


async def resume_turn(
    entry: JournalCacheEntry,
    spec: AgentSpec,
    decisions: Decisions,
    options: TurnOptions,
    emit: Emit,
) -> TurnResult[Any]:
    """Post `decisions`, then continue the last turn of `entry` until it ends or pauses.

    Ownership is checked under the claim, because another agent may have started a turn since the
    caller read the conversation. An explicit resume without decisions is not checked.
    """
    decisions = list(decisions) if isinstance(decisions, Iterable) else [decisions]
    if decisions:
        async with entry.open_reader() as journal:  # A refused call must record no decision.
            require_same_name(spec, journal.state)
        await mailbox_client.post_decisions(entry, spec, decisions, options.deps)
    async with entry.open_writer(spec) as journal:
        if decisions:
            require_same_name(spec, journal.state)
        elif options.automatic:
            require_own_last_turn(spec, journal.state)
        result = await lifecycle.resume_turn(journal, spec, options, emit)
    return await _resume_if_mailbox_changed(entry, spec, result, options, emit)


async def submit_turn(
    entry: JournalCacheEntry, spec: AgentSpec, prompt: Prompt, options: TurnOptions, emit: Emit
) -> str:
    """Record a turn with `prompt` and return its id. With `options.on_started`, also run it.

    If `options.key` was used before, return the id of that turn, even while it is running.
    """
    message = build_user_message(prompt)
    if options.deps is not None or options.reminder:
        raise UsageError(
            "submit() does not accept deps= or reminder=, because they are never stored. "
            "Pass context= instead."
        )
    try:
        async with entry.open_writer(spec, create=True) as journal:
            if options.key is not None:
                await validate_key_ownership(journal, spec, options.key)
            submitted = await _answer_prompt(
                journal, spec, message, options
            ) or await lifecycle.submit_turn(journal, spec, message, options, emit)
            if entry.finalizer and not submitted.is_final:  # A worker must still find the turn.
                entry.finalizer.detach()
            return submitted.started.id
    except ConversationBusy:
        if options.key is not None:
            with suppress(ConversationNotFound):
                async with entry.open_reader() as journal:
                    turn = await lifecycle.find_turn_by_key(journal, spec, message, options)
                    if turn := turn or await delivery_client.find_reply_by_key(
                        journal, spec, message, options
                    ):
                        require_own_turn(spec, journal.state, turn)
                        return turn.started.id
        raise


async def _answer_prompt(
    journal: Journal, spec: AgentSpec, message: Message, options: TurnOptions
) -> TurnSummary | None:
    """Return the turn whose question to the user `message` answers, or None for a new turn."""
    if options.replaces or not journal.state.deferred_calls:
        return None
    return await delivery_client.post_user_reply(journal, spec, message, options)


async def _resume_if_mailbox_changed(
    entry: JournalCacheEntry,
    spec: AgentSpec,
    result: TurnResult[Any],
    options: TurnOptions,
    emit: Emit,
) -> TurnResult[Any]:
    """Return `result`, or resume its paused turn if a mailbox message arrived during the pause.

    The sender of such a message could not acquire the claim, so this runner has to act on it.
    """
    if result.status == "paused" and await entry.store.mail(entry.key):
        with suppress(ConversationBusy):
            return await resume_turn(entry, spec, (), options, emit)
    if entry.finalizer:  # An in-memory conversation without an id lives as long as its results.
        result.retain_reference(entry)
        if result.deferred_calls:  # A timer or a task token continues it without any handle.
            entry.finalizer.detach()
    return result
