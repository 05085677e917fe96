"""Tensors that are gathered, stacked or written row by row must all give torch's batches."""

import pytest
import torch
from torch.utils import data

import stages as st
from stages.torch import DataLoader
from tests.support.dropin import FORK_OPTIONS, Pair, assert_batches_equal
from tests.support.execution import run_epoch

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

TENSORS = {
    "one": [torch.arange(10)],
    "several": [torch.rand(10, 3, 80, 80), torch.arange(10, dtype=torch.int16), torch.arange(10) % 2 == 0],
    "strided": [torch.rand(4, 20, 3).transpose(0, 1)[::2], torch.ones(1, 2).expand(10, 2)],
    "dtype unsupported by numpy": [torch.rand(10, 2).bfloat16(), torch.arange(10)],
    "conjugated": [torch.rand(10, 2, dtype=torch.complex64).conj()],
}


class DoublingDataset(data.TensorDataset):
    def __getitem__(self, index):
        return Pair(
            {"doubled": self.tensors[0][index] * 2, "name": str(index)}, (self.tensors[1][index], 0.5)
        )


@pytest.mark.parametrize("name", TENSORS)
def test_tensor_dataset_batches_match_torch(name):
    dataset = data.TensorDataset(*TENSORS[name])
    expected = list(data.DataLoader(dataset, 4))
    assert_batches_equal(list(DataLoader(dataset, 4)), expected)
    assert_batches_equal(list(DataLoader(dataset, 4, **FORK_OPTIONS)), expected)
    assert_batches_equal(list(map(list, run_epoch(st.source(dataset) | st.batch(4)))), expected)


def test_tensor_dataset_shuffled_in_workers_matches_collated_rows():
    dataset = data.TensorDataset(*TENSORS["several"])
    rows = run_epoch(st.source(dataset) | st.shuffle())
    batches = run_epoch(st.source(dataset, executor="process") | st.shuffle() | st.batch(5))
    assert_batches_equal(batches, [st.collate(rows[:5]), st.collate(rows[5:])])


def test_tensor_dataset_writing_to_output_leaves_dataset_unchanged():
    dataset = data.TensorDataset(torch.ones(6, 2))
    source = st.source(dataset)
    for (tensor,) in [*run_epoch(source), *run_epoch(source | st.batch(3)), *DataLoader(dataset, 3)]:
        tensor.zero_()
    assert dataset.tensors[0].sum() == 12


def test_tensor_dataset_negative_tensor_and_nested_indices_match_torch():
    dataset = data.TensorDataset(torch.arange(10))
    index_batches = [[-1, 2], [torch.tensor(3), 4], [[1, 2], [3, 4]]]
    assert_batches_equal(
        list(DataLoader(dataset, batch_sampler=index_batches)),
        list(data.DataLoader(dataset, batch_sampler=index_batches)),
    )
    with pytest.raises(IndexError):
        list(DataLoader(dataset, batch_sampler=[[0, 10]]))


@pytest.mark.parametrize("width", [3, 50_000])
@pytest.mark.parametrize("options", [{}, FORK_OPTIONS])
def test_tensor_dataset_subclass_getitem_is_called_per_sample(width, options):
    dataset = DoublingDataset(torch.rand(10, width), torch.arange(10))
    expected = list(data.DataLoader(dataset, 4))
    assert_batches_equal(list(DataLoader(dataset, 4, **options)), expected)
    batches = run_epoch(st.source(dataset) | st.batch(4))
    assert_batches_equal(
        [batch.left["doubled"] for batch in batches], [batch.left["doubled"] for batch in expected]
    )
