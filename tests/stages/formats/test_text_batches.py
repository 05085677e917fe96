"""Batches with long text, which becomes `str` objects only when a batch is delivered."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch
from tests.support.tabular import assert_resumes_at_every_step, to_strict_comparable

BATCH_SIZE = 32
ROWS = [
    {
        "id": index,
        "text": f"{index}é" * 4000,
        "tag": str(index),
        "data": b"\xff" * 4000 if index % 5 else None,
    }
    for index in range(250)
]
EXPECTED_BATCHES = [st.collate(ROWS[start : start + BATCH_SIZE]) for start in range(0, len(ROWS), BATCH_SIZE)]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=150)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_batch_long_text_equals_collated_rows(path, executor):
    batches = run_epoch(st.parquet(path, executor=executor) | st.batch(BATCH_SIZE))
    assert to_strict_comparable(batches) == to_strict_comparable(EXPECTED_BATCHES)


@pytest.mark.parametrize(
    "make_stage",
    [lambda: st.map(dict), lambda: st.map(dict, executor="process"), lambda: st.prefetch(3), st.cache],
    ids=["map", "process map", "prefetch", "cache"],
)
def test_batch_long_text_reaches_later_stage_as_lists(path, make_stage):
    with Loader(st.parquet(path) | st.batch(BATCH_SIZE) | make_stage()) as loader:
        for _ in range(2):
            assert to_strict_comparable(list(loader)) == to_strict_comparable(EXPECTED_BATCHES)


def test_batch_long_text_resumes_at_every_step(path):
    assert_resumes_at_every_step(st.parquet(path) | st.batch(BATCH_SIZE))


def test_loader_large_unbatched_columns_delivers_each_row_once(path):
    assert run_epoch(st.parquet(path)) == ROWS
