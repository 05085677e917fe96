"""Image-text training from tar shards, which resumes on any number of ranks:

    torchrun --nproc-per-node 2 examples/image_text.py SHARDS CHECKPOINT --stop-after 3
    torchrun --nproc-per-node 3 examples/image_text.py SHARDS CHECKPOINT

SHARDS is a directory of WebDataset shards, in which a sample has an image and a `txt` caption. If it does not exist,
it is filled with synthetic shards. The shards are indexed once, and need no conversion.
"""

import argparse
import io
import json
import os
import sys
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

import stages as st
from pipeline import Loader, Pipeline
from stages.torch import to_torch

EPOCH_COUNT = 3
BATCH_SIZE = 8  # on each rank
VOCABULARY_SIZE = 4096
EMBEDDING_SIZE = 16
TEMPERATURE = 0.2
SYNTHETIC_SHARD_LENGTHS = (70, 45, 10, 6)
SYNTHETIC_COLORS = ("red", "green", "blue", "yellow", "purple", "white", "black", "orange")


def write_synthetic_shards(directory: Path) -> None:
    directory.mkdir(parents=True)
    for shard_index, sample_count in enumerate(SYNTHETIC_SHARD_LENGTHS):
        with tarfile.open(directory / f"{shard_index:03}.tar", "w") as archive:
            for index in range(sample_count):
                color = SYNTHETIC_COLORS[index % len(SYNTHETIC_COLORS)]
                extension = ("jpeg", "jpeg", "png")[index % 3]
                image = io.BytesIO()
                Image.new("RGB", (64, 48), color).save(image, extension)
                for name, data in [(extension, image.getvalue()), ("txt", f"a {color} wall".encode())]:
                    member = tarfile.TarInfo(f"{shard_index}-{index}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def tokenize_caption(sample: dict[str, Any]) -> dict[str, Any]:
    """Hash each word to a token. Token 0 is padding."""
    tokens = [1 + zlib.crc32(word) % (VOCABULARY_SIZE - 1) for word in sample["txt"].lower().split()]
    return {"key": sample["__key__"], "image": sample["image"], "tokens": np.array(tokens, np.int64)}


def build_pipeline(directory: Path, device: str) -> Pipeline[Any]:
    return (
        st.tar(directory / "*.tar", rename={"image": ("jpg", "jpeg", "png")})
        | st.shuffle()  # of all samples, so it indexes the shards
        | st.shard()  # equal steps on all ranks, whatever the lengths of the shards
        | st.map(tokenize_caption, executor="process")
        | st.decode_image(size=32, crop="random")
        | st.batch(BATCH_SIZE, pad=0)
        | to_torch(device)
        | st.normalize(mean=0.5, std=0.25)
    )


class ContrastiveModel(nn.Module):
    """Embeds images and captions, and returns the loss of matching them within the rank's batch."""

    def __init__(self) -> None:
        super().__init__()
        self.image_encoder = nn.Sequential(
            nn.Conv2d(3, 32, 4, stride=4),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, EMBEDDING_SIZE),
        )
        self.text_encoder = nn.EmbeddingBag(VOCABULARY_SIZE, EMBEDDING_SIZE, padding_idx=0)

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        image_embeddings = nn.functional.normalize(self.image_encoder(images))
        text_embeddings = nn.functional.normalize(self.text_encoder(tokens))
        logits = image_embeddings @ text_embeddings.T / TEMPERATURE
        return nn.functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def train_model(directory: Path, checkpoint: Path, stop_after: int | None, device: str) -> None:
    torch.manual_seed(0)
    model = ContrastiveModel().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    with Loader(build_pipeline(directory, device), seed=0) as loader:
        if checkpoint.exists():
            with np.load(checkpoint) as saved:
                model.load_state_dict({name: torch.from_numpy(saved[name]) for name in model.state_dict()})
                loader.load_state_dict(json.loads(saved["loader"].item()))
        parallel_model = nn.parallel.DistributedDataParallel(model)

        remaining_batches = (batch for _ in range(loader.epoch, EPOCH_COUNT) for batch in loader)
        for step_count, batch in enumerate(remaining_batches, 1):
            loss = parallel_model(batch["image"], batch["tokens"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # One write, so that the ranks' lines do not interleave.
            keys = " ".join(batch["key"])
            sys.stdout.write(
                f"rank {dist.get_rank()}, epoch {loader.epoch}: loss {loss.item():.3f} on {keys}\n"
            )
            sys.stdout.flush()
            if step_count == stop_after:
                break

        # The state of an indexed pipeline loads on every rank of any world size, so rank 0's is enough.
        if dist.get_rank() == 0:
            weights = {name: weight.cpu().numpy() for name, weight in model.state_dict().items()}
            temporary_path = checkpoint.with_name(f"{checkpoint.name}.tmp.npz")
            np.savez(temporary_path, loader=json.dumps(loader.state_dict()), **weights)
            temporary_path.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if dist.get_rank() == 0 and not arguments.shards.exists():
        write_synthetic_shards(arguments.shards)
    dist.barrier()
    train_model(arguments.shards, arguments.checkpoint, arguments.stop_after, device)
    dist.destroy_process_group()
