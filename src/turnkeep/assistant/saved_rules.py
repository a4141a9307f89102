"""Saves allow rules to a project's `config.toml`."""

from collections.abc import Sequence
from pathlib import Path

lazy import tomlkit

from turnkeep._internal.directories import lock_user_settings
from turnkeep._internal.identifiers import generate_id
from turnkeep.assistant.config import ConfigError, read_settings_text
from turnkeep.assistant.instructions import list_directories_to_repository_root
from turnkeep.assistant.project import CONFIG_PATH, MCP_CONFIG_PATH, Project
from turnkeep.workspace.file_io import write_atomically


def save_allow_rules(project: Project, rules: Sequence[str]) -> Project:
    """Add `rules` to the config of `project`, trust the result, and return the reloaded project.

    The rest of the file is kept, comments included.

    Raises:
        ConfigError: The file is invalid, links to another place, or has untrusted settings.
    """
    with lock_user_settings():
        current = Project(_find_settings_directory(Project(project.directory)))
        path = current.root / CONFIG_PATH
        if current.untrusted_settings:
            raise ConfigError(path, "", "No rule was saved: the settings are not trusted. /reload.")
        if path.resolve() != path:
            raise ConfigError(path, "", "No rule was saved: the path is a symlink.")
        document = tomlkit.parse(read_settings_text(path) or "")
        allowed = document.setdefault("rules", {}).setdefault("allow", [])
        new_rules = [rule for rule in rules if rule not in allowed]
        allowed.extend(new_rules)
        text = tomlkit.dumps(document)
        if path.exists() and b"\r\n" in path.read_bytes():
            text = text.replace("\n", "\r\n")
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, text.encode(), generate_id("config"))
        current.trust_appended_rules(new_rules)
        return Project(project.directory)


def _find_settings_directory(project: Project) -> Path:
    """Return the directory that has the settings of `project`, or else its repository's top.

    New settings in a subdirectory would hide those that the repository gets later.
    """
    if (project.root / CONFIG_PATH).is_file() or (project.root / MCP_CONFIG_PATH).is_file():
        return project.root
    top_level = list_directories_to_repository_root(project.directory)[-1]
    return project.directory if Path.home().resolve().is_relative_to(top_level) else top_level
