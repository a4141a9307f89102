"""The undo log, which stores the content that each file had before a tool changed it.

That content may be secret, so it is stored separately from the journal.
"""

import os
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from hmac import digest
from pathlib import Path

from msgspec import Struct, field, msgpack

from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.undo_paths import (
    WORKSPACE_SUFFIX,
    delete_log,
    get_marker_name,
    get_turn_hash,
    hash_for_filename,
    hash_workspace_root,
)
from turnkeep.errors import ToolError
from turnkeep.workspace import file_io
from turnkeep.workspace.command_changes import CommandChanges, revert_changes

RETENTION_DAYS = 30
_FILE_SUFFIX, _COMMAND_SUFFIX = ".change", ".command"
_RUNNING_SUFFIX, _NOTICE_SUFFIX = ".running", ".notice"
# Maps the suffix of an entry to the one that it gets when an undo has to skip it.
_SKIPPED_SUFFIXES = frozendict({_FILE_SUFFIX: ".passed", _COMMAND_SUFFIX: ".skipped"})
_FILE_SUFFIXES = (_FILE_SUFFIX, _SKIPPED_SUFFIXES[_FILE_SUFFIX])
_CHANGE_SUFFIXES = (*_SKIPPED_SUFFIXES, *_SKIPPED_SUFFIXES.values())


