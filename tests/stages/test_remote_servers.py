"""Remote files behind rate limits, mirrors, proxies, login pages, paged indexes and slow links."""

import io
import itertools
import os
import random
import time
from email.utils import formatdate

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import stages as st
from pipeline import Loader
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state
from tests.support.scripted_server import (
    Reply,
    ScriptedServer,
    make_html_reply,
    make_range_reply,
    make_redirect_reply,
)

LINES = [f"{n:099}" for n in range(10_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
SMALL_MEMORY_BYTES = 2**20  # splits TEXT into several range requests
LOGIN_PAGE = '<!DOCTYPE html><form><input type="password"></form><a href="reset">Forgot it?</a>'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "make_headers"),
    [
        (429, lambda: {"Retry-After": "1"}),
        (503, lambda: {"Retry-After": formatdate(time.time() + 2, usegmt=True)}),
        (429, lambda: {"RateLimit": '"resolvers";r=0;t=1'}),
    ],
    ids=["seconds", "date", "rate limit"],
)
def test_remote_read_throttled_response_waits_as_told(status, make_headers):
    request_times = []

    def make_reply(request):
        request_times.append(time.monotonic())
        if len(request_times) == 2:
            return Reply(status=status, headers=make_headers())
        return make_range_reply(request, b"a\n")

    with ScriptedServer(make_reply) as server:
        assert run_epoch(st.lines(f"{server.url}/a.txt", retries=1, timeout=0.9)) == ["a"]
    assert request_times[2] - request_times[1] >= 1


def test_remote_listing_throttled_requests_retry_with_jitter():
    times_by_path = {}

    def make_reply(request):
        times = times_by_path.setdefault(request.path, [])
        times.append(time.monotonic())
        if len(times) == 1:
            return Reply(status=429, headers={"Retry-After": "1"})
        return make_range_reply(request, b"a\n")

    random_state = random.getstate()
    with ScriptedServer(make_reply) as server:
        st.lines(server.url + "/{00..19}.txt", retries=1)
    delays = [second - first for first, second in times_by_path.values()]
    assert min(delays) >= 1
    assert max(delays) - min(delays) > 0.05
    assert random.getstate() == random_state


def test_remote_listing_retry_after_of_one_day_raises():
    with (
        ScriptedServer(lambda _: Reply(status=429, headers={"Retry-After": "86400"})) as server,
        pytest.raises(OSError, match="retry after 86400 seconds"),
    ):
        st.lines(f"{server.url}/a.txt")


@pytest.mark.parametrize("is_modified", [False, True])
@pytest.mark.parametrize(("min_offset", "sent_bytes"), [(0, 3000), (800_000, 3000), (800_000, 0)])
def test_remote_read_without_etag_after_drop_never_mixes_versions(is_modified, min_offset, sent_bytes):
    versions = [TEXT]

    def make_reply(request):
        reply = make_range_reply(request, versions[-1])
        offset = int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])
        if len(versions) == 1 and offset >= min_offset and len(reply.body) > 1:
            reply.drop_after_bytes = sent_bytes
            versions.append(TEXT.replace(b"0", b"x") if is_modified else TEXT)
        return reply

    with ScriptedServer(make_reply) as server:
        pipeline = st.lines(f"{server.url}/a.txt")
        if not is_modified:
            assert run_epoch(pipeline, memory=SMALL_MEMORY_BYTES) == LINES
            return
        _, error = run_until_error(pipeline, memory=SMALL_MEMORY_BYTES)
    assert "changed while it was being read" in str(error)


def test_remote_read_without_content_length_after_drops_yields_all_lines():
    with ScriptedServer(lambda _: Reply(TEXT, sends_length=False)) as server:
        pipeline = st.lines(f"{server.url}/a.txt")
        drop_offsets = iter([0, 5000, 3000, None, 100])
        server.make_reply = lambda _: Reply(
            TEXT, drop_after_bytes=next(drop_offsets, None), sends_length=False
        )
        assert run_epoch(pipeline) == LINES


