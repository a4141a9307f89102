"""A private git repository whose index and objects mirror the files of a workspace.

It has no commits. Git runs with an empty environment, so it reads no configuration, hook or filter
of the user, and it never opens a repository of the workspace.
"""

import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# This file outranks every `.gitattributes`, so contents are stored byte for byte.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding\n"
_CONFIG = """\
[core]
bare = false
compression = 1
fsync = none
protectHFS = false
protectNTFS = false
[pack]
window = 0
"""
_MIN_PACKED_FILE_COUNT = 200
# Otherwise glibc returns zlib's buffers to the kernel after each file, which triples the CPU time.
_MALLOC_ENVIRONMENT = frozendict(
    MALLOC_TRIM_THRESHOLD_="67108864", MALLOC_MMAP_THRESHOLD_="4194304"
)


class IndexEntry(NamedTuple):
    """The `st_mode` that git recorded for a path, and the id of its blob."""

    mode: int
    object_id: bytes


class ShadowRepository:
    """The repository in `directory` for the workspace `root`, run by the git executable `program`.

    Paths are bytes relative to `root`. Every method raises `OSError` if git fails.
    """

    def __init__(self, program: str, directory: Path, root: Path) -> None:
        self.index_path = directory / "index"
        self._program = program
        self._directory = directory
        self._root = root

    def initialize(self) -> None:
        """Create the repository, which only its owner can read."""
        self._directory.mkdir(0o700)
        for name in ("info", "objects", "refs"):
            (self._directory / name).mkdir()
        (self._directory / "info/attributes").write_text(_ATTRIBUTES)
        (self._directory / "config").write_text(_CONFIG)
        (self._directory / "HEAD").write_text("ref: refs/heads/main\n")
        self._run_git(["read-tree", "--empty"])

    def _start_git(self, arguments: Sequence[str], index_path: Path) -> subprocess.Popen[bytes]:
        environment = {
            "PATH": os.defpath,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_DIR": str(self._directory),
            "GIT_WORK_TREE": str(self._root),
            "GIT_INDEX_FILE": str(index_path),
            **_MALLOC_ENVIRONMENT,
        }
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [self._program, *arguments],
            cwd=self._root,
            env=environment,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )

    def _run_git(self, arguments: Sequence[str], stdin: bytes = b"", max_code: int = 0) -> bytes:
        """Return the output of git. An exit code above `max_code` is a failure."""
        return _read_output(self._start_git(arguments, self.index_path), stdin, max_code)

    @contextmanager
    def compare_index(
        self, index_path: Path, paths: Sequence[bytes]
    ) -> Iterator[dict[bytes, IndexEntry]]:
        """Yield a dict that, after the block, has the entries whose files may have changed.

        Git compares the files with the index at `index_path` while the block runs. If there are
        `paths`, it compares only those and the files below them.
        """
        entries: dict[bytes, IndexEntry] = {}
        arguments = ["--literal-pathspecs", "diff-files", "--raw", "-z", "--"]
        with self._start_git([*arguments, *map(os.fsdecode, paths)], index_path) as process:
            yield entries
            fields = _read_output(process).split(b"\0")
        for header, path in zip(fields[:-1:2], fields[1::2], strict=True):
            mode, _, object_id, *_ = header[1:].split()
            entries[path] = IndexEntry(int(mode, 8), object_id)

    def select_ignored(self, directories: Sequence[bytes]) -> set[bytes]:
        """Return those of `directories` that a `.gitignore` in the workspace excludes."""
        if not directories:
            return set()
        stdin = b"".join(b"./%s\0" % path for path in directories)
        output = self._run_git(["check-ignore", "--no-index", "-z", "--stdin"], stdin, max_code=1)
        return {path.removeprefix(b"./") for path in output.split(b"\0")[:-1]}

    def update_index(self, stored: Sequence[bytes], removed: Sequence[bytes]) -> None:
        """Store the current content of the paths `stored`, and drop the paths `removed`."""
        self._directory.joinpath("index.lock").unlink(missing_ok=True)  # Left by a killed process.
        # With this threshold git writes one pack, instead of one file for each blob.
        options = ["-c", "core.bigFileThreshold=1"] * (len(stored) >= _MIN_PACKED_FILE_COUNT)
        for flags, paths in (
            (["--force-remove"], removed),
            (["--add", "--remove", "--replace"], stored),
        ):
            if paths:
                arguments = [*options, "update-index", *flags, "-z", "--stdin"]
                self._run_git(arguments, b"\0".join(paths) + b"\0")

    def read_blobs(self, object_ids: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the content of each blob in `object_ids` that exists, by id."""
        stdin = b"".join(object_id + b"\n" for object_id in set(object_ids))
        output = self._run_git(["cat-file", "--batch"], stdin) if stdin else b""
        blobs = {}
        offset = 0
        while offset < len(output):
            header_end = output.index(b"\n", offset)
            object_id, kind, *size = output[offset:header_end].split()
            offset = header_end + 1
            if kind == b"blob":
                blobs[object_id] = output[offset : offset + int(size[0])]
                offset += int(size[0]) + 1
        return blobs

    def collect_garbage(self) -> None:
        """Delete every blob that the index does not name."""
        self._run_git(["gc", "--quiet", "--prune=now"])


def _read_output(process: subprocess.Popen[bytes], stdin: bytes = b"", max_code: int = 0) -> bytes:
    """Send `stdin` to the git `process`, wait for it, and return its output."""
    output, error = process.communicate(stdin)
    if not 0 <= process.returncode <= max_code:
        raise OSError(f"git failed: {error.decode(errors='replace').strip():.300}")
    return output
