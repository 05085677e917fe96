from pathlib import Path

import numpy as np

from benchmarks.outputs import Check
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

WHOLE_FILE = "torch + soundfile + torchaudio"
EXCERPT = "the same, reading only the excerpt"
BATCH_SIZE = 16
FILE_COUNT = 16
CLIP_SECONDS = 30
EXCERPT_SECONDS = 5
INPUT_RATE_HZ = 44_100
OUTPUT_RATE_HZ = 16_000


def prepare_inputs():
    import soundfile

    Path("clips").mkdir()
    rng = np.random.default_rng(0)
    times = np.arange(CLIP_SECONDS * INPUT_RATE_HZ)[:, None] / INPUT_RATE_HZ
    for index in range(FILE_COUNT):
        tones = 0.4 * np.sin(2 * np.pi * times * (rng.uniform(100, 1000, 2) + 20 * times))
        # The noise gives the compression ratio of music, about 0.6.
        soundfile.write(f"clips/{index}.flac", tones + rng.normal(0, 0.003, tones.shape), INPUT_RATE_HZ)


def list_clips(sample_count):
    return [str(Path(f"clips/{index % FILE_COUNT}.flac").absolute()) for index in range(sample_count)]


def is_within_sample_tolerance(actual, expected):
    return np.abs(np.subtract(actual, expected)).mean() <= 1e-3


workload = Workload(
    f"Synthetic stereo FLAC files of {CLIP_SECONDS} s at 44.1 kHz, shuffled, a random {EXCERPT_SECONDS} s as mono at "
    f"16 kHz, in float32 batches of {BATCH_SIZE}.",
    sample_count=256,
    prepare_inputs=prepare_inputs,
    checks=[
        Check(
            "the same first excerpts within a mean difference of 0.001",
            lambda audio: audio.copy(),
            is_within_sample_tolerance,
            sample_count=BATCH_SIZE,
            arguments={"train": False},
        )
    ],
    targets=[expect_speedup(2, WHOLE_FILE)],
)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    clips = st.source(list_clips(sample_count))
    if not train:
        return clips | st.decode_audio(OUTPUT_RATE_HZ, duration=EXCERPT_SECONDS) | st.batch(BATCH_SIZE)
    decode = st.decode_audio(OUTPUT_RATE_HZ, duration=EXCERPT_SECONDS, crop="random")
    return clips | st.shuffle() | decode | st.batch(BATCH_SIZE)


def make_torch_audio_epoch(sample_count, workers, train, read_excerpt):
    import torch
    from torchaudio.transforms import Resample

    paths = list_clips(sample_count)
    resample = Resample(INPUT_RATE_HZ, OUTPUT_RATE_HZ)
    length = EXCERPT_SECONDS * INPUT_RATE_HZ

    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return sample_count

        def __getitem__(self, index):
            start = 0
            if train:
                start = int(torch.randint(CLIP_SECONDS * INPUT_RATE_HZ - length + 1, ()))
            # Only the excerpt is mixed and resampled, which is the cheapest order.
            left, right = torch.from_numpy(read_excerpt(paths[index], start, start + length)).T
            return resample((left + right) / 2)

    return make_torch_epoch(Clips(), workers, batch_size=BATCH_SIZE, shuffle=train)


@workload.register_contender(WHOLE_FILE, candidates=TORCH_CANDIDATES)
def build_torch_whole_file(sample_count, workers, train=True):
    import soundfile

    def read_excerpt(path, start, stop):
        return soundfile.read(path, dtype="float32")[0][start:stop]

    return make_torch_audio_epoch(sample_count, workers, train, read_excerpt)


@workload.register_contender(EXCERPT, candidates=TORCH_CANDIDATES)
def build_torch_excerpt(sample_count, workers, train=True):
    import soundfile

    def read_excerpt(path, start, stop):
        return soundfile.read(path, start=start, stop=stop, dtype="float32")[0]

    return make_torch_audio_epoch(sample_count, workers, train, read_excerpt)
