"""Images as people save them: transparent, with 16 bits, with large metadata, or without an end marker."""

import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

import stages as st
from pipeline import CheckpointMismatch, Loader
from stages.image.decoder import Decoder
from tests.support.execution import run_epoch

NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
LEVELS = np.linspace(290, 700, 24 * 32).astype(np.uint16).reshape(24, 32, 1)
COLOR_LEVELS = np.concatenate([LEVELS, LEVELS + 1000, LEVELS * 2], axis=2)
LARGE_TEXT = "x" * (2 << 20)


def encode_image(pixels, image_format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_16_bit_png(pixels):
    """Pillow writes 16 bits only for grayscale."""
    height, width, channel_count = pixels.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">2I5B", width, height, 16, color_type, 0, 0, 0))
    PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
    PngImagePlugin.putchunk(file, b"IEND")
    return file.getvalue()


def encode_16_bit_rgb_tiff(pixels, is_compressed):
    height, width, _ = pixels.shape
    strip = pixels.astype("<u2").tobytes()
    if is_compressed:
        strip = zlib.compress(strip)
    compression = 8 if is_compressed else 1
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 128, 277: 3, 278: height}
    tags[279] = len(strip)
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries).ljust(128, b"\0") + strip


INK = np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)  # one black pixel and one transparent pixel
TRANSPARENT_IMAGES = {
    "array": INK,
    "rgba": encode_image(INK),
    "gray with alpha": encode_image(Image.fromarray(INK).convert("LA")),
    "palette": encode_image(Image.fromarray(INK).quantize()),
    "gif": encode_image(INK, "GIF"),
    "webp": encode_image(INK, "WEBP", lossless=True),
    "color key": encode_image(np.array([[0, 1]], np.uint8), transparency=1),
    "16-bit color key": encode_image(np.array([[0, 256]], np.uint16), transparency=256),
    "16-bit rgba": encode_16_bit_png(INK.astype(np.uint16) * 257),
}


@pytest.mark.parametrize("name", TRANSPARENT_IMAGES)
def test_decoder_transparent_image_is_composited_over_background(name):
    image = TRANSPARENT_IMAGES[name]
    assert Decoder()(image, 0).tolist() == [[[0, 0, 0], [255, 255, 255]]]
    assert Decoder(background=(10, 20, 30))(image, 0).tolist() == [[[0, 0, 0], [10, 20, 30]]]
    assert Decoder(mode="L", background=99)(image, 0).tolist() == [[[0], [99]]]
    assert Decoder(background=None)(image, 0).max() <= 1


def test_decoder_16_bit_alpha_is_composited_at_full_depth():
    data = encode_16_bit_png(np.array([[[1000, 2000, 3000, 65535], [0, 0, 0, 13107]]]))
    assert Decoder(dtype="uint16")(data, 0).tolist() == [[[1000, 2000, 3000], [52428] * 3]]


HIGH_DEPTH_FILES = {
    "png": (encode_16_bit_png(LEVELS), LEVELS),
    "tiff": (encode_image(LEVELS[:, :, 0], "TIFF"), LEVELS),
    "big-endian tiff": (encode_image(LEVELS[:, :, 0].astype(">u2"), "TIFF"), LEVELS),
    "32-bit tiff": (encode_image(LEVELS[:, :, 0].astype(np.int32), "TIFF"), LEVELS),
    "offset": (encode_16_bit_png(LEVELS + 32768), LEVELS + 32768),
    "14 bits": (encode_16_bit_png(LEVELS * 23), LEVELS * 23),
    "rgb png": (encode_16_bit_png(COLOR_LEVELS), COLOR_LEVELS),
    "rgb tiff": (encode_16_bit_rgb_tiff(COLOR_LEVELS, is_compressed=False), COLOR_LEVELS),
    "compressed rgb tiff": (encode_16_bit_rgb_tiff(COLOR_LEVELS, is_compressed=True), COLOR_LEVELS),
}


@pytest.mark.parametrize("name", HIGH_DEPTH_FILES)
def test_decoder_narrow_range_raises_naming_dtype_which_keeps_values(name):
    data, expected = HIGH_DEPTH_FILES[name]
    with pytest.raises(ValueError, match="dtype="):
        Decoder()(data, 0)
    for dtype in ("uint16", "float32"):
        actual = Decoder(dtype=dtype)(data, 0)
        assert (actual.dtype, actual.shape) == (dtype, (24, 32, 3))
        assert (actual == expected).all()


