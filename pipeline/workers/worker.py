"""A worker process, which runs tasks sequentially and writes their results to slabs (pooled shared memory)."""

import os
import socket
from contextlib import suppress
from functools import partial

from pipeline.data.slab_pool import SlabPool
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import UnrecoverableError
from pipeline.workers import protocol, serialization
from pipeline.workers.call_timeout import end_timed_call, start_timed_call
from pipeline.workers.environment import RemoteEnvironment, SampleFn
from pipeline.workers.protocol import NO_STAGE
from pipeline.workers.remote_task import load_task
from pipeline.workers.slab_transport import pack_result, send_result
from pipeline.workers.snapshot.log_forwarding import pop_log_records
from pipeline.workers.snapshot.stages import StageReplica

# Indices into a status block (int64 values shared with the fork server), in the field order of `WorkerStatus`.
TASK_ID_FIELD = 0
STAGE_INDEX_FIELD = 1
SAMPLE_INDEX_FIELD = 2
ATTEMPT_FIELD = 3
# The ids of the last two cancelled tasks, as a worker has at most two. `call_timeout` uses fields 4 and 5.
_CANCELLED_ID_FIELDS = slice(6, 8)


def mark_cancelled(status_block: memoryview, task_id: int) -> None:
    """Make the worker that has `status_block` end the task `task_id` after its current sample."""
    cancelled_ids = status_block[_CANCELLED_ID_FIELDS]
    cancelled_ids[1] = cancelled_ids[0]
    cancelled_ids[0] = task_id


class _ForkedEnvironment(RemoteEnvironment):
    """Publishes each call in the status block, from which the fork server enforces timeouts."""

    def __init__(self, slab_pool: SlabPool, status_block: memoryview) -> None:
        super().__init__(slab_pool)
        self.status_block = status_block

    def wrap_call(self, runner: TaskRunner, stage_index: int, function: SampleFn) -> SampleFn:
        status_block = self.status_block
        cursor = runner.cursor
        timeout = runner.stages.steps[stage_index].op.options.timeout
        seeded_function = self._wrap_with_seeding(runner, stage_index, function)

        def call_with_status(sample: object) -> object:
            status_block[SAMPLE_INDEX_FIELD] = cursor.sample_index
            status_block[ATTEMPT_FIELD] = runner.attempt
            status_block[STAGE_INDEX_FIELD] = stage_index
            if timeout:
                start_timed_call(status_block, timeout * runner.call_sample_count)
            try:
                return seeded_function(sample)
            finally:
                if timeout:
                    end_timed_call(status_block)
                status_block[STAGE_INDEX_FIELD] = NO_STAGE

        if runner.task.times_every_call:  # set if calls are slow, so check for cancellation before each
            return self._wrap_with_cancellation(runner, call_with_status)
        return call_with_status

    def _wrap_with_cancellation(self, runner: TaskRunner, function: SampleFn) -> SampleFn:
        task_id = self.status_block[TASK_ID_FIELD]
        cancelled_ids = self.status_block[_CANCELLED_ID_FIELDS]

        def call_unless_cancelled(sample: object) -> object:
            if task_id in cancelled_ids:
                runner.cancel()
                raise UnrecoverableError(RuntimeError("the task was cancelled"))
            return function(sample)

        return call_unless_cancelled


def main(
    replica: StageReplica,
    max_slabs: int,
    sock: socket.socket,
    server_pid: int,
    status_block: memoryview,
) -> None:
    """Run tasks until the connection ends or the fork server exits."""
    replica.load_stages()
    environment = _ForkedEnvironment(SlabPool(max_slabs, shared=True), status_block)
    with suppress(EOFError, ConnectionError):
        while os.getppid() == server_pid:
            _run_next_task(sock, replica, environment)


def _run_next_task(sock: socket.socket, replica: StageReplica, environment: _ForkedEnvironment) -> None:
    message = protocol.receive_message(sock)
    task_id, stages_number, use_slabs = message.header
    environment.status_block[STAGE_INDEX_FIELD] = NO_STAGE
    environment.status_block[SAMPLE_INDEX_FIELD] = 0
    environment.status_block[TASK_ID_FIELD] = task_id
    if not use_slabs and environment.slab_pool.limit:
        environment.slab_pool = SlabPool(0, shared=True)
    try:
        runner = load_task(message.parts, replica, stages_number, environment)
        runner.is_cancelled_remotely = lambda: task_id in environment.status_block[_CANCELLED_ID_FIELDS]
        result = runner.run()
        result.log_records = pop_log_records()
        spans, parts = pack_result(partial(serialization.dump_result, result), runner.arena)
    except Exception as error:
        spans = []
        parts = [serialization.dump_result(error)]
    send_result(sock, environment.slab_pool, spans, parts)
