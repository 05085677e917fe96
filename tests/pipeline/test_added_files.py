"""Checkpoints of file sources whose files have changed: `strict=False`, and the mismatch messages."""

import json
import os
from collections import Counter

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, StageError
from stages.storage.manifest import compare_manifest, make_manifest
from tests.support.execution import run_epoch, run_part
from tests.support.servers import WebServer


def write_files(directory, names, line_count=5):
    for name in names:
        path = directory / f"{name}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{name}{index}\n" for index in range(line_count)))


PIPELINE_BUILDERS = {
    "lines": st.lines,
    "shuffled lines": lambda path: st.lines(path) | st.shuffle(4),
    "sharded lines": lambda path: st.lines(path) | st.shard(1, 2) | st.shuffle(3),
    "indexed lines": lambda path: st.lines(path) | st.shuffle() | st.shard(0, 2) | st.batch(2, collate=list),
    "files": lambda path: st.files(path) | st.shuffle(),
    "chained files": lambda path: st.chain(st.source(["x"]), st.files(path)) | st.shuffle() | st.shard(0, 2),
}


@pytest.mark.parametrize("build_pipeline", PIPELINE_BUILDERS.values(), ids=PIPELINE_BUILDERS)
def test_added_files_join_in_next_epoch(build_pipeline, tmp_path, caplog):
    write_files(tmp_path, "bdfhjlnp")
    expected = run_epoch(build_pipeline(tmp_path), workers=0)
    _, state = run_part(build_pipeline(tmp_path), step_count=1)
    write_files(tmp_path, "ae")
    with pytest.raises(CheckpointMismatch, match=r"added files: .*a\.txt, .*e\.txt.*strict=False"):
        run_part(build_pipeline(tmp_path), state)
    second, state = run_part(build_pipeline(tmp_path), state, 1, strict=False)
    assert "e.txt" in caplog.text
    third, state = run_part(build_pipeline(tmp_path), state, 1)
    write_files(tmp_path, "cz")
    with Loader(build_pipeline(tmp_path), workers=0) as loader:
        loader.load_state_dict(state, strict=False)
        assert second + third + list(loader) == expected[1:]
        next_epoch = list(loader)
    with Loader(build_pipeline(tmp_path), workers=0) as loader:
        loader.set_epoch(1)
        assert next_epoch == list(loader)


@pytest.mark.parametrize("step_count", [3, 11])
def test_added_files_join_in_next_pass_behind_buffer(tmp_path, step_count):
    def build_pipeline():
        return st.lines(tmp_path) | st.repeat(4) | st.shuffle(4)

    write_files(tmp_path, "bd")
    before, state = run_part(build_pipeline(), step_count=step_count)
    write_files(tmp_path, "c")
    after, _ = run_part(build_pipeline(), state, strict=False)
    counts = Counter(before + after)
    assert {counts[f"{name}{index}"] for name in "bd" for index in range(5)} == {4}
    # After 11 steps, the buffer has released a sample of the second pass.
    assert {counts[f"c{index}"] for index in range(5)} == {3 if step_count == 3 else 2}


def resume_ranks(build_pipeline, states, step_count=None, **options):
    """Return the items and the next state of each rank, one for each of `states`."""
    results = [
        run_part(build_pipeline(rank, len(states)), state, step_count, strict=False, **options)
        for rank, state in enumerate(states)
    ]
    return [items for items, _ in results], [state for _, state in results]


def make_counts(**pass_counts):
    return {f"{name}{index}": count for name, count in pass_counts.items() for index in range(5)}


@pytest.mark.parametrize("times", [4, None])
@pytest.mark.parametrize(("step_count", "old_pass_count"), [(1, 1), (10, 1), (11, 2), (35, 4)])
def test_added_files_before_indexed_repeat_join_in_next_pass(tmp_path, times, step_count, old_pass_count):
    def build_pipeline():
        return st.lines(tmp_path) | st.shuffle() | st.repeat(times)

    write_files(tmp_path, "bd")
    expected, _ = run_part(build_pipeline(), step_count=10 * old_pass_count)
    before, state = run_part(build_pipeline(), step_count=step_count)
    write_files(tmp_path, "c")
    total_count = 10 * old_pass_count + 15 * (4 - old_pass_count)
    second, state = run_part(build_pipeline(), state, 3, strict=False)
    third, _ = run_part(build_pipeline(), state, None if times else total_count - step_count - 3)
    samples = before + second + third
    assert len(samples) == total_count
    assert samples[: len(expected)] == expected
    for start in range(len(expected), total_count, 15):
        assert Counter(samples[start : start + 15]) == make_counts(b=1, c=1, d=1)


