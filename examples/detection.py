"""Images and bounding boxes that share a random crop and flip: python examples/detection.py

A record has the path of an image, its boxes as (x1, y1, x2, y2) in pixels, and a label for each box.
"""

import tempfile
from typing import Any

import numpy as np

import stages as st
from pipeline import Loader, Pipeline

PADDING_LABEL = -1


def drop_empty_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    """Remove the boxes outside the crop, which have zero area, and their labels."""
    boxes = sample["boxes"]
    labels = np.asarray(sample["labels"], np.int64)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return {"image": sample["image"], "boxes": boxes[has_area], "labels": labels[has_area]}


def build_pipeline(records: list[dict[str, Any]]) -> Pipeline[Any]:
    return (
        st.source(records)
        | st.shuffle()
        | st.decode_image(size=128, crop="random", scale=(0.2, 1.0), flip=True, boxes="boxes")
        | st.map(drop_empty_boxes)
        | st.batch(16, pad={"boxes": 0, "labels": PADDING_LABEL})
    )


if __name__ == "__main__":
    from synthetic_scenes import write_synthetic_scenes

    with tempfile.TemporaryDirectory() as temporary_directory:
        scenes = write_synthetic_scenes(temporary_directory)
        kept_count = 0
        with Loader(build_pipeline(scenes), seed=0) as loader:
            for batch in loader:
                # Your training step goes here. With at most N boxes per image in this batch,
                # batch["boxes"] is float32 (16, N, 4), batch["labels"] int64 (16, N).
                kept_count += np.count_nonzero(batch["labels"] != PADDING_LABEL)
    box_count = sum(len(scene["boxes"]) for scene in scenes)
    print(f"{kept_count} of {box_count} boxes overlap their crops")
