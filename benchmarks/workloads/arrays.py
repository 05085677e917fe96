import numpy as np

from benchmarks.outputs import SAME_SAMPLES
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

workload = Workload(
    "60,000 rows of 784 float32 and their labels in memory, shuffled, in batches of 64.",
    sample_count=60_000,
    checks=[SAME_SAMPLES],
    targets=[expect_speedup(8, "torch")],
)


def make_arrays(sample_count):
    rng = np.random.default_rng(0)
    return rng.random((sample_count, 784), np.float32), rng.integers(10, size=sample_count)


def make_tensor_dataset(sample_count):
    import torch

    return torch.utils.data.TensorDataset(*map(torch.from_numpy, make_arrays(sample_count)))


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.arrays(*make_arrays(sample_count)) | st.shuffle() | st.batch(64)


@workload.register_contender("torch", candidates=TORCH_CANDIDATES)
def build_torch(sample_count, workers):
    return make_torch_epoch(make_tensor_dataset(sample_count), workers, batch_size=64, shuffle=True)


@workload.register_contender("numpy indexing", "reference")
def build_numpy(sample_count):
    rows, labels = make_arrays(sample_count)

    def iterate_epoch():
        order = np.random.default_rng().permutation(sample_count)
        for start in range(0, sample_count, 64):
            indices = order[start : start + 64]
            yield rows.take(indices, axis=0), labels.take(indices)

    return iterate_epoch


@workload.register_contender("torch, rewritten to index by batch", "reference")
def build_torch_batch_sampler(sample_count):
    from torch.utils.data import BatchSampler, RandomSampler

    dataset = make_tensor_dataset(sample_count)
    sampler = BatchSampler(RandomSampler(dataset), 64, drop_last=False)
    return make_torch_epoch(dataset, 0, sampler=sampler, batch_size=None)
