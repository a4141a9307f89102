"""Shrink a window after the provider refused its request as too many tokens or bytes.

Compaction counts an attachment as a fixed number of characters and keeps some prompts whole, so
it alone cannot recover from an oversized attachment or an oversized earlier prompt.
"""

from turnkeep.errors import ModelError
from turnkeep.journal import records
from turnkeep.messages import Text
from turnkeep.models.error_mapping import find_size_limit
from turnkeep.prompt.delimiters import truncate_middle
from turnkeep.turn import compaction
from turnkeep.turn.attachments import (
    is_current_prompt,
    list_attachments,
    measure_text,
    remove_attachments,
    select_by_size,
)
from turnkeep.turn.context import TurnContext
from turnkeep.turn.token_estimator import measure_message

_CAUSE = "The provider refused the request as too large"
_MAX_COMPACTIONS = 3
# Below this fraction of the attachments' size, compacting text cannot fix an excess of bytes.
_MIN_TEXT_RATIO = 0.25
_MIN_TRUNCATED_PROMPT_CHARS = 1000


class OverflowRecovery:
    """The recovery of one model request in `ctx` from its consecutive overflows."""

    def __init__(self, ctx: TurnContext) -> None:
        self._ctx = ctx
        self._compaction_count = 0

    async def shrink_window(self, error: ModelError, *, has_other_models: bool) -> bool:
        """Record the least lossy reduction that may fix `error`, and return whether there was one.

        If `has_other_models`, a fallback may accept the request, so current attachments and pinned
        prompts are kept. Nothing changes if the agent has compaction disabled.
        """
        ctx = self._ctx
        if not compaction.is_enabled(ctx):
            return False
        attachments = await list_attachments(ctx)
        old = [attachment for attachment in attachments if not attachment.is_current]
        current = [attachment for attachment in attachments if attachment.is_current]
        current.sort(key=lambda attachment: attachment.size, reverse=True)
        media_size = sum(attachment.size for attachment in attachments)
        text_size = sum(map(measure_text, ctx.branch.window))
        limit = find_size_limit(str(error), error.status)
        if limit == "each_attachment" and current:  # The provider accepted the old ones before.
            old = []
        elif old and limit and (limit != "request" or media_size > text_size):
            return remove_attachments(ctx, select_by_size(old, media_size // 2), _CAUSE)
        if not limit or (limit == "request" and text_size >= _MIN_TEXT_RATIO * media_size):
            if self._compaction_count < _MAX_COMPACTIONS:
                self._compaction_count += 1
                if await compaction.compact_after_overflow(ctx):
                    return True
            if not has_other_models and _truncate_earlier_prompt(ctx):
                return True
        if has_other_models:
            return False
        return remove_attachments(ctx, select_by_size(old or current, media_size // 2), _CAUSE)


def _truncate_earlier_prompt(ctx: TurnContext) -> bool:
    """Truncate an earlier prompt that is over half of the window, and return whether one was."""
    branch = ctx.branch
    min_chars = max(sum(map(measure_message, branch.window)) // 2, 4 * _MIN_TRUNCATED_PROMPT_CHARS)
    part_stubs = tuple(
        (message_index, part_index, truncate_middle(part.text, len(part.text) // 4))
        for message_index, message in enumerate(branch.window)
        if message.role == "user"
        and measure_text(message) > min_chars
        and not is_current_prompt(branch, message)
        for part_index, part in enumerate(message.parts)
        if type(part) is Text and len(part.text) > _MIN_TRUNCATED_PROMPT_CHARS
    )
    return compaction.record_compaction(ctx, records.Compacted(part_stubs=part_stubs))
