"""Crops, scales and converts decoded frames with FFmpeg, and orients them."""

import struct
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from stages.image.geometry import ORIENTATION_TRANSFORMS, AxisPlan, CropOptions, Size, validate_image_size

_ORIENTATIONS = {transform: orientation for orientation, transform in ORIENTATION_TRANSFORMS.items()}
# By default FFmpeg repeats chroma samples and rounds down, which darkens frames by 1.5 levels.
_SCALER_FLAGS = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


class _AxisSteps(NamedTuple):
    """Remove `start_margin` and `stop_margin` pixels, scale to `scaled_length`, then take `window`."""

    start_margin: int
    stop_margin: int
    scaled_length: int
    window: slice


class FrameConverter:
    """Applies one crop to all frames of a clip. `frame` is any of them."""

    def __init__(
        self, frame: av.VideoFrame, pixel_aspect_ratio: float, options: CropOptions, seed: int
    ) -> None:
        self._height = frame.height
        self._width = max(round(frame.width * pixel_aspect_ratio), 1)
        self._plan = options.make_plan(self._height, self._width, _get_orientation(frame), seed)
        self._chroma_upsampler = VideoReformatter()
        self._scaler = VideoReformatter()

    @property
    def output_size(self) -> Size:
        if self._plan.is_transposed:
            return self._plan.columns.output_length, self._plan.rows.output_length
        return self._plan.rows.output_length, self._plan.columns.output_length

    def convert_frame(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        """Return the RGB pixels of `frame`, which is modified."""
        rows = _plan_steps(self._plan.rows, self._height, frame.height)
        columns = _plan_steps(self._plan.columns, self._width, frame.width)
        validate_image_size(rows.scaled_length, columns.scaled_length)
        margins = (rows.start_margin, rows.stop_margin, columns.start_margin, columns.stop_margin)
        _crop_frame(frame, *(margin - margin % 2 for margin in margins))
        if any(margin % 2 for margin in margins):
            # A crop inside a subsampled chroma sample would shift the colors by a pixel.
            frame = self._chroma_upsampler.reformat(frame, format="yuv444p", threads=1)
            _crop_frame(frame, *(margin % 2 for margin in margins))
        frame = self._scaler.reformat(
            frame, columns.scaled_length, rows.scaled_length, "rgb24", interpolation=_SCALER_FLAGS, threads=1
        )
        pixels = np.asarray(frame.to_ndarray(), np.uint8)[rows.window, columns.window]
        if self._plan.rows.is_reversed:
            pixels = pixels[::-1]
        if self._plan.columns.is_reversed:
            pixels = pixels[:, ::-1]
        if self._plan.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels


def _crop_frame(frame: av.VideoFrame, top: int, bottom: int, left: int, right: int) -> None:
    frame.crop_top = top
    frame.crop_bottom = bottom
    frame.crop_left = left
    frame.crop_right = right
    frame.apply_cropping(unaligned=True)


def _plan_steps(axis: AxisPlan, display_length: int, stored_length: int) -> _AxisSteps:
    """Apply `axis`, a plan for `display_length` square pixels, to `stored_length` pixels."""
    start = axis.box_start * stored_length / display_length
    stop = axis.box_stop * stored_length / display_length
    if (axis.box_start, axis.box_stop) == (axis.read_start, axis.read_stop):
        start_margin = min(round(start), stored_length - 1)
        stop_margin = stored_length - max(round(stop), start_margin + 1)
        return _AxisSteps(start_margin, stop_margin, axis.output_length, slice(None))
    # FFmpeg crops only whole pixels, and the box of a center crop is whole only after scaling.
    offset = round(axis.box_start / axis.downscale_factor)
    scaled_length = round(display_length / axis.downscale_factor)
    return _AxisSteps(0, 0, scaled_length, slice(offset, offset + axis.output_length))


def _get_orientation(frame: av.VideoFrame) -> int:
    """Return the EXIF orientation that is nearest to the display matrix of `frame`."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", matrix)
    if abs(x_to_y) > abs(x_to_x):
        return _ORIENTATIONS[True, x_to_y < 0, y_to_x < 0]
    return _ORIENTATIONS[False, y_to_y < 0, x_to_x < 0]
