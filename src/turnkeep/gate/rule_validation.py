"""Refuses a rule whose arguments or pattern cannot match any call of the tools that it names."""

import re
from collections.abc import Sequence
from typing import Any

from turnkeep._internal.spelling import find_intended_name
from turnkeep.errors import UsageError
from turnkeep.gate.rules import Rule
from turnkeep.gate.subject_patterns import SubjectPattern
from turnkeep.gate.types import AnyTool
from turnkeep.patterns import Anything, Between, Glob, OneOf, Pattern
from turnkeep.tools.parameters import SignatureParameters
from turnkeep.tools.schema_fields import Schema, list_alternatives, resolve_field
from turnkeep.tools.types import Subject

WORKSPACE_SUBJECT_KINDS = frozendict(
    shell=("Bash", "Read", "Edit"),
    read_file=("Read",),
    write_file=("Write", "Edit", "Read"),
    edit_file=("Edit", "Read"),
    glob=("Glob", "Read"),
    grep=("Grep", "Read"),
    web_fetch=("WebFetch",),
)
"""The subject kinds that each workspace tool reports."""

# The workspace tools report these parameters as subjects, after parsing or resolving them.
_SUBJECT_PARAMETERS = frozenset({"command", "path", "file_path", "notebook_path", "url"})
_PARAMETERS_BY_PROTOCOL_NAME = frozendict(dangerouslyDisableSandbox="unsandboxed")
_NUMBER_GLOB = r"(?:[-.*?\s'\"]|\d(?!-\d)|(?<=\d)[eE][+-]?|\[[!^]?[-\d]+\]|\{[-\d.,*? ]+\})+"
_COMPARISON = r"\A\s*(?:[<>]=?|[!=]=)\s*-?\d"
_ALTERNATIVES = r"\(?[\w.-]+(?:\|[\w.-]+)+\)?"
# `a, b` or `*.a, *.b`. With wildcards only at both ends, as in `*a, b*`, the comma is literal.
_COMMA_SEPARATED_VALUES = r"(?!\*[^*]*\*\Z)[^\s,{}]*[^\s,{}\d][^\s,{}]*(?: ?, ?[^\s,{}]+)+"


def is_workspace_tool(tool: AnyTool) -> bool:
    return tool.name in WORKSPACE_SUBJECT_KINDS and tool.assess is not None


def validate_rule(rule: Rule, tools: Sequence[AnyTool], *, is_restriction: bool) -> None:
    """Raise `UsageError` if `rule` cannot match a call of `tools`, all of which its name selects.

    Of an allow rule, only the names in `where` are checked: one that matches nothing is harmless.
    """
    for path, pattern in rule.where.items():
        schemas = _resolve_argument(rule, path, tools, must_exist="*" not in rule.tool)
        if is_restriction:
            _validate_values(rule, path, pattern, schemas)
            _reject_unreadable_value(rule, pattern, schemas, tools)
            if type(pattern) is Glob:
                _reject_expression(rule, pattern.pattern)
    if not (is_restriction and rule.subject and rule.subject_pattern):
        return
    subject_pattern = rule.subject_pattern
    has_workspace_tools = all(map(is_workspace_tool, tools))
    if has_workspace_tools and (
        problem := _find_workspace_problem(rule.subject, subject_pattern, tools)
    ):
        raise UsageError(f"The rule {rule} cannot be enforced: {problem}")
    has_subjects = any(tool.assess for tool in tools)
    if not has_subjects:
        _validate_argument_pattern(rule, rule.subject, subject_pattern, tools)
    if subject_pattern.parameter:
        name, value = subject_pattern.parameter
        if not (has_subjects and value == "*"):
            may_be_text = has_subjects or value.split()[0] == "*" or "*" in rule.tool
            schemas = _resolve_argument(rule, name, tools, must_exist=not may_be_text)
            _validate_values(rule, name, Glob(value), schemas)
            _reject_unreadable_value(rule, Glob(value), schemas, tools)


