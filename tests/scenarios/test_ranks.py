"""Sharding across ranks: each sample is read once, and all ranks take the same number of steps."""

import gzip
import itertools
import os
from compression import zstd

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, StageError
from tests.support.execution import resume_epoch, run_epoch, run_epochs, save_state, to_builtin
from tests.support.samples import CallRecorder, draw_random_int

SOURCE_FACTORIES = {
    "indexed": lambda sample_count: st.source(range(sample_count)),
    "stream of known length": lambda sample_count: st.source(range(sample_count)) | st.shuffle(1),
    "stream": lambda sample_count: st.source(lambda: iter(range(sample_count))),
}
COMPRESSORS_BY_SUFFIX = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


def run_all_ranks(build_pipeline, world_size, remainder="balance", **options):
    """Return the items of each rank. `build_pipeline` receives that rank's `shard` stage."""
    return [
        to_builtin(run_epoch(build_pipeline(st.shard(rank, world_size, remainder)), **options))
        for rank in range(world_size)
    ]


def flatten_lists(lists):
    return [*itertools.chain.from_iterable(lists)]


def write_numbered_lines(directory, counts, suffix="", line_width=0):
    """Write one file per entry of `counts`, with that many lines. The lines are consecutive integers from 0."""
    numbers = itertools.count()
    for file_index, count in enumerate(counts):
        text = "".join(f"{number:<{line_width}}\n" for number in itertools.islice(numbers, count))
        (directory / f"{file_index}.txt{suffix}").write_bytes(COMPRESSORS_BY_SUFFIX[suffix](text.encode()))
    return directory


def assert_resumes_and_get_items(pipeline):
    with Loader(pipeline) as loader:
        steps = [(to_builtin(item), save_state(loader)) for item in loader]
        items = [item for item, _ in steps]
        for step, (_, state) in enumerate(steps, 1):
            loader.load_state_dict(state)
            assert save_state(loader) == state
            consumed = to_builtin([*itertools.islice(loader, min(step % 2, len(items) - step))])
            loader.load_state_dict(save_state(loader))
            assert consumed + to_builtin([*loader]) == items[step:], f"restored at step {step}"
    return items


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_shard_129_samples_on_two_ranks_gives_two_steps_each(executor):
    rank_outputs = run_all_ranks(
        lambda shard: st.source(range(129), executor=executor) | shard | st.batch(64), 2, workers=1
    )
    assert [[len(batch) for batch in batches] for batches in rank_outputs] == [[64, 1], [32, 32]]
    assert [flatten_lists(batches) for batches in rank_outputs] == [[*range(0, 129, 2)], [*range(1, 129, 2)]]


@pytest.mark.parametrize(
    ("kind", "batch_size"), [("indexed", 1), ("indexed", 2), ("indexed", 4), ("stream of known length", 3)]
)
def test_shard_balance_shortens_fewest_batches(kind, batch_size):
    for sample_count, world_size in itertools.product(range(14), (2, 3)):
        step_count = len(range(0, len(range(0, sample_count, world_size)), batch_size))
        for rank in range(world_size):
            with Loader(
                SOURCE_FACTORIES[kind](sample_count) | st.shard(rank, world_size) | st.batch(batch_size)
            ) as loader:
                if sample_count // world_size < step_count:
                    with pytest.raises(ValueError, match="equally many steps"):
                        list(loader)
                    continue
                batches = to_builtin([*loader])
                assert len(batches) == len(loader) == step_count
            assert flatten_lists(batches) == [*range(rank, sample_count, world_size)]
            short_sizes = [*itertools.dropwhile(batch_size.__eq__, map(len, batches))]
            if short_sizes:
                assert 0 < min(short_sizes) <= max(short_sizes) <= min(batch_size, min(short_sizes) + 1)
                assert sum(short_sizes) - batch_size < len(short_sizes) - 1, (
                    "more batches were shortened than necessary"
                )


