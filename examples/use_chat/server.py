"""A `useChat` page with an approval and a tool that runs in the browser.

    cd examples/use_chat
    npm install && npm run build
    python server.py [PORT]

It runs on a scripted model, unless TURNKEEP_MODEL names a real one.
"""

import os
import secrets
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse

from turnkeep import Agent, Deferred, tool
from turnkeep.models import ModelRequest
from turnkeep.server import Service
from turnkeep.testing import Reply, ScriptedModel, call

PAGE_DIRECTORY = Path(__file__).parent


@tool(approval=True)
def refund(order_id: str, cents: int) -> str:
    """Send money back to the customer."""
    print(f"Refunded {cents} cents on {order_id!r}.", flush=True)
    return "The refund arrives at noon tomorrow."


@tool(effect="read")
def get_time_zone() -> Deferred:
    """Get the customer's time zone from their browser."""
    return Deferred(client=True, schema=str)


def generate_reply(request: ModelRequest) -> Reply:
    match request.messages[-1].tool_results:
        case []:
            return call("refund", order_id="A17", cents=2400)
        case [result] if result.outcome != "ran":
            return "Sorry, I cannot refund this order."
        case [result] if result.name == "refund":
            return call("get_time_zone")
    time_zone = request.messages[-1].tool_results[0].content
    return f"Your refund arrives at noon tomorrow, {time_zone} time."


agent = Agent(
    os.environ.get("TURNKEEP_MODEL") or ScriptedModel(then=generate_reply),
    name="use_chat",
    instructions="You refund orders, and say when the money arrives in the customer's time zone.",
    tools=[refund, get_time_zone],
    store="use_chat.db",
)
token = secrets.token_urlsafe()
service = Service(agent, token=token)
app = FastAPI(lifespan=service.lifespan)
app.mount("/agent", service)


@app.get("/")
def serve_page() -> FileResponse:
    return FileResponse(PAGE_DIRECTORY / "index.html")


@app.get("/page.js")
def serve_script() -> FileResponse:
    return FileResponse(PAGE_DIRECTORY / "dist" / "page.js", media_type="text/javascript")


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    print(f"Open http://localhost:{port}/#{token}", flush=True)
    uvicorn.run(app, port=port, log_level="warning", timeout_graceful_shutdown=5)
