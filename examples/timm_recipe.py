"""Train a timm model with timm's usual augmentations: python examples/timm_recipe.py DIRECTORY

DIRECTORY contains train/ and val/, each with one subdirectory of images for each class. The image size, the
interpolation and the normalization come from the model's configuration. Validation is exact: it counts each
image once, with the center crop of timm's evaluation transform.
"""

import argparse
from pathlib import Path

import timm
import torch
from timm.data.config import resolve_data_config
from torch import nn
from torchvision.transforms import v2

import stages as st
from pipeline import Loader
from stages.torch import to_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_training_pipeline(photos, data_config: dict, batch_size: int):
    size = data_config["input_size"][-1]
    interpolation = data_config["interpolation"]
    augment = v2.RandAugment(interpolation=v2.InterpolationMode(interpolation))
    return (
        photos
        | st.shuffle()
        | st.decode_image(size, crop="random", flip=True, interpolation=interpolation, output="pil")
        | st.map(augment, field="image", executor="process")  # twice as fast on Pillow images as on tensors
        | st.normalize(data_config["mean"], data_config["std"])
        | st.batch(batch_size, drop_last=True)
        | to_torch(DEVICE)
    )


def build_validation_pipeline(photos, data_config: dict, batch_size: int):
    size = data_config["input_size"][-1]
    resize = int(size / data_config["crop_pct"])
    return (
        photos
        | st.decode_image(size, crop="center", resize=resize, interpolation=data_config["interpolation"])
        | st.normalize(data_config["mean"], data_config["std"])
        | st.batch(batch_size)
        | to_torch(DEVICE)
    )


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Loader) -> None:
    model.train()
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.inference_mode()
def count_correct_predictions(model: nn.Module, loader: Loader) -> tuple[int, int]:
    """Return the number of correct top-1 predictions, and the number of images."""
    model.eval()
    is_correct = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in loader])
    return int(is_correct.sum()), len(is_correct)


def train_model(arguments: argparse.Namespace) -> None:
    training_photos = st.image_folder(arguments.directory / "train")
    validation_photos = st.image_folder(arguments.directory / "val")
    if validation_photos.classes != training_photos.classes:
        raise ValueError("train/ and val/ must have the same class subdirectories, or their labels differ")

    torch.manual_seed(0)
    model = timm.create_model(arguments.model, arguments.pretrained, num_classes=len(training_photos.classes))
    model.to(DEVICE)
    data_config = resolve_data_config({"img_size": arguments.size}, model=model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)

    training = build_training_pipeline(training_photos, data_config, arguments.batch_size)
    validation = build_validation_pipeline(validation_photos, data_config, arguments.batch_size)
    with Loader(training, seed=0) as training_loader, Loader(validation) as validation_loader:
        for epoch in range(arguments.epochs):
            train_epoch(model, optimizer, training_loader)
            scheduler.step()
            correct_count, image_count = count_correct_predictions(model, validation_loader)
            print(f"epoch {epoch}: {correct_count} of {image_count} correct")


def parse_arguments(command_line: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--size", type=int, help="default: the model's")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    return parser.parse_args(command_line)


if __name__ == "__main__":
    train_model(parse_arguments())
