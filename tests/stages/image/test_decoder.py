import functools
import gc
import io
import itertools
import json
import pickle
import random
import struct
import subprocess
import sys
import tracemalloc
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from pipeline.util.optional_imports import import_optional
from stages.image import _cykooz_compat, _pillow_compat
from stages.image.decoder import Decoder
from stages.image.geometry import AxisPlan, CropPlan, sample_crop_box
from stages.image.jpeg_header import END_MARKER, parse_header
from stages.image.jpeg_region import decode_crop
from stages.media.decode import apply_decoder
from tests.support.case_counts import choose_count

REPOSITORY_ROOT = Path(__file__).parents[3]
DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
SEEDS = [random.Random(n).getrandbits(64) for n in range(6)]
BILINEAR = Image.Resampling.BILINEAR
DECODER_OPTIONS = [
    {},
    {"flip": True},
    {"mode": "L", "flip": True},
    {"size": (40, 56)},
    {"size": 9},
    {"resize": 50, "flip": True},
    {"size": 48, "crop": "center"},
    {"size": (30, 41), "crop": "center", "resize": 57, "flip": True},
    {"size": 64, "crop": "random", "flip": True},
    {"size": (21, 150), "crop": "random", "flip": True, "mode": "L"},
]


@pytest.fixture(params=["installed", "pillow"])
def backend(request, monkeypatch):
    """Run a test with the installed accelerated libraries, and again with only Pillow and numpy."""
    if request.param == "pillow":
        monkeypatch.setattr(_pillow_compat, "HAS_REGION_DECODER", False)
        monkeypatch.setattr(_cykooz_compat, "HAS_FAST_RESIZER", False)


@functools.cache
def _make_test_pixels(height, width, noise_std):
    rng = np.random.default_rng(0)
    blobs = Image.fromarray(rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8))
    pixels = np.asarray(blobs.resize((width, height))) + rng.normal(0, noise_std, (height, width, 1))
    return pixels.clip(0, 255).astype(np.uint8)


def make_test_image(height=121, width=163, noise_std=12):
    """Return a noisy, asymmetric image with enough detail to reveal a one-pixel shift."""
    return Image.fromarray(_make_test_pixels(height, width, noise_std))


