"""The `cache` stage."""

import os
import sys
from pathlib import Path

from pipeline.extension import TypePreservingStage, validate_bool
from stages.stage_function import stage_function


@stage_function
def cache(
    path: str | os.PathLike[str] | None = None, version: str | int | None = None, *, freeze: bool = False
) -> TypePreservingStage:
    """Store the samples of the preceding stages, so that later epochs don't compute them again.

    A disk cache is rebuilt when the preceding stages, their code and values, the files and environment
    variables that they read, or `version` change.

    Args:
        path: The directory of a disk cache. By default the samples are kept in the loader's memory.
        version: A value to change whenever the data changes in a way that the cache can't detect.
        freeze: Allow random stages before the cache. Every epoch then gets their output of epoch 0.

    Raises:
        TypeError: `version` is not a str or an int, or `freeze` is not a bool.
        ValueError: `path` is a file, or is given on Windows. When the stage is appended: a preceding
            stage is random and `freeze` is false, or a disk cache of an unrepeatable stream has no `version`.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> calls = []
        >>> def square(number):
        ...     calls.append(number)
        ...     return number**2
        >>> with Loader(st.source(range(3)) | st.map(square) | st.cache()) as loader:
        ...     [list(loader) for epoch in range(2)]
        [[0, 1, 4], [0, 1, 4]]
        >>> calls
        [0, 1, 2]
    """
    if not isinstance(version, str | int | None):
        raise TypeError(f"version must be a str or an int, not {version!r}")
    root = None if path is None else Path(path).expanduser().absolute()
    if root and sys.platform == "win32":
        raise ValueError(
            "a disk cache needs POSIX file locks, which Windows lacks: leave out path, or use WSL"
        )
    if root and root.exists() and not root.is_dir():
        raise ValueError(f"path must be a directory or not exist yet, but {str(root)!r} is a file")
    # Imported on first use, because the stores add about a tenth to the time of `import stages`.
    from stages.cache.ops import CacheOp, LoadOp

    return TypePreservingStage(
        CacheOp(root, version, validate_bool("freeze", freeze)), LoadOp(is_on_disk=bool(root))
    )
