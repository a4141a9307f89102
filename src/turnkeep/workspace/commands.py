"""Assessment of a shell command for the gate: each program it runs and each path it names."""

import glob
import os
import re
from itertools import filterfalse, islice
from pathlib import Path

from msgspec.structs import replace

from turnkeep.policy.capabilities import ALL_CAPABILITIES, LOCAL_CAPABILITIES
from turnkeep.tools import Assessment, Subject
from turnkeep.workspace import deletions, git_commands
from turnkeep.workspace.constant_substitution import substitute_constants
from turnkeep.workspace.paths import (
    Access,
    PathPolicy,
    ResolvedPath,
    is_secret_entry,
    walk_directory,
)
from turnkeep.workspace.snapshots import SnapshotStore
from turnkeep.workspace.syntax import Command, Script, Word, parse_script
from turnkeep.workspace.undo_log import format_names

MAX_COMMAND_LENGTH = 100_000
_MAX_PATHS = 500
_MAX_WORKING_DIRECTORIES = 8
_MAX_WILDCARDS = 3
_MAX_SEARCHED_ENTRIES = 50_000
_STREAM_DEVICES = frozenset({"/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr"})
_PATHLESS_PROGRAMS = frozenset({"echo", "printf", "sleep", "true", "false", "exit"})
_READ_PROGRAMS = frozenset({
    "cat", "cd", "diff", "du", "file", "grep", "head", "ls", "pushd", "rg", "stat", "tail", "test",
    "[", "wc",
})  # fmt: skip
_WRITE_PROGRAMS = frozenset({
    "chmod", "chown", "cp", "dd", "install", "ln", "mkdir", "mv", "rm", "rmdir", "tee", "touch",
    "truncate",
})  # fmt: skip
_HARMLESS_WRAPPER = re.compile(r"(?:(?:time|nice|nohup|timeout \d+[smh]?) )+(?!-)")
_GIT_READ_COMMAND = re.compile(r"git (?:diff|log|show|status|blame|ls-files) (?!.*--ou)", re.DOTALL)
_RECURSIVE_PROGRAMS = frozenset({"grep", "egrep", "fgrep", "diff"})
_RECURSIVE_OPTION = re.compile(r"-\w*[rR]|--(?:dereference-)?rec|--dir|-d")
_FOLLOW_SYMLINKS_OPTION = re.compile(r"-\w*[RL]|--deref|--follow")
_HIDDEN_FILES_OPTION = re.compile(r"-\w*[u.g]|--hidden|--unrestricted|--i?glob")
_OPTION_WITH_VALUE = re.compile(r"-\w*[ABCDEMTdgjmt]|--[\w-]+")
# A prefix rule for a subcommand does not cover a repository that was not inspected.
_OTHER_REPOSITORY_SUBJECT = Subject("git -C DIRECTORY", "Bash")
_EMBEDDED_PATH_SEPARATOR = re.compile(r"\A-\w|[=:@]")


def assess_command(
    path_policy: PathPolicy,
    snapshots: SnapshotStore,
    source: str,
    *,
    sandboxed: bool,
    bypasses_sandbox: bool,
) -> Assessment:
    """Return the subjects that rules must match, and the approval prompt, for the command `source`.

    `sandboxed` says whether it will run in the sandbox, and `bypasses_sandbox` whether it opted out
    of one. `snapshots` knows what undo can restore. The assessment is a refusal if `source` is too
    long or not valid text, or if it writes a path that the sandbox keeps read-only.
    """
    if len(source) > MAX_COMMAND_LENGTH or "\0" in source or re.search("[\ud800-\udfff]", source):
        return Assessment(refusal=f"A command is text of up to {MAX_COMMAND_LENGTH} characters.")
    script = parse_script(substitute_constants(source) if sandboxed else source)
    analyzer = _CommandAnalyzer(path_policy, script, sandboxed)
    for command in script.commands:
        analyzer.track_directory_change(command)
    for command in script.commands:
        analyzer.add_command(command)
        if bypasses_sandbox:
            analyzer.add_git_effects(command)
    for word in script.reads:
        analyzer.add_redirect(word, "Read")
    for word in script.writes:
        analyzer.add_redirect(word, "Edit")
    if analyzer.read_only_paths:
        return Assessment(
            refusal=f"The sandbox keeps {analyzer.read_only_paths[0]} read-only. To ask the user, "
            "use write_file or edit_file, or set unsandboxed."
        )
    subjects = analyzer.subjects
    for subject, warning in analyzer.deletions.list_warnings(snapshots):
        subjects.append(subject)
        analyzer.warnings.append(warning)
    reasons = list(dict.fromkeys(analyzer.warnings))[:5]
    if analyzer.unanalyzable:
        # The sandbox confines it like any script, and the snapshot covers what it changes.
        is_confined = sandboxed and snapshots.is_available
        subjects.append(Subject(source, "Bash", cleared=is_confined, guard="exact", opaque=True))
        if not is_confined:
            reasons.append(f"What {analyzer.unanalyzable[0][:80]!r} does cannot be checked.")
    if not sandboxed:
        reasons.insert(0, "It runs a command with no sandbox.")
    has_uncleared_part = any(not subject.cleared for subject in subjects)
    subjects.append(Subject(source, "Bash", cleared=has_uncleared_part))
    return Assessment(
        LOCAL_CAPABILITIES if sandboxed else ALL_CAPABILITIES,
        subjects,
        " ".join(reasons),
        sensitive=True,
    )


