"""Finds what changed in a workspace since a manifest was made, and what a snapshot can cover.

Git compares the known files. New ones are found here, by listing only the directories that have
changed, because git sees neither empty directories nor the files of nested repositories.
"""

import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from turnkeep.workspace.paths import SECRET_DIRECTORIES, PathPolicy, is_secret_name, walk_directory
from turnkeep.workspace.shadow_repository import IndexEntry, ShadowRepository

MAX_FILE_BYTES = 16 * 2**20
_MAX_NEW_BYTES = 256 * 2**20
# The last part of that limit is kept for small files, so that assets cannot displace source code.
_RESERVED_BYTES = 64 * 2**20
_MAX_SMALL_FILE_BYTES = 128 * 2**10
_MAX_ENTRY_COUNT = 100_000
_MAX_IGNORED_ENTRY_COUNT = 1_000
_MAX_IGNORED_BYTES = 32 * 2**20
# A directory that changed this recently can change again without getting another timestamp.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_GIT_MODES = (stat.S_IFREG | 0o644, stat.S_IFREG | 0o755)
_CACHE_NAMES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_DEPENDENCY_NAMES = frozenset({"node_modules", "site-packages"})

type ExclusionReason = Literal["cache", "private", "dependency", "database", "size"]


class Listing(Struct, frozen=True, array_like=True, gc=False):
    """A directory. `names` is its entries joined by NUL, and is valid while `ctime_ns` matches."""

    ctime_ns: int
    mode: int
    names: bytes


class Exclusion(Struct, frozen=True, array_like=True, gc=False):
    """Why a path is not in the snapshot, and a `signature` that changes when the path does."""

    reason: ExclusionReason
    signature: str


class Manifest(Struct):
    """What git's index does not record. Paths are bytes relative to the root, which is `b""`.

    Attributes:
        directories: The covered directories, each after its parent.
        exclusions: The outermost paths that are not covered.
        modes: The `st_mode` of each file whose permissions git cannot represent.
    """

    directories: dict[bytes, Listing] = {}
    exclusions: dict[bytes, Exclusion] = {}
    modes: dict[bytes, int] = {}


def get_parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def compute_signature(path_stat: os.stat_result, reason: ExclusionReason = "size") -> str:
    """Return text that identifies the version of a path without reading it.

    A private directory, such as `.git`, changes all the time, so only its identity counts.
    """
    if reason == "private" and stat.S_ISDIR(path_stat.st_mode):
        return str(path_stat.st_ino)
    return f"{path_stat.st_ino}:{path_stat.st_size}:{path_stat.st_mtime_ns}"