def _validate_argument_pattern(
    rule: Rule, glob: str, pattern: SubjectPattern, tools: Sequence[AnyTool]
) -> None:
    """Raise `UsageError` if `glob`, which is matched against arguments, is in another syntax."""
    roots = [tool.parameters.schema for tool in tools]
    names = "|".join(re.escape(name) for root in roots for name in root["properties"]) or "(?!)"
    name = rf"(?i:{names})(?:\.\w+)*"
    where = f"Rule({rule.tool!r}, where={{...}})"
    if re.match(rf"""{name}\s*(?:[=<>]|!=|:\Z)|\{{?\s*["']{name}["']\s*:""", glob):
        problem = (
            f"Write {rule.tool}(parameter:value), or {where} with Between for a range. "
            "To match this text in any argument, start it with *."
        )
    elif pattern.parameter and re.search(rf"[\s,;&]{name}\s*:", pattern.parameter[1]):
        problem = f"It names several arguments. Write {where}."
    elif pattern.parameter and re.fullmatch(
        r"!\w.*|[\[(]?[^\W\d][\w-]*(?:, ?[\w-]+)+[\])]?", pattern.parameter[1]
    ):
        problem = f"A glob has no negation, and its alternatives are {{a,b}}. Or write {where}."
    elif not pattern.parameter and re.fullmatch(_COMMA_SEPARATED_VALUES, glob):
        problem = (
            f"Write alternatives as {{a,b}}. For several arguments, or a literal comma, "
            f"write {where}."
        )
    elif pattern.parameter or "*" in rule.tool or _may_match_arguments(pattern, tools):
        _reject_expression(rule, pattern.parameter[1] if pattern.parameter else glob)
        return
    else:
        problem = f"No argument of {rule.tool} can have that value."
        if any(_describe_unreadable_value(_list_argument_schemas(tool), [tool]) for tool in tools):
            problem += " Test a secret or bytes in an approval= function."
    raise UsageError(f"The rule {rule} never matches. {problem}")


def _list_argument_schemas(tool: AnyTool) -> list[Schema]:
    """Return the schemas of the values that the arguments of `tool` admit."""
    root = tool.parameters.schema
    return list_alternatives({"anyOf": list(root["properties"].values())}, root)


def _may_match_arguments(pattern: SubjectPattern, tools: Sequence[AnyTool]) -> bool:
    """Return whether `pattern` may match the projection of an argument of one of `tools`."""
    for tool in tools:
        root = tool.parameters.schema
        if root.get("additionalProperties") is not False:
            return True
        for field_schema in root["properties"].values():
            schemas = list_alternatives(field_schema, root)
            for schema in () if _describe_unreadable_value(schemas, [tool]) else schemas:
                if "enum" in schema:
                    subjects = [Subject(str(choice)) for choice in schema["enum"]]
                    if pattern.restricts_subjects(subjects):
                        return True
                elif schema.get("type") not in ("boolean", "null"):
                    return True
    return False


def _reject_expression(rule: Rule, glob: str) -> None:
    """Raise `UsageError` if `glob` is a comparison or a regular expression."""
    if re.search(_COMPARISON, glob):
        remedy = "For a range of numbers, use Between(low, high) in where=."
    elif re.fullmatch(_ALTERNATIVES, glob) or re.match(r"\^[\w(\[/]", glob):
        remedy = "Write * for any text and {a,b} for alternatives."
    else:
        return
    raise UsageError(
        f"The rule {rule} never matches, because {glob!r} is read as a glob. {remedy} "
        "To match exactly this text, use OneOf."
    )


def _resolve_argument(
    rule: Rule, path: str, tools: Sequence[AnyTool], *, must_exist: bool
) -> list[Schema]:
    """Return the schemas of the argument at `path` in `tools`.

    Raises:
        UsageError: No tool has it, and either `must_exist` is set or `path` is misspelled.
    """
    schemas: list[Schema] = []
    declared_paths: dict[str, None] = {}
    for tool in tools:
        root = tool.parameters.schema
        tool_schemas, paths = resolve_field(path, root, root)
        schemas += tool_schemas
        declared_paths |= dict.fromkeys(paths)
    if schemas:
        return schemas
    intended = find_intended_name(path, declared_paths)
    if _PARAMETERS_BY_PROTOCOL_NAME.get(path) in declared_paths:
        intended = _PARAMETERS_BY_PROTOCOL_NAME[path]
    if intended or must_exist:
        suggestion = f"Did you mean {intended!r}? " if intended else ""
        remedy = (
            "" if path in rule.where else " To match this text in any argument, start it with *."
        )
        raise UsageError(
            f"The rule {rule} names the argument {path!r}, which {rule.tool} lacks. {suggestion}"
            f"Its arguments are: {', '.join(declared_paths) or 'none'}.{remedy}"
        )
    return []


