"""The `lockstep` stage: before each training step, all ranks agree on whether to continue.

They communicate through the process group's key-value store. A collective operation would have to be
ordered with the collectives of the user's thread.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import anyio
import torch.distributed as dist

from pipeline.extension import (
    ChunkStream,
    ConsumerOp,
    Demand,
    Length,
    OpenStream,
    PlanContext,
    PrefetchOp,
    StageContext,
    StreamProperties,
    Trait,
    TypePreservingStage,
    format_exception,
    logger,
    open_channel,
    validate_positive,
)
from stages.stage_function import stage_function
from stages.transforms.process_groups import Group, resolve_group

# The decision for a step is one of the first two, or one of the prefixes followed by a message.
_CONTINUE = "continue"
_EXHAUSTED = "exhausted"
_ABANDONED_PREFIX = "abandoned:"
_FAILED_PREFIX = "failed:"
_EXIT_COUNT_KEY = "exit_count"
_ALL_EXITED_KEY = "all_exited"

_EXIT_TIMEOUT_SECONDS = 5.0
_MAX_ERROR_CHARACTERS = 1000
_READ_AHEAD_CHUNKS = 2
# By group name. A group's ranks start their iterations in the same order, so a number identifies one on all of them.
_iteration_numbers: defaultdict[str, Iterator[int]] = defaultdict(count)


@stage_function
def lockstep(timeout: float | None = None, *, group: Group | None = None) -> TypePreservingStage:
    """End the epoch on all ranks as soon as one rank has no more items.

    The stage runs as the consumer requests each item, wherever it is in the pipeline. It has no effect
    without an initialised process group.

    Args:
        timeout: The seconds that a rank waits for the others to reach a step. The default is the timeout
            of the process group.
        group: The process group or one-dimensional `DeviceMesh` whose ranks end together. The default is
            the global group.

    Raises:
        TypeError: `timeout` is not a number, or `group` is neither of those types.
        ValueError: `timeout` is not positive, or `group` has several dimensions or lacks this process.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> from stages.torch import lockstep
        >>> list(Loader(st.source(range(6)) | st.shard() | st.filter(bool) | lockstep(timeout=60)))
        [1, 2, 3, 4, 5]
    """
    if timeout is not None:
        validate_positive("timeout", timeout)
    process_group = None if group is None else resolve_group(group)
    return TypePreservingStage(_LockstepOp(timeout, process_group))


def _has_peers(group: dist.ProcessGroup | None) -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1)


class _StepBarrier:
    """A barrier for each step of one iteration. The first decision written for a step applies to all ranks."""

    def __init__(self, timeout: float | None, group: dist.ProcessGroup | None) -> None:
        untyped_dist: Any = dist
        process_group = group or untyped_dist.group.WORLD
        self.rank = dist.get_rank()  # in the global group, for messages
        self._world_size = dist.get_world_size(group)
        iteration_number = next(_iteration_numbers[process_group.group_name])
        group_store = process_group.get_group_store()
        self._store = untyped_dist.PrefixStore(f"headrace/lockstep/{iteration_number}", group_store)
        self._timeout = self._store.timeout if timeout is None else timedelta(seconds=timeout)
        self._private_store: Any = None
        self._step = 0

    def wait_for_step(self) -> str:
        """Announce that this rank has an item for the next step, and return the decision for that step."""
        store = self._get_private_store()
        step = self._step
        if store.add(f"{step}/arrived", 1) == self._world_size:
            store.compare_set(str(step), "", _CONTINUE)
            store.delete_key(f"{step}/arrived")
            store.delete_key(str(step - 1))  # every rank read it before it arrived at this step
        decision = self._wait_for_key(str(step))
        if decision == _CONTINUE:
            self._step += 1
        return decision

    def publish_exit(self, decision: str) -> None:
        """Propose `decision` for the next undecided step. This also wakes this rank's `wait_for_step`."""
        step = self._step
        if self._store.compare_set(str(step), "", decision) == _CONTINUE.encode():
            self._store.compare_set(str(step + 1), "", decision)
        if self._store.add(_EXIT_COUNT_KEY, 1) == self._world_size:
            self._store.set(_ALL_EXITED_KEY, "1")

    def wait_for_all_exits(self) -> None:
        """Block rank 0, which may host the store, until all ranks have read the last decision."""
        if self.rank == 0:
            self._wait_for_key(_ALL_EXITED_KEY)

    def _get_private_store(self) -> Any:
        # A wait blocks its connection, and torch itself uses the shared one.
        if self._private_store is None:
            self._private_store = self._store.clone()
            self._private_store.set_timeout(self._timeout)
        return self._private_store

    def _wait_for_key(self, key: str) -> str:
        try:
            return str(self._get_private_store().get(key).decode())
        except RuntimeError as error:
            if "timeout" not in str(error).lower():
                raise
            raise TimeoutError(
                f"rank {self.rank} waited {self._timeout.total_seconds():g} s for the other ranks after "
                f"{self._step} steps: one has crashed or is blocked, or doesn't iterate this loader"
            ) from error


