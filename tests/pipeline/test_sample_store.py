"""Samples that user code produces one at a time give the same batches whether or not they are stored by column."""

import asyncio
import weakref

import numpy as np
import pytest

import stages as st
from pipeline import Loader, stage
from pipeline.runtime.sample_store import SampleStore
from tests.support.execution import run_epoch, to_builtin

SAMPLE_COUNT = 2400
BATCH_SIZE = 50


def make_refilling_function(change):
    """Return a function that returns the same arrays for each index, and applies `change` from index 2000 on."""
    vector = np.zeros(3, np.float32)
    matrix = np.zeros((2, 2), np.int16)

    def make_sample(index):
        vector[...] = index
        matrix[...] = index
        sample = {"vector": vector, "pair": (matrix, index), "text": str(index)}
        if index >= 2000:
            return sample | change
        return sample

    return make_sample


def build_generator(make_sample):
    return st.source(lambda: map(make_sample, range(SAMPLE_COUNT)))


def build_async_generator(make_sample):
    async def generate_samples():
        for index in range(SAMPLE_COUNT):
            yield make_sample(index)

    return st.source(generate_samples)


def build_async_map(make_sample):
    async def load_sample(index):
        if index % 7 == 0:
            await asyncio.sleep(0)  # later calls finish first
        return make_sample(index)

    return st.source(range(SAMPLE_COUNT)) | st.map(load_sample, concurrency=4)


def build_generator_stage(make_sample):
    @stage
    async def load_samples(indices):
        async for index in indices:
            yield make_sample(index)

    return st.source(range(SAMPLE_COUNT)) | load_samples()


@pytest.mark.parametrize(
    "build_pipeline", [build_generator, build_async_generator, build_async_map, build_generator_stage]
)
@pytest.mark.parametrize(
    "change",
    [{}, {"vector": np.ones(4, np.float32)}, {"vector": np.full(3, 0.1)}, {"extra": 1}],
    ids=["uniform", "shape", "dtype", "field"],
)
def test_batch_of_refilled_arrays_matches_indexed_source(build_pipeline, change):
    make_sample = make_refilling_function(change)
    indexed = st.source(range(SAMPLE_COUNT)) | st.map(make_sample, executor="inline")
    expected = run_epoch(indexed | st.batch(BATCH_SIZE))
    actual = run_epoch(build_pipeline(make_sample) | st.batch(BATCH_SIZE))
    assert to_builtin(actual) == to_builtin(expected)
    assert [batch["vector"].dtype for batch in actual] == [batch["vector"].dtype for batch in expected]


def test_async_map_with_uncopyable_result_skips_only_that_sample():
    async def load_sample(index):
        return np.full(2, index), index, asyncio.sleep(0) if index == 2000 else -index

    pipeline = (
        st.source(range(SAMPLE_COUNT))
        | st.map(load_sample, on_error="skip", max_failures=1)
        | st.batch(BATCH_SIZE)
    )
    rows, indices, negated = map(np.concatenate, zip(*run_epoch(pipeline), strict=True))
    expected = [index for index in range(SAMPLE_COUNT) if index != 2000]
    assert rows[:, 0].tolist() == indices.tolist() == (-negated).tolist() == expected


def test_generator_source_resumed_within_block_yields_remaining_batches():
    pipeline = build_generator(make_refilling_function({})) | st.batch(BATCH_SIZE)
    with Loader(pipeline) as loader:
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        state = loader.state_dict()
        expected = list(batches)
    with Loader(pipeline) as loader:
        loader.load_state_dict(state)
        assert to_builtin(list(loader)) == to_builtin(expected)


def test_sample_store_after_pop_releases_objects_of_unfinished_block():
    class Connection:
        pass

    [batch_op] = st.batch(BATCH_SIZE).ops
    store = SampleStore(batch_op)
    for index in range(100):
        store.append(index)
    store.pop_samples(100)
    connection = Connection()
    reference = weakref.ref(connection)
    store.append((np.zeros(2), connection))
    del connection
    assert not isinstance(store.pop_samples(1), list)
    assert reference() is None
