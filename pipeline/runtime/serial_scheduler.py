"""The base class of schedulers that read their inputs and run their tasks only while an output is awaited."""

from contextlib import AsyncExitStack

from pipeline.runtime.task_scheduler import TaskScheduler


class SerialScheduler(TaskScheduler):
    """It has no background reader. A subclass reads `_inputs` and runs one task in `_wait_for_output`."""

    def _start_inputs(self, exit_stack: AsyncExitStack) -> None:
        self._inputs = self._open_inputs()
        exit_stack.push_async_callback(self._inputs.aclose)

    def _advance(self) -> None:
        """Do nothing, because `_wait_for_output` starts every task."""
