"""The app's state: a project, its assistant, and a driver for one conversation."""

import os
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, assert_never

from msgspec import Struct

from turnkeep import Conversation, wait
from turnkeep.assistant import Assistant, Mode, Project, current_user, launch_settings
from turnkeep.assistant.names import build_assistant_name
from turnkeep.assistant.saved_rules import save_allow_rules
from turnkeep.assistant.stored_settings import StoredSettings
from turnkeep.decisions import (
    Decision,
    DeferredCall,
    PendingApproval,
    Question,
    Settle,
    UnknownOutcome,
)
from turnkeep.driver import TurnDriver
from turnkeep.errors import ConversationNotFound, UsageError
from turnkeep.journal import records
from turnkeep.messages import Message, Usage
from turnkeep.models.base import Provider
from turnkeep.stores import Key, StoreLocation, Summary, defaults, open_store
from turnkeep.stores.base import SUMMARY_PAGE_SIZE, iterate_summaries
from turnkeep.terminal import past_conversations
from turnkeep.tools import Tool, ask_user, sleep

_MAX_LISTED_CONVERSATIONS = 50
_NEXT_MODES: frozendict[Mode, Mode] = frozendict({"default": "accept-edits", "plan": "default"})
_INTERRUPTION_MARKER = "[Interrupted by the user.]"


class ConversationHistory(Struct):
    """The stored content of a conversation, as the app displays it.

    Attributes:
        messages: The conversation's messages.
        usage: The total usage, including that of delegates and compaction.
        taint: The sources of untrusted content.
        args: The arguments with which each call ran, by call id.
        data: The structured data of each call's result, by call id.
        turns: The start record of each top-level turn.
        settled_call_ids: The calls whose result a person entered.
        observation_texts: The texts of the user-side messages that are not prompts or steering.
    """

    messages: list[Message] = []
    usage: Usage = Usage()
    taint: tuple[str, ...] = ()
    args: dict[str, dict[str, Any]] = {}
    data: dict[str, Any] = {}
    turns: list[records.TurnStarted] = []
    settled_call_ids: set[str] = set()
    observation_texts: set[str] = set()


