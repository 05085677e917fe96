"""The keyword-only options of `decode_image`, other than masks and boxes."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

import stages as st
from pipeline import CheckpointMismatch, Loader
from stages.image import loading
from stages.image.decoder import Decoder
from stages.image.geometry import sample_crop_box

PIXELS = np.random.default_rng(0).integers(1, 256, (96, 128, 3), np.uint8)


def encode_image(pixels, image_format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        ((96, 128), {"max_size": 50}, (37, 50)),
        ((128, 96), {"max_size": 16}, (16, 12)),
        ((96, 128), {"max_size": 500}, (96, 128)),
        ((1, 128), {"max_size": 16}, (1, 16)),
        ((96, 128), {"max_size": 500, "resize": 150}, (150, 200)),
        ((96, 128), {"max_size": 180, "resize": 150}, (135, 180)),
    ],
)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_decoder_with_max_size_limits_longer_side(image_format, size, options, expected):
    data = encode_image(np.resize(PIXELS, (*size, 3)), image_format)
    np.testing.assert_array_equal(Decoder(**options)(data, 0), Decoder(expected)(data, 0))


def test_decoder_with_scale_and_ratio_crops_that_box():
    decoder = Decoder((48, 96), "random", scale=(0.375, 0.375), ratio=(2, 2))
    for seed in (1, 2**40, 2**62):
        top, left, height, width = sample_crop_box(96, 128, seed, (0.375, 0.375), (2, 2))
        assert (height, width) == (48, 96)
        np.testing.assert_array_equal(decoder(PIXELS, seed), PIXELS[top : top + 48, left : left + 96])


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [((2, 3), (16, 0, 64, 128)), ((0.25, 0.5), (0, 40, 96, 48)), ((1e4, 1e4), (47, 0, 1, 128))],
)
def test_sample_crop_box_with_unreachable_ratio_uses_center_crop(ratio, expected):
    assert sample_crop_box(96, 128, 0, (1, 1), ratio) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 40},
        {"size": 32, "crop": "random", "scale": (0.5, 1), "ratio": (1, 2)},
        {"exif_transpose": False},
        {"allow_truncated": True},
    ],
)
def test_decoder_with_option_keeps_jpeg_fast_path(monkeypatch, options):
    data = encode_image(PIXELS, "JPEG")
    monkeypatch.delattr(loading, "_crop_pillow_image")
    assert Decoder(**options)(data, 0).any()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_decoder_without_exif_transpose_keeps_stored_orientation(image_format):
    expected = Decoder()(encode_image(PIXELS, image_format), 0)
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encode_image(PIXELS, image_format, exif=exif)
        for source in (data, Image.open(io.BytesIO(data))):
            np.testing.assert_array_equal(Decoder(exif_transpose=False)(source, 0), expected)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("GIF", {}), ("BMP", {})],
)
def test_decoder_with_allow_truncated_equals_pillow(monkeypatch, image_format, options):
    data = encode_image(PIXELS, image_format, **options)
    for length in (len(data) // 2, len(data) - 100):
        with monkeypatch.context() as patch:
            patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
            expected = Image.open(io.BytesIO(data[:length])).convert("RGB")
        for source in (data[:length], Image.open(io.BytesIO(data[:length]))):
            np.testing.assert_array_equal(Decoder(allow_truncated=True)(source, 0), expected)
        with pytest.raises(ValueError, match="truncated"):
            Decoder()(data[:length], 0)


@pytest.mark.parametrize(
    ("image_format", "options"), [("JPEG", {"progressive": True}), ("JPEG", {}), ("PNG", {})]
)
def test_decoder_with_allow_truncated_accepts_each_length_after_header(image_format, options):
    data = encode_image(PIXELS[:12, :16], image_format, **options)
    header_end = max(data.find(b"\xff\xda") + 16, 0) if image_format == "JPEG" else data.find(b"IDAT") + 4
    decoder = Decoder(allow_truncated=True)
    for length in range(header_end, len(data)):
        assert decoder(data[:length], 0).shape == (12, 16, 3)
    np.testing.assert_array_equal(decoder(data[:-2], 0), Decoder()(data, 0))
    with pytest.raises(ValueError, match=r"truncated|corrupt"):
        decoder(data[:20], 0)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"scale": (0.5, 1)}, ValueError, 'pass crop="random"'),
        ({"size": 8, "crop": "center", "ratio": (1, 1)}, ValueError, 'pass crop="random"'),
        ({"scale": 0.5}, TypeError, "scale"),
        ({"scale": (0.5, 2)}, ValueError, "scale must"),
        ({"scale": (0.5, 0.4)}, ValueError, "scale must"),
        ({"scale": (0, 0)}, ValueError, "scale must"),
        ({"ratio": (0, 1)}, ValueError, "ratio must"),
        ({"ratio": (1, 2, 3)}, ValueError, "ratio must"),
        ({"ratio": (1, float("nan"))}, ValueError, "ratio must"),
        ({"max_size": 0}, ValueError, "max_size"),
        ({"max_size": 8, "size": 8}, ValueError, "max_size"),
        ({"exif_transpose": None}, TypeError, "exif_transpose"),
        ({"allow_truncated": 1}, TypeError, "allow_truncated"),
        ({"masks": None}, TypeError, "masks"),
        ({"masks": [1.5]}, TypeError, "masks"),
        ({"boxes": ["boxes"]}, TypeError, "boxes"),
        ({"masks": ["a", "a"]}, ValueError, "different fields"),
        ({"masks": "a", "field": "a"}, ValueError, "different fields"),
        ({"masks": "a", "boxes": "a"}, ValueError, "different fields"),
    ],
)
def test_decode_image_invalid_option_raises_at_build_time(options, error_type, message):
    with pytest.raises(error_type, match=message):
        st.decode_image(**options)


def test_decode_image_with_each_option_has_own_cache_key_and_checkpoint(tmp_path):
    random_crop = {"size": 8, "crop": "random"}
    variants = [
        {},
        {"max_size": 8},
        {"exif_transpose": False},
        {"allow_truncated": True},
        {"masks": "mask"},
        {"boxes": "boxes"},
        random_crop,
        random_crop | {"scale": (0.5, 1)},
        random_crop | {"ratio": (0.5, 1)},
    ]
    source = st.source([{"image": PIXELS, "mask": PIXELS[:, :, 0], "boxes": [[0, 0, 9, 9]]}])
    states = []
    cache_directories = set()
    for options in variants:
        pipeline = source | st.decode_image(executor="inline", **options)
        with Loader(pipeline | st.cache(tmp_path, freeze=True), seed=0) as loader:
            list(loader)
        cache_directories.update(tmp_path.glob("headrace-*"))
        with Loader(pipeline, seed=0) as loader:
            for state in states:
                with pytest.raises(CheckpointMismatch):
                    loader.load_state_dict(state)
            loader.load_state_dict(loader.state_dict())
            states.append(loader.state_dict())
    assert len(cache_directories) == len(variants)
