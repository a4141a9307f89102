"""Renames the protected files and directories that a sandboxed command created.

A read-only mount protects only a path that already exists.
"""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from turnkeep._internal.identifiers import generate_id
from turnkeep.workspace.paths import SKIPPED_DIRECTORIES, is_protected_name

_TIMESTAMP_RESOLUTION_SECONDS = 2


class Quarantine:
    """The entries of the workspace `root` before a command, which `add_entry` must be given."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._created_at = time.time()
        self._real_paths: dict[str, str] = {}  # Of the entries with a protected name.
        self._directory_inodes = {str(root): root.stat().st_ino}
        self._mounted_paths: set[str] = set()

    def add_entry(self, entry: os.DirEntry[str], *, is_restricted: bool) -> None:
        """Remember `entry`. With `is_restricted`, the command cannot change what is below it."""
        if is_restricted:
            self._mounted_paths.add(entry.path)
            if is_protected_name(entry.name):
                self._real_paths[entry.path] = os.path.realpath(entry)
        elif entry.is_dir(follow_symlinks=False) and entry.name not in SKIPPED_DIRECTORIES:
            self._directory_inodes[entry.path] = entry.inode()

    def rename_new_entries(self) -> dict[str, str]:
        """Rename each new entry with a protected name, and return the relative paths, old to new.

        Only directories that have changed are listed.
        """
        new_paths = {
            path
            for path, real_path in self._real_paths.items()
            if os.path.islink(path) and os.path.realpath(path) != real_path
        }
        pending = sorted(filter(self._has_changed, self._directory_inodes), reverse=True)
        while pending:
            for entry in _list_directory(pending.pop()):
                if is_protected_name(entry.name):
                    if self._real_paths.get(entry.path) != os.path.realpath(entry):
                        new_paths.add(entry.path)
                elif (
                    entry.is_dir(follow_symlinks=False)
                    and entry.name not in SKIPPED_DIRECTORIES
                    and entry.path not in self._directory_inodes
                    and entry.path not in self._mounted_paths
                ):
                    pending.append(entry.path)
        new_names = {}
        for path in sorted(map(Path, new_paths)):
            new_path = path.with_name(f"{generate_id('unapproved', 4)}_{path.name}")
            _grant_owner_access(path.parent, os.W_OK)
            with suppress(FileNotFoundError):
                path.rename(new_path)
                new_names[str(path.relative_to(self._root))] = str(new_path.relative_to(self._root))
        return new_names

    def _has_changed(self, directory: str) -> bool:
        """Return whether the known `directory` is still one, and may have new entries."""
        try:
            directory_stat = os.lstat(directory)
        except OSError as error:
            return isinstance(error, PermissionError)  # Its parent is opened before it is listed.
        return (
            stat.S_ISDIR(directory_stat.st_mode)
            and (
                directory_stat.st_ino != self._directory_inodes[directory]
                or directory_stat.st_ctime > self._created_at - _TIMESTAMP_RESOLUTION_SECONDS
            )
            and os.path.realpath(directory) == directory
        )


def _list_directory(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, even if the command removed the permission to list it."""
    _grant_owner_access(Path(directory), os.R_OK | os.X_OK)
    with suppress(OSError), os.scandir(directory) as entries:
        return list(entries)
    return []


def _grant_owner_access(directory: Path, access: int) -> None:
    """Give the owner full access to `directory`, if this user lacks `access` and is the owner."""
    with suppress(OSError):
        if not os.access(directory, access):
            directory.chmod(directory.stat().st_mode | stat.S_IRWXU)
