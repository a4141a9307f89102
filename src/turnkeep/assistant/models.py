"""Selection and construction of models from the configuration."""

import logging
import os
lazy from difflib import get_close_matches

from turnkeep._internal import secret_registry
from turnkeep.assistant.config import Config, ModelConfig, get_user_config_path
from turnkeep.errors import UsageError
from turnkeep.models.model import Model

log = logging.getLogger("turnkeep")


def get_default_model(config: Config) -> str | None:
    """Return the model name from `TURNKEEP_MODEL`, or else from `config`, or None."""
    return os.environ.get("TURNKEEP_MODEL", "").strip() or config.model


def build_missing_model_error() -> UsageError:
    return UsageError(
        "No model is set. Pass --model PREFIX:NAME, set TURNKEEP_MODEL, or put "
        f'model = "PREFIX:NAME" in {get_user_config_path()}. Example: --model ollama:qwen3'
    )


def register_api_keys(config: Config) -> None:
    """Register the API key and secret headers of every model in `config` as secrets.

    The keys of unused models must also stay out of child processes and journal records.
    """
    for model_config in config.models.values():
        for variable in (model_config.api_key_env or "", *model_config.extra_headers_env.values()):
            secret_registry.register_secret(os.environ.get(variable, "").strip())


def build_model(name: str, config: Config) -> Model:
    """Return the model `name` with its settings from `config`.

    Raises:
        UsageError: A variable that `api_key_env` or `extra_headers_env` names is not set.
    """
    model_config = _find_model_config(Model(name).name, config)
    options = model_config.get_model_options()
    if model_config.api_key_env:
        options["api_key"] = _read_variable(model_config.api_key_env, f"{name} requires an API key")
    options["extra_headers"] = model_config.extra_headers | {
        header: _read_variable(variable, f"{name} requires the header {header}")
        for header, variable in model_config.extra_headers_env.items()
    }
    return Model(name, **options)


def _find_model_config(name: str, config: Config) -> ModelConfig:
    """Return the table of the model `name`, or the defaults. A similarly named table is logged."""
    if name in config.models:
        return config.models[name]
    default_name = config.model and Model(config.model).name
    table_names = {key.lower(): key for key in config.models if key != default_name}
    for match in get_close_matches(name.lower(), table_names, n=1, cutoff=0.85):
        log.warning(
            'The settings in [models."%s"] do not apply to %s. If they should, rename the table.',
            table_names[match],
            name,
        )
    return ModelConfig()


def _read_variable(variable: str, requirement: str) -> str:
    """Return the environment `variable`. If it is blank, raise `UsageError` with `requirement`."""
    if value := os.environ.get(variable, "").strip():
        return value
    raise UsageError(f"{requirement}. Set the {variable} variable.")