def encode_image(image, image_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_with_pillow(image, seed, size=None, crop=None, resize=None, flip=False, mode="RGB"):
    """Apply the decoder options to `image` with Pillow, as the reference implementation."""
    with warnings.catch_warnings(action="ignore"):
        if isinstance(image, bytes):
            image = Image.open(io.BytesIO(image))
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert(mode)
    if isinstance(size, tuple):
        output_height, output_width = size
    else:
        output_height = output_width = size
    if crop == "random":
        top, left, height, width = sample_crop_box(image.height, image.width, seed)
        image = image.crop((left, top, left + width, top + height))
    if resize or crop == "center":
        image = image.resize(
            [side * (resize or output_height) // min(image.size) for side in image.size], BILINEAR
        )
    if crop == "center":
        top = round((image.height - output_height) / 2)
        left = round((image.width - output_width) / 2)
        image = image.crop((left, top, left + output_width, top + output_height))
    if size:
        image = image.resize((output_width, output_height), BILINEAR)
    if flip and seed >> 63:
        image = ImageOps.mirror(image)
    return np.atleast_3d(image)


def assert_close(actual, expected_pixels, tolerance=2.0):
    assert (actual.shape, actual.dtype) == (expected_pixels.shape, np.uint8)
    assert actual.flags.writeable
    assert actual.flags.c_contiguous
    assert np.abs(actual.astype(int) - expected_pixels).mean() <= tolerance


def list_distinct_seeds(options):
    """Return seeds that give different outputs with `options`. The highest bit decides the flip."""
    if options.get("crop") == "random":
        return SEEDS
    return [SEEDS[0], SEEDS[0] ^ 2**63] if options.get("flip") else SEEDS[:1]


def assert_matches_pillow(value, reference=None, tolerance=2.0):
    for options in DECODER_OPTIONS:
        for seed in list_distinct_seeds(options):
            assert_close(
                Decoder(**options)(value, seed),
                decode_with_pillow(reference or value, seed, **options),
                tolerance,
            )


def add_alpha(image):
    return Image.merge("RGBA", (*image.split(), image.getchannel("G")))


ENCODERS = {
    "4:4:4": lambda image: encode_image(image, subsampling=0),
    "4:2:2": lambda image: encode_image(image, subsampling=1),
    "4:2:0": lambda image: encode_image(image, subsampling=2),
    "quality 100": lambda image: encode_image(image, quality=100, subsampling=0),
    "restart markers": lambda image: encode_image(image, restart_marker_blocks=3, optimize=True),
    "rgb jpeg": lambda image: encode_image(image, keep_rgb=True),
    "grey jpeg": lambda image: encode_image(image.convert("L")),
    "cmyk": lambda image: encode_image(image.convert("CMYK")),
    "progressive": lambda image: encode_image(image, progressive=True),
    "multi-frame mpo": lambda image: encode_image(
        image, "MPO", save_all=True, append_images=[image.rotate(90)]
    ),
    "trailing bytes": lambda image: encode_image(image) + b"trailer" * 99,
    "bytes before the end": lambda image: encode_image(image)[:-2] + bytes(40) + END_MARKER,
    "bytes in the header": lambda image: encode_image(image).replace(b"\xff\xdb", b"stray\xff\xdb", 1),
    "fill in the header": lambda image: encode_image(image).replace(b"\xff\xdb", b"\xff\xff\xff\xdb", 1),
    "broken exif": lambda image: encode_image(image, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01"),
    "png": lambda image: encode_image(image, "PNG"),
    "png with alpha": lambda image: encode_image(add_alpha(image), "PNG"),
    "grey with alpha": lambda image: encode_image(image.convert("LA"), "PNG"),
    "palette with alpha": lambda image: encode_image(image.quantize(), "PNG", transparency=bytes(range(256))),
    "one bit": lambda image: encode_image(image.convert("1"), "PNG"),
    "webp": lambda image: encode_image(image, "WEBP"),
    "gif": lambda image: encode_image(image, "GIF"),
    "bmp": lambda image: encode_image(image, "BMP"),
    "tiff": lambda image: encode_image(image, "TIFF"),
}


@pytest.mark.usefixtures("backend")
class TestPixels:
    @pytest.mark.parametrize("kind", ENCODERS)
    def test_decoder_any_format_matches_pillow(self, kind, tmp_path, capfd):
        data = ENCODERS[kind](make_test_image())
        assert_matches_pillow(data)
        path = tmp_path / "any.jpg"
        path.write_bytes(data)
        for value in (path, str(path), bytearray(data), memoryview(data)):
            assert_close(Decoder()(value, 0), decode_with_pillow(data, 0), tolerance=0)
        assert capfd.readouterr() == ("", "")

    @pytest.mark.parametrize(
        ("kind", "orientation"),
        [*itertools.product(["JPEG", "TIFF"], range(10)), *itertools.product(["PNG", "WEBP"], [1, 3, 5, 6])],
    )
    def test_decoder_exif_orientation_matches_pillow(self, kind, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encode_image(make_test_image(61, 83), kind, exif=exif)
        assert_matches_pillow(data)
        assert_close(Decoder()(Image.open(io.BytesIO(data)), 0), decode_with_pillow(data, 0), tolerance=0)

    @pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
    def test_decoder_16_bit_input_is_scaled_without_clipping(self, kind):
        grayscale = make_test_image().convert("L")
        assert_matches_pillow(
            encode_image(Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257), kind), grayscale
        )

    @pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (2, 3), (17, 16)])
    @pytest.mark.parametrize("kind", ["JPEG", "PNG"])
    def test_decoder_tiny_image_matches_pillow(self, shape, kind):
        assert_matches_pillow(encode_image(make_test_image(*shape), kind))

    @pytest.mark.slow
    @pytest.mark.parametrize("progressive", [False, True])
    @pytest.mark.parametrize("size", [200, 90, 40])
    def test_decoder_downscaled_large_jpeg_matches_pillow(self, size, progressive):
        data = encode_image(make_test_image(1101, 1403), progressive=progressive)
        for options in ({}, {"crop": "center"}, {"crop": "random"}):
            assert_close(
                Decoder(size, **options)(data, SEEDS[0]), decode_with_pillow(data, SEEDS[0], size, **options)
            )

    @pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
    def test_decoder_decoded_input_matches_pillow(self, mode):
        image = add_alpha(make_test_image()).convert(mode)
        array = np.asarray(image)
        assert not array.flags.writeable
        for value in (image, array, np.atleast_3d(array), np.asfortranarray(array)):
            assert_matches_pillow(value, image, tolerance=0.5)

    def test_decoder_noisy_image_has_bounded_per_pixel_error(self):
        image = make_test_image(noise_std=80)
        for options in DECODER_OPTIONS:
            for seed in SEEDS:
                actual = Decoder(**options)(np.asarray(image), seed)
                assert np.abs(actual.astype(int) - decode_with_pillow(image, seed, **options)).max() <= 2

    def test_decoder_repeated_calls_share_no_memory(self):
        array = np.array(make_test_image())
        for value in (
            array,
            array[:, :, :1].copy(),
            encode_image(make_test_image()),
            encode_image(make_test_image(), "PNG"),
        ):
            for options in DECODER_OPTIONS:
                first = Decoder(**options)(value, SEEDS[0])
                snapshot = first.copy()
                Decoder(**options)(encode_image(make_test_image().rotate(180)), SEEDS[1])
                assert np.array_equal(first, snapshot)
                first[:] = 0
                assert np.array_equal(Decoder(**options)(value, SEEDS[0]), snapshot)

    @pytest.mark.slow
    def test_decoder_concurrent_calls_match_serial_calls(self):
        decoder = Decoder(64, "random", flip=True)
        jobs = [(encode_image(make_test_image(90 + n, 200 - n)), seed) for n in range(30) for seed in SEEDS]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda job: decoder(*job), jobs))
        assert all(np.array_equal(result, decoder(*job)) for result, job in zip(results, jobs, strict=True))


