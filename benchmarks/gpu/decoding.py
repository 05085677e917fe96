"""Workload `decoding`: JPEG files to normalized crops on the CUDA device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

import stages as st
from benchmarks.gpu import images
from benchmarks.gpu.workload import Contender, EpochFunction, Ratio, Settings, Workload, measure_rate
from pipeline import Loader
from stages.torch import to_torch

BATCH_SIZE = 256
BATCH_COUNT = 64


@contextmanager
def open_headrace(image_directory: str, worker_count: int) -> Iterator[EpochFunction]:
    normalize = st.normalize(images.MEAN, images.STD, dtype="bfloat16")
    pipeline = images.build_pipeline(image_directory, BATCH_SIZE) | to_torch("cuda") | normalize
    with Loader(pipeline, workers=worker_count) as loader:
        yield lambda: measure_rate(loader, lambda batch: len(batch["image"]))


@contextmanager
def open_torchvision(image_directory: str) -> Iterator[EpochFunction]:
    paths = [path for path, _ in ImageFolder(image_directory).samples]
    augment = v2.Compose([v2.RandomResizedCrop(images.CROP_PIXELS), v2.RandomHorizontalFlip()])
    normalize = images.build_normalizer()

    def decode_batch(indices: torch.Tensor) -> int:
        # Reading cached files here is cheaper than receiving one tensor per file from a worker.
        files = [read_file(paths[index]) for index in indices.tolist()]
        decoded = decode_jpeg(files, ImageReadMode.RGB, device="cuda")
        return len(normalize(torch.stack([augment(image) for image in decoded])))

    yield lambda: measure_rate(torch.randperm(len(paths)).split(BATCH_SIZE), decode_batch)


def build_workload(settings: Settings) -> Workload:
    image_directory = images.create_image_directory(settings, settings.scale_count(BATCH_COUNT) * BATCH_SIZE)
    headrace = Contender(
        f"Headrace, decoding in {settings.worker_count} workers",
        partial(open_headrace, image_directory, settings.worker_count),
        requires_cuda=True,
    )
    torchvision = Contender(
        "torchvision, decoding on the device", partial(open_torchvision, image_directory), requires_cuda=True
    )
    return Workload(
        f"JPEG files to normalized random crops on the device, in bfloat16 batches of {BATCH_SIZE}.",
        "images/s",
        [headrace, torchvision],
        [Ratio(headrace, torchvision)],
    )
