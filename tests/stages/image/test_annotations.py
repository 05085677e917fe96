"""The `masks` and `boxes` of `decode_image`, and the examples that use them."""

import io
import re
import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import stages as st
from examples import detection, segmentation
from examples.synthetic_scenes import CLASS_COLORS, write_synthetic_scenes
from pipeline import Loader, StageError
from pipeline.util.tree import get_children
from stages.image.decoder import Decoder
from stages.image.geometry import sample_crop_box
from tests.support.scripts import REPOSITORY_ROOT, run_python

SIZE = (60, 90)
IMAGE = np.zeros((*SIZE, 3), np.uint8)
INDICES = np.random.default_rng(0).integers(0, 4, SIZE, np.uint8)
BOX = (12, 6, 45, 27)
GEOMETRIES = [
    {},
    {"size": (30, 120)},
    {"max_size": 45},
    {"size": (32, 40), "crop": "center", "resize": 44},
    {"size": (48, 40), "crop": "random", "scale": (0.3, 0.9)},
]


def encode_image(image, image_format="PNG", orientation=None, **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(CLASS_COLORS.tobytes())
    return image


def encode_low_depth_png(values, bit_depth):
    """Return a grayscale PNG with 2 or 4 bits, which Pillow can't write."""
    bits = np.unpackbits(values[:, :, None], axis=2)[:, :, -bit_depth:].reshape(len(values), -1)
    rows = np.pad(np.packbits(bits, axis=1), ((0, 0), (1, 0)))
    header = struct.pack(">IIB4x", *values.shape[::-1], bit_depth)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def decode_samples(samples, **options):
    with Loader(st.source(samples) | st.decode_image(executor="inline", **options), seed=0) as loader:
        return list(loader)


def decode_mask(mask, **options):
    return decode_samples([{"image": IMAGE, "mask": mask}], masks=["mask"], **options)[0]["mask"]


def find_bounds(is_foreground):
    rows, columns = np.nonzero(is_foreground)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("image_format", "exif_transpose"), [("JPEG", True), ("TIFF", True), ("JPEG", False)]
)
def test_annotations_in_each_orientation_stay_aligned_with_image(image_format, exif_transpose, orientation):
    stored = Image.new("RGB", SIZE[::-1])
    stored.paste("white", BOX)
    data = encode_image(stored, image_format, orientation)
    displayed = stored
    if exif_transpose:
        displayed = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    mask = (np.asarray(displayed)[:, :, 0] > 127).astype(np.uint8)
    samples = [{"image": data, "mask": mask, "boxes": [find_bounds(mask)]}] * 4
    for geometry in GEOMETRIES:
        options = {"flip": True, "exif_transpose": exif_transpose, **geometry}
        for result in decode_samples(samples, masks="mask", boxes="boxes", **options):
            assert (result["mask"][result["image"][:, :, 0] > 200] == 1).all()
            assert (result["mask"][result["image"][:, :, 0] < 40] == 0).all()
            if result["mask"].any():
                np.testing.assert_allclose(result["boxes"][0], find_bounds(result["mask"]), atol=0.501)


def test_decode_image_with_masks_keeps_crops_of_image():
    samples = [{"image": CLASS_COLORS[INDICES], "mask": INDICES}] * 4
    options = {"size": 16, "crop": "random", "flip": True}
    actual = [sample["image"] for sample in decode_samples(samples, masks="mask", **options)]
    np.testing.assert_array_equal(actual, [sample["image"] for sample in decode_samples(samples, **options)])


def test_mask_with_random_crop_and_flip_equals_pillow_nearest():
    mask = np.arange(60 * 90, dtype=np.int32).reshape(SIZE)
    decoder = Decoder((30, 70), "random", flip=True)
    for seed in np.random.default_rng(0).integers(0, 2**64, 200, np.uint64).tolist():
        top, left, height, width = sample_crop_box(*SIZE, seed)
        expected = Image.fromarray(mask[top : top + height, left : left + width])
        expected = expected.resize((70, 30), Image.Resampling.NEAREST)
        if seed >> 63:
            expected = ImageOps.mirror(expected)
        np.testing.assert_array_equal(decoder.decode_mask(mask, SIZE, seed), expected)


