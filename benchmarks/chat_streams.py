"""CPU time of `PartialOutput` by answer size, and of a `useChat` turn by conversation length.

python benchmarks/chat_streams.py
"""

import asyncio
import json
import time

import httpx

from turnkeep import Agent, events
from turnkeep.journal.seals import SigningKey
from turnkeep.server import Service
from turnkeep.testing import ScriptedModel

FRAGMENT_CHARS = 4
TOKEN = "a-token-for-the-benchmark"


async def measure_partial_output(row_count: int) -> None:
    text = json.dumps({"rows": [{"id": n, "name": f"Row {n}"} for n in range(row_count)]})
    fragments = [text[i : i + FRAGMENT_CHARS] for i in range(0, len(text), FRAGMENT_CHARS)]
    seconds = []
    for output in (str, {"type": "object"}):
        agent = Agent(ScriptedModel(fragments), output=output)
        start = time.process_time()
        event_count = 0
        async for event in agent.stream("List the rows"):
            event_count += isinstance(event, events.PartialOutput)
        seconds.append(time.process_time() - start)
    microseconds = [value / len(text) * 1e6 for value in seconds]
    print(
        f"{len(text):>9,} characters: {microseconds[0]:.2f} µs each as text, "
        f"{microseconds[1]:.2f} µs with {event_count} PartialOutput events"
    )


async def measure_chat_turns() -> None:
    agent = Agent(ScriptedModel(then=["word "] * 50), signing_key=SigningKey.generate())
    service = Service(agent, token=TOKEN, ephemeral=True)
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(service),
        base_url="http://localhost/api",
        headers={"Authorization": f"Bearer {TOKEN}"},
    )
    async with service.lifespan(), client:
        start = time.process_time()
        for number in range(1, 501):
            message = {
                "id": f"m{number}",
                "role": "user",
                "parts": [{"type": "text", "text": "Hi"}],
            }
            response = await client.post("/chat", json={"id": "chat", "message": message})
            assert '"completed"' in response.text
            if number % 100 == 0:
                milliseconds = (time.process_time() - start) * 10
                print(f"Turns {number - 99} to {number}: {milliseconds:.1f} ms each")
                start = time.process_time()


async def main() -> None:
    for row_count in (300, 3000, 30_000):
        await measure_partial_output(row_count)
    await measure_chat_turns()


if __name__ == "__main__":
    asyncio.run(main())
