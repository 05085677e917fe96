"""Fashion-MNIST through two branches: python examples/fashion_mnist.py [DIRECTORY] [--batch SIZE]

Rows with a label below 5 train one small network, and the other rows another.
DIRECTORY contains the IDX files. The default is the path of Debian's dataset-fashion-mnist package.
"""

import argparse
import gzip
import struct
import tempfile
from pathlib import Path

import numpy as np

import stages as st
from pipeline import Loader

IMAGES_FILENAME = "train-images-idx3-ubyte.gz"
LABELS_FILENAME = "train-labels-idx1-ubyte.gz"
LEARNING_RATE = 0.03


def scale_images(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), 784).astype(np.float32) / 127.5 - 1


def main(directory: Path, batch_size: int) -> None:
    train = (
        st.idx(directory / IMAGES_FILENAME, directory / LABELS_FILENAME)
        | st.shuffle(buffer=8192)
        | st.batch(batch_size)
        | st.map(scale_images, field=0)  # after batch, so one call scales many images
        | st.take(400)
    )
    low_net = Network(seed=0)
    high_net = Network(seed=1)

    with Loader(train, seed=0) as loader:
        losses = []
        for batch in loader:
            mask = batch[1] < 5
            low_rows, high_rows = st.split_rows(batch, mask)
            low_losses = low_net.train_step(*low_rows)
            high_losses = high_net.train_step(*high_rows)
            row_losses = st.merge_rows(low_losses, high_losses, mask)  # in the batch's row order
            losses.append(row_losses.mean())
            if loader.position % 25 == 0:
                print(f"step {loader.position}: loss {np.mean(losses[-25:]):.3f}")


class Network:
    """One hidden layer and a softmax."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.hidden_weights = rng.normal(0, 0.03, (784, 32)).astype(np.float32)
        self.output_weights = rng.normal(0, 0.03, (32, 10)).astype(np.float32)

    def train_step(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Take a step of gradient descent, and return each row's loss. The batch may be empty."""
        hidden = np.tanh(images @ self.hidden_weights)
        exp_logits = np.exp(hidden @ self.output_weights)
        probabilities = exp_logits / exp_logits.sum(axis=1, keepdims=True)
        one_hot_labels = np.eye(10, dtype=np.float32)[labels]
        scaled_gradient = (probabilities - one_hot_labels) * LEARNING_RATE / max(len(labels), 1)
        self.hidden_weights -= images.T @ (scaled_gradient @ self.output_weights.T * (1 - hidden**2))
        self.output_weights -= hidden.T @ scaled_gradient
        return -np.log(probabilities[np.arange(len(labels)), labels])


def write_synthetic_dataset(directory: Path, image_count: int = 30_000) -> None:
    """Write IDX files in which each class is a fixed pattern plus random noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=image_count, dtype=np.uint8)
    images = rng.integers(128, size=(10, 28, 28), dtype=np.uint8)[labels]
    images += rng.integers(128, size=images.shape, dtype=np.uint8)
    for name, array in ((IMAGES_FILENAME, images), (LABELS_FILENAME, labels)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)  # 0x08 is uint8
        (directory / name).write_bytes(gzip.compress(header + array.tobytes(), compresslevel=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--batch", type=int, default=200)
    options = parser.parse_args()
    if (options.directory / IMAGES_FILENAME).exists():
        main(options.directory, options.batch)
    else:
        print(f"Fashion-MNIST is not in {options.directory}, so this run uses synthetic images.")
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_synthetic_dataset(Path(temporary_directory))
            main(Path(temporary_directory), options.batch)
