"""Workload `training`: the ResNet-50 training rate with each loader and with synthetic data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torchvision.models import resnet50

import stages as st
from benchmarks.gpu import images
from benchmarks.gpu.workload import Contender, EpochFunction, Ratio, Settings, Workload, measure_rate
from pipeline import Loader
from stages.torch import to_torch

BATCH_SIZE = 256
STEP_COUNT = 80

type Batch = tuple[torch.Tensor, torch.Tensor]


@cache
def build_training_step() -> Callable[[Batch], int]:
    """Return a function that trains on channels-last images and labels, and returns the image count."""
    torch.backends.cudnn.benchmark = True
    model = resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, fused=True)

    def run_step(batch: Batch) -> int:
        inputs, labels = batch
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return len(labels)

    return run_step


def measure_training(batches: Iterable[Batch]) -> float:
    """Return the rate after the first step, whose latency a full-length epoch would amortize."""
    run_step = build_training_step()
    iterator = iter(batches)
    run_step(next(iterator))
    return measure_rate(iterator, run_step)


@contextmanager
def open_synthetic(step_count: int) -> Iterator[EpochFunction]:
    shape = (BATCH_SIZE, images.CROP_PIXELS, images.CROP_PIXELS, 3)
    inputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda").permute(0, 3, 1, 2)
    labels = torch.randint(2, (BATCH_SIZE,), device="cuda")
    yield partial(measure_training, [(inputs, labels)] * step_count)


@contextmanager
def open_headrace(image_directory: str, worker_count: int) -> Iterator[EpochFunction]:
    normalize = st.normalize(images.MEAN, images.STD, layout="HWC", dtype="bfloat16")
    pipeline = images.build_pipeline(image_directory, BATCH_SIZE) | to_torch("cuda") | normalize
    with Loader(pipeline, workers=worker_count) as loader:
        yield lambda: measure_training(
            (batch["image"].permute(0, 3, 1, 2), batch["label"]) for batch in loader
        )


@contextmanager
def open_torch(image_directory: str, worker_count: int) -> Iterator[EpochFunction]:
    dataset = images.build_torchvision_dataset(image_directory)
    loader = images.build_torch_loader(dataset, BATCH_SIZE, worker_count, pin_memory=True)
    normalize = images.build_normalizer()

    def prepare_batch(batch: Batch) -> Batch:
        inputs, labels = (tensor.to("cuda", non_blocking=True) for tensor in batch)
        return normalize(inputs.permute(0, 3, 1, 2)), labels

    yield lambda: measure_training(map(prepare_batch, loader))


def build_workload(settings: Settings) -> Workload:
    step_count = settings.scale_count(STEP_COUNT)
    arguments = (images.create_image_directory(settings, step_count * BATCH_SIZE), settings.worker_count)
    synthetic = Contender("synthetic data", partial(open_synthetic, step_count), requires_cuda=True)
    headrace = Contender("Headrace", partial(open_headrace, *arguments), requires_cuda=True)
    torch_loader = Contender("torch + torchvision.io", partial(open_torch, *arguments), requires_cuda=True)
    return Workload(
        f"ResNet-50 in bfloat16, channels last, batches of {BATCH_SIZE} random crops, after the first step.",
        "images/s",
        [synthetic, headrace, torch_loader],
        [Ratio(headrace, synthetic, 0.97), Ratio(torch_loader, synthetic)],
    )
