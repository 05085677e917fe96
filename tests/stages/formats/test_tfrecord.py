import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from stages.formats.tfrecord.example_columns import parse_examples
from stages.formats.tfrecord.spans import ByteSpans
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state, to_builtin
from tests.support.record_files import (
    append_checksum,
    encode_example,
    encode_field,
    encode_tfrecord,
    flip_bits,
    read_shards_skipping_errors,
    write_shards,
)
from tests.support.tabular import assert_resumes_at_every_step

RECORDS = [b"first", b"", b"x" * 40, b"last"]
RECORD_OFFSETS = [0, 21, 37, 93, 113]
FILE_BYTES = encode_tfrecord(RECORDS)


def write_examples(directory, rows):
    return write_shards(directory, encode_tfrecord(map(encode_example, rows)))


def to_typed_comparable(value):
    if isinstance(value, dict):
        return [(name, to_typed_comparable(field)) for name, field in value.items()]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value


@pytest.mark.parametrize("count", [1, 50])
def test_tfrecord_each_feature_kind_decodes_to_expected_type(tmp_path, count):
    row = {
        "n": [-(2**63), 2**63 - 1],
        "one": [7],
        "x": [0.5],
        "b": [b"\0"],
        "tags": [b"a"],
        "é": [],
        "unset": b"",
    }
    expected = {
        "b": b"\0",
        "n": np.array(row["n"]),
        "one": np.array([7]),
        "tags": [b"a"],
        "unset": None,
        "x": np.array([0.5], np.float32),
        "é": np.array([], np.int64),
    }
    samples = run_epoch(st.tfrecord(write_examples(tmp_path, [row] * count), lists=["tags"]))
    assert list(map(to_typed_comparable, samples)) == [to_typed_comparable(expected)] * count
    assert all(sample["x"].flags.writeable and sample["n"].flags.writeable for sample in samples)


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("size", [3, 40_000])
def test_tfrecord_any_feature_order_batches_like_collate(tmp_path, size, executor):
    rng = random.Random(0)
    rows = [{"b": [rng.randbytes(size)], "i": [i, -i, i << 20], "j": [i], "x": [i / 2]} for i in range(50)]
    paths = write_examples(tmp_path, [dict(rng.sample(list(row.items()), 4)) for row in rows])
    samples = [
        {"b": row["b"][0], "i": np.array(row["i"]), "j": np.array(row["j"]), "x": np.float32(row["x"])}
        for row in rows
    ]
    batches = run_epoch(st.tfrecord(paths, executor=executor) | st.batch(20), workers=2)
    actual = list(map(to_typed_comparable, batches))
    assert actual == [to_typed_comparable(st.collate(samples[i : i + 20])) for i in (0, 20, 40)]
    assert batches[0]["x"].flags.writeable


def test_tfrecord_ragged_feature_raises_unless_padded(tmp_path):
    source = st.tfrecord(write_examples(tmp_path, [{"i": [300] * n, "x": [1.0] * n} for n in (1, 3, 2, 2)]))
    (batch,) = run_epoch(source | st.batch(4, pad=0))
    assert to_builtin(batch["i"]) == [[300, 0, 0], [300] * 3, [300, 300, 0], [300, 300, 0]]
    assert to_builtin(batch["x"].sum(1)) == [1, 3, 2, 2]
    assert "'i'" in str(run_until_error(source | st.batch(4))[1])


def test_tfrecord_encoded_image_feature_is_decoded(tmp_path):
    pil_image = pytest.importorskip("PIL.Image")
    file = io.BytesIO()
    pil_image.new("RGB", (4, 2), (1, 2, 3)).save(file, "png")
    row = {"image/encoded": [file.getvalue()], "image/format": [b"png"], "image/class/label": [3]}
    (batch,) = run_epoch(
        st.tfrecord(write_examples(tmp_path, [row] * 5)) | st.decode_image() | st.batch(5), workers=1
    )
    assert to_builtin(batch["image/encoded"]) == [[[[1, 2, 3]] * 4] * 2] * 5


def test_tfrecord_multiple_strings_require_lists_argument(tmp_path):
    tags = [[b"a"], [b"b"], [b"c", b"d"], encode_field(1, b""), [b"e"]]
    paths = write_examples(tmp_path, [{"tags": values} for values in tags])
    samples, error = run_until_error(st.tfrecord(paths))
    assert samples == [{"tags": b"a"}, {"tags": b"b"}]
    assert "found 2: pass lists=['tags']" in str(error)
    assert [row["tags"] for row in run_epoch(st.tfrecord(paths, lists=["tags"]))] == [*tags[:3], [], [b"e"]]


