"""Loading of agents and stores from the `--agent`, `--store` and `--model` options."""

import atexit
import gc
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from turnkeep.cli.logs import log_to_console
from turnkeep.cli.output import print_stderr, redirect_stdout_to_stderr
from turnkeep.errors import TurnkeepError, UsageError
from turnkeep.stores import MemoryStore, Store, defaults, open_store
lazy from turnkeep.assistant import Assistant, Mode, Project
lazy from turnkeep.assistant.config import read_user_config
lazy from turnkeep.assistant.models import build_model
lazy from turnkeep.runtime.agent import Agent


def parse_agent_reference(reference: str) -> tuple[str, str]:
    """Split `module:name`. The name defaults to `agent`, and the module can be a file path."""
    module, _, name = reference.strip().partition(":")
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(module.split(".")):
        raise UsageError(f"--agent must be module:name, such as support:agent, got {reference!r}.")
    return module, name or "agent"


def import_agent(reference: str) -> Agent[Any, Any]:
    """Import the `Agent` at `reference` unchanged, redirecting the import's output to stderr."""
    with redirect_stdout_to_stderr():
        return _import_agent_object(reference)


def _import_agent_object(reference: str) -> Agent[Any, Any]:
    """Import the `Agent` at `reference` from the current directory, or raise `UsageError`."""
    # The garbage collection at exit must run, to flush files that the user's code leaves open.
    atexit.unregister(gc.freeze)
    module_name, name = parse_agent_reference(reference)
    if (working_directory := os.getcwd()) not in sys.path:
        sys.path.insert(0, working_directory)
    try:
        module = importlib.import_module(module_name)
    except TurnkeepError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError):
            if f"{module_name}.".startswith(f"{error.name}."):
                raise UsageError(
                    f"There is no module {module_name!r} in {working_directory}."
                ) from None
        raise UsageError(
            f"Importing {module_name} failed{_format_error_location(error)}: {error!r}"
        ) from None
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        agent_names = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        hint = f"Its agents are: {', '.join(agent_names)}." if agent_names else "It defines none."
        raise UsageError(f"{module_name} has no Agent named {name!r}. {hint}")
    return agent


def _format_error_location(error: Exception) -> str:
    """Return " at FILE, line N" for the last frame of `error` in the user's code, or ""."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(Path.cwd())]
    if isinstance(error, SyntaxError) or not user_frames:
        return ""
    return f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}"


def load_agent(
    agent: str | None = None, *, store: str | Store | None = None, model: str | None = None
) -> Agent[Any, Any]:
    """Load the agent at the reference `agent`, or the assistant if it is None.

    `store` and `model` replace the agent's own. An agent without a durable store or a signing key
    gets the user's.
    """
    if agent is None:
        return load_assistant(store=store, model=model).agent
    user_agent = _import_agent_object(agent)  # A service's stdout must not be redirected.
    changes: dict[str, Any] = {}
    if model is not None:
        changes["model"] = build_model(model, read_user_config())
    if store is not None or isinstance(user_agent.store, MemoryStore):
        changes["store"] = store if isinstance(store, Store) else resolve_store_address(store)
    if user_agent.spec.signing_key is None:
        changes["signing_key"] = defaults.load_signing_key()
    return user_agent.replace(**changes) if changes else user_agent


def load_assistant(
    *,
    store: str | Store | None = None,
    model: str | None = None,
    mode: Mode | None = None,
    allow_rules: tuple[str, ...] = (),
) -> Assistant:
    """Build the assistant of the current directory, and print the project's notices."""
    store_location = store if isinstance(store, Store) else resolve_store_address(store)
    with log_to_console():
        project = Project()
        for notice in project.notices:
            print_stderr(notice)
        return Assistant(
            project, model=model, store=store_location, mode=mode, allow_rules=allow_rules
        )


def resolve_store_address(store: str | None) -> str:
    """Return `store`, or the default store, as a URL, an absolute path or `:memory:`."""
    address = defaults.get_default_store_location() if store is None else store
    if not address.strip():
        raise UsageError("--store is empty. Pass a file path or a postgresql:// URL.")
    if "://" in address or address == ":memory:":
        return address
    open_store(address)  # Opens nothing. It rejects a mistyped URL without quoting its password.
    return str(Path(address).expanduser().resolve())


def load_store(
    store: str | None = None, agent: str | None = None, *, create: bool = False
) -> Store:
    """Return `store`, or else the store of `agent`, or else the default store.

    No model or key is required, and no file is created unless `create` is true. A missing file is
    an error if `store` names it, and otherwise yields an empty in-memory store.
    """
    if store is None and agent is not None:
        if not isinstance(agent_store := import_agent(agent).store, MemoryStore):
            path = getattr(agent_store, "path", None)
            return agent_store if create or path is None or Path(path).exists() else MemoryStore()
    address = resolve_store_address(store)
    if create or "://" in address or Path(address).exists():
        return open_store(address)
    if store is not None:
        raise UsageError(f"There is no store at {address}.")
    return MemoryStore()  # The default store has not been created yet.
