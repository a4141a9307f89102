"""The filter that removes registered secrets from every record of Turnkeep's loggers."""

import logging
import traceback
from collections.abc import Callable, Iterable

# The filter of a logger does not receive the records of its children.
_LOGGER_NAMES = ("turnkeep", "turnkeep.mcp")
_MAX_GROUP_SIZE = 1000


def install_log_filter(
    redact: Callable[[str], str], logger_names: Iterable[str] = _LOGGER_NAMES
) -> None:
    """Apply `redact` to the message and traceback of each record, before any handler gets it."""

    def redact_record(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (redacted_message := redact(message)) != message:
            record.msg, record.args = redacted_message, None
        if record.exc_info and (error := record.exc_info[1]) is not None:
            exception = traceback.TracebackException.from_exception(
                error, max_group_width=_MAX_GROUP_SIZE, max_group_depth=_MAX_GROUP_SIZE
            )
            text = "".join(exception.format()).rstrip("\n")
            if (redacted_text := redact(text)) != text:
                # Handlers that format or export the exception themselves must not receive it.
                record.exc_info, record.exc_text = None, redacted_text
        return True

    for name in logger_names:
        logging.getLogger(name).addFilter(redact_record)