class Session:
    """An assistant and a driver for the conversation that the app displays.

    The app calls the methods that block on the store in a thread. A method that raises leaves the
    session unchanged.

    Args:
        directory: The directory that the assistant works in.
        model: By default, a stored conversation continues with the model that last ran it.
        store: By default, the user's durable store.
        mode: By default, the mode of an open turn, and otherwise the configured mode.
        conversation_id: The stored conversation to open. By default, a new one is started.
        latest: Without `conversation_id`, open the directory's most recent conversation.
        tools: The assistant's tools beside those of the workspace and the MCP servers.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] = ".",
        *,
        model: str | Provider | None = None,
        store: StoreLocation = None,
        mode: Mode | None = None,
        conversation_id: str | None = None,
        latest: bool = False,
        tools: Sequence[Tool[..., Any]] = (ask_user, sleep),
    ) -> None:
        self._tools = tools
        self._store = open_store(defaults.get_default_store_location() if store is None else store)
        self._model = model
        self._mode = mode
        self._mode_before_plan: Mode = "default"
        project = Project(directory)
        self._agent_name = build_assistant_name(project.directory)
        if latest and not conversation_id:
            if not (summaries := self.list_conversations()):
                raise UsageError("This directory has no conversation to resume.")
            conversation_id = summaries[0].id
        self._stored_settings = self._load_stored_settings(conversation_id)
        try:
            self.assistant = self._build_assistant(project, self._stored_settings, model, mode)
            self._stored_settings.check_address(
                self.assistant.settings, has_explicit_model=model is not None
            )
        except UsageError as error:  # The missing setting may be in an untrusted project.
            raise UsageError("\n".join([str(error), *project.notices])) from None
        self.driver = _create_driver(self.assistant, conversation_id)

    @property
    def project(self) -> Project:
        return self.assistant.project

    @property
    def mode(self) -> Mode:
        return self.assistant.mode

    @property
    def model_name(self) -> str:
        return self.assistant.agent.models[0].name

    def submit_message(self, text: str) -> None:
        """Start a turn with `text`, superseding a turn that is still resumable."""
        self.driver.submit(
            text,
            allowed_tools=self._prepare_turn(),
            supersede=self.driver.can_resume,
            by=current_user.get_user_name(),
        )

    def submit_reply(self, text: str) -> None:
        """Answer the paused turn's prompt with `text`."""
        self.driver.submit(
            text, allowed_tools=self._prepare_turn(), by=current_user.get_user_name()
        )

    def submit_decisions(self, decisions: Sequence[Decision]) -> None:
        self.driver.answer(decisions, allowed_tools=self._prepare_turn())

    def cancel_turn(self, partial_text: str) -> None:
        """Cancel the turn, and keep `partial_text`, the part of a response that had streamed."""

        async def record_partial_text(conversation: Conversation[str, Any]) -> None:
            for message in reversed(await conversation.messages()):
                if message.role == "user":
                    break
                if message.role == "assistant" and message.text.startswith(partial_text):
                    return  # The response was completed before the cancel arrived.
            text = f"{partial_text.rstrip()}\n\n{_INTERRUPTION_MARKER}"
            await conversation.add_history([Message.assistant(text)])

        self.driver.cancel()
        if partial_text.strip():
            self.driver.schedule(record_partial_text)

    def add_allow_rules(self, rules: Sequence[str], *, save_to_project: bool) -> None:
        """Allow `rules` for this conversation or, with `save_to_project`, for the project."""
        if save_to_project:
            self.rebuild_assistant(save_allow_rules(self.project, rules))
        else:
            self.rebuild_assistant(allow_rules=rules)

    def resume_turn(self) -> None:
        self.driver.resume(allowed_tools=self._prepare_turn())

    def _prepare_turn(self) -> tuple[str, ...] | None:
        """Save the assistant's launch settings and return its allowed tools."""
        launch_settings.save_settings(
            self._store, Key("", self.driver.conversation.id), self.assistant.settings
        )
        return self.assistant.allowed_tools

    def rebuild_assistant(
        self,
        project: Project | None = None,
        *,
        model: str | None = None,
        mode: Mode | None = None,
        allow_rules: Sequence[str] = (),
    ) -> None:
        """Continue the conversation with a new assistant, which also has `allow_rules`.

        None keeps a setting's current value.
        """
        allow_rules = list(dict.fromkeys([*self.assistant.settings.allow_rules, *allow_rules]))
        effective_model = model or self._model
        mode = mode or self._mode
        assistant = self._build_assistant(
            project or self.project, self._stored_settings, effective_model, mode, allow_rules
        )
        if model:
            assistant.agent.models[0].check()
        elif self.driver.transcript:
            launch_settings.check_address_unchanged(self.assistant.settings, assistant.settings)
        self._replace_driver(assistant, self.driver.conversation.id)
        self._model = effective_model
        self._mode = mode

    def toggle_plan_mode(self) -> None:
        """Enter plan mode, or return to the mode that was active before it."""
        if self.mode == "plan":
            self.rebuild_assistant(mode=self._mode_before_plan)
        else:
            self._mode_before_plan = self.mode
            self.rebuild_assistant(mode="plan")

    def cycle_mode(self, step_count: int) -> None:
        """Advance `step_count` times through the default, accept-edits and plan modes."""
        mode = previous_mode = self.mode
        for _ in range(step_count):
            previous_mode, mode = mode, _NEXT_MODES.get(mode, "plan")
        self.rebuild_assistant(mode=mode)
        # Passing through accept-edits on the way to plan mode does not select it for later.
        self._mode_before_plan = "default" if previous_mode == "accept-edits" else previous_mode

    def open_conversation(self, conversation_id: str | None) -> None:
        """Switch to the stored conversation `conversation_id`, or to a new one if it is None."""
        stored = self._load_stored_settings(conversation_id)
        assistant = self._build_assistant(self.project, stored, self._model, self._mode)
        stored.check_address(assistant.settings, has_explicit_model=self._model is not None)
        if assistant.settings == self.assistant.settings:
            assistant = self.assistant  # Its MCP servers and sandbox are already running.
        self._end_conversation()
        self._replace_driver(assistant, conversation_id)
        self._stored_settings = stored

    def _load_stored_settings(self, conversation_id: str | None) -> StoredSettings:
        """Return the settings of `conversation_id`, which must belong to this directory."""
        if not conversation_id:
            return StoredSettings(self._store, None)
        if (summary := wait(self._store.summary(Key("", conversation_id)))) is None:
            raise ConversationNotFound(conversation_id)
        if summary.agent not in ("", self._agent_name):
            raise UsageError(
                f"Conversation {conversation_id!r} belongs to {summary.agent}, "
                "not to this directory's assistant."
            )
        return StoredSettings(self._store, summary)

    def _build_assistant(
        self,
        project: Project,
        stored: StoredSettings,
        model: str | Provider | None,
        mode: Mode | None,
        allow_rules: Sequence[str] | None = None,
    ) -> Assistant:
        """Build an assistant, taking the arguments that are None from `stored`."""
        if allow_rules is None:
            allow_rules = stored.launch.allow_rules if stored.launch else ()
        return Assistant(
            project,
            model=model or stored.assistant_model,
            store=self._store,
            mode=mode or stored.open_turn_mode,
            tools=self._tools,
            allow_rules=allow_rules,
            attach_mentions=True,
        )

    def _replace_driver(self, assistant: Assistant, conversation_id: str | None) -> None:
        """Switch to a new driver for `assistant`, and close the resources that it replaces."""
        # Wait until the old driver has recorded every operation that it has queued.
        self.driver.schedule(Conversation.summary).result()
        old_driver, self.driver = self.driver, _create_driver(assistant, conversation_id)
        old_driver.close()
        old_assistant, self.assistant = self.assistant, assistant
        if old_assistant is not assistant:
            wait(old_assistant.agent.aclose())

    def list_conversations(self) -> list[Summary]:
        """Return this directory's conversations, most recently updated first."""
        summaries = wait(self._load_newest_summaries())
        summaries.sort(key=lambda summary: -summary.updated_at)
        return summaries[:_MAX_LISTED_CONVERSATIONS]

    def build_conversation_labels(self, summaries: Sequence[Summary]) -> list[str]:
        return past_conversations.build_labels(self._store, summaries)

    def load_prompt_history(self) -> list[str]:
        """Return the latest prompts of this directory's conversations, oldest first."""
        return past_conversations.load_prompts(self._store, self.list_conversations())

    async def _load_newest_summaries(self) -> list[Summary]:
        """Return this agent's summaries from as many whole pages as it takes to fill the list."""
        matches: list[Summary] = []
        scanned_count = 0
        async with aclosing(iterate_summaries(self._store, owner="")) as summaries:
            async for summary in summaries:
                scanned_count += 1
                if summary.agent == self._agent_name:
                    matches.append(summary)
                is_page_end = scanned_count % SUMMARY_PAGE_SIZE == 0
                if is_page_end and len(matches) >= _MAX_LISTED_CONVERSATIONS:
                    break
        return matches

    def read_history(self) -> ConversationHistory:
        return self.driver.schedule(_read_history).result()

    def preview_diff(self, question: Question) -> str:
        """Return the diff that the call in `question` would make, or "" if it edits no file."""
        match question:
            case PendingApproval():
                return self.assistant.workspace.preview(question) or ""
            case UnknownOutcome() | DeferredCall():
                return ""
            case _:
                assert_never(question)

    def _end_conversation(self) -> None:
        """Run the `conversation_end` hooks, unless the conversation is empty."""
        if self.driver.transcript:
            wait(self.driver.conversation.end())

    def close(self) -> None:
        """Close the driver, the agent and the store. A running turn remains resumable."""
        self.driver.close()
        self._end_conversation()
        wait(self.assistant.agent.aclose())
        wait(self._store.aclose())


