"""The steps that a workflow's function awaits, and their matching with recorded calls."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec import Struct

from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME, SLEEP_TOOL_NAME
from turnkeep.gate.argument_validation import InvalidArguments, validate_arguments
from turnkeep.gate.types import AnyTool
from turnkeep.journal.records import ToolFinished
from turnkeep.messages import ToolCall

_MAX_ARGUMENT_CHARS = 500


class Step(Struct, eq=False):
    """A call that the function has requested, and the `future` that it awaits for the result."""

    name: str
    arguments: str
    future: asyncio.Future[ToolFinished]
    is_from_child_task: bool


def describe_step(step: Step | ToolCall) -> str:
    """Return the tool name and the arguments of `step`, for an error message."""
    name = "run_agent" if step.name == DELEGATE_TOOL_NAME else step.name.removeprefix("__")
    ellipsis = "..." if len(step.arguments) > _MAX_ARGUMENT_CHARS else ""
    return f"{name}({step.arguments[:_MAX_ARGUMENT_CHARS]}{ellipsis})"


def restore_arguments(tool: AnyTool, text: str) -> dict[str, object]:
    """Return the values that `tool` receives for the JSON `text`, or raise `ValueError`."""
    try:
        validated = validate_arguments(tool, text).validated
    except InvalidArguments as error:
        raise ValueError(str(error)) from None
    assert validated
    return validated.values


def match_steps(
    calls: Sequence[ToolCall], steps: Sequence[Step], tools: Mapping[str, AnyTool]
) -> dict[str, Step]:
    """Return the step that requests each of the recorded `calls`, by call id, if there is one.

    Steps are matched by their content, because concurrent tasks may request them in any order.
    """

    def get_text(item: Step | ToolCall) -> Hashable:
        return item.name, item.arguments

    def compute_identity(item: Step | ToolCall) -> Hashable:
        """Return the gate's signature, which ignores the order of keys and of a set's items."""
        if item.name == SLEEP_TOOL_NAME:  # A time that is computed from the clock always differs.
            return item.name
        try:
            return validate_arguments(tools[item.name], item.arguments).signature
        except InvalidArguments, KeyError:
            return get_text(item)

    matches = _match_by_key(calls, steps, get_text)
    if len(matches) < min(len(calls), len(steps)):
        matched_steps = set(matches.values())
        matches |= _match_by_key(
            [call for call in calls if call.id not in matches],
            [step for step in steps if step not in matched_steps],
            compute_identity,
        )
    return matches


def _match_by_key(
    calls: Sequence[ToolCall], steps: Sequence[Step], get_key: Callable[[Step | ToolCall], Hashable]
) -> dict[str, Step]:
    """Pair each of `calls` with the earliest unpaired one of `steps` that has the same key."""
    steps_by_key: defaultdict[Hashable, deque[Step]] = defaultdict(deque)
    for step in steps:
        steps_by_key[get_key(step)].append(step)
    return {
        call.id: candidates.popleft()
        for call in calls
        if (candidates := steps_by_key.get(get_key(call)))
    }
