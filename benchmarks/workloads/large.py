import os
from itertools import batched

import numpy as np

from benchmarks.outputs import SAME_BATCHES
from benchmarks.peers import (
    CORE_COUNT,
    GRAIN_CANDIDATES,
    TORCH_CANDIDATES,
    make_grain_iterable,
    make_spdl_epoch,
    make_torch_epoch,
)
from benchmarks.targets import expect_less_memory, expect_speedup
from benchmarks.workload import Workload

workload = Workload(
    "`__getitem__` makes a 784x784 float32 array, in batches of 32. Headrace uses process workers.",
    sample_count=512,
    checks=[SAME_BATCHES],
    targets=[expect_speedup(10, "torch"), expect_speedup(3), expect_less_memory("torch")],
)


class SquareArrayDataset:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full((784, 784), index, np.float32)


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.source(SquareArrayDataset(sample_count), executor="process") | st.batch(32)


@workload.register_contender("torch", candidates=TORCH_CANDIDATES)
def build_torch(sample_count, workers):
    return make_torch_epoch(SquareArrayDataset(sample_count), workers, batch_size=32)


@workload.register_contender("torch with THP_MEM_ALLOC_ENABLE=1", candidates=TORCH_CANDIDATES[:2])
def build_torch_huge_pages(sample_count, workers):
    # Page faults take much of torch's time here. numpy requests transparent huge pages by default.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    return build_torch(sample_count, workers)


@workload.register_contender("Grain", candidates=GRAIN_CANDIDATES)
def build_grain(sample_count, threads):
    import grain

    return make_grain_iterable(
        grain.MapDataset.source(SquareArrayDataset(sample_count)).batch(32), threads
    ).__iter__


@workload.register_contender(
    "SPDL", candidates=[{"threads": threads} for threads in (CORE_COUNT, 2 * CORE_COUNT)]
)
def build_spdl(sample_count, threads):
    from spdl.pipeline import PipelineBuilder

    dataset = SquareArrayDataset(sample_count)

    def load_batch(indices):
        return np.stack([dataset[index] for index in indices])

    builder = PipelineBuilder().add_source(list(batched(range(sample_count), 32, strict=False)))
    return make_spdl_epoch(
        builder.pipe(load_batch, concurrency=threads, output_order="input").add_sink(), threads
    )
