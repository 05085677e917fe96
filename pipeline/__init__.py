"""Headrace's engine: describe a pipeline, plan it, run it, deliver its batches."""

from typing import TYPE_CHECKING

from pipeline.api.decorator import stage
from pipeline.api.pipeline import Pipeline, Stage
from pipeline.api.priority_queue import PriorityQueue
from pipeline.api.state_merging import merge_states
from pipeline.util.errors import CheckpointMismatch, PipelineError, QueueClosed, StageError, WorkerCrashed

if TYPE_CHECKING:
    from pipeline.api.loader import Loader
else:

    def __getattr__(name):
        # Imported on first use, because a fork server imports this package and needs no runtime.
        if name == "Loader":
            from pipeline.api.loader import Loader

            return Loader
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "CheckpointMismatch",
    "Loader",
    "Pipeline",
    "PipelineError",
    "PriorityQueue",
    "QueueClosed",
    "Stage",
    "StageError",
    "WorkerCrashed",
    "merge_states",
    "stage",
]
