"""Snapshots of the workspace, from which the changes of a shell command are computed.

The shadow repository mirrors only the latest state. The earlier content of what a command changed
is copied to its conversation's undo log, so deleting that conversation deletes it.
"""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack

from turnkeep._internal.identifiers import generate_id
from turnkeep._internal.programs import find_program
from turnkeep._internal.snapshot_storage import SnapshotStorage
from turnkeep._internal.undo_paths import hash_workspace_root
from turnkeep.workspace.command_changes import (
    CommandChanges,
    FileVersion,
    PathChange,
    format_path,
    read_fingerprint,
)
from turnkeep.workspace.paths import PathPolicy
from turnkeep.workspace.shadow_repository import ShadowRepository
from turnkeep.workspace.tree_scan import ExclusionReason, Manifest, TreeScan, get_parent

_MAX_GARBAGE_BYTES = 64 * 2**20
_GARBAGE_SECONDS = 86_400
_DISK_BLOCK_BYTES = 4_096
# Git matches each file with each pathspec, so more of them cost more than they save.
_MAX_PATHSPEC_COUNT = 20
# File timestamps come from a clock that lags `time.time`.
_CLOCK_LAG_SECONDS = 0.02


class Snapshot(Struct, frozen=True):
    """The workspace before a command. The undo log stores it while the command runs.

    Attributes:
        index_name: The name of this snapshot's copy of git's index.
        taken_at: The Unix time at which the snapshot was complete.
        is_sandboxed: Whether the command can change only the workspace.
    """

    manifest: Manifest
    index_name: str
    taken_at: float
    is_sandboxed: bool


class _MirrorState(Struct):
    """The manifest that belongs to git's index, and the bytes stored since garbage collection."""

    manifest: Manifest
    collected_at: float
    stored_byte_count: int = 0


