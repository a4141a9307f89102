"""The TLS context that trusts the operating system's certificate store."""

import os
import ssl
import sys
from functools import cache

lazy import truststore


@cache
def get_system_ssl_context() -> ssl.SSLContext | None:
    """Return a context for the system's store, or None if OpenSSL's default files are to be used.

    `SSL_CERT_FILE` and `SSL_CERT_DIR` replace the system's store. On Linux, OpenSSL's files are
    that store if they exist, and truststore would parse them again for each connection, which
    blocks the event loop for about 10 ms.
    """
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return None
    if sys.platform not in ("darwin", "win32") and ssl.get_default_verify_paths().cafile:
        return None
    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
