"""`source`: samples from the user's dataset, iterable, function or queue."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, Protocol, Unpack, overload

from pipeline.extension import (
    ChunkKernel,
    IntArray,
    Kernel,
    ListKernel,
    OptionKeywords,
    Options,
    Pipeline,
    PriorityQueue,
    ResultOwnership,
    RowKernel,
    SampleContext,
    Samples,
    Trait,
    is_async,
    is_optional_instance,
    watch_draws,
)
from stages.sources.data_frames import index_by_position, is_data_frame, is_pandas_series
from stages.sources.gathering import TensorRows
from stages.sources.indexed import IndexedSampleOp
from stages.sources.iterable import IterableOp
from stages.sources.loop_queue import AsyncioQueueOp, ReceiveStreamOp
from stages.sources.queue import PriorityQueueOp
from stages.stage_function import stage_function

if TYPE_CHECKING:
    import asyncio

_PREVIEW_SAMPLE_COUNT = 1024
# Below this magnitude, computing the elements of a range can't overflow int64.
_MAX_RANGE_MAGNITUDE = 2**61


class Indexable[T](Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


@overload
def source[T](data: Iterable[T] | AsyncIterable[T], **options: Unpack[OptionKeywords]) -> Pipeline[T]: ...
@overload
def source[T](
    data: Indexable[T] | PriorityQueue[T] | asyncio.Queue[T], **options: Unpack[OptionKeywords]
) -> Pipeline[T]: ...
@overload
def source[T](
    data: Callable[[], Iterable[T] | AsyncIterable[T]], **options: Unpack[OptionKeywords]
) -> Pipeline[T]: ...
@stage_function
def source(data: Any, **options: Unpack[OptionKeywords]) -> Pipeline[Any]:
    """Start a pipeline from a dataset, an iterable, a function or a queue.

    Args:
        data: An object with `len` and indexing gives an indexed pipeline of `data[i]`, and a set gives
            its sorted elements. A pandas `Series` is read by position. An iterable or async iterable
            is streamed. A function without parameters is called in each epoch, and its result is
            iterated. A `PriorityQueue` gives its items in priority order until it is closed, an
            `asyncio.Queue` until `shutdown()`, and an anyio object receive stream until its senders are
            closed. These three are read on demand, and undelivered items remain for the next iteration.
        **options: The execution options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `data` is none of these, is a path, mapping, data frame or pipeline, or is a function
            with required parameters.
        ValueError: An option is invalid, or does not apply to `data`.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> list(Loader(st.source(["a", "b", "c"])))
        ['a', 'b', 'c']
        >>> list(Loader(st.source(lambda: (number**2 for number in range(4)))))
        [0, 1, 4, 9]
    """
    stage_options = Options(**options)
    if isinstance(data, PriorityQueue):
        return Pipeline(PriorityQueueOp(data, stage_options))
    if is_optional_instance(data, "asyncio", "Queue"):
        return Pipeline(AsyncioQueueOp(data, stage_options))
    if is_optional_instance(data, "anyio.abc", "UnreliableObjectReceiveStream"):
        # These options apply to the calls of an async iterable, which the stream also is.
        if stage_options.has_error_or_rate_options or stage_options.executor == "thread":
            return Pipeline(IterableOp(data, stage_options))
        return Pipeline(ReceiveStreamOp(data, stage_options))
    _reject_non_dataset(data)
    if is_optional_instance(data, "torch.utils.data", "IterableDataset"):
        return Pipeline(IterableOp(data, stage_options))
    if isinstance(data, Set):
        # The iteration order of a set differs between processes.
        return Pipeline(DatasetOp(sorted(data), stage_options))
    if is_pandas_series(data):
        return Pipeline(DatasetOp(index_by_position(data), stage_options))
    if _is_indexable(type(data)):
        return Pipeline(DatasetOp(data, stage_options))
    return Pipeline(IterableOp(data, stage_options))


def _is_indexable(data_type: type) -> bool:
    has_indexing = hasattr(data_type, "__getitem__") or hasattr(data_type, "__getitems__")
    return has_indexing and hasattr(data_type, "__len__")


def _reject_non_dataset(data: object) -> None:
    """Raise TypeError for an object that looks like a dataset, but whose indices don't select samples."""
    if isinstance(data, str | bytes | os.PathLike):
        alternative = "files(pattern), image_folder(root) or a file source such as lines(pattern)"
    elif isinstance(data, Mapping):
        alternative = "arrays(**data) for a dict of columns, or source(list(data.items()))"
    elif is_data_frame(data):
        alternative = "table(data) for a data frame"
    elif isinstance(data, Pipeline):
        alternative = "the pipeline as it is"
    else:
        return
    raise TypeError(f"source can't read samples from a {type(data).__name__}: use {alternative}")


class DatasetOp(IndexedSampleOp):
    """Reads `data[position]`, or `data.__getitems__(positions)` if the dataset defines that."""

    kind = "source"

    def __init__(self, data: Any, options: Options) -> None:
        self.data = data
        self.options = options
        self.is_async = is_async(getattr(type(data), "__getitem__", None))
        if type(data) is range:
            self.traits |= Trait.RUNS_WITH_NEXT_STAGE
            self.result_ownership = ResultOwnership.AS_INPUT
        elif type(data) in (list, tuple):
            self.result_ownership = ResultOwnership.STORED
        else:
            self.traits |= Trait.CALLS_USER_CODE | Trait.OFFLOADABLE
            self.result_ownership = ResultOwnership.STORED_OR_REUSED

    def count_samples(self) -> int:
        return len(self.data)

    def get_identity(self) -> object:
        return self.data

    def preview_samples(self) -> Samples:
        if type(self.data) in (list, tuple):
            return list(self.data[:_PREVIEW_SAMPLE_COUNT])
        return []

    def start_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)

    def make_kernel(self, context: SampleContext) -> Kernel:
        if self.is_async:
            return RowKernel(self.data.__getitem__)
        if callable(getattr(self.data, "__getitems__", None)):
            return ListKernel(self._read_deterministic_samples, self._read_sample)
        return ChunkKernel(self._gather_samples, RowKernel(self.data.__getitem__))

    def _gather_samples(self, positions: IntArray) -> Samples | None:
        """Return the samples of a list, tuple, range or `TensorDataset` at once, or None for any other dataset."""
        data = self.data
        if type(data) in (list, tuple):
            return [data[position] for position in positions.tolist()]
        if not isinstance(data, range):
            return TensorRows.from_dataset(data, positions)
        if max(abs(data.start), abs(data.stop), abs(data.step)) >= _MAX_RANGE_MAGNITUDE:
            return None
        numbers: list[int] = (positions * data.step + data.start).tolist()
        return numbers

    def _read_deterministic_samples(self, positions: list[int]) -> list[object]:
        """Raise if `__getitems__` uses a global RNG. Each sample is then read separately, with its own seed."""
        has_drawn = watch_draws()
        samples = self._read_samples(positions)
        if has_drawn():
            raise ValueError("__getitems__ drew random numbers, which would depend on the other positions")
        return samples

    def _read_sample(self, position: int) -> object:
        return self._read_samples([position])[0]

    def _read_samples(self, positions: list[int]) -> list[object]:
        samples = self.data.__getitems__(list(positions))
        if isinstance(samples, Mapping) or len(samples) != len(positions):
            actual = "a dict" if isinstance(samples, Mapping) else len(samples)
            raise ValueError(
                f"__getitems__ must return a list of {len(positions)} samples, but returned {actual}"
            )
        return list(samples)
