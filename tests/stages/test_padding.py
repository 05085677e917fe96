"""Samples of unequal length or arrival time: `batch(pad=, lengths=, max_wait=)`, `bucket` and `pack`."""

import threading
import time

import anyio
import numpy as np
import pytest

import stages as st
from pipeline import Loader, PriorityQueue
from tests.support.catalog import pack_tokens
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.samples import LARGE_ROW_LENGTH, identity

SHORT = np.array([1], "int16")
LONG = np.array([2, 3], "int16")
LENGTHS = np.array([1, 2])
LABELS = np.array([7, 8])


def make_padded_batch(pad):
    return np.array([[1, pad], [2, 3]], "int16")


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        ([SHORT, LONG], {"pad": -1}, make_padded_batch(-1)),
        ([[1], [], [2, 3]], {"pad": 0}, np.array([[1, 0], [0, 0], [2, 3]])),
        ([np.ones((1, 2)), np.ones((2, 1))], {"pad": 0}, np.array([[[1.0, 1], [0, 0]], [[1, 0], [1, 0]]])),
        ([SHORT, LONG], {"pad": 0, "lengths": True}, (make_padded_batch(0), LENGTHS)),
        ([LONG, LONG], {"pad": 0, "lengths": True}, (np.array([LONG, LONG]), np.array([2, 2]))),
        (
            [(SHORT, 7, SHORT), (LONG, 8, LONG)],
            {"pad": 0, "lengths": True},
            (make_padded_batch(0), LABELS, make_padded_batch(0), LENGTHS, LENGTHS),
        ),
        (
            [{"x": SHORT, "y": 7, "text": "a"}, {"x": LONG, "y": 8, "text": "bc"}],
            {"pad": 0, "lengths": True},
            {"x": make_padded_batch(0), "y": LABELS, "text": ["a", "bc"], "x_lengths": LENGTHS},
        ),
        (
            [{"x": SHORT, "y": SHORT, "z": LONG}, {"x": LONG, "y": LONG, "z": LONG}],
            {"pad": {"x": 0, "y": -100}, "lengths": True},
            {
                "x": make_padded_batch(0),
                "y": make_padded_batch(-100),
                "z": np.array([LONG, LONG]),
                "x_lengths": LENGTHS,
                "y_lengths": LENGTHS,
            },
        ),
    ],
)
@pytest.mark.parametrize(
    "upstream_stage", [st.map(identity), st.filter(lambda _: True)], ids=["whole", "regrouped"]
)
def test_batch_pad_and_lengths_give_expected_fields(samples, options, expected, upstream_stage):
    (batch,) = run_epoch(st.source(samples) | upstream_stage | st.batch(3, **options))
    if isinstance(expected, dict):
        batch = sorted(batch.items())
        expected = sorted(expected.items())
    assert repr(batch) == repr(expected)


def test_batch_padding_in_reused_slab_overwrites_stale_data():
    def build_pipeline(executor_name):
        rows = st.map(lambda i: np.full(LARGE_ROW_LENGTH + i * 37 % 101, i), executor=executor_name)
        return st.source(range(80)) | rows | st.batch(2, pad=-1) | st.map(np.sum)

    assert run_epoch(build_pipeline("process"), workers=1) == run_epoch(build_pipeline("inline"))


@pytest.mark.parametrize(
    ("mismatched_value", "options"),
    [
        (LONG, {"pad": 0.5}),
        (LONG, {"pad": 2**20}),
        (LONG, {"pad": {"other": 0}}),
        (LONG[None], {"pad": 0}),
        (LONG.astype("float32"), {"pad": 0}),
    ],
    ids=["fraction", "overflow", "field without pad", "rank", "dtype"],
)
def test_batch_unpaddable_field_raises_with_name(mismatched_value, options):
    batches, error = run_until_error(
        st.source([{"ids": x, "other": SHORT} for x in (SHORT, mismatched_value)]) | st.batch(2, **options)
    )
    assert batches == []
    assert "ids" in str(error)


@pytest.mark.parametrize(
    ("options", "field_name"), [({"pad": {"typo": 0}}, "typo"), ({"pad": 0, "lengths": True}, "x_lengths")]
)
def test_batch_unknown_pad_field_or_lengths_collision_raises(options, field_name):
    assert field_name in str(
        run_until_error(st.source([{"x": LONG, "x_lengths": 5}]) | st.batch(1, **options))[1]
    )


def test_batch_max_wait_yields_partial_but_never_empty_batch(run_async):
    async def main():
        queue = PriorityQueue(10)
        await queue.put_many(range(6), range(6))
        with anyio.fail_after(10):
            async with Loader(st.source(queue) | st.batch(4, max_wait=0.05)) as loader:
                batches = aiter(loader)
                actual = [await anext(batches), await anext(batches)]
                await anyio.sleep(0.07)
                await queue.put(6, 6)
                actual.append(await anext(batches))
                queue.close()
                return actual + [batch async for batch in batches]

    assert to_builtin(run_async(main)) == [[0, 1, 2, 3], [4, 5], [6]]


def test_batch_max_wait_starts_at_first_sample():
    done = threading.Event()

    def generate_slowly():
        for number in range(1000):
            if done.wait(0.005):
                return
            yield number

    with Loader(st.source(generate_slowly) | st.batch(1000, max_wait=0.05)) as loader:
        size = len(next(iter(loader)))
        done.set()
    assert size < 500


