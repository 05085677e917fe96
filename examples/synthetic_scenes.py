"""Synthetic images of colored rectangles, with masks and boxes, for the segmentation and detection examples."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

WIDTH_PIXELS = 320
HEIGHT_PIXELS = 240
CLASS_NAMES = ["background", "red", "green", "blue"]
CLASS_COLORS = np.array([(128, 128, 128), (220, 30, 30), (30, 220, 30), (30, 30, 220)], np.uint8)


def write_synthetic_scenes(output_directory: str | Path, scene_count: int = 64) -> list[dict[str, Any]]:
    """Write a JPEG and a palette PNG for each scene. Return their paths with the scene's boxes and labels."""
    rng = np.random.default_rng(0)
    half_size = np.array([WIDTH_PIXELS, HEIGHT_PIXELS]) // 2
    records = []
    for index in range(scene_count):
        class_indices = np.zeros((HEIGHT_PIXELS, WIDTH_PIXELS), np.uint8)
        boxes = []
        labels = []
        for quadrant in rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])[: rng.integers(1, 5)]:
            left, top = (quadrant * half_size + rng.integers(0, half_size // 2)).tolist()
            width, height = rng.integers(24, half_size // 2).tolist()
            label = int(rng.integers(1, len(CLASS_NAMES)))
            class_indices[top : top + height, left : left + width] = label
            boxes.append([left, top, left + width, top + height])
            labels.append(label)
        image_path = Path(output_directory, f"{index:04}.jpg")
        Image.fromarray(CLASS_COLORS[class_indices]).save(image_path, quality=95, subsampling="4:4:4")
        mask_path = image_path.with_suffix(".png")
        mask = Image.fromarray(class_indices)
        mask.putpalette(CLASS_COLORS.tobytes())
        mask.save(mask_path)
        records.append({"image": str(image_path), "mask": str(mask_path), "boxes": boxes, "labels": labels})
    return records
