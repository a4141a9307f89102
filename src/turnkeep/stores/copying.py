"""Moves conversations to another store, such that none can ever run in both.

A move has three idempotent steps. A marker that names the target is posted to the conversation's
mailbox in the source, which stops it from running there. The conversation is then written to the
target. Finally, its status in the source becomes `moved`.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from msgspec import Struct
from msgspec.structs import replace

from turnkeep._internal.identifiers import generate_id
from turnkeep.errors import (
    ConversationBusy,
    ConversationNotFound,
    StoreDamaged,
    StoreTooNew,
    UsageError,
)
from turnkeep.journal.mailbox_messages import MOVED_MARKER_ID
from turnkeep.policy.grants import Grant
from turnkeep.stores.base import (
    Claim,
    Commit,
    Key,
    Spend,
    Store,
    Summary,
    get_passkey_document_kind,
    iterate_summaries,
)
from turnkeep.stores.identity import IDENTITY_DOCUMENT_KIND, get_or_create_store_id
from turnkeep.stores.journal import Journal
from turnkeep.stores.retention import documents
from turnkeep.stores.retention.documents import GRANT_TRANSFER_KIND
from turnkeep.stores.search.scan import restore_search_fields

_CONCURRENCY = 32
_ARRIVING_STATUS = "arriving"
_MOVED_STATUS = "moved"


class CopyReport(Struct):
    """The result of `copy_store`.

    Attributes:
        moved: The number of conversations that this call moved.
        moved_before: The number of conversations that an earlier call had moved to the target.
        grants: The number of grants that this call moved.
        left: The reason why each remaining conversation could not be moved.
        lost_grants: The ids of the grants that were being moved when an earlier call was killed.
            They are live in neither store, and must be created again.
    """

    moved: int = 0
    moved_before: int = 0
    grants: int = 0
    left: dict[Key, str] = {}
    lost_grants: list[str] = []


async def copy_store(
    source: Store, target: Store, *, owner: str | None = None, ids: Sequence[str] = ()
) -> CopyReport:
    """Move conversations from one store to another. After an interruption, call it again.

    With neither `owner` nor `ids`, it moves every conversation and live grant, and copies all
    documents (such as passkeys) and the budgets' totals.

    Args:
        source: The store to move from. It keeps a read-only copy with the status `"moved"`.
        target: The store to move to.
        owner: Move only this tenant's conversations and live grants, and copy its pruned keys and
            the passkeys of its principals and of the creators of its grants.
        ids: Move only the conversations with these ids, and no grants, documents or budgets.

    Returns:
        The counts of what was moved, and the conversations that could not be moved.

    Raises:
        UsageError: `source` and `target` are the same store.
    """
    target_id = (await get_or_create_store_id(target)).encode()
    if target_id == (await get_or_create_store_id(source)).encode():
        raise UsageError("source and target are the same store. Pass a different target.")
    report = CopyReport()
    mover = _ConversationMover(source, target, target_id)
    if ids:
        keys = [Key(owner or "", conversation_id) for conversation_id in dict.fromkeys(ids)]
    else:
        keys = await _list_keys_oldest_first(source, owner)
        # These go first, because a conversation may run as soon as it arrives.
        await _copy_documents(source, target, owner)
        if owner is None:
            await _copy_budgets(source, target)
        await _move_grants(source, target, owner, target_id, report)
    remaining_keys = iter(keys)

    async def run_worker() -> None:
        for key in remaining_keys:
            try:
                is_newly_moved = await mover.move_conversation(key)
            except (UsageError, ConversationBusy, StoreDamaged, StoreTooNew) as error:
                report.left[key] = str(error)
            else:
                report.moved += is_newly_moved
                report.moved_before += not is_newly_moved

    # A TaskGroup would cancel the other moves halfway, and wrap the error in an ExceptionGroup.
    workers = [run_worker() for _ in range(_CONCURRENCY)]
    for worker_error in await asyncio.gather(*workers, return_exceptions=True):
        if worker_error:
            raise worker_error
    return report


async def _list_keys_oldest_first(store: Store, owner: str | None) -> list[Key]:
    """Return the keys of the conversations of `owner` (None for all), in order of creation."""
    keys = [summary.key async for summary in iterate_summaries(store, owner=owner)]
    return keys[::-1]


class _ConversationMover:
    """Moves single conversations from `source` to `target`, whose store id is `target_id`."""

    def __init__(self, source: Store, target: Store, target_id: bytes) -> None:
        self._source = source
        self._target = target
        self._target_id = target_id
        # A store lists conversations in order of creation, which the move must preserve.
        self._creation_lock = asyncio.Lock()

    async def move_conversation(self, key: Key) -> bool:
        """Move the conversation `key`. Return False if it was already moved to this target."""
        async with AsyncExitStack() as exit_stack:

            async def acquire_claim(store: Store, *, create: bool) -> Claim:
                claim = await store.claim(key, create=create)
                exit_stack.push_async_callback(claim.release)
                return claim

            async with self._creation_lock:
                target_claim = await acquire_claim(self._target, create=True)
            source_claim = await acquire_claim(self._source, create=False)
            if (summary := await self._source.summary(key)) is None:
                raise ConversationNotFound(key.id)
            if source_claim.mail.get(MOVED_MARKER_ID, self._target_id) != self._target_id:
                raise UsageError(
                    "The conversation was moved to a third store. Use that store as the source."
                )
            if summary.status == _MOVED_STATUS:
                return False
            if MOVED_MARKER_ID not in source_claim.mail:
                await self._check_movable(source_claim)
                if target_claim.entries:
                    await self._delete_earlier_copy(source_claim, target_claim)
                    target_claim = await acquire_claim(self._target, create=True)
                await self._source.post(key, MOVED_MARKER_ID, self._target_id)
            record_count = len(source_claim.entries)
            has_all_entries = target_claim.entries[:record_count] == source_claim.entries
            if not (has_all_entries and await self._has_arrived(key)):
                target_summary = replace(summary, records=record_count)
                await self._write_to_target(source_claim, target_claim, target_summary)
            moved_summary = _build_inactive_summary(summary, _MOVED_STATUS)
            await source_claim.commit(Commit(summary=moved_summary, release=True))
            return True

    async def _has_arrived(self, key: Key) -> bool:
        """Return whether the target has conversation `key`, other than as an incomplete copy."""
        summary = await self._target.summary(key)
        return summary is not None and summary.status != _ARRIVING_STATUS

    async def _check_movable(self, source_claim: Claim) -> None:
        """Raise if the journal of `source_claim` is damaged, or a write tool may be running."""
        journal = Journal(self._source, source_claim.key)
        journal.fold_entries(source_claim.entries)
        # Only the source can prove that the process which started a call has exited.
        for branch in journal.state.root.iterate_subtree():
            for call_state in branch.turn.undelivered_calls if branch.turn else ():
                if call_state.starts and not (call_state.result or call_state.question_state):
                    start = call_state.starts[-1]
                    if start.effect == "write" and call_state.call.id not in branch.children:
                        is_own_process = start.process == source_claim.process
                        if not (is_own_process or await self._source.has_exited(start.process)):
                            raise UsageError(
                                f"A call to {start.tool} may still be running. "
                                "Resume the turn first."
                            )

    async def _delete_earlier_copy(self, source_claim: Claim, target_claim: Claim) -> None:
        """Delete the copy that the target kept when the conversation was moved away from it.

        Raises `UsageError` if `target_claim` is on anything else.
        """
        is_prefix = target_claim.entries == source_claim.entries[: len(target_claim.entries)]
        if MOVED_MARKER_ID not in target_claim.mail or not is_prefix:
            raise _build_id_conflict_error()
        await target_claim.release()
        await self._target.delete(source_claim.key)

    async def _write_to_target(
        self, source_claim: Claim, target_claim: Claim, summary: Summary
    ) -> None:
        """Write the entries, the unread messages and `summary`, and release `target_claim`."""
        entries = source_claim.entries
        if target_claim.entries not in ([], entries[:1]):
            raise _build_id_conflict_error()
        mailbox = await self._source.mail(source_claim.key)
        del mailbox[MOVED_MARKER_ID]
        written_count = len(target_claim.entries)
        if mailbox and not written_count:
            # Posting requires a first record. With only that record, there is nothing to run.
            arriving_summary = _build_inactive_summary(summary, _ARRIVING_STATUS)
            await target_claim.commit(Commit(entries[:1], replace(arriving_summary, records=1)))
            written_count = 1
        for message_id, body in mailbox.items():
            await self._target.post(source_claim.key, message_id, body)
        summary, keys = restore_search_fields(summary, entries)
        commit = Commit(entries[written_count:], summary, release=True, idempotency_keys=keys)
        await target_claim.commit(commit)


def _build_inactive_summary(summary: Summary, status: str) -> Summary:
    """Return `summary` with `status`, and with no questions and no wake-up time."""
    return replace(summary, status=status, waiting=(), unsettled=(), wake_at=None)


def _build_id_conflict_error() -> UsageError:
    """Return the error for an id that an unrelated conversation in the target already has."""
    return UsageError("The target already has a different conversation with this id.")


async def _move_grants(
    source: Store, target: Store, owner: str | None, target_id: bytes, report: CopyReport
) -> None:
    """Move the live grants of `owner` (None for all), and count them in `report`.

    A document in `source` first records the `target_id`. The grant is then revoked in `source`
    before it is added to `target`, so its uses are never counted in two stores. A grant that an
    interrupted move left revoked stays revoked, because a person may also have revoked it, or
    may have relied on seeing it revoked.
    """

    async def reload_grant(grant: Grant) -> Grant:
        candidates = await source.grants(owner=grant.owner, tool=grant.tool)
        return next(candidate for candidate in candidates if candidate.id == grant.id)

    target_grant_ids = {grant.id for grant in await target.grants()}
    transfers = await source.documents(GRANT_TRANSFER_KIND)
    for grant in await source.grants(owner=owner):
        if grant.id in target_grant_ids:
            continue
        was_interrupted = transfers.get(grant.id) == target_id
        if grant.is_live(time.time()) and not (await reload_grant(grant)).revoked:
            if was_interrupted or await source.put_document(
                GRANT_TRANSFER_KIND, grant.id, target_id, replace=False
            ):
                await source.revoke_grant(grant.id)
                await target.add_grant(replace(await reload_grant(grant), revoked=False))
                report.grants += 1
        elif was_interrupted:
            report.lost_grants.append(grant.id)
            await source.put_document(GRANT_TRANSFER_KIND, grant.id, b"", replace=True)


async def _copy_documents(source: Store, target: Store, owner: str | None) -> None:
    """Copy all documents, or the tombstones of `owner` and the passkeys that it relies on."""
    if owner is None:
        kinds = await source.document_kinds() - {IDENTITY_DOCUMENT_KIND, GRANT_TRANSFER_KIND}
    else:
        creators = [grant.created_by for grant in await source.grants(owner=owner)]
        principal_names = await documents.list_principals(source, owner)
        kinds = set(map(get_passkey_document_kind, [owner, *principal_names, *creators]))
        kinds |= {kind for kind, _ in await documents.list_tombstones(source, owner)}
        for name in set(principal_names) - {owner}:
            await documents.record_passkey_owner(target, name, owner)
    for kind in kinds:
        for name, body in (await source.documents(kind)).items():
            # An empty body is a tombstone, such as a revoked passkey. It overwrites older copies.
            await target.put_document(kind, name, body, replace=not body)


async def _copy_budgets(source: Store, target: Store) -> None:
    """Raise each budget's total in `target` to its total in `source`, which is idempotent."""
    target_budgets = await target.budgets()
    increments = []
    for name, source_spend in (await source.budgets()).items():
        target_spend = target_budgets.get(name, Spend())
        tokens = max(source_spend.tokens - target_spend.tokens, 0)
        cost = max(source_spend.cost - target_spend.cost, 0)
        increments.append((name, Spend(tokens, cost)))
    if increments:
        # Only a commit can add spend. A conversation without entries disappears on release.
        claim = await target.claim(Key("", generate_id("copy")), create=True)
        await claim.commit(Commit(spend=increments, release=True))
