"""The options of `turnkeep list` that select and order conversations."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from turnkeep.cli.values import parse_time
from turnkeep.stores import ConversationQuery, SortOrder, WaitKind
from turnkeep.stores.search.query import TIME_FIELDS

type _Status = Literal[
    "running",
    "paused",
    "completed",
    "failed",
    "stopped",
    "rejected",
    "cancelled",
    "handoff",
    "moved",
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ListFilters:
    """The filters of `turnkeep list`.

    Attributes:
        search: Literal text to find, in any letter case, in the title, id, owner or first key.
        status: List only conversations with this status. Interrupted turns count as running.
        key: List only conversations with a turn that has this key, as from `run --key` or `batch`.
        tool: List only conversations that ran or waited for this tool.
        agent_name: List only conversations whose last turn was started by the agent of this name.
        wait: List only conversations with this kind of wait, on `--tool` if that is given.
        created_since: A local date or time, such as 2027-01-31T09:00, or an age, such as 12h.
        created_before: The exclusive end of the time of creation, in the same forms.
        updated_since: The earliest time of the last update, in the same forms.
        updated_before: The exclusive end of the time of the last update, in the same forms.
        sort: The order of the list.
    """

    search: str = ""
    status: _Status | None = None
    key: str | None = None
    tool: str | None = None
    agent_name: str | None = None
    wait: Annotated[tuple[WaitKind, ...], Parameter(negative=(), show_default=False)] = ()
    created_since: str | None = None
    created_before: str | None = None
    updated_since: str | None = None
    updated_before: str | None = None
    sort: SortOrder = "newest"

    def build_query(self, owner: str | None, limit: int) -> ConversationQuery:
        """Return the query for the first `limit` matches of `owner`, or of all owners if None."""
        created_since, created_before, updated_since, updated_before = (
            None if text is None else parse_time(f"--{name.replace('_', '-')}", text)
            for name, text in ((name, getattr(self, name)) for name in TIME_FIELDS)
        )
        return ConversationQuery(
            text=self.search,
            owners=None if owner is None else [owner],
            status=self.status,
            agent=self.agent_name,
            tool=self.tool,
            key=self.key,
            waits=self.wait or None,
            created_since=created_since,
            created_before=created_before,
            updated_since=updated_since,
            updated_before=updated_before,
            sort=self.sort,
            limit=limit,
        )


DEFAULT_LIST_FILTERS = ListFilters()
