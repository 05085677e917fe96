"""A disk cache of release 0.1.0 is rebuilt if a built-in stage now gives other samples."""

import json
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stages as st
from pipeline import StageError
from stages.image.normalize import _NormalizeOp
from tests.support.execution import run_epoch


def remove_manifest(index_path):
    """Rewrite a segment's index as release 0.1.0 wrote it."""
    with np.load(index_path) as arrays:
        metadata = json.loads(arrays["about"].item())
        rows = arrays["rows"]
    released_metadata = {key: metadata[key] for key in ("format", "size", "crc32", "time", "classes")}
    with index_path.open("wb") as file:
        np.savez(file, about=json.dumps(released_metadata), rows=rows)


@pytest.mark.parametrize(
    ("file_name", "mode", "is_listed", "is_rebuilt"),
    [
        ("a.jpg", "RGB", True, False),
        ("a.png", "RGB", True, False),
        ("a.png", "RGBA", True, True),
        ("a.png", "I;16", True, True),
        ("a.png", "RGBA", False, True),
    ],
)
def test_disk_cache_without_manifest_is_rebuilt_once_if_pixels_may_differ(
    file_name, mode, is_listed, is_rebuilt, tmp_path
):
    path = tmp_path / file_name
    Image.new(mode, (4, 4)).save(path)
    source = st.files(path) if is_listed else st.source([path.read_bytes()])
    assert_rebuilt(source | st.decode_image(executor="inline"), tmp_path, is_rebuilt)


@pytest.mark.parametrize(("scores", "is_rebuilt"), [("4.5 3.0", False), ("4 3", False), ("4.5 3", True)])
def test_disk_cache_without_manifest_is_rebuilt_once_if_json_integers_become_floats(
    scores, is_rebuilt, tmp_path
):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"score": {score}}}\n' for score in scores.split()))
    assert_rebuilt(st.jsonl(path), tmp_path, is_rebuilt)


@pytest.mark.parametrize("is_int96", [False, True])
def test_disk_cache_without_manifest_is_rebuilt_once_if_parquet_has_int96(is_int96, tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"time": [datetime(2020, 1, 1)]})
    pq.write_table(table, path, use_deprecated_int96_timestamps=is_int96, store_schema=False)
    assert_rebuilt(st.parquet(path), tmp_path, is_int96)


@pytest.mark.parametrize(
    ("content", "is_rebuilt"), [(b"a\r\nb\r\n", False), (b"a\rb\r", False), (b"a\rb\n", True)]
)
def test_disk_cache_without_manifest_is_rebuilt_once_if_line_has_lone_cr(content, is_rebuilt, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(content)
    assert_rebuilt(st.lines(path), tmp_path, is_rebuilt)


@pytest.mark.parametrize(("cell", "is_rebuilt"), [('"x"', False), ('"x\ny"', True)])
def test_disk_cache_without_manifest_is_rebuilt_once_if_tsv_cell_spans_lines(cell, is_rebuilt, tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text(f"a\tb\n{cell}\t1\n")
    assert_rebuilt(st.csv(path, delimiter="\t"), tmp_path, is_rebuilt)


@pytest.mark.parametrize("is_skip_first", [False, True])
def test_disk_cache_without_manifest_is_rebuilt_once_if_skip_precedes_shard(is_skip_first, tmp_path):
    skip = st.map(abs, on_error="skip", max_failures=1)
    stages = skip | st.shard(0, 2) if is_skip_first else st.shard(0, 2) | skip
    assert_rebuilt(st.source(range(4)) | stages, tmp_path, is_skip_first)


def test_disk_cache_without_manifest_is_rebuilt_once_if_zip_input_skips(tmp_path):
    numbers = st.source(range(4))
    skip = st.map(abs, on_error="skip", max_failures=1)
    assert_rebuilt(st.zip(numbers | skip, numbers), tmp_path, is_rebuilt=True)


LENGTH_STAGES = [st.batch(2, pad=0, lengths=True), st.bucket(len, [9], size=2, pad=0, lengths=True)]


@pytest.mark.parametrize(
    ("stage", "shapes"),
    [*((stage, [(2, 3), (5, 3)]) for stage in LENGTH_STAGES), (st.normalize(0.5, 0.5), [(8, 8, 3)])],
)
def test_disk_cache_without_manifest_with_valid_axes_is_adopted(stage, shapes, tmp_path):
    assert_rebuilt(st.source([np.ones(shape) for shape in shapes]) | stage, tmp_path, is_rebuilt=False)


@pytest.mark.parametrize(
    ("stage", "shapes"),
    [*((stage, [(3, 2), (3, 5)]) for stage in LENGTH_STAGES), (st.normalize(0.5, 0.5), [(3, 8, 8)])],
)
def test_disk_cache_without_manifest_with_invalid_axes_raises(stage, shapes, tmp_path, monkeypatch):
    pipeline = st.source([np.ones(shape) for shape in shapes]) | stage | st.cache(tmp_path)
    with monkeypatch.context() as patch:  # release 0.1.0 lacks these checks
        patch.setattr("stages.collation.padding.Padder._get_length_axis", lambda *_: 0)
        patch.setattr(_NormalizeOp, "_has_channels_last", lambda *_: True)
        run_epoch(pipeline, workers=0)
    for index_path in tmp_path.glob("*/*.index"):
        remove_manifest(index_path)
    with pytest.raises(StageError, match=r"length_axis|HWC"):
        run_epoch(pipeline, workers=0)


def assert_rebuilt(upstream, tmp_path, is_rebuilt):
    pipeline = upstream | st.cache(tmp_path / "cache")

    def fill_cache():
        run_epoch(pipeline)
        (index_path,) = tmp_path.glob("cache/*/*.index")
        return index_path

    released_index_path = fill_cache()
    remove_manifest(released_index_path)
    index_path = fill_cache()
    assert (index_path != released_index_path) == is_rebuilt
    assert fill_cache() == index_path
