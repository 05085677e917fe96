"""`shard` over files that stay streams: ranges of records, whole files, and format 1 states."""

import gzip
import io
import itertools
import json
from hashlib import blake2b

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, StageError
from stages.formats import file_sharding
from stages.formats.lines import LinesFormat
from stages.formats.parquet import ParquetFormat
from tests.support.catalog import FORMATS, numbers_to_arrow, numbers_to_text
from tests.support.execution import resume_epoch, run_epoch, run_epochs, save_state, to_builtin
from tests.support.record_files import encode_tar, flip_bits, write_shards
from tests.support.servers import WebServer

FILE_NUMBERS = np.split(np.arange(41), [23, 23, 26, 33])


def write_number_shards(directory, encode=numbers_to_text):
    return write_shards(directory, *map(encode, FILE_NUMBERS))


def encode_parquet(row_count, row_group_size):
    file = io.BytesIO()
    table = pa.table({"n": np.arange(row_count)})
    pq.write_table(table, file, row_group_size=row_group_size, write_page_checksum=True)
    return file.getvalue()


@pytest.fixture
def remote_directory(tmp_path):
    url = f"memory://{tmp_path.name}"
    filesystem, root = fsspec.url_to_fs(url)
    for index, numbers in enumerate(FILE_NUMBERS):
        filesystem.pipe(f"{root}/{index}.gz", gzip.compress(numbers_to_text(numbers)))
    yield url
    filesystem.rm(root, recursive=True)


@pytest.mark.parametrize("name", [*FORMATS, "gzip"])
def test_shard_over_unequal_files_gives_each_record_once_in_equal_steps(name, tmp_path):
    encode, read, parse_number = FORMATS.get(name, FORMATS["lines"])
    if name == "gzip":
        paths = write_number_shards(tmp_path, lambda numbers: gzip.compress(encode(numbers)))
    else:
        paths = write_number_shards(tmp_path, encode)
    numbers = []
    for rank in range(4):
        pipeline = read(paths) | st.map(parse_number) | st.shard(rank, 4) | st.shuffle(5) | st.batch(5)
        with Loader(pipeline, workers=0) as loader:
            assert len(loader) == 3
            batches = list(loader)
        assert len(batches) == 3
        numbers += np.concatenate(batches).tolist()
    assert sorted(numbers) == list(range(41))


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (st.jsonl, b'[{"a": 1}, {"a": 2},\n{"a": 3},\n\n{"a": 4}, {"a": 5}]'),
        (st.jsonl, b"\xef\xbb\xbf1\n\n2\r\n3\n\n\n4\n5"),
        (st.lines, b"a\rb\r\rc\rd\r"),
        (st.csv, b'a,b\n1,"x\ny"\n\n2,z\n3,"\n"\n4,w\n5,v'),
    ],
)
def test_shard_within_irregular_text_file_gives_same_records_as_stream(read, content, tmp_path):
    source = read(write_shards(tmp_path, content))
    shares = [run_epoch(source | st.shard(rank, 3), workers=0) for rank in range(3)]
    assert list(itertools.chain(*shares)) == run_epoch(source, workers=0)


@pytest.mark.parametrize("format_type", [LinesFormat, ParquetFormat])
def test_shard_of_one_file_starts_reading_near_its_range(format_type, tmp_path, monkeypatch):
    if format_type is LinesFormat:
        source = st.lines(write_shards(tmp_path, numbers_to_text(np.arange(100))))
    else:
        source = st.parquet(write_shards(tmp_path, encode_parquet(100, 10)))
    loader = Loader(source | st.shard(3, 4), workers=0)
    assert len(loader) == 25
    read_blocks = format_type.read_blocks
    record_counts = []

    def count_blocks(*arguments):
        for block in read_blocks(*arguments):
            record_counts.append(len(block.positions))
            yield block

    monkeypatch.setattr(format_type, "read_blocks", count_blocks)
    with loader:
        assert len(list(loader)) == 25
    assert sum(record_counts) <= 30


def test_shard_of_filtered_parquet_balances_matching_rows(tmp_path):
    source = st.parquet(write_shards(tmp_path, encode_parquet(100, 10)), filters=[("n", ">=", 70)])
    shares = [run_epoch(source | st.shard(rank, 2) | st.shuffle(4), workers=0) for rank in range(2)]
    assert [sorted(row["n"] for row in rows) for rows in shares] == [[*range(70, 85)], [*range(85, 100)]]


