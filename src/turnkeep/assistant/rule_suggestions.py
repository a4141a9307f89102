"""The allow rules that a dialog may offer, so that calls like a pending one stop asking."""

import re
from contextlib import suppress

from turnkeep.assistant.agent import Assistant
from turnkeep.decisions import PendingApproval
from turnkeep.gate.rules import Rules, RuleTarget
from turnkeep.tools.types import Assessment
from turnkeep.workspace.git_commands import CHECKED_SUBCOMMANDS, list_configured_programs

EDIT_RULE = "Edit"
_COMMIT_PREFIXES = ("git add", "git commit")
_HOOK_COMMAND = re.compile(r"git hook run ([a-z-]+)")
_PLAIN_WORD = re.compile(r"[A-Za-z][\w-]*(?:\.\d+)?")
# A prefix of these programs would allow any code, any deletion or any request.
_UNBOUNDED_PROGRAM = re.compile(
    r"(?:ba|da|z|k|fi)?sh|python[\d.]*|node|deno|bun|ruby|perl|php|[gm]?awk|sed|eval|source|exec"
    r"|env|sudo|doas|command|builtin|time|timeout|nice|nohup|xargs|watch|find|rm|dd|chmod|chown"
    r"|curl|wget|ssh|nc|npx|uvx|docker|podman|bunx|pipx|nodejs|tsx|ts-node|pypy[\d.]*|ipython"
    r"|lua|Rscript|julia|pwsh|su|pkexec|chroot|flock|ionice|setsid|stdbuf|shred|truncate|unlink"
    r"|rsync|scp|sftp|socat|ncat"
)
_SUBCOMMAND_PROGRAMS = frozenset({
    "cargo", "dotnet", "gh", "git", "go", "gradle", "just", "kubectl", "make", "mvn", "npm", "pip",
    "pnpm", "poetry", "uv", "yarn",
})  # fmt: skip


def suggest_allow_rules(assistant: Assistant, question: PendingApproval) -> tuple[str, ...]:
    """Return the rules that would let the call in `question` run without it, or none.

    There are none if it asks for another reason too, such as taint, a secret file or a git filter.
    """
    tool = next((tool for tool in assistant.workspace.tools if tool.name == question.tool), None)
    if set(question.causes) != {"tool"} or not (tool and tool.assess):
        return ()
    assessment = tool.assess(question.args)
    assert isinstance(assessment, Assessment)

    def is_allowed(rules: tuple[str, ...], target: RuleTarget) -> bool:
        return Rules(allow=[*assistant.allow_rules, *rules]).allow.permits_call(target)

    rules: tuple[str, ...] = (EDIT_RULE,) * (tool.name in ("edit_file", "write_file"))
    is_sandboxed = assistant.workspace.sandboxed
    if tool.name == "shell" and (question.args.get("unsandboxed") or not is_sandboxed):
        commands = [
            subject.text
            for subject in assessment.subjects
            if subject.kind == "Bash"
            and not subject.cleared
            and not is_allowed((), RuleTarget(tool.name, question.args, [subject]))
        ]
        prefixes = [_find_prefix(text.split(" "), has_sandbox=is_sandboxed) for text in commands]
        if not set(_COMMIT_PREFIXES).isdisjoint(prefixes):  # A commit takes both, and its hooks.
            prefixes[:0] = _COMMIT_PREFIXES
            if is_sandboxed:
                with suppress(OSError):
                    commands += list_configured_programs(assistant.workspace.root, "commit")
        rules = (
            *(f"Bash({prefix}:*)" for prefix in dict.fromkeys(prefixes) if prefix),
            *(f"Bash({text})" for text in dict.fromkeys(commands) if _HOOK_COMMAND.fullmatch(text)),
        )
    call = RuleTarget(tool.name, question.args, assessment.subjects)
    return rules if rules and is_allowed(rules, call) else ()


def _find_prefix(words: list[str], *, has_sandbox: bool) -> str:
    """Return the leading `words` that name what the command does, or "" if none is safe to offer.

    With `has_sandbox`, only local git qualifies: other programs run the files that the model edits.
    """
    if words[0] == "git" or has_sandbox:
        is_checked = words[0] == "git" and not CHECKED_SUBCOMMANDS.isdisjoint(words[1:2])
        return " ".join(words[:2]) if is_checked else ""
    if words[0].startswith("python") and words[1:2] == ["-m"] and words[2:]:
        length = 3
    elif words[0] in _SUBCOMMAND_PROGRAMS:
        length = 3 if words[0] == "gh" or words[1:2] in (["run"], ["exec"]) else 2
    else:
        length = 1
    names = [word for word in words[:length] if word != "-m"]
    is_bounded = len(words) >= length and not _UNBOUNDED_PROGRAM.fullmatch(names[-1])
    return " ".join(words[:length]) if is_bounded and all(map(_PLAIN_WORD.fullmatch, names)) else ""


def list_hook_names(rules: tuple[str, ...]) -> list[str]:
    """Return the names of the git hooks that the suggested `rules` allow."""
    return _HOOK_COMMAND.findall(" ".join(rules))


def describe_rules(rules: tuple[str, ...]) -> str:
    """Return what the suggested `rules` allow, as the object of a sentence."""
    if rules == (EDIT_RULE,):
        return "all edits"
    names = [rule[len("Bash(") : -len(":*)")] for rule in rules if rule.endswith(":*)")]
    return ", ".join(names + ["git hooks"] * bool(list_hook_names(rules)))
