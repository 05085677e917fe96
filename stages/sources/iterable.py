"""The source op of an iterable, an async iterable, or a function that returns either."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from typing import Any

from pipeline.extension import IteratorSourceOp, Options, get_callable_name, is_async


class IterableOp(IteratorSourceOp):
    kind = "source"

    def __init__(self, data: Any, options: Options) -> None:
        self._data = data
        self.options = options
        self._is_factory = isinstance(data, type) or not isinstance(data, Iterable | AsyncIterable)
        if self._is_factory:
            _validate_factory(data)
            self.label = get_callable_name(data)
            self.is_async = is_async(data)
        else:
            self.is_one_shot = isinstance(data, Iterator | AsyncIterator)
            self.is_async = not isinstance(data, Iterable)
        if options.executor in ("process", "ray"):
            self._validate_remote_execution()

    def _validate_remote_execution(self) -> None:
        if self.is_async:
            raise ValueError('an async source runs on an event loop: leave executor out, or pass "thread"')
        if isinstance(self._data, Generator):
            raise TypeError("a generator object can't be sent to a worker process: pass its function instead")

    def get_identity(self) -> object:
        return self._data

    def make_reuse_error(self) -> Exception:
        return ValueError(
            f"this {type(self._data).__name__} object can be read only once, and has already been read: "
            "pass its function, as in source(make_samples), to have it called for each epoch"
        )

    def start_epoch(self, epoch: int) -> None:
        if not self._is_factory and hasattr(self._data, "set_epoch"):
            self._data.set_epoch(epoch)

    def open_iterator(self) -> object:
        samples = self._data() if self._is_factory else self._data
        if inspect.isawaitable(samples):
            return samples
        if not isinstance(samples, Iterable):
            if isinstance(samples, AsyncIterable):
                return samples
            if hasattr(samples, "__len__") and hasattr(samples, "__getitem__"):
                return (samples[position] for position in range(len(samples)))
        if self._is_factory and _is_exhausted_generator(samples):
            raise ValueError(
                "the function returned an exhausted generator: it must create a new one for each epoch"
            )
        return iter(samples)


def _validate_factory(factory: object) -> None:
    """Raise TypeError unless `factory` can be called without arguments."""
    if not callable(factory):
        raise TypeError(
            "source needs a dataset with len and indexing, an iterable or a function, "
            f"not {type(factory).__name__}"
        )
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise TypeError(
            f"source calls its function with no arguments, so wrap it in a lambda: {error}"
        ) from None
    except ValueError:
        pass  # a builtin with no signature


def _is_exhausted_generator(value: object) -> bool:
    return inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
