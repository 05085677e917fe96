"""Opening and loading files with Pillow, for images and masks."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from stages.image.geometry import MAX_PIXELS, UPRIGHT_ORIENTATION, validate_image_size
from stages.image.jpeg_header import END_MARKER

_PILLOW_WARNING_FILTER = ("ignore", None, Warning, re.compile(r"PIL\."), 0)
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each other orientation is its own inverse
# Pillow decodes these formats incrementally, into the memory of the image.
_INCREMENTAL_FORMATS = ("BMP", "GIF", "JPEG", "MPO", "PNG")


def open_image(data: bytes, allow_truncated: bool) -> ImageFile.ImageFile:
    """Parse the header of the file `data`."""
    if not data:
        raise ValueError("expected an image, got 0 bytes")
    image = Image.open(io.BytesIO(data))
    if image.format == "EPS":
        raise ValueError("PostScript is not decoded, because it is executable: convert it to PNG first")
    if image.format == "PNG" and not allow_truncated and data.rfind(b"IEND", 0, -4) < 0:
        raise ValueError(f"the PNG is truncated: its {len(data):,} bytes contain no complete IEND chunk")
    return image


def load_with_orientation(image: Image.Image, exif_transpose: bool, allow_truncated: bool) -> int:
    """Load the pixels of `image`, and return the EXIF orientation that must still be applied to them."""
    validate_image_size(image.height, image.width)
    applied_orientation = UPRIGHT_ORIENTATION
    if image.format == "TIFF":  # loading a TIFF applies its orientation and removes the tag
        applied_orientation = get_orientation(image)
    load_pixels(image, allow_truncated)
    if exif_transpose:
        return get_orientation(image)
    return _INVERSE_ORIENTATIONS.get(applied_orientation, applied_orientation)


def load_pixels(image: Image.Image, allow_truncated: bool) -> None:
    """Call `image.load()`. With `allow_truncated`, the end of the file is not an error."""
    if allow_truncated and isinstance(image, ImageFile.ImageFile) and image.format in _INCREMENTAL_FORMATS:
        _load_available_pixels(image)
    image.load()


def _load_available_pixels(image: ImageFile.ImageFile) -> None:
    """Ignore truncation without `ImageFile.LOAD_TRUNCATED_IMAGES`, which would affect all threads."""
    ImageFile.ImageFile.load_prepare(image)  # on an error, `load` discards only memory that it allocated
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        # libjpeg outputs no row of a progressive JPEG before the end marker.
        read = image.load_read
        suffixes = iter([END_MARKER])
        vars(image)["load_read"] = lambda byte_count: read(byte_count) or next(suffixes, b"")
    try:
        image.load()
    except OSError as error:
        if "truncated" not in str(error).lower():
            raise
        image.tile = []
    finally:
        vars(image).pop("load_read", None)


def get_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # corrupt EXIF data is common in files whose pixels are valid
        return UPRIGHT_ORIENTATION
    if isinstance(orientation, int):
        return orientation
    return UPRIGHT_ORIENTATION


@contextmanager
def translate_pillow_errors() -> Iterator[None]:
    """Suppress Pillow's warnings, and convert its exceptions to `ValueError`."""
    # `catch_warnings` restores a saved list, which would discard concurrent changes by other threads.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _PILLOW_WARNING_FILTER)
    try:
        yield
    except ValueError, MemoryError:
        raise
    except UnidentifiedImageError:
        raise ValueError(
            "expected an image such as a JPEG or PNG, got a corrupt file or an unsupported format"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"expected at most {MAX_PIXELS:,} pixels, and at most Pillow's limit: {error}"
        ) from None
    except Exception as error:
        raise ValueError(f"the image is corrupt or truncated: {error}") from error
    finally:
        with suppress(ValueError):
            filters.remove(_PILLOW_WARNING_FILTER)
