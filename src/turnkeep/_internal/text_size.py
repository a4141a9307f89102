"""The size of text in UTF-8, which predicts its token count better than its length does."""


def count_utf8_bytes(text: str) -> int:
    """Return the length of `text` in UTF-8. A lone surrogate counts as three bytes."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
