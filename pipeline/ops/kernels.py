"""Kernels: the function that a `SampleOp` runs, and whether it takes one sample (a row), a list or a chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from pipeline.data.columns import Samples
from pipeline.data.keys import IntArray

type RowFunction = Callable[[Any], Any]
type Kernel = RowKernel | ListKernel | ChunkKernel | SelectionKernel | IteratorKernel


class ResultOwnership(Enum):
    """Who else refers to a kernel's result, which decides where a task copies it."""

    AS_INPUT = auto()  # the result is the input or a new object, so no further copy is needed
    STORED = auto()  # it is the source's own data, which user code must not be able to mutate
    REUSED = auto()  # the next call may overwrite it
    STORED_OR_REUSED = auto()

    @property
    def may_be_stored(self) -> bool:
        return self in (ResultOwnership.STORED, ResultOwnership.STORED_OR_REUSED)

    @property
    def may_be_reused(self) -> bool:
        return self in (ResultOwnership.REUSED, ResultOwnership.STORED_OR_REUSED)


@dataclass(frozen=True, slots=True)
class RowKernel:
    """Calls `function` on one sample at a time. For a `FilterOp` the result is the predicate's value."""

    function: RowFunction


@dataclass(frozen=True, slots=True)
class ListKernel:
    """Calls user code on a list of inputs, for one output each. The op must be the first of its task.

    If `function` raises or crashes its worker, `row_function` processes those inputs singly.
    """

    function: Callable[[list[Any]], list[Any]]
    row_function: RowFunction


@dataclass(frozen=True, slots=True)
class ChunkKernel:
    """Calls built-in code on all inputs of a task: an array of positions for a source, else its samples.

    `fallback` runs instead if `function` raises or returns None, or if an earlier op of the task ran row by row.
    """

    function: Callable[[Any], Samples | None]
    fallback: RowKernel | ListKernel | None = None


@dataclass(frozen=True, slots=True)
class SelectionKernel:
    """The `ChunkKernel` of a `FilterOp`: `function` returns the ascending indices of the samples to keep."""

    function: Callable[[Samples], IntArray | None]
    fallback: RowKernel


class IteratorFactory(Protocol):
    @property
    def is_async(self) -> bool:
        """Whether the samples are known to need an event loop, before `open_iterator` is called."""

    @property
    def is_one_shot(self) -> bool:
        """Whether the samples can be read only once."""

    def open_iterator(self) -> Any:
        """Return an iterator, an async iterable, or a coroutine that returns either."""


@dataclass(frozen=True, slots=True)
class IteratorKernel:
    """Maps ascending positions to the samples of an iterator, which stays open between tasks."""

    factory: IteratorFactory
