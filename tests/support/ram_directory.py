"""Temporary directories for tests that make thousands of commits."""

import os
import tempfile

_TMPFS_PATH = "/dev/shm"


def create_ram_directory():
    """Return a `TemporaryDirectory` on tmpfs, if there is one, so that `fsync` does not wait.

    A simulated crash or a killed process leaves the same data there as on a disk.
    """
    parent = _TMPFS_PATH if os.access(_TMPFS_PATH, os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="turnkeep-test-", dir=parent)
