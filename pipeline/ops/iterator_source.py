"""Sources that can only be iterated from the start. They resume by reading again and discarding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.ops.base import Op, Signature, Trait
from pipeline.ops.context import PlanContext, SampleContext
from pipeline.ops.kernels import IteratorKernel, ResultOwnership
from pipeline.ops.kinds import SampleOp, SourceOp
from pipeline.ops.properties import StreamProperties


class IteratorSourceOp(SourceOp):
    """An `IteratorFactory` that the runtime reads on a thread, or on an event loop if it is async."""

    traits = Trait.PROPAGATES_EXECUTOR
    is_async = False
    is_one_shot = False  # the samples can be read only once, as from a generator object
    _was_read = False

    def open_iterator(self) -> Any:
        """Return an iterator, an async iterable, or a coroutine that returns either."""
        raise NotImplementedError

    def make_reuse_error(self) -> Exception:
        """Return the error for a second pass over a one-shot source."""
        raise NotImplementedError

    def register_iteration(self) -> None:
        """Record in the user's process that an iteration starts. Raise if a one-shot source was read before."""
        if self._was_read and self.is_one_shot:
            raise self.make_reuse_error()
        self._was_read = True

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(f"{self.name}, which can only be iterated")
        if self.is_one_shot:
            return properties.as_unresumable(
                f"{self.name} reads an iterator, which can't be read again: pass its function"
            )
        return properties

    def get_signature(self, context: PlanContext) -> Signature:
        return {"length": None}

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        if self.options.executor in ("process", "ray") or self.options.has_error_or_rate_options:
            return (IteratorTaskOp(self),)
        return (self,)


class IteratorTaskOp(SourceOp, SampleOp):
    """An iterator source that is read in tasks: in a worker, or with a timeout, retries or a rate.

    Its inputs are the sample positions 0, 1, 2 and so on. Its tasks run one at a time, on one worker.
    """

    traits = SampleOp.traits | Trait.CALLS_USER_CODE | Trait.OFFLOADABLE
    result_ownership = ResultOwnership.STORED_OR_REUSED

    def __init__(self, source: IteratorSourceOp) -> None:
        self.source = source
        self.kind = source.kind
        self.label = source.label
        self.is_async = source.is_async
        self.options = replace(source.options, ordered=True, concurrency=None)

    @property
    def may_drop_samples(self) -> bool:
        return True

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return self.source.infer_properties(upstream)

    def get_signature(self, context: PlanContext) -> Signature:
        return self.source.get_signature(context)

    def get_identity(self) -> object:
        return self.source.get_identity()

    def start_epoch(self, epoch: int) -> None:
        self.source.start_epoch(epoch)

    def make_kernel(self, context: SampleContext) -> IteratorKernel:
        return IteratorKernel(self.source)
