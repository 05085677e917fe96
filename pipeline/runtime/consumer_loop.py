"""Running a queue's pipeline on the consumer's asyncio loop, which saves the round trips to the engine's thread.

The stages are the same async generators as on that thread. Only their background readers differ.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager

from pipeline.ops.context import StreamSink
from pipeline.planning.nodes import AsyncMapNode, Node, SegmentNode, StreamNode
from pipeline.planning.plan import Plan
from pipeline.runtime.portal import LOOP_STOPPED_MESSAGE, LoopPortal
from pipeline.util.errors import PipelineError
from pipeline.util.notifier import get_asyncio_loop


def can_run_on_consumer_loop(plan: Plan) -> bool:
    """Return whether `plan` reads a queue on demand, and has only stages that never block an event loop."""
    return plan.properties.is_latency_sensitive and all(map(_can_run_node, plan.nodes))


def _can_run_node(node: Node) -> bool:
    match node:
        case SegmentNode():  # the other executors belong to the engine's loop
            return node.executor in ("inline", "thread")
        case StreamNode():
            return node.upstream is None and not node.inputs and node.step.output_properties.tracks_delivery
        case AsyncMapNode():  # a private loop must close even if the consumer's has stopped
            return node.step.op.options.executor != "thread"
    return False


@contextmanager
def forward_eagerly[T](stream: AsyncGenerator[T], sink: StreamSink[T], portal: LoopPortal) -> Iterator[None]:
    """Move `stream` to `sink` on the loop of `portal` until the block ends, which may happen on any thread."""
    reader = _EagerReader(stream, sink, portal)
    if not _call_on_loop(portal, reader.resume):
        reader.abort()
    try:
        yield
    finally:
        reader.is_closed = True
        _call_on_loop(portal, reader.close_stream)


def _call_on_loop(portal: LoopPortal, callback: Callable[[], object]) -> bool:
    """Call `callback` now if this is the loop of `portal`, and else schedule it there. Return False on failure."""
    if get_asyncio_loop() is not portal.loop:
        return portal.call_soon(callback)
    callback()
    return True


class _EagerReader[T]:
    """Like `forward_stream`, but it reads inside the call that notifies `sink.capacity_changed`.

    A request therefore passes through all stages before any other task of the loop runs. Each read is a
    task of its own, so cancelling the requester doesn't end the stream, and an idle reader has no task.
    """

    def __init__(self, stream: AsyncGenerator[T], sink: StreamSink[T], portal: LoopPortal) -> None:
        self.is_closed = False
        self._stream = stream
        self._sink = sink
        self._portal = portal
        self._task: asyncio.Task[None] | None = None

    def resume(self) -> None:
        if self.is_closed:
            return
        if self._sink.has_capacity():
            task = asyncio.Task(self._read_items(), loop=self._portal.loop, name="headrace", eager_start=True)
            if not task.done():
                self._task = task
        else:
            self._sink.capacity_changed.waiters.append(self.resume)

    def abort(self) -> None:
        self._finish(PipelineError(LOOP_STOPPED_MESSAGE))

    def close_stream(self) -> None:
        if self._task:
            self._task.cancel()
            # A task of the portal, because `Loader.aclose` waits for those.
            self._portal.start_task(lambda _: self._close_after_read(), lambda error: None)
        else:  # this never suspends, so it leaves no task on a loop that is about to close
            asyncio.Task(self._close_after_read(), loop=self._portal.loop, eager_start=True)

    async def _close_after_read(self) -> None:
        if self._task:
            await asyncio.wait([self._task])
        await self._stream.aclose()

    async def _read_items(self) -> None:
        sink = self._sink
        try:
            while True:
                sink.consume(await anext(self._stream))
                if self.is_closed or not sink.has_capacity():
                    break
        except StopAsyncIteration:
            self._finish(None)
        except Exception as error:
            self._finish(error)
        except BaseException:
            self.abort()
            raise
        else:
            sink.capacity_changed.waiters.append(self.resume)
        finally:
            self._task = None  # a cancelled task's exception refers to the stream's frames

    def _finish(self, error: Exception | None) -> None:
        if not self.is_closed:
            self._sink.finish(error)
