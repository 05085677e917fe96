import numpy as np
import pytest

from stages.collation.row_span import RowSpan, join_spans

SPARE_COUNT = 2


def make_span(first_value, row_count):
    buffer = np.full(row_count + 2 * SPARE_COUNT, -1)
    span = RowSpan(buffer, SPARE_COUNT, SPARE_COUNT + row_count, SPARE_COUNT, SPARE_COUNT)
    span.rows[:] = range(first_value, first_value + row_count)
    return span


@pytest.mark.parametrize(("count_before", "count_after"), [(0, 2), (2, 0), (2, 2), (3, 1), (1, 3)])
def test_join_spans_copies_longest_span_only_if_others_exceed_its_spare_rows(count_before, count_after):
    longest = make_span(count_before, 8)
    spans = [make_span(0, count_before), longest, make_span(count_before + 8, count_after)]

    joined = join_spans(spans, np.empty)

    assert joined.tolist() == list(range(count_before + 8 + count_after))
    assert np.shares_memory(joined, longest.buffer) == (max(count_before, count_after) <= SPARE_COUNT)


def test_join_spans_after_slicing_does_not_overwrite_other_rows_of_buffer():
    span = make_span(0, 8)

    joined = join_spans([span.slice_rows(0, 6), make_span(100, 1)], np.empty)

    assert joined.tolist() == [0, 1, 2, 3, 4, 5, 100]
    assert span.rows.tolist() == list(range(8))


def test_join_spans_of_adjacent_slices_is_view():
    span = make_span(0, 8)

    joined = join_spans([span.slice_rows(0, 4), span.slice_rows(4, 8)], np.empty)

    assert joined.tolist() == list(range(8))
    assert np.shares_memory(joined, span.buffer)