class SnapshotStore:
    """Takes snapshots of the workspace of `path_policy`, in a subdirectory of `directory`."""

    def __init__(self, directory: Path, path_policy: PathPolicy) -> None:
        self._path_policy = path_policy
        self._root = path_policy.root
        self._storage = SnapshotStorage(directory, hash_workspace_root(self._root))
        self._git_directory = self._storage.git_directory
        self._index_directory = self._storage.index_directory
        self._is_disabled = False

    @cached_property
    def _repository(self) -> ShadowRepository | None:
        program = find_program("git", self._root)
        return ShadowRepository(program, self._git_directory, self._root) if program else None

    @property
    def is_available(self) -> bool:
        """Whether git is installed, and `disable` has not been called."""
        return self._repository is not None and not self._is_disabled

    def disable(self) -> None:
        self._is_disabled = True

    def take_snapshot(self, log_name: str, *, is_sandboxed: bool) -> Snapshot:
        """Return a snapshot for the undo log `log_name`, to pass to `release_snapshot` afterwards.

        Raises `OSError` if it fails.
        """
        assert self._repository
        index_name = generate_id(log_name)
        with self._storage.lock():
            self._storage.delete_obsolete_mirror()
            manifest = self._update_mirror()
            # The timestamp is copied too: git distrusts entries that are as new as the index.
            shutil.copy2(self._repository.index_path, self._index_directory / index_name)
        return Snapshot(manifest, index_name, time.time(), is_sandboxed)

    def release_snapshot(self, snapshot: Snapshot) -> None:
        (self._index_directory / snapshot.index_name).unlink(missing_ok=True)
        if self._storage.is_obsolete:
            with self._storage.lock():
                self._storage.delete_obsolete_mirror()

    def _load_state(self) -> _MirrorState:
        """Return the saved state of the mirror, or raise `OSError` or `DecodeError`."""
        assert self._repository
        self._repository.index_path.stat()
        return msgpack.decode((self._git_directory / "state").read_bytes(), type=_MirrorState)

    def _update_mirror(self) -> Manifest:
        """Store the workspace's current state. A missing or damaged repository is created anew."""
        assert self._repository
        with suppress(OSError, DecodeError):
            return self._store_changes(self._load_state())
        shutil.rmtree(self._git_directory, ignore_errors=True)
        self._repository.initialize()
        return self._store_changes(_MirrorState(Manifest(), time.time()))

    def _store_changes(self, state: _MirrorState) -> Manifest:
        """Bring the repository and `state` up to date with the workspace, and save `state`."""
        repository = self._repository
        assert repository
        scan = TreeScan(repository, self._path_policy, state.manifest, repository.index_path)
        repository.update_index(list(scan.files), list(scan.stale_entries.keys() - scan.files))
        is_unchanged = scan.manifest == state.manifest and not (scan.files or scan.stale_entries)
        if state.manifest.directories:
            state.stored_byte_count += len(scan.stale_entries) * _DISK_BLOCK_BYTES + sum(
                file_stat.st_size for file_stat in scan.files.values()
            )
        state.manifest = scan.manifest
        is_due = state.stored_byte_count > _MAX_GARBAGE_BYTES or (
            state.stored_byte_count and time.time() - state.collected_at > _GARBAGE_SECONDS
        )
        if is_due and not self._storage.has_open_snapshots():
            repository.collect_garbage()
            state.stored_byte_count, state.collected_at = 0, time.time()
        elif is_unchanged:
            return scan.manifest
        temp_path = self._git_directory / "state.tmp"
        temp_path.write_bytes(msgpack.encode(state))
        temp_path.replace(self._git_directory / "state")
        return scan.manifest

    def find_unrecoverable_paths(self, targets: Collection[Path]) -> dict[Path, ExclusionReason]:
        """Return the outermost paths that undo could not restore after a sandboxed command.

        The result is complete only for the paths at, above and below `targets`. Caches are left
        out, as are private paths, which the sandbox keeps from changing.
        """
        with suppress(OSError):
            if self.is_available:
                with self._storage.lock():
                    exclusions = self._scan_targets(targets).exclusions
                return {
                    self._root / os.fsdecode(path): exclusion.reason
                    for path, exclusion in exclusions.items()
                    if exclusion.reason not in ("cache", "private")
                }
        return {self._root: "size"}

    def _scan_targets(self, targets: Collection[Path]) -> Manifest:
        """Return a manifest that is current for `targets`, which are in the workspace."""
        repository = self._repository
        assert repository
        paths = [os.fsencode(target.relative_to(self._root)) for target in targets]
        paths = paths if len(paths) <= _MAX_PATHSPEC_COUNT else []
        with suppress(OSError, DecodeError):
            previous = self._load_state().manifest
            scan = TreeScan(repository, self._path_policy, previous, repository.index_path, paths)
            return scan.manifest
        return self._update_mirror()

    def compute_changes(self, snapshot: Snapshot, ended_at: float | None = None) -> CommandChanges:
        """Return what has changed since `snapshot`, and raise `OSError` if that is unknown.

        A file that was written after the Unix time `ended_at` was not written by the command.
        """
        index_path = self._index_directory / snapshot.index_name
        if not (self._repository and index_path.exists()):
            raise FileNotFoundError("its snapshot no longer exists")
        before = snapshot.manifest
        scan = TreeScan(self._repository, self._path_policy, before, index_path)
        after = scan.manifest
        irreversible = {
            path
            for path, exclusion in before.exclusions.items() ^ after.exclusions.items()
            if exclusion.reason != "cache"
            and path not in before.directories
            and (exclusion.reason == "database" or path not in scan.stale_entries)
        }
        blobs = self._repository.read_blobs(
            entry.object_id for entry in scan.stale_entries.values()
        )
        versions: dict[bytes, FileVersion | None] = {
            path: None
            for path in [*scan.files, *(after.directories.keys() - before.directories)]
            if not _is_excluded(path, before)
        }
        for path, listing in before.directories.items():
            current = after.directories.get(path)
            if path and not (current and current.mode == listing.mode):
                versions[path] = FileVersion(listing.mode)
        for path, entry in scan.stale_entries.items():
            if (content := blobs.get(entry.object_id)) is None:
                irreversible.add(path)
            else:
                versions[path] = FileVersion(before.modes.get(path, entry.mode), content)
        changes = [
            PathChange(path, version, read_fingerprint(self._root / os.fsdecode(path)))
            for path, version in sorted(versions.items())
            if path not in irreversible
        ]
        changes = [
            change
            for change in changes
            if change.after != (change.before.fingerprint if change.before else "")
        ]
        irreversible |= _find_moved_in_files(snapshot, scan, changes)
        for path, file_stat in scan.files.items():
            if ended_at and file_stat.st_ctime > ended_at:
                irreversible.add(path)
        return CommandChanges(
            [change for change in changes if change.path not in irreversible],
            sorted(map(format_path, irreversible)),
        )


def _is_excluded(path: bytes, manifest: Manifest) -> bool:
    """Return whether `path` or one of its parents is an exclusion of `manifest`."""
    while path and path not in manifest.exclusions:
        path = get_parent(path)
    return bool(path)


def _find_moved_in_files(
    snapshot: Snapshot, scan: TreeScan, changes: list[PathChange]
) -> set[bytes]:
    """Return the new files that may have been moved from a path that `snapshot` does not cover.

    Such a file is older than the command. Removing it would delete the only copy.
    """
    exclusions = snapshot.manifest.exclusions.values()
    if snapshot.is_sandboxed and all(item.reason in ("cache", "private") for item in exclusions):
        return set()
    stored = {change.before.fingerprint for change in changes if change.before}
    return {
        change.path
        for change in changes
        if change.before is None
        and change.after not in stored
        and (file_stat := scan.files.get(change.path))
        and file_stat.st_mtime < snapshot.taken_at - _CLOCK_LAG_SECONDS
    }
