"""`turnkeep run` and `turnkeep resume`."""

import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from turnkeep._internal.identifiers import derive_conversation_id, generate_id
from turnkeep.assistant import current_user
from turnkeep.assistant.names import build_assistant_name
from turnkeep.cli import agent_selection, formatting
from turnkeep.cli.loaders import import_agent
from turnkeep.cli.options import (
    DEFAULT_TURN_OPTIONS,
    ConversationArgument,
    LookupOptions,
    SwitchOption,
    TurnOptions,
    UnattendedOption,
)
from turnkeep.cli.output import ExitCode, print_stderr
from turnkeep.cli.session import TurnSession
from turnkeep.cli.target import closing_store, open_conversation
from turnkeep.cli.values import parse_json_object
from turnkeep.decisions import DeferredCall
from turnkeep.errors import ConversationNotFound, ConversationPaused, UsageError
from turnkeep.gate.policy import Policy
from turnkeep.options import RunOptions
from turnkeep.prompt.delimiters import wrap_in_tag
lazy from turnkeep.redaction import redact

MAX_INPUT_BYTES = 4_000_000


def run_turn(
    *message: str,
    id: str | None = None,
    unattended: UnattendedOption = False,
    allow_tool: list[str] | None = None,
    context: str | None = None,
    key: str | None = None,
    supersede: bool = False,
    trust_input: bool = False,
    switch_agent: SwitchOption = False,
    options: TurnOptions = DEFAULT_TURN_OPTIONS,
) -> ExitCode:
    """Send a message and run the turn.

    Args:
        message: The message. Piped input is appended as untrusted data, or is used as the message
            if there is none.
        id: The conversation to start or continue. Defaults to a new one. If its turn has asked
            a question, the message is the answer.
        allow_tool: Offer only this tool to the model. Can be repeated.
        context: A JSON object to pass to the agent's deps_factory.
        key: An idempotency key. A turn that had this key is resumed or reported, not run again.
        supersede: Cancel the last turn if it is paused or was interrupted.
        trust_input: Do not let piped input taint the conversation.
    """
    run_options: RunOptions[Any] = {"unattended": unattended, "supersede": supersede, "key": key}
    run_options["by"] = current_user.get_user_name()
    if context is not None:
        run_options["context"] = parse_json_object("--context", context)
    reference = options.build_reference(_choose_conversation_id(options, key) if id is None else id)
    with ExitStack() as stack:
        stored = None
        if (id or key) and (options.store is None or _store_may_exist(options.store)):
            with suppress(ConversationNotFound):
                stored = stack.enter_context(open_conversation(reference))
        if stored:
            mode = options.mode
            waiting = () if supersede else stored.summary.waiting
            is_reply = not unattended and formatting.find_next_prompt(waiting) is not None
            if key is not None or is_reply:  # A rerun or a reply resumes the open turn.
                mode = mode or stored.settings.open_turn_mode
            elif any(isinstance(question, DeferredCall) for question in waiting):
                raise ConversationPaused(
                    f"Conversation {reference.id!r} has a waiting turn. Pass --supersede to cancel "
                    f"it.{formatting.format_questions_with_commands(waiting, reference)}"
                )
            selection = agent_selection.select_for_message(
                stored, options.model, mode, switch=switch_agent
            )
        else:
            selection = agent_selection.build_selection(
                options.agent, options.store, options.model, options.mode
            )
            stack.enter_context(closing_store(selection.agent.store))
        selection.agent.models[0].check()
        prompt, has_piped_data = _build_prompt(
            " ".join(message), _read_piped_input(), selection.agent.spec.policy
        )
        if has_piped_data and not trust_input:
            run_options["untrusted"] = "piped input"
        run_options["allowed_tools"] = _intersect_allowed_tools(allow_tool, selection.allowed_tools)
        session = TurnSession(reference, selection, options)
        if id is None and not options.quiet:
            print_stderr(f"Conversation {reference.id}")
        return session.run_turn(session.conversation.stream(prompt, **run_options))


def resume_turn(
    conversation: ConversationArgument,
    /,
    *,
    unattended: UnattendedOption = False,
    switch_agent: SwitchOption = False,
    options: TurnOptions = DEFAULT_TURN_OPTIONS,
) -> ExitCode:
    """Resume an interrupted, failed or answered turn. A finished turn is only reported."""
    with open_conversation(options.build_reference(conversation)) as stored:
        selection = agent_selection.select_for_resume(
            stored, options.model, options.mode, switch=switch_agent
        )
        return TurnSession(stored.reference, selection, options).resume_turn(unattended=unattended)


def _choose_conversation_id(options: LookupOptions, key: str | None) -> str:
    """Return a new id or, for `key`, the id that the library derives from it."""
    if key is None:
        return generate_id("chat")
    agent_name = (
        import_agent(options.agent).name
        if options.agent
        else build_assistant_name(Path.cwd().resolve())
    )
    return derive_conversation_id(agent_name, key)


def _store_may_exist(store: str) -> bool:
    """Return whether `store` is a URL or an existing file."""
    return "://" in store or Path(store).expanduser().exists()


def _intersect_allowed_tools(
    requested_tools: list[str] | None, mode_tools: tuple[str, ...] | None
) -> list[str] | None:
    """Return the tools that both allowlists contain. None stands for all tools."""
    if requested_tools is None:
        return None if mode_tools is None else list(mode_tools)
    return [name for name in requested_tools if mode_tools is None or name in mode_tools]


def _read_piped_input() -> str:
    """Return stdin as text with LF line endings, or "" if it is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    hint = "Waiting for standard input to end. If there is none to send, add: < /dev/null"
    timer = threading.Timer(3, print_stderr, [hint])
    timer.start()
    try:
        data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    finally:
        timer.cancel()
    if len(data) > MAX_INPUT_BYTES:
        raise UsageError(f"The piped input exceeds the limit of {MAX_INPUT_BYTES // 10**6} MB.")
    if b"\0" in data:
        raise UsageError("The piped input is binary or UTF-16. Convert it to UTF-8 text.")
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def _build_prompt(message: str, piped_text: str, policy: Policy) -> tuple[str, bool]:
    """Combine `message` and the redacted `piped_text` into a prompt.

    Return the prompt, and whether it contains piped data in addition to the user's message.
    """
    if not piped_text.strip():
        if not message.strip():
            raise UsageError('There is no message. Try: turnkeep run "What is in this directory?"')
        return message, False
    piped_text = redact(policy.redact_text(piped_text.rstrip()))
    if not message.strip():
        return piped_text.lstrip(), False
    return f"{message}\n\n{wrap_in_tag('input', piped_text)}", True
