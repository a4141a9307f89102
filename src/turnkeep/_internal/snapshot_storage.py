"""The directory of one workspace's snapshots, which the workspace writes and retention deletes."""

import os
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
lazy import shutil

lazy from filelock import FileLock

_ABANDONED_SECONDS = 86_400


class SnapshotStorage:
    """The snapshots in `undo_directory` of the workspace whose root has the hash `root_hash`.

    The caller of `has_open_snapshots` or `delete_obsolete_mirror` must hold the lock.

    Attributes:
        git_directory: The repository that mirrors the workspace, for all its conversations.
        index_directory: One index for each open snapshot, whose name starts with that of its log.
    """

    def __init__(self, undo_directory: Path, root_hash: str) -> None:
        self._directory = undo_directory / f"snapshots-{root_hash}"
        self.git_directory = self._directory / "git"
        self.index_directory = self._directory / "indexes"
        self._obsolete_marker = self.git_directory / "obsolete"

    @property
    def is_obsolete(self) -> bool:
        """Whether the mirror may hold data of a deleted conversation."""
        return self._obsolete_marker.exists()

    def lock(self) -> AbstractContextManager[object]:
        """Return the lock that serializes the threads and processes that change the mirror."""
        for directory in (self._directory.parent, self._directory, self.index_directory):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        os.utime(self._directory)  # The undo log deletes directories that stay unchanged.
        return FileLock(self._directory / "lock")

    def has_open_snapshots(self) -> bool:
        """Return whether a snapshot still needs the mirror. Abandoned ones expire."""
        for path in self.index_directory.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_ctime > _ABANDONED_SECONDS:
                    path.unlink()
        return any(self.index_directory.iterdir())

    def delete_obsolete_mirror(self) -> None:
        """Delete the mirror if it is obsolete, and no running command needs it."""
        if self.is_obsolete and not self.has_open_snapshots():
            shutil.rmtree(self.git_directory)

    def delete_conversation_data(self, log_name: str) -> None:
        """Delete the snapshots of the undo log `log_name`, and the mirror as soon as it is unused.

        The mirror may hold files that the conversation wrote and that no longer exist.
        """
        if not self.git_directory.exists():
            return
        with self.lock(), suppress(FileNotFoundError):
            self._obsolete_marker.touch()
            for path in self.index_directory.glob(f"{log_name}*"):
                path.unlink(missing_ok=True)
            self.delete_obsolete_mirror()
