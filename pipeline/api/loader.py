"""The loader: epochs, checkpoints and closing."""

import os
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import anyio

from pipeline.api._lightning_compat import patch_lightning
from pipeline.api.iterators import AsyncEpochIterator, EpochCursor, EpochIterator
from pipeline.api.pipeline import Pipeline
from pipeline.api.torch_protocol import IdentityDataset, LoaderBatchSampler, make_sampler, unwrap_batch
from pipeline.data.delivery_tracker import DeliveryTracker
from pipeline.data.permutation import Length
from pipeline.metrics.epoch import EpochMetrics
from pipeline.metrics.tracer import Tracer
from pipeline.ops.context import Ranks, StreamRequest
from pipeline.ops.kinds import ConsumerOp
from pipeline.planning.checkpoint import (
    Checkpoint,
    ResumePosition,
    StageSignature,
    collect_signatures,
    load_checkpoint,
    save_checkpoint,
)
from pipeline.planning.context import infer_node_length
from pipeline.planning.merged_checkpoint import select_rank_checkpoint
from pipeline.planning.partition_checkpoint import load_partitioned_checkpoint, save_partitioned_checkpoint
from pipeline.planning.partitions import assign_partitions, infer_partitioned_length, make_partitioned_state
from pipeline.planning.plan import build_plan
from pipeline.planning.signatures import SourceSettings
from pipeline.runtime.engine import Engine
from pipeline.runtime.portal import LoopPortal
from pipeline.util.errors import PipelineError
from pipeline.util.system_resources import get_default_worker_count
from pipeline.util.validation import validate_bool, validate_int

if TYPE_CHECKING:
    from pipeline.diagnostics.stats import Stats

_TASK_CLEANUP_TIMEOUT_SECONDS = 5.0