def test_shard_with_skipped_row_group_repeats_no_row(tmp_path):
    content = encode_parquet(100, 10)
    column = pq.read_metadata(io.BytesIO(content)).row_group(1).column(0)
    paths = write_shards(tmp_path, flip_bits(content, column.data_page_offset - 1))
    source = st.parquet(paths, on_error="skip", max_failures=2)
    rows = [row for rank in range(3) for row in run_epoch(source | st.shard(rank, 3), workers=0)]
    assert [row["n"] for row in rows] == [*range(10), *range(20, 100)]


def test_shard_by_range_resumes_at_every_step(tmp_path):
    pipeline = st.lines(write_number_shards(tmp_path)) | st.shard(1, 2) | st.batch(3)
    with Loader(pipeline, workers=0) as loader:
        steps = [(batch, save_state(loader)) for batch in loader]
    for index, (_, state) in enumerate(steps[:-1]):
        assert resume_epoch(pipeline, state, workers=0) == [batch for batch, _ in steps[index + 1 :]]


def test_shard_after_file_changes_counts_again(tmp_path):
    paths = write_shards(tmp_path, b"a\nb\n")
    with Loader(st.lines(paths) | st.shard(1, 2), workers=0) as loader:
        assert list(loader) == ["b"]
        write_shards(tmp_path, b"aaa\nb\nc\nd\n")
        assert list(loader) == ["c", "d"]


