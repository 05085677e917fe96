"""File sources with random access, and `split` of files that have counts only."""

import gzip
import json
import random
from itertools import islice

import pyarrow as pa
import pyarrow.parquet
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, StageError
from tests.support.execution import resume_epoch, run_epoch, run_epochs, run_until_error, save_state
from tests.support.scripted_server import Reply, ScriptedServer, make_range_reply

NUMBERS = list(range(90))


def encode_numbers(numbers):
    return "".join(f"{number}\n" for number in numbers).encode()


@pytest.fixture
def directory(tmp_path):
    for name, numbers in {"a": NUMBERS[:50], "b": [], "c": NUMBERS[50:]}.items():
        (tmp_path / name).write_bytes(encode_numbers(numbers))
    return tmp_path


@pytest.fixture
def compressed_directory(directory):
    path = directory / "c"
    path.write_bytes(gzip.compress(path.read_bytes()))
    return directory


def read_with_failures(read, path, **keywords):
    errors = []
    samples = run_epoch(read(path, on_error=errors.append, **keywords))
    return samples, [str(error).split(": ")[0] for error in errors]


@pytest.mark.parametrize("read", [st.lines, st.jsonl])
def test_indexed_source_with_random_text_equals_stream(tmp_path, read):
    rng = random.Random(0)
    pieces = [b"1", b' {"a": 2}', b"\r", b"\r\n", b" ", b"\xe2\x80\x83", b"\xff", b'"\xc3\xa9"']
    for number in range(150):
        choices = pieces + [b"\n"] * 5 if number % 3 else pieces[:3]
        prefix = rng.choice([b"", b"\xef\xbb\xbf"])
        (tmp_path / str(number)).write_bytes(prefix + b"".join(rng.choices(choices, k=rng.randrange(12))))
    (tmp_path / "utf16").write_text("1\n", "utf-16")
    assert read_with_failures(read, tmp_path, index=True) == read_with_failures(read, tmp_path)


