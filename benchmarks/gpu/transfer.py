"""Workload `transfer`: the rate at which 38.5 MB batches reach the CUDA device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch

import stages as st
from benchmarks.gpu.images import CROP_PIXELS, build_torch_loader
from benchmarks.gpu.workload import Contender, EpochFunction, Ratio, Settings, Workload, measure_rate
from pipeline import Loader
from stages.torch import to_torch

BATCH_SIZE = 256
BATCH_COUNT = 384
BATCH_SHAPE = (BATCH_SIZE, CROP_PIXELS, CROP_PIXELS, 3)


@cache
def create_image() -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=BATCH_SHAPE[1:], dtype=np.uint8)


class ConstantImages:
    """A dataset that returns one image for every index, so that collation is the workers' only cost."""

    def __init__(self, batch_count: int) -> None:
        self._image_count = batch_count * BATCH_SIZE

    def __len__(self) -> int:
        return self._image_count

    def __getitem__(self, index: int) -> np.ndarray:
        return create_image()


def count_gigabytes(batch: torch.Tensor) -> float:
    """Read one pixel of each image in `batch`, without waiting for the device, and return its size in GB."""
    batch[:, 0, 0, 0].max()
    return batch.nbytes / 1e9


def copy_to_device(batch: torch.Tensor) -> float:
    return count_gigabytes(batch.to("cuda", non_blocking=True))


@contextmanager
def open_bare_copy(batch_count: int, *, pin_memory: bool) -> Iterator[EpochFunction]:
    batch = torch.ones(BATCH_SHAPE, dtype=torch.uint8, pin_memory=pin_memory)
    yield lambda: measure_rate([batch] * batch_count, copy_to_device)


@contextmanager
def open_headrace(batch_count: int, worker_count: int, device: str) -> Iterator[EpochFunction]:
    samples = st.source(ConstantImages(batch_count), executor="process")
    pipeline = samples | st.shuffle() | st.batch(BATCH_SIZE) | to_torch(device)
    with Loader(pipeline, workers=worker_count) as loader:
        yield lambda: measure_rate(loader, count_gigabytes)


@contextmanager
def open_torch(batch_count: int, worker_count: int) -> Iterator[EpochFunction]:
    loader = build_torch_loader(ConstantImages(batch_count), BATCH_SIZE, worker_count, pin_memory=True)
    yield lambda: measure_rate(loader, copy_to_device)


def build_workload(settings: Settings) -> Workload:
    batch_count = settings.scale_count(BATCH_COUNT)
    open_pipeline = partial(open_headrace, batch_count, settings.worker_count)
    pinned = Contender(
        "bare pinned copy", partial(open_bare_copy, batch_count, pin_memory=True), requires_cuda=True
    )
    pageable = Contender(
        "bare pageable copy", partial(open_bare_copy, batch_count, pin_memory=False), requires_cuda=True
    )
    host_only = Contender('Headrace, to_torch("cpu")', partial(open_pipeline, "cpu"))
    headrace = Contender('Headrace, to_torch("cuda")', partial(open_pipeline, "cuda"), requires_cuda=True)
    torch_loader = Contender(
        "torch, pin_memory=True", partial(open_torch, batch_count, settings.worker_count), requires_cuda=True
    )
    return Workload(
        f"uint8 batches of shape {BATCH_SHAPE}, collated by worker processes and copied to the device.",
        "GB/s",
        [pinned, pageable, host_only, headrace, torch_loader],
        [Ratio(headrace, pinned, 0.8), Ratio(headrace, torch_loader, 1)],
    )
