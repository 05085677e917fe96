"""Pillow's private names and its bundled libjpeg-turbo, each with a self-check.

`decode_jpeg_region` calls libjpeg's C API, because no Python binding can decode a part of an image.
Unless `HAS_REGION_DECODER` is true, callers must decode with Pillow's public API.

libjpeg exits the process on a fatal error unless its caller can `longjmp`, which Python cannot. In a
single-scan JPEG, only the header can cause a fatal error; corrupt scan data causes warnings. So Pillow,
which catches these errors, first decodes the same header with the same library as a 1x1 image.
"""

import ctypes
import io
import math
from collections.abc import Callable
from ctypes import byref, c_int, c_uint, c_void_p

import numpy as np
from PIL import Image, features

from stages.image.geometry import AxisPlan
from stages.image.jpeg_header import END_MARKER, JpegHeader, parse_header
from stages.image.scratch import Pixels

type PixelAllocator = Callable[[tuple[int, int, int]], Pixels]

# The ABI of libjpeg 6b with 64-bit pointers, as in Pillow's wheels.
_ABI_VERSION = 62
_DECOMPRESS_STRUCT_BYTES = 632
_POINTER_BYTES = 8
_COLOR_SPACES = {1: 1, 3: 2}  # channel count -> JCS_GRAYSCALE, JCS_RGB
# Subsampled chroma is interpolated from neighboring columns, so those are decoded too.
_CHROMA_MARGIN_PIXELS = 4

_discard_message = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)
_DISCARD_MESSAGE_ADDRESS = ctypes.cast(_discard_message, c_void_p).value
_probe_image = Image.new("L", (1, 1))  # never read, so threads can share it


class GrayscaleView:
    """A zero-copy view of `buffer` with the subset of `PIL.Image.Image` that extension modules use.

    It is faster to construct than `Image.frombuffer`, and it is writable.
    """

    __slots__ = ("_core_image", "size")
    mode = "L"

    def __init__(self, buffer: Pixels, height: int, width: int) -> None:
        self.size = (width, height)
        self._core_image = _imaging.map_buffer(buffer, self.size, "raw", 0, ("L", 0, 1))

    def load(self) -> None:
        """Do nothing: the pixels are in memory."""

    def getim(self) -> object:
        return self._core_image.ptr


class _ErrorManager(ctypes.Structure):
    """`struct jpeg_error_mgr`."""

    _fields_ = (
        ("error_exit", c_void_p),
        ("emit_message", c_void_p),
        ("output_message", c_void_p),
        ("format_message", c_void_p),
        ("reset_error_mgr", c_void_p),
        ("msg_code", c_int),
        ("msg_parm", ctypes.c_char * 80),
        ("trace_level", c_int),
        ("num_warnings", ctypes.c_long),
        ("message_tables", c_void_p * 4),
    )


class _Decompressor(ctypes.Structure):
    """`struct jpeg_decompress_struct`. The fields that are not used are declared as padding."""

    _fields_ = (
        ("err", c_void_p),
        ("common_fields", c_void_p * 4),
        ("src", c_void_p),
        ("image_width", c_uint),
        ("image_height", c_uint),
        ("num_components", c_int),
        ("jpeg_color_space", c_int),
        ("out_color_space", c_int),
        ("scale_num", c_uint),
        ("scale_denom", c_uint),
        ("inner_padding", ctypes.c_byte * 332),
        ("max_h_samp_factor", c_int),
        ("max_v_samp_factor", c_int),
        ("min_DCT_scaled_size", c_int),
        ("trailing_padding", ctypes.c_byte * (_DECOMPRESS_STRUCT_BYTES - 420)),
    )


def decode_jpeg_region(
    data: bytes,
    header: JpegHeader,
    rows: AxisPlan,
    columns: AxisPlan,
    dct_factor: int,
    channel_count: int,
    allocate_pixels: PixelAllocator,
    merge_row_groups: bool,
) -> tuple[Pixels, int, int] | None:
    """Decode the blocks of a baseline JPEG that cover the read ranges of `rows` and `columns`.

    Args:
        data: The file's contents.
        header: The result of `parse_header(data)`.
        rows: The rows to decode, in the image scaled by `1 / dct_factor`.
        columns: The columns to decode, in the same coordinates.
        dct_factor: 1, 2, 4 or 8.
        channel_count: 1 for grayscale or 3 for RGB.
        allocate_pixels: Takes an HWC shape and returns the output array, which may have more columns.
        merge_row_groups: Whether to read a row of blocks per call. Requires `HAS_ROW_GROUP_MERGING`.

    Returns:
        `(pixels, top, left)`, where `pixels[0, 0]` is at `(top, left)` in the scaled image. None if
        the JPEG is not baseline, or if libjpeg reports an error or a warning.
    """
    if not (header.is_baseline and _is_header_valid(data, header)):
        return None
    margin = _CHROMA_MARGIN_PIXELS * header.is_subsampled
    left = c_uint(max(columns.read_start - margin, 0))
    right = min(columns.read_stop + margin, math.ceil(header.width / dct_factor))
    width = c_uint(right - left.value)

    # A reused decompressor would apply the previous file's tables to a file that has none.
    decompressor = _Decompressor()
    pointer = byref(decompressor)
    error_manager = _ErrorManager()
    _libjpeg.jpeg_std_error(byref(error_manager))
    error_manager.output_message = _DISCARD_MESSAGE_ADDRESS
    decompressor.err = ctypes.addressof(error_manager)
    _libjpeg.jpeg_CreateDecompress(pointer, _ABI_VERSION, ctypes.c_size_t(_DECOMPRESS_STRUCT_BYTES))
    try:
        _libjpeg.jpeg_mem_src(pointer, data, ctypes.c_ulong(len(data)))
        _libjpeg.jpeg_read_header(pointer, 1)
        if (decompressor.image_height, decompressor.image_width) != (header.height, header.width):
            return None
        # dct_method keeps its default: JDCT_IFAST saves 2% and lowers the mean pixel value by almost 1.
        decompressor.out_color_space = _COLOR_SPACES[channel_count]
        decompressor.scale_denom = dct_factor
        _libjpeg.jpeg_start_decompress(pointer)
        _libjpeg.jpeg_crop_scanline(pointer, byref(left), byref(width))  # aligns both to blocks
        top = rows.read_start - rows.read_start % decompressor.min_DCT_scaled_size
        _libjpeg_without_gil.jpeg_skip_scanlines(pointer, top)
        pixels = allocate_pixels((rows.read_stop - top, width.value, channel_count))
        _read_scanlines(decompressor, pixels, merge_row_groups)
    finally:
        _libjpeg.jpeg_destroy_decompress(pointer)
    if error_manager.num_warnings:
        return None
    return pixels, top, left.value


