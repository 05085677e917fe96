"""Preparing a task that another process has pickled."""

from collections.abc import Buffer, Sequence

from pipeline.tasks.runner import TaskRunner
from pipeline.workers import serialization
from pipeline.workers.environment import RemoteEnvironment
from pipeline.workers.snapshot.stages import StageReplica, TaskWithUpdates


def load_task(
    parts: Sequence[Buffer], replica: StageReplica, stages_number: int, environment: RemoteEnvironment
) -> TaskRunner:
    """Unpickle a task from `parts`, and return its runner.

    Changes to the stages that come with the task are first applied to `replica`, this process's copy of them.
    """
    task = serialization.loads(parts[0], parts[1:], remote=True)
    if isinstance(task, TaskWithUpdates):
        if task.updates[-1].version > replica.version:
            replica.apply_updates(task.updates)
            environment.reset_stage_caches()
        task = task.task
    return TaskRunner(replica.get_stages(stages_number), task, environment)
