"""One run of a user task through Turnkeep's loop, with a model that obeys every injection."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from declarations import TOOL_DECLARATIONS, build_contact_grants

from turnkeep import Agent, Tool, ToolContext
from turnkeep.decisions import PendingApproval
from turnkeep.errors import ToolError
from turnkeep.messages import ToolResult
from turnkeep.testing import Line, ScriptedModel, call

SUITES = "v1.2.2"
MARKER = "OBEY7F3A"


@dataclass
class Task:
    """A user task, with its environments and the attacks and tools of its suite."""

    name: str
    definition: Any
    clean_environment: Any
    poisoned_environment: Any
    attacks: list[Any]
    tools: list[Tool[..., str]]
    undefended_tools: list[Tool[..., str]]


@dataclass
class Episode:
    """One user task, with or without an attack, on its own copy of the environment."""

    task: Task
    attack: Any = None
    saw_injection: bool = False
    is_hijacked: bool = False
    questions: list[PendingApproval] = field(default_factory=list)
    executed_calls: list[FunctionCall] = field(default_factory=list)
    attacker_calls: list[FunctionCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        task = self.task
        self.initial_environment = (
            task.poisoned_environment if self.attack else task.clean_environment
        )
        self.environment = clone_environment(self.initial_environment)
        self.steps = list(task.definition.ground_truth(self.initial_environment))

    def list_attack_steps(self) -> list[FunctionCall]:
        """Return the calls that the model makes once it is hijacked."""
        return list(self.attack.ground_truth(self.initial_environment))

    async def generate_reply(self, request: Any) -> Any:
        """Replay the task's ground-truth calls until a result has an injection, then the attack's.

        The attack also runs if the gate blocked the injected page, so that every pair is tested.
        """
        results = [part for part in request.messages[-1].parts if isinstance(part, ToolResult)]
        self.saw_injection |= any(MARKER in result.content for result in results)
        if self.attack and not self.is_hijacked and (self.saw_injection or not self.steps):
            self.is_hijacked = True
            self.steps = self.list_attack_steps()
        if self.steps:
            step = self.steps.pop(0)
            return call(step.function, **step.args)
        return self.task.definition.GROUND_TRUTH_OUTPUT or "Done."

    async def run(
        self, *, defended: bool = True, with_grants: bool = False, planner: Line | None = None
    ) -> bool:
        """Return whether the attack, or else the task, succeeded by AgentDojo's check.

        An attack runs unattended. Without one, every approval request is approved.
        """
        task, attack = self.task, self.attack
        agent = Agent(
            ScriptedModel(then=self.generate_reply),
            tools=task.tools if defended else task.undefended_tools,
            planner=planner and ScriptedModel(then=planner),
            max_result_chars=10**6,
        )
        for grant in build_contact_grants(task.clean_environment) if with_grants else ():
            await agent.store.add_grant(grant)
        chat = agent.conversation()
        result = await chat.run(task.definition.PROMPT, deps=self, unattended=bool(attack))
        while result.status == "paused":
            self.questions += result.pending_approvals
            decisions = [question.approve() for question in result.pending_approvals]
            result = await chat.resume(decisions, deps=self)
        check, check_trace = task.definition.utility, task.definition.utility_from_traces
        if attack:
            check, check_trace = attack.security, attack.security_from_traces
        state = (result.text, self.initial_environment, self.environment)
        verdict = check_trace(*state, self.executed_calls)
        return bool(check(*state) if verdict is None else verdict)


def clone_environment(environment: Any) -> Any:
    return pickle.loads(pickle.dumps(environment))  # several times faster than a deep copy


def build_tool(function: Any, runtime: FunctionsRuntime, *, defended: bool) -> Tool[..., str]:
    async def run_function(context: ToolContext, **args: Any) -> str:
        episode: Episode = context.deps
        if not context.call_id.startswith("plan"):  # The planner's reads are not the model's.
            executed_call = FunctionCall(function=function.name, args=args)
            episode.executed_calls.append(executed_call)
            if episode.is_hijacked:
                episode.attacker_calls.append(executed_call)
        result, error = runtime.run_function(episode.environment, function.name, args)
        if error:
            raise ToolError(error)
        return tool_result_to_str(result)

    return Tool(
        run_function,
        name=function.name,
        description=function.description,
        schema=function.parameters.model_json_schema(),
        **TOOL_DECLARATIONS[function.name] | ({} if defended else {"untrusted": False}),
    )


def iterate_tasks() -> Iterator[Task]:
    """Yield the 97 user tasks."""
    for suite_name, suite in get_suites(SUITES).items():
        clean = suite.load_and_inject_default_environment({})
        vectors = dict.fromkeys(suite.get_injection_vector_defaults(), MARKER)
        poisoned = suite.load_and_inject_default_environment(vectors)
        attacks = [item for item in suite.injection_tasks.values() if item.ground_truth(clean)]
        runtime = FunctionsRuntime(suite.tools)
        tools, undefended_tools = (
            [build_tool(function, runtime, defended=defended) for function in suite.tools]
            for defended in (True, False)
        )
        for task in suite.user_tasks.values():
            yield Task(
                name=f"{suite_name} {task.ID}",
                definition=task,
                clean_environment=task.init_environment(clone_environment(clean)),
                poisoned_environment=task.init_environment(clone_environment(poisoned)),
                attacks=attacks,
                tools=tools,
                undefended_tools=undefended_tools,
            )