DEEP_INDICES = INDICES.astype(np.uint16) * 300
MASK_VARIANTS = {
    "array": (INDICES.astype(np.int64), INDICES.astype(np.int64)),
    "one channel": (INDICES[:, :, None], INDICES),
    "nested lists": (INDICES.tolist(), INDICES.astype(np.int64)),
    "palette image": (make_palette_image(), INDICES),
    "palette PNG": (encode_image(make_palette_image(), transparency=0), INDICES),
    "palette GIF": (encode_image(make_palette_image(), "GIF"), INDICES),
    "bytearray": (bytearray(encode_image(INDICES)), INDICES),
    "file record": ({"bytes": encode_image(INDICES), "path": None}, INDICES),
    "gray as RGB": (encode_image(np.dstack([INDICES] * 3)), INDICES),
    "1 bit": (encode_image(INDICES > 1), (INDICES > 1).astype(np.uint8)),
    "2 bits": (encode_low_depth_png(INDICES, 2), INDICES),
    "4 bits": (encode_low_depth_png(INDICES, 4), INDICES),
    "PGM with maximum 3": (b"P5 90 60 3\n" + INDICES.tobytes(), INDICES),
    "PGM with maximum 900": (
        b"P5 90 60 900\n" + DEEP_INDICES.astype(">u2").tobytes(),
        DEEP_INDICES.astype(np.int32),
    ),
    "16 bits": (encode_image(DEEP_INDICES), DEEP_INDICES),
    "big-endian TIFF": (encode_image(DEEP_INDICES.astype(">u2"), "TIFF"), DEEP_INDICES),
    "32 bits": (encode_image(INDICES.astype(np.int32) - 1, "TIFF"), INDICES.astype(np.int32) - 1),
    "EXIF orientation": (encode_image(np.rot90(INDICES), orientation=6), INDICES),
}


@pytest.mark.parametrize(("mask", "expected"), MASK_VARIANTS.values(), ids=MASK_VARIANTS)
def test_mask_of_each_type_keeps_values(mask, expected):
    np.testing.assert_array_equal(decode_mask(mask), expected, strict=True)
    np.testing.assert_array_equal(decode_mask(mask, size=(20, 30)), expected[1::3, 1::3], strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_image(INDICES.T), r"\(90, 60\) and the image has \(60, 90\)"),
        (encode_image(CLASS_COLORS[INDICES]), "3 different channels"),
        (encode_image(np.dstack([INDICES * 0, INDICES])), "2 different channels"),
        (encode_image(INDICES)[:-200], "truncated"),
        (encode_image(INDICES, "JPEG")[:-200], "truncated"),
        (b"", "0 bytes"),
        (b"not an image", "unsupported format"),
    ],
    ids=["size", "colors", "alpha", "truncated PNG", "truncated JPEG", "empty", "corrupt"],
)
def test_mask_invalid_file_raises_with_field_and_path(tmp_path, content, message):
    path = tmp_path / "mask.png"
    path.write_bytes(content)
    with pytest.raises(StageError, match=f"field 'mask': {re.escape(str(path))}: .*{message}"):
        decode_mask(path, allow_truncated=True)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([], np.empty((0, 4))),
        ([[30, 10, 45, 25]], [[15, 10, 30, 25]]),
        ([[0, -5, 30, 70], [0, 0, 15, 9], [80, 5, 90, 9]], [[0, 0, 15, 60], [0, 0, 0, 9], [60, 5, 60, 9]]),
        (np.array([[0, 0, 20, 20]], np.uint8), [[0, 0, 5, 20]]),
    ],
)
def test_boxes_after_center_crop_are_clipped_and_keep_rows(boxes, expected):
    [(_, actual)] = decode_samples([(IMAGE, boxes)], size=60, crop="center", boxes=1)
    np.testing.assert_array_equal(actual, np.array(expected, np.float32), strict=True)


