"""Finds what a local git command would do outside the sandbox, beyond git's own work.

A rule such as `Bash(git commit:*)` must not let a model run its own code there. A hook or a filter
usually runs files of the workspace, which the model can edit, so each needs a rule of its own.
"""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from turnkeep.workspace.repository import find_repository, run_git
from turnkeep.workspace.syntax import Command

READ_SUBCOMMANDS = frozenset({"diff", "log", "show", "status"})
CHECKED_SUBCOMMANDS = READ_SUBCOMMANDS | {"add", "branch", "checkout", "commit", "switch", "tag"}
"""The subcommands whose hooks, settings and options this module knows."""

_HOOKS_OF_ANY_SUBCOMMAND = ("post-index-change", "reference-transaction")
_HOOKS_BY_SUBCOMMAND = frozendict(
    commit=(
        "pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "post-rewrite",
        "pre-auto-gc",
    ),
    checkout=("post-checkout",),
    switch=("post-checkout",),
)  # fmt: skip
_PROGRAM_KEY = re.compile(
    r"core\.fsmonitor|filter\..+\.(?:clean|smudge|process)|hook\..+\.command"
    r"|trailer\..+\.(?:cmd|command)|interactive\.difffilter|merge\..+\.driver"
    r"|diff\.external|diff\..+\.(?:command|textconv)|gpg\.(?:.+\.)?(?:program|defaultkeycommand)"
)
# Values that run no file of the workspace: a switch, or one of the standard programs.
_INERT_VALUE = re.compile(
    r"|true|false|git-lfs (?:filter-process|(?:clean|smudge) -- %f)|gpg2?|gpgsm|ssh-keygen"
)
# An option that discards uncommitted changes, or a pathspec that may match outside the directory.
_DISCARDING_ARGUMENT = re.compile(
    r"-[a-zA-Z]*[fm]|--(?:f|di|m|conf|pathspec)|:|(?:.*/)?\.\.(?:/|$)"
)
# Options that rewrite history, skip hooks, delete or move a ref, or discard uncommitted changes.
# Git accepts clusters of short options, and any unambiguous prefix of a long one.
_DESTRUCTIVE_OPTIONS = frozendict(
    branch=re.compile(r"-[a-zA-Z]*[dDfmMC]|--(?:d|forc|mo)"),
    checkout=re.compile(r"-[dlqt]*[Bfmp23]|--(?:f|m|conf|pat|ou|th|\Z)"),
    commit=re.compile(r"-[aeiopqsvz]*n|--(?:am|no-veri)"),
    switch=re.compile(r"-[dqt]*[Cfm]|--(?:f|di|m|conf)"),
    tag=re.compile(r"-[aeis]*[df]|--(?:d|forc)"),
)
_MAX_REPOSITORY_COUNT = 50


def split_git_command(command: Command) -> tuple[str, list[str]]:
    """Return the subcommand of the git `command` and the words after it, or "" and no words."""
    words = [str(word) if word.value is None else word.value for word in command.words[1:]]
    while words and words[0].startswith("-"):
        del words[: 2 if words[0] in ("-C", "-c") else 1]
    return (words[0], words[1:]) if command.program == "git" and words else ("", [])


def list_configured_programs(root: Path, subcommand: str) -> list[str]:
    """Return a git command that stands for each hook or setting that `subcommand` may run.

    Git also enters the repositories that are nested in the workspace `root`.

    Raises:
        OSError: `root` is in no repository, or one of the repositories cannot be inspected.
    """
    if find_repository(root) is None:
        raise FileNotFoundError(root)
    directories = [root]
    for directory, subdirectories, files in os.walk(root, onerror=_raise_error):
        if ".git" in subdirectories or ".git" in files:
            directories.append(Path(directory))
            subdirectories[:] = [name for name in subdirectories if name != ".git"]
    if len(directories) > _MAX_REPOSITORY_COUNT:
        raise OSError(f"{root} has over {_MAX_REPOSITORY_COUNT} repositories.")
    return [
        program
        for directory in dict.fromkeys(directories)
        for program in _inspect_repository(root, directory, subcommand)
    ]


def _raise_error(error: OSError) -> None:
    raise error


