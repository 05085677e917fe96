"""The drop-in's `state_dict`, and its recovery from killed workers."""

import io
import json
import os
import random
import signal
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from pipeline import CheckpointMismatch, WorkerCrashed
from stages.torch import DataLoader
from tests.support.dropin import (
    FORK_OPTIONS,
    RotatingSampler,
    RowDataset,
    StatefulStreamDataset,
    StreamDataset,
    assert_batches_equal,
    read_epochs,
    seed_everything,
)
from tests.support.resources import is_process_alive

PERSISTENT_OPTIONS = FORK_OPTIONS | {"persistent_workers": True}


class CallCountingDataset(RowDataset):
    call_count = 0

    def __getitem__(self, index):
        self.call_count += 1
        return super().__getitem__(index), self.call_count

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


CASES = {
    "shuffled": lambda: {"dataset": RowDataset(11), "shuffle": True},
    "generator": lambda: {
        "dataset": CallCountingDataset(11),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "sampler": lambda: {"dataset": RowDataset(11), "sampler": RotatingSampler(11)},
    "torchdata": lambda: {"dataset": RowDataset(11), "sampler": StatefulDistributedSampler(range(11), 1, 0)},
    "stream": lambda: {"dataset": StreamDataset(8)},
    "stateful stream": lambda: {"dataset": StatefulStreamDataset(8)},
    "infrequent snapshots": lambda: {"dataset": StatefulStreamDataset(8), "snapshot_every_n_steps": 2},
}


def get_rng_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_rng_states(states):
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "options", [{}, FORK_OPTIONS, PERSISTENT_OPTIONS], ids=["inline", "workers", "persistent"]
)
def test_dataloader_resumed_run_equals_uninterrupted_run(case, options):
    def create_loader():
        return DataLoader(batch_size=3, **CASES[case](), **options)

    seed_everything(0)
    loader = create_loader()
    batches = []
    checkpoints = []
    for epoch in range(3):
        for batch in loader:
            batches.append(batch)
            checkpoints.append((3 - epoch, len(batches), json.dumps(loader.state_dict()), get_rng_states()))
        checkpoints.append((2 - epoch, len(batches), json.dumps(loader.state_dict()), get_rng_states()))
    second_epoch_checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint[0] == 2]
    for remaining_epoch_count, delivered_count, state, rng_states in (
        [second_epoch_checkpoints[1], second_epoch_checkpoints[-1]] if options else checkpoints
    ):
        seed_everything(99)
        resumed = create_loader()
        resumed.load_state_dict(json.loads(state))
        set_rng_states(rng_states)
        assert_batches_equal(
            [batch for epoch in read_epochs(resumed, remaining_epoch_count) for batch in epoch],
            batches[delivered_count:],
        )


def test_state_dict_after_break_round_trips_through_torch_save():
    loader = DataLoader(range(20), 2, shuffle=True, num_workers=2)
    before = torch.get_rng_state()
    loader.load_state_dict(loader.state_dict())
    assert torch.equal(before, torch.get_rng_state())
    first = list(islice(loader, 3))
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert sorted(torch.cat([*first, *loader]).tolist()) == list(range(20))


class BlockingDataset(data.Dataset):
    def __init__(self, event):
        self.event = event

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 0:
            self.event.wait()
        return index


def test_dataloader_out_of_order_resume_yields_each_batch_once():
    event = torch.multiprocessing.get_context("fork").Event()
    loader = DataLoader(BlockingDataset(event), None, in_order=False, **FORK_OPTIONS)
    batches = iter(loader)
    first = list(islice(batches, 6))
    state = loader.state_dict()
    event.set()
    assert 0 not in first
    assert sorted(first + list(batches)) == list(range(12))
    loader.load_state_dict(state)
    assert sorted(first + list(loader)) == list(range(12))


def test_load_state_dict_incompatible_state_raises():
    loader = DataLoader(range(9), 2)
    next(iter(loader))
    state = loader.state_dict()
    for invalid_state, pattern in [
        (state | {"format": 2}, "format version 2"),
        (state | {"epoch": {}}, "corrupt"),
        ({"_num_yielded": 1}, "expected the dict"),
    ]:
        with pytest.raises(CheckpointMismatch, match=pattern):
            loader.load_state_dict(invalid_state)
    with pytest.raises(CheckpointMismatch, match="batch_size=2"):
        DataLoader(range(9), 3).load_state_dict(state)


def collate_with_pids(samples):
    return data.default_collate(samples), torch.full((20_000,), len(samples)), os.getpid(), os.getppid()


@pytest.mark.parametrize("case", ["generator", "stream", "stateful stream", "infrequent snapshots"])
@pytest.mark.parametrize("pid_field", [2, 3], ids=["worker", "fork server"])
def test_dataloader_killed_process_preserves_samples_and_draws(case, pid_field, caplog):
    def read_batches(kill):
        seed_everything(0)
        loader = DataLoader(
            **CASES[case](), collate_fn=collate_with_pids, prefetch_factor=1, **PERSISTENT_OPTIONS
        )
        batches = []
        for epoch in range(3):
            for step, batch in enumerate(loader):
                batches.append(batch[:2])
                if kill and (epoch, step) == (1, 2):
                    os.kill(batch[pid_field], signal.SIGKILL)
                    while is_process_alive(batch[pid_field]):
                        time.sleep(0.001)
        return batches

    assert_batches_equal(read_batches(kill=True), read_batches(kill=False))
    assert "SIGKILL" in caplog.text


class CrashingDataset(RowDataset):
    def __getitem__(self, index):
        if index == 5:
            os._exit(7)
        return index


def test_dataloader_repeatedly_crashing_batch_raises_with_indices():
    with pytest.raises(WorkerCrashed, match=r"status 7.*\[4, 5\]") as caught:
        list(DataLoader(CrashingDataset(9), 2, **FORK_OPTIONS))
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_dataloader_stateful_iterable_state_of_another_rank_raises_on_each_iteration(worker_count):
    loader = DataLoader(StatefulStreamDataset(9), 2, num_workers=worker_count)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    state["epoch"]["rank"] = 1
    loader.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(CheckpointMismatch, match="rank 1 saved this state, and this is rank 0"):
            iter(loader)
