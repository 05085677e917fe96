import threading

import pytest

from stages.formats.parallel_map import map_in_threads


def test_map_in_threads_concurrent_calls_keep_input_order():
    second_part_done = threading.Event()

    def parse_part(part):
        if part == 0:
            assert second_part_done.wait(10)
        second_part_done.set()
        return -part

    assert list(map_in_threads(parse_part, range(20))) == [-part for part in range(20)]


@pytest.mark.parametrize("failing_phase", ["reading", "parsing"])
def test_map_in_threads_error_follows_earlier_results(failing_phase):
    def fail_on_part_5(part):
        if part == 5:
            raise OSError(failing_phase)
        return part

    if failing_phase == "parsing":
        results = map_in_threads(fail_on_part_5, range(9))
    else:
        results = map_in_threads(int, map(fail_on_part_5, range(9)))
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(OSError, match=failing_phase):
        next(results)


def test_map_in_threads_closed_early_bounds_read_ahead_and_joins_threads():
    parts = iter(range(100))
    results = map_in_threads(int, parts)
    next(results)
    results.close()
    assert next(parts) <= 5
    assert "headrace-parse" not in [thread.name for thread in threading.enumerate()]