def _validate_values(rule: Rule, path: str, pattern: Pattern, schemas: list[Schema]) -> None:
    """Raise `UsageError` if `pattern`, or a value that it lists, matches nothing in `schemas`."""
    if "*" in path.split("."):
        raise UsageError(
            f"The rule {rule} never matches, because * in the path {path!r} is not a wildcard. "
            "Name the list or mapping itself, which tests each of its values."
        )
    if type(pattern) is OneOf and any(schema.get("type") == "number" for schema in schemas):
        for value in pattern.values:  # The schema of a decimal also admits text.
            _reject_expression(rule, str(value))
    choices: list[Any] = []
    is_numeric = False
    for schema in schemas:
        if "enum" in schema or "const" in schema:
            choices += schema.get("enum", [schema.get("const")])
        elif schema.get("type") in ("boolean", "null"):
            choices += [True, False] if schema["type"] == "boolean" else [None]
        elif schema.get("type") in ("integer", "number") or schema.get("format") == "decimal":
            is_numeric = True
        else:
            return
    parts = [OneOf((value,)) for value in pattern.values] if type(pattern) is OneOf else [pattern]
    for part in parts if schemas else ():
        if is_numeric:
            if not (_may_match_number(part) or any(map(part.may_match, choices))):
                raise UsageError(
                    f"The rule {rule} never matches: {path} is a number. For a range, write "
                    f"Rule({rule.tool!r}, where={{{path!r}: Between(low, high)}})."
                )
        elif part != OneOf((None,)) and not any(map(part.may_match, choices)):
            raise UsageError(
                f"The rule {rule} names a value that {path} cannot have. "
                f"Its values are: {', '.join(map(repr, choices))}."
            )


def _may_match_number(pattern: Pattern) -> bool:
    """Return whether `pattern`, in which a `OneOf` has one value, may match a number."""
    if type(pattern) is OneOf:
        if type(text := pattern.values[0]) is not str:
            return True
    elif type(pattern) is Glob:
        text = pattern.pattern
    else:
        return type(pattern) in (Anything, Between)
    return ".." not in text and bool(re.fullmatch(_NUMBER_GLOB, text))


def _describe_unreadable_value(schemas: list[Schema], tools: Sequence[AnyTool]) -> str | None:
    """Return why rules cannot read an argument of `tools` that has `schemas`, or None."""
    if not all(isinstance(tool.parameters, SignatureParameters) for tool in tools):
        return None
    if any(schema.get("writeOnly") for schema in schemas):
        return "a secret argument, which rules see masked"
    if any(schema.get("contentEncoding") == "base64" for schema in schemas):
        return "a bytes argument, which rules see as base64"
    return None


def _reject_unreadable_value(
    rule: Rule, pattern: Pattern, schemas: list[Schema], tools: Sequence[AnyTool]
) -> None:
    """Raise `UsageError` if `pattern` tests a value that rules see masked or encoded."""
    description = _describe_unreadable_value(schemas, tools)
    if description and pattern not in (Anything(), Glob("*"), OneOf((None,))):
        raise UsageError(
            f"A rule for {rule.tool} tests {description}. Test it in an approval= function."
        )


def _find_workspace_problem(
    glob: str, pattern: SubjectPattern, tools: Sequence[AnyTool]
) -> str | None:
    """Return why the workspace `tools` report no subject as `glob` means it, or None."""
    names = {tool.name for tool in tools}
    if pattern.parameter:
        name, value = pattern.parameter
        if name in _SUBJECT_PARAMETERS and value != "*":
            return f"write the pattern without '{name}:'."
        if (name, value) == ("unsandboxed", "*"):
            return "write unsandboxed:true."
    if names == {"web_fetch"}:
        if pattern.domain is None:
            is_valid = glob.lower().startswith(("*", "http:", "https:", "http*"))
        else:
            is_valid = bool(
                re.fullmatch(
                    r"[\w*?\[\]-][\w*?.\[\]-]*|[\da-f]*:[\da-f]*:[\da-f:]*", pattern.domain
                )
            )
        return (
            None
            if is_valid
            else (
                "write one host, as in domain:example.com or domain:*.example.com, "
                "or a URL with its scheme."
            )
        )
    if names == {"shell"}:
        return None
    if glob.startswith("!"):
        return "a path pattern cannot be negated. Narrow the other rules instead."
    if re.match(r"\$\{?\w+\}?[/\\]|%\w+%", glob):
        return "variables are not expanded. Start the path with ~/, // or ./."
    if "[[:" in glob:
        return "write a character class as a range, such as [0-9]."
    if re.search(r"\*[^{}]*(?:, |\|)|(?:, |\|)[^{}]*\*", re.sub(r"\{.*\}|\\.", "", glob)):
        return "write one rule for each path."
    return None
