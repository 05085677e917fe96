"""Stages that call a function."""

import io
from functools import cache
from itertools import batched

import numpy as np
from PIL import Image

import stages as st
from benchmarks.outputs import Check
from benchmarks.workloads.getitem import RowDataset
from benchmarks.workloads.jpeg import is_within_pixel_tolerance
from benchmarks.workloads.stages.common import (
    FEATURES,
    LABELS,
    ROWS,
    SAME_DISTRIBUTION,
    TEXTS,
    iterate_rows,
    make_batches,
    make_batches_async,
    register_baseline,
    wrap_stage,
)
from pipeline import stage


def double_features(row):
    return row[0] * 2, row[1]


def negate_features(row):
    return -row[0], row[1]


def has_low_label(row):
    return row[1] < 5


@register_baseline("map", "rows", lambda: wrap_stage(st.map(double_features)))
def map_rows():
    return make_batches(map(double_features, iterate_rows()))


async def double_features_async(row):
    return double_features(row)


@stage
async def double_stream(samples):
    async for row in samples:
        yield double_features(row)


@register_baseline("@stage", "rows", lambda: wrap_stage(double_stream()))
@register_baseline("map(async def)", "rows", lambda: wrap_stage(st.map(double_features_async)))
async def map_rows_async():
    async for batch in make_batches_async(await double_features_async(row) for row in iterate_rows()):
        yield batch


@register_baseline("filter", "rows", lambda: wrap_stage(st.filter(has_low_label)))
def filter_rows():
    return make_batches(filter(has_low_label, iterate_rows()))


SMALL_DATASET = RowDataset(FEATURES[:5000], LABELS[:5000])


def add_noise(row, rng):
    return row[0] + rng.random(32, np.float32), row[1]


@register_baseline(
    "random_map", "rows", lambda: wrap_stage(st.random_map(add_noise), SMALL_DATASET), SAME_DISTRIBUTION
)
def map_rows_with_rng():
    return make_batches(
        add_noise(row, np.random.default_rng(index)) for index, row in enumerate(iterate_rows(SMALL_DATASET))
    )


def parse_word_ids(text):
    return [int(word[1:]) for word in text.split()]


@register_baseline("flat_map", "texts", lambda: wrap_stage(st.flat_map(parse_word_ids), TEXTS))
def flatten_word_ids():
    return make_batches((word_id for text in TEXTS for word_id in parse_word_ids(text)), np.array)


def encode_texts(texts):
    return [parse_word_ids(text) for text in texts]


@register_baseline("map_batches", "texts", lambda: wrap_stage(st.map_batches(encode_texts), TEXTS))
def encode_in_chunks():
    return make_batches(
        (row for chunk in batched(TEXTS, 256, strict=False) for row in encode_texts(chunk)), np.array
    )


@register_baseline(
    "branch",
    "rows",
    lambda: wrap_stage(st.branch(has_low_label, st.map(double_features), st.map(negate_features))),
)
def branch_per_sample():
    return make_batches(
        double_features(row) if has_low_label(row) else negate_features(row) for row in iterate_rows()
    )


@register_baseline(
    "branch_rows",
    "rows",
    lambda: st.source(ROWS) | st.batch(64) | st.branch_rows(has_low_label, double_features, negate_features),
)
def branch_per_batch():
    for batch in make_batches(iterate_rows()):
        mask = has_low_label(batch)
        merged = tuple(map(np.empty_like, batch))
        for branch_mask, function in ((mask, double_features), (~mask, negate_features)):
            selected_rows = tuple(field[branch_mask] for field in batch)
            for merged_field, branch_field in zip(merged, function(selected_rows), strict=True):
                merged_field[branch_mask] = branch_field
        yield merged


@register_baseline(
    "schema", "rows", lambda: wrap_stage(st.schema({"x": ("float64", (32,)), "y": ("int64", ())}))
)
def validate_rows():
    def validate_row(row):
        features = np.asarray(row[0], np.float64)
        label = np.asarray(row[1], np.int64)
        if features.shape != (32,) or label.shape != ():
            raise ValueError(row)
        return features, label

    return make_batches(map(validate_row, iterate_rows()))


IMAGES = np.random.default_rng(0).integers(256, size=(2048, 32, 32, 3), dtype=np.uint8)
MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])
SAME_WITHIN_TOLERANCE = Check(
    "the same within 1e-5", np.copy, lambda actual, expected: np.allclose(actual, expected, atol=1e-5)
)


@register_baseline(
    "normalize", "32x32x3", lambda: wrap_stage(st.normalize(MEAN, STD), list(IMAGES)), SAME_WITHIN_TOLERANCE
)
def normalize_images():
    scale = (1 / 255 / STD)[:, None, None]
    offset = (MEAN / STD)[:, None, None]
    chw_images = (image.transpose(2, 0, 1).astype(np.float32, order="C") for image in IMAGES)
    return make_batches((image * scale - offset for image in chw_images), np.array)


@cache
def encode_jpegs():
    files = [io.BytesIO() for _ in range(128)]
    for file, image in zip(files, IMAGES, strict=False):
        Image.fromarray(image).resize((160, 120)).save(file, "JPEG")
    return [file.getvalue() for file in files]


@register_baseline(
    "decode_image",
    "160x120 JPEGs, inline",
    lambda: wrap_stage(st.decode_image(size=64, executor="inline"), encode_jpegs()),
    Check("the same within a mean pixel difference of 2", np.copy, is_within_pixel_tolerance),
)
def decode_jpegs():
    images = (
        Image.open(io.BytesIO(data)).resize((64, 64), Image.Resampling.BILINEAR) for data in encode_jpegs()
    )
    return make_batches(map(np.asarray, images), np.array)
