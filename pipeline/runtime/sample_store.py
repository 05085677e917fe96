"""Storage for the copies of samples that user code produces one at a time."""

from collections import deque
from typing import Any

from pipeline.data.chunk import concat_samples
from pipeline.data.columns import RowBlock, Samples
from pipeline.data.copying import SCALAR_TYPES, InstanceCopyFunction, SampleCopier, estimate_nbytes
from pipeline.ops.kinds import BatchOp

# Columns have a fixed cost for each chunk and field, and save little in comparison to copying a large sample.
_MIN_BLOCK_ROW_COUNT = 128
_MAX_BLOCK_ROW_COUNT = 2048
_MAX_BLOCK_SAMPLE_BYTES = 2048


class SampleStore:
    """A first-in, first-out queue of sample copies. One thread may append while another pops.

    If the samples reach `collating_op` unchanged and are popped in large groups, they are copied into columns,
    so that collating them needs no second pass over each sample. `copier.nbytes` is the total size stored so far.
    """

    def __init__(
        self, collating_op: BatchOp | None, copy_instance: InstanceCopyFunction | None = None
    ) -> None:
        self.copier = SampleCopier(copy_instance=copy_instance)
        self._collating_op = collating_op  # None once a sample could not be stored in columns
        self._rows: list[Any] = []
        self._block: RowBlock | None = None  # if set, it receives the samples instead of `_rows`
        self._parts: deque[list[Any] | RowBlock] = deque([self._rows])
        self._next_block_size = 0

    def append(self, sample: Any, is_copy: bool = False) -> None:
        """Add a copy of `sample`. With `is_copy`, nothing else refers to `sample`, so it may be stored itself."""
        block = self._block
        if block is not None and block.write_row(sample, block.row_count):
            block.row_count += 1
        elif block is not None or self._next_block_size:
            self._start_part(sample)
            self.append(sample, is_copy)
        elif is_copy or type(sample) in SCALAR_TYPES:
            self._rows.append(sample)
        else:
            self._rows.append(self.copier.copy_sample(sample))

    def expect_group(self, count: int) -> None:
        """Choose the storage of later samples, given that about `count` are popped at once."""
        # The size falls slowly, because a change between a block and a list turns both chunks into rows.
        block_size = min(max(2 * count, self._next_block_size // 2), _MAX_BLOCK_ROW_COUNT)
        if self._collating_op is None or block_size < _MIN_BLOCK_ROW_COUNT:
            block_size = 0
        self._next_block_size = block_size

    def pop_samples(self, count: int) -> Samples:
        """Remove and return the first `count` samples, whose `append` calls must have returned."""
        self.expect_group(count)
        popped = []
        while count:
            samples = _pop_rows(self._parts[0], count)
            count -= len(samples)
            if samples:
                popped.append(samples)
            if count:
                self._parts.popleft()
        return concat_samples(popped) or []

    def _start_part(self, sample: Any) -> None:
        """Start a block with the layout of `sample`, or else a list."""
        row_count = self._next_block_size
        has_mismatch = self._block is not None and self._block.row_count < self._block.capacity
        self._block = None
        is_small = estimate_nbytes(sample) <= _MAX_BLOCK_SAMPLE_BYTES
        if row_count and self._collating_op and is_small and not has_mismatch:
            self._block = self._collating_op.allocate_block(sample, row_count, self.copier)
        if self._block is not None:
            self._parts.append(self._block)
            return
        if row_count:
            self._collating_op = None
            self._next_block_size = 0
        self._rows = []
        self._parts.append(self._rows)


def _pop_rows(part: list[Any] | RowBlock, max_count: int) -> Samples:
    if isinstance(part, RowBlock):
        return part.pop_rows(max_count)
    rows = part[:max_count]
    del part[: len(rows)]
    return rows
