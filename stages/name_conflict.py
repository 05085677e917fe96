"""Importing this module raises ImportError if another module named `pipeline` shadows Headrace's.

The other module is located without being executed.
"""

from importlib.machinery import PathFinder
from importlib.util import find_spec


def _check_pipeline_package() -> None:
    spec = find_spec("pipeline")
    if spec is None or PathFinder.find_spec("extension", spec.submodule_search_locations or []):
        return
    raise ImportError(
        f"Headrace needs its own package named `pipeline`, but {spec.origin} comes first on sys.path "
        "and shadows it: rename that module",
        name="pipeline",
        path=spec.origin,
    )


_check_pipeline_package()
