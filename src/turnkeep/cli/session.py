"""Execution of one turn from the command line, and the report of its result."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from turnkeep._internal.background_loop import wait
from turnkeep.assistant import current_user, launch_settings
from turnkeep.assistant.citations import format_sources
from turnkeep.cli import formatting, prompts
from turnkeep.cli.agent_selection import AgentSelection
from turnkeep.cli.logs import log_to_console
from turnkeep.cli.options import ConversationReference, TurnOptions
from turnkeep.cli.output import (
    ExitCode,
    print_json,
    print_stderr,
    print_stdout,
    redirect_stdout_to_stderr,
)
from turnkeep.cli.progress import ProgressPrinter
from turnkeep.cli.target import is_store_searchable
from turnkeep.decisions import DeferredCall, PendingApproval, Question, UnknownOutcome
from turnkeep.errors import DecisionError, NoOutput, PromptBlocked
from turnkeep.events import TurnFinished
from turnkeep.journal import phases
from turnkeep.results import TurnResult
from turnkeep.runtime.turn_stream import TurnStream
lazy from turnkeep._internal.json_codec import to_json_value


class TurnSession:
    """Runs the agent in `selection` on the conversation `reference`, and prints the result."""

    def __init__(
        self, reference: ConversationReference, selection: AgentSelection, options: TurnOptions
    ) -> None:
        self.reference = reference
        self.selection = selection
        self.json = options.json
        self.conversation = selection.agent.conversation(reference.id, owner=reference.owner)
        self._streams_text = sys.stdout.isatty() and not options.json
        self._progress = ProgressPrinter(stream_text=self._streams_text, quiet=options.quiet)
        self._has_received_events = False

    def resume_turn(self, *, unattended: bool = False) -> ExitCode:
        """Resume the conversation's last turn, and return the exit code for its result."""
        allowed_tools = self.selection.allowed_tools
        return self.run_turn(
            self.conversation.stream_resume(unattended=unattended, allowed_tools=allowed_tools)
        )

    def run_turn(self, stream: TurnStream[Any]) -> ExitCode:
        """Run `stream`, prompting for decisions if interactive, and return the exit code."""
        agent = self.selection.agent
        stdout_context = nullcontext() if self._streams_text else redirect_stdout_to_stderr()
        try:
            with exit_on_termination_signals(), log_to_console(), stdout_context:
                with launch_settings.save_settings_with_rollback(
                    agent.store, self.reference.key, self.selection.settings
                ):
                    result = wait(self._consume_stream(stream))
                while result.status == "paused" and (next_result := self._prompt_and_resume()):
                    result = next_result
                # For the assistant, one command is one session, so the end hooks run now.
                # The conversation of a user's agent may continue elsewhere.
                if self.selection.settings.agent is None and self._has_received_events:
                    if phases.is_final(result.phase):
                        wait(self.conversation.end())
        except KeyboardInterrupt, SystemExit:
            self._progress.end_line()
            resume_command = self._get_portable_reference().format_command("resume")
            print_stderr(f"\nInterrupted. Resume with: {resume_command}")
            raise
        finally:
            self._progress.end_line()
            wait(agent.aclose())
        if self.json:
            print_json(serialize_result(result))
        else:
            self._print_result(result)
        return ExitCode.from_status(result.status)

    def _get_portable_reference(self) -> ConversationReference:
        """Return a reference for printed commands that works from any directory, if one exists.

        It omits `--agent`, which is resolved relative to the current directory.
        """
        path = getattr(self.selection.agent.store, "path", None)
        if self.reference.store is None and not (
            launch_settings.find_store_files(self.reference.key) == [str(path)]
            and is_store_searchable(str(path))
        ):
            return self.reference
        store = None if self.reference.store is None else str(path or self.reference.store)
        return replace(self.reference, agent=None, store=store)

    async def _consume_stream(self, stream: TurnStream[Any]) -> TurnResult[Any]:
        """Print the events of `stream` and return the turn's result."""
        async with stream:
            async for event in stream:
                if isinstance(event, TurnFinished):
                    self._progress.end_line()
                    return event.result
                self._has_received_events = True
                self._progress.print_event(event)
        raise AssertionError("TurnFinished is always the last event")

    def _get_waiting_questions(self) -> tuple[Question, ...]:
        summary = wait(self.conversation.summary())
        return summary.waiting if summary else ()

    def _prompt_and_resume(self) -> TurnResult[Any] | None:
        """Ask the user what the paused turn waits for, and return its result after resuming it.

        Return None if there is nothing to ask this user, or if the user postpones a question.
        """
        if self.json or not prompts.is_interactive():
            return None
        waiting = self._get_waiting_questions()
        if undecided := current_user.select_undecided_questions(waiting):
            if self._prompt_for_decisions(undecided):
                return wait(self._consume_stream(self.conversation.stream_resume()))
        elif question := formatting.find_next_prompt(waiting):
            return self._prompt_for_reply(question)
        return None

    def _prompt_for_reply(self, question: DeferredCall) -> TurnResult[Any] | None:
        """Prompt until the turn accepts an answer to `question`, or the user postpones it."""
        while reply := prompts.prompt_for_reply(question):
            if question not in self._get_waiting_questions():
                print_stderr("The question was closed elsewhere, so your answer was not sent.")
                return wait(self._consume_stream(self.conversation.stream_resume()))
            try:
                stream = self.conversation.stream(reply, by=current_user.get_user_name())
                return wait(self._consume_stream(stream))
            except (DecisionError, PromptBlocked) as error:
                print_stderr(str(error))
        return None

    def _prompt_for_decisions(self, questions: list[PendingApproval | UnknownOutcome]) -> bool:
        """Prompt for each of `questions`, recording each decision immediately.

        Return False if the user postponed one.
        """
        for question in questions:
            while question in self._get_waiting_questions():
                if (decision := prompts.prompt_for_decision(question)) is None:
                    return False
                try:
                    wait(self.conversation.decide(decision))
                    break
                except DecisionError as error:
                    print_stderr(str(error))
                    if not getattr(
                        decision, "args", None
                    ):  # Only invalid edited args can be retried.
                        break
        return True

    def _print_result(self, result: TurnResult[Any]) -> None:
        """Print the answer to stdout, and denials, open questions and the status to stderr."""
        has_answer = result.status in ("completed", "stopped")
        if has_answer and result.text and not self._progress.has_streamed(result.text):
            print_stdout(result.text.removesuffix("\n"))
        if has_answer and (sources := format_sources(result.messages)):
            print_stderr(sources)
        for denial in result.unattended_denials:
            call_text = formatting.format_call(denial.tool, denial.args)
            print_stderr(f"Denied, because an unattended turn cannot get approval: {call_text}")
        reference = self._get_portable_reference()
        if listing := formatting.format_questions_with_commands(result.questions, reference):
            print_stderr(listing.removeprefix("\n"))
        if ending := _describe_ending(result, reference):
            print_stderr(ending)


