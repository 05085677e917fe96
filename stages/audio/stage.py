"""The `decode_audio` stage."""

import re
from dataclasses import asdict
from importlib import import_module
from typing import Any, Literal, Unpack

from pipeline.extension import (
    FieldName,
    OptionKeywords,
    PlanContext,
    Signature,
    Stage,
    Trait,
    require_optional,
)
from stages.audio.settings import AudioSettings
from stages.media.decode import DecodeOp, to_path_or_bytes
from stages.media.field import MediaKind
from stages.stage_function import stage_function

_DECODER_MODULE = "stages.audio.decoder"
_EXTENSIONS = ("wav", "flac", "ogg", "oga", "opus", "mp3", "m4a", "aac", "mp4", "mov", "mkv", "webm", "avi")


@stage_function
def decode_audio(
    sample_rate: int | None = None,
    mono: bool = True,
    duration: float | None = None,
    crop: Literal["start", "random"] = "start",
    field: FieldName | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Convert a path or the bytes of an audio file to a float32 array, with full scale at 1.

    The formats are WAV, FLAC, OGG, MP3, M4A and the first audio track of a video. Hugging Face's
    `{"bytes", "path"}` is accepted too. The stage runs in worker processes, unless `executor` is given or
    the stage inherits `executor="ray"`.

    A sample fails if its file is truncated, empty, damaged or past a limit: 24 hours, 64 channels, 1 to
    768 kHz, and 1 GiB of decoded samples.

    Args:
        sample_rate: The output's sample rate in Hz. By default each file keeps its own.
        mono: Whether to average the channels, which gives the shape `(T,)`. Otherwise it is `(T, channels)`.
        duration: The length of the output in seconds, so that `T` is `round(duration * sample_rate)`. A
            shorter clip is padded with zeros at its end. By default the whole clip is decoded.
        crop: The position of the excerpt of `duration` seconds in a longer clip: `"start"` or `"random"`.
        field: The field that holds the audio. By default it is detected from names and values.
        **options: The execution options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or `crop="random"` has no `duration`.
        ModuleNotFoundError: The `audio` extra is not installed.

    Example:
        >>> import numpy as np
        >>> import soundfile
        >>> import stages as st
        >>> from pipeline import Loader
        >>> soundfile.write("example.flac", np.zeros((88_200, 2)), 44_100)
        >>> decode = st.decode_audio(16_000, duration=0.5, crop="random", executor="thread")
        >>> [audio.shape for audio in Loader(st.files("example.flac") | decode)]
        [(8000,)]
    """
    settings = AudioSettings(sample_rate, mono, duration, crop)
    for module_name in ("soundfile", "soxr", "av"):
        require_optional(module_name, "audio")
    return Stage(_DecodeAudioOp(settings, field, options))


class _DecodeAudioOp(DecodeOp):
    kind = "decode_audio"
    media = MediaKind(
        name="audio",
        field_names=frozenset({"audio", "sound", "speech", "waveform"}),
        extensions=_EXTENSIONS,
        magic_pattern=re.compile(
            rb"(RIFF|RF64)....(WAVE|AVI )|fLaC|OggS|ID3|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]"
            rb"|....ftyp(?!avif|heic|mif1)|\x1a\x45\xdf\xa3",
            re.DOTALL,
        ),
    )

    def __init__(self, settings: AudioSettings, field: FieldName | None, options: OptionKeywords) -> None:
        super().__init__(field, options)
        self._settings = settings
        if settings.crop == "random":
            self.traits |= Trait.RANDOM

    def import_libraries(self) -> None:
        import_module(_DECODER_MODULE)

    def get_signature(self, context: PlanContext) -> Signature:
        return asdict(self._settings)

    def get_identity(self) -> object:
        return self._settings, self.field

    def decode(self, source: object, seed: int) -> object:
        return import_module(_DECODER_MODULE).decode_file(to_path_or_bytes(source), self._settings, seed)