class TreeScan:
    """Compares the workspace with `previous` and the index at `index_path`, on construction.

    If there are `paths`, a known file that is not at or below one of them counts as unchanged.

    Attributes:
        manifest: The manifest of the workspace as it is now.
        stale_entries: The index entries whose files may have changed or are gone.
        files: The status of each covered file or symlink that is new or in `stale_entries`.
    """

    def __init__(
        self,
        repository: ShadowRepository,
        path_policy: PathPolicy,
        previous: Manifest,
        index_path: Path,
        paths: Sequence[bytes] = (),
    ) -> None:
        self.manifest = Manifest(modes=dict(previous.modes))
        self.files: dict[bytes, os.stat_result] = {}
        self._repository = repository
        self._prefix = os.path.join(os.fsencode(path_policy.root), b"")
        self._secret_paths = set(map(os.fsencode, path_policy.list_secret_paths()))
        self._entry_count = self._new_byte_count = 0
        with repository.compare_index(index_path, paths) as stale_entries:
            candidates = self._scan_known_paths(previous)
        self.stale_entries: dict[bytes, IndexEntry] = stale_entries
        for path in stale_entries:
            self.manifest.modes.pop(path, None)
            if get_parent(path) in self.manifest.directories:
                candidates.append(path)
        while candidates:
            candidates = self._scan_new_paths(candidates)

    def _read_status(self, path: bytes) -> os.stat_result | None:
        try:
            return os.lstat(self._prefix + path)
        except OSError:
            return None

    def _scan_known_paths(self, previous: Manifest) -> list[bytes]:
        """Copy what is unchanged from `previous`, and return the paths to classify."""
        directories = self.manifest.directories
        candidates = []
        for path, listing in (previous.directories or {b"": Listing(0, 0, b"")}).items():
            if path and get_parent(path) not in directories:
                continue
            if (path_stat := self._read_status(path)) is None:
                continue
            if not stat.S_ISDIR(path_stat.st_mode):
                candidates.append(path)
            elif path_stat.st_ctime_ns == listing.ctime_ns:
                directories[path] = listing
                self._entry_count += listing.names.count(b"\0") + 1
            else:
                candidates += self._list_directory(path, path_stat, listing.names)
        for path, exclusion in previous.exclusions.items():
            if get_parent(path) in directories and (path_stat := self._read_status(path)):
                is_unchanged = compute_signature(path_stat, exclusion.reason) == exclusion.signature
                if is_unchanged and exclusion.reason != "database":
                    self.manifest.exclusions[path] = exclusion
                else:
                    candidates.append(path)
        return candidates

    def _list_directory(
        self, path: bytes, path_stat: os.stat_result, known_names: bytes = b""
    ) -> list[bytes]:
        """Add the directory `path` to the manifest, and return children not in `known_names`."""
        is_recent = time.time_ns() - path_stat.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS
        try:
            names = os.listdir(self._prefix + path)
        except OSError:
            self._exclude_path(path, path_stat, "size")
            return []
        self._entry_count += len(names)
        self.manifest.directories[path] = Listing(
            0 if is_recent else path_stat.st_ctime_ns, path_stat.st_mode, b"\0".join(names)
        )
        prefix = path and path + b"/"
        return [prefix + name for name in set(names).difference(known_names.split(b"\0"))]

    def _exclude_path(
        self, path: bytes, path_stat: os.stat_result, reason: ExclusionReason
    ) -> None:
        self.manifest.exclusions[path] = Exclusion(reason, compute_signature(path_stat, reason))

    def _scan_new_paths(self, paths: list[bytes]) -> list[bytes]:
        """Classify `paths`, and return the children of those that are covered directories."""
        directories = {}
        for path in sorted(set(paths)):
            if (path_stat := self._read_status(path)) is None:
                continue
            if reason := self._find_exclusion_reason(path, path_stat):
                self._exclude_path(path, path_stat, reason)
            elif stat.S_ISDIR(path_stat.st_mode):
                directories[path] = path_stat
            else:
                self.files[path] = path_stat
                self._new_byte_count += path_stat.st_size
                if stat.S_ISREG(path_stat.st_mode) and path_stat.st_mode not in _GIT_MODES:
                    self.manifest.modes[path] = path_stat.st_mode
        ignored = self._repository.select_ignored(list(directories))
        children = []
        for path, path_stat in directories.items():
            if self._entry_count > _MAX_ENTRY_COUNT or (path in ignored and self._is_large(path)):
                self._exclude_path(path, path_stat, "size")
            else:
                children += self._list_directory(path, path_stat)
        return children

    def _find_exclusion_reason(
        self, path: bytes, path_stat: os.stat_result
    ) -> ExclusionReason | None:
        """Return why `path` cannot be covered, judging by the path itself, or None."""
        absolute = self._prefix + path
        name = os.fsdecode(path.rpartition(b"/")[2])
        if name.lower() in SECRET_DIRECTORIES or name.lower() == ".git":
            return "private"
        if absolute in self._secret_paths:
            return "private"
        if stat.S_ISDIR(path_stat.st_mode):
            if name in _DEPENDENCY_NAMES or os.path.lexists(absolute + b"/pyvenv.cfg"):
                return "dependency"
            return "cache" if name in _CACHE_NAMES else None
        if is_secret_name(name):
            return "private"
        if stat.S_ISLNK(path_stat.st_mode):
            return None
        if not stat.S_ISREG(path_stat.st_mode):
            return "cache"
        # Restoring one of the files of an open SQLite database would corrupt it.
        if name.endswith(("-wal", "-shm")) and os.path.isfile(absolute[:-4]):
            return "database"
        if os.path.lexists(absolute + b"-wal"):
            return "database"
        reserved_size = _RESERVED_BYTES if path_stat.st_size > _MAX_SMALL_FILE_BYTES else 0
        max_size = min(MAX_FILE_BYTES, _MAX_NEW_BYTES - reserved_size - self._new_byte_count)
        return None if path_stat.st_size <= max_size and os.access(absolute, os.R_OK) else "size"

    def _is_large(self, path: bytes) -> bool:
        """Return whether the ignored directory `path` exceeds the limits for such a directory."""
        walk = walk_directory(Path(os.fsdecode(self._prefix + path)), lambda entry: False)
        entries = list(islice(walk, _MAX_IGNORED_ENTRY_COUNT + 1))
        with suppress(OSError):
            return (
                len(entries) > _MAX_IGNORED_ENTRY_COUNT
                or sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
                > _MAX_IGNORED_BYTES
            )
        return True
