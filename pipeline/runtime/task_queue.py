"""The queued, running and finished tasks of a segment (fused stages), in input order."""

from pipeline.data.chunk import concat_chunks
from pipeline.planning.steps import FusedStages
from pipeline.runtime.pending_task import PendingTask
from pipeline.tasks.task import SampleFailure, TaskResult


class TaskQueue:
    def __init__(self) -> None:
        self.tasks: list[PendingTask] = []
        self.running_count = 0
        self.started_count = 0  # of tasks that are running, or finished and not yet removed
        self.reserved_bytes = 0
        self.removed_output_count = 0
        self.has_started_task = False

    def list_queued_tasks(self) -> list[PendingTask]:
        return [task for task in self.tasks if task.future is None]

    def count_inputs(self) -> int:
        return sum(len(task.chunk) for task in self.tasks)

    def join_last_tasks(self, max_input_count: int) -> None:
        """Join the last two tasks, which are queued and ordered, if they have at most `max_input_count` inputs."""
        if len(self.tasks) < 2:
            return
        first, second = self.tasks[-2:]
        offset = len(first.chunk)
        if bool(first.ends) != bool(second.ends) or offset + len(second.chunk) > max_input_count:
            return
        second.chunk = concat_chunks([first.chunk, second.chunk])
        if first.ends and second.ends:
            second.ends = first.ends + [offset + end for end in second.ends]
        del self.tasks[-2]

    def record_start(self, task: PendingTask, estimated_bytes: int) -> None:
        self.reserve_bytes(task, estimated_bytes)
        self.running_count += 1
        self.started_count += 1
        self.has_started_task = True

    def record_finish(self, task: PendingTask) -> None:
        self.running_count -= 1
        self.reserve_bytes(task, 0)

    def reserve_bytes(self, task: PendingTask, nbytes: int) -> None:
        self.reserved_bytes += nbytes - task.reserved_bytes
        task.reserved_bytes = nbytes

    def requeue_task(self, task: PendingTask) -> None:
        task.future = None
        task.result = None
        self.started_count -= 1
        self.reserve_bytes(task, 0)

    def remove_task(self, task: PendingTask) -> None:
        """Remove a finished task, whose outputs are about to be emitted."""
        self.tasks.remove(task)
        self.removed_output_count += round(task.estimate_output_count(0))
        self.started_count -= 1
        self.reserve_bytes(task, 0)

    def cancel_tasks(self) -> None:
        for task in self.tasks:
            if task.future:
                task.future.cancel()
        self.tasks.clear()

    def split_task(self, index: int, offset: int) -> None:
        """Move the inputs from `offset` on, of the task at `index`, to a queued task after it."""
        task = self.tasks[index]
        if 0 < offset < len(task.chunk):
            self.tasks.insert(index + 1, task.split_off(offset))

    def split_into_pieces(self, index: int, piece_count: int) -> None:
        """Divide the task at `index` into equal tasks, whose outputs are collated afterwards."""
        if piece_count < 2:
            return
        task = self.tasks[index]
        task.ends = None
        task.is_piece = True
        input_count = len(task.chunk)
        for piece_index in reversed(range(1, piece_count)):
            self.split_task(index, input_count * piece_index // piece_count)

    def queue_remaining_inputs(self, task: PendingTask, offset: int, worker_count: int) -> None:
        """Queue the inputs from `offset` on, which `task` left because it stopped early."""
        index = self.tasks.index(task)
        self.split_task(index, offset)
        if task.is_piece:
            self.split_into_pieces(index + 1, worker_count - self.running_count)

    def bisect_failed_task(self, task: PendingTask, error: BaseException, stages: FusedStages) -> None:
        """Queue the halves of a task that failed as a whole, until `error` belongs to one sample or batch."""
        index = self.tasks.index(task)
        is_atomic_batch = bool(task.ends and stages.batch_op and not stages.can_split_batches)
        if task.ends and len(task.ends) > 1:
            self.split_task(index, task.ends[len(task.ends) // 2 - 1])
        elif len(task.chunk) > 1 and not is_atomic_batch:
            task.ends = None
            self.split_task(index, len(task.chunk) // 2)
        else:
            stage_count = len(stages.steps) if is_atomic_batch else len(stages.sample_ops)
            sample = None if task.chunk.items is None else task.chunk.samples[0]
            failure = SampleFailure(stage_count - 1, 0, error, sample)
            task.result = TaskResult(input_count=1, dropped_indices=[0], failures=[failure])
            return
        self.requeue_task(task)
