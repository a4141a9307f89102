"""The return values with which a tool finishes later."""

from datetime import datetime, timedelta
from typing import Any

from turnkeep._internal.validation import validate_flag, validate_number, validate_type
from turnkeep.errors import UsageError
from turnkeep.tools.schema_adapters import create_schema_adapter


class Deferred:
    """Returned by a tool whose result arrives later. The turn pauses, and holds no process.

    The result comes from `Agent.deliver_result`, from a decision of `DeferredCall.resolve`, or,
    with `prompt`, from the user's next message.

    Args:
        timeout: How long to wait, as a `timedelta` or in seconds. None means no limit. At the
            deadline a read fails, and a write becomes an unknown outcome.
        prompt: A question for the conversation's user, whose answer is the result.
        schema: A type or JSON Schema that the result must match. A type is stored and checked as
            its JSON Schema, because any process can receive the result.
        client: Whether the user's chat front end runs the call. Whoever may send messages may then
            supply the result, which taints the conversation.
    """

    def __init__(
        self,
        timeout: timedelta | float | None = None,
        prompt: str | None = None,
        schema: Any = None,
        *,
        client: bool = False,
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self.timeout_seconds = validate_number("timeout", seconds, finite=True, optional=True)
        self.prompt = validate_type("prompt", prompt, str, optional=True)
        if prompt is not None and not prompt.strip():
            raise UsageError(f"prompt must be a question for the user or None, got {prompt!r}.")
        self.client = validate_flag("client", client)
        if client and prompt:
            raise UsageError("Pass either prompt or client=True: the user answers a prompt.")
        self.json_schema = None if schema is None else create_schema_adapter(schema).schema

    def __repr__(self) -> str:
        return f"Deferred(timeout={self.timeout_seconds!r}, prompt={self.prompt!r})"


class Sleep:
    """Returned by a tool whose call finishes at a given time. The turn pauses until then.

    Args:
        until: A timezone-aware time. If it has passed, the call finishes immediately.
    """

    def __init__(self, until: datetime) -> None:
        if validate_type("until", until, datetime).utcoffset() is None:
            raise UsageError(
                f"until must be timezone-aware, got {until!r}. Pass tzinfo=, such as datetime.UTC."
            )
        self.until = until

    def __repr__(self) -> str:
        return f"Sleep({self.until!r})"
