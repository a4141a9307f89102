"""The builders that add each record of a journal to a timeline, with or without its internals."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from turnkeep.journal import phases, records
from turnkeep.journal.record_labels import format_detail
from turnkeep.journal.state import State, TurnSummary
from turnkeep.messages import Message, ToolCall
from turnkeep.server import views
from turnkeep.server.timeline.call_nodes import CallNodes
from turnkeep.server.timeline.text import (
    MAX_MESSAGE_CHARS,
    describe_any_record,
    format_message,
    truncate_text,
)
from turnkeep.server.timeline.tree import (
    PROBLEM_STATUSES,
    ROOT_ID,
    NodeKind,
    TimelineNode,
    TimelineTree,
)

# These get no row: other rows show their effect, or they have none that a reader would look for.
_IMPLICIT_RECORD_TYPES = frozenset(
    {records.Opened, records.Paused, records.Notified, records.Sealed, records.AnswerAccepted}
)
_STATUSES_BY_VERDICT = frozendict(approve="approved", reject="rejected")


class TimelineBuilder(ABC):
    """Builds the `tree` of the conversation `state`, which the caller folds record by record.

    Attributes:
        calls: The nodes of the tool calls.
        open_model_nodes: The model call that has no response yet, by branch id.
        turn_node: The node of the latest turn, or None before the first.
        transcript_messages: The message of each node that was built from the transcript, by id.
        request_sources: For each model call whose request may be shown, by node id: its branch id
            and the position of the last record before its end, which is None while it is open.
    """

    def __init__(self, state: State) -> None:
        self.tree = TimelineTree()
        self.calls = CallNodes(self.tree, state)
        self.open_model_nodes: dict[str, TimelineNode] = {}
        self.turn_node: TimelineNode | None = None
        self.transcript_messages: dict[int, Message] = {}
        self.request_sources: dict[int, tuple[str, int | None]] = {}
        self._state = state
        self._turn_nodes: dict[str, TimelineNode] = {}  # By turn id, until the turn is replaced.
        self._turn_phase: phases.Phase | None = None
        self._message_count = 0
        # The parent of the new nodes of each branch, by branch id.
        self._containers = {"": self.tree.nodes[ROOT_ID]}

    def add_record(self, record: records.AnyRecord, position: int) -> None:
        """Add `record`, which is at `position` and was just folded into the state."""
        tree = self.tree
        turn = self._state.root.turn
        tree.position = position
        tree.at = record.at
        tree.clock = turn.seconds if turn else 0.0
        if type(record) is records.TurnStarted and not record.branch:
            self._add_turn(record)
        elif type(record) is records.TurnsReplaced:
            self._mark_replaced_turns(record)
        else:
            self._apply_record(record)
        if not (turn and (node := self.turn_node)):
            return
        summary = turn.summary
        if summary.usage is not node.usage:
            node.usage = summary.usage
            node.position = position
        if summary.phase.status or node.status != "running":
            self._update_turn_status(node, summary)

    def _update_turn_status(self, node: TimelineNode, summary: TurnSummary) -> None:
        """Close or reopen `node` if the phase in `summary` has changed since the last call."""
        phase = summary.phase
        if phase is self._turn_phase:
            return
        self._turn_phase = phase
        if phase.status is None:
            node.end = None
            self.tree.set_status(node, "running")
            return
        node.result = truncate_text(summary.text)
        self.tree.close_node(node, phase.status)
        self._close_open_nodes(is_final=summary.is_final)
        if summary.is_final:
            self._containers = {"": self.tree.nodes[ROOT_ID]}

    @abstractmethod
    def _apply_record(self, record: records.AnyRecord) -> None:
        """Add or update the nodes that `record` describes, unless it starts a root turn."""

    def _close_open_nodes(self, *, is_final: bool) -> None:
        """Close the model calls that got no response. `is_final` says that the turn is over."""
        for node in self.open_model_nodes.values():
            self.tree.close_node(node, "no response")
        self.open_model_nodes.clear()

    def _mark_replaced_turns(self, record: records.TurnsReplaced) -> None:
        """Tag the turns that the latest one replaces. Their nodes stay, as their records do."""
        turn_ids = list(self._turn_nodes)
        for turn_id in turn_ids[turn_ids.index(record.turn_id) : -1]:
            self.tree.add_tag(self._turn_nodes.pop(turn_id), "replaced")
        self._message_count = len(self._state.root.messages)

    def _add_turn(self, record: records.TurnStarted) -> None:
        """Add the node of a turn of the root branch."""
        tree = self.tree
        name = f"Turn {len(self._state.turns)}"
        node = self.turn_node = tree.add_node(tree.nodes[ROOT_ID], "turn", name, "running")
        self._turn_nodes[record.id] = node
        self._containers[""] = node
        node.agent = self._state.root.agent
        node.text = format_message(record.prompt)
        if record.unattended:
            tree.add_tag(node, "unattended")
        if record.untrusted:
            tree.add_tag(node, "untrusted")
        self._message_count = len(self._state.root.messages)

    def _add_closed_node(
        self, branch_id: str, kind: NodeKind, name: str, text: str, status: str = ""
    ) -> TimelineNode:
        """Add and return a node that has no duration."""
        node = self.tree.add_node(self._containers[branch_id], kind, name, status)
        node.text = text
        node.end = node.start
        return node


class TranscriptTimelineBuilder(TimelineBuilder):
    """Builds the timeline of a principal that may not see internals.

    Its text comes only from what `server.views` lets through, as in the event stream. A response
    appears once it enters the transcript, so the drafts before it are not even counted.
    """

    def _apply_record(self, record: records.AnyRecord) -> None:
        state, tree = self._state, self.tree
        if type(record) is records.ModelRequested and not (record.branch or record.is_workflow):
            if "" not in self.open_model_nodes:
                node = tree.add_node(self._containers[""], "model", "model", "running")
                node.agent = state.root.agent
                self.open_model_nodes[""] = node
        elif type(record) is records.TakenBack and self.turn_node:
            tree.add_tag(self.turn_node, "retracted")
        messages = state.root.messages
        if len(messages) != self._message_count:
            for message in views.filter_messages(messages[self._message_count :], False):
                self._add_message(message)
            self._message_count = len(messages)
        if type(record) is records.Asked and record.question.call_id not in self.calls.by_call_id:
            call = ToolCall(record.question.call_id, record.question.tool)  # a delegate's call
            self.calls.add_call(self._containers[""], "tool", call)
        if type(record) in (records.ModelRequested, records.ModelResponded):
            return
        visible_record = views.filter_record(record, False)
        if not isinstance(visible_record, views.Withheld):
            self.calls.apply_record(visible_record)
        elif isinstance(record, records.ToolStarted | records.ToolFinished):
            self._update_delegate_call(record)

    def _update_delegate_call(self, record: records.ToolStarted | records.ToolFinished) -> None:
        """Set the status, but not the content, of a delegate's call that has asked a question."""
        if node := self.calls.by_call_id.get(record.call_id):
            node.result = ""
            if isinstance(record, records.ToolStarted):
                self.tree.set_status(node, "running")
            else:
                self.tree.close_node(node, "finished")

    def _add_message(self, message: Message) -> None:
        """Add the nodes of a `message` that entered the transcript."""
        if message.role == "tool":
            return
        text = format_message(message)
        if message.role == "assistant" and (node := self.open_model_nodes.pop("", None)):
            node.text = text
            self.tree.close_node(node, "")
            self.transcript_messages[node.id] = message
        elif text:
            node = self._add_closed_node("", "message", message.role, text)
            self.transcript_messages[node.id] = message
        for call in message.tool_calls:
            if self._state.find_open_call(call.id):  # Imported calls have no records.
                # Only arguments that the gate has recorded are shown, since it masks secrets.
                bare_call = ToolCall(call.id, call.name, "")
                self.calls.add_call(self._containers[""], "tool", bare_call)


