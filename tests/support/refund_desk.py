"""An agent that pays refunds, for the inbox's browser tests."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnkeep import Agent, Rule, Rules, tool
from turnkeep.errors import ToolError
from turnkeep.patterns import Between
from turnkeep.testing import ScriptedModel, call, reply

CLOSED_ORDER = "A-404"
UNREACHABLE_ORDER = "A-504"


class Address(BaseModel):
    city: str
    postcode: str | None = None


def _respond(request):
    """Refund the order and amount in the user's message, or ship the order."""
    *_, last_message = request.messages
    if last_message.tool_results:
        return "That is settled."
    order = re.search(r"A-\d+", last_message.text)[0]
    if last_message.text.startswith("Ship"):
        return reply(call("ship", order=order, to={"city": "Oslo"}, items=["mug"], note="a\r\nb"))
    cents = int(re.search(r"\$([\d.]+)", last_message.text)[1].replace(".", ""))
    explanation = f"The carrier confirms the damage to {order}, so our policy allows a refund."
    return reply(explanation, call("refund", order=order, cents=cents))


def build_refund_desk(directory, effects, **options):
    """Return an agent whose store is in `directory`, and whose tools append to `effects`."""

    @tool(approval=True)
    async def refund(order: str, cents: Annotated[int, Field(description="In US cents.")]) -> str:
        """Send money back."""
        if order == CLOSED_ORDER:
            raise ToolError("The customer's card is closed.")
        effects.append((order, cents))
        if order == UNREACHABLE_ORDER:
            raise TimeoutError
        return f"Refunded {cents} cents to the card on file."

    @tool(approval=True)
    async def ship(
        order: str,
        to: Address,
        items: list[str],
        note: str,
        speed: Literal["standard", "express"] = "standard",
        is_insured: bool = False,
    ) -> str:
        """Ship a replacement."""
        effects.append((order, to.model_dump(), items, note, speed, is_insured))
        return "Shipped."

    return Agent(
        ScriptedModel(then=_respond),
        name="support",
        tools=[refund, ship],
        rules=Rules(deny=[Rule("refund", where={"cents": Between(100_000)})]),
        store=Path(directory, "desk.db"),
        **options,
    )
