"""`on_error="replace"`: another sample takes the position of each one that fails."""

import gzip
import itertools
import os
import random

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)

SIZE = 40
BAD = frozenset({0, 7, 8, 23, 39})
NUMBERS = st.source(range(SIZE))


def replace_bad(bad=BAD, max_failures=SIZE, calls=None, **options):
    """Return a stage that fails for the samples in `bad`, and appends each input to `calls`."""

    def check(sample):
        if calls is not None:
            calls.append(sample)
        if sample in bad:
            raise ValueError(f"bad {sample}")
        return sample

    return st.map(check, on_error="replace", max_failures=max_failures, **options)


async def check_async(sample):
    if sample in BAD:
        raise ValueError(f"bad {sample}")
    return sample


async def identity_async(sample):
    return sample


def check_list(samples):
    if BAD.intersection(samples):
        raise ValueError("bad list")
    return samples


def add_noise(sample):
    return sample + random.random() / 2


def flatten(batches):
    return [sample for batch in to_builtin(batches) for sample in batch]


def assert_only_bad_replaced(samples, expected=range(SIZE)):
    assert not BAD.intersection(samples)
    for sample, original in zip(samples, expected, strict=True):
        assert sample == original or original in BAD


REPLACE_OPTIONS = {"on_error": "replace", "max_failures": len(BAD)}
PIPELINES = {
    "one segment": lambda: NUMBERS | replace_bad(),
    "two segments": lambda: NUMBERS | replace_bad(executor="thread") | st.map(int, executor="inline"),
    "prefetch": lambda: NUMBERS | replace_bad() | st.prefetch(2) | st.map(int),
    "no read-ahead": lambda: NUMBERS | replace_bad() | st.prefetch(0),
    "async": lambda: NUMBERS | st.map(check_async, **REPLACE_OPTIONS),
    "before async": lambda: NUMBERS | replace_bad() | st.map(identity_async),
    "map_batches": lambda: NUMBERS | st.map_batches(check_list, 6, **REPLACE_OPTIONS),
    "branch": lambda: NUMBERS | replace_bad() | st.branch(lambda x: x % 2, st.map(int), st.map(abs)),
    "cache": lambda: NUMBERS | replace_bad() | st.cache(),
    "after cache": lambda: NUMBERS | st.cache() | replace_bad(),
    "chain": lambda: st.chain(st.source(range(9)) | replace_bad(), st.source(range(9, SIZE)) | replace_bad()),
    "cached chain": lambda: (
        st.chain(st.source(range(9)), st.source(range(9, SIZE))) | replace_bad() | st.cache()
    ),
    "filter": lambda: NUMBERS | replace_bad() | st.filter(lambda x: True),
    "two stages": lambda: NUMBERS | replace_bad({0, 8}) | replace_bad({7, 23, 39}),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_replace_in_any_placement_changes_only_failed_positions(name):
    pipeline = PIPELINES[name]()
    epochs = run_epochs(pipeline, 2)
    for samples in epochs:
        assert_only_bad_replaced(samples)
    assert epochs[0] != epochs[1]
    assert [flatten(batches) for batches in run_epochs(pipeline | st.batch(6), 2)] == epochs
    assert pipeline.peek(SIZE) == epochs[0]


@pytest.mark.slow
@pytest.mark.parametrize("collate", [None, lambda samples: [*samples, random.random()]])
def test_replace_on_every_executor_gives_same_batches(collate):
    def run_on(executor, later_executor=None, **options):
        noisy = (
            NUMBERS
            | st.shuffle()
            | replace_bad(executor=executor)
            | st.map(add_noise, executor=later_executor)
        )
        return to_builtin(run_epoch(noisy | st.batch(4, collate=collate), **options))

    expected = run_on("inline")
    assert run_on("process", workers=2) == expected
    assert run_on("thread", "process", workers=2) == expected


def test_replace_with_thread_pool_and_unordered_stage_gives_same_samples():
    expected = run_epoch(NUMBERS | replace_bad())
    assert (
        flatten(run_epoch(NUMBERS | replace_bad(executor="thread", concurrency=3) | st.batch(8))) == expected
    )
    assert sorted(run_epoch(NUMBERS | replace_bad(executor="thread", ordered=False))) == sorted(expected)


def test_replace_before_batch_keeps_length_and_fusion():
    with Loader(NUMBERS | replace_bad() | st.shuffle() | st.batch(6)) as loader:
        assert len(loader) == len(list(loader)) == 7
        assert len(loader._plan.segments) == 1


def test_replacement_goes_through_earlier_stages_with_own_random_draws():
    pipeline = (
        NUMBERS
        | st.map(add_noise)
        | st.map(lambda x: 1 // (int(x) % 4) * 0 + x, on_error="replace", max_failures=10)
    )
    samples = run_epoch(pipeline)
    assert len(set(samples)) == SIZE
    assert all(sample % 1 and int(sample) % 4 for sample in samples)


@pytest.mark.parametrize(
    "choose",
    [
        lambda pipeline: st.split(pipeline, [0.5, 0.5])[0],
        lambda pipeline: pipeline | st.select(range(12)) | st.shuffle(),
        lambda pipeline: pipeline | st.take(10),
        lambda pipeline: pipeline | st.skip(30) | st.shuffle() | st.repeat(2),
        lambda pipeline: st.split(st.chain(pipeline, pipeline | st.map(lambda x: x + SIZE)), [0.3, 0.7])[0],
    ],
)
def test_replacement_comes_only_from_selected_samples(choose):
    selected = set(run_epoch(choose(NUMBERS)))
    samples = set(itertools.chain(*run_epochs(choose(NUMBERS | replace_bad()), 10)))
    assert samples == {sample for sample in selected if sample % SIZE not in BAD} < selected


def test_replace_in_zip_input_replaces_whole_tuple():
    labels = NUMBERS | replace_bad({7, 30}) | st.map(str)
    with Loader(st.zip(NUMBERS | replace_bad(), labels) | st.shuffle()) as loader:
        pairs = list(loader)
    assert len(pairs) == SIZE
    assert all(str(number) == label and number not in {*BAD, 30} for number, label in pairs)


def test_replacement_is_not_stored_in_disk_cache(tmp_path):
    expected = run_epochs(NUMBERS | replace_bad(), 2)
    for _ in range(2):
        assert run_epochs(NUMBERS | replace_bad() | st.cache(tmp_path), 2) == expected


def test_cached_pipeline_when_failed_sample_recovers_loads_only_that_sample():
    bad = set(BAD)
    calls = []
    with Loader(NUMBERS | replace_bad(bad, calls=calls) | st.cache() | st.batch(4)) as loader:
        assert_only_bad_replaced(flatten(list(loader)))
        bad.clear()
        calls.clear()
        assert flatten(list(loader)) == list(range(SIZE))
    assert sorted(calls) == sorted(BAD)


def test_replace_logs_and_counts_each_failed_position_once(caplog):
    calls = []
    with Loader(NUMBERS | replace_bad({7}, max_failures=1, calls=calls) | st.batch(16)) as loader:
        replacement = flatten(list(loader))[7]
    [message] = caplog.messages
    assert message.startswith(f"replaced a sample with sample {replacement}: ")
    assert "sample 7" in message
    assert "bad 7" in message
    assert calls.count(7) == 1


@pytest.mark.parametrize("suffix", [st.map(np.atleast_1d), st.batch(1)])
def test_replace_past_max_failures_raises_also_after_resume(suffix):
    pipeline = NUMBERS | replace_bad(max_failures=3) | suffix
    items, error = run_until_error(pipeline)
    assert len(items) == 23
    assert "failure 4 of this epoch, past max_failures=3" in str(error)
    assert str(error.__cause__) == "bad 23"
    with Loader(pipeline) as loader:
        list(itertools.islice(loader, 12))
        state = save_state(loader)
    with pytest.raises(StageError, match="failure 4 of this epoch"):
        resume_epoch(pipeline, state)


@pytest.mark.parametrize("size", [1, 5, 10**6])
def test_replace_when_every_sample_fails_raises(size):
    _, error = run_until_error(st.source(range(size)) | replace_bad(range(size)))
    assert "found no sample that loads" in str(error)
    assert str(error.__cause__) == "bad 0"


def test_replace_when_one_sample_loads_finds_it():
    assert run_epoch(st.source(range(12)) | replace_bad(set(range(12)) - {5})) == [5] * 12


@pytest.mark.parametrize("name", ["one segment", "map_batches", "chain", "cache"])
@pytest.mark.parametrize("suffix", [st.batch(4), st.shuffle(6) | st.batch(4)])
def test_replace_resumes_exactly_at_every_step(name, suffix):
    pipeline = PIPELINES[name]() | st.shuffle() | suffix
    with Loader(pipeline) as loader:
        steps = [(to_builtin(batch), save_state(loader)) for batch in loader]
    for count, (_, state) in enumerate(steps[:-1], 1):
        assert to_builtin(resume_epoch(pipeline, state)) == [batch for batch, _ in steps[count:]]


def test_replace_keeps_equal_steps_and_resumes_on_another_world_size():
    def make_pipeline(rank, world_size):
        return NUMBERS | st.shuffle() | st.shard(rank, world_size) | replace_bad() | st.batch(3)

    samples = []
    for rank in range(2):
        with Loader(make_pipeline(rank, 2)) as loader:
            samples += flatten(list(itertools.islice(loader, 3)))
            state = save_state(loader)
    remaining = [resume_epoch(make_pipeline(rank, 3), state) for rank in range(3)]
    assert len({len(batches) for batches in remaining}) == 1
    samples += flatten(list(itertools.chain(*remaining)))
    assert sorted(samples) == sorted(flatten(run_epoch(make_pipeline(0, 1))))


def test_replace_on_file_source_makes_it_indexed_and_replaces_corrupt_records(tmp_path):
    path = tmp_path / "numbers.jsonl"
    path.write_text("".join("{corrupt\n" if number in BAD else f"{number}\n" for number in range(SIZE)))
    directory = tmp_path / "index"
    assert_only_bad_replaced(run_epoch(st.jsonl(path, index_directory=directory, **REPLACE_OPTIONS)))
    parsed = st.lines(path, index_directory=directory) | st.map(int, **REPLACE_OPTIONS)
    assert_only_bad_replaced(run_epoch(parsed))
    with Loader(parsed | st.shuffle() | st.shard(0, 2) | st.batch(4)) as loader:
        assert len(loader) == len(list(loader)) == 5


def test_replace_after_compressed_file_raises_at_build_time(tmp_path):
    path = tmp_path / "numbers.txt.gz"
    path.write_bytes(gzip.compress(b"1\n2\n"))
    with pytest.raises(ValueError, match="requires an indexed pipeline"):
        st.lines(path, index_directory=tmp_path / "index") | replace_bad()


def test_replace_with_partitions_gives_same_samples_as_without():
    pipeline = NUMBERS | st.shuffle() | st.shard(0, 1) | replace_bad() | st.batch(5)
    assert sorted(flatten(run_epoch(pipeline, partitions=4))) == sorted(flatten(run_epoch(pipeline)))


def exit_on_seven(sample):
    if sample == 7:
        os._exit(1)
    return sample


def test_replace_when_sample_crashes_worker_replaces_it():
    pipeline = NUMBERS | st.map(exit_on_seven, executor="process", **REPLACE_OPTIONS) | st.batch(5)
    assert flatten(run_epoch(pipeline, workers=2)) == run_epoch(NUMBERS | replace_bad({7}))


def make_filtered_buffer(bad):
    return NUMBERS | replace_bad(bad) | st.filter(lambda x: x % 3) | st.shuffle(30)


def test_replacement_before_checkpoint_stays_when_sample_loads_on_replay():
    with Loader(make_filtered_buffer(BAD - {39})) as loader:
        items = iter(loader)
        list(itertools.islice(items, 5))
        state = save_state(loader)
        expected = list(items)
    assert resume_epoch(make_filtered_buffer(()), state) == expected


def test_new_failure_on_replay_raises_if_its_value_affects_positions():
    with Loader(make_filtered_buffer(())) as loader:
        items = iter(loader)
        list(itertools.islice(items, 5))
        state = save_state(loader)
        held = min(items)
    with pytest.raises(StageError, match="replacing it now would make shuffle repeat or lose"):
        resume_epoch(make_filtered_buffer({held}), state)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: st.map(int, on_error="replace"), "needs max_failures"),
        (lambda: NUMBERS | st.filter(bool) | replace_bad(), "no random access after filter"),
        (lambda: NUMBERS | st.batch(2) | replace_bad(), "no random access after batch"),
        (lambda: NUMBERS | st.filter(bool, **REPLACE_OPTIONS), "requires an indexed pipeline"),
        (lambda: st.source(lambda: iter([1]), **REPLACE_OPTIONS), "requires an indexed pipeline"),
        (lambda: NUMBERS | replace_bad() | st.batch(2) | st.cache(), "would store the replacements"),
        (lambda: st.zip(NUMBERS | replace_bad(), NUMBERS | st.filter(bool)), "whole tuple"),
        (lambda: st.branch(bool, replace_bad(), st.map(int)), "a branch does not support"),
        (lambda: Loader(NUMBERS | replace_bad() | st.bucket(int, [9], 2) | st.shard(0, 2)), "may disagree"),
    ],
)
def test_replace_in_unsupported_placement_raises_at_build_time(build, message):
    with pytest.raises(ValueError, match=message):
        build()
