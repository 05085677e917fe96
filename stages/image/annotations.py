"""Segmentation masks and bounding boxes, which get the crop, resize and flip of their image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import FieldName
from stages.image.geometry import AxisPlan, CropPlan, Size
from stages.transforms.map import check_field


@dataclass(frozen=True, slots=True)
class AnnotationFields:
    """The arguments `masks` and `boxes` of `decode_image`."""

    masks: tuple[FieldName, ...]
    boxes: FieldName | None

    @property
    def names(self) -> tuple[FieldName, ...]:
        if self.boxes is None:
            return self.masks
        return *self.masks, self.boxes


def validate_annotation_fields(
    masks: FieldName | Sequence[FieldName], boxes: FieldName | None, image_field: FieldName | None
) -> AnnotationFields:
    """Raise TypeError for an invalid field name, and ValueError for a field that is named twice."""
    mask_fields = tuple(masks) if isinstance(masks, Sequence) and not isinstance(masks, str) else (masks,)
    for name in mask_fields:
        if name is None:
            raise TypeError("masks must contain field names, not None: pass masks=() for no masks")
        check_field(name, "masks")
    fields = AnnotationFields(mask_fields, check_field(boxes, "boxes"))
    names = (*fields.names, image_field)
    if len(set(names)) < len(names):
        raise ValueError(
            f"field={image_field!r}, masks={masks!r} and boxes={boxes!r} must name different fields"
        )
    return fields


def transform_mask(mask: NDArray[Any], image_size: Size, plan: CropPlan) -> NDArray[Any]:
    """Return a new array with `plan` applied to the (H, W) `mask`, by nearest-neighbor resampling.

    `image_size` and `plan` refer to the image in its display orientation.
    """
    if mask.shape != image_size:
        raise ValueError(
            f"the mask has (height, width) {mask.shape} and the image has {image_size}: "
            "a mask must have the size of its image after exif_transpose"
        )
    selected_rows = mask[_compute_source_indices(plan.rows)]
    result: NDArray[Any] = selected_rows.take(_compute_source_indices(plan.columns), axis=1)
    return result


def transform_boxes(boxes: ArrayLike, plan: CropPlan) -> NDArray[np.float32]:
    """Return the (N, 4) `boxes` in the coordinates of the result of `plan`, clipped to it.

    `plan` refers to the image in its display orientation.
    """
    corners = _validate_boxes(boxes)
    result = np.empty(corners.shape, np.float32)
    result[:, 0::2] = _transform_intervals(corners[:, 0::2], plan.columns)
    result[:, 1::2] = _transform_intervals(corners[:, 1::2], plan.rows)
    return result


def _compute_source_indices(axis: AxisPlan) -> NDArray[np.intp]:
    """Return the index of the source pixel under the center of each output pixel."""
    # Pillow accumulates the steps too, so a center on the edge between two pixels selects the same one.
    steps = np.full(axis.output_length, axis.downscale_factor)
    steps[0] = axis.box_start - axis.read_start + axis.downscale_factor / 2
    indices = steps.cumsum().astype(np.intp) + axis.read_start
    if axis.is_reversed:
        return indices[::-1]
    return indices


def _validate_boxes(boxes: ArrayLike) -> NDArray[np.float64]:
    corners = np.asarray(boxes)
    if corners.dtype == object and corners.ndim == 1:  # pandas holds a list of lists as an array of arrays
        corners = np.array(corners.tolist())
    if corners.shape == (0,):
        return np.empty((0, 4))
    if corners.dtype.kind not in "iuf" or corners.ndim != 2 or corners.shape[1] != 4:
        raise ValueError(f"expected numbers of shape (N, 4), got {corners.dtype} {corners.shape}")
    is_valid = np.isfinite(corners).all(axis=1) & (corners[:, :2] <= corners[:, 2:]).all(axis=1)
    if not is_valid.all():
        raise ValueError(
            f"expected finite (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2, got {corners[~is_valid][0].tolist()}: "
            "convert another format, such as (x, y, width, height), in a map() before this stage"
        )
    return corners.astype(np.float64)


def _transform_intervals(intervals: NDArray[np.float64], axis: AxisPlan) -> NDArray[np.float64]:
    """Map (N, 2) intervals from source to output coordinates along `axis`."""
    clipped = intervals.clip(axis.box_start, axis.box_stop)
    scaled = (clipped - axis.box_start) / (axis.box_stop - axis.box_start) * axis.output_length
    if axis.is_reversed:
        return axis.output_length - scaled[:, ::-1]
    return scaled
