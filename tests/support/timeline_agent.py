"""Agents whose turns exercise each kind of timeline node."""

import asyncio
from pathlib import Path

from support.service_agent import HOSTILE_HTML
from turnkeep import Agent, Rules, ToolContext, Verdict, tool
from turnkeep._internal.tool_names import DELEGATE_TOOL_NAME
from turnkeep.events import TextDelta
from turnkeep.messages import Usage
from turnkeep.models.base import Provider
from turnkeep.testing import call, reply

INSTRUCTIONS = "Never mention the churn score."
DRAFT = "Go away."
FEEDBACK = "Be polite, and say when the money arrives."
ANSWER = "I am sorry about the lamp. Your refund of $49.99 arrives within three days."


class StepProvider(Provider):
    """A model that awaits `respond(prompt, response_count, emit)` for each request of a turn."""

    context_window = None

    def __init__(self, name, respond):
        self.name = name
        self._respond = respond

    def reports_cost(self):
        return True

    async def respond(self, request, emit):
        messages = request.messages
        prompt_index = max(
            index
            for index, message in enumerate(messages)
            if message.role == "user" and "did not pass review" not in message.text
        )
        response_count = sum(message.role == "assistant" for message in messages[prompt_index:])
        return await self._respond(messages[prompt_index].text, response_count, emit)


async def wait_for_file(path):
    while not path.exists():
        await asyncio.sleep(0.01)


def build_shop_agent(directory, delay=0.0, **options):
    """Return an agent that delegates twice, is denied a call, refunds, and has its draft repaired.

    Each model call and tool takes a small multiple of `delay` seconds.
    """

    @tool(effect="read", untrusted=False)
    async def find_order(order: str) -> str:
        await asyncio.sleep(2 * delay)
        return f"Order {order}: one desk lamp, $49.99, delivered broken."

    @tool(effect="read")
    async def track_parcel(order: str) -> str:
        await asyncio.sleep(3 * delay)
        raise KeyError("carrier_code")

    @tool
    def close_account(customer: str) -> str:
        return "Closed."

    @tool(approval=True)
    async def refund(order: str, cents: int) -> str:
        await asyncio.sleep(2 * delay)
        return f"Refunded {cents} cents."

    async def respond_as_researcher(prompt, response_count, emit):
        await asyncio.sleep(2 * delay)
        usage = Usage(310, 24, cost=0.0004, estimated=True)
        if response_count:
            return reply("It arrived broken." if "order" in prompt else "No data.", usage=usage)
        return reply(
            call("find_order" if "order" in prompt else "track_parcel", order="A17"), usage=usage
        )

    async def respond_as_front(prompt, response_count, emit):
        await asyncio.sleep(3 * delay)
        responses = [
            [
                call(DELEGATE_TOOL_NAME, target="researcher", task="Look up order A17"),
                call(DELEGATE_TOOL_NAME, target="researcher", task="Track the parcel"),
            ],
            [call("close_account", customer="pat-2291"), call("refund", order="A17", cents=4999)],
            [DRAFT],
            [ANSWER],
        ]
        return reply(*responses[response_count], usage=Usage(1200, 80, cost=0.0048))

    def review_tone(request):
        return Verdict.repair(FEEDBACK) if request.response.text == DRAFT else Verdict.approve()

    researcher = Agent(
        StepProvider("small-model", respond_as_researcher),
        name="researcher",
        tools=[find_order, track_parcel],
    )
    return Agent(
        StepProvider("large-model", respond_as_front),
        name="shop",
        instructions=INSTRUCTIONS,
        tools=[close_account, refund],
        rules=Rules(deny=["close_account"]),
        delegates=[researcher],
        terminal_review=review_tone,
        store=Path(directory, "shop.db"),
        **options,
    )


def build_streaming_agent(directory, **options):
    """Return an agent that follows the commands `stream`, `build`, `pay`, `wire` and `calls COUNT`.

    The answer to `stream` and the tool of `build` stop midway until the file `continue` exists.
    """

    @tool(effect="read")
    async def build(context: ToolContext) -> str:
        context.progress("Compiling. ")
        await wait_for_file(Path(directory, "continue"))
        return "Built."

    @tool(effect="read")
    async def read_page(number: int) -> str:
        return f"Page {number}. {HOSTILE_HTML}"

    @tool(approval=True)
    def pay(cents: int) -> str:
        with Path(directory, "effects").open("a") as file:
            print(cents, file=file)
        return "Paid."

    @tool(timeout=0.01)
    async def wire() -> str:
        await asyncio.Future()

    async def respond(prompt, response_count, emit):
        usage = Usage(100, 10, cost=0.01)
        match prompt.split(), response_count:
            case ["stream"], _:
                emit(TextDelta("The start, "))
                await wait_for_file(Path(directory, "continue"))
                emit(TextDelta("and the end."))
                return reply("The start, and the end.", usage=usage)
            case ["build" | "wire" as name], 0:
                return reply(call(name), usage=usage)
            case ["pay"], 0 | 1:
                return reply(call("pay", cents=100 + response_count), usage=usage)
            case ["calls", count], 0:
                calls = [call("read_page", number=number) for number in range(int(count))]
                return reply(*calls, usage=usage)
        return reply("Done.", usage=usage)

    return Agent(
        StepProvider("streaming-model", respond),
        name="streamer",
        tools=[build, read_page, pay, wire],
        store=Path(directory, "streamer.db"),
        **options,
    )
