"""Drivers for an operation that is written once and used from both coroutines and threads.

The operation is a generator that yields a `wait` function each time it has to wait. An exception from
`wait`, such as a cancellation, is thrown into the generator so that it can clean up.
"""

from collections.abc import Callable, Generator
from typing import Any

from pipeline.util.notifier import WakeFn

type WaitFn = Callable[[], Any]
type WaitSteps[R] = Generator[WaitFn, None, R]
type WaiterFactory = Callable[[], tuple[WakeFn, WaitFn]]


async def run_steps_async[R](steps: WaitSteps[R]) -> R:
    """Run `steps` and return its result. Its `wait` functions come from `create_task_waiter`."""
    try:
        while True:
            wait = next(steps)
            try:
                await wait()
            except BaseException as error:
                steps.throw(error)
    except StopIteration as stop:
        result: R = stop.value
        return result


def run_steps_blocking[R](steps: WaitSteps[R]) -> R:
    """Run `steps` and return its result. Its `wait` functions come from `create_thread_waiter`."""
    try:
        while True:
            wait = next(steps)
            try:
                wait()
            except BaseException as error:
                steps.throw(error)
    except StopIteration as stop:
        result: R = stop.value
        return result
