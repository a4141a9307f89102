"""Records in the undo log what a shell command changes."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from turnkeep.errors import ToolError
from turnkeep.tools import ToolContext
from turnkeep.workspace.command_changes import CommandChanges
from turnkeep.workspace.repository import read_head_commit
from turnkeep.workspace.snapshots import Snapshot, SnapshotStore
from turnkeep.workspace.undo_log import ConversationUndoLog, UndoLog, format_names

_HEARTBEAT_SECONDS = 1.0
_ALL_FILES = "the files of a command that has no snapshot"

# The log entries of the commands that this process is running.
_running_entries: set[Path] = set()


class ChangeRecorder:
    """Compares snapshots from `snapshots` around each command, and writes to `undo_log`."""

    def __init__(self, snapshots: SnapshotStore, undo_log: UndoLog) -> None:
        self.snapshots = snapshots
        self.undo_log = undo_log

    @asynccontextmanager
    async def record_changes(
        self, context: ToolContext, notes: list[str], *, is_sandboxed: bool
    ) -> AsyncIterator[None]:
        """Record the changes made during the block, and add to `notes` what undo cannot revert.

        Raises:
            ToolError: The snapshot failed, and the gate may have allowed the call relying on it.
        """
        log = self.undo_log.get_conversation_log(context.owner, context.conversation_id)
        if not self.snapshots.is_available:
            with suppress(OSError):
                self.undo_log.prepare_directory()
                entry_path = log.create_running_entry(context.turn_id, context.idempotency_key, b"")
                log.finish_running_entry(entry_path, CommandChanges(irreversible=[_ALL_FILES]))
            yield
            return
        root = self.undo_log.root
        old_head = None if is_sandboxed else await asyncio.to_thread(read_head_commit, root)
        start = asyncio.create_task(
            asyncio.to_thread(self._start_entry, log, context, is_sandboxed)
        )
        try:
            snapshot, entry_path = await asyncio.shield(start)
        except asyncio.CancelledError:
            start.add_done_callback(self._discard_entry)
            raise
        except OSError as error:
            self.snapshots.disable()
            raise ToolError(
                f"Not run: the snapshot for undo failed ({error}). Tell the user. "
                "From now on, commands run without one."
            ) from None
        _running_entries.add(entry_path)
        heartbeat = asyncio.create_task(_touch_periodically(entry_path))
        try:
            yield
        finally:
            heartbeat.cancel()
            try:
                irreversible = await asyncio.to_thread(
                    self._finish_entry, log, entry_path, snapshot, old_head=old_head
                )
            finally:
                _running_entries.discard(entry_path)
            if irreversible:
                notes.append(f"[Undo cannot revert the changes to {format_names(irreversible)}.]")

    def _start_entry(
        self, log: ConversationUndoLog, context: ToolContext, is_sandboxed: bool
    ) -> tuple[Snapshot, Path]:
        """Take a snapshot, and return it with the path of the log entry that holds it."""
        self.undo_log.prepare_directory()
        self.recover_entries(log)
        snapshot = self.snapshots.take_snapshot(log.directory.name, is_sandboxed=is_sandboxed)
        content = msgpack.encode(snapshot)
        return snapshot, log.create_running_entry(context.turn_id, context.idempotency_key, content)

    def _discard_entry(self, start: asyncio.Task[tuple[Snapshot, Path]]) -> None:
        """Delete what `start` stored for a command that was cancelled before it ran."""
        if not (start.cancelled() or start.exception()):
            snapshot, entry_path = start.result()
            entry_path.unlink(missing_ok=True)
            self.snapshots.release_snapshot(snapshot)

    def _finish_entry(
        self,
        log: ConversationUndoLog,
        entry_path: Path,
        snapshot: Snapshot,
        ended_at: float | None = None,
        old_head: str | None = None,
    ) -> list[str]:
        """Replace the entry with the changes since `snapshot`, and return the irreversible ones.

        The command has run, so an error is reported in the result instead of being raised.
        `old_head` is git's HEAD before a command that could move it.
        """
        try:
            changes = self.snapshots.compute_changes(snapshot, ended_at)
        except OSError:
            changes = CommandChanges(irreversible=[_ALL_FILES])
        if old_head is not None and (head := read_head_commit(self.undo_log.root)) != old_head:
            changes = replace(changes, commit=head[:7])
        try:
            log.finish_running_entry(entry_path, changes)
            self.snapshots.release_snapshot(snapshot)
        except OSError:
            return [_ALL_FILES]
        return changes.irreversible

    def recover_entries(self, log: ConversationUndoLog) -> None:
        """Finish the entries in `log` of commands whose process was killed."""
        for entry_path in set(log.list_running_entries()) - _running_entries:
            with suppress(FileNotFoundError):
                ended_at = entry_path.stat().st_mtime + 2 * _HEARTBEAT_SECONDS
                try:
                    snapshot = msgpack.decode(entry_path.read_bytes(), type=Snapshot)
                except DecodeError:  # The process died before it started the command.
                    entry_path.unlink()
                else:
                    self._finish_entry(log, entry_path, snapshot, ended_at)


async def _touch_periodically(path: Path) -> None:
    """Keep the timestamp of `path` current. After a crash, it shows when the command ended."""
    with suppress(OSError):
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            os.utime(path)
