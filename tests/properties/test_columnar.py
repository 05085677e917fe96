"""Stages give the same batches and checkpoints for columns as for rows."""

import random
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader, StageError
from pipeline.extension import Chunk, Columns
from stages.collation.batch_columns import BatchColumns
from stages.formats.arrow.table import ArrowTable
from tests.support.execution import resume_epoch, run_epoch, save_state

ROW_COUNT = 40
STAGE_FACTORIES = [
    lambda rng: st.shuffle(rng.choice([1, 3, 16, 1000])),
    lambda rng: st.shuffle(rng.randint(2, 30)),
    lambda rng: st.take(rng.randint(25, 60)),
    lambda rng: st.skip(rng.randint(1, 5)),
    lambda rng: st.repeat(2),
]


def make_table(rng, first_id=0, has_null_numbers=False):
    def draw_column(draw_value, arrow_type, null_fraction=0.0):
        values = [None if rng.random() < null_fraction else draw_value() for _ in range(ROW_COUNT)]
        return pa.array(values, arrow_type)

    null_fraction = 0.1 if has_null_numbers else 0.0
    return pa.table(
        {
            "id": np.arange(first_id, first_id + ROW_COUNT),
            "score": draw_column(rng.random, pa.float32(), null_fraction),
            "text": draw_column(lambda: "x" * rng.randrange(5), pa.string(), 0.2),
            "count": draw_column(lambda: rng.randint(-9, 9), pa.int32(), null_fraction),
            "day": draw_column(lambda: rng.randrange(20_000), pa.date32()),
            "flag": draw_column(lambda: rng.random() < 0.5, pa.bool_(), null_fraction),
            "category": draw_column(lambda: rng.choice("abc"), pa.string(), 0.2).dictionary_encode(),
            "point": draw_column(lambda: [rng.random(), rng.random()], pa.list_(pa.float32(), 2)),
            "tokens": draw_column(
                lambda: rng.choices(range(99), k=rng.randint(1, 4)), pa.list_(pa.int16()), null_fraction
            ),
        }
    )


def write_source(path, table, row_group_size=7):
    pq.write_table(table, path, row_group_size=row_group_size)
    return st.parquet(str(path))


@contextmanager
def force_rows():
    """Convert the columns of every chunk to rows. An added `map` would change stage ids, and with them seeds."""
    initialize_chunk = Chunk.__init__

    def initialize_with_rows(chunk, *arguments, **keywords):
        initialize_chunk(chunk, *arguments, **keywords)
        if isinstance(chunk.items, Columns):
            chunk.items = list(chunk.items)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Chunk, "__init__", initialize_with_rows)
        yield


def assert_matches_rows(pipeline):
    with force_rows():
        expected = run_epoch(pipeline, seed=1)
    assert describe_value(run_epoch(pipeline, seed=1)) == describe_value(expected)


def omit_marks(state):
    """Return `state` without the skip marks, which depend on how far a merge has read ahead."""
    return {key: value for key, value in state.items() if key not in ("marks", "checksum")}


def assert_resumes_at_every_step(pipeline, expected, expected_states):
    batches, states = run_with_states(pipeline)
    assert describe_value(batches) == describe_value(expected)
    assert list(map(omit_marks, states)) == list(map(omit_marks, expected_states))
    for batch_count, state in enumerate(states, 1):
        assert describe_value(resume_epoch(pipeline, state, seed=1)) == describe_value(expected[batch_count:])


def describe_value(value):
    """Return `value` in a form whose equality includes types, dtypes, shapes and the order of fields."""
    match value:
        case np.ndarray() | np.generic():
            return type(value), value.dtype, value.shape, value.tolist()
        case dict():
            return [(name, describe_value(field)) for name, field in value.items()]
        case list() | tuple():
            return type(value), list(map(describe_value, value))
    return type(value), value


def run_with_states(pipeline):
    items = []
    states = []
    with Loader(pipeline, seed=1) as loader:
        for item in loader:
            items.append(item)
            states.append(save_state(loader))
    return items, states


def forbid_rows(monkeypatch):
    def fail_iteration(columns):
        raise AssertionError(f"{type(columns).__name__} was converted to rows")

    monkeypatch.setattr(ArrowTable, "__iter__", fail_iteration)
    monkeypatch.setattr(BatchColumns, "__iter__", fail_iteration)


def draw_pipeline(rng, directory, has_null_numbers):
    sources = [
        write_source(
            directory / f"{index}.parquet",
            make_table(rng, index * ROW_COUNT, has_null_numbers),
            rng.randint(3, ROW_COUNT),
        )
        for index in range(2)
    ]
    combine_sources = rng.choice(
        [
            lambda first, second: first,
            st.chain,
            st.interleave,
            lambda *inputs: st.mix(inputs, [2, 1], stop="all"),
        ]
    )
    stages = [make_stage(rng) for make_stage in rng.sample(STAGE_FACTORIES, 3)]
    if rng.random() < 0.5:
        stages.insert(rng.randrange(4), st.shard(rng.randrange(2), 2, remainder="pad"))
    pipeline = combine_sources(*sources)
    for stage in stages:
        pipeline |= stage
    return pipeline


