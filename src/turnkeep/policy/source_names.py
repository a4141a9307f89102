"""Names for the sources of untrusted content."""

lazy from hashlib import sha256


def abbreviate_source(text: str, max_chars: int = 200) -> str:
    """Return `text`, or its first `max_chars` characters and a digest of all of it.

    A person vouches for a source by name, so two sources must never share one.
    """
    if len(text) <= max_chars:
        return text
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{text[:max_chars]}… ({digest})"
