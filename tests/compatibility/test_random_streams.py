"""For a given seed and epoch, every random draw equals the released one."""

import io
import random

import numpy as np
import PIL.Image
import pytest

import stages as st
from pipeline import Loader
from tests.compatibility.snapshots import assert_matches_snapshot, load_snapshot
from tests.compatibility.workers import WORKER_CASES, create_worker_pipeline, read_epochs

NUMBERS = st.source(range(12))
OTHER_NUMBERS = st.source(range(100, 112))
STREAM = st.source(lambda: iter(range(12)))


def draw_from_globals():
    # Normal draws are rounded because their last bit depends on the platform's math library.
    return [
        random.random(),
        round(random.gauss(), 9),
        np.random.random(),
        round(np.random.standard_normal(), 9),
    ]


def draw_from_generator(sample, rng):
    return [sample, rng.random(), int(rng.integers(1000))]


async def draw_from_generator_async(sample, rng):
    return draw_from_generator(sample, rng)


DRAW = st.random_map(draw_from_generator)
PIPELINES = {
    "random_map": lambda: NUMBERS | st.take(3) | DRAW,
    "random_map twice": lambda: NUMBERS | st.take(2) | DRAW | DRAW,
    "random_map field": lambda: st.source([{"x": 1}]) | st.random_map(draw_from_generator, field="x"),
    "random_map async": lambda: STREAM | st.take(3) | st.random_map(draw_from_generator_async),
    "random_map after repeat": lambda: st.source(range(2)) | st.repeat(2) | DRAW,
    "random_map before repeat": lambda: STREAM | st.take(2) | DRAW | st.repeat(2),
    "random_map after flat_map": lambda: st.source([2, 2]) | st.flat_map(range) | DRAW,
    "random_map after batch": lambda: NUMBERS | st.batch(5) | DRAW,
    "random_map after unbatch": lambda: st.source(range(3)) | st.batch(2) | st.unbatch() | DRAW,
    "random_map after pack": lambda: st.source([[1, 2, 3]]) | st.pack(2) | DRAW,
    "random_map after sample": lambda: st.source(range(2)) | st.sample([1, 1], n=4) | DRAW,
    "random_map after cache": lambda: STREAM | st.take(2) | st.cache() | DRAW,
    "random_map before cache": lambda: st.source(range(2)) | DRAW | st.cache(freeze=True),
    "random_map after zip": lambda: st.zip(NUMBERS, OTHER_NUMBERS) | st.take(2) | DRAW,
    "random_map in chain": lambda: st.chain(st.source([0]) | DRAW, st.source([0]) | DRAW) | DRAW,
    "random_map in branch": lambda: st.source(range(3)) | st.branch(bool, DRAW, DRAW),
    "shuffle": lambda: NUMBERS | st.shuffle(),
    "shuffle large": lambda: st.source(range(10**9)) | st.shuffle() | st.take(8),
    "shuffle repeat": lambda: st.source(range(5)) | st.shuffle() | st.repeat(2),
    "shuffle shard": lambda: NUMBERS | st.shuffle() | st.shard(1, 2),
    "shuffle buffer": lambda: STREAM | st.shuffle(4),
    "shuffle buffer repeat": lambda: STREAM | st.shuffle(4) | st.repeat(2),
    "shuffle buffer shard": lambda: STREAM | st.shard(1, 2) | st.shuffle(4),
    "sample": lambda: NUMBERS | st.sample(range(1, 13)),
    "sample without replacement": lambda: NUMBERS | st.sample(range(1, 13), n=6, replace=False),
    "split": lambda: st.split(NUMBERS, [0.5, 0.5], seed=3)[0],
    "split stratify": lambda: st.split(NUMBERS, [0.5, 0.5], stratify=[0, 1, 2] * 4)[1],
    "mix": lambda: st.mix([NUMBERS, OTHER_NUMBERS], [2, 1]),
    "mix all": lambda: st.mix([STREAM, OTHER_NUMBERS | st.shuffle()], [1, 3], stop="all"),
    "mix size": lambda: st.mix([NUMBERS, OTHER_NUMBERS], [1, 1], size=lambda sample: 1 + sample % 5),
}


@pytest.mark.parametrize("case", PIPELINES)
def test_seeded_stage_gives_released_samples(case):
    assert_matches_snapshot("random_streams", case, read_epochs(PIPELINES[case]()))


@pytest.mark.slow
@pytest.mark.parametrize("case", WORKER_CASES)
def test_global_generators_in_workers_give_released_draws(case):
    epochs = read_epochs(create_worker_pipeline(case, draw_from_globals))
    assert_matches_snapshot("random_streams", f"globals: {case}", epochs)


@pytest.mark.parametrize("world_size", [1, 2])
def test_shuffled_files_have_released_order(world_size, tmp_path):
    for index in range(6):
        (tmp_path / f"{index}.txt").write_text(f"{index}a\n{index}b\n")
    lines = st.lines(tmp_path) | st.shard(0, world_size, "uneven") | st.shuffle(2, files=1)
    assert_matches_snapshot("random_streams", f"files: world_size={world_size}", read_epochs(lines))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("crop", [None, "random"])
def test_decode_image_crop_and_flip_have_released_geometry(image_format, crop):
    # Red encodes x and green encodes y, so a shift of one pixel changes a channel by 5.
    y, x = np.mgrid[:40, :50]
    pixels = np.stack([5 * x, 5 * y, np.full_like(x, 128)], axis=-1).astype("uint8")
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, image_format, quality=100, subsampling=0)
    images = st.source([buffer.getvalue()] * 8) | st.decode_image(size=8, crop=crop, flip=True)

    with Loader(images, seed=7, workers=0) as loader:
        corners = [image[[0, -1], [0, -1], :2] for _ in range(2) for image in loader]

    expected = load_snapshot("random_streams", f"decode_image: {image_format} crop={crop}", lambda: corners)
    # The tolerance allows for rounding differences between codecs and resize backends.
    np.testing.assert_allclose(np.array(corners, dtype=int), expected, atol=2)
