"""Finds the grant that covers a call, with a per-store cache of live grants."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from turnkeep._internal.callbacks import MaybeAsync, invoke_callback
from turnkeep.gate.rules import RuleTarget
from turnkeep.stores.base import Store
from turnkeep.tools.definition import Tool
lazy from turnkeep.patterns import Sieve
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.policy.where import FieldPath, names_field
lazy from turnkeep.tools.schema_fields import sets_unconstrained_field

type GrantCheck = Callable[[Grant], MaybeAsync[bool]]
"""An agent's `trusts_grant` predicate."""

_MAX_CACHE_ENTRIES = 256


class _CacheEntry(NamedTuple):
    """The live grants of one owner and tool when they were read, and their uses since, by id."""

    grants: Sieve[Grant]
    use_counts: Counter[str]


_entries_by_store: WeakKeyDictionary[Store, dict[tuple[str, str], _CacheEntry]] = (
    WeakKeyDictionary()
)


def _exceeds_nested_patterns(grant: Grant, tool: Tool[..., Any], call: RuleTarget) -> bool:
    """Return whether `call` sets an optional nested field that `grant` does not name."""
    schema = tool.parameters.schema
    return "." in "".join(grant.where) and sets_unconstrained_field(
        grant.where, tool.omit_content(call.args), schema, schema
    )


class GrantCache:
    """Looks up the grants of `owner` in `store`.

    A stale cached grant is safe to return, because the store checks it again in the commit that
    starts the call.
    """

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner
        self._rejected_ids: tuple[str, ...] = ()

    def invalidate_grant(self, grant_id: str) -> None:
        """Stop returning `grant_id`, which the store refused, and drop that store's cache."""
        self._rejected_ids += (grant_id,)
        _entries_by_store.pop(self._store, None)

    async def find_grant(
        self,
        tool: Tool[..., Any],
        call: RuleTarget,
        missing: set[str],
        checks: Sequence[GrantCheck],
        untrusted_paths: Collection[FieldPath],
    ) -> Grant | None:
        """Return a live grant that covers `call`, restores `missing` and passes all `checks`.

        It must name each optional argument that `call` sets, except content arguments, of which it
        must name the fields at `untrusted_paths`.
        """
        overridden_names = tool.parameters.find_overridden_optionals(call.args)
        optional_names = [name for name in overridden_names if name not in tool.content]

        async def take_matching_grant(
            grants: Iterable[Grant], use_counts: Counter[str]
        ) -> Grant | None:
            """Return the first of `grants` that covers the call, and count its use."""
            for grant in grants:
                if (
                    grant.covers(call.args, optional_names)
                    and all(names_field(grant.where, path) for path in untrusted_paths)
                    and not _exceeds_nested_patterns(grant, tool, call)
                    and missing.issubset(grant.capabilities)
                    and grant.is_live(time.time())
                    and (
                        grant.max_uses is None or grant.uses + use_counts[grant.id] < grant.max_uses
                    )
                    and grant.id not in self._rejected_ids
                    and all([await invoke_callback(check, grant) for check in checks])
                ):
                    use_counts[grant.id] += 1
                    return grant
            return None

        entries = _entries_by_store.setdefault(self._store, {})
        key = (self._owner, tool.name)
        # `checks` must see each grant's current row, so they bypass the cache.
        if not checks and (entry := entries.get(key)):
            candidates = entry.grants.candidates(call.search_text)
            if grant := await take_matching_grant(candidates, entry.use_counts):
                return grant
        stored_grants = await self._store.grants(owner=self._owner, tool=tool.name)
        live_grants = [
            grant
            for grant in stored_grants
            if (grant.owner, grant.tool) == key and grant.is_live(time.time())
        ]
        if len(entries) >= _MAX_CACHE_ENTRIES:
            entries.clear()
        sieve = Sieve((grant, grant.where.values()) for grant in live_grants)
        entry = entries[key] = _CacheEntry(sieve, Counter())
        return await take_matching_grant(live_grants, entry.use_counts)