def _read_scanlines(decompressor: _Decompressor, output: Pixels, merge_row_groups: bool) -> None:
    """Fill `output` with the next rows. The first of them must be the first row of a block."""
    height = len(output)
    stride = output.strides[0]
    address = output.ctypes.data
    row_addresses = np.arange(address, address + height * stride, stride, dtype=np.int64)
    row_table = c_void_p.from_buffer(row_addresses)
    pointer = byref(decompressor)
    read_scanlines = _libjpeg.jpeg_read_scanlines
    row_index = read_scanlines(pointer, byref(row_table), 1)
    # Each call returns one row group. Without subsampling, a row of blocks is 8 groups of 1 row, and
    # the upsampler only stores a pointer to a group. Once it points to the first, overwriting these
    # two fields makes them 1 group of 8 rows, which saves 7 of 8 calls.
    is_full_resolution = decompressor.max_h_samp_factor == decompressor.max_v_samp_factor == 1
    if merge_row_groups and is_full_resolution:
        decompressor.max_v_samp_factor = decompressor.min_DCT_scaled_size
        decompressor.min_DCT_scaled_size = 1
    while row_index < height:
        row_count = read_scanlines(pointer, byref(row_table, row_index * _POINTER_BYTES), height - row_index)
        if not row_count:
            raise ValueError("the JPEG is corrupt: it has fewer rows than its header declares")
        row_index += row_count


def _is_header_valid(data: bytes, header: JpegHeader) -> bool:
    """Return whether Pillow decodes the header of `data`, with its size set to 1x1, without an error."""
    before_size = data[: header.size_offset]
    after_size = data[header.size_offset + 4 : header.scan_offset]
    try:
        _probe_image.frombytes(b"".join((before_size, b"\0\1\0\1", after_size, END_MARKER)), "jpeg", "L", "")
    except ValueError:
        return False
    return True


def _get_turbo_major_version() -> int:
    """Return the major version of Pillow's libjpeg-turbo, or 0 if it uses another libjpeg."""
    version = features.version_feature("libjpeg_turbo") or "0"
    return int(version.partition(".")[0])


def _has_supported_abi() -> bool:
    """Check the ABI by version: libjpeg would exit the process if it were called with another one."""
    return (
        _get_turbo_major_version() >= 3  # earlier versions have bugs in jpeg_skip_scanlines
        and features.version_codec("jpg") == "6.2"
        and ctypes.sizeof(c_void_p) == _POINTER_BYTES
    )


def _check_region_decoder(merge_row_groups: bool) -> bool:
    """Return whether a region of a generated JPEG equals the same slice of Pillow's result."""
    size = (32, 32)
    # A prime period makes all blocks differ, so a wrong offset is detected.
    gradient = (np.arange(32 * 32 * 3) % 251).astype(np.uint8).reshape(*size, 3)
    file = io.BytesIO()
    Image.fromarray(gradient).save(file, "JPEG", subsampling="4:4:4")
    data = file.getvalue()
    expected = np.asarray(Image.frombytes("RGB", size, data, "jpeg", "RGB", ""))
    axis = AxisPlan.from_range(8, 32, 24)
    region = decode_jpeg_region(
        data, parse_header(data), axis, axis, 1, 3, lambda shape: np.zeros(shape, np.uint8), merge_row_groups
    )
    return region is not None and region[1:] == (8, 8) and np.array_equal(region[0], expected[8:, 8:])


try:
    from PIL import _imaging

    # Symbol lookup includes the libraries that the extension module links to. Short calls hold the
    # GIL, because reacquiring it takes longer than decoding a few rows.
    _libjpeg = ctypes.PyDLL(_imaging.__file__)
    _libjpeg_without_gil = ctypes.CDLL(_imaging.__file__)
    HAS_REGION_DECODER = _has_supported_abi() and _check_region_decoder(merge_row_groups=False)
except ImportError, AttributeError, OSError, TypeError, ValueError:
    HAS_REGION_DECODER = False

# Merging row groups depends on libjpeg's internals, so it is limited to the tested major version.
HAS_ROW_GROUP_MERGING = (
    HAS_REGION_DECODER and _get_turbo_major_version() == 3 and _check_region_decoder(merge_row_groups=True)
)
