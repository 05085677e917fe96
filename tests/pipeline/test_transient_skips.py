"""A sample that fails only before a checkpoint, only after it, or only on one rank affects no other sample."""

import gzip
import itertools
from collections import Counter

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, stage
from tests.support.case_counts import choose_count
from tests.support.execution import resume_epoch, run_epoch, save_state
from tests.support.samples import identity

SAMPLE_COUNT = 60
SKIP_OPTIONS = {"on_error": "skip", "max_failures": 20}


class FlakyReader:
    """An identity function that fails for the samples in `failing_samples`."""

    def __init__(self, *failing_samples):
        self.failing_samples = set(failing_samples)

    def __call__(self, sample):
        if sample in self.failing_samples:
            raise OSError(f"can't read {sample}")
        return sample


class FlakyIterator:
    """An iterator over `range(SAMPLE_COUNT)` that can continue after a failure."""

    def __init__(self, reader):
        self._samples = map(reader, range(SAMPLE_COUNT))

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._samples)


@stage
async def pass_through(samples):
    async for sample in samples:
        yield sample


async def identity_async(sample):
    return sample


def read_range(reader, start=0, stop=SAMPLE_COUNT):
    return st.source(range(start, stop)) | st.map(lambda x: reader(x), **SKIP_OPTIONS)


def read_range_async(reader):
    async def read_sample(sample):
        return reader(sample)

    return st.source(range(SAMPLE_COUNT)) | st.map(read_sample, concurrency=3, **SKIP_OPTIONS)


def flatten_items(items):
    return [x for item in items for x in np.ravel(item).tolist() if x >= 0]


BUCKET = st.bucket(lambda x: x % 5, [1, 3], size=4)
PACK = st.map(lambda x: [x, 100 + x, 200 + x]) | st.pack(4, pad=-1) | st.map(lambda row: row["tokens"])
BEST_FIT_PACK = (
    st.map(lambda x: [x] * (1 + x % 4))
    | st.pack(5, split=False, pad=-1, window=3)
    | st.map(lambda row: row["tokens"])
)
FLAT_MAP = st.flat_map(lambda x: [x, 100 + x, 200 + x])
# A failure on replay costs only that sample in these pipelines.
TOLERANT_BUILDERS = {
    "shuffle": lambda reader: read_range(reader) | st.shuffle(8),
    "shuffle, batch": lambda reader: read_range(reader) | st.shuffle(8) | st.batch(3),
    "maps, shuffle": lambda reader: (
        read_range(reader) | st.prefetch(2) | st.map(abs) | st.map(identity_async) | st.shuffle(8)
    ),
    "two shuffles": lambda reader: read_range(reader) | st.shuffle(5) | st.map(abs) | st.shuffle(5),
    "async": lambda reader: read_range_async(reader) | st.shuffle(8),
    "reorder": lambda reader: read_range(reader) | st.reorder(lambda x: -x % 7, 8),
    "eager reorder": lambda reader: read_range(reader) | st.reorder(lambda x: -x % 7, 8, ordered=False),
    "bucket": lambda reader: read_range(reader) | BUCKET,
    "pack": lambda reader: read_range(reader) | PACK,
    "best-fit pack": lambda reader: read_range(reader) | BEST_FIT_PACK,
    "flat_map": lambda reader: read_range(reader) | FLAT_MAP,
    "map_batches": lambda reader: read_range(reader) | st.map_batches(lambda xs: list(map(abs, xs)), 7),
    "cache": lambda reader: read_range(reader) | st.cache(),
    "cache, shuffle": lambda reader: read_range(reader) | st.cache() | st.shuffle(8),
    "unordered": lambda reader: (
        read_range(reader) | st.map(identity, executor="thread", concurrency=3, ordered=False)
    ),
    "chain": lambda reader: (
        st.chain(*(read_range(reader, *bounds) for bounds in [(0, 29), (29, 31), (31, 60)])) | st.shuffle(8)
    ),
    "interleave": lambda reader: (
        st.interleave(read_range(reader, 0, 15), read_range(reader, 15)) | st.shuffle(8)
    ),
    "mix": lambda reader: (
        st.mix([read_range(reader, 0, 30), read_range(reader, 30)], [1, 2], "all") | st.shuffle(8)
    ),
    "repeat": lambda reader: read_range(reader, 18, 32) | st.repeat(4) | st.shuffle(20),
    "zip": lambda reader: (
        st.zip(read_range(reader), st.source(range(100, 100 + SAMPLE_COUNT))) | st.shuffle(8)
    ),
    "shard": lambda reader: read_range(reader) | st.shard(0, 2) | st.shuffle(4),
    "iterator": lambda reader: st.source(lambda: FlakyIterator(reader), **SKIP_OPTIONS) | st.shuffle(8),
}
# In these, a failure on replay may be an error, because the position of the other samples depends on it.
STRICT_BUILDERS = {
    "generator": lambda reader: read_range(reader) | pass_through(),
    "filter, shuffle": lambda reader: read_range(reader) | st.filter(lambda x: x % 4) | st.shuffle(8),
    "flat_map, shuffle": lambda reader: read_range(reader) | FLAT_MAP | st.shuffle(8),
    "batch, shuffle": lambda reader: read_range(reader) | st.batch(3) | st.shuffle(4),
    "batch, unbatch": lambda reader: read_range(reader) | st.batch(7) | st.unbatch(),
    "bucket, unbatch": lambda reader: read_range(reader) | BUCKET | st.unbatch(),
    "reorder, shuffle": lambda reader: read_range(reader) | st.reorder(lambda x: -x % 7, 8) | st.shuffle(4),
    "mix by size": lambda reader: (
        st.mix([read_range(reader, 0, 30), read_range(reader, 30)], [1, 1], "all", lambda x: 1 + x % 9)
        | st.shuffle(8)
    ),
    "scheduled mix by size": lambda reader: (
        st.mix([read_range(reader, 0, 30), read_range(reader, 30)], lambda count: [99, count], "all", abs)
        | st.shuffle(8)
    ),
}
BUILDERS = TOLERANT_BUILDERS | STRICT_BUILDERS


