"""Remote files, from a real HTTP server and from fsspec's memory file system."""

import gc
import gzip
import json
import logging
import os
import random
import socket
import threading
import traceback
from itertools import islice

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stages as st
from pipeline import Loader
from stages.storage.discovery import list_files
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
    wait_until,
)
from tests.support.servers import WebServer

LINES = [f"{n:099}" for n in range(10_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
PASSWORD = "pass-w0rd"
SIGNATURE = "s1gn%2Fature"
TOKEN = "t0ken-in-header"
SERVER_CONFIGURATIONS = {
    "ranges": {},
    "no ranges": {"supports_ranges": False},
    "no length": {"supports_ranges": False, "sends_length": False, "sends_etag": False},
    "encoded": {"supports_ranges": False, "uses_gzip": True},
    "encoded ranges": {"uses_gzip": True},
}


@pytest.fixture
def server(tmp_path):
    root = tmp_path / "served"
    root.mkdir()
    (root / "a.txt").write_bytes(TEXT)
    with WebServer(root) as server:
        yield server


@pytest.fixture(params=SERVER_CONFIGURATIONS)
def any_server(request, server):
    vars(server).update(SERVER_CONFIGURATIONS[request.param])
    return server


@pytest.fixture
def memory_fs():
    fs = fsspec.filesystem("memory")
    yield fs
    fs.rm("/data", recursive=True)


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def overwrite_file(path, data):
    mtime_ns = path.stat().st_mtime_ns + 10**9
    path.write_bytes(data)
    os.utime(path, ns=(mtime_ns, mtime_ns))


FILE_TREE = {
    "data/00.txt": b"a\n",
    "data/01.txt": b"",
    "data/02.txt": gzip.compress(b"b\n"),
    "data/sub dir/é.txt": b"c\n",
    "data/.hidden.txt": b"x\n",
    "data/__MACOSX/00.txt": b"x\n",
}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("data", "abc"),
        ("data/", "abc"),
        ("data/*.txt", "ab"),
        ("data/**/*.txt", "abc"),
        ("data/s*/*.{txt,csv}", "c"),
        ("data/0[12].txt", "b"),
        ("data/{00..02}.txt", "ab"),
        ("data/sub dir/é.txt", "c"),
    ],
)
def test_remote_pattern_matches_expected_files(server, memory_fs, pattern, expected):
    write_files(server.root, FILE_TREE)
    memory_fs.pipe({f"/{name}": data for name, data in FILE_TREE.items()})
    for root in (f"{server.url}/", "memory://", "memory:///"):
        assert run_epoch(st.lines(root + pattern)) == list(expected), root


def test_remote_index_page_with_absolute_links_lists_only_descendants(server):
    write_files(server.root, FILE_TREE)
    page = '<a href="/">up</a><a href="/data/00.txt">00.txt</a><a href="/data/sub%20dir">sub dir/</a>'
    server.index_pages["/data/"] = page + '<a href="/a.txt">a.txt</a>'
    assert run_epoch(st.lines(f"{server.url}/data/")) == ["a", "c"]


def test_url_list_keeps_order_and_file_url_reads_local_path(server):
    write_files(server.root, FILE_TREE | {"what?#.txt": b"d\n"})
    assert run_epoch(st.lines(f"{server.url}/data/0{n}.txt" for n in (2, 0))) == ["b", "a"]
    assert run_epoch(st.lines(f"file://{server.root}/data/*.txt")) == ["a", "b"]
    assert run_epoch(st.files(server.root / "what?#.txt")) == [f"{server.root}/what?#.txt"]


def test_remote_missing_or_invalid_url_raises_at_construction(server):
    write_files(server.root, FILE_TREE)
    for pattern in ("data/{00..03}.txt", "data/*.csv", "nothing/*", "b.txt"):
        with pytest.raises(FileNotFoundError, match="no file"):
            st.lines(f"{server.url}/{pattern}")
    with pytest.raises(ValueError, match="both paths and URLs"):
        st.lines([f"{server.url}/a.txt", server.root / "a.txt"])
    with pytest.raises(ValueError, match="Protocol not known"):
        st.lines("nonesuch://a/b.txt")
    with pytest.raises(ValueError, match="chained"):
        st.lines(f"simplecache::{server.url}/a.txt")
    with pytest.raises(TypeError, match="storage_options"):
        st.lines(f"{server.url}/a.txt", storage_options="anon")


