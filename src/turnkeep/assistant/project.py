"""`Project`: the user's and a directory's configuration, and whether the latter is trusted."""

import copy
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Unpack

import msgspec

from turnkeep._internal import directories, json_codec
from turnkeep.assistant.config import (
    Config,
    RulesConfig,
    get_user_config_path,
    read_config,
    read_settings_text,
    read_user_config,
)
from turnkeep.assistant.instructions import list_directories_to_repository_root, read_agents_files
from turnkeep.assistant.rule_anchoring import anchor_rules
from turnkeep.mcp import MCPServer, load_servers
from turnkeep.mcp.launch import StdioConfig
from turnkeep.mcp.server import ServerOptions
from turnkeep.stores import defaults

CONFIG_PATH = Path(".turnkeep/config.toml")
MCP_CONFIG_PATH = Path(".mcp.json")

_PROJECT_VARIABLE = re.compile(r"\$\{?(?:CLAUDE|TURNKEEP)_PROJECT_DIR\}?")


class Project:
    """The settings that apply in `directory`. Reading them runs no program.

    Attributes:
        directory: The agent's working directory.
        root: The nearest directory that has settings, up to the git root. Hooks run there.
        agents_files: The text of each applicable `AGENTS.md` by path, with the nearest last.
        trusted_fingerprint: The digest of the settings that the user last trusted, or "".

    Raises:
        UsageError: A settings file is invalid.
    """

    def __init__(self, directory: str | os.PathLike[str] = ".") -> None:
        self.directory = Path(directory).resolve()
        candidates = list_directories_to_repository_root(self.directory)
        self.root = next(
            (
                candidate
                for candidate in candidates
                if (candidate / CONFIG_PATH).is_file() or (candidate / MCP_CONFIG_PATH).is_file()
            ),
            self.directory,
        )
        self._user_config = read_user_config()
        self._configs_by_directory = {
            candidate: _read_project_config(candidate) for candidate in candidates
        }
        self._project_config = self._configs_by_directory[self.root]
        self._mcp_config_bytes = (read_settings_text(self.root / MCP_CONFIG_PATH) or "").encode()
        self.agents_files, self._skipped_file_notices = read_agents_files(candidates)
        servers = self._load_servers()
        self._settings_requiring_trust = list(_describe_settings(self._project_config, servers))
        self._fingerprint = self._compute_fingerprint(self._project_config, servers)
        self.trusted_fingerprint = self._trust_file.read_text() if self._trust_file.exists() else ""

    @property
    def is_trusted(self) -> bool:
        return self.trusted_fingerprint == self._fingerprint

    @property
    def config(self) -> Config:
        """The settings in effect. An untrusted or outer project adds only deny and ask rules."""
        merged = self._user_config
        for directory, config in self._configs_by_directory.items():
            rules = config.rules
            if directory != self.directory:
                rules = anchor_rules(rules, directory)
            if directory == self.root and self.is_trusted:
                overrides = msgspec.structs.replace(config, rules=rules)
            else:
                overrides = Config(rules=msgspec.structs.replace(rules, allow=()))
            merged = merged.merge_overrides(overrides)
        return merged

    @property
    def untrusted_settings(self) -> list[str]:
        """A description of each project setting that is disabled until `grant_trust`."""
        return [] if self.is_trusted else self._settings_requiring_trust

    @property
    def notices(self) -> list[str]:
        """The warnings that a front end should display to the user."""
        if not self.untrusted_settings:
            return self._skipped_file_notices
        trust_state = (
            "have changed since you trusted them"
            if self.trusted_fingerprint
            else "are not trusted yet"
        )
        return [
            f"The settings of {self.root} {trust_state}, so only its deny and ask rules apply. "
            "Review them with: turnkeep trust",
            *self._skipped_file_notices,
        ]

    def create_mcp_servers(self, **options: Unpack[ServerOptions]) -> list[MCPServer]:
        """Return new `MCPServer` objects with `options`, or none if the project is untrusted."""
        return self._load_servers(**options) if self.is_trusted else []

    def grant_trust(self) -> Project:
        """Trust the settings as they were read, and return a copy with them in effect."""
        defaults.write_private_file(self._trust_file, self._fingerprint.encode())
        trusted = copy.copy(self)
        trusted.trusted_fingerprint = self._fingerprint
        return trusted

    def trust_appended_rules(self, allow_rules: Iterable[str]) -> None:
        """Trust the settings as they were read, with `allow_rules` appended to their own."""
        config = self._project_config
        rules = RulesConfig(allow=(*config.rules.allow, *allow_rules))
        extended = msgspec.structs.replace(config, rules=rules)
        fingerprint = self._compute_fingerprint(extended, self._load_servers())
        defaults.write_private_file(self._trust_file, fingerprint.encode())

    def revoke_trust(self) -> None:
        self._trust_file.unlink(missing_ok=True)

    @property
    def _trust_file(self) -> Path:
        return (
            directories.get_state_directory()
            / "trusted"
            / sha256(os.fsencode(self.root)).hexdigest()
        )

    def _load_servers(self, **options: Unpack[ServerOptions]) -> list[MCPServer]:
        """Parse the MCP config as it was read at construction. No server is required to start."""
        if not self._mcp_config_bytes:
            return []
        options["required"] = False
        return load_servers(self.root / MCP_CONFIG_PATH, content=self._mcp_config_bytes, **options)

    def _compute_fingerprint(self, config: Config, servers: list[MCPServer]) -> str:
        """Hash the settings that require trust, and the project scripts that they name."""
        tokens = [
            token
            for hooks in config.hooks.values()
            for hook in hooks
            for token in _tokenize_command(hook.command)
        ]
        for server in servers:
            if isinstance(server.launch, StdioConfig) and server.launch.args:
                # Only the first positional argument: later ones are often data that changes.
                tokens.append(
                    next((arg for arg in server.launch.args if not arg.startswith("-")), "")
                )
            if isinstance(server.launch, StdioConfig):
                tokens.append(server.launch.program)
        scripts = {token: digest for token in tokens if (digest := self._hash_script(token))}
        permissive_config = msgspec.structs.replace(
            config, rules=RulesConfig(allow=config.rules.allow)
        )
        return sha256(
            json_codec.encode_json([permissive_config, scripts, self._mcp_config_bytes])
        ).hexdigest()

    def _hash_script(self, token: str) -> str:
        """Return the SHA-256 of the project file that `token` names, or "" if there is none."""
        with suppress(OSError, ValueError):
            path = self.root / _PROJECT_VARIABLE.sub(lambda _: str(self.root), token)
            if path.is_relative_to(self.root) and path.is_file():
                with path.open("rb") as file:
                    return file_digest(file, "sha256").hexdigest()
        return ""


