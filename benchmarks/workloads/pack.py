import time
from functools import partial

import numpy as np

from benchmarks.targets import Target
from benchmarks.workload import Workload

ROW_LENGTH = 2048
WINDOW = 64
SAMPLE_COUNT = 20_000
PADDING_HEADING = "Padding in 10,000 tokens"

workload = Workload(
    f"{SAMPLE_COUNT:,} sequences with log-normal lengths (median 400, sigma 1, at most {ROW_LENGTH:,}), "
    f"packed into rows of {ROW_LENGTH:,} with `split=False`.",
    targets=[
        Target(
            "rows 98% full",
            lambda ours, _: 1 - ours.get_detail_median(PADDING_HEADING) / 10_000,
            "{:.1%}",
            min_value=0.98,
        )
    ],
)


def make_sequences():
    lengths = np.random.default_rng(0).lognormal(np.log(400), 1, SAMPLE_COUNT).clip(1, ROW_LENGTH)
    return [np.ones(length, np.int32) for length in lengths.astype(int)]


def make_measure_fn(rows):
    """Return a function that measures one epoch of the iterable `rows`."""

    def measure_epoch():
        start_time = time.perf_counter()
        token_counts = [np.count_nonzero(row["tokens"]) for row in rows]
        return {
            workload.unit: SAMPLE_COUNT / (time.perf_counter() - start_time),
            PADDING_HEADING: 10_000 * (1 - np.mean(token_counts) / ROW_LENGTH),
        }

    return measure_epoch


def build_headrace(window):
    import stages as st
    from pipeline import Loader

    return make_measure_fn(
        Loader(st.source(make_sequences()) | st.pack(ROW_LENGTH, split=False, window=window))
    )


workload.register_contender(f"Headrace, window={WINDOW}", "ours")(partial(build_headrace, WINDOW))
workload.register_contender("Headrace, window=1", "reference")(partial(build_headrace, 1))


@workload.register_contender(f"Grain, best fit with {WINDOW} bins")
def build_grain():
    import grain

    samples = grain.MapDataset.source([{"tokens": tokens} for tokens in make_sequences()])
    rows = grain.experimental.BestFitPackIterDataset(
        samples.to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"tokens": ROW_LENGTH},
        num_packing_bins=WINDOW,
    )
    return make_measure_fn(rows)
