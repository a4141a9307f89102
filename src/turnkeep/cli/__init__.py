"""The `turnkeep` command.

Each subcommand is a plain function in a module that is imported only when it is invoked. Cyclopts
derives its options from the signature, and their help text from the docstring's `Args:` section. It
returns an `output.ExitCode`, or None for success, and raises `TurnkeepError` to print a message
without a traceback.

`options` defines the shared options, `loaders` converts them to an agent or a store, and `output`
prints.
"""

import atexit
import gc
import os
import sys
from collections.abc import Container, Sequence
from itertools import takewhile
lazy from difflib import get_close_matches

lazy from cyclopts import App, CycloptsError, Parameter

from turnkeep._internal.version import __version__
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.errors import ConversationBusy, TurnkeepError, UsageError

# Maps a help section to its commands, and each command to its `module:function` and summary.
_COMMANDS = frozendict(
    {
        "Run": {
            "terminal": ("terminal:open_terminal", "Open the terminal agent. This is the default."),
            "run": ("turns:run_turn", "Send a message and run the turn."),
            "batch": ("batch:run_batch", "Run a turn for each item of a file."),
            "resume": ("turns:resume_turn", "Resume an interrupted, failed or answered turn."),
            "cancel": (
                "conversations:cancel_turn",
                "Cancel the open turn, in whichever process it runs.",
            ),
            "edit": ("edit:edit_file", "Edit one file according to one instruction."),
            "demo": (
                "demo:run_demo",
                "Kill a turn, then resume it without repeating a side effect.",
            ),
        },
        "Decide": {
            "approve": ("decisions:approve_calls", "Approve a pending tool call."),
            "deny": ("decisions:deny_calls", "Deny a pending tool call."),
            "settle": (
                "decisions:settle_call",
                "Record the result of a call whose outcome is unknown.",
            ),
            "retry": ("decisions:retry_calls", "Rerun a call whose outcome is unknown."),
            "deliver": ("deliver:deliver_result", "Deliver the result of a deferred call."),
            "grants": ("grants:app", "List, add and revoke remembered permissions."),
            "trust": ("trust:trust_project", "Review and enable this project's settings."),
        },
        "Inspect": {
            "list": ("conversations:list_conversations", "List conversations, newest first."),
            "show": ("conversations:show_conversation", "Show a conversation as a timeline."),
            "export": (
                "audit:export_conversation",
                "Write a conversation's records as JSON Lines.",
            ),
            "verify": ("audit:verify_conversation", "Verify a conversation's hashes and seals."),
            "doctor": ("doctor:check_model", "Check a model with a few live calls."),
            "key": ("audit:print_public_key", "Print the public key that verifies your seals."),
        },
        "Manage": {
            "fork": ("conversations:fork_conversation", "Copy a conversation, or its first turns."),
            "delete": ("conversations:delete_conversation", "Delete a conversation permanently."),
            "erase": ("retention:erase_owner", "Delete all data of one tenant permanently."),
            "prune": ("retention:prune_conversations", "Delete old finished conversations."),
            "backup": ("retention:back_up_store", "Copy a live SQLite store to a private file."),
            "copy": ("copy:copy_conversations", "Move conversations and grants to another store."),
            "mcp": ("mcp:app", "Sign in to MCP servers, or sign out."),
            "serve": ("serve:serve_agent", "Serve an agent over HTTP."),
            "worker": ("worker:run_worker", "Run an agent's turns as a worker of a cluster."),
        },
    }
)
_TOP_LEVEL_FLAGS = ("-h", "--help", "--version")
_OPTIONS_WITH_VALUE = ("--agent", "--store", "--model", "--owner", "--mode", "--id")
_COMMAND_PATHS = frozendict(
    (name, path) for group in _COMMANDS.values() for name, (path, _) in group.items()
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv[1:]`), and return its exit code."""
    if argv is None:
        # Objects created at start-up live until exit, so collecting them wastes time.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    args = list(sys.argv[1:] if argv is None else argv)
    if args[:1] == ["help"]:
        args = [*args[1:], "--help"]
    args = _move_command_first(args, _COMMAND_PATHS)
    if args[:1] == ["grants"]:
        args[1:] = _move_command_first(args[1:], ("list", "add", "revoke"))
    if not args or (args[0].startswith("-") and args[0] not in _TOP_LEVEL_FLAGS):
        args.insert(0, "terminal")
    try:
        exit_code = _dispatch_command(args)
        sys.stdout.flush()
        return exit_code
    except TurnkeepError as error:
        exit_code = ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.FAILED
        exit_code = ExitCode.BUSY if isinstance(error, ConversationBusy) else exit_code
        return _report_error(args, error, str(error), exit_code)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.PIPE_CLOSED
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        return _report_error(args, error, f"{prefix}{error.strerror or error}", ExitCode.FAILED)


def _report_error(args: list[str], error: Exception, message: str, exit_code: int) -> int:
    """Print `message`, also as JSON if `args` has `--json`, and return `exit_code`."""
    print_stderr(f"Error: {message}")
    if "--json" in takewhile(lambda arg: arg != "--", args):
        print_json({"error": message, "kind": type(error).__name__})
    return exit_code


def _move_command_first(args: list[str], commands: Container[str]) -> list[str]:
    """Return `args` with the options that precede one of `commands` moved after it."""
    options_end = args.index("--") if "--" in args else len(args)
    index = 0
    while index < options_end and args[index].startswith("-"):
        index += 2 if args[index] in _OPTIONS_WITH_VALUE else 1
    if index < options_end and args[index] in commands:
        return [*args[index:options_end], *args[:index], *args[options_end:]]
    return args


def _format_command_overview() -> str:
    """Return the text of `turnkeep --help`, without importing Cyclopts."""
    lines = [
        "Usage: turnkeep [COMMAND] [OPTIONS]\n",
        "Run agents whose turns survive crashes, wait for people and leave a signed record.",
    ]
    for title, commands in _COMMANDS.items():
        lines += [
            f"\n{title}:",
            *(f"  {name:<10}{summary}" for name, (_, summary) in commands.items()),
        ]
    return "\n".join([*lines, "\nFor a command's options: turnkeep COMMAND --help"])


def _dispatch_command(args: list[str]) -> int:
    """Parse `args`, run the command that `args[0]` names, and return its exit code."""
    name = args[0]
    if name in _TOP_LEVEL_FLAGS:
        print_stdout(__version__ if name == "--version" else _format_command_overview())
        return ExitCode.OK
    if name not in _COMMAND_PATHS:
        hint = "".join(
            f"Did you mean {suggestion}? "
            for suggestion in get_close_matches(name, _COMMAND_PATHS, 1)
        )
        hint = hint or 'To send a message: turnkeep run "MESSAGE". '
        raise UsageError(f"There is no command {name!r}. {hint}See: turnkeep --help")

    app = App(
        name="turnkeep",
        version=__version__,
        help_format="markdown",
        default_parameter=Parameter(negative=()),
    )
    app.command(f"{__name__}.{_COMMAND_PATHS[name]}", name)
    try:
        command, bound, _ = app.parse_args(args, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        error.verbose = False
        raise UsageError(f"{error} See: turnkeep {name} --help") from None
    return int(command(*bound.args, **bound.kwargs) or 0)
