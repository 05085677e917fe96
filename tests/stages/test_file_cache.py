"""`cache_directory` and `cache_bytes` of remote sources."""

import asyncio
import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import stages as st
from pipeline import Loader
from stages.storage.remote import file_cache
from tests.support.execution import run_epoch, wait_until
from tests.support.scripts import build_script, start_python
from tests.support.servers import WebServer

LINES = [f"{name}{index:03}" for name in "abcd" for index in range(200)]
FILE_BYTES = 1000


@pytest.fixture
def server(tmp_path):
    root = tmp_path / "served"
    root.mkdir()
    for name in "abcd":
        (root / f"{name}.txt").write_text("".join(f"{line}\n" for line in LINES if line[0] == name))
    with WebServer(root) as server:
        yield server


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache"


def make_source(server, directory, query="", **options):
    return st.lines(f"{server.url}/{{a,b,c,d}}.txt{query}", cache_directory=directory, **options)


def pop_downloads(server):
    """Return the paths whose content has been requested since the last call."""
    paths = sorted(path for path, byte_range in server.requests if byte_range != "bytes=0-0")
    server.requests.clear()
    return paths


def list_entries(directory):
    return sorted(directory.glob("*/*/*"))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_file_cache_serves_later_loaders(server, directory, supports_ranges, monkeypatch):
    monkeypatch.setattr(file_cache, "_BLOCK_BYTES", 128)
    server.supports_ranges = supports_ranges
    assert run_epoch(make_source(server, directory)) == LINES
    assert pop_downloads(server)
    assert run_epoch(make_source(server, directory)) == LINES
    assert pop_downloads(server) == []


def test_file_cache_with_concurrent_ranks_downloads_each_file_once(server, directory):
    sources = [make_source(server, directory) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_epoch, sources)) == [LINES] * 6
    assert pop_downloads(server) == ["/a.txt", "/b.txt", "/c.txt", "/d.txt"]


def test_file_cache_when_full_keeps_its_files(server, directory):
    with Loader(make_source(server, directory, cache_bytes=2 * FILE_BYTES + 500)) as loader:
        assert list(loader) == LINES
        entries = list_entries(directory)
        pop_downloads(server)
        assert list(loader) == LINES
    assert len(entries) == len(pop_downloads(server)) == 2
    assert list_entries(directory) == entries


def test_file_cache_replaces_changed_and_truncated_copies(server, directory):
    with Loader(make_source(server, directory, cache_bytes=4 * FILE_BYTES)) as loader:
        list(loader)
        changed_path = server.root / "a.txt"
        changed_path.write_text(changed_path.read_text().upper())
        os.utime(changed_path, (1, 1))
        assert list(loader) == [line.upper() for line in LINES[:200]] + LINES[200:]
    os.truncate(list_entries(directory)[0], 10)
    assert len(run_epoch(make_source(server, directory, cache_bytes=4 * FILE_BYTES))) == len(LINES)
    assert [entry.stat().st_size for entry in list_entries(directory)] == [FILE_BYTES] * 4


def test_file_cache_stores_no_credentials_and_separates_queries(server, directory):
    run_epoch(make_source(server, directory, "?split=a&token=hunter2"))
    for path in directory.rglob("*"):
        assert "hunter2" not in str(path)
        assert path.is_dir() or b"hunter2" not in path.read_bytes()
    pop_downloads(server)
    run_epoch(make_source(server, directory, "?split=a&token=renewed"))
    assert pop_downloads(server) == []
    run_epoch(make_source(server, directory, "?split=b&token=renewed"))
    assert len(pop_downloads(server)) == 4


def test_file_cache_after_killed_download_completes_it(server, directory):
    server.faults = [("stall", 100)]
    script = f"list(Loader(st.lines('{server.url}/a.txt', cache_directory='{directory}')))"
    with start_python("-c", build_script(script)):
        wait_until(lambda: not server.faults, 30)
    assert [entry.suffix for entry in list_entries(directory)] == [".part"]
    assert run_epoch(make_source(server, directory, cache_bytes=4 * FILE_BYTES)) == LINES
    assert [entry.stat().st_size for entry in list_entries(directory)] == [FILE_BYTES] * 4
    assert not list(directory.rglob("*.part"))


def test_file_cache_on_full_disk_reads_remotely(server, directory, monkeypatch, caplog):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    assert run_epoch(make_source(server, directory)) == LINES
    assert list_entries(directory) == []
    assert caplog.text.count("No space left") == 1


