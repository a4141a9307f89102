"""The names of undo log files, which the workspace writes and retention deletes."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
lazy import shutil

from turnkeep._internal.directories import get_state_directory
from turnkeep._internal.snapshot_storage import SnapshotStorage

WORKSPACE_SUFFIX = ".workspace"
"""The suffix of the empty entry `0.TURN.ROOT.workspace`, which links a log to its snapshots."""
_MARKER_PREFIX = "conversation-"


def hash_for_filename(text: str) -> str:
    """Return a 24-digit hexadecimal hash of `text`, which is safe in a file name."""
    return sha256(text.encode()).hexdigest()[:24]


def hash_workspace_root(root: Path) -> str:
    return hash_for_filename(ascii(str(root)))


def get_turn_hash(entry_name: str) -> str:
    """Return the hash of the turn id in `entry_name`, which is `SEQUENCE.TURN.CALL.SUFFIX`."""
    return entry_name.split(".")[1]


def get_marker_name(owner: str | None, conversation_id: str) -> str:
    """Return the name of the empty file that marks a log as that of the given conversation."""
    return _MARKER_PREFIX + hash_for_filename(ascii((owner or "", conversation_id)))


def is_other_conversation_log(directory: Path, owner: str | None, conversation_id: str) -> bool:
    """Return whether the log in `directory` is marked as that of another conversation."""
    marker_name = get_marker_name(owner, conversation_id)
    return any(path.name != marker_name for path in directory.glob(f"{_MARKER_PREFIX}*"))


def index_default_logs() -> dict[str, set[Path]]:
    """Return the log directories in the user's state directory, by the hash of each turn id."""
    directories_by_turn: dict[str, set[Path]] = {}
    for entry_path in (get_state_directory() / "undo").glob("*/[0-9]*.*.*.*"):
        directories_by_turn.setdefault(get_turn_hash(entry_path.name), set()).add(entry_path.parent)
    return directories_by_turn


def delete_log(directory: Path) -> None:
    """Delete the undo log in `directory`, if it exists, and the copy of its workspace."""
    for entry_path in directory.glob(f"*{WORKSPACE_SUFFIX}"):
        storage = SnapshotStorage(directory.parent, entry_path.name.split(".")[2])
        storage.delete_conversation_data(directory.name)
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)
