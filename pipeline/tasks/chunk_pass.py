"""Running the leading stages of a task on all of its inputs at once."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.columns import Samples, take_samples
from pipeline.data.keys import POSITION, IntArray
from pipeline.data.placeholder import find_placeholders
from pipeline.data.source_rows import SourceRows
from pipeline.metrics.counters import TaskMetrics
from pipeline.ops.kernels import ChunkKernel, Kernel, SelectionKernel
from pipeline.tasks.row_loop import RowCall, RowCursor
from pipeline.tasks.task import Task, TaskResult


class Selection(NamedTuple):
    """The inputs of a task that remain after the filter at `stage_index`."""

    stage_index: int
    input_indices: IntArray  # of the task's inputs that remain, ascending


@dataclass(slots=True)
class ChunkPass:
    """The state of a task after its first `stage_count` stages."""

    samples: Samples
    input_count: int
    stage_count: int = 0
    selections: list[Selection] = field(default_factory=list)

    def add_selection(self, indices: IntArray) -> None:
        """Keep the samples at `indices`, which the current stage has selected."""
        if len(indices) == len(self.samples):
            return
        self.samples = take_samples(self.samples, indices)
        if self.selections:
            indices = self.selections[-1].input_indices[indices]
        self.selections.append(Selection(self.stage_count, indices))

    def record_drops(self, result: TaskResult, metrics: TaskMetrics) -> None:
        """Record the dropped inputs of a task whose stages all ran on the whole chunk."""
        if not self.selections:
            return
        result.input_count = self.input_count
        result.dropped_indices = np.flatnonzero(~self._make_mask(self.selections[-1])).tolist()
        remaining_count = self.input_count
        for stage_index, input_indices in self.selections:
            metrics.dropped_counts[stage_index] += remaining_count - len(input_indices)
            remaining_count = len(input_indices)

    def make_rows(self) -> list[Any]:
        """Return a row for each input. A dropped one is None, which `iter_filter_calls` removes."""
        rows = self.samples if isinstance(self.samples, list) else list(self.samples)
        if not self.selections:
            return rows
        aligned_rows: list[Any] = [None] * self.input_count
        for index, row in zip(self.selections[-1].input_indices.tolist(), rows, strict=True):
            aligned_rows[index] = row
        return aligned_rows

    def iter_filter_calls(self, cursor: RowCursor) -> Iterator[RowCall]:
        """Yield a call for each selection, so that a task which stops early records only the drops so far."""
        for selection in self.selections:
            yield _make_filter_call(selection.stage_index, self._make_mask(selection).tolist(), cursor)

    def _make_mask(self, selection: Selection) -> np.ndarray:
        mask = np.zeros(self.input_count, bool)
        mask[selection.input_indices] = True
        return mask


def run_chunk_kernels(
    kernels: Sequence[Kernel], task: Task, metrics: TaskMetrics, *, has_source: bool
) -> ChunkPass:
    """Run `kernels` in order, up to the first that has to run row by row."""
    chunk_pass = ChunkPass([] if task.items is None else task.items, len(task.keys))
    if isinstance(task.items, SourceRows):
        chunk_pass.samples = task.items.originals
    # Only per-sample calls bypass the `Placeholder` of a skipped sample, or identify a sample that crashed a worker.
    needs_rows = task.has_placeholders or bool(task.used_attempts)
    start_time = metrics.start_time
    for stage_index, kernel in enumerate(kernels):
        reads_positions = stage_index == 0 and has_source
        if not isinstance(kernel, ChunkKernel | SelectionKernel) or (needs_rows and not reads_positions):
            break
        if reads_positions:
            outputs = _load_positions(kernel, task)
        else:
            outputs = _try_kernel(kernel, chunk_pass.samples)
        if outputs is None:
            break
        if isinstance(kernel, SelectionKernel):
            chunk_pass.add_selection(outputs)
        else:
            chunk_pass.samples = outputs
        chunk_pass.stage_count += 1
        end_time = time.perf_counter()
        metrics.busy_seconds[stage_index] = end_time - start_time
        start_time = end_time
    if task.items is None and not chunk_pass.stage_count:
        chunk_pass.samples = task.keys[:, POSITION].tolist()
    return chunk_pass


def _load_positions(kernel: ChunkKernel | SelectionKernel, task: Task) -> Any:
    """Call a source's kernel like `_try_kernel`. A placeholder in `task.items` stays, and its sample is not loaded."""
    if task.items is None or not task.has_placeholders:
        return _try_kernel(kernel, task.keys[:, POSITION])
    samples = list(task.items)
    rows = np.delete(np.arange(len(samples)), find_placeholders(samples))
    if not len(rows):
        return samples
    loaded = _try_kernel(kernel, task.keys[rows, POSITION])
    if loaded is None:
        return None
    for row, sample in zip(rows.tolist(), loaded, strict=True):
        samples[row] = sample
    return samples


def _try_kernel(kernel: ChunkKernel | SelectionKernel, inputs: Any) -> Any:
    """Return the kernel's result, or None if its fallback has to run."""
    try:
        return kernel.function(inputs)
    except Exception:
        if kernel.fallback is None:
            raise
        return None


def _make_filter_call(stage_index: int, mask: list[bool], cursor: RowCursor) -> RowCall:
    return RowCall(stage_index, lambda _: mask[cursor.sample_index], is_filter=True)
