"""The choice of a clip's frames, and the limit on its size."""

from dataclasses import dataclass

import numpy as np

from stages.image.geometry import Size

MAX_CLIP_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class ClipOptions:
    """The arguments of `decode_video` that select frames."""

    frames: int
    stride: int | None
    clip: str

    def choose_indices(self, frame_count: int, seed: int) -> list[int]:
        """Return the ascending indices of the clip's frames in a video of `frame_count` frames."""
        last_index = frame_count - 1
        if self.stride is None and 1 < self.frames <= frame_count:
            return [round(step * last_index / (self.frames - 1)) for step in range(self.frames)]
        stride = self.stride or 1
        max_start = max(last_index - (self.frames - 1) * stride, 0)
        start = max_start // 2
        if self.clip == "random":
            start = int(np.random.default_rng(seed).integers(max_start + 1))
        return [min(start + step * stride, last_index) for step in range(self.frames)]

    def validate_clip_size(self, size: Size) -> None:
        """Raise ValueError if a clip whose frames have `size` exceeds `MAX_CLIP_BYTES`."""
        height, width = size
        if self.frames * height * width * 3 > MAX_CLIP_BYTES:
            raise ValueError(
                f"expected a clip of at most {MAX_CLIP_BYTES:,} bytes, got frames={self.frames} with "
                f"height={height} and width={width}: pass a smaller frames or size"
            )
