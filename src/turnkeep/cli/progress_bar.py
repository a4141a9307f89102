"""The progress bar of the commands that process many items."""

import sys

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def create_progress_bar(*, quiet: bool = False) -> Progress:
    """Return a bar on stderr, which draws nothing if `quiet` or if stderr is not a terminal."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(file=sys.stderr),
        redirect_stdout=False,
        disable=quiet or not sys.stderr.isatty(),
    )
