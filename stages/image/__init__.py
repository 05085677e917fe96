"""Image stages: decoding, cropping, encoding and normalization."""

from stages.image.encode import encode_image
from stages.image.normalize import normalize
from stages.image.stage import decode_image

__all__ = ["decode_image", "encode_image", "normalize"]
