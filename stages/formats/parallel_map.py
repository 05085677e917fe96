"""An ordered `map` on threads, for parsers that release the GIL, as pyarrow's do."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future

from pipeline.extension import DaemonThreadPool

_MAX_READ_AHEAD_COUNT = 4


def map_in_threads[A, B](function: Callable[[A], B], inputs: Iterable[A]) -> Generator[B]:
    """Yield `function(item)` for each item of `inputs`, in order, with a few calls running ahead.

    An exception from `function` or from `inputs` is raised after all earlier results. Closing the generator
    joins its threads.
    """
    read_ahead_count = min(os.process_cpu_count() or 1, _MAX_READ_AHEAD_COUNT)
    pool = DaemonThreadPool(read_ahead_count + 1, "headrace-parse")
    pending: deque[Future[B]] = deque()
    input_error: Exception | None = None

    def iter_inputs_until_error() -> Iterator[A]:
        nonlocal input_error
        try:
            yield from inputs
        except Exception as error:
            input_error = error

    try:
        for item in iter_inputs_until_error():
            pending.append(pool.submit(function, item))
            if len(pending) > read_ahead_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # A daemon thread cannot be joined during interpreter shutdown.
        pool.close(wait=not sys.is_finalizing())
    if input_error is not None:
        raise input_error