class FullTimelineBuilder(TimelineBuilder):
    """Builds the timeline with internals: drafts, reviews, child turns and all other records."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        # The nodes of the child turns that are not part of a call or a review, by branch id.
        self._child_turn_nodes: dict[str, TimelineNode] = {}
        self._review_nodes: dict[str, TimelineNode] = {}
        self._draft_nodes: dict[str, tuple[TimelineNode, Message]] = {}
        self._handlers: dict[type[records.Record], Callable[[Any], object]] = {
            records.BranchOpened: self._open_branch,
            records.TurnStarted: self._start_child_turn,
            records.Configured: self._apply_configuration,
            records.ModelRequested: self._open_model_call,
            records.ModelResponded: self._add_response,
            records.ReviewStarted: self._open_review,
            records.ReviewGiven: self._close_review,
            records.MessageAdded: self._add_message,
            records.Spent: self._add_spending,
            records.Resumed: self._apply_resume,
            records.TurnEnded: self._apply_turn_end,
        }

    def _apply_record(self, record: records.AnyRecord) -> None:
        if handler := self._handlers.get(type(record)):
            handler(record)
        elif not (self.calls.apply_record(record) or type(record) in _IMPLICIT_RECORD_TYPES):
            self._add_event(record)
        if record.branch in self._draft_nodes:
            self._update_draft(record.branch)
        if self._child_turn_nodes:
            self._close_child_turns()

    def _close_open_nodes(self, *, is_final: bool) -> None:
        for branch_id in list(self.open_model_nodes):
            self._close_model_call(branch_id, "no response")
        if is_final:
            for node in self._review_nodes.values():
                self.tree.close_node(node, "no verdict")
            self._review_nodes.clear()

    def _add_event(self, record: records.Record) -> TimelineNode:
        """Add and return the node of a record that is not part of another node."""
        label, text = describe_any_record(record)
        status = label if label in PROBLEM_STATUSES else ""
        text = truncate_text(text, MAX_MESSAGE_CHARS) if status else truncate_text(text)
        return self._add_closed_node(record.branch, "event", label, text, status)

    def _open_branch(self, record: records.BranchOpened) -> None:
        """Nest the branch in the call or the review that opened it, or else in a new node."""
        node = self.calls.by_call_id.get(record.branch)
        if node:
            node.kind, node.name = "agent", record.role
        elif record.role == "reviewer":
            node = self._review_nodes.get(record.parent)
        if node is None:
            parent = self._containers[record.parent]
            node = self.tree.add_node(parent, "agent", record.role, "running")
            self._child_turn_nodes[record.branch] = node
        node.agent = record.agent
        self.tree.link_record(node)
        self._containers[record.branch] = node

    def _start_child_turn(self, record: records.TurnStarted) -> None:
        """Show the task of a delegate in its row."""
        node = self._containers[record.branch]
        self.tree.link_record(node)
        if node.name == "delegate":
            node.text = truncate_text(format_message(record.prompt))

    def _close_child_turns(self) -> None:
        """Close each node in `_child_turn_nodes` whose turn has ended."""
        for branch_id, node in list(self._child_turn_nodes.items()):
            branch = self._state.branches.get(branch_id)
            if branch is None or (branch.turn and branch.turn.is_final):
                status = branch.turn.phase.status if branch and branch.turn else None
                self.tree.close_node(node, status or "finished")
                del self._child_turn_nodes[branch_id]

    def _apply_configuration(self, record: records.Configured) -> None:
        """Rename the open model call after a fallback. Its request shows the configuration."""
        node = self.open_model_nodes.get(record.branch)
        if node and node.name != record.model:
            self.tree.add_tag(node, f"fallback from {node.name}")
            node.name = record.model

    def _open_model_call(self, record: records.ModelRequested) -> None:
        if record.is_workflow:
            return
        branch = self._state.branches[record.branch]
        name = branch.config.model if branch.config else "model"
        node = self.tree.add_node(self._containers[record.branch], "model", name, "running")
        node.agent = branch.agent
        self.open_model_nodes[record.branch] = node
        self.request_sources[node.id] = (record.branch, None)

    def _close_model_call(self, branch_id: str, status: str) -> TimelineNode | None:
        """Close and return the open model call of the branch `branch_id`, if it has one."""
        if node := self.open_model_nodes.pop(branch_id, None):
            self.request_sources[node.id] = (branch_id, self.tree.position - 1)
            self.tree.link_record(node)
            self.tree.close_node(node, status)
        return node

    def _add_response(self, record: records.ModelResponded) -> None:
        """Close the model call, and add a node for each of its calls. A workflow has only those."""
        tree, response = self.tree, record.response
        text = format_message(response.message)
        if node := self._close_model_call(record.branch, ""):
            node.name = response.message.model or node.name
            node.text = text
            tree.add_usage(node, response.usage)
            if response.stop_reason not in ("end", "tool_calls"):
                tree.add_tag(node, f"ended by {response.stop_category or response.stop_reason}")
            if record.mute and text:
                tree.add_tag(node, "text held back")
            turn = self._state.branches[record.branch].turn
            if turn and turn.withheld_message:
                tree.set_status(node, "held back")
                self._draft_nodes[record.branch] = (node, turn.withheld_message)
        elif text:
            self._add_closed_node(record.branch, "message", "result", text)
        container = self._containers[record.branch]
        for call in response.message.tool_calls:
            self.calls.add_call(container, "tool" if node else "step", call)

    def _update_draft(self, branch_id: str) -> None:
        """Clear the status of the branch's withheld response if it has entered the transcript."""
        node, message = self._draft_nodes[branch_id]
        branch = self._state.branches.get(branch_id)
        turn = branch.turn if branch else None
        if turn and turn.released_message is message:
            self.tree.set_status(node, "")
        if not (turn and turn.withheld_message is message):
            del self._draft_nodes[branch_id]

    def _open_review(self, record: records.ReviewStarted | records.ReviewGiven) -> None:
        """Add the node of the branch's next pending reviewer, if there is one."""
        turn = self._state.branches[record.branch].turn
        if turn and turn.pending_reviewers:
            container = self._containers[record.branch]
            node = self.tree.add_node(container, "review", turn.pending_reviewers[0], "running")
            self._review_nodes[record.branch] = node

    def _close_review(self, record: records.ReviewGiven) -> None:
        node = self._review_nodes.pop(record.branch)
        node.result = truncate_text(format_detail(record.detail), MAX_MESSAGE_CHARS)
        self.tree.link_record(node)
        self.tree.close_node(node, _STATUSES_BY_VERDICT.get(record.verdict, record.verdict))
        if record.verdict == "approve":
            self._open_review(record)

    def _add_message(self, record: records.MessageAdded) -> None:
        message = record.message
        text = format_message(message)
        if record.kind == "note" or message.role in ("system", "tool") or not text:
            calls = [f"{call.name} {call.arguments}" for call in message.tool_calls]
            results = [result.content for result in message.tool_results]
            name = "note" if record.kind == "note" else f"{message.role} message"
            text = truncate_text(" ".join([text, *calls, *results]).strip())
            node = self._add_closed_node(record.branch, "event", name, text)
        else:
            node = self._add_closed_node(record.branch, "message", message.role, text)
        if record.kind != "note":
            self.tree.add_tag(node, record.kind.replace("_", " "))
        if record.untrusted:
            self.tree.add_tag(node, "untrusted")

    def _add_spending(self, record: records.Spent) -> None:
        node = self._add_closed_node(record.branch, "event", "extra model call", "")
        self.tree.add_usage(node, record.usage)

    def _apply_resume(self, record: records.Resumed) -> None:
        """Close the model calls that a crash interrupted. Only a pause ends without a node."""
        self._close_open_nodes(is_final=False)
        if type(self._turn_phase) is not phases.AwaitingDecision:
            self._add_event(record)

    def _apply_turn_end(self, record: records.TurnEnded) -> None:
        node = self._close_model_call(record.branch, "no response")
        if node and type(record.phase) is phases.Failed:
            node.text = truncate_text(record.phase.failure.partial_text, MAX_MESSAGE_CHARS)
        if phases.is_final(record.phase) and (node := self._review_nodes.pop(record.branch, None)):
            self.tree.close_node(node, "no verdict")
        self._add_event(record)
