"""Conversion of the frames that FFmpeg decodes to one array."""

from collections.abc import Iterable

import numpy as np
from av import AudioFrame

from stages.audio.reader import Samples


def validate_frame_format(frame: AudioFrame, sample_rate: int, channel_count: int) -> None:
    if (frame.sample_rate, frame.layout.nb_channels) != (sample_rate, channel_count):
        raise ValueError(
            f"the audio changes from {channel_count} channels at {sample_rate} Hz to "
            f"{frame.layout.nb_channels} at {frame.sample_rate} Hz: re-encode or remove the file"
        )


def join_frames(
    frames: Iterable[AudioFrame], skip_count: int, sample_count: int, sample_rate: int, channel_count: int
) -> Samples:
    """Return up to `sample_count` samples of `frames`, after the first `skip_count`."""
    samples = np.empty((sample_count, channel_count), np.float32)
    filled_count = 0
    for frame in frames:
        validate_frame_format(frame, sample_rate, channel_count)
        if skip_count >= frame.samples:
            skip_count -= frame.samples
            continue
        block = _convert_frame(frame)[skip_count : skip_count + sample_count - filled_count]
        skip_count = 0
        samples[filled_count : filled_count + len(block)] = block
        filled_count += len(block)
        if filled_count == sample_count:
            break
    return samples[:filled_count]


def _convert_frame(frame: AudioFrame) -> np.ndarray:
    """Return an array of shape `(samples, channels)`, with full scale at 1."""
    values = frame.to_ndarray().T.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values
    if values.dtype == np.uint8:
        return values / 128 - 1
    return values / -float(np.iinfo(values.dtype.name).min)
