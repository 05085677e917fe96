"""Workload `scaling`: the JPEG decoding rate with one worker and with all of them."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

from benchmarks.gpu import images
from benchmarks.gpu.workload import Contender, EpochFunction, Ratio, Settings, Workload, measure_rate
from pipeline import Loader

BATCH_SIZE = 64
BATCHES_PER_WORKER = 32
TARGET_EFFICIENCY = 14 / 16


def count_images(batch) -> int:
    """Read one pixel of each image in the NHWC `batch`, and return the image count."""
    return len(batch[:, 0, 0, 0].tolist())


def measure_loader(loader: Loader) -> float:
    return measure_rate(loader, lambda batch: count_images(batch["image"]))


@contextmanager
def open_headrace(image_directory: str, worker_count: int) -> Iterator[EpochFunction]:
    with Loader(images.build_pipeline(image_directory, BATCH_SIZE), workers=worker_count) as loader:
        yield partial(measure_loader, loader)


def measure_inline_epoch(image_directory: str) -> float:
    with Loader(images.build_pipeline(image_directory, BATCH_SIZE, "inline"), workers=0) as loader:
        return measure_loader(loader)


@contextmanager
def open_independent_processes(image_directory: str, process_count: int) -> Iterator[EpochFunction]:
    """Run a separate loader in each process. With no shared scheduler, this is the hardware's limit."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(process_count, context) as pool:
        yield lambda: sum(pool.map(measure_inline_epoch, [image_directory] * process_count))


@contextmanager
def open_torch(build_dataset: Callable, image_directory: str, worker_count: int) -> Iterator[EpochFunction]:
    loader = images.build_torch_loader(build_dataset(image_directory), BATCH_SIZE, worker_count)
    yield lambda: measure_rate(loader, lambda batch: count_images(batch[0]))


def build_workload(settings: Settings) -> Workload:
    worker_count = settings.worker_count
    images_per_worker = settings.scale_count(BATCHES_PER_WORKER) * BATCH_SIZE
    small_directory = images.create_image_directory(settings, images_per_worker)
    large_directory = images.create_image_directory(settings, images_per_worker * worker_count)
    one_worker = Contender("Headrace, one worker", partial(open_headrace, small_directory, 1))
    all_workers = Contender(
        f"Headrace, {worker_count} workers", partial(open_headrace, large_directory, worker_count)
    )
    one_process = Contender(
        "one independent process", partial(open_independent_processes, small_directory, 1)
    )
    all_processes = Contender(
        f"{worker_count} independent processes",
        partial(open_independent_processes, small_directory, worker_count),
    )
    pillow = Contender(
        f"torch + Pillow, {worker_count} workers",
        partial(open_torch, images.build_pillow_dataset, large_directory, worker_count),
    )
    torchvision = Contender(
        f"torch + torchvision.io, {worker_count} workers",
        partial(open_torch, images.build_torchvision_dataset, large_directory, worker_count),
    )
    return Workload(
        f"JPEG files, shuffled, a random resized crop to 224 and a flip, in uint8 batches of {BATCH_SIZE}.",
        "images/s",
        [one_worker, all_workers, one_process, all_processes, pillow, torchvision],
        [
            Ratio(all_workers, one_worker, TARGET_EFFICIENCY * worker_count),
            Ratio(all_processes, one_process),
            Ratio(all_workers, all_processes),
            Ratio(all_workers, pillow),
            Ratio(all_workers, torchvision),
        ],
    )
