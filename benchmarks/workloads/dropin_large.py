from benchmarks.dropin import make_dropin_workload
from benchmarks.outputs import SAME_BATCHES
from benchmarks.workloads.large import SquareArrayDataset

workload = make_dropin_workload(
    "The dataset of `large` in `stages.torch.DataLoader`.",
    lambda sample_count: (SquareArrayDataset(sample_count), {"batch_size": 32}),
    5,
    sample_count=512,
    checks=[SAME_BATCHES],
)
