"""Select the tools that a model request offers."""

from msgspec.structs import replace

from turnkeep._internal.tool_names import (
    DELEGATE_TOOL_NAME,
    READ_RESULT_TOOL_NAME,
    SEARCH_TOOL_NAME,
)
from turnkeep.events import Notice
from turnkeep.messages import WEB_SEARCH_TOOL_NAME, ToolDefinition
from turnkeep.models.model import Model
from turnkeep.turn.context import TurnContext
from turnkeep.turn.known_refusals import find_max_tool_count, is_refused
lazy from turnkeep.turn.web_search import has_offered_search, may_search

MIN_HIDDEN_TOOLS_FOR_SEARCH = 10


def select_tool_definitions(ctx: TurnContext) -> tuple[ToolDefinition, ...]:
    """Return the definitions of the advertised and revealed tools that the turn permits.

    Tools that become available later are appended. The same tuple is returned until a tool is
    revealed, a result is truncated, the model changes or web search is turned on or off.
    """
    branch = ctx.branch
    search_tool = ctx.tools.get(WEB_SEARCH_TOOL_NAME)
    search = search_tool and search_tool.definition
    can_search = search and search.hosted_options is not None and may_search(ctx)
    cache_key = (branch.revealed_tools, branch.has_truncated_results, ctx.provider, can_search)
    if ctx.agent.offered_tools_key != cache_key:
        hidden_count = sum(
            not tool.advertised and ctx.permits(name) for name, tool in ctx.tools.items()
        )
        remaining_depth = min(
            ancestor.limits.depth - distance for distance, ancestor in enumerate(ctx.lineage())
        )
        builtin_visibility = {
            SEARCH_TOOL_NAME: hidden_count >= MIN_HIDDEN_TOOLS_FOR_SEARCH,
            READ_RESULT_TOOL_NAME: False,
            DELEGATE_TOOL_NAME: remaining_depth > 0,
        }
        names = [
            name
            for name, tool in ctx.tools.items()
            if builtin_visibility.get(name, tool.advertised)
        ]
        names += [*branch.revealed_tools, *[READ_RESULT_TOOL_NAME] * branch.has_truncated_results]
        permitted_names = [
            name for name in dict.fromkeys(names) if name in ctx.tools and ctx.permits(name)
        ]
        if ctx.cache.refusals or ctx.spec.refusals:
            permitted_names = _remove_refused_tools(ctx, permitted_names)
        if search and search.hosted_options is not None and search.name in permitted_names:
            permitted_names.remove(search.name)
            has_other_tools = bool(permitted_names)
            if can_search and ctx.provider.can_search_web(search, has_other_tools=has_other_tools):
                permitted_names.append(search.name)  # Last, so that the others keep their indexes.
            elif can_search:
                ctx.emit(Notice(f"{ctx.model} cannot search the web with these options and tools."))
            elif branch.taint and has_offered_search(branch):
                ctx.emit(Notice("Web search is off, because the model has read untrusted content."))
        max_count = find_max_tool_count(ctx) or (
            ctx.provider.profile.max_tool_count if isinstance(ctx.provider, Model) else None
        )
        if max_count and len(permitted_names) > max_count:
            permitted_names = _limit_tool_count(ctx, permitted_names, max_count)
        ctx.agent.offered_tools_key = cache_key
        definitions = {name: ctx.tools[name].definition for name in permitted_names}
        _append_usage_notes(ctx, definitions)
        ctx.agent.offered_tools = tuple(definitions.values())
    return ctx.agent.offered_tools


def _remove_refused_tools(ctx: TurnContext, names: list[str]) -> list[str]:
    """Return `names` without the tools that the model has refused. A new branch gets a notice."""
    kept_names = []
    for name in names:
        if not is_refused(ctx, ctx.tools[name].definition):
            kept_names.append(name)
        elif ctx.branch.config is None:
            ctx.emit(Notice(f"The tool {name} is left out, because {ctx.model} refused it."))
    return kept_names


def _append_usage_notes(ctx: TurnContext, definitions: dict[str, ToolDefinition]) -> None:
    """Append each toolset's notes to the description of its first tool in `definitions`.

    The toolset's author already writes that description, so the notes gain no authority there.
    """
    for listing in ctx.agent.toolset_listings:
        names = {tool.name for tool in listing.tools} if listing.usage_notes else ()
        if name := next((name for name in definitions if name in names), None):
            description = f"{definitions[name].description}\n\n{listing.usage_notes}".lstrip()
            definitions[name] = replace(definitions[name], description=description)


def _limit_tool_count(ctx: TurnContext, names: list[str], max_count: int) -> list[str]:
    """Return `max_count` of `names`, with the search tool through which the model finds the rest.

    Built-in tools are kept first, then the revealed tools from the newest, then the first tools.
    """
    if ctx.permits(SEARCH_TOOL_NAME) and not is_refused(
        ctx, ctx.tools[SEARCH_TOOL_NAME].definition
    ):
        names = list(dict.fromkeys([*names, SEARCH_TOOL_NAME]))
    revealed_names = [name for name in reversed(ctx.branch.revealed_tools) if name in names]
    builtin_names = [name for name in names if name.startswith(("__", WEB_SEARCH_TOOL_NAME))]
    kept_names = set([*dict.fromkeys([*builtin_names, *revealed_names, *names])][:max_count])
    if not revealed_names:
        hidden_names = [name for name in names if name not in kept_names]
        ctx.emit(
            Notice(
                f"{ctx.model} accepts {max_count} tools, so it must search for the other "
                f"{len(hidden_names)}: {', '.join(hidden_names):.500}"
            )
        )
    return [name for name in names if name in kept_names]
