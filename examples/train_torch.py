"""A small CNN in torch, which can stop at any step: python examples/train_torch.py CHECKPOINT [DIRECTORY]

Run it with --stop-after 5, and then without. On the CPU the final weights equal those of an uninterrupted run.
DIRECTORY contains one subdirectory of images for each class. Without it, synthetic images are used.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stages as st
from pipeline import Loader
from stages.torch import to_torch

EPOCH_COUNT = 3


def train_model(directory: str, checkpoint: Path, stop_after: int | None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photos = st.image_folder(directory)
    batches = (
        photos
        | st.shuffle()
        | st.decode_image(size=32, crop="random", flip=True)
        | st.batch(16)
        | to_torch(device)
        | st.normalize(mean=0.5, std=0.25)  # on the device: uint8 transfers 4x less data than float32
    )

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(photos.classes)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    with Loader(batches, seed=0) as loader:
        if checkpoint.exists():
            with np.load(checkpoint) as saved:
                model.load_state_dict({name: torch.from_numpy(saved[name]) for name in model.state_dict()})
                loader.load_state_dict(json.loads(saved["loader"].item()))

        remaining_batches = (batch for _ in range(loader.epoch, EPOCH_COUNT) for batch in loader)
        for step_count, batch in enumerate(remaining_batches, 1):
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"epoch {loader.epoch}, batch {loader.position}: loss {loss.item():.4f}")
            if step_count == stop_after:
                break

        # Momentum and dropout have state too: with them, also save the optimizer's and torch.get_rng_state().
        weights = {name: weight.cpu().numpy() for name, weight in model.state_dict().items()}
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
