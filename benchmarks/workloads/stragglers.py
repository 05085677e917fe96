import asyncio
import random
import time
from dataclasses import replace

import numpy as np

from benchmarks.outputs import SAME_SAMPLES
from benchmarks.peers import CORE_COUNT
from benchmarks.targets import expect_fraction_of_limit, expect_speedup
from benchmarks.workload import Workload

HEADRACE_ASYNC = "Headrace, async def"
HEADRACE_PROCESS = "Headrace, process workers"
ASYNCIO_BASELINE = "bare tasks"
LATENCY_SECONDS = 0.002
CONCURRENCY = 32
COMPUTE_SECONDS = 0.0005
MEAN_SLOWDOWN = (49 + 100) / 50  # the mean of get_slowdown over all samples

workload = Workload(
    "One sample in fifty, at random indices, takes 100 times as long; `ordered=False`, in batches of 64. "
    "The `async def` usually waits 2 ms, with 32 concurrent calls. asyncio's timers fire late, so its limit is "
    "measured, by bare tasks. The workers usually compute for 0.5 ms, and their limit is full use of every core.",
    sample_count=16_000,
    checks=[replace(SAME_SAMPLES, sample_count=500)],
    targets=[
        expect_speedup(0.9, ASYNCIO_BASELINE, contender_name=HEADRACE_ASYNC),
        expect_fraction_of_limit(
            CORE_COUNT / (COMPUTE_SECONDS * MEAN_SLOWDOWN), 0.9, contender_name=HEADRACE_PROCESS
        ),
    ],
)


def make_shuffled_numbers(count):
    return random.Random(0).sample(range(count), count)


def get_slowdown(number):
    return 1 if number % 50 else 100


async def simulate_io(number):
    await asyncio.sleep(LATENCY_SECONDS * get_slowdown(number))
    return number


def simulate_compute(number):
    deadline = time.thread_time() + COMPUTE_SECONDS * get_slowdown(number)
    while time.thread_time() < deadline:
        pass
    return number


def make_unordered_epoch(sample_count, function, **options):
    import stages as st
    from pipeline import Loader

    results = st.source(make_shuffled_numbers(sample_count)) | st.map(function, ordered=False, **options)
    return Loader(results | st.batch(64)).__aiter__


@workload.register_contender(HEADRACE_ASYNC, "ours")
def build_coroutines(sample_count):
    return make_unordered_epoch(sample_count, simulate_io, concurrency=CONCURRENCY)


@workload.register_contender(ASYNCIO_BASELINE, "reference")
def build_asyncio_tasks(sample_count):
    order = make_shuffled_numbers(sample_count)

    async def iterate_epoch():
        pending_numbers = iter(order)

        async def process_pending():
            return [await simulate_io(number) for number in pending_numbers]

        # No streaming: the batches are yielded after all calls have completed.
        results = np.concatenate(await asyncio.gather(*(process_pending() for _ in range(CONCURRENCY))))
        for batch in np.split(results, range(64, sample_count, 64)):
            yield batch

    return iterate_epoch


@workload.register_contender(HEADRACE_PROCESS, "ours", sample_count=1_500 * CORE_COUNT)
def build_process_workers(sample_count):
    return make_unordered_epoch(sample_count, simulate_compute, executor="process")
