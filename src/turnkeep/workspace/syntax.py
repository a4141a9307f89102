"""Bash parsing. Any construct that is not on an allowlist is reported as unanalyzable."""

import os
import re
import shlex
from functools import cache

from msgspec import Struct
lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

_MAX_DEPTH = 4
_MAX_PARTS = 300
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish"})
_DEFERRED_EVALUATION_BUILTINS = frozenset(
    {"alias", "trap", "coproc", "enable", "hash", "let", "mapfile", "readarray"}
)
# Programs that run a command given in their arguments.
_WRAPPERS = frozenset({
    "builtin", "chroot", "command", "doas", "env", "exec", "flock", "ionice", "nice", "nohup",
    "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs",
})  # fmt: skip
_COMMAND_LOOKUP = ["command", "-v"]
_FIND_EXEC_OPTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
_STATEMENT_NODES = frozenset({"declaration_command", "unset_command", "test_command"})
_ANALYZABLE_NODES = frozenset({
    "program", "list", "pipeline", "subshell", "compound_statement", "redirected_statement",
    "negated_command", "if_statement", "elif_clause", "else_clause", "while_statement", "do_group",
    "for_statement", "case_statement", "case_item", "command", "command_name",
    "command_substitution", "process_substitution", "file_redirect", "file_descriptor",
    "heredoc_redirect", "heredoc_start", "heredoc_body", "heredoc_content", "heredoc_end",
    "herestring_redirect", "variable_assignment", "variable_assignments", "variable_name", "word",
    "number", "special_variable_name", "string", "string_content", "raw_string", "ansi_c_string",
    "concatenation", "comment", "simple_expansion", "expansion", "brace_expression",
    "unary_expression", "binary_expression", "parenthesized_expression", "test_operator", "regex",
    "extglob_pattern",
})  # fmt: skip
_LITERAL_NODES = frozenset({"raw_string", "ansi_c_string", "comment", "heredoc_body"})
# Input that tree-sitter and bash parse differently: control characters, unusual whitespace, and a
# backslash that joins the parts of a word.
_PARSER_MISMATCH = re.compile(
    r"[\x00-\x08\x0b-\x1f\ud800-\udfff]|\S\\\n|\n\\|(?<![\w.-])\\[ \t]|\\[ \t]#"
)
_SUBSTITUTION = re.compile(r"`|\$[(\[]|\$\{\W?\w*[^\w}]")
_SIMPLE_EXPANSION = re.compile(r"\$\{#?\w+(?:(?::?[-+?]|[#%/^,])[^`$<>]*)?\}")
_HEREDOC_START = re.compile(r"""\d*<<(-?) *(['"]?)(\w+)\2(?: |$)""")
_QUOTED_HEREDOC = re.compile(
    r"""["]\$\([ \t\n]*cat *<< *(['"]?)(\w+)\1\n((?:(?!\2).*\n)*)\2\n[ \t\n]*\)["]"""
)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_ESCAPED_IN_QUOTES = re.compile(r'\\([$`"\\])')
_BRACE_EXPANSION = re.compile(r"[^{]*+\{(?>.*?(?:,|\.\.)).*\}", re.DOTALL)


class Word(Struct, frozen=True):
    """One word of a command.

    Attributes:
        source: The word as it is written.
        value: The word after quote removal, or None if only the shell can evaluate it.
        is_pattern: Whether it contains unquoted wildcards.
    """

    source: str
    value: str | None
    is_pattern: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return self.source
        return self.value if re.fullmatch(r"\S+", self.value) else shlex.quote(self.value)


class Command(Struct, frozen=True):
    """A simple command.

    Attributes:
        source: The command as it is written.
        words: The program and its arguments.
        assignments: The `NAME=value` assignments before the program.
        is_implied: Whether `words` are trailing arguments of a wrapper such as `sudo`, and so
            might be the command that the wrapper runs. The `cat` that only turns a heredoc into
            a word is implied too. An implied command needs no allow rule.
    """

    source: str
    words: list[Word]
    assignments: list[str] = []
    is_implied: bool = False

    @property
    def program(self) -> str:
        """The base name of the program, or "" if there is none or the shell computes it."""
        return os.path.basename(self.words[0].value or "") if self.words else ""


class Script(Struct):
    """The parts of a command line, including those in substitutions and `bash -c` scripts.

    Attributes:
        commands: Every simple command.
        reads: The targets of input redirects.
        writes: The targets of output redirects.
        unanalyzable: Source fragments whose effect cannot be determined without running them.
        loop_words: The words over which the `for` loops iterate, by variable name.
    """

    commands: list[Command] = []
    reads: list[Word] = []
    writes: list[Word] = []
    unanalyzable: list[str] = []
    loop_words: dict[str, list[Word]] = {}


@cache
def _load_bash_grammar() -> Language:
    return Language(tree_sitter_bash.language())


