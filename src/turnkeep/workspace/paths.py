"""Path resolution, and classification of paths as secret, protected or outside the workspace."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.errors import ToolError
from turnkeep.policy.capabilities import LOCAL_CAPABILITIES
from turnkeep.tools import Assessment, Subject, ToolContext

AnyPath = str | os.PathLike[str]
"""A filesystem path, as a string or a path-like object."""

type SymlinkTargets = dict[Path, Path]
type Access = Literal["Read", "Edit"]

SECRET_DIRECTORIES = frozenset({".ssh", ".aws", ".azure", ".gnupg", ".kube", ".password-store"})
is_secret_name = re.compile(
    r"""(?!.*\.(?:example|sample|template|dist)(?:\.|$))
    (?: \.env(?:[._-].*)? | .*\.(?:env|pem|key|p12|pfx|jks|keystore|tfstate|tfvars)
      | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | [._]netrc | \.(?:npmrc|pypirc|pgpass|htpasswd)
      | \.git-credentials | \.?credentials | \.?(?:credentials|secrets?)\.(?:json|toml|ya?ml|ini) )
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
).fullmatch
# Files and directories whose content later runs without a prompt, or instructs an agent.
is_protected_name = re.compile(
    r"""\.turnkeep.* | turnkeep\.toml | \.mcp\.json | (?:agents|claude)\.md | \.claude
      | \.git | \.gitconfig | \.githooks | \.husky | \.pre-commit-config\.ya?ml | \.hg
      | \.github | \.gitlab-ci\.yml | \.circleci | \.vscode | \.idea | \.devcontainer
      | \.envrc | \.(?:bashrc|bash_profile|profile|zshrc|zshenv|zprofile)
      | (?:site|user)customize\.py
    """,
    re.VERBOSE | re.IGNORECASE,
).fullmatch
# Third-party and generated trees, which are large and contain many test keys and certificates.
SKIPPED_DIRECTORIES = frozenset({".git", "node_modules", "site-packages", "__pycache__"})


def walk_directory(
    directory: Path, skip: Callable[[os.DirEntry[str]], object]
) -> Iterator[os.DirEntry[str]]:
    """Yield every entry below `directory`, ignoring directories that cannot be listed.

    It yields but does not descend into symlinks, `SKIPPED_DIRECTORIES`, and directories for which
    `skip` returns true.
    """
    pending = [str(directory)]
    while pending:
        try:
            with os.scandir(pending.pop()) as iterator:
                entries = list(iterator)
        except OSError:
            continue
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=False) and entry.name not in SKIPPED_DIRECTORIES:
                pending += [entry.path] * (not skip(entry))


