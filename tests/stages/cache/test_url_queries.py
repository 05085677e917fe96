"""The query parameters of a URL identify its data in caches and checkpoints, except for credentials."""

import json
import threading
from hashlib import blake2b
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from stages.storage.remote.urls import remove_query_credentials
from tests.support.execution import resume_epoch, run_epoch


class SplitHandler(BaseHTTPRequestHandler):
    """Serves two splits that have the same path, size and ETag."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "4")
        self.send_header("ETag", '"1"')
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"c\nd\n" if "split=test" in self.path else b"a\nb\n")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), SplitHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/rows.txt"
        server.shutdown()


def save_after_first_sample(pipeline):
    with Loader(pipeline) as loader:
        samples = iter(loader)
        next(samples)
        return loader.state_dict()


def test_disk_cache_other_query_rebuilds_and_renewed_token_does_not(tmp_path, url):
    assert run_epoch(st.lines(f"{url}?split=train&token=1") | st.cache(tmp_path)) == ["a", "b"]
    assert run_epoch(st.lines(f"{url}?split=test&token=1") | st.cache(tmp_path)) == ["c", "d"]
    files = set(tmp_path.glob("*/*"))
    assert run_epoch(st.lines(f"{url}?split=test&token=2") | st.cache(tmp_path)) == ["c", "d"]
    assert set(tmp_path.glob("*/*")) == files


@pytest.mark.parametrize("make_source", [st.lines, st.files])
@pytest.mark.parametrize("other_query", ["?split=test", ""])
def test_checkpoint_other_query_raises(url, make_source, other_query):
    state = save_after_first_sample(make_source(f"{url}?split=train&sig=1"))
    Loader(make_source(f"{url}?split=train&sig=2")).load_state_dict(state)
    with pytest.raises(CheckpointMismatch, match="query"):
        Loader(make_source(url + other_query)).load_state_dict(state)


def test_checkpoint_format_1_of_url_with_query_resumes(url):
    state = save_after_first_sample(st.lines(url))
    body = {name: state[name] for name in ("seed", "epoch", "position", "stages", "marks")} | {"format": 1}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    released_state = body | {"checksum": blake2b(text.encode(), digest_size=8).hexdigest()}
    assert resume_epoch(st.lines(f"{url}?split=test"), released_state) == ["d"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("X-Amz-Date=1&versionId=2&X-Amz-Signature=3", "versionId=2"),
        ("AWSAccessKeyId=1&Expires=2&Signature=3", ""),
        ("sv=1&se=2&sp=r&skoid=3&sig=4&snapshot=5", "snapshot=5"),
        ("sr=16000&api_key=1&access_token=2#top", "sr=16000"),
        ("key=train.txt&tokenizer=bpe", "key=train.txt&tokenizer=bpe"),
    ],
)
def test_remove_query_credentials_keeps_other_parameters(query, expected):
    assert remove_query_credentials(f"https://example.test/rows.txt?{query}") == expected