def test_files_added_twice_before_indexed_repeat_join_in_their_own_passes(tmp_path):
    def build_pipeline():
        return st.lines(tmp_path) | st.shuffle() | st.repeat(4)

    write_files(tmp_path, "bd")
    first, state = run_part(build_pipeline(), step_count=3)
    write_files(tmp_path, "c")
    second, state = run_part(build_pipeline(), state, 20, strict=False)
    write_files(tmp_path, "a")
    with Loader(build_pipeline(), workers=0) as loader:
        loader.load_state_dict(state, strict=False)
        assert len(loader) == 10 + 15 + 20 + 20
        assert Counter(first + second + list(loader)) == make_counts(a=2, b=4, c=3, d=4)
        assert Counter(loader) == make_counts(a=4, b=4, c=4, d=4)


@pytest.mark.parametrize(("step_count", "expected_count"), [(3, 3), (11, 2)])
def test_added_files_before_indexed_repeat_and_buffer_join_after_replay(tmp_path, step_count, expected_count):
    def build_pipeline():
        return st.lines(tmp_path) | st.shuffle() | st.repeat(4) | st.shuffle(4)

    write_files(tmp_path, "bd")
    before, state = run_part(build_pipeline(), step_count=step_count)
    write_files(tmp_path, "e")
    after, _ = run_part(build_pipeline(), state, strict=False)
    assert Counter(before + after) == make_counts(b=4, d=4, e=expected_count)


