"""The drop-in omits copies only for a dataset whose `__getitem__` provably modifies nothing."""

import numpy as np
import pytest
import torch
from torch.utils import data

from stages.torch import DataLoader
from tests.support.dropin import SAMPLE_COUNT, FunctionDataset, assert_batches_equal


class LookupDataset:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        row = self.rows[index]
        return {"row": row, "index": index}


class PropertyDataset(LookupDataset):
    def __init__(self):
        self.buffer = np.zeros(1)
        vars(self)["rows"] = []  # the property takes precedence

    @property
    def rows(self):
        self.buffer += 1
        return [self.buffer] * SAMPLE_COUNT


class AssigningDataset(LookupDataset):
    def __getitem__(self, index):
        row = self.rows[index]
        row += 1
        return {"row": row}


class NestedLookupDataset(LookupDataset):
    def __getitem__(self, index):
        return {"row": self.rows[0][index]}


class OutputArgumentDataset(LookupDataset):
    def __getitem__(self, index):
        return {"row": torch.add(self.rows, 1, out=self.rows)}


class WindowDataset(LookupDataset):
    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index : index + 2]), int(self.rows[index]) + 1


def test_dataloader_converting_dataset_passes_samples_without_copy():
    dataset = WindowDataset(np.arange(SAMPLE_COUNT + 1))
    window, _ = next(iter(DataLoader(dataset, 8, collate_fn=list)))[3]
    assert np.shares_memory(window.numpy(), dataset.rows)


@pytest.mark.parametrize("make_row", [np.ones, torch.ones])
def test_dataloader_lookup_dataset_passes_samples_without_copy(make_row):
    dataset = LookupDataset([make_row(2) * index for index in range(SAMPLE_COUNT)])
    assert next(iter(DataLoader(dataset, 8, collate_fn=list)))[3]["row"] is dataset.rows[3]
    assert_batches_equal(list(DataLoader(dataset, 6)), list(data.DataLoader(dataset, 6)))


@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
def test_dataloader_lookup_with_side_effect_yields_each_samples_values(collate_fn):
    buffer = torch.zeros(1)
    refilling_dataset = FunctionDataset(lambda index: buffer.fill_(index + 1))
    for dataset in [
        LookupDataset(refilling_dataset),
        NestedLookupDataset([refilling_dataset]),
        OutputArgumentDataset(torch.zeros(1)),
        PropertyDataset(),
        AssigningDataset([torch.zeros(1)] * SAMPLE_COUNT),
    ]:
        rows = torch.cat([batch["row"] for batch in DataLoader(dataset, 8, collate_fn=collate_fn)])
        assert rows.flatten().tolist() == list(range(1, SAMPLE_COUNT + 1))
