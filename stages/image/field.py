"""The names and values by which the image field of a sample is detected."""

import re

from stages.media.field import MediaKind
from stages.sources.files import IMAGE_EXTENSIONS


def _is_decoded_image(value: object) -> bool:
    return getattr(value, "ndim", 0) >= 3 or hasattr(value, "getbands")


IMAGE = MediaKind(
    name="image",
    field_names=frozenset({"image", "images", "img", "photo", "picture", "encoded"}),
    extensions=IMAGE_EXTENSIONS,
    magic_pattern=re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II\*\0|MM\0\*", re.DOTALL),
    is_decoded=_is_decoded_image,
)
