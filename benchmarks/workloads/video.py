import random
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.outputs import Check
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads.jpeg import SAME_LABELS, is_within_pixel_tolerance

PYAV = "torch + PyAV + torchvision"
TORCHCODEC = "torch + torchcodec"
BATCH_SIZE = 4
VIDEO_COUNT = 2
VIDEO_FRAME_COUNT = 300
CLIP_FRAME_COUNT = 8
STRIDE_FRAMES = 4
SPAN_FRAMES = (CLIP_FRAME_COUNT - 1) * STRIDE_FRAMES + 1


def prepare_inputs():
    from examples.video_clips import write_synthetic_video

    for index in range(VIDEO_COUNT):
        write_synthetic_video(
            Path(f"{index}.mp4"), "left", VIDEO_FRAME_COUNT, height=360, width=640, seed=index
        )


def list_videos(sample_count):
    return [(str(Path(f"{index % VIDEO_COUNT}.mp4").absolute()), index) for index in range(sample_count)]


workload = Workload(
    "Synthetic 360p H.264 videos of 10 s with x264's default settings, a random clip of 8 frames with a stride of 4, "
    "a random resized crop to 224 (antialiased) and a flip, in uint8 batches of 4. Each peer seeks to the keyframe "
    "and uses one decoder thread.",
    sample_count=64,
    prepare_inputs=prepare_inputs,
    checks=[
        replace(SAME_LABELS, sample_count=8),
        Check(
            "the same center clips within a mean pixel difference of 2",
            lambda clips, _: clips.copy(),
            is_within_pixel_tolerance,
            sample_count=4,
            arguments={"train": False},
        ),
    ],
    targets=[expect_speedup(1.5, PYAV), expect_speedup(1)],
)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    options = {"clip": "random", "crop": "random", "flip": True} if train else {"crop": "center"}
    decode = st.decode_video(CLIP_FRAME_COUNT, STRIDE_FRAMES, size=224, **options)
    return st.source(list_videos(sample_count)) | decode | st.batch(BATCH_SIZE)


class ClipDataset:
    """`load_clip(path, choose_start)` returns a tensor of shape (frames, 3, H, W)."""

    def __init__(self, sample_count, train, load_clip):
        from torchvision.transforms import v2

        self.videos = list_videos(sample_count)
        self.train = train
        self.load_clip = load_clip
        if train:
            self.transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        else:
            self.transform = v2.Compose([v2.Resize(224), v2.CenterCrop(224)])

    def __len__(self):
        return len(self.videos)

    def __getitem__(self, index):
        path, label = self.videos[index]
        return self.transform(self.load_clip(path, self.choose_start)).permute(0, 2, 3, 1), label

    def choose_start(self, frame_count):
        max_start = frame_count - SPAN_FRAMES
        return random.randint(0, max_start) if self.train else max_start // 2


def load_pyav_clip(path, choose_start):
    import av
    import torch

    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1
        frame_duration = stream.duration // stream.frames
        start = choose_start(stream.frames)
        timestamps = [index * frame_duration for index in range(start, start + SPAN_FRAMES, STRIDE_FRAMES)]
        container.seek(timestamps[0], stream=stream)
        reformatter = av.video.reformatter.VideoReformatter()
        frames = []
        for frame in container.decode(stream):
            if frame.pts in timestamps:
                frames.append(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
            if len(frames) == CLIP_FRAME_COUNT:
                break
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def load_torchcodec_clip(path, choose_start):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    start = choose_start(len(decoder))
    return decoder.get_frames_in_range(start, start + SPAN_FRAMES, STRIDE_FRAMES).data


@workload.register_contender(PYAV, candidates=TORCH_CANDIDATES)
def build_pyav(sample_count, workers, train=True):
    return make_torch_epoch(ClipDataset(sample_count, train, load_pyav_clip), workers, batch_size=BATCH_SIZE)


def build_torchcodec(sample_count, workers, train=True):
    return make_torch_epoch(
        ClipDataset(sample_count, train, load_torchcodec_clip), workers, batch_size=BATCH_SIZE
    )


if find_library("avcodec"):
    workload.register_contender(TORCHCODEC, candidates=TORCH_CANDIDATES)(build_torchcodec)
else:
    workload.description += " torchcodec is left out, because it needs a system FFmpeg and none was found."
