"""Replaces the variables that a bash script sets to a literal, so that their uses can be analyzed.

A script can still change a variable indirectly, such as with `source`. The result is therefore
used only in the sandbox, where a script file runs without analysis anyway.
"""

import re
from collections.abc import Iterator

lazy from tree_sitter import Node

from turnkeep.workspace.syntax import parse_tree

# The value is one word that means the same with and without quotes.
_LITERAL_ASSIGNMENT = re.compile(rb"""([A-Za-z]\w*)=(["']?)([\w./+-]+)\2""")
_EXPANSION = re.compile(rb"\$(?:(\w+)|\{(\w+)\})")
_MAX_CONSTANT_COUNT = 20


def substitute_constants(source: str) -> str:
    """Return `source` with the value in place of each use of a variable that is assigned once."""
    data = source.encode()
    if b"=" not in data or b"IFS" in data or (root := parse_tree(data)).has_error:
        return source
    uses = list(_find_variable_uses(root))
    replacements: list[tuple[int, int, bytes]] = []
    for assignment, name, value in list(_find_constants(root))[:_MAX_CONSTANT_COUNT]:
        own_uses = [node for used_name, node in uses if used_name == name]
        # Any other occurrence of the name, such as in `read NAME`, may assign it.
        occurrence_count = len(re.findall(rb"(?<![\w./])(?<!\s-)%s(?![\w])" % name, data))
        if occurrence_count == len(own_uses) + 1:
            replacements += [
                (node.start_byte, node.end_byte, value)
                for node in own_uses
                if node.start_byte >= assignment.end_byte
                and (node.type != "variable_name" or value.isdigit())
            ]
    for start, end, value in sorted(replacements, reverse=True):
        padding = len(data[start:end]) - len(data[start:end].lstrip())
        data = data[: start + padding] + value + data[end:]
    return data.decode()


def _find_constants(root: Node) -> Iterator[tuple[Node, bytes, bytes]]:
    """Yield the node, name and value of each literal assignment that runs unconditionally."""
    for statement in root.children:
        if statement.next_sibling and statement.next_sibling.type == "&":
            continue
        while statement.type == "list":
            statement = statement.children[0]
        if match := _LITERAL_ASSIGNMENT.fullmatch(statement.text or b""):
            yield statement, match[1], match[3]


def _find_variable_uses(root: Node) -> Iterator[tuple[bytes, Node]]:
    """Yield the name and node of each plain expansion, and of each variable in `$((...))`."""
    stack = [(root, False)]
    while stack:
        node, is_arithmetic = stack.pop()
        if node.type in ("simple_expansion", "expansion"):
            if match := _EXPANSION.fullmatch((node.text or b"").lstrip()):
                yield match[1] or match[2], node
        elif node.type == "variable_name" and is_arithmetic:
            yield node.text or b"", node
        else:
            if node.type == "arithmetic_expansion":
                is_arithmetic = not re.search(rb"=|\+\+|--|\[", node.text or b"")
            elif node.type == "command_substitution":
                is_arithmetic = False
            stack += [(child, is_arithmetic) for child in node.named_children]
