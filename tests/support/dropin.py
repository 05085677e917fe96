"""Datasets and assertions for the tests of the torch `DataLoader` drop-in."""

import random
from collections import namedtuple

import numpy as np
import torch
from torch.utils import data

Pair = namedtuple("Pair", "left right")
FORK_OPTIONS = {"num_workers": 2, "multiprocessing_context": "fork"}
SAMPLE_COUNT = 40


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_from_global_rngs():
    return random.random(), np.random.standard_normal(), torch.rand(2)


def draw_integers():
    return [random.randrange(1000), np.random.randint(1000), torch.randint(1000, ()).item()]


def get_worker_id():
    info = data.get_worker_info()
    return info.id if info else 0


def set_worker_tag(worker_id):
    data.get_worker_info().dataset.tag = 100 + worker_id + random.random()


class FunctionDataset(data.Dataset):
    def __init__(self, get_sample, count=SAMPLE_COUNT):
        self.get_sample = get_sample
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get_sample(index)


class RowDataset(data.Dataset):
    tag = 0.0

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        info = data.get_worker_info()
        worker_fields = (-1,)
        if info:
            worker_fields = (info.id, info.num_workers, info.seed % 2**31, info.dataset is self)
        return {
            "index": index,
            "row": np.full(3, index),
            "noise": draw_from_global_rngs(),
            "worker": worker_fields,
            "tag": self.tag,
        }


class StreamDataset(data.IterableDataset):
    """Yields a different sample count in each worker, and different values in each epoch of a worker."""

    tag = 0.0

    def __init__(self, count):
        self.count = count
        self.epoch = 0

    def __iter__(self):
        info = data.get_worker_info()
        worker_id = 0
        if info:
            worker_id = info.id
            self.epoch += 1
        for index in range(self.count // (worker_id + 1)):
            yield 1000 * self.epoch + 100 * worker_id + index, draw_from_global_rngs(), self.tag


class StatefulStreamDataset(data.IterableDataset):
    """Yields the wrong samples if a resume both replays it and loads its state.

    The stored snapshots of released states depend on its samples and on the keys of its state.
    """

    def __init__(self, count):
        self.count = count
        self.offset = 0

    def __iter__(self):
        while self.offset < self.count - 4 * get_worker_id():
            self.offset += 1
            yield torch.tensor([get_worker_id(), self.offset, *draw_integers()])
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class RotatingSampler(data.Sampler):
    def __init__(self, count):
        self.count = count
        self.offset = 0
        self.epoch = 0

    def __iter__(self):
        while self.offset < self.count:
            self.offset += 1
            yield (self.offset + self.epoch) % self.count
        self.offset = 0
        self.epoch += 1

    def state_dict(self):
        return {"offset": self.offset, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.offset = state["offset"]
        self.epoch = state["epoch"]


def read_epochs(loader, epoch_count):
    return [list(loader) for _ in range(epoch_count)]


def assert_batches_equal(actual, expected):
    """Assert recursively that both have the same types, dtypes, shapes and values."""
    assert type(actual) is type(expected)
    if isinstance(actual, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual, expected)
    elif isinstance(actual, dict):
        assert_batches_equal(list(actual.items()), list(expected.items()))
    elif isinstance(actual, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_batches_equal(*pair)
    else:
        assert np.array_equal(actual, expected)
