"""The names under which the model calls the built-in tools."""

DELEGATE_TOOL_NAME = "__delegate_to"
HANDOFF_TOOL_NAME = "__handoff_to"
READ_RESULT_TOOL_NAME = "__read_result"
SEARCH_TOOL_NAME = "__search_tools"
SLEEP_TOOL_NAME = "__sleep_until"
