"""Reads the first audio track of M4A, video and other containers with PyAV."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer

from stages.audio.frames import join_frames, validate_frame_format
from stages.audio.reader import Samples
from stages.audio.settings import validate_decoded_size, validate_stream_limits
from stages.media.container import open_container
from stages.media.structure import DamageError

# A decoder's state after a seek converges within this time. Opus is the slowest.
_PREROLL_SECONDS = 0.5
# A track with at most this many values is kept while its samples are counted. A longer one is decoded again.
_MAX_RETAINED_VALUES = 1 << 24
_TIMESTAMP_TOLERANCE_SECONDS = 0.25
# For other formats, FFmpeg estimates the duration from the bit rate or from the last packet.
_FORMATS_WITH_STORED_DURATION = frozenset({"matroska,webm", "flac", "flv", "asf", "aiff", "caf", "w64"})


class ContainerReader:
    """Seeks if the timestamps count samples exactly, as is usual in MP4. Otherwise decodes from the start."""

    def __init__(self, container: InputContainer, source: str | bytes, reads_whole_clip: bool) -> None:
        self._reads_whole_clip = reads_whole_clip
        self._container = container
        self._source = source
        self._retained_frames: list[av.AudioFrame] = []
        self._packet_end_seconds = 0.0
        frames = self._decode_frames(container)
        first_frame = next(frames, None)
        if first_frame is None:
            raise DamageError("its audio track has no samples")
        self._stream = container.streams.audio[0]
        self._first_timestamp = first_frame.pts or 0
        self.sample_rate = first_frame.sample_rate
        self.channel_count = first_frame.layout.nb_channels
        declared_count = (container.duration or 0) * self.sample_rate // av.time_base
        self._validate_limits(declared_count)
        self._samples_per_tick = (self._stream.time_base or Fraction(0)) * self.sample_rate
        # The first frame is shorter if it contains the end of the encoder's delay.
        first_frames = [first_frame, *itertools.islice(frames, 1)]
        self._is_seekable = self._has_exact_timestamps(first_frames[-1].samples)
        if self._is_seekable:
            if reads_whole_clip and declared_count * self.channel_count <= _MAX_RETAINED_VALUES:
                # This saves opening the file again. The count comes from the index, so that it reveals a lost frame.
                self._decode_and_retain(itertools.chain(first_frames, frames))
            position, frames = self._seek(self._to_position(self._stream.index_entries[-1].timestamp))
            self.sample_count = position + sum(frame.samples for frame in frames)
        else:
            self.sample_count = self._decode_and_retain(itertools.chain(first_frames, frames))
            self._validate_stored_duration()

    def read_samples(self, start: int, stop: int) -> Samples:
        audio_format = (self.sample_rate, self.channel_count)
        if self._retained_frames:
            return join_frames(self._retained_frames, start, stop - start, *audio_format)
        preroll_start = start - int(_PREROLL_SECONDS * self.sample_rate)
        if self._is_seekable and preroll_start > 0:
            position, frames = self._seek(preroll_start)
            return join_frames(frames, start - position, stop - start, *audio_format)
        # A seek to the start would skip the packets that prime the decoder.
        with open_container(self._source) as container:
            return join_frames(self._decode_frames(container), start, stop - start, *audio_format)

    def _validate_limits(self, sample_count: int) -> None:
        """Refuse a track before all of its samples are counted, which can take minutes."""
        validate_stream_limits(self.sample_rate, self.channel_count, sample_count)
        if self._reads_whole_clip:
            validate_decoded_size(sample_count, self.channel_count)

    def _has_exact_timestamps(self, frame_size: int) -> bool:
        """Return whether the container has an index of all packets, at intervals of `frame_size` samples."""
        entries = self._stream.index_entries
        if not self._container.format.name.startswith("mov") or len(entries) < 3:
            return False
        tick_count = frame_size / self._samples_per_tick
        first_timestamp = entries[0].timestamp
        expected = itertools.count(first_timestamp, int(tick_count))
        is_regular = all(
            entry.timestamp == timestamp for entry, timestamp in zip(entries, expected, strict=False)
        )
        return tick_count.denominator == 1 and is_regular and not entries[-1].is_discard

    def _seek(self, position: int) -> tuple[int, Iterator[av.AudioFrame]]:
        """Return the frames from the one that contains the sample `position`, and the position of the first."""
        timestamp = self._first_timestamp + int(position / self._samples_per_tick)
        self._container.seek(timestamp, stream=self._stream)
        frames = self._decode_frames(self._container)
        frame = next(frames, None)
        if frame is None or frame.pts is None or self._to_position(frame.pts) > position:
            raise DamageError(f"it has no frame at sample {position}")
        return self._to_position(frame.pts), itertools.chain([frame], frames)

    def _to_position(self, timestamp: int) -> int:
        return round((timestamp - self._first_timestamp) * self._samples_per_tick)

    def _decode_and_retain(self, frames: Iterator[av.AudioFrame]) -> int:
        """Return the sample count of `frames`, and keep them unless they exceed `_MAX_RETAINED_VALUES`."""
        sample_count = 0
        expected_seconds = float("inf")
        for frame in frames:
            validate_frame_format(frame, self.sample_rate, self.channel_count)
            if frame.time is not None:
                # FFmpeg skips damaged parts of a container.
                if frame.time > expected_seconds + _TIMESTAMP_TOLERANCE_SECONDS:
                    raise DamageError(f"no audio from {expected_seconds:.2f} s to {frame.time:.2f} s")
                expected_seconds = frame.time
            expected_seconds += frame.samples / self.sample_rate
            sample_count += frame.samples
            self._validate_limits(sample_count)
            self._retained_frames.append(frame)
            if sample_count * self.channel_count > _MAX_RETAINED_VALUES:
                self._retained_frames.clear()
        return sample_count

    def _validate_stored_duration(self) -> None:
        if self._container.format.name not in _FORMATS_WITH_STORED_DURATION:
            return
        declared_seconds = (self._container.duration or 0) / av.time_base
        if self._packet_end_seconds < declared_seconds - _TIMESTAMP_TOLERANCE_SECONDS:
            raise DamageError(
                f"its header declares {declared_seconds:.2f} s, but it ends at {self._packet_end_seconds:.2f} s"
            )

    def _decode_frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        if not container.streams.audio:
            raise ValueError("the file has no audio track: remove it, or pass on_error='skip'")
        stream = container.streams.audio[0]
        decoder = stream.codec_context
        if decoder is None:
            raise ValueError("the codec of the audio track is not supported: re-encode or remove the file")
        if not decoder.is_open:
            decoder.options = {"err_detect": "crccheck+explode"}
            if decoder.name in ("ac3", "eac3"):
                decoder.options["cons_noisegen"] = "1"  # the same dither, wherever decoding starts
            decoder.thread_count = 1
        # A stored duration is that of the longest stream, so it is compared with the packets of all streams.
        if container.format.name not in _FORMATS_WITH_STORED_DURATION:
            for other_stream in container.streams:
                if other_stream.index != stream.index:
                    other_stream.discard = av.stream.Discard.all
        for packet in container.demux():
            if packet.pts is not None:
                end_seconds = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._packet_end_seconds = max(self._packet_end_seconds, end_seconds)
            if packet.stream is not stream:
                continue
            if packet.is_corrupt:
                raise DamageError("an audio packet is incomplete")
            yield from decoder.decode(packet)
