"""The `decode_video` stage."""

import re
from typing import Any, Literal, Unpack

from pipeline.extension import (
    FieldName,
    OptionKeywords,
    PlanContext,
    Signature,
    Stage,
    Trait,
    require_optional,
    validate_bool,
    validate_int,
)
from stages.image.decoder import validate_size, validate_string_choice
from stages.image.geometry import CropOptions
from stages.media.decode import DecodeOp, to_path_or_bytes
from stages.media.field import MediaKind
from stages.stage_function import stage_function
from stages.video.clip import ClipOptions

VIDEO = MediaKind(
    name="video",
    field_names=frozenset({"video", "videos", "clip", "movie"}),
    extensions=("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "flv", "wmv", "ogv"),
    magic_pattern=re.compile(rb"....ftyp(?!M4A|avif|heic)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL),
)


@stage_function
def decode_video(
    frames: int,
    stride: int | None = None,
    clip: Literal["center", "random"] = "center",
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    flip: bool = False,
    field: FieldName | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Convert a path or encoded bytes to an upright RGB clip: a uint8 array of shape `(frames, H, W, 3)`.

    Hugging Face's `{"bytes", "path"}` is accepted too. The stage runs in worker processes, unless
    `executor` is given or the stage inherits `executor="ray"`. A video may have at most 6 hours,
    1,000,000 frames and 8192 x 4352 pixels per frame, and a clip at most 1 GiB.

    Args:
        frames: The number of frames in a clip. A video that is too short repeats its last frame.
        stride: The distance between the clip's frames, in frames. By default they are evenly spaced from
            the video's first frame to its last.
        clip: The position of a clip with a `stride` in the video: `"center"` or `"random"`.
        size: The output's `(height, width)`, or one int for a square. Without `crop`, the frames are
            stretched to it. By default they keep their display size.
        crop: `"center"` or `"random"`, as in `decode_image`. All frames of a clip get the same crop.
        flip: Whether to mirror each clip horizontally with probability 0.5.
        field: The field that holds the video. By default it is detected from names and values.
        **options: The execution options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, `crop` has no `size`, or `clip="random"` has no `stride`.
        ModuleNotFoundError: The `video` extra is not installed.

    Example:
        >>> import stages as st
        >>> decode = st.decode_video(8, stride=4, clip="random", size=224, crop="random", flip=True)
        >>> clips = st.source(["first.mp4", "second.mp4"]) | decode | st.batch(2)
    """
    frames = validate_int("frames", frames, 1)
    if stride is not None:
        stride = validate_int("stride", stride, 1)
    validate_string_choice("clip", clip, "center", "random")
    if clip == "random" and stride is None:
        raise ValueError('clip="random" requires the distance between frames: pass stride=4, for example')
    validate_string_choice("crop", crop, None, "center", "random")
    validate_bool("flip", flip)
    output_size = validate_size(size, crop)
    clip_options = ClipOptions(frames, stride, clip)
    clip_options.validate_clip_size(output_size or (1, 1))
    require_optional("av", "video")
    return Stage(_DecodeVideoOp(clip_options, CropOptions(output_size, crop, None, flip), field, options))


class _DecodeVideoOp(DecodeOp):
    kind = "decode_video"
    media = VIDEO

    def __init__(
        self,
        clip_options: ClipOptions,
        crop_options: CropOptions,
        field: FieldName | None,
        options: OptionKeywords,
    ) -> None:
        super().__init__(field, options)
        self._clip_options = clip_options
        self._crop_options = crop_options
        if crop_options.flip or "random" in (clip_options.clip, crop_options.crop):
            self.traits |= Trait.RANDOM

    def import_libraries(self) -> None:
        import stages.video.loading  # noqa: F401

    def decode(self, source: object, seed: int) -> object:
        from stages.video.loading import load_clip  # `import stages` does not load PyAV

        return load_clip(to_path_or_bytes(source), self._clip_options, self._crop_options, seed)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"settings": self._get_settings()}

    def get_identity(self) -> object:
        return self._get_settings(), self.field

    def _get_settings(self) -> tuple[object, ...]:
        clip = self._clip_options
        crop = self._crop_options
        return clip.frames, clip.stride, clip.clip, crop.size, crop.crop, crop.flip
