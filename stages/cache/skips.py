"""Retrying the samples that `on_error` skipped while a sequential cache was stored, in case they now load.

A sequential cache stores one whole pass of its upstream. A key identifies a sample: (source, position, salt).
"""

from contextlib import aclosing
from dataclasses import replace

import numpy as np

from pipeline.extension import (
    BatchOp,
    GroupingOp,
    IntArray,
    IteratorTaskOp,
    Keys,
    Op,
    OpenStream,
    PrefetchOp,
    SampleOp,
    ShardOp,
    SkipJournal,
    StageContext,
    StageError,
    StreamRequest,
    Trait,
    WorkerCrashed,
)


class SkipRecorder:
    """Collects the keys of the samples whose upstream failure may be transient."""

    def __init__(self, context: StageContext) -> None:
        self._stages = context.list_upstream_stages()
        self._forward_skip = context.request.on_skip
        self._keys: list[IntArray] = []

    @property
    def is_source_repeatable(self) -> bool:
        """False if a second pass may give other samples or none, as with an iterator or a queue."""
        source, stage = self._stages[0]
        return not source.infer_properties(stage.input_properties).unresumable_reason

    @property
    def can_retry(self) -> bool:
        """Whether the upstream stages can run on only the source samples that have the skipped keys."""
        source, _ = self._stages[0]
        if not self.is_source_repeatable or source.inputs or isinstance(source, IteratorTaskOp):
            return False
        ops = [op for op, stage in self._stages[1:] if not stage.is_hoisted]
        while ops and isinstance(ops[-1], BatchOp | SampleOp) and not ops[-1].options.skips_failures:
            ops.pop()
        return all(map(_keeps_keys, ops))

    def get_keys(self) -> Keys:
        return np.array(self._keys, np.int64).reshape(-1, 3)

    def observe_request(self, request: StreamRequest) -> StreamRequest:
        return replace(request, on_skip=self._record_skip)

    async def has_recovered_sample(self, upstream: OpenStream, request: StreamRequest, keys: Keys) -> bool:
        """Run `upstream` on `keys`, and return whether any of them no longer fails."""
        # The retry is not part of the epoch, so checkpoints must not record its skips.
        request = replace(self.observe_request(request), selected_keys=keys, skips=SkipJournal())
        async with aclosing(upstream(request)) as chunks:
            async for chunk in chunks:
                if len(chunk):
                    return True
        return len(self._keys) < len(keys)

    def _record_skip(self, state_key: str, key: IntArray, error: StageError) -> None:
        if self._forward_skip:
            self._forward_skip(state_key, key, error)
        if not self._is_permanent(state_key, error):
            self._keys.append(key)

    def _is_permanent(self, state_key: str, error: StageError) -> bool:
        """Return whether a built-in stage has rejected the content of its input, such as a corrupt image."""
        op, stage = next((op, stage) for op, stage in self._stages if stage.state_key == state_key)
        cause = error.__cause__
        is_interrupted = isinstance(error, WorkerCrashed) or isinstance(cause, MemoryError | TimeoutError)
        if is_interrupted or Trait.CALLS_USER_CODE in op.traits or _is_async(op):
            return False
        if not isinstance(cause, OSError):
            return isinstance(cause, ValueError)
        # Pillow reports corrupt content as an OSError without an errno, but so may a source or a download.
        may_be_network_error = stage.stage_id.number == 0 or any(_is_async(op) for op, _ in self._stages)
        return cause.errno is None and not may_be_network_error


def _is_async(op: Op) -> bool:
    return isinstance(op, SampleOp) and op.is_async


def _keeps_keys(op: Op) -> bool:
    return isinstance(op, SampleOp | PrefetchOp | ShardOp) and not isinstance(op, GroupingOp)
