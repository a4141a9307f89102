"""The planner: a child turn that sees only trusted input, and lists the calls that it authorizes.

Nothing in its requests depends on what a tainted model chose. So it plans for the agent with which
the conversation began, whichever handoff target or delegate makes the call.
"""

import asyncio
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from turnkeep.errors import StoreError
from turnkeep.gate.policy import Policy
from turnkeep.gate.types import AnyTool
from turnkeep.journal import phases, records
from turnkeep.journal.input_log import InputLog
from turnkeep.journal.result_types import PlannedCall
from turnkeep.journal.state import Branch
from turnkeep.models.base import Provider
from turnkeep.policy.capabilities import ALL_CAPABILITIES
from turnkeep.policy.limits import Limits
from turnkeep.prompt.builder import ContextBuilder
from turnkeep.tools.waiting_tools import ask_user, sleep
from turnkeep.turn.active_agent import ActiveAgent
from turnkeep.turn.branch_writer import BranchWriter
from turnkeep.turn.builtin_tools import DEFAULT_BUILTIN_TOOLS, BuiltinTool
from turnkeep.turn.child_turns import run_child_turn
from turnkeep.turn.context import HaltTurn, TurnContext, TurnStep
from turnkeep.turn.loop import run_agent_loop
from turnkeep.turn.output import Output
from turnkeep.turn.planner_prompt import (
    PLANNER_INSTRUCTIONS,
    Plan,
    build_planner_prompt,
    validate_plan,
)
from turnkeep.turn.spec import AgentSpec
from turnkeep.turn.steps import build_steps

log = logging.getLogger("turnkeep")

_LIMITS = Limits(model_turns=8)


class _TaintGuardStep(TurnStep):
    """Stops the planner before a request that would hold untrusted content."""

    async def before_model(self, ctx: TurnContext) -> None:
        if ctx.branch.taint:
            ctx.stop("untrusted_content", closing_answer=False)