@pytest.mark.parametrize("kind", SOURCE_FACTORIES)
@pytest.mark.parametrize("remainder", ["balance", "drop", "pad", "uneven"])
def test_shard_each_remainder_mode_yields_expected_indices(kind, remainder):
    for sample_count, world_size in itertools.product((0, 1, 3, 5), (1, 2, 3)):
        stop = sample_count - sample_count % world_size if remainder == "drop" else sample_count
        for rank in range(world_size):
            with Loader(
                SOURCE_FACTORIES[kind](sample_count) | st.shard(rank, world_size, remainder)
            ) as loader:
                items = list(loader)
                expected = [*range(rank, stop, world_size)]
                if kind == "stream":
                    with pytest.raises(TypeError, match="no len"):
                        len(loader)
                else:
                    assert len(loader) == len(items)
            assert items[: len(expected)] == expected
            if remainder == "pad":
                assert len(items) == len(range(0, sample_count, world_size))
            else:
                assert len(items) == len(expected)
            assert set(items) <= set(range(sample_count))


@pytest.mark.parametrize("kind", ["indexed", "stream of known length"])
def test_shard_with_drop_last_gives_all_ranks_minimum_step_count(kind):
    for sample_count, world_size, batch_size in itertools.product((5, 11, 12), (2, 3), (1, 3)):
        for rank in range(world_size):
            with Loader(
                SOURCE_FACTORIES[kind](sample_count)
                | st.shard(rank, world_size)
                | st.batch(batch_size, drop_last=True)
            ) as loader:
                batches = to_builtin([*loader])
                assert len(batches) == len(loader) == sample_count // world_size // batch_size
            actual = flatten_lists(batches)
            assert actual == [*range(rank, sample_count, world_size)][: len(batches) * batch_size]


@pytest.mark.parametrize("kind", SOURCE_FACTORIES)
@pytest.mark.parametrize("remainder", ["balance", "drop", "pad", "uneven"])
def test_shard_each_rank_resumes_at_every_step(kind, remainder):
    for rank, batch_stage in itertools.product((0, 2), (st.batch(3), st.batch(3, drop_last=True))):
        assert assert_resumes_and_get_items(
            SOURCE_FACTORIES[kind](19) | st.shard(rank, 3, remainder) | batch_stage | st.prefetch(2)
        )


@pytest.mark.parametrize("kind", SOURCE_FACTORIES)
def test_shard_padded_samples_get_new_random_draws(kind):
    draws = flatten_lists(
        run_all_ranks(
            lambda shard: SOURCE_FACTORIES[kind](2) | shard | st.random_map(draw_random_int), 5, "pad"
        )
    )
    assert len(set(draws)) == 5
    assert {sample for sample, _ in draws} == {0, 1}


