"""The base op of `to_torch` and `to_jax`, which move the arrays of each item (a sample or a batch) to a device."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.extension import (
    Chunk,
    ChunkStream,
    ConsumerOp,
    FieldPath,
    Length,
    PlanContext,
    StageContext,
    Trait,
    format_path,
)


class DeviceTransferOp(ConsumerOp):
    """Runs on a dedicated thread of the user's process, which owns the devices."""

    execution_summary = "a thread of its own"
    bottleneck_advice = "Give it whole batches, and as few bytes as you can: normalize after it"
    traits = Trait.COMMUTES_WITH_SHARD | Trait.RANK_INDEPENDENT

    def transfer_item(self, item: object, consumer_context: Any) -> object:
        """Return `item` with its arrays on the device. This may block."""
        raise NotImplementedError

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        async for chunk in chunks:
            # Rebinding `chunk` releases the inputs, so that their slab (pooled buffer) can be reused.
            chunk, error = await self._transfer_chunk(chunk, context)
            if len(chunk):
                yield chunk
            if error:
                raise error

    async def _transfer_chunk(self, chunk: Chunk, context: StageContext) -> tuple[Chunk, Exception | None]:
        """Return the transferred items up to the first that fails, and its error."""
        transfer = partial(self._transfer_items, chunk.samples, context.consumer_context)
        outputs, cause = await context.run_blocking(transfer, partial(context.format_key, chunk.keys[0]))
        count = len(outputs)
        error = None
        if cause is not None:
            error = context.make_error(cause, chunk.keys[count], chunk.samples[count])
        return replace(chunk.slice(0, count), items=outputs), error

    def _transfer_items(
        self, items: list[object], consumer_context: object
    ) -> tuple[list[object], Exception | None]:
        outputs: list[object] = []
        try:
            for item in items:
                outputs.append(self.transfer_item(item, consumer_context))
        except Exception as error:
            return outputs, error
        return outputs, None


def is_numeric(value: object) -> bool:
    """Return whether `value` is a numeric numpy array or scalar. A masked array is not: it would lose its mask."""
    if not isinstance(value, np.ndarray | np.generic):
        return False
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        return False
    return value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"


def format_batch_path(path: FieldPath) -> str:
    """Describe the field at `path` of a batch, for an error message."""
    return format_path(path) if path else "the batch"
