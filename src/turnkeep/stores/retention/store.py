"""`erase_owner` and `prune`, on the deletion primitives that each built-in store provides."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from datetime import timedelta
from itertools import batched
from typing import NamedTuple

from turnkeep._internal.validation import (
    validate_callable,
    validate_flag,
    validate_name,
    validate_type,
)
from turnkeep.errors import ConversationBusy, UsageError
from turnkeep.stores.base import Key, Store, iterate_summaries
from turnkeep.stores.reports import ErasureReport, ProgressCallback, PruneReport
from turnkeep.stores.retention import agent_registry
lazy from turnkeep.stores.retention import documents
lazy from turnkeep.stores.retention.inspection import Inspection, inspect_in_batches
lazy from turnkeep.stores.retention.tool_data import ToolDataCleaner

_MAX_ERASURE_PASSES = 3
_DOCUMENTS_PER_TRANSACTION = 500


class Deletion(NamedTuple):
    """A request to delete a conversation, provided that it is unclaimed and has not changed.

    Attributes:
        key: The conversation's key.
        number: Its `Summary.cursor`, which distinguishes it from a later one with the same key.
        record_count: The expected number of records, or None to accept any journal and mailbox.
        mail_ids: The ids of the unread messages that may be deleted with it.
        tombstones: The documents to add in the same transaction, as (kind, name, body).
    """

    key: Key
    number: int
    record_count: int | None
    mail_ids: frozenset[str]
    tombstones: Sequence[tuple[str, str, bytes]] = ()

    def matches_version(self, record_count: int, mail_ids: set[str]) -> bool:
        """Return whether a conversation with `record_count` and `mail_ids` may be deleted."""
        if self.record_count is None:
            return True
        return record_count == self.record_count and mail_ids <= self.mail_ids


class RetentionStore(Store):
    """The base class of the built-in stores. It takes no claims, so it never delays a turn."""

    @abstractmethod
    async def _delete_conversations(self, deletions: list[Deletion]) -> set[Key]:
        """Apply each of `deletions` whose conditions hold, atomically. Return the deleted keys."""

    @abstractmethod
    async def _delete_documents(self, addresses: Sequence[tuple[str, str]]) -> None:
        """Delete the documents whose kind and name are in `addresses`."""

    @abstractmethod
    async def _delete_owner_rows(self, owner: str) -> str | None:
        """Delete the grants of `owner`, and its unclaimed conversations that have no records.

        Returns the id of a conversation of `owner` that remains, or None.
        """

    @abstractmethod
    async def _reclaim_space(self, *, is_erasure: bool) -> None:
        """Release the space of deleted rows. With `is_erasure`, leave no copy of their content."""

    @abstractmethod
    def get_location_id(self) -> Hashable:
        """Return a value that is equal for the stores of this process that have the same data."""

    def _create_cleaner(self) -> ToolDataCleaner:
        """Return a cleaner with the tools of this process's agents that use the same data."""
        agents = [
            agent
            for agent in agent_registry.list_agents()
            if isinstance(agent.store, RetentionStore)
            if agent.store.get_location_id() == self.get_location_id()
        ]
        return ToolDataCleaner(agents)

    async def erase_owner(
        self, owner: str, *, dry_run: bool = False, on_progress: ProgressCallback | None = None
    ) -> ErasureReport:
        validate_name("owner", owner)
        validate_flag("dry_run", dry_run)
        validate_callable("on_progress", on_progress, optional=True)
        summaries = [summary async for summary in iterate_summaries(self, owner=owner)]
        for summary in summaries:
            if summary.status == "running" and not (summary.unclaimed or dry_run):
                raise _build_busy_error(summary.id, owner, "Nothing was erased.")
        cleaner = self._create_cleaner()
        report = ErasureReport()
        agent_names = set()
        for _ in range(_MAX_ERASURE_PASSES):
            await cleaner.index_undo_logs()
            async for batch, read_count in inspect_in_batches(self, summaries):
                for inspection in batch if dry_run else await self._erase_batch(batch, cleaner):
                    agent_names.add(inspection.summary.agent)
                    report.conversations.append(inspection.summary.id)
                    if inspection.keep_reason:
                        report.unfinished[inspection.summary.id] = inspection.keep_reason
                if on_progress:
                    on_progress(read_count, len(summaries))
            if dry_run:
                break
            summaries = [summary async for summary in iterate_summaries(self, owner=owner)]
        report.unloaded_agents = sorted(agent_names - cleaner.agent_names - {""})
        addresses = await self._list_owner_documents(owner, report)
        if not dry_run:
            # The documents go first, because a repeated call finds some of them by grant id.
            for chunk in batched(addresses, _DOCUMENTS_PER_TRANSACTION, strict=False):
                await self._delete_documents(chunk)
            remaining_id = await self._delete_owner_rows(owner)
            await self._reclaim_space(is_erasure=True)
            if remaining_id is not None:
                raise _build_busy_error(remaining_id, owner, "The erasure is incomplete.")
        return report

    async def _erase_batch(
        self, batch: list[Inspection], cleaner: ToolDataCleaner
    ) -> list[Inspection]:
        """Delete the conversations in `batch` that are unchanged, and return their inspections."""
        # Tool data goes first: if `on_delete` fails, the conversation remains for the next call.
        for inspection in batch:
            await cleaner.delete_tool_data(inspection)
        deleted_keys = await self._delete_conversations([*map(_build_deletion, batch)])
        return [inspection for inspection in batch if inspection.summary.key in deleted_keys]

    async def _list_owner_documents(
        self, owner: str, report: ErasureReport
    ) -> list[tuple[str, str]]:
        """Return the addresses of the documents of `owner`, and set the counts in `report`."""
        grants = await self.grants(owner=owner)
        principal_names = await documents.list_principals(self, owner)
        passkeys = await documents.read_passkeys(self, principal_names)
        report.grant_count = len(grants)
        report.passkey_count = sum(map(bool, passkeys.values()))
        return [
            *passkeys,
            *((documents.PASSKEY_OWNER_KIND, name) for name in principal_names),
            *((documents.GRANT_TRANSFER_KIND, grant.id) for grant in grants),
            *await documents.list_tombstones(self, owner),
        ]

    async def prune(
        self,
        older_than: timedelta,
        *,
        owner: str | None = None,
        include_resumable: bool = False,
        dry_run: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> PruneReport:
        if validate_type("older_than", older_than, timedelta) < timedelta(0):
            raise UsageError(f"older_than must not be negative, got {older_than!r}.")
        if owner not in (None, ""):
            validate_name("owner", owner)
        validate_flag("include_resumable", include_resumable)
        validate_flag("dry_run", dry_run)
        validate_callable("on_progress", on_progress, optional=True)
        # Record times are rounded to milliseconds, so the cutoff is rounded in the same way.
        cutoff = round(time.time() - older_than.total_seconds(), 3)
        summaries = [
            summary
            async for summary in iterate_summaries(self, owner=owner)
            if summary.updated_at <= cutoff
        ]
        removable_reasons = (None, "resumable") if include_resumable else (None,)
        cleaner = self._create_cleaner()
        await cleaner.index_undo_logs()
        report = PruneReport()
        agent_names = set()
        async for batch, read_count in inspect_in_batches(self, summaries):
            expired = [inspection for inspection in batch if inspection.updated_at <= cutoff]
            removable = [item for item in expired if item.keep_reason in removable_reasons]
            if dry_run:
                deleted_keys = {inspection.summary.key for inspection in removable}
            else:
                deleted_keys = await _finish_despite_cancellation(
                    asyncio.create_task(self._prune_batch(removable, cleaner))
                )
            for inspection in expired:
                key = inspection.summary.key
                if key in deleted_keys:
                    report.removed.append(key)
                    agent_names.add(inspection.summary.agent)
                elif inspection.keep_reason and inspection.keep_reason not in removable_reasons:
                    report.kept[key] = inspection.keep_reason
                else:
                    report.kept[key] = "in_use"
            if on_progress:
                on_progress(read_count, len(summaries))
        report.unloaded_agents = sorted(agent_names - cleaner.agent_names - {""})
        if not dry_run:
            await self._reclaim_space(is_erasure=False)
        return report

    async def _prune_batch(self, batch: list[Inspection], cleaner: ToolDataCleaner) -> set[Key]:
        """Replace the unchanged conversations in `batch` with tombstones, and return their keys.

        If an `on_delete` function fails, the first error is raised at the end of the batch.
        """
        deletions = [
            _build_deletion(inspection)._replace(tombstones=_build_tombstones(inspection))
            for inspection in batch
        ]
        deleted_keys = await self._delete_conversations(deletions) if deletions else set()
        # Tool data goes last, because a conversation that was continued meanwhile still needs it.
        errors: dict[Key, Exception] = {}
        for inspection in batch:
            key = inspection.summary.key
            # The tool data of a moved conversation belongs to its copy in the other store.
            if key in deleted_keys and inspection.summary.status != "moved":
                try:
                    await cleaner.delete_tool_data(inspection)
                except Exception as error:
                    errors[key] = error
        for first_error in errors.values():
            first_error.add_note(
                f"Pruning stopped. These conversations are deleted, but their tool data is not: "
                f"{list(errors)}. Conversation.delete() calls their on_delete functions again."
            )
            raise first_error
        return deleted_keys


def _build_deletion(inspection: Inspection) -> Deletion:
    """Return the request to delete the version of a conversation that `inspection` describes."""
    summary = inspection.summary
    return Deletion(summary.key, summary.cursor, inspection.record_count, inspection.mail_ids)


def _build_tombstones(inspection: Inspection) -> list[tuple[str, str, bytes]]:
    """Return a document for each idempotency key that the conversation of `inspection` has used."""
    return [
        (*documents.get_tombstone_address(inspection.summary.key, key), fingerprint.encode())
        for key, fingerprint in inspection.fingerprints_by_key.items()
    ]


async def _finish_despite_cancellation[T](task: asyncio.Task[T]) -> T:
    """Await `task`. A first cancellation is raised only after `task` has ended."""
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _build_busy_error(conversation_id: str, owner: str, outcome: str) -> ConversationBusy:
    """Return the error for a conversation in use. `outcome` says how much was erased."""
    error = ConversationBusy(conversation_id)
    error.args = (
        f"Conversation {conversation_id!r} of owner {owner!r} is being run. {outcome} "
        "Cancel that turn or wait for it to end, then erase the owner again.",
    )
    return error
