import asyncio
import os
import re
import socket
import subprocess
import sys
import tarfile
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote, unquote

from benchmarks.outputs import Check
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads import jpeg

LATENCY_SECONDS = 0.03
SAMPLES_PER_SHARD = 256

workload = Workload(
    "The pipeline of `jpeg`, from tar shards and from loose files: on this machine, and from an HTTP server "
    "on the same cores that waits 30 ms before each response.",
    sample_count=4096,
    prepare_inputs=jpeg.prepare_inputs,
    checks=[Check("the same batches", sample_count=512, arguments={"train": False})],
    targets=[
        expect_speedup(0.8, f"{layout}, local", contender_name=f"{layout}, HTTP")
        for layout in ("tar shards", "loose files")
    ],
)


def write_shards(sample_count):
    root = Path(f"shards-{sample_count}")
    if not root.exists():
        root.mkdir()
        photos = sorted(Path(jpeg.link_photos(sample_count)).glob("*/*"))
        labels = {name: label for label, name in enumerate(sorted({photo.parent.name for photo in photos}))}
        for start in range(0, sample_count, SAMPLES_PER_SHARD):
            with tarfile.open(root / f"{start:06}.tar", "w", dereference=True) as shard:
                for photo in photos[start : start + SAMPLES_PER_SHARD]:
                    shard.add(photo, f"{labels[photo.parent.name]}/{photo.name}")
    return root.name


def extract_image_and_label(sample):
    return {"image": sample["jpg"], "label": int(sample["__key__"].partition("/")[0])}


@cache
def start_server():
    """Return the URL and the process of the HTTP server, which exits when this process closes its stdin."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        code = f"from {__name__} import serve_files; serve_files({listener.fileno()}, {str(Path.cwd())!r})"
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            cwd=Path(__file__).parents[2],
        )
        return f"http://127.0.0.1:{listener.getsockname()[1]}", process


def serve_files(descriptor, root):
    """Serve `root` with minimal CPU use, to simulate a remote host. A web framework would compete for the cores."""

    async def handle_connection(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := (await reader.readuntil(b"\r\n\r\n")).decode():
                await asyncio.sleep(LATENCY_SECONDS)
                writer.writelines(build_response(root + unquote(request.split(" ", 2)[1]), request))

    async def run_server():
        await asyncio.start_server(handle_connection, sock=socket.socket(fileno=descriptor), backlog=512)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(run_server())


def build_response(path, request):
    if path.endswith("/"):
        links = (quote(entry.name) + "/" * entry.is_dir() for entry in Path(path).iterdir())
        head = "200 OK"
        body = "".join(f'<a href="{link}"></a>' for link in links).encode()
    else:
        start, last = map(int, re.search(r"bytes=(\d+)-(\d+)", request).groups())
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            body = os.pread(file.fileno(), min(last + 1, size) - start, start)
        head = f"206 Partial Content\r\nContent-Range: bytes {start}-{start + len(body) - 1}/{size}"
    return f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n".encode(), body


def build_loader(layout, remote, sample_count, train=True):
    import stages as st
    from pipeline import Loader

    root = start_server()[0] if remote else "."
    if layout == "tar shards":
        source = st.tar(f"{root}/{write_shards(sample_count)}/") | st.map(
            extract_image_and_label, executor="process"
        )
    else:
        source = st.image_folder(f"{root}/{Path(jpeg.link_photos(sample_count)).name}/")
    decode = st.decode_image(size=224, crop="random" if train else "center", flip=train)
    return Loader(source | decode | st.batch(jpeg.BATCH_SIZE)).__iter__


for layout in ("tar shards", "loose files"):
    workload.register_contender(f"{layout}, HTTP", "ours")(partial(build_loader, layout, True))
    workload.register_contender(f"{layout}, local", "reference")(partial(build_loader, layout, False))
