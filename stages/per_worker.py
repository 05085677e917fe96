"""`per_worker`: a function or dataset that each worker constructs for itself."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

# `import stages` always loads this module, so it accesses the lazy names of `extension` only when called.
from pipeline import extension
from pipeline.extension import get_callable_name, stable_name, validate_callable


def per_worker(factory: Callable[..., object], *args: object, **kwargs: object) -> PerWorker:
    """Return a proxy for the function or dataset `factory(*args, **kwargs)`.

    Each worker thread or process constructs its own instance on first use. Use this for objects that
    can't be pickled or shared between threads, such as tokenisers, h5py files and LMDB environments.

    Args:
        factory: Returns the function or dataset.
        *args: The positional arguments of `factory`.
        **kwargs: The keyword arguments of `factory`.

    Raises:
        TypeError: `factory` is not callable.

    Example:
        >>> import re
        >>> import stages as st
        >>> from pipeline import Loader
        >>> tokenize = st.per_worker(lambda pattern: re.compile(pattern).findall, "[a-z]+")
        >>> list(Loader(st.source(["one two", "three"]) | st.map(tokenize, executor="thread")))
        [['one', 'two'], ['three']]
    """
    return PerWorker(validate_callable("factory", factory), args, kwargs)


class _ReadyInstance(threading.local):
    """A thread's instance, once it has the current epoch, unless it needs seeding before each call."""

    instance: Any = None


@stable_name("stages", "PerWorker")
class PerWorker:
    """Forwards calls, indexing, `len` and iteration to the current thread's instance."""

    def __init__(
        self, factory: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self.__name__ = get_callable_name(factory)
        self._factory = factory
        self._args = args
        self._kwargs = kwargs
        self._local = threading.local()
        self._ready = _ReadyInstance()
        self._epoch: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return PerWorker, (self._factory, self._args, self._kwargs)

    def get_identity(self) -> object:
        """Return what a disk cache hashes in place of this object."""
        return self._factory, self._args, self._kwargs

    def get_instance(self) -> Any:
        """Return the current thread's instance, after calling its `set_epoch` if the epoch has changed."""
        local = self._local
        if not hasattr(local, "instance"):
            with extension.isolate_rng_state():
                local.instance = self._factory(*self._args, **self._kwargs)
                local.epoch = None
            local.captured_rngs = extension.find_captured_rngs(local.instance)
        if local.epoch != self._epoch:
            local.epoch = self._epoch
            if hasattr(local.instance, "set_epoch"):
                local.instance.set_epoch(self._epoch)
        return local.instance

    def _get_seeded_instance(self) -> Any:
        ready = self._ready  # read first, because another thread may start an epoch meanwhile
        instance = self.get_instance()
        if self._local.captured_rngs:
            extension.seed_private_rngs(self._local.captured_rngs)
        else:
            ready.instance = instance
        return instance

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._ready = _ReadyInstance()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        instance = self._ready.instance
        if instance is None:
            instance = self._get_seeded_instance()
        return instance(*args, **kwargs)

    def __getitem__(self, index: object) -> Any:
        instance = self._ready.instance
        if instance is None:
            instance = self._get_seeded_instance()
        return instance[index]

    def __len__(self) -> int:
        return len(self.get_instance())

    def __iter__(self) -> Iterator[Any]:
        samples: Iterator[object] = iter(self.get_instance())
        return samples

    def __bool__(self) -> bool:
        # Without this, a truth test would construct the instance to call `__len__`.
        return True
