"""`decode_audio` on truncated, damaged and oversized files, and on files that refer to others."""

import os
import select
import socket
import struct
import tracemalloc

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from stages.audio.decoder import decode_file
from stages.audio.settings import AudioSettings
from tests.support.audio import encode_wav, encode_with_av

NAMES = [
    *("pcm.wav", "rf64.wav", "lossless.flac", "vorbis.ogg", "opus.ogg", "variable.mp3", "constant.mp3"),
    *("aac.m4a", "faststart.m4a", "video.mp4", "video.mkv", "opus.webm"),
]
WHOLE_CLIP = AudioSettings(None, True, None, "start")
FIRST_EXCERPT = AudioSettings(None, True, 0.1, "start")


def assert_stage_error(path, pattern, **arguments):
    pipeline = st.source([path]) | st.decode_audio(executor="inline", **arguments)
    with pytest.raises(StageError, match=pattern) as error_info, Loader(pipeline) as loader:
        list(loader)
    assert str(path) in str(error_info.value)


def replace_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


def set_flac_length(content, sample_count):
    fields = int.from_bytes(content[21:26]) >> 36 << 36
    return replace_bytes(content, 21, (fields | sample_count).to_bytes(5))


@pytest.mark.parametrize("name", NAMES)
def test_decode_audio_truncated_file_raises_wherever_excerpt_is(get_content, tmp_path, name):
    content = get_content(name)
    for size in (0, 3, 30, 100, *range(1000, len(content), len(content) // 4), len(content) - 1):
        with pytest.raises(ValueError, match=r"truncated|empty"):
            decode_file(content[:size], FIRST_EXCERPT, 0)
    path = tmp_path / name
    for size in (0, len(content) // 2):
        path.write_bytes(content[:size])
        assert_stage_error(path, "truncated|empty")


@pytest.mark.parametrize(
    ("name", "marker"),
    [("vorbis.ogg", b"OggS"), ("constant.mp3", b"\xff\xfb\x54"), ("lossless.flac", b"\xff\xf8")],
)
def test_decode_audio_file_truncated_between_frames_raises(get_content, name, marker):
    content = get_content(name)
    with pytest.raises(ValueError, match="truncated"):
        decode_file(content[: content.rindex(marker)], FIRST_EXCERPT, 0)


@pytest.mark.parametrize("name", ["untagged.mp3", "fragmented.m4a", "mp2.ts"])
def test_decode_audio_truncated_file_without_length_raises(get_content, name):
    content = get_content(name)
    with pytest.raises(ValueError, match="truncated"):
        decode_file(content[: len(content) // 2 + 1], FIRST_EXCERPT, 0)


@pytest.mark.parametrize("name", NAMES[2:])
def test_decode_audio_overwritten_middle_raises(get_content, tmp_path, name):
    content = get_content(name)
    path = tmp_path / name
    path.write_bytes(replace_bytes(content, len(content) // 2, np.random.default_rng(0).bytes(3000)))
    assert_stage_error(path, "damaged")


@pytest.mark.parametrize("name", ["lossless.flac", "vorbis.ogg"])
def test_decode_audio_damage_with_checksums_never_changes_excerpt(get_content, name):
    content = get_content(name)
    damaged = replace_bytes(content, len(content) // 2, b"1234")
    settings = AudioSettings(None, True, 0.5, "random")
    error_count = 0
    for seed in range(0, 2**64, 2**61):
        try:
            audio = decode_file(damaged, settings, seed)
        except ValueError:
            error_count += 1
        else:
            np.testing.assert_array_equal(audio, decode_file(content, settings, seed))
    assert error_count


@pytest.mark.parametrize("name", ["pcm.wav", "lossless.flac", "vorbis.ogg", "variable.mp3", "aac.m4a"])
def test_decode_audio_random_header_damage_raises_only_value_error(get_content, name):
    content = get_content(name)
    rng = np.random.default_rng(0)
    header_offset = max(content.find(b"moov"), 0)
    for offset in rng.integers(0, 600 if header_offset else 64, 8).tolist():
        try:
            audio = decode_file(
                replace_bytes(content, header_offset + offset, rng.bytes(2)), FIRST_EXCERPT, 0
            )
        except ValueError:
            continue
        assert audio.dtype == np.float32


@pytest.mark.parametrize("data_size", [0, 1000, 10**9])
def test_decode_audio_wav_with_wrong_length_raises(get_content, tmp_path, data_size):
    path = tmp_path / "a.wav"
    path.write_bytes(replace_bytes(get_content("pcm.wav"), 40, struct.pack("<I", data_size)))
    assert_stage_error(path, "declared end|expected at least")


@pytest.mark.parametrize("count", [0, 50])
@pytest.mark.parametrize("name", ["lossless.flac", "variable.mp3", "aac.m4a"])
def test_decode_audio_declared_length_too_short_returns_all_samples(get_content, name, count):
    content = get_content(name)
    if name == "lossless.flac":
        changed = set_flac_length(content, count * 1000)
    elif name == "variable.mp3":
        changed = replace_bytes(content, content.index(b"Xing") + 8, count.to_bytes(4))
    else:
        changed = replace_bytes(content, content.index(b"mdhd") + 20, (count * 1000).to_bytes(4))
    expected = decode_file(content, WHOLE_CLIP, 0)
    np.testing.assert_allclose(decode_file(changed, WHOLE_CLIP, 0)[: len(expected)], expected, atol=1e-6)


def test_decode_audio_declared_length_too_long_raises(get_content):
    mp3 = get_content("variable.mp3")
    flac = set_flac_length(get_content("lossless.flac"), 144_001)
    for content in (flac, replace_bytes(mp3, mp3.index(b"Xing") + 8, (200).to_bytes(4))):
        with pytest.raises(ValueError, match="truncated"):
            decode_file(content, FIRST_EXCERPT, 0)


def test_decode_audio_video_without_audio_raises(tmp_path):
    encode_with_av(tmp_path / "a.mp4", None, 0, None, has_video=True)
    assert_stage_error(tmp_path / "a.mp4", "no audio track")


def test_decode_audio_wav_without_samples_raises(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_wav(np.zeros(1, np.int16))[:40] + bytes(4))
    assert_stage_error(tmp_path / "a.wav", "no audio samples", duration=1)


def test_decode_audio_fifo_raises_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    assert_stage_error(tmp_path / "a.wav", "not a regular file")


@pytest.mark.parametrize(
    ("sample_rate", "channel_count", "seconds", "arguments", "pattern"),
    [
        (1, 1, 100, {"sample_rate": 48_000}, "sample rate"),
        (10**6, 1, 1, {}, "sample rate"),
        (8000, 65, 1, {}, "65 channels"),
        (1000, 1, 25 * 3600, {"duration": 1}, "duration of"),
        (48_000, 2, 3600, {}, "would take"),
        (1000, 1, 3600, {"sample_rate": 768_000}, "would take"),
    ],
)
def test_decode_audio_past_limit_raises_before_allocating(
    tmp_path, sample_rate, channel_count, seconds, arguments, pattern
):
    path = tmp_path / "sparse.wav"
    data_size = 2 * channel_count * sample_rate * seconds
    header = encode_wav(np.zeros((1, channel_count), np.int16), sample_rate)[:40]
    path.write_bytes(header + struct.pack("<I", data_size))
    os.truncate(path, 44 + data_size)
    tracemalloc.start()
    try:
        assert_stage_error(path, pattern, **arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 << 20


def test_decode_audio_container_past_limit_raises_before_decoding_track(get_content, tmp_path):
    content = get_content("opus.webm")
    duration_offset = content.index(b"\x44\x89\x88") + 3
    (tmp_path / "a.webm").write_bytes(replace_bytes(content, duration_offset, struct.pack(">d", 7200e3)))
    assert_stage_error(tmp_path / "a.webm", "would take")


def make_playlists(target):
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n"
    return {"list.m3u8": hls, "list.mp3": hls, "list.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n"}


def add_data_reference(content, target):
    """Return an M4A file, whose `moov` box must be last, with its samples declared to be at `target`."""
    location = target.encode() + b"\0"
    entry = struct.pack(">I4sI", 12 + len(location), b"url ", 0) + location
    entry_offset = content.index(b"url ", content.rindex(b"dref")) - 4
    content = content[:entry_offset] + entry + content[entry_offset + 12 :]
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        offset = content.rindex(box_type, 0, entry_offset) - 4
        size = int.from_bytes(content[offset : offset + 4]) + len(location)
        content = replace_bytes(content, offset, size.to_bytes(4))
    samples_offset = content.index(b"mdat") + 4
    return replace_bytes(content, samples_offset, bytes(content.rindex(b"moov") - 4 - samples_offset))


@pytest.mark.parametrize("is_remote", [True, False])
def test_decode_audio_reference_to_other_file_is_not_opened(get_content, tmp_path, monkeypatch, is_remote):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target.m4a").write_bytes(get_content("aac.m4a"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        target = "target.m4a"
        if is_remote:
            target = f"http://127.0.0.1:{server.getsockname()[1]}/{target}"
        for name, text in make_playlists(target).items():
            (tmp_path / name).write_text(text)
            assert_stage_error(tmp_path / name, "supported format")
        (tmp_path / "reference.m4a").write_bytes(add_data_reference(get_content("aac.m4a"), target))
        assert_stage_error(tmp_path / "reference.m4a", "damaged")
        pending_connections, _, _ = select.select([server], [], [], 0)
        assert not pending_connections
