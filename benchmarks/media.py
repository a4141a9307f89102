"""The size and CPU time of each request in a conversation that adds one photo in every turn.

Run: python benchmarks/media.py [IMAGE_COUNT]
"""

import asyncio
import sys
import time
from io import BytesIO

from aiohttp import web
from PIL import Image

from turnkeep import Agent, Media, Model, Price

REPLY = b'data: {"type":"content_block_start","content_block":{"type":"text","text":"Seen."}}\n\n'
REPLY += b'data: {"type":"message_delta","usage":{"input_tokens":9,"output_tokens":1}}\n\n'
REPLY += b'data: {"type":"message_stop"}\n\n'


def make_photos(count: int) -> list[Media]:
    """Return `count` JPEG files of 12 megapixels. Trailing bytes make each one distinct."""
    noise = Image.merge("RGB", [Image.effect_noise((1000, 750), 40) for _ in range(3)])
    noise.resize((4000, 3000)).save(buffer := BytesIO(), "JPEG")
    return [
        Media.from_bytes(buffer.getvalue() + b"%d" % index, "image/jpeg") for index in range(count)
    ]


async def run_benchmark(image_count: int) -> None:
    """Print the largest request, and the CPU time of each quarter of the turns."""
    request_sizes: list[int] = []

    async def respond(request: web.Request) -> web.Response:
        request_sizes.append(sum([len(chunk) async for chunk in request.content.iter_any()]))
        return web.Response(body=REPLY, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/messages", respond)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    model = Model(
        "anthropic:claude-sonnet-4-6",
        base_url=url,
        api_key="",
        price=Price(1, 1),
        context_window=10**6,
    )
    cpu_seconds = []
    async with Agent(model) as agent:
        chat = agent.conversation()
        for photo in make_photos(image_count):
            start = time.process_time()
            assert (await chat.run(["Look.", photo])).output == "Seen."
            cpu_seconds.append(time.process_time() - start)
    await runner.cleanup()
    print(f"{len(request_sizes)} requests, the largest of {max(request_sizes) / 1e6:.1f} MB")
    quarter = max(image_count // 4, 1)
    for start in range(0, image_count, quarter):
        batch = cpu_seconds[start : start + quarter]
        print(f"From turn {start + 1}: {1000 * sum(batch) / len(batch):.0f} ms of CPU in a turn")


if __name__ == "__main__":
    asyncio.run(run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 100))
