"""Turnkeep: a runtime for LLM agents that do real things."""

from turnkeep._internal.version import __version__ as __version__

# Imported on first use, so that `turnkeep --help` does not load the runtime.
lazy import turnkeep.errors as errors
lazy import turnkeep.events as events
lazy from turnkeep._internal.background_loop import wait
lazy from turnkeep.agent_options import Review
lazy from turnkeep.gate import Hook, HookResult, Rule, Rules
lazy from turnkeep.journal.phases import Phase
lazy from turnkeep.journal.seals import SigningKey
lazy from turnkeep.messages import Media, Message
lazy from turnkeep.models import Model, Price
lazy from turnkeep.policy.grants import Grant
lazy from turnkeep.policy.limits import Budget, Limits
lazy from turnkeep.results import TurnResult
lazy from turnkeep.runtime.agent import Agent
lazy from turnkeep.runtime.conversation import Conversation
lazy from turnkeep.runtime.runner import TurnRunner
lazy from turnkeep.tools import (
    Approval,
    Deferred,
    Reconciled,
    Sleep,
    Tool,
    ToolContext,
    ToolOutput,
    tool,
)
lazy from turnkeep.tools.web_search import WebSearch
lazy from turnkeep.turn.context import TurnContext, TurnStep
lazy from turnkeep.turn.output import Output
lazy from turnkeep.turn.review_types import ReviewRequest, Verdict
lazy from turnkeep.turn.spec import Retries
lazy from turnkeep.workflows import Workflow, WorkflowContext, workflow

__all__ = [
    "Agent",
    "Approval",
    "Budget",
    "Conversation",
    "Deferred",
    "Grant",
    "Hook",
    "HookResult",
    "Limits",
    "Media",
    "Message",
    "Model",
    "Output",
    "Phase",
    "Price",
    "Reconciled",
    "Retries",
    "Review",
    "ReviewRequest",
    "Rule",
    "Rules",
    "SigningKey",
    "Sleep",
    "Tool",
    "ToolContext",
    "ToolOutput",
    "TurnContext",
    "TurnResult",
    "TurnRunner",
    "TurnStep",
    "Verdict",
    "WebSearch",
    "Workflow",
    "WorkflowContext",
    "errors",
    "events",
    "tool",
    "wait",
    "workflow",
]
