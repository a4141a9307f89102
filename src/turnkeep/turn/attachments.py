"""List the files in a branch's window, and replace them with stubs at a recorded break."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from turnkeep import events
from turnkeep.journal import records
from turnkeep.journal.state import Branch
from turnkeep.messages import Media, Message, ToolResult
from turnkeep.models.inputs.media import FittedMedia, get_media_fitter
from turnkeep.models.inputs.media_types import DEFAULT_MAX_REQUEST_BYTES
from turnkeep.models.model import Model
from turnkeep.turn import compaction
from turnkeep.turn.context import TurnContext
from turnkeep.turn.token_estimator import MEDIA_CHARS, measure_message

log = logging.getLogger("turnkeep")

_OVER_LIMIT_CAUSE = "The request would pass the provider's limit on its size or its images"
# The rest of a request's limit is left for tool definitions, JSON syntax and multi-byte text.
_USABLE_REQUEST_RATIO = 0.9


class Attachment(NamedTuple):
    """One file in the window.

    Attributes:
        media_index: Its index in `ToolResult.media`, or 0 if the part is the file itself.
        size: The length of what the model is sent for it, in base64.
        image_count: The number of sections of an image, or the number of pages of a PDF.
        is_verified: Whether it was decoded, so that a provider is unlikely to refuse it.
        is_seen: Whether a response follows it, which shows that a provider has accepted it.
        is_in_prompt: Whether it belongs to this turn's prompt or to the newest prompt.
    """

    message_index: int
    part_index: int
    media_index: int
    media: Media
    size: int
    image_count: int
    is_verified: bool
    is_seen: bool
    is_in_prompt: bool

    @property
    def is_current(self) -> bool:
        """Whether the model still needs the file, so that its removal is a loss to report."""
        return self.is_in_prompt or not self.is_seen


def measure_text(message: Message) -> int:
    """Return the size of `message` in characters, without its media."""
    return measure_message(message) - MEDIA_CHARS * len(message.media)


def is_current_prompt(branch: Branch, message: Message) -> bool:
    """Return whether `message` is this turn's prompt or the newest prompt."""
    prompts = (branch.turn.started.prompt if branch.turn else None, branch.latest_prompt)
    return any(compaction.is_copy_of_prompt(message, prompt) for prompt in prompts)


async def list_attachments(ctx: TurnContext) -> list[Attachment]:
    """Return the files in the window that the current model is sent, oldest first."""
    window = ctx.branch.window
    if isinstance(ctx.provider, Model):
        fitter = get_media_fitter(ctx.provider.profile, ctx.cache.request_memo)
        fitted_by_index = await fitter.fit_messages(window)
    else:
        fitted_by_index = {
            index: [FittedMedia(media.media_type) for media in message.media]
            for index, message in enumerate(window)
            if message.media
        }
    last_response_index = next(
        (index for index in reversed(range(len(window))) if window[index].role == "assistant"), -1
    )
    attachments = []
    for message_index, fitted_files in fitted_by_index.items():
        message = window[message_index]
        positions = [
            (message_index, part_index, media_index, media)
            for part_index, part in enumerate(message.parts)
            if isinstance(part, Media | ToolResult)
            for media_index, media in enumerate([part] if isinstance(part, Media) else part.media)
        ]
        attachments += [
            Attachment(
                *position,
                size=size,
                image_count=fitted.image_count,
                is_verified=fitted.is_verified,
                is_seen=message_index < last_response_index,
                is_in_prompt=is_current_prompt(ctx.branch, message),
            )
            for position, fitted in zip(positions, fitted_files, strict=True)
            if (size := fitted.measure_data(position[-1]))
        ]
    return attachments


def select_by_size(attachments: Iterable[Attachment], min_size: int) -> list[Attachment]:
    """Return the first of `attachments`, and as many more as make their sizes total `min_size`."""
    selected = []
    for attachment in attachments:
        selected.append(attachment)
        if (min_size := min_size - attachment.size) <= 0:
            break
    return selected


def remove_attachments(ctx: TurnContext, attachments: list[Attachment], cause: str) -> bool:
    """Replace `attachments` with stubs, and return whether there were any.

    The removal of current ones is also a notice, which begins with the clause `cause`.
    """
    record = records.Compacted()
    lost_names = []
    for attachment in attachments:
        name = attachment.media.name or attachment.media.media_type
        stub = f"[Removed to save space: {name}.]"
        if attachment.is_current:
            lost_names.append(name)
            stub = (
                f"[{cause}, so {name} was left out. "
                "You cannot see it. Say so, and do not guess its content.]"
            )
        part = ctx.branch.window[attachment.message_index].parts[attachment.part_index]
        if isinstance(part, ToolResult):
            content = record.stubs.get(part.call_id, part.content)
            record.stubs[part.call_id] = f"{content}\n{stub}".lstrip("\n")
            indexes = record.kept_media.setdefault(part.call_id, [*range(len(part.media))])
            indexes.remove(attachment.media_index)
        else:
            record.part_stubs += ((attachment.message_index, attachment.part_index, stub),)
    if lost_names:
        others = f" and {len(lost_names) - 1} more files were" if lost_names[1:] else " was"
        notice = f"{cause}, so {lost_names[0]:.200}{others} left out."
        log.warning("%s", notice)
        ctx.emit(events.Notice(notice))
    return compaction.record_compaction(ctx, record)


async def enforce_media_limits(ctx: TurnContext) -> None:
    """Remove files from the window if the next request would pass a limit of the model's profile.

    Old files are removed until half of each limit is free, so that breaks in the prompt cache are
    rare. Current files are removed only if no model could otherwise be called.
    """
    if not (isinstance(ctx.provider, Model) and compaction.is_enabled(ctx)):
        return
    profile = ctx.provider.profile
    attachments = await list_attachments(ctx)
    max_size = _USABLE_REQUEST_RATIO * (profile.max_request_bytes or DEFAULT_MAX_REQUEST_BYTES)
    max_count = profile.max_image_count or float("inf")
    text_size = sum(map(measure_text, ctx.branch.window))
    size = sum(attachment.size for attachment in attachments)
    count = sum(attachment.image_count for attachment in attachments)
    if size + text_size <= max_size and count <= max_count:
        return
    removed = []
    # The oldest files are removed first, then current ones that were seen, then the last ones.
    current = [attachment for attachment in attachments if attachment.is_current]
    current.sort(key=lambda attachment: attachment.is_seen)
    for attachment in [*(item for item in attachments if not item.is_current), *current[::-1]]:
        if attachment.is_current:
            is_too_large = profile.max_request_bytes and size > max_size
            if len(ctx.spec.models) > 1 or not (is_too_large or count > max_count):
                break
        elif size + text_size <= max_size / 2 and count <= max_count / 2:
            continue
        removed.append(attachment)
        size -= attachment.size
        count -= attachment.image_count
    remove_attachments(ctx, removed, _OVER_LIMIT_CAUSE)
