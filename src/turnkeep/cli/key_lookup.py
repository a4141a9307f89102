"""Find the conversations that were created for an idempotency key."""

from turnkeep._internal.background_loop import wait
from turnkeep._internal.identifiers import derive_conversation_id
from turnkeep.cli.loaders import import_agent, load_store
from turnkeep.cli.options import ConversationReference, LookupOptions
from turnkeep.cli.target import closing_store
from turnkeep.errors import UsageError
from turnkeep.stores import ConversationQuery, Key, Store, Summary

_MAX_MATCH_COUNT = 2**31


async def _find_summaries_by_key(store: Store, key: str, options: LookupOptions) -> list[Summary]:
    """Return the conversation for `key` of `--agent` or, without that option, of every agent."""
    if options.agent:
        conversation_id = derive_conversation_id(import_agent(options.agent).name, key)
        summary = await store.summary(Key(options.owner or "", conversation_id))
        return [summary] if summary else []
    owners = None if options.owner is None else [options.owner]
    query = ConversationQuery(key=key, owners=owners, limit=_MAX_MATCH_COUNT)
    return [
        summary
        for summary in await store.search_summaries(query)
        if summary.id == derive_conversation_id(summary.agent, key)
    ]


def resolve_reference(
    conversation_id: str | None, key: str | None, options: LookupOptions
) -> ConversationReference:
    """Return the reference for `conversation_id` or for `key`. Exactly one must be given."""
    if conversation_id is not None and key is None:
        return options.build_reference(conversation_id)
    if conversation_id is not None or key is None:
        raise UsageError("Pass either a conversation id or --key.")
    with closing_store(load_store(options.store, options.agent)) as store:
        summaries = wait(_find_summaries_by_key(store, key, options))
    if len(summaries) != 1:
        matches = ", ".join(f"{summary.id} ({summary.agent})" for summary in summaries)
        raise UsageError(
            f"Several conversations have the key {key!r}: {matches}. Pass one id, or --agent."
            if summaries
            else f"No conversation has the key {key!r}. Check --agent and --store."
        )
    return options.build_reference(summaries[0].id)
