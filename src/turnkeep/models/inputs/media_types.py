"""The values that pass between the media cache and the image and PDF converters."""

import sys
from typing import NamedTuple

from turnkeep.models.profiles import ModelProfile

PDF_TYPE = "application/pdf"

# These apply where a profile has no limit. They bound the cost of each request.
_DEFAULT_MAX_IMAGE_SIDE = 8000
DEFAULT_MAX_REQUEST_BYTES = 32_000_000

_MEDIA_RATIO = 0.8  # The fraction of a request that the files of one message may fill.
_BYTES_PER_BASE64_CHAR = 0.75


class MediaLimits(NamedTuple):
    """What a model accepts. Sizes in bytes are those of a file before base64 encoding.

    Attributes:
        media_types: The prefixes of the accepted media types.
        max_image_side: The maximum width and height of an image, in pixels.
        max_message_bytes: The maximum total size of the files in one message.
        max_pdf_pages: The maximum number of pages of a PDF, or None.
        max_image_count: The maximum number of images in one message.
    """

    media_types: tuple[str, ...]
    max_image_side: int
    max_image_bytes: int
    max_message_bytes: int
    max_pdf_pages: int | None
    max_image_count: int


def get_media_limits(profile: ModelProfile) -> MediaLimits:
    """Return the limits that `profile` puts on a file, whatever else a request holds.

    The side limit for many images always applies, so that a further image never changes earlier
    ones, which would invalidate the prompt cache.
    """
    message_chars = (profile.max_request_bytes or DEFAULT_MAX_REQUEST_BYTES) * _MEDIA_RATIO
    image_chars = min(profile.max_image_bytes or message_chars, message_chars)
    sides = filter(None, [profile.max_image_side, profile.many_images_max_side])
    return MediaLimits(
        profile.media_type_prefixes,
        min(sides, default=_DEFAULT_MAX_IMAGE_SIDE),
        int(image_chars * _BYTES_PER_BASE64_CHAR) - 2,  # Padding adds up to two bytes.
        int(message_chars * _BYTES_PER_BASE64_CHAR),
        min(filter(None, [profile.max_pdf_pages, profile.max_image_count]), default=None),
        profile.max_image_count or sys.maxsize,
    )


class FittedFile(NamedTuple):
    """A file within a model's limits.

    Attributes:
        note: What the model is told about the conversion, or `""`.
        page_count: The number of pages of a PDF.
        is_partial: Whether pages were removed, or an image was scaled until it is illegible.
        later_sections: The rest of a tall image, of which `content` is the top.
    """

    content: bytes
    media_type: str
    note: str = ""
    page_count: int = 0
    is_partial: bool = False
    later_sections: tuple[FittedFile, ...] = ()


class UnusableFileError(Exception):
    """No form of a file can be sent. The message is a clause that says why."""
