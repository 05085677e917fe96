"""`decode_audio` on valid files."""

import io

import av
import numpy as np
import pytest
import soundfile
import soxr

import stages as st
from pipeline import Loader
from stages.audio import container_reader
from stages.audio.decoder import decode_file
from stages.audio.settings import AudioSettings
from tests.support.audio import encode_wav, encode_with_av, encode_with_soundfile, make_signal

LOSSLESS_NAMES = ["pcm.wav", "rf64.wav", "lossless.flac", "alac.m4a", "video.mkv"]
LOSSY_NAMES = ["vorbis.ogg", "opus.ogg", "variable.mp3", "constant.mp3", "aac.m4a", "video.mp4", "opus.webm"]


def decode_samples(samples, *arguments, seed=0, **options):
    pipeline = st.source(samples) | st.decode_audio(*arguments, executor="inline", **options)
    with Loader(pipeline, seed=seed) as loader:
        return list(loader)


def decode_excerpt(content, sample_rate, start, length, clip_length):
    """Decode with the seed that selects `start`."""
    seed = (2 * start + 1 << 63) // (clip_length - length + 1)
    return decode_file(content, AudioSettings(sample_rate, False, length / sample_rate, "random"), seed)


def assert_excerpts_match_full_decode(content, sample_rate):
    [full] = decode_samples([content], sample_rate, mono=False)
    length = sample_rate // 10
    last_start = len(full) - length
    for start in (1, *range(length + 7, last_start, last_start // 4), last_start):
        excerpt = decode_excerpt(content, sample_rate, start, length, len(full))
        np.testing.assert_allclose(excerpt, full[start : start + length], rtol=0, atol=1e-5)


def compute_rms(samples):
    return np.sqrt(np.mean(samples**2))


@pytest.mark.parametrize("name", LOSSLESS_NAMES + LOSSY_NAMES)
def test_decode_audio_whole_file_matches_signal_without_encoder_delay(get_content, tmp_path, name):
    path = tmp_path / "no-extension"
    path.write_bytes(get_content(name))
    from_path, from_bytes = decode_samples([path, get_content(name)], mono=False)
    signal = make_signal(3, 48_000)
    assert from_path.dtype == np.float32
    assert from_path.shape == signal.shape
    np.testing.assert_array_equal(from_path, from_bytes)
    # The first half second has no noise, which lossy codecs don't preserve.
    assert compute_rms((from_path - signal)[2000:20_000]) < 0.03
    if name in LOSSLESS_NAMES:
        np.testing.assert_allclose(from_path, signal, atol=1e-4)


@pytest.mark.parametrize("name", [*LOSSLESS_NAMES, *LOSSY_NAMES, "untagged.mp3", "fragmented.m4a", "ac3.mp4"])
def test_decode_audio_excerpt_matches_full_decode(get_content, name):
    assert_excerpts_match_full_decode(get_content(name), 22_050)


@pytest.mark.parametrize(
    ("input_rate", "output_rate"), [(44_100, 16_000), (8000, 48_000), (44_100, 16_001), (8000, 8000)]
)
def test_decode_audio_any_rate_ratio_matches_soxr(input_rate, output_rate):
    signal = make_signal(1.5001, input_rate)
    content = encode_with_soundfile(signal, input_rate, "WAV", "FLOAT")
    [audio] = decode_samples([content], output_rate)
    np.testing.assert_allclose(audio, soxr.resample(signal.mean(axis=1), input_rate, output_rate), atol=1e-5)
    assert_excerpts_match_full_decode(content, output_rate)


@pytest.mark.parametrize("name", ["variable.mp3", "constant.mp3", "untagged.mp3", "aac.m4a"])
def test_decode_audio_lossy_file_matches_ffmpeg(get_content, name):
    with av.open(io.BytesIO(get_content(name))) as container:
        expected = np.concatenate([frame.to_ndarray().T for frame in container.decode(audio=0)])
    [audio] = decode_samples([get_content(name)], mono=False)
    np.testing.assert_allclose(audio, expected, atol=1e-6)


@pytest.mark.parametrize(("sample_rate", "bit_rate"), [(24_000, "8k"), (8000, "16k"), (44_100, "32k")])
def test_decode_audio_mp3_with_long_bit_reservoir_matches_full_decode(tmp_path, sample_rate, bit_rate):
    signal = make_signal(3, sample_rate)
    signal[: len(signal) // 3] = 0  # fills the reservoir
    content = encode_with_av(tmp_path / "a.mp3", signal, sample_rate, "libmp3lame", False, {"b": bit_rate})
    assert_excerpts_match_full_decode(content, sample_rate)


def test_decode_audio_aac_with_noise_substitution_has_same_position_and_level(get_content):
    content = get_content("noise.m4a")
    [full] = decode_samples([content], mono=False)
    excerpt = decode_excerpt(content, 48_000, 60_001, 48_000, len(full))
    expected = full[60_001:108_001]
    assert compute_rms(excerpt - expected) < 0.15 * compute_rms(expected)
    assert compute_rms(excerpt) == pytest.approx(compute_rms(expected), rel=0.01)


def test_decode_audio_long_unseekable_track_matches_full_decode(get_content, monkeypatch):
    [expected] = decode_samples([get_content("video.mkv")], mono=False)
    monkeypatch.setattr(container_reader, "_MAX_RETAINED_VALUES", 10_000)
    excerpt = decode_excerpt(get_content("video.mkv"), 48_000, 70_000, 4800, len(expected))
    np.testing.assert_array_equal(excerpt, expected[70_000:74_800])


def test_decode_audio_whole_m4a_is_not_reopened(get_content, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container_reader, "_MAX_RETAINED_VALUES", 0)
        [expected] = decode_samples([get_content("aac.m4a")])
    monkeypatch.delattr(container_reader, "open_container")
    np.testing.assert_array_equal(decode_samples([get_content("aac.m4a")])[0], expected)


@pytest.mark.parametrize("name", ["pcm.wav", "lossless.flac", "alac.m4a"])
def test_decode_audio_excerpt_does_not_decode_other_parts(get_content, name):
    content = bytearray(get_content(name))
    content[len(content) // 2 : len(content) // 2 + 20_000] = b"\xff" * 20_000
    actual, expected = decode_samples([content, get_content(name)], duration=0.2)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("channel_count", [1, 6, 8])
def test_decode_audio_mono_averages_channels(tmp_path, channel_count):
    content = encode_with_av(tmp_path / "a.m4a", make_signal(0.2, 8000, channel_count), 8000, "aac")
    [channels] = decode_samples([content], mono=False)
    assert channels.shape == (1600, channel_count)
    np.testing.assert_allclose(decode_samples([content])[0], channels.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("crop", ["start", "random"])
def test_decode_audio_short_clip_is_padded_with_zeros(crop):
    clips = [encode_wav(np.full(length, 2**14, np.int16)) for length in (100, 4000, 9000)]
    [batch] = Loader(
        st.source(clips) | st.decode_audio(duration=0.5, crop=crop, executor="inline") | st.batch(3)
    )
    expected = np.full((3, 4000), 0.5)
    expected[0, 100:] = 0
    np.testing.assert_array_equal(batch, expected)


def test_decode_audio_random_crop_covers_all_offsets_and_follows_seed():
    clips = [encode_wav(np.arange(11, dtype=np.int16))] * 60

    def draw_offsets(seed):
        return [audio[0] * 2**15 for audio in decode_samples(clips, duration=0.001, crop="random", seed=seed)]

    assert set(draw_offsets(0)) == {0, 1, 2, 3}
    assert draw_offsets(0) == draw_offsets(0) != draw_offsets(1)


def test_decode_audio_without_field_detects_audio(get_content):
    content = get_content("lossless.flac")
    samples = [
        {"audio": {"bytes": content, "path": "a.flac"}, "text": "a"},
        {"flac": content, "text": "a"},
        {"payload": content, "text": "a"},
        (content, "a"),
    ]
    for sample in decode_samples(samples, duration=0.01):
        audio, text = sample.values() if isinstance(sample, dict) else sample
        assert audio.shape == (480,)
        assert text == "a"


@pytest.mark.parametrize("name", ["constant.mp3", "untagged.mp3", "vorbis.ogg"])
def test_decode_audio_concatenated_files_returns_both(get_content, name):
    second = get_content(name)
    if name == "vorbis.ogg":
        second = encode_with_soundfile(make_signal(3, 48_000), 48_000, "OGG")  # has another serial number
    [audio] = decode_samples([get_content(name) + second])
    assert len(audio) / 48_000 == pytest.approx(6, abs=0.15)


@pytest.mark.parametrize("trailer", [b"TAG".ljust(128), b"APETAGEX".ljust(64), bytes(100)])
def test_decode_audio_mp3_with_trailer_ignores_it(get_content, trailer):
    content = get_content("variable.mp3")
    np.testing.assert_array_equal(*decode_samples([content + trailer, content]))


def test_decode_audio_wav_with_unknown_size_or_trailing_chunk_returns_all_samples():
    content = encode_wav(np.arange(1000, dtype=np.int16))
    streamed = content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:]
    for audio in decode_samples([streamed, content + b"LIST\4\0\0\0INFO"]):
        np.testing.assert_array_equal(audio * 2**15, np.arange(1000))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "ULAW", "IMA_ADPCM", "GSM610"])
def test_decode_audio_wav_subtype_matches_soundfile(subtype):
    content = encode_with_soundfile(make_signal(1.001, 8000, 1), 8000, "WAV", subtype)
    expected, _ = soundfile.read(io.BytesIO(content), dtype="float32", frames=10_000)
    np.testing.assert_array_equal(decode_samples([content])[0], expected)
    assert_excerpts_match_full_decode(content, 8000)


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({"sample_rate": 16}, ValueError),
        ({"sample_rate": 10**6}, ValueError),
        ({"sample_rate": 16e3}, TypeError),
        ({"mono": 1}, TypeError),
        ({"duration": 1e-9}, ValueError),
        ({"duration": float("inf")}, ValueError),
        ({"duration": 80_000, "sample_rate": 16_000}, ValueError),
        ({"duration": "5"}, TypeError),
        ({"crop": "center"}, ValueError),
        ({"crop": "random"}, ValueError),
    ],
)
def test_decode_audio_invalid_argument_raises_at_build_time(arguments, error_type):
    with pytest.raises(error_type, match=next(iter(arguments))):
        st.decode_audio(**arguments)
