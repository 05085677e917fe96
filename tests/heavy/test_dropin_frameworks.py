"""Real Lightning and Accelerate loops train to the same weights as with torch's loader."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.scripts import start_python

TRAINING_SCRIPT = """
import os, sys
import accelerate, lightning, torch
from stages.torch import DataLoader

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
WORKER_MODULE = "stages.torch.dataloader.worker"

class PointDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        in_headrace_worker = any(f.f_globals.get("__name__") == WORKER_MODULE for f in iterate_frames())
        return torch.rand(3) + index, torch.tensor([index / 4]), index, in_headrace_worker

def iterate_frames():
    frame = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back

def create_loader(loader_class):
    torch.manual_seed(0)
    options = {"generator": torch.Generator().manual_seed(1), "multiprocessing_context": "fork"}
    return loader_class(PointDataset(), 2, True, num_workers=1, **options)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.indices = []
        self.worker_flags = set()

    def forward(self, batch):
        self.indices += batch[2].tolist()
        self.worker_flags |= set(batch[3].tolist())
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

def train_with_lightning(loader_class, checkpoint_path=None, callbacks=(), **limits):
    loader = create_loader(loader_class)
    model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=WORLD_SIZE, strategy="ddp" if WORLD_SIZE > 1 else "auto", logger=False,
        enable_checkpointing=bool(callbacks), callbacks=list(callbacks),
        enable_progress_bar=False, enable_model_summary=False,
        **limits or {"max_epochs": 2},
    )
    trainer.fit(model, loader, ckpt_path=checkpoint_path)
    return model

def train_with_accelerate(loader_class):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = create_loader(loader_class)
    model = Model()
    prepared, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    for batches in (loader, accelerator.skip_first_batches(loader, 0)):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(prepared(batch))
            optimizer.step()
    return model

for train in (train_with_accelerate, train_with_lightning):
    actual = train(DataLoader)
    expected = train(torch.utils.data.DataLoader)
    assert (actual.worker_flags, expected.worker_flags) == ({True}, {False}), train
    assert actual.indices == expected.indices and len(actual.indices) == 32 // WORLD_SIZE, train
    assert torch.equal(actual.layer.weight, expected.layer.weight), train

# Lightning restores an end-of-epoch loader state only when max_steps is set.
for limits in ({"max_epochs": 1}, {"max_steps": 3}) if WORLD_SIZE == 1 else ():
    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=limits.get("max_steps"))
    before = train_with_lightning(DataLoader, callbacks=[checkpoint_callback], **limits)
    after = train_with_lightning(DataLoader, checkpoint_path=checkpoint_callback.best_model_path, max_steps=16)
    assert before.indices + after.indices == actual.indices, (limits, before.indices, after.indices)
    assert torch.equal(after.layer.weight, actual.layer.weight), limits
print("trained")
"""


@pytest.mark.parametrize("world_size", [1, 2])
def test_dataloader_under_lightning_and_accelerate_trains_same_weights_as_torch(world_size, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # The environment variables that torchrun sets.
    group_environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    group_environment |= {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "test",
    }
    with ExitStack() as stack:
        processes = []
        for rank in map(str, range(world_size)):
            environment = group_environment | {"RANK": rank, "LOCAL_RANK": rank} if world_size > 1 else {}
            processes.append(
                stack.enter_context(
                    start_python("train.py", cwd=tmp_path, OMP_NUM_THREADS="1", **environment)
                )
            )
        for process in processes:
            stdout, stderr = process.communicate(timeout=100)
            assert (process.returncode, stdout.split()[-1:]) == (0, ["trained"]), stderr
