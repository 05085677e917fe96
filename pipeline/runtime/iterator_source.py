"""Running an iterator source: on a thread, on an event loop, or as positions for tasks to read."""

from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import anyio

from pipeline.data.chunk import ChunkStream
from pipeline.data.keys import hash_keys, make_key_range
from pipeline.data.permutation import INFINITE_LENGTH, KeyOrder, Length
from pipeline.ops.iterator_source import IteratorSourceOp, IteratorTaskOp
from pipeline.ops.kinds import BatchOp
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.index import iter_key_chunks
from pipeline.runtime.sample_buffer import SampleBuffer
from pipeline.tasks.iterator_reader import open_async_iterable
from pipeline.util.file_log import record_opened_files
from pipeline.workers.captured_rngs import CapturedRng, find_captured_rngs
from pipeline.workers.inline_seeding import InlineSeeder, UserCall
from pipeline.workers.native_draw_watch import watch_native_draws
from pipeline.workers.native_draws import WatchedStage
from pipeline.workers.rng_switcher import rng_switcher

_SEED_BLOCK_SIZE = 256


async def read_iterator_positions(op: IteratorTaskOp, context: RuntimeContext) -> ChunkStream:
    """Yield sample indices indefinitely. The task that reaches the end of the iterator ends the stream."""
    with context.wrap_errors():
        op.source.register_iteration()
        op.start_epoch(context.request.epoch)
    for chunk in iter_key_chunks(KeyOrder(Length((INFINITE_LENGTH,)), lambda keys: keys), context):
        yield chunk


async def read_iterator_samples(
    op: IteratorSourceOp, collating_op: BatchOp | None, context: RuntimeContext
) -> ChunkStream:
    """Yield each sample as soon as the iterator has produced it."""
    op.register_iteration()
    op.start_epoch(context.request.epoch)
    producer = _Producer(op, collating_op, context)
    with context.run_in_background(producer.fill_buffer):
        async for chunk in producer.buffer.read_chunks():
            yield chunk


def _check_final_draws() -> Iterator[object]:
    """Report a native draw by the last samples before the stream ends. It yields nothing."""
    rng_switcher.check_native_draws()
    yield from ()


class _Producer:
    def __init__(self, op: IteratorSourceOp, collating_op: BatchOp | None, context: RuntimeContext) -> None:
        self.buffer = SampleBuffer(context, collating_op)
        self._op = op
        self._context = context
        self._iterable: Any = None  # what `open_iterator` returned
        self._consumer_state = context.epoch.resources.consumer_state
        self._epoch_number = self._consumer_state.epoch_number
        self._seed_block: tuple[int, list[int]] = (-1, [])  # a block's number, and its positions' seeds
        self._watched_stage = WatchedStage(op.name)

    async def fill_buffer(self) -> None:
        # A plain function may return an async iterable, which is detectable only after the call.
        if not self._op.is_async:
            await self._fill_on_thread()
        if not self.buffer.is_finished:
            await self._fill_on_loop()

    async def _fill_on_thread(self) -> None:
        read_samples: Callable[[], None] = self._read_samples
        if self._op.options.executor != "thread":
            read_samples = self._read_seeded_samples
        try:
            while not self.buffer.is_finished and (
                self._iterable is None or isinstance(self._iterable, Iterator)
            ):
                await self.buffer.wait_for_capacity()
                await self._context.run_blocking(
                    partial(self._read_and_record_files, read_samples), self.buffer.describe_next_sample
                )
        except anyio.get_cancelled_exc_class():
            self.buffer.stop_producer()
            if not self._op.is_one_shot:
                # A generator's clean-up belongs on the thread that ran it.
                self._context.get_runner().run(self._close_iterator)
            raise

    def _read_and_record_files(self, read_samples: Callable[[], None]) -> None:
        with record_opened_files(self._context.request.file_log):
            read_samples()

    def _read_seeded_samples(self) -> None:
        """Read samples with the random numbers that they would get in a worker."""
        make_draw_error = self._context.request.make_draw_error
        seeder = InlineSeeder(
            self._consumer_state,
            self._epoch_number,
            self._captured_rngs,
            self._get_call,
            records_draws=bool(make_draw_error),
        )
        with seeder.activate(), watch_native_draws(self._watched_stage, seeder, self.buffer.finish):
            if make_draw_error:
                self._read_samples(partial(self._raise_on_rng_use, seeder, make_draw_error))
            else:
                self._read_samples(lambda samples: chain(samples, _check_final_draws()))

    def _raise_on_rng_use(
        self, seeder: InlineSeeder, make_error: Callable[[str], Exception], samples: Iterator[object]
    ) -> Iterator[object]:
        for sample in samples:
            if seeder.detect_draws():
                raise make_error(self._op.name)
            yield sample
        rng_switcher.check_native_draws()

    @cached_property
    def _captured_rngs(self) -> list[CapturedRng]:
        return find_captured_rngs(self._op)

    def _get_call(self) -> UserCall:
        block_number, offset = divmod(self.buffer.produced_count, _SEED_BLOCK_SIZE)
        if block_number != self._seed_block[0]:
            start = block_number * _SEED_BLOCK_SIZE
            keys = make_key_range(self._context.stage_id.source_number, start, start + _SEED_BLOCK_SIZE)
            self._seed_block = (block_number, hash_keys(keys, self._context.seed).tolist())
        return UserCall(self._seed_block[1][offset], self._captured_rngs)

    def _read_samples(
        self, wrap_samples: Callable[[Iterator[Any]], Iterator[Any]] = lambda samples: samples
    ) -> None:
        try:
            if self._iterable is None:
                self._iterable = self._op.open_iterator()
            if isinstance(self._iterable, Iterator):
                self.buffer.fill_from(wrap_samples(self._iterable))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._context.is_preview:
                raise
            self.buffer.finish(self._wrap_error(error))

    def _close_iterator(self) -> None:
        iterable = self._pop_iterable()
        if isinstance(iterable, Generator | Coroutine):
            with suppress(Exception):  # nothing waits for this epoch any more
                iterable.close()

    def _pop_iterable(self) -> Any:
        iterable = self._iterable
        self._iterable = None
        return iterable

    async def _fill_on_loop(self) -> None:
        open_iterator = self._op.open_iterator if self._iterable is None else self._pop_iterable
        open_samples = partial(open_async_iterable, open_iterator)
        handle = self._context.start_user_task(
            lambda _: self.buffer.fill_from_async(open_samples, self._wrap_error), self.buffer.finish
        )
        try:
            await anyio.sleep_forever()
        finally:
            handle.cancel()

    def _wrap_error(self, error: BaseException) -> Exception:
        position = self.buffer.produced_count
        keys = make_key_range(self._context.stage_id.source_number, position, position + 1)
        return self._context.make_error(error, keys[0])