NUMBERS = st.source(range(13))
NEXT_NUMBERS = st.source(range(13, 26))
EACH_ONCE = [*range(13)]
EACH_TWICE = sorted([*range(13)] * 2)
SHARD_POSITIONS = {
    "after shuffle": (lambda shard: NUMBERS | st.shuffle() | shard, EACH_ONCE),
    "before shuffle": (lambda shard: NUMBERS | shard | st.shuffle(), EACH_ONCE),
    "after a buffer": (lambda shard: NUMBERS | st.shuffle(4) | shard, EACH_ONCE),
    "before a buffer": (lambda shard: NUMBERS | shard | st.shuffle(4), EACH_ONCE),
    "after repeat": (lambda shard: NUMBERS | st.shuffle() | st.repeat(2) | shard, EACH_TWICE),
    "before repeat": (lambda shard: NUMBERS | st.shuffle() | shard | st.repeat(2), EACH_TWICE),
    "before repeat of a stream": (lambda shard: NUMBERS | st.shuffle(4) | shard | st.repeat(2), EACH_TWICE),
    "after take": (lambda shard: NUMBERS | st.take(7) | shard, EACH_ONCE[:7]),
    "before take": (lambda shard: NUMBERS | shard | st.take(3), EACH_ONCE[:9]),
    "before skip": (lambda shard: NUMBERS | shard | st.skip(2), EACH_ONCE[6:]),
    "after chain": (lambda shard: st.chain(NUMBERS, NEXT_NUMBERS) | st.shuffle() | shard, [*range(26)]),
    "in chain": (lambda shard: st.chain(NUMBERS | shard, NEXT_NUMBERS | shard), [*range(26)]),
    "after interleave": (lambda shard: st.interleave(NUMBERS, NEXT_NUMBERS) | shard, [*range(26)]),
    "in interleave": (lambda shard: st.interleave(NUMBERS | shard, NEXT_NUMBERS | shard), [*range(26)]),
    "after zip": (lambda shard: st.zip(NUMBERS, NEXT_NUMBERS) | shard | st.map(sum), [*range(13, 39, 2)]),
    "in zip": (
        lambda shard: st.zip(NUMBERS | shard, NEXT_NUMBERS | shard) | st.map(sum),
        [*range(13, 39, 2)],
    ),
    "before prefetch": (lambda shard: NUMBERS | shard | st.prefetch(2), EACH_ONCE),
    "before reorder": (lambda shard: NUMBERS | shard | st.reorder(lambda x: -x, 3), EACH_ONCE),
}


@pytest.mark.parametrize("position", SHARD_POSITIONS)
def test_shard_at_any_position_gives_equal_step_counts(position):
    build_pipeline, expected = SHARD_POSITIONS[position]
    rank_outputs = [
        assert_resumes_and_get_items(build_pipeline(st.shard(rank, 3)) | st.batch(2) | st.prefetch(2))
        for rank in range(3)
    ]
    assert sorted(flatten_lists(flatten_lists(rank_outputs))) == expected
    assert {len(batches) for batches in rank_outputs} == {
        len(Loader(build_pipeline(st.shard(1, 3)) | st.batch(2)))
    }


def test_shard_after_mix_partitions_mixed_stream():
    mixed = st.mix([NUMBERS, NEXT_NUMBERS], [1, 2])
    unsharded = run_epoch(mixed)
    assert run_all_ranks(lambda shard: mixed | shard, 3) == [unsharded[rank::3] for rank in range(3)]


def test_shard_after_map_loads_only_own_samples():
    recorder = CallRecorder()
    assert run_epoch(NUMBERS | st.map(recorder) | st.shard(1, 4)) == recorder.seen == [1, 5, 9]


def test_checkpoint_at_990_of_1000_loads_only_last_10():
    recorder = CallRecorder()
    pipeline = st.source(range(1000)) | st.shuffle() | st.map(recorder) | st.batch(10) | st.prefetch(4)
    with Loader(pipeline) as loader:
        state = [save_state(loader) for _ in loader][98]
    recorder.seen.clear()
    assert flatten_lists(resume_epoch(pipeline, state)) == recorder.seen
    assert len(recorder.seen) == 10


@pytest.fixture
def run_with_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_", "OMPI_", "PMI_", "SLURM_")):
            monkeypatch.delenv(name)

    def run_sharded_epoch(variables):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        return run_epoch(st.source(range(6)) | st.shard())

    return run_sharded_epoch


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", [0, 1, 2, 3, 4, 5]),
        ("RANK=1 WORLD_SIZE=3", [1, 4]),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", [2, 5]),
        ("PMI_RANK=0 PMI_SIZE=2", [0, 2, 4]),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2", [1, 3, 5]),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=2", [0, 1, 2, 3, 4, 5]),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=6", [5]),
    ],
)
def test_shard_without_arguments_uses_launcher_environment(run_with_environment, variables, expected):
    assert run_with_environment(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message_pattern"),
    [("RANK=one WORLD_SIZE=2", "RANK='one'"), ("RANK=2 WORLD_SIZE=2", "RANK='2' and WORLD_SIZE='2'")],
)
def test_shard_invalid_launcher_variable_raises_with_value(run_with_environment, variables, message_pattern):
    with pytest.raises(StageError, match=message_pattern):
        run_with_environment(variables)


