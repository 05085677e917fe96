"""Each contender runs alone on its own local cluster, because idle actors keep their CPUs reserved."""

import os
import statistics
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.consumer import Consumer
from benchmarks.process import query_process_tree
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads import jpeg
from benchmarks.workloads.jpeg import BATCH_SIZE, link_photos

SAMPLE_COUNT = 2048
ROUND_COUNT = 3
# Ray Data runs tasks, whose workers are reused. An actor pool would restart and import torch in each epoch.
RAY_DATA_CANDIDATES = [
    {"decoder": decoder, "block_size": block_size}
    for decoder in ("torchvision", "Pillow")
    for block_size in (BATCH_SIZE, 4 * BATCH_SIZE)
]

workload = Workload(
    f"`jpeg` on a local Ray cluster, in epochs of {SAMPLE_COUNT:,}. Ray Data gets the fastest of Pillow and "
    "torchvision.io, and of two block sizes. CPU time is for a batch of 9.6 MB, or of 0.2 MB "
    "(crops to 32) where it says small.",
    single_run=True,
    prepare_inputs=jpeg.prepare_inputs,
    checks=jpeg.workload.checks,
    targets=[expect_speedup(2, "Ray Data")],
)


def measure_epochs(epoch_fn):
    def get_cpu_seconds():
        consumer_seconds = time.process_time()
        cpu_times = query_process_tree(psutil.Process(), "cpu_times")
        return consumer_seconds, sum(entry.user + entry.system for entry in cpu_times)

    consumer = Consumer()
    consumer.time_epochs(epoch_fn, 0)
    cpu_before = get_cpu_seconds()
    rates = [consumer.time_epochs(epoch_fn, 0)[0] for _ in range(ROUND_COUNT)]
    cpu_seconds = np.subtract(get_cpu_seconds(), cpu_before)
    batch_count = ROUND_COUNT * SAMPLE_COUNT / BATCH_SIZE
    consumer_microseconds, total_microseconds = cpu_seconds * 1e6 / batch_count
    return {
        workload.unit: statistics.median(rates),
        "CPU µs/batch": total_microseconds,
        "In user's process, µs": consumer_microseconds,
    }


def make_headrace_epoch(executor, sample_count, train=True, size=224):
    import stages as st
    from pipeline import Loader

    os.environ.pop("RAY_ADDRESS", None)
    photos = st.image_folder(link_photos(sample_count))
    if train:
        photos |= st.shuffle()
    decode = st.decode_image(size=size, executor=executor, **jpeg.get_crop_options(train))
    return Loader(photos | decode | st.batch(BATCH_SIZE)).__iter__


def build_headrace(executor, sample_count=None, train=True):
    def measure_contender():
        large_epoch_fn = make_headrace_epoch(executor, SAMPLE_COUNT)
        metrics = measure_epochs(large_epoch_fn)
        small_metrics = measure_epochs(make_headrace_epoch(executor, SAMPLE_COUNT, size=32))
        del large_epoch_fn  # this reference kept the cluster running
        return metrics | {"In user's process, small": small_metrics["In user's process, µs"]}

    if sample_count:
        return make_headrace_epoch(executor, sample_count, train)
    return measure_contender


workload.register_contender("Headrace, Ray", "ours")(partial(build_headrace, "ray"))
workload.register_contender("Headrace, processes", "reference")(partial(build_headrace, "process"))


@cache
def get_transform(decoder, train):
    """Return a function that loads an image path and applies the torch transforms of `jpeg`."""
    build_torch_loader = jpeg.build_torch_pillow if decoder == "Pillow" else jpeg.build_torchvision
    photos = build_torch_loader(BATCH_SIZE, 0, train).__self__.dataset
    return lambda path: np.asarray(photos.transform(photos.loader(path)))


def decode_block(block, decoder, train):
    return {
        "image": np.stack(list(map(get_transform(decoder, train), block["path"]))),
        "label": block["label"],
    }


def make_ray_data_epoch(sample_count, train, decoder, block_size):
    import pyarrow as pa
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = not train
    paths = sorted(Path(link_photos(sample_count)).glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    table = pa.table({"path": list(map(str, paths)), "label": labels})
    rng = np.random.default_rng(0)

    def iterate_epoch():
        # Shuffling the paths here is far cheaper than Ray Data's own shuffle.
        order = rng.permutation(sample_count) if train else np.arange(sample_count)
        blocks = [
            table.take(order[start : start + block_size]) for start in range(0, sample_count, block_size)
        ]
        photos = ray.data.from_arrow(blocks).map_batches(
            decode_block,
            fn_kwargs={"decoder": decoder, "train": train},
            batch_size=BATCH_SIZE,
        )
        yield from photos.iter_batches(batch_size=BATCH_SIZE, prefetch_batches=2)

    return iterate_epoch


@workload.register_contender("Ray Data")
def build_ray_data(sample_count=None, train=True):
    import logging

    from pipeline.executors.ray.cluster import ClusterClient

    os.environ.pop("RAY_ADDRESS", None)
    link_photos(BATCH_SIZE)  # create the symlinks now, so that workers do not race to do it
    ClusterClient().connect()  # the cluster that Headrace starts for itself
    __import__("ray.data")
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    def measure_candidate(settings):
        return Consumer().time_epochs(make_ray_data_epoch(SAMPLE_COUNT // 2, True, **settings), 0)[0]

    def measure_contender():
        measure_candidate(RAY_DATA_CANDIDATES[0])  # starts its workers
        best_settings = max(RAY_DATA_CANDIDATES, key=measure_candidate)
        return measure_epochs(make_ray_data_epoch(SAMPLE_COUNT, True, **best_settings))

    if sample_count:
        return make_ray_data_epoch(sample_count, train, "Pillow", BATCH_SIZE)
    return measure_contender
