"""Compares `stages.torch.DataLoader` with the installed `torch.utils.data.DataLoader`."""

import collections
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from stages.torch import DataLoader
from tests.support.dropin import (
    Pair,
    RowDataset,
    StreamDataset,
    assert_batches_equal,
    draw_from_global_rngs,
    read_epochs,
    seed_everything,
    set_worker_tag,
)

SEED_COUNT = 30

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


class GetItemsDataset(RowDataset):
    def __getitems__(self, indices):
        return [(self[index], len(indices)) for index in indices]


class LazySampler(data.Sampler):
    """Draws each index from torch's global generator when it is requested."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (torch.randint(self.count, ()).item() for _ in range(self.count))


def generate_arguments(seed, context):
    rng = random.Random(seed)
    count = rng.choice([1, 7, 12, 23])
    worker_count = rng.choice([0, 1, 2, 3] if context == "fork" else [2])
    dataset = rng.choice([RowDataset, RowDataset, GetItemsDataset, StreamDataset])(count)
    generator = rng.choice([None, torch.Generator().manual_seed(seed)])
    options = {"dataset": dataset, "generator": generator, "num_workers": worker_count}
    batch_size = rng.choice([None, 1, 3, 4])
    drop_last = rng.random() < 0.4
    options |= {"batch_size": batch_size, "drop_last": bool(batch_size) and drop_last}
    if not isinstance(dataset, StreamDataset):
        sampler = rng.choice(
            [
                None,
                None,
                data.RandomSampler(dataset, True, 40, generator),
                data.WeightedRandomSampler(range(1, count + 1), 9, generator=generator),
                data.SubsetRandomSampler(np.arange(count)[::2], generator),
                data.DistributedSampler(dataset, 2, 1),
                LazySampler(count),
            ]
        )
        options |= {"shuffle": rng.random() < 0.8} if sampler is None else {"sampler": sampler}
        if sampler is not None and rng.random() < 0.3:
            del options["sampler"]
            options |= {"batch_sampler": data.BatchSampler(sampler, 2, drop_last)}
            options |= {"batch_size": 1, "drop_last": False}
    if rng.random() < 0.3:
        options["collate_fn"] = lambda samples: (
            data.default_collate(samples) if batch_size else samples,
            draw_from_global_rngs(),
        )
    if worker_count:
        options |= {"multiprocessing_context": context, "prefetch_factor": rng.choice([None, 1, 3])}
        options |= {
            "persistent_workers": rng.random() < 0.5,
            "worker_init_fn": rng.choice([None, set_worker_tag]),
        }
    return options


def record_history(loader_class, seed, context):
    seed_everything(seed)
    options = generate_arguments(seed, context)
    if loader_class is data.DataLoader and options["num_workers"]:
        options["multiprocessing_context"] = "fork"
    loader = loader_class(**options)
    history = []
    # torch's prefetch depth on an IterableDataset depends on timing, which persistent workers would expose.
    can_break = not (isinstance(loader.dataset, StreamDataset) and loader.persistent_workers)
    for epoch in range(3):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            history.append((epoch, batch, draw_from_global_rngs()))
            if can_break and epoch == 1 and step == 1:
                break
        history.append(torch.rand(1, generator=loader.generator))
    return history


@pytest.mark.parametrize(("seed", "context"), [*((seed, "fork") for seed in range(SEED_COUNT)), (3, None)])
def test_dataloader_random_arguments_match_torch_batches_and_rng_state(seed, context):
    assert_batches_equal(
        record_history(DataLoader, seed, context), record_history(data.DataLoader, seed, context)
    )


class TensorSubclass(torch.Tensor):
    pass


SAMPLE_FACTORIES = {
    "numbers": lambda i: (i, i / 2, i > 1, np.float32(i), np.uint8(i), np.bool_(i), np.float16(i)),
    "mixed numbers": lambda i: (i if i % 2 else 0.5, True if i == 0 else i),
    "text": lambda i: {"a": str(i), "b": (b"x", "y"), "c": ["z", i]},
    "arrays": lambda i: (np.array(i), np.full((200, 200), i, np.float32).T, np.zeros(0), np.ones(2, bool)),
    "tensors": lambda i: (
        torch.tensor(i),
        torch.full((3, 9, 9), i).permute(1, 2, 0),
        torch.ones(2).bfloat16(),
    ),
    "subclass": lambda i: (torch.ones(2).as_subclass(TensorSubclass), i),
    "structures": lambda i: Pair({"x": [np.arange(3), (i,)], 4: ()}, collections.OrderedDict(b=i, a=[])),
    "promoted": lambda i: (i, np.ones(2, np.float32 if i < 2 else np.float64)),
    "array or tensor": lambda i: np.ones(2) if i != 1 else torch.ones(2, dtype=torch.float64),
    "long text": lambda i: str(i) * 100_000,
    "ragged": lambda i: np.ones(i + 1),
    "ragged tuples": lambda i: (1,) * (i + 1),
    "none": lambda i: (np.ones(2), None),
    "array of text": lambda i: np.array(["a"]),
    "missing key": lambda i: {i: 1},
}


@pytest.mark.parametrize("name", SAMPLE_FACTORIES)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_collate_each_sample_type_matches_torch(name, options):
    samples = [SAMPLE_FACTORIES[name](index) for index in range(5)]
    loader = DataLoader(samples, 3, **options)
    try:
        list(data.DataLoader(samples, 3))
    except Exception as error:
        error_type = type(error)
    else:
        assert_batches_equal(list(loader), list(data.DataLoader(samples, 3, **options)))
        return
    with pytest.raises(error_type):
        list(loader)


def test_collate_user_registered_rule_is_applied(monkeypatch):
    collate_functions = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(collate_functions, int, lambda batch, collate_fn_map: sum(batch))
    assert list(DataLoader(range(4), 2)) == [1, 5]


def test_dataloader_datapipe_is_shuffled_and_sharded_like_torch():
    def read_datapipe(loader_class):
        torch.manual_seed(0)
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
        return read_epochs(loader_class(pipe, 3, True, **options), 2)

    assert_batches_equal(read_datapipe(DataLoader), read_datapipe(data.DataLoader))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_dataloader_retained_batches_are_not_overwritten(worker_count):
    samples = [np.full(20_000, index) for index in range(80)]
    loader = DataLoader(
        samples, 2, num_workers=worker_count, multiprocessing_context="fork" if worker_count else None
    )
    retained = list(loader)
    for batch in loader:
        batch.zero_()
    assert_batches_equal(retained, list(data.DataLoader(samples, 2)))


def test_dataloader_subclasses_torch_and_rejects_same_arguments():
    assert isinstance(DataLoader([1]), data.DataLoader)
    assert len(DataLoader(range(7), 2)) == 4
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader([1], shuffle=True, sampler=[0])
    with pytest.raises(AssertionError, match="timeout"):
        iter(DataLoader([1], timeout=1))
