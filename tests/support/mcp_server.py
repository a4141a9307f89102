"""A small MCP server that starts quickly, with tools that fail in specific ways.

`python mcp_server.py DIRECTORY [PORT]` serves stdio or, with PORT, streamable HTTP with sessions.
It logs its PID and each call to files in DIRECTORY, and lists extra tools from `tools.json` there.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path
lazy from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STATE_DIRECTORY = Path(sys.argv[1])
INPUT_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOL_NAMES = [
    "echo",
    "pid",
    "env",
    "die",
    "die_once",
    "hang",
    "fail",
    "reject",
    "raw_result",
    "gateway",
]
RESPONSES = {}  # A queue for the response to each request that the server has sent, by its id.


def append_line(name, line):
    with open(STATE_DIRECTORY / name, "a") as file:
        print(line, file=file)


def build_text_result(value, **extra):
    return {"result": {"content": [{"type": "text", "text": str(value)}], **extra}}


def handle_tool_call(params, send):
    """Return the response to `tools/call`. `send` writes a progress notification."""
    name, args = params["name"], params.get("arguments") or {}
    append_line("calls", name)
    if name == "die" or (
        name == "die_once" and len((STATE_DIRECTORY / "pids").read_text().split()) == 1
    ):
        os._exit(1)
    if name == "hang":
        progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1, "total": 2}
        send({"method": "notifications/progress", "params": progress})
        while not (STATE_DIRECTORY / "release").exists():
            time.sleep(0.01)
    if name == "ask":
        form = {"type": "object", "properties": {"color": {"type": "string"}}}
        request_id = f"ask-{threading.get_ident()}"
        RESPONSES[request_id] = queue.SimpleQueue()
        elicitation = {"message": f"Color {args['n']}?", "requestedSchema": form}
        send({"id": request_id, "method": "elicitation/create", "params": elicitation})
        append_line("elicitations", request_id)
        response = RESPONSES[request_id].get()
        append_line("responses", json.dumps(response))
        del RESPONSES[request_id]
        return build_text_result(json.dumps(response))
    if name == "reject":
        return {"error": {"code": -32602, "message": "No such record."}}
    if name == "raw_result":
        return {"result": args["result"]}
    if name in ("pid", "env"):
        return build_text_result(os.getpid() if name == "pid" else json.dumps(dict(os.environ)))
    return build_text_result(f"{name} {json.dumps(args)}", isError=name == "fail")


def handle_request(message, send):
    """Return the `result` or `error` member of the response to the JSON-RPC `message`."""
    method, params = message["method"], message.get("params") or {}
    if method == "initialize":
        info = {"name": "test", "version": "1"}
        result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        return {"result": result | {"serverInfo": info}}
    while method == "tools/list" and RESPONSES and (STATE_DIRECTORY / "blocking").exists():
        time.sleep(0.01)
    if method == "tools/list" and not params.get("cursor"):
        tools = [{"name": name, "inputSchema": INPUT_SCHEMA} for name in TOOL_NAMES]
        return {"result": {"tools": tools, "nextCursor": "more"}}
    if method == "tools/list":
        tools_file = STATE_DIRECTORY / "tools.json"
        tools = json.loads(tools_file.read_text()) if tools_file.exists() else []
        return {"result": {"tools": [{"inputSchema": INPUT_SCHEMA} | tool for tool in tools]}}
    if method == "tools/call":
        return handle_tool_call(params, send)
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Unknown"}}


def serve_stdio():
    def send(message):
        os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def respond(message):
        send({"id": message["id"], **handle_request(message, send)})

    print("\x1b[2Jstarting up", file=sys.stderr, flush=True)
    for line in sys.stdin:
        if "method" not in (message := json.loads(line)):
            RESPONSES[message["id"]].put(message.get("result") or message["error"])
        elif "id" in message:
            threading.Thread(target=respond, args=[message], daemon=True).start()
        else:
            append_line("notifications", message["method"])
    if (STATE_DIRECTORY / "ignore_eof").exists():
        signal.pause()


def serve_http(port):
    session_id = str(os.getpid())

    class Handler(BaseHTTPRequestHandler):
        def send_reply(self, status, body=b""):
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if body else "text/plain")
            self.send_header("Mcp-Session-Id", session_id)
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.send_reply(405)

        do_DELETE = do_GET

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.headers["Authorization"] != "Bearer open-sesame":
                return self.send_reply(401)
            if self.headers.get("Mcp-Session-Id", session_id) != session_id:
                return self.send_reply(404)
            if "id" not in message:
                return self.send_reply(202)
            body = {
                "jsonrpc": "2.0",
                "id": message["id"],
                **handle_request(message, lambda _: None),
            }
            if message.get("params", {}).get("name") == "gateway":
                return self.send_reply(504)
            return self.send_reply(200, json.dumps(body).encode())

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


append_line("pids", os.getpid())
serve_http(int(sys.argv[2])) if len(sys.argv) > 2 else serve_stdio()
