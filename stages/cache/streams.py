"""Filling a cache's store from the upstream stages, and streaming its records.

A record is an encoded sample. A chunk is consecutive samples with their keys (source, position, salt). The saved
count is the number of samples that were delivered before the checkpoint being resumed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.extension import (
    POSITION,
    SALT,
    Chunk,
    ChunkStream,
    FanOut,
    IntArray,
    MergeInput,
    OpenStream,
    Placeholder,
    SkipRecord,
    StageContext,
    State,
    StateFn,
    find_failed_samples,
    find_placeholders,
    logger,
    make_frontier_entry,
    offset_state_fn,
    with_counter,
    with_entries,
)
from stages.cache.codec import EncodedSample
from stages.cache.credentials import encode_without_credentials, has_upstream_credentials
from stages.cache.index_file import SkippedSamples
from stages.cache.resume import adopt_stored_skips, export_skip_records
from stages.cache.segment import DetachedRecord
from stages.cache.skips import SkipRecorder
from stages.cache.store import KEY_COLUMNS, OFFSET_COLUMN, IndexedStore, SequentialStore, Store

_MAX_CHUNK_SAMPLES = 4096


def replay_stream(store: SequentialStore, rows: IntArray, context: StageContext) -> Iterator[Chunk]:
    """Yield the records of a complete store from the saved count on. Each row has a key and an offset."""
    entries = adopt_stored_skips(store.skipped.records, context)
    for start in range(context.get_saved_state(), len(rows), _MAX_CHUNK_SAMPLES):
        chunk_rows = rows[start : start + _MAX_CHUNK_SAMPLES]
        records = store.get_records(chunk_rows[:, OFFSET_COLUMN])
        yield Chunk(
            chunk_rows[:, KEY_COLUMNS], records, with_entries(entries, with_counter(context.state_key, start))
        )


async def record_stream(
    store: SequentialStore, chunks: ChunkStream, skip_recorder: SkipRecorder, context: StageContext
) -> ChunkStream:
    """Store a whole pass of `chunks`, and yield its records from the saved count on."""
    recording_token = object()

    def store_chunk(chunk: Chunk) -> tuple[list[DetachedRecord | Placeholder], Exception | None]:
        placeholder_rows = np.empty(0, np.int64)
        if context.request.skips.has_placeholders:
            placeholder_rows = find_placeholders(chunk.samples)
        loaded = chunk.take(np.delete(np.arange(len(chunk)), placeholder_rows))
        encoded_samples, error = _encode_samples(loaded, store, context)
        store.add_records(recording_token, loaded.keys[: len(encoded_samples)], encoded_samples)
        records: list[DetachedRecord | Placeholder] = [*_make_detached_records(encoded_samples, store)]
        for row in placeholder_rows.tolist():
            if row <= len(records):  # otherwise the placeholder comes after the sample that failed
                records.insert(row, chunk.samples[row])
        return records, error

    resume_count = context.get_saved_state()
    stored_count = 0
    async with aclosing(chunks):
        await context.run_blocking(partial(store.start_recording, recording_token))
        async for chunk in chunks:
            records, error = await context.run_blocking(partial(store_chunk, chunk))
            get_state_at = _make_state_fn(context.state_key, stored_count, chunk.get_state_at)
            if context.input_properties.tracks_delivery:  # a queue source's states list delivered items
                get_state_at = chunk.get_state_at
            chunk = Chunk(chunk.keys[: len(records)], records, get_state_at, chunk.nbytes)
            skip_count = max(resume_count - stored_count, 0)
            stored_count += len(records)
            if skip_count < len(records):
                yield chunk.slice(skip_count)
            if error:
                raise error
    await context.run_blocking(
        partial(_finish_recording, store, recording_token, skip_recorder, export_skip_records(context))
    )


def _make_state_fn(state_key: str, start: int, get_input_state_at: StateFn) -> StateFn:
    def get_state_at(offset: int) -> State:
        frontier_entry = make_frontier_entry(state_key, partial(get_input_state_at, offset))
        return {state_key: start + offset} | frontier_entry

    return get_state_at


def _finish_recording(
    store: SequentialStore, token: object, skip_recorder: SkipRecorder, skip_records: list[SkipRecord]
) -> None:
    """Keep the pass, unless it lacks samples that only another whole pass can recover."""
    skipped = SkippedSamples(skip_recorder.get_keys(), skip_records)
    if not len(skipped.retry_keys) or skip_recorder.can_retry:
        store.finish_recording(token, skipped, is_shared=True)
    elif not skip_recorder.is_source_repeatable:
        store.finish_recording(token, skipped, is_shared=False)
    else:
        logger.warning(
            "the cache does not keep this pass, because %d skipped samples may load in the next one: "
            "put the cache directly after the stage that skips them",
            len(skipped.retry_keys),
        )
        store.cancel_recording(token)


class _Misses(NamedTuple):
    """The rows of a chunk of keys whose samples were not in the store."""

    rows: IntArray
    load_rows: list[int]  # those that are sent upstream. The others repeat a position that is being loaded.


class IndexedCacheReader:
    """One pass over an indexed cache. Only missing samples go through the upstream stages."""

    def __init__(self, store: IndexedStore, context: StageContext) -> None:
        self._store = store
        self._context = context
        # For each missing position, the number of rows that have requested it and are not yet yielded.
        self._pending_counts: Counter[int] = Counter()
        # For pending positions: the record if the store is full, or the `Placeholder` of a sample that failed.
        self._unstored_records: dict[int, DetachedRecord | Placeholder] = {}

    async def read_chunks(self, keys: ChunkStream, load_samples: OpenStream) -> ChunkStream:
        """Yield a record for each of `keys`. `load_samples` loads the keys that are fed to it."""
        fan_out = FanOut(self._context, self._find_misses, [load_samples])
        with fan_out.distribute_chunks(keys) as (loaded_samples,):
            async with aclosing(fan_out.read_routes()) as routes:
                async for misses, chunk in routes:
                    # With this sentinel, the rows before `load_rows[loaded_count]` are always ready.
                    load_rows = [*misses.load_rows, len(chunk)]
                    loaded_count = 0
                    start = 0
                    while start < len(chunk):
                        error = None
                        if load_rows[loaded_count] == start:
                            await loaded_samples.wait_for_sample()
                            count, error = await self._store_available(
                                loaded_samples, chunk, misses, loaded_count
                            )
                            loaded_count += count
                        stop = min(load_rows[loaded_count], start + _MAX_CHUNK_SAMPLES)
                        if stop > start:
                            yield self._read_records(chunk, start, stop, misses.rows)
                        if error:
                            raise error
                        start = stop
        await self._context.run_blocking(self._store.commit_records)

    def _find_misses(self, chunk: Chunk) -> tuple[_Misses, list[Chunk]]:
        """Return the misses of `chunk`, and the keys to load."""
        missing_rows = self._store.find_missing_rows(chunk.keys[:, POSITION])
        missing_positions = chunk.keys[missing_rows, POSITION].tolist()
        pending_counts = self._pending_counts
        load_rows = []
        for row, position in zip(missing_rows.tolist(), missing_positions, strict=True):
            pending_counts[position] += 1
            if pending_counts[position] == 1:
                load_rows.append(row)
        keys = chunk.keys[load_rows]
        keys[:, SALT] = 0
        return _Misses(missing_rows, load_rows), [Chunk(keys, None, lambda offset: {})]

    async def _store_available(
        self, loaded_samples: MergeInput, chunk: Chunk, misses: _Misses, loaded_count: int
    ) -> tuple[int, Exception | None]:
        """Store the available samples of `chunk` that follow the first `loaded_count`."""
        rows = misses.load_rows[loaded_count : loaded_count + loaded_samples.count_available()]
        if self._context.request.skips.has_placeholders:
            failed_samples = find_failed_samples(loaded_samples.peek_samples(len(rows)).items)
            if 0 in failed_samples:
                positions = chunk.keys[rows[:1], POSITION]
                keys = loaded_samples.take_samples(1).keys
                await self._context.run_blocking(partial(self._store.set_sample_keys, keys, positions))
                self._unstored_records[int(positions[0])] = failed_samples[0]
                return 1, None
            rows = rows[: min(failed_samples, default=len(rows))]
        samples = loaded_samples.take_samples(len(rows))
        return await self._context.run_blocking(
            partial(self._store_samples, samples, chunk.keys[rows, POSITION])
        )

    def _store_samples(self, samples: Chunk, positions: IntArray) -> tuple[int, Exception | None]:
        """Return how many of `samples` were encoded, and the error of the next one if it failed."""
        encoded_samples, error = _encode_samples(samples, self._store, self._context)
        count = len(encoded_samples)
        if not self._store.add_records(samples.keys[:count], positions[:count], encoded_samples):
            records = _make_detached_records(encoded_samples, self._store)
            self._unstored_records.update(zip(positions[:count].tolist(), records, strict=True))
        return count, error

    def _read_records(self, chunk: Chunk, start: int, stop: int, missing_rows: IntArray) -> Chunk:
        """Return the records of the rows of `chunk` from `start` to `stop`, which are all loaded."""
        keys = chunk.keys[start:stop]
        records = self._store.get_records(keys[:, POSITION])
        pending_counts = self._pending_counts
        nbytes = 0
        first_miss, last_miss = missing_rows.searchsorted([start, stop])
        for row in (missing_rows[first_miss:last_miss] - start).tolist():
            position = int(keys[row, POSITION])
            if records[row] is None:
                record = self._unstored_records[position]
                records[row] = record
                if isinstance(record, DetachedRecord):
                    nbytes += record.nbytes
            pending_counts[position] -= 1
            if not pending_counts[position]:
                del pending_counts[position]
                self._unstored_records.pop(position, None)
        return Chunk(
            self._store.get_sample_keys(keys), records, offset_state_fn(chunk.get_state_at, start), nbytes
        )


def _encode_samples(
    chunk: Chunk, store: Store, context: StageContext
) -> tuple[list[EncodedSample], Exception | None]:
    """Return the encoded samples up to the first that fails, and its error."""
    encoded_samples: list[EncodedSample] = []
    encode_sample = store.codec.encode_sample
    if store.is_on_disk and has_upstream_credentials(context):
        encode_sample = partial(encode_without_credentials, store.codec)
    for sample in chunk.samples:
        try:
            encoded_samples.append(encode_sample(sample))
        except Exception as error:
            return encoded_samples, context.make_error(error, chunk.keys[len(encoded_samples)], sample)
    return encoded_samples, None


def _make_detached_records(encoded_samples: list[EncodedSample], store: Store) -> list[DetachedRecord]:
    return [DetachedRecord(b"".join(buffers), store.codec) for buffers in encoded_samples]
