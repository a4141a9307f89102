"""An agent for the tests of chat front ends. Its model calls the tools that a message names."""

import asyncio
import json

from turnkeep import Agent, Deferred, ToolContext, events, tool
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.errors import ModelError
from turnkeep.messages import Reasoning, ToolCall
from turnkeep.models.base import Provider
from turnkeep.testing import reply
from turnkeep.tools import ask_user

_ARGUMENTS_BY_TOOL = {
    "refund": {"cents": "500"},
    "locate": {},
    "notify": {},
    "transfer": {},
    "ask_user": {"question": "Which?"},
    DELEGATE_TOOL_NAME: {"target": "clerk", "task": "refund"},
}


class ChatProvider(Provider):
    """A model that makes one response for each word of the prompt, such as `refund+locate`.

    It then answers with a number that identifies the request. `fail` raises once, `flaky` streams
    text before a retryable error, and `hold` waits for `release` in the middle of the answer.
    """

    name = "chat"
    context_window = None

    def __init__(self):
        self.requests = []
        self.release = asyncio.Event()
        self._raised_errors = set()

    async def respond(self, request, emit):
        self.requests.append(request)
        number = len(self.requests)
        messages = [item for item in request.messages if "<client-context>" not in item.text]
        start = max(index for index, item in enumerate(messages) if item.role == "user")
        words = messages[start].text.split()
        steps = [word.split("+") for word in words if word.split("+")[0] in _ARGUMENTS_BY_TOOL]
        step_count = sum(item.role == "assistant" for item in messages[start:])
        if step_count < len(steps):
            calls = [
                ToolCall(f"{self.name}_{number}_{name}", name, json.dumps(_ARGUMENTS_BY_TOOL[name]))
                for name in steps[step_count]
            ]
            for index, call in enumerate(calls):
                for fragment in (call.arguments[:1], call.arguments[1:]):
                    emit(events.ToolCallDelta(index, call.name, fragment, call.id))
                    await asyncio.sleep(0)
            return reply(*calls)
        emit(events.ReasoningDelta("Thinking."))
        for word in {"fail", "flaky"}.intersection(words) - self._raised_errors:
            self._raised_errors.add(word)
            emit(events.TextDelta("Discarded"))
            await asyncio.sleep(0.01)
            raise ModelError("Unavailable.", "server", retryable=word == "flaky", retry_after=0)
        emit(events.TextDelta("Answer "))
        if "hold" in words:
            await self.release.wait()
        emit(events.TextDelta(f"{number}."))
        return reply(Reasoning("Thinking."), f"Answer {number}.")


def build_chat_agent(effects, **options):
    """Return an agent that appends its side effects to `effects`, and its model."""

    @tool(approval=True)
    def refund(cents: int) -> dict[str, int]:
        """Send money back."""
        effects.append(cents)
        return {"refunded": cents}

    @tool(effect="read")
    def locate() -> Deferred:
        """Get the user's location from the browser."""
        return Deferred(client=True)

    @tool
    def notify(context: ToolContext) -> str:
        """Notify the team."""
        effects.append("notify")
        context.state["client_state"] = {"notified": True}
        context.state["private"] = "server only"
        return "Notified."

    @tool
    def transfer() -> Deferred:
        """Start a transfer, whose result a webhook delivers."""
        return Deferred()

    clerk_model = ChatProvider()
    clerk_model.name = "clerk"
    clerk = Agent(clerk_model, name="clerk", tools=[refund])
    model = ChatProvider()
    tools = [refund, locate, notify, transfer, ask_user]
    return Agent(model, name="chat", tools=tools, delegates=[clerk], **options), model
