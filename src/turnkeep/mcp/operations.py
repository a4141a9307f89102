"""The requests that an MCP server's tools send: a tool call, and listing and reading resources."""

from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from turnkeep._internal.json_codec import encode_json_text
from turnkeep.errors import ToolError
from turnkeep.mcp.content import convert_tool_result
from turnkeep.tools.types import ToolOutput

LIST_RESOURCES_TOOL = types.Tool(
    name="list_resources",
    description="List this server's resources, such as files and records, and its URI templates.",
    input_schema={
        "type": "object",
        "properties": {"cursor": {"type": "string", "description": "A listing's next_cursor."}},
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=True),
)
READ_RESOURCE_TOOL = types.Tool(
    name="read_resource",
    description="Read one of this server's resources by its URI.",
    input_schema={
        "type": "object",
        "properties": {"uri": {"type": "string"}},
        "required": ["uri"],
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=True),
)
RESOURCE_TOOLS = (LIST_RESOURCES_TOOL, READ_RESOURCE_TOOL)

_LISTED_FIELDS = {"uri", "uri_template", "name", "title", "description", "mime_type", "size"}


def is_resource_tool(definition: types.Tool) -> bool:
    """Return whether `definition` is one of `RESOURCE_TOOLS`, and not a tool of the server."""
    return any(definition is tool for tool in RESOURCE_TOOLS)


async def invoke_tool(
    definition: types.Tool,
    args: dict[str, Any],
    on_progress: Callable[[str], None],
    client: Client,
    **continuation: Any,
) -> ToolOutput:
    """Send the request for a call of `definition`, and pass its progress to `on_progress`.

    `continuation` holds the `input_responses` and `request_state` of a repeated request.
    """
    if continuation and client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        # An earlier revision has no such parameters, so the server would run the call again.
        raise ToolError("The protocol revision has changed since the server asked for input.")
    if definition is LIST_RESOURCES_TOOL:
        return ToolOutput(encode_json_text(await list_resources(client, args.get("cursor"))))
    if definition is READ_RESOURCE_TOOL:
        contents = (await client.read_resource(args["uri"], **continuation)).contents
        blocks: list[types.ContentBlock] = [
            types.EmbeddedResource(resource=resource) for resource in contents
        ]
        return convert_tool_result(types.CallToolResult(content=blocks))

    async def report_progress(progress: float, total: float | None, message: Any) -> None:
        fraction = f"{progress:g}" + (f" of {total:g}" if total else "")
        on_progress(f"{message or fraction}\n")

    result = await client.call_tool(
        definition.name, args, progress_callback=report_progress, **continuation
    )
    return convert_tool_result(result)


async def list_resources(client: Client, cursor: str | None = None) -> dict[str, Any]:
    """Return the page of resources at `cursor`, with the templates if it is the first page.

    Empty members are omitted, so a server that has neither gives `{}`.
    """
    page = await _request_if_supported(client.list_resources(cursor=cursor or None))
    templates = None if cursor else await _request_if_supported(client.list_resource_templates())
    listing = {
        "resources": page and [_describe_resource(item) for item in page.resources],
        "templates": templates and list(map(_describe_resource, templates.resource_templates)),
        "next_cursor": page and page.next_cursor,
    }
    return {name: value for name, value in listing.items() if value}


def _describe_resource(resource: types.Resource | types.ResourceTemplate) -> dict[str, Any]:
    return resource.model_dump(mode="json", include=_LISTED_FIELDS, exclude_none=True)


async def _request_if_supported[T](request: Awaitable[T]) -> T | None:
    """Return the result of `request`, or None if the server does not implement its method."""
    try:
        return await request
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return None
