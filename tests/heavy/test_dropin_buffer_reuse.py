"""The drop-in yields each sample's own values when the dataset refills and returns one buffer."""

import weakref
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from stages.torch import DataLoader
from tests.support.dropin import FORK_OPTIONS, SAMPLE_COUNT, FunctionDataset, assert_batches_equal

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Each returns a sample that refers to the memory of `buffer`, an array of 40,000 float32.
SAMPLE_FACTORIES = {
    "small array": lambda buffer, index: buffer[:3],
    "large array": lambda buffer, index: (buffer, index),
    "small tensor": lambda buffer, index: {"row": torch.from_numpy(buffer[:3]), "index": index},
    "large tensor": lambda buffer, index: torch.from_numpy(buffer),
    "crop": lambda buffer, index: torch.from_numpy(buffer)[index : index + 50],
    "list": lambda buffer, index: [buffer[:3], torch.from_numpy(buffer[3:5])],
    "large array and list": lambda buffer, index: (buffer, [buffer[:3]]),
    "mapping": lambda buffer, index: OrderedDict(row=buffer[:3]),
    "changing dtype": lambda buffer, index: buffer[:3] if index % 5 else buffer[:3].astype(np.float64),
}


class RefillingDataset(data.Dataset):
    """Rotates among `buffer_count` buffers. With `SAMPLE_COUNT` of them, no buffer is reused."""

    def __init__(self, sample_type="small tensor", buffer_count=1):
        self.make_sample = SAMPLE_FACTORIES[sample_type]
        self.buffers = np.empty((buffer_count, 40_000), np.float32)

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        buffer = self.buffers[index % len(self.buffers)]
        buffer[:] = max(index, 2)  # the first samples are equal, so their values don't reveal the reuse
        return self.make_sample(buffer, index)


class IterableAdapter(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def assert_matches_distinct_buffers(make_dataset, buffer_count=1, **options):
    actual = list(DataLoader(make_dataset(buffer_count), **options))
    assert_batches_equal(actual, list(data.DataLoader(make_dataset(SAMPLE_COUNT), **options)))


@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 18, "drop_last": True},
        {"batch_size": 20, "collate_fn": list},
        {"batch_size": 1, "collate_fn": list},
        {"batch_size": None},
    ],
    ids=["default", "drop_last", "collate_fn", "one sample", "unbatched"],
)
def test_dataloader_refilled_buffer_yields_each_samples_values(is_iterable, options, subtests):
    def make_dataset(sample_type, buffer_count):
        dataset = RefillingDataset(sample_type, buffer_count)
        return IterableAdapter(dataset) if is_iterable else dataset

    for sample_type in SAMPLE_FACTORIES:
        with subtests.test(sample_type):
            assert_matches_distinct_buffers(partial(make_dataset, sample_type), **options)


@pytest.mark.parametrize("collate_fn", [None, list])
def test_dataloader_refilled_buffer_in_workers_yields_each_samples_values(collate_fn):
    assert_matches_distinct_buffers(
        lambda buffer_count: RefillingDataset("small tensor", buffer_count),
        batch_size=5,
        collate_fn=collate_fn,
        **FORK_OPTIONS,
    )


