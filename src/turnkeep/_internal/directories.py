"""The user's state and configuration directories. `TURNKEEP_HOME` overrides both."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

import platformdirs
lazy from filelock import FileLock


def _get_home_override() -> Path | None:
    home = os.environ.get("TURNKEEP_HOME")
    return Path(home).expanduser().absolute() if home else None


def get_state_directory() -> Path:
    """Return the directory of the default store and undo data."""
    return _get_home_override() or platformdirs.user_state_path("turnkeep", appauthor=False)


def get_mcp_token_directory() -> Path:
    """Return the directory of the OAuth tokens for MCP servers."""
    return get_state_directory() / "mcp-oauth"


def get_config_directory() -> Path:
    """Return the directory of the user's configuration and signing key."""
    return _get_home_override() or platformdirs.user_config_path("turnkeep", appauthor=False)


def lock_user_settings() -> AbstractContextManager[object]:
    """Return the lock that a thread or process holds while it reads and rewrites saved settings."""
    get_state_directory().mkdir(0o700, parents=True, exist_ok=True)
    return FileLock(get_state_directory() / "settings.lock")
