"""Deny, ask and allow rules on tool names and arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from turnkeep.errors import UsageError
from turnkeep.tools.types import Subject
lazy from turnkeep.gate.subject_patterns import SubjectPattern
lazy from turnkeep.gate.tool_patterns import TOOL_PATTERN, compile_tool_pattern, parse_tool_patterns
lazy from turnkeep.patterns import (
    Glob,
    Indexable,
    Pattern,
    Sieve,
    build_search_text,
    coerce_to_pattern,
    flatten_json,
)
lazy from turnkeep.policy.where import matches_where, may_match_where, parse_where

_RULE_PATTERN = r"(?s)([\w*.-]+)\s*(?:\((.*)\))?"
_SECOND_RULE = r"\A[^()]*\)[\s,;|]+[\w*-]+\(|:\*\s*[,|].*:\*\Z"
_INVISIBLE_CHARACTER = r"[\u200b\u2060\ufeff]"
# Claude Code's editing tools. A path that one of them may not change is closed to every edit.
_EDIT_TOOL_NAMES = frozenset({"Write", "MultiEdit", "NotebookEdit"})


class Rule:
    """Matches tool calls by name, and optionally by subject and arguments.

    Args:
        tool: A tool's name or a subject's kind. `*` matches any text, and case is ignored.
        subject: A glob for the subjects that the tool reports, such as a shell's commands. For a
            tool that reports none, it is matched against the string arguments. A glob that ends in
            ` *` or `:*` matches a prefix of whole words. In a path, `**/` matches any number of
            directories, and a final `/` or `/**` matches the directory and everything in it. In a
            deny or ask rule, `parameter:value` matches one argument.
        where: A pattern for each of some arguments, all of which must match. A string is a `Glob`.
            A mapping, or a dotted name such as `"payment.cents"`, selects nested fields.

    Raises:
        UsageError: If `tool` is not a valid name, or `subject` is empty or malformed.
    """

    def __init__(
        self, tool: str, subject: str | None = None, *, where: Mapping[str, Any] | None = None
    ) -> None:
        if not (isinstance(tool, str) and re.fullmatch(TOOL_PATTERN, tool)):
            raise UsageError(
                f"Rule.tool must be a tool name, in which * is the only wildcard, got {tool!r}."
            )
        if subject is not None:
            _validate_subject(tool, subject)
        self.tool = tool
        self.subject = None if subject == "*" else subject
        self.subject_pattern = SubjectPattern(self.subject) if self.subject else None
        self.where: dict[str, Pattern] = parse_where(where or {}, _coerce_rule_value)
        self.declared_where = dict(where or {})
        self.matches_name = compile_tool_pattern(tool)

    @classmethod
    def parse(cls, text: str) -> Rule:
        """Create a rule from its text form.

        Args:
            text: `tool` or `tool(subject)`, such as `"shell(git diff:*)"`.

        Raises:
            UsageError: If `text` has neither form.
        """
        match = re.fullmatch(_RULE_PATTERN, text.strip()) if isinstance(text, str) else None
        if match is None:
            raise UsageError(f"A rule must have the form `tool` or `tool(pattern)`, got {text!r}.")
        return cls(match[1], match[2] and match[2].strip())

    @property
    def is_blanket(self) -> bool:
        """Whether the rule matches every call of its tool."""
        return self.subject is None and not self.where

    @property
    def restricts_edited_paths(self) -> bool:
        """Whether the rule, as a deny or ask rule, also counts as an `Edit` rule."""
        return self.tool in _EDIT_TOOL_NAMES and self.subject is not None

    @property
    def patterns(self) -> list[Indexable]:
        """Patterns that every call restricted by this rule matches, to index it in a `Sieve`."""
        return [*self.where.values(), *([self.subject_pattern] if self.subject_pattern else [])]

    def permits(self, args: dict[str, Any], subject: Subject | None) -> bool:
        """Return whether this rule, as an allow rule, strictly matches `args` and `subject`."""
        if self.subject_pattern:
            is_permitted = subject is not None and self.subject_pattern.permits(subject)
        else:
            is_permitted = subject is None or not subject.guard
        return is_permitted and matches_where(self.where, args)

    def restricts(self, call: RuleTarget, name: str) -> bool:
        """Return whether this rule, as a deny or ask rule for `name`, may match `call`."""
        pattern = self.subject_pattern
        return may_match_where(self.where, call.args) and (
            pattern is None
            or pattern.restricts_subjects(call.subjects_by_name[name])
            or pattern.restricts_parameter(call.args, has_subjects=bool(call.subjects))
        )

    def __str__(self) -> str:
        subject = f"({self.subject})" if self.subject else ""
        constraints = "".join(f" {name}={pattern}" for name, pattern in self.where.items())
        return self.tool + subject + constraints


def _validate_subject(tool: str, subject: object) -> None:
    """Raise `UsageError` if `subject` is not one pattern that a rule for `tool` can match."""
    if not isinstance(subject, str):
        problem = "is not a string. Pass patterns for arguments as where="
    elif not subject.strip().removesuffix(":*").strip():
        problem = "is empty. Omit it, or use *"
    elif re.search(_SECOND_RULE, subject):
        problem = "holds several rules. Write each as its own item"
    elif match := re.search(_INVISIBLE_CHARACTER, subject):
        problem = f"contains the invisible character U+{ord(match[0]):04X}. Retype it"
    else:
        return
    raise UsageError(f"The pattern {subject!r} of the rule for {tool} {problem}.")


def _coerce_rule_value(value: Any) -> Pattern:
    """Return the pattern for a value in a rule's `where`, in which a string is a glob."""
    if isinstance(value, str):
        return Glob(value)
    for item in value if isinstance(value, list | tuple | set | frozenset) else ():
        if isinstance(item, str) and "*" in item and item != "*":
            raise UsageError(
                f"A list in where= holds exact values, so {item!r} is not a glob. "
                "Write one rule for each glob, or use OneOf for a literal *."
            )
    return coerce_to_pattern(value)


