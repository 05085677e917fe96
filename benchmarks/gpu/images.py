"""The JPEG dataset, and the equivalent Headrace and torch loaders that the image workloads share."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import stages as st
from benchmarks.gpu.workload import Settings
from benchmarks.workloads.jpeg import load_pillow_image
from pipeline import Pipeline

CROP_PIXELS = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def create_image_directory(settings: Settings, image_count: int) -> str:
    """Create class directories with `image_count` symbolic links to `settings.photo_paths`."""
    root = Path(tempfile.mkdtemp(dir=settings.scratch_directory))
    for index in range(image_count):
        photo_path = settings.photo_paths[index * len(settings.photo_paths) // image_count]
        link_path = root / photo_path.parent.name / f"{index:06}.jpg"
        link_path.parent.mkdir(exist_ok=True)
        link_path.symlink_to(photo_path)
    return str(root)


def build_pipeline(image_directory: str, batch_size: int, executor: str | None = None) -> Pipeline:
    decode = st.decode_image(size=CROP_PIXELS, crop="random", flip=True, executor=executor)
    return st.image_folder(image_directory) | st.shuffle() | decode | st.batch(batch_size)


def build_pillow_dataset(image_directory: str) -> Dataset:
    return _build_dataset(image_directory, load_pillow_image, np.array)


def build_torchvision_dataset(image_directory: str) -> Dataset:
    return _build_dataset(image_directory, _decode_with_torchvision, lambda image: image.permute(1, 2, 0))


def build_torch_loader(dataset: Dataset, batch_size: int, worker_count: int, **options: object) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=True,
        multiprocessing_context="fork",
        **options,
    )


def build_normalizer() -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that normalizes uint8 NCHW batches on the CUDA device, to bfloat16."""
    mean = torch.tensor(MEAN, device="cuda").view(3, 1, 1) * 255
    std = torch.tensor(STD, device="cuda").view(3, 1, 1) * 255
    return lambda images: images.float().sub_(mean).div_(std).bfloat16()


def _build_dataset(image_directory: str, decode: Callable, convert_to_hwc: Callable) -> Dataset:
    transform = v2.Compose([v2.RandomResizedCrop(CROP_PIXELS), v2.RandomHorizontalFlip(), convert_to_hwc])
    return ImageFolder(image_directory, transform, loader=decode)


def _decode_with_torchvision(path: str) -> torch.Tensor:
    return decode_image(path, mode="RGB", apply_exif_orientation=True)
