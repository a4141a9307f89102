"""The part of the fold that tracks taint, and sorts a conversation's inputs by trust."""

from collections.abc import Collection

from msgspec.structs import replace

from turnkeep._internal.tool_names import READ_RESULT_TOOL_NAME
from turnkeep.journal import records as r
from turnkeep.journal.input_log import UntrustedContent, UserInput
from turnkeep.journal.state import Branch, State
from turnkeep.messages import WEB_SEARCH_TOOL_NAME, Message, Text, ToolResult

_MAX_TAINT_SOURCES = 8
_UNLISTED_SOURCES = "the earlier sources that another agent read"


def add_taint(branch: Branch, sources: tuple[str, ...]) -> None:
    """Add `sources` to the taint of `branch`. All but the latest few move to `older_taint`."""
    if len(sources) >= _MAX_TAINT_SOURCES:  # These are another branch's latest, of perhaps more.
        branch.older_taint[_UNLISTED_SOURCES] = None
    merged = tuple(dict.fromkeys(branch.taint + sources))
    branch.older_taint.update(dict.fromkeys(merged[:-_MAX_TAINT_SOURCES]))
    branch.taint = merged[-_MAX_TAINT_SOURCES:]


def add_untrusted_content(state: State, branch: Branch, content: UntrustedContent) -> None:
    """Taint `branch` with `content`, unless a person has vouched for exactly that content."""
    inputs = state.inputs
    sources = content.sources
    if len(sources) >= _MAX_TAINT_SOURCES:  # A vouch for these alone must not cover the content.
        content = replace(content, sources=(_UNLISTED_SOURCES, *sources))
    if content not in inputs.vouched_contents:
        inputs.untrusted_contents.append(content)
        inputs.read_count += 1
        inputs.last_reads.update(dict.fromkeys(content.sources, inputs.read_count))
        add_taint(branch, sources)


def add_untrusted_message(state: State, branch: Branch, source: str, message: Message) -> None:
    """Taint `branch` with `message`, which is from `source`."""
    text = "\n".join([message.text, *(result.content for result in message.tool_results)])
    is_text_only = all(
        type(part) is Text or (type(part) is ToolResult and not part.media)
        for part in message.parts
    )
    add_untrusted_content(state, branch, UntrustedContent((source,), text, is_text_only))


def apply_web_searched(state: State, branch: Branch, record: r.WebSearched) -> None:
    """Taint `branch` with pages of which the journal has only the addresses."""
    content = UntrustedContent((record.source,), "\n".join(record.urls), is_text_only=False)
    add_untrusted_content(state, branch, content)
    state.inputs.result_tools.add(WEB_SEARCH_TOOL_NAME)


def start_root_turn(state: State) -> None:
    """Forget the plan and the calls of the previous turn."""
    inputs = state.inputs
    inputs.turn_start = len(inputs.user_inputs)
    inputs.turn_starts = {}
    inputs.result_tools = set()
    inputs.plan = None


def add_user_input(state: State, message: Message, source: str, *, is_request: bool) -> None:
    """Log the user's `message`, untrusted if it has a `source`. A request voids the plan."""
    inputs = state.inputs
    inputs.user_inputs.append(UserInput(None if source else message.text, is_request))
    if is_request:
        inputs.request_count += 1
        inputs.plan = None


def remove_requests(state: State, start: int, end: int | None = None) -> None:
    """Blank the prompts and steering messages from index `start` to `end`, which were removed."""
    user_inputs = state.inputs.user_inputs
    user_inputs[start:end] = [
        UserInput("", True) if item.is_request else item for item in user_inputs[start:end]
    ]


def repeat_steering(state: State, start: int, end: int, kept_messages: list[Message]) -> None:
    """Log again the requests from index `start` to `end` that are among `kept_messages`."""
    kept_texts = {message.text for message in kept_messages if message.role == "user"}
    user_inputs = state.inputs.user_inputs
    user_inputs += [
        item for item in user_inputs[start:end] if item.is_request and item.text in kept_texts
    ]


def track_definitions(state: State) -> None:
    """Count the tools that the root branch offers as trusted, unless a call may have set them."""
    inputs, config = state.inputs, state.root.config
    if config and not inputs.has_tainted_call:
        inputs.trusted_definitions |= {definition.name: definition for definition in config.tools}


def track_state_change(state: State) -> None:
    """Log whether a change to the tool state may hold untrusted content.

    Concurrent calls share that state, so one can commit what an unfinished untrusted call set.
    """
    inputs = state.inputs
    inputs.has_tainted_write |= any(branch.taint for branch in state.branches.values()) or (
        inputs.has_tainted_call and any(start.untrusted for start in inputs.turn_starts.values())
    )


def track_start(state: State, branch: Branch, start: r.ToolStarted) -> None:
    """Log the attempt `start`, and whether it may write untrusted content."""
    if branch.role != "planner":
        state.inputs.turn_starts[start.call_id] = start
    if branch.taint or start.untrusted:
        state.inputs.has_tainted_call = True
        state.inputs.has_tainted_write |= start.effect != "read"


def track_result(
    state: State, branch: Branch, start: r.ToolStarted | None, result: r.ToolFinished
) -> None:
    """Log the `result` of a call whose last attempt is `start`, and add its taint to `branch`."""
    inputs = state.inputs
    if result.taint:
        content = UntrustedContent(result.taint, result.content, not result.media)
        add_untrusted_content(state, branch, content)
    if start is None:
        return
    if result.taint:
        inputs.has_tainted_call = True
        inputs.has_tainted_write |= start.effect != "read"
    if branch.role != "planner":
        # A page of this turn's result adds nothing to that result.
        if start.tool != READ_RESULT_TOOL_NAME or start.args["call_id"] not in inputs.turn_starts:
            inputs.result_tools.add(start.tool)
    elif inputs.has_tainted_write:
        add_taint(branch, (f"the result of {start.tool}, after a write",))
    # A tool may repeat its arguments, so a tainted model can put any text in a trusted result.
    assert branch.turn
    if not (result.taint or branch.turn.response_taint or inputs.has_tainted_write):
        inputs.trusted_results.append(result.content)


def clear_taint(state: State) -> None:
    """Clear the taint of every branch, and count the content read so far as trusted."""
    inputs = state.inputs
    inputs.trusted_results += [content.text for content in inputs.untrusted_contents]
    inputs.untrusted_contents = []
    inputs.has_tainted_write = inputs.has_tainted_call = False
    track_definitions(state)
    for branch in state.branches.values():
        branch.taint = ()
        branch.older_taint = {}
        if branch.turn:
            branch.turn.response_taint = ()


def vouch_for_sources(state: State, sources: Collection[str]) -> None:
    """Remove `sources` from the taint of every branch, and count their content as trusted."""
    inputs = state.inputs
    vouched = [item for item in inputs.untrusted_contents if set(item.sources) <= set(sources)]
    vouched_set = frozenset(vouched)
    inputs.trusted_results += [content.text for content in vouched]
    inputs.vouched_contents |= {content for content in vouched if content.is_text_only}
    inputs.untrusted_contents = [
        content for content in inputs.untrusted_contents if content not in vouched_set
    ]
    for branch in state.branches.values():
        all_sources = dict.fromkeys([*branch.older_taint, *branch.taint])
        remaining = tuple(source for source in all_sources if source not in sources)
        branch.older_taint = dict.fromkeys(remaining[:-_MAX_TAINT_SOURCES])
        branch.taint = remaining[-_MAX_TAINT_SOURCES:]
        if branch.turn and branch.turn.response_taint:
            branch.turn.response_taint = branch.taint
