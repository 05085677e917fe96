"""The geometry and the colors of the frames of `decode_video`."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import stages as st
from pipeline import Loader
from tests.support.video import decode_sequentially, encode_video, make_frames

GEOMETRIES = [
    {"size": (20, 30)},
    {"size": 30, "crop": "center"},
    {"size": (70, 50), "crop": "center", "flip": True},
    {"size": (24, 32), "crop": "random", "flip": True},
]


def apply_stage(stage, sample, count=1):
    with Loader(st.source([sample] * count) | stage, seed=0) as loader:
        return np.stack(list(loader))


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def assert_crops_match(content, expected_frames, geometry, tolerance=1):
    clips = apply_stage(st.decode_video(2, executor="inline", **geometry), content, 4)
    for index, frame in enumerate(expected_frames):
        images = apply_stage(st.decode_image(executor="inline", **geometry), frame, 4)
        assert max(map(compute_mean_error, clips[:, index], images, strict=True)) < tolerance


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_decode_video_crop_matches_decode_image_in_each_frame(geometry):
    content = encode_video(make_frames(2))
    assert_crops_match(content, decode_sequentially(content), geometry)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_decode_video_display_matrix_gives_upright_frames(degrees, is_mirrored):
    content = encode_video(
        make_frames(2), configure=lambda stream: stream.set_display_rotation(degrees, is_mirrored)
    )
    expected = np.rot90(decode_sequentially(content), degrees // 90, (1, 2))
    if is_mirrored:
        expected = expected[:, :, ::-1]
    np.testing.assert_array_equal(apply_stage(st.decode_video(2, executor="inline"), content)[0], expected)
    assert_crops_match(content, expected, GEOMETRIES[-1])


@pytest.mark.parametrize("geometry", [{}, *GEOMETRIES], ids=str)
def test_decode_video_wide_pixels_are_stretched_before_rotation(geometry):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    content = encode_video(make_frames(2), configure=configure)
    expected = [np.rot90(Image.fromarray(frame).resize((96, 48))) for frame in decode_sequentially(content)]
    assert_crops_match(content, expected, geometry, tolerance=3)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("colorspace", [1, 6], ids=["BT.709", "BT.601"])
def test_decode_video_color_metadata_restores_colors(colorspace, color_range, pixel_format):
    def configure(stream):
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.colorspace = colorspace
        stream.cctx.color_range = color_range

    frames = np.full((1, 48, 64, 3), (230, 30, 60), np.uint8)
    content = encode_video(frames, configure=configure, qp="1")
    clips = apply_stage(st.decode_video(1, size=16, crop="random", executor="inline"), content, 6)
    assert np.abs(clips - frames[0, 0, 0].astype(int)).max() <= 3
