"""Crop geometry. All decoding paths apply the same `CropPlan`, so they select the same pixels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.extension import stable_name

MAX_PIXELS = 178_956_970  # Pillow's decompression bomb limit: 512 MiB as RGB
MAX_SIDE_PIXELS = 100_000
# How far each filter reads at a scale of 1. Downscaling multiplies the radius by its factor.
FILTER_RADII_PIXELS = {"bilinear": 1, "bicubic": 2, "lanczos": 3, "nearest": 0}
DEFAULT_SCALE = (0.08, 1.0)
DEFAULT_RATIO = (3 / 4, 4 / 3)
UPRIGHT_ORIENTATION = 1

type Size = tuple[int, int]  # height, width
type Interval = tuple[float, float]  # minimum, maximum

_MAX_CROP_ATTEMPTS = 10
_UINT64_MASK = (1 << 64) - 1

# EXIF orientation -> (transpose, then reverse the rows, then reverse the columns)
ORIENTATION_TRANSFORMS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class AxisPlan(NamedTuple):
    """The crop and resize along one axis, in the coordinates of the stored image.

    The interval `[box_start, box_stop)` is resized to `output_length` pixels. The resampling filter
    reads the pixels `[read_start, read_stop)`, which contain that interval.
    """

    read_start: int
    read_stop: int
    box_start: float
    box_stop: float
    output_length: int
    is_reversed: bool = False

    @classmethod
    def from_range(cls, start: int, stop: int, output_length: int) -> AxisPlan:
        """Return the plan that resizes `[start, stop)` and reads no pixel outside it."""
        return cls(start, stop, start, stop, output_length)

    @property
    def downscale_factor(self) -> float:
        """The number of stored pixels per output pixel."""
        return (self.box_stop - self.box_start) / self.output_length

    @property
    def needs_resize(self) -> bool:
        return not (
            self.box_start == self.read_start
            and self.box_stop == self.read_stop == self.read_start + self.output_length
        )

    def mirror(self, length: int) -> AxisPlan:
        """Return the equivalent plan for an axis of `length` pixels that is stored in reverse."""
        return AxisPlan(
            length - self.read_stop,
            length - self.read_start,
            length - self.box_stop,
            length - self.box_start,
            self.output_length,
            not self.is_reversed,
        )

    def scale_down(self, factor: int) -> AxisPlan:
        """Return the equivalent plan for an image that is decoded at `1 / factor` of its size."""
        return AxisPlan(
            self.read_start // factor,
            math.ceil(self.read_stop / factor),
            self.box_start / factor,
            self.box_stop / factor,
            self.output_length,
            self.is_reversed,
        )


class CropPlan(NamedTuple):
    """The plans for both axes of the stored image, whether the result is then transposed, and the filter."""

    rows: AxisPlan
    columns: AxisPlan
    is_transposed: bool
    interpolation: str = "bilinear"
    is_center_crop: bool = False

    @property
    def needs_resize(self) -> bool:
        return self.rows.needs_resize or self.columns.needs_resize

    def choose_dct_factor(self) -> int:
        """Return the factor (1, 2, 4 or 8) by which a JPEG decoder may downscale before the resize."""
        # DCT scaling averages pixels. It would move a center crop up to a mean of 1 level from torchvision's.
        if self.interpolation == "nearest" or self.is_center_crop:
            return 1
        # DCT scaling causes aliasing. Leaving at least a factor of 2 to the resampling filter suppresses that.
        max_factor = min(self.rows.downscale_factor, self.columns.downscale_factor) / 2
        for factor in (8, 4, 2):
            if factor <= max_factor:
                return factor
        return 1

    def scale_down(self, factor: int) -> CropPlan:
        """Return the equivalent plan for an image that is decoded at `1 / factor` of its size."""
        if factor == 1:
            return self
        return self._replace(rows=self.rows.scale_down(factor), columns=self.columns.scale_down(factor))


@stable_name("stages.image.geometry", "Framing")
@dataclass(frozen=True, slots=True)
class CropOptions:
    """The geometric arguments of `decode_image`."""

    size: Size | None
    crop: str | None
    resize: int | None
    flip: bool
    interpolation: str = "bilinear"
    scale: Interval = DEFAULT_SCALE
    ratio: Interval = DEFAULT_RATIO
    max_size: int | None = None
    exif_transpose: bool = True  # whether the caller of `make_plan` passes the file's orientation

    def get_stable_state(self) -> list[object]:
        return [self.size, self.crop, self.resize, self.flip]

    def make_plan(self, height: int, width: int, orientation: int, seed: int) -> CropPlan:
        """Return the plan for an image that is stored as `height` by `width` with EXIF `orientation`."""
        validate_image_size(height, width)
        transform = ORIENTATION_TRANSFORMS.get(orientation, ORIENTATION_TRANSFORMS[UPRIGHT_ORIENTATION])
        is_transposed, reverses_rows, reverses_columns = transform
        if is_transposed:
            height, width = width, height
        rows, columns = self._plan_axes(height, width, seed)
        if self.flip and seed >> 63:  # the highest of the seed's 64 bits
            columns = columns._replace(is_reversed=True)
        if reverses_rows:
            rows = rows.mirror(height)
        if reverses_columns:
            columns = columns.mirror(width)
        if is_transposed:
            rows, columns = columns, rows
        return CropPlan(rows, columns, is_transposed, self.interpolation, self.crop == "center")

    def _plan_axes(self, height: int, width: int, seed: int) -> tuple[AxisPlan, AxisPlan]:
        """Return the plans for the rows and the columns of the image in its display orientation."""
        output_height, output_width = self.size or self._compute_output_size(height, width)
        if self.crop == "random":
            top, left, box_height, box_width = sample_crop_box(height, width, seed, self.scale, self.ratio)
            rows = AxisPlan.from_range(top, top + box_height, output_height)
            columns = AxisPlan.from_range(left, left + box_width, output_width)
        elif self.crop == "center":
            if self.resize:
                resized_size = _scale_short_side(height, width, self.resize)
            else:
                resized_size = _scale_to_cover(height, width, output_height, output_width)
            rows = _plan_center_crop(height, resized_size[0], output_height, self.interpolation)
            columns = _plan_center_crop(width, resized_size[1], output_width, self.interpolation)
        else:
            rows = AxisPlan.from_range(0, height, output_height)
            columns = AxisPlan.from_range(0, width, output_width)
        return rows, columns

    def _compute_output_size(self, height: int, width: int) -> Size:
        """Return the output size for `size=None`."""
        output_size = (height, width)
        if self.resize is not None:
            output_size = _scale_short_side(height, width, self.resize)
        if self.max_size is not None:
            output_size = _limit_long_side(*output_size, self.max_size)
        validate_image_size(*output_size)
        return output_size


def get_display_size(height: int, width: int, orientation: int) -> Size:
    """Return the size of an image that is stored as `height` by `width`, after its EXIF `orientation`."""
    if orientation in ORIENTATION_TRANSFORMS and ORIENTATION_TRANSFORMS[orientation][0]:
        return width, height
    return height, width


def validate_image_size(height: int, width: int) -> None:
    """Raise ValueError if the size is empty or exceeds `MAX_PIXELS` or `MAX_SIDE_PIXELS`."""
    if not 0 < height * width <= MAX_PIXELS or height > MAX_SIDE_PIXELS or width > MAX_SIDE_PIXELS:
        raise ValueError(
            f"expected 1 to {MAX_PIXELS:,} pixels and at most {MAX_SIDE_PIXELS:,} per side, "
            f"got an image with width={width} and height={height}"
        )


def sample_crop_box(
    height: int, width: int, seed: int, scale: Interval = DEFAULT_SCALE, ratio: Interval = DEFAULT_RATIO
) -> tuple[int, int, int, int]:
    """Return `(top, left, height, width)` from the distribution of torchvision's `RandomResizedCrop`."""
    min_scale, max_scale = scale
    min_ratio, max_ratio = ratio
    log_ratio_center = math.log(min_ratio * max_ratio) / 2
    log_ratio_radius = math.log(max_ratio) - log_ratio_center
    state = seed
    for _ in range(_MAX_CROP_ATTEMPTS):
        state, area_fraction = _draw_uniform(state)
        state, ratio_fraction = _draw_uniform(state)
        area = height * width * (min_scale + (max_scale - min_scale) * area_fraction)
        aspect_ratio = math.exp(log_ratio_center + log_ratio_radius * (2 * ratio_fraction - 1))
        box_height = round(math.sqrt(area / aspect_ratio))
        box_width = round(math.sqrt(area * aspect_ratio))
        if 0 < box_height <= height and 0 < box_width <= width:
            state, top_fraction = _draw_uniform(state)
            state, left_fraction = _draw_uniform(state)
            top = int(top_fraction * (height - box_height + 1))
            left = int(left_fraction * (width - box_width + 1))
            return top, left, box_height, box_width
    box_height = min(height, max(round(width / min_ratio), 1))
    box_width = min(width, max(round(height * max_ratio), 1))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


