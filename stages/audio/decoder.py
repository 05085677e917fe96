"""Selection, mixing and resampling of the excerpt of an audio file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soxr

from stages.audio.container_reader import ContainerReader
from stages.audio.mp3_reader import Mp3Reader, find_first_frame
from stages.audio.reader import AudioReader, Samples
from stages.audio.settings import AudioSettings, validate_decoded_size, validate_stream_limits
from stages.audio.soundfile_reader import is_soundfile_readable, open_soundfile_reader
from stages.audio.structure import validate_file_size
from stages.media.container import open_container, open_file
from stages.media.structure import DamageError, validate_structure

# The response of soxr's filter falls below 2e-6 within about 80 samples of the lower of the two rates.
_RESAMPLING_MARGIN_SAMPLES = 160


def decode_file(source: str | bytes, settings: AudioSettings, seed: int) -> Samples:
    """Decode the excerpt of `source` that `settings` and the 64-bit `seed` select."""
    with _open_reader(source, reads_whole_clip=settings.duration is None) as reader:
        validate_stream_limits(reader.sample_rate, reader.channel_count, reader.sample_count)
        output_rate = settings.sample_rate or reader.sample_rate
        # This rounds half up, as soxr does.
        clip_length = (2 * reader.sample_count * output_rate + reader.sample_rate) // (2 * reader.sample_rate)
        if clip_length == 0:
            raise ValueError("the file has no audio samples: replace or remove it")
        length = clip_length
        if settings.duration is not None:
            length = round(settings.duration * output_rate)
        validate_decoded_size(length, 1 if settings.mono else reader.channel_count)
        start = 0
        if settings.crop == "random" and length < clip_length:
            start = (seed * (clip_length - length + 1)) >> 64
        samples = _read_resampled(reader, start, min(start + length, clip_length), output_rate, settings.mono)
    if len(samples) == length:
        return np.ascontiguousarray(samples)
    padded = np.zeros((length, *samples.shape[1:]), np.float32)
    padded[: len(samples)] = samples
    return padded


@contextmanager
def _open_reader(source: str | bytes, reads_whole_clip: bool) -> Iterator[AudioReader]:
    """Choose a reader by the content of `source`. A file's extension is often wrong or missing."""
    with open_file(source) as file:
        validate_file_size(file)
        if is_soundfile_readable(file):
            with open_soundfile_reader(file) as reader:
                yield reader
        elif (offset := find_first_frame(file)) is not None:
            yield Mp3Reader(file, offset)
        else:
            with open_container(source) as container:
                validate_structure(source)
                yield ContainerReader(container, source, reads_whole_clip)


def _read_resampled(reader: AudioReader, start: int, stop: int, output_rate: int, mono: bool) -> Samples:
    """Return the samples from `start` to `stop` of the whole clip resampled to `output_rate`."""
    input_rate = reader.sample_rate
    if input_rate == output_rate:
        return _read_mixed(reader, start, stop, mono)
    margin = _RESAMPLING_MARGIN_SAMPLES * math.ceil(output_rate / min(input_rate, output_rate))
    # The read starts where an input and an output sample coincide, or the result would be shifted by a
    # fraction of a sample.
    output_period = output_rate // math.gcd(input_rate, output_rate)
    output_start = max(start - margin, 0) // output_period * output_period
    input_start = output_start * input_rate // output_rate
    input_stop = min((stop + margin) * input_rate // output_rate, reader.sample_count)
    samples = _read_mixed(reader, input_start, input_stop, mono)
    resampled: Samples = soxr.resample(samples, input_rate, output_rate, "HQ")
    return resampled[start - output_start : stop - output_start]


def _read_mixed(reader: AudioReader, start: int, stop: int, mono: bool) -> Samples:
    validate_decoded_size(stop - start, reader.channel_count)
    samples = reader.read_samples(start, stop)
    if len(samples) != stop - start:
        raise DamageError(f"decoded {len(samples)} of {stop - start} samples")
    if not mono:
        return samples
    if reader.channel_count == 1:
        return samples[:, 0]
    # mean(axis=1) is many times slower for a short axis.
    mixed: Samples = samples[:, 0] + samples[:, 1]
    for channel in range(2, reader.channel_count):
        mixed += samples[:, channel]
    mixed /= reader.channel_count
    return mixed
