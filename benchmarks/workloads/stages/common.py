"""Input data for the stage benchmarks, and the batching helpers of their baselines."""

import random
from itertools import batched

import numpy as np

import stages as st
from benchmarks.outputs import SAME_SAMPLES, Check
from benchmarks.pairs import Pairs
from benchmarks.workloads.getitem import RowDataset

workload = Pairs(
    "Each source and stage, through `batch(64)`, against a baseline Python generator that does the same work, "
    "in output rows per second. The two alternate in one process, in rounds an eighth as long as those "
    "of the other workloads. A row is 32 float32 and a label behind `__getitem__`, tokens are arrays of 8 to "
    "256 int32, and a text has 12 words. The baseline for `random_map` also seeds an RNG for each sample.",
    min_geometric_mean=0.55,
    min_ratio=0.3,
)
register_baseline = workload.register_baseline

ROW_COUNT = 20_000
_rng = np.random.default_rng(0)
FEATURES = _rng.random((ROW_COUNT, 32), np.float32)
LABELS = _rng.integers(10, size=ROW_COUNT)
ROWS = RowDataset(FEATURES, LABELS)
HALF_DATASETS = [RowDataset(FEATURES[offset::2], LABELS[offset::2]) for offset in range(2)]
TOKENS = [_rng.integers(1, 50_000, size, np.int32) for size in _rng.integers(8, 257, ROW_COUNT // 2)]
_word_rng = random.Random(0)
TEXTS = [" ".join(f"w{_word_rng.randrange(5000)}" for _ in range(12)) for _ in range(ROW_COUNT // 2)]


def _have_similar_quantiles(actual, expected):
    return np.allclose(
        np.quantile(actual, (0.2, 0.45, 0.8)), np.quantile(expected, (0.2, 0.45, 0.8)), rtol=0.1
    )


ANY_ORDER = Check("the same samples", compare_rows=SAME_SAMPLES.compare_rows)
# The pipeline and its baseline use different RNGs, so only their distributions are comparable.
SAME_DISTRIBUTION = Check(
    "the same shapes and quantiles", lambda features, *_: features[:, 0].tolist(), _have_similar_quantiles
)


def iterate_rows(dataset=ROWS, indices=None):
    if indices is None:
        indices = range(len(dataset))
    return (dataset[index] for index in indices)


def stack_rows(group):
    # np.array is faster than np.stack.
    return tuple(map(np.array, zip(*group, strict=True)))


def make_batches(samples, collate=stack_rows):
    return map(collate, batched(samples, 64, strict=False))


async def make_batches_async(samples):
    group = []
    async for sample in samples:
        group.append(sample)
        if len(group) == 64:
            yield stack_rows(group)
            group = []
    if group:
        yield stack_rows(group)


def wrap_stage(stage, data=ROWS):
    return st.source(data) | stage | st.batch(64)