class Loader[T]:
    """Runs a pipeline. Each `async for` or `for` over it is one epoch.

    `async with` and `with` start the workers early, and end them when the block ends.

    Args:
        pipeline: a source, and the stages after it.
        seed: decides all randomness, together with the epoch.
        workers: the size of the process pool; by default this rank's share of the cores. With 0,
            process stages run inline.
        memory: the maximum number of bytes to read ahead.
        progress: whether to show a progress bar.
        partitions: if set, the pipeline runs once for each of this many partitions, which `shard` divides the
            data among. The ranks share out the partitions, so the batches don't depend on the world size.

    Raises:
        TypeError: if `pipeline` has no source, or an argument has the wrong type.
        ValueError: if `workers` is negative, or `memory` or `partitions` is not positive. With `partitions`,
            if a source has no `shard` or can be read only once, or the world size does not divide it.
        StageError: from iteration, if a stage fails.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> with Loader(st.source(range(5)) | st.batch(2)) as loader:
        ...     [batch.tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    # For trainers that expect a torch DataLoader. See `torch_protocol`.
    dataset = IdentityDataset()
    collate_fn = staticmethod(unwrap_batch)
    prefetch_factor = None
    trainer_epoch_offset = 0  # added to the epochs that are set through `sampler`

    def __init__(
        self,
        pipeline: Pipeline[T],
        *,
        seed: int = 0,
        workers: int | None = None,
        memory: int | None = None,
        progress: bool = False,
        partitions: int | None = None,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(
                f"expected a pipeline, which starts with a source such as source(data), not {pipeline!r}"
            )
        self._seed = validate_int("seed", seed, None)
        self._worker_count = None if workers is None else validate_int("workers", workers)
        self._memory = None if memory is None else validate_int("memory", memory, 1)
        self._shows_progress = validate_bool("progress", progress)
        partition_count = None if partitions is None else validate_int("partitions", partitions, 1)
        self._plan = build_plan(pipeline.ops, partition_count)
        if partition_count:
            assign_partitions(self._plan)  # validates the world size
        self._cursor = EpochCursor(ResumePosition(0, 0, {}))
        self._last_started_cursor = self._cursor
        self._signatures: dict[Ranks | None, list[StageSignature]] = {}  # of the current epoch, by partition
        self._source_settings: SourceSettings = {}  # of `_signatures`
        self._engine: Engine | None = None
        self._finalizer: weakref.finalize[..., Any] | None = None
        self._consumer_portal: LoopPortal | None = None
        self._tracers: list[Tracer] = []
        self._lookahead_count = 0  # delivered items that the consumer has not processed yet

    def __iter__(self) -> EpochIterator[T]:
        patch_lightning(Loader)
        if self._consumer_portal:
            self._end_queue_epoch()
        return EpochIterator(self, self._claim_cursor(), self._start_epoch)

    def __aiter__(self) -> AsyncEpochIterator[T]:
        return AsyncEpochIterator(self, self._claim_async_cursor, self._start_epoch)

    def __len__(self) -> int:
        length = self._infer_length()
        if length is None:
            raise TypeError("this pipeline has no len(): its length depends on its samples")
        if length.is_infinite:
            raise TypeError("this pipeline has no len(): its length is endless")
        return length.local

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next one."""
        return self._get_cursor().start.epoch

    @property
    def position(self) -> int:
        """The number of items of this epoch that have been delivered."""
        return self._get_cursor().delivered_count

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, through which Lightning sets the epoch."""
        return make_sampler(self, self._set_trainer_epoch)

    @property
    def batch_sampler(self) -> LoaderBatchSampler:
        """The batches as a torch batch sampler, through which Hugging Face's Trainer resumes."""
        return LoaderBatchSampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration run `epoch`. A position that was loaded for that epoch is kept.

        An iterator that has not been read yet moves to `epoch` too.

        Args:
            epoch: the epoch's number, from 0.

        Raises:
            ValueError: if `epoch` is negative.
        """
        epoch = validate_int("epoch", epoch)
        cursor = self._get_cursor()
        if cursor.is_read:
            self._move_to(ResumePosition(epoch, 0, {}))
        elif epoch != cursor.start.epoch:
            cursor.set_epoch(epoch)
            self._clear_signatures()

    def state_dict(self) -> Checkpoint:
        """Return the position after the items delivered so far, as a dict of JSON values.

        Raises:
            PipelineError: if the pipeline cannot be resumed exactly, as after a queue source.

        Example:
            >>> import stages as st
            >>> from pipeline import Loader
            >>> loader = Loader(st.source(range(4)))
            >>> next(iter(loader))
            0
            >>> resumed = Loader(st.source(range(4)))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [1, 2, 3]
        """
        if reason := self._plan.properties.unresumable_reason:
            raise PipelineError(f"this pipeline can't be resumed exactly: {reason}")
        position = self._get_cursor().get_position(self._lookahead_count)
        if self._plan.partition_count:
            return save_partitioned_checkpoint(position, self._plan, self._seed, self._get_signatures)
        return save_checkpoint(position, self._seed, self._get_signatures(position))

    def load_state_dict(self, state: Checkpoint, strict: bool = True) -> None:
        """Make the next iteration deliver what remained of the epoch when `state` was saved.

        Args:
            state: a result of `state_dict` or `merge_states`, from a loader with the same stages and seed.
                Without partitions, it may be another rank's.
            strict: if False, accept and log other `mix` weights, another batch size, and added files,
                which join at the next pass.

        Raises:
            CheckpointMismatch: if `state` is damaged, or was saved for other stages, data or seed.
        """
        validate_bool("strict", strict)
        if self._plan.partition_count:
            position = load_partitioned_checkpoint(state, self._plan, self._seed, strict=strict)
        else:
            rank_state = select_rank_checkpoint(state, self._plan)
            position = load_checkpoint(rank_state, self._plan, self._seed, strict=strict)
        self._move_to(position)

    def stats(self) -> Stats:
        """Return what each stage has done in the current or last epoch. Print it to see the bottleneck."""
        from pipeline.diagnostics.collect import collect_stats

        cursor = self._last_started_cursor
        batch_count = cursor.delivered_count - cursor.start.delivered_count
        return collect_stats(
            self._plan, cursor.metrics, cursor.start.epoch, batch_count, has_started=cursor.has_started
        )

    def explain(self) -> str:
        """Return the plan as a table: what is fused, where each part runs, and how much it may buffer."""
        from pipeline.diagnostics.explain import explain_plan

        return explain_plan(self._plan, self._get_worker_count(), self._memory)

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record what happens inside the `with` block, workers included, as a timeline for Perfetto.

        Args:
            path: the JSON file to write.

        Raises:
            OSError: if the file cannot be written.
        """
        with closing(Tracer(path)) as tracer:
            self._tracers.append(tracer)
            try:
                yield
            finally:
                self._tracers.remove(tracer)

    def close(self) -> None:
        """End the workers and threads. Delivered batches stay valid, and the loader can be iterated again."""
        engine = self._detach_engine()
        if engine:
            engine.close()

    async def aclose(self) -> None:
        """Close the loader without blocking the event loop."""
        portal = self._consumer_portal
        self._consumer_portal = None
        engine = self._detach_engine()
        if engine:
            engine.close(wait=False)
            with anyio.CancelScope(shield=True):
                await engine.wait_until_closed()
        if portal:
            with anyio.move_on_after(_TASK_CLEANUP_TIMEOUT_SECONDS, shield=True):
                await portal.wait_for_tasks()

    def __enter__(self) -> Self:
        self._ensure_engine()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception_info: object) -> None:
        await self.aclose()

    def _get_worker_count(self) -> int:
        # Not in `__init__`, because Lightning sets its environment variables only when it starts the ranks.
        return get_default_worker_count() if self._worker_count is None else self._worker_count

    def _infer_length(self) -> Length | None:
        start = self._get_cursor().start
        request = StreamRequest(self._seed, start.epoch, skips=start.skips, changes=start.changes)
        if self._plan.partition_count:
            return infer_partitioned_length(self._plan, request)
        return infer_node_length(self._plan, self._plan.root, request)

    def _get_signatures(
        self, position: ResumePosition, partition: Ranks | None = None
    ) -> list[StageSignature]:
        if partition not in self._signatures:
            request = StreamRequest(self._seed, position.epoch, ranks=partition, changes=position.changes)
            self._signatures[partition] = collect_signatures(self._plan, request, self._source_settings)
        return self._signatures[partition]

    def _clear_signatures(self) -> None:
        self._signatures.clear()
        self._source_settings.clear()

    def _get_cursor(self) -> EpochCursor:
        """Return the cursor of the epoch in progress, or else of the next one."""
        if self._cursor.is_complete:
            self._move_to(ResumePosition(self._cursor.start.epoch + 1, 0, {}))
        return self._cursor

    def _move_to(self, position: ResumePosition) -> None:
        self._cursor.stop_epoch("a newer iteration, set_epoch() or load_state_dict() has ended this one")
        self._cursor = EpochCursor(position)
        self._clear_signatures()

    def _claim_cursor(self) -> EpochCursor:
        """Return the cursor for a new iterator. An epoch that an earlier iterator has read from is abandoned."""
        cursor = self._get_cursor()
        if cursor.outlives_iterator:
            return cursor
        if cursor.is_read and not cursor.is_repeated:
            self._move_to(ResumePosition(cursor.start.epoch + 1, 0, {}))
        elif cursor.has_iterator:
            self._move_to(cursor.start)
        self._cursor.has_iterator = True
        return self._cursor

    def _claim_async_cursor(self) -> EpochCursor:
        portal = self._consumer_portal
        if self._cursor.outlives_iterator and not (portal and portal.has_same_loop(LoopPortal())):
            self._end_queue_epoch()
        return self._claim_cursor()

    def _end_queue_epoch(self) -> None:
        """End an epoch that reads a queue, and put back its undelivered items. It ran on another event loop."""
        if self._cursor.outlives_iterator:
            self._cursor.stop_epoch("a newer iteration has ended this one")

    def _set_trainer_epoch(self, trainer_epoch: int) -> None:
        """Like `set_epoch`, for a trainer that may have fetched the epoch's first item already."""
        epoch = trainer_epoch + self.trainer_epoch_offset
        cursor = self._get_cursor()
        fetched_count = cursor.delivered_count - cursor.start.delivered_count
        if not (cursor.is_running and fetched_count == 1 and cursor.start.epoch == epoch):
            self.set_epoch(epoch)
            return
        # Lightning stays one item ahead of the training step if the loader has no length.
        length = self._infer_length()
        self._lookahead_count = int(length is None or length.is_infinite)
        cursor.is_repeated = True

    def _start_epoch(self, cursor: EpochCursor, consumer_portal: LoopPortal | None) -> None:
        cursor.is_read = True
        self._consumer_portal = consumer_portal
        self._last_started_cursor = cursor
        hooks = (step.op.get_delivery_hook() for step in self._plan.steps if isinstance(step.op, ConsumerOp))
        cursor.delivery_hooks = list(filter(None, hooks))
        if self._shows_progress:
            self._show_progress(cursor)
        engine = self._ensure_engine()
        cursor.start = replace(cursor.start, skips=cursor.start.skips.restart())
        if self._plan.partition_count:
            cursor.start = replace(cursor.start, state=make_partitioned_state(self._plan, cursor.start))
        if self._plan.properties.tracks_delivery:
            self._open_delivery_tracker(cursor)
        request = StreamRequest(
            self._seed,
            cursor.start.epoch,
            cursor.start.state,
            skips=cursor.start.skips,
            changes=cursor.start.changes,
            delivery_tracker=cursor.delivery_tracker,
        )
        cursor.attach_job(engine, engine.start_epoch(request, EpochMetrics(self._tracers), consumer_portal))

    def _open_delivery_tracker(self, cursor: EpochCursor) -> None:
        cursor.close_delivery_tracker()  # of a start that a KeyboardInterrupt has interrupted
        cursor.delivery_tracker = DeliveryTracker()
        finalizer = weakref.finalize(self, cursor.stop_epoch, "the loader was dropped in mid-epoch")
        cursor.end_callbacks.append(finalizer.detach)

    def _show_progress(self, cursor: EpochCursor) -> None:
        from pipeline.diagnostics.progress import ProgressDisplay

        length = self._infer_length()
        total = length.local if length and not length.is_infinite else None
        display = ProgressDisplay(cursor.start.epoch, total, lambda: cursor.delivered_count)
        cursor.end_callbacks.append(display.close)

    def _ensure_engine(self) -> Engine:
        if self._engine is None or self._engine.is_forked_copy:
            self._engine = Engine(self._plan, self._get_worker_count(), self._memory)
            self._finalizer = weakref.finalize(self, self._engine.close)
        return self._engine

    def _detach_engine(self) -> Engine | None:
        if self._cursor.has_iterator:
            self._cursor.stop_epoch("the loader was closed in mid-epoch")
        if self._finalizer:
            self._finalizer.detach()
        engine = self._engine
        self._engine = None
        return engine
