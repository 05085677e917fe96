"""Values keep their meaning through sources and batches: containers, lengths, layouts, frames and nulls."""

import json
from collections import OrderedDict, UserDict, deque
from collections.abc import MutableMapping

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin
from tests.support.samples import identity

LARGE_ID = 2**53 + 1


class AttributeDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class WrappedDict(MutableMapping):
    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, key):
        return self._fields[key]

    def __setitem__(self, key, value):
        self._fields[key] = value

    def __delitem__(self, key):
        del self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


MAPPING_TYPES = [UserDict, OrderedDict, AttributeDict, WrappedDict]


@pytest.mark.parametrize("mapping_type", MAPPING_TYPES)
def test_batch_mapping_with_refilled_array_keeps_values_and_type(mapping_type):
    buffer = np.zeros(1, int)

    def refill_buffer(number):
        buffer[0] = number
        return mapping_type(x=buffer)

    (batch,) = run_epoch(st.source(range(4)) | st.map(refill_buffer) | st.batch(4))
    assert type(batch) is mapping_type
    assert batch["x"].tolist() == [[0], [1], [2], [3]]
    assert getattr(batch, "x", batch["x"]) is batch["x"]


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_map_mutating_containers_leaves_source_unchanged(executor):
    def increment_field(sample):
        key = 0 if isinstance(sample, deque) else "x"
        sample[key] += 1
        return sample[key]

    samples = [deque([0]), *(mapping_type(x=0) for mapping_type in MAPPING_TYPES)]
    pipeline = st.source(samples) | st.map(increment_field, executor=executor)
    assert run_epochs(pipeline, 2, workers=1) == [[1] * len(samples)] * 2


SPECTROGRAMS = [{"audio": np.ones((4, length)), "tokens": [7] * (length // 2)} for length in (2, 5, 9)]
BATCH_STAGES = {
    "batch": lambda **options: st.batch(3, pad=0, lengths=True, **options),
    "bucket": lambda **options: st.bucket(len, [], size=3, lengths=True, **options),
}


@pytest.mark.parametrize("name", BATCH_STAGES)
def test_lengths_with_padded_second_axis_raises_naming_length_axis(name):
    _, error = run_until_error(st.source(SPECTROGRAMS) | BATCH_STAGES[name]())
    assert "length_axis=" in str(error)
    assert "audio" in str(error)


@pytest.mark.parametrize("name", BATCH_STAGES)
@pytest.mark.parametrize("length_axis", [1, -1, {"audio": 1}])
def test_lengths_with_length_axis_measure_that_axis(name, length_axis):
    (batch,) = run_epoch(st.source(SPECTROGRAMS) | BATCH_STAGES[name](length_axis=length_axis))
    assert batch["audio"].shape == (3, 4, 9)
    assert batch["audio_lengths"].tolist() == [2, 5, 9]
    assert batch["tokens_lengths"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"length_axis": 1}, ValueError, "lengths=True"),
        ({"lengths": True, "length_axis": "time"}, TypeError, "length_axis"),
        ({"lengths": True, "length_axis": 2}, ValueError, "out of range"),
        ({"lengths": True, "length_axis": {"audio": 1, "typo": 1}}, ValueError, "typo"),
    ],
)
def test_collate_invalid_length_axis_raises(options, error_type, message):
    with pytest.raises(error_type, match=message):
        st.collate(SPECTROGRAMS, pad=0, **options)


@pytest.mark.parametrize("name", BATCH_STAGES)
def test_disk_cache_with_other_length_axis_is_rebuilt(name, tmp_path):
    for length_axis, expected in [(0, [4, 4, 4]), (1, [2, 5, 9])]:
        pipeline = st.source(SPECTROGRAMS) | BATCH_STAGES[name](length_axis=length_axis) | st.cache(tmp_path)
        assert run_epoch(pipeline)[0]["audio_lengths"].tolist() == expected


@pytest.mark.parametrize(
    ("shape", "mean", "layout"),
    [
        ((3, 16, 12), 0.5, "CHW"),
        ((3, 16, 12), 0.5, "HWC"),
        ((3, 16, 12), [0.5] * 3, "CHW"),
        ((2, 1, 16, 12), 0.5, "CHW"),
        ((2, 13, 16, 16), 0.5, "CHW"),
        ((32, 16, 16), 0.5, "CHW"),
    ],
)
def test_normalize_without_trailing_channel_axis_raises_naming_layout(shape, mean, layout):
    _, error = run_until_error(st.source([np.zeros(shape, np.uint8)]) | st.normalize(mean, 0.5, layout))
    assert "HWC layout" in str(error)


