"""Videos to batches of clips: python examples/video_clips.py [DIRECTORY]

DIRECTORY contains one subdirectory of MP4 files for each class. Without it, synthetic videos are used.
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np

import stages as st
from pipeline import Loader

PIXELS_PER_FRAME = {"left": 2, "right": -2}  # the camera motion of each synthetic class


def write_synthetic_video(
    path: Path, class_name: str, frame_count: int, height: int, width: int, seed: int
) -> None:
    """Write an H.264 video of a texture that moves in the direction `class_name`."""
    rng = np.random.default_rng(seed)
    patches = av.VideoFrame.from_ndarray(rng.integers(32, 224, (9, 16, 3), np.uint8))
    noise = rng.integers(32, size=(height, width, 1), dtype=np.uint8)
    texture = patches.to_ndarray(width=width, height=height) + noise
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, width=width, height=height)
        for index in range(frame_count):
            pixels = np.roll(texture, -index * PIXELS_PER_FRAME[class_name], axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def main(directory: Path) -> None:
    paths = sorted(directory.glob("*/*.mp4"))
    classes = sorted({path.parent.name for path in paths})
    videos = st.source([{"video": str(path), "label": classes.index(path.parent.name)} for path in paths])

    # Add flip=True if the labels do not depend on left and right.
    decode_random_clip = st.decode_video(8, stride=4, clip="random", size=224, crop="random")
    train = videos | st.shuffle() | decode_random_clip | st.batch(4)
    validation = videos | st.decode_video(8, stride=4, size=224, crop="center") | st.batch(4)

    for name, pipeline in [("train", train), ("validation", validation)]:
        with Loader(pipeline, seed=0) as loader:
            for batch in loader:
                # Your training or validation step goes here.
                print(f"{name}: clips {batch['video'].shape}, labels {batch['label'].tolist()}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for index, class_name in enumerate(["left", "right"] * 2):
                video_path = Path(temporary_directory, class_name, f"{index}.mp4")
                write_synthetic_video(video_path, class_name, 40, height=72, width=128, seed=index)
            main(Path(temporary_directory))
