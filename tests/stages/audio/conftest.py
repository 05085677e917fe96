import functools

import pytest

from tests.support.audio import encode_with_av, encode_with_soundfile, make_signal

# The noise substitution of AAC draws from a generator whose state depends on where decoding started.
_AAC_OPTIONS = {"aac_pns": "0", "aac_coder": "fast"}


@pytest.fixture(scope="session")
def get_content(tmp_path_factory):
    """Return a function from a file name to the file's content: `make_signal(3, 48_000)` in that format."""
    directory = tmp_path_factory.mktemp("audio")
    signal = make_signal(3, 48_000)

    def use_soundfile(*arguments, **options):
        return lambda path: encode_with_soundfile(signal, 48_000, *arguments, **options)

    def use_av(codec, **options):
        return lambda path: encode_with_av(path, signal, 48_000, codec, **options)

    encoders = {
        "pcm.wav": use_soundfile("WAV"),
        "rf64.wav": use_soundfile("RF64", "FLOAT"),
        "lossless.flac": use_soundfile("FLAC"),
        "vorbis.ogg": use_soundfile("OGG"),
        "opus.ogg": use_soundfile("OGG", "OPUS"),
        "variable.mp3": use_soundfile("MP3", bitrate_mode="VARIABLE", compression_level=0.3),
        "constant.mp3": use_av("libmp3lame", codec_options={"b": "64k"}),
        "untagged.mp3": use_av("libmp3lame", codec_options={"b": "128k", "abr": "1"}, write_xing="0"),
        "aac.m4a": use_av("aac", codec_options=_AAC_OPTIONS),
        "faststart.m4a": use_av("aac", codec_options=_AAC_OPTIONS, movflags="faststart"),
        "fragmented.m4a": use_av(
            "aac", codec_options=_AAC_OPTIONS, movflags="empty_moov+delay_moov", frag_duration="500000"
        ),
        "noise.m4a": use_av("aac", codec_options={"b": "48k", "aac_coder": "fast"}),
        "alac.m4a": use_av("alac"),
        "ac3.mp4": use_av("ac3"),
        "mp2.ts": use_av("mp2"),
        "video.mp4": use_av("aac", codec_options=_AAC_OPTIONS, has_video=True),
        "video.mkv": use_av("flac", has_video=True),
        "opus.webm": use_av("libopus", codec_options={"compression_level": "0"}),
    }
    return functools.cache(lambda name: encoders[name](directory / name))
