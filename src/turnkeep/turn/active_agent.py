"""The configuration that currently applies to a branch, after any handoffs."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from turnkeep._internal import callbacks
from turnkeep.errors import UsageError
from turnkeep.gate.policy import Policy
from turnkeep.gate.types import AnyTool
from turnkeep.journal.input_log import InputLog
from turnkeep.journal.state import Branch
from turnkeep.messages import ToolDefinition
from turnkeep.policy.limits import Limits
from turnkeep.tools.toolset import RemoteToolset, Toolset
from turnkeep.turn.output import Output
from turnkeep.turn.spec import AgentSpec, intersect_policies
lazy from turnkeep._internal.deps_callback import DepsCallback


class ToolsetListing(NamedTuple):
    """The `tools` that `toolset` listed, with its `revision` and `usage_notes` at that time."""

    toolset: Toolset
    tools: Sequence[AnyTool]
    revision: int = 0
    usage_notes: str = ""

    @property
    def is_stale(self) -> bool:
        return isinstance(self.toolset, RemoteToolset) and self.toolset.revision != self.revision


class ActiveAgent:
    """The agent that the journal names for `branch`, with the restrictions that it inherits.

    The constructor runs no user code: `tools` and `instructions` are empty until
    `load_tools_and_instructions` is called. A handoff creates a new instance.

    Args:
        initial_spec: The agent with which the branch began.
        initial_output: The output contract with which the branch began.
        parent_policy: The policy of the delegating or reviewed agent, or None for the root.

    Attributes:
        handoff_chain: `initial_spec`, the agents that handed off, and last the active agent.
        spec: The active agent.
        provider: The model for the next request. A fallback replaces it.
        policy: The intersection of `parent_policy` and every policy in `handoff_chain`.
        output: `initial_output`, plus the active agent's validators and required tools.
        initial_tools: The tools before any toolset changed its list during the run.
        toolset_listings: The tools that each toolset of the active agent last listed.
        offered_tools: The cached result of `select_tool_definitions`.
        offered_tools_key: The branch state for which `offered_tools` is valid.
    """

    def __init__(
        self,
        initial_spec: AgentSpec,
        branch: Branch,
        initial_output: Output[Any],
        parent_policy: Policy | None,
    ) -> None:
        self._branch = branch
        self.handoff_chain = initial_spec.resolve_handoff_chain(branch)
        self.spec = self.handoff_chain[-1]
        self.provider = self.spec.models[0]
        self.policy = intersect_policies(self.handoff_chain)
        if parent_policy is not None:
            self.policy = parent_policy & self.policy
        self.output = initial_output
        if self.spec is not initial_spec:
            self.output = initial_output.with_checks_of(self.spec.output)
        self.tools: Mapping[str, AnyTool] = {}
        self.initial_tools: Mapping[str, AnyTool] = {}
        self.toolset_listings: list[ToolsetListing] = []
        self.instructions = ""
        self.offered_tools: tuple[ToolDefinition, ...] = ()
        self.offered_tools_key: tuple[object, ...] | None = None

    @cached_property
    def limits(self) -> Limits:
        """The tightest of the turn's recorded limits and those of `handoff_chain`.

        The default limits apply through the initial agent only, so a handoff target that sets
        none does not tighten the turn.
        """
        assert self._branch.turn
        initial_spec, *targets = self.handoff_chain
        limits = self._branch.turn.started.limits & initial_spec.effective_limits
        for target in targets:
            if target.limits is not None:
                limits &= target.limits
        return limits

    def get_trusted_instructions(self, inputs: InputLog) -> str:
        """Return `instructions`, or `""` if their function may have read a tainted write."""
        is_suspect = inputs.has_tainted_write and callable(self.spec.instructions)
        return "" if is_suspect else self.instructions

    async def load_tools_and_instructions(self, deps: Any) -> None:
        """List the agent's toolsets, and call its instructions function, if any, with `deps`."""
        self.toolset_listings = await _list_toolsets(self.spec.toolsets, deps)
        self.initial_tools = self.tools = _merge_tools(self.spec, self.toolset_listings)
        instructions = self.spec.instructions
        if callable(instructions):
            instructions = await callbacks.invoke_callback(instructions, deps)
        if not isinstance(instructions, str):
            raise UsageError(
                f"instructions of agent {self.spec.name!r} must be a string or a function that "
                f"returns one, got {type(instructions).__name__}."
            )
        self.instructions = instructions

    async def refresh_tools(self, deps: Any) -> None:
        """List each toolset again whose tools may have changed since it was last listed."""
        for index, listing in enumerate(self.toolset_listings):
            if listing.is_stale:
                self.toolset_listings[index] = await _list_toolset(listing.toolset, deps)
                self.tools = _merge_tools(self.spec, self.toolset_listings)
                self.offered_tools_key = None


async def load_tools(spec: AgentSpec, deps: Any) -> Mapping[str, AnyTool]:
    """Return the tools of `spec` and of its toolsets, which may take `deps`, by name."""
    return _merge_tools(spec, await _list_toolsets(spec.toolsets, deps))


async def _list_toolsets(toolsets: Sequence[Toolset], deps: Any) -> list[ToolsetListing]:
    """List all of `toolsets` concurrently."""
    if not toolsets:
        return []
    return await asyncio.gather(*(_list_toolset(toolset, deps) for toolset in toolsets))


async def _list_toolset(toolset: Toolset, deps: Any) -> ToolsetListing:
    """Call the `tools` method of `toolset`, which may take `deps`."""
    lister = DepsCallback(f"{type(toolset).__name__}.tools", toolset.tools, argument_count=0)
    if not isinstance(toolset, RemoteToolset):
        return ToolsetListing(toolset, [*await lister.invoke(deps=deps)])
    revision = toolset.revision  # It is read first, so that a change during the listing counts.
    return ToolsetListing(toolset, await lister.invoke(deps=deps), revision, toolset.usage_notes)


def _merge_tools(spec: AgentSpec, listings: list[ToolsetListing]) -> Mapping[str, AnyTool]:
    """Return the tools of `spec` and of `listings` by name."""
    if not listings:
        return spec.tools
    tools = dict(spec.tools)
    for listing in listings:
        for tool in listing.tools:
            if tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(
                    f"Agent {spec.name!r} has two tools named {tool.name!r}. "
                    "Give each tool a unique name."
                )
    return tools
