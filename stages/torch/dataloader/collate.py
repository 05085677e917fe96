"""The equivalent of torch's `default_collate` that writes each array directly into its row of the batch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from pipeline.extension import Allocator, FieldPath, get_field
from stages.collation.layout import Layout, LeafInfo, build_samples, infer_layout, split_column
from stages.collation.row_writer import RowWriter, make_row_writer
from stages.torch._compat import COLLATE_FN_MAP, COLLATE_MODULE_NAME, collate_tensors
from stages.torch.dataloader.buffer_copy import MIN_LARGE_BUFFER_BYTES, BufferCopier

_TENSOR_DTYPES = frozenset(map(np.dtype, "?bBhilqefdFD"))
_NUMBER_DTYPES = {dtype.type: dtype for dtype in _TENSOR_DTYPES} | {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
}
_TENSOR_WRITES_PER_CONVERSION = 3  # what writing an array saves, in the extra costs of writing a tensor
_DEFAULT_COLLATE_KEYS = (torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes)


def is_default_collate(collate_fn: object) -> bool:
    """Return whether `collate_fn` is `default_collate`, with no function registered or replaced by the user."""
    if collate_fn is not default_collate or tuple(COLLATE_FN_MAP) != _DEFAULT_COLLATE_KEYS:
        return False
    modules = {getattr(function, "__module__", "") for function in COLLATE_FN_MAP.values()}
    return modules <= {COLLATE_MODULE_NAME, __name__}


class DefaultCollator:
    """Collates batches, and reuses the layout of small samples, where inferring it is a measurable cost."""

    def __init__(self) -> None:
        # Whether `collate_columns` suits the latest layout better than writing each sample to its row does.
        self.prefers_columns = False
        self._cached_layout: tuple[Layout, list[LeafInfo], RowWriter] | None = None

    def collate_samples(
        self,
        first_sample: object,
        other_samples: Iterator[object],
        max_row_count: int,
        allocate: Allocator,
        copier: BufferCopier | None = None,
        min_row_count: int = 1,
    ) -> tuple[object, int]:
        """Return the batch of at most `max_row_count` samples, and its row count.

        With fewer than `min_row_count` samples, the batch is None.

        `copier` is required if advancing `other_samples` runs the dataset, which may overwrite earlier samples.
        """
        rows: Iterator[object] = chain((first_sample,), other_samples)
        layout_with_writer = self._cached_layout or self._infer_layout(first_sample)
        if layout_with_writer is None:
            samples = copier.collect_samples(rows) if copier else list(rows)
            return _collate_if_complete(samples, min_row_count), len(samples)
        layout, leaves, write_rows = layout_with_writer
        copy_value = copier.copy_sample if copier else _skip_copy
        columns: list[Any] = [
            [] if array is None else allocate((max_row_count, *array.shape), array.dtype)
            for _, _, array in leaves
        ]
        row_count, mismatched = write_rows([(rows, None)], copy_value, *columns)
        if not mismatched:
            if row_count < min_row_count:
                return None, row_count
            return _build_batch(layout, iter(columns), row_count, list), row_count
        self._cached_layout = None
        leaf_values = [
            split_column(kind, column, row_count)
            for (kind, _, _), column in zip(leaves, columns, strict=True)
        ]
        samples = [
            *build_samples(layout, iter(leaf_values), row_count),
            *map(copy_value, chain(mismatched, rows)),
        ]
        return _collate_if_complete(samples, min_row_count), len(samples)

    def _infer_layout(self, sample: object) -> tuple[Layout, list[LeafInfo], RowWriter] | None:
        """Return the layout, leaves and writer of `sample`, or None if only torch can collate it."""
        leaves: list[LeafInfo] = []
        layout = infer_layout(sample, (), leaves)
        if not all(_is_writable_leaf(sample, leaf) for leaf in leaves):
            self.prefers_columns = True
            return None
        is_small = all(array is None or array.nbytes < MIN_LARGE_BUFFER_BYTES for _, _, array in leaves)
        # `torch.stack` is faster than writing each small tensor, but it has to convert each array.
        array_count = sum(kind in ("array", "vector") for kind, _, _ in leaves)
        tensor_count = sum(kind == "tensor" for kind, _, _ in leaves)
        self.prefers_columns = is_small and tensor_count >= array_count * _TENSOR_WRITES_PER_CONVERSION
        layout_with_writer = (layout, leaves, make_row_writer(layout))
        if is_small:
            self._cached_layout = layout_with_writer
        return layout_with_writer


def collate_columns(values: Sequence[Any]) -> object:
    """Return `default_collate(values)`, with less work for each field and each number."""
    first_value = values[0]
    value_type = type(first_value)
    if value_type is torch.Tensor:
        if first_value.layout is torch.strided and not first_value.is_nested and get_worker_info() is None:
            return torch.stack(values)  # type: ignore[arg-type, unused-ignore]
    elif value_type in _NUMBER_DTYPES and len(set(map(type, values))) == 1:
        with suppress(OverflowError):  # torch raises its own error
            return torch.from_numpy(np.fromiter(values, _NUMBER_DTYPES[value_type], len(values)))
    elif value_type is str:
        return values
    elif value_type is dict:
        return {key: collate_columns([value[key] for value in values]) for key in first_value}
    elif value_type is tuple and len(set(map(len, values))) == 1:
        return [collate_columns(column) for column in zip(*values, strict=True)]
    return default_collate(values)  # type: ignore[arg-type, unused-ignore]


def _collate_if_complete(samples: list[object], min_row_count: int) -> object:
    if len(samples) < min_row_count:
        return None
    return default_collate(samples)


def _get_leaf(sample: object, path: FieldPath) -> object:
    return reduce(get_field, path, sample)  # type: ignore[arg-type]


def _is_writable_leaf(sample: object, leaf: LeafInfo) -> bool:
    """Return whether writing `leaf` into an array gives the same result as `default_collate`."""
    kind, path, array = leaf
    # A tensor subclass may override `torch.stack`.
    if kind == "tensor" and type(_get_leaf(sample, path)) is not torch.Tensor:
        return False
    return array is None or array.dtype in _TENSOR_DTYPES


def _skip_copy(value: object) -> object:
    return value


def _build_batch(layout: Layout, columns: Iterator[Any], row_count: int, sequence_type: type) -> object:
    """Return the batch for `layout`. torch returns a column of strings as a `sequence_type`."""
    if isinstance(layout, str):
        column = next(columns)
        if layout != "other":
            return torch.from_numpy(column[:row_count])
        return collate_columns(sequence_type(column))
    container_type, names, child_layouts = layout
    if container_type is dict:
        fields = [_build_batch(child, columns, row_count, list) for child in child_layouts]
        return dict(zip(names, fields, strict=True))
    fields = [_build_batch(child, columns, row_count, tuple) for child in child_layouts]
    if container_type is tuple:
        return fields
    return container_type(*fields)


class TensorCollator:
    """A worker's collate function for tensors. torch's version creates a file in /dev/shm for each batch."""

    def __init__(self) -> None:
        self.allocate: Allocator = np.empty

    def install(self) -> None:
        """Register this collator with torch, unless the user has replaced the function for tensors."""
        if COLLATE_FN_MAP.get(torch.Tensor) is collate_tensors:
            COLLATE_FN_MAP[torch.Tensor] = self

    def __call__(self, batch: list[torch.Tensor], *, collate_fn_map: object = None) -> object:
        first_tensor = batch[0]
        if first_tensor.is_nested or first_tensor.layout != torch.strided:
            return collate_tensors(batch)  # raises torch's error
        try:
            array = self.allocate((len(batch), *first_tensor.shape), first_tensor.numpy().dtype)
            output = torch.from_numpy(array)
        except TypeError, RuntimeError:  # numpy can't represent the tensor
            return torch.stack(batch)
        if type(first_tensor) is not torch.Tensor:
            return torch.stack(batch)
        return torch.stack(batch, out=output)
