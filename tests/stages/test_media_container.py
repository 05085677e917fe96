"""`open_container` reads one file, and never a URL or another file that it refers to."""

import io
import os
import select
import socket
import struct

import av
import numpy as np
import pytest

from stages.media.container import open_container


def encode_video(container_format, codec="mpeg4", pixel_format="yuv420p"):
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=25, width=32, height=32, pix_fmt=pixel_format)
        for level in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), level, np.uint8))))
        container.mux(stream.encode())
    return file.getvalue()


def count_frames(source):
    with open_container(source) as container:
        return len(list(container.decode(video=0)))


def make_playlist(kind, target):
    if kind == "m3u8":
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
    if kind == "ffconcat":
        return f"ffconcat version 1.0\nfile '{target}'\n"
    return (
        '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" profiles="urn:mpeg:dash:profile:isoff-on-demand:2011">'
        f"<Period><AdaptationSet mimeType='video/mp4'><Representation id='0'><BaseURL>{target}</BaseURL>"
        "</Representation></AdaptationSet></Period></MPD>"
    )


def make_box(name, payload):
    return struct.pack(">I4s", len(payload) + 8, name) + payload


def add_data_reference(content, file_name):
    """Return a MOV file whose samples are in the file `file_name` of the same directory."""
    path = f"/directory/{file_name}".encode()
    path += bytes(len(path) % 2)
    record = bytes(10 + 28 + 12 + 64 + 16) + struct.pack(">HH", 1, 1) + bytes(16)
    alias = make_box(b"alis", bytes(4) + record + struct.pack(">HH", 2, len(path)) + path + b"\xff\xff\0\0")
    start = content.rindex(b"dref") + 12
    content = bytearray(content[:start] + alias + content[start + 12 :])
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        offset = content.rindex(name, 0, start) - 4
        struct.pack_into(
            ">I", content, offset, struct.unpack_from(">I", content, offset)[0] + len(alias) - 12
        )
    return bytes(content)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server
        assert not select.select([server], [], [], 0)[0], "the server received a connection"


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "avi"])
def test_open_container_path_or_bytes_decodes_all_frames(tmp_path, container_format):
    path = tmp_path / "concat:a|b %d.png"
    path.write_bytes(encode_video(container_format))
    assert count_frames(path) == count_frames(str(path)) == count_frames(path.read_bytes()) == 3


@pytest.mark.parametrize("kind", ["m3u8", "mpd", "ffconcat"])
def test_open_container_playlist_raises_without_opening_entries(tmp_path, monkeypatch, server, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(encode_video("mpegts", "mpeg2video"))
    for target in ("other.ts", f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"):
        path = tmp_path / f"list.{kind}"
        path.write_text(make_playlist(kind, target))
        for source in (path, path.read_bytes()):
            with pytest.raises(ValueError, match="Playlists"):
                count_frames(source)


def test_open_container_session_description_raises(server):
    port = server.getsockname()[1]
    description = f"v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n"
    with pytest.raises(ValueError, match="supported format"):
        count_frames(description.encode())


def test_open_container_url_is_treated_as_path(server):
    with pytest.raises(FileNotFoundError):
        count_frames(f"http://127.0.0.1:{server.getsockname()[1]}/video.mp4")


def test_open_container_data_reference_reads_no_frames(tmp_path):
    content = encode_video("mov")
    (tmp_path / "other.mov").write_bytes(content)
    path = tmp_path / "reference.mov"
    path.write_bytes(add_data_reference(content, "other.mov"))
    with av.open(path, options={"enable_drefs": "1"}) as container:
        assert len(list(container.decode(video=0))) == 3
    assert count_frames(path) == 0


def test_open_container_sequence_pattern_raises(tmp_path):
    (tmp_path / "1.png").write_bytes(encode_video("image2pipe", "png", "rgb24"))
    path = tmp_path / "%d.png"
    path.write_bytes(b"not an image")
    with pytest.raises(ValueError, match="supported format"):
        count_frames(path)


@pytest.mark.parametrize(("length", "message"), [(0, "empty"), (100, "truncated")])
def test_open_container_incomplete_file_raises(length, message):
    with pytest.raises(ValueError, match=message):
        count_frames(encode_video("mp4")[:length])


def test_open_container_decoder_error_raises_value_error():
    with pytest.raises(ValueError, match="damaged"), open_container(encode_video("mp4")) as container:
        container.streams.video[0].decode(av.Packet(b"not a frame"))


def test_open_container_fifo_raises(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="regular file"):
        count_frames(tmp_path / "fifo")
