"""Reads MP3 by an index of its frames.

The libraries estimate the length and the seek positions of a file from its bit rate, and skip invalid data.
"""

import functools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av

from stages.audio.frames import join_frames
from stages.audio.reader import Samples
from stages.audio.settings import MAX_DURATION_SECONDS, validate_stream_limits
from stages.audio.structure import get_file_size, read_at
from stages.media.structure import DamageError

_MPEG1_KILOBIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_SAMPLE_RATES_BY_VERSION = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_DECODER_DELAY_SAMPLES = 529
_MAX_RESERVOIR_BYTES = 511
_OVERLAP_FRAME_COUNT = 2  # for the MDCT overlap and the synthesis filter
_MAX_PADDING_BYTES = 4096
_ID3V1_BYTES = 128
_APE_FOOTER_BYTES = 32
_SCAN_BLOCK_BYTES = 1 << 16
_XING_FRAME_COUNT_FLAG = 1


@dataclass(frozen=True)
class _FrameHeader:
    sample_rate: int
    channel_count: int
    sample_count: int
    frame_size: int
    data_offset: int  # the size of the header and the side information


def find_first_frame(file: BinaryIO) -> int | None:
    """Return the offset of the first frame, or None if `file` is not MP3."""
    offset = 0
    while tag_size := _get_id3v2_size(read_at(file, offset, 10)):
        offset += tag_size
    data = read_at(file, offset, _MAX_PADDING_BYTES)
    frame = data.lstrip(b"\0")
    if _parse_header(frame[:4]) is None:
        return None
    return offset + len(data) - len(frame)


