"""Derived data that the loop keeps in memory between the model turns of one branch."""

from typing import Any

from turnkeep.messages import ToolDefinition
from turnkeep.turn.token_estimator import TokenEstimator

# A tool, an output schema, or the limit on the number of tools that an error stated.
type RefusedInput = ToolDefinition | dict[str, Any] | int


class BranchCache:
    """Data that saves work, and is not journaled. Losing it never changes recorded state.

    The root branch's cache lasts as long as its `Journal`, and a child's as long as its run.

    Attributes:
        request_memo: Passed to the provider as `ModelRequest.memo`.
        token_estimator: Estimates the size of the branch's window.
        compaction_retry_tokens: The window is not compacted again until it exceeds this size.
        overflow_model_turn: The turn ID and model turn number of the last context overflow.
        overflow_repeat_count: How many overflows followed the first in that model turn.
        refusals: Pairs of a model's name and of an input that it refused, oldest first.
    """

    def __init__(self) -> None:
        self.request_memo: dict[Any, Any] = {}
        self.token_estimator = TokenEstimator()
        self.compaction_retry_tokens = 0
        self.overflow_model_turn: tuple[str, int] | None = None
        self.overflow_repeat_count = 0
        self.refusals: list[tuple[str, RefusedInput]] = []