class RuleTarget:
    """A call in the form that rules match: its `tool` name, `args` and reported `subjects`."""

    def __init__(self, tool: str, args: dict[str, Any], subjects: Sequence[Subject]) -> None:
        self.tool = tool
        self.args = args
        self.subjects = subjects

    def get_subject_names(self, subject: Subject) -> list[str]:
        """Return the names that a rule's `tool` must match for the rule to apply to `subject`."""
        kind = subject.kind or self.tool
        return [kind] if subject.incidental or kind == self.tool else [self.tool, kind]

    @cached_property
    def subjects_by_name(self) -> dict[str, list[Subject]]:
        """The subjects that a rule's pattern is matched against, by the name that selects the rule.

        For a tool that reports none, these are the strings and numbers in its arguments.
        """
        if not self.subjects:
            values = flatten_json(self.args.values())
            texts = [str(value) for value in values if type(value) in (str, int, float)]
            return {self.tool: [Subject(text) for text in texts]}
        subjects: dict[str, list[Subject]] = {self.tool: []}
        for subject in self.subjects:
            for name in self.get_subject_names(subject):
                subjects.setdefault(name, []).append(subject)
        return subjects

    @cached_property
    def search_text(self) -> str:
        """The normalized arguments and subjects, from which a `Sieve` selects candidates."""
        subject_texts = [
            text for subject in self.subjects for text in (subject.text, *subject.aliases)
        ]
        names = "\n".join(self.args).casefold()
        return f"{names}\n{build_search_text([*self.args.values(), *subject_texts])}"