def parse_script(source: str) -> Script:
    """Return the commands, redirects and unanalyzable fragments of the bash script `source`."""
    script = Script()
    _parse_into(source, script, 0)
    return script


def parse_tree(data: bytes) -> Node:
    """Return the root of the syntax tree of the bash script `data`."""
    return Parser(_load_bash_grammar()).parse(data).root_node


def _get_node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _parse_into(source: str, script: Script, depth: int) -> None:
    """Parse `source` and add its parts to `script`. `depth` counts the enclosing scripts."""
    data = source.encode(errors="replace")
    root = parse_tree(data)
    if root.has_error or _PARSER_MISMATCH.search(source) or depth > _MAX_DEPTH:
        script.unanalyzable.append(source)
    stack = [(root, "")] if depth <= _MAX_DEPTH else []
    while stack:
        if len(script.commands) + len(script.unanalyzable) > _MAX_PARTS:
            script.unanalyzable.append(source)
            return
        node, parent_type = stack.pop()
        node_type = node.type
        if node_type == "string" and _parse_heredoc_text(node) is not None:
            script.commands.append(Command("cat", [Word("cat", "cat")], is_implied=True))
            continue
        if node_type == "command":
            _add_command(_parse_command(node), script, depth)
        elif node_type == "file_redirect":
            _add_redirect(node, script)
        elif node_type == "for_statement":
            for variable in node.children_by_field_name("variable"):
                loop_words = script.loop_words.setdefault(_get_node_text(variable), [])
                loop_words += map(_parse_word, node.children_by_field_name("value"))
        elif node_type in _STATEMENT_NODES or (
            node_type == "variable_assignment" and parent_type != "command"
        ):
            words = [Word(part, part) for part in _get_node_text(node).split()]
            script.commands.append(
                Command(_get_node_text(node), words if node_type in _STATEMENT_NODES else [])
            )
        if not _is_analyzable(node) or (
            node_type == "heredoc_redirect" and not _is_heredoc_unambiguous(node, data)
        ):
            script.unanalyzable.append(_get_node_text(node))
        stack += [(child, node_type) for child in reversed(node.named_children)]


def _is_heredoc_unambiguous(heredoc: Node, data: bytes) -> bool:
    """Return whether bash ends `heredoc` where the parser does, and runs nothing in its body.

    Bash ends it at the first line that is only the delimiter. `data` is the whole script.
    """
    first, *rest = _get_node_text(heredoc).split("\n")
    start = _HEREDOC_START.match(first)
    if start is None or data[heredoc.end_byte : heredoc.end_byte + 1] not in b"\n":
        return False
    delimiter_matches = [(line.lstrip("\t") if start[1] else line) == start[3] for line in rest]
    body = "" if start[2] else "\n".join(rest)
    return (
        delimiter_matches[-1:] == [True]
        and not any(delimiter_matches[:-1])
        and not _has_substitution(body)
    )


def _is_analyzable(node: Node) -> bool:
    """Return whether `node` is a construct that runs no code beyond that of its child nodes."""
    match node.type:
        case "expansion":  # Other forms can evaluate a variable as code.
            return bool(_SIMPLE_EXPANSION.fullmatch(_get_node_text(node).lstrip()))
        case "test_command":
            return not re.search(
                r"\A\(\(|\A\[\[.*\s-(?:eq|ne|lt|le|gt|ge)\s|-v\s", _get_node_text(node)
            )
        case "arithmetic_expansion":
            return bool(re.fullmatch(r"\s*\$\(\([\d ()*/%+-]*", _get_node_text(node)))
        case "compound_statement":
            return not _get_node_text(node).startswith("((")
        case "for_statement":  # `for PATH in` changes which program a name refers to.
            return not any(
                _get_node_text(name).isupper() for name in node.children_by_field_name("variable")
            )
        case "command_substitution":
            return not (_get_node_text(node).startswith("`") and "\\" in _get_node_text(node))
        case "heredoc_redirect":
            return not node.children_by_field_name("argument")
        case node_type if node_type in _ANALYZABLE_NODES or node_type in _STATEMENT_NODES:
            return (
                bool(node.child_count)
                or node_type in _LITERAL_NODES
                or not _has_substitution(_get_node_text(node))
            )
    return False


def _has_substitution(text: str) -> bool:
    """Return whether `text` has an unescaped substitution or expansion that could run code."""
    return bool(_SUBSTITUTION.search(_ESCAPED.sub("", text)))


def _parse_heredoc_text(node: Node) -> str | None:
    """Return the value of `node` if it is `"$(cat <<'EOF' ... EOF)"` with literal text, or None."""
    match = _QUOTED_HEREDOC.fullmatch(_get_node_text(node))
    if match is None or (not match[1] and re.search(r"[$`\\]", match[3])):
        return None
    return match[3].rstrip("\n")