def read_steps(pipeline, step_count, state=None, **options):
    """Return the next `step_count` items and the state after them."""
    with Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state)
        items = list(itertools.islice(loader, step_count))
        return items, save_state(loader)


def count_other_samples(items, failed_samples):
    return Counter(x for x in flatten_items(items) if x % 100 not in failed_samples)


@pytest.mark.parametrize("name", BUILDERS)
def test_resume_after_skipped_samples_load_gives_each_other_sample_once(name):
    failed_samples = {14, 25, 28, 30, 31, 59}
    with Loader(BUILDERS[name](FlakyReader(*failed_samples))) as loader:
        steps = [(item, save_state(loader)) for item in loader]
    items = [item for item, _ in steps]
    with Loader(BUILDERS[name](FlakyReader())) as loader:
        for step_count in range(1, len(steps), 1 + len(steps) // choose_count(5, 8)):
            loader.load_state_dict(steps[step_count - 1][1])
            resumed_items = items[:step_count] + list(loader)
            assert count_other_samples(resumed_items, failed_samples) == count_other_samples(
                items, failed_samples
            ), f"restored at step {step_count}"


@pytest.mark.parametrize("name", BUILDERS)
def test_resume_with_new_failure_affects_only_that_sample(name):
    items = run_epoch(BUILDERS[name](FlakyReader()))
    first_items, state = read_steps(BUILDERS[name](FlakyReader()), len(items) // 2 + 1)
    for failed_sample in (29, 31, 10, 26, 58)[: choose_count(3, 5)]:
        try:
            next_items, next_state = read_steps(BUILDERS[name](FlakyReader(failed_sample)), 2, state)
            # The sample loads again after a second resume.
            last_items = resume_epoch(BUILDERS[name](FlakyReader()), next_state)
            remaining_items = resume_epoch(BUILDERS[name](FlakyReader(failed_sample)), state)
        except PipelineError as error:
            is_explained = f"can't read {failed_sample} (it was loaded before the checkpoint" in str(error)
            if not (name in STRICT_BUILDERS and is_explained):
                raise
            continue
        expected = count_other_samples(items, {failed_sample})
        assert count_other_samples(first_items + remaining_items, {failed_sample}) == expected
        assert count_other_samples(first_items + next_items + last_items, {failed_sample}) == expected


def test_generator_resume_with_failure_before_checkpoint_raises_and_after_it_skips():
    _, state = read_steps(read_range(FlakyReader()) | pass_through(), 30)
    with pytest.raises(PipelineError, match="would make pass_through repeat or lose other samples"):
        resume_epoch(read_range(FlakyReader(29)) | pass_through(), state)
    assert resume_epoch(read_range(FlakyReader(30)) | pass_through(), state) == list(range(31, SAMPLE_COUNT))


def test_placeholder_passing_through_workers_reaches_no_function():
    def build_pipeline(reader):
        return read_range(reader) | st.map(abs, executor="process") | st.shuffle(30) | st.batch(2)

    first_items, state = read_steps(build_pipeline(FlakyReader()), 5, workers=0)
    items = first_items + resume_epoch(build_pipeline(FlakyReader(*range(5, 20))), state, workers=1)
    assert count_other_samples(items, range(5, 20)) == Counter([*range(5), *range(20, SAMPLE_COUNT)])


def test_state_after_many_passes_has_only_recent_skips():
    pipeline = read_range(FlakyReader(3), 0, 20) | st.repeat() | st.shuffle(4)
    _, state = read_steps(pipeline, 19 * 100)
    assert state["format"] == 2
    assert 0 < len(state["skips"]) < 15


@pytest.mark.parametrize("failing_before", [(), (25,)])
@pytest.mark.parametrize("failing_after", [(), (25,), (10,)])
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_warm_cache_resumed_with_other_failures_gives_each_other_sample_once(
    tmp_path, failing_before, failing_after, is_on_disk
):
    def build_pipeline(reader):
        return read_range(reader) | st.cache(tmp_path if is_on_disk else None, version=1) | st.shuffle(8)

    with Loader(build_pipeline(FlakyReader(*failing_before))) as loader:
        list(loader)
        items = list(itertools.islice(loader, 30))
        state = save_state(loader)
    items += resume_epoch(build_pipeline(FlakyReader(*failing_after)), state)
    assert count_other_samples(items, {10, 25}) == Counter(set(range(SAMPLE_COUNT)) - {10, 25})


@pytest.fixture
def number_files(tmp_path):
    """Return the paths of three compressed files of 20 numbers each."""
    paths = [tmp_path / f"{index}.txt.gz" for index in range(3)]
    for index, path in enumerate(paths):
        text = "".join(f"{number}\n" for number in range(20 * index, 20 * index + 20))
        path.write_bytes(gzip.compress(text.encode()))
    return paths


def read_with_corrupt_file(pipeline, path, step_count, state=None):
    """Like `read_steps`, while `path` has its size but only a valid header."""
    content = path.read_bytes()
    path.write_bytes(content[:10].ljust(len(content), b"\xff"))
    try:
        return read_steps(pipeline, step_count, state)
    finally:
        path.write_bytes(content)


def build_file_pipeline(paths, buffering_stage):
    return st.lines(paths, **SKIP_OPTIONS) | st.map(int) | buffering_stage


def test_file_readable_only_after_resume_stays_skipped(number_files):
    pipeline = build_file_pipeline(number_files, st.reorder(lambda x: -x, 10))
    items, state = read_with_corrupt_file(pipeline, number_files[1], 20)
    assert sorted(items + resume_epoch(pipeline, state)) == [*range(20), *range(40, 60)]


def test_file_unreadable_on_replay_raises(number_files):
    pipeline = build_file_pipeline(number_files, st.reorder(lambda x: -x, 10))
    _, state = read_steps(pipeline, 40)
    with pytest.raises(PipelineError, match="it was loaded before the checkpoint"):
        read_with_corrupt_file(pipeline, number_files[1], None, state)


def test_file_unreadable_at_resume_position_raises_without_on_error(number_files):
    pipeline = st.lines(number_files)
    _, state = read_steps(pipeline, 25)
    with pytest.raises(PipelineError, match=r"1\.txt"):
        read_with_corrupt_file(pipeline, number_files[1], None, state)


@pytest.mark.parametrize("downstream", [st.prefetch(1), st.shuffle(4), st.map(identity_async)])
def test_zip_after_skips_in_both_inputs_drops_whole_tuples(downstream):
    pairs = st.zip(read_range(FlakyReader(0, 1, 7)) | st.map(abs), read_range_async(FlakyReader(4, 7, 59)))
    expected = [(x, x) for x in range(SAMPLE_COUNT) if x not in (0, 1, 4, 7, 59)]
    assert sorted(run_epoch(pairs | downstream)) == expected


def test_nested_zip_resumed_at_every_step_keeps_tuples_aligned():
    pairs = st.zip(read_range(FlakyReader(2), 0, 9), read_range(FlakyReader(5), 0, 9))
    triples = st.zip(pairs, read_range(FlakyReader(6), 0, 9))
    expected = [((x, x), x) for x in (0, 1, 3, 4, 7, 8)]
    for step_count in range(len(expected)):
        items, state = read_steps(triples, step_count)
        assert items + resume_epoch(triples, state) == expected


@pytest.mark.parametrize("between", [st.batch(2), st.filter(bool), st.cache()])
def test_zip_after_skip_and_stage_without_placeholders_raises(between):
    pairs = st.zip(read_range(FlakyReader(3)) | between, read_range(FlakyReader(9)) | between)
    with pytest.raises(PipelineError, match="would shift the later samples at zip"):
        run_epoch(pairs)


@pytest.mark.parametrize(
    "between", [st.prefetch(1), st.shuffle(8), st.filter(lambda x: x % 4), FLAT_MAP, st.cache(), st.take(50)]
)
def test_shard_with_different_skips_on_each_rank_gives_each_other_sample_once(between):
    failed_samples = [4, 9, 20]
    items = [
        item
        for rank, failed_sample in enumerate(failed_samples)
        for item in run_epoch(read_range(FlakyReader(failed_sample)) | between | st.shard(rank, 3))
    ]
    expected_items = run_epoch(read_range(FlakyReader()) | between)
    assert count_other_samples(items, failed_samples) == count_other_samples(expected_items, failed_samples)


def test_shard_after_skip_and_batch_raises_unless_there_is_one_rank():
    batches = read_range(FlakyReader(3)) | st.batch(2)
    assert len(flatten_items(run_epoch(batches | st.shard(0, 1)))) == SAMPLE_COUNT - 1
    with pytest.raises(PipelineError, match="put shard directly after the source"):
        run_epoch(batches | st.shard(0, 2))


def test_shard_of_infinite_repeat_whose_samples_all_fail_ends():
    assert run_epoch(read_range(FlakyReader(0, 1), 0, 2) | st.repeat() | st.shard(0, 2)) == []


# Saved by release 0.1.0 after two items.
FORMAT_1_SHARD_STATE = {
    "epoch": 0,
    "format": 1,
    "marks": {"0": 5, "1:failures": 1},
    "position": 2,
    "seed": 0,
    "stages": [
        {"id": "0", "length": 16, "stage": "source"},
        {"id": "1", "stage": "map"},
        {"by_source": False, "id": "2", "rank": 0, "remainder": "balance", "stage": "shard", "world_size": 2},
    ],
    "checksum": "0ae7f7ae6147d2d3",
}


def test_format_1_state_of_shard_after_skips_keeps_its_samples_until_next_epoch():
    pipeline = read_range(FlakyReader(1, 8), 0, 16) | st.shard(0, 2)
    items, state = read_steps(pipeline, 1, FORMAT_1_SHARD_STATE)
    with Loader(pipeline) as loader:
        loader.load_state_dict(state)
        assert state["format"] == 2
        assert items + list(loader) == [5, 7, 10, 12, 14]
        assert list(loader) == [0, 2, 4, 6, 10, 12, 14]
