"""The interface of the readers of each audio format."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

type Samples = NDArray[np.float32]


class AudioReader(Protocol):
    sample_rate: int
    channel_count: int
    sample_count: int  # for each channel, without the encoder's delay and padding

    def read_samples(self, start: int, stop: int) -> Samples:
        """Return an array of shape `(stop - start, channel_count)`, or a shorter one if the data ends early."""
