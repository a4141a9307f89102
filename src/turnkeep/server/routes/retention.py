"""The admin routes that erase a tenant, prune old conversations and download a backup."""

import os
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from turnkeep.errors import ConversationBusy
from turnkeep.server.responses import ApiError, build_json_response
from turnkeep.server.routes.turns import StrictBody
from turnkeep.server.routing import ApiRequest, OperationRegistry
from turnkeep.stores.reports import ErasureReport, KeepReason

routes = OperationRegistry()

_BACKUP_MEDIA_TYPE = "application/vnd.sqlite3"
_CHUNK_BYTES = 1 << 20


class EraseRequest(StrictBody):
    """The tenant to erase. With `dry_run`, nothing is deleted."""

    owner: str
    dry_run: bool = False


class PruneRequest(StrictBody):
    """The minimum age of the conversations to delete. An `owner` of null selects all tenants."""

    older_than_days: Annotated[float, Meta(ge=0, le=100_000)]
    owner: str | None = None
    include_resumable: bool = False
    dry_run: bool = False


class RemovedConversation(Struct):
    """A conversation that was deleted, or that a dry run would delete."""

    owner: str
    id: str


class KeptConversation(Struct):
    """A conversation that is old enough, but was not deleted for `reason`."""

    owner: str
    id: str
    reason: KeepReason


class PruneView(Struct):
    """The result of a prune. The `on_delete` functions of `unloaded_agents` were not called."""

    removed: list[RemovedConversation]
    kept: list[KeptConversation]
    unloaded_agents: list[str]


@routes.add_operation("POST", "/erase", {200: ErasureReport}, request_type=EraseRequest)
async def erase_owner(request: ApiRequest) -> Response:
    """Permanently delete a tenant's conversations, grants, passkeys and tool data."""
    body = await request.parse_body(EraseRequest)
    request.authorize_owner("administer", body.owner)
    try:
        report = await request.agent.store.erase_owner(body.owner, dry_run=body.dry_run)
    except ConversationBusy as error:  # The default response omits which conversation is busy.
        raise ApiError(409, "busy", str(error)) from None
    return build_json_response(report)


@routes.add_operation("POST", "/prune", {200: PruneView}, request_type=PruneRequest)
async def prune_conversations(request: ApiRequest) -> Response:
    """Delete the finished conversations whose last record is older than `older_than_days`."""
    body = await request.parse_body(PruneRequest)
    if body.owner is None:
        request.require_store_admin("Pruning without `owner`")
    else:
        request.authorize_owner("administer", body.owner)
    report = await request.agent.store.prune(
        timedelta(days=body.older_than_days),
        owner=body.owner,
        include_resumable=body.include_resumable,
        dry_run=body.dry_run,
    )
    removed = [RemovedConversation(*key) for key in report.removed]
    kept = [KeptConversation(*key, reason) for key, reason in report.kept.items()]
    return build_json_response(PruneView(removed, kept, report.unloaded_agents))


@routes.add_operation("POST", "/backup", {}, file_media_type=_BACKUP_MEDIA_TYPE)
async def download_backup(request: ApiRequest) -> Response:
    """Return a consistent copy of a SQLite store. The server keeps no copy."""
    request.require_store_admin("A backup")
    with tempfile.TemporaryDirectory(prefix="turnkeep-backup-") as directory:
        report = await request.agent.store.backup(Path(directory, "backup.db"))
        # The open file outlives its name, so nothing is left behind if the download is aborted.
        descriptor = os.open(report.path, os.O_RDONLY | getattr(os, "O_TEMPORARY", 0))
    headers = {
        "Content-Length": str(report.size),
        "Content-Disposition": 'attachment; filename="backup.db"',
    }
    chunks = _iterate_chunks(os.fdopen(descriptor, "rb"))
    return StreamingResponse(chunks, headers=headers, media_type=_BACKUP_MEDIA_TYPE)


def _iterate_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the content of `file`, and close it."""
    with file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