class Planner:
    """Makes the plans of the agent `agent_spec`, with `models`.

    Attributes:
        spec: The planner's agent, without the read tools that each plan adds.
    """

    def __init__(self, agent_spec: AgentSpec, models: tuple[Provider, ...]) -> None:
        self.spec = replace(
            agent_spec,
            name="planner",
            models=models,
            instructions=PLANNER_INSTRUCTIONS,
            tools={tool.name: tool for tool in DEFAULT_BUILTIN_TOOLS},
            toolsets=(),
            output=Output(Plan),
            limits=_LIMITS,
            steps=(_TaintGuardStep(), *build_steps((), compact=False)),
            builder=ContextBuilder(),  # The agent's own may read what a tainted model wrote.
            policy=Policy(ALL_CAPABILITIES, (), (), (), (), (), None),  # It inherits the agent's.
            reviews={},
            delegates={},
            handoffs={},
            planner=None,
        )

    async def ensure_plan(self, ctx: TurnContext) -> None:
        """Record a plan for the user's latest request, unless there is one. It may be empty."""
        root_ctx = [*ctx.lineage()][-1]
        inputs = ctx.state.inputs
        root_ctx.planner_lock = root_ctx.planner_lock or asyncio.Lock()
        async with root_ctx.planner_lock:
            while inputs.plan is None:  # A steering message voids a plan that is in progress.
                root_ctx.writer.append_record(await self._make_plan(root_ctx, inputs.plan_id))

    async def _make_plan(self, ctx: TurnContext, plan_id: str) -> records.PlanMade:
        """Run the planner as the child `plan_id` of the root's `ctx`, and return its record."""
        try:
            return await self._run_planner(ctx, plan_id)
        except HaltTurn as halt:
            if not isinstance(halt.phase, phases.Failed):
                raise
            failure = halt.phase.failure.message
        except StoreError:
            raise
        except Exception as error:
            log.warning("The planner failed, so calls need approval.", exc_info=True)
            failure = f"It raised {type(error).__name__}."
        child = ctx.branch.children.get(plan_id)
        if child and child.turn and not child.turn.is_final:
            BranchWriter(ctx.journal, child).end_turn(phases.Cancelled())
        return records.PlanMade(plan_id, failure=failure)

    async def _run_planner(self, ctx: TurnContext, plan_id: str) -> records.PlanMade:
        """Start or resume the planner's turn, and return the record of its answer."""
        inputs = ctx.state.inputs
        agent = ctx.agent
        if agent.spec is not ctx.root_spec:
            agent = ActiveAgent(ctx.root_spec, Branch(), ctx.root_spec.output, None)
            await agent.load_tools_and_instructions(ctx.deps)
        root_tools = {
            name: tool
            for name, tool in _select_plannable_tools(ctx, agent.initial_tools).items()
            if name in agent.spec.tools or _has_trusted_definition(tool, inputs)
        }
        tools_by_spec = {
            spec: _select_plannable_tools(ctx, spec.tools)
            for spec in ctx.root_spec.list_reachable_agents()
        } | {agent.spec: root_tools}
        tools: dict[str, AnyTool] = {}
        for agent_tools in tools_by_spec.values():
            tools |= agent_tools | tools  # Of two tools with one name, the first is planned for.
        read_tools = {
            name: tool
            for name, tool in root_tools.items()
            if _is_trusted_read(tool) and not inputs.has_tainted_write
        }

        async def validate_first_answer(plan: Plan) -> None:
            """Send a malformed plan back once. After that, its valid calls still count."""
            turn = ctx.branch.children[plan_id].turn
            if turn and not turn.repair_counts["contract"]:
                validate_plan(plan, tools)

        child = await run_child_turn(
            ctx,
            plan_id,
            replace(self.spec, tools={**read_tools, **self.spec.tools}),
            role="planner",
            prompt=build_planner_prompt(
                agent.get_trusted_instructions(inputs), tools.values(), inputs
            ),
            output=Output(Plan, validators=[validate_first_answer], max_repairs=1),
            agent_loop=run_agent_loop,
        )
        phase = child.turn.phase
        if child.branch.taint:
            return records.PlanMade(plan_id, failure="A tool returned untrusted content to it.")
        if not isinstance(phase, phases.Completed):
            reason = phase.reason if isinstance(phase, phases.Stopped) else phase.status
            return records.PlanMade(plan_id, failure=f"It gave no valid answer ({reason}).")
        plan: Plan = self.spec.output.parse(phase.response.text)
        calls = [
            PlannedCall(
                call.tool,
                call.args,
                tuple(call.sources),
                _list_covered_agents(tool, tools_by_spec),
            )
            for call in plan.calls
            if (tool := tools.get(call.tool))
        ]
        return records.PlanMade(plan_id, tuple(calls))


def _select_plannable_tools(ctx: TurnContext, tools: Mapping[str, AnyTool]) -> dict[str, AnyTool]:
    """Return the advertised `tools` that the root turn of `ctx` may use, without built-in ones."""
    rule_sets = ctx.root_spec.policy.rules
    return {
        name: tool
        for name, tool in tools.items()
        if tool.advertised and not isinstance(tool, BuiltinTool) and ctx.in_filter(name)
        if not any(rules.hides(name) for rules in rule_sets)
    }


def _has_trusted_definition(tool: AnyTool, inputs: InputLog) -> bool:
    """Return whether a toolset's `tool` is as it was before a tainted call could change it."""
    if not inputs.has_tainted_call:
        return True
    trusted = inputs.trusted_definitions.get(tool.name)
    return (
        trusted is not None
        and trusted.parameters == tool.definition.parameters
        and trusted.description.startswith(tool.description)  # Usage notes may follow.
    )


def _list_covered_agents(
    tool: AnyTool, tools_by_spec: Mapping[AgentSpec, Mapping[str, AnyTool]]
) -> tuple[str, ...]:
    """Return the names of the agents that have `tool`, and no namesake with another such tool."""
    has_tool: dict[str, bool] = {}
    for spec, tools in tools_by_spec.items():
        if tool.name in tools:
            has_tool[spec.name] = has_tool.get(spec.name, True) and tools[tool.name] is tool
    return tuple(name for name, is_covered in has_tool.items() if is_covered)


def _is_trusted_read(tool: AnyTool) -> bool:
    """Return whether the planner may call `tool`: a read that neither taints nor waits."""
    is_waiting = tool.approval is True or tool in (ask_user, sleep)
    return tool.effect == "read" and not (tool.untrusted or is_waiting)
