"""The bubblewrap sandbox for shell commands."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnkeep._internal.programs import find_program
from turnkeep.errors import ToolError
from turnkeep.tools import ToolContext
from turnkeep.workspace.paths import (
    AnyPath,
    PathPolicy,
    is_protected_name,
    is_secret_entry,
    is_secret_name,
    walk_directory,
)
from turnkeep.workspace.quarantine import Quarantine
from turnkeep.workspace.repository import RepositoryView

_ISOLATION_ARGUMENTS = ["--unshare-all", "--cap-drop", "ALL", "--die-with-parent"]
_VIRTUAL_MOUNT_ARGUMENTS = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
_SYSTEM_DIRECTORIES = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc",
    "/opt",
    "/nix",
    "/sys",
]
_TOOLCHAIN_PATHS = [
    "~/.cargo/registry",
    "~/.config/git/attributes",
    "~/.config/git/config",
    "~/.config/git/ignore",
    "~/.gitconfig",
    "~/.local/lib",
    "~/.local/share/mise",
    "~/.local/share/pipx",
    "~/.local/share/uv/python",
    "~/.local/share/uv/tools",
    "~/.m2/repository",
    "~/.pyenv",
    "~/.rustup",
    "~/go/pkg/mod",
]
_SYSTEM_SECRETS = ["/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private"]
_MAX_SCANNED_FILES = 500_000
_MAX_MOUNTS = 2_000


def find_bubblewrap(workspace: Path) -> str | None:
    """Return the path of `bwrap` if it is installed and permitted to create namespaces, or None."""
    if program := find_program("bwrap", workspace):
        probe_command = [
            program,
            *_ISOLATION_ARGUMENTS,
            "--ro-bind",
            "/",
            "/",
            *_VIRTUAL_MOUNT_ARGUMENTS,
            "true",
        ]
        if (
            subprocess.run(probe_command, stdin=subprocess.DEVNULL, capture_output=True).returncode
            == 0
        ):
            return program
    return None


class Sandbox:
    """A sandbox with no network, run by the bubblewrap executable `program`.

    The workspace is writable. System directories, toolchains and `readable` are read-only.
    """

    def __init__(self, program: str, path_policy: PathPolicy, readable: Iterable[AnyPath]) -> None:
        self._program = program
        self._path_policy = path_policy
        self._root = path_policy.root
        self._repository_view = RepositoryView(path_policy.root)
        resolved_paths = [path_policy.resolve_path(os.fspath(path)) for path in readable]
        self._readable = sorted(
            {path for resolved in resolved_paths for path in (resolved.lexical, resolved.real)}
        )

    def build_command_prefix(self, context: ToolContext, quarantine: Quarantine) -> list[str]:
        """Return the `bwrap` arguments to put before a command, for the files as they are now.

        Secret paths are hidden and protected paths are read-only, as are those that the Read and
        Edit rules in `context` restrict. The workspace's entries are added to `quarantine`.
        """
        root = self._root
        path_policy = self._path_policy
        readable = self._list_read_only_mounts()
        secret = {*path_policy.secret_paths, *map(Path, _SYSTEM_SECRETS)}
        for directory in readable:  # For example, ~/.cargo has a token next to its programs.
            if os.path.isdir(directory) and os.access(directory, os.R_OK) and directory.parent.name:
                secret.update(
                    directory / name for name in os.listdir(directory) if is_secret_name(name)
                )
        protected = set(path_policy.protected_paths)
        for path, is_secret in self._find_restricted_paths(context, quarantine):
            (secret if is_secret else protected).add(path)
        roots = [root, *(directory.resolve() for directory in readable)]
        hidden = _select_outermost_paths(secret, roots)
        read_only = _select_outermost_paths(protected, [root])
        for directory, real in zip(readable, roots[1:], strict=True):
            if directory != real:  # A symlink, which the sandbox mounts as a separate directory.
                hidden += [
                    directory / path.relative_to(real)
                    for path in hidden
                    if path.is_relative_to(real)
                ]
        if len(hidden) + len(read_only) > _MAX_MOUNTS:
            raise ToolError(
                f"The sandbox cannot guard over {_MAX_MOUNTS} paths. Tell the user: secret files "
                "and the files that rules restrict count one each, and a folder counts once."
            )

        arguments = [
            self._program,
            *_ISOLATION_ARGUMENTS,
            *_VIRTUAL_MOUNT_ARGUMENTS,
            "--dir",
            os.path.expanduser("~"),
        ]
        for path in _list_hidden_import_paths([root, *readable]):
            arguments += ["--dir", str(path)]
        for directory in readable:
            arguments += ["--ro-bind", str(directory), str(directory)]
        for source, destination in self._repository_view.list_mounts():
            arguments += ["--ro-bind", str(source), str(destination)]
        arguments += ["--bind", str(root), str(root)]
        # A mount point cannot be renamed. Mounting each parent of a restricted path prevents a
        # command from replacing that path by renaming its directory.
        parent_directories = {
            parent
            for path in hidden + read_only
            for parent in path.parents
            if root in parent.parents
        }
        for directory in sorted(parent_directories):
            arguments += ["--bind", str(directory), str(directory)]
        for path in read_only:
            arguments += ["--ro-bind", str(path), str(path)]
        for path in hidden:
            if path.is_dir():
                arguments += ["--tmpfs", str(path), "--remount-ro", str(path)]
            else:
                arguments += ["--ro-bind", os.devnull, str(path)]
        return [*arguments, "--remount-ro", "/", "--chdir", str(root), "--"]

    def _list_read_only_mounts(self) -> list[Path]:
        """Return the outermost system, toolchain and `readable` paths outside the workspace."""
        home = Path(os.path.expanduser("~"))
        candidates = [
            Path(os.path.expanduser(path)) for path in _SYSTEM_DIRECTORIES + _TOOLCHAIN_PATHS
        ]
        candidates += [Path(sys.prefix), Path(sys.base_prefix)]
        for entry in map(Path, os.get_exec_path()):
            # A toolchain has its libraries next to `bin`, or its versions next to `shims`.
            has_libraries = entry.name == "bin" and os.path.isdir(entry.parent / "lib")
            is_toolchain = has_libraries or entry.name == "shims"
            candidates += [entry, entry.parent] if is_toolchain else [entry]
        private_directories = [home / ".local", self._root]
        candidates = [
            path
            for path in candidates
            if not any(directory.is_relative_to(path) for directory in private_directories)
        ]
        candidates += [Path(path) for path in _SYSTEM_DIRECTORIES] + self._readable
        mounts: list[Path] = []
        for path in sorted(set(candidates)):
            if path.is_absolute() and os.path.exists(path):
                if not any(map(path.is_relative_to, [self._root, *mounts])):
                    mounts.append(path)
        return mounts

    def _find_restricted_paths(
        self, context: ToolContext, quarantine: Quarantine
    ) -> Iterator[tuple[Path, bool]]:
        """Yield (path, is_secret) for each restricted path in the workspace and `readable`.

        A secret path must be hidden, and any other must be read-only.
        """
        is_unreadable = self._path_policy.build_restriction_predicate(context, self._root, "Read")
        is_unwritable = self._path_policy.build_restriction_predicate(context, self._root, "Edit")
        hidden: set[str] = set()
        directories = [self._root, *self._readable]
        entries = (
            (directory, entry)
            for directory in directories
            for entry in walk_directory(directory, lambda entry: entry.path in hidden)
        )
        for count, (directory, entry) in enumerate(entries):
            if count == _MAX_SCANNED_FILES:
                raise ToolError(f"The sandbox cannot guard over {_MAX_SCANNED_FILES} files.")
            is_secret = is_secret_entry(entry) or is_unreadable(entry.path)
            is_restricted = bool(
                is_secret or is_protected_name(entry.name) or is_unwritable(entry.path)
            )
            if is_secret:
                hidden.add(entry.path)
            if is_restricted:
                yield Path(entry), is_secret
            if directory is self._root:
                quarantine.add_entry(entry, is_restricted=is_restricted)


def _list_hidden_import_paths(mounts: list[Path]) -> list[Path]:
    """Return the existing entries of `sys.path` that lie outside all `mounts`.

    The sandbox mounts `sys.prefix`, where the `.pth` file of an editable install names a source
    directory elsewhere. Python warns at every start if that directory is missing, so the sandbox
    creates it empty. It may be a whole project with private data, so only `readable=` mounts it.
    """
    covered = [*mounts, Path("/proc")]  # No directory can be created in /proc.
    paths = {Path(os.path.abspath(entry)) for entry in sys.path if os.path.exists(entry)}
    return sorted(path for path in paths if not any(map(path.is_relative_to, covered)))


def _select_outermost_paths(paths: Iterable[Path], roots: list[Path]) -> list[Path]:
    """Return the real `paths` that exist below one of `roots`, except those inside another."""
    outermost: list[Path] = []
    for path in sorted(Path(os.path.realpath(path)) for path in paths):
        if os.path.exists(path) and any(map(path.is_relative_to, roots)):
            if not (outermost and path.is_relative_to(outermost[-1])):
                outermost.append(path)
    return outermost
