"""Decodes selected frames, starting at their keyframes. A GOP is a keyframe's packets up to the next keyframe."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

import av

from stages.video.track import FrameIndex, Keyframe, Track, VideoPacket

_MAX_REORDERED_FRAMES = 16  # that precede a frame in decoding order but follow it in display order


class SeekError(ValueError):
    """The keyframes or timestamps of a file do not identify the frames of a sequential decode."""


def seek_frames(
    track: Track, index: FrameIndex, frame_indices: Iterable[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield each of the ascending `frame_indices` once, with its frame."""
    _validate_first_gop(track, index)
    indices_by_gop = defaultdict(list)
    for frame_index in frame_indices:
        gop = bisect_right(index.keyframes, frame_index, key=attrgetter("preceding_frame_count")) - 1
        indices_by_gop[gop].append(frame_index)

    targets_by_gop: defaultdict[int, dict[int, int]] = defaultdict(dict)  # GOP -> timestamp -> frame index
    reordered_gops = set()
    for gop, gop_indices in indices_by_gop.items():
        keyframe_timestamp, timestamps = _read_timestamps(track, index, gop, gop_indices[-1])
        display_timestamps = sorted(timestamps)
        for frame_index in gop_indices:
            timestamp = display_timestamps[frame_index - index.keyframes[gop].preceding_frame_count]
            # In an open GOP, the frames that are displayed before the keyframe refer to the previous GOP.
            start_gop = gop - (timestamp < keyframe_timestamp)
            targets_by_gop[start_gop][timestamp] = frame_index
            if timestamps != display_timestamps:
                reordered_gops.add(start_gop)
    for gop, targets in targets_by_gop.items():
        yield from _decode_targets(track, index.keyframes[gop], targets, gop in reordered_gops)


def _validate_first_gop(track: Track, index: FrameIndex) -> None:
    """Raise SeekError if the video starts with packets that may have no output, as after a cut."""
    if not index.keyframes or index.keyframes[0].preceding_frame_count:
        raise SeekError("the video does not start with a usable keyframe")
    if len({keyframe.byte_offset for keyframe in index.keyframes}) < len(index.keyframes):
        raise SeekError("an edit list repeats a keyframe")
    packets = _read_from_keyframe(track, index.keyframes[0])
    first_packet, *later_packets = islice(packets, _MAX_REORDERED_FRAMES)
    for packet in later_packets:
        if _get_timestamp(packet) < _get_timestamp(first_packet) and track.is_displayed(packet):
            raise SeekError("the video starts with an open GOP")


def _read_from_keyframe(track: Track, keyframe: Keyframe) -> Iterator[VideoPacket]:
    if keyframe.seek_timestamp is None or keyframe.byte_offset is None:
        raise SeekError("a keyframe has no timestamp or byte offset")
    track.container.seek(keyframe.seek_timestamp, stream=track.stream)
    packets = track.read_packets()
    for packet in packets:  # A seek may stop at an earlier keyframe.
        if packet.pos == keyframe.byte_offset:
            return chain([packet], packets)
    raise SeekError("a seek passed its keyframe")


def _get_timestamp(item: VideoPacket | av.VideoFrame) -> int:
    if item.pts is None:
        raise SeekError("a frame has no timestamp")
    return item.pts


def _read_timestamps(track: Track, index: FrameIndex, gop: int, last_index: int) -> tuple[int, list[int]]:
    """Return the timestamp of the keyframe of `gop`, and those of enough frames to identify `last_index`."""
    keyframe = index.keyframes[gop]
    stop_index = index.frame_count
    if gop + 1 < len(index.keyframes):
        stop_index = index.keyframes[gop + 1].preceding_frame_count
    stop_index = min(stop_index, last_index + 1 + _MAX_REORDERED_FRAMES)
    frame_count = stop_index - keyframe.preceding_frame_count
    packets = _read_from_keyframe(track, keyframe)
    first_packet = next(packets)
    displayed_packets = filter(track.is_displayed, chain([first_packet], packets))
    timestamps = [_get_timestamp(packet) for packet in islice(displayed_packets, frame_count)]
    if len(set(timestamps)) < frame_count:
        raise SeekError("timestamps are missing or repeated")
    return _get_timestamp(first_packet), timestamps


def _decode_targets(
    track: Track, keyframe: Keyframe, targets: dict[int, int], is_reordered: bool
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the frame index and the frame for each timestamp in `targets`."""
    remaining_targets = dict(targets)
    previous_timestamp = None
    for frame in _decode_from_keyframe(track, keyframe, set(targets), is_reordered):
        timestamp = _get_timestamp(frame)
        if previous_timestamp is not None and timestamp <= previous_timestamp:
            raise SeekError("the timestamps are not in display order")
        previous_timestamp = timestamp
        if timestamp in remaining_targets:
            yield remaining_targets.pop(timestamp), frame
    if remaining_targets:
        raise SeekError("a packet has no output")


def _decode_from_keyframe(
    track: Track, keyframe: Keyframe, timestamps: set[int], is_reordered: bool
) -> Iterator[av.VideoFrame]:
    """Yield the frames at `timestamps` and their references.

    Timestamps that ascend in decoding order may be wrong, as in an AVI file with B-frames. Without
    `is_reordered`, the neighboring frames are therefore yielded too, so that the caller can check their order.
    """
    can_skip = is_reordered and track.can_skip
    packets = _read_from_keyframe(track, keyframe)
    first_packet = next(packets)
    keyframe_timestamp = _get_timestamp(first_packet)
    for packet in chain([first_packet], packets):
        timestamp = _get_timestamp(packet)
        if timestamp < keyframe_timestamp:
            continue
        is_skippable = can_skip and timestamp not in timestamps
        track.decoder.skip_frame = "NONREF" if is_skippable else "DEFAULT"
        yield from track.decode_packet(packet)
        if track.is_displayed(packet):
            timestamps.discard(timestamp)
        if not timestamps:
            break
    if track.decoder.has_b_frames and not is_reordered:
        for packet in islice(packets, _MAX_REORDERED_FRAMES):
            yield from track.decode_packet(packet)
    # Draining also reports damage in a reference that is displayed after the last target.
    yield from track.decode_packet(None)
