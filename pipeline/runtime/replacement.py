"""`on_error="replace"`: loading another sample into the position of each one that failed.

A failed sample arrives as a `Placeholder` with its failures. A second stream through the same stages loads the
replacement, which then takes over the failed sample's key (source, position, salt). So later stages and
checkpoints see the same keys whether or not a sample fails.
"""

from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import gcd

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import POSITION, SOURCE, Keys, hash_keys, hash_values
from pipeline.data.permutation import KeyOrder
from pipeline.data.placeholder import Placeholder, StageFailure, find_failed_samples, is_elided
from pipeline.data.skip_journal import Skip, SkipLog, Substitution
from pipeline.ops.base import Trait
from pipeline.ops.context import Demand, StreamRequest
from pipeline.planning.context import build_order
from pipeline.planning.nodes import IndexNode, Node, get_node_steps
from pipeline.runtime.channel import Channel
from pipeline.runtime.context import EpochRuntime, RuntimeContext
from pipeline.runtime.failure_counter import FailureCounter
from pipeline.runtime.skip_tracker import SkipMarker, format_replay_failure
from pipeline.util.errors import logger

# How many candidates are tried for one position, unless `max_failures` is larger.
_MIN_CANDIDATE_LIMIT = 100


class Replacer:
    """Replaces the failed samples of one pass over the output of `node`, and counts them in stream order."""

    def __init__(self, epoch: EpochRuntime, node: Node, request: StreamRequest) -> None:
        step = next(step for step in get_node_steps(node) if step.replaces_failures)
        index = epoch.plan.indexes_by_owner[step.id.owner]
        self._route = epoch.plan.skip_routes.by_replacing_step[step]
        self._candidates = _CandidateLoader(node, index, epoch.make_context(index.source, request))
        self._journal = request.skips
        stage_keys = [str(step.id) for step in epoch.plan.steps if step.op.options.replaces_failures]
        own_keys = [key for key in stage_keys if key.startswith(index.source.id.prefix)]
        self.failure_counter = FailureCounter(own_keys, request.state)
        self._input_count = 0
        # If a later stage resumes by replay, checkpoints record the replacements, so that it gets the same input.
        self._log: SkipLog | None = None
        logs = {}
        if self._route.is_replayed:
            log_key = f"{index.source.id}:replace"
            self._log = request.skips.get_log(log_key, request.pass_path)
            logs[log_key] = self._log
        self._marker = SkipMarker(logs)

    async def aclose(self) -> None:
        await self._candidates.aclose()

    async def replace_failures(self, chunks: ChunkStream) -> ChunkStream:
        """Yield `chunks` with a replacement for each failed sample."""
        async with aclosing(chunks):
            async for chunk in chunks:
                async for part in self._replace_in_chunk(chunk):
                    yield part

    async def _replace_in_chunk(self, chunk: Chunk) -> ChunkStream:
        start_index = self._input_count
        self._input_count += len(chunk)
        failed_samples = {}
        if self._journal.has_placeholders:
            failed_samples = find_failed_samples(chunk.items)
        recorded_rows = {}
        if self._log:
            recorded_rows = self._log.find_recorded_skips(chunk.keys, start_index)
        chunk = self._marker.add_marks(chunk, start_index, 0, range(len(chunk)))

        start = 0
        for row in sorted(failed_samples.keys() | recorded_rows.keys()):
            if start < row:
                yield self.failure_counter.add_to_states(chunk.slice(start, row))
            counts_before = self.failure_counter.counts
            replaced = await self._replace_sample(
                chunk.slice(row, row + 1), start_index + row, failed_samples.get(row)
            )
            yield self.failure_counter.add_change_to_states(replaced, counts_before)
            start = row + 1
        if start < len(chunk):
            yield self.failure_counter.add_to_states(chunk.slice(start))

    async def _replace_sample(
        self, sample: Chunk, input_index: int, placeholder: Placeholder | None
    ) -> Chunk:
        """Return the replacement of `sample`. `placeholder` is None if only the checkpoint says that it failed."""
        key_hash = int(hash_keys(sample.keys)[0])
        recorded = None
        if self._log:
            recorded = self._log.substitutions.get(key_hash)
        failures = placeholder.failures if placeholder else ()
        if recorded:
            stage_keys = recorded.stage_keys
            for stage_key in stage_keys:
                self.failure_counter.add_failure(stage_key)
            if is_elided(sample.samples[0]):
                return sample
        else:
            self._validate_replay(failures[0], input_index)
            stage_keys = [failure.stage_key for failure in failures]
            for failure in failures:
                self.failure_counter.add_limited_failure(*failure)

        first_draw = recorded.draw_number if recorded else 0
        draw_number, replacement = await self._load_replacement(
            sample.keys, input_index, first_draw, failures
        )
        if self._log:
            self._log.substitutions[key_hash] = Substitution(draw_number, stage_keys)
            self._log.skips[key_hash] = Skip(input_index, was_loaded=False)
        for failure in failures:
            logger.warning(
                "replaced a sample with %s: %s", self._candidates.describe(replacement), failure.error
            )
        return Chunk(sample.keys, replacement.items, sample.get_state_at, replacement.nbytes)

    async def _load_replacement(
        self, keys: Keys, input_index: int, first_draw: int, failures: tuple[StageFailure, ...]
    ) -> tuple[int, Chunk]:
        """Return the first candidate from `first_draw` on that loads, and its draw number."""
        last_failure = next(iter(failures), None)
        failed_count = 0
        for draw_number, candidate_keys in self._candidates.iter_draws(keys, first_draw):
            candidate = await self._candidates.load_sample(candidate_keys)
            placeholder = find_failed_samples(candidate.items).get(0)
            if placeholder is None:
                # An indexed `chain` changes the keys, so only its output shows that the failed sample was drawn.
                if not _is_same_sample(candidate.keys, keys):
                    return draw_number, candidate
                continue
            last_failure = placeholder.failures[0]
            self._validate_replay(last_failure, input_index)
            # Not counted: a bad sample counts once, at its own position.
            logger.info("a replacement failed, so another is drawn: %s", last_failure.error)
            failed_count += 1
            if failed_count >= max(last_failure.max_failures, _MIN_CANDIDATE_LIMIT):
                break
        assert last_failure is not None
        error = failures[0].error if failures else last_failure.error
        details = f"{failed_count} others failed too, with max_failures={last_failure.max_failures}"
        error.args = (f'{error} (on_error="replace" found no sample that loads: {details})',)
        raise error

    def _validate_replay(self, failure: StageFailure, input_index: int) -> None:
        """Raise `failure` if a later stage is replaying this position, and depends on the value that it had."""
        if self._log is None:
            return
        window_keys = self._log.find_windows(input_index)
        for step in self._route.downstream:
            if str(step.id) in window_keys and step not in self._route.reachable:
                failure.error.args = (format_replay_failure(failure.error, "replacing", step),)
                raise failure.error