@pytest.mark.parametrize("seed", range(12))
def test_columns_random_stages_match_row_batches_without_making_rows(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    pipeline = draw_pipeline(rng, tmp_path, has_null_numbers=False)
    pipeline |= st.batch(rng.randint(12, 24), pad=-1, lengths=rng.random() < 0.5)
    with force_rows():
        expected, expected_states = run_with_states(pipeline)
    assert expected
    forbid_rows(monkeypatch)
    assert_resumes_at_every_step(pipeline, expected, expected_states)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 103))
def test_columns_random_stages_with_null_numbers_match_row_samples(seed, tmp_path):
    pipeline = draw_pipeline(random.Random(seed), tmp_path, has_null_numbers=True)
    pipeline |= st.batch(20, collate=list)
    with force_rows():
        expected, expected_states = run_with_states(pipeline)
    assert expected
    assert_resumes_at_every_step(pipeline, expected, expected_states)


def test_shuffle_thousands_of_rows_with_a_late_null_matches_rows(tmp_path):
    columns = {f"x{index}": np.arange(3000.0) + index for index in range(40)}
    columns["x0"] = pa.array(columns["x0"], mask=np.arange(3000) == 2000)
    source = write_source(tmp_path / "a.parquet", pa.table(columns), row_group_size=700)
    with force_rows():
        expected = run_epoch(source | st.shuffle(900), seed=1)
    assert run_epoch(source | st.shuffle(900), seed=1) == expected


@pytest.mark.parametrize(
    "second_column",
    [
        pa.array(range(ROW_COUNT), pa.int8()),
        pa.array(["x" * 5000] * ROW_COUNT),
        pa.array([[("key", 1)]] * ROW_COUNT, pa.map_(pa.string(), pa.int8())),
    ],
    ids=["other type", "large rows", "map"],
)
@pytest.mark.parametrize("step", [1, -1])
def test_shuffle_inputs_that_cannot_share_columns_match_rows(second_column, step, tmp_path):
    first = write_source(tmp_path / "a.parquet", pa.table({"x": list(map(str, range(ROW_COUNT)))}))
    second = write_source(tmp_path / "b.parquet", pa.table({"x": second_column}))
    source = st.chain(*[first, second][::step])
    assert_matches_rows(source | st.shuffle(9))


def test_row_log_many_inputs_holds_at_most_twice_the_buffer(tmp_path, monkeypatch):
    source = write_source(tmp_path / "a.parquet", make_table(random.Random(0)), row_group_size=4)
    logs = []
    make_row_log = ArrowTable.make_row_log

    def record_log(columns):
        logs.append(make_row_log(columns))
        return logs[-1]

    monkeypatch.setattr(ArrowTable, "make_row_log", record_log)
    assert len(run_epoch(source | st.repeat(5) | st.shuffle(10))) == 5 * ROW_COUNT
    assert 10 <= len(logs[0]) <= 20


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        ([[1], None, [2, 3]], {"pad": 0}),
        ([[1], [None], [2, 3]], {"pad": 0}),
        ([[1], [], [2, 3]], {"pad": 0.5}),
        ([[1], [], [2, 3]], {"pad": {"unknown": 0}}),
        ([[1], [], [2, 3]], {"pad": {"id": 0}}),
    ],
)
def test_batch_invalid_padded_column_raises_the_row_error(tokens, options, tmp_path):
    source = write_source(tmp_path / "a.parquet", pa.table({"id": [0, 1, 2], "tokens": tokens}))
    with force_rows(), pytest.raises(StageError) as row_error:
        run_epoch(source | st.batch(3, **options))
    with pytest.raises(StageError) as column_error:
        run_epoch(source | st.batch(3, **options))
    assert str(column_error.value) == str(row_error.value)


def test_batch_padded_column_with_empty_lists_matches_rows(tmp_path):
    source = write_source(tmp_path / "a.parquet", pa.table({"tokens": [[], [1.5], [], [], [2.5, 3.5]]}))
    assert_matches_rows(source | st.batch(2, pad=0, lengths=True))


@pytest.mark.parametrize(
    "make_sample",
    [
        lambda index: index,
        lambda index: (np.float32(index), str(index)),
        lambda index: {"image": np.full((2, 3), index, np.uint8), "flag": index % 3 == 0},
    ],
    ids=["number", "tuple", "dict"],
)
def test_unbatch_then_batch_matches_rows_without_making_rows(make_sample, monkeypatch):
    samples = list(map(make_sample, range(23)))
    pipeline = st.source(samples) | st.batch(6) | st.map(lambda batch: batch) | st.unbatch() | st.batch(4)
    with force_rows():
        expected, expected_states = run_with_states(pipeline)
    assert describe_value(expected) == describe_value(run_epoch(st.source(samples) | st.batch(4)))
    forbid_rows(monkeypatch)
    assert_resumes_at_every_step(pipeline, expected, expected_states)
