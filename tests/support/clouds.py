"""Loopback stand-ins for the clouds: their hosts, their token issuers, and AWS's event stream."""

import base64
import hashlib
import hmac
import json
import secrets
import selectors
import socket
import socketserver
import ssl
import struct
import threading
import zlib
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

lazy import trustme

from support.model_server import Reply
from support.protocols import make_stream_events


def encode_frame(headers, payload):
    """Return one frame of an AWS event stream, with string `headers`."""
    header_bytes = b"".join(
        struct.pack("!B", len(name))
        + name.encode()
        + struct.pack("!BH", 7, len(value))
        + value.encode()
        for name, value in headers.items()
    )
    prelude = struct.pack("!II", 16 + len(header_bytes) + len(payload), len(header_bytes))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + header_bytes + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


def make_bedrock_reply(*args, **options):
    """Return `make_stream_events("anthropic", ...)` as Bedrock sends it, one frame per chunk."""
    headers = {
        ":message-type": "event",
        ":event-type": "chunk",
        ":content-type": "application/json",
    }
    payloads = [
        json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode(), "p": "abc"})
        for event in make_stream_events("anthropic", *args, **options)
    ]
    frames = [encode_frame(headers, payload.encode()) for payload in payloads]
    return Reply(frames, headers={"Content-Type": "application/vnd.amazon.eventstream"})


def verify_sigv4(secret_key, path, headers, body):
    """Assert that a POST has a valid signature, by AWS's specification. Return its credential."""
    fields = dict(
        field.strip().split("=", 1)
        for field in headers["authorization"].removeprefix("AWS4-HMAC-SHA256 ").split(",")
    )
    header_lines = "".join(
        f"{name}:{headers[name]}\n" for name in fields["SignedHeaders"].split(";")
    )
    body_hash = hashlib.sha256(body).hexdigest()
    request = "\n".join(["POST", quote(path), "", header_lines, fields["SignedHeaders"], body_hash])
    access_key, _, scope = fields["Credential"].partition("/")
    request_hash = hashlib.sha256(request.encode()).hexdigest()
    string_to_sign = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, request_hash])
    digest = f"AWS4{secret_key}".encode()
    for text in [*scope.split("/"), string_to_sign]:
        digest = hmac.digest(digest, text.encode(), "sha256")
    assert digest.hex() == fields["Signature"]
    _, region, service, _ = scope.split("/")
    return access_key, region, service


class _ServerThread:
    """Serves `server` in a thread until the `with` block ends."""

    def __init__(self, server):
        self._server = server
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()


def create_tls_context(directory, *hosts):
    """Return a server's context with a certificate for `hosts`, and the path of its CA's file."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*hosts).configure_cert(context)
    authority.cert_pem.write_to_path(ca_file := directory / "ca.pem")
    return context, ca_file


class TunnelProxy(_ServerThread):
    """An HTTP proxy that connects every tunnel to the loopback `port`, whichever host it names."""

    def __init__(self, port):
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                while self.rfile.readline().strip():
                    pass
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                with (
                    socket.create_connection(("127.0.0.1", port)) as upstream,
                    selectors.DefaultSelector() as selector,
                ):
                    selector.register(upstream, selectors.EVENT_READ, self.request)
                    selector.register(self.request, selectors.EVENT_READ, upstream)
                    while data := (key := selector.select()[0][0]).fileobj.recv(65536):
                        key.data.sendall(data)

        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *args: None  # A client may reset the connection.
        super().__init__(server)
        self.url = f"http://127.0.0.1:{server.server_address[1]}"


class TokenIssuer(_ServerThread):
    """Issues numbered tokens as AWS's container endpoint, Google's OAuth and Entra ID do.

    Attributes:
        lifetime: The seconds for which the next tokens are valid.
        tokens: The tokens that were issued, in order.
        forms: The form fields of each token request.
        may_respond: Token requests wait while this event is cleared.
        error: A status and JSON body to send instead of a token, or None.
    """

    def __init__(self, tls_context=None):
        self.lifetime = 3600
        self.tokens = []
        self.forms = []
        self.may_respond = threading.Event()
        self.may_respond.set()
        self.error = None
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, document = issuer._respond(urlsplit(self.path).path, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data := json.dumps(document).encode())))
                self.end_headers()
                self.wfile.write(data)

            do_POST = do_GET

            def log_message(self, *args):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        super().__init__(server)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"

    def _respond(self, path, body):
        if path.endswith("/openid-configuration"):
            names = "authorization_endpoint", "token_endpoint", "issuer"
            return 200, {name: f"{self.url}/tenant/{name}" for name in names}
        self.forms.append(dict(parse_qsl(body.decode())))
        self.may_respond.wait()
        if self.error:
            return self.error
        self.tokens.append(token := f"issued-{secrets.token_hex(8)}")
        expiry = datetime.now(UTC) + timedelta(seconds=self.lifetime)
        if body:
            return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}
        aws_fields = {"AccessKeyId": "ASIAEXAMPLE", "SecretAccessKey": f"{token}-secret"}
        return 200, aws_fields | {"Token": token, "Expiration": expiry.isoformat()}
