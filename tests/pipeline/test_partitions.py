"""`Loader(partitions=)` and `merge_states`."""

import os
import time
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, PriorityQueue, StageError, merge_states
from tests.support.elastic import run_elastic, run_ranks, to_global_sequence
from tests.support.execution import read_until_error, resume_epoch, run_epoch, run_epochs, wait_until_stable
from tests.support.transient_failures import make_flaky_stage


def build_numbers(rank, world_size):
    return st.source(range(24)) | st.shard(rank, world_size)


def build_filtered(rank, world_size):
    """Of four partitions, 0 and 2 have two items, and 1 and 3 have six."""
    return build_numbers(rank, world_size) | st.filter(lambda n: n % 2 or n < 8)


def draw_number(sample, rng):
    return int(rng.integers(2**62))


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_partitions_on_any_world_size_give_one_batch_of_each_in_turn(world_size):
    def build(*ranks):
        return build_numbers(*ranks) | st.batch(3)

    items_by_rank, _ = run_ranks(build, world_size, partitions=4)
    assert to_global_sequence(items_by_rank) == [[n, n + 4, n + 8] for n in (0, 1, 2, 3, 12, 13, 14, 15)]
    assert len(Loader(build(0, world_size), partitions=4)) == 8 // world_size


def test_resume_after_k_global_items_gives_rank_r_item_k_plus_r(caplog):
    _, states = run_ranks(build_numbers, 2, step_count=3, partitions=4)
    items_by_rank, states = run_ranks(build_numbers, 4, merge_states(states), 2, partitions=4)
    assert items_by_rank == [[6, 10], [7, 11], [8, 12], [9, 13]]
    assert "some ranks will take one step more" in caplog.text
    assert resume_epoch(build_numbers(3, 4), states[3], partitions=4) == [17, 21]


def test_partitions_read_world_size_from_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run_epoch(st.source(range(8)) | st.shard() | st.batch(1) | st.unbatch(), partitions=4) == [
        1,
        3,
        5,
        7,
    ]


def test_world_size_change_after_load_is_an_error(monkeypatch):
    _, states = run_ranks(build_numbers, 2, step_count=1, partitions=4)
    with Loader(st.source(range(24)) | st.shard(), partitions=4) as loader:
        loader.load_state_dict(merge_states(states))
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        with pytest.raises(ValueError, match="after the process group is initialised"):
            next(iter(loader))


