"""The timm example, and the agreement of center crops with torchvision's."""

import re

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torchvision import transforms

import stages as st
from examples import timm_recipe
from examples.synthetic_images import write_synthetic_images
from pipeline import Loader
from stages.image import _cykooz_compat
from stages.image.decoder import Decoder
from tests.support.scripts import REPOSITORY_ROOT

PHOTOS_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data/photos"


def load_photo(path):
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_center_crop_with_either_resizer_is_within_half_a_level_of_torchvision(
    interpolation, tmp_path, monkeypatch
):
    write_synthetic_images(tmp_path, 2)
    paths = sorted(tmp_path.glob("*/*.jpg")) + sorted(PHOTOS_DIRECTORY.glob("*/*.JPEG"))[::10]
    resize = transforms.Resize(256, transforms.InterpolationMode(interpolation))
    decoder = Decoder(224, "center", 256, interpolation=interpolation)
    for path in paths:
        expected = np.asarray(transforms.CenterCrop(224)(resize(load_photo(path))), float)
        assert np.abs(decoder(path, 0) - expected).mean() <= 0.5
        with monkeypatch.context() as patch:
            patch.setattr(_cykooz_compat, "HAS_FAST_RESIZER", False)
            assert np.abs(decoder(path, 0) - expected).mean() <= 0.5


@pytest.mark.skipif(not PHOTOS_DIRECTORY.is_dir(), reason="needs the real photos")
def test_validation_pipeline_gives_resnet_the_top_1_of_timm_transform(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # other test modules set it
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # its thread would outlive the test
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, cache_dir=tmp_path).eval()
    huggingface_hub.close_session()
    model.to(memory_format=torch.channels_last)
    data_config = timm.data.resolve_data_config(model=model)
    transform = timm.data.create_transform(**data_config)
    photos = st.image_folder(PHOTOS_DIRECTORY)

    @torch.inference_mode()
    def predict_classes(batches):
        return torch.cat([model(images.cpu()).argmax(1) for images in batches])

    with Loader(photos) as loader:
        images = torch.stack([transform(load_photo(sample["image"])) for sample in loader])
    expected = predict_classes(images.split(8))
    with Loader(timm_recipe.build_validation_pipeline(photos, data_config, 8)) as loader:
        actual = predict_classes(batch["image"] for batch in loader)
    assert (actual == expected).sum() >= 0.99 * len(expected)


def test_timm_example_learns_and_validates_each_image_once(tmp_path, capsys):
    write_synthetic_images(tmp_path / "train", 32)
    write_synthetic_images(tmp_path / "val", 11)
    options = ["--model=test_convnext", "--size=32", "--batch-size=8", "--epochs=4"]
    timm_recipe.train_model(timm_recipe.parse_arguments([str(tmp_path), *options]))
    counts = np.array(re.findall(r"(\d+) of (\d+) correct", capsys.readouterr().out), int)
    assert counts[:, 1].tolist() == [11] * 4
    assert counts[-1, 0] >= 10
