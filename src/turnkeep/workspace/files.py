"""The `read_file`, `write_file` and `edit_file` tools."""

import os
from bisect import bisect
from collections.abc import Callable, Mapping
from itertools import accumulate, takewhile
from typing import Any

from msgspec import ValidationError, convert
lazy from rapidfuzz import process

from turnkeep._internal.forks import create_fork_safe_lock
from turnkeep.errors import ToolError
from turnkeep.tools import Reconciled, Tool, ToolContext, ToolOutput
from turnkeep.workspace import file_io, lines
from turnkeep.workspace.edits import Edit, apply_edits, rewrite_content
from turnkeep.workspace.paths import PathPolicy, ResolvedPath
from turnkeep.workspace.undo_log import Change, UndoLog

_PAGE_LINES = 2_000
_PAGE_CHARS = 30_000

# Held from reading a file until it is replaced, so that concurrent conversations lose no edit.
FILE_CHANGE_LOCK = create_fork_safe_lock()


class FileTools:
    """The file tools of one workspace. The model receives the docstrings of the tool methods."""

    def __init__(self, path_policy: PathPolicy, undo_log: UndoLog) -> None:
        self._path_policy = path_policy
        self._undo_log = undo_log

    def _get_fingerprint_values(self) -> tuple[object, ...]:
        """Return what distinguishes these tools in the fingerprint of an unnamed agent."""
        return (self._path_policy.root,)

    def build_tools(self) -> list[Tool[..., Any]]:
        """Return the `read_file`, `write_file` and `edit_file` tools."""
        assess = self._path_policy.assess_access
        return [
            Tool(self.read_file, effect="read", assess=lambda args: assess(args["path"], "Read")),
            Tool(
                self.write_file,
                needs=("local-read", "local-write"),
                assess=lambda args: assess(args["path"], "Edit", "Write"),
                reconcile=self._reconcile_change,
                on_delete=self._undo_log.delete_conversation_log,
            ),
            Tool(
                self.edit_file,
                needs=("local-read", "local-write"),
                assess=lambda args: assess(args["path"], "Edit"),
                reconcile=self._reconcile_change,
                on_delete=self._undo_log.delete_conversation_log,
            ),
        ]

    def read_file(
        self, context: ToolContext, path: str, offset: int = 1, limit: int = _PAGE_LINES
    ) -> ToolOutput:
        """Read a text file. Each line comes after its number and a tab, which are not in the file.

        Args:
            path: Relative to the workspace, or absolute.
            offset: The first line, counted from 1.
            limit: The most lines to read.
        """
        target = self._path_policy.resolve_path(path)
        content = file_io.read_file(target.real, target.name)
        if content is None:
            raise ToolError(_describe_missing_file(target))
        text = render_page(target.name, content, offset, limit)
        data = self._build_version_data(target, self._undo_log.compute_fingerprint(content))
        return ToolOutput(text, data=data)

    def write_file(self, context: ToolContext, path: str, content: str) -> ToolOutput:
        """Create a file, or replace all of one that you have read. For a part, use edit_file.

        Args:
            path: Relative to the workspace, or absolute. Missing folders are created.
            content: The whole text of the file.
        """
        target = self._path_policy.resolve_path(path)

        def rewrite_file(before: bytes | None) -> bytes:
            if before and self._find_last_seen_version(context, target) is None:
                raise ToolError(f"{target.name} exists. Read it before you replace it.")
            return rewrite_content(target.name, before, content)

        return self._change_file(context, target, rewrite_file)

    def edit_file(
        self,
        context: ToolContext,
        path: str,
        old_string: str,
        new_string: str,
        replace_all: bool = False,
        more_edits: tuple[Edit, ...] = (),
    ) -> ToolOutput:
        """Replace exact text in a file. Line endings are matched for you.

        Args:
            path: Relative to the workspace, or absolute.
            old_string: Text that occurs exactly once in the file, without line numbers.
            new_string: What to put in its place.
            replace_all: Replace every occurrence.
            more_edits: Further edits of this file, made in order. If one fails, none is made.
        """
        target = self._path_policy.resolve_path(path)
        edits = [Edit(old_string, new_string, replace_all), *more_edits]
        return self._change_file(
            context, target, lambda before: _apply_edits_to_existing(target, before, edits)
        )

    def preview_diff(self, tool: str, args: Mapping[str, Any]) -> str | None:
        """Return the diff that calling `tool` with `args` would make, or None if it makes none."""
        if tool not in ("write_file", "edit_file"):
            return None
        try:
            target = self._path_policy.resolve_path(args["path"])
            before = file_io.read_file(target.real, target.name)
            if tool == "write_file":
                after = rewrite_content(target.name, before, args["content"])
            else:
                edits = convert([args, *args.get("more_edits", ())], list[Edit])
                after = _apply_edits_to_existing(target, before, edits)
        except ToolError, ValidationError, KeyError:
            return None
        return lines.build_unified_diff(target.name, before, after, for_approval=True)

    def _build_version_data(self, target: ResolvedPath, fingerprint: str) -> dict[str, Any]:
        """Return the result data that records which version of `target` the model has seen.

        The data is stored in the journal, so stale edits are detected after a restart too.
        """
        return {
            "path": target.name,
            "seen": [self._compute_file_id(target), _fingerprint_to_int(fingerprint)],
        }

    def _compute_file_id(self, target: ResolvedPath) -> int:
        """Return an integer that identifies the path `target` in result data."""
        return _fingerprint_to_int(self._undo_log.compute_fingerprint(os.fsencode(target.name)))

    def _find_last_seen_version(self, context: ToolContext, target: ResolvedPath) -> int | None:
        """Return the version of `target` that the model last read or wrote, or None."""
        expected_file_id = self._compute_file_id(target)
        for result in reversed(list(context.results.values())):
            match result.data:
                case {"seen": [file_id, int(version)]} if file_id == expected_file_id:
                    return version
        return None

    def _change_file(
        self, context: ToolContext, target: ResolvedPath, transform: Callable[[bytes | None], bytes]
    ) -> ToolOutput:
        """Replace the content of `target` with the result of `transform`, and return the output.

        `transform` receives the current content, or None if the file does not exist. A file that
        has changed since the model last saw it raises `ToolError`.
        """
        with FILE_CHANGE_LOCK:
            before = file_io.read_file(target.real, target.name)
            seen_version = self._find_last_seen_version(context, target)
            if (
                before is not None
                and seen_version
                and seen_version != _fingerprint_to_int(self._undo_log.compute_fingerprint(before))
            ):
                raise ToolError(f"{target.name} has changed since you read it. Read it again.")
            after = transform(before)
            if after == before:
                return ToolOutput(f"{target.name} already has that content.")
            fingerprint = self._undo_log.compute_fingerprint(after)
            output = self._build_output(target, before, after, fingerprint)
            with file_io.convert_os_errors("write", target.name):
                self._log_and_write(context, target, before, after, fingerprint)
        return output

    def _log_and_write(
        self,
        context: ToolContext,
        target: ResolvedPath,
        before: bytes | None,
        after: bytes,
        fingerprint: str,
    ) -> None:
        """Record `before` in the undo log, then write `after`, which has `fingerprint`."""
        path = target.real
        key = context.idempotency_key
        if before is not None and not os.access(path, os.W_OK):
            raise ToolError(f"{target.name} is read-only.")
        new_directories = map(
            os.fsencode, takewhile(lambda directory: not directory.exists(), path.parents)
        )
        change = Change(os.fsencode(path), target.name, before, fingerprint, tuple(new_directories))
        conversation_log = self._undo_log.get_conversation_log(
            context.owner, context.conversation_id
        )
        entry_path = conversation_log.record_change(context.turn_id, key, change)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file_io.write_atomically(path, after, key)
        except OSError:
            entry_path.unlink()
            raise

    def _build_output(
        self, target: ResolvedPath, before: bytes | None, after: bytes, fingerprint: str
    ) -> ToolOutput:
        """Return the tool output for a change from `before` to `after`, with its diff."""
        data = self._build_version_data(target, fingerprint) | {
            "diff": lines.build_unified_diff(target.name, before, after)
        }
        verb = "Created" if before is None else "Edited"
        return ToolOutput(f"{verb} {target.name}.", edited=[target.name], data=data)

    def _reconcile_change(self, context: ToolContext, path: str, **_: Any) -> Reconciled:
        """Determine from the undo log and the file whether an interrupted call wrote its change."""
        conversation_log = self._undo_log.get_conversation_log(
            context.owner, context.conversation_id
        )
        if (change := conversation_log.find_change(context.idempotency_key)) is None:
            return Reconciled.not_done()
        target = self._path_policy.resolve_path(os.fsdecode(change.path))
        current_content = file_io.read_file(target.real, target.name)
        if (
            current_content is not None
            and self._undo_log.compute_fingerprint(current_content) == change.new_fingerprint
        ):
            return Reconciled.done(
                self._build_output(
                    target, change.old_content, current_content, change.new_fingerprint
                )
            )
        return (
            Reconciled.not_done() if current_content == change.old_content else Reconciled.unknown()
        )


