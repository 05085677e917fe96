"""Runs examples/speech_features.py."""

import re

import numpy as np
import pytest

from examples import speech_features
from tests.support.scripts import run_python


@pytest.mark.slow
def test_speech_features_example_pads_batches_to_their_longest_clip():
    batches = re.findall(r"features \(8, (\d+), 80\), lengths \[(.*)\]", run_python(speech_features.__file__))
    all_lengths = []
    for frame_count, text in batches:
        lengths = [int(length) for length in text.split(",")]
        assert int(frame_count) == max(lengths)
        all_lengths += lengths
    assert sorted(all_lengths) == list(range(51, 202, 10))


def test_compute_log_mel_tone_peaks_in_its_band():
    tone = np.sin(2 * np.pi * 1000 * np.arange(8000, dtype=np.float32) / 16_000)
    features = speech_features.compute_log_mel(tone)["features"]
    assert features.dtype == np.float32
    # 1 kHz is 1000 mel, and band centers are 35.06 mel apart.
    assert set(features.argmax(axis=1).tolist()) <= {27, 28}