def test_shard_over_uncounted_files_raises_value_error_that_names_alternatives(
    remote_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(file_sharding, "MAX_AUTOMATIC_COUNT_BYTES", 10)
    for pattern in (remote_directory, write_number_shards(tmp_path)):
        with pytest.raises(ValueError, match=r"index=True.*uneven.*lockstep\(\).*repeat\(\)"):
            next(iter(Loader(st.lines(pattern) | st.shard(0, 2), workers=0)))
        assert len(run_epoch(st.lines(pattern) | st.shard(0, 1), workers=0)) == 41


def test_index_option_gives_compressed_remote_files_a_length(remote_directory):
    source = st.lines(remote_directory, index=True)
    assert len(Loader(source)) == 41
    assert run_epoch(source | st.shard(1, 2), workers=0) == [str(number) for number in range(21, 41)]


def test_index_option_balances_remote_arrow_files(tmp_path):
    write_shards(tmp_path, numbers_to_arrow(np.arange(7)))
    with WebServer(tmp_path) as server:
        rows = run_epoch(st.arrow(f"{server.url}/00000", index=True) | st.shard(1, 2), workers=0)
    assert [row["n"] for row in rows] == [4, 5, 6]


def test_uneven_shard_assigns_whole_files_anew_in_each_epoch(remote_directory):
    source = st.lines(remote_directory)
    epochs = [run_epochs(source | st.shard(rank, 2, "uneven"), 4, workers=0) for rank in range(2)]
    for first, second in zip(*epochs, strict=True):
        assert sorted(map(int, first + second)) == list(range(41))
    assert len(set(map(tuple, epochs[0]))) > 1


def test_endless_repeat_assigns_uncounted_files_anew_in_each_pass(remote_directory):
    pipeline = st.lines(remote_directory) | st.shard(0, 2) | st.repeat() | st.take(200)
    assert len(set(run_epoch(pipeline, workers=0))) == 41


def test_zip_of_repeated_whole_files_keeps_pairs_in_each_pass(remote_directory):
    numbers = st.lines(remote_directory) | st.shard(0, 2) | st.repeat()
    pairs = run_epoch(st.zip(numbers, numbers) | st.take(100), workers=0)
    assert [first for first, _ in pairs] == [second for _, second in pairs]


def test_zip_rejects_range_shard_beside_strided_shard(tmp_path):
    lines = st.lines(write_number_shards(tmp_path)) | st.shard(0, 2)
    numbers = st.source(range(41))
    with pytest.raises(StageError, match="put one shard"):
        run_epoch(st.zip(lines, numbers | st.shard(0, 2)), workers=0)
    assert len(run_epoch(st.zip(lines, lines), workers=0)) == 21
    assert len(run_epoch(st.zip(lines, numbers | st.shuffle() | st.shard(0, 2)), workers=0)) == 21


def test_state_of_whole_files_is_rejected_by_shard_of_ranges(remote_directory):
    def build_pipeline(**options):
        return st.lines(remote_directory, **options) | st.shard(0, 2, "uneven")

    with Loader(build_pipeline(), workers=0) as loader:
        next(iter(loader))
        state = save_state(loader)
    with pytest.raises(CheckpointMismatch, match="whole files"):
        resume_epoch(build_pipeline(index=True), state, workers=0)


def make_format_1_start(loader):
    """Return a format 1 state that counts one delivered item, and is at the start of all stages."""
    state = save_state(loader) | {"format": 1, "position": 1}
    for name in ("checksum", "skips", "aligns_skips"):
        del state[name]
    text = json.dumps(state, sort_keys=True, separators=(",", ":"))
    return state | {"checksum": blake2b(text.encode(), digest_size=8).hexdigest()}


def test_format_1_state_keeps_order_and_files_until_its_epoch_ends(tmp_path):
    source = st.lines(write_number_shards(tmp_path))
    pipeline = source | st.shard(0, 2) | st.shuffle(4) | st.batch(2)
    released_pipeline = source | st.shard(0, 2, "uneven") | st.shuffle(4, files=1) | st.batch(2)
    expected = run_epoch(released_pipeline, workers=0)
    with Loader(pipeline, workers=0) as loader:
        loader.load_state_dict(make_format_1_start(loader))
        assert next(iter(loader)) == expected[0]
        state = save_state(loader)
    with Loader(pipeline, workers=0) as loader:
        loader.load_state_dict(state)
        with pytest.raises(TypeError):
            len(loader)
        assert list(loader) == expected[1:]
        assert list(loader) == run_epochs(pipeline, 2, workers=0)[1]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_cache_filled_in_format_1_epoch_is_refilled_with_range(is_on_disk, tmp_path):
    cache = st.cache(tmp_path / "cache") if is_on_disk else st.cache()
    pipeline = st.lines(write_number_shards(tmp_path)) | st.shard(1, 2) | st.map(int) | cache
    with Loader(pipeline, workers=0) as loader:
        loader.load_state_dict(make_format_1_start(loader))
        assert list(loader) == to_builtin(FILE_NUMBERS[3])
        assert list(loader) == list(range(21, 41))


@pytest.mark.parametrize(
    "wrap_source",
    [
        lambda source: st.chain(source, source),
        lambda source: source | st.repeat(2),
        lambda source: source | st.cache(),
        lambda source: source | st.take(100),
    ],
)
def test_shard_that_source_cannot_apply_gives_each_record_once_in_equal_steps(wrap_source, tmp_path):
    write_number_shards(tmp_path)
    numbers = wrap_source(st.lines(tmp_path) | st.map(int))

    epochs = [to_builtin(run_epoch(numbers | st.shard(rank, 4) | st.batch(5))) for rank in range(4)]

    assert len(set(map(len, epochs))) == 1
    assert sorted(number for epoch in epochs for batch in epoch for number in batch) == sorted(
        run_epoch(numbers)
    )


SCATTERED_SHARD = encode_tar([(f"{key}.{extension}", b"1") for extension in "xy" for key in "abcd"])


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("rank", range(3))
def test_shard_over_tar_with_members_apart_raises_before_first_sample(tmp_path, encode, rank):
    paths = write_shards(tmp_path, encode_tar([("z.x", b"1")]), encode(SCATTERED_SHARD))
    with pytest.raises(StageError, match=f"{paths[1]} .* not adjacent.*index=True"):
        next(iter(Loader(st.tar(paths) | st.shard(rank, 3))))


def test_shard_over_indexed_tar_with_members_apart_gives_whole_samples(tmp_path):
    source = st.tar(write_shards(tmp_path, SCATTERED_SHARD), index=True)
    samples = [sample for rank in range(2) for sample in run_epoch(source | st.shard(rank, 2))]
    assert samples == [{"__key__": key, "x": b"1", "y": b"1"} for key in "acbd"]


def test_split_of_compressed_tar_with_members_apart_raises(tmp_path):
    source = st.tar(write_shards(tmp_path, gzip.compress(SCATTERED_SHARD)))
    with pytest.raises(ValueError, match=r"not adjacent.*index=True"):
        st.split(source, [0.5, 0.5])


def test_shard_over_tar_detects_repeated_name_of_earlier_range(tmp_path):
    paths = write_shards(tmp_path, encode_tar([(name, b"1") for name in ("a.x", "a.y", "b.x", "c.x", "a.x")]))
    with pytest.raises(StageError, match="'a' occurs earlier"):
        run_epoch(st.tar(paths) | st.shard(1, 2))
