"""`turnkeep batch`."""

import os
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, TextIO

from cyclopts import Parameter
from rich.progress import Progress

from turnkeep._internal.background_loop import wait
from turnkeep._internal.secret_registry import redact_registered_secrets
from turnkeep.assistant import launch_settings
from turnkeep.cli import formatting
from turnkeep.cli.agent_selection import AgentSelection, build_selection
from turnkeep.cli.batch_input import read_prompts
from turnkeep.cli.logs import log_to_console
from turnkeep.cli.options import (
    AgentOption,
    ModelOption,
    ModeOption,
    StoreOption,
    UnattendedOption,
)
from turnkeep.cli.output import ExitCode, print_json, print_stderr, redirect_stdout_to_stderr
from turnkeep.cli.progress_bar import create_progress_bar
from turnkeep.cli.session import exit_on_termination_signals, serialize_result
from turnkeep.cli.target import closing_store
from turnkeep.messages import Usage
from turnkeep.options import parse_turn_options
from turnkeep.runtime import batches
from turnkeep.stores import Key


def run_batch(
    file: Path,
    /,
    *,
    concurrency: int = 16,
    retry: bool = False,
    key_field: str = "key",
    prompt_field: str = "prompt",
    whole_item: bool = False,
    untrusted: bool = False,
    unattended: UnattendedOption = False,
    agent: AgentOption = None,
    store: StoreOption = None,
    model: ModelOption = None,
    mode: ModeOption = None,
    quiet: Annotated[bool, Parameter(alias="-q", help="Do not print progress.")] = False,
) -> ExitCode:
    """Run a turn for each item of a file, and print the results as JSON Lines.

    Args:
        file: JSON Lines, or CSV if the name ends in .csv.
        concurrency: The maximum number of turns to run at once.
        retry: Run failed and rejected items again.
        key_field: The field with each item's idempotency key.
        prompt_field: The field with each item's message.
        whole_item: Send all of an item's fields as a JSON object, such as a workflow's input.
        untrusted: Let the messages taint their conversations.
    """
    prompts = read_prompts(file, key_field, None if whole_item else prompt_field)
    selection = build_selection(agent, store, model, mode)
    options = parse_turn_options(
        {
            "unattended": unattended,
            "untrusted": untrusted and "the batch file",
            "allowed_tools": selection.allowed_tools,
        }
    )
    progress = create_progress_bar(quiet=quiet)
    # Results go to a duplicate of stdout, because what tools print is redirected to stderr.
    with (
        closing_store(selection.agent.store),
        open(os.dup(1), "w", encoding="ascii") as output,
        exit_on_termination_signals(),
        log_to_console(),
        redirect_stdout_to_stderr(),
        progress,
    ):
        selection.agent.models[0].check()
        report = _BatchReport(selection, output, progress, len(prompts))

        async def report_items() -> None:
            items = batches.run_items(
                selection.agent, prompts, options, concurrency=concurrency, retry=retry
            )
            async with aclosing(items):
                async for key, outcome in items:
                    report.add_item(key, outcome)

        try:
            wait(report_items())
        finally:
            wait(selection.agent.aclose())
    if not quiet:
        print_stderr(report.format_totals())
    return report.get_exit_code()


class _BatchReport:
    """Prints each item's result, and keeps the totals of a batch."""

    def __init__(
        self, selection: AgentSelection, output: TextIO, progress: Progress, item_count: int
    ) -> None:
        self._selection = selection
        self._output = output
        self._progress = progress
        self._task_id = progress.add_task("Running", total=item_count)
        self._status_counts: Counter[str] = Counter()
        self._usage = Usage()

    def add_item(self, key: str, outcome: batches.ItemOutcome) -> None:
        """Print the line for the item `key`, and advance the progress bar."""
        if isinstance(outcome, Exception):
            message = redact_registered_secrets(f"{type(outcome).__name__}: {outcome}")
            fields = {"status": "error", "error": message}
        else:
            fields = serialize_result(outcome)
            self._usage += outcome.usage
            if outcome.status != "completed":  # `approve` and `resume` then find the agent.
                agent, settings, _ = self._selection
                conversation_key = Key("", outcome.conversation_id)
                launch_settings.save_settings(agent.store, conversation_key, settings)
        self._status_counts[fields["status"]] += 1
        print_json({"key": key} | fields, self._output)
        usage_text = formatting.format_usage(self._usage)
        self._progress.update(self._task_id, advance=1, description=usage_text)

    def format_totals(self) -> str:
        """Return the item count of each status, and the usage of all items."""
        counts = (f"{count:,} {status}" for status, count in self._status_counts.most_common())
        return f"{', '.join(counts)}. {formatting.format_usage(self._usage)}."

    def get_exit_code(self) -> ExitCode:
        """Return the lowest exit code among the items that did not complete, or else `OK`."""
        codes = [
            ExitCode.FAILED if status == "error" else ExitCode.from_status(status)
            for status in self._status_counts
        ]
        return min(filter(None, codes), default=ExitCode.OK)
