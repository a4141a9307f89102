"""Interactive prompts that ask the user to decide a turn's questions."""

import sys
from contextlib import suppress
from typing import Any, assert_never
lazy import termios

from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep.assistant import current_user
from turnkeep.cli import formatting
from turnkeep.cli.output import print_stderr, write_text
from turnkeep.cli.values import apply_assignments
from turnkeep.decisions import Decision, DeferredCall, PendingApproval, UnknownOutcome
from turnkeep.errors import UsageError


def is_interactive() -> bool:
    """Return whether both stdin and stderr are terminals."""
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _read_input(prompt: str) -> str:
    """Write `prompt` to stderr and return the stripped input line, or raise `EOFError`."""
    write_text(sys.stderr, prompt)
    if not (line := sys.stdin.readline()):
        print_stderr("")
        raise EOFError
    return line.strip()


def _discard_typeahead() -> None:
    """Discard buffered input, so that earlier keystrokes cannot answer the next prompt."""
    # Windows has no termios, so its first use raises ImportError there.
    with suppress(ImportError), suppress(termios.error, OSError):
        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def prompt_for_confirmation(prompt: str) -> bool:
    """Ask a yes-or-no question, and return whether the answer is yes."""
    _discard_typeahead()
    try:
        return _read_input(f"{prompt} [y/N] ").lower() in ("y", "yes")
    except EOFError:
        return False


def prompt_for_reply(question: DeferredCall) -> str:
    """Display the prompt of `question` and return the user's answer, or "" to answer later."""
    _discard_typeahead()
    print_stderr("\n" + formatting.format_question(question))
    try:
        return _read_input("Your answer (empty to answer later): ")
    except EOFError:
        return ""


def prompt_for_decision(question: PendingApproval | UnknownOutcome) -> Decision | None:
    """Display `question` and return the user's decision, or None if the user postpones it."""
    _discard_typeahead()
    print_stderr("\n" + formatting.format_question(question))
    try:
        match question:
            case PendingApproval():
                return _prompt_for_approval(question)
            case UnknownOutcome():
                return _prompt_for_outcome(question)
            case _:
                assert_never(question)
    except EOFError:
        return None


def _prompt_for_approval(question: PendingApproval) -> Decision | None:
    """Prompt until the user approves, denies or postpones (None) `question`."""
    scopes = current_user.get_remember_scopes(question)
    if question.approval_count > 1:
        print_stderr("  y  approve it    n  deny it    e  edit and approve it    l  decide later")
    else:
        print_stderr("  y  run it once    n  deny it    e  edit and run it    l  decide later")
    if "arguments" in scopes:
        print_stderr("  s  run it, and the same call again in this conversation")
    if "tool" in scopes:
        print_stderr(f"  t  run it, and every {question.tool} call in this conversation")
    sources = {
        str(number): source
        for number, source in enumerate(current_user.get_vouchable_sources(question), 1)
    }
    for number, source in sources.items():
        print_stderr(f"  {number}  run it, and vouch for {escape_to_single_line(source)}")
    while True:
        match _read_input("Your choice: ").lower():
            case number if number in sources:
                return question.approve(vouch_for=sources[number], by=current_user.get_user_name())
            case "y" | "yes":
                return question.approve(by=current_user.get_user_name())
            case "s" if "arguments" in scopes:
                return question.approve(remember="arguments", by=current_user.get_user_name())
            case "t" if "tool" in scopes:
                return question.approve(remember="tool", by=current_user.get_user_name())
            case "n" | "no":
                return question.deny(
                    _read_input("Reason, for the model (optional): "),
                    by=current_user.get_user_name(),
                )
            case "e":
                if (args := _prompt_for_edited_arguments(question)) is not None:
                    return question.approve(args, by=current_user.get_user_name())
            case "l":
                return None


def _prompt_for_edited_arguments(question: PendingApproval) -> dict[str, Any] | None:
    """Return the call's arguments with the user's edits, or None if invalid or declined."""
    print_stderr("Type NAME=VALUE for each argument to change, then an empty line.")
    try:
        args = apply_assignments(question.args, iter(lambda: _read_input("  "), ""))
    except UsageError as error:
        print_stderr(str(error))
        return None
    print_stderr(formatting.format_call(question.tool, args))
    return args if _read_input("Run this? [y/N] ").lower() in ("y", "yes") else None


def _prompt_for_outcome(question: UnknownOutcome) -> Decision | None:
    """Prompt until the user settles, retries or postpones (None) `question`."""
    print_stderr("  s  enter its result    r  it had no effect: run it again    l  decide later")
    while True:
        match _read_input("Your choice: ").lower():
            case "s":
                if result := _read_input("Its result, for the model: "):
                    return question.settle(result, by=current_user.get_user_name())
            case "r":
                return question.retry(by=current_user.get_user_name())
            case "l":
                return None