class Mp3Reader:
    def __init__(self, file: BinaryIO, first_offset: int) -> None:
        first_frame = read_at(file, first_offset, 256)
        header = _parse_header(first_frame[:4])
        assert header is not None
        self.sample_rate = header.sample_rate
        self.channel_count = header.channel_count
        self._file = file
        self._header = header
        self._delay_count = 0
        self._frame_offsets = _scan_frames(file, first_offset, header)
        tag = first_frame[header.data_offset :]
        has_xing_tag = tag.startswith((b"Xing", b"Info"))
        if has_xing_tag or first_frame.startswith(b"VBRI", 36):
            del self._frame_offsets[:1]  # this frame has no audio
        self.sample_count = len(self._frame_offsets) * header.sample_count
        if has_xing_tag:
            self._apply_xing_tag(tag)

    def _apply_xing_tag(self, tag: bytes) -> None:
        """Check the declared frame count, and exclude the encoder's delay and padding."""
        flags = int.from_bytes(tag[4:8])
        declared_count = 0
        if flags & _XING_FRAME_COUNT_FLAG:
            declared_count = int.from_bytes(tag[8:12])
        field_sizes = (size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1)
        lame_tag = tag[8 + sum(field_sizes) :]
        has_lame_tag = lame_tag.startswith((b"LAME", b"Lavf", b"Lavc"))
        frame_count = len(self._frame_offsets)
        # Other encoders may count the tag's frame.
        if declared_count > frame_count + (not has_lame_tag):
            raise DamageError(f"its header declares {declared_count} frames, but it has {frame_count}")
        if not has_lame_tag:
            return
        delay_count, padding_count = divmod(int.from_bytes(lame_tag[21:24]), 1 << 12)
        self._delay_count = delay_count + _DECODER_DELAY_SAMPLES
        if declared_count == frame_count:
            self.sample_count -= max(padding_count - _DECODER_DELAY_SAMPLES, 0)
        self.sample_count = max(self.sample_count - self._delay_count, 0)

    def read_samples(self, start: int, stop: int) -> Samples:
        position = start + self._delay_count
        first_index = max(position // self._header.sample_count - _OVERLAP_FRAME_COUNT, 0)
        # The data of a frame can start in earlier frames: the bit reservoir.
        reservoir_size = 0
        while first_index > 0 and reservoir_size < _MAX_RESERVOIR_BYTES:
            first_index -= 1
            reservoir_size += len(self._read_frame(first_index)) - self._header.data_offset - 2  # 2 for a CRC
        skip_count = position - first_index * self._header.sample_count
        frames = self._decode_frames(first_index)
        try:
            return join_frames(frames, skip_count, stop - start, self.sample_rate, self.channel_count)
        except av.FFmpegError as error:
            raise DamageError(f"FFmpeg: {error.strerror}") from error

    def _decode_frames(self, first_index: int) -> Iterator[av.AudioFrame]:
        decoder = av.CodecContext.create("mp3float", "r")
        assert isinstance(decoder, av.AudioCodecContext)
        for index in range(first_index, len(self._frame_offsets)):
            frames = decoder.decode(av.Packet(self._read_frame(index)))
            if not frames:
                raise DamageError(f"MP3 frame {index} is invalid")
            yield from frames

    def _read_frame(self, index: int) -> bytes:
        self._file.seek(self._frame_offsets[index])
        header_bytes = self._file.read(4)
        header = _parse_header(header_bytes)
        if header is None:
            raise DamageError("it changed during the read")
        return header_bytes + self._file.read(header.frame_size - 4)


def _scan_frames(file: BinaryIO, offset: int, first_header: _FrameHeader) -> array[int]:
    """Return the offsets of all frames. Raise ValueError unless only frames and tags follow `offset`."""
    file_size = get_file_size(file)
    max_frame_count = MAX_DURATION_SECONDS * first_header.sample_rate // first_header.sample_count
    frame_offsets = array("q")
    while offset < file_size:
        block = read_at(file, offset, _SCAN_BLOCK_BYTES)
        position = 0
        while header := _parse_header(block[position : position + 4]):
            frame_offsets.append(offset + position)
            position += header.frame_size
        if len(frame_offsets) > max_frame_count:
            sample_count = len(frame_offsets) * first_header.sample_count
            validate_stream_limits(first_header.sample_rate, first_header.channel_count, sample_count)
        offset += position or _get_tag_size(file, offset, file_size)
    if offset > file_size:
        raise DamageError("its last MP3 frame is incomplete")
    return frame_offsets


def _get_tag_size(file: BinaryIO, offset: int, file_size: int) -> int:
    """Return the size of the tag or padding at `offset`. Concatenated files have tags between frames."""
    data = read_at(file, offset, _MAX_PADDING_BYTES)
    remaining_size = file_size - offset
    if data.startswith((b"APETAGEX", b"LYRICSBEGIN", b"TAG+")):
        return remaining_size
    if data.startswith(b"TAG"):
        return min(_ID3V1_BYTES, remaining_size)
    if tag_size := _get_id3v2_size(data):
        return tag_size
    if remaining_size < _MAX_PADDING_BYTES:
        suffix = data.lstrip(b"\0")
        is_padding = not suffix or (suffix.startswith(b"TAG") and len(suffix) == _ID3V1_BYTES)
        if is_padding or b"APETAGEX" in data[-_APE_FOOTER_BYTES - _ID3V1_BYTES :]:
            return remaining_size
    raise DamageError(f"no MP3 frame at byte {offset}")


def _get_id3v2_size(data: bytes) -> int:
    """Return the size of the ID3v2 tag that `data` starts with, or 0."""
    if len(data) < 10 or not data.startswith(b"ID3"):
        return 0
    footer_size = 10 * (data[5] >> 4 & 1)
    return 10 + (data[6] << 21 | data[7] << 14 | data[8] << 7 | data[9]) + footer_size


@functools.lru_cache(maxsize=1024)
def _parse_header(data: bytes) -> _FrameHeader | None:
    """Parse four bytes as the header of a Layer III frame."""
    if len(data) < 4 or data[0] != 0xFF or data[1] & 0xE6 != 0xE2:
        return None
    version = data[1] >> 3 & 3
    rate_index = data[2] >> 2 & 3
    if version == 1 or rate_index == 3:
        return None
    sample_rate = _SAMPLE_RATES_BY_VERSION[version][rate_index]
    channel_count = 1 if data[3] >> 6 == 3 else 2
    if version == 3:
        sample_count = 1152
        kilobit_rate = _MPEG1_KILOBIT_RATES[data[2] >> 4]
        side_information_size = (17, 32)[channel_count - 1]
    else:
        sample_count = 576
        kilobit_rate = _MPEG2_KILOBIT_RATES[data[2] >> 4]
        side_information_size = (9, 17)[channel_count - 1]
    if kilobit_rate == 0:
        return None
    frame_size = sample_count * kilobit_rate * 125 // sample_rate + (data[2] >> 1 & 1)
    return _FrameHeader(sample_rate, channel_count, sample_count, frame_size, 4 + side_information_size)
