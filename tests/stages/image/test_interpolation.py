"""The resampling filters of both resizers, compared with Pillow's, which torchvision calls."""

import io
import random

import numpy as np
import pytest
from PIL import Image

import stages as st
from stages.image import _cykooz_compat
from stages.image.decoder import Decoder
from stages.image.geometry import sample_crop_box
from tests.stages.image.test_decoder import encode_image, make_test_image

ANTIALIASED_FILTERS = ["bilinear", "bicubic", "lanczos"]


@pytest.fixture(params=["cykooz", "numpy"])
def resizer(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(_cykooz_compat, "HAS_FAST_RESIZER", False)
    elif not _cykooz_compat.HAS_FAST_RESIZER:
        pytest.skip("cykooz-resizer is not installed")


def crop_center_with_pillow(image, size, resize, interpolation):
    resized_size = [side * resize // min(image.size) for side in image.size]
    left, top = (round((side - size) / 2) for side in resized_size)
    resized = image.resize(resized_size, Image.Resampling[interpolation.upper()])
    return np.atleast_3d(resized.crop((left, top, left + size, top + size)))


def compute_errors(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected)


@pytest.mark.usefixtures("resizer")
@pytest.mark.parametrize("interpolation", ANTIALIASED_FILTERS)
class TestAntialiasedFilters:
    # The last two are large enough for DCT scaling, which would exceed the tolerance.
    @pytest.mark.parametrize("shape", [(40, 51), (131, 94), (290, 400), (512, 800)])
    def test_center_crop_of_jpeg_is_within_half_a_level_of_pillow(self, interpolation, shape):
        data = encode_image(make_test_image(*shape, noise_std=30), quality=90)
        actual = Decoder(56, "center", 64, interpolation=interpolation)(data, 0)
        expected = crop_center_with_pillow(Image.open(io.BytesIO(data)), 56, 64, interpolation)
        assert compute_errors(actual, expected).mean() <= 0.5

    def test_center_crop_border_includes_the_pixels_outside_the_crop(self, interpolation):
        pixels = np.random.default_rng(0).integers(64, 192, (60, 75, 3), np.uint8)
        actual = Decoder(20, "center", 50, interpolation=interpolation)(pixels, 0)
        expected = crop_center_with_pillow(Image.fromarray(pixels), 20, 50, interpolation)
        assert compute_errors(actual, expected).max() <= 2

    def test_random_crop_of_any_size_matches_pillow(self, interpolation):
        rng = random.Random(0)
        for seed in range(60):
            height, width, output_height, output_width = rng.choices([1, 2, 7, 8, 9, 30, 67, 701], k=4)
            if max(height * width, output_height * output_width) > 100_000:
                continue
            pixels = np.random.default_rng(seed).integers(64, 192, (height, width, 3), np.uint8)
            top, left, box_height, box_width = sample_crop_box(height, width, seed)
            crop = Image.fromarray(pixels[top : top + box_height, left : left + box_width])
            expected = crop.resize((output_width, output_height), Image.Resampling[interpolation.upper()])
            actual = Decoder((output_height, output_width), "random", interpolation=interpolation)(
                pixels, seed
            )
            assert compute_errors(actual, np.asarray(expected)).max() <= 2

    def test_resize_of_wide_black_and_white_image_does_not_overflow(self, interpolation):
        pixels = np.zeros((20, 1500, 3), np.uint8)
        pixels[10:] = 255
        expected = Image.fromarray(pixels).resize((1400, 33), Image.Resampling[interpolation.upper()])
        actual = Decoder((33, 1400), interpolation=interpolation)(pixels, 0)
        assert compute_errors(actual, np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("interpolation", [*ANTIALIASED_FILTERS, "nearest"])
def test_center_crop_of_16_bit_image_matches_pillow_without_overflow(interpolation):
    pixels = np.random.default_rng(0).choice(np.array([0, 65535], np.uint16), (32, 48))
    actual = Decoder(40, "center", 64, mode="L", dtype="uint16", interpolation=interpolation)(pixels, 0)
    expected = crop_center_with_pillow(Image.fromarray(pixels.astype(np.float32)), 40, 64, interpolation)
    assert compute_errors(actual, expected.clip(0, 65535)).max() <= 1


def test_nearest_resize_of_large_jpeg_selects_the_decoded_pixels():
    data = encode_image(make_test_image(330, 440), subsampling="4:4:4")
    expected = Image.open(io.BytesIO(data)).resize((40, 30), Image.Resampling.NEAREST)
    assert np.array_equal(Decoder((30, 40), interpolation="nearest")(data, 0), expected)


def test_decoder_interpolation_changes_settings_and_cache_key():
    decoders = [Decoder(32, interpolation=name) for name in [*ANTIALIASED_FILTERS, "nearest"]]
    assert len({decoder.get_settings() for decoder in decoders}) == 4
    assert len({repr(decoder.get_stable_state().get("interpolation")) for decoder in decoders}) == 4


@pytest.mark.parametrize(("interpolation", "error_type"), [("cubic", ValueError), (3, TypeError)])
def test_decode_image_invalid_interpolation_raises(interpolation, error_type):
    with pytest.raises(error_type, match="interpolation"):
        st.decode_image(32, interpolation=interpolation)
