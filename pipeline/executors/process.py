"""The executor for worker processes on this machine.

A slab is pooled shared memory that a worker writes results into. A slot is a worker's index.
"""

import threading
from collections.abc import Buffer
from functools import partial

import anyio
from anyio.abc import TaskGroup

from pipeline.executors.supervisor import SupervisedExecutor
from pipeline.executors.thread import BlockingRunner
from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import MAX_TASK_SECONDS
from pipeline.workers.handles import ForkServerHandle
from pipeline.workers.launch import ForkServerFactory
from pipeline.workers.snapshot.stages import StageSnapshot
from pipeline.workers.worker_group import MAX_CRASH_COUNT, format_exit_status

# A task costs the consumer about 1 ms, so more workers need longer tasks to stay busy.
_MIN_STEADY_TASK_SECONDS = 0.03
_STEADY_TASK_SECONDS_PER_WORKER = 0.004
_MAX_STEADY_TASK_SECONDS = 0.6 * MAX_TASK_SECONDS


class ProcessExecutor(SupervisedExecutor):
    """Runs tasks in `worker_count` processes with `max_slabs` slabs each, forked from one fork server.

    `snapshot_runner` pickles the stages, and `task_group` supervises the processes.
    """

    name = "process"
    shares_memory = True

    def __init__(
        self,
        fused_stages: list[FusedStages],
        worker_count: int,
        max_slabs: int,
        server_factory: ForkServerFactory,
        snapshot_runner: BlockingRunner,
        task_group: TaskGroup,
    ) -> None:
        super().__init__(fused_stages, worker_count)
        task_seconds = max(_MIN_STEADY_TASK_SECONDS, _STEADY_TASK_SECONDS_PER_WORKER * worker_count)
        self.steady_task_seconds = min(task_seconds, _MAX_STEADY_TASK_SECONDS)
        self._max_slabs = max_slabs
        self._server_factory = server_factory
        self._snapshot_runner = snapshot_runner
        self._fork_server: ForkServerHandle | None = None
        task_group.start_soon(self._supervise_fork_server)

    def close(self) -> list[threading.Thread]:
        if self._fork_server:
            self._fork_server.process.terminate()
        return []

    def cancel_sent_task(self, slot: int, task_id: int) -> None:
        if self._fork_server:
            self._fork_server.cancel_task(slot, task_id)

    async def _supervise_fork_server(self) -> None:
        while True:
            try:
                exit_code = await self._run_fork_server()
                description = f"the workers' fork server {format_exit_status(exit_code)}"
                self.count_unattributed_crash(description, MAX_CRASH_COUNT)
            except Exception as error:
                self.fail_tasks(error)
            if self.error:
                await self.wait_until_requested()

    async def _run_fork_server(self) -> int:
        """Run a fork server and return its exit code. It starts its imports before the first task arrives."""
        server = ForkServerHandle(self._server_factory.acquire_server(), self._max_slabs)
        self._fork_server = server
        try:
            await self.wait_until_requested()
            if self.snapshot is None:
                self.snapshot = await self._snapshot_runner.run(partial(StageSnapshot, self.fused_stages))
            await self._run_workers(server, self.snapshot.parts)
        finally:
            exit_code = server.process.terminate()
            server.process.close()
        return exit_code

    async def _run_workers(self, server: ForkServerHandle, snapshot: list[Buffer]) -> None:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(server.kill_when_stopped)
            is_loaded = await server.load_stages(snapshot, self.capacity)
            if is_loaded:
                task_group.start_soon(server.send_cancellations)
                for slot in range(self.capacity):
                    task_group.start_soon(self.supervise_worker, server, slot)
                await server.receive_events()
            task_group.cancel_scope.cancel()