@pytest.mark.parametrize(
    ("first_page_end", "headers"),
    [
        ('<a href="?page=2">2</a>', {}),
        ('<a href="/data/?batch=2">Next &raquo;</a>', {}),
        ('<a href="index2.html">Next page</a>', {}),
        ('<link rel="next" href="/data/index2.html">', {}),
        ("", {"Link": '</data/?batch=2>; rel="next"'}),
    ],
)
def test_remote_paged_index_lists_all_files(first_page_end, headers):
    def make_reply(request):
        query = dict(request.query)
        if query.pop("sig", None) != "secret":
            return Reply(status=403)
        if request.path.endswith(".txt"):
            return make_range_reply(request, request.path[6].encode())
        if request.path == "/data/" and not query:
            return make_html_reply(
                '<a href="?C=N;O=D">Name</a><a href="a.txt">a.txt</a>' + first_page_end, headers
            )
        if query.get("page") == "3":
            return make_html_reply('<a href="/data/c.txt?download=1">c.txt</a><a href="/data/?page=2">2</a>')
        return make_html_reply('<a href="/data/b.txt">b.txt</a><a href="/data/?page=3">3</a>')

    with ScriptedServer(make_reply) as server:
        assert run_epoch(st.lines(f"{server.url}/data/?sig=secret")) == ["a", "b", "c"]
    assert not [request for request in server.requests if "C" in request.query]


@pytest.mark.parametrize(
    ("link", "message"),
    [("?page=2", "a page of the index is missing"), ("http://127.0.0.1:1/data/?page=2", "another server")],
)
def test_remote_paged_index_unreadable_page_raises(link, message):
    def make_reply(request):
        if request.query:
            return Reply(status=404)
        return make_html_reply(f'<a href="a.txt">a.txt</a><a rel="next" href="{link}">x</a>')

    with ScriptedServer(make_reply) as server, pytest.raises((OSError, ValueError), match=message):
        st.lines(f"{server.url}/data/*.txt")


@pytest.mark.parametrize("pattern", ["a.txt", "data", "data/", "data/*.txt"])
@pytest.mark.parametrize("login_path", ["/login.html", "/login?next=x", "/login/", None])
def test_remote_source_login_page_raises_at_construction(pattern, login_path):
    def make_reply(request):
        if login_path and not request.path.startswith("/login"):
            return make_redirect_reply(login_path)
        return make_html_reply(LOGIN_PAGE)

    with ScriptedServer(make_reply) as server, pytest.raises(PermissionError, match="login"):
        st.lines(f"{server.url}/{pattern}")


def test_remote_read_login_page_after_listing_raises():
    with ScriptedServer(lambda request: make_range_reply(request, TEXT)) as server:
        pipeline = st.lines(f"{server.url}/a.txt")
        server.make_reply = lambda _: make_html_reply(LOGIN_PAGE)
        lines, error = run_until_error(pipeline)
    assert lines == []
    assert "login" in str(error)


@pytest.mark.parametrize(("name", "line"), [("a.html", "<p>a</p>"), ("a.txt", "not markup")])
def test_remote_read_requested_page_or_mislabelled_file_yields_lines(name, line):
    with ScriptedServer(
        lambda request: make_range_reply(request, line.encode(), {"Content-Type": "text/html"})
    ) as server:
        assert run_epoch(st.lines(f"{server.url}/{name}")) == [line]


def test_remote_read_load_balanced_mirrors_with_different_etags_yields_all_lines():
    etags = itertools.cycle(['"a"', '"b"', '"c"'])
    with ScriptedServer(lambda request: make_range_reply(request, TEXT, {"ETag": next(etags)})) as server:
        assert run_epoch(st.lines(f"{server.url}/a.txt"), memory=SMALL_MEMORY_BYTES) == LINES


def test_remote_read_redirect_to_mirrors_stays_on_one_without_credentials():
    mirror_ids = itertools.count()
    with (
        ScriptedServer(lambda request: make_range_reply(request, TEXT, {"ETag": request.path})) as mirror,
        ScriptedServer(lambda _: make_redirect_reply(f"{mirror.url}/{next(mirror_ids)}")) as origin,
    ):
        options = {"client_kwargs": {"headers": {"Authorization": "Bearer dummy"}}}
        pipeline = st.lines(f"{origin.url}/a.txt", storage_options=options)
        assert run_epoch(pipeline, memory=SMALL_MEMORY_BYTES) == LINES
    assert [request.headers["Authorization"] for request in origin.requests] == ["Bearer dummy"] * 2
    assert {request.headers["Authorization"] for request in mirror.requests} == {None}


