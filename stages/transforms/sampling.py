"""`sample` and `select`: choosing the indices that an indexed pipeline reads."""

from collections.abc import Callable, Iterator
from functools import cache
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import (
    POSITION,
    IntArray,
    KeyOrder,
    Keys,
    Length,
    OrderOp,
    PlanContext,
    Signature,
    StreamProperties,
    Trait,
    TypePreservingStage,
    draw_uniform,
    get_callable_name,
    salt_keys,
    validate_bool,
    validate_int,
    with_positions,
)
from stages.stage_function import stage_function
from stages.transforms.weights import FloatArray, draw_weighted_indices, normalize_weights

_MAX_SHOWN_VALUES = 8


@stage_function
def sample(weights: ArrayLike, n: int | None = None, replace: bool = True) -> TypePreservingStage:
    """Draw `n` samples of an indexed pipeline in each epoch, with probabilities proportional to `weights`.

    Args:
        weights: One finite, non-negative number for each sample. They need not sum to 1.
        n: The number of draws in an epoch. The default is `len(weights)`.
        replace: Allow a sample to be drawn more than once in an epoch.

    Raises:
        TypeError: `weights` are not numbers, `n` is not an int, or `replace` is not a bool.
        ValueError: `weights` are invalid or all zero, `replace` is False and `n` exceeds the number of
            positive weights, or the stage is added to a pipeline that is not indexed.

    Example:
        >>> import stages as st
        >>> (st.source(["a", "b", "c"]) | st.sample([0, 1, 0], n=2)).peek(2)
        ['b', 'b']
    """
    normalized_weights = normalize_weights(weights)
    draw_count = len(normalized_weights) if n is None else validate_int("n", n)
    validate_bool("replace", replace)
    positive_count = np.count_nonzero(normalized_weights)
    if not replace and draw_count > positive_count:
        raise ValueError(
            f"cannot draw n={draw_count} samples without replacement from {positive_count} positive weights: "
            "reduce n, or pass replace=True"
        )
    return TypePreservingStage(_WeightedSampleOp(normalized_weights, draw_count, replace))


@stage_function
def select(indices: ArrayLike | Callable[[int], ArrayLike]) -> TypePreservingStage:
    """Yield the samples of an indexed pipeline at `indices`, in that order.

    Args:
        indices: Non-negative ints, which may repeat, or a function that returns them for an epoch number.

    Raises:
        TypeError: `indices` are not ints.
        ValueError: `indices` are negative or not one-dimensional, or the stage is added to a pipeline
            that is not indexed.
        StageError: During iteration, if an index is out of range.

    Example:
        >>> import stages as st
        >>> (st.source(["a", "b", "c"]) | st.select([2, 0, 2])).peek(3)
        ['c', 'a', 'c']
    """
    if callable(indices):
        return TypePreservingStage(_SelectOp(indices))
    return TypePreservingStage(_SelectOp(_validate_indices(indices)))


def hash_array(array: NDArray[np.number]) -> str:
    """Return a short hexadecimal digest of the array's bytes, which a checkpoint stores and compares."""
    return blake2b(np.ascontiguousarray(array).data, digest_size=8).hexdigest()


def format_array(array: NDArray[np.generic]) -> str:
    """Return the first values of `array`, for a checkpoint's mismatch message."""
    text = ", ".join(map(str, array[:_MAX_SHOWN_VALUES].tolist()))
    if len(array) > _MAX_SHOWN_VALUES:
        return f"[{text}, ...] of length {len(array):,}"
    return f"[{text}]"


def validate_one_per_sample(description: str, actual_count: int, sample_count: int) -> None:
    """Raise ValueError unless `actual_count` equals `sample_count`."""
    if actual_count != sample_count:
        raise ValueError(
            f"expected {sample_count} {description}, one for each sample, and got {actual_count}"
        )


def _validate_indices(indices: ArrayLike) -> IntArray:
    if isinstance(indices, Iterator):
        indices = list(indices)
    array = np.array(indices)
    if array.size and array.dtype == bool:
        raise TypeError("indices must be ints, not bool: convert a mask with np.flatnonzero")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be ints, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"indices must have shape (n,), not {array.shape}")
    int_indices = array.astype(np.int64)
    if int_indices.min(initial=0) < 0:
        raise ValueError(f"indices must be non-negative, but one is {int_indices.min()}")
    return int_indices