def test_decoder_non_square_center_crop_keeps_aspect_ratio():
    image = make_test_image(100, 120)
    expected_pixels = np.asarray(image.resize((60, 50), BILINEAR))[15:35]
    assert_close(Decoder((20, 60), "center")(image, 0), expected_pixels, tolerance=0.5)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decoder_pil_output_matches_numpy_output(mode):
    image = Decoder((20, 30), mode=mode, output="pil")(make_test_image(), 0)
    assert (image.mode, image.size) == (mode, (30, 20))
    assert np.array_equal(np.atleast_3d(image), Decoder((20, 30), mode=mode)(make_test_image(), 0))


@pytest.mark.skipif(not _pillow_compat.HAS_REGION_DECODER, reason="Pillow is built on another libjpeg")
@pytest.mark.parametrize("kind", ["4:4:4", "4:2:2", "4:2:0", "restart markers", "grey jpeg"])
def test_jpeg_region_decode_equals_slice_of_full_decode(kind):
    data = ENCODERS[kind](make_test_image(601, 83))
    full_image = decode_with_pillow(data, 0)
    header = parse_header(data)
    rng = random.Random(0)
    for _ in range(200):
        (top, bottom) = sorted(rng.sample(range(602), 2))
        (left, right) = sorted(rng.sample(range(84), 2))
        rows = AxisPlan.from_range(top, bottom, bottom - top)
        columns = AxisPlan.from_range(left, right, right - left)
        region = decode_crop(data, header, CropPlan(rows, columns, False), 3)
        assert np.array_equal(region, full_image[top:bottom, left:right])


