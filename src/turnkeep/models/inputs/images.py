"""Conversion of an image to a format and a size that a provider accepts, with Pillow."""

import math
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from turnkeep.models.inputs.media_types import FittedFile, MediaLimits, UnusableFileError

# Other decoders are not used on untrusted bytes. That of EPS, for one, runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "ICO", "PPM", "HEIF")
_MAX_DECODED_PIXELS = 80_000_000
_PORTABLE_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_JPEG_QUALITY = 85
_SHRINK_FACTOR = 0.75

# An image over the side limit is cut into sections if its height is this multiple of its width.
_MIN_TALL_RATIO = 2.5
_MAX_SECTION_SIDE = 2000  # Providers scale a larger image down themselves.
_MAX_SECTION_COUNT = 16
_SECTION_OVERLAP_RATIO = 0.02  # A line of text that one section cuts is whole in the next.
_MIN_LEGIBLE_SCALE = 0.4


def fit_image(content: bytes, limits: MediaLimits) -> FittedFile | None:
    """Return the image `content` within `limits`, or None if its format is not recognized.

    An image that is already within them keeps its bytes, unless they hold a GPS position. The
    result depends only on the arguments and on the version of Pillow.

    Raises:
        UnusableFileError: The image is damaged, or has too many pixels to decode.
    """
    Image.init()
    try:
        with Image.open(BytesIO(content), formats=[*filter(Image.OPEN.get, _FORMATS)]) as image:
            return _fit_opened_image(image, content, limits)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise UnusableFileError("it has too many pixels") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise UnusableFileError("it is damaged or incomplete") from error


def _fit_opened_image(image: Image.Image, content: bytes, limits: MediaLimits) -> FittedFile:
    """Decode `image`, which was opened from `content`, and convert it if `limits` require that."""
    # A phone's photo with a depth map is a JPEG file that Pillow reports as two frames of MPO.
    is_jpeg = image.format in ("JPEG", "MPO")
    media_type = "image/jpeg" if is_jpeg else f"image/{image.format}".lower()
    has_more_frames = not is_jpeg and getattr(image, "is_animated", False)
    width, height = image.size
    scale = min(1, limits.max_image_side / max(width, height))
    # Sections need more pixels. For some other formats, `getexif` would decode the image.
    is_rotated = is_jpeg and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
    upright_width, upright_height = (height, width) if is_rotated else (width, height)
    may_be_cut = upright_height >= _MIN_TALL_RATIO * upright_width
    draft_scale = min(1, limits.max_image_side / upright_width) if may_be_cut else scale
    image.draft(None, _scale_size(image.size, draft_scale))  # JPEG can be decoded at a lower size.
    if image.width * image.height > _MAX_DECODED_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if (
        scale == 1
        and len(content) <= limits.max_image_bytes
        and media_type.startswith(limits.media_types)
        and image.mode in _PORTABLE_MODES
        and not (has_more_frames or orientation in range(2, 9) or _has_gps_position(image))
    ):
        return FittedFile(content, media_type)
    if orientation in range(5, 9):
        width, height = height, width
    ImageOps.exif_transpose(image, in_place=True)
    pixels = _convert_mode(image)
    is_tall = scale < 1 and height >= _MIN_TALL_RATIO * width
    side = limits.max_image_side
    max_count = min(_MAX_SECTION_COUNT, limits.max_image_count) if is_tall else 1
    if max_count > 1:
        side = min(side, _MAX_SECTION_SIDE)
        max_height = side + (max_count - 1) * (side - int(side * _SECTION_OVERLAP_RATIO))
        scale = min(1, side / width, max_height / height)
    while True:
        resized = pixels.resize(_scale_size((width, height), scale), reducing_gap=3)
        sections = _cut_into_sections(resized, side)
        encoded = [_encode_within_limit(item, limits, is_lossless=not is_jpeg) for item in sections]
        if len(files := list(filter(None, encoded))) == len(sections):
            break
        if resized.size == (1, 1):
            raise ValueError(f"No image fits in {limits.max_image_bytes} bytes.")
        scale *= _SHRINK_FACTOR
    notes = ["Only the first frame of this image is shown."] if has_more_frames else []
    if scale < 1:
        notes += [
            f"This image was scaled from {width}x{height} to {resized.width}x{resized.height}."
        ]
    if len(files) > 1:
        notes += [f"This image is shown in {len(files)} overlapping sections, from top to bottom."]
    return files[0]._replace(
        note=" ".join(notes),
        is_partial=is_tall and scale < _MIN_LEGIBLE_SCALE,
        later_sections=tuple(files[1:]),
    )


def _has_gps_position(image: Image.Image) -> bool:
    """Return whether the EXIF or XMP metadata of `image` has GPS data."""
    has_xmp_position = "GPSLatitude" in str(image.info.get("xmp", ""))
    return has_xmp_position or ExifTags.IFD.GPSInfo in image.getexif()


def _cut_into_sections(image: Image.Image, max_height: int) -> list[Image.Image]:
    """Return `image` as the fewest overlapping sections of at most `max_height` pixels."""
    if image.height <= max_height:
        return [image]
    overlap = int(max_height * _SECTION_OVERLAP_RATIO)
    count = math.ceil((image.height - overlap) / (max_height - overlap))
    step = math.ceil((image.height - overlap) / count)
    return [
        image.crop((0, top, image.width, min(top + step + overlap, image.height)))
        for top in range(0, image.height - overlap, step)
    ]


def _scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """Return `size` multiplied by `scale`, with at least one pixel on each side."""
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _convert_mode(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB or RGBA, without metadata."""
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip values over 255.
        image = image.convert("F")
        _, maximum = image.getextrema()
        factor = 255 / maximum if isinstance(maximum, float) and maximum > 0 else 1
        image = image.point(lambda value: value * factor).convert("L")
    converted = image.convert("RGBA" if image.has_transparency_data else "RGB")
    converted.info = {}
    return converted


def _encode_within_limit(
    image: Image.Image, limits: MediaLimits, *, is_lossless: bool
) -> FittedFile | None:
    """Return `image` as PNG if `is_lossless` and that fits, else as JPEG, or None if too large."""
    for image_format in ("PNG", "JPEG") if is_lossless else ("JPEG",):
        if image_format == "JPEG" and image.mode == "RGBA":
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image).convert("RGB")
        buffer = BytesIO()
        image.save(buffer, image_format, quality=_JPEG_QUALITY, compress_level=3)
        if buffer.tell() <= limits.max_image_bytes:
            return FittedFile(buffer.getvalue(), f"image/{image_format.lower()}")
    return None
