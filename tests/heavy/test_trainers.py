"""A pipeline's loader gives real trainers the epochs of an uninterrupted run."""

from functools import partial

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import stages as st
from pipeline import Loader, PipelineError
from stages.torch import to_torch

pytestmark = pytest.mark.filterwarnings("ignore")

EPOCH_COUNT = 3
BATCH_COUNT = 4
STEP_LIMITS = {"max_epochs": -1, "max_steps": EPOCH_COUNT * BATCH_COUNT}


def make_loader(*, has_length=True, is_infinite=False):
    indices = st.source(range(2 * BATCH_COUNT)) | st.shuffle()
    if is_infinite:
        indices = indices | st.repeat()
    if not has_length:
        indices = indices | st.filter(lambda _: True)
    return Loader(indices | st.map(lambda index: {"indices": index}) | st.batch(2) | to_torch(), workers=0)


@pytest.fixture(scope="module")
def expected_batches():
    with make_loader() as loader:
        return [batch["indices"].tolist() for _ in range(EPOCH_COUNT) for batch in loader]


class RecordingModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches = []

    def forward(self, indices):
        self.batches.append(indices.tolist())
        return {"loss": self.weight * indices.sum()}


class LightningModel(lightning.LightningModule):
    def __init__(self, get_loader):
        super().__init__()
        self.model = RecordingModel()
        self.get_loader = get_loader

    def train_dataloader(self):
        return self.get_loader()

    def val_dataloader(self):
        return make_loader()

    def training_step(self, batch):
        return self.model(**batch)

    def validation_step(self, batch):
        self.log("index", batch["indices"][0].float(), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit_with_lightning(get_loader, checkpoint_path=None, callbacks=(), **options):
    model = LightningModel(get_loader)
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=bool(callbacks),
        callbacks=list(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": EPOCH_COUNT} | options,
    )
    trainer.fit(model, ckpt_path=checkpoint_path)
    return model.model.batches


@pytest.mark.parametrize(
    ("has_length", "reloading"),
    [(True, "never"), (True, "new loader"), (False, "never"), (False, "new loader"), (False, "same loader")],
)
@pytest.mark.parametrize(
    ("checkpoint_options", "limits"),
    [
        ({}, {}),
        ({}, STEP_LIMITS),
        ({"save_on_train_epoch_end": False}, {}),
        ({"every_n_train_steps": 1}, {"limit_val_batches": 0}),
    ],
    ids=["epoch end", "epoch end with max_steps", "validation end", "every step"],
)
def test_lightning_resumed_from_each_checkpoint_gets_remaining_batches(
    expected_batches, tmp_path, has_length, reloading, checkpoint_options, limits
):
    def fit_model(**arguments):
        with make_loader(has_length=has_length) as shared_loader:

            def get_loader():
                return make_loader(has_length=has_length) if reloading == "new loader" else shared_loader

            reload_interval = int(reloading != "never")
            return fit_with_lightning(
                get_loader, reload_dataloaders_every_n_epochs=reload_interval, **arguments, **limits
            )

    checkpoint_callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **checkpoint_options)
    assert fit_model(callbacks=[checkpoint_callback]) == expected_batches
    steps = [3, 4, 5] if "every_n_train_steps" in checkpoint_options else [4, 8]
    for step in steps:
        assert fit_model(checkpoint_path=tmp_path / f"step={step}.ckpt") == expected_batches[step:], step


@pytest.mark.parametrize("options", [{}, {"has_length": False}, {"is_infinite": True}], ids=str)
def test_lightning_extended_past_max_steps_repeatedly_gets_remaining_batches(tmp_path, options):
    get_loader = partial(make_loader, **options)
    batches = []
    checkpoint_path = None
    for max_steps in (3, 6, 8, 11):
        checkpoint_callback = ModelCheckpoint(tmp_path, save_on_train_epoch_end=True)
        batches += fit_with_lightning(
            get_loader, checkpoint_path, [checkpoint_callback], max_epochs=-1, max_steps=max_steps
        )
        checkpoint_path = checkpoint_callback.best_model_path
    assert batches == fit_with_lightning(get_loader, max_epochs=-1, max_steps=11)


def test_lightning_with_overfit_batches_accepts_loader(expected_batches):
    assert fit_with_lightning(make_loader, max_epochs=1, overfit_batches=2) == expected_batches[:2]


def train_with_hugging_face(loader, output_directory, checkpoint_step=None, **options):
    class PipelineTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

    arguments = transformers.TrainingArguments(
        str(output_directory), save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True, **options
    )
    checkpoint_path = None
    if checkpoint_step:
        checkpoint_path = str(output_directory / f"checkpoint-{checkpoint_step}")
    model = RecordingModel()
    PipelineTrainer(model, arguments).train(checkpoint_path)
    return model.batches


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_hugging_face_trainer_resumed_from_each_checkpoint_gets_remaining_batches(
    expected_batches, tmp_path, accumulation_steps
):
    options = {"num_train_epochs": EPOCH_COUNT, "gradient_accumulation_steps": accumulation_steps}
    assert train_with_hugging_face(make_loader(), tmp_path, **options) == expected_batches
    for batch_count in (2, 4, 6):
        batches = train_with_hugging_face(
            make_loader(), tmp_path, batch_count // accumulation_steps, **options
        )
        assert batches == expected_batches[batch_count:], batch_count


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_hugging_face_trainer_without_length_resumes_in_first_epoch_and_raises_after_it(
    expected_batches, tmp_path, accumulation_steps
):
    def train_model(batch_count):
        return train_with_hugging_face(
            make_loader(has_length=False),
            tmp_path,
            batch_count // accumulation_steps,
            max_steps=len(expected_batches) // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
        )

    for batch_count in (0, 2, BATCH_COUNT):
        assert train_model(batch_count) == expected_batches[batch_count:], batch_count
    for batch_count in (BATCH_COUNT + accumulation_steps, 2 * BATCH_COUNT):
        with pytest.raises(PipelineError, match=r"more than the 4 batches.*repeat\(\)"):
            train_model(batch_count)


def test_hugging_face_trainer_with_repeat_resumes_after_first_pass(tmp_path):
    def train_model(checkpoint_step=None):
        return train_with_hugging_face(make_loader(is_infinite=True), tmp_path, checkpoint_step, max_steps=8)

    expected = train_model()[6:]
    assert train_model(6) == expected
