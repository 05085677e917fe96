import json
import os
import signal
import time
from itertools import islice

from benchmarks.targets import expect_at_most
from benchmarks.workload import Workload

RESUME = "Headrace, resume at 99%"
KILL = "Headrace, a killed worker"

workload = Workload(
    "Resume: from building a `Loader` to its first batch, with a state saved at 99% of 10 million shuffled, "
    "indexed samples and process workers. A killed worker: how much longer an epoch of 1,000 samples of 2 ms "
    "takes when one of two workers gets SIGKILL after a tenth of it. Both check the samples that follow.",
    unit="ms",
    targets=[
        expect_at_most(1000, "ms", contender_name=RESUME),
        expect_at_most(500, "ms", contender_name=KILL),
    ],
)


@workload.register_contender(RESUME, "ours")
def build_resume():
    import stages as st
    from pipeline import Loader

    numbers = st.source(range(10_000_000)) | st.shuffle() | st.map(float, executor="process") | st.batch(1000)
    with Loader(numbers, workers=0) as loader:  # the fastest way to reach the 99% position
        batches = iter(loader)
        next(islice(batches, 9899, None))
        saved_state = json.dumps(loader.state_dict())
        expected = next(batches).tolist()

    def measure_resume_ms():
        start_time = time.perf_counter()
        with Loader(numbers) as loader:
            loader.load_state_dict(json.loads(saved_state))
            batch = next(iter(loader))
            elapsed_seconds = time.perf_counter() - start_time
        if batch.tolist() != expected:
            raise ValueError("the first batch after resuming differs from that of the uninterrupted run")
        return 1000 * elapsed_seconds

    return measure_resume_ms


def get_pid_after_delay(index):
    time.sleep(0.002)
    return index, os.getpid()


@workload.register_contender(KILL, "ours")
def build_killed_worker():
    import stages as st
    from pipeline import Loader

    loader = Loader(
        st.source(range(1000)) | st.map(get_pid_after_delay, executor="process") | st.batch(10), workers=2
    )

    def time_epoch(kill):
        delivered_indices = []
        start_time = time.perf_counter()
        for indices, worker_pids in loader:
            delivered_indices += indices.tolist()
            if kill and len(delivered_indices) == 100:
                os.kill(worker_pids[-1], signal.SIGKILL)
        if delivered_indices != list(range(1000)):
            raise ValueError("samples were lost, repeated or out of order")
        return time.perf_counter() - start_time

    return lambda: 1000 * (time_epoch(kill=True) - time_epoch(kill=False))