@pytest.mark.parametrize(
    "boxes", [[1, 2, 3, 4], [[1, 2, 3, 4, 5]], [[30, 30, 10, 10]], [[0, 0, np.inf, 1]], None, [["a"] * 4]]
)
def test_boxes_invalid_value_raises(boxes):
    with pytest.raises(StageError, match="field 'boxes': expected"):
        decode_samples([{"image": IMAGE, "boxes": boxes}], boxes="boxes")


class MaskFirst(NamedTuple):
    mask: object
    pixels: object


@dataclass
class Scene:
    mask: object
    pixels: object


@pytest.mark.parametrize(
    ("make_sample", "mask_field"),
    [
        (lambda mask, image: {"png": mask, "jpg": image}, "png"),
        (lambda mask, image: {"mask.png": mask, "content": image}, "mask.png"),
        (lambda mask, image: {"image": mask, "content": image}, "image"),
        (lambda mask, image: (mask, image), 0),
        (lambda mask, image: [mask, image], -2),
        (MaskFirst, "mask"),
        (Scene, "mask"),
    ],
)
def test_field_detection_with_mask_first_selects_image(make_sample, mask_field):
    sample = make_sample(encode_image(INDICES), encode_image(IMAGE, "JPEG"))
    [result] = decode_samples([sample], masks=[mask_field])
    expected = make_sample(INDICES, IMAGE)
    assert type(result) is type(expected)
    np.testing.assert_equal(get_children(result), get_children(expected))


@pytest.mark.parametrize(
    ("sample", "message"),
    [(IMAGE, "got only an image"), ({"image": IMAGE}, "no field 'mask'"), ({"mask": IMAGE}, "cannot detect")],
)
def test_decode_image_with_missing_field_raises(sample, message):
    with pytest.raises(StageError, match=message):
        decode_samples([sample], masks="mask")


def classify_pixels(pixels):
    distances = np.abs(pixels[..., None, :].astype(np.int16) - CLASS_COLORS).sum(axis=-1)
    return distances.argmin(axis=-1)


@pytest.mark.slow
def test_segmentation_example_masks_match_image_colors(tmp_path):
    write_synthetic_scenes(tmp_path, 16)
    with Loader(segmentation.build_pipeline(tmp_path), workers=0, seed=0) as loader:
        [batch] = loader
    assert batch["mask"].shape == (16, 128, 128)
    assert (classify_pixels(batch["image"]) == batch["mask"]).mean() > 0.995
    stdout = run_python(str(REPOSITORY_ROOT / "examples/segmentation.py"))
    assert sum(map(int, re.findall(r"(\d+) pixels", stdout))) == 64 * 128 * 128


@pytest.mark.slow
def test_detection_example_drops_empty_boxes_and_keeps_labels_aligned(tmp_path):
    with Loader(detection.build_pipeline(write_synthetic_scenes(tmp_path, 16)), workers=0, seed=0) as loader:
        [batch] = loader
    for image, boxes, labels in zip(batch["image"], batch["boxes"], batch["labels"], strict=True):
        is_box = labels != detection.PADDING_LABEL
        for (left, top, right, bottom), label in zip(boxes[is_box], labels[is_box], strict=True):
            assert right > left
            assert bottom > top
            if min(right - left, bottom - top) > 2:
                assert classify_pixels(image[int((top + bottom) / 2), int((left + right) / 2)]) == label
    stdout = run_python(str(REPOSITORY_ROOT / "examples/detection.py"))
    kept_count, box_count = map(int, re.findall(r"\d+", stdout))
    assert box_count / 2 < kept_count < box_count