def test_remote_stream_random_seek_returns_expected_bytes(any_server):
    rng = random.Random(0)
    with list_files(f"{any_server.url}/a.txt").open_file(0, 2**18) as stream:
        for _ in range(30):
            start = rng.randrange(len(TEXT) + 1000)
            count = rng.choice([1, 5000, 300_000])
            assert stream.seek(start) == start
            assert stream.read(count) == TEXT[start : start + count]
        assert stream.seek(-10, os.SEEK_END) == len(TEXT) - 10
        assert stream.read() == TEXT[-10:]


def test_remote_formats_with_any_server_configuration_read_all_rows(any_server):
    write_files(any_server.root, {"b.txt": b""})
    assert run_epoch(st.lines(any_server.url + "/{a,b}.txt")) == LINES
    pq.write_table(pa.table({"x": np.arange(100_000)}), any_server.root / "a.parquet", row_group_size=30_000)
    batches = run_epoch(st.parquet(f"{any_server.url}/a.parquet") | st.batch(10_000), memory=2**20)
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), np.arange(100_000))


def test_remote_read_dropped_connection_or_busy_status_retries(any_server):
    any_server.faults = [("drop", 3000), 503, ("drop", 9000), ("drop", 0), 429]
    assert run_epoch(st.lines(f"{any_server.url}/a.txt")) == LINES
    assert not any_server.faults


def test_remote_read_stalled_response_resumes_at_offset(server):
    server.faults = [("stall", 1234)]
    assert run_epoch(st.lines(f"{server.url}/a.txt", timeout=0.5)) == LINES
    assert any(byte_range.startswith("bytes=1234-") for _, byte_range in server.requests)


@pytest.mark.parametrize(("fault", "message"), [(500, "status 500"), (("stall", 0), "timeout=0.3")])
def test_remote_read_persistent_fault_raises_after_retries(server, fault, message):
    pipeline = st.lines(f"{server.url}/a.txt", retries=2, timeout=0.3)
    server.faults = [fault] * 10
    _, error = run_until_error(pipeline)
    assert message in str(error)
    assert error.where == f"{server.url}/a.txt"
    assert len(server.faults) == 7


def test_remote_read_truncated_response_without_retries_raises(any_server):
    any_server.faults = [("drop", 3000)] * 4
    _, error = run_until_error(st.lines(f"{any_server.url}/a.txt", retries=0))
    assert "a.txt" in str(error)


@pytest.mark.parametrize("new_content", [TEXT.replace(b"0", b"x"), TEXT[:500]], ids=["same size", "shorter"])
def test_remote_read_file_modified_on_server_raises(any_server, new_content):
    any_server.faults = [None] * any_server.uses_gzip + [("stall", 3000)]
    any_server.on_fault = lambda: overwrite_file(any_server.root / "a.txt", new_content)
    lines, error = run_until_error(st.lines(f"{any_server.url}/a.txt", timeout=0.3))
    assert lines == LINES[: len(lines)]
    assert "changed while it was being read" in str(error)


def test_remote_read_file_modified_in_fsspec_raises(memory_fs):
    memory_fs.pipe("/data/a.txt", TEXT)
    listing = list_files("memory://data")
    original_versions = listing.read_versions()
    with listing.open_file(0, 2**17) as stream:
        assert stream.read(10) == TEXT[:10]
        memory_fs.pipe("/data/a.txt", TEXT[::-1])
        with pytest.raises(OSError, match="changed"):
            stream.read()
    assert listing.read_versions() != original_versions


def test_file_version_after_modification_differs(server):
    listing = list_files(f"{server.url}/a.txt")
    original_versions = listing.read_versions()
    assert listing.read_versions() == original_versions
    overwrite_file(server.root / "a.txt", TEXT[::-1])
    assert listing.read_versions() != original_versions
    server.sends_etag = False
    assert listing.read_versions() != listing.read_versions()


def test_remote_read_deleted_file_is_skipped_with_on_error(server):
    write_files(server.root, FILE_TREE)
    errors = []
    pipeline = st.lines(server.url + "/data/{00..02}.txt", on_error=errors.append)
    (server.root / "data/00.txt").unlink()
    assert run_epoch(pipeline) == ["b"]
    assert [type(error.__cause__) for error in errors] == [FileNotFoundError]