@pytest.mark.parametrize("arguments", [(0,), (None, 2), (2, 2), (-1, 2), (0, 0), (0, 2, "trim")])
def test_shard_invalid_arguments_raise_at_construction(arguments):
    with pytest.raises(ValueError, match=r"rank|world_size|remainder"):
        st.shard(*arguments)


def test_shard_after_nondeterministic_stream_raises():
    with pytest.raises(ValueError, match="put shard before"):
        st.interleave(NUMBERS, NEXT_NUMBERS, ordered=False) | st.shard(0, 2)


def read_numbers(directory):
    return st.lines(directory) | st.map(int)


def test_shard_two_files_on_two_ranks_assigns_equal_ranges(tmp_path):
    actual = run_all_ranks(lambda shard: read_numbers(write_numbered_lines(tmp_path, [5, 2])) | shard, 2)
    assert actual == [[0, 1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(("remainder", "expected_count"), [("drop", 3), ("pad", 4)])
def test_shard_drop_or_pad_equalizes_unequal_files(tmp_path, remainder, expected_count):
    rank_outputs = run_all_ranks(
        lambda shard: read_numbers(write_numbered_lines(tmp_path, [5, 2])) | shard, 2, remainder
    )
    assert [len(items) for items in rank_outputs] == [expected_count, expected_count]
    assert set(flatten_lists(rank_outputs)) == set(range(min(2 * expected_count, 7)))


@pytest.mark.parametrize("counts", [[5, 2], [1], [0, 4, 0, 3, 1]])
@pytest.mark.parametrize("world_size", [2, 6])
@pytest.mark.parametrize(
    "add_shuffle",
    [lambda shard: shard, lambda shard: shard | st.shuffle(3), lambda shard: st.shuffle(3) | shard],
    ids=["in order", "shuffled after", "shuffled before"],
)
def test_shard_files_yield_each_record_once_and_resume(tmp_path, counts, world_size, add_shuffle):
    source = read_numbers(write_numbered_lines(tmp_path, counts))
    rank_outputs = [
        assert_resumes_and_get_items(source | add_shuffle(st.shard(rank, world_size)) | st.prefetch(2))
        for rank in range(world_size)
    ]
    assert sorted(flatten_lists(rank_outputs)) == [*range(sum(counts))]


@pytest.mark.parametrize("suffix", COMPRESSORS_BY_SUFFIX)
@pytest.mark.parametrize("world_size", [2, 3], ids=["2 ranks", "3 ranks"])
def test_shard_multi_block_files_resume_at_every_step(tmp_path, suffix, world_size):
    source = read_numbers(write_numbered_lines(tmp_path, [8, 3], suffix, line_width=300_000))
    rank_outputs = [
        assert_resumes_and_get_items(source | st.shard(rank, world_size)) for rank in range(world_size)
    ]
    assert sorted(flatten_lists(rank_outputs)) == [*range(11)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".zst"])
def test_shard_with_shuffle_buffer_resumes_across_blocks(tmp_path, suffix):
    source = read_numbers(write_numbered_lines(tmp_path, [12_000, 3000], suffix, line_width=200))
    rank_outputs = [
        assert_resumes_and_get_items(source | st.shard(rank, 3) | st.shuffle(50) | st.batch(700))
        for rank in range(3)
    ]
    assert sorted(flatten_lists(flatten_lists(rank_outputs))) == [*range(15_000)]


def test_shard_undecodable_line_is_skipped_by_one_rank_also_after_resume(tmp_path):
    (tmp_path / "a").write_bytes(b"0\n1\n\xff\n2\n3\n4\n5\n")
    failures = []
    source = st.lines(tmp_path, on_error=failures.append) | st.map(int)
    run_all_ranks(lambda shard: source | shard, 3)
    assert len(failures) == 1
    actual = sorted(
        flatten_lists(assert_resumes_and_get_items(source | st.shard(rank, 3)) for rank in range(3))
    )
    assert actual == [*range(6)]


def test_shuffle_buffer_permutes_files_in_each_epoch_and_pass(tmp_path):
    pipeline = read_numbers(write_numbered_lines(tmp_path, [2] * 9)) | st.shuffle(1, files=1)
    orders = [*run_epochs(pipeline, 2), run_epoch(pipeline, seed=1), run_epoch(pipeline | st.repeat(2))[18:]]
    assert len({*map(tuple, orders), tuple(range(18))}) == 5
    for order in orders:
        assert sorted(itertools.batched(order, 2, strict=True)) == [(x, x + 1) for x in range(0, 18, 2)]


@pytest.mark.parametrize(("slicing_stage", "expected"), [(st.take(5), range(5)), (st.skip(5), range(5, 18))])
def test_shuffle_after_take_or_skip_keeps_selected_records(tmp_path, slicing_stage, expected):
    for items in run_epochs(
        read_numbers(write_numbered_lines(tmp_path, [2] * 9)) | slicing_stage | st.shuffle(4), 3
    ):
        assert sorted(items) == [*expected]


def test_shuffle_after_zip_keeps_files_aligned(tmp_path):
    source = read_numbers(write_numbered_lines(tmp_path, [2] * 9))
    assert sorted(run_epoch(st.zip(source, source) | st.shuffle(4))) == [(x, x) for x in range(18)]


def test_shard_by_file_reads_no_file_of_other_ranks(tmp_path):
    (write_numbered_lines(tmp_path, [2] * 3) / "1.txt").write_bytes(b"\xff")
    assert run_epoch(read_numbers(tmp_path) | st.shard(0, 2, "uneven")) == [0, 1, 4, 5]


def test_checkpoint_resume_opens_no_earlier_file(tmp_path, monkeypatch):
    pipeline = read_numbers(write_numbered_lines(tmp_path, [3] * 4))
    opened_paths = []
    with Loader(pipeline) as loader:
        state = [save_state(loader) for _ in loader][6]
    original_open = open

    def record_open(path, *arguments):
        opened_paths.append(path)
        return original_open(path, *arguments)

    monkeypatch.setattr("builtins.open", record_open)
    assert resume_epoch(pipeline, state) == [7, 8, 9, 10, 11]
    assert sorted(map(os.path.basename, opened_paths)) == ["2.txt", "3.txt"]


@pytest.mark.parametrize(
    "modify_files",
    [
        lambda directory: (directory / "1.txt").write_text("7\n"),
        lambda directory: (directory / "2.txt").write_text("7\n"),
        lambda directory: (directory / "1.txt").unlink(),
        lambda directory: (directory / "0.txt").rename(directory / "2.txt"),
    ],
    ids=["rewritten", "added", "removed", "renamed"],
)
def test_checkpoint_with_changed_files_raises_mismatch(tmp_path, modify_files):
    with Loader(read_numbers(write_numbered_lines(tmp_path, [3, 3]))) as loader:
        state = [save_state(loader) for _ in loader][1]
    modify_files(tmp_path)
    with Loader(read_numbers(tmp_path)) as loader:
        with pytest.raises(CheckpointMismatch, match=r"lines.*(added|missing|changed) files: .*\d\.txt"):
            loader.load_state_dict(state)
        assert next(iter(loader)) in (0, 3)


def test_checkpoint_on_copied_files_resumes(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_numbered_lines(tmp_path / name, [3, 3])
    with Loader(read_numbers(tmp_path / "a")) as loader:
        state = [save_state(loader) for _ in loader][3]
    assert resume_epoch(read_numbers(tmp_path / "b"), state) == [4, 5]
