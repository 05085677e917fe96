"""`encode_image`."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import stages as st
from tests.support.execution import run_epoch, run_until_error, to_builtin

NOISE = np.random.default_rng(0).integers(256, size=(24, 40, 4), dtype=np.uint8)
GRADIENT = (np.arange(24)[:, None, None] + np.arange(40)[:, None] * [1, 2, 3]).astype(np.uint8)


def encode_sample(sample, *arguments, **options):
    return run_epoch(st.source([sample]) | st.encode_image(*arguments, **options), workers=0)[0]


def open_image(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, Image.fromarray])
def test_encode_image_any_format_approximates_pixels(image_format, convert):
    image = open_image(encode_sample(convert(GRADIENT), image_format))
    assert image.format == image_format.upper()
    assert np.abs(np.subtract(image, GRADIENT, dtype=int)).mean() < 2


@pytest.mark.parametrize(
    "pixels",
    [NOISE, NOISE[:, ::-1, :3], NOISE[:, :, :1], NOISE[:, :, 0], NOISE[:, :, 0] * np.uint16(251)],
    ids=["RGBA", "strided", "one channel", "HW", "uint16"],
)
def test_encode_image_png_is_lossless(pixels):
    assert np.array_equal(open_image(encode_sample(pixels, "png")), pixels.squeeze())


@pytest.mark.parametrize("image_format", ["jpeg", "webp"])
def test_encode_image_lower_quality_gives_fewer_bytes(image_format):
    pixels = NOISE[:, :, :3]
    assert len(encode_sample(pixels, image_format, 20)) < len(encode_sample(pixels, image_format))


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
def test_encode_image_any_pillow_mode_keeps_color(image_format, mode):
    image = Image.new("RGB", (8, 8), (204, 204, 51)).convert(mode, dither=Image.Dither.NONE)
    decoded = open_image(encode_sample(image, image_format))
    assert np.abs(np.subtract(decoded.convert("RGB"), image.convert("RGB"), dtype=int)).max() <= 3


def test_encode_image_palette_png_keeps_indices():
    image = Image.fromarray(GRADIENT).quantize(20)
    assert np.array_equal(open_image(encode_sample(image, "png")), image)


def test_encode_image_webp_keeps_alpha():
    assert np.array_equal(open_image(encode_sample(NOISE, "webp")).getchannel("A"), NOISE[:, :, 3])


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp"])
def test_encode_image_rotated_pillow_image_decodes_upright(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(GRADIENT)
    image.info["exif"] = exif.tobytes()
    [decoded] = run_epoch(st.source([image]) | st.encode_image(image_format) | st.decode_image(), workers=0)
    assert np.abs(np.subtract(decoded, np.rot90(GRADIENT, -1), dtype=int)).mean() < 2


def test_encode_image_structured_sample_replaces_only_one_field():
    sample = {"image": GRADIENT, "mask": NOISE[:, :, 0], "label": 3}
    for field, name in [(None, "image"), ("mask", "mask")]:
        expected = sample | {name: encode_sample(sample[name], "png")}
        assert to_builtin(encode_sample(sample, "png", field=field)) == to_builtin(expected)


@pytest.mark.parametrize(
    ("value", "image_format", "message"),
    [
        (b"\xff\xd8\xff", "jpeg", "put decode_image() before"),
        (GRADIENT / 255, "png", "got float64 (24, 40, 3)"),
        (GRADIENT.transpose(2, 0, 1), "png", "got the shape (3, 24, 40)"),
        (GRADIENT[None], "png", "got the shape (1, 24, 40, 3)"),
        (GRADIENT[:0], "png", "height=0"),
        (NOISE, "jpeg", "can't store transparent pixels"),
        (np.zeros((2, 2), np.uint16), "jpeg", "mode I;16"),
        (Image.new("F", (2, 2)), "png", "mode F"),
        (np.zeros((1, 16_384), np.uint8), "webp", "at most 16,383"),
        (np.zeros((65_501, 1), np.uint8), "jpeg", "at most 65,500"),
    ],
)
def test_encode_image_unsupported_value_raises_with_cause(value, image_format, message):
    _, error = run_until_error(st.source([value]) | st.encode_image(image_format), workers=0)
    assert message in str(error)


def test_encode_image_before_disk_cache_needs_no_freeze_and_keys_on_quality(tmp_path):
    def read_cached_image(**options):
        decoded = st.source([encode_sample(NOISE, "png")]) | st.decode_image(16)
        return run_epoch(decoded | st.encode_image(**options) | st.cache(tmp_path), workers=0)[0]

    cold = read_cached_image()
    assert open_image(cold).size == (16, 16)
    assert read_cached_image() == cold
    assert len(read_cached_image(quality=10)) < len(cold)