class RandomAccessOp(OrderOp):
    """An op that selects or reorders positions, and requires an indexed (random-access) pipeline."""

    traits = OrderOp.traits | Trait.NEEDS_INDEX | Trait.SELECTS_SUBSET

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        upstream.require_indexed(self.kind)
        return upstream


class _WeightedSampleOp(RandomAccessOp):
    kind = "sample"
    traits = RandomAccessOp.traits | Trait.RANDOM

    def __init__(self, weights: FloatArray, draw_count: int, with_replacement: bool) -> None:
        self._weights = weights
        self._cumulative_weights = weights.cumsum()
        self._draw_count = draw_count
        self._with_replacement = with_replacement

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return super().infer_properties(upstream).with_varying_order(self.kind)

    def get_signature(self, context: PlanContext) -> Signature:
        return {
            "weights": hash_array(self._weights),
            "n": self._draw_count,
            "replace": self._with_replacement,
        }

    def get_details(self, context: PlanContext) -> Signature:
        return {"weights": format_array(self._weights) + " (scaled to a maximum of 1)"}

    def get_identity(self) -> object:
        return [self._weights, self._cumulative_weights, self._draw_count, self._with_replacement]

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        validate_one_per_sample("weights", len(self._weights), order.length.local)
        if self._with_replacement:
            return self._draw_with_replacement(order, context.seed)
        return self._draw_without_replacement(order, context.seed)

    def _draw_with_replacement(self, order: KeyOrder, seed: int) -> KeyOrder:
        def resolve_keys(keys: Keys) -> Keys:
            draw_numbers = keys[:, POSITION]
            indices = draw_weighted_indices(self._cumulative_weights, draw_numbers, seed)
            return order.resolve_keys(with_positions(salt_keys(keys, draw_numbers), indices))

        return KeyOrder(Length((self._draw_count,)), resolve_keys)

    def _draw_without_replacement(self, order: KeyOrder, seed: int) -> KeyOrder:
        @cache
        def draw_indices() -> IntArray:
            # Sorting exponential variates, with the weights as rates, is equivalent to successive draws.
            uniforms = draw_uniform(np.arange(len(self._weights)), seed)
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                log_variates = np.log(-np.log1p(-uniforms)) - np.log(self._weights)
            return log_variates.argsort(kind="stable")

        return order.reindex(Length((self._draw_count,)), lambda positions: draw_indices()[positions])


class _SelectOp(RandomAccessOp):
    kind = "select"

    def __init__(self, indices: IntArray | Callable[[int], ArrayLike]) -> None:
        self._indices = indices
        if callable(indices):
            self.traits |= Trait.RANDOM

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = super().infer_properties(upstream)
        if callable(self._indices):
            return properties.with_varying_order(self.kind)
        return properties

    def get_signature(self, context: PlanContext) -> Signature:
        return {"indices": hash_array(self._get_indices(context.request.epoch))}

    def get_details(self, context: PlanContext) -> Signature:
        if callable(self._indices):
            return {"indices": f"the result of {get_callable_name(self._indices)}({context.request.epoch})"}
        return {"indices": format_array(self._indices)}

    def get_identity(self) -> object:
        return [self._indices, callable(self._indices)]

    def _get_indices(self, epoch: int) -> IntArray:
        if callable(self._indices):
            return _validate_indices(self._indices(epoch))
        return self._indices

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        indices = self._get_indices(context.request.epoch)
        if indices.max(initial=-1) >= order.length.local:
            raise IndexError(f"index {indices.max()} is out of range for {order.length.local} samples")

        @cache
        def get_duplicate_mask() -> NDArray[np.bool_]:
            _, first_occurrences = np.unique(indices, return_index=True)
            is_duplicate = np.ones(len(indices), bool)
            is_duplicate[first_occurrences] = False
            return is_duplicate

        def resolve_keys(keys: Keys) -> Keys:
            # A repeated index gets another salt in its key (source, position, salt), and so its own random seed.
            positions = keys[:, POSITION]
            keys = np.where(get_duplicate_mask()[positions, None], salt_keys(keys, positions), keys)
            return order.resolve_keys(with_positions(keys, indices[positions]))

        return KeyOrder(Length((len(indices),)), resolve_keys)
