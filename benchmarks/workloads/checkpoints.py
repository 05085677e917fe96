import time

from benchmarks.outputs import read_batch
from benchmarks.targets import Target
from benchmarks.workload import Workload
from benchmarks.workloads import jpeg

SAMPLE_COUNT = 512
BASELINE_RATE_HEADING = "No checkpoints, samples/s"
CALL_TIME_HEADING = "µs per call"

workload = Workload(
    "`jpeg` with `state_dict()` after every batch, in epochs that alternate with epochs without it. "
    "The fraction of time spent in the calls has the lower variance of the two metrics.",
    prepare_inputs=jpeg.prepare_inputs,
    targets=[
        Target(
            "under 5% slower",
            lambda ours, _: ours.get_detail_median(BASELINE_RATE_HEADING) / ours.median - 1,
            "{:+.1%}",
            max_value=0.05,
        ),
        Target(
            "under 5% of the time in the calls",
            lambda ours, _: ours.get_detail_median(CALL_TIME_HEADING) / 1e6 * ours.median / jpeg.BATCH_SIZE,
            "{:.2%}",
            max_value=0.05,
        ),
    ],
)


@workload.register_contender("Headrace", "ours")
def build_headrace():
    from pipeline import Loader

    loader = Loader(jpeg.build_pipeline(SAMPLE_COUNT))

    def measure_overhead():
        epoch_seconds = {False: 0.0, True: 0.0}
        call_seconds = []
        for save_state in (False, True, True, False):  # this order cancels linear drift in CPU speed
            start_time = time.perf_counter()
            for batch in loader:
                read_batch(batch)
                if save_state:
                    call_start_time = time.perf_counter()
                    loader.state_dict()
                    call_seconds.append(time.perf_counter() - call_start_time)
            epoch_seconds[save_state] += time.perf_counter() - start_time
        return {
            workload.unit: 2 * SAMPLE_COUNT / epoch_seconds[True],
            BASELINE_RATE_HEADING: 2 * SAMPLE_COUNT / epoch_seconds[False],
            CALL_TIME_HEADING: 1e6 * sum(call_seconds) / len(call_seconds),
        }

    return measure_overhead
