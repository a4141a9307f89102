"""The options with which this user started each conversation, so that later commands omit them.

The settings name code to import. They are therefore kept in the user's state directory and never in
a store, which other people may be able to write to.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from turnkeep._internal import directories, json_codec
from turnkeep._internal.background_loop import wait
from turnkeep.assistant import Mode
from turnkeep.errors import StoreError, TurnkeepError, UsageError
from turnkeep.journal import chain, records
from turnkeep.models.presets import PRESETS
from turnkeep.stores import Key, Store, defaults


class LaunchSettings(Struct, frozen=True):
    """How a conversation was started. The field names are stored in JSON files.

    Attributes:
        agent: The agent as `module:name`, or None for the assistant.
        directory: The working directory.
        model: The assistant's model, or the `--model` that replaced a user agent's own.
        has_address: Whether a config supplied the model's `base_url`.
        address_variables: The base URL environment variables, such as `OPENAI_BASE_URL`, that were
            set for the agent's models.
        mode: The mode in which the turn resumes.
        allow_rules: The rules that the user added for this conversation in the terminal app.
    """

    agent: str | None
    directory: str
    model: str | None = None
    has_address: bool = False
    address_variables: tuple[str, ...] = ()
    mode: Mode | None = None
    allow_rules: tuple[str, ...] = ()


_decode_settings_file: json_codec.Decoder[dict[str, LaunchSettings]] = json_codec.Decoder(
    dict[str, LaunchSettings]
)


def get_persisted_mode(mode: Mode | None) -> Mode | None:
    """Return the mode to save for `mode`, with its restrictions but not its permissions."""
    if mode is None or mode == "allow-all":
        return None
    return "deny-all" if mode == "deny-all" else "default"


def find_address_variables(model_names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the base URL environment variables that are set for `model_names`."""
    presets = filter(None, (PRESETS.get(name.partition(":")[0]) for name in model_names))
    variables = {
        name
        for preset in presets
        for name in (preset.base_url_variable, preset.claude_url_variable)
    }
    return tuple(sorted(variable for variable in variables if os.environ.get(variable, "").strip()))


def check_address_unchanged(previous: LaunchSettings, current: LaunchSettings) -> None:
    """Raise `UsageError` if `current` has lost a custom API address that `previous` had.

    A conversation that used a private server must not fall back to the provider's public API.
    """
    if current.has_address:
        return
    if previous.has_address and previous.model == current.model:
        raise UsageError(
            f"{previous.model} ran this conversation at a base_url that no trusted config "
            "sets now. Run `turnkeep trust`, or choose a model with --model."
        )
    for variable in previous.address_variables:
        if not os.environ.get(variable, "").strip():
            raise UsageError(
                f"This conversation ran with {variable} set. Without it, the conversation would go "
                "to another address. Set it again, or choose a model with --model."
            )


def find_last_record[R: records.Record](store: Store, key: Key, record_type: type[R]) -> R | None:
    """Return the newest record of `record_type` on the root branch, or None."""
    newest_first = map(chain.decode_entry, reversed(wait(store.read(key))))
    return next(
        (
            record
            for record in newest_first
            if isinstance(record, record_type) and not record.branch
        ),
        None,
    )


def _get_settings_path(key: Key) -> Path:
    return (
        directories.get_state_directory()
        / "origins"
        / f"{sha256(json_codec.encode_json(key)).hexdigest()[:32]}.json"
    )


def _read_settings_by_store(key: Key) -> dict[str, LaunchSettings]:
    """Return the saved settings for `key` by store name. A missing or corrupt file is empty."""
    try:
        return _decode_settings_file(_get_settings_path(key).read_bytes())
    except FileNotFoundError, ValueError:
        return {}


def _get_store_name(store: Store) -> str:
    """Return the path of `store`, or its repr if it is not a file."""
    return str(getattr(store, "path", None) or repr(store))


def load_settings(store: Store, key: Key) -> LaunchSettings | None:
    """Return the saved settings of the conversation `key` in `store`, or None."""
    return _read_settings_by_store(key).get(_get_store_name(store))


def find_store_files(key: Key) -> list[str]:
    """Return the paths of the existing store files in which a conversation `key` was started."""
    return [
        name
        for name in _read_settings_by_store(key)
        if Path(name).is_absolute() and Path(name).is_file()
    ]


def save_settings(store: Store, key: Key, settings: LaunchSettings | None) -> None:
    """Save `settings` for the conversation `key` in `store`. None deletes the saved settings."""
    if load_settings(store, key) == settings:
        return
    with directories.lock_user_settings():  # The file also has the settings for other stores.
        settings_by_store = _read_settings_by_store(key)
        settings_by_store.pop(_get_store_name(store), None)
        if settings:
            settings_by_store[_get_store_name(store)] = settings
        if settings_by_store:
            defaults.write_private_file(
                _get_settings_path(key), json_codec.encode_json(settings_by_store)
            )
        else:
            _get_settings_path(key).unlink(missing_ok=True)


@contextmanager
def save_settings_with_rollback(store: Store, key: Key, settings: LaunchSettings) -> Iterator[None]:
    """Save `settings`, and restore the previous ones if the turn in the block is rejected.

    They are saved first because the process may be killed during the turn. A `StoreError` keeps
    them, because the turn may have started.
    """
    previous = load_settings(store, key)
    save_settings(store, key, settings)
    try:
        yield
    except TurnkeepError as error:
        if not isinstance(error, StoreError):
            save_settings(store, key, previous)
        raise