def format_names(names: Sequence[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `names` on one line, and count the rest."""
    shown = [name if name.isprintable() else ascii(name) for name in names[:max_count]]
    return ", ".join(shown) + (f" and {len(names) - max_count} more" if names[max_count:] else "")


class Change(Struct, frozen=True):
    """One entry of the undo log. Its MessagePack field names are a fixed storage format.

    Attributes:
        path: The file's real path.
        display_name: The path as it is shown to the user and the model.
        old_content: The content before the change, or None if the change created the file.
        new_fingerprint: The fingerprint of the content after the change.
        new_directories: The parent directories that the change created, deepest first.
    """

    path: bytes
    display_name: str = field(name="name")
    old_content: bytes | None = field(name="before")
    new_fingerprint: str = field(name="after")
    new_directories: tuple[bytes, ...] = field(default=(), name="new_folders")


class Undone(Struct, frozen=True):
    """The result of `Workspace.undo`. Converting it to a string gives a one-line summary.

    Attributes:
        restored: The files whose earlier content was restored.
        removed: The files that the turn had created, which were deleted.
        kept: The files that were not reverted, because something else has changed them since.
        irreversible: The paths that a command changed, and of which no earlier version is stored.
        commits: The commits that the turn made or checked out, oldest first. Undo leaves git's
            history and its HEAD as they are.
    """

    restored: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    irreversible: tuple[str, ...] = ()
    commits: tuple[str, ...] = ()

    def __str__(self) -> str:
        names_by_template = {
            "Restored {}.": self.restored,
            "Removed {}.": self.removed,
            "Kept the changes that others have made to {}.": self.kept,
            "Could not revert {}.": self.irreversible,
            "Did not undo git's commit or checkout of {}.": self.commits,
        }
        sentences = [
            template.format(format_names(names))
            for template, names in names_by_template.items()
            if names
        ]
        return " ".join(sentences) or "There is nothing to undo."


def format_notice(undone: Undone) -> str:
    """Return the message that tells the model of `undone`, or "" if no file was reverted."""
    is_changed = undone.restored or undone.removed
    return f"[The user undid a turn's changes to files. {undone}]" if is_changed else ""


class UndoLog:
    """The undo logs of the workspace `root`: one subdirectory of `directory` per conversation."""

    def __init__(self, directory: Path, root: Path) -> None:
        self.directory = directory
        self.root = root
        self._is_prepared = False

    @cached_property
    def _hmac_key(self) -> bytes:
        """The key for fingerprints, created on first use."""
        self.prepare_directory()
        path = self.directory / "key"
        if not path.exists():
            temp_path = self.directory / generate_id("key")
            file_io.write_atomically(temp_path, os.urandom(32), temp_path.name, new_mode=0o600)
            with suppress(FileExistsError):  # If processes race, all use the first key.
                os.link(temp_path, path)
            temp_path.unlink()
        return path.read_bytes()

    def prepare_directory(self) -> None:
        """Create `directory`. The first call deletes what is unchanged for `RETENTION_DAYS`."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._is_prepared:
            return
        self._is_prepared = True
        cutoff = time.time() - RETENTION_DAYS * 86_400
        for directory in self.directory.glob("*/"):
            with suppress(OSError):
                if directory.stat().st_mtime < cutoff:
                    shutil.rmtree(directory)

    def compute_fingerprint(self, content: bytes | None) -> str:
        """Return an HMAC of `content` in hexadecimal, or "" if `content` is None.

        With an unkeyed hash and the redacted text, a reader could brute-force a redacted password.
        """
        with file_io.convert_os_errors("use the folder", str(self.directory)):
            return "" if content is None else digest(self._hmac_key, content, "sha256")[:16].hex()

    def get_conversation_log(self, owner: str | None, conversation_id: str) -> ConversationUndoLog:
        """Return the log of a conversation. Its directory is created with its first change."""
        return ConversationUndoLog(
            self,
            self.directory / hash_for_filename(ascii((str(self.root), owner, conversation_id))),
            get_marker_name(owner, conversation_id),
        )

    def delete_conversation_log(self, owner: str | None, conversation_id: str) -> None:
        """Delete the log of a conversation, if it has one, and the copy of the workspace."""
        with file_io.convert_os_errors("empty", str(self.directory)):
            delete_log(self.get_conversation_log(owner, conversation_id).directory)


class ConversationUndoLog:
    """The entries of one conversation, each in a file `SEQUENCE.TURN.CALL.SUFFIX` in `directory`.

    An entry is the change of a file tool, the changes of a command, the snapshot of a command that
    is running, or the notice with which the model was told of an undo.
    """

    def __init__(self, undo_log: UndoLog, directory: Path, marker_name: str) -> None:
        self._marker_name = marker_name
        self._compute_fingerprint = undo_log.compute_fingerprint
        self._root = undo_log.root
        self.directory = directory
        self.backup_directory = directory / "replaced"

    def create_directory(self) -> None:
        """Create `directory`, with the marker that tells retention whose log it is."""
        self.directory.mkdir(0o700, exist_ok=True)
        (self.directory / self._marker_name).touch(0o600)

    def _list_entries(self, *suffixes: str) -> list[Path]:
        """Return the paths of the entries that have one of `suffixes`, oldest first."""
        return sorted(path for path in self.directory.glob("[0-9]*") if path.suffix in suffixes)

    def _load_entry(self, path: Path) -> Change | CommandChanges:
        if path.suffix in _FILE_SUFFIXES:
            return msgpack.decode(path.read_bytes(), type=Change)
        return msgpack.decode(path.read_bytes(), type=CommandChanges)

    def load_entries(self, turn_id: str | None) -> Iterator[Change | CommandChanges]:
        """Yield the changes of `turn_id` or of all turns, oldest first, except undone ones."""
        for path in self._list_entries(*_SKIPPED_SUFFIXES):
            if turn_id is None or get_turn_hash(path.name) == hash_for_filename(turn_id):
                yield self._load_entry(path)

    def _allocate_entry(self, turn_hash: str, key: str, suffix: str) -> Path:
        """Return the path for a new entry of the call with the idempotency `key`."""
        self.create_directory()
        names = [name for name in os.listdir(self.directory) if name[0].isdecimal()]
        if not any(name.endswith(WORKSPACE_SUFFIX) for name in names):
            root_hash = hash_workspace_root(self._root)
            (self.directory / f"{0:08}.{turn_hash}.{root_hash}{WORKSPACE_SUFFIX}").touch(0o600)
        sequence = int(max(names, default="0").partition(".")[0]) + 1
        return self.directory / f"{sequence:08}.{turn_hash}.{hash_for_filename(key)}{suffix}"

    def record_change(self, turn_id: str, idempotency_key: str, change: Change) -> Path:
        """Durably store `change` for the call `idempotency_key`, and return the entry's path.

        This precedes the write to the file, so an entry may describe a change that never happened.
        """
        path = self._allocate_entry(hash_for_filename(turn_id), idempotency_key, _FILE_SUFFIX)
        file_io.write_atomically(path, msgpack.encode(change), path.stem, new_mode=0o600)
        return path

    def create_running_entry(self, turn_id: str, idempotency_key: str, snapshot: bytes) -> Path:
        """Store the encoded `snapshot` that precedes a command, and return the entry's path."""
        path = self._allocate_entry(hash_for_filename(turn_id), idempotency_key, _RUNNING_SUFFIX)
        path.touch(0o600)
        path.write_bytes(snapshot)
        return path

    def list_running_entries(self) -> list[Path]:
        return self._list_entries(_RUNNING_SUFFIX)

    def finish_running_entry(self, path: Path, changes: CommandChanges) -> None:
        """Replace the entry at `path` with the `changes` of its command, if there are any."""
        if changes != CommandChanges():
            file_io.write_atomically(
                path.with_suffix(_COMMAND_SUFFIX),
                msgpack.encode(changes),
                path.stem,
                new_mode=0o600,
            )
        path.unlink(missing_ok=True)

    def find_change(self, idempotency_key: str) -> Change | None:
        """Return the latest change that the file tool call `idempotency_key` recorded, or None."""
        key_segment = f".{hash_for_filename(idempotency_key)}."
        for path in reversed(self._list_entries(*_FILE_SUFFIXES)):
            if key_segment in path.name:
                return msgpack.decode(path.read_bytes(), type=Change)
        return None

    def copy_turns(self, turn_ids: Collection[str], target: ConversationUndoLog) -> list[str]:
        """Copy the entries of `turn_ids` to `target`, and return the notices among them."""
        turn_hashes = set(map(hash_for_filename, turn_ids))
        notices = []
        for path in self._list_entries(*_CHANGE_SUFFIXES, _NOTICE_SUFFIX, WORKSPACE_SUFFIX):
            if get_turn_hash(path.name) in turn_hashes:
                target.create_directory()
                shutil.copy(path, target.directory)
                if path.suffix == _NOTICE_SUFFIX:
                    notices.append(path.read_text("utf-8"))
        return notices

    def undo_turn(self, turn_id: str | None) -> Undone:
        """Revert the changes of `turn_id`, newest first. None selects the latest pending turn."""
        pending = self._list_entries(*_SKIPPED_SUFFIXES)
        if turn_id is None and not pending:
            return Undone()
        turn_hash = (
            get_turn_hash(pending[-1].name) if turn_id is None else hash_for_filename(turn_id)
        )
        outcomes: dict[str, str] = {}
        irreversible: set[str] = set()
        commits: list[str] = []
        for path in reversed(self._list_entries(*_CHANGE_SUFFIXES)):
            if get_turn_hash(path.name) != turn_hash:
                continue
            entry = self._load_entry(path)
            # Several entries may replace the same file, so each has its own backups.
            entry_outcomes = self._revert_entry(entry, outcomes, self.backup_directory / path.stem)
            outcomes |= entry_outcomes
            if isinstance(entry, CommandChanges):
                irreversible.update(entry.irreversible)
                commits[:0] = filter(None, [entry.commit])
            if "kept" in entry_outcomes.values():  # Only an undo with a `turn_id` retries it.
                path.replace(path.with_suffix(_SKIPPED_SUFFIXES.get(path.suffix, path.suffix)))
            else:
                path.unlink()
        restored, removed, kept = (
            tuple(sorted(name for name, outcome in outcomes.items() if outcome == field_name))
            for field_name in ("restored", "removed", "kept")
        )
        undone = Undone(restored, removed, kept, tuple(sorted(irreversible)), tuple(commits))
        if notice := format_notice(undone):
            self._allocate_entry(turn_hash, "", _NOTICE_SUFFIX).write_text(notice, "utf-8")
        return undone

    def _revert_entry(
        self, entry: Change | CommandChanges, later_outcomes: dict[str, str], backups: Path
    ) -> dict[str, str]:
        """Revert `entry`, except for the files that `later_outcomes` kept. Return the outcomes."""
        kept = {name for name, outcome in later_outcomes.items() if outcome == "kept"}
        if isinstance(entry, CommandChanges):
            return {**revert_changes(self._root, entry.changes, kept, backups)}
        outcome = "kept" if entry.display_name in kept else self._revert_change(entry)
        return {entry.display_name: outcome} if outcome else {}

    def _revert_change(self, change: Change) -> str:
        """Restore the file of `change`, unless it has changed again or become a symlink.

        Return the name of the `Undone` field that lists the file, or "" if it needed no change.
        """
        path = Path(os.fsdecode(change.path))
        if Path(os.path.realpath(path)) != path:
            return "kept"
        try:
            current_content = file_io.read_file(path, change.display_name)
        except ToolError:
            return "kept"
        outcome = ""
        if current_content != change.old_content:
            if self._compute_fingerprint(current_content) != change.new_fingerprint:
                return "kept"
            with file_io.convert_os_errors("restore", change.display_name):
                if change.old_content is not None:
                    file_io.write_atomically(
                        path, change.old_content, f"undo_{change.new_fingerprint}"
                    )
                    return "restored"
                path.unlink()
                outcome = "removed"
        # The directories may exist without the file, if a call crashed before it wrote the file.
        with suppress(OSError):  # A directory that is not empty is kept.
            for directory in change.new_directories:
                os.rmdir(directory)
        return outcome