@pytest.mark.parametrize("record", [b"plain text", encode_field(2, encode_field(1, b"")), b"\x18\x01"])
def test_tfrecord_non_example_message_suggests_raw(tmp_path, record):
    valid_record = encode_example({"a": [1]})
    samples, errors = read_shards_skipping_errors(
        "tfrecord",
        write_shards(tmp_path, encode_tfrecord([valid_record] * 5 + [valid_record + record, valid_record])),
    )
    assert len(samples) == 6
    assert ["raw=True" in error for error in errors] == [True]


@pytest.mark.slow
def test_tfrecord_block_parsing_matches_per_record_parsing(tmp_path):
    rng = random.Random(0)
    groups = []
    for _ in range(100):
        rows = [{"a": [rng.randrange(300), 5], "b": [b"text"], "c": [rng.random()]} for _ in range(16)]
        irregular_values = [
            [],
            [1],
            [1.5, 2.5],
            [b"x", b""],
            b"",
            encode_field(3, b"\x08\x01"),
            encode_field(3, encode_field(1, b"\x80")),
        ]
        if rng.random() < 0.4:
            rows[rng.randrange(5)][rng.choice("abcd")] = rng.choice(irregular_values)
        records = [encode_example(dict(rng.sample(list(row.items()), len(row)))) for row in rows]
        index = rng.randrange(4)
        offset = rng.randrange(len(min(records, key=len)))
        match rng.randrange(4):
            case 0 | 1:
                records[index] = flip_bits(records[index], offset, 1 << rng.randrange(8))
            case 2:
                records[index : index + 2] = (
                    records[index][:offset],
                    records[index][offset:] + records[index + 1],
                )
        groups.append(records)

    def read_files(files):
        samples, errors = read_shards_skipping_errors(
            "tfrecord", write_shards(tmp_path, *map(encode_tfrecord, files))
        )
        return list(map(to_typed_comparable, samples)), len(errors)

    block_result = read_files(groups)
    assert block_result == read_files([[record] for records in groups for record in records])
    assert block_result[1] > 20


