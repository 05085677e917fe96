"""Epochs that run on their segment's thread, without the engine's event loop."""

import itertools
import random
import threading

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, StageError
from pipeline.runtime import direct_epoch, stall_monitor
from tests.support.execution import (
    read_until_error,
    resume_epoch,
    run_epoch,
    save_state,
    to_builtin,
    wait_until,
    wait_until_stable,
)
from tests.support.samples import CallRecorder, Dataset, identity, inject_fault, raise_value_error


@pytest.fixture(autouse=True)
def _treat_all_samples_as_fast(monkeypatch):
    """Every epoch after the first is then direct, whatever the load on the machine."""
    monkeypatch.setattr(direct_epoch, "_MAX_SAMPLE_SECONDS", 60.0)


class EpochDataset(Dataset):
    """Records the name of the thread that starts each epoch."""

    def __init__(self, count, make=identity):
        super().__init__(count, make)
        self.thread_names = []

    def set_epoch(self, epoch):
        self.thread_names.append(threading.current_thread().name)


def test_later_epochs_run_on_the_thread_of_the_first_epochs_tasks():
    dataset = EpochDataset(10, lambda _: threading.get_ident())
    with Loader(st.source(dataset)) as loader:
        thread_ids = {thread_id for _ in range(4) for thread_id in loader}
    assert len(thread_ids) == 1
    assert threading.get_ident() not in thread_ids
    assert dataset.thread_names == ["headrace-engine", *3 * ["headrace-stage"]]


@pytest.mark.parametrize("count", [100, 2500])
@pytest.mark.parametrize(
    "tail",
    [
        st.map(abs),
        st.filter(lambda number: number % 3),
        st.batch(64),
        st.batch(64, drop_last=True),
        st.batch(7, collate=sum),
        st.map_batches(lambda numbers: [len(numbers)] * len(numbers), 48),
    ],
)
def test_direct_epoch_matches_a_new_loader_and_resumes(tail, count):
    pipeline = st.source(Dataset(count, identity)) | st.shuffle() | tail
    with Loader(pipeline) as loader:
        list(loader)
        list(loader)
        expected = to_builtin(resume_epoch(pipeline, save_state(loader)))
        items = iter(loader)
        half = list(itertools.islice(items, len(expected) // 2))
        state = save_state(loader)
        assert to_builtin([*half, *items]) == expected
    assert to_builtin(half + resume_epoch(pipeline, state)) == expected


def test_direct_epoch_seeds_draws_and_keeps_the_consumers_generator():
    pipeline = st.source(Dataset(50, lambda _: random.random())) | st.batch(8)
    with Loader(pipeline) as loader:
        expected = to_builtin(list(loader))
        loader.set_epoch(0)
        state = random.getstate()
        assert to_builtin(list(loader)) == expected
    assert random.getstate() == state


def test_direct_epoch_reads_a_dataset_that_has_grown():
    dataset = Dataset(5, identity)
    with Loader(st.source(dataset) | st.batch(64)) as loader:
        list(loader)
        dataset.count = 5000
        assert np.concatenate(list(loader)).tolist() == list(range(5000))


def test_direct_epoch_raises_a_failure_after_the_complete_batches():
    dataset = Dataset(100, identity)
    with Loader(st.source(dataset) | st.batch(10)) as loader:
        list(loader)
        dataset.make = inject_fault({35}, raise_value_error)
        batches, error = read_until_error(loader)
        assert len(batches) == 3
        assert error.where == "sample 35"
        dataset.make = identity
        assert len(list(loader)) == 10


def test_direct_epoch_bisects_a_task_that_fails_as_a_whole():
    class ExpiringDataset(Dataset):
        is_expired = False

        def __getattr__(self, name):
            if self.is_expired and name == "__getitems__":
                raise OSError("expired")
            raise AttributeError(name)

    dataset = ExpiringDataset(100, identity)
    with Loader(st.source(dataset) | st.batch(10)) as loader:
        list(loader)
        dataset.is_expired = True
        with pytest.raises(StageError, match=r"sample 0.*expired"):
            list(loader)


def test_direct_epoch_raises_the_error_of_set_epoch():
    dataset = Dataset(10, identity)
    with Loader(st.source(dataset)) as loader:
        list(loader)
        dataset.set_epoch = lambda epoch: raise_value_error()
        assert isinstance(read_until_error(loader)[1].__cause__, ValueError)


def test_direct_epoch_bounds_read_ahead_and_can_be_abandoned():
    recorder = CallRecorder()
    dataset = Dataset(10, recorder)
    with Loader(st.source(dataset)) as loader:
        list(loader)
        dataset.count = 10**9
        for _ in range(3):
            items = iter(loader)
            assert next(items) == 0
        assert wait_until_stable(lambda: len(recorder.seen)) < 1000
    with pytest.raises(PipelineError, match="closed in mid-epoch"):
        next(items)


def test_direct_epoch_that_is_blocked_is_reported_and_delays_no_later_epoch(monkeypatch, caplog):
    monkeypatch.setattr(stall_monitor, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(direct_epoch, "CANCEL_GRACE_SECONDS", 0.05)
    release = threading.Event()
    dataset = Dataset(20, identity)
    expected = run_epoch(st.source(dataset))
    with Loader(st.source(dataset, name="blocked")) as loader:
        list(loader)
        caplog.clear()
        dataset.make = inject_fault({3}, release.wait)
        reader = threading.Thread(target=pytest.raises, args=[PipelineError, list, loader])
        reader.start()
        try:
            wait_until(lambda: any("waiting for blocked on sample 3" in text for text in caplog.messages))
            dataset.make = identity
            assert list(loader) == expected
        finally:
            release.set()
            reader.join()
