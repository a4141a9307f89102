"""The text that open nodes have streamed, as increments for one client."""

from msgspec import Struct

from turnkeep.server.timeline.reader import TimelineReader
from turnkeep.stores.live_output import LiveOutput, LiveRun, OutputKind


class LiveText(Struct, omit_defaults=True):
    """Text that `node` has streamed and that is not in the journal.

    It is appended to the earlier text of the same `kind` if `is_continued`, or else replaces it.
    """

    node: int
    kind: OutputKind
    text: str
    is_continued: bool = False


class LiveTextCursor:
    """Remembers how much of each output one stream has sent."""

    def __init__(self, run: LiveRun | None) -> None:
        # An output from another process may have a gap where this process had no subscriber.
        self._skipped_counts = {
            output: len(output.chunks)
            for output in (list(run.outputs.values()) if run else ())
            if output.is_remote
        }
        self._sent_counts: dict[tuple[int, LiveOutput], int] = {}
        self._first_position: int | None = None

    def read_new_text(self, reader: TimelineReader, run: LiveRun | None) -> list[LiveText]:
        """Return what the outputs of `run` have gained, for the nodes in `reader`."""
        builder = reader.builder
        if self._first_position is None:
            self._first_position = reader.position
        sent_counts, self._sent_counts = self._sent_counts, {}
        texts = []
        for (kind, branch_id, call_id), output in list(run.outputs.items()) if run else ():
            if not reader.include_internals and (branch_id or kind == "notice"):
                continue
            if call_id:
                node = builder.calls.by_call_id.get(call_id)
            else:
                node = builder.open_model_nodes.get(branch_id)
            if node is None:
                continue
            sent_count = sent_counts.get((node.id, output))
            chunk_count = self._sent_counts[node.id, output] = len(output.chunks)
            if sent_count is None:
                text = "".join(output.chunks[self._skipped_counts.get(output, 0) : chunk_count])
                is_start_missed = output.is_remote and node.position <= self._first_position
                texts.append(LiveText(node.id, kind, f"…{text}" if is_start_missed else text))
            elif sent_count < chunk_count:
                text = "".join(output.chunks[sent_count:chunk_count])
                texts.append(LiveText(node.id, kind, text, is_continued=True))
        return texts
