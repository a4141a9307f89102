"""Renders the changes in an undo log as a unified diff."""

import os
import stat
from pathlib import Path

from turnkeep.workspace import lines
from turnkeep.workspace.command_changes import FileVersion, format_path
from turnkeep.workspace.paths import PathPolicy
from turnkeep.workspace.tree_scan import MAX_FILE_BYTES
from turnkeep.workspace.undo_log import Change, ConversationUndoLog, format_names

_MAX_FILE_COUNT = 200


def render_diff(log: ConversationUndoLog, path_policy: PathPolicy, turn_id: str | None) -> str:
    """Return the redacted diff from the oldest version of each file in `log` to its current one.

    `turn_id` selects the entries of one turn. A mode of 0 in a version means that it is unknown.
    """
    originals: dict[Path, FileVersion | None] = {}
    irreversible: set[str] = set()
    for entry in log.load_entries(turn_id):
        if isinstance(entry, Change):
            version = None if entry.old_content is None else FileVersion(0, entry.old_content)
            originals.setdefault(Path(os.fsdecode(entry.path)), version)
            continue
        irreversible.update(entry.irreversible)
        for change in entry.changes:
            if not change.is_directory:
                originals.setdefault(path_policy.root / os.fsdecode(change.path), change.before)
    paths = sorted(originals)
    sections = [
        _render_file(path_policy, path, originals[path]) for path in paths[:_MAX_FILE_COUNT]
    ]
    if paths[_MAX_FILE_COUNT:]:
        sections.append(f"{len(paths) - _MAX_FILE_COUNT} more files have changed.\n")
    if irreversible:
        sections.append(f"Changed, with no earlier version: {format_names(sorted(irreversible))}\n")
    return "".join(sections)


def _read_version(path: Path) -> FileVersion | None:
    """Return the current version of `path`, truncated just above `MAX_FILE_BYTES`, or None."""
    try:
        mode = path.lstat().st_mode
        if os.path.realpath(path.parent) != str(path.parent):
            return None
        if stat.S_ISLNK(mode):
            return FileVersion(stat.S_IFLNK, os.readlink(os.fsencode(path)))
        if not stat.S_ISREG(mode):
            return None
        with path.open("rb") as file:
            return FileVersion(mode, file.read(MAX_FILE_BYTES + 1))
    except OSError:
        return None


def _render_file(path_policy: PathPolicy, path: Path, before: FileVersion | None) -> str:
    """Return a line that names `path` and its change, followed by its diff, or "" if unchanged."""
    name = format_path(os.fsencode(path_policy.get_display_name(path)))
    name = name if name.isprintable() else ascii(name)
    before = None if before and stat.S_ISDIR(before.mode) else before
    after = _read_version(path)
    old, new = (version.content if version else b"" for version in (before, after))
    if not (before and after):
        if before is after:
            return ""
        label = "deleted" if before else "created"
    elif before.mode and before.mode != after.mode:
        label = f"mode {before.mode:o} to {after.mode:o}"
    elif old == new:
        return ""
    else:
        label = "modified"
    if path_policy.is_secret(path):
        return f"{name}: {label}, may hold secrets\n"
    if b"\0" in old or b"\0" in new or max(len(old), len(new)) > MAX_FILE_BYTES:
        return f"{name}: {label}, binary or large\n"
    diff = lines.build_unified_diff(name, old if before else None, new) if old != new else ""
    if not after:
        diff = diff.replace(f"\n+++ b/{name}\n", "\n+++ /dev/null\n", 1)
    return f"{name}: {label}\n{diff}"
