"""Remove from a request the one input for which the provider refused all of it.

Each remedy is a recorded break in the request prefix, and applies only once to an input, so a
request is repeated a bounded number of times.
"""

import logging
import re
from collections.abc import Callable

from msgspec.structs import replace

from turnkeep import events
from turnkeep._internal import secret_registry
from turnkeep.errors import ModelError
from turnkeep.journal.records import Compacted, Configured
from turnkeep.messages import Part, Reasoning, Text, WebSearchCall, WebSearchResult
from turnkeep.turn import compaction
from turnkeep.turn.attachments import list_attachments, remove_attachments, select_by_size
from turnkeep.turn.context import TurnContext
from turnkeep.turn.known_refusals import add_refusal

log = logging.getLogger("turnkeep")

_MEDIA_CAUSE = "The provider refused a file"
_MEDIA_PATTERN = (
    r"(?<![a-z])(images?|pdf|media|mime|mimetype|audio|video|multimodal|vision)(?![a-z])"
    r"|\.document\b|document has no|inline_?data|file_data|(uploaded|invalid|corrupted) file"
)
_UNSPECIFIC_PATTERN = (
    r"invalid argument|bad request|provider returned error|no error message"
    r"|(could not|unable to|failed to) (be )?(process|load|decode)"
)
_TOOL_NAME_PATTERN = r"schema for (?:function|tool) ['\"`]([\w-]+)"
_TOOL_INDEX_PATTERN = (
    r"function_?declarations\[(\d+)\]|\btools[.\[](\d+)\]?\.(?:custom\.|function\.)?"
    r"(?:input_schema|parameters|name|description)\b"
)
_TOOL_COUNT_PATTERN = (
    r"\btools\b.{0,80}maximum (?:length|number of items is) (\d+)"
    r"|(?:at most|maximum is|maximum of) (\d+) (?:function declarations|tools)"
)
_OUTPUT_SCHEMA_PATTERN = (
    r"response_format|output_(config\.)?format|text\.format|response_?(json_?)?schema"
    r"|too complex for compilation|compiled grammar is too large"
)
_SEARCH_HISTORY_PATTERN = (
    r"server_tool_use|srvtoolu_|web_search_(tool_result|result|call)|encrypted_index|\bws_\w{8}"
    r"|tool call context circulation"
)
_ENCRYPTED_REASONING_PATTERN = r"encrypted content.{0,200}could not be (verified|decrypted)"
_REASONING_PATTERN = r"bound to a different conversation|invalid `?signature`? in `?thinking"


async def remove_refused_input(
    ctx: TurnContext, error: ModelError, *, has_other_models: bool
) -> bool:
    """Remove the input that the `bad_request` `error` blames, and return whether there was one.

    If `has_other_models`, a fallback may accept the request, so files are kept.
    """
    config = ctx.branch.config
    assert config
    message = secret_registry.redact_registered_secrets(str(error))
    tool_name = _find_refused_tool(config, message)
    if tool_name and add_refusal(ctx, ctx.tools[tool_name].definition):
        notice = f"The tool {tool_name} is left out, because {ctx.model} refused it: {message:.300}"
        log.warning("%s", notice)
        ctx.emit(events.Notice(notice))
        return True
    if (match := re.search(_TOOL_COUNT_PATTERN, message, re.IGNORECASE)) and (
        0 < (max_count := int(match[1] or match[2])) < len(config.tools)
    ):
        return add_refusal(ctx, max_count)
    if config.output_schema and re.search(_OUTPUT_SCHEMA_PATTERN, message, re.IGNORECASE):
        return add_refusal(ctx, config.output_schema)  # The instructions still hold it.
    if re.search(_SEARCH_HISTORY_PATTERN, message, re.IGNORECASE):
        return _simplify_responses(ctx, _is_from_search)
    if re.search(_ENCRYPTED_REASONING_PATTERN, message, re.IGNORECASE | re.DOTALL):
        # It was encrypted for another account, resource or region.
        return _simplify_responses(ctx, lambda part: type(part) is Reasoning)
    if re.search(_REASONING_PATTERN, message, re.IGNORECASE):
        # Another version may have encoded an earlier schema or image differently.
        if has_bound_reasoning := ctx.branch.break_at < len(ctx.branch.window):
            ctx.writer.append_record(replace(config, at=0.0))
        return has_bound_reasoning
    return not has_other_models and await remove_refused_media(ctx, error)


def _find_refused_tool(config: Configured, message: str) -> str | None:
    """Return the name of the tool in `config` that the error `message` names or indexes."""
    names = [tool.name for tool in config.tools]
    if match := re.search(_TOOL_NAME_PATTERN, message, re.IGNORECASE):
        return match[1] if match[1] in names else None
    if match := re.search(_TOOL_INDEX_PATTERN, message, re.IGNORECASE):
        index = int(match[1] or match[2])
        return names[index] if index < len(names) else None
    return None


def _is_from_search(part: Part) -> bool:
    """Return whether `part` is a web search, its result, or text that cites one."""
    is_citing = type(part) is Text and bool(part.citations)
    return is_citing or isinstance(part, WebSearchCall | WebSearchResult)


def _simplify_responses(ctx: TurnContext, is_refused: Callable[[Part], bool]) -> bool:
    """Reduce each response with a part that `is_refused` to its plain text and calls, if any."""
    part_stubs = tuple(
        (message_index, part_index, part.text if type(part) is Text else "")
        for message_index, message in enumerate(ctx.branch.window)
        if any(map(is_refused, message.parts))
        for part_index, part in enumerate(message.parts)
        if isinstance(part, Text | Reasoning | WebSearchCall | WebSearchResult)
    )
    return compaction.record_compaction(ctx, Compacted(part_stubs=part_stubs))


async def remove_refused_media(ctx: TurnContext, error: ModelError) -> bool:
    """Remove the files that most probably caused `error`, and return whether there were any.

    If `error` names no cause, the only suspects are files of earlier turns that no
    provider has accepted, which would otherwise fail every later turn too.
    """
    attachments = await list_attachments(ctx)
    unseen = [attachment for attachment in attachments if not attachment.is_seen]
    model_name = re.escape(ctx.model.partition(":")[2])  # It may contain `vision`.
    message = re.sub(rf"(?<!\w){model_name}(?!\w)", "", str(error))
    if not re.search(_MEDIA_PATTERN, message, re.IGNORECASE):
        turn_start = ctx.turn.window_start or 0
        earlier = [attachment for attachment in unseen if attachment.message_index < turn_start]
        is_unspecific = error.status in (400, 422) and re.search(
            _UNSPECIFIC_PATTERN, message, re.IGNORECASE
        )
        return bool(is_unspecific) and remove_attachments(ctx, earlier, _MEDIA_CAUSE)
    suspects = unseen or attachments
    suspects = [attachment for attachment in suspects if not attachment.is_verified] or suspects
    half_size = sum(attachment.size for attachment in suspects) // 2
    return remove_attachments(ctx, select_by_size(suspects, half_size), _MEDIA_CAUSE)
