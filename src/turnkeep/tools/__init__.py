"""Tool definitions, and the values that tools receive and return."""

from turnkeep.tools.definition import Tool, ToolOptions, tool
from turnkeep.tools.toolset import Toolset
from turnkeep.tools.types import Assessment, Reconciled, Subject, ToolContext, ToolOutput
lazy from turnkeep.tools.approval import Approval
lazy from turnkeep.tools.deferred import Deferred, Sleep
lazy from turnkeep.tools.waiting_tools import ask_user, sleep
lazy from turnkeep.tools.web_search import WebSearch

__all__ = [
    "Approval",
    "Assessment",
    "Deferred",
    "Reconciled",
    "Sleep",
    "Subject",
    "Tool",
    "ToolContext",
    "ToolOptions",
    "ToolOutput",
    "Toolset",
    "WebSearch",
    "ask_user",
    "sleep",
    "tool",
]
