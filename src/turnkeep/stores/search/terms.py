"""The searchable values of a summary. Stores persist them, so a change here needs a migration."""

from typing import Literal
lazy import unicodedata

from turnkeep.decisions import DeferredCall, PendingApproval, Question
from turnkeep.stores.summary import Summary

WaitKind = Literal["approval", "unknown_outcome", "question", "result", "timer"]
"""What a call waits for: an approval, a decision on its outcome, an answer, a result or a time."""

PERSON_WAIT_KINDS: frozenset[WaitKind] = frozenset({"approval", "unknown_outcome", "question"})


def get_wait_kind(question: Question) -> WaitKind:
    """Return what `question` waits for."""
    if isinstance(question, DeferredCall):
        return "question" if question.prompt else "timer" if question.is_timer else "result"
    return "approval" if isinstance(question, PendingApproval) else "unknown_outcome"


def fold_case(text: str) -> str:
    """Return `text` without differences of letter case, Unicode composition or character width."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Turkish has other case pairs for the dotted and dotless i, so all four letters become "i".
    return folded.replace("i\u0307", "i").replace("\u0131", "i")


def normalize_search_phrase(text: str) -> str:
    """Return the substring to find in `build_search_text` for the user's `text`."""
    return " ".join(fold_case(text).split())


def build_search_text(summary: Summary) -> str:
    """Return the normalized fields of `summary`, one per line, so that no phrase spans two."""
    fields = summary.title, summary.id, summary.owner, summary.idempotency_key or ""
    return "\n".join(map(normalize_search_phrase, fields))
