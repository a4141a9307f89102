"""Locates the user's git repository, and gives the sandbox a read-only view of it."""

import os
import re
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from turnkeep._internal.programs import build_external_search_path, find_program
from turnkeep._internal.secret_registry import build_child_environment

_GIT_TIMEOUT_SECONDS = 10
_INERT_SETTINGS = ("core.fsmonitor=false", f"core.hooksPath={os.devnull}", "core.splitIndex=false")


class Repository(NamedTuple):
    """A git repository. In a linked worktree, `git_directory` is below `common_directory`."""

    top_level: Path
    git_directory: Path
    common_directory: Path


def find_repository(directory: Path) -> Repository | None:
    """Return the repository that contains `directory`, or None.

    A `.git` file counts only if its target points back to it, so that a file in a downloaded
    archive cannot expose another repository.
    """
    for top_level in [directory, *directory.parents]:
        marker = top_level / ".git"
        if marker.is_dir():
            return None if marker.is_symlink() else Repository(top_level, marker, marker)
        if marker.is_file():
            with suppress(OSError, ValueError):
                return _follow_git_file(marker)
            return None
    return None


def _follow_git_file(marker: Path) -> Repository | None:
    """Return the repository of the linked worktree or submodule whose `.git` file is `marker`."""
    top_level = marker.parent
    git_directory = (top_level / marker.read_text().removeprefix("gitdir:").strip()).resolve()
    if (backlink := git_directory / "gitdir").is_file():
        is_linked = (git_directory / backlink.read_text().strip()).resolve() == marker
        if is_linked and git_directory.parent.name == "worktrees":
            return Repository(top_level, git_directory, git_directory.parent.parent)
    elif match := re.search(r"(?m)^\s*worktree = (.+)", (git_directory / "config").read_text()):
        if (git_directory / match[1]).resolve() == top_level:
            return Repository(top_level, git_directory, git_directory)
    return None


def run_git(
    workspace: Path,
    directory: Path,
    arguments: list[str],
    stdin: bytes = b"",
    index_path: Path | None = None,
) -> list[str]:
    """Run git in `directory`, and return the NUL-terminated fields of its output.

    The command must be one that runs no filter. Raises `OSError` if it fails.
    """
    environment = build_child_environment() | {
        "PATH": build_external_search_path(workspace),
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_ALLOW_PROTOCOL": "none",  # A partial clone would fetch missing objects.
        **({"GIT_INDEX_FILE": str(index_path)} if index_path else {}),
    }
    # `git config` and `git rev-parse` run nothing, and must report the real settings.
    settings = () if arguments[0] in ("config", "rev-parse") else _INERT_SETTINGS
    options = [
        part for setting in ("safe.bareRepository=explicit", *settings) for part in ("-c", setting)
    ]
    try:
        output = subprocess.run(
            [find_program("git", workspace) or "git", *options, *arguments],
            cwd=directory,
            env=environment,
            input=stdin,
            capture_output=True,
            check=True,
            timeout=_GIT_TIMEOUT_SECONDS,
        ).stdout
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from None
    return [os.fsdecode(field) for field in output.split(b"\0") if field]


def read_head_commit(root: Path) -> str:
    """Return the id of the commit that is checked out in `root`, or "" if there is none."""
    with suppress(OSError):
        if find_repository(root):
            return run_git(root, root, ["rev-parse", "--verify", "HEAD"])[0].strip()
    return ""


class RepositoryView:
    """The mounts with which git works in a sandbox for `root`, if its repository is elsewhere."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._index_directory: str | None = None
        self._index_version: tuple[int, int] | None = None

    def list_mounts(self) -> list[tuple[Path, Path]]:
        """Return the (source, destination) of each read-only mount, parents first.

        They hold the history, but none of the working files outside the root. A repository of the
        whole home directory is left out.
        """
        root = self._root
        repository = find_repository(root)
        home = Path(os.path.realpath(os.path.expanduser("~")))
        if repository is None or home.is_relative_to(repository.top_level):
            return []
        paths = [repository.common_directory, repository.top_level / ".git"]
        paths += [
            parent / name
            for parent in root.parents
            if parent.is_relative_to(repository.top_level)
            for name in (".gitignore", ".gitattributes")
        ]
        mounts = [
            (path, path)
            for path in dict.fromkeys(paths)
            if path.exists() and not (path.is_relative_to(root) or path.is_symlink())
        ]
        if repository.top_level != root:
            with suppress(OSError):
                mounts.append((self._build_index(repository), repository.git_directory / "index"))
        return mounts

    def _build_index(self, repository: Repository) -> Path:
        """Return a copy of the index that skips the files outside the root.

        The sandbox lacks those files, so git would otherwise report them as deleted.
        """
        original = repository.git_directory / "index"
        original_stat = original.stat()
        version = (original_stat.st_ino, original_stat.st_mtime_ns)
        if self._index_directory is None:
            self._index_directory = tempfile.mkdtemp(prefix="turnkeep-index-")
            weakref.finalize(self, shutil.rmtree, self._index_directory, ignore_errors=True)
        copy = Path(self._index_directory, "index")
        if version != self._index_version or not copy.exists():
            top_level = repository.top_level
            shutil.copy2(original, copy)
            pathspec = f":(exclude,literal){self._root.relative_to(top_level).as_posix()}"
            rows = run_git(self._root, top_level, ["ls-files", "-z", "--stage", pathspec])
            fields = [row.split("\t", 1) for row in rows]
            names = [name for header, name in fields if header.endswith(" 0")]
            stdin = b"".join(os.fsencode(name) + b"\0" for name in names)
            # In the real work tree, git would pass recently changed files through their filters.
            work_tree = Path(self._index_directory, "empty")
            work_tree.mkdir(exist_ok=True)
            options = [f"--git-dir={repository.git_directory}", f"--work-tree={work_tree}"]
            arguments = [*options, "update-index", "--skip-worktree", "-z", "--stdin"]
            run_git(self._root, work_tree, arguments, stdin, copy)
            shutil.copystat(original, copy)  # Its timestamp tells git which entries to distrust.
            self._index_version = version
        return copy
