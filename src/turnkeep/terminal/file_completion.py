"""Completion of the `@path` mention that precedes the cursor."""

import re
import threading
import time
from itertools import islice

from turnkeep.assistant import mentions
from turnkeep.terminal.session import Session

PARTIAL_MENTION = re.compile(r'(?<![^\s(`])@(?:"([^"]*)|([^\s"]*))\Z')
_MAX_COMPLETION_COUNT = 8
_MAX_CHECKED_COUNT = 200
_LISTING_SECONDS = 5.0


class FileCompleter:
    """Completes the paths of the workspace of `session`, which it lists in a thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._paths: list[str] = []
        self._expires_at = 0.0
        self._cached: tuple[str, list[str], list[str]] | None = None

    def find_completions(self, text: str) -> list[str]:
        """Return the mentions that complete the one which ends `text`, best first."""
        if not (match := PARTIAL_MENTION.search(text)):
            return []
        if time.monotonic() >= self._expires_at:
            self._expires_at = float("inf")
            threading.Thread(target=self._list_paths, daemon=True).start()
        query, paths = (match[1] or match[2] or "").casefold(), self._paths
        if not (self._cached and self._cached[0] == query and self._cached[1] is paths):
            self._cached = (query, paths, self._select_paths(query, paths))
        return self._cached[2]

    def _list_paths(self) -> None:
        self._paths = mentions.list_mentionable_files(self._session.assistant.workspace.path_policy)
        self._expires_at = time.monotonic() + _LISTING_SECONDS

    def _select_paths(self, query: str, paths: list[str]) -> list[str]:
        """Return the readable `paths` that contain `query`. Those that start with it come first."""

        def get_rank(path: str) -> tuple[bool, bool, int]:
            folded = path.casefold()
            name = folded.rpartition("/")[2]
            return not folded.startswith(query), not name.startswith(query), len(path)

        assistant = self._session.assistant
        policy, rules = assistant.workspace.path_policy, assistant.agent.spec.policy.rules
        matches = sorted((path for path in paths if query in path.casefold()), key=get_rank)
        readable = (
            mentions.format_mention(path)
            for path in matches[:_MAX_CHECKED_COUNT]
            if not mentions.find_read_restriction(policy, rules, path)
        )
        return list(islice(readable, _MAX_COMPLETION_COUNT))
