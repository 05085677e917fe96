"""An HTTP server on loopback whose responses come from a function of the test."""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PART_BYTES = 2**13


@dataclass
class Request:
    method: str
    url: str
    path: str
    query: dict
    headers: object


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop_after_bytes: int | None = None
    bytes_per_second: int | None = None
    sends_length: bool = True


def make_range_reply(request, data, headers=None):
    """Return the part of `data` that `request` asks for."""
    headers = dict(headers or {})
    range_header = request.headers["x-ms-range"] or request.headers["Range"]
    if not range_header:
        return Reply(data, 200, headers)
    first, last = map(int, range_header.removeprefix("bytes=").split("-"))
    body = data[first : last + 1]
    if not body:
        return Reply(b"", 416, headers | {"Content-Range": f"bytes */{len(data)}"})
    return Reply(body, 206, headers | {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"})


def make_html_reply(page, headers=None):
    return Reply(page.encode(), 200, {"Content-Type": "text/html"} | (headers or {}))


def make_redirect_reply(location):
    return Reply(status=302, headers={"Location": location})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        request = Request(
            self.command, self.path, unquote(url.path), dict(parse_qsl(url.query)), self.headers
        )
        self.server.requests.append(request)
        reply = self.server.make_reply(request)
        self.send_response(reply.status)
        if reply.sends_length:
            self.send_header("Content-Length", len(reply.body))
        else:
            self.send_header("Connection", "close")
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self._send_body(reply)

    def do_HEAD(self):
        self.do_GET()

    def _send_body(self, reply):
        body = reply.body[: reply.drop_after_bytes]
        self.server.body_sizes.append(len(body))
        if reply.drop_after_bytes is not None:
            self.close_connection = True
        if not reply.bytes_per_second:
            self.wfile.write(body)
            return
        for offset in range(0, len(body), _PART_BYTES):
            time.sleep(_PART_BYTES / reply.bytes_per_second)
            self.wfile.write(body[offset : offset + _PART_BYTES])


class ScriptedServer(ThreadingHTTPServer):
    """Serves `make_reply(request)` inside a `with` block, and records `requests` and `body_sizes`."""

    request_queue_size = 128

    def __init__(self, make_reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.make_reply = make_reply
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.body_sizes = []

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.server_close()
