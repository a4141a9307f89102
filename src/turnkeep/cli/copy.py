"""`turnkeep copy`."""

from turnkeep._internal.background_loop import wait
from turnkeep.cli.loaders import load_store
from turnkeep.cli.options import JsonOption, OwnerOption
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.errors import UsageError
from turnkeep.stores import MemoryStore
from turnkeep.stores.copying import CopyReport, copy_store


def copy_conversations(
    source: str, target: str, /, *ids: str, owner: OwnerOption = None, json: JsonOption = False
) -> ExitCode:
    """Move conversations and grants to another store. The source keeps a copy that cannot run.

    To duplicate a SQLite store and keep using it, run `turnkeep backup`.

    Args:
        source: The store to read: a SQLite file or a postgresql:// URL.
        target: The store to write: a SQLite file or a postgresql:// URL.
        ids: Move only these conversations, and no grants.
    """

    async def run_copy() -> CopyReport:
        async with (
            load_store(source) as source_store,
            load_store(target, create=True) as target_store,
        ):
            if isinstance(target_store, MemoryStore):
                raise UsageError("The target must be durable: pass a file or a postgresql:// URL.")
            return await copy_store(source_store, target_store, owner=owner, ids=ids)

    report = wait(run_copy())
    if json:
        skipped = [
            {"id": key.id, "owner": key.owner, "reason": reason}
            for key, reason in report.left.items()
        ]
        counts = {"moved": report.moved, "moved_before": report.moved_before}
        print_json(
            counts | {"grants": report.grants, "lost_grants": report.lost_grants, "left": skipped}
        )
    else:
        earlier_note = (
            f" ({report.moved_before} more were moved earlier)" if report.moved_before else ""
        )
        print_stdout(
            f"Conversations moved: {report.moved}{earlier_note}. Grants moved: {report.grants}."
        )
        for key, reason in report.left.items():
            print_stderr(f"Skipped {key.id!r}{f' of {key.owner!r}' if key.owner else ''}: {reason}")
        for grant_id in report.lost_grants:
            print_stderr(
                f"Grant {grant_id} was being moved when an earlier copy stopped, and is live in "
                "neither store. Create it again if you still need it."
            )
    return ExitCode.FAILED if report.left or report.lost_grants else ExitCode.OK
