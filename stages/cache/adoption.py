"""Adopting (reusing) a disk cache that release 0.1.0 wrote, called a v1 cache here.

Some built-in stages have changed their output since then, with no change to the hash that names the cache's
directory. A v1 cache is adopted only if the stages still produce the samples that it holds.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, dropwhile, product
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pipeline.extension import Op, is_tensor, iter_leaves
from stages.collation.collate import collate

type ArrayCheck = Callable[[Any], bool]

# These stages keep the values and the last three axes of the arrays in a sample.
_ARRAY_PRESERVING_KINDS = frozenset({
    "batch", "bucket", "cache", "chain", "filter", "interleave", "mix", "prefetch", "reorder", "repeat",
    "sample", "select", "shard", "shuffle", "skip", "split", "take", "zip",
})  # fmt: skip


@runtime_checkable
class RevisedOp(Protocol):
    """An op whose output for some inputs has changed since release 0.1.0."""

    def matches_cache_v1_output(self, upstream_ops: Sequence[Op]) -> bool:
        """Return whether the output is known to be unchanged. `upstream_ops` are all ops before the cache."""


@runtime_checkable
class ShapeCheckingOp(Protocol):
    """An op that rejects some array shapes which release 0.1.0 accepted."""

    def make_cache_v1_check(self, earlier_ops: Sequence[Op]) -> ArrayCheck | None:
        """Return a test of whether an output array came from a valid input, or None if every one did."""


@runtime_checkable
class PaddingOp(Protocol):
    """An op that collates samples, and may pad them."""

    def get_padding_options(self) -> Mapping[str, object]:
        """Return the stage's arguments `pad`, `lengths` and `length_axis` by name."""


def can_adopt_cache(upstream_ops: Sequence[Op]) -> bool:
    """Return whether a v1 cache after `upstream_ops` is valid. This may read their input files."""
    if _may_have_shifted_samples(upstream_ops):
        return False
    return all(op.matches_cache_v1_output(upstream_ops) for op in upstream_ops if isinstance(op, RevisedOp))


def _may_have_shifted_samples(upstream_ops: Sequence[Op]) -> bool:
    """In 0.1.0, a skipped sample shifted the later ones to another rank in `shard`, or another tuple in `zip`."""
    later_ops = dropwhile(lambda op: not op.options.skips_failures, upstream_ops)
    if any(op.kind == "shard" for op in later_ops):
        return True
    return any(op.kind == "zip" and _has_skipping_input(op) for op in upstream_ops)


def _has_skipping_input(merge_op: Op) -> bool:
    input_ops = chain.from_iterable(getattr(merge_op, "inputs", ()))
    return any(op.options.skips_failures or _has_skipping_input(op) for op in input_ops)


def can_adopt_samples(upstream_ops: Sequence[Op], samples: Iterable[object]) -> bool:
    """Return whether the stored `samples` show that no op had an input that it now rejects.

    `samples` is iterated only if an op may have had such an input.
    """
    checks = []
    for index, op in enumerate(upstream_ops):
        check = _make_array_check(op, upstream_ops[:index])
        if check is None:
            continue
        if not all(map(_preserves_arrays, upstream_ops[index + 1 :])):
            return False
        checks.append(check)
    if not checks:
        return True
    try:
        return all(check(array) for sample in samples for array in _list_arrays(sample) for check in checks)
    except OSError, TypeError, ValueError:  # a record can't be decoded
        return False


def _make_array_check(op: Op, earlier_ops: Sequence[Op]) -> ArrayCheck | None:
    """Return a test of the stored arrays with three or more axes, or None if `op` rejects no more than in 0.1.0."""
    if isinstance(op, ShapeCheckingOp):
        return op.make_cache_v1_check(earlier_ops)
    options = _get_padding_options(op)
    if options.get("lengths") and options.get("length_axis") is None:
        return partial(_has_unpadded_trailing_axes, options.get("pad"))
    return None


def _get_padding_options(op: Op) -> Mapping[str, object]:
    """Return the arguments `pad`, `lengths` and `length_axis` of a stage that collates."""
    if not isinstance(op, PaddingOp):
        return {}
    function = getattr(op, "collate", None)
    if isinstance(function, partial) and function.func is collate:
        return function.keywords
    return op.get_padding_options()


def _preserves_arrays(op: Op) -> bool:
    is_padding = _get_padding_options(op).get("pad") is not None
    return op.kind in _ARRAY_PRESERVING_KINDS and not is_padding and getattr(op, "collate", None) is None


def _list_arrays(sample: object) -> list[Any]:
    """Return the arrays and tensors in `sample` that have three or more axes."""
    arrays = []
    for _, leaf in iter_leaves(sample):
        if isinstance(leaf, list):
            arrays += [array for element in leaf for array in _list_arrays(element)]
        elif (isinstance(leaf, np.ndarray) or is_tensor(leaf)) and leaf.ndim >= 3:
            arrays.append(leaf)
    return arrays


def _has_unpadded_trailing_axes(pad: object, batch: Any) -> bool:
    """Return False if a sample in `batch` may be padded on any axis but its first, which `lengths` measures."""
    pad_values = pad.values() if isinstance(pad, Mapping) else [pad]
    values = batch.double().numpy() if is_tensor(batch) else batch
    if len(values) < 2 or not values.size or values.dtype.kind not in "biufc":
        return True
    for pad_value, axis in product(pad_values, range(2, values.ndim)):
        edges = values.take(-1, axis).reshape(len(values), -1)
        is_padding = np.isnan(edges) if pad_value != pad_value else edges == pad_value
        if is_padding.all(axis=1).any():
            return False
    return True
