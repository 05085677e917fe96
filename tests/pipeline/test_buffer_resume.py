"""A resume through a buffer runs the earlier stages only for the samples that the buffer held."""

import itertools

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, StageError
from tests.support.execution import resume_epoch, save_state, to_builtin

SIZE = 600
CAPACITY = 40
DELIVERED_COUNT = 150
NUMBERS = st.source(range(SIZE))
SHUFFLE = st.shuffle(CAPACITY)


class Recorder:
    """An identity function that records its arguments."""

    def __init__(self):
        self.calls = []

    def __call__(self, sample):
        self.calls.append(int(sample))
        return int(sample)

    async def call_async(self, sample):
        return self(sample)


class RecordingDataset:
    def __init__(self, record):
        self.record = record

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.record(index)


def iter_numbers():
    yield from range(SIZE)


def fail_on_sevens(sample):
    if sample % 7 == 0:
        raise ValueError(f"bad {sample}")
    return sample


def is_not_triple(sample):
    return sample % 3


async def is_not_triple_async(sample):
    return sample % 3


def write_lines(directory):
    for index in range(3):
        (directory / f"{index}.txt").write_text("".join(f"{number}\n" for number in range(index, SIZE, 3)))
    return st.lines(directory / "*.txt", index_directory=directory / "index")


def make_inputs(record, *sizes):
    """Return pipelines of distinct numbers that have `sizes` samples."""
    return [
        st.source(range(index * SIZE, index * SIZE + size)) | st.map(record)
        for index, size in enumerate(sizes)
    ]


SIZES = (35, 35, 300, 2, 50)  # some inputs end before the replayed samples, and some among them
SKIP = st.map(fail_on_sevens, on_error="skip", max_failures=SIZE)
# Each function takes a `Recorder` and a temporary directory.
UPSTREAMS = {
    "indexed": lambda record, _: NUMBERS | st.shuffle() | st.map(record),
    "dataset": lambda record, _: st.source(RecordingDataset(record)),
    "array": lambda record, _: st.source(np.arange(SIZE)) | st.map(record),
    "iterable": lambda record, _: st.source(iter_numbers) | st.map(record),
    "files": lambda record, path: write_lines(path) | st.map(record),
    "async": lambda record, _: NUMBERS | st.map(record.call_async),
    "segments": lambda record, _: NUMBERS | st.map(record) | st.prefetch(3) | st.map(int, executor="thread"),
    "branch": lambda record, _: NUMBERS | st.map(record) | st.branch(is_not_triple, st.map(int), st.map(abs)),
    "slices": lambda record, _: st.source(iter_numbers) | st.map(record) | st.skip(9) | st.take(500),
    "shard": lambda record, _: st.source(iter_numbers) | st.map(record) | st.shard(1, 2),
    "chain": lambda record, _: st.chain(NUMBERS | st.map(record), st.source([-1, -2])) | st.shuffle(),
    "zip": lambda record, _: st.zip(NUMBERS | st.map(record), NUMBERS) | st.map(max),
    "before filter": lambda record, _: st.source(iter_numbers) | st.map(record) | st.filter(is_not_triple),
    "after filter": lambda record, _: NUMBERS | st.filter(is_not_triple) | st.map(record),
    "two filters": lambda record, _: (
        NUMBERS | st.map(record) | st.filter(is_not_triple_async) | st.filter(lambda sample: sample % 5)
    ),
    "skip": lambda record, path: write_lines(path) | st.map(record) | SKIP,
    "skip and filter": lambda record, _: NUMBERS | st.map(record) | SKIP | st.filter(is_not_triple),
    "mix": lambda record, _: st.mix(make_inputs(record, 300, 400), [1, 2]),
    "mix of ending inputs": lambda record, _: st.mix(make_inputs(record, *SIZES), [1] * 5, stop="all"),
    "scheduled mix": lambda record, _: st.mix(
        make_inputs(record, *SIZES), lambda count: [1, 1, 1, 1, 1 + count / 99], stop="all"
    ),
    "interleave": lambda record, _: st.interleave(*make_inputs(record, *SIZES)),
    "streamed chain": lambda record, _: st.chain(
        st.source(iter_numbers) | st.map(record) | st.take(90), *make_inputs(record, 0, 30, 300)
    ),
    "streamed zip": lambda record, _: st.zip(st.source(iter_numbers) | st.map(record), NUMBERS) | st.map(max),
}


