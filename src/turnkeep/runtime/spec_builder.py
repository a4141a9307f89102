"""Build the immutable `AgentSpec` that the loop runs from an agent's options."""

import sys
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnkeep.agent_options import AnyAgent, Review
from turnkeep.errors import UsageError
from turnkeep.gate.deciders import resolve_decider
from turnkeep.gate.policy import Policy
from turnkeep.gate.types import AnyTool
from turnkeep.models.base import Provider
from turnkeep.prompt.builder import ContextBuilder
from turnkeep.runtime.agent_fingerprint import compute_fingerprint
from turnkeep.tools.definition import Tool
from turnkeep.tools.toolset import Toolset
from turnkeep.turn.builtin_tools import DEFAULT_BUILTIN_TOOLS
from turnkeep.turn.spec import AgentSpec, Retries, ReviewSpec, WorkflowProvider
from turnkeep.turn.steps import build_steps
lazy from turnkeep.turn.delegation import build_delegate_tool
lazy from turnkeep.turn.guardrails import validate_declared_guardrails
lazy from turnkeep.turn.handoff import build_handoff_tool
lazy from turnkeep.turn.planner import Planner
lazy from turnkeep.turn.review_types import ReviewFunction


def build_agent_spec(root: AnyAgent, models: tuple[Provider, ...] | None = None) -> AgentSpec:
    """Return the spec of `root`, linked to those of its handoff targets, delegates and reviewers.

    If `models` is set, it replaces the models of all of these agents.
    """
    team = {root.name: root}
    members = [root]
    for member in members:
        for target in member.options.get("handoffs", ()):
            if isinstance(target, str) or target in members:
                continue
            if team.setdefault(target.name, target) is not target:
                raise UsageError(
                    f"Two agents of a handoff team are named {target.name!r}. "
                    "Give each its own name=."
                )
            if target.output.schema not in (None, root.output.schema):
                raise UsageError(
                    f"The handoff target {target.name!r} must have the same output type as "
                    f"{root.name!r}, or none."
                )
            members.append(target)
    handoffs: dict[str, dict[str, AgentSpec | None]] = {name: {} for name in team}
    specs = {
        name: _build_member_spec(agent, team, handoffs[name], models)
        for name, agent in team.items()
    }
    # The handoff tables are filled in last, because members can refer to each other.
    for name, agent in team.items():
        handoffs[name].update(
            {target: specs.get(target) for target in _list_handoff_targets(agent)}
        )
    root_spec = specs[root.name]
    if root_spec.policy.rules or root_spec.policy.hooks:
        validate_declared_guardrails(root_spec)
    return root_spec


def _list_handoff_targets(agent: AnyAgent) -> list[str]:
    """Return the names of the agents that `agent` can hand off to."""
    return [
        target if isinstance(target, str) else target.name
        for target in agent.options.get("handoffs", ())
    ]


def _get_description(agent: AnyAgent | None) -> str:
    return str(agent.options.get("description", "")) if agent else ""


def _index_by_name(items: Iterable[Any], plural_noun: str) -> dict[str, Any]:
    """Map each item's `name` to the item. Raise `UsageError` if two different items share one."""
    items_by_name: dict[str, Any] = {}
    for item in items:
        if items_by_name.setdefault(item.name, item) is not item:
            raise UsageError(f"Two {plural_noun} are named {item.name!r}. Give each its own name=.")
    return items_by_name


