"""Images and masks that share a random crop and flip: python examples/segmentation.py

Each JPEG has a mask beside it: a palette PNG of the same name, whose indices are the classes.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import stages as st
from pipeline import Loader, Pipeline


def add_mask_path(image_path: str) -> dict[str, object]:
    return {"image": image_path, "mask": Path(image_path).with_suffix(".png")}


def build_pipeline(directory: str | Path) -> Pipeline[Any]:
    return (
        st.files(f"{directory}/*.jpg")
        | st.shuffle()
        | st.map(add_mask_path)
        | st.decode_image(size=128, crop="random", scale=(0.25, 1.0), flip=True, masks=["mask"])
        | st.batch(16)
    )


if __name__ == "__main__":
    from synthetic_scenes import CLASS_NAMES, write_synthetic_scenes

    with tempfile.TemporaryDirectory() as temporary_directory:
        write_synthetic_scenes(temporary_directory)
        pixel_counts = np.zeros(len(CLASS_NAMES), np.int64)
        with Loader(build_pipeline(temporary_directory), seed=0) as loader:
            for batch in loader:
                # Your training step goes here.
                # batch["image"] is uint8 (16, 128, 128, 3), batch["mask"] uint8 (16, 128, 128).
                pixel_counts += np.bincount(batch["mask"].ravel(), minlength=len(CLASS_NAMES))
    for class_name, pixel_count in zip(CLASS_NAMES, pixel_counts, strict=True):
        print(f"{class_name}: {pixel_count} pixels")
