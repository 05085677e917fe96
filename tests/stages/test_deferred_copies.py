"""The arrays of a list source pass through merges and buffers uncopied, and still can't be mutated."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError, stage
from tests.support.execution import run_epoch

SAMPLE_COUNT = 600


def make_arrays():
    return [np.full(1 + index % 7, index + 1) for index in range(SAMPLE_COUNT)]


def clear_array(array):
    array[...] = 0
    return array


async def clear_array_async(array):
    return clear_array(array)


@stage
async def clear_stream(arrays):
    async for array in arrays:
        yield clear_array(array)


def clear_list(arrays):
    return [clear_array(array) for array in arrays]


def mix_by_size(source):
    return st.mix([source, source], [1, 2], size=len)


def mix_with_generator(source):
    return st.interleave(source, st.source(lambda: iter(make_arrays())))


PIPELINES = {
    "consumer": mix_by_size,
    "map": lambda source: mix_by_size(source) | st.map(clear_array),
    "async map": lambda source: mix_by_size(source) | st.map(clear_array_async),
    "generator": lambda source: mix_by_size(source) | clear_stream(),
    "map_batches": lambda source: mix_by_size(source) | st.map_batches(clear_list),
    "batch": lambda source: mix_by_size(source) | st.batch(8, collate=clear_list) | st.unbatch(),
    "padded batch": lambda source: mix_by_size(source) | st.batch(1, pad=0),
    "shuffle": lambda source: source | st.shuffle(16),
    "reorder": lambda source: source | st.reorder(len, 16),
    "reorder of several sources": lambda source: mix_with_generator(source) | st.reorder(len, 16),
    "branch": lambda source: source | st.branch(len, st.map(clear_array), st.map(clear_array)),
    "bucket": lambda source: source | st.bucket(len, [3], size=1),
    "bucket collate": lambda source: source | st.bucket(len, [3], size=8, collate=clear_list) | st.unbatch(),
    "group_by": lambda source: source | st.group_by(len, 1),
    "group_by collate": lambda source: source | st.group_by(len, 8, collate=clear_list) | st.unbatch(),
    "pack": lambda source: source | st.pack(4) | st.map(lambda row: clear_array(row["tokens"])),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_list_source_later_stage_mutates_samples_keeps_source_unchanged(name):
    arrays = make_arrays()
    with Loader(PIPELINES[name](st.source(arrays)), seed=0) as loader:
        for _ in range(2):
            outputs = list(loader)
            assert outputs
            for output in outputs:
                np.asarray(output)[...] = 0
    assert all(map(np.array_equal, arrays, make_arrays(), strict=True))


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, np.ndarray.tobytes])
@pytest.mark.parametrize(
    "build_pipeline",
    [
        lambda source, get_length: st.mix([source, source | st.skip(9)], [1, 2], size=get_length),
        lambda source, get_length: source | st.bucket(get_length, [3, 20], size=8, collate=list),
        lambda source, get_length: source | st.reorder(get_length, 16),
    ],
)
def test_tag_function_is_len_yields_same_outputs_as_equivalent_function(build_pipeline, convert):
    source = st.source(list(map(convert, make_arrays())))
    expected = run_epoch(build_pipeline(source, lambda sample: len(sample)))
    assert repr(run_epoch(build_pipeline(source, len))) == repr(expected)


@pytest.mark.parametrize("invalid_sample", [np.ones(99, int), np.array(1)])
def test_bucket_len_invalid_sample_raises_with_its_index(invalid_sample):
    arrays = make_arrays()
    arrays[500] = invalid_sample
    with pytest.raises(StageError, match="sample 500"):
        run_epoch(st.source(arrays) | st.bucket(len, [3], max_tokens=50))


@pytest.mark.parametrize(
    "build_pipeline",
    [
        lambda source: source | st.batch(8, pad=0),
        lambda source: mix_by_size(source) | st.batch(8, pad=0),
        lambda source: source | st.bucket(len, [3], size=8),
        lambda source: source | st.group_by(len, 8),
    ],
)
def test_stage_error_collation_fails_has_copy_of_source_sample(build_pipeline):
    arrays = make_arrays()
    arrays[100] = np.ones(3, np.float32)
    with pytest.raises(StageError, match="dtype") as error_info:
        run_epoch(build_pipeline(st.source(arrays)))
    error_info.value.sample[...] = 0
    assert all(array.all() for array in arrays)