def _build_member_spec(
    agent: AnyAgent,
    team: dict[str, AnyAgent],
    handoffs: dict[str, AgentSpec | None],
    models: tuple[Provider, ...] | None,
) -> AgentSpec:
    """Return the spec of one member of the handoff `team`. The caller fills in `handoffs` later."""
    get_option = agent.options.get
    workflow = agent.models[0] if isinstance(agent.models[0], WorkflowProvider) else None
    if workflow and len(team) > 1:
        raise UsageError(f"Workflow {agent.name} cannot take a handoff. Add it to delegates=.")
    delegates = _index_by_name(get_option("delegates", ()), "delegates")
    tools: list[AnyTool] = [tool for tool in agent.options["tools"] if isinstance(tool, Tool)]
    if delegates:
        tools.append(
            build_delegate_tool(
                {name: _get_description(delegate) for name, delegate in delegates.items()}
            )
        )
    if targets := _list_handoff_targets(agent):
        tools.append(
            build_handoff_tool({name: _get_description(team.get(name)) for name in targets})
        )
    reviews = {stage: get_option(f"{stage}_review") for stage in ("turn", "terminal")}
    toolsets = tuple(tool for tool in agent.options["tools"] if isinstance(tool, Toolset))
    if not (toolsets or targets):
        for name in set(agent.output.require_tools) - {tool.name for tool in tools}:
            raise UsageError(
                f"Output.require_tools names {name!r}, which the agent {agent.name!r} lacks. "
                "Add it to tools=."
            )
    spec = AgentSpec(
        name=agent.name,
        description=_get_description(agent),
        models=agent.models if workflow else models or agent.models,
        workflow=workflow,
        instructions=get_option("instructions", ""),
        tools=_index_by_name([*tools, *DEFAULT_BUILTIN_TOOLS], "tools"),
        toolsets=toolsets,
        output=agent.output,
        limits=get_option("limits"),
        retries=get_option("retries", Retries()),
        steps=build_steps(get_option("steps", ()), compact=get_option("compaction", True)),
        builder=get_option("context_builder", ContextBuilder()),
        policy=_build_policy(agent.options),
        max_result_chars=int(min(get_option("max_result_chars", 32_000), sys.maxsize)),
        reviews={
            stage: _build_review_spec(review, models) for stage, review in reviews.items() if review
        },
        delegates={
            name: build_agent_spec(delegate, models) for name, delegate in delegates.items()
        },
        handoffs=handoffs,
        decider=resolve_decider(get_option("decider")),
        planner=None,
        on_pause=get_option("on_pause"),
        deps_factory=get_option("deps_factory"),
        signing_key=get_option("signing_key"),
        has_explicit_name="name" in agent.options,
        fingerprint=compute_fingerprint(agent),
    )
    if planner := get_option("planner"):
        planner_models = spec.models if models or planner is True else planner
        return replace(spec, planner=Planner(spec, planner_models))
    return spec


def _build_policy(options: dict[str, Any]) -> Policy:
    """Return the gate policy that an agent's parsed `options` declare."""

    def get_as_tuple(name: str) -> tuple[Any, ...]:
        return (options[name],) if name in options else ()

    return Policy(
        capabilities=options["capabilities"],
        rules=get_as_tuple("rules"),
        hooks=tuple(options.get("hooks", ())),
        redactors=get_as_tuple("redact"),
        grant_checks=get_as_tuple("trusts_grant"),
        budgets=get_as_tuple("budget"),
        approval_ttl=options.get("approval_ttl"),
        allow_self_approval=options.get("allow_self_approval", True),
    )


def _build_review_spec(value: Any, models: tuple[Provider, ...] | None) -> ReviewSpec:
    """Return the spec for `value`, a `Review` or one reviewer, with a unique name per reviewer."""
    review = value if isinstance(value, Review) else Review(value)
    reviewers: dict[str, ReviewFunction | AgentSpec] = {}
    for reviewer in review.reviewers:
        is_function = callable(reviewer)
        name = getattr(reviewer, "__name__" if is_function else "name", type(reviewer).__name__)
        unique_name = f"{name}#{len(reviewers) + 1}" if name in reviewers else name
        reviewers[unique_name] = (
            reviewer if callable(reviewer) else build_agent_spec(reviewer, models)
        )
    return ReviewSpec(
        reviewers,
        review.max_repairs,
        review.scope == "all",
        review.stream_unreviewed,
        review.timeout,
    )