def is_secret_entry(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a secret file or directory, based on its name alone."""
    name = entry.name
    return (bool(is_secret_name(name)) and not entry.is_dir()) or name.lower() in SECRET_DIRECTORIES


def _list_linked_paths(path: AnyPath, symlinks: SymlinkTargets) -> list[Path]:
    """Return the paths that lead to the real `path` through one of `symlinks`."""
    return [
        link / Path(path).relative_to(target)
        for link, target in symlinks.items()
        if Path(path).is_relative_to(target)
    ]


class ResolvedPath(Struct, frozen=True):
    """A path with its symlinks resolved, and its classification.

    Attributes:
        lexical: The absolute, normalized path before symlinks are resolved.
        equivalent_paths: `lexical`, `real`, and the paths to `real` through the root's symlinks.
        real: The absolute path after symlinks are resolved.
        name: `real` as it is displayed, which is relative to the workspace if it is inside.
        is_outside: Whether `real` is outside the workspace.
        is_secret: Whether the path may contain credentials.
        is_protected: Whether its content can run later or change an agent's behavior.
    """

    lexical: Path
    equivalent_paths: Sequence[Path]
    real: Path
    name: str
    is_outside: bool
    is_secret: bool
    is_protected: bool

    def get_warning(self, access: Access) -> str:
        """Return why `access` to this path is sensitive, or "" for a routine read or edit."""
        if self.is_secret:
            return f"{self.name} may hold secrets."
        if self.is_protected and access == "Edit":
            return f"{self.name} can run code later or change the agent's rules."
        return f"{self.name} is outside the workspace." if self.is_outside else ""


class PathPolicy:
    """Classifies the paths of the workspace `root`, and builds the subjects that rules match.

    `secret` and `protected` list paths to treat as such in addition to the built-in names.
    """

    def __init__(self, root: Path, secret: Iterable[AnyPath], protected: Iterable[AnyPath]) -> None:
        self.root = root
        self._root_prefix = root.as_posix().rstrip("/") + "/"
        self._home_prefix = Path(os.path.expanduser("~")).as_posix().rstrip("/") + "/"
        self.secret_paths = [self._make_absolute(path).resolve() for path in secret]
        self.protected_paths = [self._make_absolute(path).resolve() for path in protected]

    def _make_absolute(self, path: AnyPath, base: Path | None = None) -> Path:
        """Return `path` with `~` expanded, joined to `base` or by default to the root."""
        return (base or self.root) / os.path.expanduser(path)

    def resolve_path(
        self, path: str, base: Path | None = None, symlinks: SymlinkTargets | None = None
    ) -> ResolvedPath:
        """Resolve and classify `path`, which is relative to `base` or by default to the root.

        A caller that resolves many paths passes the result of `list_root_symlinks` as `symlinks`.
        """
        try:
            lexical = self._make_absolute(path, base)
            real = Path(os.path.realpath(lexical))
        except ValueError:
            raise ToolError(f"{path!r} is not a valid path.") from None
        lexical = Path(os.path.normpath(lexical))
        symlinks = self.list_root_symlinks() if symlinks is None else symlinks
        equivalent_paths = [lexical, real, *_list_linked_paths(real, symlinks)]
        is_protected = any(
            is_protected_name(part)
            for candidate in equivalent_paths
            for part in self._get_relative_parts(candidate)
        )
        return ResolvedPath(
            lexical=lexical,
            equivalent_paths=[*dict.fromkeys(equivalent_paths)],
            real=real,
            name=self.get_display_name(real),
            is_outside=not real.is_relative_to(self.root),
            is_secret=any(map(self.is_secret, equivalent_paths)),
            is_protected=is_protected or any(map(real.is_relative_to, self.protected_paths)),
        )

    def list_root_symlinks(self) -> SymlinkTargets:
        """Return the target of each symlink that is directly in the root.

        A target is classified like its symlink: if `.env` is a symlink, its target is secret.
        """
        with os.scandir(self.root) as entries:
            return {
                Path(entry): Path(os.path.realpath(entry))
                for entry in entries
                if entry.is_symlink()
            }

    def list_secret_paths(self) -> list[Path]:
        """Return the files and directories that are secret regardless of their names."""
        return self.secret_paths + [
            target for link, target in self.list_root_symlinks().items() if self.is_secret(link)
        ]

    def _get_relative_parts(self, path: Path) -> Sequence[str]:
        """Return the components of `path` below the root, or all of them if it is outside."""
        return path.parts[len(self.root.parts) :] if path.is_relative_to(self.root) else path.parts

    def is_secret(self, path: Path) -> bool:
        """Return whether the absolute `path` has a secret name or is in a secret directory."""
        return (
            (bool(is_secret_name(path.name)) and not os.path.isdir(path))
            or not SECRET_DIRECTORIES.isdisjoint(
                part.lower() for part in self._get_relative_parts(path)
            )
            or any(map(path.is_relative_to, self.secret_paths))
        )

    def get_display_name(self, path: Path) -> str:
        """Return `path` relative to the root if it is inside, and otherwise absolute."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def _list_rule_forms(self, path: AnyPath) -> list[str]:
        """Return each form in which a rule may write the absolute `path`, display name first."""
        absolute = os.fspath(path).replace(os.sep, "/")
        forms = [absolute, f"/{absolute}"]
        if f"{absolute}/".startswith(self._root_prefix):
            name = absolute[len(self._root_prefix) :] or "."
            forms = [name, f"./{name}", f"/{name}", *forms]
        if absolute.startswith(self._home_prefix):
            forms.append(f"~/{absolute[len(self._home_prefix) :]}")
        return forms

    def build_restriction_subject(self, path: AnyPath, kind: str) -> Subject:
        """Return a subject for `path` that deny and ask rules match, but that needs no allow rule.

        As in `.gitignore`, a bare name matches at any depth. `kind` is the rule name, such as Read.
        """
        name, *aliases = self._list_rule_forms(path)
        if os.path.isabs(name):
            with suppress(ValueError):  # On Windows, the path may be on another drive.
                aliases.append(os.path.relpath(name, self.root).replace(os.sep, "/"))
        return Subject(name, kind, cleared=True, aliases=aliases + name.split("/"), syntax="path")

    def build_directory_subject(
        self, directory: Path, entries: Iterable[os.DirEntry[str]]
    ) -> Subject:
        """Return one subject for deny and ask rules that covers all `entries` of `directory`."""
        aliases = [
            text for entry in entries for text in (entry.name, *self._list_rule_forms(entry))
        ]
        return Subject(
            self.get_display_name(directory),
            "Read",
            cleared=True,
            aliases=aliases,
            incidental=True,
            syntax="path",
        )

    def build_restriction_predicate(
        self, context: ToolContext, directory: Path, kind: str
    ) -> Callable[[AnyPath], bool]:
        """Return a predicate for the paths that rules hide from a call allowed on `directory`.

        Only the rules for the subject `kind`, such as Read, count.
        Ask rules hide nothing if one matches `directory` itself, since the call was then approved.
        """
        if not context.is_ruled(kind):
            return lambda path: False
        is_directory_restricted = context.restricted(
            self.build_restriction_subject(directory, kind)
        )
        hiding_verdicts = ("deny",) if is_directory_restricted else ("deny", "ask")
        symlinks = self.list_root_symlinks()
        return lambda path: any(
            context.restricted(self.build_restriction_subject(candidate, kind)) in hiding_verdicts
            for candidate in [path, *_list_linked_paths(path, symlinks)]
        )

    def build_subjects(
        self, target: ResolvedPath, access: Access, *, cleared: bool = False
    ) -> list[Subject]:
        """Return the subjects for `access` to `target`. With `cleared`, none needs an allow rule.

        A deny or ask rule may match a symlink or its target. An allow rule must match the target.
        A path that Read rules restrict cannot be edited either.
        """
        subjects = [
            self.build_restriction_subject(path, kind)
            for path in target.equivalent_paths
            for kind in dict.fromkeys([access, "Read"])
        ]
        if not cleared:
            name, *aliases = self._list_rule_forms(target.real)
            subject = Subject(name, access, aliases=aliases, syntax="path")
            if target.is_secret or (target.is_protected and access == "Edit"):
                subject = replace(subject, guard="exact")
            elif target.is_outside:
                subject = replace(subject, guard="anchored")
            subjects.append(subject)
        return subjects

    def assess_access(self, path: str, access: Access, *extra_kinds: str) -> Assessment:
        """Return the assessment of a tool call that reads or writes `path`.

        `extra_kinds` are further rule names, such as Grep, whose deny and ask rules also apply.
        """
        try:
            target = self.resolve_path(path)
        except ToolError as error:
            return Assessment(refusal=str(error))
        warning = target.get_warning(access)
        subjects = self.build_subjects(target, access)
        subjects += [
            self.build_restriction_subject(candidate, kind)
            for candidate in target.equivalent_paths
            for kind in extra_kinds
        ]
        if access == "Read":
            return Assessment({"local-read"}, subjects, warning, sensitive=bool(warning))
        return Assessment(
            LOCAL_CAPABILITIES,
            subjects,
            warning or f"It changes {target.name}.",
            sensitive=bool(warning),
        )
