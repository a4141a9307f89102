"""`TurnStep`, and the `TurnContext` through which a step reads and changes a turn."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import Any

from turnkeep import events
from turnkeep._internal.json_codec import to_json_value
from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME, SLEEP_TOOL_NAME
from turnkeep._internal.validation import validate_flag
from turnkeep.gate.grant_cache import GrantCache
from turnkeep.gate.hooks import HookEvent, HookInput, select_hooks
from turnkeep.gate.policy import Policy
from turnkeep.gate.types import AnyTool, ResolvedCall
from turnkeep.journal import phases, records
from turnkeep.journal.result_types import Failure
from turnkeep.journal.state import Branch
from turnkeep.messages import Message
from turnkeep.models.base import Provider
from turnkeep.policy.limits import Limits
from turnkeep.prompt.delimiters import wrap_in_tag
from turnkeep.results import TurnResult
from turnkeep.stores.journal import Journal
from turnkeep.turn import mailbox
from turnkeep.turn.active_agent import ActiveAgent
from turnkeep.turn.branch_cache import BranchCache
from turnkeep.turn.branch_writer import BranchWriter, EndPhase
from turnkeep.turn.output import Output, bind_answer
from turnkeep.turn.spec import AgentSpec, TurnOptions
from turnkeep.turn.view import TurnView
lazy from turnkeep.turn.answer_parser import ParsedAnswer
lazy from turnkeep.turn.guardrails import validate_listed_guardrails


class HaltTurn(BaseException):
    """Ends the root branch's turn in `phase`, from any depth of delegation.

    It is a `BaseException`, so that handlers for the errors of user code do not catch it.
    """

    def __init__(self, phase: EndPhase) -> None:
        self.phase = phase


class TurnStep:
    """Custom logic that runs inside the agent loop. Subclass it, and pass it in `steps=`.

    A step changes the turn only through the methods of `TurnContext`, which append to the journal.
    Those changes survive a restart, and the step's own attributes do not.
    """

    async def before_model(self, ctx: TurnContext) -> None:
        """Run before each model turn, when every earlier tool call has its result.

        Args:
            ctx: The context of the current turn.
        """

    async def before_answer(self, ctx: TurnContext) -> str | None:
        """Run before an answer that satisfies the output contract is accepted.

        Args:
            ctx: The context of the current turn. The answer is `ctx.turn.response`.

        Returns:
            A message that sends the answer back to the model, or None to let it pass.
        """
        return None


class TurnContext(TurnView):
    """One agent's handle on a running turn, as passed to a `TurnStep`.

    It has all the members of `TurnView`. The runtime creates it; each delegate and reviewing agent
    gets its own.

    Args:
        journal: The conversation's journal, claimed for writing.
        branch: The branch on which the turn runs.
        spec: The agent with which the branch began.
        options: The options that the caller passed to `run` or `resume`.
        emit: The function that receives the turn's events.
        parent: The context of the delegating or reviewed agent, or None for the root.
        output: The output contract, if it differs from that of `spec`.
    """

    def __init__(
        self,
        journal: Journal,
        branch: Branch,
        spec: AgentSpec,
        options: TurnOptions,
        emit: events.Emit,
        *,
        parent: TurnContext | None = None,
        output: Output[Any] | None = None,
    ) -> None:
        self.journal = journal
        self.state = journal.state
        self.branch = branch
        self.options = options
        self.emit = emit
        self.parent = parent
        self.root_spec: AgentSpec = parent.root_spec if parent else spec
        self.deps: Any = parent.deps if parent else options.deps
        self.is_workflow = spec.workflow is not None
        self.writer = BranchWriter(journal, branch, emit, is_workflow=self.is_workflow)
        self.cache = BranchCache() if parent else journal.get_cache(BranchCache)
        self.grants: GrantCache = (
            parent.grants if parent else GrantCache(journal.store, journal.key.owner)
        )
        # By question id, so that a call decided during this run is not validated again.
        self.asked_calls: dict[str, ResolvedCall] = {}
        self.parsed_answer: ParsedAnswer | None = None  # The value that validators received.
        self.delegate_semaphore: asyncio.Semaphore | None = None
        self.planner_lock: asyncio.Lock | None = None
        self.created_at = time.monotonic()
        self._initial_spec = spec
        self._initial_output = output or spec.output
        self.agent: ActiveAgent = self._resolve_agent()
        self._task = asyncio.current_task()
        self._initial_cancel_count = self._task.cancelling() if self._task else 0

    async def take_up(self) -> None:
        """Activate the agent that the journal names, and load its tools and instructions.

        The runtime calls this when a run starts and after each handoff. The restrictions of the
        agents that handed off still apply.
        """
        self.agent = self._resolve_agent()
        if self.branch.handoff_chain and self.branch.agent != self.spec.name:
            self._revert_to_initial_agent()
        await self.agent.load_tools_and_instructions(self.deps)
        if self.spec.toolsets and (self.policy.rules or self.policy.hooks):
            lineage = [*self.lineage()]
            tools = [tool for ctx in lineage for tool in ctx.tools.values()]
            validate_listed_guardrails(self.policy, lineage[-1].agent.handoff_chain[0], tools)

    def _resolve_agent(self) -> ActiveAgent:
        """Return the agent that the journal names, with its tools and instructions not loaded."""
        parent_policy = self.parent.policy if self.parent else None
        return ActiveAgent(self._initial_spec, self.branch, self._initial_output, parent_policy)

    def _revert_to_initial_agent(self) -> None:
        """Return the branch to its initial agent, because the active one no longer exists.

        A pending response is abandoned, since it was meant for the removed agent's tools and
        reviewers.
        """
        if self.branch.turn and not self.turn.is_final and self.turn.response:
            self.writer.close_pending_calls(f"the agent {self.branch.agent} no longer exists")
            if self.turn.is_active and self.turn.response:
                self.writer.end_turn(phases.Stopped("agent_removed"))
        self.writer.append_record(records.AgentChanged(self._initial_spec.name))

    # Configuration and restrictions

    @property
    def spec(self) -> AgentSpec:
        """The configuration of the active agent."""
        return self.agent.spec

    @property
    def policy(self) -> Policy:
        """The combined policy of the active agent and those that delegated or handed off to it."""
        return self.agent.policy

    @property
    def provider(self) -> Provider:
        """The model that receives the next request. It changes on a fallback or a handoff."""
        return self.agent.provider

    @property
    def tools(self) -> Mapping[str, AnyTool]:
        """The active agent's tools by name, including toolset tools and built-in tools."""
        return self.agent.tools

    @property
    def model(self) -> str:
        """The name of the model that receives the next request."""
        return self.provider.name

    def lineage(self) -> Iterator[TurnContext]:
        """Yield this context, then each ancestor up to the root's."""
        ctx: TurnContext | None = self
        while ctx:
            yield ctx
            ctx = ctx.parent

    @property
    def limits(self) -> Limits:
        """The tightest of the currently configured limits and those that the turn began with."""
        return self.agent.limits

    @property
    def holds_text(self) -> bool:
        """Whether the model's text is withheld from the event stream until it passes review."""
        if self.spec.reviews and any(
            not review.stream_unreviewed for review in self.spec.reviews.values()
        ):
            return True
        return self.parent is not None and self.parent.holds_text

    @property
    def is_interrupted(self) -> bool:
        """Whether the current asyncio task has been cancelled since this context was created."""
        task = asyncio.current_task()
        assert task
        return task.cancelling() > (self._initial_cancel_count if task is self._task else 0)

    @property
    def unattended(self) -> bool:
        """Whether a call that needs approval is denied, because the turn cannot pause."""
        return any(ctx.turn.unattended for ctx in self.lineage())

    def in_filter(self, tool: str) -> bool:
        """Return whether the turn's `allowed_tools` option admits a tool.

        Args:
            tool: The name of the tool.
        """
        allowed_tools = self.state.root_turn.allowed_tools
        # These two built-in tools reveal only what the filter already admits.
        return (
            allowed_tools is None
            or tool in allowed_tools
            or (tool == SLEEP_TOOL_NAME and self.is_workflow)
            or tool in (READ_RESULT_TOOL_NAME, SEARCH_TOOL_NAME)
        )

    def permits(self, tool: str) -> bool:
        """Return whether `allowed_tools` admits a tool, and no deny rule hides it.

        Args:
            tool: The name of the tool.
        """
        return self.in_filter(tool) and not any(rules.hides(tool) for rules in self.policy.rules)

    def hook_input(self, event: HookEvent, **fields: Any) -> HookInput:
        """Return a `HookInput` that identifies this conversation, its owner and the agent.

        Args:
            event: The hook event.
            **fields: Values for the other fields of `HookInput`.
        """
        owner, conversation_id = self.journal.key
        return HookInput(event, conversation_id, owner or None, self.spec.name, **fields)

    def list_trusted_instructions(self) -> list[str]:
        """Return the instructions of this agent and its ancestors that no attacker can have set."""
        return [ctx.agent.get_trusted_instructions(self.state.inputs) for ctx in self.lineage()]

    @property
    def uses_planner(self) -> bool:
        """Whether planned calls apply: the root agent has a planner, and this is no reviewer."""
        return self.root_spec.planner is not None and all(
            branch.role in ("root", "delegate") for branch in self.branch.iterate_lineage()
        )

    async def ensure_plan(self) -> None:
        """Run the planner, unless it has run for the user's latest message."""
        assert self.root_spec.planner
        await self.root_spec.planner.ensure_plan(self)

    def redacted(self, text: str) -> str:
        """Return text after the redaction that applies to this agent.

        Args:
            text: The text to redact.
        """
        return self.policy.redact_text(text)

    # Operations that change the turn

    async def flush(self) -> None:
        """Wait until every record appended so far is durable."""
        await self.journal.flush()

    def checkpoint(self) -> None:
        """Record pending mailbox messages, and abort the step if the turn is cancelled.

        It aborts by raising a `BaseException` that the loop handles, so do not catch that.
        """
        if self.journal.mailbox_messages:
            mailbox.record_mailbox_messages(self.journal)
            if mailbox.is_cancel_requested(self.journal):
                raise HaltTurn(phases.Cancelled())
        if self.options.should_cancel and self.options.should_cancel():
            raise HaltTurn(phases.Cancelled())
        if self.is_interrupted:
            raise asyncio.CancelledError  # A tool suppressed the original exception.

    def tell_model(self, text: str) -> None:
        """Add a note that the model receives and that the transcript does not show.

        Args:
            text: The note, which is sent as a user message.
        """
        self.writer.append_record(records.MessageAdded(Message.user(text), "note"))

    def remind(self, text: str) -> None:
        """Append a reminder to the newest user-side message.

        Args:
            text: The reminder. It is skipped if it is empty or equals the turn's last reminder.
        """
        reminder = wrap_in_tag("system-reminder", self.redacted(text))
        if text and reminder != self.turn.reminder:
            self.writer.append_record(records.Reminded(reminder))

    def note(self, name: str, data: Any) -> None:
        """Store a value in the journal, so that `notes` returns it even after a restart.

        Args:
            name: The key in `notes`. A later value replaces an earlier one.
            data: A JSON-serializable value.
        """
        self.writer.append_record(records.Noted(name, to_json_value(data)))

    def stop(self, reason: str, *, closing_answer: bool = True) -> None:
        """End the turn with the status `stopped`, unless it has already ended.

        Args:
            reason: The result's `stop_reason`.
            closing_answer: Whether to make one last model call first, with tool use disabled, in
                which the model reports its progress. It is skipped if the output has a schema or if
                answers are reviewed.
        """
        validate_flag("closing_answer", closing_answer)
        if not self.turn.is_active:
            return
        reviews = self.spec.reviews
        is_answer_reviewed = "terminal" in reviews or any(
            review.every_response for review in reviews.values()
        )
        if closing_answer and not (self.agent.output.schema or is_answer_reviewed):
            message = (
                f"The turn is ending ({reason}), and no more tools can be used. "
                "Tell the user what was done and what is left."
            )
            self.writer.append_record(records.Closing(reason, message))
        else:
            self.writer.end_turn(phases.Stopped(reason))

    def finish(self) -> TurnResult[Any]:
        """End the turn without another model call or any later step, and return its result.

        In `before_answer`, this accepts the answer, unless a terminal review or a `stop` hook has
        yet to check it. In every other case the status is `stopped`, with the reason `finished`.
        """
        if self.turn.is_active:
            has_answer = self.turn.response is not None and not self.turn.calls
            has_checks = "terminal" in self.spec.reviews or select_hooks(self.policy.hooks, "stop")
            if has_answer and not has_checks:
                defaults = self.parsed_answer.defaults if self.parsed_answer else ()
                self.writer.append_record(records.AnswerAccepted(defaults=defaults))
            else:
                self.writer.end_turn(phases.Stopped("finished"))
        return TurnResult(
            self.state, self.turn.summary, bind_answer(self.agent.output, self.parsed_answer)
        )

    def finish_failed(self, failure: Failure) -> TurnResult[Any]:
        """End the turn with the status `failed`, and return its result with the work so far.

        A turn that has already ended keeps its status.

        Args:
            failure: The result's `failure`.
        """
        if self.turn.is_active:
            self.writer.end_turn(phases.Failed(failure))
        return self.finish()
