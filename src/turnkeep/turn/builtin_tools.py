"""`BuiltinTool`, and the built-in tools that page through results and search for tools."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME
from turnkeep.gate import tool_lookup
from turnkeep.gate.types import ResolvedCall
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.state import CallState
from turnkeep.tools.definition import Tool
from turnkeep.tools.json_schema_adapter import BuiltinSchema
from turnkeep.turn.context import TurnContext
from turnkeep.turn.tool_results import get_result_char_limit

MAX_PAGE_CHARS = 20_000

type BuiltinToolHandler = Callable[[TurnContext, CallState, ResolvedCall], Awaitable[None]]


def _placeholder_body() -> None:
    raise NotImplementedError("A built-in tool has no body: the agent loop calls its handler.")


class BuiltinTool(Tool[..., None]):
    """A tool that the loop executes with the turn's context. It passes the gate like any other.

    Args:
        properties: The JSON Schema of each parameter, by name.
        required: The names of the required parameters.
        handler: Records the call's result, or leaves the call open while a child turn is paused.
    """

    def __init__(
        self,
        name: str,
        description: str,
        properties: dict[str, Any],
        required: list[str],
        handler: BuiltinToolHandler,
        *,
        parallel: bool = True,
    ) -> None:
        schema = BuiltinSchema(properties=properties, required=required, additionalProperties=False)
        super().__init__(
            _placeholder_body,
            name=name,
            description=description,
            schema=schema,
            effect="read",
            needs=(),
            parallel=parallel,
        )
        self.handler = handler


def format_agent_list(descriptions: Mapping[str, str]) -> str:
    """Return a bulleted list of agent names and their `descriptions`, for a tool description."""
    return "\n".join(f"- {name}: {text}".removesuffix(": ") for name, text in descriptions.items())


async def _read_result_page(ctx: TurnContext, call_state: CallState, call: ResolvedCall) -> None:
    """Record one page of an earlier call's full result as the result of `call`.

    The page fits the result limit, so it is never truncated. Its source has already passed through
    hooks and redaction.
    """
    call_id = call.args["call_id"]
    offset = int(call.args.get("offset", 0))
    if (full_result := ctx.branch.results.get(call_id)) is None:
        error_message = f"Error: There is no result of a call {call_id!r}."
        return ctx.writer.record_result(
            call_state, ToolFinished(call_state.call.id, "failed", error_message)
        )
    length = min(
        int(call.args.get("length", MAX_PAGE_CHARS)), MAX_PAGE_CHARS, get_result_char_limit(ctx)
    )
    page = full_result.content[offset : offset + length]
    text = f"[characters {offset} to {offset + len(page)} of {len(full_result.content)}]\n{page}"
    media = () if offset else full_result.media
    return ctx.writer.record_result(
        call_state, ToolFinished(call_state.call.id, "ran", text, media=media)
    )


async def _search_tools(ctx: TurnContext, call_state: CallState, call: ResolvedCall) -> None:
    """Reveal the unadvertised tools that best match the query in `call`, and record their names."""
    tool_names = tool_lookup.find_closest_tools(
        call.args["query"], tool_lookup.list_hidden_tools(ctx)
    )
    text = f"Now available: {', '.join(tool_names)}." if tool_names else "No further tool matches."
    ctx.writer.record_result(
        call_state, ToolFinished(call_state.call.id, "ran", text, revealed=tool_names)
    )


DEFAULT_BUILTIN_TOOLS = (
    BuiltinTool(
        SEARCH_TOOL_NAME,
        "Find more tools, by a few words on what you need to do. Matches become available.",
        {"query": {"type": "string"}},
        ["query"],
        _search_tools,
    ),
    BuiltinTool(
        READ_RESULT_TOOL_NAME,
        "Read part of an earlier tool result that was cut or removed, counted in characters.",
        {
            "call_id": {"type": "string"},
            "offset": {"type": "integer", "minimum": 0},
            "length": {"type": "integer", "minimum": 1},
        },
        ["call_id"],
        _read_result_page,
    ),
)
