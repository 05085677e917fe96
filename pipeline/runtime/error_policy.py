"""Turning a task's result into chunks, and applying `on_error` to its failures in stream order."""

import inspect
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.columns import Samples
from pipeline.data.delivery_tracker import acknowledge_dropped, find_sample_spans
from pipeline.data.drop_log import DropLog
from pipeline.data.keys import IntArray
from pipeline.data.placeholder import Placeholder, StageFailure, find_failed_samples
from pipeline.data.skip_journal import Skip
from pipeline.data.state import remap_state_fn
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.failure_counter import FailureCounter
from pipeline.runtime.skip_tracker import SkipMarker, SkipTracker
from pipeline.tasks.task import SampleFailure, TaskResult
from pipeline.util.errors import StageError, logger, make_stage_error
from pipeline.util.validation import is_async


class ErrorPolicy:
    """Counts failures here, in stream order, so that `max_failures` means the same on every executor."""

    def __init__(self, contexts: Sequence[RuntimeContext], drop_log: DropLog | None) -> None:
        self._drop_log = drop_log
        self._contexts = contexts
        self._journal = contexts[0].request.skips
        # Unused inside a branch (`feed` is set), where a sample's state also covers samples of other branches.
        self._delivery_tracker = (
            contexts[0].request.delivery_tracker if contexts[0].request.feed is None else None
        )
        self._skip_trackers = {
            stage_index: SkipTracker(context)
            for stage_index, context in enumerate(contexts)
            if context.stage_id in context.plan.skip_routes.by_stage
        }
        trackers = self._skip_trackers.values()
        stage_keys = [tracker.state_key for tracker in trackers]
        self._failure_counter = FailureCounter(stage_keys, contexts[0].request.state)
        self._skip_marker = SkipMarker(
            {tracker.state_key: tracker.log for tracker in trackers if tracker.log}
        )
        self._input_count = 0

    async def emit_samples(self, inputs: Chunk, result: TaskResult) -> ChunkStream:
        """Yield the outputs for `inputs`, up to a failure that is not skipped."""
        start_index = self._input_count
        self._input_count += result.input_count
        keys = inputs.keys[: result.input_count]
        recorded_skips = {
            row: (stage_index, skip)
            for stage_index, tracker in self._skip_trackers.items()
            for row, skip in tracker.find_recorded_skips(keys, start_index).items()
        }
        failed_inputs = {}
        if self._journal.has_placeholders and isinstance(inputs.items, list):
            failed_inputs = find_failed_samples(inputs.items[: result.input_count])
        if not result.dropped_indices and not recorded_skips and not failed_inputs:
            if result.items:
                chunk = Chunk(keys, result.items, inputs.get_state_at, result.nbytes)
                chunk = self._add_marks(chunk, start_index, 0, range(len(keys)))
                yield self._failure_counter.add_to_states(chunk)
            return
        failures = {failure.sample_index: failure for failure in result.failures}
        if self._delivery_tracker:
            acknowledge_dropped(inputs, set(result.dropped_indices) - failures.keys())
        has_output = np.ones(result.input_count, bool)
        has_output[np.fromiter(result.dropped_indices, np.intp, len(result.dropped_indices))] = False
        input_rows = np.flatnonzero(has_output)

        def make_chunk(rows: IntArray, items: Samples, first_input: int, nbytes: int) -> Chunk:
            get_state_at = remap_state_fn(inputs.get_state_at, rows + 1, first_input)
            chunk = Chunk(keys.take(rows, 0), items, get_state_at, nbytes)
            return self._add_marks(chunk, start_index, first_input, rows)

        def slice_outputs(first_input: int, stop_input: int) -> Iterator[Chunk]:
            start, stop = input_rows.searchsorted([first_input, stop_input]).tolist()
            if stop > start:
                nbytes = result.nbytes * (stop - start) // len(input_rows)
                chunk = make_chunk(input_rows[start:stop], result.items[start:stop], first_input, nbytes)
                yield self._failure_counter.add_to_states(chunk)

        first_input = 0
        for row in sorted(failures.keys() | recorded_skips.keys() | failed_inputs.keys()):
            for chunk in slice_outputs(first_input, row):
                yield chunk
            counts_before = self._failure_counter.counts
            if row in failures:
                is_fatal = result.has_fatal_failure and failures[row] is result.failures[-1]
                placeholder = await self._skip_failure(
                    failures[row], inputs, start_index, recorded_skips.get(row), is_fatal=is_fatal
                )
            elif row in failed_inputs:
                placeholder = failed_inputs[row]
            else:
                placeholder = self._skip_loaded_sample(keys[row], *recorded_skips[row])
            if placeholder:
                chunk = make_chunk(np.array([row]), [placeholder], row, 0)
                yield self._failure_counter.add_change_to_states(chunk, counts_before)
            first_input = row + 1
        for chunk in slice_outputs(first_input, result.input_count):
            yield chunk

    async def emit_batches(self, inputs: Chunk, ends: list[int], result: TaskResult) -> ChunkStream:
        """Yield the batches of `inputs`, each with the key of its first sample. Any failure is fatal."""
        if result.items:
            keys = inputs.keys[[0, *ends[: len(result.items) - 1]]]
            yield Chunk(keys, result.items, remap_state_fn(inputs.get_state_at, ends), result.nbytes)
        for failure in result.failures:
            raise self._make_error(failure, inputs)

    def _add_marks(self, outputs: Chunk, start_index: int, first_row: int, rows: IntArray | range) -> Chunk:
        """Return `outputs` with the state entries of the logs. See `SkipMarker.add_marks` for the arguments."""
        outputs = self._skip_marker.add_marks(outputs, start_index, first_row, rows)
        if self._drop_log is None:
            return outputs
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        return self._drop_log.add_outputs(outputs, start_index + first_row, start_index + rows)

    def _make_error(self, failure: SampleFailure, inputs: Chunk) -> StageError:
        context = self._contexts[failure.stage_index]
        error = context.make_error(failure.error, inputs.keys[failure.sample_index], failure.sample)
        if self._delivery_tracker:
            self._delivery_tracker.record_failure(error, find_sample_spans(inputs, failure.sample_index))
        context.metrics.failure_count += 1
        return error

    def _skip_loaded_sample(self, key: IntArray, stage_index: int, skip: Skip) -> Placeholder | None:
        """Skip a sample that has loaded, because the run that saved the checkpoint skipped and reported it."""
        context = self._contexts[stage_index]
        self._failure_counter.add_failure(context.state_key)
        if context.request.on_skip:
            error = context.make_error(RuntimeError("it was skipped before the checkpoint"), key)
            context.request.on_skip(context.state_key, key, error)
        return self._skip_trackers[stage_index].repeat_skip(skip)

    async def _skip_failure(
        self,
        failure: SampleFailure,
        inputs: Chunk,
        start_index: int,
        recorded_skip: tuple[int, Skip] | None,
        *,
        is_fatal: bool,
    ) -> Placeholder | None:
        """Raise the failure, or count and report it. Return the sample's placeholder, if it needs one."""
        context = self._contexts[failure.stage_index]
        op = context.step.op
        error = self._make_error(failure, inputs)
        if is_fatal or not op.options.skips_failures:
            raise error
        max_failures = op.options.max_failures
        if op.options.replaces_failures:  # the `Replacer` counts and reports it
            assert max_failures is not None
            self._journal.has_placeholders = True
            return Placeholder.for_failures(StageFailure(context.state_key, error, max_failures))
        self._failure_counter.add_limited_failure(context.state_key, error, max_failures)
        row = failure.sample_index
        if recorded_skip:
            stage_index, skip = recorded_skip
            placeholder = self._skip_trackers[stage_index].repeat_skip(skip)
        else:
            tracker = self._skip_trackers[failure.stage_index]
            placeholder = tracker.add_skip(inputs.keys[row], start_index + row, error)
        await self._report_skip(error, context, inputs, row)
        return placeholder

    async def _report_skip(self, error: StageError, context: RuntimeContext, inputs: Chunk, row: int) -> None:
        op = context.step.op
        if context.request.on_skip:
            context.request.on_skip(context.state_key, inputs.keys[row], error)
        on_error = op.options.on_error
        if not callable(on_error):
            logger.warning("skipped a sample: %s", error)
            self._acknowledge_skip(inputs, row)
            return

        async def call_on_error() -> None:
            if tracker := self._delivery_tracker:
                # Closing the loader cancels an `async def`, so its item is acknowledged only when it returns.
                spans = [] if is_async(on_error) else find_sample_spans(inputs, row)
                if not tracker.try_acknowledge(spans):
                    return  # the item is back in its queue, and the next epoch reports it
            result = on_error(error)
            if inspect.isawaitable(result):
                await result
            self._acknowledge_skip(inputs, row)

        # On the consumer's loop, where the callback can resolve a service's futures.
        callback_error = await context.epoch.get_consumer_portal().run_callback(call_on_error)
        if callback_error:
            self._acknowledge_skip(inputs, row)
            raise make_stage_error(f"on_error of {op.name}", error.where, callback_error, error.sample)

    def _acknowledge_skip(self, inputs: Chunk, row: int) -> None:
        if self._delivery_tracker:
            acknowledge_dropped(inputs, [row])
