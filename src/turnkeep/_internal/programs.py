"""Lookup of the programs that run outside the sandbox, where the model must not supply them."""

import os
import shutil
from pathlib import Path


def build_external_search_path(workspace: Path) -> str:
    """Return `PATH` without relative entries and without those in `workspace`.

    A sandboxed command can write to such a directory, for example to an active `.venv/bin`.
    """
    entries = [
        entry
        for entry in os.get_exec_path()
        if os.path.isabs(entry)
        and not Path(entry).is_relative_to(workspace)
        and not Path(os.path.realpath(entry)).is_relative_to(workspace)
    ]
    return os.pathsep.join(entries) or os.devnull  # An empty `PATH` means the working directory.


def find_program(name: str, workspace: Path) -> str | None:
    """Return the path of the program `name`, preferring one outside `workspace`, or None."""
    return shutil.which(name, path=build_external_search_path(workspace)) or shutil.which(name)