def test_remote_read_expired_redirect_is_renewed():
    signatures = itertools.count()
    used_paths = set()

    def make_reply(request):
        if request.path in used_paths:
            return Reply(status=403)
        used_paths.add(request.path)
        return make_range_reply(request, TEXT, {"ETag": '"a"'})

    with (
        ScriptedServer(make_reply) as mirror,
        ScriptedServer(lambda _: make_redirect_reply(f"{mirror.url}/{next(signatures)}")) as origin,
    ):
        assert run_epoch(st.lines(f"{origin.url}/a.txt", retries=0), memory=SMALL_MEMORY_BYTES) == LINES


def test_remote_read_proxy_variables_are_honoured(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        ScriptedServer(lambda request: make_range_reply(request, b"direct")) as origin,
        ScriptedServer(lambda request: make_range_reply(request, request.url.encode())) as proxy,
    ):
        url = f"{origin.url}/a.txt"
        monkeypatch.setenv("http_proxy", proxy.url)
        assert run_epoch(st.lines(url)) == [url]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert run_epoch(st.lines(url)) == ["direct"]


class SlowFileSystem(MemoryFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, path, start=None, end=None):
        time.sleep((end - start) / self.storage_options["bytes_per_second"])
        return super().cat_file(path, start, end)


@pytest.fixture
def slow_url():
    fsspec.register_implementation("slow", SlowFileSystem, clobber=True)
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe("/slow.txt", TEXT)
    yield "slow://slow.txt"
    filesystem.rm("/slow.txt")


@pytest.mark.slow
def test_remote_read_slow_file_system_does_not_time_out(slow_url):
    assert (
        run_epoch(st.lines(slow_url, storage_options={"bytes_per_second": 500_000}, timeout=1, retries=0))
        == LINES
    )


def test_remote_read_stalled_file_system_times_out(slow_url):
    _, error = run_until_error(
        st.lines(slow_url, storage_options={"bytes_per_second": 20_000}, timeout=0.2, retries=0)
    )
    assert "timeout=0.2" in str(error)


def encode_parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, compression=None, use_dictionary=False, **options)
    return file.getvalue()


@pytest.mark.parametrize("group_count", [1, 16])
@pytest.mark.parametrize("column_indices", [[5], [9, 0, 10], None])
def test_remote_parquet_requests_little_more_than_selected_columns(group_count, column_indices):
    row_count = 2**17
    table = pa.table({f"c{n}": np.arange(row_count) + n for n in range(16)})
    data = encode_parquet(table, row_group_size=row_count // group_count)
    columns = column_indices and [f"c{n}" for n in column_indices]
    with ScriptedServer(lambda request: make_range_reply(request, data, {"ETag": '"a"'})) as server:
        batches = run_epoch(st.parquet(f"{server.url}/a.parquet", columns) | st.batch(2**13), memory=2**24)
    expected = table.select(columns or table.column_names)
    for name in expected.column_names:
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), expected[name])
    assert sum(server.body_sizes) <= 1.25 * expected.nbytes


def test_remote_parquet_nested_column_resumes_without_earlier_row_groups():
    values = np.arange(2**17)
    nested = pa.StructArray.from_arrays([values, -values], ["a", "b"])
    data = encode_parquet(pa.table({"x": nested, "xx": values}), row_group_size=2**13)
    with ScriptedServer(lambda request: make_range_reply(request, data, {"ETag": '"a"'})) as server:
        pipeline = st.parquet(f"{server.url}/a.parquet", ["x"]) | st.batch(2**13)
        with Loader(pipeline) as loader:
            list(itertools.islice(loader, 15))
            state = save_state(loader)
        server.body_sizes.clear()
        (batch,) = resume_epoch(pipeline, state)
    assert np.array_equal(batch["x"]["b"], -values[-(2**13) :])
    assert sum(server.body_sizes) < len(data) / 4
