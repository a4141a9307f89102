"""The nodes of a timeline, and the tree that pages, searches and sums them."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from turnkeep.messages import Usage

type NodeKind = Literal[
    "conversation", "turn", "message", "model", "tool", "step", "agent", "review", "event"
]

ROOT_ID = 0

PROBLEM_STATUSES = frozenset(
    {"failed", "denied", "unknown", "stopped", "rejected", "exhausted", "repair", "sent back"}
)


class TimelineNode(Struct, omit_defaults=True, gc=False):
    """One row of a timeline. Its `text` and `result` are cut where they end with an ellipsis.

    `id` increases with the time of creation, and the parent of a turn is 0. `at` is a Unix time.
    `start` and `end` are seconds of the turn's running time, which excludes pauses and downtime;
    `end` is null while the node is open. `waited` is the rest of its duration, in seconds. `usage`
    and `problem_count` include the descendants. `position` is that of the last record that
    changed the node. `started_at` is the Unix time at which a call's last attempt started.
    """

    id: int
    parent: int
    kind: NodeKind
    name: str
    status: str
    at: float
    start: float
    position: int
    end: float | None = None
    waited: float = 0.0
    agent: str = ""
    text: str = ""
    result: str = ""
    tags: tuple[str, ...] = ()
    usage: Usage | None = None
    child_count: int = 0
    problem_count: int = 0
    started_at: float | None = None


class NodePage(Struct):
    """The nodes of one page, oldest first, and the count of those that precede them."""

    nodes: list[TimelineNode]
    earlier_count: int


class TimelineTree:
    """The nodes of one conversation. Each change is stamped with `position`, `at` and `clock`.

    Attributes:
        nodes: Every node, indexed by its id.
        record_positions: The positions of the records that describe each node, by node id.
        position: The position of the record that is being added.
        at: The Unix time of that record.
        clock: The running time of the latest turn at that record, in seconds.
    """

    def __init__(self) -> None:
        self.nodes = [TimelineNode(ROOT_ID, ROOT_ID, "conversation", "", "", 0.0, 0.0, 0)]
        self.record_positions: list[tuple[int, ...]] = [()]
        self.position = 0
        self.at = self.clock = 0.0
        self._child_ids = defaultdict[int, list[int]](list)

    def add_node(
        self, parent: TimelineNode, kind: NodeKind, name: str, status: str = ""
    ) -> TimelineNode:
        """Add and return an open node, as the last child of `parent`."""
        node_id = len(self.nodes)
        position = parent.position = self.position
        node = TimelineNode(node_id, parent.id, kind, name, status, self.at, self.clock, position)
        self.nodes.append(node)
        self.record_positions.append((position,))
        self._child_ids[parent.id].append(node_id)
        parent.child_count += 1
        if status in PROBLEM_STATUSES:
            self._add_to_problem_counts(node, 1)
        return node

    def link_record(self, node: TimelineNode) -> None:
        """Add the current record to those that describe `node`."""
        node.position = self.position
        if self.record_positions[node.id][-1] != self.position:
            self.record_positions[node.id] += (self.position,)

    def set_status(self, node: TimelineNode, status: str) -> None:
        """Set the status of `node`, and update the problem counts of its ancestors."""
        change = (status in PROBLEM_STATUSES) - (node.status in PROBLEM_STATUSES)
        node.status = status
        node.position = self.position
        if change and node.kind != "turn":  # The cause of a turn's status is among its children.
            self._add_to_problem_counts(node, change)

    def _add_to_problem_counts(self, node: TimelineNode, change: int) -> None:
        """Add `change` to the problem count of each ancestor of `node`."""
        while node.id != ROOT_ID:
            node = self.nodes[node.parent]
            node.problem_count += change
            node.position = self.position

    def close_node(self, node: TimelineNode, status: str) -> None:
        """Give `node` the status with which it ends."""
        self.set_status(node, status)
        node.end = self.clock
        waited = self.at - node.at - (node.end - node.start)
        node.waited = waited if waited >= 1 else 0.0

    def add_tag(self, node: TimelineNode, tag: str) -> None:
        """Add `tag` to `node`, unless it has that tag."""
        node.position = self.position
        if tag not in node.tags:
            node.tags += (tag,)

    def add_usage(self, node: TimelineNode, usage: Usage) -> None:
        """Add `usage` to `node` and its ancestors below its turn, which the fold sums itself."""
        while node.id != ROOT_ID and node.kind != "turn":
            node.usage = node.usage + usage if node.usage else usage
            node.position = self.position
            node = self.nodes[node.parent]

    def compute_total_usage(self) -> Usage:
        """Return the usage of all turns, and of the model calls between them."""
        nodes = (self.nodes[node_id] for node_id in self._child_ids[ROOT_ID])
        return sum((node.usage for node in nodes if node.usage), Usage())

    def list_children(self, parent_id: int, before: int | None, limit: int) -> NodePage:
        """Return the last `limit` children of `parent_id` whose ids are less than `before`."""
        return self._build_page(self._child_ids.get(parent_id, []), before, limit)

    def search_nodes(
        self, query: str, problems_only: bool, before: int | None, limit: int
    ) -> NodePage:
        """Return a page of the nodes whose row contains `query`, ignoring letter case."""
        query = query.strip().casefold()
        matching_ids = [
            node.id
            for node in self.nodes[1:]
            if not problems_only or (node.status in PROBLEM_STATUSES and node.kind != "turn")
            if query
            in " ".join(
                (node.name, node.status, node.agent, node.text, node.result, *node.tags)
            ).casefold()
        ]
        return self._build_page(matching_ids, before, limit)

    def list_changed_nodes(self, after: int) -> list[TimelineNode]:
        """Return the nodes that a record past position `after` added or changed, by id."""
        if after >= self.position:
            return []
        return [node for node in self.nodes[1:] if node.position > after]

    def _build_page(self, node_ids: list[int], before: int | None, limit: int) -> NodePage:
        """Return the last `limit` of the ascending `node_ids` that are less than `before`."""
        end = len(node_ids) if before is None else bisect_left(node_ids, before)
        start = max(0, end - limit)
        return NodePage([self.nodes[node_id] for node_id in node_ids[start:end]], start)
