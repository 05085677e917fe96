"""The frames that `decode_video` selects equal those of a sequential decode."""

import functools
import io
import itertools
import struct

import av
import numpy as np
import pytest

import stages as st
from pipeline import Loader
from stages.video.track import Track
from tests.support.case_counts import choose_count
from tests.support.video import decode_sequentially, encode_video, make_frames

FRAME_COUNT = 50
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": "bframes=4:b-adapt=0:scenecut=0:open-gop=1"}
HEVC = {"x265-params": "log-level=none:pools=none:keyint=12:bframes=4:b-adapt=0:open-gop=1"}
HEVC_LAYERS = {"x265-params": "log-level=none:pools=none:keyint=16:bframes=3:temporal-layers=2"}
VARIABLE_TIMESTAMPS = list(itertools.accumulate(1 + index**2 % 7 for index in range(FRAME_COUNT)))


def encode(*arguments, **options):
    return encode_video(make_frames(FRAME_COUNT), *arguments, **options)


def remux(content, container_format, edit_packets):
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", format=container_format) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in edit_packets([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def drop_first_gop(packets):
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets[1:])


def drop_display_order(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2048
    return packets


def set_avi_frame_count(frame_count):
    content = bytearray(encode("avi", "mpeg4"))
    struct.pack_into("<I", content, content.index(b"avih") + 24, frame_count)
    struct.pack_into("<I", content, content.index(b"strh") + 40, frame_count)
    return bytes(content)


SEEKABLE_VIDEOS = {
    "B-frames": lambda: encode(**B_FRAMES),
    "no B-frames": lambda: encode(bf="0"),
    "open GOP": lambda: encode(**OPEN_GOP),
    "open GOP in MKV": lambda: encode("matroska", **OPEN_GOP),
    "HEVC": lambda: encode("mp4", "libx265", **HEVC),
    "variable rate": lambda: encode(timestamps=VARIABLE_TIMESTAMPS, **B_FRAMES),
    "variable rate in MKV": lambda: encode("matroska", timestamps=VARIABLE_TIMESTAMPS, **B_FRAMES),
    "late start": lambda: encode(timestamps=range(100, 150), **B_FRAMES),
    "late start in MKV": lambda: encode("matroska", timestamps=range(100, 150), **B_FRAMES),
    "edit list": lambda: encode(timestamps=range(-5, 45), **B_FRAMES),
    "fragments": lambda: encode(muxer_options={"movflags": "frag_keyframe+empty_moov"}, **B_FRAMES),
    "first fragment in the header": lambda: encode(muxer_options={"movflags": "frag_keyframe"}, **B_FRAMES),
    "MKV without duration": lambda: encode("matroska", muxer_options={"live": "1"}, **B_FRAMES),
    "VP8": lambda: encode("webm", "libvpx"),
    "VP9": lambda: encode("webm", "libvpx-vp9", speed="8"),
    "AVI": lambda: encode("avi", "mpeg4"),
    "frame count too high": lambda: set_avi_frame_count(500),
    "frame count too low": lambda: set_avi_frame_count(20),
    "frame count missing": lambda: set_avi_frame_count(0),
    "MPEG-TS": lambda: encode("mpegts", **B_FRAMES),
    "FLV": lambda: encode("flv", **B_FRAMES),
}
VIDEOS = SEEKABLE_VIDEOS | {
    "H.264 B-frames in AVI": lambda: encode("avi", **B_FRAMES),
    "MPEG-4 B-frames in AVI": lambda: encode("avi", "mpeg4", bf="2"),
    "MPEG-2": lambda: encode("mpeg", "mpeg2video", bf="2"),
    "HEVC temporal layers": lambda: encode("mp4", "libx265", **HEVC_LAYERS),
    "one GOP with 16 B-frames": lambda: encode(g="50", **{"x264-params": "bframes=16:b-adapt=0:scenecut=0"}),
    "intra refresh": lambda: encode(**{"intra-refresh": "1"}),
    "cut at an open GOP": lambda: remux(encode(**OPEN_GOP), "matroska", drop_first_gop),
    "timestamps in decoding order": lambda: remux(encode(**B_FRAMES), "mp4", drop_display_order),
}


@functools.cache
def get_video(name):
    return VIDEOS[name]()


def decode_clips(content, count, *arguments, seed=0, **options):
    decode = st.decode_video(*arguments, executor="inline", **options)
    with Loader(st.source([content] * count) | decode, seed=seed) as loader:
        return list(loader)


def find_indices(clip, expected_frames):
    frame_indices = {frame.tobytes(): index for index, frame in enumerate(expected_frames)}
    return [frame_indices.get(frame.tobytes()) for frame in clip]


@pytest.fixture
def decoded_frames(monkeypatch):
    frames = []
    decode_packet = Track.decode_packet

    def record_frames(track, packet):
        output = decode_packet(track, packet)
        frames.extend(output)
        return output

    monkeypatch.setattr(Track, "decode_packet", record_frames)
    return frames


@pytest.mark.parametrize("name", VIDEOS)
def test_decode_video_any_layout_matches_sequential_decode(name):
    content = get_video(name)
    expected = decode_sequentially(content)
    frame_count = len(expected)
    (whole,) = decode_clips(content, 1, frame_count)
    assert find_indices(whole, expected) == list(range(frame_count))
    (spread,) = decode_clips(content, 1, 4)
    assert find_indices(spread, expected) == np.linspace(0, frame_count - 1, 4).round().tolist()
    for clip in decode_clips(content, choose_count(4, 8), 3, 5, "random"):
        start, *others = find_indices(clip, expected)
        assert others == [start + 5, start + 10]
    (center,) = decode_clips(content, 1, 2, 3)
    start = (frame_count - 4) // 2
    assert find_indices(center, expected) == [start, start + 3]


@pytest.mark.parametrize("name", SEEKABLE_VIDEOS)
def test_decode_video_short_clip_decodes_under_half_of_frames(name, decoded_frames):
    decode_clips(get_video(name), 1, 2, 3)
    assert len(decoded_frames) < FRAME_COUNT / 2


def test_decode_video_unreferenced_frames_are_skipped(decoded_frames):
    decode_clips(encode(g="50", **B_FRAMES), 1, 2)
    assert len(decoded_frames) < 30


@pytest.mark.parametrize(
    ("frame_count", "stride", "expected"),
    [(3, None, [0, 1, 2, 2, 2]), (6, 2, [0, 2, 4, 5, 5]), (1, 4, [0] * 5)],
)
def test_decode_video_short_video_repeats_last_frame(frame_count, stride, expected):
    content = encode_video(make_frames(frame_count))
    (clip,) = decode_clips(content, 1, 5, stride)
    assert find_indices(clip, decode_sequentially(content)) == expected


def test_decode_video_random_clip_covers_all_starts_and_depends_on_seed():
    content = encode_video(make_frames(6))
    expected = decode_sequentially(content)

    def draw_starts(seed):
        return [
            find_indices(clip, expected)[0] for clip in decode_clips(content, 24, 2, 3, "random", seed=seed)
        ]

    assert set(draw_starts(0)) == {0, 1, 2}
    assert draw_starts(0) == draw_starts(0) != draw_starts(1)
