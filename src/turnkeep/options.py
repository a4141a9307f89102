"""The keyword options of `run` and `resume`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from turnkeep._internal.json_codec import canonicalize_json, to_json_value
from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.validation import validate_flag, validate_name, validate_type
from turnkeep.errors import UsageError
from turnkeep.turn.lifecycle import get_taint_source
from turnkeep.turn.spec import TurnOptions


class ResumeOptions[DepsT = Any](TypedDict, total=False):
    """The keyword arguments of `resume`.

    Restrictions are recorded with the turn, and a resume can only tighten them.

    Attributes:
        unattended: Never pause. A call that would need approval is denied.
        allowed_tools: The only tools that this turn and its delegates may use.
        deps: Passed to tools, to reviewers, and to `instructions` if that is a function. It is
            never stored.
        reminder: Text for the model, appended to the newest user-side message.
        strict: Raise `AmbiguousResume` instead of repeating anything that was in flight.
        should_cancel: Called on the event loop before each model call and tool, so it must not
            block. True cancels the turn.
    """

    unattended: bool
    allowed_tools: Iterable[str] | None
    deps: DepsT
    reminder: str
    strict: bool
    should_cancel: Callable[[], bool]


class RunOptions[DepsT = Any](ResumeOptions[DepsT], total=False):
    """The keyword arguments of `run`: all of `ResumeOptions`, and the following.

    Attributes:
        context: JSON, stored with the turn, from which `deps_factory` builds deps in any process.
        key: An idempotency key. If this agent already ran a turn with the key, that turn is
            continued, or its result is returned.
        supersede: Cancel the last turn if it is paused, interrupted or only submitted, instead of
            refusing the message.
        untrusted: Whether the prompt taints the conversation. A string names the source.
        by: The author of the message. It is recorded, and `allow_self_approval` relies on it.
        replaces: The id of a turn to remove from the transcript, along with all later ones. A tool
            that had a side effect in those turns then needs approval.
        note: Text that the model reads after the prompt, and that the transcript does not show. It
            is stored, and passes the `user_prompt` hooks.
        untrusted_note: Like `untrusted`, for `note` alone. `untrusted` covers both.
    """

    replaces: str | None
    note: str
    untrusted_note: bool | str
    context: Any
    key: str | None
    supersede: bool
    untrusted: bool | str
    by: str


def parse_turn_options(
    arguments: Mapping[str, Any], options_type: type = RunOptions
) -> TurnOptions:
    """Validate keyword `arguments` against `options_type`, and return them normalized."""
    owner = "run()" if options_type is RunOptions else "resume()"
    validate_option_names(owner, arguments, options_type.__annotations__)
    options = dict(arguments)
    if (allowed := options.get("allowed_tools")) is not None:
        tools = [allowed] if isinstance(allowed, str) else allowed
        options["allowed_tools"] = tuple(sorted(str(getattr(tool, "name", tool)) for tool in tools))
    if options.get("key") is not None:
        validate_name("key", options["key"])
    if options.get("replaces") is not None:
        validate_name("replaces", options["replaces"])
    for name in options.keys() & {"by", "note"}:
        validate_type(name, options[name], str)
    if options.get("context") is not None:
        try:
            canonicalize_json(context := to_json_value(options["context"]))
        except (TypeError, ValueError) as error:
            raise UsageError(f"context= is stored, so it must be JSON: {error}.") from None
        options["context"] = context
    for flag in options.keys() & {"unattended", "supersede", "strict"}:
        options[flag] = validate_flag(flag, options[flag], optional=True)
    # Validated now, before `supersede` can cancel a turn.
    for name in options.keys() & {"untrusted", "untrusted_note"}:
        options[name] = get_taint_source(options[name])
    return TurnOptions(**options)
