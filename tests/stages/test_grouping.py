"""`group_by` and `bucket(collate=)`."""

import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_until_error

WORDS = st.source(["a", "bb", "cc", "ddd", "e", "ff"])
GROUPING_STAGES = {
    "group_by": lambda collate: st.group_by(len, 2, collate),
    "bucket": lambda collate: st.bucket(len, [1, 2], size=2, collate=collate),
}


async def join_words_async(words):
    return "+".join(words)


@pytest.mark.parametrize("collate", ["+".join, join_words_async])
@pytest.mark.parametrize("name", GROUPING_STAGES)
def test_grouping_stage_with_collate_passes_lists_of_samples(name, collate):
    batches = run_epoch(WORDS | GROUPING_STAGES[name](collate))
    assert batches[:2] == ["bb+cc", "a+e"]
    assert sorted(batches[2:]) == ["ddd", "ff"]


@pytest.mark.parametrize("name", GROUPING_STAGES)
def test_grouping_stage_failing_collate_raises_with_first_sample(name):
    _, error = run_until_error(WORDS | GROUPING_STAGES[name](sum))
    assert error.where == "the batch that starts with sample 1"


def test_group_by_shape_stacks_equal_shapes():
    images = [np.ones(shape) for shape in [(2, 3), (3, 2), (2, 3), (3, 2), (1, 1)]]
    batches = run_epoch(st.source(images) | st.group_by(np.shape, 2))
    assert [batch.shape for batch in batches] == [(2, 2, 3), (2, 3, 2), (1, 1, 1)]


@pytest.mark.parametrize("key", [[1], np.ones(2), (1, [2]), float("nan"), (1, np.float32("nan"))], ids=repr)
def test_group_by_unhashable_or_nan_key_raises_with_index(key):
    batches, error = run_until_error(st.source(range(4)) | st.group_by(lambda x: key if x == 2 else None, 2))
    assert (len(batches), error.where) == (1, "sample 2")


@pytest.mark.parametrize(
    ("build", "error_type", "message"),
    [
        (lambda: st.group_by("shape", 2), TypeError, "callable"),
        (lambda: st.group_by(len, 0), ValueError, "size"),
        (lambda: st.group_by(len, 2, collate=1), TypeError, "collate"),
        (lambda: st.bucket(len, [], 2, collate=1), TypeError, "collate"),
        (lambda: st.bucket(len, [], 2, pad=-1, collate=list), ValueError, "pad"),
        (lambda: st.bucket(len, [], 2, lengths=True, collate=list), ValueError, "lengths"),
    ],
)
def test_grouping_stage_invalid_argument_raises_at_build_time(build, error_type, message):
    with pytest.raises(error_type, match=message):
        build()