class _CommandAnalyzer:
    """Collects the rule subjects and warnings for the commands and redirects of one script.

    If `sandboxed`, paths matter only to deny and ask rules, because the sandbox enforces the rest.

    Attributes:
        read_only_paths: Protected paths that the script writes and the sandbox mounts read-only.
        unanalyzable: Source fragments whose effect cannot be determined without running them.
    """

    def __init__(self, path_policy: PathPolicy, script: Script, sandboxed: bool) -> None:
        self.subjects: list[Subject] = []
        self.warnings: list[str] = []
        self.read_only_paths: list[str] = []
        self.unanalyzable = script.unanalyzable
        self.deletions = deletions.DeletionAnalyzer(
            path_policy, self._expand_paths, script.loop_words
        )
        self._path_policy = path_policy
        self._sandboxed = sandboxed
        # Every directory that the shell may be in at some point of the script.
        self._working_directories = [path_policy.root]
        self._symlinks = path_policy.list_root_symlinks()
        self._remaining_paths = _MAX_PATHS
        self._remaining_search_entries = _MAX_SEARCHED_ENTRIES

    def _mark_unanalyzable(self, source: str) -> None:
        """Record that the paths in `source` are unknown, which matters only outside the sandbox."""
        if not self._sandboxed:
            self.unanalyzable.append(source)

    def track_directory_change(self, command: Command) -> None:
        """If `command` is `cd` or `pushd`, add its target to the possible working directories."""
        if command.program not in ("cd", "pushd"):
            return None
        target = command.words[-1]
        if len(command.words) != 2 or not target.value or target.value[0] in "-+":
            self.deletions.is_directory_unknown = True
            return self._mark_unanalyzable(command.source)
        destinations = [path.real for path in self._expand_paths(target)]
        self._working_directories = list(dict.fromkeys(self._working_directories + destinations))
        if len(self._working_directories) > _MAX_WORKING_DIRECTORIES:
            del self._working_directories[_MAX_WORKING_DIRECTORIES:]
            self.deletions.is_directory_unknown = True
            self._mark_unanalyzable(command.source)
        return None

    def add_command(self, command: Command) -> None:
        """Add the subjects for `command` itself and for each path among its arguments."""
        words = [str(word) for word in command.words]
        program = command.program
        text = " ".join(command.assignments + words) or command.source
        aliases = [command.source] * (not command.is_implied)
        if wrapper := _HARMLESS_WRAPPER.match(text):
            aliases.append(text[wrapper.end() :])
        # Deny and ask rules match `A=1 /bin/rm` as `rm`, and `git -C directory push` as `git push`.
        normalized = [program, *words[1:]]
        while program == "git" and normalized[1:] and normalized[1].startswith("-"):
            del normalized[1 : 3 if normalized[1] in ("-C", "-c") else 2]
        if program:
            self.subjects.append(
                Subject(" ".join(normalized), "Bash", cleared=True, aliases=[" ".join(words)])
            )
        subject = Subject(text, "Bash", aliases=aliases)
        if self._sandboxed:
            self.deletions.add_command(command, " ".join(normalized), subject)
        is_directory_change = text.startswith("cd ") and len(words) == 2
        is_cleared = self._sandboxed or command.is_implied or is_directory_change
        self.subjects.append(replace(subject, cleared=is_cleared))
        if program not in _PATHLESS_PROGRAMS:
            is_sed_edit = program == "sed" and deletions.is_in_place_edit(command)
            if (writes := is_sed_edit or program in _WRITE_PROGRAMS) or not command.is_implied:
                has_target_option = any(re.match(r"-\w*t|--target", word) for word in words)
                source_end = len(words) - 1 if program == "cp" and not has_target_option else 0
                is_reader = program in _READ_PROGRAMS or bool(
                    _GIT_READ_COMMAND.match(" ".join(words))
                )
                for index, word in enumerate(command.words[1:], 1):
                    if is_sed_edit and not any(
                        os.path.lexists(path.real) for path in self._expand_paths(word)
                    ):
                        if not re.search(r"[wW]\s", word.value or ""):
                            continue  # The sed script, such as `s/AGENTS.md/x/`, is not a path.
                    only_reads = is_reader or index < source_end
                    self._add_argument(word, writes and not only_reads, only_reads)
        if not self._sandboxed:
            self._add_recursive_search(command, normalized)

    def add_git_effects(self, command: Command) -> None:
        """If `command` is local git, add subjects for what its prefix rule must not allow."""
        subcommand, arguments = git_commands.split_git_command(command)
        if subcommand not in git_commands.CHECKED_SUBCOMMANDS or command.is_implied:
            return
        root = self._path_policy.root
        if self._working_directories != [root]:  # It may be another repository.
            self.subjects.append(_OTHER_REPOSITORY_SUBJECT)
        if any(argument.startswith("--no-in") for argument in arguments) and subcommand == "diff":
            self._add_directory_reads(command, [root], include_hidden=True, follow_symlinks=False)
        for argument in arguments:
            # In `-aF.env`, a file name follows a cluster of options.
            if match := re.match(r"-\w*?[FOt](.+)", argument):
                self._add_argument(Word(match[1], match[1]), writes=False, only_reads=True)
        try:
            programs = git_commands.list_configured_programs(root, subcommand)
            added = git_commands.list_added_files(root, arguments) if subcommand == "add" else []
            added += git_commands.list_modified_files(
                root, subcommand, arguments, self._path_policy.is_secret
            )
        except OSError:
            self.subjects.append(_OTHER_REPOSITORY_SUBJECT)
            return
        if git_commands.may_discard_outside_changes(root, subcommand, arguments):
            self.subjects.append(Subject(command.source, "Bash", guard="exact"))
            self.warnings.append("Undo cannot restore what it discards outside the workspace.")
        elif option := git_commands.find_destructive_argument(root, subcommand, arguments):
            form = f"git {subcommand} {option}"
            self.subjects.append(Subject(command.source, "Bash", guard="exact", aliases=[form]))
            self.warnings.append(f"`{form[:80]}` can discard work or skip checks.")
        self.subjects += [Subject(program, "Bash") for program in programs]
        if programs:
            self.warnings.append(f"Git also runs: {format_names(programs, 5)}.")
        for name in added[:_MAX_SEARCHED_ENTRIES]:
            path = Path(os.path.normpath(root / name))
            if self._path_policy.is_secret(path):
                self._add_path(self._path_policy.resolve_path(name, root, self._symlinks), "Read")
            else:
                subject = self._path_policy.build_restriction_subject(path, "Read")
                self.subjects.append(replace(subject, incidental=True))
        if added[_MAX_SEARCHED_ENTRIES:]:
            self._mark_unanalyzable(command.source)

    def _add_recursive_search(self, command: Command, normalized: list[str]) -> None:
        """If `command` searches directories recursively, add the files in them as reads.

        Such a command reads secret and restricted files without naming them. `normalized` is its
        word list with the program's directory and git's global options removed.
        """
        options = [word.value for word in command.words[1:] if (word.value or "").startswith("-")]

        def has_option(pattern: re.Pattern[str]) -> bool:
            return any(pattern.match(option or "") for option in options)

        program = command.program
        if normalized[:2] == ["git", "grep"]:
            options.append("grep")  # The subcommand is not an operand.
        elif not (
            program in ("rg", "rgrep")
            or (program in _RECURSIVE_PROGRAMS and has_option(_RECURSIVE_OPTION))
        ):
            return
        operands = [word for word in command.words[1:] if word.value not in options]
        named_paths = [path.real for word in operands for path in self._expand_paths(word)]
        # With no path operand, it searches the working directory. A word that follows an option may
        # be that option's value instead of an operand.
        has_path_operand = (
            len(operands) > 1
            and command.words[-2:] == operands[-2:]
            and not (
                len(command.words) > 3 and _OPTION_WITH_VALUE.fullmatch(str(command.words[-3]))
            )
        )
        self._add_directory_reads(
            command,
            named_paths + self._working_directories * (not has_path_operand),
            include_hidden=program != "rg" or has_option(_HIDDEN_FILES_OPTION),
            follow_symlinks=program == "diff" or has_option(_FOLLOW_SYMLINKS_OPTION),
        )

    def _add_directory_reads(
        self,
        command: Command,
        directories: list[Path],
        *,
        include_hidden: bool,
        follow_symlinks: bool,
    ) -> None:
        """Add Read subjects for everything below `directories`, which `command` searches."""

        def is_skipped(entry: os.DirEntry[str]) -> bool:
            return not include_hidden and entry.name.startswith(".")

        path_policy = self._path_policy
        pending = list(dict.fromkeys(directories))
        secret_paths = set(map(str, path_policy.list_secret_paths()))
        for directory in pending:  # The loop appends the targets of symlinks to directories.
            entries = list(
                islice(walk_directory(directory, is_skipped), self._remaining_search_entries)
            )
            self._remaining_search_entries -= len(entries)
            entries = list(filterfalse(is_skipped, entries))
            if entries:
                self.subjects.append(path_policy.build_directory_subject(directory, entries))
            for entry in entries:
                is_followed = follow_symlinks and entry.is_symlink()
                if is_followed or is_secret_entry(entry) or entry.path in secret_paths:
                    path = path_policy.resolve_path(entry.path, symlinks=self._symlinks)
                    self._add_path(path, "Read")
                    if is_followed and path.real not in pending and path.real.is_dir():
                        pending.append(path.real)
        if not self._remaining_search_entries:
            self._mark_unanalyzable(command.source)

    def _add_argument(self, word: Word, writes: bool, only_reads: bool) -> None:
        """Add the paths that the argument `word` may name, if they exist or could be created.

        `writes` and `only_reads` say what the program is known to do with the argument. Both are
        False for an unknown program.
        """
        value = word.value or ""
        if "\n" in value or len(value) > 1_000:
            return
        embedded_paths = [
            fragment
            for fragment in _EMBEDDED_PATH_SEPARATOR.split(value)[1:5]
            if fragment[:2] not in ("", "//")
        ]
        for candidate in [word, *(Word(fragment, fragment) for fragment in embedded_paths)]:
            for path in self._expand_paths(candidate):
                exists = os.path.lexists(path.real)
                directory = path.real.parent
                may_be_created = (
                    not only_reads and bool(directory.name) and os.path.isdir(directory)
                )
                if exists:
                    self._add_path(path, "Read")
                is_sensitive = path.is_protected or (path.is_outside and not exists)
                if writes or (is_sensitive and may_be_created and not self._sandboxed):
                    self._add_path(path, "Edit")

    def add_redirect(self, word: Word, access: Access) -> None:
        """Add the subjects for the redirect target `word`. Writing one requires an allow rule."""
        for path in self._expand_paths(word):
            self._add_path(path, access, needs_rule=access == "Edit")
        if self._sandboxed and access == "Edit":
            self.deletions.add_redirect(word)

    def _add_path(self, path: ResolvedPath, access: Access, *, needs_rule: bool = False) -> None:
        """Add the subjects and any warning for `access` to `path`, which a command names."""
        warning = "" if self._sandboxed else path.get_warning(access)
        cleared = self._sandboxed or not (warning or needs_rule)
        subjects = self._path_policy.build_subjects(path, access, cleared=cleared)
        self.subjects += [replace(subject, incidental=True) for subject in subjects]
        if self._sandboxed and access == "Edit" and path.is_protected and not path.is_outside:
            self.read_only_paths.append(path.name)
        self.warnings += [warning] * bool(warning)

    def _expand_paths(self, word: Word) -> list[ResolvedPath]:
        """Return the paths that `word` names in each possible working directory, expanding globs.

        A word that only the shell can evaluate, or that exceeds a limit, gives no paths and is
        marked as unanalyzable.
        """
        if self._remaining_paths < 0:
            return []
        has_too_many_wildcards = word.is_pattern and word.source.count("*") > _MAX_WILDCARDS
        if word.value is None or has_too_many_wildcards or re.match(r"~[-+\d]", word.source):
            if not word.source.startswith(("<(", ">(")):
                self._mark_unanalyzable(word.source)
            return []
        if word.value in _STREAM_DEVICES:
            return []
        path = word.value if word.source.startswith("~") else os.path.join(".", word.value)
        candidates: list[tuple[str, Path]] = []
        for directory in self._working_directories:
            matches = (
                glob.iglob(os.path.expanduser(path), root_dir=directory) if word.is_pattern else ()
            )
            candidates += [(name, directory) for name in [path, *islice(matches, _MAX_PATHS)]]
        self._remaining_paths -= len(candidates)
        if self._remaining_paths < 0:
            self._mark_unanalyzable(word.source)
            return []
        return [
            self._path_policy.resolve_path(name, directory, self._symlinks)
            for name, directory in candidates
        ]
