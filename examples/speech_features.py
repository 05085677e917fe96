"""Log-mel features for speech recognition: python examples/speech_features.py [DIRECTORY]

FLAC files are decoded, resampled and converted to features in worker processes, and then padded into batches with their
lengths. Without a directory, the example writes synthetic clips.
"""

import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import stages as st
from pipeline import Loader, Pipeline

SAMPLE_RATE_HZ = 16_000
WINDOW_SAMPLES = 400  # 25 ms
HOP_SAMPLES = 160  # 10 ms
MEL_BAND_COUNT = 80


@cache
def make_mel_filters() -> np.ndarray:
    """Return triangular filters, evenly spaced on the HTK mel scale, of shape (frequencies, bands)."""
    max_mel = np.log1p(SAMPLE_RATE_HZ / 2 / 700)
    edges_hz = 700 * np.expm1(np.linspace(0, max_mel, MEL_BAND_COUNT + 2))
    frequencies_hz = np.fft.rfftfreq(WINDOW_SAMPLES, 1 / SAMPLE_RATE_HZ)
    filters = [np.interp(frequencies_hz, edges, [0, 1, 0]) for edges in sliding_window_view(edges_hz, 3)]
    return np.stack(filters, axis=1, dtype=np.float32)


def compute_log_mel(audio: np.ndarray) -> dict[str, np.ndarray]:
    """Return features of shape (frames, bands), with one frame centered on every `HOP_SAMPLES` samples."""
    frames = sliding_window_view(np.pad(audio, WINDOW_SAMPLES // 2), WINDOW_SAMPLES)[::HOP_SAMPLES]
    window = np.hanning(WINDOW_SAMPLES).astype(np.float32)
    power = np.abs(np.fft.rfft(frames * window)) ** 2
    return {"features": np.log(power @ make_mel_filters() + 1e-10)}


def build_pipeline(directory: str | Path) -> Pipeline:
    return (
        st.files(f"{directory}/**/*.flac")
        | st.shuffle()
        | st.decode_audio(SAMPLE_RATE_HZ)
        | st.map(compute_log_mel, executor="process")
        | st.batch(8, pad=0, lengths=True)
    )


def write_synthetic_clips(directory: str | Path) -> None:
    """Write 16 tones of 0.5 to 2 s at 44.1 kHz."""
    for index in range(16):
        time = np.arange(4410 * (5 + index)) / 44_100
        soundfile.write(f"{directory}/{index}.flac", 0.5 * np.sin(2 * np.pi * 1000 * time), 44_100)


def main(directory: str) -> None:
    with Loader(build_pipeline(directory), seed=0) as loader:
        for batch in loader:
            # Your training step goes here. Frames from "features_lengths" onwards are padding.
            print(f"features {batch['features'].shape}, lengths {batch['features_lengths'].tolist()}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_synthetic_clips(temporary_directory)
            main(temporary_directory)