@pytest.mark.skipif(not _pillow_compat.HAS_REGION_DECODER, reason="Pillow is built on another libjpeg")
@pytest.mark.parametrize("kind", ["4:4:4", "rgb jpeg", "grey jpeg"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_block_reads_equal_row_reads_at_any_scale(kind, mode, monkeypatch):
    data = ENCODERS[kind](make_test_image(331, 277))
    decoders = [Decoder(size, "random", mode=mode) for size in (150, 40, 20, 6)]
    by_block = [decoder(data, seed) for decoder in decoders for seed in SEEDS]
    monkeypatch.setattr(_pillow_compat, "HAS_ROW_GROUP_MERGING", False)
    by_row = [decoder(data, seed) for decoder in decoders for seed in SEEDS]
    assert all(map(np.array_equal, by_block, by_row, strict=True))


@pytest.mark.parametrize("byte_order", "<>")
def test_jpeg_header_any_byte_order_or_truncated_exif_parses_orientation(byte_order):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({0x010F: "maker", 0x0112: 6})
    tags = exif.tobytes()
    image = make_test_image(20, 30)
    assert parse_header(encode_image(image, exif=tags)).orientation == 6
    for length in range(1, len(tags)):
        assert parse_header(encode_image(image, exif=tags[:length])).orientation in (6, None)


def test_decoder_xmp_orientation_is_applied():
    data = encode_image(make_test_image(20, 30), xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert Decoder()(data, 0).shape == (30, 20, 3)


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs the real photos")
def test_decoder_real_photos_match_pillow():
    options = {"size": 224, "crop": "random", "flip": True}
    paths = [*DATA_DIRECTORY.glob("photos/*/*"), *DATA_DIRECTORY.glob("exif/*.jpg")]
    assert paths
    for path in paths:
        seed = random.Random(path.name).getrandbits(64)
        assert_close(Decoder(**options)(path, seed), decode_with_pillow(path.read_bytes(), seed, **options))
    assert {Decoder()(path, 0).shape for path in DATA_DIRECTORY.glob("exif/*.jpg")} == {(1200, 1800, 3)}


@pytest.mark.usefixtures("backend")
class TestBadFiles:
    @pytest.mark.parametrize("kind", ["4:2:0", "progressive", "cmyk", "png", "webp", "bmp"])
    def test_decoder_truncated_file_raises_with_path(self, kind, tmp_path):
        data = ENCODERS[kind](make_test_image(300, 60))
        path = tmp_path / "partial.jpg"
        for length in (0, 1, 3, 4, 21, 170, 615, len(data) // 2, len(data) - 20, len(data) - 4):
            path.write_bytes(data[:length])
            with pytest.raises(ValueError, match=r"partial\.jpg: "):
                apply_decoder(Decoder(16, "center"), path, 0)

    def test_decoder_truncated_file_with_thumbnail_end_marker_raises(self, monkeypatch):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        data = encode_image(make_test_image(300, 60), comment=encode_image(make_test_image(8, 8)))
        with pytest.raises(ValueError, match="truncated"):
            Decoder(16, "center")(data[:-50], 0)

    @pytest.mark.slow
    def test_decoder_fuzzed_file_decodes_or_raises_without_crash(self, capfd):
        rng = random.Random(0)
        outcomes = set()
        for kind in ("4:2:0", "4:4:4", "restart markers", "grey jpeg", "progressive", "png"):
            valid_data = ENCODERS[kind](make_test_image(40, 50))
            for _ in range(choose_count(150, 300)):
                data = bytearray(valid_data)
                offset = rng.randrange(min(len(data), rng.choice((200, 700, 5000))))
                data[offset : offset + rng.randrange(2)] = rng.choice(
                    (rng.randbytes(1), b"\xff" + rng.randbytes(1))
                )
                try:
                    outcomes.add(Decoder(4, "random")(data, rng.getrandbits(64)).shape)
                except ValueError:
                    outcomes.add("rejected")
        assert outcomes == {(4, 4, 3), "rejected"}
        assert capfd.readouterr() == ("", "")

    def test_decoder_separate_tables_stream_matches_pillow(self):
        data = encode_image(make_test_image())
        frame_offset = data.index(b"\xff\xc0")
        assert_close(
            Decoder()(data[:frame_offset] + END_MARKER + data[:2] + data[frame_offset:], 0),
            decode_with_pillow(data, 0),
            0,
        )

    @pytest.mark.parametrize(("height", "width"), [(60_000, 60_000), (13_400, 13_400), (0, 10)])
    def test_decoder_jpeg_over_pixel_limit_raises(self, height, width):
        data = bytearray(encode_image(make_test_image()))
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
        with pytest.raises(ValueError, match=f"178,956,970 pixels.*width={width} and height={height}"):
            Decoder(8)(data, 0)

    @pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
    @pytest.mark.parametrize("shape", [(60_000, 60_000), (1, 100_000_000)])
    def test_decoder_png_over_pixel_limit_raises(self, shape, pillow_limit, monkeypatch):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
        data = bytearray(encode_image(make_test_image(), "PNG"))
        struct.pack_into(">II", data, 16, *shape)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        with pytest.raises(ValueError, match="178,956,970 pixels"):
            Decoder(8)(data, 0)


@pytest.mark.parametrize(
    ("value", "error_type", "message"),
    [
        (7, TypeError, "got int"),
        (None, TypeError, "got NoneType"),
        (b"<html>Not found</html>", ValueError, "expected an image"),
        (encode_image(make_test_image(4, 4), "EPS"), ValueError, "PostScript"),
        (Image.new("F", (4, 4)), ValueError, "float32 values.*dtype="),
        (np.zeros((4, 4, 3)), ValueError, r"float64 \(4, 4, 3\)"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, r"uint8 \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), ValueError, "width=8 and height=0"),
        ("no/such.jpg", FileNotFoundError, r"no/such\.jpg"),
        (REPOSITORY_ROOT, IsADirectoryError, REPOSITORY_ROOT.name),
    ],
    ids=lambda value: type(value).__name__,
)
def test_decoder_invalid_input_raises(value, error_type, message):
    with pytest.raises(error_type, match=message):
        Decoder(8)(value, 0)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"size": 0}, ValueError, "size"),
        ({"size": 2.5}, TypeError, "size"),
        ({"size": True}, TypeError, "size"),
        ({"size": (1, 2, 3)}, ValueError, "size"),
        ({"size": 50_000}, ValueError, "pixels"),
        ({"crop": "random"}, ValueError, "size"),
        ({"size": 8, "crop": "centre"}, ValueError, "'center'"),
        ({"size": 8, "crop": True}, TypeError, "crop"),
        ({"size": 8, "crop": "center", "resize": 7}, ValueError, "at least 8"),
        ({"size": 8, "crop": "random", "resize": 9}, ValueError, "no effect"),
        ({"flip": 0.5}, TypeError, "flip"),
        ({"background": 256}, ValueError, "background"),
        ({"background": (0, 0)}, ValueError, "background"),
        ({"background": "white"}, TypeError, "background"),
        ({"dtype": "int8"}, ValueError, "dtype"),
        ({"dtype": "uint16", "output": "pil"}, ValueError, "mode="),
        ({"mode": "BGR"}, ValueError, "mode"),
        ({"output": "jax"}, ValueError, "output"),
    ],
)
def test_decoder_invalid_arguments_raise(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        Decoder(**arguments)


def test_decoder_rebuilt_from_pickle_or_settings_gives_same_pixels():
    decoder = Decoder(np.int64(8), "random")
    assert json.dumps(decoder.get_settings()) == '[[8, 8], "random", null, false, "RGB", "numpy"]'
    for copy in (pickle.loads(pickle.dumps(decoder)), Decoder(*decoder.get_settings())):
        assert np.array_equal(copy(make_test_image(), SEEDS[0]), decoder(make_test_image(), SEEDS[0]))
    assert [decoder.is_random, Decoder(flip=True).is_random, Decoder(8, "center").is_random] == [
        True,
        True,
        False,
    ]


def test_decoder_without_pillow_raises_with_extra_name(monkeypatch):
    assert import_optional("json", "image") is json
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r'pip install "headrace\[image\]"'):
        Decoder()


def test_decoder_import_libraries_loads_pillow_without_starting_threads():
    script = (
        "import sys, threading; from stages.image.decoder import Decoder; decoder = Decoder(8);"
        "assert not {'PIL', 'cykooz_resizer'} & set(sys.modules); decoder.import_libraries();"
        "assert 'PIL.JpegImagePlugin' in sys.modules and threading.active_count() == 1"
    )
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)


def test_decoder_call_leaves_warning_filters_unchanged():
    original_filters = list(warnings.filters)
    Decoder()(ENCODERS["palette with alpha"](make_test_image()), 0)
    with pytest.raises(ValueError, match="expected an image"):
        Decoder()(b"text", 0)
    assert warnings.filters == original_filters


def test_decoder_large_image_retains_no_memory():
    data = encode_image(Image.new("RGB", (3000, 2000)))
    tracemalloc.start()
    try:
        Decoder((1900, 2900))(data, 0)
        gc.collect()
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 2 << 20 < 16 << 20 < peak_bytes
