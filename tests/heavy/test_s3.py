"""File sources against a real S3 server."""

import asyncio
import contextlib
import gzip
import io
import itertools
import json
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from s3fs import S3FileSystem

import stages as st
from pipeline import Loader
from stages.storage.discovery import list_files
from stages.storage.remote import _compat
from tests.support.execution import read_until_error, resume_epoch, run_epoch, save_state, to_builtin

BUCKET_IDS = itertools.count()


class Bucket:
    def __init__(self, options):
        self.options = options
        self.url = f"s3://bucket{next(BUCKET_IDS)}"
        self._call_filesystem("_mkdir", self.url)

    def put_files(self, files):
        self._call_filesystem("_pipe", {f"{self.url}/{name}": data for name, data in files.items()})

    def _call_filesystem(self, method, argument):
        async def call():
            filesystem = S3FileSystem(asynchronous=True, skip_instance_cache=True, **self.options)
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback((await filesystem.set_session()).close)
                await getattr(filesystem, method)(argument)

        asyncio.run(call())


@pytest.fixture
def bucket(s3_options):
    return Bucket(s3_options)


def encode_lines(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def test_s3_globs_directories_ranges_and_lists_give_same_files(bucket):
    bucket.put_files(
        {"d/00.txt": b"a\n", "d/01.txt": b"", "d/02.txt": gzip.compress(b"b\n"), "d/.hidden": b"x\n"}
    )
    url = f"{bucket.url}/d"
    names = [f"{url}/0{n}.txt" for n in range(3)]
    for pattern in (
        url,
        f"{url}/",
        bucket.url,
        f"{url}/*.txt",
        f"{url}/0?.txt",
        url + "/{00..02}.txt",
        names,
    ):
        assert run_epoch(st.files(pattern, storage_options=bucket.options)) == names
        assert run_epoch(st.lines(pattern, storage_options=bucket.options)) == ["a", "b"]
    with pytest.raises(FileNotFoundError, match=r"03\.txt"):
        st.lines(url + "/{00..03}.txt", storage_options=bucket.options)


def test_s3_large_file_resumes_at_offset(bucket):
    lines = [f"{n:0100}" for n in range(50_000)]
    bucket.put_files({"a.txt": encode_lines(lines)})
    pipeline = st.lines(f"{bucket.url}/a.txt", storage_options=bucket.options)
    with Loader(pipeline, memory=2**21) as loader:
        first = list(itertools.islice(loader, 30_000))
        state = save_state(loader)
    assert first + resume_epoch(pipeline, state) == lines
    assert bucket.options["secret"] not in json.dumps(state)


def test_s3_parquet_yields_all_rows(bucket):
    table = pa.table({"x": np.arange(300_000)})
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=50_000)
    bucket.put_files({"a.parquet": file.getvalue()})
    batches = run_epoch(st.parquet(bucket.url, storage_options=bucket.options) | st.batch(1000))
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), table["x"])


def test_s3_file_modified_during_read_raises(bucket):
    bucket.put_files({"a.txt": encode_lines(["a" * 99] * 100_000)})
    listing = list_files(bucket.url, bucket.options)
    before = listing.read_versions()
    with Loader(st.lines(bucket.url, storage_options=bucket.options), memory=2**20) as loader:
        iterator = iter(loader)
        next(iterator)
        bucket.put_files({"a.txt": encode_lines(["b" * 99] * 100_000)})
        lines, error = read_until_error(iterator)
    assert set(lines) == {"a" * 99}
    assert "changed while it was being read" in str(error)
    assert listing.read_versions() != before


def test_s3_wrong_secret_raises_without_exposing_it(bucket):
    bucket.put_files({"a.txt": b"a\n"})
    options = bucket.options | {"secret": "not-the-secret"}
    for pattern in (f"{bucket.url}/a.txt", f"{bucket.url}/*.txt"):
        with pytest.raises(PermissionError, match=bucket.url) as caught:
            st.lines(pattern, storage_options=options)
        assert options["secret"] not in "".join(traceback.format_exception(caught.value))


def test_s3_image_folder_matches_local_directory(bucket, tmp_path):
    rng = np.random.default_rng(0)
    for n in range(12):
        path = tmp_path / ("cat", "sea lion")[n % 2] / f"{n}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (20, 30, 3), np.uint8)).save(path)
    bucket.put_files(
        {f"train/{path.relative_to(tmp_path)}": path.read_bytes() for path in tmp_path.glob("*/*")}
    )
    later_stages = st.shuffle() | st.decode_image(8, crop="random") | st.batch(5)
    remote = st.image_folder(f"{bucket.url}/train", storage_options=bucket.options)
    assert remote.classes == ["cat", "sea lion"]
    assert to_builtin(run_epoch(remote | later_stages, seed=1)) == to_builtin(
        run_epoch(st.image_folder(tmp_path) | later_stages, seed=1)
    )


def test_s3_compat_installed_s3fs_has_private_names(s3_options):
    async def check_client_owner():
        filesystem = S3FileSystem(asynchronous=True, skip_instance_cache=True, **s3_options)
        await filesystem.set_session()
        client_owner = _compat.get_s3_client_owner(filesystem)
        assert client_owner is not None
        await client_owner.__aexit__(None, None, None)

    _compat.validate_s3_class(S3FileSystem)
    asyncio.run(check_client_owner())
