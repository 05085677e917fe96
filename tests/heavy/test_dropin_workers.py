"""The drop-in's workers: dataset state, error propagation, `async for` and cleanup."""

import asyncio
import copy
import gc
import multiprocessing
import os
import signal
import threading
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from stages.torch import DataLoader
from tests.support.dropin import FORK_OPTIONS, assert_batches_equal
from tests.support.resources import is_process_alive, list_open_resources
from tests.support.scripts import run_python


class FunctionDataset(data.Dataset):
    def __init__(self, function, count=6):
        self.function = function
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


class MutableDataset(data.Dataset):
    def __init__(self):
        self.rows = np.zeros((4, 10_000))
        self.epoch = 0
        self.call_count = 0
        self.shared = torch.zeros(1).share_memory_()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.call_count += 1
        self.rows[index, 0] += 1
        return self.rows[index, 0], self.rows[index, -1], self.epoch, self.call_count, self.shared.item()


def test_workers_each_epoch_start_from_current_dataset():
    dataset = MutableDataset()
    loader = DataLoader(dataset, 4, num_workers=1)

    def read_last_row():
        return [field[-1].item() for field in next(iter(loader))]

    assert read_last_row() == read_last_row() == [1, 0, 0, 4, 0]
    dataset.epoch = 1
    assert read_last_row() == [1, 0, 1, 4, 0]
    dataset.rows[3, -1] = 5
    dataset.shared += 2
    assert read_last_row() == [1, 5, 1, 4, 2]
    assert len(psutil.Process().children()) == 1
    assert copy.copy(loader).batch_size == 4


def test_workers_without_main_guard_share_values_with_script(tmp_path):
    script = """
from stages.torch import DataLoader
import multiprocessing
scale = 3
call_count = multiprocessing.Value("i", 0)
class NumberDataset:
    def __len__(self): return 4
    def __getitem__(self, index):
        with call_count.get_lock():
            call_count.value += 1
        return index * scale
loader = DataLoader(NumberDataset(), 2, num_workers=2, collate_fn=lambda rows: sum(rows))
print(list(loader), call_count.value)
scale = 5
unfinished = iter(loader)
print(next(unfinished))
"""
    (tmp_path / "train.py").write_text(script)
    assert run_python(tmp_path / "train.py") == "[3, 15] 4\n5\n"


def test_unpicklable_dataset_requires_fork_context():
    lock = threading.Lock()
    dataset = FunctionDataset(lambda index: index + lock.locked())
    with pytest.raises(TypeError, match='multiprocessing_context="fork"'):
        iter(DataLoader(dataset, num_workers=2))
    assert list(DataLoader(dataset, None, **FORK_OPTIONS)) == list(range(6))


def test_dataloader_without_workers_reads_on_calling_thread():
    assert set(DataLoader(FunctionDataset(lambda _: threading.get_ident()), None)) == {threading.get_ident()}


class SampleError(Exception):
    def __init__(self, index, reason):
        super().__init__(f"{index}: {reason}")
        self.index = index


def fail_on_index_2(index):
    if index == 2:
        raise SampleError(index, "no")
    return index


@pytest.mark.parametrize("options", [{}, FORK_OPTIONS])
def test_dataset_error_is_raised_in_order_and_epoch_continues(options):
    batches = iter(DataLoader(FunctionDataset(fail_on_index_2), 2, **options))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(SampleError, match="2: no") as caught:
        next(batches)
    assert caught.value.index == 2
    assert not options or "in fail_on_index_2" in caught.value.__notes__[-1]
    assert [batch.tolist() for batch in batches] == [[4, 5]]


def test_worker_init_and_pickling_errors_are_raised():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(range(4), worker_init_fn=lambda worker_id: 1 / 0, **FORK_OPTIONS))
    with pytest.raises(TypeError, match="can't be pickled"):
        list(DataLoader(FunctionDataset(lambda _: threading.Lock()), None, **FORK_OPTIONS))