@pytest.mark.parametrize("phase", ["listing", "reading"])
def test_remote_source_many_files_are_requested_concurrently(server, phase):
    write_files(server.root, {f"{n:02}.txt": b"%d\n" % n for n in range(40)})
    server.barrier_size = 30 * (phase == "listing")
    pipeline = st.lines(server.url + "/{00..39}.txt", timeout=10, retries=0)
    server.barrier_size = 30
    assert run_epoch(pipeline) == [str(n) for n in range(40)]


def test_remote_read_ahead_stays_within_budget(server):
    with list_files(f"{server.url}/a.txt").open_file(0, 2**18) as stream:
        stream.read(1)
        wait_until(lambda: len(server.requests) >= 5)
    assert max(int(byte_range.rpartition("-")[2]) for _, byte_range in server.requests) < 2**18


def test_remote_resume_requests_no_earlier_file(server):
    write_files(server.root, {"b.txt": TEXT})
    pipeline = st.lines(server.url + "/{a,b}.txt")
    with Loader(pipeline) as loader:
        consumed = list(islice(loader, 15_000))
        state = save_state(loader)
    wait_until(lambda: not server.connection_count)
    server.requests.clear()
    assert consumed + resume_epoch(pipeline, state) == LINES * 2
    assert {path for path, _ in server.requests} == {"/b.txt"}


@pytest.mark.parametrize("shutdown_mode", ["closed", "garbage collected"])
def test_remote_loader_shutdown_during_stall_releases_threads_and_connections(server, shutdown_mode):
    write_files(server.root, {"0.txt": b"a\n"})
    original_threads = set(threading.enumerate())
    pipeline = st.lines(server.url + "/{0,a}.txt", timeout=1000)
    assert set(threading.enumerate()) == original_threads

    def stall_second_file(request):
        if request.path == "/a.txt":
            server.faults.append(("stall", 10))
        return True

    server.is_authorized = stall_second_file
    loader = Loader(pipeline)
    assert next(iter(loader)) == "a"
    if shutdown_mode == "closed":
        loader.close()
    del loader
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) == original_threads and not server.connection_count)


def make_signed_url(server, name, signature=SIGNATURE):
    return f"http://user:{PASSWORD}@{server.host}/{name}?sig={signature}"


def assert_no_secret(*values):
    for value in values:
        text = repr(value)
        while isinstance(value, BaseException):
            text += "".join(traceback.format_exception(value)) + repr(value) + repr(vars(value))
            value = value.__cause__ or value.__context__
        assert not [secret for secret in (PASSWORD, "s1gn", TOKEN) if secret in text], text


