"""The changes that one shell command made to the workspace, and how they are reverted."""

import os
import shutil
import stat
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Literal

from msgspec import Struct

from turnkeep.workspace import file_io
from turnkeep.workspace.tree_scan import MAX_FILE_BYTES, compute_signature

type RevertOutcome = Literal["restored", "removed", "kept"]


class FileVersion(Struct, frozen=True):
    """A file, symlink or directory. `content` is a symlink's target, and empty for a directory."""

    mode: int
    content: bytes = b""

    @property
    def fingerprint(self) -> str:
        """The value that `read_fingerprint` returns for a path that has this version."""
        return _format_fingerprint(self.mode, sha256(self.content).hexdigest())


class PathChange(Struct, frozen=True):
    """The change of one `path`, which is relative to the workspace.

    Attributes:
        before: The version before the command, or None if the command created the path.
        after: The fingerprint after the command, which is "" if the command deleted the path.
    """

    path: bytes
    before: FileVersion | None
    after: str

    @property
    def is_directory(self) -> bool:
        """Whether the path is a directory in each version in which it exists."""
        modes = [self.before.mode] if self.before else []
        modes += [int(self.after.partition(":")[0])] if self.after else []
        return all(map(stat.S_ISDIR, modes))


class CommandChanges(Struct, frozen=True):
    """An entry of the undo log. Its MessagePack field names are a fixed storage format.

    Attributes:
        changes: The changes that can be reverted, sorted by path.
        irreversible: The names of the other paths that changed.
        commit: The abbreviated id of the commit to which the command moved git's HEAD, or "".
    """

    changes: list[PathChange] = []
    irreversible: list[str] = []
    commit: str = ""


def format_path(path: bytes) -> str:
    """Return `path` for display, with escapes for bytes that are not UTF-8."""
    return path.decode(errors="backslashreplace")


def _format_fingerprint(mode: int, digest: str) -> str:
    return f"{stat.S_IFLNK if stat.S_ISLNK(mode) else mode}:{digest}"


def read_fingerprint(path: Path) -> str:
    """Return a value that identifies the current version of `path`, or "" if it does not exist.

    A path below a symlink does not exist, so that a revert never writes through one. Nor does one
    in a directory that cannot be searched, whose mode a revert restores first.
    """
    try:
        path_stat = path.lstat()
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return ""
    mode = path_stat.st_mode
    if not _has_real_parent(path):
        return ""
    if stat.S_ISDIR(mode):
        return FileVersion(mode).fingerprint
    if stat.S_ISLNK(mode):
        return FileVersion(mode, os.readlink(os.fsencode(path))).fingerprint
    if stat.S_ISREG(mode) and path_stat.st_size <= MAX_FILE_BYTES:
        with suppress(PermissionError), path.open("rb") as file:
            return _format_fingerprint(mode, file_digest(file, "sha256").hexdigest())
    return _format_fingerprint(mode, compute_signature(path_stat))


def _has_real_parent(path: Path) -> bool:
    return os.path.realpath(path.parent) == str(path.parent)


def revert_changes(
    root: Path, changes: list[PathChange], kept_names: set[str], backup_directory: Path
) -> dict[str, RevertOutcome]:
    """Revert each of `changes` whose path has not changed since, and return the outcomes by name.

    The paths in `kept_names` are left alone. A file that is replaced or removed is first copied to
    `backup_directory`, because someone else may have saved it while the command ran. Directories
    are reported only if no file changed.
    """
    outcomes: dict[bytes, RevertOutcome] = {}
    pending = []
    for change in reversed(changes):  # A directory is emptied before it is removed.
        path = root / os.fsdecode(change.path)
        try:
            fingerprint = read_fingerprint(path)
            if fingerprint == (change.before.fingerprint if change.before else ""):
                continue
            if fingerprint != change.after or format_path(change.path) in kept_names:
                outcomes[change.path] = "kept"
                continue
            if fingerprint:
                _clear_path(path, change.before, backup_directory / os.fsdecode(change.path))
        except OSError:
            outcomes[change.path] = "kept"
            continue
        if change.before:
            pending.append((change.path, change.before))
        else:
            outcomes[change.path] = "removed"
    for name, version in reversed(pending):
        is_restored = _write_version(root / os.fsdecode(name), version)
        outcomes[name] = "restored" if is_restored else "kept"
    reported = [change for change in changes if not change.is_directory] or changes
    return {
        format_path(change.path) + "/" * change.is_directory: outcomes[change.path]
        for change in reported
        if change.path in outcomes
    }


def _clear_path(path: Path, replacement: FileVersion | None, backup_path: Path) -> None:
    """Back up `path`, and remove it unless `replacement` can be written over it."""
    mode = path.lstat().st_mode
    if stat.S_ISREG(mode):
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, backup_path)
    if replacement and stat.S_IFMT(replacement.mode) == stat.S_IFMT(mode) != stat.S_IFLNK:
        return
    if stat.S_ISDIR(mode):
        path.rmdir()
    else:
        path.unlink()


def _write_version(path: Path, version: FileVersion) -> bool:
    """Write `version` to `path`, and return whether that succeeded."""
    if not _has_real_parent(path):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(version.mode):
            os.symlink(version.content, os.fsencode(path))
            return True
        if stat.S_ISDIR(version.mode):
            path.mkdir(exist_ok=True)
        else:
            file_io.write_atomically(path, version.content, "undo", new_mode=0o600)
        path.chmod(stat.S_IMODE(version.mode))
    except OSError:
        return False
    return True
