"""The `glob` and `grep` tools, which run ripgrep."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from turnkeep._internal.programs import find_program
from turnkeep._internal.secret_registry import build_child_environment
from turnkeep.errors import ToolError
from turnkeep.redaction import redact
from turnkeep.tools import Tool, ToolContext
from turnkeep.workspace import file_io, lines
from turnkeep.workspace.paths import PathPolicy, ResolvedPath

_TIMEOUT_SECONDS = 60
_MAX_ROWS = 2_000
_MAX_ROW_LENGTH = 400
_COMMON_OPTIONS = [
    "--no-config",
    "--hidden",
    "--no-require-git",
    "--no-messages",
    "--glob=!.git",
    "--null",
]
_OUTPUT_ROW = re.compile(rb"(\d+)([:-])(.*)", re.DOTALL)
_BASE64_LINE = re.compile(rb"[A-Za-z0-9+/]{32}|^[A-Za-z0-9+/]+=+\s*$")

# A path, a line number, the separator (`:` for a match, `-` for context) and the line.
type _Match = tuple[Path, int, str, bytes]


class SearchTools:
    """The search tools of one workspace. The model receives the docstrings of the tool methods."""

    def __init__(self, path_policy: PathPolicy) -> None:
        self._path_policy = path_policy

    def _get_fingerprint_values(self) -> tuple[object, ...]:
        """Return what distinguishes these tools in the fingerprint of an unnamed agent."""
        return (self._path_policy.root,)

    def build_tools(self) -> list[Tool[..., Any]]:
        """Return the `glob` and `grep` tools."""
        assess = self._path_policy.assess_access
        return [
            Tool(
                self.glob, effect="read", assess=lambda args: assess(args["path"], "Read", "Glob")
            ),
            Tool(
                self.grep, effect="read", assess=lambda args: assess(args["path"], "Read", "Grep")
            ),
        ]

    def glob(self, context: ToolContext, pattern: str, path: str = ".", limit: int = 200) -> str:
        """List files by name, leaving out what .gitignore does.

        Args:
            pattern: Such as `*.py`, which matches at any depth, or `src/**/*.{ts,tsx}`.
            path: The folder to look in. The pattern is relative to it.
            limit: The most files to list.
        """
        target = self._resolve_existing_path(path)
        glob_options = _build_glob_options(pattern)
        if not target.real.is_dir():
            raise ToolError(f"{target.name} is not a folder.")
        raw_paths = list_files(self._path_policy.root, target.real, *glob_options)
        matches = sorted(
            map(
                _decode_relative_path,
                raw_paths & list_files(self._path_policy.root, target.real)
                if glob_options
                else raw_paths,
            )
        )
        paths = (target.real / name for name in matches)
        visible = filterfalse(self._build_restriction_predicate(context, target, "Glob"), paths)
        limit = min(max(limit, 1), _MAX_ROWS)
        rows = [
            _escape_unprintable(self._path_policy.get_display_name(path))
            for path in islice(visible, limit + 1)
        ]
        rows[limit:] = [f"[The first {limit} of {len(matches)} files.]" for _ in rows[limit:]]
        return "\n".join(rows) or "No files match."

    def grep(
        self,
        context: ToolContext,
        pattern: str,
        path: str = ".",
        glob: str = "*",
        ignore_case: bool = False,
        context_lines: int = 0,
        files_only: bool = False,
        limit: int = 200,
    ) -> str:
        """Search the text of files. It leaves out what .gitignore does, and files of secrets.

        Args:
            pattern: A regular expression, as ripgrep reads it.
            path: The file or folder to search.
            glob: Search only files like this, such as `*.py`.
            ignore_case: Match in any letter case.
            context_lines: Lines to show before and after each match.
            files_only: List the files that match, not the lines.
            limit: The most lines to show.
        """
        target = self._resolve_existing_path(path)
        glob_options = _build_glob_options(glob)
        is_directory = target.real.is_dir()
        directory = target.real if is_directory else target.real.parent
        unignored_paths = (
            list_files(self._path_policy.root, directory) if glob_options and is_directory else None
        )
        is_restricted = self._build_restriction_predicate(context, target, "Grep")
        secret_paths = self._path_policy.list_secret_paths()

        @cache
        def get_visible_path(raw_path: bytes) -> Path | None:
            """Return the file at `raw_path`, or None if it is ignored, secret or restricted."""
            if unignored_paths is not None and raw_path not in unignored_paths:
                return None
            file = directory / _decode_relative_path(raw_path)
            if not is_directory:  # The gate has already checked a file that the call names.
                return file
            is_secret = self._path_policy.is_secret(file) or any(
                map(file.is_relative_to, secret_paths)
            )
            is_hidden = (is_secret and not target.is_secret) or is_restricted(file)
            return None if is_hidden else file

        options = ["--line-number", "--with-filename", "--no-heading", "--crlf", *glob_options]
        options += ["--max-count=1"] if files_only else [f"--context={max(context_lines, 0)}"]
        options += ["--ignore-case"] * ignore_case
        operand = "." if is_directory else f"./{target.real.name}"
        limit = min(max(limit, 1), _MAX_ROWS)
        matches: list[_Match] = []
        with closing(
            _run_ripgrep(
                [*options, f"--regexp={pattern}", operand], directory, self._path_policy.root
            )
        ) as output:
            for line in output:
                raw_path, _, remainder = line.partition(b"\0")
                if (row := _OUTPUT_ROW.match(remainder)) and (file := get_visible_path(raw_path)):
                    matches.append((file, int(row[1]), row[2].decode(), row[3]))
                    if len(matches) > limit:
                        break
        rows = self._format_matches(sorted(matches[:limit]), files_only)
        rows += [f"[Stopped at {limit} lines. Narrow the search.]" for _ in matches[limit:]]
        return "\n".join(rows) or "No matches."

    def _build_restriction_predicate(
        self, context: ToolContext, target: ResolvedPath, kind: str
    ) -> Callable[[Path], bool]:
        """Return a predicate for the paths below `target` that Read or `kind` rules hide."""
        is_unreadable, is_unsearchable = (
            self._path_policy.build_restriction_predicate(context, target.real, name)
            for name in ("Read", kind)
        )
        return lambda path: is_unreadable(path) or is_unsearchable(path)

    def _resolve_existing_path(self, path: str) -> ResolvedPath:
        """Resolve `path`, or raise `ToolError` if it is neither a file nor a directory."""
        target = self._path_policy.resolve_path(path)
        if not (os.path.isdir(target.real) or os.path.isfile(target.real)):
            raise ToolError(f"There is no file or folder {target.name}.")
        return target

    def _format_matches(self, matches: list[_Match], files_only: bool) -> list[str]:
        """Return one redacted row for each of `matches`, or only its path if `files_only`."""

        @cache
        def read_key_file(path: Path) -> list[bytes]:
            """Return the lines of `path` if it contains a private key, and otherwise no lines.

            Redaction recognizes a line of a key only by the header above it.
            """
            with suppress(ToolError):
                if b"PRIVATE KEY" in (content := file_io.read_file(path, path.name) or b""):
                    return lines.split_lines(content)
            return []

        rows = []
        encoding_notes = {}
        for path, line_number, separator, line in matches:
            row = _escape_unprintable(self._path_policy.get_display_name(path))
            if not files_only:
                if not lines.is_utf8(line):
                    encoding_notes[path] = f"[{row} {lines.NOT_UTF8_NOTE}]"
                if _BASE64_LINE.search(line) and read_key_file(path):
                    text = "".join(
                        lines.render_lines(read_key_file(path), line_number - 1, line_number)
                    )
                else:
                    text = redact(lines.decode_line(line))
                text = lines.truncate_line(text, _MAX_ROW_LENGTH)
                row += f"{separator}{line_number}{separator}{text}"
            rows.append(row)
        return [*rows, *encoding_notes.values()]


def _decode_relative_path(raw_path: bytes) -> str:
    """Return a path that ripgrep printed, without its leading `./` and with `/` separators."""
    return os.fsdecode(raw_path[2:]).replace(os.sep, "/")


def _escape_unprintable(name: str) -> str:
    """Return `name`, as an escaped literal if it contains unprintable characters."""
    return name if name.isprintable() else ascii(name)


def list_files(workspace: Path, directory: Path, *options: str) -> set[bytes]:
    """Return the raw paths that `rg --files` prints in `directory`, given `options`."""
    return set(
        b"".join(_run_ripgrep(["--files", *options, "."], directory, workspace)).split(b"\0")[:-1]
    )


def _build_glob_options(pattern: str) -> list[str]:
    """Return the ripgrep options that select files by the glob `pattern`, if it is restrictive.

    `--glob` overrides `.gitignore`, so callers must intersect its results with a plain listing.
    """
    if pattern.startswith(("/", "~", "../")):
        raise ToolError("A pattern is relative. Give the folder as path.")
    pattern = pattern.removeprefix("./")
    return [] if pattern in ("", "*", "**", "**/*") else [f"--glob={pattern}"]


def _run_ripgrep(arguments: list[str], directory: Path, workspace: Path) -> Generator[bytes]:
    """Yield the output lines of ripgrep, run in `directory`. Closing the generator kills it."""
    if not (program := find_program("rg", workspace)):
        raise ToolError(
            "Searching needs ripgrep, and `rg` is not on the PATH. Tell the user to install it, "
            "for example with `apt install ripgrep` or `brew install ripgrep`."
        )
    if "\0" in "".join(arguments):
        raise ToolError("A pattern cannot hold a NUL character.")
    with (
        file_io.convert_os_errors("search", str(directory)),
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(
            [program, *_COMMON_OPTIONS, *arguments],
            cwd=directory,
            env=build_child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
        ) as process,
    ):
        timer = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        timer.daemon = True
        timer.start()
        try:
            yield from process.stdout or ()
            exit_code = process.wait()
        finally:
            timer.cancel()
            process.kill()
        if exit_code < 0:
            raise ToolError(
                f"The search took over {_TIMEOUT_SECONDS} seconds. Search a smaller folder."
            )
        stderr_file.seek(0)
        stderr = stderr_file.read(2_000).decode(errors="replace").strip()
        if exit_code > 1 and stderr and "No files were searched" not in stderr:
            raise ToolError(stderr)
