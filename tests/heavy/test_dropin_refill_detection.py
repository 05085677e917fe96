"""The drop-in reads each index as often as torch does, and still yields no overwritten sample."""

import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from stages.torch import DataLoader
from stages.torch.dataloader.aliasing import get_address
from tests.support.dropin import FORK_OPTIONS, FunctionDataset, assert_batches_equal, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SAMPLE_COUNT = 160
LATE_INDEX = 100
COLLATE_FUNCTIONS = pytest.mark.parametrize("collate_fn", [None, list])


class GetItemsDataset(FunctionDataset):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def read_samples(get_sample, batch_size=8, dataset_type=FunctionDataset):
    batches = list(DataLoader(dataset_type(get_sample, SAMPLE_COUNT), batch_size, collate_fn=list))
    return [sample for batch in batches for sample in batch]


def fill_buffer(buffer, value):
    buffer[:] = value
    return buffer


def test_get_address_of_array_view_equals_data_pointer():
    view = np.arange(9)[4:]
    assert get_address(view) == view.ctypes.data


@pytest.mark.parametrize(
    "make_buffer",
    [
        lambda: np.ones((2, 2000)).view(np.matrix),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(3, 32, 32).permute(1, 2, 0),
    ],
)
def test_dataloader_unusual_buffer_keeps_its_type(make_buffer):
    samples = read_samples(lambda index: make_buffer())
    assert list(map(type, samples)) == [type(make_buffer())] * SAMPLE_COUNT