def read_steps(pipeline, state=None, count=None, **options):
    """Return up to `count` items, and the state after them."""
    with Loader(pipeline, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return to_builtin(list(itertools.islice(loader, count))), save_state(loader)


@pytest.mark.parametrize("name", UPSTREAMS)
def test_resume_through_shuffle_calls_function_only_for_undelivered_samples(name, tmp_path):
    record = Recorder()
    pipeline = UPSTREAMS[name](record, tmp_path) | SHUFFLE
    expected, _ = read_steps(pipeline)
    delivered, state = read_steps(pipeline, count=DELIVERED_COUNT)
    for count in (1, 60, None):  # later states come from resumed runs
        record = Recorder()
        items, state = read_steps(UPSTREAMS[name](record, tmp_path) | SHUFFLE, state, count)
        assert not set(record.calls) & set(delivered)
        delivered += items
    assert delivered == expected


@pytest.mark.parametrize(
    "later_stages",
    [
        SHUFFLE,
        st.filter(lambda pair: pair[0] % 3) | SHUFFLE,
        st.map(lambda pair: (pair[0], 1 / (pair[0] % 7)), on_error="skip", max_failures=SIZE) | SHUFFLE,
    ],
)
def test_resume_through_map_batches_computes_only_lists_with_undelivered_samples(later_stages):
    def make_pipeline(record, lists):
        def add_list_sum(samples):
            lists.append(samples)
            return [(sample, sum(samples)) for sample in samples]

        return NUMBERS | st.map(record) | st.map_batches(add_list_sum, size=4) | later_stages

    expected, _ = read_steps(make_pipeline(Recorder(), []))
    delivered, state = read_steps(make_pipeline(Recorder(), []), count=DELIVERED_COUNT)
    for count in (1, 20, 20, 60, None):
        record = Recorder()
        lists = []
        undelivered_lists = {sample // 4 for sample, _ in expected[len(delivered) :]}
        items, state = read_steps(make_pipeline(record, lists), state, count)
        assert {sample // 4 for sample in record.calls} <= undelivered_lists
        assert {samples[0] // 4 for samples in lists} <= undelivered_lists
        delivered += items
    assert delivered == expected


@pytest.mark.parametrize("stages", [st.map(int), st.filter(is_not_triple)])
def test_resume_through_flat_map_calls_function_only_for_inputs_with_undelivered_parts(stages):
    def make_pipeline(record):
        repeat_sample = st.flat_map(lambda sample: [(record(sample), index) for index in range(sample % 4)])
        return NUMBERS | stages | repeat_sample | st.filter(lambda part: sum(part) % 5) | SHUFFLE

    expected, _ = read_steps(make_pipeline(Recorder()))
    delivered, state = read_steps(make_pipeline(Recorder()), count=DELIVERED_COUNT)
    for count in (1, 20, 20, 60, None):
        record = Recorder()
        last_sample, _ = max(delivered)
        undelivered_samples = {sample for sample, _ in expected[len(delivered) :]}
        items, state = read_steps(make_pipeline(record), state, count)
        first_sample = min(record.calls)  # it is always computed if some of its parts precede the state
        assert {
            sample for sample in record.calls if first_sample < sample < last_sample
        } <= undelivered_samples
        delivered += items
    assert delivered == expected


@pytest.mark.parametrize(
    "make_input",
    [
        lambda record: NUMBERS | st.map(record) | SKIP | st.filter(is_not_triple),
        lambda record: st.interleave(*make_inputs(record, *SIZES)),
    ],
)
def test_resume_through_mix_passes_mask_through_its_input(make_input):
    def make_pipeline(record):
        return st.mix([make_input(record), st.source(range(-60, 0))], [2, 1], stop="all") | SHUFFLE

    expected, _ = read_steps(make_pipeline(Recorder()))
    delivered, state = read_steps(make_pipeline(Recorder()), count=DELIVERED_COUNT)
    record = Recorder()
    items, state = read_steps(make_pipeline(record), state, 60)
    assert not set(record.calls) & set(delivered)
    assert delivered + items + resume_epoch(make_pipeline(Recorder()), state) == expected


@pytest.mark.parametrize("stop", ["first", "all"])
def test_resume_through_repeated_mix_gives_same_items(stop):
    pipeline = st.mix(make_inputs(abs, 9, 20), [1, 1], stop=stop) | st.repeat() | st.shuffle(9)
    expected, _ = read_steps(pipeline, count=120)
    state = None
    for start in range(0, 120, 15):
        items, state = read_steps(pipeline, state, 15)
        assert items == expected[start : start + 15]


def test_resume_through_filter_calls_predicate_only_for_held_and_new_samples():
    def make_pipeline(record):
        return NUMBERS | st.filter(lambda sample: is_not_triple(record(sample))) | SHUFFLE

    delivered, state = read_steps(make_pipeline(Recorder()), count=DELIVERED_COUNT)
    record = Recorder()
    resume_epoch(make_pipeline(record), state)
    assert sum(sample < max(delivered) for sample in record.calls) <= CAPACITY


def test_resume_through_shuffle_saves_same_states_as_uninterrupted_run():
    pipeline = st.source(iter_numbers) | st.map(abs) | SHUFFLE
    _, state = read_steps(pipeline, count=DELIVERED_COUNT)
    for count in (1, 30):
        assert read_steps(pipeline, state, count)[1] == read_steps(pipeline, count=DELIVERED_COUNT + count)[1]


@pytest.mark.parametrize(
    "later_stages",
    [
        st.repeat() | st.shuffle(20),
        st.flat_map(range) | st.repeat() | st.shuffle(9),
        st.repeat() | st.flat_map(range) | st.flat_map(range) | st.shuffle(9),
        st.map_batches(np.cumsum, size=2) | st.repeat() | st.shuffle(9),
        st.filter(is_not_triple) | st.repeat() | st.shuffle(9),
        st.skip(1) | st.shard(2, 3, "pad") | st.repeat() | st.shuffle(9),
        st.repeat() | st.shuffle(5) | st.filter(is_not_triple) | st.shuffle(9),
        st.repeat() | st.reorder(lambda sample: -sample, window=9),
        st.repeat() | st.map(np.ones) | st.bucket(len, [1, 2], size=3),
    ],
)
def test_resume_through_buffer_over_many_passes_gives_same_items(later_stages):
    pipeline = st.source(lambda: iter(range(5))) | st.random_map(lambda sample, rng: sample + rng.integers(3))
    pipeline |= later_stages
    expected, _ = read_steps(pipeline, count=50)
    _, state = read_steps(pipeline, count=30)
    assert read_steps(pipeline, state, 20)[0] == expected[30:]


def test_resume_through_endless_repeat_does_not_count_elided_passes_as_empty():
    pipeline = st.chain(st.source([0])) | st.random_map(lambda _, rng: rng.random()) | st.repeat() | SHUFFLE
    _, state = read_steps(pipeline, count=DELIVERED_COUNT)
    assert np.diff(state["marks"]["3"]["held"]).max() > 22
    assert len(read_steps(pipeline, state, 5)[0]) == 5


def test_resume_through_shuffle_in_workers_gives_same_items():
    def make_pipeline(executor):
        return NUMBERS | st.map(abs, executor=executor) | SKIP | st.filter(is_not_triple) | SHUFFLE

    _, state = read_steps(make_pipeline("inline"), count=DELIVERED_COUNT)
    expected, _ = read_steps(make_pipeline("inline"))
    assert resume_epoch(make_pipeline("process"), state, workers=2) == expected[DELIVERED_COUNT:]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_resume_through_shuffle_still_counts_earlier_failures(on_error):
    pipeline = NUMBERS | st.map(fail_on_sevens, on_error=on_error, max_failures=50) | SHUFFLE
    _, state = read_steps(pipeline, count=DELIVERED_COUNT)
    with pytest.raises(StageError, match=r"sample 350.*failure 51 of this epoch"):
        resume_epoch(pipeline, state)


def test_resume_when_filter_now_rejects_held_samples_raises():
    _, state = read_steps(NUMBERS | st.filter(is_not_triple) | SHUFFLE, count=DELIVERED_COUNT)
    with pytest.raises(PipelineError, match="rejected a sample that it kept before the checkpoint"):
        resume_epoch(NUMBERS | st.filter(lambda sample: False) | SHUFFLE, state)
