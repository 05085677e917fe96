"""`split`: partitioning an indexed pipeline, for example into training and validation sets."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from math import isqrt

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import (
    Bitmap,
    IntArray,
    KeyOrder,
    Length,
    NoRandomAccessError,
    Pipeline,
    PlanContext,
    Signature,
    SourceOp,
    StreamProperties,
    TypePreservingStage,
    count_selectable_samples,
    draw_uniform,
    hash_values,
    iter_block_ranges,
    make_indexed_ops,
    splitmix64,
    validate_int,
    validate_positive,
)
from stages.stage_function import stage_function
from stages.transforms.sampling import RandomAccessOp, format_array, hash_array, validate_one_per_sample

_FRACTION_SUM_TOLERANCE = 1e-6
_HASH_COUNT = 2**64


@stage_function
def split[T](
    pipeline: Pipeline[T], fractions: Sequence[float], seed: int = 0, stratify: ArrayLike | None = None
) -> list[Pipeline[T]]:
    """Partition an indexed pipeline at random into disjoint pipelines, one for each fraction.

    The partition is the same in every epoch and for every loader seed. Each part keeps the input order.

    Args:
        pipeline: An indexed pipeline with a fixed order, so not one that is shuffled or sharded. It may
            start with any file source, whose files are then scanned once for each machine.
        fractions: The non-negative fraction of the samples in each part. They must sum to 1.
        seed: The seed of the partition.
        stratify: The class label of each sample. If set, each part gets its fraction of every class.

    Raises:
        TypeError: `pipeline` is not a pipeline, a fraction is not a number, or `seed` is not an int.
        ValueError: `fractions` are negative or do not sum to 1, `stratify` is not one-dimensional, or
            `pipeline` is not indexed or has no fixed order.

    Example:
        >>> import stages as st
        >>> training, validation = st.split(st.source(range(10)), [0.8, 0.2])
        >>> len(training.peek(10)), len(validation.peek(10))
        (8, 2)
    """
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"split requires a pipeline, such as source(data), not {type(pipeline).__name__}")
    bounds = _compute_bounds(fractions)
    class_indices = None
    if stratify is not None:
        if np.ndim(stratify) != 1:
            raise ValueError(f"stratify must have one label for each sample, not shape {np.shape(stratify)}")
        _, class_indices = np.unique(stratify, return_inverse=True)
    seed = validate_int("seed", seed, None)
    split_ops = [_SplitOp(start, stop, seed, class_indices) for start, stop in pairwise(bounds)]
    try:
        indexed = Pipeline[T](*make_indexed_ops(pipeline.ops, split_ops[0]))
    except NoRandomAccessError:
        return _split_in_source(pipeline, split_ops)
    return [indexed | TypePreservingStage(op) for op in split_ops]


def _split_in_source[T](pipeline: Pipeline[T], split_ops: list[_SplitOp]) -> list[Pipeline[T]]:
    """Return the parts of a pipeline whose source has no random access, but can leave out samples as it reads."""
    sample_count = count_selectable_samples(pipeline.ops)
    if sample_count is None:
        raise ValueError(
            "split has no random access to Parquet or compressed files, so it must directly follow their "
            "source, a map, or a chain of file sources: move it before the other stages"
        )
    source, *later_ops = pipeline.ops
    assert isinstance(source, SourceOp)
    return [
        Pipeline(source.select_samples(op.make_mask(sample_count), op.get_settings()), *later_ops)
        for op in split_ops
    ]


def _compute_bounds(fractions: Sequence[float]) -> list[float]:
    """Validate `fractions`, and return their cumulative sums from exactly 0 to exactly 1."""
    array = np.array([validate_positive("a fraction", fraction, allow_zero=True) for fraction in fractions])
    total = array.sum()
    if abs(total - 1) > _FRACTION_SUM_TOLERANCE:
        raise ValueError(f"fractions must sum to 1, not {total:g}")
    return [0.0, *(array.cumsum() / total).tolist()[:-1], 1.0]


def _round_half_up(value: float) -> int:
    return int(value + 0.5 + 1e-9)  # the epsilon absorbs floating-point error just below a half


def _find_hash_at_rank(rank: int, sample_count: int, seed: int) -> int:
    """Return the threshold that exactly `rank` of the hashes of `range(sample_count)` are below."""
    if rank == 0:
        return 0
    if rank == sample_count:
        return _HASH_COUNT
    # The hashes are uniform, so only those near the expected value are kept. This is at least 8 standard deviations.
    margin = 4 * isqrt(sample_count) + 4
    while True:
        low = max(rank - margin, 0) * _HASH_COUNT // sample_count
        high = (rank + margin) * _HASH_COUNT // sample_count
        lower_count = 0
        candidates = []
        for start, stop in iter_block_ranges(sample_count):
            hashes = splitmix64(np.arange(start, stop), seed)
            lower_count += int(np.count_nonzero(hashes < low))
            candidates.append(hashes[(hashes >= low) & (hashes < high)])
        sorted_hashes = np.sort(np.concatenate(candidates))
        if 0 <= rank - lower_count < len(sorted_hashes):
            return int(sorted_hashes[rank - lower_count])
        margin *= 2


def _make_hash_range_mask(sample_count: int, seed: int, start_rank: int, stop_rank: int) -> Bitmap:
    """Return which samples are in a range of the order by hash, without sorting. No two hashes are equal."""
    low = _find_hash_at_rank(start_rank, sample_count, seed)
    high = _find_hash_at_rank(stop_rank, sample_count, seed)

    def make_block_mask(start: int, stop: int) -> NDArray[np.bool_]:
        hashes = splitmix64(np.arange(start, stop), seed)
        return (hashes >= low) & (hashes < high)

    return Bitmap(sample_count, make_block_mask)


@lru_cache(maxsize=2)  # all epochs, passes and ranks of a training and a validation part share theirs
def _make_hash_range_selector(
    sample_count: int, seed: int, start_rank: int, stop_rank: int
) -> Callable[[IntArray], IntArray]:
    return _make_hash_range_mask(sample_count, seed, start_rank, stop_rank).make_selector()


class _SplitOp(RandomAccessOp):
    """Selects the range from `start_fraction` to `stop_fraction` of a fixed random permutation."""

    kind = "split"

    def __init__(
        self, start_fraction: float, stop_fraction: float, seed: int, class_indices: IntArray | None
    ) -> None:
        self._start_fraction = start_fraction
        self._stop_fraction = stop_fraction
        self._seed = seed
        self._hash_seed = hash_values("split", seed)
        self._class_indices = class_indices

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = super().infer_properties(upstream)
        if upstream.order_varied_by:
            raise ValueError(
                f"the parts would overlap, because {upstream.order_varied_by} changes the order: split before it"
            )
        return properties

    def get_signature(self, context: PlanContext) -> Signature:
        return self.get_settings()

    def get_settings(self) -> Signature:
        class_hash = None
        if self._class_indices is not None:
            class_hash = hash_array(self._class_indices)
        return {
            "from": self._start_fraction,
            "to": self._stop_fraction,
            "seed": self._seed,
            "stratify": class_hash,
        }

    def get_details(self, context: PlanContext) -> Signature:
        if self._class_indices is None:
            return {}
        return {"stratify": f"the classes {format_array(self._class_indices)}"}

    def get_identity(self) -> object:
        return [self._start_fraction, self._stop_fraction, self._seed, self._class_indices]

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        if self._class_indices is not None:
            validate_one_per_sample("labels to stratify by", len(self._class_indices), order.length.local)
        sample_count = order.length.local
        start, stop = self._compute_range(sample_count)

        @cache
        def get_selector() -> Callable[[IntArray], IntArray]:
            if self._class_indices is None:
                return _make_hash_range_selector(sample_count, self._hash_seed, start, stop)
            return self.make_mask(sample_count).make_selector()

        return order.reindex(Length((stop - start,)), lambda positions: get_selector()(positions))

    def make_mask(self, sample_count: int) -> Bitmap:
        """Return for each of `sample_count` samples whether it is in this part."""
        start, stop = self._compute_range(sample_count)
        if self._class_indices is None:
            return _make_hash_range_mask(sample_count, self._hash_seed, start, stop)
        validate_one_per_sample("labels to stratify by", len(self._class_indices), sample_count)
        mask = np.zeros(sample_count, bool)
        mask[self._make_stratified_permutation(self._class_indices)[start:stop]] = True
        return Bitmap(sample_count, lambda first, end: mask[first:end])

    def _compute_range(self, sample_count: int) -> tuple[int, int]:
        start = _round_half_up(self._start_fraction * sample_count)
        return start, _round_half_up(self._stop_fraction * sample_count)

    def _make_stratified_permutation(self, class_indices: IntArray) -> IntArray:
        sample_count = len(class_indices)
        permutation = splitmix64(np.arange(sample_count), self._hash_seed).argsort()
        # Space each class evenly over the permutation, so that any range has its fraction of every class.
        permutation = permutation[class_indices[permutation].argsort(kind="stable")]
        sorted_classes = class_indices[permutation]
        class_sizes = np.bincount(class_indices)
        class_starts = class_sizes.cumsum() - class_sizes
        indices_in_class = np.arange(sample_count) - class_starts[sorted_classes]
        class_offsets = draw_uniform(sorted_classes, hash_values("offset", self._seed))
        quantiles = (indices_in_class + class_offsets) / class_sizes[sorted_classes]
        return permutation[quantiles.argsort(kind="stable")]