class _LockstepOp(ConsumerOp):
    kind = "lockstep"
    execution_summary = "a thread of its own"
    bottleneck_advice = "It waits for the slowest rank: look at the stats of the others"
    # It runs last, because with prefetching after it, a rank could agree to a step and then `break` before it.
    traits = Trait.SHARES_STAGE_NUMBER | Trait.RUNS_LAST | Trait.COMMUTES_WITH_SHARD | Trait.RANK_INDEPENDENT
    traits |= Trait.ALLOWS_UNEVEN_RANKS

    def __init__(self, timeout: float | None, group: dist.ProcessGroup | None) -> None:
        self._timeout = timeout
        self._group = group

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if _has_peers(self._group):
            return None
        return upstream

    def get_signature(self, context: PlanContext) -> None:
        return None

    def get_identity(self) -> object:
        return [self._timeout]

    def capture_consumer_context(self) -> _StepBarrier | None:
        if _has_peers(self._group):
            return _StepBarrier(self._timeout, self._group)
        return None

    async def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        async with AsyncExitStack() as stack:
            if _needs_read_ahead(context):
                inputs = upstream(replace(context.request, is_lazy=False, demand=Demand()))
                chunks = stack.enter_context(open_channel(inputs, context, _READ_AHEAD_CHUNKS)).read_chunks()
            else:
                chunks = upstream(context.request)
            chunks = await stack.enter_async_context(aclosing(chunks))
            if context.consumer_context:
                chunks = await stack.enter_async_context(aclosing(self.transform_stream(chunks, context)))
            async for chunk in chunks:
                yield chunk

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        barrier: _StepBarrier = context.consumer_context
        decision = _CONTINUE
        exit_decision = f"{_ABANDONED_PREFIX}rank {barrier.rank} left its loop"
        try:
            async for chunk in chunks:
                for offset in range(len(chunk)):
                    decision = await context.run_blocking(barrier.wait_for_step)
                    if decision != _CONTINUE:
                        break
                    yield chunk.slice(offset, offset + 1)
                if decision != _CONTINUE:
                    break
            exit_decision = _EXHAUSTED
        except Exception as error:
            message = format_exception(error)[:_MAX_ERROR_CHARACTERS]
            exit_decision = f"{_FAILED_PREFIX}rank {barrier.rank} failed: {message}"
            raise
        finally:
            await _publish_exit(barrier, exit_decision, context)
        if decision.startswith(_FAILED_PREFIX):
            raise RuntimeError(decision.removeprefix(_FAILED_PREFIX))
        if decision.startswith(_ABANDONED_PREFIX):
            reason = decision.removeprefix(_ABANDONED_PREFIX)
            logger.warning("lockstep ends the epoch early, because %s", reason)
        await context.run_blocking(barrier.wait_for_all_exits)


def _needs_read_ahead(context: StageContext) -> bool:
    """Return whether `lockstep` must prefetch its input, because it disables the loader's own prefetching."""
    previous_op, _ = context.list_upstream_stages()[-1]
    if isinstance(previous_op, PrefetchOp):
        return False
    return not (context.is_preview or context.input_properties.is_latency_sensitive)


async def _publish_exit(barrier: _StepBarrier, decision: str, context: StageContext) -> None:
    # If the store is unreachable, the other ranks get their own errors.
    with anyio.move_on_after(_EXIT_TIMEOUT_SECONDS, shield=True), suppress(RuntimeError):
        # On a second pool, because `wait_for_step` may still block the stage's thread.
        await context.run_blocking(partial(barrier.publish_exit, decision), pool_name="exit")
