"""Which executor runs each stage, and which state its workers receive."""

import os
import threading
import time

import numpy as np
import pytest

import stages as st
from pipeline import Loader, stage
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin
from tests.support.samples import Dataset, get_pid_and_thread_id, identity, inject_fault, make_large_row

PROCESS_PIPELINE = st.source(range(4)) | st.map(identity, executor="process")


@stage
async def pass_through(samples):
    async for sample in samples:
        yield sample


async def identity_async(sample):
    return sample


@pytest.mark.parametrize(
    ("upstream", "is_inherited"),
    [
        (st.source(range(4), executor="process") | st.shuffle() | st.skip(1) | st.take(2), True),
        (PROCESS_PIPELINE | st.filter(bool) | st.skip(1), True),
        (PROCESS_PIPELINE | st.map(identity, executor="inline"), False),
        (PROCESS_PIPELINE | st.batch(2), False),
        (PROCESS_PIPELINE | st.shuffle(2), False),
        (PROCESS_PIPELINE | st.prefetch(2), False),
        (PROCESS_PIPELINE | pass_through(), False),
        (PROCESS_PIPELINE | st.map(identity_async), False),
        (st.interleave(PROCESS_PIPELINE, PROCESS_PIPELINE), False),
    ],
    ids=["order", "filter", "inline", "batch", "buffer", "prefetch", "user's stage", "async def", "merge"],
)
def test_executor_is_inherited_until_stage_boundary(upstream, is_inherited):
    pids = run_epoch(upstream | st.map(lambda _: os.getpid()), workers=1)
    assert {pid != os.getpid() for pid in pids} == {is_inherited}


def test_executor_is_inherited_by_collate_but_not_by_source():
    pipeline = st.source(Dataset(2, lambda _: os.getpid())) | st.map(identity, executor="process")
    ((source_pids, collate_pid),) = run_epoch(
        pipeline | st.batch(2, collate=lambda rows: (rows, os.getpid())), workers=1
    )
    assert source_pids == [os.getpid()] * 2
    assert collate_pid != os.getpid()


def test_inline_executor_uses_one_thread_of_consumer_process():
    pipeline = st.source(Dataset(200, lambda _: [get_pid_and_thread_id()]))
    for boundary in (st.shuffle(4), st.prefetch(2)):
        pipeline |= boundary | st.map(lambda ids: [*ids, get_pid_and_thread_id()], concurrency=4)
    for stage_ids in zip(*run_epoch(pipeline), strict=True):
        assert [pid for pid, _ in set(stage_ids)] == [os.getpid()]


def test_process_executor_with_zero_workers_runs_inline():
    ids = run_epoch(PROCESS_PIPELINE | st.map(get_pid_and_thread_id), workers=0)
    assert {pid for pid, _ in ids} == {os.getpid()}


def test_thread_executor_with_concurrency_runs_calls_in_parallel():
    barrier = threading.Barrier(3, timeout=5)

    def wait_at_barrier(_):
        barrier.wait()
        return get_pid_and_thread_id()

    barrier_map = st.map(wait_at_barrier, executor="thread", concurrency=3)
    assert len(set(run_epoch(st.source(range(3)) | barrier_map))) == 3


def test_thread_executor_never_exceeds_concurrency(executors):
    for executor in ("thread", executors["ThreadPoolExecutor"]):
        semaphore = threading.Semaphore(2)

        def hold_semaphore(_, semaphore=semaphore):
            assert semaphore.acquire(blocking=False)
            time.sleep(0.002)
            semaphore.release()

        pipeline = st.source(range(30)) | st.map(hold_semaphore, executor=executor, concurrency=2)
        assert run_epoch(pipeline) == [None] * 30


def test_unordered_map_with_slow_sample_delivers_others_first():
    release = threading.Event()
    slow_map = st.map(
        inject_fault({0}, lambda: release.wait(5)), executor="thread", concurrency=2, ordered=False
    )
    samples = []
    with Loader(st.source(range(6)) | slow_map) as loader:
        for sample in loader:
            samples.append(sample)
            release.set()
    assert samples[0] != 0
    assert sorted(samples) == list(range(6))


