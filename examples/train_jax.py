"""A small CNN in JAX, which can stop at any step: python examples/train_jax.py CHECKPOINT [DIRECTORY]

Run it with --stop-after 5, and then without. On the CPU the final weights equal those of an uninterrupted run.
DIRECTORY contains one subdirectory of images for each class. Without it, synthetic images are used.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stages as st
from pipeline import Loader
from stages.jax import to_jax

EPOCH_COUNT = 3


def initialize_weights(class_count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"conv1": (3, 3, 3, 8), "conv2": (3, 3, 8, 16), "linear": (16, class_count)}
    return {name: rng.normal(0, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}


def compute_loss(weights, batch):
    activations = batch["image"]
    for kernel in (weights["conv1"], weights["conv2"]):
        activations = jax.lax.conv_general_dilated(
            activations, kernel, (2, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        activations = jax.nn.relu(activations)
    log_probabilities = jax.nn.log_softmax(activations.mean((1, 2)) @ weights["linear"])
    return -jnp.take_along_axis(log_probabilities, batch["label"][:, None], 1).mean()


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(compute_loss)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - 0.2 * gradient, weights, gradients), loss


def train_model(directory: str, checkpoint: Path, stop_after: int | None) -> None:
    mesh = Mesh(jax.devices(), ("data",))
    photos = st.image_folder(directory)
    batches = (
        photos
        | st.shuffle()
        | st.decode_image(size=32, crop="random", flip=True)
        | st.batch(16, drop_last=True)  # the batch size must be a multiple of the device count
        | to_jax(NamedSharding(mesh, PartitionSpec("data")))
        | st.normalize(mean=0.5, std=0.25, layout="HWC")
    )
    weights = initialize_weights(len(photos.classes))

    with Loader(batches, seed=0) as loader:
        if checkpoint.exists():
            with np.load(checkpoint) as saved:
                weights = {name: saved[name] for name in weights}
                loader.load_state_dict(json.loads(saved["loader"].item()))
        weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))

        remaining_batches = (batch for _ in range(loader.epoch, EPOCH_COUNT) for batch in loader)
        for step_count, batch in enumerate(remaining_batches, 1):
            weights, loss = train_step(weights, batch)
            print(f"epoch {loader.epoch}, batch {loader.position}: loss {loss:.4f}")
            if step_count == stop_after:
                break

        temporary_path = checkpoint.with_name(f"{checkpoint.name}.tmp.npz")
        np.savez(temporary_path, loader=json.dumps(loader.state_dict()), **weights)
        temporary_path.replace(checkpoint)  # atomic, so a crash leaves the previous checkpoint intact


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not arguments.directory:
            from synthetic_images import write_synthetic_images

            write_synthetic_images(temporary_directory, 128)
        train_model(arguments.directory or temporary_directory, arguments.checkpoint, arguments.stop_after)