def test_draws_are_shared_before_shard_and_differ_after_it():
    before = st.source(range(40)) | st.shuffle()
    assert run_epoch(before | st.shard(), partitions=4) == run_epoch(before)
    items = run_epoch(st.source(range(40)) | st.shard() | st.shuffle(), partitions=4)
    assert len({tuple(n // 4 for n in items[index::4]) for index in range(4)}) == 4
    rows = st.source([[1, 2]] * 8) | st.shard() | st.pack(2) | st.random_map(draw_number)
    assert len(set(run_epoch(rows, partitions=4))) == 8


def test_rank_that_finished_the_epoch_merges_with_ranks_that_have_not():
    items = run_elastic(build_filtered, [(2, 5), (4, 1), (1, None)], partitions=4)
    assert sorted(items) == [n for n in range(24) if n % 2 or n < 8]


def test_next_epoch_after_resume_matches_uninterrupted_run():
    def build(*ranks):
        return st.source(range(24)) | st.shuffle() | st.shard(*ranks) | st.shuffle(3)

    _, states = run_ranks(build, 1, step_count=3, partitions=4)
    with Loader(build(1, 2), partitions=4) as loader:
        loader.load_state_dict(states[0])
        list(loader)
        assert list(loader) == run_epochs(build(1, 2), 2, partitions=4)[1]


def test_skips_that_recover_after_resume_keep_the_global_sequence():
    failed_ids = set()
    recovered_ids = set()

    def build(*ranks):
        flaky_stage = make_flaky_stage(recovered_ids, failed_ids.add, max_failures=999)
        return st.source(range(200)) | st.shard(*ranks) | st.repeat() | flaky_stage | st.shuffle(8)

    with Loader(build(0, 1), partitions=4) as loader:
        items = iter(loader)
        list(islice(items, 18))
        recovered_ids |= failed_ids
        state = loader.state_dict()
        expected = list(islice(items, 40))
    assert recovered_ids
    items_by_rank, _ = run_ranks(build, 4, state, 10, partitions=4)
    assert to_global_sequence(items_by_rank) == expected


def test_replaced_samples_are_the_same_on_any_world_size():
    def build(*ranks):
        return build_numbers(*ranks) | st.map(lambda n: n + 0 // (n % 5), on_error="replace", max_failures=99)

    expected = run_elastic(build, [(1, None)], partitions=4)
    assert len(expected) == 24
    assert run_elastic(build, [(2, 3), (4, 2), (1, None)], partitions=4) == expected


def test_new_mix_weights_give_one_sequence_on_any_world_size():
    def build(weights, *ranks):
        inputs = [st.source(range(start, start + 40)) | st.shard(*ranks) | st.repeat() for start in (0, 100)]
        return st.mix(inputs, weights) | st.shuffle(3)

    state = merge_states(run_ranks(partial(build, [1, 1]), 2, step_count=5, partitions=4)[1])
    with Loader(build([1, 99], 0, 1), partitions=4) as loader:
        loader.load_state_dict(state, strict=False)
        state = loader.state_dict()
        expected = list(islice(loader, 80))
    assert sum(n >= 100 for n in expected) > 60
    items_by_rank, _ = run_ranks(partial(build, [1, 99]), 4, state, 20, partitions=4)
    assert to_global_sequence(items_by_rank) == expected


def test_error_in_one_partition_is_raised_in_its_turn():
    with Loader(build_numbers(0, 1) | st.map(lambda n: n + 0 // (n - 6)), partitions=4) as loader:
        items, error = read_until_error(loader)
    assert items == [0, 1, 2, 3, 4, 5]
    assert isinstance(error, StageError)
    assert "sample 6" in error.where


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("layout", ["indexed", "stream", "before shard", "sharded inputs", "frozen"])
def test_cache_gives_each_partition_its_own_samples(layout, on_disk, tmp_path):
    def build(*ranks):
        cache = st.cache(tmp_path if on_disk else None, freeze=True)
        stream = st.source(lambda: iter(range(24)))
        match layout:
            case "indexed":
                return build_numbers(*ranks) | cache
            case "stream":
                return stream | st.shard(*ranks) | cache
            case "before shard":
                return stream | cache | st.shard(*ranks)
            case "sharded inputs":
                return st.chain(build_numbers(*ranks)) | cache
        return st.source(range(24)) | st.shuffle() | st.shard(*ranks) | st.random_map(draw_number) | cache

    epochs = run_epochs(build(0, 1), 2, partitions=4)
    if layout != "frozen":
        assert epochs == [list(range(24))] * 2
    with Loader(build(1, 2), partitions=4) as loader:
        loader.set_epoch(1)
        assert list(loader) == epochs[1][1::2]


def test_iterator_source_in_worker_is_opened_once_for_each_partition(tmp_path):
    def generate_numbers():
        with open(tmp_path / "opened", "a") as log:
            print(os.getpid(), file=log)
        yield from range(600)

    pipeline = st.source(generate_numbers, executor="process") | st.shard()
    assert run_epoch(pipeline, partitions=3, workers=1) == list(range(600))
    assert len((tmp_path / "opened").read_text().split()) == 3


def test_rate_is_shared_by_partitions():
    pipeline = st.source(range(8)) | st.shard() | st.map(lambda _: time.monotonic(), rate=100)
    times = sorted(run_epoch(pipeline, partitions=8))
    assert sum(later - earlier for earlier, later in pairwise(times)) > 0.03


def test_read_ahead_with_16_partitions_stays_within_memory_limit():
    calls = []

    def make_array(n):
        calls.append(n)
        return np.zeros(2**16, np.uint8)

    pipeline = st.source(range(10_000)) | st.shard() | st.map(make_array, executor="thread") | st.batch(2)
    with Loader(pipeline, partitions=16, memory=2**24) as loader:
        batches = iter(loader)
        list(islice(batches, 32))
        assert (wait_until_stable(lambda: len(calls)) - 64) * 2**16 <= 2**24


def test_final_prefetch_0_computes_only_requested_items():
    calls = []
    with Loader(build_numbers(0, 1) | st.map(calls.append) | st.prefetch(0), partitions=4) as loader:
        items = iter(loader)
        list(islice(items, 5))
        assert wait_until_stable(lambda: len(calls)) == 5


@pytest.mark.parametrize(
    ("build", "partitions", "error_type", "message"),
    [
        (lambda: build_numbers(0, 1), 0, ValueError, "partitions"),
        (lambda: build_numbers(0, 1), 2.0, TypeError, "partitions"),
        (lambda: build_numbers(0, 3), 4, ValueError, "world size, 3, must divide partitions=4"),
        (lambda: st.source(range(4)), 2, ValueError, "needs a shard"),
        (lambda: st.mix([build_numbers(0, 1), st.source([1])], [1, 1]), 2, ValueError, "source 0.1.0"),
        (lambda: st.chain(build_numbers(0, 1), build_numbers(0, 2)), 2, ValueError, "same rank"),
        (lambda: st.source(iter([1])) | st.shard(), 2, ValueError, "only once"),
        (lambda: st.source(PriorityQueue(1)), 2, ValueError, "only once"),
    ],
)
def test_loader_with_invalid_partitions_raises_at_construction(build, partitions, error_type, message):
    with pytest.raises(error_type, match=message):
        Loader(build(), partitions=partitions)


@pytest.mark.parametrize(
    ("saved_count", "ranks", "options", "message"),
    [
        (4, (1, 2), {"partitions": 4}, "merge_states"),
        (4, (0, 4), {"partitions": 4}, "merge_states"),
        (4, (0, 2), {"partitions": 4, "seed": 1}, "seed=0"),
        (4, (0, 2), {"partitions": 8}, "saved with partitions=4"),
        (4, (0, 2), {}, "has partitions=None"),
        (None, (0, 2), {"partitions": 4}, "saved with partitions=None"),
    ],
)
def test_load_of_state_for_another_loader_raises_mismatch(saved_count, ranks, options, message):
    _, states = run_ranks(build_numbers, 2, step_count=1, partitions=saved_count)
    with pytest.raises(CheckpointMismatch, match=message):
        Loader(build_numbers(*ranks), **options).load_state_dict(states[0])


def test_state_at_epoch_start_loads_on_any_rank_and_validates_stages():
    state = Loader(build_numbers(0, 2), partitions=4).state_dict()
    assert resume_epoch(build_numbers(3, 4), state, partitions=4) == list(range(3, 24, 4))
    with pytest.raises(CheckpointMismatch, match="filter"):
        resume_epoch(build_filtered(3, 4), state, partitions=4)


@pytest.mark.parametrize("partitions", [None, 4])
def test_merge_states_rejects_incomplete_or_inconsistent_states(partitions):
    def save_states(build=build_numbers, world_size=2, step_count=1, **options):
        return run_ranks(build, world_size, step_count=step_count, partitions=partitions, **options)[1]

    first, second = save_states()
    merged = merge_states([first, second])
    assert merge_states([second, first, second]) == merge_states([merged]) == merged
    for states, message in [
        ([first, first], r"ranks \[1\] of 2 are missing"),
        ([first, save_states(step_count=2)[1]], "position=2"),
        ([first, save_states(seed=1)[1]], "seed=1"),
        ([first, save_states(world_size=4)[1]], "world_size=4"),
        ([first, save_states(build_filtered)[1]], "filter"),
        ([first, second | {"position": 5}], "damaged"),
        ([first, merged], "merged already"),
    ]:
        with pytest.raises(CheckpointMismatch, match=message):
            merge_states(states)
    with pytest.raises(TypeError, match="not a dict"):
        merge_states(first)
    with pytest.raises(ValueError, match="empty"):
        merge_states([])


def test_merged_state_without_partitions_moves_indexed_pipeline_to_other_world_sizes():
    assert run_elastic(build_numbers, [(2, 3), (3, 2), (3, 1), (1, None)]) == list(range(24))


def test_merged_state_without_partitions_gives_each_rank_of_a_stream_its_own_position():
    assert run_elastic(build_filtered, [(2, 3), (2, None)]) == run_elastic(build_filtered, [(2, None)])
    with pytest.raises(CheckpointMismatch):
        run_elastic(build_filtered, [(2, 3), (3, None)])


@pytest.mark.slow
@pytest.mark.parametrize("is_indexed", [False, True])
def test_endless_input_with_fewer_samples_than_partitions_raises(is_indexed, tmp_path):
    path = tmp_path / "small.txt"
    path.write_text("a\nb\n")

    def build_pipeline(remainder, rank, world_size):
        sources = [st.lines(path, index=is_indexed), st.source(list("cdefgh"))]
        return st.mix(
            [each | st.shard(rank, world_size, remainder) | st.repeat() for each in sources], [1, 1]
        )

    with pytest.raises(StageError, match="2 samples for partitions=4"):
        run_ranks(partial(build_pipeline, "balance"), 4, step_count=10, partitions=4)
    items_by_rank, _ = run_ranks(partial(build_pipeline, "pad"), 4, step_count=10, partitions=4)
    assert list(map(len, items_by_rank)) == [10] * 4


def test_partitions_checkpoint_reads_file_sizes_once_for_all_partitions(tmp_path, monkeypatch):
    path = tmp_path / "lines.txt"
    path.write_text("line\n" * 64)
    stat_paths = []
    stat = os.stat

    def record_stat(stat_path, **options):
        stat_paths.append(stat_path)
        return stat(stat_path, **options)

    def count_stats(partition_count):
        with Loader(st.lines(path) | st.shard(0, 1), partitions=partition_count) as loader:
            list(islice(loader, 63))
            with monkeypatch.context() as patch:
                patch.setattr(os, "stat", record_stat)
                stat_paths.clear()
                loader.load_state_dict(loader.state_dict())
        return stat_paths.count(str(path))

    assert 0 < count_stats(16) == count_stats(2)