@pytest.mark.parametrize("shards_first", [True, False])
@pytest.mark.parametrize("world_sizes", [(3, 3, 3), (3, 2, 2), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("step_count", [1, 2, 3])
def test_added_files_before_indexed_repeat_join_in_same_pass_on_all_ranks(
    tmp_path, shards_first, world_sizes, step_count
):
    def build_pipeline(rank, world_size):
        pipeline = st.lines(tmp_path) | st.shuffle()
        if shards_first:
            return pipeline | st.shard(rank, world_size) | st.repeat(5) | st.batch(2, collate=list)
        return pipeline | st.repeat(5) | st.shard(rank, world_size) | st.batch(2, collate=list)

    write_files(tmp_path, "bd")
    first, states = resume_ranks(build_pipeline, [None] * world_sizes[0], step_count)
    second, states = resume_ranks(build_pipeline, states[:1] * world_sizes[1], 1)
    write_files(tmp_path, "c")
    third, _ = resume_ranks(build_pipeline, states[-1:] * world_sizes[2])
    counts = Counter(sample for batches in first + second + third for batch in batches for sample in batch)
    assert 0 < counts["c0"] < 5
    assert counts == make_counts(b=5, c=counts["c0"], d=5)
    assert len(set(map(len, third))) == 1


def test_added_files_before_indexed_repeat_with_partitions_join_in_next_pass(tmp_path):
    def build_pipeline():
        return st.lines(tmp_path) | st.shuffle() | st.shard() | st.repeat(3)

    write_files(tmp_path, "bd")
    before, state = run_part(build_pipeline(), step_count=4, partitions=2)
    write_files(tmp_path, "c")
    after, _ = run_part(build_pipeline(), state, strict=False, partitions=2)
    assert Counter(before + after) == make_counts(b=3, c=2, d=3)


@pytest.mark.parametrize(
    ("later_stages", "reason"),
    [
        (st.repeat(2), "contains another"),
        (st.shard(0, 2) | st.filter(bool), "different positions"),
        (st.shard(1, 2) | st.batch(4, collate=list), "last steps"),
    ],
    ids=["nested", "filter", "last steps"],
)
def test_added_files_before_unsupported_indexed_repeat_raises(tmp_path, later_stages, reason):
    write_files(tmp_path, "bcd")
    _, state = run_part(st.files(tmp_path) | st.repeat(3) | later_stages, step_count=1)
    write_files(tmp_path, "a")
    with pytest.raises(CheckpointMismatch, match=reason):
        run_part(st.files(tmp_path) | st.repeat(3) | later_stages, state, strict=False)


def test_added_files_with_partitions_keep_sequence_and_store_one_manifest(tmp_path):
    write_files(tmp_path, "bdfhjlnp")
    expected, _ = run_part(st.files(tmp_path) | st.shuffle() | st.shard(), partitions=4)
    _, state = run_part(st.files(tmp_path) | st.shuffle() | st.shard(), step_count=1, partitions=4)
    assert json.dumps(state).count("manifest") == 1
    write_files(tmp_path, "a")
    pipeline = st.files(tmp_path) | st.shuffle() | st.shard()
    second, state = run_part(pipeline, state, 1, strict=False, partitions=4)
    assert second + run_part(pipeline, state, partitions=4)[0] == expected[1:]


def test_added_files_at_epoch_start_join_at_once(tmp_path):
    write_files(tmp_path, "b")
    _, state = run_part(st.files(tmp_path) | st.shuffle() | st.repeat(2), step_count=0)
    write_files(tmp_path, "a")
    assert len(run_part(st.files(tmp_path) | st.shuffle() | st.repeat(2), state, strict=False)[0]) == 4


def test_error_after_added_files_names_right_file(tmp_path):
    write_files(tmp_path, "bd")
    _, state = run_part(st.lines(tmp_path) | st.map(lambda line: 1 // (line != "d1")), step_count=1)
    write_files(tmp_path, "a")
    with pytest.raises(StageError, match=r"line 2 of .*d\.txt"):
        run_part(st.lines(tmp_path) | st.map(lambda line: 1 // (line != "d1")), state, strict=False)


@pytest.mark.parametrize(
    ("stage", "reason"),
    [(st.shuffle(2), "same input"), (st.cache(), "mixture")],
    ids=["buffer", "cache"],
)
def test_added_files_before_unsupported_stage_raises(tmp_path, stage, reason):
    write_files(tmp_path, "bcd")
    _, state = run_part(st.files(tmp_path) | stage, step_count=1)
    write_files(tmp_path, "a")
    with pytest.raises(CheckpointMismatch, match=f"a.txt. strict=False can't accept.*{reason}"):
        run_part(st.files(tmp_path) | stage, state, strict=False)


def test_image_folder_accepts_added_images_but_not_shifted_labels(tmp_path):
    def add_image(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    for name in ["cat/1.jpg", "cat/3.jpg", "dog/1.jpg", "dog/2.jpg"]:
        add_image(name)
    expected = run_epoch(st.image_folder(tmp_path) | st.shuffle())
    _, state = run_part(st.image_folder(tmp_path) | st.shuffle(), step_count=1)
    add_image("cat/2.jpg")
    assert run_part(st.image_folder(tmp_path) | st.shuffle(), state, strict=False)[0] == expected[1:]
    add_image("ant/1.jpg")
    with pytest.raises(CheckpointMismatch, match="other labels"):
        run_part(st.image_folder(tmp_path) | st.shuffle(), state, strict=False)


def test_missing_and_changed_files_raise_without_strict(tmp_path):
    write_files(tmp_path, "abc")
    _, state = run_part(st.lines(tmp_path), step_count=1)
    (tmp_path / "a.txt").unlink()
    write_files(tmp_path, "bde", line_count=6)
    message = f"missing files: {tmp_path}/a.txt; changed files: {tmp_path}/b.txt .had 15 bytes and has 18"
    with pytest.raises(CheckpointMismatch, match=message):
        run_part(st.lines(tmp_path), state, strict=False)


def test_added_remote_files_leave_no_credentials_in_state_or_log(tmp_path, caplog):
    write_files(tmp_path, "abc")
    with WebServer(tmp_path) as server:
        urls = [f"http://user:hunter2@{server.host}/{name}.txt?token=hunter2" for name in "abc"]
        before, state = run_part(st.lines(urls[1:]), step_count=2)
        after, state = run_part(st.lines(urls), state, 7, strict=False)
    assert before + after == [f"{name}{index}" for name in "bc" for index in range(5)][:9]
    assert f"{server.url}/a.txt" in caplog.text
    assert "hunter2" not in caplog.text + json.dumps(state)


def test_many_scattered_added_files_are_found_by_modification_time(tmp_path):
    def create_files(numbers, seconds):
        for number in numbers:
            (tmp_path / f"{number:04}").touch()
            os.utime(tmp_path / f"{number:04}", (seconds, seconds))

    create_files((number for number in range(4600) if number % 10), 1000)
    expected = run_epoch(st.files(tmp_path) | st.shuffle())
    _, state = run_part(st.files(tmp_path) | st.shuffle(), step_count=1)
    create_files(range(0, 4600, 10), 2000)
    assert run_part(st.files(tmp_path) | st.shuffle(), state, strict=False)[0] == expected[1:]


def test_manifest_of_long_listing_is_small_and_names_differences():
    names = [f"data/{number % 7}/{number * 7919}.jpg" for number in range(20_000)]
    manifest = json.loads(json.dumps(make_manifest(names, [None] * len(names))))
    assert len(json.dumps(manifest)) < 12_000

    edited = [*names[:5], "data/new.jpg", *names[5:700], *names[701:], "other/new.jpg"]
    difference = compare_manifest(manifest, edited, [None] * len(edited))
    assert difference == ([5, 20_000], [(names[700], None)], True)

    extended = [*names[:9], *(f"data/new/{number}" for number in range(5000)), *names[9:]]
    assert compare_manifest(manifest, extended, [None] * len(extended)) == ([*range(9, 5009)], [], True)
    assert not compare_manifest(manifest, names[::2], [None] * 10_000).is_complete
