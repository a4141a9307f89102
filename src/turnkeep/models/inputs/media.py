"""Fitting of media to a model's limits, in a thread and once for each file."""

import asyncio
import base64
import re
import threading
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from turnkeep._internal.lru_cache import LruCache
from turnkeep._internal.text_files import decode_text, is_text_type
from turnkeep.messages import Media, Message, Part, Text, ToolResult
from turnkeep.models.inputs.media_types import (
    PDF_TYPE,
    FittedFile,
    MediaLimits,
    UnusableFileError,
    get_media_limits,
)
from turnkeep.models.profiles import ModelProfile
lazy from turnkeep.models.inputs.documents import fit_pdf
lazy from turnkeep.models.inputs.images import fit_image

_MARKUP_PATTERN = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|\?xml|html|svg|!--)"
_MIN_IMAGE_BYTES = 50_000


class FittedMedia(Struct, frozen=True):
    """What a model is sent for one file.

    Attributes:
        media_type: The type to send.
        data: The content to send in base64, None for the original, or `""` for nothing.
        note: The text that accompanies or replaces the file, or `""`.
        is_loss: Whether content is missing, of which the user is warned.
        page_count: The number of pages of a PDF.
        is_verified: Whether the file was decoded, so that a provider is unlikely to refuse it.
        later_sections: The rest of a tall image, of which `data` is the top.
    """

    media_type: str
    data: str | None = None
    note: str = ""
    is_loss: bool = False
    page_count: int = 0
    is_verified: bool = False
    later_sections: tuple[Media, ...] = ()

    @property
    def size(self) -> int:
        """The number of bytes that this value keeps in memory."""
        return len(self.data or "") + sum(len(section.data) for section in self.later_sections)

    @property
    def image_count(self) -> int:
        """The number of images that the provider counts: sections, or the pages of a PDF."""
        return self.page_count or self.media_type.startswith("image/") + len(self.later_sections)

    def measure_data(self, original: Media) -> int:
        """Return the length of all the base64 content to send for `original`."""
        return len(original.data) if self.data is None else self.size

    def get_data(self, original: Media) -> str:
        """Return the base64 content to send for `original`, or `""` if it is left out."""
        return original.data if self.data is None else self.data


# A conversation that is opened again, as by each request to a web server, finds its files here.
_shared_cache = LruCache[tuple[bytes, str, MediaLimits], FittedMedia](
    max_count=4096, max_bytes=64 * 2**20
)
_shared_cache_lock = threading.Lock()


class MediaFitter:
    """The fitted form of each file in one conversation's window, for a model with `limits`."""

    def __init__(self, limits: MediaLimits) -> None:
        self._limits = limits
        self._fitted_by_files: dict[tuple[Media, ...], list[FittedMedia]] = {}

    async def fit_messages(self, messages: Sequence[Message]) -> dict[int, list[FittedMedia]]:
        """Return the fitted forms of each message's files, by its index. Other files are forgotten.

        Files that a model generated are left out, because they are never sent back.
        """
        fitted_by_index = {}
        fitted_by_files = {}
        for index, message in enumerate(messages):
            if message.role != "assistant" and (files := message.media):
                if files not in self._fitted_by_files:
                    fitted = await asyncio.to_thread(_fit_files, files, self._limits)
                    self._fitted_by_files[files] = fitted
                fitted_by_index[index] = fitted_by_files[files] = self._fitted_by_files[files]
        self._fitted_by_files = fitted_by_files
        return fitted_by_index


def get_media_fitter(profile: ModelProfile, memo: dict[Any, Any]) -> MediaFitter:
    """Return the fitter for `profile` in `memo`, which is a conversation's `ModelRequest.memo`."""
    limits = get_media_limits(profile)
    fitter: MediaFitter = memo.setdefault(limits, MediaFitter(limits))
    return fitter


def replace_media(message: Message, fitted_files: list[FittedMedia]) -> Message:
    """Return `message` with `fitted_files` and their notes in place of its files."""
    remaining_fitted = iter(fitted_files)

    def get_replacements(originals: Iterable[Media]) -> tuple[list[Media], list[str]]:
        files, notes = [], []
        for media, fitted in zip(originals, remaining_fitted, strict=False):
            if data := fitted.get_data(media):
                files += [Media(fitted.media_type, data, media.name), *fitted.later_sections]
            if fitted.note:
                notes.append(f"[{media.name or media.media_type}: {fitted.note}]")
        return files, notes

    parts: list[Part] = []
    for part in message.parts:
        if type(part) is Media:
            files, notes = get_replacements([part])
            parts += [*files, *map(Text, notes)]
        elif type(part) is ToolResult:
            files, notes = get_replacements(part.media)
            content = "\n".join([part.content, *notes])
            parts.append(replace(part, content=content, media=tuple(files)))
        else:
            parts.append(part)
    return replace(message, parts=tuple(parts))


