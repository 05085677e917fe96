"""The `encode_image` stage."""

import io
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from pipeline.extension import (
    FieldName,
    OptionKeywords,
    Options,
    PlanContext,
    RowKernel,
    SampleContext,
    SampleOp,
    Signature,
    Stage,
    Trait,
    is_optional_instance,
    is_tensor,
    require_optional,
    validate_choice,
    validate_int,
)
from stages.image.field import IMAGE
from stages.image.geometry import MAX_SIDE_PIXELS, validate_image_size
from stages.image.jpeg_header import LIBJPEG_MAX_SIDE_PIXELS, ORIENTATION_TAG
from stages.stage_function import stage_function
from stages.transforms.map import check_field

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SIDE_PIXELS_BY_FORMAT = {"jpeg": LIBJPEG_MAX_SIDE_PIXELS, "png": MAX_SIDE_PIXELS, "webp": 16_383}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@stage_function
def encode_image(
    format: Literal["jpeg", "png", "webp"] = "jpeg",
    quality: int = 90,
    field: FieldName | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Convert an HW or HWC array, a Pillow image or a CHW tensor to the bytes of an image file.

    Pixels are `uint8` with 1, 3 or 4 channels. `"png"` also accepts one channel of `uint16`, and `"jpeg"`
    rejects transparent pixels. A side has at most 65,500 pixels for `"jpeg"` and 16,383 for `"webp"`, and the
    limits of `decode_image` apply. The stage runs in worker processes, unless `executor` is given or the stage
    inherits `executor="ray"`.

    Args:
        format: `"jpeg"` and `"webp"` are lossy, and `"png"` is lossless. `"jpeg"` decodes fastest.
        quality: From 1, for the smallest files, to 100. It has no effect on `"png"`.
        field: The field that holds the image. By default it is detected from names and values.
        **options: The execution options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `quality` is not an int.
        ValueError: `format` is unsupported, or `quality` is out of range.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> from pipeline import Loader
        >>> black = np.zeros((4, 6, 3), np.uint8)
        >>> [data] = Loader(st.source([black]) | st.encode_image("png", executor="thread"))
        >>> data[1:4]
        b'PNG'
    """
    validate_choice("format", format, *_MAX_SIDE_PIXELS_BY_FORMAT)
    quality = validate_int("quality", quality, 1)
    if quality > 100:
        raise ValueError(f"quality must be from 1 to 100, not {quality}")
    require_optional("PIL", "image")
    return Stage(_EncodeOp(format, quality, check_field(field), Options(**options)))


class _EncodeOp(SampleOp):
    kind = "encode_image"
    traits = SampleOp.traits | Trait.OFFLOADABLE | Trait.PREFERS_PROCESSES

    def __init__(self, format: str, quality: int, field: FieldName | None, options: Options) -> None:
        self.options = options
        self._format = format
        self._quality = quality
        self._field = field

    def get_signature(self, context: PlanContext) -> Signature:
        return {"format": self._format, "quality": self._quality}

    def get_identity(self) -> object:
        return self._format, self._quality, self._field

    def make_kernel(self, context: SampleContext) -> RowKernel:
        return RowKernel(IMAGE.make_mapper(self._encode_image, self._field))

    def _encode_image(self, value: Any) -> bytes:
        image = value
        if not is_optional_instance(value, "PIL.Image", "Image"):
            image = _convert_array(value)
        validate_image_size(image.height, image.width)
        max_side_pixels = _MAX_SIDE_PIXELS_BY_FORMAT[self._format]
        if max(image.size) > max_side_pixels:
            raise ValueError(
                f"format={self._format!r} allows at most {max_side_pixels:,} pixels on a side, "
                f'got {max(image.size):,}: shrink the image, or pass format="png"'
            )
        exif = _serialize_orientation(image)
        file = io.BytesIO()
        _convert_mode(image, self._format).save(file, self._format, quality=self._quality, exif=exif)
        return file.getvalue()


def _convert_array(value: Any) -> Image:
    """Return the Pillow image of an HW or HWC array, or of an HW or CHW tensor."""
    from PIL.Image import fromarray

    if not hasattr(value, "shape"):
        raise TypeError(
            f"expected an array, a PIL image or a tensor, got {type(value).__name__}: "
            "put decode_image() before this stage"
        )
    if is_tensor(value):
        pixels = value.numpy(force=True)
        if pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
    else:
        pixels = np.asarray(value)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"expected one HWC array or CHW tensor with 1, 3 or 4 channels, got the shape {tuple(value.shape)}"
        )
    if not (pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.shape[2] == 1)):
        raise ValueError(
            f"expected uint8 pixels, or one channel of uint16, got {pixels.dtype} {tuple(value.shape)}: "
            "convert the values first"
        )
    if pixels.shape[2] == 1:
        return fromarray(pixels[:, :, 0])
    return fromarray(pixels)


def _serialize_orientation(image: Image) -> bytes:
    """Return EXIF data with only the orientation of `image`, so that `decode_image` still applies it."""
    from PIL.Image import Exif

    image.load()  # loading a TIFF applies its orientation and removes the tag
    orientation = image.getexif().get(ORIENTATION_TAG)
    if orientation not in range(2, 9):
        return b""
    exif = Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif.tobytes()


def _convert_mode(image: Image, format: str) -> Image:
    """Return a copy of `image` in a mode that `format` stores. `save` is not thread-safe on a shared image."""
    if format == "png" and image.mode in _PNG_MODES:
        return image.copy()
    if image.mode.startswith(("I", "F")):
        raise ValueError(
            f"format={format!r} can't keep the values of an image of mode {image.mode}: "
            'convert it to uint8, or to uint16 and pass format="png"'
        )
    if not image.has_transparency_data:
        return image.convert("L" if image.mode in ("1", "L") else "RGB")
    rgba = image.convert("RGBA")
    if format != "jpeg":
        return rgba
    if rgba.getchannel("A").getextrema() != (255, 255):
        raise ValueError(
            'format="jpeg" can\'t store transparent pixels: pass format="png" or "webp", '
            "or composite them with decode_image() first"
        )
    return rgba.convert("RGB")
