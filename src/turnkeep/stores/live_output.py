"""The output that running turns have streamed and not recorded, for a subscriber that is late."""

from typing import Literal

from msgspec import Struct

from turnkeep import events

type OutputKind = Literal["text", "notice", "progress"]

# The kind of an output, the id of its branch, and the id of its tool call or `""`.
type OutputKey = tuple[OutputKind, str, str]

_MAX_PROGRESS_CHUNKS = 1000
_KEPT_PROGRESS_CHARS = 20_000


class LiveOutput(Struct, eq=False):
    """Text that only grows. When earlier text is discarded, a new object replaces this one.

    Attributes:
        is_remote: Whether another process streams it. Such an output lacks the chunks that were
            streamed while this process had no subscriber.
    """

    is_remote: bool
    chunks: list[str] = []


class LiveRun(Struct, eq=False):
    """What the live updates of one conversation have shown, beyond its journal.

    Attributes:
        outputs: The text and notices of each open model call, and the progress of each open tool.
        error: Why the last run could not continue the turn, or `""`.
    """

    outputs: dict[OutputKey, LiveOutput] = {}
    error: str = ""

    def apply_commit(self) -> None:
        """Discard what a commit outdates. None happens while the root branch's model streams."""
        self.error = ""
        self.outputs.pop(("text", "", ""), None)

    def apply_event(self, event: events.Event, is_remote: bool, branch_id: str = "") -> None:
        """Update `outputs` with `event`, which the branch `branch_id` emitted."""
        match event:
            case events.TextDelta():
                self._append_chunk(("text", branch_id, ""), event.text, is_remote)
            case events.DelegateEvent():
                self.apply_event(event.event, is_remote, event.call_id)
            case events.UsageReported():
                self.outputs.pop(("text", branch_id, ""), None)
                self.outputs.pop(("notice", branch_id, ""), None)
            case events.RetryScheduled():
                self.outputs["text", branch_id, ""] = LiveOutput(is_remote)
                notice = f"Trying {event.model} after an error ({event.kind}): {event.message}\n"
                self._append_chunk(("notice", branch_id, ""), notice, is_remote)
            case events.Notice():
                self._append_chunk(("notice", branch_id, ""), f"{event.message}\n", is_remote)
            case events.ToolProgress():
                key: OutputKey = ("progress", branch_id, event.call_id)
                chunks = self._append_chunk(key, event.text, is_remote)
                if len(chunks) > _MAX_PROGRESS_CHUNKS:
                    tail = "".join(chunks)[-_KEPT_PROGRESS_CHARS:]
                    self.outputs[key] = LiveOutput(is_remote, [tail])
            case events.ToolCallFinished():
                self.outputs.pop(("progress", branch_id, event.call_id), None)

    def _append_chunk(self, key: OutputKey, text: str, is_remote: bool) -> list[str]:
        """Append `text` to the output `key`, and return all chunks of that output."""
        if (output := self.outputs.get(key)) is None:
            output = self.outputs[key] = LiveOutput(is_remote)
        output.chunks.append(text)
        return output.chunks
