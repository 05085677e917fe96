"""cykooz-resizer's private `rust_lib` module, with a self-check.

The library's public classes copy the pixels in and out, and constructing them takes longer than a
resize pass. Unless `HAS_FAST_RESIZER` is true, callers must use `numpy_resize`.
"""

import numpy as np

from stages.image._pillow_compat import GrayscaleView
from stages.image.geometry import AxisPlan
from stages.image.scratch import Pixels


def resize_vertically(
    source: Pixels,
    stride_bytes: int,
    offset_bytes: int,
    row_bytes: int,
    axis: AxisPlan,
    interpolation: str,
    output: Pixels,
) -> None:
    """Resample the rows of `source` into `output`, treating each byte as a grayscale pixel.

    Args:
        source: The rows from `axis.read_start` to `axis.read_stop`.
        stride_bytes: The distance between two rows of `source`.
        offset_bytes: The offset of the first byte to resample in each row.
        row_bytes: The number of bytes to resample in each row.
        axis: The interval to resample, and the output's row count.
        interpolation: `"bilinear"`, `"bicubic"` or `"lanczos"`.
        output: Receives `axis.output_length` contiguous rows of `row_bytes` bytes.
    """
    read_start, read_stop, box_start, box_stop, output_length, _ = axis
    top = box_start - read_start
    options = _options[interpolation].set_crop_box(offset_bytes, top, row_bytes, box_stop - read_start - top)
    source_view = rust_lib.PilImageWrapper(GrayscaleView(source, read_stop - read_start, stride_bytes))
    output_view = rust_lib.PilImageWrapper(GrayscaleView(output, output_length, row_bytes))
    rust_lib.RustResizer().resize_pil(source_view, output_view, options)


def _check_resizer() -> bool:
    """Return whether halving the height of a known image gives the bilinear result."""
    source = np.array([[255, 0, 70], [255, 70, 70], [255, 140, 70], [255, 210, 70]], np.uint8)
    output = np.zeros((2, 2), np.uint8)
    resize_vertically(source, 3, 1, 2, AxisPlan.from_range(0, 4, 2), "bilinear", output)
    return output.tolist() == [[50, 70], [160, 70]]


try:
    from cykooz_resizer import Algorithm, FilterType, rust_lib

    _filters = {
        "bilinear": FilterType.bilinear,
        "bicubic": FilterType.catmull_rom,
        "lanczos": FilterType.lanczos3,
    }
    _options = {
        name: rust_lib.RustResizeOptions().set_resize_alg(Algorithm.convolution.value, filter_type.value, 2)
        for name, filter_type in _filters.items()
    }
    HAS_FAST_RESIZER = _check_resizer()
except Exception:  # the library is not installed, or a private API of it or of Pillow has changed
    HAS_FAST_RESIZER = False