class _RuleList:
    """The rules of one kind (deny, ask or allow), indexed by tool name on first use."""

    def __init__(self, rules: Iterable[Rule | str] | Rule, *, is_restriction: bool) -> None:
        self._is_restriction = is_restriction
        items = [rules] if isinstance(rules, str | Rule) else rules
        self.rules = [rule if isinstance(rule, Rule) else Rule.parse(rule) for rule in items]
        self._rules_by_name: dict[str, list[Rule]] = {}
        self._sieves: dict[str, Sieve[Rule]] = {}

    def select_by_name(self, name: str) -> list[Rule]:
        """Return the rules whose `tool` matches `name`."""
        if name not in self._rules_by_name:
            self._rules_by_name[name] = [
                rule
                for rule in self.rules
                if rule.matches_name(name)
                or (self._is_restriction and name == "Edit" and rule.restricts_edited_paths)
            ]
        return self._rules_by_name[name]

    def find_restricting_rule(self, call: RuleTarget) -> Rule | None:
        """Return the first rule that may match any part of `call`, or None."""
        for name in call.subjects_by_name if call.subjects else (call.tool,):
            if (sieve := self._sieves.get(name)) is None:
                sieve = self._sieves[name] = Sieve(
                    (rule, rule.patterns) for rule in self.select_by_name(name)
                )
            for rule in sieve.candidates(call.search_text) if sieve else ():
                if rule.restricts(call, name):
                    return rule
        return None

    def permits_call(self, call: RuleTarget) -> bool:
        """Return whether the rules cover every subject of `call` that is not cleared.

        A call with no such subject needs a rule that has no subject.
        """
        if not (uncleared := [subject for subject in call.subjects if not subject.cleared]):
            return any(rule.permits(call.args, None) for rule in self.select_by_name(call.tool))
        return all(
            any(
                rule.permits(call.args, subject)
                for name in call.get_subject_names(subject)
                for rule in self.select_by_name(name)
            )
            for subject in uncleared
        )


class Rules:
    """An agent's permission rules. Deny takes precedence over ask, and ask over allow.

    Each rule is a `Rule`, or its text form such as `"shell(git diff:*)"`.

    Args:
        deny: Rules for calls that never run. A tool that is always denied is not offered.
        ask: Rules for calls that need approval.
        allow: Rules for calls that skip the tool's own default question. They never override
            `approval=`, an ask rule or taint.
        known_names: Tool names, subject kinds or globs of them that are spelled correctly, although
            an agent may lack them. Any other name in a deny or ask rule that matches no tool is
            refused if it resembles a tool's name, and logged otherwise.
    """

    def __init__(
        self,
        *,
        deny: Iterable[Rule | str] = (),
        ask: Iterable[Rule | str] = (),
        allow: Iterable[Rule | str] = (),
        known_names: Iterable[str] = (),
    ) -> None:
        self.deny = _RuleList(deny, is_restriction=True)
        self.ask = _RuleList(ask, is_restriction=True)
        self.allow = _RuleList(allow, is_restriction=False)
        self._known_names = parse_tool_patterns("Rules.known_names", known_names)

    def hides(self, tool: str) -> bool:
        """Return whether every call of `tool` is denied, in which case it is not offered."""
        return any(rule.is_blanket for rule in self.deny.select_by_name(tool))

    def is_known_name(self, name: str) -> bool:
        """Return whether `known_names` covers the tool `name` of a rule."""
        return any(compile_tool_pattern(pattern)(name) for pattern in self._known_names)


def find_unverifiable_rule(rule_sets: Sequence[Rules], call: RuleTarget) -> Rule | None:
    """Return a deny or ask rule that an opaque subject of `call` could evade, unless allowed."""
    for subject in call.subjects:
        names = call.get_subject_names(subject) if subject.opaque else []
        selections = [(rules, name) for rules in rule_sets for name in names]
        if not any(
            rule.permits(call.args, subject)
            for rules, name in selections
            for rule in rules.allow.select_by_name(name)
        ):
            for rules, name in selections:
                for rule in rules.deny.select_by_name(name) + rules.ask.select_by_name(name):
                    if rule.subject:
                        return rule
    return None
