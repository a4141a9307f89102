"""The reports and the progress callback of erasure, pruning and backup."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from turnkeep.stores.summary import Key

KeepReason = Literal[
    "unsettled_write",
    "open_question",
    "open_turn",
    "unread_mail",
    "resumable",
    "unreadable",
    "in_use",
]
"""Why a conversation does not count as finished."""

ProgressCallback = Callable[[int, int], object]
"""A function that receives the number of conversations processed so far, and their total."""


class ErasureReport(Struct):
    """What `Store.erase_owner` deleted, or in a dry run would delete.

    Attributes:
        conversations: The ids of the conversations.
        unfinished: The reason for each of those that `prune` would have kept, by id.
        grant_count: The number of grants, including expired and revoked ones.
        passkey_count: The number of passkeys.
        unloaded_agents: The names of the conversations' agents that do not exist in this process.
            Their tools' `on_delete` functions are not called.
    """

    conversations: list[str] = []
    unfinished: dict[str, KeepReason] = {}
    grant_count: int = 0
    passkey_count: int = 0
    unloaded_agents: list[str] = []


class PruneReport(Struct):
    """What `Store.prune` deleted, or in a dry run would delete.

    Attributes:
        removed: The deleted conversations.
        kept: The reason why each other conversation that is old enough remains.
        unloaded_agents: The names of the deleted conversations' agents that do not exist in this
            process. Their tools' `on_delete` functions are not called.
    """

    removed: list[Key] = []
    kept: dict[Key, KeepReason] = {}
    unloaded_agents: list[str] = []


class BackupReport(Struct):
    """The file that `Store.backup` wrote.

    Attributes:
        path: The file's absolute path.
        size: Its size in bytes.
        conversation_count: The number of conversations in it.
        open_turns: The conversations whose turn was running or paused. The file has no record of
            what they did afterwards.
    """

    path: str
    size: int
    conversation_count: int
    open_turns: list[Key]
