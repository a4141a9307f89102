"""Enforce turn limits across the tree of agents, and budgets across conversations."""

from typing import Literal

from msgspec.structs import replace

from turnkeep import events
from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME
from turnkeep.errors import UsageError
from turnkeep.journal import phases
from turnkeep.journal.records import ToolFinished
from turnkeep.journal.result_types import Failure
from turnkeep.journal.state import CallState
from turnkeep.messages import WEB_SEARCH_TOOL_NAME, ModelResponse
from turnkeep.stores.base import Spend
from turnkeep.turn.context import HaltTurn, TurnContext, TurnStep
from turnkeep.turn.spec import AgentSpec

# Every agent has these built-in tools, but they are offered only together with others.
_ON_DEMAND_TOOL_NAMES = (READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME)
_UNKNOWN_PRICE_MESSAGE = (
    "A cost limit needs the price of {}, which is not known. "
    "Pass price= to its Model, or limit tokens instead."
)


def find_exceeded_limit[CounterT: Literal["model_turns", "tool_calls"]](
    ctx: TurnContext, counter: CounterT
) -> tuple[CounterT | Literal["tokens", "cost"], TurnContext] | None:
    """Return the name of a limit that forbids incrementing `counter`, and the context that has it.

    Token and cost limits forbid both counters. If several contexts in the lineage have reached a
    limit, the outermost is returned; if none has, None.
    """
    exceeded: tuple[CounterT | Literal["tokens", "cost"], TurnContext] | None = None
    for ancestor in ctx.lineage():
        limits = ancestor.limits
        turn = ancestor.turn
        max_count = limits.model_turns if counter == "model_turns" else limits.tool_calls
        if limits.tokens is not None and turn.summary.usage.total_tokens >= limits.tokens:
            exceeded = "tokens", ancestor
        elif limits.cost is not None and (turn.summary.usage.cost or 0) >= limits.cost:
            exceeded = "cost", ancestor
        elif max_count is not None and getattr(turn, counter) >= max_count:
            exceeded = counter, ancestor
    return exceeded


def close_call_if_over_limit(ctx: TurnContext, call_state: CallState) -> bool:
    """Close a call that has never started if a limit forbids it, and return whether it did."""
    if call_state.last_start is None and (limit := find_exceeded_limit(ctx, "tool_calls")):
        message = f"Not run: the turn has reached its limit on {limit[0]}."
        ctx.writer.close_call(
            call_state, ToolFinished(call_state.call.id, "not_started", message, cause=limit[0])
        )
        return True
    return False


def charge_usage(ctx: TurnContext, response: ModelResponse) -> None:
    """Charge the usage of `response` to each budget, and emit `UsageReported`."""
    usage = response.usage
    for name in {budget.name for budget in ctx.policy.budgets}:
        ctx.journal.add_budget_spend(name, Spend(usage.total_tokens, usage.cost or 0.0))
    if turn := ctx.branch.turn:  # Imported history can be summarized before any turn exists.
        ctx.emit(events.UsageReported(ctx.provider.name, usage, turn.summary.usage))


def fail_if_cost_limited(ctx: TurnContext) -> None:
    """Fail the turn if a cost limit or cost budget applies. Call it for a response with no cost.

    Counting such a response as free would disable the limit.
    """
    costs = [ancestor.limits.cost for ancestor in ctx.lineage()] + [
        budget.cost for budget in ctx.policy.budgets
    ]
    if any(cost is not None for cost in costs):
        raise HaltTurn(phases.Failed(Failure("protocol", _UNKNOWN_PRICE_MESSAGE.format(ctx.model))))


class BudgetCheckStep(TurnStep):
    """Stops the turn, resumably, once a budget's stored spending has reached its allowance."""

    async def before_model(self, ctx: TurnContext) -> None:
        for budget in ctx.policy.budgets:
            await ctx.flush()
            spent = await ctx.journal.store.spent(budget.name)
            if (budget.tokens is not None and spent.tokens >= budget.tokens) or (
                budget.cost is not None and spent.cost >= budget.cost
            ):
                raise HaltTurn(phases.Stopped("budget", resumable=True))


class LimitCheckStep(TurnStep):
    """Stops the turn at a limit. It runs last, so that no step can spend after the check."""

    async def before_model(self, ctx: TurnContext) -> None:
        if limit := find_exceeded_limit(ctx, "model_turns"):
            name, owner = limit
            ctx.stop(name, closing_answer=name == "model_turns" and owner is ctx)
        elif "tool_calls" in ctx.turn.refusal_turns:
            ctx.stop("tool_calls")


def validate_models(root: AgentSpec, *, has_cost_limit: bool = False) -> None:
    """Raise if a model that `root` can reach lacks credentials, or a price that a limit needs.

    `has_cost_limit` says that the turn being resumed recorded a cost limit of its own.
    """
    for spec in root.list_reachable_agents():
        for model in spec.models:
            model.check()
            if (
                spec.toolsets
                or spec.tools.keys() - _ON_DEMAND_TOOL_NAMES
                or spec.delegates
                or spec.handoffs
            ):
                model.check_tools()
        if WEB_SEARCH_TOOL_NAME in spec.tools:
            _require_search_support(spec)
        costs = [spec.effective_limits.cost, *(budget.cost for budget in spec.policy.budgets)]
        if (has_cost_limit and spec is root) or any(cost is not None for cost in costs):
            # A handoff back to an earlier agent lifts a limit, so only the root's limit is certain
            # to apply to every reachable agent.
            _require_prices(spec.list_reachable_agents() if spec is root else [spec])


def _require_search_support(spec: AgentSpec) -> None:
    """Raise `UsageError` if `spec` has a `WebSearch` that none of its models can run."""
    search = spec.tools[WEB_SEARCH_TOOL_NAME].definition
    other_names = spec.tools.keys() - {search.name, *_ON_DEMAND_TOOL_NAMES}
    has_other_tools = bool(spec.toolsets or other_names)
    if search.hosted_options is not None and not any(
        model.can_search_web(search, has_other_tools=has_other_tools) for model in spec.models
    ):
        plain_search = replace(search, hosted_options={})
        if not any(
            model.can_search_web(plain_search, has_other_tools=False) for model in spec.models
        ):
            raise UsageError(
                f"{spec.models[0].name} cannot run WebSearch, because its API has no web search. "
                "Change the model, or write a search tool."
            )
        raise UsageError(
            f"{spec.models[0].name} cannot run WebSearch with the options {search.hosted_options}"
            f"{' beside other tools' if has_other_tools else ''}. Change the options or the model."
        )


def _require_prices(specs: list[AgentSpec]) -> None:
    """Raise `UsageError` if any model of the agents in `specs` does not report its cost."""
    for spec in specs:
        for model in spec.models:
            if not model.reports_cost():
                raise UsageError(_UNKNOWN_PRICE_MESSAGE.format(model.name))