def _fit_files(files: Sequence[Media], limits: MediaLimits) -> list[FittedMedia]:
    """Return the fitted forms of one message's `files`. If they are too large, images shrink."""
    fitted_files = [_fit_cached(media, limits) for media in files]
    if sum(fitted.image_count for fitted in fitted_files) > limits.max_image_count:
        limits = limits._replace(max_image_count=1)
        fitted_files = [_fit_cached(media, limits) for media in files]
    total_chars = sum(map(FittedMedia.measure_data, fitted_files, files, strict=True))
    if total_chars * 3 // 4 <= limits.max_message_bytes:
        return fitted_files
    file_count = sum(1 + len(fitted.later_sections) for fitted in fitted_files)
    image_bytes = max(limits.max_message_bytes // file_count, _MIN_IMAGE_BYTES)
    limits = limits._replace(max_image_bytes=min(image_bytes, limits.max_image_bytes))
    return [_fit_cached(media, limits) for media in files]


def _fit_cached(media: Media, limits: MediaLimits) -> FittedMedia:
    """Return the fitted form of `media`, from the process's cache if it is there."""
    key = (sha256(media.data.encode(errors="replace")).digest(), media.media_type, limits)
    with _shared_cache_lock:
        fitted = _shared_cache.peek_value(key)
    if fitted is None:
        try:
            fitted = _fit_media(media, limits)
        except UnusableFileError as error:
            note = f"This file is not shown, because {error}."
            fitted = FittedMedia(media.media_type, "", note, is_loss=True)
    with _shared_cache_lock:
        _shared_cache.put_value(key, fitted)
    return fitted


def _fit_media(media: Media, limits: MediaLimits) -> FittedMedia:
    """Return `media` within `limits`. Its content decides its type, since labels are often wrong.

    A file that cannot be decoded here is left to the provider, which may know its format.

    Raises:
        UnusableFileError: The provider is certain to refuse the file.
    """
    declared_type = media.media_type.partition(";")[0].strip().lower()
    if is_text_type(declared_type) and not declared_type.startswith("image/"):
        content = _decode_base64(media.data) if media.data else b""
        try:
            decode_text(content)
        except ValueError:
            raise UnusableFileError("its encoding is not UTF-8 or UTF-16") from None
        data = base64.b64encode(content).decode()
        return FittedMedia(declared_type, None if data == media.data else data, is_verified=True)
    content = _decode_base64(media.data)
    fitted = _fit_content(content, limits)
    if fitted is None and declared_type == "image/svg+xml":
        return FittedMedia("text/xml", is_verified=True)
    if fitted is None and not declared_type.startswith(limits.media_types):
        return FittedMedia(declared_type, is_verified=True)  # The encoder sends a note instead.
    is_verified = fitted is not None
    if fitted is None:
        _validate_unrecognized_content(content, declared_type, limits)
        fitted = FittedFile(content, declared_type)
    data = base64.b64encode(fitted.content).decode()
    return FittedMedia(
        fitted.media_type,
        None if data == media.data else data,
        fitted.note,
        fitted.is_partial,
        fitted.page_count,
        is_verified,
        tuple(Media.from_bytes(item.content, item.media_type) for item in fitted.later_sections),
    )


def _decode_base64(data: str) -> bytes:
    """Decode `data`, which may be a `data:` URL, URL-safe, wrapped or unpadded."""
    try:
        payload = data.partition(",")[2] if data.startswith("data:") else data
        content = base64.b64decode(payload.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise UnusableFileError("its data is not base64") from None
    if not content:
        raise UnusableFileError("it is empty")
    return content


def _fit_content(content: bytes, limits: MediaLimits) -> FittedFile | None:
    """Return `content` within `limits` if it is a PDF or an image that the model can be sent."""
    if b"%PDF-" in content[:1024] and PDF_TYPE.startswith(limits.media_types):
        if fitted := fit_pdf(content, limits):
            return fitted
    return fit_image(content, limits) if "image/jpeg".startswith(limits.media_types) else None


def _validate_unrecognized_content(content: bytes, media_type: str, limits: MediaLimits) -> None:
    """Raise `UnusableFileError` if `content` is a web page, or too large for its `media_type`."""
    if re.match(_MARKUP_PATTERN, content[:1024]):
        raise UnusableFileError("it holds HTML or XML, which does not match its type")
    is_image = media_type.startswith("image/")
    if len(content) > (limits.max_image_bytes if is_image else limits.max_message_bytes):
        raise UnusableFileError("it is too large")
