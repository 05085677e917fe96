import json
import logging
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.targets import Target
from benchmarks.workload import Workload

BATCH_SIZE = 64
BATCH_COUNT = 64
WORKER_COUNT = 4
IMAGE_SHAPE = (224, 224, 3)
TASKS_HEADING = "Tasks/100 batches"
MAX_TASKS_PER_BATCH = 1.2
SECONDS_BY_SPEED = {"fast": 0.03, "slow": 0.3}
MAX_MICROSECONDS_BY_CASE = {"map": 1000, "skip": 2500, "filter": 2500}
FAILURE_INTERVAL = 1000  # in samples
FILTER_INTERVAL = 10

workload = Workload(
    f"CPU time in the user's process for a batch of {BATCH_SIZE} images of 224x224, from {WORKER_COUNT} workers "
    f"that sleep, in an epoch of {BATCH_COUNT} batches. A fast batch takes a worker 30 ms, and a slow one 300 ms. "
    f'With `on_error="skip"`, one sample in {FAILURE_INTERVAL:,} fails. The filter drops one in {FILTER_INTERVAL}. '
    "The workers' tasks are counted in the trace of the preceding epoch.",
    unit="CPU µs/batch",
    single_run=True,
    targets=[],
)


def load_image(index, sample_seconds, may_fail):
    time.sleep(sample_seconds)
    if may_fail and index % FAILURE_INTERVAL == FAILURE_INTERVAL // 2:
        raise ValueError(f"image {index} is damaged")
    return {"image": np.full(IMAGE_SHAPE, index % 256, np.uint8), "label": index}


def build_pipeline(case, batch_seconds):
    import stages as st

    load = partial(load_image, sample_seconds=batch_seconds / BATCH_SIZE, may_fail=case == "skip")
    options = {"on_error": "skip", "max_failures": BATCH_COUNT} if case == "skip" else {}
    images = st.source(range(BATCH_COUNT * BATCH_SIZE)) | st.map(load, executor="process", **options)
    if case == "filter":
        images |= st.filter(lambda sample: sample["label"] % FILTER_INTERVAL > 0)
    return images | st.batch(BATCH_SIZE)


def count_worker_tasks(trace_path):
    consumer_event, *events = json.loads(trace_path.read_text())["traceEvents"]
    return sum(event["ph"] == "X" and event["pid"] != consumer_event["pid"] for event in events)


def measure_consumer_cost(case, batch_seconds):
    from pipeline import Loader

    logging.getLogger("headrace").setLevel(logging.ERROR)
    trace_path = Path("consumer_cost.json")
    with Loader(build_pipeline(case, batch_seconds), workers=WORKER_COUNT) as loader:
        with loader.trace(trace_path):
            batch_count = sum(1 for _ in loader)
        start_seconds = time.process_time()
        for _ in loader:
            pass
        cpu_seconds = time.process_time() - start_seconds
    return {
        workload.unit: 1e6 * cpu_seconds / batch_count,
        TASKS_HEADING: 100 * count_worker_tasks(trace_path) / batch_count,
    }


def register_case(case, speed):
    name = f"{case}, {speed} batches"
    measure = partial(measure_consumer_cost, case, SECONDS_BY_SPEED[speed])
    workload.register_contender(name, "ours")(lambda: measure)
    max_microseconds = MAX_MICROSECONDS_BY_CASE[case]
    cpu_target = Target(
        f"at most {max_microseconds:,} {workload.unit}",
        lambda ours, _: ours.median,
        "{:,.0f} µs",
        max_value=max_microseconds,
        contender_name=name,
    )
    workload.targets = [*workload.targets, cpu_target]


workload.targets = [
    Target(
        f"at most {MAX_TASKS_PER_BATCH} tasks a batch",
        lambda ours, _: ours.get_detail_median(TASKS_HEADING) / 100,
        "{:.2f}",
        max_value=MAX_TASKS_PER_BATCH,
    )
]
for case in MAX_MICROSECONDS_BY_CASE:
    for speed in SECONDS_BY_SPEED:
        register_case(case, speed)
