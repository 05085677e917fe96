"""Reading an iterator source by position, so that it has the timeouts, retries and workers of any task."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import contextmanager
from typing import Any

from pipeline.ops.kernels import IteratorFactory
from pipeline.tasks.task import EndOfSource, UnrecoverableError

_END = object()


def open_async_iterable(open_iterator: Callable[[], Any]) -> AsyncIterable[Any]:
    """Return what `open_iterator` gives, directly or through a coroutine, as an async iterable."""
    opened = open_iterator()
    if inspect.isawaitable(opened):
        return _iter_awaited(opened)
    samples: AsyncIterable[Any] = opened
    return samples


async def _iter_awaited(awaitable: Awaitable[Iterable[Any] | AsyncIterable[Any]]) -> AsyncIterator[Any]:
    samples = await awaitable
    if isinstance(samples, AsyncIterable):
        async for sample in samples:
            yield sample
    else:
        for sample in samples:
            yield sample


class IteratorReader:
    """Advances an iterator to a position, and reopens it after a retry, a timeout or a worker's crash.

    `stream_state` keeps the open iterator between tasks. `reseed(position)` is called before each sample
    that is read again, so that it draws the same random numbers as the first time.
    """

    def __init__(
        self,
        factory: IteratorFactory,
        stream_state: dict[str, Any],
        reseed: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._factory = factory
        self._stream_state = stream_state
        self._reseed = reseed

    def read_sample(self, position: int) -> Any:
        with self._acquire_cursor(position) as cursor:
            is_replay = cursor.position < position
            while True:
                if is_replay:
                    self._reseed(cursor.position)
                with cursor.advance_position(position):
                    if cursor.iterator is None:
                        cursor.iterator = self._factory.open_iterator()
                    sample = _require_sample(next(cursor.iterator, _END))
                if cursor.position > position:
                    return sample

    async def read_sample_async(self, position: int) -> Any:
        with self._acquire_cursor(position) as cursor:
            while True:
                with cursor.advance_position(position):
                    if cursor.iterator is None:
                        cursor.iterator = aiter(open_async_iterable(self._factory.open_iterator))
                    sample = _require_sample(await anext(cursor.iterator, _END))
                if cursor.position > position:
                    return sample

    @contextmanager
    def _acquire_cursor(self, position: int) -> Iterator[_Cursor]:
        # Removed while in use, because a call that timed out may still be inside the iterator.
        cursor = self._stream_state.pop("cursor", None)
        if cursor is None or cursor.position > position or cursor.is_broken:
            if self._factory.is_one_shot and self._stream_state.get("was_opened"):
                raise UnrecoverableError(
                    ValueError("the iterator failed, and can't be read again: pass its function to source()")
                )
            cursor = _Cursor()
        self._stream_state["was_opened"] = True
        try:
            yield cursor
        finally:
            self._stream_state.setdefault("cursor", cursor)


def _require_sample(sample: object) -> object:
    if sample is _END:
        raise EndOfSource
    return sample


class _Cursor:
    def __init__(self) -> None:
        self.iterator: Any = None
        self.position = 0  # of the next sample
        self.is_broken = False

    @contextmanager
    def advance_position(self, target_position: int) -> Iterator[None]:
        """Count the block as reading one sample. A failure before `target_position` is ignored if possible."""
        try:
            yield
        except EndOfSource:
            raise
        except BaseException as error:
            # A generator is finished once it has raised. Any other iterator may continue with the next sample.
            self.is_broken = self.iterator is None or isinstance(self.iterator, Generator | AsyncGenerator)
            self.position += 1
            if self.position > target_position or not isinstance(error, Exception):
                raise
            if self.is_broken:
                raise UnrecoverableError(error) from None
        else:
            self.position += 1
