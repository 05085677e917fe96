"""Transforms and collators of real libraries draw the same numbers on every executor."""

import asyncio
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import stages as st
from pipeline import Loader, StageError
from stages.torch import DataLoader
from tests.support.execution import run_epoch, save_state

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

IMAGE = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)


def make_torchvision_pipeline(executor):
    from torchvision.transforms import v2

    augment = v2.Compose(
        [v2.ToImage(), v2.RandomResizedCrop(8), v2.ColorJitter(0.5), v2.ToDtype(torch.float32, scale=True)]
    )
    mix_up = v2.MixUp(num_classes=4)

    def collate(samples):
        images, labels = mix_up(*torch.utils.data.default_collate(samples))
        return images.tolist(), labels.tolist()

    samples = st.source([(IMAGE, index % 4) for index in range(32)])
    return samples | st.map(augment, field=0, executor=executor) | st.batch(4, collate=collate)


def make_albumentations_transform():
    import albumentations

    transforms = [
        albumentations.RandomCrop(8, 8),
        albumentations.HorizontalFlip(),
        albumentations.GaussNoise(p=1),
    ]
    return albumentations.Compose(transforms, seed=137)


def make_albumentations_pipeline(executor):
    augment = make_albumentations_transform()
    return st.source([IMAGE] * 8) | st.map(
        lambda image: augment(image=image)["image"].tolist(), executor=executor
    )


def make_transformers_pipeline(executor):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = ["[UNK]", "[PAD]", "[MASK]", *map(str, range(40))]
    model = models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(model), pad_token="[PAD]", mask_token="[MASK]"
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    samples = st.source([{"input_ids": list(range(3, 40))}] * 16)
    return samples | st.batch(2, collate=lambda rows: collator(rows)["input_ids"].tolist(), executor=executor)


@pytest.mark.parametrize(
    "make_pipeline", [make_torchvision_pipeline, make_albumentations_pipeline, make_transformers_pipeline]
)
def test_library_draws_inline_match_workers_and_preserve_dropout(make_pipeline):
    expected = run_epoch(make_pipeline("process"), workers=2)
    assert len(set(map(str, expected))) == 8
    pipeline = make_pipeline(None)

    def draw_dropout():
        return torch.nn.functional.dropout(torch.ones(32)).tolist()

    async def read_async():
        async with Loader(pipeline) as loader:
            return [(item, draw_dropout()) async for item in loader]

    torch.manual_seed(1)
    expected_pairs = [(item, draw_dropout()) for item in expected]
    torch.manual_seed(1)
    assert pipeline.peek(2) == expected[:2]
    with Loader(make_pipeline("process"), workers=0) as loader:
        assert [(item, draw_dropout()) for item in loader] == expected_pairs
    torch.manual_seed(1)
    assert asyncio.run(read_async()) == expected_pairs

    with Loader(pipeline) as loader, Loader(pipeline) as resumed:
        iterator = iter(loader)
        assert list(itertools.islice(iterator, 3)) == expected[:3]
        resumed.load_state_dict(save_state(loader))
        assert list(resumed) == expected[3:]
    with pytest.raises(StageError, match="freeze=True"):
        run_epoch(pipeline | st.cache())


def test_private_torch_generator_and_evaluation_dropout_are_allowed_before_cache():
    model = torch.nn.Dropout().eval()

    def compute_features(index):
        return model(torch.rand(2, generator=torch.Generator().manual_seed(index))).tolist()

    pipeline = st.source(range(20)) | st.map(compute_features) | st.cache()
    assert run_epoch(pipeline) == list(map(compute_features, range(20)))


LAZY_IMPORT_SCRIPT = """
import sys
import stages as st
from pipeline import Loader

def draw_from_torch(_):
    import torch
    return torch.rand(1).item()

def read_draws(executor):
    with Loader(st.source(range(4)) | st.map(draw_from_torch, executor=executor), workers=1) as loader:
        return list(loader)

assert "torch" not in sys.modules
results = [read_draws("process"), read_draws(None), read_draws(None)]
assert results[0] == results[1] == results[2], results
"""


def test_torch_imported_by_first_call_is_seeded():
    subprocess.run([sys.executable, "-c", LAZY_IMPORT_SCRIPT], check=True)


class AugmentedDataset:
    def __init__(self):
        self.augment = make_albumentations_transform()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.augment(image=IMAGE)["image"]


def test_dropin_with_captured_rng_matches_torch():
    def read_batches(loader_class):
        torch.manual_seed(0)
        return [batch.tolist() for batch in loader_class(AugmentedDataset(), batch_size=2)]

    assert read_batches(DataLoader) == read_batches(torch.utils.data.DataLoader)
