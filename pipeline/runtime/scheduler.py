"""The base class of schedulers: it limits the inputs in flight, and emits outputs and errors in stream order."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import IntArray
from pipeline.data.reorder_tracker import ReorderTracker
from pipeline.metrics.epoch import Activity
from pipeline.ops.context import StreamSink
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.elision import InputElider
from pipeline.runtime.error_policy import ErrorPolicy
from pipeline.util.notifier import Notifier


class Scheduler[InputT](ABC):
    """Admits inputs in the background while there is capacity, and yields the outputs as they finish.

    Outputs keep the input order unless a stage has `ordered=False`. A `ReorderTracker` then records which
    inputs have been delivered, for resume. A subclass decides how inputs are divided and where they run.
    """

    def __init__(self, contexts: Sequence[RuntimeContext]) -> None:
        self._contexts = contexts
        self._epoch = contexts[0].epoch
        self._elider = InputElider([context.step for context in contexts], contexts[0].request)
        self._request = contexts[0].request.with_needed_outputs(self._elider.needed_inputs)
        self._allows_read_ahead = contexts[-1].allows_read_ahead
        self._error_policy = ErrorPolicy(contexts, self._elider.drop_log)
        self._tracker = _make_tracker(contexts)
        self._output_changed = Notifier()
        self._capacity_changed = Notifier()
        self._is_output_requested = False
        self._is_input_finished = False
        self._is_output_finished = False
        self._input_error: Exception | None = None

    @abstractmethod
    async def _start_work(self) -> None:
        """Acquire what the work needs. This runs when the first chunk is requested."""

    @abstractmethod
    def _open_inputs(self) -> AsyncGenerator[InputT]: ...

    @abstractmethod
    def _has_capacity(self) -> bool:
        """Return whether another input may be requested from upstream."""

    @abstractmethod
    def _admit_input(self, item: InputT) -> None: ...

    @abstractmethod
    def _is_empty(self) -> bool:
        """Return whether every admitted input has been emitted."""

    @abstractmethod
    def _has_output(self) -> bool:
        """Return whether `_emit_output` has work that it may emit now."""

    @abstractmethod
    def _emit_output(self) -> ChunkStream:
        """Yield the next finished work, and set `_is_output_finished` if it ends the stream."""

    @abstractmethod
    async def _get_activity(self) -> Activity | None:
        """Return the oldest call in progress, for a stall report."""

    @abstractmethod
    def _cancel_work(self) -> None: ...

    def _advance(self) -> None:
        """Wake the waiters for output and for capacity. A subclass also starts queued work here."""
        self._output_changed.notify()
        self._capacity_changed.notify()

    def _run_callback(self, callback: Callable[..., object], *args: object) -> None:
        """Fail the epoch if `callback` raises, because whatever waits for its effect would wait for ever."""
        try:
            callback(*args)
        except Exception as error:
            self._epoch.abort(error)

    async def stream_outputs(self) -> ChunkStream:
        try:
            await self._start_work()
            async with AsyncExitStack() as exit_stack:
                self._start_inputs(exit_stack)
                exit_stack.enter_context(self._epoch.metrics.register_stall_probe(self._get_activity))
                while not self._is_output_finished and await self._wait_for_output():
                    # No variable holds a chunk, which would keep its pooled memory in use during the wait.
                    async with aclosing(self._emit_output()) as outputs:
                        with suppress(StopAsyncIteration):
                            while True:
                                yield await anext(outputs)
        finally:
            self._cancel_work()

    def _start_inputs(self, exit_stack: AsyncExitStack) -> None:
        """Admit inputs in the background until `exit_stack` closes."""
        sink = StreamSink(self._admit_input, self._has_capacity, self._capacity_changed, self._finish_input)
        exit_stack.enter_context(self._epoch.forward_in_background(self._open_inputs(), sink))

    def _is_readable(self) -> bool:
        return self._has_output() or (self._is_input_finished and self._is_empty())

    async def _wait_for_output(self) -> bool:
        """Return False at the end of the input, or raise its error, once everything before it is emitted."""
        self._is_output_requested = True
        self._advance()
        await self._output_changed.wait_until(self._is_readable)
        if self._has_output():
            return True
        self._raise_input_error()
        return False

    def _raise_input_error(self) -> None:
        try:
            if self._input_error:
                raise self._input_error
        finally:
            self._input_error = None  # its traceback will refer to the consumer

    def _finish_input(self, error: Exception | None) -> None:
        self._input_error = error
        self._is_input_finished = True
        self._run_callback(self._advance)

    def _track_inputs(self, chunk: Chunk) -> tuple[Chunk, IntArray | None]:
        """Return the samples of `chunk` that remain to be delivered, and their arrival numbers if unordered."""
        if self._tracker is None:
            return self._elider.elide_chunk(chunk), None
        return self._tracker.admit(chunk)


def _make_tracker(contexts: Sequence[RuntimeContext]) -> ReorderTracker | None:
    if contexts[0].request.feed is not None:
        return None  # `FanOut` needs each branch to keep its input order
    for context in contexts:
        if not context.step.op.options.ordered:
            return context.make_reorder_tracker(":done")
    return None
