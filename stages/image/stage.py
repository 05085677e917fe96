"""The `decode_image` stage."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack

from pipeline.extension import (
    FieldName,
    Op,
    OptionKeywords,
    PlanContext,
    RowKernel,
    SampleContext,
    Signature,
    SourceOp,
    Stage,
    Trait,
    get_field,
    replace_field,
)
from stages.image.annotations import AnnotationFields, validate_annotation_fields
from stages.image.decoder import Decoder, import_loading
from stages.image.field import IMAGE
from stages.image.geometry import DEFAULT_RATIO, DEFAULT_SCALE
from stages.media.decode import DecodeOp, apply_decoder
from stages.sources.files import FilesOp
from stages.stage_function import stage_function
from stages.storage.listing import Listing
from stages.transforms.map import check_field


@stage_function
def decode_image(
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    resize: int | None = None,
    flip: bool = False,
    mode: Literal["RGB", "L"] = "RGB",
    field: FieldName | None = None,
    output: Literal["numpy", "pil", "torch"] = "numpy",
    background: int | tuple[int, int, int] | None = 255,
    dtype: Literal["uint8", "uint16", "float32"] = "uint8",
    *,
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear",
    scale: tuple[float, float] = DEFAULT_SCALE,
    ratio: tuple[float, float] = DEFAULT_RATIO,
    max_size: int | None = None,
    masks: FieldName | Sequence[FieldName] = (),
    boxes: FieldName | None = None,
    exif_transpose: bool = True,
    allow_truncated: bool = False,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Convert a path, encoded bytes or a decoded array to an HWC array in its EXIF orientation.

    Hugging Face's `{"bytes", "path"}` is accepted too. The stage runs in worker processes, unless
    `executor` is given or the stage inherits `executor="ray"`.

    Args:
        size: The output's `(height, width)`, or one int for a square. Without `crop`, the image is
            stretched to it. By default the image keeps its size.
        crop: `"center"` resizes the shorter side to `resize` and then crops the center. `"random"` is
            torchvision's `RandomResizedCrop`.
        resize: The length of the shorter side before a center crop.
        flip: Whether to mirror each image horizontally with probability 0.5.
        mode: `"RGB"` for three channels, or `"L"` for one.
        field: The field that holds the image. By default it is detected from names and values.
        output: `"numpy"` for HWC arrays, `"pil"` for Pillow images, or `"torch"` for CHW tensors. With
            `"torch"`, masks and boxes are tensors too.
        background: The level or `(red, green, blue)`, from 0 to 255, that transparent pixels are composited
            over. None drops the alpha channel.
        dtype: `"uint8"` scales a 16-bit image, and fails for one whose values cover only a small part of
            that range. `"uint16"` and `"float32"` keep the values of any image unscaled.
        interpolation: The resampling filter, as in Pillow. All but `"nearest"` are antialiased.
        scale: The minimum and maximum area of a random crop, as fractions of the image's area.
        ratio: The minimum and maximum of a random crop's width divided by its height.
        max_size: Without `size`, the limit to which the longer side is reduced, after `resize`.
        masks: The fields that hold segmentation masks, as paths, bytes, Pillow images or arrays of the
            image's size. Each gets the image's crop and flip, with nearest-neighbor resampling, and becomes
            an (H, W) array of its stored values or palette indices.
        boxes: The field that holds (N, 4) pixel coordinates `(x1, y1, x2, y2)`. They get the image's crop
            and flip, and become float32. They are clipped, so a box outside the crop has zero area.
        exif_transpose: Whether to apply the EXIF orientation. Masks and boxes refer to the resulting image.
        allow_truncated: Whether to decode the available part of a truncated JPEG, PNG, GIF or BMP image.
        **options: The execution options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, two arguments conflict, or a field is named twice.

    Example:
        >>> import stages as st
        >>> from PIL import Image
        >>> from pipeline import Loader
        >>> Image.new("RGB", (64, 48)).save("example.jpg")
        >>> decode = st.decode_image(32, crop="center", executor="thread")
        >>> [image.shape for image in Loader(st.files("example.jpg") | decode)]
        [(32, 32, 3)]
    """
    decoder = Decoder(
        size,
        crop,
        resize,
        flip,
        mode,
        output,
        background,
        dtype,
        interpolation=interpolation,
        scale=scale,
        ratio=ratio,
        max_size=max_size,
        exif_transpose=exif_transpose,
        allow_truncated=allow_truncated,
    )
    annotations = validate_annotation_fields(masks, boxes, check_field(field))
    if annotations.names:
        return Stage(_AnnotatedDecodeOp(decoder, field, options, annotations))
    return Stage(_DecodeOp(decoder, field, options))