WRAPPERS = {
    "none": lambda dataset: dataset,
    "Subset": lambda dataset: data.Subset(data.Subset(dataset, range(1, 39)), torch.arange(2, 30)),
    "StackDataset": lambda dataset: data.StackDataset(range(SAMPLE_COUNT), dataset),
    "named StackDataset": lambda dataset: data.StackDataset(index=range(SAMPLE_COUNT), sample=dataset),
    "ConcatDataset": lambda dataset: RefillingDataset(buffer_count=SAMPLE_COUNT) + dataset,
    "ChainDataset": lambda dataset: (
        IterableAdapter(RefillingDataset(buffer_count=SAMPLE_COUNT)) + IterableAdapter(dataset)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_dataloader_rotating_buffers_in_wrapper_yield_each_samples_values(wrapper):
    assert_matches_distinct_buffers(
        lambda buffer_count: WRAPPERS[wrapper](RefillingDataset(buffer_count=buffer_count)), 3, batch_size=7
    )


def test_dataloader_refilled_dict_of_lists_yields_each_samples_values():
    class RefilledDictDataset(data.IterableDataset):
        def __iter__(self):
            sample = {"tokens": [0]}
            for index in range(SAMPLE_COUNT):
                sample["tokens"][0] = index
                yield sample

    batches = DataLoader(RefilledDictDataset(), 20)
    assert torch.cat([batch["tokens"][0] for batch in batches]).tolist() == list(range(SAMPLE_COUNT))


@pytest.mark.parametrize("collate_fn", [None, list])
def test_dataloader_constant_array_matches_torch(collate_fn):
    constants = (np.arange(3), torch.arange(3))
    samples = [(*constants, index) for index in range(SAMPLE_COUNT)]
    expected = list(data.DataLoader(samples, 6, collate_fn=collate_fn))
    assert_batches_equal(list(DataLoader(samples, 6, collate_fn=collate_fn)), expected)


@pytest.mark.parametrize("collate_fn", [None, list])
def test_dataloader_one_late_reuse_yields_each_samples_values(collate_fn):
    class LateReuseDataset(data.Dataset):
        def __init__(self):
            self.buffers = torch.zeros(SAMPLE_COUNT)

        def __getitem__(self, index):
            return self.buffers[30 if index == 33 else index].fill_(index)

    batches = DataLoader(LateReuseDataset(), 10, sampler=range(SAMPLE_COUNT), collate_fn=collate_fn)
    assert [int(sample) for batch in batches for sample in batch] == list(range(SAMPLE_COUNT))


def test_dataloader_layout_changing_between_batches_matches_torch():
    variants = [
        (np.ones(2), 1),
        (np.ones(3), 1),
        {"row": np.ones(2)},
        1.5,
        (np.ones(2), "a"),
        (1, np.ones(2)),
    ]
    samples = [sample for sample in variants * 2 for _ in range(6)]
    assert_batches_equal(list(DataLoader(samples, 2)), list(data.DataLoader(samples, 2)))


class Record:
    def __init__(self, value):
        self.value = value


class SlotRecord:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def collect_samples(get_sample):
    batches = DataLoader(FunctionDataset(get_sample), 8, collate_fn=list)
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("record_type", [Record, SlotRecord])
@pytest.mark.parametrize("options", [{}, FORK_OPTIONS], ids=["inline", "workers"])
def test_dataloader_refilled_array_in_instance_yields_each_samples_values(record_type, options):
    record = record_type(record_type(np.zeros(1)))

    def refill_record(index):
        record.value.value[:] = index
        return record

    batches = list(DataLoader(FunctionDataset(refill_record), 8, collate_fn=list, **options))
    assert [sample.value.value[0] for batch in batches for sample in batch] == list(range(SAMPLE_COUNT))
    assert type(batches[0][0]) is record_type


def test_dataloader_reassigned_attribute_collates_each_samples_value():
    record = Record(Record(None))

    def refill_record(index):
        record.value.value = index
        return {"record": record}

    def collate_values(samples):
        return [sample["record"].value.value for sample in samples]

    batches = DataLoader(FunctionDataset(refill_record), 20, collate_fn=collate_values)
    assert list(batches) == [list(range(20)), list(range(20, 40))]


def test_dataloader_unmodified_instance_and_dataset_keep_identity():
    label = Record(["cat"])
    dataset = FunctionDataset(lambda index: (label, dataset))
    dataset.rows = np.zeros(3)
    for sample in next(iter(DataLoader(dataset, 8, collate_fn=list))):
        assert sample[0] is label
        assert sample[1] is dataset


LARGE_LENGTH = 40_000


@pytest.mark.parametrize(
    "make_buffer", [np.zeros, torch.zeros, lambda length: np.zeros(length).reshape(2, -1)]
)
def test_dataloader_new_large_buffer_is_not_copied(make_buffer):
    references = []

    def make_sample(index):
        buffer = make_buffer(LARGE_LENGTH)
        references.append(weakref.ref(buffer))
        return {"pair": (buffer, index)}

    samples = collect_samples(make_sample)
    assert [id(sample["pair"][0]) for sample in samples] == [id(reference()) for reference in references]


@pytest.mark.parametrize("make_buffer", [np.zeros, torch.zeros])
@pytest.mark.parametrize("alias", ["same", "view", "tensor", "container"])
def test_dataloader_refilled_large_buffer_yields_each_samples_values(make_buffer, alias):
    container = [make_buffer(LARGE_LENGTH)]
    make_sample = {
        "same": lambda: [container[0]],
        "view": lambda: [container[0][:]],
        "tensor": lambda: [torch.as_tensor(container[0]).detach()],
        "container": lambda: container,
    }[alias]

    def refill_buffer(index):
        container[0][-1] = index
        return make_sample()

    assert [sample[0][-1] for sample in collect_samples(refill_buffer)] == list(range(SAMPLE_COUNT))


def test_dataloader_large_constant_is_copied_once_per_batch_unless_read_only():
    constant = np.full(LARGE_LENGTH, np.nan)
    assert len(set(map(id, collect_samples(lambda index: constant)))) == SAMPLE_COUNT // 8
    constant.flags.writeable = False
    assert all(sample is constant for sample in collect_samples(lambda index: constant))


def test_dataloader_copied_sample_keeps_image_format_memory_order_and_cycle(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as image:
        sample = {"image": image, "array": np.ones((2, 3), order="F")}
        sample["parent"] = sample
        ((collected,),) = DataLoader([sample], collate_fn=list)
    assert collected["image"].format == "PNG"
    assert collected["array"].flags.f_contiguous


@pytest.mark.parametrize(
    "make_tensor",
    [
        lambda index: torch.arange(50.0)[index : index + 4].view(2, 2).permute(index % 2, 1 - index % 2),
        lambda index: torch.tensor(index, dtype=torch.int16 if index % 7 else torch.int64),
        lambda index: torch.tensor(index % 3 == 0),
        lambda index: torch.tensor(index * 1j).conj().imag if index % 8 else torch.tensor(1.0),
        lambda index: torch.tensor([index * 1j]).conj() if index % 8 else torch.tensor([1j]),
        lambda index: torch.full((2,), index, dtype=torch.float32 if index % 7 else torch.int32),
        lambda index: torch.zeros(0),
    ],
)
def test_dataloader_tensor_variants_match_torch(make_tensor):
    dataset = FunctionDataset(make_tensor)
    expected = list(data.DataLoader(dataset, 8))
    assert_batches_equal(list(DataLoader(dataset, 8)), expected)
    assert_batches_equal(list(DataLoader(IterableAdapter(dataset), 8)), expected)
