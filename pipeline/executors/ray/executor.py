"""The executor for worker processes that belong to Ray actors, on any node."""

import os
import threading
from functools import partial

import anyio
from anyio.abc import TaskGroup

from pipeline.data.slab_pool import SlabPool
from pipeline.executors.ray.cluster import ClusterClient
from pipeline.executors.ray.handles import ActorLauncher
from pipeline.executors.supervisor import SupervisedExecutor
from pipeline.executors.thread import ThreadRunner
from pipeline.planning.steps import FusedStages
from pipeline.util.errors import logger
from pipeline.workers.snapshot.stages import StageSnapshot

_COPY_THREAD_COUNT = 4
_EXTRA_SLABS_PER_ACTOR = 4  # slabs are the pooled buffers that results are copied into


class RayExecutor(SupervisedExecutor):
    """Runs tasks on `max_actors` actors, or if that is None on this rank's share of the cluster's CPUs."""

    name = "ray"
    target_task_seconds = 0.04  # a Ray call costs several times as much as a socket message

    def __init__(
        self, fused_stages: list[FusedStages], max_actors: int | None, max_slabs: int, task_group: TaskGroup
    ) -> None:
        super().__init__(fused_stages, slot_count=1)
        self._max_actors = max_actors
        self._max_slabs = max_slabs
        self._client = ClusterClient()
        self._call_runner = ThreadRunner(1)
        self._copy_runner = ThreadRunner(_COPY_THREAD_COUNT)
        self._ready_launcher: ActorLauncher | None = None  # set once the stages are stored
        self._has_warned = False
        task_group.start_soon(self._supervise_actors)

    def start_epoch(self) -> None:
        super().start_epoch()
        self._has_warned = False

    async def wait_until_ready(self) -> None:
        self.request_workers()
        await self.notifier.wait_until(lambda: self._ready_launcher or self.error)

    def close(self) -> list[threading.Thread]:
        self._client.close()
        return self._call_runner.close() + self._copy_runner.close()

    async def _supervise_actors(self) -> None:
        while True:
            try:
                await self._run_actors()
            except Exception as error:
                self._ready_launcher = None
                self.fail_tasks(error)
            await self.wait_until_requested()

    async def _run_actors(self) -> None:
        """Start the cluster and the actors immediately, and send the stages at the first iteration."""
        cpu_count = await self._call_runner.run(self._client.connect)
        self.set_slot_count(self._max_actors or max(1, cpu_count // _get_world_size()))
        slab_pool = SlabPool(self._max_slabs + _EXTRA_SLABS_PER_ACTOR * self.capacity)
        launcher = ActorLauncher(
            self._client, self._call_runner, self._copy_runner, slab_pool, self._handle_unscheduled_actor
        )
        await launcher.acquire_actors(self.capacity)
        await self.wait_until_requested()
        self.snapshot = await self._call_runner.run(partial(StageSnapshot, self.fused_stages))
        await launcher.store_snapshot(self.snapshot.parts)
        self._ready_launcher = launcher
        self.notifier.notify()
        async with anyio.create_task_group() as task_group:
            for slot in range(self.capacity):
                task_group.start_soon(self.supervise_worker, launcher, slot)

    def _handle_unscheduled_actor(self, slot: int) -> None:
        if self.has_workers:
            self.move_pinned_stages(slot)
        elif self._ready_launcher and not self._ready_launcher.has_started_actor and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "no Ray actor has started yet: the loader needs one free CPU in the cluster, and waits for it. "
                "Run `ray status` to see what reserves the CPUs"
            )


def _get_world_size() -> int:
    """Return the number of training processes that share the cluster."""
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdecimal():
        return max(int(world_size), 1)
    return 1
