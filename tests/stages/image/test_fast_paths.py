"""The fast paths are active and used. A fallback gives valid pixels, so no other test would notice it."""

import io
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import PIL
import pytest
from PIL import Image

from stages.image import _cykooz_compat, _pillow_compat
from stages.image.decoder import Decoder

REPOSITORY_ROOT = Path(__file__).parents[3]
PILLOW_DIRECTORY = Path(PIL.__file__).parent
BUNDLED_LIBJPEG_PATHS = [
    *PILLOW_DIRECTORY.parent.glob("pillow.libs/libjpeg*"),
    *PILLOW_DIRECTORY.glob(".dylibs/libjpeg*"),
]

requires_pillow_wheel = pytest.mark.skipif(
    not BUNDLED_LIBJPEG_PATHS, reason="this Pillow build does not bundle libjpeg as a shared library"
)
requires_cykooz = pytest.mark.skipif(
    find_spec("cykooz_resizer") is None, reason="cykooz-resizer is not installed"
)


def make_jpeg(**options):
    pixels = np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


def spy_on(monkeypatch, owner, name):
    spy = Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy


@requires_pillow_wheel
def test_region_decoder_with_pillow_wheel_is_active():
    assert _pillow_compat.HAS_REGION_DECODER
    assert _pillow_compat.HAS_ROW_GROUP_MERGING


@requires_cykooz
def test_fast_resizer_with_cykooz_installed_is_active():
    assert _cykooz_compat.HAS_FAST_RESIZER


@requires_pillow_wheel
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(("progressive", "expected_open_count"), [(False, 0), (True, 1)])
def test_decoder_jpeg_is_opened_by_pillow_only_if_progressive(
    subsampling, progressive, expected_open_count, monkeypatch
):
    data = make_jpeg(subsampling=subsampling, progressive=progressive)
    decode_region = spy_on(monkeypatch, _pillow_compat, "decode_jpeg_region")
    open_image = spy_on(monkeypatch, Image, "open")
    assert Decoder(64, "random")(data, 1).shape == (64, 64, 3)
    assert decode_region.call_count == 1
    assert open_image.call_count == expected_open_count


@requires_pillow_wheel
def test_decoder_jpeg_without_subsampling_reads_a_block_row_per_call(monkeypatch):
    read_scanlines = spy_on(monkeypatch, _pillow_compat._libjpeg, "jpeg_read_scanlines")
    Decoder()(make_jpeg(subsampling="4:4:4"), 0)
    assert read_scanlines.call_count == 1 + 160 // 8


@requires_cykooz
def test_decoder_baseline_jpeg_uses_fast_resizer(monkeypatch):
    resize_vertically = spy_on(monkeypatch, _cykooz_compat, "resize_vertically")
    assert Decoder(64, "random")(make_jpeg(), 1).shape == (64, 64, 3)
    assert resize_vertically.call_count == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "flag"),
    [
        pytest.param(
            "ctypes.PyDLL = lambda path: object()", "_pillow_compat.HAS_REGION_DECODER", id="symbols"
        ),
        pytest.param(
            "ctypes.CDLL = lambda path: Mock()", "_pillow_compat.HAS_REGION_DECODER", id="skipped rows"
        ),
        pytest.param("del PIL._imaging.map_buffer", "_cykooz_compat.HAS_FAST_RESIZER", id="map_buffer"),
        pytest.param(
            "sys.modules['cykooz_resizer'] = Mock()", "_cykooz_compat.HAS_FAST_RESIZER", id="resizer"
        ),
    ],
)
def test_decoder_after_failed_self_check_uses_the_fallback(patch, flag):
    script = f"""
import ctypes, sys, numpy, PIL.Image
from unittest.mock import Mock
from stages.image.decoder import Decoder
{patch}
from stages.image import _cykooz_compat, _pillow_compat
assert not {flag}
sys.stdout.buffer.write(Decoder(64, "random")(sys.stdin.buffer.read(), 1).tobytes())
"""
    data = make_jpeg()
    output = subprocess.check_output([sys.executable, "-c", script], input=data, cwd=REPOSITORY_ROOT)
    actual = np.frombuffer(output, np.uint8).astype(int)
    assert np.abs(actual - Decoder(64, "random")(data, 1).ravel()).max() <= 2
