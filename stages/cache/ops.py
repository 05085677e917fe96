"""The ops of `cache`. Every sample is encoded and decoded, so that cold and warm epochs are identical.

If the upstream stages can load any sample by its position (`allows_hoisting`), the cache is indexed: it stores
samples by position, and loads only the missing ones. Otherwise it is sequential, and stores one whole pass.
"""

from collections.abc import Callable, Hashable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path

from pipeline.extension import (
    ChunkKernel,
    ChunkStream,
    Length,
    OpenStream,
    PlanContext,
    ResultOwnership,
    RowKernel,
    SampleContext,
    SampleOp,
    ShardOp,
    Signature,
    SkipTrait,
    StageContext,
    StreamOp,
    StreamProperties,
    StreamRequest,
    Trait,
)
from stages.cache.directory import CacheDirectory
from stages.cache.opening import CacheVersion, StoreManager
from stages.cache.resume import export_skip_records, matches_checkpoint
from stages.cache.segment import load_small_samples
from stages.cache.skips import SkipRecorder
from stages.cache.store import IndexedStore, SequentialStore, Store
from stages.cache.streams import IndexedCacheReader, record_stream, replay_stream


class CacheOp(StreamOp):
    """Yields a reference to the encoded record of each sample, for `LoadOp` to decode."""

    kind = "cache"
    execution_summary = "a thread, which stores what is missing"
    traits = Trait.SHARES_STAGE_NUMBER | Trait.CACHES_BY_KEY | Trait.NEEDS_STABLE_ORDER

    def __init__(self, root: Path | None, version: CacheVersion, freeze: bool) -> None:
        self._root = root
        self._version = version
        self._freeze = freeze

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        random_stage = _find_frozen_stage(upstream)
        if random_stage and not self._freeze:
            raise _make_random_stage_error(random_stage)
        if self._root and upstream.unresumable_reason and self._version is None:
            raise ValueError(
                f"a disk cache can't detect that it is stale, so pass version=: {upstream.unresumable_reason}"
            )
        if upstream.allows_hoisting:
            return replace(upstream, randomized_by=None)
        if upstream.replaced_by:
            raise ValueError(
                f'{upstream.replaced_by} has on_error="replace", and a cache without random access would store '
                f"the replacements. There is none after {upstream.unindexed_since}: {upstream.index_advice}"
            )
        properties = upstream.as_streamed(self.name).with_replay(self.name)
        return replace(properties, randomized_by=None, order_randomized_by=None)

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT | SkipTrait.STORES_SAMPLES

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def get_signature(self, context: PlanContext) -> Signature | None:
        upstream = context.input_properties
        if upstream.allows_hoisting and not _find_frozen_stage(upstream):
            return None
        return {}

    def get_identity(self) -> object:
        return self._version

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        if context.input_properties.allows_hoisting:
            return self._read_indexed(upstream, context)
        return self._read_sequential(upstream, context)

    async def _read_indexed(self, open_keys: OpenStream, context: StageContext) -> ChunkStream:
        sample_count = context.get_source_length().local
        store = await self._open_store(partial(IndexedStore, size=sample_count), context)

        def load_samples(request: StreamRequest) -> ChunkStream:
            return context.input_streams[0](self._make_upstream_request(request, store, context))

        reader = IndexedCacheReader(store, context)
        async with aclosing(reader.read_chunks(open_keys(context.request), load_samples)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _read_sequential(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        store = await self._open_store(SequentialStore, context)
        request = self._make_upstream_request(context.request, store, context)
        if (
            store.index_rows is not None
            and matches_checkpoint(store.skipped.records, context)
            and not await _has_recovered_sample(store, upstream, request, context)
        ):
            for chunk in replay_stream(store, store.index_rows, context):
                yield chunk
            return
        skip_recorder = SkipRecorder(context)
        inputs = upstream(skip_recorder.observe_request(request))
        async with aclosing(record_stream(store, inputs, skip_recorder, context)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _make_upstream_request(
        self, request: StreamRequest, store: Store, context: StageContext
    ) -> StreamRequest:
        make_draw_error = None if self._freeze else _make_random_stage_error
        file_log = store.file_log or request.file_log
        return replace(_pin_request(request, context), make_draw_error=make_draw_error, file_log=file_log)

    async def _open_store[S: (IndexedStore, SequentialStore)](
        self, make_store: Callable[[CacheDirectory | None], S], context: StageContext
    ) -> S:
        manager: StoreManager[S] = context.get_resource(
            _get_store_key(context), lambda: StoreManager(self._root, self._version, make_store)
        )
        pinned_context = context.with_request(_pin_request(context.request, context))
        return await context.run_blocking(partial(manager.get_store, pinned_context))


def _get_store_key(context: StageContext) -> Hashable:
    """Return the key of the loader's store. Partitions share one if a position is the same sample in all."""
    has_sharded_input = any(
        isinstance(op, ShardOp) and stage.stage_id.owner != context.stage_id.owner
        for op, stage in context.list_upstream_stages()
    )
    if context.input_properties.allows_hoisting and not has_sharded_input:
        return context.state_key
    return context.state_key, context.request.ranks


def _make_random_stage_error(stage_name: str) -> ValueError:
    return ValueError(
        f"{stage_name} is random, and a cache after it would repeat one draw in every epoch: "
        "put the cache before it, or pass freeze=True"
    )


def _find_frozen_stage(upstream: StreamProperties) -> str | None:
    """Return the name of a random stage whose output the cache would store. An indexed cache stores no order."""
    if upstream.allows_hoisting:
        return upstream.randomized_by
    return upstream.randomized_by or upstream.order_randomized_by


async def _has_recovered_sample(
    store: SequentialStore, upstream: OpenStream, request: StreamRequest, context: StageContext
) -> bool:
    """Return whether a sample that the stored pass has skipped now loads. A resumed pass doesn't retry."""
    retry_keys = store.skipped.retry_keys
    if not len(retry_keys) or context.state_key in context.request.state or export_skip_records(context):
        return False
    skip_recorder = SkipRecorder(context)
    return skip_recorder.can_retry and await skip_recorder.has_recovered_sample(upstream, request, retry_keys)


def _pin_request(request: StreamRequest, context: StageContext) -> StreamRequest:
    """Return `request` with a fixed seed and epoch, so that samples don't depend on when they are stored."""
    frozen_stage = _find_frozen_stage(context.input_properties)
    if context.input_properties.allows_hoisting or not frozen_stage:
        # The samples must not depend on the partition that stores them either.
        request = replace(request, partition_index=None)
    seed = context.loader_seed if frozen_stage else 0
    return replace(request, seed=seed, epoch=0, state={})


class LoadOp(SampleOp):
    """Decodes a record on the executor of the next stage."""

    kind = "cache"
    traits = (
        Trait.SHARES_STAGE_NUMBER | Trait.COMMUTES_WITH_SHARD | Trait.RUNS_WITH_NEXT_STAGE | Trait.DEFERRABLE
    )
    result_ownership = ResultOwnership.STORED_OR_REUSED

    def __init__(self, *, is_on_disk: bool) -> None:
        self._is_on_disk = is_on_disk

    def get_signature(self, context: PlanContext) -> None:
        return None

    def get_identity(self) -> object:
        return []

    def make_kernel(self, context: SampleContext) -> RowKernel | ChunkKernel:
        row_kernel = RowKernel(methodcaller("load_sample"))
        if self._is_on_disk:
            return ChunkKernel(load_small_samples, row_kernel)
        return row_kernel
