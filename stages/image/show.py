"""`show`, which plots the images of a batch."""

import io
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import FieldName, get_field, get_field_names, import_optional, is_tensor, validate_int

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = object  # lets `inspect.signature` evaluate the annotation without matplotlib

type _Column = Sequence[object]

_CELL_WIDTH_INCHES = 1.6
_CELL_HEIGHT_INCHES = 1.8
_MAX_TITLE_CHARACTERS = 24
_CHANNEL_COUNTS = (1, 3, 4)
_LABEL_FIELD_NAMES = ("label", "labels", "cls", "y")


def show(
    batch: object,
    path: str | os.PathLike[str] | None = None,
    *,
    classes: Sequence[str] | None = None,
    limit: int = 64,
) -> Figure:
    """Return a matplotlib figure with a grid of the images in `batch`, titled with their labels.

    A notebook displays the figure. This function requires the `ui` extra.

    Args:
        batch: A batch of images, or a batch with an image field. The images may be channels-first or
            channels-last. An image with values outside `[0, 1]` is rescaled, unless it is `uint8`.
        path: The file to save the figure to. By default it is not saved.
        classes: The class names, indexed by integer label. A label without a name, such as -1, is shown as it is.
        limit: The maximum number of images to plot.

    Raises:
        ValueError: `batch` has no images, or they don't have 1, 3 or 4 channels.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> batch = {"image": np.zeros((2, 8, 8, 3), np.uint8), "label": np.array([1, 0])}
        >>> figure = st.show(batch, classes=["cat", "dog"])
        >>> [axes.get_title() for axes in figure.axes]
        ['dog', 'cat']
    """
    images, labels = _find_images_and_labels(batch)
    image_count = min(len(images), validate_int("limit", limit, 1))
    column_count = math.ceil(math.sqrt(image_count))
    row_count = math.ceil(image_count / column_count)
    figure_size = (_CELL_WIDTH_INCHES * column_count, _CELL_HEIGHT_INCHES * row_count)
    figure_class = import_optional("matplotlib.figure", "ui").Figure
    figure: Figure = figure_class(figure_size, dpi=100, layout="constrained")
    for index in range(image_count):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.imshow(_prepare_for_display(_to_array(images[index])), cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
        if labels is not None:
            axes.set_title(_format_label(labels[index], classes), fontsize=9, parse_math=False)
    # IPython's display hook. Without it, a notebook displays figures only after pyplot is imported.
    figure._repr_png_ = lambda: _render_png(figure)  # type: ignore[attr-defined]
    if path is not None:
        figure.savefig(path)
    return figure


def _render_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _to_array(value: Any) -> NDArray[Any]:
    if is_tensor(value):
        if value.is_floating_point():
            value = value.float()  # numpy has no bfloat16
        value = value.detach().cpu()
    return np.asarray(value)


def _format_label(label: object, classes: Sequence[str] | None) -> str:
    title = _to_array(label).squeeze().tolist()
    if classes is not None and isinstance(title, int) and 0 <= title < len(classes):
        title = classes[title]
    return str(title)[:_MAX_TITLE_CHARACTERS]


def _get_columns(batch: Any) -> dict[FieldName, _Column]:
    """Return the fields of `batch` by name. A batch without fields is the single field 0."""
    # torch's default collation returns the list [images, labels].
    if isinstance(batch, list) and len(batch) == 2 and _to_array(batch[1]).ndim < 2:
        return dict(enumerate(batch))
    names = get_field_names(batch)
    if not names:
        return {0: batch}
    return {name: get_field(batch, name) for name in names}


def _find_images_and_labels(batch: object) -> tuple[_Column, _Column | None]:
    columns = _get_columns(batch)
    image_names = [
        name for name, column in columns.items() if len(column) and _to_array(column[0]).ndim in (2, 3)
    ]
    if not image_names:
        raise ValueError(
            "expected a batch with images of shape (N, H, W), (N, H, W, C) or (N, C, H, W) "
            f"in one of the fields {list(columns)}"
        )
    image_name = "image" if "image" in image_names else image_names[0]
    for name in (*_LABEL_FIELD_NAMES, *columns):
        if name in columns and name not in image_names:
            return columns[image_name], columns[name]
    return columns[image_name], None


def _prepare_for_display(image: NDArray[Any]) -> NDArray[np.floating]:
    """Return `image` as a channels-last array with values in `[0, 1]`."""
    if image.ndim == 3 and image.shape[2] not in _CHANNEL_COUNTS:
        if image.shape[0] not in _CHANNEL_COUNTS:
            raise ValueError(
                f"expected 1, 3 or 4 channels in the first or last axis, got shape {image.shape}"
            )
        image = np.moveaxis(image, 0, 2)
    values = image.astype(np.float64)
    if image.dtype == np.uint8:
        return values / 255
    minimum = float(values.min())
    maximum = float(values.max())
    if minimum >= 0 and maximum <= 1:
        return values
    return (values - minimum) / ((maximum - minimum) or 1)
