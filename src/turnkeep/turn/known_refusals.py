"""The tools, output schemas and tool counts that providers have refused in this process.

A refusal first applies only to its branch. An error can quote a user's input, so the agent's other
conversations adopt a refusal only once the request has succeeded without its subject.
"""

from turnkeep.turn.branch_cache import RefusedInput
from turnkeep.turn.context import TurnContext

_MAX_SHARED_REFUSALS = 256


def add_refusal(ctx: TurnContext, subject: RefusedInput) -> bool:
    """Note that the current model refused `subject`, and return whether the branch lacked that."""
    if is_new := (ctx.model, subject) not in ctx.cache.refusals:
        ctx.cache.refusals.append((ctx.model, subject))
        ctx.agent.offered_tools_key = None
    return is_new


def share_refusals(ctx: TurnContext, start_index: int) -> None:
    """Apply the branch's refusals from `start_index` on to every conversation of the agent."""
    shared = ctx.spec.refusals
    shared += [refusal for refusal in ctx.cache.refusals[start_index:] if refusal not in shared]
    del shared[:-_MAX_SHARED_REFUSALS]


def is_refused(ctx: TurnContext, subject: RefusedInput) -> bool:
    """Return whether the current model has refused the tool or output schema `subject`."""
    refusal = (ctx.model, subject)
    return refusal in ctx.cache.refusals or refusal in ctx.spec.refusals


def find_max_tool_count(ctx: TurnContext) -> int | None:
    """Return the lowest limit on tools that an error of the current model has stated, or None."""
    refusals = (*ctx.cache.refusals, *ctx.spec.refusals)
    counts = [count for model, count in refusals if model == ctx.model and isinstance(count, int)]
    return min(counts, default=None)
