"""Anchors the path rules of a project at its directory, for an assistant that works below it."""

import os
import posixpath
from pathlib import Path

from msgspec.structs import replace

from turnkeep.assistant.config import RulesConfig
from turnkeep.gate.rules import Rule

_PATH_RULE_NAMES = (
    "Read", "Edit", "Write", "MultiEdit", "NotebookEdit", "Glob", "Grep", "read_file", "edit_file",
    "write_file",
)  # fmt: skip


def anchor_rules(rules: RulesConfig, root: Path) -> RulesConfig:
    """Return `rules` with their relative paths resolved against `root`.

    Deny and ask rules are also kept as written, so they still apply to the working directory.
    """

    def anchor_restrictions(texts: tuple[str, ...]) -> tuple[str, ...]:
        # A pattern is matched both as a plain glob and as gitignore, in which `[` needs an escape.
        roots = dict.fromkeys([root, Path(root.as_posix().replace("[", "\\["))])
        anchored = (
            _anchor_rule(text, spelling, is_restriction=True)
            for text in texts
            for spelling in roots
        )
        return tuple(dict.fromkeys([*texts, *anchored]))

    return replace(
        rules,
        deny=anchor_restrictions(rules.deny),
        ask=anchor_restrictions(rules.ask),
        allow=tuple(_anchor_rule(text, root, is_restriction=False) for text in rules.allow),
    )


def _anchor_rule(text: str, root: Path, *, is_restriction: bool) -> str:
    """Return the rule `text` with an absolute pattern, or as it is if it has no relative path."""
    rule = Rule.parse(text)
    if not (rule.subject and any(map(rule.matches_name, _PATH_RULE_NAMES))):
        return text
    pattern = rule.subject.replace("\\", "/") if is_restriction else rule.subject
    if pattern == "~" or pattern.startswith(("~/", "//")):
        return text
    if is_restriction:
        is_bare_name = "/" not in pattern.removesuffix("/**").rstrip("/")
        if is_bare_name and pattern.split("/")[0] not in (".", ".."):
            pattern = f"**/{pattern}"
    elif pattern.startswith("*") or "*" in rule.tool or _is_system_path(pattern):
        return text
    path = posixpath.normpath(posixpath.join(root.as_posix(), pattern.lstrip("/")))
    return f"{rule.tool}(/{path}{'/' * pattern.endswith('/')})"


def _is_system_path(pattern: str) -> bool:
    """Return whether `pattern` is like `/usr/**`. A leading slash may also mean the project."""
    return pattern.startswith("/") and os.path.exists(f"/{pattern.split('/')[1]}")