def make_sample_functions():
    """Return functions from an index to a sample that refill no buffer."""
    table = torch.arange(2.0 * SAMPLE_COUNT).view(-1, 2)
    constant = torch.ones(2)
    load_label = functools.cache(lambda label: torch.full((2,), label))
    return {
        "cached": lambda index: load_label(index % LATE_INDEX // (1 + index // LATE_INDEX)),
        "constant": lambda index: constant,
        "late constant": lambda index: constant if index >= LATE_INDEX else torch.rand(2),
        "constant view": lambda index: {"mask": constant[:], "ids": [index, 1]},
        "label view": lambda index: table[min(index, LATE_INDEX)],
        "window": lambda index: table.numpy().ravel()[index : index + 4],
        "empty": lambda index: (torch.zeros(0), table[index][:0]),
        "augmented": lambda index: table[index] + torch.rand(2) * random.random(),
    }


@COLLATE_FUNCTIONS
@pytest.mark.parametrize("dataset_type", [FunctionDataset, GetItemsDataset])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_dataloader_dataset_without_refill_matches_torch_and_its_call_count(
    is_weighted, dataset_type, collate_fn, subtests
):
    def read_batches(loader_type, name):
        seed_everything(0)
        get_sample = make_sample_functions()[name]
        calls = itertools.count()
        dataset = dataset_type(lambda index: (get_sample(index), next(calls)), SAMPLE_COUNT)
        sampler = None
        if is_weighted:
            sampler = data.WeightedRandomSampler(range(SAMPLE_COUNT), SAMPLE_COUNT)
        batches = list(loader_type(dataset, 8, sampler=sampler, collate_fn=collate_fn))
        return batches, next(calls), torch.rand(1), random.random()

    for name in make_sample_functions():
        with subtests.test(name):
            assert_batches_equal(read_batches(DataLoader, name), read_batches(data.DataLoader, name))


def test_dataloader_getitems_filling_shared_cache_row_matches_torch():
    def read_batches(loader_type):
        labels = np.zeros((2, 3))
        return list(loader_type(GetItemsDataset(lambda index: fill_buffer(labels[index % 2], index % 2)), 8))

    assert_batches_equal(read_batches(DataLoader), read_batches(data.DataLoader))


# The state that a dataset keeps, a function that refills it and returns a sample, and one that reads the sample.
REFILLS = {
    "array": (
        lambda: np.zeros(3),
        lambda state, index: (fill_buffer(state, index)[:2], 0),
        lambda s: s[0][0],
    ),
    "tensor": (
        lambda: np.zeros(3),
        lambda state, index: {"rows": [torch.from_numpy(fill_buffer(state, index))]},
        lambda sample: sample["rows"][0][0],
    ),
    "list": (list, lambda state, index: {"ids": fill_buffer(state, [index])}, lambda s: s["ids"][0]),
    "dict": (dict, lambda state, index: state.update(index=index) or state, lambda s: s["index"]),
    "instance": (
        lambda: torch.zeros(1, dtype=torch.bfloat16),
        lambda state, index: SimpleNamespace(row=state.fill_(index)),
        lambda sample: sample.row[0],
    ),
}


@pytest.mark.parametrize("reusing_indices", [range(LATE_INDEX, SAMPLE_COUNT), (105, 110)])
@pytest.mark.parametrize("refill", REFILLS)
def test_dataloader_late_reuse_yields_each_samples_values(refill, reusing_indices):
    make_state, make_sample, read_value = REFILLS[refill]
    state = make_state()
    samples = read_samples(
        lambda index: make_sample(state if index in reusing_indices else make_state(), index)
    )
    assert list(map(read_value, samples)) == list(range(SAMPLE_COUNT))


def test_dataloader_image_over_refilled_array_yields_each_samples_values():
    pixels = np.zeros((1, 1), np.uint8)
    images = read_samples(lambda index: Image.fromarray(fill_buffer(pixels, index)))
    assert [image.getpixel((0, 0)) for image in images] == list(range(SAMPLE_COUNT))


@COLLATE_FUNCTIONS
@pytest.mark.parametrize("has_visible_base", [True, False])
def test_dataloader_reloaded_chunk_yields_each_samples_values(has_visible_base, collate_fn):
    chunk = np.zeros((LATE_INDEX, 1))
    chunk_tensor = torch.from_numpy(chunk)

    def read_row(index):
        chunk[:, 0] = np.arange(LATE_INDEX) + index - index % LATE_INDEX
        if has_visible_base:
            return chunk_tensor[index % LATE_INDEX]
        return torch.from_numpy(chunk[index % LATE_INDEX])

    batches = DataLoader(FunctionDataset(read_row, SAMPLE_COUNT), 8, collate_fn=collate_fn)
    batches = list(batches)
    assert [int(row) for batch in batches for row in batch] == list(range(SAMPLE_COUNT))


@COLLATE_FUNCTIONS
def test_dataloader_late_reuse_with_random_values_yields_each_samples_values(collate_fn):
    def read_batches(loader_type, get_buffer):
        seed_everything(0)
        dataset = FunctionDataset(lambda index: get_buffer(index).normal_(), SAMPLE_COUNT)
        return list(loader_type(dataset, 8, collate_fn=collate_fn))

    buffers = torch.zeros(SAMPLE_COUNT, 3)
    actual = read_batches(DataLoader, lambda index: buffers[min(index, LATE_INDEX)])
    assert_batches_equal(actual, read_batches(data.DataLoader, lambda index: torch.zeros(3)))


@COLLATE_FUNCTIONS
@pytest.mark.parametrize("first_shared_index", [0, LATE_INDEX])
@pytest.mark.parametrize("dataset_type", [FunctionDataset, GetItemsDataset])
def test_dataloader_shared_constant_matches_torch_and_its_random_streams(
    dataset_type, first_shared_index, collate_fn
):
    def read_batches(loader_type):
        seed_everything(0)
        private_rng = np.random.default_rng(0)
        constant = torch.ones(2)

        def make_sample(index):
            mask = constant if index >= first_shared_index else torch.zeros(2)
            return mask, torch.rand(2), random.random(), np.random.random(), private_rng.random()

        loader = loader_type(dataset_type(make_sample, SAMPLE_COUNT), 8, collate_fn=collate_fn)
        return [(batch, torch.rand(1)) for batch in loader]

    assert_batches_equal(read_batches(DataLoader), read_batches(data.DataLoader))


@pytest.mark.parametrize("refill", REFILLS)
@pytest.mark.parametrize("first_reusing_index", [0, 96])
def test_dataloader_getitems_overwriting_samples_raises_before_their_batch(refill, first_reusing_index):
    make_state, make_sample, _ = REFILLS[refill]
    state = make_state()
    dataset = GetItemsDataset(
        lambda index: make_sample(state if index >= first_reusing_index else make_state(), index),
        SAMPLE_COUNT,
    )
    batches = iter(DataLoader(dataset, 8, collate_fn=list))
    for _ in range(first_reusing_index // 8):
        next(batches)
    with pytest.raises(ValueError, match=r"GetItemsDataset.__getitems__ returned the same refilled"):
        next(batches)


@pytest.mark.parametrize("options", [{}, FORK_OPTIONS], ids=["inline", "workers"])
def test_dataloader_getitems_refill_raises_in_first_batch(options):
    label = np.zeros(1)
    dataset = GetItemsDataset(lambda index: fill_buffer(label, index))
    with pytest.raises(ValueError, match="same refilled ndarray"):
        next(iter(DataLoader(dataset, 8, **options)))


def test_dataloader_getitems_refill_that_changes_in_later_batch_raises_for_that_batch():
    label = np.zeros(1)
    batches = iter(DataLoader(GetItemsDataset(lambda index: fill_buffer(label, index > 10)), 8))
    assert not next(batches).any()
    with pytest.raises(ValueError, match="same refilled ndarray"):
        next(batches)


@pytest.mark.parametrize("select_index", [min, max])
def test_dataloader_getitems_sharing_batch_statistic_matches_torch(select_index):
    class StatisticDataset(FunctionDataset):
        def __getitems__(self, indices):
            statistic = torch.tensor(select_index(indices))
            return [(index, statistic) for index in indices]

    dataset = StatisticDataset(None)
    assert_batches_equal(list(DataLoader(dataset, 8)), list(data.DataLoader(dataset, 8)))


def test_dataloader_getitems_sharing_new_value_is_called_once_per_batch():
    class MaskDataset(FunctionDataset):
        call_count = 0

        def __getitems__(self, indices):
            self.call_count += 1
            assert len(indices) == 8
            mask = torch.full((2,), max(indices))
            return [(index, mask) for index in indices]

    dataset = MaskDataset(None, SAMPLE_COUNT)
    assert_batches_equal(
        list(DataLoader(dataset, 8)), list(data.DataLoader(MaskDataset(None, SAMPLE_COUNT), 8))
    )
    assert dataset.call_count == SAMPLE_COUNT // 8


@COLLATE_FUNCTIONS
def test_dataloader_getitems_with_batch_buffer_and_constant_yields_each_samples_values(collate_fn):
    class BatchBufferDataset(data.Dataset):
        def __init__(self):
            self.rows = np.zeros((4, 1))
            self.constant = torch.tensor([1.0, torch.inf])

        def __getitems__(self, indices):
            self.rows[:, 0] = indices
            return [(self.rows[indices.index(index)], self.constant) for index in indices]

    batch_indices = [[0, 1, 2, 3], [4, 5, 6, 6], [7, 8, 9, 9]]
    options = {"collate_fn": collate_fn}
    expected = [
        next(iter(data.DataLoader(BatchBufferDataset(), batch_sampler=[indices], **options)))
        for indices in batch_indices
    ]
    assert_batches_equal(
        list(DataLoader(BatchBufferDataset(), batch_sampler=batch_indices, **options)), expected
    )
