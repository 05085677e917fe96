"""Real servers on loopback."""

import asyncio
import contextlib
import gzip
import json
import shutil
import socket
import subprocess
import threading
from urllib.parse import quote

from aiohttp import web

from tests.support.execution import wait_until


class WebServer:
    """Serves the directory `root`, with index pages. Attributes configure faults and may be set at any time.

    `faults` has one entry for each upcoming request for more than one byte: an HTTP status, None for no
    fault, or ("drop" | "stall", the number of bytes to send first).
    """

    def __init__(self, root):
        self.root = root
        self.supports_ranges = True
        self.sends_length = True
        self.sends_etag = True
        self.uses_gzip = False
        self.faults = []
        self.index_pages = {}  # replacements for the generated pages, by path
        self.is_authorized = lambda request: True
        self.on_fault = lambda: None
        self.barrier_size = 0  # requests block until this many are waiting
        self.requests = []  # (path, Range)
        self.served_bytes = 0  # of file contents
        self._waiting_count = 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.host = f"127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"http://{self.host}"
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        self._barrier_reached = asyncio.Event()
        started = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener, started), loop_factory=lambda: self._loop)
        )
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join()

    @property
    def connection_count(self):
        return len(self._server.connections)

    async def _serve(self, listener, started):
        self._server = web.Server(self._handle_request, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(self._server, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=512).start()
        started.set()
        await self._stop_requested.wait()
        await runner.cleanup()

    async def _handle_request(self, request):
        path = self.root / request.path.lstrip("/")
        range_header = request.headers.get("Range")
        self.requests.append((request.path, range_header))
        if not self.is_authorized(request):
            return web.Response(status=403)
        if path.is_dir():
            links = (quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir())
            page = "".join(f'<a href="{link}">x</a>' for link in ["../", "?C=N;O=D", *links])
            return web.Response(text=self.index_pages.get(request.path, page), content_type="text/html")
        if not path.exists():
            return web.Response(status=404)
        if self.barrier_size:
            self._waiting_count += 1
            if self._waiting_count >= self.barrier_size:
                self._barrier_reached.set()
            await self._barrier_reached.wait()
        fault = None
        if self.faults and range_header != "bytes=0-0":
            fault = self.faults.pop(0)
        if isinstance(fault, int):
            return web.Response(status=fault)
        response = web.StreamResponse()
        data = path.read_bytes()
        if self.sends_etag:
            response.etag = str(path.stat().st_mtime_ns)
        if self.uses_gzip:
            data = gzip.compress(data, 1, mtime=0)
            response.headers["Content-Encoding"] = "gzip"
        if range_header and self.supports_ranges:
            start, stop, _ = request.http_range.indices(len(data))
            if start < stop:
                response.set_status(206)
                response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            else:
                response.set_status(416)
                response.headers["Content-Range"] = f"bytes */{len(data)}"
            data = data[start:stop]
        self.served_bytes += len(data)
        if self.sends_length:
            response.content_length = len(data)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(data[: fault[1]] if fault else data)
            if fault:
                self.on_fault()
                if fault[0] == "stall":
                    await self._stop_requested.wait()
                request.transport.close()
        return response


@contextlib.contextmanager
def run_s3_server(directory):
    """Run SeaweedFS with its data in `directory`, and yield the storage options that connect to it."""
    assert shutil.which("weed"), "weed isn't on PATH: install seaweedfs from conda-forge"
    port_names = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in port_names
        }
    key = "dummy-key"
    secret = "dummy-secret"
    user = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    settings = ports | {
        "dir": directory,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "master.raftHashicorp": "true",  # completes leader election faster
        "volume.max": 64,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in settings.items())]
    log_path = directory / "weed.log"

    def is_listening():
        assert weed.poll() is None, log_path.read_text()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file) as weed,
    ):
        try:
            wait_until(is_listening, 90)
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            yield {
                "key": key,
                "secret": secret,
                "endpoint_url": endpoint,
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            weed.kill()
