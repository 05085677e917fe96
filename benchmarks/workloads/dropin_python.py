from benchmarks.dropin import make_dropin_workload
from benchmarks.outputs import SAME_BATCHES
from benchmarks.workloads.python import TokenizedTextDataset

workload = make_dropin_workload(
    "The dataset of `python` in `stages.torch.DataLoader`.",
    lambda sample_count: (TokenizedTextDataset(sample_count), {"batch_size": 64}),
    1,
    sample_count=1024,
    checks=[SAME_BATCHES],
)
