from benchmarks.dropin import LOADER_MODES, add_comparison, make_dropin_workload
from benchmarks.outputs import SAME_SAMPLES
from benchmarks.workloads.arrays import make_arrays
from benchmarks.workloads.getitem import RowDataset

LOADER_ARGUMENTS = {"batch_size": 64, "shuffle": True}


class TransformDataset(RowDataset):
    def __init__(self, rows, labels, transform=None):
        super().__init__(rows, labels)
        self.transform = transform

    def __getitem__(self, index):
        row = self.rows[index]
        if self.transform:
            row = self.transform(row)
        return row, self.labels[index]


def make_tensor_dataset(sample_count):
    import torch

    return TransformDataset(*map(torch.from_numpy, make_arrays(sample_count))), LOADER_ARGUMENTS


workload = make_dropin_workload(
    "The dataset of `getitem` in `stages.torch.DataLoader`, and its rows as tensors with an optional transform.",
    lambda sample_count: (RowDataset(*make_arrays(sample_count)), LOADER_ARGUMENTS),
    2,
    sample_count=60_000,
    checks=[SAME_SAMPLES],
    modes=tuple(LOADER_MODES),
)
add_comparison(workload, "tensors, no workers", make_tensor_dataset, {}, 1)
