from functools import partial

from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

BATCH_SIZE = 256
FEW_SOURCES = "Headrace, 5 sources"
MANY_SOURCES = "Headrace, 200 sources"

workload = Workload(
    f"`mix` of streams of integers with equal weights, in batches of {BATCH_SIZE}. No stream ends.",
    sample_count=400_000,
    targets=[expect_speedup(0.5, FEW_SOURCES, contender_name=MANY_SOURCES)],
)


def build_mix(source_count, sample_count):
    import stages as st
    from pipeline import Loader

    sources = [st.source(range(sample_count)) for _ in range(source_count)]
    mixed = st.mix(sources, [1] * source_count) | st.take(sample_count)
    return Loader(mixed | st.batch(BATCH_SIZE)).__iter__


workload.register_contender(FEW_SOURCES, "reference")(partial(build_mix, 5))
workload.register_contender(MANY_SOURCES, "ours")(partial(build_mix, 200))