def _inspect_repository(root: Path, directory: Path, subcommand: str) -> Iterator[str]:
    """Yield the programs that `subcommand` may run in the repository that contains `directory`."""
    is_nested = directory != root
    prefix = f"git -C {directory.relative_to(root)}" if is_nested else "git"
    fields = run_git(root, directory, ["config", "--list", "--show-origin", "-z"])
    for origin, setting in zip(fields[::2], fields[1::2], strict=True):
        key, _, value = setting.partition("\n")
        if _PROGRAM_KEY.fullmatch(key) and not _INERT_VALUE.fullmatch(value):
            is_installed_signer = key.startswith("gpg.") and _is_external_file(root, value)
            is_unused = key.startswith("merge.") and subcommand not in ("checkout", "switch")
            if not (is_installed_signer or is_unused):
                yield f"{prefix} config {key}"
        elif origin.startswith("file:") and key.startswith(("include.", "includeif.")):
            # A missing file is not listed as an origin, and a checkout could create it.
            source = (directory / origin.removeprefix("file:")).parent
            if _is_editable(root, source / os.path.expanduser(value)):
                yield f"{prefix} config {key}"
    arguments = ["rev-parse", "--path-format=absolute", "--git-path", "hooks"]
    hooks_directory = Path(run_git(root, directory, arguments)[0].removesuffix("\n"))
    is_replaceable = subcommand in ("checkout", "switch") and _is_editable(root, hooks_directory)
    for name in _HOOKS_OF_ANY_SUBCOMMAND + _HOOKS_BY_SUBCOMMAND.get(subcommand, ()):
        if is_replaceable or os.path.lexists(hooks_directory / name):
            yield f"{prefix} hook run {name}"


def _is_editable(root: Path, path: Path) -> bool:
    """Return whether `path` is among the working files of the workspace `root`."""
    real = Path(os.path.realpath(path))
    return real.is_relative_to(root) and ".git" not in real.relative_to(root).parts


def _is_external_file(root: Path, value: str) -> bool:
    return os.path.isabs(value) and os.path.isfile(value) and not _is_editable(root, Path(value))


def list_added_files(root: Path, arguments: list[str]) -> list[str]:
    """Return the untracked files that `git add` with `arguments` may put in the repository.

    The sandbox can read them from there. Raises `OSError` if git cannot list them.
    """
    options = [argument for argument in arguments if argument.startswith("-")]
    pathspecs = [argument for argument in arguments if argument not in options]
    if any(option.startswith("--pathspec") for option in options):
        pathspecs = []
    is_forced = any(re.match(r"-\w*f|--f", option) for option in options)
    listing = ["ls-files", "-z", "--others", *["--exclude-standard"] * (not is_forced)]
    return run_git(root, root, [*listing, "--", *(pathspecs or [":/"])])


def list_modified_files(
    root: Path, subcommand: str, arguments: list[str], is_selected: Callable[[Path], bool]
) -> list[str]:
    """Return the tracked files whose changes `subcommand` with `arguments` may stage or commit.

    Only those for which `is_selected` is true are compared. Raises `OSError` if git fails.
    """
    operands = [argument for argument in arguments if not argument.startswith("-")]
    is_unlimited = any(argument.startswith("--pathspec") for argument in arguments)
    if subcommand == "add":
        is_unlimited |= not operands
    elif subcommand == "commit":
        is_unlimited |= any(re.match(r"-[a-zA-Z]*[ap]|--(?:all$|pa|int)", arg) for arg in arguments)
        # The other operands, such as the message, are not pathspecs.
        operands = [operand for operand in operands if _may_be_pathspec(root, operand)]
    else:
        return []
    pathspecs = [":/"] if is_unlimited else operands
    rows = run_git(root, root, ["ls-files", "-z", "--stage", "--", *pathspecs]) if pathspecs else []
    staged_ids = {
        name: header.split()[1]
        for header, name in (row.split("\t", 1) for row in rows)
        if header.startswith("100")  # A regular file.
        and is_selected(Path(os.path.normpath(root / name)))
        and os.path.isfile(root / name)
    }
    if not staged_ids:
        return []
    # `git diff` would run the configured filters, which have not been allowed yet.
    (output,) = run_git(root, root, ["hash-object", "--no-filters", "--", *staged_ids])
    object_ids = zip(staged_ids, output.split(), strict=True)
    return [name for name, object_id in object_ids if object_id != staged_ids[name]]


def may_discard_outside_changes(root: Path, subcommand: str, arguments: list[str]) -> bool:
    """Return whether `subcommand` may overwrite uncommitted changes that are not below `root`."""
    repository = find_repository(root)
    return (
        subcommand in ("checkout", "switch")
        and bool(repository and repository.top_level != root)
        and any(map(_DISCARDING_ARGUMENT.match, arguments))
    )


def find_destructive_argument(root: Path, subcommand: str, arguments: list[str]) -> str:
    """Return the first of `arguments` with which `subcommand` can destroy work, or "".

    For a checkout of paths in `root`, it returns `--`, even if that is omitted.
    """
    if pattern := _DESTRUCTIVE_OPTIONS.get(subcommand):
        if option := next(filter(pattern.match, arguments), ""):
            return option
    if subcommand != "checkout" or not {"-b", "--orphan"}.isdisjoint(arguments):
        return ""
    operands = [argument for argument in arguments if not argument.startswith("-")]
    has_pathspec = len(operands) > 1 or any(_may_be_pathspec(root, text) for text in operands)
    return "--" if has_pathspec else ""


def _may_be_pathspec(root: Path, operand: str) -> bool:
    return bool(operand) and (
        bool(re.search(r"\A:|[*?\[]", operand)) or os.path.lexists(root / operand)
    )
