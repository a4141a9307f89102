"""Selection of the search parts that may be sent back to the provider."""

from msgspec.structs import replace

from turnkeep.messages import Message, Part, WebSearchCall, WebSearchResult


def remove_unpaired_searches(messages: list[Message], *, is_offered: bool) -> list[Message]:
    """Return `messages` without the searches that lack a result, and the reverse.

    A provider refuses either, except that it runs a search of the last response if `is_offered`.
    """
    call_ids: set[str] = set()
    result_ids: set[str] = set()
    last_response = Message("assistant", ())
    for message in messages:
        if message.role == "assistant":
            last_response = message
            for part in message.parts:
                if type(part) is WebSearchCall:
                    call_ids.add(part.id)
                elif type(part) is WebSearchResult:
                    result_ids.add(part.call_id)
    if is_offered and messages[-1].role != "user":
        result_ids.update(part.id for part in last_response.parts if type(part) is WebSearchCall)
    if call_ids == result_ids:
        return messages

    def is_kept(part: Part) -> bool:
        if type(part) is WebSearchCall:
            return part.id in result_ids
        return type(part) is not WebSearchResult or part.call_id in call_ids

    return [replace(message, parts=tuple(filter(is_kept, message.parts))) for message in messages]
