"""The video track of an open file: its packets, its keyframes and its decoder."""

from collections.abc import Iterator
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from stages.media.container import MAX_FRAME_PIXELS
from stages.media.structure import DamageError, validate_end_offset

MAX_DURATION_SECONDS = 6 * 3600
MAX_FRAME_COUNT = 1_000_000

# These decoders read `skip_frame` for each packet. dav1d, for one, reads it only when it is opened.
_SKIPPING_DECODERS = ("h264", "hevc", "mpeg4", "mpeg2video")
_END_TIMESTAMP = 1 << 60
_MAX_UNCODED_MPEG4_FRAME_BYTES = 8
_VP8_SHOW_FRAME_BIT = 0x10

type VideoPacket = av.Packet[VideoStream]


class Keyframe(NamedTuple):
    byte_offset: int | None
    seek_timestamp: int | None
    preceding_frame_count: int  # in decoding order


class FrameIndex(NamedTuple):
    frame_count: int
    keyframes: list[Keyframe]  # empty if only decoding can tell the number of frames


class Track:
    """The first video stream of `container` that is not cover art.

    With `allows_skipping`, the decoder may skip frames that no other frame refers to.
    """

    def __init__(self, container: InputContainer, allows_skipping: bool) -> None:
        streams = [
            stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition
        ]
        if not streams:
            raise ValueError("the file has no video track: remove it, or use decode_audio() for audio")
        self.container = container
        self.stream = streams[0]
        self.decoder = self.stream.cctx
        if self.decoder is None:
            raise ValueError("FFmpeg has no decoder for the video track: convert the file to H.264")
        duration_seconds = (container.duration or 0) / av.time_base
        if duration_seconds > MAX_DURATION_SECONDS:
            raise ValueError(
                f"expected at most {MAX_DURATION_SECONDS:,} seconds, got {duration_seconds:,.0f}: split the video"
            )
        # FFmpeg reports a size of 0 for frames above its `max_pixels` option, or if it skipped them all.
        pixel_count = self.decoder.width * self.decoder.height
        if pixel_count > MAX_FRAME_PIXELS or not (pixel_count or allows_skipping):
            raise ValueError(
                f"the frames are damaged or have more than {MAX_FRAME_PIXELS:,} pixels: replace or downscale the video"
            )
        self.decoder.thread_count = 1
        self.decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self.can_skip = allows_skipping and self.decoder.name in _SKIPPING_DECODERS
        # Without "explode", decoders conceal damage with pixels from earlier frames. The H.264 decoder reports
        # damage anyway unless it skips frames, and with "explode" it cannot start at an open GOP.
        if self.can_skip or self.decoder.name != "h264":
            self.decoder.options["err_detect"] = "crccheck+explode"  # HEVC may store a hash of each frame

    @property
    def pixel_aspect_ratio(self) -> float:
        """The width of a pixel divided by its height. It is known once a frame is decoded."""
        return float(self.stream.sample_aspect_ratio or self.decoder.sample_aspect_ratio or 1)

    def read_packets(self) -> Iterator[VideoPacket]:
        """Yield the packets from the current position, in decoding order."""
        for packet in self.container.demux(self.stream):
            if packet.is_corrupt:
                raise DamageError("a packet is incomplete")
            if packet.size:
                yield packet

    def decode_packet(self, packet: VideoPacket | None) -> list[av.VideoFrame]:
        """Return the frames that the decoder outputs after `packet`. None drains the decoder."""
        frames = self.decoder.decode(packet)
        if any(frame.is_corrupt or frame.decode_error_flags for frame in frames):
            raise DamageError("a frame has decoding errors")
        return frames

    def is_displayed(self, packet: VideoPacket) -> bool:
        """Return False for a packet that an edit list removes, or that is only a reference for others."""
        if self.decoder.name == "vp8" and not memoryview(packet)[0] & _VP8_SHOW_FRAME_BIT:
            return False
        return not packet.is_discard

    def build_index(self) -> FrameIndex:
        """Count the frames and find the keyframes without decoding. A header's frame count may be wrong."""
        entries = self.stream.index_entries
        _validate_frame_count(len(entries))
        if "mp4" not in self.container.format.name:
            return self._scan_packets()
        if self.stream.frames == len(entries) > 0 and self.decoder.name != "mpeg4":
            # This loads the last fragment, if there is one.
            self.container.seek(_END_TIMESTAMP, stream=self.stream)
            if self.stream.frames == len(entries):
                return self._read_sample_table()
            self.container.seek(entries[0].timestamp, stream=self.stream)
        return self._scan_packets()

    def _read_sample_table(self) -> FrameIndex:
        """Build the index from the header of an MP4 file, which lists each packet."""
        frame_count = 0
        end_offset = 0
        keyframes = []
        for entry in self.stream.index_entries:
            if entry.is_keyframe:
                keyframes.append(Keyframe(entry.pos, entry.timestamp, frame_count))
            frame_count += not entry.is_discard
            end_offset = max(end_offset, entry.pos + entry.size)
        validate_end_offset(end_offset, self.container.size or 0)
        return FrameIndex(frame_count, keyframes)

    def _scan_packets(self) -> FrameIndex:
        packet_count = 0
        frame_count = 0
        keyframes = []
        # An uncoded MPEG-4 frame has a packet but no output.
        min_packet_bytes = _MAX_UNCODED_MPEG4_FRAME_BYTES if self.decoder.name == "mpeg4" else 0
        is_count_exact = True
        end_timestamp = 0
        for packet in self.read_packets():
            if packet.is_keyframe:
                timestamp = packet.dts
                if timestamp is None or "matroska" in self.container.format.name:
                    timestamp = packet.pts
                keyframes.append(Keyframe(packet.pos, timestamp, frame_count))
            packet_count += 1
            _validate_frame_count(packet_count)
            frame_count += self.is_displayed(packet)
            end_timestamp = max(end_timestamp, (packet.pts or 0) + 2 * (packet.duration or 0))
            is_count_exact &= packet.size > min_packet_bytes
        listed_count = sum(entry.size > 0 for entry in self.stream.index_entries)
        # FFmpeg ends the index at an invalid MP4 sample size. An edit list would shorten the duration too.
        if "mp4" in self.container.format.name and end_timestamp < (self.stream.duration or 0):
            listed_count = max(listed_count, self.stream.frames)
        if packet_count < listed_count:
            raise DamageError(f"its index lists {listed_count:,} packets, but it has {packet_count:,}")
        return FrameIndex(frame_count, keyframes if is_count_exact else [])


def _validate_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAME_COUNT:
        raise ValueError(f"expected at most {MAX_FRAME_COUNT:,} frames, got more: split the video")
