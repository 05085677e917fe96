"""Opening the store of a cache stage, and reopening it when the upstream stages or their files change."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.extension import (
    FileLog,
    PlanContext,
    PrefetchOp,
    ShardingSource,
    ShardOp,
    StageContext,
    hash_values,
)
from stages.cache.dependencies import DependencyTracker, UpstreamSettings
from stages.cache.directory import CacheDirectory, get_directory_path
from stages.cache.fingerprint import Fingerprint
from stages.cache.store import NO_SPACE_ERRNOS, Store

type CacheVersion = str | int | None


class _CacheKey(NamedTuple):
    """The values that determine the name of a disk cache's directory."""

    shard_id: str  # identifies the input and the ranks whose samples the cache holds
    fingerprint: Fingerprint  # of everything that determines the samples
    settings: UpstreamSettings

    def choose_digest(self, root: Path) -> str:
        """Return the hash without the training loop's logs and checkpoints, unless a cache exists that has them."""
        digest = self.fingerprint.compute_digest()
        ignored_paths = self.settings.training_outputs
        if not ignored_paths or get_directory_path(root, self.shard_id, digest).exists():
            return digest
        return self.fingerprint.compute_digest(ignored_paths)


class StoreManager[S: Store]:
    """Owns one stage's store for as long as the loader's workers exist.

    With a `root` directory, the upstream's values and files and the store's own files are checked in each epoch.
    """

    def __init__(
        self, root: Path | None, version: CacheVersion, make_store: Callable[[CacheDirectory | None], S]
    ) -> None:
        self._root = root
        self._version = version
        self._make_store = make_store
        self._store: S | None = None
        self._key: _CacheKey | None = None
        self._digest = ""
        self._file_log = FileLog()
        self._tracker: DependencyTracker | None = None
        self._directory: CacheDirectory | None = None
        # A weak reference, because the token refers to the finished epoch's resources.
        self._get_checked_epoch: Callable[[], object] = lambda: None
        self._range_sharded_ids: list[str] = []
        self._is_closed = False

    def get_store(self, context: StageContext) -> S:
        """Return this epoch's store. This blocks. `context.request` is the request of the upstream stages."""
        range_sharded_ids = _list_range_sharded_ids(context)
        if range_sharded_ids != self._range_sharded_ids:  # as after an epoch from a format 1 checkpoint
            self._range_sharded_ids = range_sharded_ids
            self._close_store()
            self._key = None
        if self._root is None:
            self._store = self._store or self._make_store(None)
        elif self._get_checked_epoch() is not context.epoch_token:
            self._reopen_if_stale(self._root, context)
            self._get_checked_epoch = weakref.ref(context.epoch_token)
        store = self._store
        assert store is not None
        store.load_new_segments()
        self._forward_inputs(context.request.file_log)
        if self._is_closed:  # by another thread, during this call
            self._close_store()
        return store

    def close(self) -> None:
        self._is_closed = True
        self._close_store()

    def _reopen_if_stale(self, root: Path, context: StageContext) -> None:
        if self._key is None:
            self._key = _compute_cache_key(
                context, self._version, allows_unpicklable=self._version is not None
            )
        elif self._key.settings.has_changed():
            self._close_store()
            # The stages have run, so they may now hold open files.
            self._key = _compute_cache_key(context, self._version, allows_unpicklable=True)
        if self._store:
            self._store.commit_records()
        digest = self._key.choose_digest(root)
        if digest == self._digest and (self._directory is None or self._directory.is_current()):
            return
        self._close_store()
        retained_files = self._tracker.list_retained_files() if self._tracker else {}
        self._tracker = DependencyTracker(self._key.settings, self._file_log, retained_files)
        self._store = self._open_disk_store(root, self._key.shard_id, digest, self._tracker)
        self._digest = digest

    def _forward_inputs(self, downstream_log: FileLog | None) -> None:
        """Report this cache's input files to a later disk cache, which can't see them being opened."""
        self._file_log.parent = downstream_log
        if downstream_log and self._directory:
            for versions in self._directory.list_file_versions():
                downstream_log.add_records(versions.items())

    def _open_disk_store(self, root: Path, shard_id: str, digest: str, tracker: DependencyTracker) -> S:
        """Return a store under `root`, or one that stores nothing if the disk is full."""
        try:
            self._directory = CacheDirectory(root, shard_id, digest, tracker)
        except OSError as error:
            if error.errno not in NO_SPACE_ERRNOS:
                raise
            store = self._make_store(None)
            store.disable_writes(error)
            return store
        store = self._make_store(self._directory)
        store.file_log = self._file_log
        return store

    def _close_store(self) -> None:
        store = self._store
        self._store = None
        self._directory = None
        self._digest = ""
        if store:
            store.close()


def _list_range_sharded_ids(context: PlanContext) -> list[str]:
    """Return the ids of the upstream sources that give each rank a range of records."""
    return [
        stage.state_key
        for op, stage in context.list_upstream_stages()
        if isinstance(op, ShardingSource) and op.shards_by_range(stage)
    ]


def _compute_cache_key(context: PlanContext, version: CacheVersion, *, allows_unpicklable: bool) -> _CacheKey:
    """Hash the stages before the cache. Changing what is hashed here invalidates existing disk caches."""
    properties = context.input_properties
    is_indexed = properties.allows_hoisting  # the upstream stages can load any sample by its position
    # A source's id is part of its samples' keys. The id of any other stage affects only its random numbers.
    hashes_every_id = bool(properties.randomized_by) or not is_indexed
    fingerprint = Fingerprint(allows_unpicklable=allows_unpicklable)
    fingerprint.add_value((version, context.request.seed, is_indexed))
    if context.request.partition_index is not None:  # it changes the draws that the cache freezes
        fingerprint.add_value(("partition", context.request.partition_index))
    ranks: list[int] = []
    identities: list[object] = []
    for op, stage in context.list_upstream_stages():
        # An indexed cache stores samples by position, so it ignores its own pipeline's hoisted stages: those,
        # such as `shuffle`, that only select and reorder positions before loading.
        is_own_order = is_indexed and stage.is_hoisted and stage.stage_id.owner == context.stage_id.owner
        if is_own_order or isinstance(op, PrefetchOp):
            continue
        is_source = stage.stage_id.is_first
        hashed_id = str(stage.stage_id) if is_source or hashes_every_id else ""
        fingerprint.add_value((hashed_id, op.get_signature(stage)))
        fingerprint.add_op(op, is_source=is_source)
        identities.append(op.get_identity())
        if isinstance(op, ShardOp):
            ranks.extend(op.get_ranks(stage.request))
    shard_id = f"{hash_values(context.stage_id.prefix, *ranks):016x}"[:8]
    ops = [op for op, _ in context.list_upstream_stages()]
    range_sharded_ids = _list_range_sharded_ids(context)
    if range_sharded_ids:  # the directory keeps its name, and samples that were sharded by file are stale
        identities.append(range_sharded_ids)
    settings = UpstreamSettings(identities, fingerprint, ops, allows_adoption=not range_sharded_ids)
    return _CacheKey(shard_id, fingerprint, settings)
