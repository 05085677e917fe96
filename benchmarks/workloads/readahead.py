import time
from functools import partial

import numpy as np
import psutil

from benchmarks.process import get_pss_bytes
from benchmarks.targets import expect_at_most
from benchmarks.workload import Workload

MIB = 2**20
MEMORY_LIMIT_MIB = 32
SAMPLE_COUNT = 4000
SIZES_BY_PATTERN = {
    "in runs of 1,000": np.where(np.arange(SAMPLE_COUNT) // 1000 % 2, MIB, 1024),
    "at random": np.random.default_rng(0).permutation(np.geomspace(1024, MIB, SAMPLE_COUNT).astype(int)),
}

workload = Workload(
    f"Samples of 1 KiB to 1 MiB through `prefetch(1000)` with `memory=` {MEMORY_LIMIT_MIB} MiB, "
    "for a consumer that often stalls. The metric is the peak size of the samples that were produced but not yet "
    "delivered. The increase in the process tree's PSS also counts copies in transit and allocator caches.",
    unit="MiB buffered",
    single_run=True,
    targets=[expect_at_most(MEMORY_LIMIT_MIB, "MiB")],
)


def measure_read_ahead(sizes, executor, memory):
    import stages as st
    from pipeline import Loader

    produced_bytes = np.memmap("produced_bytes", np.int64, "w+", shape=SAMPLE_COUNT)

    def make_sample(index):
        with open("produced_bytes", "r+b") as file:
            file.seek(index * 8)
            file.write(sizes[index].tobytes())
        return np.ones(sizes[index], np.uint8)

    process = psutil.Process()
    buffered_bytes = []
    pss_readings = []
    delivered_bytes = 0
    arrays = st.source(range(SAMPLE_COUNT)) | st.map(make_sample, executor=executor) | st.prefetch(1000)
    with Loader(arrays, workers=2, memory=memory) as loader:
        time.sleep(0.5)  # for the workers to start
        idle_pss_bytes = get_pss_bytes(process)
        for index, array in enumerate(loader):
            delivered_bytes += array.nbytes
            if index % 200 == 0:
                time.sleep(0.05)
                pss_readings.append(get_pss_bytes(process))
            buffered_bytes.append(produced_bytes.sum() - delivered_bytes)
    if buffered_bytes[-1] or delivered_bytes != sizes.sum():
        raise ValueError(
            f"expected {sizes.sum():,} bytes, but {produced_bytes.sum():,} were produced "
            f"and {delivered_bytes:,} delivered"
        )
    return {
        workload.unit: float(max(buffered_bytes)) / MIB,
        "PSS increase, MiB": (max(pss_readings) - idle_pss_bytes) / MIB,
    }


def register_case(name, role, *arguments):
    workload.register_contender(name, role)(lambda: partial(measure_read_ahead, *arguments))


for pattern, sizes in SIZES_BY_PATTERN.items():
    for executor in ("thread", "process"):
        register_case(f"Sizes {pattern}, {executor} workers", "ours", sizes, executor, MEMORY_LIMIT_MIB * MIB)
register_case(
    "Sizes at random, process workers, no `memory=`",
    "reference",
    SIZES_BY_PATTERN["at random"],
    "process",
    None,
)
