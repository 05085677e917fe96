"""`decode_image` and `normalize` as stages."""

import io
import os

import numpy as np
import pytest
from PIL import Image

import stages as st
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype="uint8")


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


PNG = encode_png(PIXELS)


def decode_sample(sample, **options):
    return run_epoch(st.source([sample]) | st.decode_image(**options), workers=0)[0]


@pytest.mark.parametrize(
    ("make_sample", "field"),
    [
        (lambda image: image, None),
        (lambda image: (image, b"label"), None),
        (lambda image: {"label": 1, "image": image}, None),
        (lambda image: {"__key__": "a", "cls": b"3", "png": image}, None),
        (lambda image: {"image": b"other", "mask": image}, "mask"),
    ],
    ids=["bare", "tuple", "dict", "by extension", "named"],
)
def test_decode_image_structured_sample_replaces_only_image_field(make_sample, field):
    assert to_builtin(decode_sample(make_sample(PNG), field=field)) == to_builtin(make_sample(PIXELS))


def test_decode_image_dict_without_image_suggests_field_argument():
    _, error = run_until_error(st.source([{"label": 1, "weight": 2}]) | st.decode_image(), workers=0)
    assert "field" in str(error)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"size": (8, 4)}, (8, 4, 3)),
        ({"size": 4, "crop": "center"}, (4, 4, 3)),
        ({"size": 4, "crop": "random", "mode": "L"}, (4, 4, 1)),
    ],
)
@pytest.mark.parametrize("sample", [PNG, PIXELS], ids=["bytes", "array"])
def test_decode_image_size_options_give_expected_shape(sample, options, shape):
    image = decode_sample(sample, **options)
    assert (image.shape, image.dtype, image.flags.writeable) == (shape, "uint8", True)


def test_decode_image_pil_output_keeps_pixels():
    assert decode_sample(PNG, output="pil").tobytes() == PIXELS.tobytes()


def test_decode_image_flip_has_probability_half_in_each_epoch():
    epochs = np.array(run_epochs(st.source([PIXELS] * 200) | st.decode_image(flip=True), 2, workers=0))
    flipped = (epochs == PIXELS[:, ::-1]).all(axis=(2, 3, 4))
    assert (flipped ^ (epochs == PIXELS).all(axis=(2, 3, 4))).all()
    assert 160 < flipped.sum() < 240
    assert 70 < (flipped[0] != flipped[1]).sum() < 130


def test_decode_image_default_executor_is_inherited_as_process():
    (pid,) = run_epoch(st.source([PNG]) | st.decode_image() | st.map(lambda _: os.getpid()), workers=1)
    assert pid != os.getpid()


def test_source_mutated_array_or_pil_output_leaves_input_unchanged():
    sources = [PIXELS.copy(), Image.fromarray(PIXELS)]
    for image in run_epoch(st.source(sources) | st.decode_image(), workers=0):
        image[...] = 0
    run_epoch(st.source(sources[1:]) | st.map(lambda image: image.putpixel((0, 0), (1, 2, 3))))
    assert [np.asarray(image).tolist() for image in sources] == [PIXELS.tolist()] * 2


MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


@pytest.mark.parametrize(("layout", "dtype"), [("CHW", "float32"), ("HWC", "float16")])
def test_normalize_before_or_after_batch_gives_expected_values(layout, dtype):
    source = st.source([{"image": PIXELS, "label": 1}] * 2)
    normalize = st.normalize(MEAN, STD, layout=layout, dtype=dtype)
    expected = (PIXELS / 255 - MEAN) / STD
    if layout == "CHW":
        expected = expected.transpose(2, 0, 1)
    expected = np.stack([expected] * 2)
    for (batch,) in (
        run_epoch(source | normalize | st.batch(2)),
        run_epoch(source | st.batch(2) | normalize),
    ):
        assert (batch["image"].dtype, batch["image"].flags.c_contiguous) == (dtype, True)
        assert batch["label"].tolist() == [1, 1]
        np.testing.assert_allclose(batch["image"], expected, atol=8 * np.finfo(dtype).eps)


def test_normalize_wrong_channel_count_raises():
    _, error = run_until_error(st.source([PIXELS[..., :1]]) | st.normalize(MEAN, STD))
    assert "(6, 10, 1)" in str(error)


def test_decode_image_unnamed_webp_beside_wav_detects_webp():
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "WEBP", lossless=True)
    wav = b"RIFF\x24\0\0\0WAVEfmt "
    decoded = decode_sample({"first": wav, "second": file.getvalue()})
    assert to_builtin(decoded) == to_builtin({"first": wav, "second": PIXELS})
