from benchmarks.outputs import SAME_SAMPLES
from benchmarks.peers import GRAIN_CANDIDATES, TORCH_CANDIDATES, make_grain_iterable, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads.arrays import make_arrays

TORCH_NUMPY = "torch, the same numpy dataset"
TORCH_TENSORS = "torch, a dataset of tensors"

workload = Workload(
    "The data of `arrays` behind `__getitem__`, shuffled, in batches of 64.",
    sample_count=60_000,
    checks=[SAME_SAMPLES],
    targets=[expect_speedup(3, TORCH_NUMPY), expect_speedup(3, TORCH_TENSORS)],
)


class RowDataset:
    def __init__(self, rows, labels):
        self.rows = rows
        self.labels = labels

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.labels[index]


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.source(RowDataset(*make_arrays(sample_count))) | st.shuffle() | st.batch(64)


@workload.register_contender(TORCH_NUMPY, candidates=TORCH_CANDIDATES)
def build_torch(sample_count, workers):
    return make_torch_epoch(RowDataset(*make_arrays(sample_count)), workers, batch_size=64, shuffle=True)


@workload.register_contender(TORCH_TENSORS, candidates=TORCH_CANDIDATES)
def build_torch_tensors(sample_count, workers):
    import torch

    rows, labels = make_arrays(sample_count)
    return make_torch_epoch(RowDataset(torch.from_numpy(rows), labels), workers, batch_size=64, shuffle=True)


@workload.register_contender("Grain", candidates=GRAIN_CANDIDATES)
def build_grain(sample_count, threads):
    import grain

    dataset = grain.MapDataset.source(RowDataset(*make_arrays(sample_count))).shuffle(seed=0).batch(64)
    return make_grain_iterable(dataset, threads).__iter__