def test_file_cache_without_etag_keeps_nothing(server, directory, caplog):
    server.sends_etag = False
    assert run_epoch(make_source(server, directory)) == LINES
    assert list_entries(directory) == []
    assert "no ETag" in caplog.text


def test_file_cache_serves_indexed_source(server, directory):
    with Loader(make_source(server, directory) | st.shuffle() | st.take(40), workers=0) as loader:
        first_epoch = list(loader)
        wait_until(lambda: [len(entry.name) for entry in list_entries(directory)] == [65] * 4)
        pop_downloads(server)
        loader.set_epoch(0)
        assert list(loader) == first_epoch
    assert pop_downloads(server) == []


def test_file_cache_shuffled_records_share_reads_of_copies(server, directory, monkeypatch):
    pipeline = make_source(server, directory) | st.shuffle() | st.repeat(4)
    opened_urls = []
    open_copy = file_cache.FileCache.open_copy

    def record_open(self, url, version):
        opened_urls.append(url)
        return open_copy(self, url, version)

    monkeypatch.setattr(file_cache.FileCache, "open_copy", record_open)
    assert sorted(run_epoch(pipeline, workers=0)) == sorted(4 * LINES)
    assert len(opened_urls) < 4 * len(LINES) / 2


def test_file_cache_deleted_between_indexed_epochs_is_read_remotely(server, directory):
    with Loader(make_source(server, directory) | st.shuffle(), workers=0) as loader:
        assert sorted(loader) == LINES
        for entry in list_entries(directory):
            entry.unlink()
        pop_downloads(server)
        assert sorted(loader) == LINES
    assert pop_downloads(server)


def test_file_cache_with_new_index_downloads_each_file_once(server, directory):
    # The first run also reads the start of one file, to check for random access. A version request is for 1 byte.
    for max_bytes in (5 * FILE_BYTES + 100, 100):
        server.served_bytes = 0
        assert sorted(run_epoch(make_source(server, directory) | st.shuffle(), workers=0)) == LINES
        assert server.served_bytes < max_bytes


@pytest.mark.slow
@pytest.mark.parametrize("cached_file_count", [4, 2])
def test_file_cache_with_existing_index_is_filled_by_one_epoch(
    server, directory, cached_file_count, monkeypatch
):
    download_file = file_cache._download_file

    async def download_slowly(file, part):
        await asyncio.sleep(0.2)
        return await download_file(file, part)

    monkeypatch.setattr(file_cache, "_download_file", download_slowly)
    make_source(server, None, index=True)
    source = make_source(server, directory, index=True, cache_bytes=cached_file_count * FILE_BYTES)
    assert run_epoch(source, workers=0) == LINES
    assert len(list_entries(directory)) == cached_file_count
    server.served_bytes = 0
    assert run_epoch(source, workers=0) == LINES
    assert server.served_bytes == pytest.approx((4 - cached_file_count) * FILE_BYTES, abs=100)


def test_file_cache_serves_decode_image(server, directory):
    content = io.BytesIO()
    Image.new("RGB", (4, 4), "red").save(content, "PNG")
    (server.root / "red.png").write_bytes(content.getvalue())
    images = st.files(f"{server.url}/red.png", cache_directory=directory) | st.decode_image()
    for expected_downloads in (["/red.png"], []):
        assert run_epoch(images, workers=0)[0][0, 0].tolist() == [255, 0, 0]
        assert pop_downloads(server) == expected_downloads


def test_file_cache_of_local_files_is_unused(server, directory):
    assert run_epoch(st.lines(server.root, cache_directory=directory)) == LINES
    assert not directory.exists()


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"cache_bytes": 5}, ValueError),
        ({"cache_directory": 5}, TypeError),
        ({"cache_directory": "s3://bucket"}, ValueError),
        ({"cache_directory": "cache", "cache_bytes": 0}, ValueError),
        ({"cache_directory": "cache", "cache_bytes": "1 GB"}, TypeError),
    ],
)
def test_file_cache_with_invalid_argument_raises(options, error_type):
    with pytest.raises(error_type, match="cache_"):
        st.lines(__file__, **options)


def test_file_cache_with_file_below_home_as_directory_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cache").touch()
    with pytest.raises(ValueError, match="local directory"):
        st.lines(__file__, cache_directory="~/cache")
