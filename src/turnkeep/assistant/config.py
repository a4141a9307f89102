"""The schema and parser of `config.toml`. Each error names the file, the key and the remedy."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from turnkeep._internal import directories
from turnkeep.assistant import Mode
from turnkeep.errors import UsageError
from turnkeep.gate.command_hooks import (
    DEFAULT_COMMAND_TIMEOUT_SECONDS,
    HOOK_EVENTS_BY_PROTOCOL_NAME,
    compile_tool_matcher,
)
from turnkeep.gate.rules import Rule
from turnkeep.models.model import Model
from turnkeep.models.prices import Price
from turnkeep.policy.limits import Limits

MAX_FILE_BYTES = 256 * 1024


class ConfigError(UsageError):
    """A user or project settings `file` is invalid. `key` is the dotted key at fault, if any."""

    def __init__(self, file: Path, key: str, problem: str) -> None:
        super().__init__(f"{file}: {key}: {problem}" if key else f"{file}: {problem}")


class _Table(Struct, frozen=True, omit_defaults=True):
    """Base class of the structs that represent TOML tables."""


class ModelConfig(_Table, frozen=True):
    """A `[models."PREFIX:NAME"]` table. Its keys are arguments of `Model`, with two exceptions.

    Attributes:
        api_key_env: The name of the environment variable that holds the API key.
        extra_headers_env: For each header with a secret value, the name of its variable.
    """

    base_url: str | None = None
    api_key_env: str | None = None
    region: str | None = None
    project: str | None = None
    context_window: Annotated[int, Meta(gt=0)] | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    temperature: float | None = None
    price: Price | None = None
    reasoning: str | int | None = None
    parallel_tool_calls: bool = True
    cache: bool | str = True
    profile: str | dict[str, Any] | None = None
    extra_headers: dict[str, str] = {}
    extra_headers_env: dict[str, str] = {}
    extra_body: dict[str, Any] = {}

    def get_model_options(self) -> dict[str, Any]:
        """Return the arguments of `Model` that do not come from the environment."""
        options = msgspec.structs.asdict(self)
        del options["api_key_env"], options["extra_headers_env"]
        for name in ("reasoning", "cache"):
            if isinstance(options[name], str):
                options[name] = options[name].strip().lower()
        return options


class RulesConfig(_Table, frozen=True):
    """The `[rules]` table, with each rule as unparsed text."""

    deny: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    known_names: tuple[str, ...] = ()


class HookConfig(_Table, frozen=True):
    """A `[[hooks.EVENT]]` table. `timeout` is in seconds."""

    command: Annotated[str, Meta(min_length=1)]
    matcher: str = ""
    timeout: Annotated[float, Meta(gt=0)] = DEFAULT_COMMAND_TIMEOUT_SECONDS


class Config(_Table, frozen=True):
    """The contents of one `config.toml`, or of several that were merged."""

    model: str | None = None
    mode: Mode | None = None
    models: dict[str, ModelConfig] = {}
    limits: dict[str, Any] = {}  # Only the limits that the file sets.
    rules: RulesConfig = RulesConfig()
    hooks: dict[str, tuple[HookConfig, ...]] = {}

    def merge_overrides(self, overrides: Config) -> Config:
        """Return this config with `overrides` applied.

        Rules and hooks are concatenated. For other settings `overrides` takes precedence, with each
        limit and each model considered separately.
        """
        return Config(
            model=overrides.model or self.model,
            mode=overrides.mode or self.mode,
            models=self.models | overrides.models,
            limits=self.limits | overrides.limits,
            rules=RulesConfig(
                deny=self.rules.deny + overrides.rules.deny,
                ask=self.rules.ask + overrides.rules.ask,
                allow=self.rules.allow + overrides.rules.allow,
                known_names=self.rules.known_names + overrides.rules.known_names,
            ),
            hooks={
                event: self.hooks.get(event, ()) + overrides.hooks.get(event, ())
                for event in self.hooks | overrides.hooks
            },
        )


def read_settings_text(file: Path) -> str | None:
    """Return the text of `file` without a BOM and with LF line endings, or None if absent."""
    if not file.is_file():
        return None
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(
                file, "", f"The file exceeds {MAX_FILE_BYTES // 1024} KB. Shorten it."
            )
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(file, "", "The file is not valid UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(file, "", f"The file cannot be read: {error.strerror}.") from None


def read_config(file: Path) -> Config:
    """Parse and validate the TOML `file`. A missing file yields the default config."""
    text = read_settings_text(file) or ""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        remedy = 'Enclose strings in straight quotes: key = "text".'
        if "\xa0" in text:
            remedy = "Replace its no-break spaces (U+00A0) with regular spaces."
        elif "\\" in str(error) or "hex" in str(error):
            remedy = "Enclose strings that contain backslashes in single quotes."
        raise ConfigError(file, "", f"The file is not valid TOML: {error}. {remedy}") from None
    return _ConfigParser(file).parse_config(document)


def get_user_config_path() -> Path:
    return directories.get_config_directory() / "config.toml"


def read_user_config() -> Config:
    return read_config(get_user_config_path())


class _ConfigParser:
    """Validates a TOML document one key at a time, so that each error can name its key."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def parse_config(self, document: dict[str, Any]) -> Config:
        """Validate the top-level `document` and return it as a `Config`."""
        self._reject_unknown_names(Config.__struct_fields__, document, "")
        model = self._convert_value(str | None, document.get("model"), "model")
        if model is not None:
            self._parse_with("model", Model, model)
        mode = document.get("mode")
        if mode is not None:
            mode = self._convert_value(str, mode, "mode").strip().lower()
            self._reject_unknown_names(get_args(Mode), [mode], "mode", name_kind="mode")
        limits = document.get("limits", {})
        self._parse_table(Limits, limits, "limits")
        return Config(
            model=model,
            mode=mode,
            models=self._parse_models(
                self._convert_value(dict, document.get("models", {}), "models")
            ),
            limits=limits,
            rules=self._parse_rules(document.get("rules", {})),
            hooks=self._parse_hooks(self._convert_value(dict, document.get("hooks", {}), "hooks")),
        )

    def _parse_models(self, tables: dict[str, Any]) -> dict[str, ModelConfig]:
        """Validate the `[models]` table, and return its entries by normalized model name."""
        models = {}
        for name, table in tables.items():
            key = f'models."{name}"'
            if "price" in self._convert_value(dict, table, key):
                self._parse_table(Price, table["price"], f"{key}.price")
            model_config = self._parse_table(ModelConfig, table, key)
            create_model = partial(Model, **model_config.get_model_options())
            models[self._parse_with(key, create_model, name).name] = model_config
        return models

    def _parse_rules(self, table: Any) -> RulesConfig:
        """Validate the `[rules]` table, including the syntax of each rule."""
        rules = self._parse_table(RulesConfig, table, "rules")
        for kind in RulesConfig.__struct_fields__:
            for text in getattr(rules, kind):
                self._reject_invisible_characters(f"rules.{kind}", text)
                self._parse_with(f"rules.{kind}", Rule.parse, text)
        return rules

    def _parse_hooks(self, tables_by_event: dict[str, Any]) -> dict[str, tuple[HookConfig, ...]]:
        """Validate the `[hooks]` table. Each event has one table or an array of tables."""
        self._reject_unknown_names(
            HOOK_EVENTS_BY_PROTOCOL_NAME, tables_by_event, "hooks", name_kind="event"
        )
        hooks = {}
        for event, tables in tables_by_event.items():
            key = f"hooks.{event}"
            table_list = tables if isinstance(tables, list) else [tables]
            hooks[event] = tuple(self._parse_table(HookConfig, table, key) for table in table_list)
            for hook in hooks[event]:
                self._reject_invisible_characters(f"{key}.command", hook.command)
                self._reject_invisible_characters(f"{key}.matcher", hook.matcher)
                self._parse_with(f"{key}.matcher", compile_tool_matcher, hook.matcher)
        return hooks

    def _parse_table[S: Struct](self, struct_type: type[S], value: Any, key: str) -> S:
        """Convert `value` at `key` to `struct_type`, rejecting unknown keys."""
        self._reject_unknown_names(
            struct_type.__struct_fields__, self._convert_value(dict, value, key), key
        )
        table: S = self._convert_value(struct_type, value, key)
        return table

    def _reject_unknown_names(
        self, known_names: Iterable[str], names: Iterable[str], key: str, name_kind: str = "key"
    ) -> None:
        """Raise `ConfigError`, with a suggestion, if one of `names` is not in `known_names`."""
        choices = {name.lower(): name for name in known_names}
        for name in names:
            if name not in choices.values():
                close_matches = difflib.get_close_matches(name.lower(), choices, 1)
                suggestion = (
                    f"Did you mean {choices[close_matches[0]]!r}? " if close_matches else ""
                )
                choice_list = ", ".join(choices.values())
                problem = (
                    f"There is no {name_kind} {name!r}. {suggestion}Choose from: {choice_list}."
                )
                raise ConfigError(self._file, key, problem)

    def _convert_value(self, expected_type: Any, value: Any, key: str) -> Any:
        """Convert `value` at `key` to `expected_type`, reporting a mismatch in TOML's terms."""
        try:
            return msgspec.convert(value, expected_type)
        except msgspec.ValidationError as error:
            problem, _, nested_path = str(error).partition(" - at `$")
            problem = re.sub(r"\bobject\b", "table", problem.replace(" | null", ""))
            raise ConfigError(
                self._file, key + nested_path.rstrip("`"), problem.rstrip(".") + "."
            ) from None

    def _reject_invisible_characters(self, key: str, text: str) -> None:
        """Raise `ConfigError` if `text` contains an invisible character or unusual whitespace.

        A rule that was pasted from a web page can otherwise look correct and never match.
        """
        if match := re.search(r"[^\S \t\n]|[\u200b\ufeff]", text):
            problem = f"{text!r} contains the invisible character U+{ord(match[0]):04X}. Retype it."
            raise ConfigError(self._file, key, problem)

    def _parse_with[T](self, key: str, parse: Callable[[str], T], text: str) -> T:
        """Return `parse(text)`, converting a `UsageError` to a `ConfigError` for `key`."""
        try:
            return parse(text)
        except UsageError as error:
            raise ConfigError(self._file, key, str(error)) from None
