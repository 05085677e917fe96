"""Tables with enough columns to be stored as matrices give the same samples as their rows do."""

import pickle
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader, StageError
from stages.formats.arrow.matrix_table import MatrixTable, to_matrix_table
from stages.formats.arrow.table import ArrowTable
from stages.tables.record_batches import RecordBatches

ROW_COUNT = 1501
NUMBER_DTYPES = ["float32", "float32", "float32", "float64", "float16", "int8", "uint16", "int64"]


def make_table():
    rng = np.random.default_rng(0)
    ids = np.arange(ROW_COUNT)
    columns = {"id": ids, "text": pa.array(ids.astype(str)), "flag": ids % 2 == 0}
    for index, dtype in enumerate(NUMBER_DTYPES):
        values = (rng.random(ROW_COUNT) * 100).astype(dtype)
        columns[f"x{index}"] = pa.array(values, mask=rng.random(ROW_COUNT) < 0.2)
    columns["date"] = pa.array(ids.astype("datetime64[D]"))
    columns["time"] = pa.array(ids.astype("datetime64[us]"))
    return pa.table(columns)


@pytest.fixture
def source(tmp_path):
    pq.write_table(make_table(), tmp_path / "a.parquet", row_group_size=333)
    return st.parquet(tmp_path / "a.parquet")


def describe_outputs(pipeline):
    with np.printoptions(threshold=ROW_COUNT, floatmode="unique"):
        return list(map(repr, Loader(pipeline, seed=1)))


STAGE_LISTS = {
    "fill, filter, shuffle": lambda: [
        st.fill_null(0),
        st.filter(pc.field("x0") > 10),
        st.shuffle(200),
        st.batch(64),
    ],
    "shuffle, filter, fill": lambda: [
        st.shuffle(200),
        st.filter(pc.field("x0") > 10),
        st.fill_null(3),
        st.batch(64),
    ],
    "sparse filter": lambda: [st.fill_null(7), st.filter(pc.field("x1") > 90), st.batch(16)],
    "two filters": lambda: [
        st.fill_null(7),
        st.filter(pc.field("x1") > 9),
        st.filter(pc.field("flag")),
        st.batch(500),
    ],
    "partial fill": lambda: [st.fill_null({"x1": -1.5, "x5": -2}), st.shuffle(200), st.shuffle(50)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGE_LISTS)
def test_wide_table_columnar_stages_match_row_stages(name, source, monkeypatch):
    pipeline = source
    for stage in STAGE_LISTS[name]():
        pipeline |= stage
    outputs = describe_outputs(pipeline)
    monkeypatch.setattr("stages.tables.fill_null_op.FillNullOp._fill_columns", lambda self, samples: None)
    monkeypatch.setattr(ArrowTable, "make_row_log", lambda self: None)
    assert outputs
    assert outputs == describe_outputs(pipeline)


def test_wide_table_batch_fields_own_their_memory(source):
    for batch in Loader(source | st.fill_null(0) | st.shuffle(200) | st.batch(64)):
        owner = batch["x0"] if batch["x0"].base is None else batch["x0"].base
        assert owner.ndim == 1
        assert not np.shares_memory(owner, batch["x1"])


def test_wide_table_unrepresentable_fill_value_raises(source):
    with pytest.raises(StageError, match=r"can't represent the fill value 0\.5"):
        list(Loader(source | st.fill_null(0.5)))


@pytest.mark.parametrize("rows", [np.arange(3, 1400), np.arange(0, 1400, 7), np.arange(1400)[::-1]])
def test_matrix_table_take_and_slice_match_pyarrow(rows):
    table = pa.concat_tables([make_table().slice(5), make_table().slice(3, 10)])
    samples = ArrowTable(to_matrix_table(table)).take(rows)[3:150:2]
    expected = table.take(rows[3:150:2])
    assert isinstance(samples.get_stored_table(), MatrixTable)
    assert samples.to_table() == expected
    assert samples.select_columns(["x2", "text", "x0"]) == expected.select(["x2", "text", "x0"])
    assert pickle.loads(pickle.dumps(samples)).to_table() == expected


def test_table_with_high_fixed_cost_per_read_takes_few_reads(monkeypatch):
    row_counts = []
    read_rows = RecordBatches.read_rows

    def read_slowly(self, positions):
        row_counts.append(len(positions))
        time.sleep(0.01)  # exceeds a task's target duration, as the calls for hundreds of columns do
        return read_rows(self, positions)

    monkeypatch.setattr(RecordBatches, "read_rows", read_slowly)
    pipeline = st.table(make_table()) | st.shuffle() | st.filter(pc.field("id") < 100)
    assert sorted(row["id"] for row in Loader(pipeline)) == list(range(100))
    assert len(row_counts) < 30
