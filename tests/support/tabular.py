"""Helpers shared by the tests of the text and tabular formats."""

import gzip
from compression import zstd
from functools import partial

import numpy as np

from pipeline import Loader
from tests.support.execution import resume_epoch, save_state

COMPRESSORS = {"plain": bytes, "gzip": partial(gzip.compress, compresslevel=1), "zstd": zstd.compress}


def write_file(directory, content, name="data"):
    if isinstance(content, str):
        content = content.encode()
    path = directory / name
    path.write_bytes(content)
    return path


def to_strict_comparable(value):
    """Convert `value` so that `==` also compares types, dtypes and shapes."""
    match value:
        case np.ndarray() | np.generic():
            return type(value), value.dtype, value.shape, value.tobytes()
        case dict():
            return {name: to_strict_comparable(field) for name, field in value.items()}
        case list() | tuple():
            return type(value), list(map(to_strict_comparable, value))
    return type(value), repr(value)


def read_skipping_errors(source, path, **arguments):
    """Return the samples and the error message of each skipped record."""
    errors = []
    with Loader(source(path, on_error=errors.append, max_failures=10**6, **arguments)) as loader:
        return list(loader), list(map(str, errors))


def assert_resumes_at_every_step(pipeline):
    with Loader(pipeline) as loader:
        steps = [(to_strict_comparable(item), save_state(loader)) for item in loader]
    assert len(steps) > 5
    for step, (_, state) in enumerate(steps, 1):
        assert list(map(to_strict_comparable, resume_epoch(pipeline, state))) == [
            item for item, _ in steps[step:]
        ]
