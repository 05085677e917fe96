"""A histogram of durations, whose size does not depend on their number."""

from bisect import bisect_left
from itertools import accumulate
from math import exp2, log2

_MIN_SECONDS = 1e-6
_BUCKETS_PER_DOUBLING = 8  # the middle of a bucket is within 4.5% of each duration in it
_DOUBLING_COUNT = 32  # up to 71 minutes
_LAST_BUCKET = _BUCKETS_PER_DOUBLING * _DOUBLING_COUNT


class DurationHistogram:
    """Counts durations in logarithmic buckets. One thread records them, and any thread may read.

    Bucket 0 counts durations under `_MIN_SECONDS`, and the last bucket has no upper limit.
    """

    __slots__ = ("_counts",)

    def __init__(self) -> None:
        self._counts = [0] * (_LAST_BUCKET + 1)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def record(self, seconds: float) -> None:
        bucket = 0
        if seconds >= _MIN_SECONDS:
            bucket = min(1 + int(log2(seconds / _MIN_SECONDS) * _BUCKETS_PER_DOUBLING), _LAST_BUCKET)
        self._counts[bucket] += 1

    def get_percentile(self, percent: int, min_count: int = 0) -> float | None:
        """Return the seconds that `percent`% of the durations do not exceed, or None if there are none.

        If fewer than `min_count` durations were recorded, the missing ones count as 0.
        """
        counts = self._counts.copy()
        counts[0] += max(min_count - sum(counts), 0)
        cumulative_counts = list(accumulate(counts))
        if not cumulative_counts[-1]:
            return None
        bucket = bisect_left(cumulative_counts, cumulative_counts[-1] * percent / 100)
        if bucket == 0:
            return 0.0
        return _MIN_SECONDS * exp2((bucket - 0.5) / _BUCKETS_PER_DOUBLING)