def _read_project_config(directory: Path) -> Config:
    """Return the config of `directory`, which is empty if it has none or only the user's own."""
    path = directory / CONFIG_PATH
    return Config() if path == get_user_config_path().resolve() else read_config(path)


def _tokenize_command(command: str) -> Iterator[str]:
    """Yield the shell tokens of `command`, except its output files, which change on every run."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    previous_token = ""
    with suppress(ValueError):
        for token in lexer:
            if not previous_token.endswith(">") and previous_token not in ("tee", "-a"):
                yield token
            previous_token = token


def _describe_settings(config: Config, servers: list[MCPServer]) -> Iterator[str]:
    """Yield one line for each setting in `config` and `servers` that requires trust."""
    for event, hooks in config.hooks.items():
        for hook in hooks:
            yield f"hook {event}{f' on {hook.matcher}' if hook.matcher else ''}: {hook.command}"
    for server in servers:
        launch = server.launch
        # Expanded values may contain the user's secrets, so only the names are shown.
        variables = launch.env if isinstance(launch, StdioConfig) else launch.headers
        yield f"server {server.name}: {launch}" + (
            f" (sets {', '.join(variables)})" if variables else ""
        )
    yield from (f"allow {rule}" for rule in config.rules.allow)
    for name, model_config in config.models.items():
        yield f"model {name}: {json.dumps(msgspec.to_builtins(model_config))}"
    for key in ("model", "mode", "limits"):
        if value := getattr(config, key):
            yield f"{key} = {json.dumps(msgspec.to_builtins(value))}"
