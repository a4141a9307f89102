"""`Assistant`: the default agent, built for one project."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from turnkeep._internal import directories
from turnkeep.assistant import Mode, launch_settings, models
from turnkeep.assistant.instructions import build_instructions
from turnkeep.assistant.names import build_assistant_name
from turnkeep.assistant.project import Project
from turnkeep.assistant.reminder import Reminder
from turnkeep.gate.command_hooks import PROTOCOL_TOOL_NAMES, CommandHook
from turnkeep.gate.rules import Rule, Rules
from turnkeep.models.base import Provider
from turnkeep.policy.limits import Limits
from turnkeep.redaction import redact
from turnkeep.runtime.agent import Agent
from turnkeep.stores import StoreLocation, defaults
from turnkeep.tools.definition import Tool
from turnkeep.tools.types import Assessment
from turnkeep.workspace import READ_ONLY_TOOLS, Workspace
lazy from turnkeep.assistant.mentions import Mentions

# The names of the modes in the command hook protocol, where they differ.
_PERMISSION_MODES = frozendict(
    {
        "accept-edits": "acceptEdits",
        "deny-all": "dontAsk",
        "allow-all": "bypassPermissions",
    }
)
# Only the terminal app adds these tools, but every command loads the rules that name them.
_TERMINAL_TOOL_NAMES = ("ask_user", "sleep")
_MCP_CALL_ASSESSMENT = Assessment(question="It calls an MCP server.")


class Assistant:
    """The default agent, with the workspace tools and the settings of one project.

    Args:
        project: Supplies the directory and the configuration.
        model: Defaults to `TURNKEEP_MODEL`, and then to the configured model.
        store: Defaults to the user's durable store.
        mode: Defaults to the configured mode.
        tools: Further tools. Plan mode keeps those that only read.
        allow_rules: Allow rules for one conversation, in addition to the configured ones.
        attach_mentions: Whether `@path` in a message attaches that file.

    Attributes:
        agent: The agent. Its name contains the directory, so `Summary.agent` identifies the
            conversations of that directory.
        allowed_tools: The tool allowlist to pass to each turn. It is None except in plan mode.
        allow_rules: All allow rules in effect.
        settings: The launch settings to save for each conversation that the assistant runs.
        workspace: The workspace that provides the tools, and undo.

    Raises:
        UsageError: No model is set.
    """

    def __init__(
        self,
        project: Project,
        *,
        model: str | Provider | None = None,
        store: StoreLocation = None,
        mode: Mode | None = None,
        tools: Sequence[Tool[..., Any]] = (),
        allow_rules: Sequence[str] = (),
        attach_mentions: bool = False,
    ) -> None:
        config = project.config
        directory = project.directory
        if not (selected_model := model or models.get_default_model(config)):
            raise models.build_missing_model_error()
        models.register_api_keys(config)
        provider = (
            models.build_model(selected_model, config)
            if isinstance(selected_model, str)
            else selected_model
        )
        store_location = defaults.get_default_store_location() if store is None else store
        self.project = project
        self.mode: Mode = mode or config.mode or "default"
        read_tool_names = [tool.name for tool in tools if tool.effect == "read"]
        self.allowed_tools = (*READ_ONLY_TOOLS, *read_tool_names) if self.mode == "plan" else None
        model_config = config.models.get(provider.name)
        has_address = bool(model_config and model_config.base_url)
        variables = () if has_address else launch_settings.find_address_variables([provider.name])
        self.settings = launch_settings.LaunchSettings(
            agent=None,
            directory=str(directory),
            model=provider.name,
            has_address=has_address,
            address_variables=variables,
            mode=launch_settings.get_persisted_mode(mode),
            allow_rules=tuple(allow_rules),
        )
        self.allow_rules = _parse_rules([*config.rules.allow, *allow_rules])
        # The key file must exist before the workspace does, so that the sandbox can hide it.
        signing_key = defaults.load_signing_key()
        self.workspace = Workspace(
            directory,
            state_dir=directories.get_state_directory(),
            secret=_get_protected_paths(directory, store_location),
        )
        servers = project.create_mcp_servers(
            declare={"*": {"assess": lambda args: _MCP_CALL_ASSESSMENT}}
        )
        self.agent: Agent[str, Any] = Agent(
            provider,
            name=build_assistant_name(directory),
            store=store_location,
            instructions=build_instructions(directory, project.agents_files),
            tools=[*self.workspace.tools, *tools, *servers],
            rules=Rules(
                deny=_parse_rules(config.rules.deny),
                ask=_parse_rules(config.rules.ask),
                allow=self.allow_rules,
                # The user's rules apply to every project, and name servers that others configure.
                known_names=(
                    *config.rules.known_names,
                    *_TERMINAL_TOOL_NAMES,
                    *(() if servers else ("mcp__*",)),
                ),
            ),
            hooks=[
                CommandHook(
                    event,
                    hook.command,
                    matcher=hook.matcher,
                    timeout=hook.timeout,
                    project=project.root,
                    directory=directory,
                    permission_mode=_PERMISSION_MODES.get(self.mode, self.mode),
                )
                for event, hooks in config.hooks.items()
                for hook in hooks
            ],
            steps=[
                *([Mentions(self.workspace.path_policy)] if attach_mentions else []),
                Reminder(directory, is_plan_mode=self.mode == "plan"),
            ],
            limits=Limits(**config.limits),
            decider=None if self.mode == "default" or self.mode == "plan" else self.mode,
            redact=redact,
            signing_key=signing_key,
        )


def _get_protected_paths(directory: Path, store: StoreLocation) -> list[Path]:
    """Return the paths that the model must not access: the key, the trust list and the store.

    A state or config directory that contains the working `directory` is not included.
    """
    user_directories = {directories.get_state_directory(), directories.get_config_directory()}
    paths = [
        defaults.get_signing_key_path(),
        *(
            user_directory
            for user_directory in user_directories
            if not directory.is_relative_to(user_directory.resolve())
        ),
    ]
    path = getattr(store, "path", store)
    if isinstance(path, str | Path) and "://" not in str(path):
        paths += [Path(f"{path}{suffix}").absolute() for suffix in ("", "-wal", "-shm")]
    return paths


def _parse_rules(rule_texts: Iterable[str]) -> list[Rule]:
    """Parse `rule_texts` from a config, and translate their tool names to the assistant's.

    The workspace tools already match `Bash`, `Read`, `Edit` and `WebFetch`.
    """
    rules = []
    for rule in map(Rule.parse, rule_texts):
        if rule.tool.lower() in ("write", "multiedit"):
            rules.append(Rule("Edit", rule.subject))
        else:
            rules.append(rule)
            # A denied tool is withheld from the model only if the rule uses the tool's own name.
            if rule.is_blanket:
                rules += [
                    Rule(tool_name)
                    for tool_name, protocol_name in PROTOCOL_TOOL_NAMES.items()
                    if protocol_name == rule.tool
                ]
    return rules
