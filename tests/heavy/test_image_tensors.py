"""`decode_image(output="torch")`, and its masks and boxes against torchvision's transforms."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

import stages as st
from pipeline import Loader
from stages.image.decoder import Decoder
from stages.image.geometry import sample_crop_box
from tests.support.scripts import REPOSITORY_ROOT

EXIF_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data" / "exif"
PIXELS = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"dtype": "uint16"}, {"dtype": "float32", "size": 8}])
def test_decoder_with_torch_output_returns_contiguous_chw_copy(options):
    tensor = Decoder(output="torch", **options)(PIXELS, 0)
    assert tensor.is_contiguous()
    assert not np.shares_memory(tensor.numpy(), PIXELS)
    np.testing.assert_array_equal(tensor.permute(1, 2, 0).numpy(), Decoder(**options)(PIXELS, 0), strict=True)


def test_decode_image_with_torch_output_in_workers_batches_tensors():
    samples = [{"image": PIXELS, "mask": PIXELS[:, :, 0], "boxes": [[0, 0, 90, 60]]}] * 4
    decode = st.decode_image(16, crop="random", output="torch", masks="mask", boxes="boxes")
    pipeline = st.source(samples) | decode | st.map(v2.ToDtype(torch.float32, scale=True), field="image")
    with Loader(pipeline | st.batch(4), workers=1) as loader:
        [batch] = loader
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in batch.items()} == {
        "image": (torch.float32, (4, 3, 16, 16)),
        "mask": (torch.uint8, (4, 16, 16)),
        "boxes": (torch.float32, (4, 1, 4)),
    }


def make_oriented_jpeg(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "JPEG", exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("use_photo", [False, True], ids=["synthetic", "photo"])
def test_annotations_with_random_crop_and_flip_match_torchvision(use_photo, orientation):
    data = make_oriented_jpeg(orientation)
    if use_photo:
        if not EXIF_DIRECTORY.is_dir():
            pytest.skip("needs the EXIF photos")
        data = (EXIF_DIRECTORY / f"Landscape_{orientation}.jpg").read_bytes()
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    size = (image.height, image.width)
    mask = image.convert("L")
    corners = np.sort(np.random.default_rng(0).uniform(0, image.size, (20, 2, 2)), axis=1).reshape(-1, 4)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size, clamping_mode="hard")
    decoder = Decoder((200, 240), "random", flip=True, output="torch")
    for seed in (12345**4, 2**63 + 54321**3):
        crop = (*sample_crop_box(*size, seed), [200, 240])
        expected = [
            v2.functional.to_image(v2.functional.resized_crop(image, *crop)),
            v2.functional.to_image(v2.functional.resized_crop(mask, *crop, v2.InterpolationMode.NEAREST)),
            v2.functional.resized_crop(boxes, *crop),
        ]
        if seed >> 63:
            expected = [v2.functional.horizontal_flip(value) for value in expected]
        actual_image, image_size = decoder.decode_with_size(data, seed)
        assert (actual_image.float() - expected[0]).abs().mean() < 1
        assert torch.equal(decoder.decode_mask(mask, image_size, seed), expected[1][0])
        np.testing.assert_allclose(decoder.decode_boxes(corners, image_size, seed), expected[2], atol=1e-3)
