"""Synthetic audio files."""

import io
import wave

import numpy as np


def encode_wav(samples, sample_rate=8000):
    """Return a WAV file of the int16 array `samples`, of shape (T,) or (T, channels)."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples[0].size, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def make_signal(seconds, sample_rate, channel_count=2):
    """Return a chirp for each channel, with bursts of noise that vary an encoder's bit rate."""
    time = np.arange(round(seconds * sample_rate))[:, None] / sample_rate
    chirps = np.sin(2 * np.pi * time * (200 + 70 * np.arange(channel_count) + 100 * time))
    noise = np.random.default_rng(0).uniform(-1, 1, chirps.shape) * (time % 0.7 > 0.5)
    return (0.4 * chirps + 0.1 * noise).astype(np.float32)


def encode_with_soundfile(samples, sample_rate, format, subtype=None, **options):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, subtype, format=format, **options)
    return file.getvalue()


def encode_with_av(path, samples, sample_rate, codec, has_video=False, codec_options=None, **muxer_options):
    """Write `path` and return its content. With `samples=None`, the file has no audio track."""
    import av

    with av.open(path, "w", container_options=muxer_options) as container:
        streams_and_frames = []
        if has_video:
            stream = container.add_stream("mpeg4", rate=2, width=32, height=32)
            image = np.zeros((32, 32, 3), np.uint8)
            streams_and_frames.append((stream, [av.VideoFrame.from_ndarray(image) for _ in range(8)]))
        if samples is not None:
            layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[samples.shape[1]]
            stream = container.add_stream(codec, sample_rate, codec_options, layout=layout)
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.sample_rate = sample_rate
            frame.pts = 0
            streams_and_frames.append((stream, [frame]))
        for stream, frames in streams_and_frames:
            for frame in (*frames, None):
                container.mux(stream.encode(frame))
    return path.read_bytes()
