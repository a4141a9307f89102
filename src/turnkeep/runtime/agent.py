"""`Agent`: a model with its tools and rules. It is configuration; conversations hold state."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from types import EllipsisType
from typing import Any, Self, TypeForm, Unpack, overload

from turnkeep._internal.identifiers import derive_conversation_id, generate_id
from turnkeep._internal.validation import (
    validate_flag,
    validate_name,
    validate_number,
)
from turnkeep.agent_options import AgentOptions, parse_agent_options
from turnkeep.errors import ConversationBusy, ConversationNotFound, TurnkeepError
from turnkeep.messages import Prompt
from turnkeep.models.base import Provider
from turnkeep.options import RunOptions, parse_turn_options
from turnkeep.results import TurnResult
from turnkeep.runtime.agent_runtime import AgentRuntime
from turnkeep.runtime.conversation import Conversation
from turnkeep.runtime.journal_cache import JournalCache
from turnkeep.runtime.spec_builder import build_agent_spec
from turnkeep.runtime.turn_stream import TurnStream
from turnkeep.stores import Key, MemoryStore, Store, StoreLocation, Summary
from turnkeep.stores.base import iterate_summaries
from turnkeep.stores.retention.agent_registry import register_agent
from turnkeep.turn.output import Output
from turnkeep.turn.spec import DEFAULT_AGENT_NAME, AgentSpec
lazy from turnkeep._internal.background_loop import wait
lazy from turnkeep.runtime import batches, delivery_client
lazy from turnkeep.runtime.listing import SearchOptions, build_query
lazy from turnkeep.runtime.turn_scheduler import TurnScheduler

log = logging.getLogger("turnkeep")

Models = str | Provider | Sequence[str | Provider]
"""A `"PREFIX:NAME"` string or a `Provider`, or a sequence of them as a fallback chain."""


class Agent[OutputT = str, DepsT = Any]:
    """A model with its instructions, tools and rules.

    An agent can be defined at module level and used under several event loops. `async with agent`
    closes it on exit.

    Args:
        model: `"PREFIX:NAME"` or a `Provider`. A list is a fallback chain.
        store: A SQLite path, a `postgresql://` URL, a `Store`, or None for memory.
        output: The answer's type, a JSON Schema, or an `Output`.
        options: See `AgentOptions`.

    Attributes:
        name: The `name` option, or `"agent"` if it is not set.
    """

    @overload
    def __init__(
        self: Agent[Any, DepsT],
        model: Models,
        *,
        store: StoreLocation = None,
        output: dict[str, Any],
        **options: Unpack[AgentOptions[DepsT]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Models,
        *,
        store: StoreLocation = None,
        output: Output[OutputT] = ...,
        **options: Unpack[AgentOptions[DepsT]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Models,
        *,
        store: StoreLocation = None,
        output: TypeForm[OutputT],
        **options: Unpack[AgentOptions[DepsT]],
    ) -> None: ...
    def __init__(
        self, model: Models, *, store: StoreLocation = None, output: Any = str, **options: Any
    ) -> None:
        self.name: str = validate_name("name", options.get("name", DEFAULT_AGENT_NAME))
        self.output: Output[OutputT] = output if isinstance(output, Output) else Output(output)
        self.models, self.options = parse_agent_options(model, options)
        self.runtime = AgentRuntime(build_agent_spec(self), JournalCache(store))
        register_agent(self)

    def __repr__(self) -> str:
        return f"Agent({self.models[0].name!r}, name={self.name!r})"

    @property
    def spec(self) -> AgentSpec:
        """The immutable configuration that the agent loop runs."""
        return self.runtime.spec

    @property
    def store(self) -> Store:
        """The store of the agent's conversations. Grants are added, listed and revoked on it."""
        return self.runtime.journal_cache.store

    def replace(self, **changes: Any) -> Agent[OutputT, DepsT]:
        """Return a copy with some arguments changed. By default it shares this agent's store.

        Args:
            changes: Arguments of `Agent` that replace this agent's.
        """
        cache = self.runtime.configured_cache
        arguments: dict[str, Any] = {
            "model": self.models,
            "store": cache.store,
            "output": self.output,
        }
        copy: Agent[OutputT, DepsT] = Agent(**(arguments | self.options | changes))
        if isinstance(cache.store, MemoryStore) and copy.store is cache.store:
            # The cache tracks the references that keep each in-memory conversation alive.
            copy.runtime = AgentRuntime(copy.spec, cache)
        for override in self.runtime.overrides:
            override.apply_to(copy, keep_store="store" in changes)
        return copy

    def conversation(
        self, id: str | None = None, *, owner: str | None = None
    ) -> Conversation[OutputT, DepsT]:
        """Return a handle on a conversation, without accessing the store.

        Args:
            id: The conversation's id, which need not exist yet. By default a new id is generated.
            owner: The tenant. Ids, lists and grants are scoped to it.
        """
        key = Key(
            "" if owner is None else validate_name("owner", owner),
            generate_id("chat") if id is None else validate_name("The conversation id", id),
        )
        return Conversation(self, self.runtime.journal_cache.get_entry(key, named=id is not None))

    def _get_conversation_for_key(self, key: str | None) -> Conversation[OutputT, DepsT]:
        """Return the conversation for the idempotency key `key`, or a new one if it is None."""
        return self.conversation(None if key is None else derive_conversation_id(self.name, key))

    async def run(
        self, prompt: Prompt, **options: Unpack[RunOptions[DepsT]]
    ) -> TurnResult[OutputT]:
        """Run a turn in a new conversation, until it ends or pauses.

        With the idempotency key `key=`, a repeated call continues or returns the first call's turn.

        Args:
            prompt: The user's message: text, media, or a sequence of both.
            options: See `RunOptions`.

        Raises:
            UsageError: The key belongs to a turn with another prompt, context or agent.
        """
        return await self._get_conversation_for_key(options.get("key")).run(prompt, **options)

    def run_sync(self, prompt: Prompt, **options: Unpack[RunOptions[DepsT]]) -> TurnResult[OutputT]:
        """Call `run` from synchronous code, and block until the turn ends or pauses.

        Args:
            prompt: The user's message: text, media, or a sequence of both.
            options: See `RunOptions`.
        """
        return wait(self.run(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions[DepsT]]) -> TurnStream[OutputT]:
        """Return the events of `run` as a stream. The turn starts at the first read.

        Args:
            prompt: The user's message: text, media, or a sequence of both.
            options: See `RunOptions`.
        """
        return self._get_conversation_for_key(options.get("key")).stream(prompt, **options)

    async def run_batch(
        self,
        prompts: Mapping[str, Prompt],
        *,
        concurrency: int = 16,
        retry: bool = False,
        **options: Unpack[RunOptions[DepsT]],
    ) -> AsyncIterator[tuple[str, TurnResult[OutputT]]]:
        """Run a turn for each prompt, and yield its key and result when it ends or pauses.

        Each key is an idempotency key, so a rerun reports finished items without a model call.

        Args:
            prompts: The message of each item, by key.
            concurrency: The maximum number of turns to run at once.
            retry: Whether to resume the items that failed earlier, and to repeat rejected ones.
            options: See `RunOptions`. They apply to every item.

        Raises:
            ExceptionGroup: After all other items, if `run` would have raised for some.
        """
        items = batches.run_items(
            self,
            prompts,
            parse_turn_options(options),
            concurrency=concurrency,
            retry=validate_flag("retry", retry),
        )
        errors = []
        async with aclosing(items):
            async for key, outcome in items:
                if isinstance(outcome, Exception):
                    errors.append(outcome)
                else:
                    yield key, outcome
        if errors:
            raise ExceptionGroup(f"{len(errors)} of {len(prompts)} batch items raised", errors)

    async def deliver_result(
        self, task_token: str, result: Any, *, is_error: bool = False
    ) -> Conversation[OutputT, DepsT]:
        """Deliver the result of a deferred call, from any process. It is durable on return.

        The turn continues with `resume()`, `recover()` or a worker. Repeating a delivery does
        nothing. A result that arrives after a write's deadline or cancellation settles the write.

        Args:
            task_token: The `ToolContext.task_token` of the call.
            result: Text or a JSON value. It is redacted and passed to hooks like any result.
            is_error: Whether the call failed and had no effect, with `result` as its error.

        Returns:
            The conversation of the call.

        Raises:
            DecisionError: The token is unknown, the result does not match the call's schema, the
                call has a different result, or it no longer waits for one.
        """
        is_error = validate_flag("is_error", is_error)
        key = delivery_client.get_token_conversation(task_token)
        conversation = self.conversation(key.id, owner=key.owner or None)
        await delivery_client.deliver_by_token(
            conversation.cache_entry, self.spec, task_token, result, is_error
        )
        return conversation

    async def conversations(
        self,
        *,
        owner: str | EllipsisType | None = ...,
        status: str | None = None,
        limit: int = 100,
        before: Summary | int | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Summary]:
        """Return one page of the store's conversations that match every filter, of all agents.

        Args:
            owner: The tenant to list. Omit it for all tenants; None selects conversations
                without an owner.
            status: List only conversations with this `Summary.status`.
            limit: The maximum page size.
            before: The previous page's last summary or, in an order of creation, its `cursor`.
            options: See `SearchOptions`.
        """
        query = build_query(_to_owner_filter(owner), status, limit, before, options)
        return await self.store.search_summaries(query)

    async def pending(self, *, owner: str | EllipsisType | None = ...) -> list[Summary]:
        """Return this agent's conversations that have open `questions`.

        Questions in `Summary.waiting` block a turn. Those in `Summary.unsettled` are writes whose
        outcome is unknown.

        Args:
            owner: The tenant to list. Omit it for all tenants; None selects conversations
                without an owner.
        """
        summaries = iterate_summaries(self.store, owner=_to_owner_filter(owner), asking=True)
        return await self.runtime.select_owned(
            [summary async for summary in summaries if summary.questions], strict=False
        )

    async def recoverable(self) -> list[Summary]:
        """Return the conversations that `recover` would try to resume.

        An agent without a `name` omits, and logs, turns that were run with another configuration.
        """
        summaries = await self.store.needing_a_runner(time.time())
        if not self.spec.has_explicit_name:  # Avoid reading journals that are being written.
            summaries = [item for item in summaries if item.status != "running" or item.unclaimed]
        return await self.runtime.select_owned(summaries, strict=True)

    async def recover(self, *, concurrency: int = 16) -> list[TurnResult[OutputT]]:
        """Resume every turn of this agent that was submitted, interrupted, answered or has expired.

        Turns that another runner holds are skipped. A turn that cannot be resumed is logged, as is
        one with a pending call whose tool this agent lacks.

        Args:
            concurrency: The maximum number of turns to run at once.

        Returns:
            The results of the resumed turns, in order of completion.
        """
        validate_number("concurrency", concurrency, minimum=1, integer=True)
        summaries = iter(await self.recoverable())
        results: list[TurnResult[OutputT]] = []

        async def recover_remaining() -> None:
            for summary in summaries:
                conversation = self.conversation(summary.id, owner=summary.owner or None)
                try:
                    results.append(await conversation.recover())
                except ConversationBusy, ConversationNotFound:
                    pass
                except Exception as error:
                    is_unexpected = not isinstance(error, TurnkeepError)
                    log.warning("Cannot recover %r: %s", summary.id, error, exc_info=is_unexpected)

        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(recover_remaining())
        return results

    async def run_worker(self, *, concurrency: int = 200, drain_seconds: float = 25.0) -> None:
        """Resume this agent's turns as they become able to continue, until the task is cancelled.

        It runs what `recover` would: a turn that was submitted, interrupted or answered, has a
        delivered result, or has reached a timer or deadline. A turn's error is logged.

        Args:
            concurrency: The maximum number of turns to run at once. One owner can use half.
            drain_seconds: How long running turns may continue after the cancellation. A second
                cancellation interrupts them at once.
        """
        validate_number("concurrency", concurrency, minimum=1, integer=True)
        validate_number("drain_seconds", drain_seconds)
        for model in self.spec.models:
            model.check()  # A missing API key must fail at start-up, not in every turn.
        await TurnScheduler(self, concurrency).run_until_cancelled(drain_seconds)

    async def aclose(self) -> None:
        """Close model connections, toolsets, and a store that was given as a path or URL.

        The next use of the agent reopens them.
        """
        for spec in self.spec.list_reachable_agents():
            for toolset in spec.toolsets:
                await toolset.aclose()
            for model in spec.models:
                await model.aclose()
        if self.runtime.journal_cache.owns_store:
            await self.store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _to_owner_filter(owner: str | EllipsisType | None) -> str | None:
    """Convert `owner` to the store's filter, where None is all owners and `""` is no owner."""
    if owner is ...:
        return None
    return "" if owner is None or owner == "" else validate_name("owner", owner)