def test_indexed_jsonl_with_several_buffers_and_partitions_equals_stream(tmp_path):
    for year in (2024, 2025):
        (tmp_path / f"year={year}").mkdir()
        rows = [{"id": number, "score": number / 2 or 0, "text": "x" * 5000} for number in range(900)]
        (tmp_path / f"year={year}" / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shuffled = run_epoch(st.jsonl(tmp_path) | st.shuffle())
    assert sorted(shuffled, key=lambda row: (row["year"], row["id"])) == run_epoch(st.jsonl(tmp_path))


@pytest.mark.parametrize(
    "stage", [st.shuffle(), st.select([89, 0, 50, 0]), st.sample([1] * 90, 20)], ids=repr
)
def test_file_source_before_random_access_stage_equals_list_source(directory, stage):
    def run_source(source):
        return run_epochs(source | st.map(abs) | stage | st.shard(1, 2), 2)

    assert run_source(st.jsonl(directory)) == run_source(st.source(NUMBERS))


def test_indexed_source_on_any_executor_gives_all_records(directory, executor):
    assert sorted(run_epoch(st.jsonl(directory, executor=executor) | st.shuffle(), workers=1)) == NUMBERS


def test_merge_of_file_sources_before_shuffle_is_indexed(directory):
    chained = st.chain(st.jsonl(directory / "a"), st.chain(st.jsonl(directory / "c"), st.source([90])))
    assert sorted(run_epoch(chained | st.shuffle())) == [*NUMBERS, 90]
    pairs = run_epoch(st.zip(st.jsonl(directory), st.lines(directory)) | st.shuffle())
    assert sorted(pairs) == [(number, str(number)) for number in NUMBERS]


def test_indexed_source_before_shuffle_buffer_is_permuted(directory):
    source = st.jsonl(directory, index=True, on_error="skip", max_failures=0)
    part = st.split(source, [0.8, 0.2])[0]
    shards = [run_epoch(part | st.shard(rank, 2) | st.shuffle(2) | st.map(abs)) for rank in range(2)]
    assert sorted(shards[0] + shards[1]) == run_epoch(part)
    assert max(shards[0][:10]) >= 50
    assert sorted(run_epoch(source | st.take(10) | st.shuffle(2))) == NUMBERS[:10]


def test_split_without_offsets_with_changed_file_raises(compressed_directory):
    part = st.split(st.jsonl(compressed_directory), [0.5, 0.5])[0]
    (compressed_directory / "a").write_text("1\n")
    with pytest.raises(OSError, match="changed"):
        len(Loader(part))


def test_len_or_invalid_shuffle_without_index_starts_no_scan(directory, tmp_path_factory):
    index_directory = tmp_path_factory.mktemp("index")
    source = st.jsonl(directory, index_directory=index_directory)
    with pytest.raises(TypeError, match="no len"):
        len(Loader(source))
    with pytest.raises(ValueError, match="after filter"):
        source | st.filter(bool) | st.shuffle()
    assert not list(index_directory.iterdir())
    assert len(Loader(source | st.shuffle())) == 90


def test_indexed_source_on_another_world_size_resumes(directory):
    def build_pipeline(rank, world_size):
        return st.jsonl(directory) | st.shuffle() | st.shard(rank, world_size)

    seen = []
    for rank in range(2):
        loader = Loader(build_pipeline(rank, 2))
        seen += islice(loader, 10)
        state = save_state(loader)
    for rank in range(3):
        seen += resume_epoch(build_pipeline(rank, 3), state)
    assert sorted(seen) == NUMBERS


def test_indexed_source_with_added_file_finishes_epoch_without_it(directory):
    loader = Loader(st.jsonl(directory) | st.shuffle())
    seen = list(islice(loader, 10))
    state = save_state(loader)
    (directory / "aa").write_text("90\n")
    loader = Loader(st.jsonl(directory) | st.shuffle())
    loader.load_state_dict(state, strict=False)
    assert sorted([*seen, *loader]) == NUMBERS
    assert sorted(loader) == [*NUMBERS, 90]


def test_indexed_source_with_corrupt_record_reports_file_and_line(directory):
    (directory / "b").write_text("\n{\n")
    samples, error = run_until_error(st.jsonl(directory, index=True))
    assert samples == NUMBERS[:50]
    assert f"line 2 of {directory / 'b'}" in str(error)


def test_indexed_source_with_on_error_is_shuffled_split_and_sharded(directory):
    (directory / "b").write_text("{\n")
    errors = []
    source = st.jsonl(directory, on_error=errors.append) | st.map(abs)
    samples = []
    for part in st.split(source, [0.7, 0.3]):
        for rank in range(2):
            samples += run_epoch(part | st.shuffle() | st.shard(rank, 2))
    assert sorted(samples) == NUMBERS
    assert len(errors) == 1
    assert (source | st.select([3])).peek(after="jsonl") == [3]


def test_file_source_with_replacement_is_indexed(directory):
    (directory / "b").write_text("{\n")
    options = {"on_error": "replace", "max_failures": 3}
    for pipeline in (st.jsonl(directory, **options), st.lines(directory) | st.map(int, **options)):
        samples = run_epoch(pipeline | st.shuffle())
        assert len(samples) == 91
        assert set(samples) == set(NUMBERS)


def test_indexed_source_with_changed_file_raises(directory):
    source = st.jsonl(directory, index=True)
    (directory / "c").write_bytes(encode_numbers(range(100, 200)))
    samples, error = run_until_error(source)
    assert samples == NUMBERS[:50]
    assert "changed" in str(error)


def test_shuffle_without_offsets_names_alternatives(compressed_directory):
    (compressed_directory / "b").write_text('[{"a": 1}]')
    for name in ("[ac]", "b", "c"):
        with pytest.raises(ValueError, match=r"shuffle\(buffer\).*table"):
            st.jsonl(compressed_directory / name) | st.shuffle()


def test_split_without_offsets_equals_indexed_split(compressed_directory):
    labels = [number % 3 for number in NUMBERS]
    expected = list(map(run_epoch, st.split(st.source(NUMBERS), [0.8, 0.2], stratify=labels)))
    source = st.jsonl(compressed_directory) | st.map(abs)
    chained = st.chain(st.jsonl(compressed_directory / "a"), st.jsonl(compressed_directory / "c"))
    for pipeline in (source, chained):
        assert list(map(run_epoch, st.split(pipeline, [0.8, 0.2], stratify=labels))) == expected
    halves = st.split(st.split(source, [0.8, 0.2], stratify=labels)[0], [0.5, 0.5])
    assert sorted(run_epoch(st.chain(*halves))) == expected[0]
    with pytest.raises(ValueError, match="move it before"):
        st.split(source | st.take(5), [0.5, 0.5])


def test_split_without_offsets_has_length_and_equal_steps(compressed_directory):
    assert len(Loader(st.jsonl(compressed_directory, index=True))) == 90
    part = st.split(st.jsonl(compressed_directory), [0.7, 0.3])[0]
    assert len(Loader(part)) == 63
    shards = [run_epoch(part | st.shard(rank, 4) | st.shuffle(8) | st.batch(4)) for rank in range(4)]
    assert [len(batches) for batches in shards] == [4] * 4
    assert sorted(sample for batches in shards for batch in batches for sample in batch) == run_epoch(part)


def test_split_of_parquet_resumes_and_rejects_state_of_other_part(tmp_path):
    pyarrow.parquet.write_table(pa.table({"n": NUMBERS}), tmp_path / "a.parquet", row_group_size=7)
    training, validation = st.split(st.parquet(tmp_path), [0.5, 0.5])
    expected = run_epoch(training)
    for step in (1, 9, 30):
        loader = Loader(training)
        list(islice(loader, step))
        state = save_state(loader)
        assert resume_epoch(training, state) == expected[step:]
    with pytest.raises(CheckpointMismatch, match="split"):
        resume_epoch(validation, state)


def serve_content(files):
    def make_reply(request):
        content = files[request.path]
        return make_range_reply(request, content, {"ETag": f'"{hash(content)}"'})

    return ScriptedServer(make_reply)


def test_remote_indexed_source_requests_only_its_share():
    lines = [f"{number:0200}" for number in NUMBERS]
    content = "\n".join(lines).encode()
    with serve_content({"/a.txt": content}) as server:
        source = st.lines(f"{server.url}/a.txt", index=True)
        server.body_sizes.clear()
        assert run_epoch(source | st.shard(0, 3)) == lines[::3]
        assert sum(server.body_sizes) < 0.4 * len(content)
        server.requests.clear()
        assert run_epoch(source) == lines
        assert len(server.requests) < len(lines) / 4
        assert (
            sorted(run_epoch(source | st.shuffle() | st.map(int, executor="process"), workers=1)) == NUMBERS
        )


def test_remote_indexed_source_with_changed_file_raises():
    files = {"/a.txt": b"1\n2\n"}
    with serve_content(files) as server:
        source = st.lines(f"{server.url}/a.txt", index=True)
        files["/a.txt"] = b"3\n4\n"
        with pytest.raises(StageError, match="changed"):
            run_epoch(source)


def test_remote_indexed_source_without_range_support_raises():
    with ScriptedServer(lambda _: Reply(b"1\n2\n")) as server:
        source = st.lines(f"{server.url}/a.txt") | st.select([1])
        with pytest.raises(StageError, match="range requests"):
            run_epoch(source)
