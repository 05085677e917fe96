"""`len` after an endless stream, and the advice for a stage that needs random access."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader, PriorityQueue, stage

NUMBERS = st.source(range(7))
ENDLESS = NUMBERS | st.repeat()
ITERATED = st.source(lambda: iter(range(7)))


@stage
async def take_first(samples):
    yield await anext(samples)


@pytest.mark.parametrize(
    "pipeline",
    [
        ENDLESS | st.batch(8),
        ITERATED | st.repeat() | st.batch(8),
        NUMBERS | st.filter(bool) | st.repeat(),
        ENDLESS | st.filter(bool),
        ENDLESS | st.map(lambda number: 1 / number, on_error="skip", max_failures=10**6),
        ENDLESS | st.batch(2, max_wait=1) | st.unbatch(),
        ENDLESS | st.bucket(abs, [3, 9], 2),
        ENDLESS | st.map(lambda number: [number, 1]) | st.pack(4),
        st.mix([ENDLESS, ITERATED | st.repeat()], [1, 2]),
        st.mix([ENDLESS, ENDLESS], lambda count: [1, 2]),
        st.chain(ITERATED, ENDLESS),
    ],
    ids=repr,
)
def test_len_after_endless_stream_and_take_equals_item_count(pipeline):
    with Loader(pipeline | st.take(20)) as loader:
        assert len(loader) == sum(1 for _ in loader) == 20


@pytest.mark.parametrize(
    "pipeline",
    [ITERATED | st.repeat(2), ENDLESS | take_first(), st.mix([ENDLESS, NUMBERS], [1, 1])],
    ids=repr,
)
def test_len_after_stream_that_may_end_and_take_raises(pipeline):
    with Loader(pipeline | st.take(20)) as loader, pytest.raises(TypeError, match="depends on its samples"):
        len(loader)


def test_len_of_endless_stream_in_large_batches_raises():
    with (
        Loader(ENDLESS | st.batch(2048) | st.batch(2048)) as loader,
        pytest.raises(TypeError, match="endless"),
    ):
        len(loader)


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        (NUMBERS | st.filter(bool), "move it before that stage"),
        (ITERATED, r"give source\(\) a list"),
        (ITERATED | st.filter(bool), r"give source\(\) a list"),
        (st.source(PriorityQueue(1)), r"give source\(\) a list"),
        (st.source([1], on_error="skip", max_failures=1), 'pass on_error="replace" to the source'),
        (st.interleave(NUMBERS, NUMBERS), "apply it to the inputs of interleave"),
    ],
    ids=repr,
)
def test_stage_without_random_access_gives_advice_for_source(pipeline, expected):
    for next_stage in (st.shuffle(), st.select([0]), st.map(abs, on_error="replace", max_failures=1)):
        with pytest.raises(ValueError, match=expected):
            pipeline | next_stage
    with pytest.raises(ValueError, match=expected):
        st.split(pipeline, [0.5, 0.5])


def test_select_after_parquet_and_filter_advises_converting_files(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"no random access to .*a\.parquet.*Convert the files"):
        st.parquet(tmp_path / "a.parquet", index_directory=tmp_path) | st.filter(bool) | st.select([0])
