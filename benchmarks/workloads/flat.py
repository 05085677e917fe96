import numpy as np
import psutil

from benchmarks.process import get_pss_bytes, query_process_tree
from benchmarks.targets import Target
from benchmarks.workload import Workload

SAMPLE_COUNT = 10_000_000
BATCH_SIZE = 1000
EPOCH_COUNT = 1000
# Progress percentages at which to measure. 100 is excluded because the queues are empty then.
EARLY_PERCENTS = range(11, 21)
LATE_PERCENTS = range(90, 100)

workload = Workload(
    "Memory (PSS) and open descriptors of the whole process tree in one long run: the median of ten readings "
    "in its second tenth, against that in its last.",
    unit="Late MiB",
    single_run=True,
    targets=[
        # About half a byte for each sample, or 5 KiB for each epoch.
        Target(
            "grows by at most 4 MiB",
            lambda ours, _: ours.median - ours.get_detail_median("Early MiB"),
            "{:+.1f} MiB",
            max_value=4,
        ),
        Target(
            "no increase in open descriptors",
            lambda ours, _: (
                ours.get_detail_median("Late descriptors") - ours.get_detail_median("Early descriptors")
            ),
            "{:+g}",
            max_value=0,
        ),
    ],
)


def measure_resource_usage(pipeline, sample_count, epoch_count=1):
    from pipeline import Loader

    process = psutil.Process()
    readings = {}
    delivered_count = 0
    with Loader(pipeline, workers=2) as loader:
        for _ in range(epoch_count):
            for batch in loader:
                delivered_count += len(batch)
                percent = 100 * delivered_count // (sample_count * epoch_count)
                if percent not in readings and (percent in EARLY_PERCENTS or percent in LATE_PERCENTS):
                    readings[percent] = (
                        get_pss_bytes(process) / 2**20,
                        sum(query_process_tree(process, "num_fds")),
                    )
    if delivered_count != sample_count * epoch_count:
        raise ValueError(f"expected {sample_count * epoch_count:,} samples, got {delivered_count:,}")
    metrics = {}
    for phase, percents in (("Late", LATE_PERCENTS), ("Early", EARLY_PERCENTS)):
        pss_mib, descriptor_count = np.median([readings[percent] for percent in percents], axis=0).tolist()
        metrics[f"{phase} MiB"] = pss_mib
        metrics[f"{phase} descriptors"] = descriptor_count
    return metrics


def double_numbers(numbers):
    return [2 * number for number in numbers]


@workload.register_contender("10 million samples: indexed, shuffled, process workers", "ours")
def build_indexed():
    import stages as st

    # A call for each sample would take minutes: workers seed the global generators before each call.
    numbers = (
        st.source(range(SAMPLE_COUNT))
        | st.shuffle()
        | st.map_batches(double_numbers, BATCH_SIZE, executor="process")
    )
    return lambda: measure_resource_usage(numbers | st.batch(BATCH_SIZE), SAMPLE_COUNT)


@workload.register_contender("10 million samples: a stream, shuffle buffer of 10,000", "ours")
def build_stream():
    import stages as st

    numbers = st.source(lambda: iter(range(SAMPLE_COUNT))) | st.shuffle(10_000)
    return lambda: measure_resource_usage(numbers | st.batch(BATCH_SIZE), SAMPLE_COUNT)


@workload.register_contender("1,000 epochs: 64 arrays of 32 KiB, process workers", "ours")
def build_many_epochs():
    import stages as st

    rows = (
        st.source(range(64)) | st.shuffle() | st.map(lambda index: np.full(4096, index), executor="process")
    )
    return lambda: measure_resource_usage(rows | st.batch(8), 64, EPOCH_COUNT)
