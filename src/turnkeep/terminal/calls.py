"""One-line summaries of tool calls and their results."""

import json
from typing import Any

from turnkeep._internal.terminal_text import format_count
from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME

# The output of these tools is meant for the model, so the log hides it unless it is expanded.
QUIET_TOOLS = frozenset(
    {"read_file", "glob", "grep", "web_fetch", READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME}
)

# Maps a tool name to its display verb and the name of its primary argument.
_HEADLINES = frozendict(
    {
        "read_file": ("Read", "path"),
        "write_file": ("Write", "path"),
        "edit_file": ("Edit", "path"),
        "glob": ("Find", "pattern"),
        "grep": ("Search", "pattern"),
        "shell": ("Run", "command"),
        "web_fetch": ("Fetch", "url"),
        "!": ("!", "command"),
    }
)
_EDITABLE_ARGUMENTS = frozendict(shell="command", write_file="content", edit_file="new_string")


def get_primary_argument_name(tool: str, args: dict[str, Any]) -> str | None:
    """Return the name of the string argument that best describes the call, or None."""
    name = _HEADLINES.get(tool, ("", None))[1]
    return name if name and isinstance(args.get(name), str) else None


def get_editable_argument_name(tool: str, args: dict[str, Any]) -> str | None:
    """Return the name of the single string argument that a user would edit, or None."""
    name = _EDITABLE_ARGUMENTS.get(tool)
    return name if name and isinstance(args.get(name), str) and not args.get("more_edits") else None


def format_headline(tool: str, args: dict[str, Any]) -> tuple[str, str]:
    """Return a verb and its subject, or for other tools their name and JSON arguments."""
    if name := get_primary_argument_name(tool, args):
        return _HEADLINES[tool][0], args[name]
    return tool, json.dumps(args, ensure_ascii=False) if args else ""


def summarize_result(tool: str, output: str, diff: str) -> str:
    """Return the added and removed line counts of `diff`, or the line count of hidden output."""
    if diff:
        signs = [line[:1] for line in diff[diff.find("@@ -") :].split("\n")]
        return f"+{signs.count('+')} -{signs.count('-')}"
    return format_count(len(output.splitlines()), "line") if tool in QUIET_TOOLS else ""