def render_page(name: str, content: bytes, offset: int = 1, limit: int = _PAGE_LINES) -> str:
    """Return up to `limit` numbered, redacted lines of the file `name`, from line `offset`."""
    lines.require_text(name, content)
    all_lines = lines.split_lines(content)
    start = max(offset, 1) - 1
    if start and start >= len(all_lines):
        raise ToolError(f"{name} has only {len(all_lines)} lines.")
    rows = lines.render_numbered_lines(all_lines, start, start + min(max(limit, 1), _PAGE_LINES))
    del rows[bisect(list(accumulate(len(row) + 1 for row in rows)), _PAGE_CHARS) :]
    if (last_line := start + len(rows)) < len(all_lines):
        rows.append(
            f"[Lines {start + 1} to {last_line} of {len(all_lines)}. Next: offset={last_line + 1}.]"
        )
    if not lines.is_utf8(content):
        rows.append(f"[{name} {lines.NOT_UTF8_NOTE}]")
    return "\n".join(rows) or "[The file is empty.]"


def _fingerprint_to_int(fingerprint: str) -> int:
    """Return the first 52 bits of `fingerprint` as an integer, which JSON represents exactly.

    An agent's `redact` function may alter any string in result data, but never a number.
    """
    return int(fingerprint[:13], 16)


def _apply_edits_to_existing(
    target: ResolvedPath, before: bytes | None, edits: list[Edit]
) -> bytes:
    """Apply `edits` to the content `before`, or raise `ToolError` if the file does not exist."""
    if before is None:
        raise ToolError(_describe_missing_file(target))
    return apply_edits(target.name, before, edits)


def _describe_missing_file(target: ResolvedPath) -> str:
    """Return the error for the nonexistent file `target`, with similar names in its directory."""
    directory = target.real.parent
    siblings = os.listdir(directory) if os.access(directory, os.R_OK) and directory.is_dir() else []
    similar = process.extract(target.real.name, siblings, limit=3, score_cutoff=80)
    hint = f" Beside it: {', '.join(name for name, _, _ in similar)}." if similar else ""
    return f"There is no file {target.name}.{hint}"