class _DecodeOp(DecodeOp):
    kind = "decode_image"
    media = IMAGE

    def __init__(self, decoder: Decoder, field: FieldName | None, options: OptionKeywords) -> None:
        super().__init__(field, options)
        self._decoder = decoder
        if decoder.is_random:
            self.traits |= Trait.RANDOM

    def import_libraries(self) -> None:
        self._decoder.import_libraries()

    def decode(self, source: object, seed: int) -> object:
        return self._decoder(source, seed)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"settings": self._decoder.get_settings()}

    def get_identity(self) -> object:
        return self._decoder, self.field

    def matches_cache_v1_output(self, upstream_ops: Sequence[Op]) -> bool:
        """Return whether all images are listed files that are opaque and have 8 bits.

        Disk caches written by release 0.1.0 hold transparent images without alpha, and 12-bit images scaled.
        """
        sources = [op for op in upstream_ops if isinstance(op, SourceOp) and not op.inputs]
        return all(isinstance(op, FilesOp) and _has_only_opaque_8_bit_files(op.listing) for op in sources)


class _AnnotatedDecodeOp(_DecodeOp):
    """Also applies the geometry of each image to its masks and boxes."""

    def __init__(
        self,
        decoder: Decoder,
        field: FieldName | None,
        options: OptionKeywords,
        annotations: AnnotationFields,
    ) -> None:
        super().__init__(decoder, field, options)
        self.media = dataclasses.replace(IMAGE, excluded_fields=annotations.names)
        self._annotations = annotations

    def get_signature(self, context: PlanContext) -> Signature:
        annotations = self._annotations
        return {
            "settings": self._decoder.get_settings(),
            "masks": annotations.masks,
            "boxes": annotations.boxes,
        }

    def get_identity(self) -> object:
        return self._decoder, self.field, self._annotations.masks, self._annotations.boxes

    def make_kernel(self, context: SampleContext) -> RowKernel:
        return RowKernel(lambda sample: self._decode_sample(sample, context.get_seed()))

    def _decode_sample(self, sample: object, seed: int) -> object:
        image_field = self.field
        if image_field is None:
            image_field = self.media.detect_field(sample)
        if image_field is None:
            raise TypeError(
                f"expected a sample with an image and the fields {list(self._annotations.names)}, "
                "got only an image: add the fields in a map() before this stage"
            )
        decoder = self._decoder
        image, image_size = apply_decoder(decoder.decode_with_size, get_field(sample, image_field), seed)
        result = replace_field(sample, image_field, image)
        for name in self._annotations.names:
            decode: Callable[..., object] = decoder.decode_mask
            if name == self._annotations.boxes:
                decode = decoder.decode_boxes
            try:
                annotation = apply_decoder(decode, get_field(sample, name), image_size, seed)
            except ValueError as error:
                raise ValueError(f"field {name!r}: {error}") from error.__cause__
            result = replace_field(result, name, annotation)
        return result


def _has_only_opaque_8_bit_files(listing: Listing) -> bool:
    for index in range(len(listing.paths)):
        if listing.get_name(index).lower().endswith((".jpg", ".jpeg")):
            continue
        path = listing.get_local_path(index)
        if path is None or not import_loading().is_opaque_8_bit_file(path):
            return False
    return True