@pytest.mark.parametrize("world_size", [1, 3])
def test_tfrecord_batches_across_blocks_and_files_match_written_rows(tmp_path, world_size):
    rng = random.Random(0)
    # The sizes have varints of one, two and three bytes, and the length of "n" differs between the files.
    rows = [
        {"b": [rng.randbytes(rng.choice([0, 200, 20_000]))], "n": [i] * (1 + i // 400), "x": [0.5] * (i % 3)}
        for i in range(800)
    ]
    files = [encode_tfrecord(map(encode_example, part)) for part in (rows[:400], rows[400:])]
    source = st.tfrecord(write_shards(tmp_path, *files))
    samples = []
    for rank in range(world_size):
        groups = run_epoch(source | st.shard(rank, world_size, "uneven") | st.batch(37, collate=list))
        samples += [to_builtin(sample) for group in groups for sample in group]
    samples.sort(key=lambda sample: sample["n"][0])
    assert samples == [row | {"b": row["b"][0]} for row in rows]


def test_tfrecord_truncated_at_any_offset_reports_record_offset(tmp_path):
    offsets = [offset for offset in range(len(FILE_BYTES)) if offset not in RECORD_OFFSETS]
    paths = write_shards(tmp_path, *(FILE_BYTES[:offset] for offset in offsets))
    samples, errors = read_shards_skipping_errors("tfrecord", paths, raw=True)
    complete_counts = [sum(start < offset for start in RECORD_OFFSETS) - 1 for offset in offsets]
    assert samples == [record for complete_count in complete_counts for record in RECORDS[:complete_count]]
    for path, complete_count, error in zip(paths, complete_counts, errors, strict=True):
        assert path in error
        assert f"truncated in the record at byte {RECORD_OFFSETS[complete_count]}" in error


def test_tfrecord_corrupt_length_ends_file_and_corrupt_data_skips_record(tmp_path):
    paths = write_shards(tmp_path, *(flip_bits(FILE_BYTES, offset) for offset in range(len(FILE_BYTES))))
    samples, errors = read_shards_skipping_errors("tfrecord", paths, raw=True)
    expected = []
    for offset, (path, error) in enumerate(zip(paths, errors, strict=True)):
        corrupt_index = sum(start <= offset for start in RECORD_OFFSETS) - 1
        expected += RECORDS[:corrupt_index]
        # The 12-byte length header is intact, so reading continues.
        if offset >= RECORD_OFFSETS[corrupt_index] + 12:
            expected += RECORDS[corrupt_index + 1 :]
        assert path in error
        assert f"byte {RECORD_OFFSETS[corrupt_index]}" in error
    assert samples == expected


@pytest.mark.parametrize(
    ("size", "message"), [(2**29, "truncated"), (2**32, "limit is 1 GiB"), (2**64 - 1, "limit")]
)
def test_tfrecord_oversized_length_raises_without_allocating(tmp_path, size, message):
    paths = write_shards(tmp_path, FILE_BYTES + append_checksum(struct.pack("<Q", size)) + b"little")
    tracemalloc.start()
    try:
        samples, error = run_until_error(st.tfrecord(paths, raw=True))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert samples == RECORDS
    assert message in str(error)
    assert peak_bytes < 2**25


def test_tfrecord_length_equal_to_gzip_magic_is_read_uncompressed(tmp_path):
    records = [bytes(0x088B1F), b"next"]
    assert run_epoch(st.tfrecord(write_shards(tmp_path, encode_tfrecord(records)), raw=True)) == records


@pytest.mark.parametrize("shuffled", [False, True])
def test_tfrecord_resumed_at_every_step_yields_remaining_batches(tmp_path, shuffled):
    data = encode_tfrecord(encode_example({"i": [i], "b": [bytes(i * 900)]}) for i in range(12))
    paths = write_shards(tmp_path, data, b"", flip_bits(data, 4000))
    pipeline = st.tfrecord(paths, on_error=lambda _: None, max_failures=1)
    if shuffled:
        pipeline = pipeline | st.shuffle(3)
    pipeline = pipeline | st.batch(2)
    with Loader(pipeline) as loader:
        steps = [(to_builtin(batch), save_state(loader)) for batch in loader]
    assert sum(len(batch["i"]) for batch, _ in steps) == 23
    for consumed_count, (_, state) in enumerate(steps, 1):
        assert to_builtin(resume_epoch(pipeline, state)) == [batch for batch, _ in steps[consumed_count:]]


@pytest.mark.parametrize("arguments", [{"raw": "yes"}, {"lists": "tags"}, {"lists": ["a"], "raw": True}])
def test_tfrecord_invalid_arguments_raise_at_construction(tmp_path, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        st.tfrecord(write_shards(tmp_path, FILE_BYTES), **arguments)


def test_tfrecord_corrupt_large_record_reports_offset(tmp_path):
    records = [bytes([number]) * 40_000 for number in range(3)]
    data = encode_tfrecord(records)
    files = flip_bits(data, 50_000), flip_bits(data, 80_030), flip_bits(data, 40_025), data[:80_031]
    samples, errors = read_shards_skipping_errors("tfrecord", write_shards(tmp_path, *files), raw=True)
    assert samples == [records[number] for number in (0, 2, 0, 2, 0, 0)]
    assert ["byte 40016" in error for error in errors] == [True] * 4


def test_tfrecord_zlib_file_is_read_and_resumes_or_reports_truncation(tmp_path):
    records = [bytes([n]) * 100_000 for n in range(8)]
    content = zlib.compress(encode_tfrecord(records))
    [path] = write_shards(tmp_path, content)
    assert run_epoch(st.tfrecord(path, raw=True)) == records
    assert_resumes_at_every_step(st.tfrecord(path, raw=True))
    write_shards(tmp_path, content[:-2])
    _, [error] = read_shards_skipping_errors("tfrecord", path, raw=True)
    assert "the zlib stream is truncated" in error


@pytest.mark.parametrize("max_bits", [7, 14, 21, 28, 29, 63])
def test_tfrecord_integers_of_each_varint_length_are_decoded(tmp_path, max_bits):
    rng = random.Random(0)
    lists = [[rng.getrandbits(rng.randint(0, max_bits)) for _ in range(index % 7)] for index in range(100)]
    lists.append([2**max_bits - 1])
    samples = run_epoch(st.tfrecord(write_examples(tmp_path, [{"n": values} for values in lists])))
    assert [sample["n"].tolist() for sample in samples] == lists


@pytest.mark.parametrize("prefix", ["", "7 bytes", "image/object/bbox/", "é" * 200])
@pytest.mark.parametrize("last_suffix", ["b", "c", "b\0"])
def test_tfrecord_similar_feature_names_keep_their_values(tmp_path, prefix, last_suffix):
    rng = random.Random(0)
    suffixes = [["a", "a\0", "ab", "b"]] * 31 + [["a", "a\0", "ab", last_suffix]]
    rows = [{prefix + suffix: [rng.randbytes(4)] for suffix in rng.sample(names, 4)} for names in suffixes]
    expected = [{name: value for name, (value,) in row.items()} for row in rows]
    assert run_epoch(st.tfrecord(write_examples(tmp_path, rows))) == expected


def test_parse_examples_mixed_length_varints_are_parsed_in_bulk():
    values = [b"x" * length for length in [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21] + [5] * 9]
    records = [encode_example({"data": [value], "label": [1]}) for value in values]
    examples = parse_examples(ByteSpans.from_strings(records), frozenset())
    assert examples.columns["data"] == values


def test_tfrecord_held_records_survive_reuse_of_read_buffers(tmp_path):
    records = [index.to_bytes(2) * 5000 for index in range(3000)]
    source = st.tfrecord(write_shards(tmp_path, encode_tfrecord(records)), raw=True)
    assert run_epoch(source | st.batch(len(records), collate=list)) == [records]