class _CandidateLoader:
    """Draws the candidates to replace a sample, and loads them through the stages up to `node`."""

    def __init__(self, node: Node, index: IndexNode, source_context: RuntimeContext) -> None:
        self._node = node
        self._index = index
        self._context = source_context
        self._feed = Channel(0, 0)
        self._outputs: ChunkStream | None = None

    @cached_property
    def _population(self) -> KeyOrder:
        """The samples that may be drawn: those that `split`, `select` and the like have kept, on all ranks."""
        steps = self._index.order_steps
        stop = 0
        for step_count, step in enumerate(steps, 1):
            properties = step.input_properties
            has_fixed_order = not (properties.order_varied_by or properties.unindexed_since)
            is_fixed_slice = Trait.NEEDS_STABLE_ORDER in step.op.traits and has_fixed_order
            if Trait.SELECTS_SUBSET in step.op.traits or is_fixed_slice:
                stop = step_count
        index = IndexNode(self._index.source, steps[:stop])
        return build_order(self._context.plan, index, self._context.request)

    def iter_draws(self, failed_keys: Keys, first_draw: int) -> Iterator[tuple[int, Keys]]:
        """Yield the number and key of each other sample of the population, in an order that `failed_keys` decides."""
        key_hash = int(hash_keys(failed_keys, hash_values(self._context.seed, "replace"))[0])
        size = self._population.length.local
        strides = count(hash_values(key_hash) % size)
        stride = next(stride for stride in strides if gcd(stride, size) == 1)
        for draw_number in range(first_draw, size):
            position = (key_hash + draw_number * stride) % size
            # The salt gives the replacement other random draws than it has at its own position.
            key = (self._context.stage_id.source_number, position, key_hash >> 1)
            keys = self._population.resolve_keys(np.array([key], np.int64))
            if not _is_same_sample(keys, failed_keys):
                yield draw_number, keys

    async def load_sample(self, keys: Keys) -> Chunk:
        """Return the sample that has the one key in `keys`, or its `Placeholder` if it fails."""
        if self._outputs is None:
            request = replace(
                self._context.request,
                state={},
                needed_outputs=None,
                demand=Demand(),
                feed=self._feed.read_chunks(),
                replacement_source=self._context.stage_id,
            )
            epoch = self._context.epoch
            self._outputs = epoch.open_node(epoch, self._node, request)
        self._feed.put(Chunk(keys, None, lambda offset: {}))
        return await anext(self._outputs)

    def describe(self, sample: Chunk) -> str:
        return self._context.format_key(sample.keys[0])

    async def aclose(self) -> None:
        if self._outputs is not None:
            await self._outputs.aclose()


def needs_replacer(node: Node, request: StreamRequest) -> bool:
    """Return whether the failed samples in the output of `node` must be replaced."""
    if request.replacement_source is not None:
        return False
    return any(step.replaces_failures for step in get_node_steps(node))


async def replace_in_stream(chunks: ChunkStream, replacer: Replacer) -> ChunkStream:
    async with aclosing(replacer), aclosing(replacer.replace_failures(chunks)) as outputs:
        async for chunk in outputs:
            yield chunk


def _is_same_sample(keys: Keys, other_keys: Keys) -> bool:
    return np.array_equal(keys[0, [SOURCE, POSITION]], other_keys[0, [SOURCE, POSITION]])
