"""Cancellation for a task in a user's process pool, which has no way to send a message to a running job."""

import os
import socket
import tempfile
from typing import NamedTuple

from pipeline.executors.base import TaskFuture


class TaskLease(NamedTuple):
    """A temporary file that exists while the result of a task is needed."""

    host_name: str
    path: str

    def is_released(self) -> bool:
        """Return whether the task's future is done. Another host can't see the file, so there it is False."""
        return socket.gethostname() == self.host_name and not os.path.exists(self.path)


def create_task_lease(future: TaskFuture) -> TaskLease:
    """Return a lease that is released when `future` is done."""
    file = tempfile.NamedTemporaryFile(prefix="headrace-task-")  # noqa: SIM115
    future.add_done_callback(lambda _: file.close())
    return TaskLease(socket.gethostname(), file.name)