def _parse_word(node: Node) -> Word:
    """Return the `Word` for `node`, with a value only if that needs no shell expansion."""
    source = _get_node_text(node)
    match node.type:
        case "word" | "number":
            unescaped = _ESCAPED.sub("", source)
            if "$" in unescaped or _BRACE_EXPANSION.match(unescaped):
                return Word(source, None)
            return Word(source, _ESCAPED.sub(r"\1", source), bool(re.search(r"[*?\[]", unescaped)))
        case "raw_string":
            return Word(source, source[1:-1])
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return Word(source, _ESCAPED_IN_QUOTES.sub(r"\1", source[1:-1]))
        case "string":
            return Word(source, _parse_heredoc_text(node))
        case "command_name" | "concatenation":
            word_parts = [_parse_word(child) for child in node.children]
            unescaped = "".join(
                _get_node_text(child) for child in node.children if child.type == "word"
            )
            if not _BRACE_EXPANSION.match(unescaped) and all(
                part.value is not None for part in word_parts
            ):
                value = "".join(part.value or "" for part in word_parts)
                return Word(source, value, any(part.is_pattern for part in word_parts))
        case "==" | "=~":
            return Word(source, source)
    return Word(source, None)


def _parse_command(node: Node) -> Command:
    """Return the `Command` for a syntax `node` of type `command`."""
    parts = node.children_by_field_name("name") + node.children_by_field_name("argument")
    assignments = [
        _get_node_text(child) for child in node.children if child.type == "variable_assignment"
    ]
    return Command(_get_node_text(node), [_parse_word(part) for part in parts], assignments)


def _add_command(command: Command, script: Script, depth: int) -> None:
    """Add `command` to `script`, with any command that it runs as a shell, wrapper or `find`."""
    script.commands.append(command)
    words = command.words
    program = command.program
    values = [word.value for word in words[1:]]
    if not words:
        return
    if (
        words[0].value is None
        or (words[0].is_pattern and program != "[")
        or program in _DEFERRED_EVALUATION_BUILTINS
    ):
        script.unanalyzable += [command.source] * (not command.is_implied)
    elif program == "eval" or program in _SHELLS:
        if (inner_script := _extract_inner_script(program, values)) is None:
            script.unanalyzable.append(command.source)
        else:
            _parse_into(inner_script, script, depth + 1)
    elif program == "printf" and any((value or "").startswith("-v") for value in values[:1]):
        script.unanalyzable.append(command.source)
    elif (
        program in _WRAPPERS
        and not command.is_implied
        and [program, *values[:1]] != _COMMAND_LOOKUP
    ):
        if None in values[:3] or any(re.match("-S|--split", value or "") for value in values[:3]):
            script.unanalyzable.append(command.source)
        for start in range(1, min(len(words), 12)):
            implied = Command(command.source, words[start:], is_implied=True)
            _add_command(implied, script, depth)
            if implied.program == "eval":  # Its script includes all the remaining words.
                break
    elif program == "find":
        for start in [
            index + 2 for index, value in enumerate(values) if value in _FIND_EXEC_OPTIONS
        ][:12]:
            if depth < _MAX_DEPTH:
                inner_words = words[start:]
                exec_command = Command(" ".join(map(str, inner_words)), inner_words)
                _add_command(exec_command, script, _MAX_DEPTH)


def _extract_inner_script(program: str, values: list[str | None]) -> str | None:
    """Return the script that `program`, a shell or `eval`, runs when given the arguments `values`.

    The result is "" if it runs a script file, and None if the script cannot be determined.
    """
    if program == "eval":
        return None if None in values else " ".join(map(str, values))
    for index, value in enumerate(values):
        if value is None or value in ("-s", "-", "/dev/stdin"):
            return None
        if re.fullmatch(r"-[a-z]*c[a-z]*", value):
            inner_script = values[index + 1] if index + 1 < len(values) else None
            return (
                None
                if inner_script is None or inner_script.startswith(("-", "+"))
                else inner_script
            )
    is_file = bool(values) and not str(values[0]).startswith(("-", "+"))
    return "" if is_file or values == ["--version"] else None


def _add_redirect(node: Node, script: Script) -> None:
    """Add the file that the redirect `node` opens to `script.reads` or `script.writes`."""
    operator = next((child.type for child in node.children if not child.is_named), "")
    targets = node.children_by_field_name("destination")
    if len(targets) > 1:  # Further targets are really arguments, which rules would not see.
        script.unanalyzable.append(_get_node_text(node))
    for target in targets[:1]:
        word = _parse_word(target)
        is_descriptor = operator.endswith("&") and re.fullmatch(r"\d+|-", word.source)
        if not is_descriptor and target.type != "process_substitution":
            (script.reads if operator == "<" else script.writes).append(word)