def test_per_worker_factory_over_epochs_runs_once_per_worker(tmp_path):
    def make_scaler(directory, scale):
        (directory / str(os.getpid())).touch(exist_ok=False)
        lock = threading.Lock()  # makes the returned function unpicklable

        def scale_sample(sample):
            with lock:
                time.sleep(0.01)
            return sample * scale, os.getpid()

        return scale_sample

    pipeline = st.source(range(20)) | st.map(st.per_worker(make_scaler, tmp_path, 3), executor="process")
    assert list(tmp_path.iterdir()) == []
    values, pids = zip(*np.concatenate(run_epochs(pipeline, 3, workers=2)).tolist(), strict=True)
    assert list(values) == list(range(0, 60, 3)) * 3
    assert {int(path.name) for path in tmp_path.iterdir()} == set(pids)
    assert len(set(pids) - {os.getpid()}) == 2


def test_per_worker_dataset_on_each_executor_gives_all_samples(executor):
    def open_dataset(count):
        lock = threading.Lock()  # makes the dataset unpicklable

        def square_index(index):
            with lock:
                return index * index

        return Dataset(count, square_index)

    pipeline = st.source(st.per_worker(open_dataset, 6), executor=executor) | st.shuffle()
    assert sorted(run_epoch(pipeline, workers=2)) == [0, 1, 4, 9, 16, 25]


def test_per_worker_factory_error_raises_stage_error():
    _, error = run_until_error(PROCESS_PIPELINE | st.map(st.per_worker(lambda: 1 / 0)), workers=1)
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_iterable_source_on_process_executor_runs_once_in_one_worker():
    source = st.source(lambda: ((i, os.getpid()) for i in range(3000)), executor="process")
    numbers, pids = zip(*run_epoch(source, workers=2), strict=True)
    assert list(numbers) == list(range(3000))
    assert len(set(pids) - {os.getpid()}) == len(set(pids)) == 1


def test_closure_modified_after_first_iteration_changes_in_workers():
    settings = {"scale": 1}
    loader = Loader(PROCESS_PIPELINE | st.map(lambda x: x * settings["scale"]), workers=1)
    for scale in (2, 3):
        settings["scale"] = scale
        assert list(loader) == [0, scale, 2 * scale, 3 * scale]


@pytest.mark.parametrize("indexed", [True, False])
def test_set_epoch_on_each_executor_reaches_every_source_copy(executor, indexed):
    class EpochAware:
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

    class IndexedDataset(EpochAware):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return self.epoch

    class StreamDataset(EpochAware):
        def __iter__(self):
            return (self.epoch for _ in range(40))

    with Loader(
        st.source(IndexedDataset() if indexed else StreamDataset(), executor=executor), workers=2
    ) as loader:
        first = list(loader)
        second = list(loader)
        loader.set_epoch(7)
        assert [first, second, list(loader)] == [[0] * 40, [1] * 40, [7] * 40]


def test_unpicklable_attribute_is_named_in_error():
    data = Dataset(4, int)
    data.connection = threading.Lock()
    _, error = run_until_error(st.source(data, executor="process"), workers=1)
    assert "connection" in str(error)
    assert "per_worker" in str(error)


def test_arrays_with_unusual_layout_or_dtype_survive_worker_round_trip():
    grid = np.arange(60_000).reshape(200, 300)
    arrays = [grid.T, grid[::-2, 1::3], grid.astype(">f4"), grid.astype("M8[s]"), grid.astype("U5"), grid[:0]]
    arrays += [np.array(3), grid.view([("a", "i4"), ("b", "i4")]), np.array([{}, "x"]), make_large_row(1) > 0]
    arrays += [np.broadcast_to(grid[0], (200, 300)), np.ma.masked_less(grid, 5)]
    received = run_epoch(st.source(arrays) | st.map(identity, executor="process"), workers=1)
    assert [(type(a), a.dtype, a.shape) for a in received] == [(type(a), a.dtype, a.shape) for a in arrays]
    assert to_builtin(received) == to_builtin(arrays)


def test_loaders_running_concurrently_give_equal_batches():
    pipeline = st.source(range(30)) | st.shuffle() | st.map(make_large_row, executor="process") | st.batch(4)
    with Loader(pipeline, workers=1) as first_loader, Loader(pipeline, workers=2) as second_loader:
        assert [(a == b).all() for a, b in zip(first_loader, second_loader, strict=True)] == [True] * 8