def _create_driver(assistant: Assistant, conversation_id: str | None) -> TurnDriver:
    """Return a driver that continues a waiting turn with the allowed tools of `assistant`."""
    conversation = assistant.agent.conversation(conversation_id)
    return TurnDriver(conversation, allowed_tools=assistant.allowed_tools)


async def _read_history(conversation: Conversation[str, Any]) -> ConversationHistory:
    """Read the `ConversationHistory` of `conversation` from its journal."""
    if await conversation.summary() is None:
        return ConversationHistory()
    history = ConversationHistory(await conversation.messages(), taint=await conversation.taint())
    call_ids: dict[str, str] = {}
    for _, record in await conversation.records():
        match record:
            case records.ModelResponded():
                history.usage += record.response.usage
            case records.Spent():
                history.usage += record.usage
            case records.ToolStarted(branch=""):
                history.args[record.call_id] = record.args
            case records.ToolFinished(branch=""):
                history.data[record.call_id] = record.data
            case records.TurnStarted(branch=""):
                history.turns.append(record)
            case records.MessageAdded(branch="", kind="after_turn"):
                history.observation_texts.add(record.message.text)
            case records.Asked(branch=""):
                call_ids[record.question.id] = record.question.call_id
            case records.Decided(decision=Settle() as decision) if decision.by != "reconcile":
                history.settled_call_ids.add(call_ids.get(decision.id, ""))
    return history
