"""Reads WAV, FLAC, Ogg Vorbis and Ogg Opus with libsndfile."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import soundfile

from stages.audio.reader import Samples
from stages.audio.settings import validate_decoded_size
from stages.audio.structure import (
    MAX_OGG_PAGE_BYTES,
    count_last_ogg_page_samples,
    is_flac_length_complete,
    is_wav_header,
    read_at,
    read_last_ogg_page,
    validate_ogg_pages,
)
from stages.media.structure import DamageError

_MAX_VORBIS_BLOCK_SAMPLES = 8192
_OGG_SERIAL_NUMBER = slice(14, 18)
_OGG_BEGIN_OF_STREAM_PREFIX = b"OggS\0\x02"


def is_soundfile_readable(file: BinaryIO) -> bool:
    """Return whether libsndfile supports the format of `file`, and finds its full length."""
    header = read_at(file, 0, 512)
    if header.startswith(b"fLaC"):
        return is_flac_length_complete(file)
    if header.startswith(b"OggS") and header.startswith((b"\x01vorbis", b"OpusHead"), 28):
        # libsndfile reads only the first of several streams.
        last_page = read_last_ogg_page(file)
        is_chained = last_page[_OGG_SERIAL_NUMBER] != header[_OGG_SERIAL_NUMBER]
        return not is_chained and header.count(_OGG_BEGIN_OF_STREAM_PREFIX) == 1
    return is_wav_header(header)


@contextmanager
def open_soundfile_reader(file: BinaryIO) -> Iterator[SoundfileReader]:
    source: BinaryIO | int = file
    if not isinstance(file, io.BytesIO):
        # A descriptor avoids Python callbacks. libsndfile closes it, even if the open fails.
        source = os.dup(file.fileno())
    try:
        with soundfile.SoundFile(source) as sound:
            yield SoundfileReader(sound, file)
    except soundfile.LibsndfileError as error:
        raise DamageError(f"libsndfile: {error.error_string}") from error


class SoundfileReader:
    def __init__(self, sound: soundfile.SoundFile, file: BinaryIO) -> None:
        self.sample_rate: int = sound.samplerate
        self.channel_count: int = sound.channels
        self.sample_count: int = sound.frames
        self._sound = sound
        self._file = file

    def read_samples(self, start: int, stop: int) -> Samples:
        if self._sound.format == "OGG":
            return self._read_ogg_samples(start, stop)
        if self._sound.format == "FLAC":
            # This decodes the last frame, so it fails for a truncated file, wherever the excerpt is.
            self._sound.seek(self.sample_count - 1)
        if self._sound.seekable():
            self._sound.seek(start)
        else:
            self._read_next(start)
        return self._read_next(stop - start)

    def _read_ogg_samples(self, start: int, stop: int) -> Samples:
        seek_position = start
        if self._sound.subtype == "VORBIS":
            # libsndfile 1.2.2 seeks to a wrong sample within the last page.
            last_page_position = self.sample_count - count_last_ogg_page_samples(self._file)
            seek_position = max(min(start, last_page_position - _MAX_VORBIS_BLOCK_SAMPLES), 0)
        validate_decoded_size(stop - seek_position, self.channel_count)
        self._sound.seek(seek_position)
        start_offset = self._file.tell()
        samples = self._read_next(stop - seek_position)[start - seek_position :]
        # libsndfile skips a damaged page, which shifts all later samples.
        validate_ogg_pages(self._file, max(start_offset - MAX_OGG_PAGE_BYTES, 0), self._file.tell())
        return samples

    def _read_next(self, sample_count: int) -> Samples:
        samples: Samples = self._sound.read(sample_count, "float32", always_2d=True)
        return samples
