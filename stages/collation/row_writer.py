"""The loop that writes samples into the rows of their columns.

It is generated for each sample layout, as `dataclasses` generates methods, because traversing a sample costs
more than copying a small row.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from pipeline.extension import (
    MIN_NON_TEMPORAL_COPY_BYTES,
    SCALAR_TYPES,
    copy_large_array,
)
from stages.collation.layout import Layout
from stages.collation.tensor_writer import make_tensor_writer

# Consecutive samples, and the row count at which to stop reading them (None: at their end).
type SampleRun = tuple[Iterable[Any], int | None]
# write_rows(runs, copy_sample, *columns) returns the row count and a list of at most one mismatched sample.
# The optional `is_full()` is called after each `copy_sample`, and a true result ends the run after that row.
type RowWriter = Callable[..., tuple[int, list[Any]]]

MAX_GENERATED_LEAF_COUNT = 2048


@lru_cache(maxsize=16)
def _make_row_slices(row_count: int, row_length: int) -> list[slice]:
    return [slice(row * row_length, (row + 1) * row_length) for row in range(row_count)]


@lru_cache(maxsize=256)
def make_row_writer(layout: Layout) -> RowWriter:
    """Return a function that writes samples with `layout` into one column for each leaf."""
    builder = RowWriterBuilder()
    builder.add_value(layout, "sample")
    return builder.compile_writer()


class RowWriterBuilder:
    """Generates the source of a `RowWriter`. For `(image, label)` it is equivalent to:

        def write_rows(runs, copy_sample, column0, column1):
            row = 0
            for samples, stop in runs:
                for sample in samples:
                    if type(sample) is not tuple or len(sample) != 2: return row, [sample]
                    image, label = sample
                    if <the type, shape or dtype of image differs from column0's>: return row, [sample]
                    column0[row] = image
                    column1.append(label if type(label) in SCALAR_TYPES else copy_sample(label))
                    row += 1
                    if row == stop: break
            return row, []

    A sample is also rejected if reading or copying it raises, so that the caller's fallback reports the error.
    CPython resumes a generator inline only if a `for` statement iterates it directly, hence no `islice`.
    The user's field names and types are passed as globals, and never appear in the source text.
    """

    _REJECT = "return row, [sample]"
    _STORE_OBJECT = "{column}.append({value})"

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {
            "SCALAR_TYPES": SCALAR_TYPES,
            "ndarray": np.ndarray,
            "memmap": np.memmap,
            "make_tensor_writer": make_tensor_writer,
            "make_row_slices": _make_row_slices,
            "copy_large_array": copy_large_array,
        }
        self._name_suffixes = count()
        self._column_names: list[str] = []
        self._setup_lines: list[str] = []
        self._check_lines: list[str] = []
        self._write_lines: list[str] = []
        self._append_lines: list[str] = []  # last, so that a rejected sample appends to no list

    def add_value(self, layout: Layout, variable: str) -> None:
        """Add the lines that check and write the value that `variable` names."""
        if not isinstance(layout, str):
            self._add_container(*layout, variable)
            return
        column = f"column{len(self._column_names)}"
        self._column_names.append(column)
        if layout == "other":
            self._write_lines.append(f"if type({variable}) not in SCALAR_TYPES:")
            self._write_lines.append(f"    {variable}_copy = copy_sample({variable})")
            self._write_lines.append("    if is_full and is_full(): stop = row + 1")
            self._write_lines.append(f"else: {variable}_copy = {variable}")
            self._append_lines.append(self._STORE_OBJECT.format(column=column, value=f"{variable}_copy"))
        elif layout == "tensor":
            self._setup_lines.append(f"{column}_write = make_tensor_writer({column})")
            self._reject_if(f"not {column}_write(row, {variable})")
        else:
            self._reject_if(f"type({variable}) is not ndarray and type({variable}) is not memmap")
            if layout == "vector":
                self._add_vector(column, variable)
            else:
                self._add_array(column, variable)

    def compile_writer(self) -> RowWriter:
        lines = [
            f"def write_rows(runs, copy_sample, {', '.join([*self._column_names, 'is_full=None'])}):",
            *(f"    {line}" for line in self._setup_lines),
            "    row = 0",
            "    for samples, stop in runs:",
            "        for sample in samples:",
            "            try:",
            *(f"                {line}" for line in self._check_lines + self._write_lines),
            f"            except Exception: {self._REJECT}",
            *(f"            {line}" for line in self._append_lines),
            "            row += 1",
            "            if row == stop: break",
            "    return row, []",
        ]
        exec("\n".join(lines), self._globals)
        writer: RowWriter = self._globals["write_rows"]
        return writer

    def _add_container(
        self, container_type: type, names: tuple[Any, ...], child_layouts: tuple[Layout, ...], variable: str
    ) -> None:
        type_name = self._add_global(container_type)
        self._reject_if(f"type({variable}) is not {type_name} or len({variable}) != {len(names)}")
        if not names:
            return
        children = [f"field{next(self._name_suffixes)}" for _ in names]
        if container_type is dict:
            lookups = [
                f"{child} = {variable}[{self._add_global(name)}]"
                for child, name in zip(children, names, strict=True)
            ]
            self._check_lines += lookups
        else:
            self._check_lines.append(f"{', '.join(children)}, = {variable}")
        for child_layout, child in zip(child_layouts, children, strict=True):
            self.add_value(child_layout, child)

    def _add_array(self, column: str, variable: str) -> None:
        self._setup_lines.append(f"{column}_shape = {column}.shape[1:]")
        self._setup_lines.append(f"{column}_dtype = {column}.dtype")
        dtype_differs = f"{variable}.dtype is not {column}_dtype and {variable}.dtype != {column}_dtype"
        self._reject_if(f"{variable}.shape != {column}_shape or {dtype_differs}")
        self._setup_lines.append(f"{column}_is_large = {column}[:1].nbytes >= {MIN_NON_TEMPORAL_COPY_BYTES}")
        self._write_lines.append(f"if {column}_is_large: copy_large_array({column}[row, ...], {variable})")
        self._write_lines.append(f"else: {column}[row] = {variable}")

    def _add_vector(self, column: str, variable: str) -> None:
        # A memoryview checks the length and the dtype as it copies, in half of numpy's time.
        self._setup_lines.append(f"{column}_view = {column}.reshape(-1).data")
        # Rounding the row count up to a power of two lets columns share a cached list of slices.
        rounded_count = f"1 << len({column}).bit_length()"
        self._setup_lines.append(f"{column}_slices = make_row_slices({rounded_count}, {column}.shape[1])")
        self._check_lines.append(f"{column}_view[{column}_slices[row]] = {variable}")

    def _add_global(self, value: object) -> str:
        name = f"constant{next(self._name_suffixes)}"
        self._globals[name] = value
        return name

    def _reject_if(self, condition: str) -> None:
        self._check_lines.append(f"if {condition}: {self._REJECT}")
