"""Selection of a command's agent and model. A conversation changes agent only on request."""

from pathlib import Path
from typing import Any, NamedTuple

from turnkeep.assistant import Mode, launch_settings
from turnkeep.assistant.launch_settings import LaunchSettings
from turnkeep.assistant.names import parse_assistant_directory
from turnkeep.cli.loaders import load_agent, load_assistant, parse_agent_reference
from turnkeep.cli.output import redirect_stdout_to_stderr
from turnkeep.cli.target import StoredConversation
from turnkeep.errors import UsageError
from turnkeep.runtime.agent import Agent
from turnkeep.stores import Store


class AgentNotLocated(UsageError):
    """The agent of a stored conversation cannot be loaded from the current directory."""


class AgentSelection(NamedTuple):
    """The agent to run, the launch settings to save, and the tool allowlist of its mode."""

    agent: Agent[Any, Any]
    settings: LaunchSettings
    allowed_tools: tuple[str, ...] | None = None


def select_for_message(
    stored: StoredConversation, model: str | None, mode: Mode | None, *, switch: bool
) -> AgentSelection:
    """Select the agent for a new message in `stored`. `switch` allows a different agent.

    A new task is intended for the current directory, so a conversation of another directory's
    assistant is rejected.
    """
    if (
        not switch
        and stored.reference.agent is None
        and parse_assistant_directory(stored.summary.agent)
    ):
        _check_assistant_directory(stored)
    return _select_recorded_agent(stored, model, mode, switch)


def select_for_resume(
    stored: StoredConversation, model: str | None, mode: Mode | None, *, switch: bool = False
) -> AgentSelection:
    """Select the agent to resume `stored` with, keeping the restrictions of its `--mode`."""
    return _select_recorded_agent(stored, model, mode or stored.settings.resume_mode, switch)


def _select_recorded_agent(
    stored: StoredConversation, model: str | None, mode: Mode | None, switch: bool
) -> AgentSelection:
    """Select the agent and, unless `model` is given, the model that last ran `stored`.

    Raises:
        UsageError: The agent differs and `switch` is false, or the model's API address changed.
    """
    reference = stored.reference
    recorded_name = stored.summary.agent
    if switch or not recorded_name:
        return build_selection(reference.agent, stored.store, model, mode)
    agent_reference = stored.resolve_agent_reference()
    launch = stored.settings.launch
    if agent_reference is None:
        _check_assistant_directory(stored)
        previous_model = stored.settings.assistant_model
    else:
        previous_model = stored.settings.launch_model
    allow_rules = launch.allow_rules if launch else ()
    selection = build_selection(
        agent_reference, stored.store, model or previous_model, mode, allow_rules
    )
    if selection.agent.name != recorded_name or (
        launch and _is_different_agent_with_same_name(launch, selection)
    ):
        location = f" ({launch.agent} in {launch.directory})" if launch and launch.agent else ""
        raise UsageError(
            f"Conversation {reference.id!r} belongs to the agent {recorded_name!r}{location}, "
            f"not to {selection.agent.name!r} ({agent_reference}). "
            "To transfer it, pass --switch-agent."
        )
    stored.settings.check_address(selection.settings, has_explicit_model=bool(model))
    return selection


def _is_different_agent_with_same_name(launch: LaunchSettings, selection: AgentSelection) -> bool:
    """Return whether `selection` is not the agent in `launch`, although their names match.

    Many agents keep the default name, and many projects have a module called `app`.
    """
    if launch.agent != selection.settings.agent:
        return selection.agent.name == "agent"
    if launch.agent is None or launch.directory == selection.settings.directory:
        return False
    top_level_module = parse_agent_reference(launch.agent)[0].partition(".")[0]
    return any(
        Path(launch.directory, name).exists()
        for name in (top_level_module, f"{top_level_module}.py")
    )


def _check_assistant_directory(stored: StoredConversation) -> None:
    """Raise `AgentNotLocated` unless `stored` belongs to the current directory's assistant."""
    conversation_id = stored.reference.id
    name = stored.summary.agent
    if (directory := parse_assistant_directory(name)) is None:
        raise AgentNotLocated(
            f"Conversation {conversation_id!r} belongs to the agent {name!r}. "
            "Pass --agent module:name to locate that agent."
        )
    if directory != Path.cwd().resolve():
        raise AgentNotLocated(
            f"Conversation {conversation_id!r} works in {directory}. Run this command there, "
            "or pass --switch-agent to continue in the current directory."
        )


def build_selection(
    agent_reference: str | None,
    store: str | Store | None,
    model: str | None,
    mode: Mode | None,
    allow_rules: tuple[str, ...] = (),
) -> AgentSelection:
    """Load the agent at `agent_reference`, or the assistant if it is None, with the options.

    `allow_rules` are those that the user added to a conversation of the assistant.
    """
    if agent_reference is None:
        assistant = load_assistant(store=store, model=model, mode=mode, allow_rules=allow_rules)
        return AgentSelection(assistant.agent, assistant.settings, assistant.allowed_tools)
    with redirect_stdout_to_stderr():
        agent = load_agent(agent_reference, store=store, model=model)
    if mode == "plan":
        raise UsageError(
            "--mode plan applies only to the assistant. With --agent, use --allow-tool."
        )
    if mode:
        agent = agent.replace(decider=None if mode == "default" else mode)
    variables = launch_settings.find_address_variables(provider.name for provider in agent.models)
    settings = LaunchSettings(
        agent=":".join(parse_agent_reference(agent_reference)),
        directory=str(Path.cwd()),
        model=model,
        has_address=False,
        address_variables=variables,
        mode=launch_settings.get_persisted_mode(mode),
    )
    return AgentSelection(agent, settings)
