"""Reduction of a PDF to the pages that a provider accepts, with pypdf."""

from io import BytesIO

from pypdf import PdfReader, PdfWriter
from pypdf.errors import FileNotDecryptedError

from turnkeep.models.inputs.media_types import PDF_TYPE, FittedFile, MediaLimits, UnusableFileError


def fit_pdf(content: bytes, limits: MediaLimits) -> FittedFile | None:
    """Return the leading pages of the PDF `content` that fit `limits`, or None if it is unreadable.

    A document that is already within them, and not encrypted, keeps its bytes.

    Raises:
        UnusableFileError: The document needs a password, or has no page that fits.
    """
    try:
        reader = PdfReader(BytesIO(content))
        total_count = len(reader.pages)
        page_count = min(total_count, limits.max_pdf_pages or total_count)
        if page_count < total_count or reader.is_encrypted:
            content = _extract_pages(reader, page_count)
        while page_count and len(content) > limits.max_message_bytes:
            page_count = int(page_count * min(0.9, limits.max_message_bytes / len(content)))
            content = _extract_pages(reader, page_count)
    except FileNotDecryptedError:
        raise UnusableFileError("it needs a password") from None
    except Exception:  # pypdf raises many types for a damaged file.
        return None
    if not page_count:
        raise UnusableFileError("it is too large" if total_count else "it has no pages")
    note = f"Only pages 1 to {page_count} of the {total_count} of this document are shown."
    is_partial = page_count < total_count
    return FittedFile(content, PDF_TYPE, note if is_partial else "", page_count, is_partial)


def _extract_pages(reader: PdfReader, page_count: int) -> bytes:
    """Return a PDF of the first `page_count` pages of `reader`."""
    writer = PdfWriter()
    writer.append(reader, pages=(0, page_count), import_outline=False)
    buffer = BytesIO()
    writer.write(buffer)
    return buffer.getvalue()
