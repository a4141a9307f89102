"""The interface that every store implements. A store holds bytes and never decodes a record."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.decisions import PendingApproval, Question
from turnkeep.errors import ClaimLost, UsageError
from turnkeep.journal.chain import Entry
from turnkeep.stores.futures import UncancellableFuture as UncancellableFuture
from turnkeep.stores.pubsub import UpdateBroker
from turnkeep.stores.reports import (
    BackupReport,
    ErasureReport,
    ProgressCallback,
    PruneReport,
)
from turnkeep.stores.summary import Key as Key
from turnkeep.stores.summary import Summary as Summary
lazy from turnkeep.journal import votes
lazy from turnkeep.journal.mailbox_messages import (
    RESTORED_ID_PREFIX,
    add_restore_warning,
    has_delivery,
)
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.stores.search.query import ConversationQuery, is_plain_listing
lazy from turnkeep.stores.search.scan import scan_summaries

SUMMARY_PAGE_SIZE = 500

Mailbox = dict[str, bytes]
"""A conversation's unread messages (encoded decisions, steering and cancellations) by id, oldest
first."""


def add_listing_fields(stored: Summary, cursor: int, mailbox: Mailbox, *, is_held: bool) -> Summary:
    """Return `stored` with `cursor` and `unclaimed` set, minus the questions `mailbox` answers.

    `is_held` says whether a live process holds the conversation's claim.
    """
    return replace(
        stored,
        waiting=tuple(_apply_mailbox(stored.waiting, mailbox)) if mailbox else stored.waiting,
        unsettled=tuple(question for question in stored.unsettled if question.id not in mailbox),
        cursor=cursor,
        unclaimed=stored.status == "running" and not is_held,
    )


def _apply_mailbox(questions: Sequence[Question], mailbox: Mailbox) -> Iterator[Question]:
    """Yield the `questions` that have no decision or result in `mailbox`, with its votes added."""
    is_restored = any(message_id.startswith(RESTORED_ID_PREFIX) for message_id in mailbox)
    for question in questions:
        if question.id in mailbox:
            continue
        if isinstance(question, PendingApproval):
            approval = votes.add_posted_votes(question, mailbox)
            yield add_restore_warning(approval) if is_restored else approval
        elif not has_delivery(mailbox, question.call_id):
            yield question


def get_passkey_document_kind(principal_name: str) -> str:
    """Return the `kind` of the documents that hold the passkeys of `principal_name`."""
    return f"passkeys of {principal_name}"


def build_duplicate_grant_error(grant: Grant) -> UsageError:
    """Return the error for adding `grant` to a store that already has its id."""
    return UsageError(f"Grant {grant.id!r} already exists. Create another with Grant.new().")


class Spend(NamedTuple):
    """An amount that was charged to a budget.

    Attributes:
        tokens: The number of tokens.
        cost: The cost in US dollars.
    """

    tokens: int = 0
    cost: float = 0.0


class Commit(Struct, gc=False):
    """An atomic write to one conversation: all of it becomes durable, or none of it does.

    Attributes:
        entries: The entries to append to the journal.
        summary: The new summary, or None to keep the stored one.
        read_mail: The ids of the messages to remove from the mailbox.
        grants: The ids of grants. Each occurrence counts as one use, if the grant is live.
        spend: The amounts to add to budgets, each with the budget's name.
        release: Whether to release the claim after the write.
        idempotency_keys: The keys of the turns that `entries` start, for the store's search index.
    """

    entries: list[Entry] = []
    summary: Summary | None = None
    read_mail: list[str] = []
    grants: list[str] = []
    spend: list[tuple[str, Spend]] = []
    release: bool = False
    idempotency_keys: Sequence[str] = ()


class CommitReceipt(NamedTuple):
    """The result of a commit.

    Attributes:
        mail: The messages that are still unread after the commit.
        refused_grants: The indexes in `Commit.grants` of the grants that were not live.
    """

    mail: Mailbox
    refused_grants: Sequence[int] = ()


class Claim(ABC):
    """The exclusive right to append to one conversation.

    Attributes:
        key: The claimed conversation.
        process: Identifies this process to `Store.has_exited`, while the claim is referenced.
        entries: The entries that were loaded when the claim was acquired.
        mail: The messages that were unread when the claim was acquired.
        on_mail: The store calls it with the unread messages, from any thread, within a fraction
            of a second after a message is posted.
    """

    def __init__(self, key: Key, process: str, entries: list[Entry], mail: Mailbox) -> None:
        self.key = key
        self.process = process
        self.entries = entries
        self.mail = mail
        self.on_mail: Callable[[Mailbox], None] = lambda mail: None

    @abstractmethod
    def commit(self, commit: Commit) -> UncancellableFuture[CommitReceipt]:
        """Start writing `commit`. The caller must wait for one commit before starting the next.

        The future fails with `ClaimLost` if the claim was released or another writer took over.

        Args:
            commit: The entries and other changes to write in one transaction.
        """

    @abstractmethod
    def release(self) -> UncancellableFuture[None]:
        """Release the claim. This never fails, and a second call does nothing."""

    def build_lost_error(self) -> ClaimLost:
        """Return the error for a commit that was refused because this claim is no longer held."""
        return ClaimLost(f"This runner no longer holds the claim on conversation {self.key.id!r}.")


class Store(ABC):
    """Stores journals, mailboxes, grants and budgets. Subclass it to use another database.

    One store may be used from several event loops. `async with` closes it on exit.
    """

    @cached_property
    def news(self) -> UpdateBroker:
        """The broker that publishes commits and live events to a conversation's subscribers."""
        return UpdateBroker()

    @abstractmethod
    def claim(self, key: Key, *, create: bool, after: int = 0) -> UncancellableFuture[Claim]:
        """Become the only writer of a conversation, and load its entries and its mailbox.

        Args:
            key: The conversation to claim.
            create: Whether a conversation that does not exist may be claimed. It comes into
                existence with its first entry.
            after: Load only the entries after this position.

        Returns:
            A future of the claim. It fails with `ConversationBusy` if another writer holds the
            claim, and with `ConversationNotFound` if there is no such conversation and `create`
            is false.
        """

    @abstractmethod
    async def read(self, key: Key, after: int = 0) -> list[Entry]:
        """Return a conversation's entries in order, without claiming it.

        Args:
            key: The conversation to read.
            after: Return only the entries after this position.

        Raises:
            ConversationNotFound: The conversation does not exist.
        """

    @abstractmethod
    async def post(self, key: Key, letter_id: str, letter: bytes) -> bool:
        """Durably add a message to a conversation's mailbox, without claiming it.

        Args:
            key: The conversation that receives the message.
            letter_id: The message's id, which serves as an idempotency key.
            letter: The encoded message.

        Returns:
            False if a message with this id was ever posted before. Nothing is added then.

        Raises:
            ConversationNotFound: The conversation does not exist.
        """

    @abstractmethod
    async def mail(self, key: Key) -> Mailbox:
        """Return a conversation's unread messages, which are none if it does not exist.

        Args:
            key: The conversation whose mailbox to read.
        """

    @abstractmethod
    async def summary(self, key: Key) -> Summary | None:
        """Return a conversation's summary, or None if it does not exist.

        Args:
            key: The conversation to look up.
        """

    @abstractmethod
    async def summaries(
        self,
        *,
        owner: str | None = None,
        status: str | None = None,
        asking: bool = False,
        limit: int = 100,
        before: int | None = None,
    ) -> list[Summary]:
        """Return one page of summaries, the most recently created conversation first.

        Args:
            owner: List only this tenant's conversations. An empty string selects those without
                an owner, and None selects all.
            status: List only the conversations with this status.
            asking: List only the conversations that are paused or have unsettled outcomes. Their
                `questions` can be empty, when the answers are already in the mailbox.
            limit: The maximum number of summaries.
            before: The `cursor` of the last summary of the previous page.
        """

    async def search_summaries(self, query: ConversationQuery) -> list[Summary]:
        """Return one page of the summaries that match a query.

        The built-in stores use an index. Unless a custom store overrides this method, it pages
        through `summaries`, and reads journals for a filter on a tool or key.

        Args:
            query: The filters, the order and the page.
        """
        owner = next(iter(query.owners)) if query.owners and len(query.owners) == 1 else None
        if is_plain_listing(query):
            before = query.start_after[1] if query.start_after else None
            return await self.summaries(
                owner=owner, status=query.status, limit=query.limit, before=before
            )
        summaries = iterate_summaries(self, owner=owner, asking=query.waits is not None)
        return await scan_summaries(summaries, self.read, query)

    @abstractmethod
    async def needing_a_runner(self, now: float) -> list[Summary]:
        """Return the conversations that are running, or are paused and due, oldest first.

        A paused conversation is due if it has unread messages or its `wake_at` has been reached.

        Args:
            now: The Unix time to compare `wake_at` with.
        """

    @abstractmethod
    async def delete(self, key: Key) -> None:
        """Delete a conversation's journal, mailbox and summary.

        Args:
            key: The conversation to delete.

        Raises:
            ConversationNotFound: The conversation does not exist.
            ConversationBusy: A writer holds its claim.
        """

    @abstractmethod
    async def has_exited(self, process: str) -> bool:
        """Return True only if there is proof that a process has exited.

        An expired lease is not proof, because the process may still be running a tool.

        Args:
            process: The `process` of a claim that the process held.
        """

    @abstractmethod
    async def add_grant(self, grant: Grant) -> None:
        """Store a grant, which then takes effect.

        Args:
            grant: The grant, usually from `Grant.new`.

        Raises:
            UsageError: A grant with this id exists. A revoked grant thus cannot be reactivated.
        """

    @abstractmethod
    async def grants(self, *, owner: str | None = None, tool: str | None = None) -> list[Grant]:
        """Return the stored grants, oldest first, including expired, exhausted and revoked ones.

        Args:
            owner: List only this tenant's grants. An empty string selects those without an
                owner, and None selects all.
            tool: List only the grants for the tool with this name.
        """

    @abstractmethod
    async def revoke_grant(self, grant_id: str, *, owner: str | None = None) -> bool:
        """Revoke a grant permanently.

        Args:
            grant_id: The grant's `id`.
            owner: Revoke the grant only if it belongs to this tenant. None accepts any owner.

        Returns:
            False if there is no such grant.
        """

    @abstractmethod
    async def spent(self, budget: str) -> Spend:
        """Return the total that was charged to a budget, which is zero for an unknown one.

        Args:
            budget: The budget's name.
        """

    @abstractmethod
    async def budgets(self) -> dict[str, Spend]:
        """Return the total that was charged to each budget, by name."""

    @abstractmethod
    async def put_document(self, kind: str, name: str, body: bytes, *, replace: bool) -> bool:
        """Store a document: data of a front end, such as a passkey, outside any conversation.

        Args:
            kind: The collection that the document belongs to.
            name: The document's name within `kind`.
            body: The document's content.
            replace: Whether to overwrite an existing document.

        Returns:
            False if the document exists and `replace` is false. It is left unchanged then.
        """

    @abstractmethod
    async def documents(self, kind: str) -> dict[str, bytes]:
        """Return the bodies of the documents of one kind, by name.

        Args:
            kind: The collection to read.
        """

    @abstractmethod
    async def document_kinds(self) -> set[str]:
        """Return every `kind` that has at least one document."""

    async def erase_owner(
        self, owner: str, *, dry_run: bool = False, on_progress: ProgressCallback | None = None
    ) -> ErasureReport:
        """Delete a tenant's conversations, finished or not, and its grants, passkeys and tool data.

        Afterwards none of that text is in a SQLite store's files. After an error, call it again.

        Args:
            owner: The tenant to erase.
            dry_run: Only report what would be deleted.
            on_progress: Called after each batch of conversations.

        Raises:
            ConversationBusy: One of the tenant's conversations is being run.
            StoreError: Another connection's transaction keeps the text in SQLite's files.
            UsageError: This is a custom store that does not override the method.
        """
        raise self._build_unsupported_error("erase_owner")

    async def prune(
        self,
        older_than: timedelta,
        *,
        owner: str | None = None,
        include_resumable: bool = False,
        dry_run: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> PruneReport:
        """Delete old finished conversations with their tool data, and return their disk space.

        A later run under one of their idempotency keys raises `UsageError`.

        Args:
            older_than: The minimum time since a conversation's last record.
            owner: Prune only this tenant's conversations. An empty string selects those without
                an owner, and None selects all.
            include_resumable: Also delete failed and stopped turns that could be resumed.
            dry_run: Only report what would be deleted.
            on_progress: Called after each batch of conversations.

        Raises:
            UsageError: This is a custom store that does not override the method.
        """
        raise self._build_unsupported_error("prune")

    async def backup(self, path: str | os.PathLike[str]) -> BackupReport:
        """Write a consistent copy of a SQLite store, which may be in use, to an owner-only file.

        Args:
            path: The file to create.

        Raises:
            UsageError: `path` exists, or this is not a SQLite store.
        """
        raise self._build_unsupported_error("backup")

    def _build_unsupported_error(self, method_name: str) -> UsageError:
        """Return the error for an optional method that this subclass does not override."""
        return UsageError(
            f"{type(self).__name__} does not implement {method_name}(). Override that method, or "
            "use the tools of its database."
        )

    @abstractmethod
    async def aclose(self) -> None:
        """Release the store's threads, files and connections. The next use reopens them."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def iterate_summaries(
    store: Store, *, owner: str | None = None, asking: bool = False
) -> AsyncGenerator[Summary]:
    """Yield every summary in `store`, newest first, reading `SUMMARY_PAGE_SIZE` at a time.

    `owner` and `asking` filter as in `Store.summaries`.
    """
    before = None
    while page := await store.summaries(
        owner=owner, asking=asking, limit=SUMMARY_PAGE_SIZE, before=before
    ):
        for summary in page:
            yield summary
        before = page[-1].cursor