def test_credentials_reach_server_but_not_errors_logs_or_state(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.is_authorized = lambda request: (
        request.raw_path.partition("?")[2] in (f"sig={SIGNATURE}", "sig=renewed")
        and request.headers["X-Token"] == TOKEN
        and "Authorization" in request.headers
    )
    options = {"storage_options": {"headers": {"X-Token": TOKEN}}, "retries": 0}
    pipeline = st.lines(make_signed_url(server, "*.txt"), **options)
    with Loader(pipeline) as loader:
        consumed = list(islice(loader, 10))
        state = save_state(loader)
    assert (
        consumed + resume_epoch(st.lines(make_signed_url(server, "a.txt", "renewed"), **options), state)
        == LINES
    )
    for fault in (403, 404, 500, ("drop", 10)):
        server.faults = [fault]
        assert_no_secret(run_until_error(pipeline)[1])
    server.faults = [500]
    actual = run_epoch(st.lines(make_signed_url(server, "a.txt"), on_error="skip", max_failures=1, **options))
    assert actual == []
    assert "skipped a sample" in caplog.text
    assert_no_secret(pipeline, loader, json.dumps(state), caplog.text)


def test_credentials_in_construction_error_are_redacted(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urls = [
            make_signed_url(server, "missing.txt"),
            make_signed_url(server, "*.csv"),
            make_signed_url(server, "a.txt").replace(server.host, f"127.0.0.1:{unused.getsockname()[1]}"),
            make_signed_url(server, "a.txt").replace(server.host, "127.0.0.1:99999999"),
            make_signed_url(server, "a.txt").replace("http", "nonesuch"),
        ]
        for url in urls:
            with pytest.raises((OSError, ValueError)) as exc_info:
                st.lines(url, retries=0)
            assert_no_secret(exc_info.value)
    with pytest.raises(FileNotFoundError) as exc_info:
        st.image_folder(make_signed_url(server, "a.txt"))
    assert_no_secret(exc_info.value)


@pytest.fixture
def image_directory(server):
    rng = np.random.default_rng(0)
    for n in range(40):
        path = server.root / "photos" / ("cat", "sea lion")[n % 2] / f"{n} é.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (20, 30, 3), np.uint8)).save(path)
    return server.root / "photos"


def test_image_folder_remote_root_matches_local_batches(server, image_directory):
    server.is_authorized = lambda request: request.headers["X-Token"] == TOKEN
    remote = st.image_folder(
        make_signed_url(server, "photos"), storage_options={"headers": {"X-Token": TOKEN}}
    )
    downstream = st.decode_image(8, crop="random", flip=True) | st.shuffle() | st.batch(7)
    assert remote.classes == ["cat", "sea lion"]
    server.barrier_size = 30
    expected = to_builtin(run_epochs(st.image_folder(image_directory) | downstream, 2, seed=1, workers=0))
    assert to_builtin(run_epochs(remote | downstream, 2, seed=1)) == expected
    with Loader(remote | downstream, seed=1, workers=0) as loader:
        assert len(loader) == 6
        next(iter(loader))
        state = save_state(loader)
    assert to_builtin(resume_epoch(remote | downstream, state, seed=1, workers=0)) == expected[0][1:]
    assert_no_secret(state)


def test_decode_image_remote_paths_after_merge_and_map_are_fetched(server, image_directory):
    def build_pipeline(root):
        paths = st.chain(st.files(f"{root}/cat"), st.files(f"{root}/sea*/*.jpg"))
        return (
            paths | st.map(lambda path: {"path": path}) | st.decode_image(4, executor="inline") | st.shuffle()
        )

    remote = build_pipeline(f"{server.url}/photos")
    local = build_pipeline(image_directory)
    assert to_builtin(run_epoch(remote, seed=0)) == to_builtin(run_epoch(local, seed=0))
    assert to_builtin(remote.peek(2)) == to_builtin(local.peek(2))


def test_remote_cache_key_excludes_credentials_and_tracks_file_version(server, tmp_path):
    def read_through_cache(signature):
        server.requests.clear()
        lines = run_epoch(
            st.lines(make_signed_url(server, "a.txt", signature)) | st.cache(tmp_path / "cache")
        )
        return lines, any(byte_range != "bytes=0-0" for _, byte_range in server.requests)

    assert read_through_cache(SIGNATURE) == (LINES, True)
    assert read_through_cache("renewed") == (LINES, False)
    assert_no_secret(*((path, path.is_file() and path.read_bytes()) for path in tmp_path.glob("cache/**")))
    overwrite_file(server.root / "a.txt", TEXT.replace(b"0", b"x"))
    assert read_through_cache(SIGNATURE) == ([line.replace("0", "x") for line in LINES], True)


def test_disk_cache_of_signed_urls_raises_and_stores_no_secret(server, image_directory, tmp_path):
    source = st.files(make_signed_url(server, "photos/cat"))
    samples, error = run_until_error(source | st.cache(tmp_path / "cache"))
    assert samples == []
    assert "put cache after decode_image" in str(error)
    assert run_epoch(source | st.cache()) == run_epoch(source)
    assert run_epoch(source | st.decode_image() | st.cache(tmp_path / "cache/decoded"), workers=0)
    assert_no_secret(str(error), *(path.read_bytes() for path in tmp_path.glob("cache/**") if path.is_file()))


def test_decode_image_failed_remote_file_counts_as_one_failure(server, image_directory):
    source = st.files(make_signed_url(server, "photos/cat"))
    errors = []
    (image_directory / "cat/0 é.jpg").unlink()
    (image_directory / "cat/2 é.jpg").write_bytes(b"not an image")
    assert len(run_epoch(source | st.decode_image(4, on_error=errors.append, max_failures=2))) == 18
    assert [(error.stage, type(error.__cause__)) for error in errors] == [
        ("decode_image", FileNotFoundError),
        ("decode_image", ValueError),
    ]
    assert all("/photos/cat/" in error.where for error in errors)
    assert_no_secret(*errors)


def test_decode_image_unlisted_url_is_not_fetched(server, image_directory):
    source = st.files(f"{server.url}/photos/cat") | st.map(lambda _: f"{server.url}/a.txt")
    _, error = run_until_error(source | st.decode_image(executor="inline"))
    assert "no files() or image_folder() of this pipeline listed" in str(error)
    assert "/a.txt" not in dict(server.requests)
