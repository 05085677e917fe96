"""CPython's private names are available, so the fallbacks are not in use."""

import sys
from concurrent.futures import Executor, ThreadPoolExecutor

from pipeline.workers._compat import get_max_workers, immortalize_objects


def test_immortalize_objects_on_string_stops_reference_counting():
    paths = [f"image-{index}.jpg" for index in range(2)]
    immortalize_objects(paths)
    initial_count = sys.getrefcount(paths[0])
    paths *= 8
    final_count = sys.getrefcount(paths[0])
    assert final_count == initial_count


def test_get_max_workers_for_standard_pool_returns_size():
    with ThreadPoolExecutor(3) as executor:
        assert get_max_workers(executor) == 3
    assert get_max_workers(Executor()) is None
