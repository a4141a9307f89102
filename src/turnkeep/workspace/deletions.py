"""Finds what a sandboxed script deletes or overwrites, and whether undo can restore it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from turnkeep.tools import Subject
from turnkeep.workspace.paths import PathPolicy, ResolvedPath
from turnkeep.workspace.snapshots import SnapshotStore
from turnkeep.workspace.syntax import Command, Word
from turnkeep.workspace.undo_log import format_names

_BULK_DELETE = re.compile(r"git clean|find .* -delete")
_RECURSIVE_OR_WILDCARD = re.compile(r".*(?: -[a-zA-Z]*[rR]| --recursive|\*)")
_DESTRUCTIVE_PROGRAMS = frozenset({"mv", "rm", "shred", "truncate", "unlink"})
_COPYING_PROGRAMS = frozenset({"cp", "install", "ln", "mv", "rsync"})
_TARGET_OPTION = re.compile(r"-[a-zA-Z]*?t|--target-directory=?")
_NO_TARGET_OPTION = re.compile(r"-[a-zA-Z]*T[a-zA-Z]*|--no-target-directory")
_OUTPUT_OPTION = re.compile(r"-[a-zA-Z]*?o|--output=?")
_VARIABLE_WORD = re.compile(r'"?\$\{?(\w+)\}?"?')


def is_in_place_edit(command: Command) -> bool:
    return command.program in ("sed", "perl") and any(
        re.match(r"-\w*i|--in-place", str(word)) for word in command.words
    )


def _split_copy_operands(command: Command, operands: list[Word]) -> tuple[list[Word], list[Word]]:
    """Return the sources among `operands`, and the destination, which is the last or follows -t."""
    if command.program != "rsync" and (target := _find_option_value(command, _TARGET_OPTION)):
        return [word for word in operands if word is not target], [target]
    return operands[:-1], operands[-1:]


def _find_option_value(command: Command, option: re.Pattern[str]) -> Word | None:
    """Return the value of `option`, which is the rest of its word or else the next word."""
    for word, next_word in pairwise([*command.words[1:], None]):
        if match := option.match((word and word.value) or ""):
            value = match.string[match.end() :]
            return Word(value, value) if value else next_word
    return None


class _Deletion(NamedTuple):
    """The `targets` that the part `subject` of a script destroys, and whether there are others."""

    subject: Subject
    targets: list[Path]
    has_unknown_target: bool = False


class DeletionAnalyzer:
    """Collects what the commands and redirects of one script delete or overwrite.

    Args:
        path_policy: The policy of the workspace.
        expand_paths: Returns the paths that a word names, or none if they are unknown.
        loop_words: The words over which the script's `for` loops iterate, by variable name.

    Attributes:
        is_directory_unknown: Whether the script changes to a directory that cannot be determined.
    """

    def __init__(
        self,
        path_policy: PathPolicy,
        expand_paths: Callable[[Word], list[ResolvedPath]],
        loop_words: Mapping[str, list[Word]],
    ) -> None:
        self.is_directory_unknown = False
        self._path_policy = path_policy
        self._expand_literal = expand_paths
        self._loop_words = loop_words
        self._deletions: list[_Deletion] = []
        self._bulk_subjects: list[Subject] = []

    def _resolve_loop_variable(self, word: Word) -> list[Word]:
        """Return the values of `word` if it is a loop's variable, and otherwise `word` itself."""
        match = _VARIABLE_WORD.fullmatch(word.source)
        return (match and self._loop_words.get(match[1])) or [word]

    def _expand_paths(self, words: Iterable[Word]) -> list[ResolvedPath]:
        return [
            path
            for word in words
            for value in self._resolve_loop_variable(word)
            for path in self._expand_literal(value)
        ]

    def add_command(self, command: Command, normalized_text: str, subject: Subject) -> None:
        """Add `command`, which needs an allow rule for `subject` if undo may not revert it."""
        operands = [word for word in command.words[1:] if not word.source.startswith("-")]
        is_destructive = command.program in _DESTRUCTIVE_PROGRAMS
        destroyed = operands * is_destructive
        if command.program == "mv":
            destroyed, _ = _split_copy_operands(command, operands)
        # `xargs` appends its operands, and it or `find` replaces `{}` with them.
        is_unbounded = is_destructive and not destroyed
        has_unknown_target = is_unbounded or (is_destructive and self.is_directory_unknown)
        targets = self._list_overwritten_paths(command, operands)
        for word in chain.from_iterable(map(self._resolve_loop_variable, destroyed)):
            paths = self._expand_literal(word)
            has_unknown_target |= not paths or "{}" in word.source
            is_unbounded |= (
                not paths
                or word.value in ("*", "./*")
                or any(self._path_policy.root.is_relative_to(path.real) for path in paths)
            )
            # Removing a symlink leaves its target, unless a trailing slash follows it.
            follows_symlinks = (word.value or "").endswith(("/", "/."))
            targets += [
                path.real if follows_symlinks or not os.path.islink(path.lexical) else path.lexical
                for path in paths
            ]
        is_recursive = command.program == "rm" and _RECURSIVE_OR_WILDCARD.match(normalized_text)
        if (is_recursive and is_unbounded) or _BULK_DELETE.match(normalized_text):
            self._bulk_subjects.append(subject)
        else:
            self._deletions.append(_Deletion(subject, targets, has_unknown_target))

    def _list_overwritten_paths(self, command: Command, operands: list[Word]) -> list[Path]:
        """Return the files and directories that `command` writes over, if they exist."""
        program = command.program
        if program in _COPYING_PROGRAMS:
            return self._list_destinations(command, operands)
        if program == "dd":
            names = [(word.value or "").partition("of=")[2] for word in operands]
            operands = [Word(name, name) for name in names if name]
        elif program == "sort":
            operands = [word] if (word := _find_option_value(command, _OUTPUT_OPTION)) else []
        elif program == "sqlite3":
            is_read_only = any(word.value in ("-readonly", "--readonly") for word in command.words)
            operands = [] if is_read_only else operands[:1]
        elif not (program == "tee" or is_in_place_edit(command)):
            return []
        return [path.real for path in self._expand_paths(operands) if os.path.isfile(path.real)]

    def _list_destinations(self, command: Command, operands: list[Word]) -> list[Path]:
        """Return the paths that `command`, which copies, moves or links `operands`, replaces."""
        sources, destinations = _split_copy_operands(command, operands)
        # The contents of a directory go to the destination itself, where they may replace anything.
        is_merge = command.program == "rsync" or any(
            (word.value or "").endswith("/.") for word in sources
        )
        is_merge |= any(_NO_TARGET_OPTION.fullmatch(str(word)) for word in command.words)
        names = [path.lexical.name for path in self._expand_paths(sources)]
        return [
            target
            for path in self._expand_paths(destinations)
            for target in (
                [path.real / name for name in names]
                if os.path.isdir(path.real) and not is_merge
                else [path.real]
            )
        ]

    def add_redirect(self, word: Word) -> None:
        """Add the output redirect to `word`. A rule for edits does not cover it."""
        targets = [path.real for path in self._expand_paths([word]) if os.path.isfile(path.real)]
        self._deletions.append(_Deletion(Subject(f"> {word}", "Bash"), targets))

    def list_warnings(self, snapshots: SnapshotStore) -> list[tuple[Subject, str]]:
        """Return the subject and a warning for each part of the script that undo may not revert."""
        root = self._path_policy.root
        bulk_warning = "It deletes files in bulk, and undo may not restore them all."
        warnings = [(subject, bulk_warning) for subject in self._bulk_subjects]
        targets = {
            target
            for deletion in self._deletions
            for target in deletion.targets + [root] * deletion.has_unknown_target
            if target.is_relative_to(root) and os.path.lexists(target)
        }
        unrecoverable = snapshots.find_unrecoverable_paths(targets) if targets else {}
        get_name = self._path_policy.get_display_name
        # Nearly every project has installed dependencies, so they count only if they are named.
        data_names = [
            get_name(path) for path, reason in unrecoverable.items() if reason != "dependency"
        ]
        for deletion in self._deletions:
            names = [
                get_name(max(path, target))
                for target in deletion.targets
                if target in targets
                for path in unrecoverable
                if path.is_relative_to(target) or target.is_relative_to(path)
            ]
            if names:
                warning = f"Undo cannot restore {format_names(names, 5)}."
            elif deletion.has_unknown_target and data_names:
                warning = (
                    "The files that it deletes are unknown, and undo cannot restore "
                    f"{format_names(data_names, 5)}."
                )
            else:
                continue
            warnings.append((deletion.subject, warning))
        return warnings