@pytest.mark.parametrize("pixels", [NOISE, NOISE // 16, NOISE * 0], ids=["full", "dark", "black"])
def test_decoder_16_bit_file_of_8_bit_values_is_scaled(pixels):
    assert np.array_equal(Decoder()(encode_16_bit_png(pixels.astype(np.uint16) * 257), 0), pixels)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decoder_high_depth_geometry_matches_uint8(mode):
    options = {"size": (9, 14), "crop": "random", "flip": True, "mode": mode}
    data = encode_16_bit_png(NOISE.astype(np.uint16) * 257)
    for seed in (1, 2**63 + 5):
        actual = Decoder(**options, dtype="uint16")(data, seed)
        assert np.abs(actual / 257 - Decoder(**options)(NOISE, seed)).max() < 2


def test_decoder_dtype_keeps_8_bit_and_float_values():
    assert repr(Decoder(dtype="float32")(encode_image(NOISE), 0)) == repr(NOISE.astype(np.float32))
    data = encode_image(np.array([[-0.25, 1e6]], np.float32), "TIFF")
    assert Decoder(mode="L", dtype="float32")(data, 0).tolist() == [[[-0.25], [1e6]]]


@pytest.mark.parametrize(
    "data",
    [encode_image(np.array([[-0.25]], np.float32), "TIFF"), encode_16_bit_png(COLOR_LEVELS[:, :, :2])],
    ids=["fraction", "gray with alpha"],
)
def test_decoder_dtype_that_would_lose_values_raises(data):
    with pytest.raises(ValueError, match=r"uint16.*can't"):
        Decoder(dtype="uint16")(data, 0)


@pytest.mark.parametrize("options", [{"background": 0}, {"dtype": "uint16"}])
def test_decode_image_other_pixel_format_changes_cache_key_and_checkpoint(options, tmp_path):
    def build_pipeline(**options):
        return st.source([INK]) | st.decode_image(executor="inline", **options)

    with Loader(build_pipeline() | st.cache(tmp_path)) as loader:
        list(loader)
        state = loader.state_dict()
    with Loader(build_pipeline(**options) | st.cache(tmp_path)) as loader:
        assert repr(list(loader)) == repr([Decoder(**options)(INK, 0)])
        with pytest.raises(CheckpointMismatch):
            loader.load_state_dict(state)


@pytest.mark.parametrize("field_name", ["image", "scan", None])
def test_decode_image_hugging_face_record_is_decoded_from_bytes_or_path(field_name, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(NOISE))
    records = [
        {"bytes": encode_image(NOISE), "path": None},
        {"bytes": encode_image(NOISE), "path": "missing.png"},
        {"bytes": None, "path": str(tmp_path / "a.png")},
    ]
    rows = records
    if field_name:
        rows = [{field_name: record, "label": 1} for record in records]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (batch,) = run_epoch(
        st.parquet(tmp_path / "rows.parquet") | st.decode_image(executor="inline") | st.batch(3)
    )
    images = batch[field_name] if field_name else batch
    assert np.array_equal(images, [NOISE] * 3)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_decoder_large_color_profile_is_ignored(image_format):
    actual = Decoder()(encode_image(NOISE, image_format, icc_profile=LARGE_TEXT.encode()), 0)
    assert np.array_equal(actual, Decoder()(encode_image(NOISE, image_format), 0))


def test_decoder_png_with_large_xmp_and_text_keeps_orientation():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", f'<x tiff:Orientation="3">{LARGE_TEXT}</x>', zip=True)
    metadata.add_text("Comment", LARGE_TEXT, zip=True)
    assert np.array_equal(Decoder()(encode_image(NOISE, pnginfo=metadata), 0), NOISE[::-1, ::-1])


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("suffix", [b"", b"\xff", bytes(99)], ids=["none", "half", "zeros"])
def test_decoder_complete_jpeg_without_end_marker_is_decoded(options, suffix):
    data = encode_image(NOISE, "JPEG", **options)
    assert np.array_equal(Decoder()(data[:-2] + suffix, 0), Decoder()(data, 0))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_decoder_jpeg_truncated_at_any_byte_raises(options):
    data = encode_image(NOISE[:16], "JPEG", **options)
    decoder = Decoder()
    for length in range(data.index(b"\xff\xda"), len(data) - 3):
        with pytest.raises(ValueError, match="truncated"):
            decoder(data[:length], 0)
    with pytest.raises(ValueError, match="truncated"):
        decoder(data[:-40] + bytes(4096), 0)
