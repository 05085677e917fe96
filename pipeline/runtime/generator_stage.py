"""Running an `@stage` generator on the user's event loop, between a channel and a sample buffer."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.delivery_tracker import GeneratorLog, SpanReader, make_offset_state_fn
from pipeline.data.keys import POSITION
from pipeline.ops.context import Demand, OpenStream
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.kinds import BatchOp
from pipeline.runtime.channel import Channel, get_read_ahead_capacity, open_channel
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.frontier_log import FrontierLog
from pipeline.runtime.generator_inputs import PendingInputs
from pipeline.runtime.generator_state import UserGenerator
from pipeline.runtime.portal import TaskHandle
from pipeline.runtime.sample_buffer import SampleBuffer
from pipeline.util.errors import PipelineError
from pipeline.util.notifier import yield_to_loop


async def run_generator(
    op: GeneratorOp, collating_op: BatchOp | None, upstream: OpenStream, context: RuntimeContext
) -> ChunkStream:
    buffer = SampleBuffer(context, collating_op)
    chunks = upstream(replace(context.request, demand=Demand()))
    with open_channel(chunks, context, get_read_ahead_capacity(context)) as channel:
        generator_input = _GeneratorInput(channel, buffer, context)

        async def fill_buffer(handle: TaskHandle) -> None:
            async with aclosing(generator_input.iter_samples()) as samples:
                open_outputs = partial(generator_input.open_outputs, op, samples)
                await buffer.fill_from_async(open_outputs, generator_input.wrap_error)

        handle = context.start_user_task(fill_buffer, buffer.finish)
        try:
            async for chunk in buffer.read_chunks():
                yield generator_input.attach_states(chunk)
        finally:
            handle.cancel()
        if generator_input.upstream_error:  # the generator caught it, which would silently shorten the epoch
            raise generator_input.upstream_error
        generator_input.complete_inputs()


async def _record_outputs(generator: UserGenerator, pending_inputs: PendingInputs) -> AsyncGenerator[Any]:
    async with aclosing(generator):
        async for output in generator:
            pending_inputs.add_output(output)
            yield output


class _GeneratorInput:
    """The samples that the generator iterates. It remembers the latest, to name it in an error."""

    def __init__(self, channel: Channel, buffer: SampleBuffer, context: RuntimeContext) -> None:
        self.upstream_error: PipelineError | None = None
        self._channel = channel
        self._buffer = buffer
        self._context = context
        self._chunk: Chunk | None = None
        self._sample_index = 0
        self._output_log = GeneratorLog() if context.input_properties.tracks_delivery else None
        self._pending_inputs: PendingInputs | None = None
        self._span_reader = SpanReader()
        self._frontier_log = FrontierLog(context) if context.list_skipping_stages() else None

    def open_outputs(self, op: GeneratorOp, samples: AsyncIterator[Any]) -> AsyncIterator[Any]:
        outputs = op.open_generator(samples)
        if self._output_log is None:
            return outputs
        generator = cast("UserGenerator", outputs)
        self._pending_inputs = PendingInputs(generator, samples, self._output_log)
        return _record_outputs(generator, self._pending_inputs)

    async def iter_samples(self) -> AsyncGenerator[Any]:
        while True:
            await yield_to_loop()
            try:
                chunk = await self._buffer.wait_idle(self._channel.get())
            except PipelineError as error:
                self.upstream_error = error
                raise
            if chunk is None:
                return
            self._chunk = chunk
            for sample_index, sample in enumerate(chunk.samples):
                self._sample_index = sample_index
                if self._pending_inputs:
                    spans = self._span_reader.advance_to(chunk.get_state_at(sample_index + 1))
                    self._pending_inputs.add_input(sample, spans)
                if self._frontier_log:
                    self._frontier_log.add_input(self._buffer.produced_count, chunk, sample_index)
                yield sample

    def attach_states(self, outputs: Chunk) -> Chunk:
        """Return `outputs` with the state entries that `SkipJournal` and `DeliveryTracker` need."""
        if self._frontier_log:
            outputs = self._frontier_log.add_frontiers(outputs)
        if self._output_log is None:
            return outputs
        start = int(outputs.keys[0, POSITION])
        return outputs.with_state_fn(make_offset_state_fn(self._context.state_key, self._output_log, start))

    def complete_inputs(self) -> None:
        """Mark the queue items that the finished generator has read as delivered, once its outputs are."""
        if self._pending_inputs:
            self._pending_inputs.complete_all()

    def wrap_error(self, error: BaseException) -> Exception:
        if self.upstream_error:
            return self.upstream_error
        if self._chunk is None:
            return self._context.make_error(error)
        index = self._sample_index
        return self._context.make_error(error, self._chunk.keys[index], self._chunk.samples[index])