def test_dataloader_blocked_worker_times_out():
    loader = DataLoader(FunctionDataset(lambda _: threading.Event().wait()), timeout=0.05, **FORK_OPTIONS)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(iter(loader))


@pytest.mark.parametrize("exit_mode", ["break", "error", "close"])
def test_workers_at_epoch_end_exit_without_garbage_collection(exit_mode):
    before = list_open_resources()
    loader = DataLoader(
        FunctionDataset(lambda index: (os.getpid(), fail_on_index_2(index))), None, **FORK_OPTIONS
    )
    gc.disable()
    try:
        batches = iter(loader)
        pids = [pid for pid, _ in islice(batches, 2)]
        if exit_mode == "close":
            loader.close()
            with pytest.raises(RuntimeError, match="have been stopped"):
                next(batches)
        elif exit_mode == "error":
            try:
                next(batches)
            except SampleError:
                del batches
        else:
            del batches
        assert not any(map(is_process_alive, pids))
        assert not list_open_resources() - before
    finally:
        gc.enable()


def test_dataloader_after_sigint_runs_next_epoch():
    event = multiprocessing.get_context("fork").Event()
    parent_pid = os.getpid()

    def interrupt_parent(index):
        if index == 0 and not event.is_set():
            while psutil.Process(parent_pid).status() != psutil.STATUS_SLEEPING:
                pass
            os.kill(parent_pid, signal.SIGINT)
            threading.Event().wait()
        return index

    loader = DataLoader(FunctionDataset(interrupt_parent), None, persistent_workers=True, **FORK_OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    event.set()
    assert list(loader) == list(range(6))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_dataloader_in_forked_child_starts_new_workers():
    loader = DataLoader(FunctionDataset(lambda _: os.getpid()), None, persistent_workers=True, **FORK_OPTIONS)
    pids = set(loader)
    child_pid = os.fork()
    if child_pid == 0:
        try:
            os._exit(len(set(loader) - pids))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 2
    assert set(loader) == pids


def test_dataloader_two_iterators_run_concurrently():
    loader = DataLoader(range(8), None, **FORK_OPTIONS)
    assert list(zip(loader, loader, strict=True)) == [(index, index) for index in range(8)]


class PinnableBatch:
    pinned = False

    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        self.pinned = True
        return self


@pytest.mark.parametrize("options", [{}, FORK_OPTIONS])
def test_pin_memory_custom_batch_matches_torch(options, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no accelerator"):
        assert not any(
            batch.pinned
            for batch in DataLoader(range(6), collate_fn=PinnableBatch, pin_memory=True, **options)
        )
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    batches = list(DataLoader(range(6), collate_fn=PinnableBatch, pin_memory=True, **options))
    assert [(batch.samples, batch.pinned) for batch in batches] == [([index], True) for index in range(6)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_pin_memory_with_cuda_yields_pinned_tensors(worker_count):
    dataset = data.TensorDataset(torch.rand(40, 20_000), torch.arange(40))
    batches = list(DataLoader(dataset, 8, num_workers=worker_count, pin_memory=True))
    assert all(field.is_pinned() for batch in batches for field in batch)
    assert_batches_equal(batches, list(data.DataLoader(dataset, 8)))


@pytest.mark.parametrize("options", [{}, FORK_OPTIONS])
def test_dataloader_async_for_yields_same_batches(options, run_async):
    loader = DataLoader(range(9), 2, **options)

    async def read_batches():
        return [batch async for batch in loader]

    assert_batches_equal(run_async(read_batches), list(loader))


@pytest.mark.parametrize("options", [{}, FORK_OPTIONS])
async def test_dataloader_cancelled_anext_loses_no_batch(options):
    event = multiprocessing.get_context("fork").Event()
    batches = aiter(DataLoader(FunctionDataset(lambda index: event.wait() and index), None, **options))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.02)
    event.set()
    assert [batch async for batch in batches] == list(range(6))
