"""The real gcsfs, adlfs, s3fs and huggingface_hub, against imitations of their services on loopback."""

import base64
import gzip
import json
import os
import subprocess
import sys
import time

import fsspec.asyn
import pytest

import stages as st
from tests.support.execution import run_epoch, run_until_error
from tests.support.scripted_server import Reply, ScriptedServer, make_range_reply, make_redirect_reply

LINES = [f"{n:019}" for n in range(20_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
HTTP_DATE = "Mon, 05 Jan 2026 00:00:00 GMT"
SLOW_BYTES_PER_SECOND = 200_000  # TEXT takes twice the timeout of the tests


@pytest.fixture(autouse=True, scope="module")
def start_fsspec_loop():
    """adlfs starts fsspec's global event loop, which would count as a leak of the first test."""
    fsspec.asyn.get_loop()


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch):
    """Hide the host's configuration, and stop the clients from contacting anything but their endpoint."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    # huggingface_hub reads its variables at import, which another test may have done.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def make_json_reply(value):
    return Reply(json.dumps(value).encode(), 200, {"Content-Type": "application/json"})


def make_xml_reply(text, status=200, headers=None):
    return Reply(text.encode(), status, {"Content-Type": "application/xml"} | (headers or {}))


class GcsService:
    """Serves `d/a.txt` in any bucket. An encoded object's range is ignored, as in GCS."""

    def __init__(self, is_encoded=False, always_decompresses=False, bytes_per_second=None):
        self.stored_data = gzip.compress(TEXT) if is_encoded else TEXT
        self.metadata = {
            "name": "d/a.txt",
            "size": str(len(self.stored_data)),
            "etag": "a",
            "generation": "1",
        }
        if is_encoded:
            self.metadata["contentEncoding"] = "gzip"
        self.always_decompresses = always_decompresses
        self.bytes_per_second = bytes_per_second
        self.drop_offsets = []

    def __call__(self, request):
        if request.headers["Authorization"] != "Bearer dummy":
            return Reply(status=403)
        if request.path.endswith("/o"):
            is_match = "d/a.txt".startswith(request.query.get("prefix", ""))
            return make_json_reply({"kind": "storage#objects", "items": [self.metadata] * is_match})
        if not request.path.endswith("/o/d/a.txt"):
            return Reply(status=404)
        if request.query.get("alt") != "media":
            return make_json_reply(self.metadata)
        if "contentEncoding" not in self.metadata:
            reply = make_range_reply(request, TEXT)
        elif self.always_decompresses or "gzip" not in request.headers["Accept-Encoding"]:
            reply = Reply(TEXT)
        else:
            reply = Reply(self.stored_data, headers={"Content-Encoding": "gzip"})
        reply.bytes_per_second = self.bytes_per_second
        if self.drop_offsets:
            reply.drop_after_bytes = self.drop_offsets.pop()
        return reply


def make_gcs_options(server):
    from google.oauth2.credentials import Credentials

    # gcsfs would send a token that is a string to Google, to validate it.
    return {"token": Credentials("dummy"), "project": "dummy", "endpoint_url": server.url}


@pytest.mark.parametrize("always_decompresses", [False, True])
@pytest.mark.parametrize("pattern", ["d/a.txt", "d/*.txt"])
def test_gcs_gzip_encoded_object_yields_all_lines(always_decompresses, pattern):
    service = GcsService(is_encoded=True, always_decompresses=always_decompresses)
    service.drop_offsets = [20_000]
    with ScriptedServer(service) as server:
        assert (
            run_epoch(st.lines(f"gs://bucket/{pattern}", storage_options=make_gcs_options(server))) == LINES
        )


@pytest.mark.parametrize("is_encoded", [False, True])
def test_gcs_slow_link_does_not_time_out(is_encoded):
    with ScriptedServer(GcsService(is_encoded, True, SLOW_BYTES_PER_SECOND)) as server:
        pipeline = st.lines(
            "gs://bucket/d/a.txt", storage_options=make_gcs_options(server), timeout=1, retries=0
        )
        assert run_epoch(pipeline) == LINES


def test_gcs_proxy_variable_is_honoured(monkeypatch):
    with ScriptedServer(lambda _: Reply(status=404)) as endpoint, ScriptedServer(GcsService()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert run_epoch(st.lines("gs://bucket/d", storage_options=make_gcs_options(endpoint))) == LINES


class AzureService:
    """Serves the blobs `files` in the container `container` of the account `account`."""

    def __init__(self, files, extra_headers=None):
        self.files = files
        self.headers = {"ETag": '"a"', "Last-Modified": HTTP_DATE, "x-ms-blob-type": "BlockBlob"}
        self.headers |= extra_headers or {}

    def __call__(self, request):
        name = request.path.removeprefix("/account/container").lstrip("/")
        if request.query.get("comp") == "list":
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{HTTP_DATE}</Last-Modified><Etag>a</Etag>"
                f"<Content-Length>{len(data)}</Content-Length><BlobType>BlockBlob</BlobType></Properties></Blob>"
                for name, data in self.files.items()
                if name.startswith(request.query.get("prefix", ""))
            )
            return make_xml_reply(
                f'<EnumerationResults ContainerName="container"><Blobs>{blobs}</Blobs></EnumerationResults>'
            )
        if not name:
            return Reply(headers=self.headers)
        if name not in self.files:
            return Reply(status=404, headers={"x-ms-error-code": "BlobNotFound"})
        return make_range_reply(request, self.files[name], self.headers)


def make_azure_options(server):
    key = base64.b64encode(b"dummy").decode()
    return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={server.url}/account"}


@pytest.mark.parametrize(
    "root",
    [
        "abfss://container@account.dfs.core.windows.net",
        "abfs://account.dfs.core.windows.net/container",
        "az://container",
    ],
)
def test_azure_url_forms_list_and_read_files(root):
    files = {"d/a.txt": TEXT, "d/b.txt": b"", "d/c.txt": b"c\n"}
    with ScriptedServer(AzureService(files)) as server:
        options = make_azure_options(server)
        for pattern in ("/d/*.txt", "/*/*.txt", "/d", "/d/{a,b,c}.txt", "", "/"):
            assert run_epoch(st.files(root + pattern, storage_options=options)) == [
                f"{root}/{name}" for name in files
            ]
        assert run_epoch(st.lines(f"{root}/d/*.txt", storage_options=options)) == [*LINES, "c"]


def test_azure_gzip_encoded_blob_yields_all_lines():
    with ScriptedServer(AzureService({"a.txt": gzip.compress(TEXT)}, {"Content-Encoding": "gzip"})) as server:
        assert (
            run_epoch(st.lines("az://container/a.txt", storage_options=make_azure_options(server))) == LINES
        )


def test_azure_process_exit_prints_no_traceback():
    with ScriptedServer(AzureService({"a.txt": b"a\n"})) as server:
        script = (
            "import stages as st; from pipeline import Loader\n"
            "url = 'abfss://container@account.dfs.core.windows.net/*.txt'\n"
            f"print(list(Loader(st.lines(url, storage_options={make_azure_options(server)}))))"
        )
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (result.stdout, result.stderr) == ("['a']\n", "")


class HubService:
    """Serves `files` in the directory `d` of the dataset `user/name`, by a redirect to `cdn`."""

    def __init__(self, files, cdn):
        self.files = files
        self.cdn = cdn
        self.cdn.make_reply = self._make_cdn_reply
        self.bytes_per_second = None
        self.faults = []

    def __call__(self, request):
        if request.headers["Authorization"] != "Bearer dummy":
            return Reply(status=403)
        if self.faults:
            return self.faults.pop()
        if "/resolve/" in request.path:
            return make_redirect_reply(f"{self.cdn.url}/{request.path.rpartition('/')[2]}")
        if "/tree/" not in request.path:
            return make_json_reply({"id": "user/name", "sha": "0" * 40})
        if not request.path.endswith("/d"):
            return make_json_reply([{"type": "directory", "path": "d", "oid": "d"}])
        return make_json_reply(
            [
                {"type": "file", "path": f"d/{name}", "size": len(data), "oid": name}
                for name, data in self.files.items()
            ]
        )

    def _make_cdn_reply(self, request):
        data = self.files[request.path[1:]]
        reply = make_range_reply(request, data, {"ETag": f'"{hash(data)}"'})
        reply.bytes_per_second = self.bytes_per_second
        return reply


@pytest.fixture
def hub():
    with ScriptedServer(None) as cdn, ScriptedServer(HubService({"a.txt": TEXT}, cdn)) as server:
        server.options = {"endpoint": server.url, "token": "dummy"}
        yield server
        from huggingface_hub import close_session

        close_session()  # the library keeps one connection pool for the process


@pytest.mark.parametrize("pattern", ["name/d/{a,b}.txt", "name/d/*.txt", "name@refs/convert/parquet/d/*.txt"])
def test_hugging_face_large_file_takes_at_most_three_api_calls(hub, pattern):
    hub.make_reply.files["b.txt"] = (b"b" * (2**16 - 1) + b"\n") * 2**10
    pipeline = st.lines(f"hf://datasets/user/{pattern}", storage_options=hub.options) | st.map(len)
    assert run_epoch(pipeline) == [19] * len(LINES) + [2**16 - 1] * 2**10
    assert sum(request.path.startswith("/api/") for request in hub.requests) <= 3
    download_paths = [request.path for request in hub.requests if "/resolve/" in request.path]
    revision = "refs/convert/parquet" if "@" in pattern else "main"
    assert sorted(download_paths) == [f"/datasets/user/name/resolve/{revision}/d/{name}.txt" for name in "ab"]
    assert {request.headers["Authorization"] for request in hub.make_reply.cdn.requests} == {None}


def test_hugging_face_rate_limit_and_slow_link_yield_all_lines(hub):
    hub.make_reply.faults = [Reply(status=429, headers={"RateLimit": '"api";r=0;t=1'})]
    hub.make_reply.bytes_per_second = SLOW_BYTES_PER_SECOND
    start_time = time.monotonic()
    pipeline = st.lines("hf://datasets/user/name/d/a.txt", storage_options=hub.options, timeout=1, retries=1)
    assert time.monotonic() - start_time >= 1
    assert run_epoch(pipeline) == LINES


def test_hugging_face_file_modified_during_read_raises(hub):
    service = hub.make_reply
    make_cdn_reply = service.cdn.make_reply

    def modify_after_reply(request):
        reply = make_cdn_reply(request)
        service.files["a.txt"] = TEXT + b"x\n"
        return reply

    service.cdn.make_reply = modify_after_reply
    _, error = run_until_error(
        st.lines("hf://datasets/user/name/d/a.txt", storage_options=hub.options), memory=2**20
    )
    assert "changed while it was being read" in str(error)


S3_PAGE_COUNT = 12


def make_s3_page(page_index):
    is_truncated = str(page_index + 1 < S3_PAGE_COUNT).lower()
    return make_xml_reply(
        f"<ListBucketResult><IsTruncated>{is_truncated}</IsTruncated><KeyCount>1</KeyCount>"
        f"<NextContinuationToken>{page_index + 1}</NextContinuationToken>"
        f"<Contents><Key>d/{page_index:02}.txt</Key><Size>2</Size><ETag>a</ETag></Contents></ListBucketResult>"
    )


def make_s3_error(code, status, headers=None):
    return make_xml_reply(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status, headers)


def make_s3_options(server):
    return {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": server.url,
        "client_kwargs": {"region_name": "us-east-1"},
    }


@pytest.mark.parametrize(("code", "status"), [("SlowDown", 503), ("InternalError", 500)])
def test_s3_listing_failed_page_is_retried_alone(code, status):
    page_indices = []

    def make_reply(request):
        page_index = int(request.query.get("continuation-token", 0))
        if request.query.get("max-keys") == "1":
            return make_s3_page(S3_PAGE_COUNT)
        if request.method == "HEAD":
            return Reply(status=404)
        page_indices.append(page_index)
        if page_index and page_indices.count(page_index) == 1:
            return make_s3_error(code, status)
        return make_s3_page(page_index)

    with ScriptedServer(make_reply) as server:
        urls = run_epoch(st.files("s3://bucket/d/*.txt", storage_options=make_s3_options(server)))
    assert urls == [f"s3://bucket/d/{n:02}.txt" for n in range(S3_PAGE_COUNT)]
    assert page_indices == [0, *sorted([*range(1, S3_PAGE_COUNT)] * 2)]


def test_s3_listing_persistent_slow_down_raises_after_retries():
    with (
        ScriptedServer(lambda _: make_s3_error("SlowDown", 503)) as server,
        pytest.raises(OSError, match=r"SlowDown.*retries=2"),
    ):
        st.lines("s3://bucket/d/*.txt", storage_options=make_s3_options(server), retries=2)
    assert len(server.requests) == 3


def test_s3_read_retry_after_waits_as_told():
    get_times = []

    def make_reply(request):
        if request.method == "GET":
            get_times.append(time.monotonic())
        if len(get_times) == 1:
            return make_s3_error("SlowDown", 503, {"Retry-After": "1"})
        return make_range_reply(request, b"a\n", {"ETag": '"a"'})

    with ScriptedServer(make_reply) as server:
        assert run_epoch(st.lines("s3://bucket/a.txt", storage_options=make_s3_options(server))) == ["a"]
    assert get_times[1] - get_times[0] >= 1
