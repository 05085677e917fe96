"""The arguments, inputs and limits of `decode_video`, and damaged files."""

import io
import re
import struct

import av
import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.support.scripts import run_python
from tests.support.video import decode_sequentially, encode_video, make_frames

FORMATS = {"mp4": "libx264", "matroska": "libx264", "webm": "libvpx", "avi": "mpeg4"}


def decode_sample(sample, frames=2, **options):
    with Loader(st.source([sample]) | st.decode_video(frames, **{"executor": "inline"} | options)) as loader:
        return next(iter(loader))


def assert_refused(path, content, message, **options):
    path.write_bytes(content)
    with pytest.raises(StageError, match=f"{re.escape(str(path))}: .*{message}"):
        decode_sample(path, **options)


def encode_with_leading_header(path, container_format):
    """Return a file whose header precedes its packets, so that it still opens when it is truncated."""
    content = encode_video(make_frames(36), container_format, FORMATS[container_format])
    if container_format != "mp4":
        return content
    with (
        av.open(io.BytesIO(content)) as source,
        av.open(path, "w", "mp4", {"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            packet.stream = stream
            if packet.size:
                output.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"frames": 0}, ValueError, "frames"),
        ({"frames": "8"}, TypeError, "frames"),
        ({"stride": 0}, ValueError, "stride"),
        ({"clip": "start"}, ValueError, "clip"),
        ({"clip": "random"}, ValueError, "stride"),
        ({"crop": "center"}, ValueError, "size"),
        ({"flip": "yes"}, TypeError, "flip"),
        ({"frames": 10_000, "size": 224}, ValueError, "at most 1,073,741,824 bytes"),
    ],
)
def test_decode_video_invalid_argument_raises_at_build_time(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        st.decode_video(**{"frames": 8} | arguments)


def test_decode_video_path_bytes_or_record_is_detected(tmp_path):
    content = encode_video(make_frames(2))
    path = tmp_path / "a.mp4"
    path.write_bytes(content)
    for value in (
        path,
        str(path),
        content,
        {"bytes": content, "path": None},
        {"bytes": None, "path": str(path)},
    ):
        sample = decode_sample({"label": 3, "content": value})
        assert sample["label"] == 3
        np.testing.assert_array_equal(sample["content"], decode_sequentially(content))


@pytest.mark.parametrize("container_format", FORMATS)
def test_decode_video_truncated_file_raises_with_path(tmp_path, container_format):
    path = tmp_path / "video"
    content = encode_with_leading_header(path, container_format)
    assert_refused(path, b"", "empty")
    for length in range(3, len(content), len(content) // 12):
        assert_refused(path, content[:length], "(truncated|damaged|no video track)", frames=1, stride=1)


@pytest.mark.parametrize("container_format", FORMATS)
def test_decode_video_erased_packet_raises_with_path(tmp_path, container_format):
    content = encode_video(make_frames(36), container_format, FORMATS[container_format])
    with av.open(io.BytesIO(content)) as container:
        ranges = [(packet.pos - 8, packet.pos + packet.size) for packet in container.demux() if packet.size]
    for start, stop in ranges[1::5]:
        damaged = content[:start] + bytes(stop - start) + content[stop:]
        assert_refused(tmp_path / "video", damaged, "damaged", frames=36)


def test_decode_video_damaged_reference_is_not_concealed(tmp_path):
    content = encode_video(make_frames(12))
    with av.open(io.BytesIO(content)) as container:
        keyframe = next(container.demux())
    stop = keyframe.pos + keyframe.size
    assert_refused(
        tmp_path / "video", content[: stop - 100] + bytes(100) + content[stop:], "damaged", frames=1
    )


def test_decode_video_frame_that_differs_from_its_hash_raises(tmp_path):
    encoder_options = {"x265-params": "hash=1:info=0:log-level=none:pools=none"}
    content = bytearray(encode_video(make_frames(1), codec="libx265", **encoder_options))
    with av.open(io.BytesIO(content)) as container:
        keyframe = next(container.demux())
    content[keyframe.pos + keyframe.size - 4] ^= 1  # the frame's MD5 ends the packet
    assert_refused(tmp_path / "video", content, "damaged", frames=1)


def test_decode_video_invalid_sample_size_raises_with_path(tmp_path):
    content = bytearray(encode_video(make_frames(24)))
    struct.pack_into(">I", content, content.rindex(b"stsz") + 16 + 4 * 12, 0x7FFFFFFF)
    assert_refused(tmp_path / "video", content, "damaged")


def test_decode_video_damaged_fragment_header_raises_with_path(tmp_path):
    content = encode_video(make_frames(36), muxer_options={"movflags": "frag_keyframe+empty_moov"})
    offset = content.rindex(b"trun") - 4
    assert_refused(tmp_path / "video", content[:offset], "truncated")
    assert_refused(tmp_path / "video", content[:offset] + bytes(8) + content[offset + 8 :], "damaged")


def test_decode_video_partial_transport_packet_raises_with_path(tmp_path):
    assert_refused(tmp_path / "video", encode_video(make_frames(24), "mpegts")[:-200], "truncated")


def test_decode_video_audio_file_raises_with_path(tmp_path):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_refused(tmp_path / "audio.mp4", file.getvalue(), "no video track")


def test_decode_video_long_video_raises_with_path(tmp_path):
    content = encode_video(make_frames(2), "matroska", timestamps=[0, 7 * 3600 * 25])
    assert_refused(tmp_path / "video", content, "at most 21,600 seconds")


def set_sample_count(content, sample_count):
    """Return an MP4 file whose header declares `sample_count` packets of one byte."""
    content = bytearray(content)
    struct.pack_into(">II", content, content.rindex(b"stsz") + 8, 1, sample_count)
    struct.pack_into(">II", content, content.rindex(b"stts") + 12, sample_count, 1)
    struct.pack_into(">I", content, content.rindex(b"stsc") + 16, sample_count)
    return content


def test_decode_video_oversized_files_are_refused_in_little_memory(tmp_path):
    content = encode_video(make_frames(2), bf="0")
    (tmp_path / "clip").write_bytes(content)
    (tmp_path / "frames").write_bytes(set_sample_count(content, 1_000_001))
    (tmp_path / "index").write_bytes(set_sample_count(content, 100_000_000))
    large = bytearray(encode_video(make_frames(1), "avi", "libvpx"))
    struct.pack_into("<II", large, large.index(b"strf") + 12, 16_000, 16_000)
    struct.pack_into("<HH", large, large.index(b"\x9d\x01\x2a") + 3, 16_000, 16_000)
    (tmp_path / "pixels").write_bytes(large)
    script = """
import resource, sys
import stages as st
from pipeline import Loader, StageError

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
for path in sys.argv[1:]:
    try:
        list(Loader(st.source([path]) | st.decode_video(200_000, executor="inline")))
    except StageError as error:
        print(repr(str(error)))
"""
    names = ["clip", "frames", "pixels", "index"]
    clip, frames, pixels, index = run_python(
        "-c", script, *(str(tmp_path / name) for name in names)
    ).splitlines()
    assert "at most 1,073,741,824 bytes" in clip
    assert "at most 1,000,000 frames" in frames
    assert "35,651,584 pixels" in pixels
    assert str(tmp_path / "index") in index