def _describe_ending(result: TurnResult[Any], reference: ConversationReference) -> str:
    """Return why the turn of `result` did not complete, or "" if it did."""
    resume_hint = f"\nResume with: {reference.format_command('resume')}"
    match result.phase:
        case phases.Completed():
            return ""
        case phases.AwaitingDecision() if result.deferred_calls:
            return "\nThe turn is paused until these waits end. It needs no process meanwhile."
        case phases.AwaitingDecision():
            return "\nThe turn is paused until its questions are decided."
        case phases.Failed(failure):
            return f"The turn failed ({failure.kind}): {failure.message}{resume_hint}"
        case phases.Stopped(reason, resumable):
            return f"The turn stopped early ({reason}).{resume_hint if resumable else ''}"
        case phases.HandedOff(request):
            return f"The turn was handed off to {request.target!r}. {request.reason}".rstrip()
    return result.explain()


def serialize_result(result: TurnResult[Any]) -> dict[str, Any]:
    """Return the fields of `result` that `--json` prints."""
    fields = (
        *("conversation_id", "turn_id", "agent", "status", "stop_reason", "text", "usage", "taint"),
        *("pending_approvals", "unknown_outcomes", "deferred_calls", "handoff", "failure"),
        *("grant_replays", "plan_uses", "unattended_denials", "delegate_records"),
    )
    try:
        output = to_json_value(result.output)
    except NoOutput:
        output = None
    return {name: getattr(result, name) for name in fields} | {"output": output}


@contextmanager
def exit_on_termination_signals() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP within the block, unless they have a handler.

    The turn then unwinds as it does on Ctrl-C, so no child process is orphaned.
    """
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    available_signals = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handled_signals = [
        signal_number
        for signal_number in available_signals
        if signal.getsignal(signal_number) is signal.SIG_DFL
    ]
    for signal_number in handled_signals:
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
