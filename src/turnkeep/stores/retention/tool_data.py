"""Deletes the data that tools keep for a conversation outside the store."""

import asyncio
from pathlib import Path

from turnkeep._internal import callbacks, undo_paths
from turnkeep.stores.retention.agent_registry import RegisteredAgent
from turnkeep.stores.retention.inspection import Inspection


class ToolDataCleaner:
    """Calls the `on_delete` functions of `agents`, and deletes undo logs in the default directory.

    The undo logs are found by turn id, so they are deleted even if their workspace is not loaded.
    """

    def __init__(self, agents: list[RegisteredAgent]) -> None:
        self.agent_names = {agent.name for agent in agents}
        self._callbacks = dict.fromkeys(
            callback for agent in agents for callback in agent.spec.list_delete_callbacks()
        )
        self._undo_directories: dict[str, set[Path]] = {}

    async def index_undo_logs(self) -> None:
        """Find the undo logs that exist now. Call it before `delete_tool_data`."""
        self._undo_directories = await asyncio.to_thread(undo_paths.index_default_logs)

    async def delete_tool_data(self, inspection: Inspection) -> None:
        """Delete the tools' data for the conversation of `inspection`."""
        owner, conversation_id = inspection.summary.key
        directories = {
            directory
            for turn_id in (inspection.turn_ids if self._undo_directories else ())
            for directory in self._undo_directories.get(undo_paths.hash_for_filename(turn_id), ())
        }
        for directory in directories:
            # A fork and its original have turn ids in common.
            if not undo_paths.is_other_conversation_log(directory, owner, conversation_id):
                await asyncio.to_thread(undo_paths.delete_log, directory)
        for on_delete in self._callbacks:
            await callbacks.invoke_callback(on_delete, owner or None, conversation_id)
