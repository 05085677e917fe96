"""Synthetic JPEG files, for running the image pipelines without a dataset."""

from pathlib import Path

import numpy as np
from PIL import Image

WIDTH_PIXELS = 500
HEIGHT_PIXELS = 375
CLASS_TINTS = [("cold", (0.6, 0.8, 1.0)), ("warm", (1.0, 0.8, 0.6))]


def write_synthetic_images(output_directory: str | Path, image_count: int = 256) -> None:
    """Write `image_count` JPEG files into two class subdirectories of `output_directory`."""
    rng = np.random.default_rng(0)
    # Decoding time depends on the compressed size, so add noise to match the file size of real photos.
    noise = rng.normal(0, 12, (HEIGHT_PIXELS, WIDTH_PIXELS, 1)).astype(np.float32)
    for index in range(image_count):
        class_name, tint = CLASS_TINTS[index % len(CLASS_TINTS)]
        patches = Image.fromarray((rng.integers(256, size=(6, 8, 3)) * tint).astype(np.uint8))
        pixels = np.asarray(patches.resize((WIDTH_PIXELS, HEIGHT_PIXELS))) + noise
        path = Path(output_directory, class_name, f"{index:04}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=95)
