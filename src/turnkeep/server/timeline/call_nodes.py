"""The nodes of tool calls and workflow steps, with their questions, decisions and results."""

import re
from typing import Any

from turnkeep.decisions import Approve, DeferredCall, PendingApproval, Question, Settle
from turnkeep.journal import records
from turnkeep.journal.state import State
from turnkeep.messages import ToolCall
from turnkeep.server.timeline.text import format_arguments, truncate_text
from turnkeep.server.timeline.tree import NodeKind, TimelineNode, TimelineTree

_VERBS_BY_DECISION_TAG = frozendict(
    approve="approved", deny="denied", settle="settled", retry="retry allowed"
)


def _get_waiting_status(question: Question) -> str:
    """Return the status of a call while `question` is open."""
    if isinstance(question, PendingApproval):
        return "needs approval"
    if isinstance(question, DeferredCall):
        return "sleeping" if question.is_timer else "needs answer" if question.prompt else "waiting"
    return "unknown"


class CallNodes:
    """Keeps one node of `tree` for each tool call of the conversation `state`.

    Attributes:
        by_call_id: The node of each call.
        projected_call_ids: The calls whose arguments the gate has recorded, with secrets masked.
    """

    def __init__(self, tree: TimelineTree, state: State) -> None:
        self._tree = tree
        self._state = state
        self.by_call_id: dict[str, TimelineNode] = {}
        self.projected_call_ids: set[str] = set()

    def add_call(self, parent: TimelineNode, kind: NodeKind, call: ToolCall) -> TimelineNode:
        """Add and return the node of `call`, which has not passed the gate yet."""
        node = self.by_call_id[call.id] = self._tree.add_node(parent, kind, call.name, "pending")
        node.text = truncate_text(call.arguments)
        return node

    def apply_record(self, record: records.Record) -> bool:
        """Update the node of the call that `record` is about. Return False if there is none."""
        if type(record) is records.ToolStarted:
            return self._apply_start(record)
        if type(record) is records.ToolFinished:
            return self._apply_result(record)
        if type(record) is records.Asked:
            call_id = record.question.call_id
        elif type(record) is records.Decided:
            call_id = self._state.question_states[record.decision.id].question.call_id
        else:
            call_id = getattr(record, "call_id", "")
        if (node := self.by_call_id.get(call_id)) is None:
            return False
        tree = self._tree
        tree.link_record(node)
        match record:
            case records.Asked(question):
                self._show_projection(node, call_id, question.args)
                node.result = truncate_text(getattr(question, "prompt", "") or question.reason)
                tree.set_status(node, _get_waiting_status(question))
            case records.Decided():
                self._apply_decision(node, record)
            case records.StartWithdrawn():
                tree.add_tag(node, "attempt had no effect")
                tree.set_status(node, "pending")
            case records.ResultDelivered():
                tree.add_tag(node, f"delivered by {record.by or 'task token'}")
                if node.end is not None:
                    tree.set_status(node, "settled")
            case records.DeliveryRefused():
                tree.add_tag(node, "delivery refused")
            case _:
                return False
        return True

    def _show_projection(self, node: TimelineNode, call_id: str, args: dict[str, Any]) -> None:
        """Show the recorded `args` of the call `call_id` instead of those that the model wrote."""
        node.text = format_arguments(args)
        self.projected_call_ids.add(call_id)

    def _apply_start(self, record: records.ToolStarted) -> bool:
        """Show the arguments that run, and measure the duration from this attempt."""
        if (node := self.by_call_id.get(record.call_id)) is None:
            return False
        self._tree.link_record(node)
        self._show_projection(node, record.call_id, record.args)
        node.result = ""
        node.start = self._tree.clock
        node.started_at = record.at
        self._tree.set_status(node, "running")
        if record.grant:
            self._tree.add_tag(node, "by grant")
        if record.plan_use:
            self._tree.add_tag(node, "by plan")
        return True

    def _apply_result(self, record: records.ToolFinished) -> bool:
        """Close the call's node with the outcome in `record`."""
        if (node := self.by_call_id.get(record.call_id)) is None:
            return False
        self._tree.link_record(node)
        if record.outcome in ("denied", "not_started"):
            node.start = self._tree.clock
        if record.denial:
            self._show_projection(node, record.call_id, record.denial.args)
        node.result = truncate_text(record.content)
        self._tree.close_node(
            node, "not run" if record.outcome == "not_started" else record.outcome
        )
        if record.taint:
            self._tree.add_tag(node, "untrusted")
        return True

    def _apply_decision(self, node: TimelineNode, record: records.Decided) -> None:
        """Tag `node` with the decision and its author, and end its wait unless votes are due."""
        decision = record.decision
        verb = _VERBS_BY_DECISION_TAG.get(str(decision.__struct_config__.tag), "decided")
        is_edit = type(decision) is Approve and decision.args is not None
        if is_edit:  # The earlier approvals were for other arguments.
            node.tags = tuple(
                re.sub(r"^approved by ", "voided approval by ", tag) for tag in node.tags
            )
        self._tree.add_tag(node, f"{verb} by {decision.by}" if decision.by else verb)
        if is_edit:
            self._tree.add_tag(node, "edited")
        if node.end is not None:
            if type(decision) is Settle:
                self._tree.set_status(node, "settled")
        elif not self._state.question_states[decision.id].is_open:
            node.result = ""
            self._tree.set_status(node, "pending")
