"""Language-model pretraining that resumes on another number of ranks, with the same global batches.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/pretraining.py run/ --steps 10
    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/pretraining.py run/ --steps 20

The corpora are JSON Lines files with a "text" field, in run/prose/ and run/code/. If they are missing, they are
written from Python's language reference and the source of asyncio.
"""

import argparse
import asyncio
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stages as st
from pipeline import Loader, Pipeline
from stages.torch import gather_state, to_torch

# A global batch has one batch of each partition. The world size may be any divisor of this count.
PARTITION_COUNT = 8
CORPUS_WEIGHTS = {"prose": 0.7, "code": 0.3}
END_TOKEN = 256
IGNORED_LABEL = -100
FILES_PER_CORPUS = 8


def write_corpora(directory: Path) -> None:
    prose = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    paths = sorted(Path(asyncio.__file__).parent.glob("*.py"))
    code = [part for path in paths for part in path.read_text(encoding="utf-8").split("\n\n")]
    for name, texts in [("prose", prose), ("code", code)]:
        (directory / name).mkdir(parents=True)
        for index in range(FILES_PER_CORPUS):
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[index::FILES_PER_CORPUS])
            (directory / name / f"{index}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def tokenize_document(document: dict[str, str]) -> np.ndarray:
    """Return one token for each UTF-8 byte. examples/language_model.py shows a trained tokenizer."""
    return np.array([*document["text"].encode(), END_TOKEN])


def build_pipeline(directory: Path) -> Pipeline:
    corpora = [
        st.jsonl(directory / name)
        | st.shard()
        | st.shuffle(buffer=100)
        | st.repeat()  # no partition ends, so the sequence is the same on every world size
        | st.map(tokenize_document, executor="process")
        for name in CORPUS_WEIGHTS
    ]
    documents = st.mix(corpora, weights=list(CORPUS_WEIGHTS.values()), size=len)
    return documents | st.pack(128) | st.batch(2) | to_torch()


def compute_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens = batch["tokens"]
    starts_document = batch["positions"][:, 1:] == 0
    labels = tokens[:, 1:].masked_fill(starts_document, IGNORED_LABEL)
    return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, labels, ignore_index=IGNORED_LABEL)


def accumulate_gradients(model: DistributedDataParallel, batches: Iterator[dict[str, torch.Tensor]]) -> str:
    """Compute the gradients of one global batch. Return its mean loss and a checksum of its tokens as text."""
    accumulation_count = PARTITION_COUNT // dist.get_world_size()
    totals = torch.zeros(2, dtype=torch.float64)
    for index in range(accumulation_count):
        batch = next(batches)
        with nullcontext() if index == accumulation_count - 1 else model.no_sync():
            loss = compute_loss(model, batch)
            (loss / accumulation_count).backward()
        totals[0] += loss.item() / PARTITION_COUNT
        totals[1] += zlib.crc32(batch["tokens"].numpy().tobytes())
    dist.all_reduce(totals)
    return f"loss {totals[0]:.4f}, tokens {int(totals[1]):x}"


def train_model(directory: Path, step_count: int, worker_count: int | None) -> None:
    is_main_rank = dist.get_rank() == 0
    if is_main_rank and not (directory / "prose").exists():
        write_corpora(directory)
    dist.barrier()

    torch.manual_seed(0)
    vocabulary_size = END_TOKEN + 1
    bigram_model = nn.Sequential(nn.Embedding(vocabulary_size, 32), nn.Linear(32, vocabulary_size))
    model = DistributedDataParallel(bigram_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    checkpoint_path = directory / "checkpoint.pt"
    step = 0

    with Loader(build_pipeline(directory), workers=worker_count, partitions=PARTITION_COUNT) as loader:
        if checkpoint_path.exists():
            saved = torch.load(checkpoint_path, weights_only=True)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["loader"])
            step = saved["step"]
        batches = iter(loader)
        while step < step_count:
            optimizer.zero_grad()
            summary = accumulate_gradients(model, batches)
            optimizer.step()
            step += 1
            if is_main_rank:
                print(f"step {step}: {summary}", flush=True)
        loader_state = gather_state(loader)  # every rank must call it

    if is_main_rank:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": loader_state}
        temporary_path = checkpoint_path.with_suffix(".tmp")
        torch.save(states | {"step": step}, temporary_path)
        temporary_path.replace(checkpoint_path)  # atomic, so a crash leaves the previous checkpoint intact


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="contains the corpora and the checkpoint")
    parser.add_argument("--steps", type=int, default=20, help="the optimizer step to stop after")
    parser.add_argument("--workers", type=int, help="the number of worker processes of each rank")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        train_model(arguments.directory, arguments.steps, arguments.workers)
    finally:
        dist.destroy_process_group()