def _draw_uniform(state: int) -> tuple[int, float]:
    """Advance a 64-bit linear congruential generator. Return its state and a float in `[0, 1)`.

    Seeding a library's generator would take 10-20 us per image. The low 32 bits have short periods,
    so they are discarded.
    """
    state = (state * 6364136223846793005 + 1442695040888963407) & _UINT64_MASK
    return state, (state >> 32) / 2**32


def _scale_short_side(height: int, width: int, short_side: int) -> Size:
    """Return the size whose shorter side is `short_side`, rounded as in torchvision's `Resize`."""
    if height <= width:
        return short_side, short_side * width // height
    return short_side * height // width, short_side


def _limit_long_side(height: int, width: int, max_size: int) -> Size:
    """Return the size reduced so that no side exceeds `max_size`, rounded as in torchvision's `Resize`."""
    long_side = max(height, width)
    if long_side <= max_size:
        return height, width
    return max(height * max_size // long_side, 1), max(width * max_size // long_side, 1)


def _scale_to_cover(height: int, width: int, min_height: int, min_width: int) -> Size:
    """Return the smallest size with the image's aspect ratio that contains `min_height` by `min_width`."""
    if min_height * width >= min_width * height:
        return min_height, min_height * width // height
    return min_width * height // width, min_width


def _plan_center_crop(length: int, resized_length: int, output_length: int, interpolation: str) -> AxisPlan:
    """Plan a resize from `length` to `resized_length`, followed by a center crop to `output_length`."""
    offset = round((resized_length - output_length) / 2)
    if resized_length == length:
        return AxisPlan.from_range(offset, offset + output_length, output_length)
    box_start = offset * length / resized_length
    box_stop = (offset + output_length) * length / resized_length
    filter_radius = FILTER_RADII_PIXELS[interpolation] * max(length / resized_length, 1)
    read_start = max(int(box_start - filter_radius), 0)
    read_stop = min(math.ceil(box_stop + filter_radius), length)
    return AxisPlan(read_start, read_stop, box_start, box_stop, output_length)