@pytest.mark.parametrize(("shape", "mean"), [((16, 14, 13), 0.5), ((4, 5, 20), [0.5] * 20)])
def test_normalize_multispectral_image_moves_channels_first(shape, mean):
    (image,) = run_epoch(st.source([np.zeros(shape, np.uint8)]) | st.normalize(mean, 0.5))
    assert image.shape == (shape[2], *shape[:2])


@pytest.mark.parametrize("index", [[2, 1, 0], [5, 7, 9], [0, 0, 1], ["x", "y", "z"]])
def test_source_series_with_any_index_is_read_by_position(index):
    series = pd.Series([1, 2, 3], index, "int16")
    assert repr(run_epoch(st.source(series) | st.batch(3))) == repr([np.array([1, 2, 3], np.int16)])


@pytest.mark.parametrize("make_source", [st.source, st.arrays])
def test_series_with_missing_text_gives_none(make_source):
    series = pd.Series(["a", None, "c"]).iloc[::-1]
    assert run_epoch(make_source(series) | st.batch(3)) == [["c", None, "a"]]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_arrays_frame_with_mixed_dtypes_raises_and_its_columns_are_exact(make_frame):
    frame = make_frame({"id": [LARGE_ID], "score": [0.5]})
    with pytest.raises(TypeError, match=r"float64.*int64.*each column"):
        st.arrays(frame)
    columns = st.arrays(**{name: frame[name] for name in ("id", "score")})
    assert to_builtin(run_epoch(columns)) == [{"id": LARGE_ID, "score": 0.5}]
    assert to_builtin(run_epoch(st.arrays(make_frame({"a": [LARGE_ID], "b": [2]})))) == [[LARGE_ID, 2]]


@pytest.mark.parametrize("make_column", [lambda ids: pd.Series(ids, dtype="Int64"), pl.Series, pa.array])
def test_arrays_integer_column_with_nulls_raises(make_column):
    with pytest.raises(ValueError, match="integers and nulls"):
        st.arrays(id=make_column([LARGE_ID, None]))


@pytest.fixture(params=["list", "jsonl", "parquet", "parquet rows"])
def make_source(request, tmp_path):
    """Return a function that makes a source of rows, which `batch` receives as rows or as columns."""

    def write_source(rows):
        path = tmp_path / "rows"
        if request.param == "list":
            return st.source(rows)
        if request.param == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            return st.jsonl(path)
        pq.write_table(pa.Table.from_pylist(rows), path)
        if request.param == "parquet":
            return st.parquet(path)
        return st.parquet(path) | st.map(identity)

    return write_source


@pytest.mark.parametrize("value", ["text", ["a", "b"], None])
def test_batch_null_in_text_column_gives_none(make_source, value):
    values = [value, None, None, None, None, value]
    rows = [{"id": index, "text": text} for index, text in enumerate(values)]
    batches = run_epoch(make_source(rows) | st.batch(2))
    assert [batch["text"] for batch in batches] == [[value, None], [None, None], [None, value]]


def test_batch_null_in_numeric_column_raises_with_field_name(make_source):
    batches, error = run_until_error(make_source([{"age": age} for age in (1, 2, 3, None)]) | st.batch(2))
    assert len(batches) == 1
    assert "'age' is None" in str(error)


def test_batch_empty_list_among_nested_lists_has_length_zero(make_source):
    rows = [{"boxes": boxes} for boxes in ([], [[0.5, 1.5], [2.5, 3.5]], [[4.5, 5.5]])]
    (batch,) = run_epoch(make_source(rows) | st.batch(3, pad=0, lengths=True))
    assert batch["boxes"].tolist() == [[[0, 0], [0, 0]], [[0.5, 1.5], [2.5, 3.5]], [[4.5, 5.5], [0, 0]]]
    assert batch["boxes_lengths"].tolist() == [0, 2, 1]


def test_collate_array_of_empty_list_takes_dtype_and_rank_of_other_arrays():
    boxes, lengths = st.collate([np.array([]), np.ones((1, 2), np.int16)], pad=0, lengths=True)
    assert repr(boxes) == repr(np.array([[[0, 0]], [[1, 1]]], np.int16))
    assert lengths.tolist() == [0, 1]


@pytest.mark.parametrize("remaining_file", [None, ".gitkeep", "notes.txt"])
def test_image_folder_class_without_images_keeps_its_label(remaining_file, tmp_path):
    for name in ("ant", "bee", "cow", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir()
    for name in ("ant", "cow"):
        (tmp_path / name / "0.jpg").touch()
    if remaining_file:
        (tmp_path / "bee" / remaining_file).touch()
    images = st.image_folder(tmp_path)
    assert images.classes == ["ant", "bee", "cow"]
    assert [sample["label"] for sample in run_epoch(images)] == [0, 2]
    assert st.image_folder(tmp_path, classes=["ant", "cow"]).labels.tolist() == [0, 1]