def test_batch_max_wait_fills_batches_and_flushes_at_end_of_input():
    def generate_slowly():
        for number in range(7):
            time.sleep(0.002)
            yield number

    slow_source = st.source(generate_slowly)
    assert to_builtin(run_epoch(slow_source | st.batch(3, max_wait=1000))) == [[0, 1, 2], [3, 4, 5], [6]]


def make_row_source(*lengths):
    return st.source([np.full(length, number, "int16") for number, length in enumerate(lengths, 1)])


def test_bucket_boundaries_are_inclusive_and_partial_batches_come_last():
    batches = run_epoch(make_row_source(1, 3, 4, 5, 2, 9, 3, 2) | st.bucket(len, [2, 4], size=2, pad=-1))
    assert [batch[:, 0].tolist() for batch in batches[:3]] == [[2, 3], [1, 5], [4, 6]]
    assert sorted(to_builtin(batches[3:])) == [[[7, 7, 7]], [[8, 8]]]
    assert repr(batches[1]) == repr(np.array([[1, -1], [5, 5]], "int16"))


@pytest.mark.parametrize("size", [None, 5])
def test_bucket_max_tokens_bounds_padded_batch_size(size):
    lengths = np.random.default_rng(0).integers(1, 40, 300)
    batches = run_epoch(make_row_source(*lengths) | st.bucket(len, [5, 20], size=size, max_tokens=64))
    assert sorted(x for batch in batches for x in batch[:, 0]) == list(range(1, 301))
    for batch in batches:
        row_lengths = lengths[batch[:, 0] - 1]
        assert batch.shape[1] == row_lengths.max()
        assert batch.size <= 64
        assert len(batch) <= (size or 64)
        assert len(set(np.digitize(row_lengths, [5, 20], right=True))) == 1
    full_batches = run_epoch(make_row_source(*[4] * 20) | st.bucket(len, [4], size=size, max_tokens=32))
    assert [len(batch) for batch in full_batches] == ([5] * 4 if size else [8, 8, 4])


def test_bucket_dict_samples_pads_named_fields():
    samples = st.source([{"x": SHORT, "y": 7}, {"x": LONG, "y": 8}])
    actual = run_epoch(samples | st.bucket(lambda sample: len(sample["x"]), [9], size=2, pad={"x": 5}))
    assert repr(actual) == repr([{"x": make_padded_batch(5), "y": LABELS}])


def test_pack_default_split_fills_rows_with_segments_and_positions():
    actual = run_epoch(make_row_source(3, 0, 6, 2) | st.pack(4, pad=-1))
    assert [to_builtin(row["tokens"]) for row in actual] == [[1, 1, 1, 3], [3, 3, 3, 3], [3, 4, 4, -1]]
    assert [to_builtin(row["segment_ids"]) for row in actual] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 2, 0]]
    assert [to_builtin(row["positions"]) for row in actual] == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 1, 0]]
    assert {name: row.dtype for name, row in actual[2].items()} == {
        "tokens": "int16",
        "segment_ids": "int32",
        "positions": "int32",
    }


@pytest.mark.parametrize("length", [1, 7, 64])
def test_pack_list_samples_across_chunks_match_reference(length):
    samples = [list(range(n)) for n in np.random.default_rng(length).integers(0, 9, 600)]
    actual = run_epoch(st.source(samples) | st.pack(length))
    assert to_builtin(actual) == to_builtin(list(pack_tokens(samples, length)))
    assert {row["tokens"].dtype.name for row in actual} == {"int64"}


def test_pack_without_split_keeps_samples_contiguous():
    actual = run_epoch(make_row_source(3, 2, 2, 4, 1) | st.pack(4, split=False))
    assert [to_builtin(row["tokens"]) for row in actual] == [
        [1, 1, 1, 0],
        [2, 2, 3, 3],
        [4, 4, 4, 4],
        [5, 0, 0, 0],
    ]
    assert [to_builtin(row["segment_ids"]) for row in actual] == [
        [1, 1, 1, 0],
        [1, 1, 2, 2],
        [1, 1, 1, 1],
        [1, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("buffering_stage", "invalid_sample"),
    [
        (st.pack(4, split=False), np.ones(5, "int16")),
        (st.pack(4), np.ones((2, 2), "int16")),
        (st.pack(4), np.array([0.5])),
        (st.pack(4), np.array([2**40])),
        (st.pack(4), "text"),
        (st.pack(4), None),
        (st.bucket(len, [2], size=2), None),
        (st.bucket(len, [2], size=2), np.ones((2, 2), "int16")),
        (st.bucket(len, [2], max_tokens=4), np.ones(5, "int16")),
    ],
)
def test_pack_and_bucket_invalid_sample_raises_with_index(buffering_stage, invalid_sample):
    items, error = run_until_error(st.source([LONG] * 5 + [invalid_sample, LONG]) | buffering_stage)
    assert (len(items), error.where) == (2, "sample 5")


def test_pack_pad_outside_dtype_range_raises():
    assert "pad" in str(run_until_error(st.source([np.ones(1, "uint16")]) | st.pack(2, pad=-1))[1])


@pytest.mark.parametrize("buffering_stage", [st.pack(2), st.bucket(len, [1], size=1)], ids=repr)
def test_pack_and_bucket_mutated_output_leaves_source_unchanged(buffering_stage):
    data = [np.ones(2, int), np.ones(4, int)]
    for item in run_epoch(st.source(data) | buffering_stage):
        for array in item.values() if isinstance(item, dict) else [item]:
            assert array.max() <= 1
            array[:] = 9
    assert to_builtin(data) == [[1] * 2, [1] * 4]
