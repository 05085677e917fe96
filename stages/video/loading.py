"""Loads a clip from a video file."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from stages.image.geometry import CropOptions
from stages.media.container import open_container
from stages.media.structure import DamageError, validate_structure
from stages.video.clip import ClipOptions
from stages.video.conversion import FrameConverter
from stages.video.seeking import SeekError, seek_frames
from stages.video.track import Track


def load_clip(
    source: str | bytes, clip_options: ClipOptions, crop_options: CropOptions, seed: int
) -> NDArray[np.uint8]:
    """Return a clip of the video `source`, which is a local path or the bytes of a file."""

    def make_writer(track: Track, frame_count: int) -> _ClipWriter:
        if not frame_count:
            raise DamageError("it has no frames")
        return _ClipWriter(
            track, clip_options.choose_indices(frame_count, seed), clip_options, crop_options, seed
        )

    # An error may be due only to skipping or to seeking, so a sequential decode decides whether there is damage.
    index = None
    for allows_skipping in (True, False):
        with open_container(source, probes_frames=not allows_skipping) as container:
            track = Track(container, allows_skipping)
            if index is None:
                validate_structure(source)
                index = track.build_index()
                frame_count = index.frame_count
            writer = make_writer(track, frame_count)
            with suppress(SeekError, DamageError, av.FFmpegError):
                writer.write_frames(seek_frames(track, index, writer.frame_indices))
                return writer.pixels

    for _ in range(2):  # The first iteration corrects a wrong `frame_count`.
        with open_container(source) as container:
            track = Track(container, allows_skipping=False)
            writer = make_writer(track, frame_count)
            decoded_count = writer.write_frames(enumerate(_decode_all_frames(track)))
        if decoded_count == frame_count:
            return writer.pixels
        frame_count = decoded_count
    raise DamageError("it changed while it was read")


def _decode_all_frames(track: Track) -> Iterator[av.VideoFrame]:
    for packet in chain(track.read_packets(), [None]):
        yield from track.decode_packet(packet)


class _ClipWriter:
    """Converts each frame in `frame_indices` when it arrives, so that no full-size frames accumulate."""

    def __init__(
        self,
        track: Track,
        frame_indices: list[int],
        clip_options: ClipOptions,
        crop_options: CropOptions,
        seed: int,
    ) -> None:
        self.frame_indices = frame_indices
        self.pixels: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._track = track
        self._clip_options = clip_options
        self._crop_options = crop_options
        self._seed = seed

    def write_frames(self, frames: Iterable[tuple[int, av.VideoFrame]]) -> int:
        """Fill `pixels` from pairs of a frame index and a frame. Return the number of pairs."""
        converter = None
        frame_count = 0
        for frame_index, frame in frames:
            frame_count += 1
            start = bisect_left(self.frame_indices, frame_index)
            stop = bisect_right(self.frame_indices, frame_index)
            if start == stop:
                continue
            if converter is None:
                converter = FrameConverter(
                    frame, self._track.pixel_aspect_ratio, self._crop_options, self._seed
                )
                self._clip_options.validate_clip_size(converter.output_size)
                self.pixels = np.empty((len(self.frame_indices), *converter.output_size, 3), np.uint8)
            pixels = converter.convert_frame(frame)
            for channel in range(3):  # NumPy copies mirrored pixels five times as fast by channel.
                self.pixels[start:stop, ..., channel] = pixels[..., channel]
        return frame_count
