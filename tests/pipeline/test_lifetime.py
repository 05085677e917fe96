"""Read-ahead bounds, and resource cleanup when a loader stops."""

import itertools
import threading

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import wait_until, wait_until_stable
from tests.support.resources import (
    list_file_descriptors,
    list_mapped_slabs,
    list_open_resources,
    list_spawned_pids,
)
from tests.support.samples import CallRecorder, Dataset, get_first_value, make_large_row

ENDLESS_PIPELINE = (
    st.source(range(10**9)) | st.map(make_large_row, executor="process") | st.batch(4) | st.prefetch(2)
)


def test_loader_context_starts_workers_and_releases_all_resources():
    initial_resources = list_open_resources()
    initial_pids = list_spawned_pids()
    with Loader(ENDLESS_PIPELINE, workers=2) as loader:
        wait_until(lambda: list_spawned_pids() - initial_pids)
        next(iter(loader))
    assert list_open_resources() - initial_resources == set()


def test_loader_async_context_releases_all_resources(run_async):
    async def main():
        initial_resources = list_open_resources()
        async with Loader(ENDLESS_PIPELINE, workers=1) as loader:
            await anext(aiter(loader))
        return list_open_resources() - initial_resources

    assert run_async(main) == set()


@pytest.mark.parametrize(
    ("pipeline", "stride"),
    [(ENDLESS_PIPELINE, 4), (st.source(itertools.count) | st.map(abs, executor="thread"), 1)],
)
def test_loader_when_dropped_releases_all_resources(pipeline, stride):
    initial_resources = list_open_resources()
    samples = iter(Loader(pipeline, workers=1))
    first_values = [get_first_value(sample) for sample in itertools.islice(samples, 20)]
    assert first_values == list(range(0, 20 * stride, stride))
    assert list_open_resources() - initial_resources
    del samples
    wait_until(lambda: list_open_resources() <= initial_resources)


def test_loader_dropped_after_break_releases_all_resources(run_async):
    async def generate_numbers():
        for number in itertools.count():
            yield number

    async def main():
        async for batch in Loader(st.source(generate_numbers) | st.batch(2)):
            return batch.tolist()

    initial_resources = list_open_resources()
    assert run_async(main) == [0, 1]
    wait_until(lambda: list_open_resources() <= initial_resources)


def test_close_mid_epoch_closes_source_generator():
    closed = threading.Event()

    def generate_numbers():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    with Loader(st.source(generate_numbers)) as loader:
        next(iter(loader))
    assert closed.wait(5)


def test_descriptors_and_slabs_over_long_epoch_stay_bounded():
    with Loader(ENDLESS_PIPELINE, workers=2) as loader:
        batches = iter(loader)
        retained_batches = list(itertools.islice(batches, 20))
        early_descriptor_count = len(list_file_descriptors())
        retained_batches += itertools.islice(batches, 300)
        assert len(list_file_descriptors()) <= early_descriptor_count + 4
        assert len(list_mapped_slabs()) < 150
        assert [batch[0, -1] for batch in retained_batches] == list(range(0, 4 * 320, 4))


def test_slabs_with_retained_labels_are_reused():
    pipeline = (
        st.source(range(400)) | st.map(lambda i: (make_large_row(i), i), executor="process") | st.batch(2)
    )
    initial_slabs = list_mapped_slabs()
    with Loader(pipeline, workers=2) as loader:
        labels = [label for _, label in loader]
        assert len(list_mapped_slabs() - initial_slabs) < 30
    assert list_mapped_slabs() == initial_slabs
    assert np.concatenate(labels).tolist() == list(range(400))


def make_endless_source(source_kind, make_sample):
    if source_kind == "dataset":
        return st.source(Dataset(10**9, make_sample))
    return st.source(lambda: map(make_sample, itertools.count()))


def count_samples_read(step_count, pipeline, recorder, **options):
    with Loader(pipeline, **options) as loader:
        items = iter(loader)
        for _ in range(step_count):
            next(items)
        return wait_until_stable(lambda: len(recorder.seen))


@pytest.fixture(params=["dataset", "generator"])
def source_kind(request):
    return request.param


# Task sizes grow with the number of samples read so far, so the exact count depends on timing.
@pytest.mark.parametrize(
    ("downstream", "consumed_count", "max_count"),
    [
        (st.map(abs, executor="thread", concurrency=4) | st.batch(4), 12, 2000),
        (st.filter(bool) | st.shuffle(9), 12, 400),
    ],
    ids=["threads", "inline"],
)
def test_read_ahead_after_three_steps_is_bounded(source_kind, downstream, consumed_count, max_count):
    recorder = CallRecorder()
    assert (
        consumed_count
        < count_samples_read(3, make_endless_source(source_kind, recorder) | downstream, recorder)
        <= max_count
    )


@pytest.mark.parametrize(("downstream", "expected_count"), [(st.map(abs), 3), (st.batch(4), 12)])
def test_prefetch_zero_reads_only_on_demand(source_kind, downstream, expected_count):
    recorder = CallRecorder()
    assert (
        count_samples_read(
            3, make_endless_source(source_kind, recorder) | downstream | st.prefetch(0), recorder
        )
        == expected_count
    )


def test_prefetch_with_idle_consumer_fills_its_buffer(source_kind):
    recorder = CallRecorder()
    with Loader(
        make_endless_source(source_kind, int) | st.batch(4) | st.map(recorder) | st.prefetch(20)
    ) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: len(recorder.seen) >= 21)
        assert wait_until_stable(lambda: len(recorder.seen)) <= 2 * 21


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_read_ahead_with_memory_limit_is_capped(source_kind, executor):
    recorder = CallRecorder()
    mebibyte_samples = make_endless_source(source_kind, int) | st.map(
        lambda i: np.full(1 << 20, recorder(i) % 2, "uint8"), executor=executor
    )
    assert (
        count_samples_read(2, mebibyte_samples | st.batch(2) | st.prefetch(100), recorder, memory=16 << 20)
        <= 4 + 2 * 16
    )
